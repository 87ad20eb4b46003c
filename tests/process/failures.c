/*
 * The Nth resource that a call acquires is refused, for each N in turn. The call must undo its
 * work, and succeed the next time. The definitions here stand in for libc's, and a seccomp filter
 * catches the system calls that the library makes itself.
 */
#include "../support/c/cases.h"
#include "../support/c/sandbox.h"

#include <dlfcn.h>
#include <ifaddrs.h>
#include <sys/epoll.h>
#include <sys/resource.h>

static atomic_int countdown;
static const char *_Atomic refused;

/* Whether to refuse memory, rather than the rest, and whether to go on once it has been refused. */
static enum { OTHERS, ONE_ALLOCATION, ALL_LATER_ALLOCATIONS, MODES } mode;
static atomic_bool is_out_of_memory;
static _Thread_local bool is_exempt;

static bool counts_down_to(const char *name)
{
    if (is_exempt || countdown <= 0 || --countdown != 0)
        return false;
    refused = name;
    return true;
}

static bool refuses(const char *name)
{
    return mode == OTHERS && counts_down_to(name);
}

static bool refuses_memory(const char *name)
{
    bool is_nth = mode != OTHERS && counts_down_to(name);
    if (is_nth && mode == ALL_LATER_ALLOCATIONS)
        is_out_of_memory = true;
    return (is_nth || (is_out_of_memory && !is_exempt)) && (errno = ENOMEM);
}

void *__libc_malloc(size_t), *__libc_calloc(size_t, size_t), *__libc_realloc(void *, size_t),
    *__libc_memalign(size_t, size_t);

void *malloc(size_t size)
{
    return refuses_memory("malloc") ? NULL : __libc_malloc(size);
}

void *calloc(size_t count, size_t size)
{
    return refuses_memory("calloc") ? NULL : __libc_calloc(count, size);
}

void *realloc(void *block, size_t size)
{
    return refuses_memory("realloc") ? NULL : __libc_realloc(block, size);
}

int posix_memalign(void **block, size_t alignment, size_t size)
{
    *block = refuses_memory("posix_memalign") ? NULL : __libc_memalign(alignment, size);
    return *block ? 0 : ENOMEM;
}

#define REAL(name) ((__typeof__(&name))dlsym(RTLD_NEXT, #name))

#define STAND_IN(type, name, parameters, arguments, acquires, error, failure) \
    type name parameters                                                   \
    {                                                                      \
        if (!(acquires) || !refuses(#name))                                \
            return REAL(name) arguments;                                   \
        errno = error;                                                     \
        return failure;                                                    \
    }

STAND_IN(int, getifaddrs, (struct ifaddrs **a), (a), true, EMFILE, -1)
STAND_IN(void *, mmap, (void *a, size_t b, int c, int d, int e, off_t f), (a, b, c, d, e, f),
         d & MAP_SHARED, ENOMEM, MAP_FAILED)
STAND_IN(int, madvise, (void *a, size_t b, int c), (a, b, c), c == MADV_DONTFORK, EAGAIN, -1)
STAND_IN(int, pthread_create, (pthread_t *a, const pthread_attr_t *b, void *(*c)(void *), void *d),
         (a, b, c, d), true, EAGAIN, EAGAIN)

static const struct trapped {
    long number;
    const char *name;
    int error;
} trapped[] = {
    {SYS_socket, "socket", EMFILE},
    {SYS_bind, "bind", ENOMEM},
    {SYS_listen, "listen", ENOMEM},
    {SYS_connect, "connect", ENOBUFS},
    {SYS_accept4, "accept4", EMFILE},
    {SYS_sendmsg, "sendmsg", ETOOMANYREFS},
    {SYS_epoll_create1, "epoll_create1", EMFILE},
    {SYS_epoll_ctl, "epoll_ctl", ENOSPC},
    {SYS_eventfd2, "eventfd", EMFILE},
    {SYS_memfd_create, "memfd_create", EMFILE},
    {SYS_ftruncate, "ftruncate", ENOSPC},
};

/* None of those calls has a sixth argument. With this one, the filter lets it through. */
enum { LET_THROUGH = 0x7e57ab1e };

static bool acquires(long number, const long *arguments)
{
    if (number == SYS_sendmsg)
        return ((struct msghdr *)arguments[1])->msg_controllen != 0;
    return number != SYS_epoll_ctl || arguments[1] == EPOLL_CTL_ADD;
}

static void on_trapped_call(int signal, siginfo_t *info, void *context)
{
    (void)signal;
    mcontext_t *state = &((ucontext_t *)context)->uc_mcontext;
#ifdef __x86_64__
    greg_t *r = state->gregs, *result = &r[REG_RAX];
    long a[] = {r[REG_RDI], r[REG_RSI], r[REG_RDX], r[REG_R10]};
#else
    long *a = (long *)state->regs, *result = a;
#endif
    int saved = errno;
    const struct trapped *call = trapped;
    while (call->number != info->si_syscall)
        call++;
    if (acquires(call->number, a) && refuses(call->name)) {
        *result = -call->error;
    } else {
        long made = syscall(call->number, a[0], a[1], a[2], a[3], 0L, (long)LET_THROUGH);
        *result = made < 0 ? -errno : made;
    }
    errno = saved;
}

__attribute__((constructor)) static void trap_calls(void)
{
    enum { CALLS = COUNT(trapped) };
    struct sock_filter rules[CALLS + 5] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, args[5])),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, LET_THROUGH, CALLS + 1, 0),
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
        [CALLS + 3] = BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_TRAP),
    };
    for (int i = 0; i < CALLS; i++)
        rules[3 + i] =
            (struct sock_filter)BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, trapped[i].number, CALLS - i, 0);
    struct sigaction action = {.sa_sigaction = on_trapped_call, .sa_flags = SA_SIGINFO};
    CHECK_EQ(sigaction(SIGSYS, &action, NULL), 0);
    install_filter(rules, COUNT(rules));
}

/* What each call is tried on. */
static Endpoint e;
static VIP_VI_HANDLE vis[2];
static VIP_CQ_HANDLE cq;
static VIPX_SRQ_HANDLE srq;
static VIPX_LISTENER_HANDLE listener;

static void set_up(void)
{
    e = open_endpoint();
    for (int i = 0; i < 2; i++)
        vis[i] = create_vi(&e);
    CHECK_OK(VipCreateCQ(e.nic, 8, &cq));
    CHECK_OK(VipxCreateSrq(e.nic, e.tag, &srq));
}

/* Each of these is refused if a failed call has left a count behind. */
static void tear_down(void)
{
    for (int i = 0; i < 2; i++) {
        CHECK_OK(VipDisconnect(vis[i]));
        CHECK_OK(VipDestroyVi(vis[i]));
    }
    CHECK_OK(VipDestroyCQ(cq));
    CHECK_OK(VipxDestroySrq(srq));
    CHECK_OK(VipDeregisterMem(e.nic, e.arena, e.memory));
    CHECK_OK(VipDestroyPtag(e.nic, e.tag));
    close_endpoint(&e);
}

static void set_up_listener(void)
{
    set_up();
    Address local = named(e.nic, "server");
    CHECK_OK(VipxListen(e.nic, &local.net, &listener));
}

static void nothing(void)
{
}

/* Calls that stay within the process */

static VIP_RETURN open_nic(void)
{
    VIP_RETURN result = VipOpenNic("nic0", &e.nic);
    return result ? result : VipCloseNic(e.nic);
}

static VIP_RETURN create_and_register(void)
{
    VIP_VI_ATTRIBUTES attributes = {VIP_SERVICE_UNRELIABLE, 4096, 0, e.tag, 0, 0};
    VIP_VI_HANDLE vi;
    VIP_MEM_HANDLE memory;
    return VipCreateVi(e.nic, &attributes, cq, cq, &vi)
               ?: VipDestroyVi(vi)
               ?: VipRegisterMem(e.nic, e.arena, 4096, &(VIP_MEM_ATTRIBUTES){e.tag, 1, 1}, &memory)
               ?: VipDeregisterMem(e.nic, e.arena, memory);
}

static VIP_RETURN allocate(void)
{
    void *address;
    VIP_MEM_HANDLE memory;
    return VipxAllocMem(e.nic, 4096, &(VIP_MEM_ATTRIBUTES){e.tag, 1, 1}, &address, &memory)
               ?: VipxFreeMem(e.nic, address, memory);
}

static void on_descriptor(void *context, VIP_NIC_HANDLE nic, VIP_VI_HANDLE vi, VIP_DESCRIPTOR *d)
{
    (void)nic, (void)vi;
    CHECK(d == context);
    reported_errors = 1;
}

/* A registration left over from the failed call would take the descriptor, and not know it. */
static VIP_RETURN notify_of_send(void)
{
    VIP_DESCRIPTOR *d = message(&e, e.arena, 8);
    VIP_RETURN result = VipSendNotify(vis[0], d, on_descriptor);
    if (result == VIP_SUCCESS) {
        reported_errors = 0;
        countdown = 0;
        is_out_of_memory = false;
        CHECK_OK(VipPostSend(vis[0], d, e.memory));
        AWAIT(reported_errors);
    }
    return result;
}

static void on_entry(void *context, VIP_NIC_HANDLE nic, VIP_VI_HANDLE vi, VIP_BOOLEAN is_recv)
{
    FAIL("a handler ran: %p %p %p %d", context, nic, vi, is_recv);
}

static VIP_RETURN notify_of_entry(void)
{
    return VipCQNotify(cq, NULL, on_entry);
}

static void on_low_water(void *context, VIP_NIC_HANDLE nic, VIPX_SRQ_HANDLE handle)
{
    (void)context, (void)nic;
    CHECK(handle == srq);
}

static VIP_RETURN notify_of_low_water(void)
{
    return VipxSrqNotify(srq, 1, NULL, on_low_water);
}

static VIP_RETURN set_error_handler(void)
{
    return VipErrorCallback(e.nic, NULL, record_error);
}

static VIP_RETURN get_vi_event(void)
{
    return VipxRecvEventFd(vis[0], &(int){0});
}

static VIP_RETURN get_cq_event(void)
{
    return VipxCQEventFd(cq, &(int){0});
}

static VIP_RETURN get_listener_event(void)
{
    return VipxListenerEventFd(listener, &(int){0});
}

static void set_up_suspended(void)
{
    set_up();
    CHECK_OK(set_error_handler());
    CHECK_OK(VipxSuspend(PATIENCE_MS, 0));
}

/* Connections, with both ends in this process */

/* A failure may also come just after the handshake, and then breaks the new connection. */
static VIP_RETURN use_and_disconnect(VIP_RETURN result)
{
    VIP_DESCRIPTOR *d;
    VIP_DESCRIPTOR *in = message(&e, take(&e, sizeof(int)), sizeof(int));
    VIP_DESCRIPTOR *out = message(&e, take(&e, sizeof(int)), sizeof(int));
    *(int *)data_of(out) = 7;
    result = result ?: VipPostRecv(vis[1], in, e.memory) ?: VipPostSend(vis[0], out, e.memory);
    if (result == VIP_SUCCESS) {
        result = VipRecvWait(vis[1], PATIENCE_MS, &d);
        CHECK(result == VIP_SUCCESS ? *(int *)data_of(d) == 7 : result == VIP_DESCRIPTOR_ERROR);
        CHECK(VipSendWait(vis[0], PATIENCE_MS, &d) != VIP_TIMEOUT);
    }
    for (int i = 0; i < 2; i++)
        CHECK_OK(VipDisconnect(vis[i]));
    VipRecvDone(vis[1], &d);
    return result;
}

static VIP_RETURN connect_as_peers(void)
{
    Address names[] = {named(e.nic, "one"), named(e.nic, "other")};
    VIP_VI_ATTRIBUTES attributes;
    VIP_RETURN results[2];
    for (int i = 0; i < 2; i++)
        results[i] =
            VipConnectPeerRequest(vis[i], &names[i].net, &names[!i].net, PATIENCE_MS) ?: VIP_NOT_DONE;
    /* Once one end has failed, the other would only sit out its time-out. */
    for (int i = 0; results[0] || results[1]; i = !i, sched_yield()) {
        if (results[i] == VIP_NOT_DONE)
            results[i] = VipConnectPeerDone(vis[i], &attributes);
        if (results[i] > VIP_NOT_DONE) {
            CHECK_EQ(state_of(vis[i]), VIP_STATE_IDLE);
            return use_and_disconnect(results[i]);
        }
    }
    return use_and_disconnect(VIP_SUCCESS);
}

static _Atomic VIP_RETURN client_result;

static void *be_the_client(void *unused)
{
    Address local = named(e.nic, "client"), remote = named(e.nic, "server");
    VIP_VI_ATTRIBUTES attributes;
    client_result = VipConnectRequest(vis[0], &local.net, &remote.net, PATIENCE_MS, &attributes);
    return unused;
}

static VIP_RETURN connect_as_client_and_server(void)
{
    Address local = named(e.nic, "server"), remote;
    VIP_VI_ATTRIBUTES attributes;
    VIP_CONN_HANDLE conn;
    pthread_t client;
    VIP_RETURN result = VipxListen(e.nic, &local.net, &listener);
    if (result != VIP_SUCCESS)
        return result;
    client_result = VIP_NOT_DONE;
    is_exempt = true;
    CHECK_EQ(pthread_create(&client, NULL, be_the_client, NULL), 0);
    is_exempt = false;
    do
        result = VipxListenerWait(listener, 2, &remote.net, &attributes, &conn);
    while (result == VIP_TIMEOUT && client_result == VIP_NOT_DONE);
    if (result == VIP_SUCCESS && (result = VipConnectAccept(conn, vis[1])) != VIP_SUCCESS) {
        CHECK_EQ(state_of(vis[1]), VIP_STATE_IDLE);
        VipConnectReject(conn);
    }
    VIP_RETURN first = client_result > VIP_NOT_DONE && result == VIP_TIMEOUT ? client_result : result;
    AWAIT(client_result != VIP_NOT_DONE || (first && VipDisconnect(vis[0])));
    CHECK_EQ(pthread_join(client, NULL), 0);
    CHECK_OK(VipxCloseListener(listener));
    return use_and_disconnect(first ? first : client_result);
}

/* The sweep */

typedef struct {
    void (*set_up)(void), (*tear_down)(void);
    VIP_RETURN (*call)(void);
    int least_acquisitions;
    bool is_connection; /* the port stays open afterwards, and the other end has its own codes */
} Subject;

static bool is_back_to(Census before, bool may_have_opened_port)
{
    Census now = take_census();
    int new_fds = now.descriptors - before.descriptors;
    return now.threads == before.threads && now.mappings == before.mappings
           && (new_fds == 0 || new_fds == may_have_opened_port);
}

/* Returns whether the call got as far as its Nth acquisition. */
static bool refuse_nth(const Subject *subject, int n)
{
    Census unopened = take_census();
    subject->set_up();
    AWAIT(subject->set_up != set_up_suspended || thread_count() == unopened.threads);
    Census before = take_census();
    refused = NULL;
    countdown = n;
    long start = now_ms();
    VIP_RETURN result = subject->call();
    countdown = 0;
    is_out_of_memory = false;
    const char *name = refused;
    printf("  %d, %s: %s, %ld ms\n", n, name ? name : "none", VipxReturnText(result),
           now_ms() - start);
    CHECK(now_ms() - start < PATIENCE_MS);
    if (result != VIP_SUCCESS) {
        CHECK(name);
        if (!subject->is_connection)
            CHECK_EQ(result, VIP_ERROR_RESOURCE);
        AWAIT(is_back_to(before, subject->is_connection && runs_on("tcp")));
        CHECK_OK(subject->call());
    }
    subject->tear_down();
    AWAIT_CENSUS(unopened);
    return name;
}

static void sweep(Subject subject)
{
    /* A failure that leads to a loop must not take the machine along. */
    CHECK_EQ(setrlimit(RLIMIT_AS, &(struct rlimit){4ul << 30, 4ul << 30}), 0);
    for (mode = 0; mode < MODES; mode++) {
        int n = 1;
        for (; refuse_nth(&subject, n); n++)
            alarm(DEADLINE_S);
        /* Fewer would mean that the library has got past the stand-ins. */
        CHECK(n > (mode == OTHERS ? subject.least_acquisitions : 1));
    }
}

CASE(open_is_undone)
{
    sweep((Subject){nothing, nothing, open_nic, 3, false});
}

CASE(create_and_register_is_undone)
{
    sweep((Subject){set_up, tear_down, create_and_register, 0, false});
}

CASE(allocate_is_undone)
{
    sweep((Subject){set_up, tear_down, allocate, 3, false});
}

CASE(send_notify_is_undone)
{
    sweep((Subject){set_up, tear_down, notify_of_send, 1, false});
}

CASE(cq_notify_is_undone)
{
    sweep((Subject){set_up, tear_down, notify_of_entry, 1, false});
}

CASE(low_water_notify_is_undone)
{
    sweep((Subject){set_up, tear_down, notify_of_low_water, 1, false});
}

CASE(error_handler_is_undone)
{
    sweep((Subject){set_up, tear_down, set_error_handler, 1, false});
}

CASE(vi_event_is_undone)
{
    sweep((Subject){set_up, tear_down, get_vi_event, 1, false});
}

CASE(cq_event_is_undone)
{
    sweep((Subject){set_up, tear_down, get_cq_event, 1, false});
}

CASE(listener_event_is_undone)
{
    sweep((Subject){set_up_listener, tear_down, get_listener_event, 1, false});
}

CASE(resume_is_undone)
{
    sweep((Subject){set_up_suspended, tear_down, VipxResume, 2, false});
}

CASE(peer_request_is_undone)
{
    sweep((Subject){set_up, tear_down, connect_as_peers, 8, true});
}

CASE(request_and_accept_is_undone)
{
    sweep((Subject){set_up, tear_down, connect_as_client_and_server, 8, true});
}
