/*
 * Blocking calls whose threads must share a core, over a VI or over a plain TCP socket. Prints
 * microseconds.
 *
 *   contended get|get-by-cq|beside-stream vi|socket
 *   contended wait|poll-then-wait vi
 */
#include "bench.h"

#include <sys/prctl.h>

/* Carries messages of one size in either direction. */
typedef struct {
    int ends[2];
    size_t size;
    long *words;
    VIP_VI_HANDLE vi;
    VIP_DESCRIPTOR *descriptor;
} lane;

static bool over_vi;
static VIP_CQ_HANDLE cq;
static int polls_before_wait;
static lane small = { .size = 8 }, large;

/* The library's threads start on `core`. */
static void open_lanes(size_t large_size, int core, bool by_cq)
{
    large.size = large_size;
    tcp_pair(small.ends), tcp_pair(large.ends);
    split(0);
    pin(core);
    own = open_endpoint();
    level |= VIP_SERVICE_DFC;
    if (by_cq && !second)
        CHECK_OK(VipCreateCQ(own.nic, 16, &cq));
    for (lane *l = &small; l; l = l == &small ? &large : NULL) {
        memory data = registered(l->size);
        l->words = (long *)data.at, l->descriptor = describe(NULL, data, l->size);
        l->vi = connect_vi(create_large_vi(cq));
    }
}

static void put(lane *l, long number)
{
    fill_words(l->words, l->size, number);
    if (!over_vi) {
        CHECK_EQ(write(l->ends[!second], l->words, l->size), l->size);
        return;
    }
    post_send(l->vi, l->descriptor);
    CHECK_OK(VipSendWait(l->vi, VIP_INFINITE, &l->descriptor));
}

static long checked(lane *l)
{
    check_words(l->words, l->size, *l->words);
    return *l->words;
}

static long next_message(lane *l)
{
    VIP_VI_HANDLE ready;
    VIP_BOOLEAN is_receive;
    if (!over_vi) {
        CHECK_EQ(recv(l->ends[!second], l->words, l->size, MSG_WAITALL), l->size);
        return checked(l);
    }
    post_recv(l->vi, l->descriptor);
    for (int poll = 0; poll < polls_before_wait; poll++) {
        if (VipRecvDone(l->vi, &(VIP_DESCRIPTOR *){ NULL }) == VIP_SUCCESS)
            return checked(l);
    }
    if (cq)
        CHECK_OK(VipCQWait(cq, VIP_INFINITE, &ready, &is_receive));
    CHECK_OK(cq ? VipRecvDone(ready, &l->descriptor) : VipRecvWait(l->vi, VIP_INFINITE, &l->descriptor));
    return checked(l);
}

enum { GETS = 2000 };
static atomic_long landed;

static void *read_answers(void *unused)
{
    while (landed < GETS)
        landed = next_message(&large);
    return unused;
}

/*
 * The mean of ARMCI's get, all on one core: the client asks and spins on its memory, and a blocked
 * server answers with 32 KiB. With sockets, a second thread of the client reads the answer.
 */
static double get(bool by_cq)
{
    pthread_t reader;
    open_lanes(32 << 10, 0, by_cq);
    /* As in ARMCI, one connection carries both the request and the answer. */
    large.vi = small.vi, memcpy(large.ends, small.ends, sizeof large.ends);
    if (second && !over_vi)
        CHECK(!pthread_create(&reader, NULL, read_answers, NULL));
    double start = now();
    for (long n = 1; n <= GETS; n++) {
        if (!second) {
            put(&large, next_message(&small));
        } else if (over_vi) {
            large.descriptor->CS.Status = 0;
            post_recv(large.vi, large.descriptor);
            put(&small, n);
            while (!(__atomic_load_n(&large.descriptor->CS.Status, __ATOMIC_ACQUIRE) & VIP_STATUS_DONE)) {}
            spin_on(VipRecvDone, large.vi);
            CHECK_EQ(checked(&large), n);
        } else {
            put(&small, n);
            while (landed != n) {}
        }
    }
    return (now() - start) / GETS * 1e6;
}

static atomic_bool stop;

static void *stream(void *unused)
{
    for (long n = 1; second && !stop; n++)
        put(&large, n);
    if (second)
        put(&large, 0);
    for (long n = 1, got; !second && (got = next_message(&large)); n++)
        CHECK_EQ(got, n);
    return unused;
}

/* The 90th percentile of an 8 B round trip on one core, while 1 MiB messages stream on the other. */
static double beside_stream(void)
{
    enum { ROUNDS = 600 };
    static double took[ROUNDS];
    pthread_t streamer;
    open_lanes(1 << 20, 1, false);
    CHECK(!pthread_create(&streamer, NULL, stream, NULL));
    pin(0);
    for (long n = 0; n < ROUNDS; n++) {
        if (!second) {
            put(&small, -next_message(&small));
            continue;
        }
        usleep(500); /* The pause is the pattern: both ends are asleep when a message comes. */
        double start = now();
        put(&small, n);
        CHECK_EQ(next_message(&small), -n);
        took[n] = (now() - start) * 1e6;
    }
    stop = true;
    pthread_join(streamer, NULL);
    return percentile(took, ROUNDS, 90);
}

/* The mean of an 8 B round trip beside two busy processes. MP_Lite polls 100 times before it waits. */
static double beside_busy_processes(int polls)
{
    enum { ROUNDS = 2000 };
    pin(0);
    for (int i = 0; i < 2; i++) {
        if (!fork())
            for (prctl(PR_SET_PDEATHSIG, SIGKILL);;) {}
    }
    open_lanes(8, 0, false);
    polls_before_wait = polls;
    double start = now();
    for (long n = 0; n < ROUNDS; n++) {
        if (second)
            put(&small, n);
        CHECK_EQ(next_message(&small), n);
        if (!second)
            put(&small, n);
    }
    return (now() - start) / ROUNDS * 1e6;
}

int main(int argc, char **argv)
{
    const char *pattern = argc == 3 ? argv[1] : "";
    double result;
    over_vi = argc == 3 && !strcmp(argv[2], "vi");
    if (!strcmp(pattern, "get") || !strcmp(pattern, "get-by-cq"))
        result = get(!strcmp(pattern, "get-by-cq"));
    else if (!strcmp(pattern, "beside-stream"))
        result = beside_stream();
    else if (!strcmp(pattern, "wait") || !strcmp(pattern, "poll-then-wait"))
        result = beside_busy_processes(strcmp(pattern, "wait") ? 100 : 0);
    else
        return fputs("usage: contended get|get-by-cq|beside-stream|wait|poll-then-wait vi|socket\n", stderr), 2;
    finish();
    printf("%.4g\n", result);
}
