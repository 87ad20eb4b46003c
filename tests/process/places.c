/* Calls work wherever C programs make them: destructors, signal handlers, and cancelled threads. */
#include "../support/c/cases.h"

static Endpoint e;
static VIP_VI_HANDLE near, far;
static VIP_CQ_HANDLE cq;

/* Only the receives of `far` go to the CQ. */
static void set_up(void)
{
    e = open_endpoint();
    CHECK_OK(VipErrorCallback(e.nic, NULL, record_error));
    CHECK_OK(VipCreateCQ(e.nic, 8, &cq));
    near = create_vi_on(&e, VIP_SERVICE_RELIABLE_RECEPTION, NULL, NULL);
    far = create_vi_on(&e, VIP_SERVICE_RELIABLE_RECEPTION, NULL, cq);
    connect_here(e.nic, near, far);
}

/* A last message, and then every step of an orderly end. */
static void tear_down(void)
{
    VIP_DESCRIPTOR *last = post_receive(&e, far, sizeof(int)), *d;
    send_number(&e, near, 7);
    CHECK_EQ(*(int *)data_of(last), 7);
    CHECK_EQ(VipDestroyVi(far), VIP_INVALID_STATE);
    CHECK_CONTAINS(VipxLastErrorText(), "disconnect it first");
    for (VIP_VI_HANDLE *vi = (VIP_VI_HANDLE[]){near, far, NULL}; *vi; vi++) {
        CHECK_OK(VipDisconnect(*vi));
        while (VipRecvDone(*vi, &d), d)
            continue;
        CHECK_OK(VipDestroyVi(*vi));
    }
    CHECK_OK(VipDestroyCQ(cq));
    CHECK_OK(VipDeregisterMem(e.nic, e.arena, e.memory));
    CHECK_OK(VipCloseNic(e.nic));
}

static void run_thread(void *(*body)(void *), void *expected)
{
    pthread_t thread;
    void *result;
    CHECK_EQ(pthread_create(&thread, NULL, body, NULL), 0);
    CHECK_EQ(pthread_join(thread, &result), 0);
    CHECK(result == expected);
}

/* Destructors */

static pthread_key_t key;
static int key_rounds;

/* It asks for another round each time, so that it also runs after every other destructor. */
static void live_again(void *value)
{
    tear_down();
    set_up();
    if (++key_rounds < 3)
        CHECK_EQ(pthread_setspecific(key, value), 0);
}

static void *end_with_a_key(void *unused)
{
    set_up();
    CHECK_EQ(VipDestroyCQ(cq), VIP_ERROR_RESOURCE);
    CHECK_EQ(pthread_key_create(&key, live_again), 0);
    CHECK_EQ(pthread_setspecific(key, &key), 0);
    return unused;
}

CASE(calls_work_in_a_key_destructor)
{
    /* So that the thread logs, too. */
    setenv("VIPL_LOG", "debug", 1);
    run_thread(end_with_a_key, NULL);
    CHECK_EQ(key_rounds, 3);
}

static void tear_down_and_succeed(void)
{
    tear_down();
    _exit(0);
}

CASE(calls_work_in_an_exit_handler)
{
    setenv("VIPL_LOG", "debug", 1);
    atexit(tear_down_and_succeed);
    set_up();
    CHECK_EQ(VipDestroyCQ(cq), VIP_ERROR_RESOURCE);
    exit(1);
}

static void live_once(void)
{
    set_up();
    tear_down();
}

/* They are registered before the first call, and so before any that the library might add then. */
CASE(calls_work_in_fork_handlers)
{
    CHECK_EQ(pthread_atfork(live_once, live_once, live_once), 0);
    live_once();
    JOIN(start_peer(live_once));
}

/* Signal handlers */

static void wait_for_receive(void)
{
    VIP_DESCRIPTOR *d = post_receive(&e, near, 8);
    VipRecvWait(near, VIP_INFINITE, &d);
}

static void wait_for_entry(void)
{
    VipCQWait(cq, VIP_INFINITE, &(VIP_VI_HANDLE){0}, &(VIP_BOOLEAN){0});
}

static void wait_for_request(void)
{
    Address own = named(e.nic, "own"), remote;
    VipConnectWait(e.nic, &own.net, VIP_INFINITE, &remote.net, &(VIP_VI_ATTRIBUTES){0},
                   &(VIP_CONN_HANDLE){0});
}

static void (*const waits[])(void) = {wait_for_receive, wait_for_entry, wait_for_request};
static void (*chosen_wait)(void);
static atomic_int waiter;

static void *wait_on_a_thread(void *unused)
{
    waiter = gettid();
    chosen_wait();
    return unused;
}

/* Returns once the thread has slept for a while, and so for no lock. */
static pthread_t start_waiter(void *(*body)(void *))
{
    pthread_t thread;
    char path[64], before[4096], after[4096];
    waiter = 0;
    CHECK_EQ(pthread_create(&thread, NULL, body, NULL), 0);
    AWAIT(waiter);
    snprintf(path, sizeof path, "/proc/self/task/%d/status", waiter);
    AWAIT(read_text(path, before, sizeof before) && usleep(50000) == 0
          && read_text(path, after, sizeof after) && strstr(after, "State:\tS")
          && strcmp(strstr(before, "voluntary"), strstr(after, "voluntary")) == 0);
    return thread;
}

static void tear_down_on_signal(int number)
{
    (void)number;
    tear_down();
}

/* The handler returns, and the wait then finds its object gone. */
CASE(a_signal_handler_tears_down_what_its_thread_waits_on)
{
    signal(SIGINT, tear_down_on_signal);
    for (int i = 0; i < COUNT(waits); i++) {
        set_up();
        chosen_wait = waits[i];
        pthread_t thread = start_waiter(wait_on_a_thread);
        CHECK_EQ(pthread_kill(thread, SIGINT), 0);
        CHECK_EQ(pthread_join(thread, NULL), 0);
        CHECK_EQ(VipCloseNic(e.nic), VIP_INVALID_PARAMETER);
    }
}

static void check_done_or_refused(VIP_RETURN result)
{
    if (result != VIP_SUCCESS) {
        CHECK_EQ(result, VIP_ERROR_RESOURCE);
        CHECK_CONTAINS(VipxLastErrorText(), "signal handler");
    }
}

static void end_as_old_programs_do(int number)
{
    (void)number;
    check_done_or_refused(VipDisconnect(near));
    check_done_or_refused(VipDisconnect(far));
    check_done_or_refused(VipCloseNic(e.nic));
    exit(0);
}

static void signal_after(long microseconds, long interval, void (*handler)(int))
{
    timer_t timer;
    struct sigevent event = {.sigev_notify = SIGEV_SIGNAL, .sigev_signo = SIGINT};
    struct itimerspec when = {{0, interval * 1000}, {0, microseconds * 1000 + 1}};
    signal(SIGINT, handler);
    CHECK_EQ(timer_create(CLOCK_MONOTONIC, &event, &timer), 0);
    CHECK_EQ(timer_settime(timer, 0, &when, NULL), 0);
}

/* Many of these in a row are done inline. */
static void exchange(int count)
{
    VIP_VI_HANDLE from = create_vi(&e), to = create_vi(&e);
    VIP_DESCRIPTOR *out = message(&e, take(&e, 4), 4), *in = message(&e, take(&e, 4), 4), *d;
    connect_here(e.nic, from, to);
    near = from, far = to;
    for (int i = 0; i < count; i++) {
        *(int *)data_of(out) = i;
        CHECK_OK(VipPostRecv(to, in, e.memory));
        CHECK_OK(VipPostSend(from, out, e.memory));
        while (VipSendDone(from, &d) == VIP_NOT_DONE)
            continue;
        while (VipRecvDone(to, &d) == VIP_NOT_DONE)
            continue;
        CHECK(d == in && *(int *)data_of(in) == i);
    }
}

static void be_interrupted(void)
{
    bool is_making_objects = one_in(2);
    set_up();
    signal_after(below(is_making_objects ? 2000 : 20000), 0, end_as_old_programs_do);
    while (is_making_objects) {
        CHECK_OK(VipDestroyVi(create_vi_on(&e, VIP_SERVICE_UNRELIABLE, cq, cq)));
        CHECK_OK(VipDeregisterMem(e.nic, e.arena, register_range(&e, e.arena, 64, VIP_TRUE)));
    }
    exchange(INT32_MAX);
}

CASE(a_signal_handler_that_closes_and_exits_ends_the_process)
{
    unsigned long seed = choose_seed();
    for (unsigned round = 0; round < setting("TEST_VIPL_ROUNDS", 40); round++) {
        alarm(DEADLINE_S);
        random_state = seed + round;
        JOIN(start_peer(be_interrupted));
    }
}

static volatile sig_atomic_t refusals;

static void look_at_the_vi(int number)
{
    (void)number;
    VIP_RETURN result = VipQueryVi(far, &(VIP_VI_STATE){0}, &(VIP_VI_ATTRIBUTES){0},
                                   &(VIP_BOOLEAN){0}, &(VIP_BOOLEAN){0});
    check_done_or_refused(result);
    refusals += result != VIP_SUCCESS;
}

CASE(a_refused_signal_handler_leaves_the_interrupted_call_whole)
{
    set_up();
    signal_after(0, 200, look_at_the_vi);
    AWAIT((exchange(10000), refusals >= 100));
}

/* Cancellation */

static atomic_bool has_made_every_call;

/* The cancel is pending throughout, so the first cancellation point would act on it. */
static void *make_calls_though_cancelled(void *unused)
{
    VIP_DESCRIPTOR *d;
    int state;
    pthread_cancel(pthread_self());
    set_up();
    CHECK_OK(VipxRecvEventFd(near, &(int){0}));
    for (size_t len = 8; len <= TRANSFER_BYTES; len *= 8) {
        post_receive(&e, near, len);
        CHECK_EQ(VipRecvWait(near, 2, &d), VIP_TIMEOUT);
        CHECK_EQ(VipCQWait(cq, 2, &(VIP_VI_HANDLE){0}, &(VIP_BOOLEAN){0}), VIP_TIMEOUT);
        transmit(&e, far, message(&e, e.arena, len));
        received(near);
        VIP_ADDRESS_SEGMENT target = {{.Address = take(&e, len)}, e.memory, 0};
        transmit(&e, far, rdma_write(&e, e.arena, len, target));
    }
    /* A bad post logs, and closes the connection's socket. */
    VIP_VI_HANDLE kept[] = {near, far};
    exchange(10000);
    CHECK_OK(VipPostSend(near, (VIP_DESCRIPTOR *)(e.arena + 8), e.memory));
    CHECK_EQ(state_of(near), VIP_STATE_ERROR);
    near = kept[0], far = kept[1];
    tear_down();
    pthread_setcancelstate(PTHREAD_CANCEL_ENABLE, &state);
    has_made_every_call = state == PTHREAD_CANCEL_ENABLE;
    pthread_testcancel();
    return unused;
}

CASE(no_call_is_a_cancellation_point)
{
    setenv("VIPL_LOG", "info", 1);
    run_thread(make_calls_though_cancelled, PTHREAD_CANCELED);
    CHECK(has_made_every_call);
}

static void *wait_with_asynchronous_cancels(void *unused)
{
    pthread_setcanceltype(PTHREAD_CANCEL_ASYNCHRONOUS, NULL);
    wait_on_a_thread(unused);
    while (waiter)
        continue;
    return unused;
}

CASE(an_asynchronous_cancel_acts_when_the_wait_ends)
{
    for (int i = 0; i < COUNT(waits); i++) {
        set_up();
        chosen_wait = waits[i];
        pthread_t thread = start_waiter(wait_with_asynchronous_cancels);
        CHECK_EQ(pthread_cancel(thread), 0);
        tear_down();
        CHECK_EQ(pthread_join(thread, NULL), 0);
    }
}
