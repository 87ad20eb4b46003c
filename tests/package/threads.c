/*
 * Programs for the sanitizers. In the correct ones, only VIPL's own promises order the uses of
 * `shared`. Those whose names begin with "wrong" have a fault that must be reported.
 */
#include "../support/c/cases.h"

enum { ROUNDS = 100, SIZE = 2000 };

static volatile int shared;

/* Each thread has an arena of its own. */
typedef struct {
    Endpoint e;
    VIP_VI_HANDLE vi;
} End;

static End ends[2];
static VIP_CQ_HANDLE cq;

static void open_ends(void)
{
    ends[0].e = ends[1].e = open_endpoint();
    ends[1].e.used = ARENA_BYTES / 2;
}

static void connect_ends(void)
{
    open_ends();
    for (int i = 0; i < 2; i++)
        ends[i].vi = create_vi(&ends[i].e);
    connect_here(ends[0].e.nic, ends[0].vi, ends[1].vi);
}

static void run_both(void *(*first)(void *), void *(*second)(void *))
{
    pthread_t threads[2];
    for (int i = 0; i < 2; i++)
        CHECK_EQ(pthread_create(&threads[i], NULL, i ? second : first, &ends[i]), 0);
    for (int i = 0; i < 2; i++)
        CHECK_EQ(pthread_join(threads[i], NULL), 0);
    CHECK_OK(VipCloseNic(ends[0].e.nic));
}

/* Waits for another thread, in a way that the sanitizer takes for no order. */
static atomic_int step;
#define AWAIT_STEP(n) AWAIT(atomic_load_explicit(&step, memory_order_relaxed) >= (n))
#define REACH_STEP(n) atomic_store_explicit(&step, n, memory_order_relaxed)

static bool is_racing;

static void *play(void *argument)
{
    End *own = argument;
    bool is_server = own == ends;
    char *out = take(&own->e, SIZE);
    own->vi = create_vi(&own->e);
    post_receive(&own->e, own->vi, SIZE);
    (is_server ? accept_on : connect_to)(&own->e, own->vi, "server");
    for (int round = 0; round < ROUNDS; round++) {
        fill(out, SIZE, round);
        if (!is_server)
            transmit(&own->e, own->vi, message(&own->e, out, SIZE));
        CHECK(is_filled(data_of(received(own->vi)), SIZE, round));
        post_receive(&own->e, own->vi, SIZE);
        shared++;
        if (is_server)
            transmit(&own->e, own->vi, message(&own->e, out, SIZE));
        if (is_racing)
            shared++;
        if (round % 25 == 0)
            usleep(3000); /* the progress thread then moves the data */
    }
    CHECK_OK(VipDisconnect(own->vi));
    return NULL;
}

CASE(messages_order_two_threads)
{
    open_ends();
    run_both(play, play);
    CHECK_EQ(shared, 2 * ROUNDS);
}

CASE(wrong_race_after_a_send)
{
    is_racing = true;
    open_ends();
    run_both(play, play);
}

static void *talk_to_itself(void *argument)
{
    End *own = argument;
    VIP_VI_HANDLE from = create_vi(&own->e), to = create_vi(&own->e);
    connect_here(own->e.nic, from, to);
    if (own == ends) {
        AWAIT_STEP(1);
        shared++;
    } else {
        REACH_STEP(1);
        AWAIT_STEP(2);
    }
    for (int i = 0; i < 5; i++, usleep(2000))
        check_carries(&own->e, from, to, i);
    if (own == ends)
        REACH_STEP(2);
    else
        shared++;
    return NULL;
}

/* The library's locks and its progress thread order these two, but only by chance. */
CASE(wrong_race_between_unrelated_connections)
{
    open_ends();
    run_both(talk_to_itself, talk_to_itself);
}

static void *change_shared(void *unused)
{
    shared++;
    REACH_STEP(1);
    return unused;
}

static void *send_shared(void *argument)
{
    End *own = argument;
    VIP_DESCRIPTOR *d = message(&own->e, (void *)&shared, sizeof shared);
    d->DS[0].Local.Handle = register_range(&own->e, (void *)&shared, sizeof shared, VIP_FALSE);
    AWAIT_STEP(1);
    transmit(&own->e, own->vi, d);
    return NULL;
}

CASE(wrong_race_on_a_buffer_that_is_sent)
{
    connect_ends();
    post_receive(&ends[0].e, ends[0].vi, SIZE);
    run_both(change_shared, send_shared);
}

static void *post_both(void *unused)
{
    shared++;
    post_receive(&ends[0].e, ends[1].vi, SIZE);
    shared++;
    post_number(&ends[0].e, ends[0].vi, 7);
    return unused;
}

static void *take_entry(void *unused)
{
    VIP_VI_HANDLE vi;
    CHECK_OK(VipCQWait(cq, PATIENCE_MS, &vi, &(VIP_BOOLEAN){0}));
    shared++;
    VIP_DESCRIPTOR *d;
    CHECK_OK(VipSendDone(vi, &d));
    CHECK_EQ(*(int *)data_of(d), 7);
    return unused;
}

CASE(a_post_comes_before_its_completion)
{
    open_ends();
    CHECK_OK(VipCreateCQ(ends[0].e.nic, 8, &cq));
    ends[0].vi = create_vi_on(&ends[0].e, VIP_SERVICE_RELIABLE_DELIVERY, cq, NULL);
    ends[1].vi = create_vi(&ends[1].e);
    connect_here(ends[0].e.nic, ends[0].vi, ends[1].vi);
    run_both(post_both, take_entry);
}

static void on_receive(void *context, VIP_NIC_HANDLE nic, VIP_VI_HANDLE vi, VIP_DESCRIPTOR *d)
{
    (void)context, (void)nic, (void)vi;
    shared += *(int *)data_of(d);
    REACH_STEP(1);
}

static void on_error(void *context, VIP_ERROR_DESCRIPTOR *error)
{
    (void)context, (void)error;
    shared++;
    REACH_STEP(2);
}

CASE(handlers_come_after_their_cause_and_before_a_destroy)
{
    connect_ends();
    post_receive(&ends[1].e, ends[1].vi, sizeof(int));
    CHECK_OK(VipRecvNotify(ends[1].vi, NULL, on_receive));
    shared++;
    send_number(&ends[0].e, ends[0].vi, 1);
    AWAIT_STEP(1);
    CHECK_OK(VipDisconnect(ends[1].vi));
    CHECK_OK(VipDestroyVi(ends[1].vi));
    shared++;

    connect_ends();
    CHECK_OK(VipErrorCallback(ends[0].e.nic, NULL, on_error));
    shared++;
    CHECK_OK(VipDisconnect(ends[0].vi));
    AWAIT_STEP(2);
    CHECK_OK(VipDisconnect(ends[1].vi));
    CHECK_OK(VipDestroyVi(ends[1].vi));
    CHECK_EQ(shared, 5);
}

CASE(wrong_race_with_a_handler)
{
    connect_ends();
    post_receive(&ends[1].e, ends[1].vi, sizeof(int));
    CHECK_OK(VipRecvNotify(ends[1].vi, NULL, on_receive));
    send_number(&ends[0].e, ends[0].vi, 1);
    AWAIT_STEP(1);
    shared++;
}

static void relay(void)
{
    Endpoint e = open_endpoint();
    VIP_VI_HANDLE in = create_vi(&e), out = create_vi(&e);
    post_receive(&e, in, sizeof(int));
    accept_on(&e, in, "relay");
    accept_on(&e, out, "relay");
    send_number(&e, out, received_number(in));
    hear(parent);
}

static void *send_out(void *unused)
{
    shared++;
    send_number(&ends[0].e, ends[0].vi, 1);
    return unused;
}

static void *receive_back(void *unused)
{
    int number = received_number(ends[1].vi);
    shared += number;
    return unused;
}

CASE(a_message_orders_threads_through_another_process)
{
    Peer peer = start_peer(relay);
    open_ends();
    for (int i = 0; i < 2; i++) {
        post_receive(&ends[i].e, ends[i].vi = create_vi(&ends[i].e), sizeof(int));
        connect_to(&ends[i].e, ends[i].vi, "relay");
    }
    run_both(send_out, receive_back);
    tell(peer, 0);
    JOIN(peer);
}

CASE(wrong_send_from_freed_memory)
{
    connect_ends();
    void *buffer = calloc(1, SIZE);
    VIP_DESCRIPTOR *d = message(&ends[0].e, buffer, SIZE);
    d->DS[0].Local.Handle = register_range(&ends[0].e, buffer, SIZE, VIP_FALSE);
    free(buffer);
    post_receive(&ends[1].e, ends[1].vi, SIZE);
    transmit(&ends[0].e, ends[0].vi, d);
}
