/*
 * Patterns that real programs bring: many VIs, ranks and waiters, and spinning on Status. Prints
 * "name value" lines. Times are in microseconds.
 *
 *   load active-vis|all-to-all|waiters|rings|watch COUNT
 */
#include "bench.h"

#include <sys/resource.h>

enum { STOP = -1 };

static long count;

/* A VI with a send and a receive of its own. */
typedef struct {
    VIP_VI_HANDLE vi;
    VIP_DESCRIPTOR *send, *receive;
    long *out, *in;
} channel;

static channel create_channel(memory data, size_t size, VIP_CQ_HANDLE cq)
{
    memory inbox = { data.at + size, data.handle };
    return (channel){ create_large_vi(cq), describe(NULL, data, size), describe(NULL, inbox, size), (long *)data.at, (long *)inbox.at };
}

static void put(channel *c, long number)
{
    *c->out = number;
    post_send(c->vi, c->send);
    spin_on(VipSendDone, c->vi);
}

static channel *next_message(VIP_CQ_HANDLE cq, channel *all)
{
    VIP_VI_HANDLE vi;
    VIP_BOOLEAN is_receive;
    while (VipCQDone(cq, &vi, &is_receive) == VIP_NOT_DONE) {}
    channel *c = &all[((long *)data_of(spin_on(VipRecvDone, vi)) - all->in) / 2];
    CHECK(*c->in == STOP || *c->in == *c->out + !second);
    post_recv(vi, c->receive);
    return c;
}

/* COUNT VIs on one CQ each keep a request or its answer in flight. */
static void active_vis(void)
{
    enum { SLICE = 2000, SLICES = 300 };
    double each[SLICES];
    VIP_CQ_HANDLE cq;
    channel *all = calloc(count, sizeof *all), *c;
    split(1);
    own = open_endpoint();
    memory data = registered(count * 16);
    CHECK_OK(VipCreateCQ(own.nic, count, &cq));
    for (c = all; c < all + count; c++, data.at += 16) {
        *c = create_channel(data, 8, cq);
        post_recv(c->vi, c->receive);
        connect_vi(c->vi);
    }
    while (!second && *(c = next_message(cq, all))->in != STOP)
        put(c, *c->in);
    if (!second)
        finish();
    for (c = all; c < all + count; c++)
        put(c, 1);
    for (int slice = 0; slice < SLICES; slice++) {
        double start = now();
        for (int i = 0; i < SLICE; i++)
            c = next_message(cq, all), put(c, *c->in + 1);
        each[slice] = (now() - start) / SLICE * 1e6;
    }
    for (long i = 0; i < count; i++)
        next_message(cq, all);
    put(all, STOP);
    finish();
    printf("time %.4g\n", percentile(each, SLICES, 50));
}

static void exchange_with_all(int rank, pthread_barrier_t *barrier)
{
    enum { SIZE = 1 << 20, ROUNDS = 2 };
    VIP_VI_HANDLE vis[count];
    VIP_DESCRIPTOR *done;
    char name[48];
    own = open_endpoint();
    level |= VIP_SERVICE_DFC;
    for (int peer = 0; peer < count; peer++) {
        sprintf(name, "%d-%d-%d", first, peer < rank ? peer : rank, peer < rank ? rank : peer);
        if (peer != rank)
            (peer < rank ? connect_to : accept_on)(&own, vis[peer] = create_large_vi(NULL), name);
    }
    channel c = create_channel(registered(2 * SIZE), SIZE, NULL);
    double start = 0;
    for (int round = -1; round < ROUNDS; round++) {
        if (round <= 0)
            pthread_barrier_wait(barrier), start = now();
        for (int step = 1; step < count; step++) {
            int to = (rank + step) % count, from = (rank + count - step) % count;
            fill_words(c.out, SIZE, round * count + rank);
            post_recv(vis[from], c.receive);
            post_send(vis[to], c.send);
            CHECK_OK(VipSendWait(vis[to], VIP_INFINITE, &done));
            CHECK_OK(VipRecvWait(vis[from], VIP_INFINITE, &done));
            check_words(c.in, SIZE, round * count + from);
        }
    }
    pthread_barrier_wait(barrier);
    if (!rank)
        printf("time %.4g\n", (now() - start) * 1e6 / (ROUNDS * count * (count - 1)));
}

/* COUNT unpinned processes each send 1 MiB to every other. */
static void all_to_all(void)
{
    pthread_barrierattr_t between_processes;
    pthread_barrier_t *barrier = mmap(NULL, sizeof *barrier, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    Peer ranks[count];
    pthread_barrierattr_init(&between_processes);
    pthread_barrierattr_setpshared(&between_processes, PTHREAD_PROCESS_SHARED);
    CHECK(!pthread_barrier_init(barrier, &between_processes, count));
    first = getpid();
    for (int rank = 0; rank < count; rank++) {
        if (!(ranks[rank] = fork_peer()).pid)
            exchange_with_all(rank, barrier), exit(0);
    }
    for (int rank = 0; rank < count; rank++)
        JOIN(ranks[rank]);
}

static VIP_CQ_HANDLE shared_cq;
static atomic_long sleeps;

static void *wait_on_cq(void *unused)
{
    struct rusage usage;
    for (long number = 0; number != STOP;) {
        VIP_VI_HANDLE vi;
        VIP_BOOLEAN is_receive;
        CHECK_OK(VipCQWait(shared_cq, VIP_INFINITE, &vi, &is_receive));
        VIP_DESCRIPTOR *receive = spin_on(VipRecvDone, vi);
        number = *(long *)data_of(receive);
        post_recv(vi, receive);
        tell(other, 0);
    }
    getrusage(RUSAGE_THREAD, &usage);
    sleeps += usage.ru_nvcsw;
    return unused;
}

/* How many of COUNT threads that sleep on a CQ a completion wakes. */
static void waiters(void)
{
    enum { MESSAGES = 200 };
    pthread_t threads[count];
    split(0);
    own = open_endpoint();
    CHECK_OK(VipCreateCQ(own.nic, 16, &shared_cq));
    channel c = create_channel(registered(16), 8, shared_cq);
    post_recv(c.vi, c.receive);
    connect_vi(c.vi);
    for (long i = 0; !second && i < MESSAGES + count; i++) {
        usleep(2000); /* The pause is the pattern: it lets every waiter fall asleep. */
        put(&c, i < MESSAGES ? i : STOP);
        hear(other);
    }
    for (long i = 0; second && i < count; i++)
        CHECK(!pthread_create(&threads[i], NULL, wait_on_cq, NULL));
    for (long i = 0; second && i < count; i++)
        pthread_join(threads[i], NULL);
    finish();
    printf("wakeups %.3g\n", (double)sleeps / (MESSAGES + count));
}

static long shared_kib(void)
{
    char text[4096];
    CHECK(read_text("/proc/self/status", text, sizeof text));
    return atol(strstr(text, "RssShmem:") + strlen("RssShmem:"));
}

/* The shared memory of each of COUNT connections, with one 8 KiB message in flight at a time. */
static void rings(void)
{
    enum { SIZE = 8192, ROUNDS = 400 };
    channel all[count];
    split(1);
    own = open_endpoint();
    level |= VIP_SERVICE_DFC;
    memory data = registered(2 * SIZE);
    long before = shared_kib();
    for (long i = 0; i < count; i++)
        connect_vi((all[i] = create_channel(data, SIZE, NULL)).vi);
    for (long round = 0; round < ROUNDS * count; round++) {
        channel *c = &all[round % count];
        post_recv(c->vi, c->receive);
        put(c, round);
        spin_on(VipRecvDone, c->vi);
        CHECK_EQ(*c->in, round);
    }
    long kib = (shared_kib() - before) / count;
    finish();
    printf("kib %ld\n", kib);
}

/* A round trip whose answer the program takes by spinning on Status, after COUNT taken by calls. */
static void watch(void)
{
    enum { ROUNDS = 500 };
    double took[ROUNDS];
    VIP_DESCRIPTOR *done;
    split(1);
    own = open_endpoint();
    channel c = create_channel(registered(16), 8, NULL);
    level |= VIP_SERVICE_DFC;
    connect_vi(c.vi = create_large_vi(NULL));
    for (long n = 0; n < ROUNDS * (count + 1); n++) {
        bool watches = second && n % (count + 1) == count;
        double start = now();
        c.receive->CS.Status = 0;
        post_recv(c.vi, c.receive);
        if (second)
            put(&c, n);
        while (watches && !(__atomic_load_n(&c.receive->CS.Status, __ATOMIC_ACQUIRE) & VIP_STATUS_DONE)) {}
        if (watches)
            took[n / (count + 1)] = (now() - start) * 1e6;
        CHECK_OK(VipRecvWait(c.vi, VIP_INFINITE, &done));
        CHECK_EQ(*c.in, n);
        /* An answer at once would be there before the client's last call returned. */
        for (double end = now() + 5e-6; !second && now() < end;) {}
        if (!second)
            put(&c, n);
    }
    finish();
    printf("time %.4g\n", percentile(took, ROUNDS, 50));
}

int main(int argc, char **argv)
{
    static const struct {
        const char *name;
        void (*run)(void);
    } patterns[] = {
        { "active-vis", active_vis }, { "all-to-all", all_to_all }, { "waiters", waiters }, { "rings", rings }, { "watch", watch },
    };
    for (size_t i = 0; argc == 3 && i < sizeof patterns / sizeof *patterns; i++) {
        if (!strcmp(argv[1], patterns[i].name))
            return count = atol(argv[2]), patterns[i].run(), 0;
    }
    fputs("usage: load active-vis|all-to-all|waiters|rings|watch COUNT\n", stderr);
    return 2;
}
