/*
 * Latency and bandwidth through libvipl, between two pinned processes. Prints one number.
 *
 *   speed TEST BYTES ROUNDS [SILENT_VIS]
 *
 * A tenth as many rounds come first, and are not timed. Latencies are one way, in microseconds.
 */
#include "bench.h"

enum { WINDOW = 64, RECEIVES = 256 };

static size_t size;
static long rounds, silent;

static void speak_once(VIP_VI_HANDLE vi, VIP_CQ_HANDLE cq)
{
    VIP_BOOLEAN is_recv;
    post_recv(vi, message(&own, NULL, 0));
    meet(other);
    post_send(vi, message(&own, NULL, 0));
    CHECK_OK(VipCQWait(cq, VIP_INFINITE, &vi, &is_recv));
    spin_on(VipRecvDone, vi);
}

/* Ping-pong with sends. The next receive is posted while the message is on its way. */
static double ping_pong(VIP_CQ_HANDLE cq)
{
    for (long i = 0; i < silent; i++)
        speak_once(connect_vi(create_large_vi(cq)), cq);
    VIP_VI_HANDLE vi = connect_vi(create_large_vi(cq)), found;
    memory inbox = registered(size);
    VIP_DESCRIPTOR *send = describe(NULL, registered(size), size), *spare = describe(NULL, inbox, size);
    VIP_BOOLEAN is_recv;
    double start = 0;
    post_recv(vi, describe(NULL, inbox, size));
    meet(other);
    for (long round = -rounds / 10; round < rounds; round++) {
        if (round == 0)
            start = now();
        for (int sends = !!second, step = 0; step < 2; step++, sends = !sends) {
            if (sends) {
                post_send(vi, send);
                if (spare)
                    post_recv(vi, spare);
                spare = NULL;
                spin_on(VipSendDone, vi);
            } else {
                if (spare)
                    post_recv(vi, spare);
                while (cq && VipCQDone(cq, &found, &is_recv) == VIP_NOT_DONE) {}
                spare = spin_on(VipRecvDone, vi);
            }
        }
    }
    return (now() - start) / rounds / 2 * 1e6;
}

static double latency(void)
{
    return ping_pong(NULL);
}

static double cq_latency(void)
{
    VIP_CQ_HANDLE cq;
    CHECK_OK(VipCreateCQ(own.nic, 1024, &cq));
    return ping_pong(cq);
}

/* Ping-pong with RDMA writes. Each target only watches its memory. */
static double write_ping_pong(memory target, double *samples)
{
    VIP_VI_HANDLE vi = connect_vi(create_large_vi(NULL));
    memory source = registered(size), remote = target;
    volatile uint64_t *watched = (uint64_t *)(target.at + size) - 1, *flag = (uint64_t *)(source.at + size) - 1;
    remote = swap(remote);
    VIP_DESCRIPTOR *write = describe(&remote, source, size);
    double start = 0;
    for (long round = -rounds / 10; round < rounds; round++) {
        if (round == 0 || samples)
            start = now();
        *flag = round + rounds;
        while (!second && *watched != *flag) {}
        post_send(vi, write);
        spin_on(VipSendDone, vi);
        while (second && *watched != *flag) {}
        if (samples && round >= 0)
            samples[round] = (now() - start) / 2 * 1e6;
    }
    return samples ? percentile(samples, rounds, 99) : (now() - start) / rounds / 2 * 1e6;
}

static double write_latency(void)
{
    return write_ping_pong(registered(size), NULL);
}

/* Each side polls for its acknowledgement, and then only watches its memory. */
static double acknowledged_write_latency(void)
{
    level = VIP_SERVICE_RELIABLE_RECEPTION;
    return write_latency();
}

static double allocated_write_latency(void)
{
    return write_ping_pong(allocated(size), NULL);
}

static double write_tail(void)
{
    return write_ping_pong(registered(size), calloc(rounds, sizeof(double)));
}

/* Messages each second, until the receiver has the last. With `target`, they are RDMA writes. */
static double stream(const memory *target)
{
    VIP_VI_HANDLE vi = connect_vi(create_large_vi(NULL));
    long depth = second ? WINDOW : RECEIVES;
    memory data = registered(size), remote = target ? *target : data;
    VIP_DESCRIPTOR *ring[RECEIVES], *empty = describe(NULL, data, 0);
    double start = 0;
    remote = swap(remote);
    for (long i = 0; i < depth; i++)
        ring[i] = describe(target ? &remote : NULL, data, size);
    for (long count = rounds / 10, pass = 0; pass < 2; pass++, count = rounds) {
        long messages = second || !target ? count : 0, posted = 0;
        for (; !second && posted < depth && posted < messages; posted++)
            post_recv(vi, ring[posted]);
        if (second || target)
            post_recv(vi, empty);
        meet(other);
        start = now();
        for (long done = 0; done < messages; done++) {
            for (; posted < messages && posted < done + depth; posted++) {
                VIP_DESCRIPTOR *next = ring[posted & (depth - 1)];
                second ? post_send(vi, next) : post_recv(vi, next);
            }
            spin_on(second ? VipSendDone : VipRecvDone, vi);
        }
        /* Only a send tells the target that the writes have landed. It sleeps, as ib_write_bw's does. */
        if (target && !second)
            CHECK_OK(VipRecvWait(vi, VIP_INFINITE, &empty));
        if (target || !second) {
            post_send(vi, describe(NULL, data, 0));
            spin_on(VipSendDone, vi);
        }
        if (second)
            spin_on(VipRecvDone, vi);
    }
    return rounds / (now() - start);
}

static double rate(void)
{
    return stream(NULL) / 1e6;
}

static double bandwidth(void)
{
    return stream(NULL) * size / 1e9;
}

static double write_rate(void)
{
    memory target = registered(size);
    return stream(&target) / 1e6;
}

static double allocated_write_bandwidth(void)
{
    memory target = allocated(size);
    return stream(&target) * size / 1e9;
}

int main(int argc, char **argv)
{
    static const struct {
        const char *name;
        double (*run)(void);
    } tests[] = {
        { "latency", latency },
        { "cq-latency", cq_latency },
        { "write-latency", write_latency },
        { "acknowledged-write-latency", acknowledged_write_latency },
        { "allocated-write-latency", allocated_write_latency },
        { "write-tail", write_tail },
        { "refused-write-tail", write_tail },
        { "rate", rate },
        { "write-rate", write_rate },
        { "bandwidth", bandwidth },
        { "allocated-write-bandwidth", allocated_write_bandwidth },
    };
    for (size_t i = 0; argc >= 4 && i < sizeof tests / sizeof *tests; i++) {
        if (strcmp(argv[1], tests[i].name))
            continue;
        size = atol(argv[2]), rounds = atol(argv[3]), silent = argc > 4 ? atol(argv[4]) : 0;
        if (!strcmp(argv[1], "refused-write-tail"))
            refuse_cross_memory_calls(EPERM);
        split(1);
        own = open_endpoint();
        double result = tests[i].run();
        finish();
        printf("%.4g\n", result);
        return 0;
    }
    fputs("usage: speed TEST BYTES ROUNDS [SILENT_VIS]\n", stderr);
    return 2;
}
