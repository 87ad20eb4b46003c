/* A refused or trapped system call, no /proc or an odd umask leads to a slower path or a clear error. */
#include "../support/c/cases.h"

#include <grp.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/mount.h>
#include <sys/stat.h>
#include <sys/syscall.h>

#ifndef SYS_futex_waitv
#define SYS_futex_waitv 449
#endif

static void emulate_a_missing_call(int number, siginfo_t *info, void *context)
{
    (void)number, (void)info;
#ifdef __x86_64__
    ((ucontext_t *)context)->uc_mcontext.gregs[REG_RAX] = -ENOSYS;
#else
    ((ucontext_t *)context)->uc_mcontext.regs[0] = -ENOSYS;
#endif
}

/* Runs `body` in two children: one whose sandbox refuses the call, and one whose sandbox traps it. */
static void without(int call, void (*body)(void))
{
    const unsigned actions[] = {SECCOMP_RET_ERRNO | EPERM, SECCOMP_RET_TRAP};
    for (int i = 0; i < COUNT(actions); i++) {
        struct sock_filter rules[] = {
            BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
            BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, call, 0, 1),
            BPF_STMT(BPF_RET | BPF_K, actions[i]),
            BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
        };
        struct sigaction trap = {.sa_sigaction = emulate_a_missing_call, .sa_flags = SA_SIGINFO};
        printf("system call %d, %s\n", call, i ? "trapped" : "refused");
        Peer child = fork_peer();
        if (child.pid > 0) {
            JOIN(child);
            continue;
        }
        CHECK_EQ(sigaction(SIGSYS, &trap, NULL), 0);
        CHECK_EQ(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0), 0);
        CHECK_EQ(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){4, rules}), 0);
        body();
        exit(0);
    }
}

static const char *carried_by;

/* With a handler, a wait that sleeps, and enough messages for a lock to get its bias. */
static void live(void)
{
    Endpoint e = open_endpoint();
    VIP_VI_HANDLE from = create_vi(&e), to = create_vi(&e);
    VIP_DESCRIPTOR *d = post_receive(&e, from, 8);
    CHECK_OK(VipErrorCallback(e.nic, NULL, record_error));
    connect_here(e.nic, from, to);
    CHECK_OK(VipxQueryTransport(from, &carried_by));
    CHECK_EQ(VipRecvWait(from, 2, &d), VIP_TIMEOUT);
    for (int i = 0; i < 2500; i++)
        check_carries(&e, from, to, i);
    CHECK_OK(VipDisconnect(from));
    AWAIT(reported_errors);
    close_endpoint(&e);
}

CASE_ON(shm, works_without_each_optional_call)
{
    const int calls[] = {SYS_membarrier,     SYS_futex_waitv,       SYS_sched_setattr,
                         SYS_sched_getattr,  SYS_sched_getaffinity, SYS_sched_getscheduler,
                         SYS_sched_getparam, SYS_getpriority,       SYS_munlock,
                         SYS_getrandom,      SYS_sched_yield,       SYS_prlimit64};
    for (int i = 0; i < COUNT(calls); i++)
        without(calls[i], live);
}

static void live_on_tcp(void)
{
    setenv("VIPL_TRANSPORTS", "shm,tcp", 1);
    live();
    CHECK_CONTAINS(carried_by, "tcp");
}

CASE_ON(shm, uses_tcp_where_it_cannot_share_memory)
{
    without(SYS_memfd_create, live_on_tcp);
    without(SYS_mremap, live_on_tcp);
}

static void fail_to_open(void)
{
    CHECK_EQ(VipOpenNic("nic0", &(VIP_NIC_HANDLE){0}), VIP_ERROR_RESOURCE);
    CHECK_CONTAINS(VipxLastErrorText(), "a sandbox may forbid");
}

CASE_ON(shm, says_why_it_cannot_open)
{
    const int calls[] = {SYS_epoll_create1, SYS_epoll_ctl, SYS_eventfd2, SYS_socket, SYS_listen};
    for (int i = 0; i < COUNT(calls); i++)
        without(calls[i], fail_to_open);
}

CASE(works_without_proc)
{
    if (unshare(CLONE_NEWNS) != 0 || mount(NULL, "/", NULL, MS_REC | MS_PRIVATE, NULL) != 0)
        SKIP("this user may not hide /proc");
    CHECK_EQ(mount("none", "/proc", "tmpfs", 0, NULL), 0);
    live();

    /* Nor does the log then wait for a full pipe. */
    int ends[2], original = dup(STDERR_FILENO);
    CHECK_EQ(pipe2(ends, O_NONBLOCK), 0);
    while (write(ends[1], "x", 1) == 1)
        continue;
    CHECK_EQ(fcntl(ends[1], F_SETFL, 0), 0);
    dup2(ends[1], STDERR_FILENO);
    setenv("VIPL_NO_SUCH_SETTING", "draws a warning", 1);
    VIP_RETURN result = VipOpenNic("nic0", &(VIP_NIC_HANDLE){0});
    dup2(original, STDERR_FILENO);
    CHECK_OK(result);
}

static unsigned mode_of(const char *path)
{
    struct stat status;
    CHECK_EQ(stat(path, &status), 0);
    return status.st_mode & 0777;
}

CASE_ON(tcp, the_key_and_its_folders_ignore_the_umask)
{
    const mode_t masks[] = {0, 0177, 0777};
    for (int i = 0; i < COUNT(masks); i++) {
        char home[] = "/tmp/vipl-umask-XXXXXX", remove[64];
        CHECK(mkdtemp(home) && (geteuid() != 0 || chown(home, 65534, 65534) == 0));
        Peer child = fork_peer();
        if (child.pid == 0) {
            /* Root could enter a folder of any mode. */
            CHECK(geteuid() != 0 || (!setgroups(0, NULL) && !setgid(65534) && !setuid(65534)));
            CHECK_EQ(chdir(home), 0);
            setenv("HOME", home, 1), unsetenv("XDG_CONFIG_HOME"), unsetenv("VIPL_KEY_FILE");
            umask(masks[i]);
            live();
            CHECK(mode_of(".config") == 0700 && mode_of(".config/vipl") == 0700);
            CHECK_EQ(mode_of(".config/vipl/key"), 0600);
            exit(0);
        }
        int status = reap(child);
        snprintf(remove, sizeof remove, "rm -r %s", home);
        CHECK_EQ(system(remove), 0);
        CHECK_EQ(status, 0);
    }
}
