/* A peer is killed or stopped at a random point, or just exits. */
#include "../support/c/cases.h"

enum { MESSAGES = 12, MAX_BYTES = 200 << 10, TARGET_BYTES = 4096, GIVE_UP_MS = 50 };
enum { CONNECTING, TRANSFERRING, CLOSING, STAGES };
enum { KILL, STOP_THEN_KILL, STOP_THEN_CONTINUE, FATES };
enum { SERVER, CLIENT, EQUAL, ROLES };
enum { SURVIVOR, VICTIM };

/* Both processes map this. */
static struct {
    int stage, fate, roles[2], level, delay_us, pause_us, ending;
    unsigned lengths[MESSAGES];
    VIP_ADDRESS_SEGMENT targets[2];
    atomic_int stage_reached, sends_completed;
} *plan;

typedef struct {
    Endpoint *e;
    VIP_VI_HANDLE vi;
    char *target;
    VIP_MEM_HANDLE target_memory;
    /* One receive more than there are messages, which only the loss of the peer completes. */
    VIP_DESCRIPTOR *receives[MESSAGES + 1], *sends[2 * MESSAGES];
} End;

static void make_plan(void)
{
    int role = below(ROLES);
    memset(plan, 0, sizeof *plan);
    plan->stage = below(STAGES);
    plan->fate = one_in(2) ? KILL : below(FATES);
    plan->roles[SURVIVOR] = role;
    plan->roles[VICTIM] = role == EQUAL ? EQUAL : !role;
    plan->level = 1 << below(3);
    plan->delay_us = 1 + below(32 << below(7));
    plan->pause_us = below(5000);
    plan->ending = below(3);
    for (int i = 0; i < MESSAGES; i++)
        plan->lengths[i] = 1 + below(one_in(4) ? MAX_BYTES : 2000);
}

static bool may_never_connect(void)
{
    return plan->stage == CONNECTING && plan->fate != STOP_THEN_CONTINUE;
}

static End prepare(Endpoint *e, int who)
{
    End end = {.e = e, .vi = create_vi_on(e, plan->level, NULL, NULL)};
    end.target = take(e, TARGET_BYTES);
    end.target_memory = register_range(e, end.target, TARGET_BYTES, VIP_TRUE);
    plan->targets[who] = (VIP_ADDRESS_SEGMENT){{.Address = end.target}, end.target_memory, 0};
    for (int i = 0; i <= MESSAGES; i++) {
        size_t len = i < MESSAGES ? plan->lengths[i] : 1;
        end.receives[i] = post_receive(e, end.vi, len);
        memset(data_of(end.receives[i]), 0, len);
    }
    return end;
}

static VIP_RETURN try_to_connect(End *end, int who, long timeout)
{
    Address local = address_on(end->e->nic, &who, sizeof who), caller;
    Address remote = address_on(end->e->nic, &(int){!who}, sizeof who);
    VIP_VI_ATTRIBUTES attributes;
    VIP_CONN_HANDLE conn;
    VIP_RETURN result;
    if (plan->roles[who] == EQUAL) {
        CHECK_OK(VipConnectPeerRequest(end->vi, &local.net, &remote.net, timeout));
        return VipConnectPeerWait(end->vi, &attributes);
    }
    if (plan->roles[who] == SERVER) {
        result = VipConnectWait(end->e->nic, &local.net, timeout, &caller.net, &attributes, &conn);
        return result ? result : VipConnectAccept(conn, end->vi);
    }
    long give_up = now_ms() + timeout;
    do
        result = VipConnectRequest(end->vi, &local.net, &remote.net, timeout, &attributes);
    while (result == VIP_NO_MATCH && now_ms() < give_up);
    return result;
}

static void post_sends(End *end, int who)
{
    for (int i = 0; i < MESSAGES; i++) {
        void *data = take(end->e, plan->lengths[i]);
        size_t part = plan->lengths[i] < TARGET_BYTES ? plan->lengths[i] : TARGET_BYTES;
        fill(data, plan->lengths[i], i);
        end->sends[2 * i] = rdma_write(end->e, data, part, plan->targets[!who]);
        end->sends[2 * i + 1] = message(end->e, data, plan->lengths[i]);
        for (int j = 2 * i; j < 2 * i + 2; j++)
            CHECK_OK(VipPostSend(end->vi, end->sends[j], end->e->memory));
    }
}

typedef VIP_RETURN Wait(VIP_VI_HANDLE, VIP_ULONG, VIP_DESCRIPTOR **);

static bool succeeds(Wait *wait, VIP_VI_HANDLE vi, VIP_DESCRIPTOR *expected)
{
    VIP_DESCRIPTOR *d = NULL;
    VIP_RETURN result = wait(vi, PATIENCE_MS, &d);
    CHECK(result == VIP_SUCCESS || result == VIP_DESCRIPTOR_ERROR);
    CHECK(d == expected);
    CHECK(d->CS.Status & VIP_STATUS_DONE);
    CHECK_EQ(result == VIP_SUCCESS, !(d->CS.Status & VIP_STATUS_ERROR_MASK));
    return result == VIP_SUCCESS;
}

/* Returns how many succeeded, which must be the first ones. */
static int collect_receives(End *end, int count)
{
    int good = 0;
    for (int i = 0; i < count; i++) {
        if (!succeeds(VipRecvWait, end->vi, end->receives[i]))
            continue;
        CHECK(i < MESSAGES);
        CHECK_EQ(good++, i);
        CHECK_EQ(end->receives[i]->CS.Length, plan->lengths[i]);
        CHECK(is_filled(data_of(end->receives[i]), plan->lengths[i], i));
    }
    return good;
}

/* The victim */

static void enter_stage(int stage)
{
    plan->stage_reached = stage;
    if (stage != plan->stage)
        return;
    timer_t timer;
    struct sigevent event = {.sigev_notify = SIGEV_SIGNAL};
    struct itimerspec when = {.it_value.tv_nsec = plan->delay_us * 1000L};
    event.sigev_signo = plan->fate == KILL ? SIGKILL : SIGSTOP;
    CHECK_EQ(timer_create(CLOCK_MONOTONIC, &event, &timer), 0);
    CHECK_EQ(timer_settime(timer, 0, &when, NULL), 0);
}

/* The survivor may give up on a doomed victim a moment before the blow falls. */
static void go_on_if(bool is_well)
{
    CHECK(is_well || may_never_connect());
    while (!is_well)
        pause();
}

static void victim(void)
{
    Endpoint e = open_endpoint();
    End end = prepare(&e, VICTIM);
    tell(parent, 0);
    enter_stage(CONNECTING);
    go_on_if(try_to_connect(&end, VICTIM, PATIENCE_MS) == VIP_SUCCESS);
    enter_stage(TRANSFERRING);
    post_sends(&end, VICTIM);
    for (int i = 0; i < 2 * MESSAGES; i++) {
        go_on_if(succeeds(VipSendWait, end.vi, end.sends[i]));
        plan->sends_completed += i % 2;
    }
    go_on_if(collect_receives(&end, MESSAGES) == MESSAGES);
    enter_stage(CLOSING);
    if (plan->ending == 0)
        CHECK_OK(VipDisconnect(end.vi));
    if (plan->ending <= 1)
        CHECK_OK(VipCloseNic(e.nic));
}

/* The survivor */

static atomic_int losses;

static void count_loss(void *context, VIP_ERROR_DESCRIPTOR *error)
{
    (void)context;
    CHECK_EQ(losses, 0);
    /* A write that was cut short is reported first. */
    if (error->ErrorCode == VIP_ERROR_RDMAW_ABORT)
        return;
    CHECK_EQ(error->ErrorCode, VIP_ERROR_CONN_LOST);
    losses++;
}

/* Leaves the victim unreaped, so that its pid stays its own. */
static void *end_the_stop(void *victim)
{
    siginfo_t news;
    pid_t pid = ((Peer *)victim)->pid;
    CHECK_EQ(waitid(P_PID, pid, &news, WSTOPPED | WEXITED | WNOWAIT), 0);
    if (news.si_code == CLD_STOPPED) {
        usleep(plan->pause_us);
        CHECK_EQ(kill(pid, plan->fate == STOP_THEN_KILL ? SIGKILL : SIGCONT), 0);
    }
    return NULL;
}

static void outlive_connection(End *end)
{
    post_sends(end, SURVIVOR);
    bool is_broken = false;
    for (int i = 0; i < 2 * MESSAGES; i++) {
        bool is_good = succeeds(VipSendWait, end->vi, end->sends[i]);
        CHECK(!(is_good && is_broken));
        is_broken = !is_good;
    }
    CHECK(collect_receives(end, MESSAGES + 1) >= plan->sends_completed);
    CHECK_EQ(state_of(end->vi), VIP_STATE_ERROR);
    AWAIT(losses != 0);
}

/* Returns whether the victim died of the signal. */
static bool trial(Endpoint *e)
{
    pthread_t supervisor;
    memset(e->arena, 0, e->used);
    e->used = losses = 0;
    End end = prepare(e, SURVIVOR);
    Peer peer = start_peer(victim);
    CHECK_EQ(pthread_create(&supervisor, NULL, end_the_stop, &peer), 0);
    hear(peer);
    VIP_RETURN result =
        try_to_connect(&end, SURVIVOR, may_never_connect() ? GIVE_UP_MS : PATIENCE_MS);
    if (result == VIP_SUCCESS) {
        outlive_connection(&end);
    } else {
        if (!may_never_connect() || (result != VIP_TIMEOUT && result != VIP_NO_MATCH))
            FAIL("connecting gave %s", VipxReturnText(result));
        CHECK_EQ(state_of(end.vi), VIP_STATE_IDLE);
        CHECK_OK(VipDisconnect(end.vi));
        CHECK_EQ(collect_receives(&end, MESSAGES + 1), 0);
    }
    CHECK_OK(VipDeregisterMem(e->nic, end.target, end.target_memory));
    CHECK_OK(VipDisconnect(end.vi));
    /* A doubled completion would still be queued, and this would be refused. */
    CHECK_OK(VipDestroyVi(end.vi));
    CHECK_EQ(losses, result == VIP_SUCCESS);
    CHECK_EQ(pthread_join(supervisor, NULL), 0);
    int status = reap(peer);
    CHECK(status == 0 || (status == SIGKILL && plan->fate != STOP_THEN_CONTINUE));
    return status != 0;
}

CASE(survives_random_blows)
{
    unsigned long trials = setting("TEST_VIPL_ROUNDS", 40);
    unsigned long kills[STAGES] = {0}, total = 0, spared = 0;
    plan = mmap(NULL, sizeof *plan, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    CHECK(plan != MAP_FAILED);
    Census before = take_census();
    Endpoint e = open_endpoint();
    CHECK_OK(VipErrorCallback(e.nic, NULL, count_loss));
    for (random_state = choose_seed(); total < trials;) {
        alarm(DEADLINE_S);
        make_plan();
        bool was_killed = trial(&e);
        kills[plan->stage_reached] += was_killed;
        total += was_killed;
        spared += !was_killed;
    }
    close_endpoint(&e);
    AWAIT_CENSUS(before);
    printf("killed: %lu connecting, %lu transferring, %lu closing; %lu more ran to their end\n",
           kills[CONNECTING], kills[TRANSFERRING], kills[CLOSING], spared);
}

/* A peer that stays stopped */

static void accept_and_stop(void)
{
    Endpoint e = open_endpoint();
    accept_on(&e, create_vi(&e), "stopped");
    hear(parent);
    raise(SIGSTOP);
}

CASE(disconnects_from_a_stopped_peer)
{
    enum { SENDS = 64 };
    VIP_DESCRIPTOR *sends[SENDS];
    Peer peer = start_peer(accept_and_stop);
    Endpoint e = open_endpoint();
    VIP_VI_HANDLE vi = create_vi(&e);
    connect_to(&e, vi, "stopped");
    tell(peer, 0);
    CHECK_EQ(waitid(P_PID, peer.pid, &(siginfo_t){0}, WSTOPPED), 0);
    void *data = take(&e, TRANSFER_BYTES);
    for (int i = 0; i < SENDS; i++)
        CHECK_OK(VipPostSend(vi, sends[i] = message(&e, data, TRANSFER_BYTES), e.memory));
    CHECK_OK(VipDisconnect(vi));
    for (int i = 0; i < SENDS; i++)
        succeeds(VipSendWait, vi, sends[i]);
    CHECK(sends[SENDS - 1]->CS.Status & VIP_STATUS_DESC_FLUSHED_ERROR);
    CHECK_OK(VipDestroyVi(vi));
    close_endpoint(&e);
    CHECK_EQ(kill(peer.pid, SIGKILL), 0);
    CHECK_EQ(reap(peer), SIGKILL);
}

/* Exits */

static bool is_server, closes_first;

static void exit_with_sends_in_flight(void)
{
    Endpoint e = open_endpoint();
    VIP_VI_HANDLE vi = create_vi(&e);
    for (int i = 0; i < 4; i++)
        post_receive(&e, vi, TRANSFER_BYTES);
    (is_server ? accept_on : connect_to)(&e, vi, "exit");
    meet(parent);
    for (int i = 0; i < 4; i++)
        CHECK_OK(VipPostSend(vi, message(&e, e.arena, TRANSFER_BYTES), e.memory));
    if (closes_first)
        CHECK_OK(VipCloseNic(e.nic));
}

CASE(both_ends_exit_at_once)
{
    for (int round = 0; round < 8; round++) {
        Peer peers[2];
        for (int i = 0; i < 2; i++) {
            is_server = i == 0;
            closes_first = round >> i & 1;
            peers[i] = start_peer(exit_with_sends_in_flight);
        }
        for (int i = 0; i < 2; i++)
            hear(peers[i]);
        for (int i = 0; i < 2; i++)
            tell(peers[i], 0);
        for (int i = 0; i < 2; i++)
            JOIN(peers[i]);
    }
}

static void send_and_exit_with_everything_open(void)
{
    Endpoint e = open_endpoint();
    VIP_CQ_HANDLE cq;
    VIPX_SRQ_HANDLE srq;
    VIPX_LISTENER_HANDLE listener;
    Address own = named(e.nic, "own"), absent = named(e.nic, "absent");
    CHECK_OK(VipCreateCQ(e.nic, 8, &cq));
    CHECK_OK(VipxCreateSrq(e.nic, e.tag, &srq));
    CHECK_OK(VipxListen(e.nic, &own.net, &listener));
    CHECK_OK(VipErrorCallback(e.nic, NULL, record_error));
    CHECK_OK(VipConnectPeerRequest(create_vi(&e), &own.net, &absent.net, VIP_INFINITE));
    VIP_VI_HANDLE vi = create_vi_on(&e, VIP_SERVICE_RELIABLE_DELIVERY, NULL, cq);
    post_receive(&e, vi, 8);
    connect_to(&e, vi, "exit");
    for (int i = 0; i < 100; i++)
        send_number(&e, vi, i);
}

CASE(exit_with_everything_open_loses_nothing)
{
    VIP_DESCRIPTOR *last = NULL;
    Peer peer = start_peer(send_and_exit_with_everything_open);
    Endpoint e = open_endpoint();
    VIP_VI_HANDLE vi = create_vi(&e);
    for (int i = 0; i <= 100; i++)
        last = post_receive(&e, vi, sizeof i);
    accept_on(&e, vi, "exit");
    JOIN(peer);
    for (int i = 0; i < 100; i++)
        CHECK_EQ(received_number(vi), i);
    CHECK(!succeeds(VipRecvWait, vi, last));
}
