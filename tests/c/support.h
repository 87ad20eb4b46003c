/*
 * What the C tests share. Each case runs in its own process, under a deadline, and starts its
 * peers before it opens a NIC. Any failed check ends the process.
 */
#ifndef SUPPORT_H
#define SUPPORT_H

#ifndef _GNU_SOURCE
#define _GNU_SOURCE
#endif
#include <dirent.h>
#include <errno.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>
#include <vipl.h>
#include <vipl_ext.h>

/* Only a hang comes near these. */
enum { PATIENCE_MS = 15000, DEADLINE_S = 30 };

#define COUNT(array) ((int)(sizeof(array) / sizeof((array)[0])))

/* Checks */

#define FAIL(...)                                                          \
    do {                                                                   \
        const char *last_ = VipxLastErrorText();                           \
        fprintf(stderr, "%s:%d: ", __FILE__, __LINE__);                    \
        fprintf(stderr, __VA_ARGS__);                                      \
        fprintf(stderr, " (last error: %s)\n", last_ ? last_ : "none");    \
        _exit(1);                                                          \
    } while (0)

#define CHECK(condition)                                                   \
    do {                                                                   \
        if (!(condition))                                                  \
            FAIL("%s is false", #condition);                               \
    } while (0)

#define CHECK_EQ(actual, expected)                                         \
    do {                                                                   \
        long long a_ = (long long)(actual), e_ = (long long)(expected);    \
        if (a_ != e_)                                                      \
            FAIL("%s is %lld (%#llx), not %s (%lld)", #actual, a_, a_, #expected, e_); \
    } while (0)

#define CHECK_OK(call) CHECK_EQ(call, VIP_SUCCESS)

#define CHECK_CONTAINS(text, part)                                         \
    do {                                                                   \
        const char *t_ = (text), *p_ = (part);                             \
        if (!strstr(t_, p_))                                               \
            FAIL("\"%s\" lacks \"%s\"", t_, p_);                           \
    } while (0)

static inline long now_ms(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000 + now.tv_nsec / 1000000;
}

#define AWAIT(condition)                                                   \
    do {                                                                   \
        for (long end_ = now_ms() + PATIENCE_MS; !(condition); sched_yield()) \
            if (now_ms() > end_)                                           \
                FAIL("%s never came true", #condition);                    \
    } while (0)

/* Processes */

typedef struct {
    pid_t pid;
    int line; /* a socket to the process, for what the library must not see */
} Peer;

/* In a peer, the line to the process that started it. */
static Peer parent __attribute__((unused));

static inline Peer start_peer(void (*body)(void))
{
    int ends[2];
    CHECK_EQ(socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends), 0);
    fflush(NULL);
    pid_t pid = fork();
    CHECK(pid >= 0);
    close(ends[pid == 0 ? 0 : 1]);
    if (pid > 0)
        return (Peer){pid, ends[0]};
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    alarm(DEADLINE_S);
    parent = (Peer){getppid(), ends[1]};
    body();
    exit(0);
}

/* Returns the status, as waitpid gives it. */
static inline int reap(Peer peer)
{
    int status;
    while (waitpid(peer.pid, &status, 0) < 0)
        CHECK_EQ(errno, EINTR);
    close(peer.line);
    return status;
}

#define JOIN(peer) CHECK_EQ(reap(peer), 0)

static inline void tell(Peer peer, uint64_t value)
{
    CHECK_EQ(send(peer.line, &value, sizeof value, MSG_NOSIGNAL), sizeof value);
}

static inline uint64_t hear(Peer peer)
{
    uint64_t value;
    CHECK_EQ(TEMP_FAILURE_RETRY(recv(peer.line, &value, sizeof value, MSG_WAITALL)), sizeof value);
    return value;
}

static inline void meet(Peer peer)
{
    tell(peer, 0);
    hear(peer);
}

static int failed_cases __attribute__((unused));

static inline void run_case(const char *name, void (*body)(void))
{
    long start = now_ms();
    int status = reap(start_peer(body));
    const char *verdict = status == 0 ? "ok" : WTERMSIG(status) == SIGALRM ? "HUNG" : "FAILED";
    printf("%-6s %s (status %#x, %ld ms)\n", verdict, name, status, now_ms() - start);
    failed_cases += status != 0;
}

/* main runs each case with this, and then returns failed_cases. */
#define RUN(body) run_case(#body, body)

/* The entries of a folder such as /proc/self/fd. */
static inline int count_entries(const char *path)
{
    int count = 0;
    DIR *folder = opendir(path);
    CHECK(folder);
    for (struct dirent *entry; (entry = readdir(folder));)
        count += entry->d_name[0] != '.';
    closedir(folder);
    return count;
}

/* Addresses */

typedef union {
    VIP_NET_ADDRESS net;
    VIP_UINT8 bytes[128];
} Address;

static inline VIP_UINT8 *host_of(Address *address)
{
    return address->bytes + offsetof(VIP_NET_ADDRESS, HostAddress);
}

static inline VIP_UINT8 *discriminator_of(Address *address)
{
    return host_of(address) + address->net.HostAddressLen;
}

static inline void set_discriminator(Address *address, const void *bytes, size_t len)
{
    address->net.DiscriminatorLen = len;
    memcpy(discriminator_of(address), bytes, len);
}

static inline Address address_on(VIP_NIC_HANDLE nic, const void *discriminator, size_t len)
{
    VIP_NIC_ATTRIBUTES attributes;
    Address address = {.bytes = {0}};
    CHECK_OK(VipQueryNic(nic, &attributes));
    address.net.HostAddressLen = attributes.NicAddressLen;
    memcpy(host_of(&address), attributes.LocalNicAddress, attributes.NicAddressLen);
    set_discriminator(&address, discriminator, len);
    return address;
}

static inline Address named(VIP_NIC_HANDLE nic, const char *name)
{
    return address_on(nic, name, strlen(name));
}

/* Endpoints */

enum { ARENA_BYTES = 8 << 20, TRANSFER_BYTES = 1 << 20 };

typedef struct {
    VIP_NIC_HANDLE nic;
    VIP_PROTECTION_HANDLE tag;
    VIP_MEM_HANDLE memory; /* covers the arena, and allows RDMA writes */
    char *arena;
    size_t used;
} Endpoint;

static inline VIP_MEM_HANDLE register_range(Endpoint *e, const void *start, size_t len, int writable)
{
    VIP_MEM_ATTRIBUTES attributes = {e->tag, writable, VIP_FALSE};
    VIP_MEM_HANDLE memory;
    CHECK_OK(VipRegisterMem(e->nic, (void *)start, len, &attributes, &memory));
    return memory;
}

static inline char *map_pages(size_t len)
{
    char *pages = mmap(NULL, len, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    CHECK(pages != MAP_FAILED);
    return pages;
}

static inline Endpoint open_device(const char *device)
{
    Endpoint e = {.arena = map_pages(ARENA_BYTES)};
    CHECK_OK(VipOpenNic(device, &e.nic));
    CHECK_OK(VipCreatePtag(e.nic, &e.tag));
    e.memory = register_range(&e, e.arena, ARENA_BYTES, VIP_TRUE);
    return e;
}

static inline Endpoint open_endpoint(void)
{
    return open_device("nic0");
}

/* Zeroed arena memory, aligned for a descriptor. */
static inline void *take(Endpoint *e, size_t len)
{
    void *start = e->arena + e->used;
    e->used += (len + 63) & ~(size_t)63;
    CHECK(e->used <= ARENA_BYTES);
    return start;
}

static inline VIP_VI_HANDLE create_vi_on(Endpoint *e, int level, VIP_CQ_HANDLE send_cq,
                                         VIP_CQ_HANDLE recv_cq)
{
    VIP_VI_ATTRIBUTES attributes = {level, TRANSFER_BYTES, 0, e->tag, VIP_TRUE, VIP_FALSE};
    VIP_VI_HANDLE vi;
    CHECK_OK(VipCreateVi(e->nic, &attributes, send_cq, recv_cq, &vi));
    return vi;
}

static inline VIP_VI_HANDLE create_vi(Endpoint *e)
{
    return create_vi_on(e, VIP_SERVICE_RELIABLE_DELIVERY, NULL, NULL);
}

static inline VIP_VI_STATE state_of(VIP_VI_HANDLE vi)
{
    VIP_VI_STATE state;
    VIP_VI_ATTRIBUTES attributes;
    VIP_BOOLEAN send_empty, recv_empty;
    CHECK_OK(VipQueryVi(vi, &state, &attributes, &send_empty, &recv_empty));
    return state;
}

/* Connections */

static inline void accept_on(Endpoint *e, VIP_VI_HANDLE vi, const char *name)
{
    Address local = named(e->nic, name), remote;
    VIP_VI_ATTRIBUTES attributes;
    VIP_CONN_HANDLE conn;
    CHECK_OK(VipConnectWait(e->nic, &local.net, PATIENCE_MS, &remote.net, &attributes, &conn));
    CHECK_OK(VipConnectAccept(conn, vi));
}

/* Asks again on VIP_NO_MATCH alone, as the old programs do. */
static inline void request(VIP_VI_HANDLE vi, Address *local, Address *remote)
{
    VIP_VI_ATTRIBUTES attributes;
    VIP_RETURN result;
    AWAIT((result = VipConnectRequest(vi, &local->net, &remote->net, PATIENCE_MS, &attributes))
          != VIP_NO_MATCH);
    CHECK_OK(result);
}

static inline void connect_to(Endpoint *e, VIP_VI_HANDLE vi, const char *name)
{
    Address local = named(e->nic, "client"), remote = named(e->nic, name);
    request(vi, &local, &remote);
}

/* Descriptors */

static inline VIP_DESCRIPTOR *message(Endpoint *e, const void *buffer, size_t len)
{
    VIP_DESCRIPTOR *d = take(e, sizeof *d);
    d->CS.SegCount = 1;
    d->CS.Length = len;
    d->DS[0].Local = (VIP_DATA_SEGMENT){{.Address = (void *)buffer}, e->memory, len};
    return d;
}

static inline VIP_DESCRIPTOR *rdma_write(Endpoint *e, const void *buffer, size_t len,
                                         VIP_ADDRESS_SEGMENT target)
{
    VIP_DESCRIPTOR *d = message(e, buffer, len);
    d->CS.Control = VIP_CONTROL_OP_RDMAWRITE;
    d->CS.SegCount = 2;
    d->DS[1] = d->DS[0];
    d->DS[0].Remote = target;
    return d;
}

static inline void tell_target(Peer peer, void *address, VIP_MEM_HANDLE memory)
{
    tell(peer, (uintptr_t)address);
    tell(peer, memory);
}

static inline VIP_ADDRESS_SEGMENT hear_target(Peer peer)
{
    VIP_ADDRESS_SEGMENT target = {.Data.AddressBits = hear(peer)};
    target.Handle = hear(peer);
    return target;
}

static inline void *data_of(VIP_DESCRIPTOR *d)
{
    return d->DS[0].Local.Data.Address;
}

static inline VIP_DESCRIPTOR *post_receive(Endpoint *e, VIP_VI_HANDLE vi, size_t len)
{
    VIP_DESCRIPTOR *d = message(e, take(e, len), len);
    CHECK_OK(VipPostRecv(vi, d, e->memory));
    return d;
}

static inline VIP_DESCRIPTOR *post_number(Endpoint *e, VIP_VI_HANDLE vi, int number)
{
    VIP_DESCRIPTOR *d = message(e, take(e, sizeof number), sizeof number);
    *(int *)data_of(d) = number;
    CHECK_OK(VipPostSend(vi, d, e->memory));
    return d;
}

static inline VIP_DESCRIPTOR *sent(VIP_VI_HANDLE vi)
{
    VIP_DESCRIPTOR *d = NULL;
    VIP_RETURN result = VipSendWait(vi, PATIENCE_MS, &d);
    if (result != VIP_SUCCESS)
        FAIL("a send gave %s, status %#x", VipxReturnText(result), d ? d->CS.Status : 0);
    return d;
}

static inline VIP_DESCRIPTOR *received(VIP_VI_HANDLE vi)
{
    VIP_DESCRIPTOR *d = NULL;
    VIP_RETURN result = VipRecvWait(vi, PATIENCE_MS, &d);
    if (result != VIP_SUCCESS)
        FAIL("a receive gave %s, status %#x", VipxReturnText(result), d ? d->CS.Status : 0);
    return d;
}

static inline void transmit(Endpoint *e, VIP_VI_HANDLE vi, VIP_DESCRIPTOR *d)
{
    CHECK_OK(VipPostSend(vi, d, e->memory));
    CHECK(sent(vi) == d);
}

static inline void send_number(Endpoint *e, VIP_VI_HANDLE vi, int number)
{
    VIP_DESCRIPTOR *d = post_number(e, vi, number);
    CHECK(sent(vi) == d);
}

static inline int received_number(VIP_VI_HANDLE vi)
{
    VIP_DESCRIPTOR *d = received(vi);
    CHECK_EQ(d->CS.Length, sizeof(int));
    return *(int *)data_of(d);
}

/* A pattern whose period, 251, divides no buffer or chunk size. */
static inline void fill(void *buffer, size_t len, unsigned seed)
{
    for (size_t i = 0; i < len; i++)
        ((unsigned char *)buffer)[i] = 1 + (seed + i) % 251;
}

static inline int is_filled(const void *buffer, size_t len, unsigned seed)
{
    for (size_t i = 0; i < len; i++)
        if (((const unsigned char *)buffer)[i] != 1 + (seed + i) % 251)
            return 0;
    return 1;
}

/* Errors that reach the handler */

/* A bit for each VIP_ERROR_CODE that has been reported. */
static _Atomic unsigned reported_errors __attribute__((unused));

static inline void record_error(VIP_PVOID context, VIP_ERROR_DESCRIPTOR *error)
{
    (void)context;
    reported_errors |= 1u << error->ErrorCode;
}

#endif
