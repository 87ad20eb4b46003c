/* The library is a guest: it leaves the process's signals, children, exit and forks alone. */
#include "../support/c/cases.h"

#include <dlfcn.h>
#include <limits.h>
#include <sys/sendfile.h>

enum { MAX_FD = 1024 };

typedef struct {
    Endpoint e;
    VIP_VI_HANDLE vis[2];
    VIP_CQ_HANDLE cq;
    VIPX_SRQ_HANDLE srq;
    VIPX_LISTENER_HANDLE listener;
    int events[3];
} Everything;

static void never_on_vi(void *context, VIP_NIC_HANDLE nic, VIP_VI_HANDLE vi, VIP_DESCRIPTOR *d)
{
    FAIL("a handler ran: %p %p %p %p", context, nic, vi, (void *)d);
}

static void never_on_cq(void *context, VIP_NIC_HANDLE nic, VIP_VI_HANDLE vi, VIP_BOOLEAN is_recv)
{
    FAIL("a handler ran: %p %p %p %d", context, nic, vi, is_recv);
}

/* Makes the library start each kind of thread, and open each kind of descriptor. */
static Everything use_everything(void)
{
    Everything all = {.e = open_endpoint()};
    Endpoint *e = &all.e;
    Address own = address_on(e->nic, &(pid_t){getpid()}, sizeof(pid_t));
    void *allocated;
    VIP_MEM_HANDLE memory;
    CHECK_OK(VipErrorCallback(e->nic, NULL, record_error));
    CHECK_OK(VipCreateCQ(e->nic, 8, &all.cq));
    CHECK_OK(VipCQNotify(all.cq, NULL, never_on_cq));
    CHECK_OK(VipxCQEventFd(all.cq, &all.events[0]));
    CHECK_OK(VipxCreateSrq(e->nic, e->tag, &all.srq));
    CHECK_OK(VipxListen(e->nic, &own.net, &all.listener));
    CHECK_OK(VipxListenerEventFd(all.listener, &all.events[1]));
    CHECK_OK(VipxAllocMem(e->nic, 4096, &(VIP_MEM_ATTRIBUTES){e->tag, 1, 0}, &allocated, &memory));
    for (int i = 0; i < 2; i++)
        all.vis[i] = create_vi(e);
    connect_here(e->nic, all.vis[0], all.vis[1]);
    CHECK_OK(VipxRecvEventFd(all.vis[1], &all.events[2]));
    CHECK_OK(VipRecvNotify(all.vis[0], NULL, never_on_vi));
    VIP_ADDRESS_SEGMENT target = {{.Address = allocated}, memory, 0};
    transmit(e, all.vis[0], rdma_write(e, e->arena, 64, target));
    check_carries(e, all.vis[0], all.vis[1], 1);
    return all;
}

/* Signals */

CASE(installs_no_signal_handler)
{
    struct sigaction before[NSIG] = {0}, after[NSIG] = {0};
    for (int number = 1; number < NSIG; number++)
        sigaction(number, NULL, &before[number]);
    use_everything();
    for (int number = 1; number < NSIG; number++) {
        sigaction(number, NULL, &after[number]);
        CHECK(after[number].sa_handler == before[number].sa_handler);
        /* Nor did it install one as it was loaded. */
        CHECK(after[number].sa_handler == SIG_DFL || after[number].sa_handler == SIG_IGN);
    }
}

static uint64_t blocked_in(const char *thread)
{
    char path[PATH_MAX], text[4096];
    snprintf(path, sizeof path, "/proc/self/task/%s/status", thread);
    CHECK(read_text(path, text, sizeof text));
    return strtoull(strstr(text, "SigBlk:") + strlen("SigBlk:"), NULL, 16);
}

CASE(blocks_signals_in_its_own_threads_only)
{
    const int signals[] = {SIGHUP,  SIGINT,  SIGQUIT, SIGUSR1, SIGUSR2, SIGPIPE,  SIGALRM,
                           SIGTERM, SIGCHLD, SIGIO,   SIGPROF, SIGRTMIN, SIGRTMAX};
    char own[16];
    int others = 0;
    snprintf(own, sizeof own, "%d", getpid());
    uint64_t before = blocked_in(own);
    use_everything();
    CHECK_EQ(blocked_in(own), before);
    DIR *threads = opendir("/proc/self/task");
    for (struct dirent *entry; (entry = readdir(threads));) {
        if (entry->d_name[0] == '.' || strcmp(entry->d_name, own) == 0)
            continue;
        for (int i = 0; i < COUNT(signals); i++)
            CHECK(blocked_in(entry->d_name) >> (signals[i] - 1) & 1);
        others++;
    }
    /* Progress, errors, and the two Notify calls. */
    CHECK(others >= 4);
}

static void accept_and_die(void)
{
    Endpoint e = open_endpoint();
    VIP_VI_HANDLE vi = create_vi_on(&e, VIP_SERVICE_UNRELIABLE, NULL, NULL);
    post_receive(&e, vi, sizeof(int));
    accept_on(&e, vi, "dying");
    received(vi);
    raise(SIGKILL);
}

/* Blocked, so that one raised in this thread stays pending where it can be seen. */
static void block_signal(int number)
{
    sigset_t set;
    sigemptyset(&set);
    sigaddset(&set, number);
    signal(number, SIG_DFL);
    CHECK_EQ(pthread_sigmask(SIG_BLOCK, &set, NULL), 0);
}

static bool is_pending(int number)
{
    sigset_t pending;
    CHECK_EQ(sigpending(&pending), 0);
    return sigismember(&pending, number);
}

CASE(sending_to_the_dead_raises_no_sigpipe)
{
    block_signal(SIGPIPE);
    for (int round = 0; round < 10; round++) {
        Peer peer = start_peer(accept_and_die);
        Endpoint e = open_endpoint();
        VIP_VI_HANDLE vi = create_vi_on(&e, VIP_SERVICE_UNRELIABLE, NULL, NULL);
        VIP_DESCRIPTOR *d = message(&e, e.arena, sizeof(int));
        connect_to(&e, vi, "dying");
        AWAIT(VipPostSend(vi, d, e.memory) || VipSendWait(vi, PATIENCE_MS, &d));
        CHECK_EQ(state_of(vi), VIP_STATE_ERROR);
        close_endpoint(&e);
        CHECK_EQ(reap(peer), SIGKILL);
        CHECK(!is_pending(SIGPIPE));
    }
}

CASE(logging_to_a_broken_pipe_raises_no_sigpipe)
{
    int ends[2], original = dup(STDERR_FILENO);
    VIP_NIC_HANDLE nic;
    signal(SIGPIPE, SIG_DFL);
    CHECK_EQ(pipe(ends), 0);
    close(ends[0]);
    dup2(ends[1], STDERR_FILENO);
    setenv("VIPL_NO_SUCH_SETTING", "draws a warning", 1);
    VIP_RETURN result = VipOpenNic("nic0", &nic);
    dup2(original, STDERR_FILENO);
    CHECK_OK(result);
}

static atomic_int interruptions;

static void count_interruption(int number)
{
    (void)number;
    interruptions++;
}

enum { WAIT_MS = 60 };

#define CHECK_WAITS_IN_FULL(call, expected)                                \
    do {                                                                   \
        long start_ = now_ms(), seen_ = interruptions;                     \
        CHECK_EQ(call, expected);                                          \
        CHECK(now_ms() - start_ >= WAIT_MS - 1);                           \
        CHECK(interruptions > seen_);                                      \
    } while (0)

CASE(waits_ride_through_signals)
{
    timer_t timer;
    struct sigevent event = {.sigev_notify = SIGEV_SIGNAL, .sigev_signo = SIGUSR1};
    CHECK_EQ(sigaction(SIGUSR1, &(struct sigaction){.sa_handler = count_interruption}, NULL), 0);
    CHECK_EQ(timer_create(CLOCK_MONOTONIC, &event, &timer), 0);
    CHECK_EQ(timer_settime(timer, 0, &(struct itimerspec){{0, 200000}, {0, 1}}, NULL), 0);
    Everything all = use_everything();
    Address own = named(all.e.nic, "own"), absent = named(all.e.nic, "absent"), remote;
    VIP_VI_HANDLE idle = create_vi(&all.e), vi;
    VIP_VI_ATTRIBUTES attributes;
    VIP_CONN_HANDLE conn;
    VIP_DESCRIPTOR *d;
    VIP_BOOLEAN is_recv;
    post_receive(&all.e, all.vis[1], 8);
    CHECK_WAITS_IN_FULL(VipRecvWait(all.vis[1], WAIT_MS, &d), VIP_TIMEOUT);
    CHECK_WAITS_IN_FULL(VipCQWait(all.cq, WAIT_MS, &vi, &is_recv), VIP_TIMEOUT);
    CHECK_WAITS_IN_FULL(
        VipConnectWait(all.e.nic, &own.net, WAIT_MS, &remote.net, &attributes, &conn), VIP_TIMEOUT);
    CHECK_WAITS_IN_FULL(VipConnectPeerRequest(idle, &own.net, &absent.net, WAIT_MS)
                            ?: VipConnectPeerWait(idle, &attributes), VIP_TIMEOUT);
    CHECK_EQ(VipConnectRequest(idle, &own.net, &absent.net, WAIT_MS, &attributes), VIP_NO_MATCH);
    close_endpoint(&all.e);
}

/* Children and descriptors */

CASE(starts_no_child_process)
{
    block_signal(SIGCHLD);
    use_everything();
    CHECK(waitpid(-1, NULL, WNOHANG | __WALL) == -1 && errno == ECHILD);
    CHECK(!is_pending(SIGCHLD));
}

CASE(every_descriptor_closes_on_exec)
{
    int before[MAX_FD], opened = 0;
    for (int fd = 0; fd < MAX_FD; fd++)
        before[fd] = fcntl(fd, F_GETFD);
    use_everything();
    for (int fd = 0; fd < MAX_FD; fd++) {
        int flags = fcntl(fd, F_GETFD);
        if (before[fd] < 0 && flags >= 0) {
            CHECK(flags & FD_CLOEXEC);
            opened++;
        }
    }
    CHECK(opened > 0);
}

/* Exit and unloading */

static atomic_bool is_stuck;

static void stick_or_exit(void *exits, VIP_NIC_HANDLE nic, VIP_VI_HANDLE vi, VIP_DESCRIPTOR *d)
{
    (void)nic, (void)vi, (void)d;
    if (exits)
        exit(0);
    for (is_stuck = true;;)
        pause();
}

static void run_handler(void *exits)
{
    Everything all = use_everything();
    post_receive(&all.e, all.vis[1], sizeof(int));
    CHECK_OK(VipRecvNotify(all.vis[1], exits, stick_or_exit));
    post_number(&all.e, all.vis[0], 2);
}

CASE(exit_does_not_wait_for_a_handler)
{
    run_handler(NULL);
    AWAIT(is_stuck);
    exit(0);
}

CASE(a_handler_may_exit)
{
    run_handler("exits");
    for (;;)
        pause();
}

#define FROM(library, function) ((__typeof__(&function))dlsym(library, #function))

/* This program is linked to the library, so only a copy could ever be unloaded. */
CASE(dlclose_leaves_running_threads_their_code)
{
    Dl_info original;
    char path[32];
    CHECK(dladdr(dlsym(RTLD_NEXT, "VipOpenNic"), &original));
    int from = open(original.dli_fname, O_RDONLY), copy = memfd_create("copy", 0);
    while (sendfile(copy, from, NULL, 1 << 30) > 0)
        continue;
    snprintf(path, sizeof path, "/proc/self/fd/%d", copy);
    void *library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
    CHECK(library && FROM(library, VipOpenNic) != dlsym(RTLD_NEXT, "VipOpenNic"));
    VIP_NIC_HANDLE nic;
    Census before = take_census();
    CHECK_OK(FROM(library, VipOpenNic)("nic0", &nic));
    CHECK_OK(FROM(library, VipErrorCallback)(nic, NULL, record_error));
    CHECK_EQ(dlclose(library), 0);
    CHECK(library = dlopen(path, RTLD_NOW | RTLD_NOLOAD));
    CHECK_OK(FROM(library, VipCloseNic)(nic));
    CHECK_EQ(dlclose(library), 0);
    AWAIT_CENSUS(before);
    /* Its fork handlers must still be callable. */
    JOIN(start_peer(installs_no_signal_handler));
}

/* Forks */

static Everything inherited;
static bool is_the_programs[MAX_FD];

/* Event descriptors count as the program's, since its own poll sets name them. */
static void open_what_children_inherit(void)
{
    for (int fd = 0; fd < MAX_FD; fd++)
        is_the_programs[fd] = fcntl(fd, F_GETFD) >= 0;
    inherited = use_everything();
    for (int i = 0; i < COUNT(inherited.events); i++)
        is_the_programs[inherited.events[i]] = true;
}

static void check_only_the_programs_descriptors_are_open(void)
{
    for (int fd = 0; fd < MAX_FD; fd++) {
        char path[32], target[PATH_MAX] = "";
        int family = AF_UNSPEC;
        bool is_open = fcntl(fd, F_GETFD) >= 0;
        if (is_open == (is_the_programs[fd] || fd == parent.line))
            continue;
        snprintf(path, sizeof path, "/proc/self/fd/%d", fd);
        CHECK(readlink(path, target, sizeof target - 1) > 0);
        getsockopt(fd, SOL_SOCKET, SO_DOMAIN, &family, &(socklen_t){sizeof family});
        FAIL("the child has kept %s (address family %d)", target, family);
    }
}

static void check_inherited_handles_are_invalid(void)
{
    Endpoint *e = &inherited.e;
    VIP_DESCRIPTOR *d = message(e, e->arena, 8);
    CHECK_EQ(VipPostSend(inherited.vis[0], d, e->memory), VIP_INVALID_PARAMETER);
    CHECK_EQ(VipRecvDone(inherited.vis[1], &d), VIP_INVALID_PARAMETER);
    CHECK_EQ(VipDisconnect(inherited.vis[0]), VIP_INVALID_PARAMETER);
    CHECK_EQ(VipDestroyVi(inherited.vis[0]), VIP_INVALID_PARAMETER);
    CHECK_EQ(VipDestroyCQ(inherited.cq), VIP_INVALID_PARAMETER);
    CHECK_EQ(VipxDestroySrq(inherited.srq), VIP_INVALID_PARAMETER);
    CHECK_EQ(VipxCloseListener(inherited.listener), VIP_INVALID_PARAMETER);
    CHECK_EQ(VipDeregisterMem(e->nic, e->arena, e->memory), VIP_INVALID_PARAMETER);
    CHECK_EQ(VipCloseNic(e->nic), VIP_INVALID_PARAMETER);
}

static void start_afresh(void)
{
    check_only_the_programs_descriptors_are_open();
    CHECK_EQ(mapping_count("memfd:vipl-rings"), 0);
    check_inherited_handles_are_invalid();
    Everything own = use_everything();
    /* New objects must not bring the old handles back to life. */
    check_inherited_handles_are_invalid();
    CHECK_EQ(VipDeregisterMem(own.e.nic, inherited.e.arena, inherited.e.memory),
             VIP_INVALID_PARAMETER);
    close_endpoint(&own.e);
}

CASE(a_forked_child_starts_afresh)
{
    open_what_children_inherit();
    JOIN(start_peer(start_afresh));
    check_carries(&inherited.e, inherited.vis[0], inherited.vis[1], 2);
    CHECK_EQ(reported_errors, 0);
}

static atomic_bool is_done;
static atomic_int laps;

static void *keep_busy(void *unused)
{
    for (; !is_done; laps++) {
        Endpoint e = open_endpoint();
        VIP_VI_HANDLE from = create_vi(&e), to = create_vi(&e);
        connect_here(e.nic, from, to);
        check_carries(&e, from, to, laps);
        close_endpoint(&e);
    }
    return unused;
}

CASE(forks_while_other_threads_are_busy)
{
    pthread_t threads[3];
    open_what_children_inherit();
    for (int i = 0; i < COUNT(threads); i++)
        CHECK_EQ(pthread_create(&threads[i], NULL, keep_busy, NULL), 0);
    for (int i = 0; i < 60 || laps < 60; i++)
        JOIN(start_peer(start_afresh));
    is_done = true;
    for (int i = 0; i < COUNT(threads); i++)
        CHECK_EQ(pthread_join(threads[i], NULL), 0);
    check_carries(&inherited.e, inherited.vis[0], inherited.vis[1], 2);
}

/* Both processes live until the case's end of the line closes. */
static void connect_and_fork(void)
{
    Endpoint e = open_endpoint();
    accept_on(&e, create_vi(&e), "forking");
    pid_t child = fork();
    CHECK(child >= 0);
    if (child == 0)
        tell(parent, 0);
    _exit(read(parent.line, &(char){0}, 1));
}

CASE(a_child_does_not_hide_the_death_of_its_parent)
{
    Peer peer = start_peer(connect_and_fork);
    Endpoint e = open_endpoint();
    VIP_VI_HANDLE vi = create_vi(&e);
    connect_to(&e, vi, "forking");
    hear(peer);
    CHECK_EQ(state_of(vi), VIP_STATE_CONNECTED);
    CHECK_EQ(kill(peer.pid, SIGKILL), 0);
    AWAIT(state_of(vi) == VIP_STATE_ERROR);
    CHECK_EQ(reap(peer), SIGKILL);
}
