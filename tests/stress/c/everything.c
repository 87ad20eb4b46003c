/*
 * Threads and handlers do everything at once to the same objects.
 *
 * The test has no data race of its own, so that it can run under ThreadSanitizer. A seed fixes
 * each thread's choices, though not how the threads interleave.
 */
#include "../../support/c/cases.h"
#include "objects.h"

static unsigned long seed;

enum { THREADS = 6, STEPS = 500, CONNECT_MS = 40, HANG_S = 90 };

static atomic_long connections, peer_connections, notifications, alarms, suspensions, rounds;
static atomic_int running_handlers;

static void act(Vi *vi);

static Vi *any_vi(void)
{
    return round_->places[below(PLACES)] + below(2);
}

/* Handlers */

static void enter_handler(Object *object)
{
    running_handlers++;
    CHECK_EQ(object->fate, ALIVE);
    CHECK_EQ(object->nic->object.fate, ALIVE);
    if (!is_handler)
        random_state = seed ^ (uintptr_t)object->handle;
    is_handler = true;
    has_torn_down = false;
}

static void check_was_joined(Object *object)
{
    int fate = object->fate;
    /* A join is skipped only in a cycle, and then both parties are handlers that tear down. */
    CHECK(fate == ALIVE || (fate == ENDED_BY_HANDLER && has_torn_down));
}

static void close_nic(Vi *vi)
{
    if (round_->may_close && end_object(&vi->object.nic->object, VipCloseNic, 0) && is_handler)
        tally(&closes_by_handlers);
}

static void leave_handler(Object *object, Vi *own)
{
    if (!round_->is_over) {
        Vi *vi = own && one_in(2) ? own : own && one_in(2) ? own->partner : any_vi();
        if (one_in(8))
            tear_down(vi);
        else if (one_in(30))
            close_nic(vi);
        else
            act(vi);
    }
    check_was_joined(object);
    check_was_joined(&object->nic->object);
    running_handlers--;
}

typedef struct {
    Vi *vi;
    int side;
    Floor floor;
} Notice;

static void on_descriptor(void *context, VIP_NIC_HANDLE nic, VIP_VI_HANDLE handle,
                          VIP_DESCRIPTOR *descriptor)
{
    Notice *notice = context;
    Vi *vi = notice->vi;
    enter_handler(&vi->object);
    CHECK(handle == vi->object.handle && nic == vi->object.nic->object.handle);
    settle(&vi->queues[notice->side], notice->floor, descriptor);
    tally(&notifications);
    leave_handler(&vi->object, vi);
}

static void on_entry(void *cq, VIP_NIC_HANDLE nic, VIP_VI_HANDLE handle, VIP_BOOLEAN is_recv)
{
    (void)nic;
    enter_handler(cq);
    Vi *vi = find_vi(handle);
    CHECK(vi->cqs[is_recv] == cq);
    dequeue(vi, is_recv, -1);
    leave_handler(cq, vi);
}

static void on_low_water(void *context, VIP_NIC_HANDLE nic, VIPX_SRQ_HANDLE handle)
{
    (void)nic;
    Object *srq = context;
    enter_handler(srq);
    CHECK(handle == srq->handle);
    leave_handler(srq, NULL);
}

static void on_error(void *nic, VIP_ERROR_DESCRIPTOR *error)
{
    Vi *vi = find_vi(error->ViHandle);
    enter_handler(&vi->object);
    CHECK(vi->object.nic == nic);
    tally(&alarms);
    leave_handler(&vi->object, vi);
}

/* Transfers */

static void post_recv(Vi *vi)
{
    Pool *pool = &vi->object.nic->pool;
    VIP_ULONG waiting = vi->queues[RECV].depth;
    if (vi->srq)
        TRY(VipxQuerySrq(vi->srq->handle, &waiting), 0);
    Slot *slot = waiting < QUEUE_DEPTH ? claim_slot(pool, BUFFER_BYTES) : NULL;
    if (slot && vi->srq) {
        slot->state = POSTED;
        if (TRY(VipxPostSrqRecv(vi->srq->handle, &slot->descriptor, pool->memory), 0))
            release_slot(slot);
    } else if (slot) {
        TRY(post_slot(VipPostRecv, vi->object.handle, &vi->queues[RECV], pool, slot), 0);
    }
}

static Slot *claim_send(Vi *vi, uint32_t length)
{
    return vi->queues[SEND].depth < QUEUE_DEPTH ? claim_slot(&vi->object.nic->pool, length) : NULL;
}

static void submit(Vi *vi, Slot *slot)
{
    TRY(post_slot(VipPostSend, vi->object.handle, &vi->queues[SEND], &vi->object.nic->pool, slot),
        0);
}

static void post_send(Vi *vi)
{
    if (!one_in(20))
        post_recv(vi->partner);
    Slot *slot = claim_send(vi, 4 + below(one_in(10) ? BUFFER_BYTES - 3 : one_in(2) ? 3000 : 60));
    if (slot)
        submit(vi, slot);
}

static void post_rdma(Vi *vi)
{
    VIP_VI_STATE state;
    VIP_VI_ATTRIBUTES attributes;
    VIP_BOOLEAN empty[2];
    pthread_mutex_lock(&vi->partner->aiming);
    Target target = vi->partner->target;
    pthread_mutex_unlock(&vi->partner->aiming);
    if (!target.address || VipQueryVi(vi->object.handle, &state, &attributes, empty, empty + 1))
        return;
    Slot *slot = claim_send(vi, 8 * (1 + below(one_in(4) ? TARGET_BYTES / 8 : 8)));
    if (!slot)
        return;
    VIP_DESCRIPTOR *d = &slot->descriptor;
    bool is_read = attributes.EnableRdmaRead && one_in(2);
    slot->offset = 8 * below((TARGET_BYTES - slot->length) / 8 + 1);
    fill(slot->buffer, slot->length, slot->offset + is_read);
    d->CS.Control = is_read ? VIP_CONTROL_OP_RDMAREAD : VIP_CONTROL_OP_RDMAWRITE;
    d->CS.SegCount = 2;
    d->DS[1] = d->DS[0];
    d->DS[0].Remote =
        (VIP_ADDRESS_SEGMENT){{(uintptr_t)target.address + slot->offset}, target.memory, 0};
    submit(vi, slot);
}

static void take_entry(Object *cq, long timeout)
{
    VIP_VI_HANDLE handle;
    VIP_BOOLEAN is_recv;
    if (timeout < 0 ? TRY(VipCQDone(cq->handle, &handle, &is_recv), ON(NOT_DONE))
                    : TRY(VipCQWait(cq->handle, timeout, &handle, &is_recv), ON(TIMEOUT)))
        return;
    Vi *vi = find_vi(handle);
    CHECK(vi->cqs[is_recv] == cq);
    dequeue(vi, is_recv, -1);
}

static void collect(Vi *vi)
{
    int side = below(2);
    long timeout = one_in(8) ? (long)below(2) : -1;
    if (vi->cqs[side] && one_in(2))
        take_entry(vi->cqs[side], timeout);
    else
        while (dequeue(vi, side, timeout) && !one_in(4))
            continue;
}

/* A pending Notify or an event descriptor would bar every suspend of the round. */
static void notify(Vi *vi)
{
    int side = below(2);
    if (round_->may_suspend)
        return;
    if (vi->srq && one_in(2)) {
        TRY(VipxSrqNotify(vi->srq->handle, 1 + below(QUEUE_DEPTH), vi->srq, on_low_water), 0);
    } else if (vi->cqs[side]) {
        TRY(VipCQNotify(vi->cqs[side]->handle, vi->cqs[side], on_entry), 0);
    } else {
        Notice *notice = free_with_round(malloc(sizeof *notice));
        *notice = (Notice){vi, side, floor_of(&vi->queues[side])};
        TRY((side == SEND ? VipSendNotify : VipRecvNotify)(vi->object.handle, notice,
                                                           on_descriptor), 0);
    }
}

/* The descriptor is not polled, since another thread's destroy may close it at any time. */
static void ask_for_event(Vi *vi)
{
    int side = below(2), fd = -1;
    if (round_->may_suspend)
        return;
    if (!TRY(vi->cqs[side] ? VipxCQEventFd(vi->cqs[side]->handle, &fd)
             : (side == SEND ? VipxSendEventFd : VipxRecvEventFd)(vi->object.handle, &fd), 0))
        CHECK(fd >= 0);
}

/* Connections */

#define UNCONNECTED (ON(INVALID_STATE) | ON(TIMEOUT) | ON(NO_MATCH) | ON(REJECT))

static void *call_partner(void *context)
{
    Vi *vi = context;
    VIP_VI_ATTRIBUTES attributes;
    if (!TRY(VipConnectRequest(vi->object.handle, &vi->address.net, &vi->partner->address.net,
                               CONNECT_MS, &attributes), UNCONNECTED))
        tally(&connections);
    return NULL;
}

static void connect_as_server(Vi *vi)
{
    pthread_t client;
    Address remote;
    VIP_VI_ATTRIBUTES attributes;
    VIP_CONN_HANDLE conn;
    CHECK_EQ(pthread_create(&client, NULL, call_partner, vi->partner), 0);
    if (!TRY(VipConnectWait(vi->object.nic->object.handle, &vi->address.net, CONNECT_MS,
                            &remote.net, &attributes, &conn), ON(TIMEOUT))
        && (one_in(10) || TRY(VipConnectAccept(conn, vi->object.handle), UNCONNECTED)))
        TRY(VipConnectReject(conn), 0);
    CHECK_EQ(pthread_join(client, NULL), 0);
}

static void connect_as_peers(Vi *vi)
{
    VIP_VI_ATTRIBUTES attributes;
    Vi *ends[] = {vi, vi->partner};
    for (int i = 0; i < 2; i++)
        TRY(VipConnectPeerRequest(ends[i]->object.handle, &ends[i]->address.net,
                                  &ends[!i]->address.net, CONNECT_MS), ON(INVALID_STATE));
    TRY(VipConnectPeerDone(ends[0]->object.handle, &attributes), UNCONNECTED | ON(NOT_DONE));
    for (int i = 0; i < 2; i++)
        if (!TRY(VipConnectPeerWait(ends[i]->object.handle, &attributes), UNCONNECTED))
            tally(&peer_connections);
}

static void connect_pair(Vi *vi)
{
    (one_in(2) ? connect_as_server : connect_as_peers)(vi);
}

static void disconnect(Vi *vi)
{
    TRY(VipDisconnect(vi->object.handle), 0);
}

/* Objects */

static Vi *make_pair(void)
{
    int index = round_->pairs_made++, level = 1 << below(3);
    if (index >= MAX_PAIRS)
        return NULL;
    Vi *pair = round_->vis[index];
    return make_vi(pair, level | (one_in(8) ? VIP_SERVICE_DFC : 0)) && make_vi(pair + 1, level)
               ? pair
               : NULL;
}

static void replace_pair(int place)
{
    Vi *old = round_->places[place], *pair = make_pair();
    if (!pair)
        return;
    round_->places[place] = pair;
    connect_pair(pair);
    tear_down(old);
    tear_down(old + 1);
}

/* Without this, most steps would meet a dead or broken VI. */
static void mend(Vi *unused)
{
    (void)unused;
    VIP_VI_STATE states[2];
    VIP_VI_ATTRIBUTES attributes;
    VIP_BOOLEAN empty[2];
    int place = below(PLACES);
    Vi *pair = round_->places[place];
    for (int i = 0; i < 2; i++)
        if (VipQueryVi(pair[i].object.handle, &states[i], &attributes, empty, empty + 1))
            return replace_pair(place);
    for (int i = 0; i < 2; i++)
        if (states[i] == VIP_STATE_ERROR)
            disconnect(pair + i);
    if (states[0] == VIP_STATE_IDLE && states[1] == VIP_STATE_IDLE)
        connect_pair(pair);
}

static void destroy(Vi *vi)
{
    if (one_in(2))
        tear_down(vi);
    else
        end_object(&vi->object, VipDestroyVi, ON(INVALID_STATE) | ON(ERROR_RESOURCE));
}

static void resize_cq(Vi *vi)
{
    TRY(VipResizeCQ(vi->object.nic->cq->handle, 1 + below(64)), ON(ERROR_RESOURCE));
}

static void replace_shared_queue(Vi *vi)
{
    Nic *nic = vi->object.nic;
    Object *cq = nic->cq, *srq = nic->srq;
    if (one_in(2)) {
        end_object(cq, VipDestroyCQ, ON(ERROR_RESOURCE));
        renew_cq(nic);
    } else {
        reclaim_all(srq);
        end_object(srq, VipxDestroySrq, ON(ERROR_RESOURCE) | ON(INVALID_STATE));
        renew_srq(nic);
    }
}

static void replace_target(Vi *vi)
{
    Target fresh = make_target(vi->object.nic);
    pthread_mutex_lock(&vi->aiming);
    Target old = vi->target;
    vi->target = fresh;
    pthread_mutex_unlock(&vi->aiming);
    drop_target(vi->object.nic, old);
}

static void suspend(Vi *unused)
{
    (void)unused;
    if (!round_->may_suspend || TRY(VipxSuspend(2000, 0), ON(ERROR_RESOURCE) | ON(TIMEOUT)))
        return;
    CHECK_OK(VipxResume());
    tally(&suspensions);
}

static void close_now_and_then(Vi *vi)
{
    if (one_in(4))
        close_nic(vi);
}

static void act(Vi *vi)
{
    static const struct {
        unsigned weight;
        void (*step)(Vi *);
    } steps[] = {
        {200, post_send}, {40, post_recv},   {120, post_rdma},    {400, collect},
        {70, notify},     {10, ask_for_event}, {100, mend},       {2, connect_pair},
        {4, disconnect},  {8, destroy},      {15, resize_cq},     {6, replace_shared_queue},
        {8, replace_target}, {15, suspend},  {2, close_now_and_then},
    };
    int index = 0;
    for (unsigned left = below(1000); left >= steps[index].weight; index++)
        left -= steps[index].weight;
    steps[index].step(vi);
}

/* Rounds */

static void *work(void *own_seed)
{
    random_state = (uintptr_t)own_seed;
    for (int i = 0; i < STEPS; i++)
        act(any_vi());
    return NULL;
}

/* Waits with no time-out, which only a completion, a disconnect or a close may end. */
static void *sleep_on_queues(void *own_seed)
{
    random_state = (uintptr_t)own_seed;
    for (int i = 0; i < STEPS && !round_->is_over && !round_->may_suspend; i++)
        if (!dequeue(any_vi(), below(2), VIP_INFINITE))
            sched_yield();
    return NULL;
}

static void play_round(long number)
{
    pthread_t threads[THREADS], sleeper;
    open_round(number, on_error);
    for (int place = 0; place < PLACES; place++)
        CHECK(round_->places[place] = make_pair());
    for (int place = 0; place < PLACES; place++)
        connect_pair(round_->places[place]);
    for (int i = 0; i < THREADS; i++)
        CHECK_EQ(pthread_create(&threads[i], NULL, work, (void *)(uintptr_t)below(~0u)), 0);
    CHECK_EQ(pthread_create(&sleeper, NULL, sleep_on_queues, (void *)(uintptr_t)below(~0u)), 0);
    for (int i = 0; i < THREADS; i++)
        CHECK_EQ(pthread_join(threads[i], NULL), 0);
    round_->is_over = true;
    AWAIT(running_handlers == 0);
    for (int i = 0; i < NICS; i++)
        empty_nic(&round_->nics[i]);
    CHECK_EQ(pthread_join(sleeper, NULL), 0);
    for (int i = 0; i < NICS; i++)
        audit_and_close(&round_->nics[i]);
    CHECK_EQ(running_handlers, 0);
    free_round();
}

static const struct {
    const char *name;
    atomic_long *count;
} coverage[] = {
    {"rounds", &rounds},           {"messages", &messages},
    {"RDMA writes", &rdma_writes}, {"RDMA reads", &rdma_reads},
    {"failed or flushed", &flushes}, {"requests", &connections},
    {"peer requests", &peer_connections}, {"notify calls", &notifications},
    {"error calls", &alarms},      {"destroys", &destroys},
    {"destroys by handlers", &destroys_by_handlers},
    {"closes by handlers", &closes_by_handlers}, {"suspensions", &suspensions},
};

static const char *first_gap(void)
{
    for (int i = 0; i < COUNT(coverage); i++)
        if (*coverage[i].count == 0)
            return coverage[i].name;
    return NULL;
}

static void *stay(void *unused)
{
    while (pause()) {}
    return unused;
}

CASE(threads_and_handlers_share_objects)
{
    long end = now_ms() + 1000 * setting("TEST_VIPL_SECONDS", 2);
    random_state = seed = choose_seed();
    /* ThreadSanitizer starts a thread of its own beside the first, which must not count as ours. */
    pthread_t first;
    CHECK_EQ(pthread_create(&first, NULL, stay, NULL), 0);
    CHECK_EQ(pthread_detach(first), 0);
    Census before = take_census();
    /* A slow machine plays on until it has done everything at least once. */
    for (; now_ms() < end || first_gap(); rounds++) {
        if (rounds >= 200 && first_gap())
            FAIL("no %s in %ld rounds", first_gap(), (long)rounds);
        alarm(HANG_S);
        play_round(rounds);
        AWAIT_CENSUS(before);
    }
    for (int i = 0; i < COUNT(coverage); i++)
        printf("%ld %s\n", (long)*coverage[i].count, coverage[i].name);
}
