/*
 * What connections cost, and how libvipl behaves in a crowd. Prints "name value" lines.
 *
 *   scale idle|objects|crowd|sockets|starve|threads|processes [COUNT]
 */
#include "bench.h"

#include <sys/resource.h>

static long count;

/* How often the library's threads have gone to sleep. */
static long sleeps(void)
{
    struct rusage all, thread;
    getrusage(RUSAGE_SELF, &all);
    getrusage(RUSAGE_THREAD, &thread);
    return all.ru_nvcsw - thread.ru_nvcsw;
}

static void exchange(VIP_VI_HANDLE vi, VIP_DESCRIPTOR *send, VIP_DESCRIPTOR *receive)
{
    VIP_DESCRIPTOR *found;
    post_recv(vi, receive);
    post_send(vi, send);
    CHECK_OK(VipSendWait(vi, VIP_INFINITE, &found));
    CHECK_OK(VipRecvWait(vi, VIP_INFINITE, &found));
}

/* COUNT connections that have each carried enough, large and small, to touch all their buffers. */
static void idle(void)
{
    split(1);
    own = open_endpoint();
    memory data = registered(1 << 17);
    VIP_DESCRIPTOR *small = describe(NULL, data, 1000), *large = describe(NULL, data, 1 << 17);
    VIP_DESCRIPTOR *receive = describe(NULL, registered(1 << 17), 1 << 17);
    exchange(connect_vi(create_large_vi(NULL)), large, receive);
    sleep(1);
    long kib = resident_kib(), fds = descriptor_count();
    for (long i = 0; i < count; i++) {
        VIP_VI_HANDLE vi = connect_vi(create_large_vi(NULL));
        for (int round = 0; round <= 20; round++)
            exchange(vi, round ? small : large, receive);
    }
    sleep(8); /* Idle rings are given back within 6 s. */
    long before = sleeps();
    sleep(2);
    if (second)
        printf("wakeups %ld\nkib %.1f\nfds %.2f\n", sleeps() - before, (double)(resident_kib() - kib) / count,
               (double)(descriptor_count() - fds) / count);
    finish();
}

/* Median microseconds of each call, beside COUNT connected VIs and as many regions. */
static void objects(void)
{
    enum { SAMPLES = 501 };
    static const char *const names[] = { "create", "connect", "destroy", "register" };
    static double took[4][SAMPLES];
    VIP_MEM_HANDLE handle;
    split(1);
    own = open_endpoint();
    /* Registering touches no page, or this range would fault. */
    char *range = mmap(NULL, 1 << 30, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    for (long i = 0; i < count; i++) {
        connect_vi(create_large_vi(NULL));
        CHECK_OK(VipRegisterMem(own.nic, range, 4096, NULL, &handle));
    }
    for (int i = 0; i < SAMPLES; i++) {
        double at[5] = { now() };
        VIP_VI_HANDLE vi = create_large_vi(NULL);
        at[1] = now();
        connect_vi(vi);
        at[2] = now();
        CHECK_OK(VipDisconnect(vi));
        CHECK_OK(VipDestroyVi(vi));
        at[3] = now();
        CHECK_OK(VipRegisterMem(own.nic, range, 1 << 30, NULL, &handle));
        CHECK_OK(VipDeregisterMem(own.nic, range, handle));
        at[4] = now();
        for (int call = 0; call < 4; call++)
            took[call][i] = (at[call + 1] - at[call]) * 1e6;
    }
    for (int call = 0; second && call < 4; call++)
        printf("%s %.3g\n", names[call], percentile(took[call], SAMPLES, 50));
    finish();
}

/* Runs `work` in that many processes, and gives the seconds until the last has ended. */
static double together(int processes, void (*work)(void))
{
    double start = now();
    for (int i = 0; i < processes; i++) {
        if (!fork()) {
            work();
            exit(0);
        }
    }
    for (int status; wait(&status) > 0;)
        CHECK(status == 0);
    return now() - start;
}

static void blocking_pair(void)
{
    VIP_DESCRIPTOR *found;
    split(0);
    own = open_endpoint();
    VIP_VI_HANDLE vi = connect_vi(create_large_vi(NULL));
    VIP_DESCRIPTOR *send = describe(NULL, registered(8), 8), *receive = describe(NULL, registered(8), 8);
    for (long i = 0; i < count; i++) {
        post_recv(vi, receive);
        if (!second)
            CHECK_OK(VipRecvWait(vi, VIP_INFINITE, &found));
        post_send(vi, send);
        CHECK_OK(VipSendWait(vi, VIP_INFINITE, &found));
        if (second)
            CHECK_OK(VipRecvWait(vi, VIP_INFINITE, &found));
    }
    finish();
}

static void socket_pair(void)
{
    char bytes[8] = { 0 };
    split(0);
    for (long i = 0; i < count; i++)
        CHECK((second || read(other.line, bytes, 8) == 8) && write(other.line, bytes, 8) == 8 && (!second || read(other.line, bytes, 8) == 8));
    finish();
}

/* The target polls another queue without pause, so only its progress thread can serve the writes. */
static void starved_pair(void)
{
    VIP_DESCRIPTOR *found;
    VIP_CQ_HANDLE empty;
    VIP_VI_HANDLE none;
    VIP_BOOLEAN is_recv;
    level = VIP_SERVICE_RELIABLE_RECEPTION;
    refuse_cross_memory_calls(EPERM);
    split(0);
    own = open_endpoint();
    VIP_VI_HANDLE vi = connect_vi(create_large_vi(NULL));
    memory word = registered(8), remote = word;
    double *samples = calloc(count, sizeof *samples);
    remote = swap(remote);
    CHECK_OK(VipCreateCQ(own.nic, 1, &empty));
    while (!second && *(volatile long *)word.at != count)
        VipCQDone(empty, &none, &is_recv);
    VIP_DESCRIPTOR *write = describe(&remote, word, 8);
    for (long i = 0; second && i < count; i++) {
        double start = now();
        *(long *)word.at = i + 1;
        post_send(vi, write);
        CHECK_OK(VipSendWait(vi, VIP_INFINITE, &found));
        samples[i] = (now() - start) * 1e6;
    }
    finish();
    printf("median %.0f\ntail %.0f\n", percentile(samples, count, 50), percentile(samples, count, 99));
}

/* One thread sends to itself, over a pair of VIs that no other thread uses. */
static void *talk_to_self(void *cpu)
{
    VIP_VI_HANDLE a = create_large_vi(NULL), b = create_large_vi(NULL);
    pin((intptr_t)cpu);
    connect_here(own.nic, a, b);
    VIP_DESCRIPTOR *send = describe(NULL, registered(8), 8), *receive = describe(NULL, registered(8), 8);
    for (long i = 0; i < count; i++) {
        post_recv(b, receive);
        post_send(a, send);
        spin_on(VipSendDone, a);
        spin_on(VipRecvDone, b);
    }
    return NULL;
}

static void two_threads(void)
{
    pthread_t thread;
    own = open_endpoint();
    CHECK(!pthread_create(&thread, NULL, talk_to_self, (void *)1));
    talk_to_self(0);
    pthread_join(thread, NULL);
}

static void two_processes(void)
{
    split(0);
    own = open_endpoint();
    talk_to_self((void *)(intptr_t)!second);
    finish();
}

int main(int argc, char **argv)
{
    const char *test = argc == 3 ? argv[1] : "";
    struct rlimit files;
    count = atol(argv[argc - 1]);
    getrlimit(RLIMIT_NOFILE, &files);
    files.rlim_cur = files.rlim_max;
    setrlimit(RLIMIT_NOFILE, &files);
    if (!strcmp(test, "idle"))
        idle();
    else if (!strcmp(test, "objects"))
        objects();
    else if (!strcmp(test, "crowd") || !strcmp(test, "sockets"))
        printf("rate %.4g\n", 8 * count / together(4, *test == 'c' ? blocking_pair : socket_pair) / 1e6);
    else if (!strcmp(test, "starve"))
        together(4, starved_pair);
    else if (!strcmp(test, "threads") || !strcmp(test, "processes"))
        printf("rate %.4g\n", 2 * count / together(1, *test == 't' ? two_threads : two_processes) / 1e6);
    else
        return fputs("usage: scale idle|objects|crowd|sockets|starve|threads|processes COUNT\n", stderr), 2;
    return 0;
}
