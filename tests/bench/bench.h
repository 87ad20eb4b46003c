/* What the benchmarks add to the tests' headers: two pinned processes, and calls that spin. */
#ifndef BENCH_H
#define BENCH_H

#include "../support/c/process.h"
#include "../support/c/sandbox.h"

#include <netinet/in.h>
#include <netinet/tcp.h>

typedef struct {
    char *at;
    VIP_MEM_HANDLE handle;
} memory;

/* Its arena holds only descriptors. */
static Endpoint own;
static VIP_RELIABILITY_LEVEL level = VIP_SERVICE_RELIABLE_DELIVERY;
/* The first process measures. `second` is its peer's id, and 0 in the peer. */
static Peer other;
static pid_t first, second;

static inline double now(void)
{
    struct timespec t;
    clock_gettime(CLOCK_MONOTONIC, &t);
    return t.tv_sec + t.tv_nsec * 1e-9;
}

static inline void pin(int cpu)
{
    cpu_set_t set;
    CPU_ZERO(&set);
    CPU_SET(cpu, &set);
    CHECK(!sched_setaffinity(0, sizeof set, &set));
}

/* Gives the other process's memory in return for ours. */
static inline memory swap(memory ours)
{
    tell_target(other, ours.at, ours.handle);
    VIP_ADDRESS_SEGMENT theirs = hear_target(other);
    return (memory){ theirs.Data.Address, theirs.Handle };
}

static inline char *populated(size_t size)
{
    char *at = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_POPULATE, -1, 0);
    CHECK(at != MAP_FAILED);
    return at;
}

static inline memory registered(size_t size)
{
    VIP_MEM_ATTRIBUTES attributes = { own.tag, VIP_TRUE, VIP_TRUE };
    memory made = { populated(size), 0 };
    CHECK_OK(VipRegisterMem(own.nic, made.at, size, &attributes, &made.handle));
    return made;
}

static inline memory allocated(size_t size)
{
    VIP_MEM_ATTRIBUTES attributes = { own.tag, VIP_TRUE, VIP_TRUE };
    memory made;
    CHECK_OK(VipxAllocMem(own.nic, size, &attributes, (VIP_PVOID *)&made.at, &made.handle));
    return made;
}

/* Forks the second process. With `pinned`, each has one core for all its threads. */
static inline void split(int pinned)
{
    first = getpid();
    other = fork_peer();
    second = other.pid;
    /* Each may have settings of its own, as words like NAME=VALUE. */
    char *settings = strdup(getenv(second ? "BENCH_FIRST" : "BENCH_SECOND") ?: "");
    for (char *word = strtok(settings, " "); word; word = strtok(NULL, " "))
        putenv(word);
    if (pinned)
        pin(!second);
}

/* Only the first process returns. */
static inline void finish(void)
{
    meet(other);
    if (!second)
        exit(0);
    JOIN(other);
}

/* One that takes the longest messages. */
static inline VIP_VI_HANDLE create_large_vi(VIP_CQ_HANDLE recv_cq)
{
    VIP_VI_ATTRIBUTES attributes = { level, 1 << 24, NULL, own.tag, VIP_TRUE, VIP_TRUE };
    VIP_VI_HANDLE vi;
    CHECK_OK(VipCreateVi(own.nic, &attributes, NULL, recv_cq, &vi));
    return vi;
}

/* Connects to the VI for which the other process calls this. */
static inline VIP_VI_HANDLE connect_vi(VIP_VI_HANDLE vi)
{
    char name[16];
    sprintf(name, "%d", first);
    (second ? connect_to : accept_on)(&own, vi, name);
    return vi;
}

/* Likewise, where the two may have different devices, and so different addresses. */
static inline VIP_VI_HANDLE connect_across(VIP_VI_HANDLE vi)
{
    Address local = named(own.nic, second ? "first" : "second"), remote;
    VIP_VI_ATTRIBUTES attributes;
    CHECK(write(other.line, &local, sizeof local) == sizeof local);
    CHECK(recv(other.line, &remote, sizeof remote, MSG_WAITALL) == sizeof remote);
    CHECK_OK(VipConnectPeerRequest(vi, &local.net, &remote.net, PATIENCE_MS));
    CHECK_OK(VipConnectPeerWait(vi, &attributes));
    return vi;
}

/* A send or a receive, or with `remote`, an RDMA write. */
static inline VIP_DESCRIPTOR *describe(const memory *remote, memory local, size_t size)
{
    VIP_DESCRIPTOR *made = remote ? rdma_write(&own, local.at, size, (VIP_ADDRESS_SEGMENT){ { .Address = remote->at }, remote->handle, 0 })
                                  : message(&own, local.at, size);
    made->DS[!!remote].Local.Handle = local.handle;
    return made;
}

static inline void post_send(VIP_VI_HANDLE vi, VIP_DESCRIPTOR *descriptor)
{
    CHECK_OK(VipPostSend(vi, descriptor, own.memory));
}

static inline void post_recv(VIP_VI_HANDLE vi, VIP_DESCRIPTOR *descriptor)
{
    CHECK_OK(VipPostRecv(vi, descriptor, own.memory));
}

static inline VIP_DESCRIPTOR *spin_on(VIP_RETURN (*done)(VIP_VI_HANDLE, VIP_DESCRIPTOR **), VIP_VI_HANDLE vi)
{
    VIP_DESCRIPTOR *found;
    VIP_RETURN code;
    while ((code = done(vi, &found)) == VIP_NOT_DONE) {}
    CHECK_OK(code);
    return found;
}

/* Both ends of a connection on loopback, without Nagle's delay. */
static inline void tcp_pair(int ends[2])
{
    struct sockaddr_in at = { .sin_family = AF_INET, .sin_addr = { htonl(INADDR_LOOPBACK) } };
    int listener = socket(AF_INET, SOCK_STREAM, 0);
    CHECK(!bind(listener, (void *)&at, sizeof at) && !listen(listener, 1));
    CHECK(!getsockname(listener, (void *)&at, &(socklen_t){ sizeof at }));
    CHECK(!connect(ends[0] = socket(AF_INET, SOCK_STREAM, 0), (void *)&at, sizeof at));
    CHECK((ends[1] = accept(listener, NULL, NULL)) >= 0 && !close(listener));
    for (int i = 0; i < 2; i++)
        CHECK(!setsockopt(ends[i], IPPROTO_TCP, TCP_NODELAY, &(int){ 1 }, sizeof(int)));
}

static inline void fill_words(void *at, size_t size, uint64_t value)
{
    for (size_t i = 0; i < size / 8; i++)
        ((uint64_t *)at)[i] = value + i;
}

static inline void check_words(const void *at, size_t size, uint64_t value)
{
    uint64_t wrong = 0;
    for (size_t i = 0; i < size / 8; i++)
        wrong |= ((const uint64_t *)at)[i] ^ (value + i);
    CHECK(!wrong);
}

static inline int by_value(const void *a, const void *b)
{
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static inline double percentile(double *samples, long count, int percent)
{
    qsort(samples, count, sizeof *samples, by_value);
    return samples[count * percent / 100];
}

#endif
