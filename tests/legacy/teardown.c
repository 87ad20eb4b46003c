/* How old programs finish, and what they expect of a guest in their process. */
#include "../support/c/cases.h"

#include <sys/time.h>

enum { LAST = 100, LAST_BYTES = 32000 };

static void post_and_leave(Side *s)
{
    char *out = take(&s->e, LAST_BYTES + LAST);
    fill(out, LAST_BYTES + LAST, 0);
    link_up(s);
    for (int i = 0; i < LAST; i++)
        CHECK_OK(VipPostSend(s->vi, message(&s->e, out + i, LAST_BYTES), s->e.memory));
    CHECK_OK(VipDisconnect(s->vi));
    _exit(0);
}

static void check_last_sends_arrive(void)
{
    Side s = start_pair(post_and_leave);
    for (int i = 0; i < LAST; i++)
        post_receive(&s.e, s.vi, LAST_BYTES);
    link_up(&s);
    JOIN(s.peer);
    for (int i = 0; i < LAST; i++)
        CHECK(is_filled(data_of(received(s.vi)), LAST_BYTES, i));
}

/* Madeleine posts its last sends, disconnects and exits, with no wait and no barrier. */
CASE(sends_outlive_disconnect_and_exit)
{
    for (pair_level = 1; pair_level <= 4; pair_level *= 2)
        JOIN(start_peer(check_last_sends_arrive));
}

static void leave_when_told(Side *s)
{
    link_up(s);
    hear(s->peer);
    CHECK_OK(VipDisconnect(s->vi));
}

/* Iometer and MPICH.NT drain their queues until the descriptor is null. */
CASE(disconnect_flushes_and_drains_end_on_null)
{
    Side s = start_pair(leave_when_told);
    VIP_DESCRIPTOR *posted[3], *d;
    for (int i = 0; i < COUNT(posted); i++)
        posted[i] = post_receive(&s.e, s.vi, 4);
    link_up(&s);
    CHECK_OK(VipDisconnect(s.vi));
    for (int i = 0; i < COUNT(posted); i++) {
        CHECK_EQ(VipRecvDone(s.vi, &d), VIP_DESCRIPTOR_ERROR);
        CHECK(d == posted[i] && d->CS.Status & VIP_STATUS_DESC_FLUSHED_ERROR);
    }
    CHECK(VipRecvDone(s.vi, &d) == VIP_DESCRIPTOR_ERROR && d == NULL);
    d = posted[0];
    CHECK(VipSendDone(s.vi, &d) == VIP_DESCRIPTOR_ERROR && d == NULL);
    CHECK_OK(VipDestroyVi(s.vi));
    tell(s.peer, 0);
    finish_pair(&s);
}

/* Iometer and SQL Server learn of a close from VipQueryVi, or from flushed receives in a CQ. */
CASE(peers_close_shows_without_a_call)
{
    Side s = start_pair(leave_when_told);
    VIP_CQ_HANDLE cq;
    VIP_VI_HANDLE vi;
    VIP_BOOLEAN is_receive;
    CHECK_OK(VipCreateCQ(s.e.nic, 8, &cq));
    s.vi = create_vi_on(&s.e, pair_level, cq, cq);
    VIP_DESCRIPTOR *d = post_receive(&s.e, s.vi, 4);
    link_up(&s);
    tell(s.peer, 0);
    AWAIT(d->CS.Status & VIP_STATUS_DESC_FLUSHED_ERROR);
    CHECK_EQ(state_of(s.vi), VIP_STATE_ERROR);
    CHECK_OK(VipCQWait(cq, PATIENCE_MS, &vi, &is_receive));
    CHECK(vi == s.vi && is_receive);
    CHECK_OK(VipDisconnect(s.vi));
    CHECK_EQ(state_of(s.vi), VIP_STATE_IDLE);
    finish_pair(&s);
}

/* MP_Lite disconnects twice, destroys with descriptors queued, and frees them before the close. */
CASE(careless_teardown_is_refused_and_touches_nothing)
{
    Side s = start_pair(leave_when_told);
    VIP_CQ_HANDLE cq;
    CHECK_OK(VipCreateCQ(s.e.nic, 8, &cq));
    s.vi = create_vi_on(&s.e, pair_level, cq, cq);
    post_receive(&s.e, s.vi, 4);
    link_up(&s);
    CHECK_OK(VipDisconnect(s.vi));
    CHECK_OK(VipDisconnect(s.vi));
    CHECK_EQ(mprotect(s.e.arena, ARENA_BYTES, PROT_NONE), 0);
    CHECK_EQ(VipDestroyVi(s.vi), VIP_INVALID_STATE);
    CHECK_EQ(VipDestroyCQ(cq), VIP_ERROR_RESOURCE);
    CHECK_OK(VipDeregisterMem(s.e.nic, s.e.arena, s.e.memory));
    CHECK_EQ(VipDestroyPtag(s.e.nic, s.e.tag), VIP_ERROR_RESOURCE);
    CHECK_OK(VipCloseNic(s.e.nic));
    tell(s.peer, 0);
    finish_pair(&s);
}

typedef struct {
    VIP_CQ_HANDLE cq;
    pthread_t thread;
    _Atomic pid_t id;
    VIP_RETURN result;
} Waiter;

static void *wait_on_cq(void *argument)
{
    Waiter *waiter = argument;
    VIP_VI_HANDLE vi;
    VIP_BOOLEAN is_receive;
    waiter->id = gettid();
    waiter->result = VipCQWait(waiter->cq, VIP_INFINITE, &vi, &is_receive);
    return NULL;
}

static int is_asleep(pid_t thread)
{
    char path[64], state = 0;
    sprintf(path, "/proc/self/task/%d/stat", thread);
    FILE *file = fopen(path, "r");
    CHECK(file && fscanf(file, "%*d (%*[^)]) %c", &state) == 1);
    fclose(file);
    return state == 'S';
}

static void start_waiter(Endpoint *e, Waiter *waiter)
{
    CHECK_OK(VipCreateCQ(e->nic, 1, &waiter->cq));
    CHECK_EQ(pthread_create(&waiter->thread, NULL, wait_on_cq, waiter), 0);
    AWAIT(waiter->id && is_asleep(waiter->id));
}

static VIP_RETURN result_of(Waiter *waiter)
{
    CHECK_EQ(pthread_join(waiter->thread, NULL), 0);
    return waiter->result;
}

/* MPICH.NT resizes a CQ that a thread waits on, and Iometer destroys one without emptying it. */
CASE(cq_is_resized_under_a_waiter_and_destroyed_with_stale_entries)
{
    Endpoint e = open_endpoint();
    Waiter waiter = {0};
    VIP_DESCRIPTOR *d;
    start_waiter(&e, &waiter);
    CHECK_OK(VipResizeCQ(waiter.cq, 64));
    VIP_VI_HANDLE vi = create_vi_on(&e, pair_level, waiter.cq, waiter.cq);
    for (int i = 0; i < 3; i++)
        post_receive(&e, vi, 4);
    CHECK_OK(VipDisconnect(vi));
    CHECK_OK(result_of(&waiter));
    for (int i = 0; i < 3; i++)
        CHECK(VipRecvDone(vi, &d) == VIP_DESCRIPTOR_ERROR && d);
    CHECK_OK(VipDestroyVi(vi));
    CHECK_OK(VipDestroyCQ(waiter.cq));
}

/* MPICH.NT destroys a CQ that a thread waits on. */
CASE(cq_is_destroyed_under_a_waiter)
{
    Endpoint e = open_endpoint();
    Waiter waiter = {0};
    start_waiter(&e, &waiter);
    CHECK_OK(VipDestroyCQ(waiter.cq));
    CHECK_EQ(result_of(&waiter), VIP_INVALID_PARAMETER);
}

static void send_seven(Side *s)
{
    link_up(s);
    send_number(&s->e, s->vi, 7);
}

static void (*leave)(int);

/* One thread is blocked while another registers, posts and connects. */
static void work_and_leave_all_open(void)
{
    static Waiter waiter;
    Side s = start_pair(send_seven);
    start_waiter(&s.e, &waiter);
    s.e.memory = register_range(&s.e, s.e.arena, ARENA_BYTES, VIP_FALSE);
    post_receive(&s.e, s.vi, sizeof(int));
    link_up(&s);
    CHECK_EQ(received_number(s.vi), 7);
    finish_pair(&s);
    leave(0);
}

/* ARMCI closes nothing, and leaves by exit or _exit while a thread is in VipCQWait. */
CASE(exit_with_a_blocked_thread_and_run_again)
{
    for (int run = 0; run < 3; run++) {
        leave = run % 2 ? _exit : exit;
        JOIN(start_peer(work_and_leave_all_open));
    }
}

static void close_and_exit(VIP_PVOID context, VIP_ERROR_DESCRIPTOR *error)
{
    Side *s = context;
    CHECK(error->ErrorCode == VIP_ERROR_CONN_LOST && error->ResourceCode == VIP_RESOURCE_VI);
    CHECK(error->ViHandle == s->vi && error->NicHandle == s->e.nic && !error->DescriptorPtr);
    CHECK_OK(VipCloseNic(s->e.nic));
    exit(0);
}

static void live_until_the_handler_exits(Side *s)
{
    CHECK_OK(VipErrorCallback(s->e.nic, s, close_and_exit));
    link_up(s);
    tell(s->peer, 0);
    for (;;)
        pause();
}

/* ARMCI treats any call of its error handler as fatal, and Madeleine exits inside it. */
CASE(only_the_peer_of_a_disconnect_is_called)
{
    Side s = start_pair(live_until_the_handler_exits);
    CHECK_OK(VipErrorCallback(s.e.nic, NULL, record_error));
    post_receive(&s.e, s.vi, 4);
    link_up(&s);
    hear(s.peer);
    CHECK_OK(VipDisconnect(s.vi));
    JOIN(s.peer);
    CHECK_OK(VipCloseNic(s.e.nic));
    CHECK_EQ(reported_errors, 0);
}

static void die_at_once(Side *s)
{
    link_up(s);
    hear(s->peer);
    _exit(0);
}

/* MP_Lite and Madeleine have no error handler, and their peers leave in any order. */
CASE(sending_to_a_dead_peer_with_no_handler)
{
    Side s = start_pair(die_at_once);
    VIP_DESCRIPTOR *d = message(&s.e, take(&s.e, 1000), 1000), *done;
    signal(SIGPIPE, SIG_DFL);
    CHECK_OK(VipErrorCallback(s.e.nic, NULL, record_error));
    CHECK_OK(VipErrorCallback(s.e.nic, NULL, NULL));
    link_up(&s);
    finish_pair(&s);
    AWAIT(VipPostSend(s.vi, d, s.e.memory) == VIP_SUCCESS
          && VipSendWait(s.vi, PATIENCE_MS, &done) == VIP_DESCRIPTOR_ERROR);
    CHECK_EQ(state_of(s.vi), VIP_STATE_ERROR);
    CHECK_OK(VipCloseNic(s.e.nic));
    CHECK_EQ(reported_errors, 0);
}

static int files_seen_by_a_shell(void)
{
    int count;
    FILE *output = popen("set -- /proc/self/fd/*; echo $#", "r");
    CHECK(output && fscanf(output, "%d", &count) == 1);
    CHECK_EQ(pclose(output), 0);
    return count;
}

static void send_seven_when_told(Side *s)
{
    link_up(s);
    hear(s->peer);
    send_number(&s->e, s->vi, 7);
}

static void do_nothing(void)
{
}

/* Madeleine starts its peers through the shell, with the NIC open. */
CASE(shell_and_fork_inherit_nothing_and_disturb_nothing)
{
    int before = files_seen_by_a_shell();
    Side s = start_pair(send_seven_when_told);
    post_receive(&s.e, s.vi, sizeof(int));
    link_up(&s);
    CHECK_EQ(files_seen_by_a_shell(), before);
    JOIN(start_peer(do_nothing));
    tell(s.peer, 0);
    CHECK_EQ(received_number(s.vi), 7);
    finish_pair(&s);
}

static _Atomic int ticks, stray_ticks;

static void count_tick(int number)
{
    (void)number;
    ticks++;
    stray_ticks += gettid() != getpid();
}

/* ARMCI and MP_Lite have signal handlers of their own, one of which reaps any child. */
CASE(signals_stay_the_programs)
{
    Side s = start_pair(send_seven_when_told);
    struct sigaction action = {.sa_handler = count_tick};
    struct sigevent event = {.sigev_notify = SIGEV_SIGNAL, .sigev_signo = SIGUSR1};
    sigset_t own;
    timer_t timer;
    VIP_DESCRIPTOR *d;
    CHECK_EQ(sigaction(SIGUSR1, &action, NULL), 0);
    post_receive(&s.e, s.vi, sizeof(int));
    link_up(&s);

    /* With the signal blocked here, only a thread of the library could take it. */
    sigemptyset(&own);
    sigaddset(&own, SIGUSR1);
    CHECK_EQ(pthread_sigmask(SIG_BLOCK, &own, NULL), 0);
    CHECK_EQ(timer_create(CLOCK_MONOTONIC, &event, &timer), 0);
    CHECK_EQ(timer_settime(timer, 0, &(struct itimerspec){{0, 2000000}, {0, 1}}, NULL), 0);
    CHECK_EQ(VipRecvWait(s.vi, 30, &d), VIP_TIMEOUT);
    CHECK_EQ(pthread_sigmask(SIG_UNBLOCK, &own, NULL), 0);

    long start = now_ms();
    CHECK_EQ(VipRecvWait(s.vi, 100, &d), VIP_TIMEOUT);
    CHECK(now_ms() - start >= 100 && ticks > 0 && stray_ticks == 0);
    tell(s.peer, 0);
    CHECK_EQ(received_number(s.vi), 7);
    finish_pair(&s);
    CHECK(waitpid(-1, NULL, WNOHANG) < 0 && errno == ECHILD);
}
