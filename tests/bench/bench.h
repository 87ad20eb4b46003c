/* What the benchmarks share: two processes, each with a NIC and a connected VI. */
#ifndef BENCH_H
#define BENCH_H

#define _GNU_SOURCE
#include <errno.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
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
#include <sys/syscall.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>
#include <vipl_ext.h>

#define MUST(condition) \
    do { \
        if (!(condition)) { \
            fprintf(stderr, "%s:%d: %s: %s\n", __FILE__, __LINE__, #condition, VipxLastErrorText()); \
            exit(1); \
        } \
    } while (0)
#define OK(call) MUST((call) == VIP_SUCCESS)

typedef struct {
    char *at;
    VIP_MEM_HANDLE handle;
} memory;

static VIP_NIC_HANDLE nic;
static VIP_PROTECTION_HANDLE ptag;
static VIP_RELIABILITY_LEVEL level = VIP_SERVICE_RELIABLE_DELIVERY;
static memory descriptors;
/* The first process measures. Its peer's id is 0 in the second. */
static pid_t second;
static pid_t first;
static int line;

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
    MUST(!sched_setaffinity(0, sizeof set, &set));
}

/* Makes the kernel refuse copies between processes, as containers and Yama do. */
static inline void refuse_kernel_copies(void)
{
    struct sock_filter rules[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_process_vm_writev, 1, 0),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_process_vm_readv, 0, 1),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EPERM),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
    };
    struct sock_fprog program = { sizeof rules / sizeof *rules, rules };
    MUST(!prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) && !prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program));
}

/* Swaps a value with the other process, and so also waits for it. */
static inline void swap(void *value, size_t size)
{
    MUST(write(line, value, size) == (ssize_t)size && recv(line, value, size, MSG_WAITALL) == (ssize_t)size);
}

static inline void meet(void)
{
    swap(&(char){ 0 }, 1);
}

static inline memory registered(size_t size)
{
    VIP_MEM_ATTRIBUTES attributes = { ptag, VIP_TRUE, VIP_TRUE };
    memory made = { mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_POPULATE, -1, 0), 0 };
    MUST(made.at != MAP_FAILED);
    OK(VipRegisterMem(nic, made.at, size, &attributes, &made.handle));
    return made;
}

static inline memory allocated(size_t size)
{
    VIP_MEM_ATTRIBUTES attributes = { ptag, VIP_TRUE, VIP_TRUE };
    memory made;
    OK(VipxAllocMem(nic, size, &attributes, (VIP_PVOID *)&made.at, &made.handle));
    return made;
}

static inline void open_nic(void)
{
    OK(VipOpenNic("nic0", &nic));
    OK(VipCreatePtag(nic, &ptag));
    descriptors = registered(1 << 20);
}

/* Forks the second process. With `pinned`, each has one core for all its threads. */
static inline void split(int pinned)
{
    int ends[2];
    MUST(!socketpair(AF_UNIX, SOCK_STREAM, 0, ends));
    first = getpid();
    MUST((second = fork()) >= 0);
    if (!second)
        prctl(PR_SET_PDEATHSIG, SIGKILL);
    line = ends[!second];
    close(ends[!!second]);
    if (pinned)
        pin(!second);
}

/* Only the first process returns. */
static inline void finish(void)
{
    int status;
    meet();
    if (!second)
        exit(0);
    MUST(waitpid(second, &status, 0) == second && status == 0);
}

static inline VIP_VI_HANDLE create_vi(VIP_CQ_HANDLE recv_cq)
{
    VIP_VI_ATTRIBUTES attributes = { level, 1 << 24, NULL, ptag, VIP_TRUE, VIP_TRUE };
    VIP_VI_HANDLE vi;
    OK(VipCreateVi(nic, &attributes, NULL, recv_cq, &vi));
    return vi;
}

typedef union {
    VIP_NET_ADDRESS address;
    unsigned char bytes[64];
} address;

static inline address address_of(int name)
{
    VIP_NIC_ATTRIBUTES attributes;
    address made;
    OK(VipQueryNic(nic, &attributes));
    made.address.HostAddressLen = attributes.NicAddressLen;
    made.address.DiscriminatorLen = sizeof name;
    memcpy(made.bytes + 4, attributes.LocalNicAddress, attributes.NicAddressLen);
    memcpy(made.bytes + 4 + attributes.NicAddressLen, &name, sizeof name);
    return made;
}

/* Connects to the VI for which the other process calls this. */
static inline VIP_VI_HANDLE connect_vi(VIP_VI_HANDLE vi)
{
    address server = address_of(first), client = address_of(0);
    VIP_VI_ATTRIBUTES attributes;
    VIP_CONN_HANDLE conn;
    VIP_RETURN code;
    if (second) {
        while ((code = VipConnectRequest(vi, &client.address, &server.address, 30000, &attributes)) == VIP_NO_MATCH) {}
        OK(code);
    } else {
        OK(VipConnectWait(nic, &server.address, 30000, &client.address, &attributes, &conn));
        OK(VipConnectAccept(conn, vi));
    }
    return vi;
}

/* A send or a receive, or with `remote`, an RDMA write. */
static inline VIP_DESCRIPTOR *describe(const memory *remote, memory local, size_t size)
{
    static size_t used;
    VIP_DESCRIPTOR *made = (VIP_DESCRIPTOR *)descriptors.at + __atomic_fetch_add(&used, 1, __ATOMIC_RELAXED);
    made->CS.Control = remote ? VIP_CONTROL_OP_RDMAWRITE : VIP_CONTROL_OP_SENDRECV;
    made->CS.SegCount = remote ? 2 : 1;
    made->CS.Length = size;
    if (remote)
        made->DS[0].Remote = (VIP_ADDRESS_SEGMENT){ { .Address = remote->at }, remote->handle, 0 };
    made->DS[!!remote].Local = (VIP_DATA_SEGMENT){ { .Address = local.at }, local.handle, size };
    return made;
}

static inline void post_send(VIP_VI_HANDLE vi, VIP_DESCRIPTOR *descriptor)
{
    OK(VipPostSend(vi, descriptor, descriptors.handle));
}

static inline void post_recv(VIP_VI_HANDLE vi, VIP_DESCRIPTOR *descriptor)
{
    OK(VipPostRecv(vi, descriptor, descriptors.handle));
}

static inline VIP_DESCRIPTOR *spin_on(VIP_RETURN (*done)(VIP_VI_HANDLE, VIP_DESCRIPTOR **), VIP_VI_HANDLE vi)
{
    VIP_DESCRIPTOR *found;
    VIP_RETURN code;
    while ((code = done(vi, &found)) == VIP_NOT_DONE) {}
    OK(code);
    return found;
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
