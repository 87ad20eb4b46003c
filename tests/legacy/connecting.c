/* How old programs connect. */
#include "../support/c/cases.h"

static VIP_RETURN ask_once(Endpoint *e, VIP_VI_HANDLE vi, const char *name, VIP_ULONG timeout)
{
    Address local = named(e->nic, "client"), remote = named(e->nic, name);
    VIP_VI_ATTRIBUTES attributes;
    return VipConnectRequest(vi, &local.net, &remote.net, timeout, &attributes);
}

static void open_late_and_answer(void)
{
    hear(parent);
    Endpoint e = open_endpoint();
    VIP_VI_HANDLE vi = create_vi(&e);
    accept_on(&e, vi, "server");
    send_number(&e, vi, 7);
    hear(parent);
}

/*
 * ARMCI and MP_Lite ask before the peer has opened its NIC, and retry only on VIP_NO_MATCH. MP_Lite
 * gives up on a call that takes 5 s.
 */
CASE(early_request_gives_no_match_and_keeps_its_receives)
{
    Peer peer = start_peer(open_late_and_answer);
    Endpoint e = open_endpoint();
    VIP_VI_HANDLE vi = create_vi(&e);
    VIP_DESCRIPTOR *d;
    post_receive(&e, vi, sizeof(int));
    long start = now_ms();
    CHECK_EQ(ask_once(&e, vi, "server", VIP_INFINITE), VIP_NO_MATCH);
    CHECK(now_ms() - start < 5000);
    /* The short timeout comes second, as the first request may have to make the key file. */
    CHECK_EQ(ask_once(&e, vi, "server", 50), VIP_NO_MATCH);
    CHECK_EQ(state_of(vi), VIP_STATE_IDLE);
    CHECK_EQ(VipRecvDone(vi, &d), VIP_NOT_DONE);
    tell(peer, 0);
    connect_to(&e, vi, "server");
    CHECK_EQ(received_number(vi), 7);
    CHECK_EQ(ask_once(&e, create_vi(&e), "nobody", 50), VIP_NO_MATCH);
    tell(peer, 0);
    JOIN(peer);
}

static void accept_three_with_gaps(void)
{
    Endpoint e = open_endpoint();
    VIP_CQ_HANDLE idle;
    VIP_VI_HANDLE vi;
    VIP_BOOLEAN is_receive;
    CHECK_OK(VipCreateCQ(e.nic, 1, &idle));
    meet(parent);
    for (int i = 0; i < 3; i++) {
        CHECK_EQ(VipCQWait(idle, 30, &vi, &is_receive), VIP_TIMEOUT);
        accept_on(&e, create_vi(&e), "server");
    }
    hear(parent);
}

/* Madeleine makes three connections in a row, and never retries. */
CASE(requests_between_waits_need_no_retry)
{
    Peer peer = start_peer(accept_three_with_gaps);
    Endpoint e = open_endpoint();
    meet(peer);
    for (int i = 0; i < 3; i++)
        CHECK_OK(ask_once(&e, create_vi(&e), "server", PATIENCE_MS));
    tell(peer, 0);
    JOIN(peer);
}

/* MP_Lite retries with no pause. */
CASE(failed_attempts_leak_nothing)
{
    setenv("VIPL_STRICT", "1", 1);
    Endpoint e = open_endpoint();
    VIP_VI_HANDLE vi = create_vi(&e);
    CHECK_EQ(ask_once(&e, vi, "nobody", PATIENCE_MS), VIP_NO_MATCH);
    int files = descriptor_count(), threads = thread_count();
    for (int i = 0; i < 300; i++)
        CHECK_EQ(ask_once(&e, vi, "nobody", PATIENCE_MS), VIP_NO_MATCH);
    AWAIT(descriptor_count() <= files && thread_count() <= threads);
}

enum { ROUNDS = 40 };

static void ask_many_times_as_the_server_is_named(void)
{
    Endpoint e = open_endpoint();
    Address both = named(e.nic, "shared");
    VIP_VI_ATTRIBUTES attributes;
    meet(parent);
    for (int i = 0; i < ROUNDS; i++) {
        VIP_VI_HANDLE vi = create_vi(&e);
        CHECK_OK(VipConnectRequest(vi, &both.net, &both.net, PATIENCE_MS, &attributes));
        send_number(&e, vi, i);
    }
    hear(parent);
}

/*
 * MP_Lite and MPICH.NT wait briefly and often, on the discriminator that also names their requests.
 */
CASE(short_repeated_waits_lose_no_request)
{
    Peer peer = start_peer(ask_many_times_as_the_server_is_named);
    Endpoint e = open_endpoint();
    Address local = named(e.nic, "shared"), remote;
    VIP_VI_ATTRIBUTES attributes;
    VIP_CONN_HANDLE conn;
    VIP_RETURN result;
    meet(peer);
    for (int i = 0; i < ROUNDS; i++) {
        VIP_VI_HANDLE vi = create_vi(&e);
        post_receive(&e, vi, sizeof(int));
        AWAIT((result = VipConnectWait(e.nic, &local.net, 1 + i % 4, &remote.net, &attributes, &conn))
              != VIP_TIMEOUT);
        CHECK_OK(result);
        CHECK_OK(VipConnectAccept(conn, vi));
        CHECK_EQ(received_number(vi), i);
    }
    tell(peer, 0);
    JOIN(peer);
}

typedef struct {
    VIP_CONN_HANDLE conn;
    VIP_VI_HANDLE vi;
} Offer;

static void *accept_offer(void *argument)
{
    Offer *offer = argument;
    CHECK_OK(VipConnectAccept(offer->conn, offer->vi));
    return NULL;
}

/* Clients send as soon as the request returns, and SQL Server accepts on another thread. */
CASE(data_overtakes_an_accept_on_another_thread)
{
    Peer peer = start_peer(ask_many_times_as_the_server_is_named);
    Endpoint e = open_endpoint();
    Address local = named(e.nic, "shared"), remote;
    VIP_VI_ATTRIBUTES attributes;
    meet(peer);
    for (int i = 0; i < ROUNDS; i++) {
        Offer offer = {.vi = create_vi(&e)};
        pthread_t thread;
        post_receive(&e, offer.vi, sizeof(int));
        CHECK_OK(VipConnectWait(e.nic, &local.net, PATIENCE_MS, &remote.net, &attributes, &offer.conn));
        CHECK_EQ(pthread_create(&thread, NULL, accept_offer, &offer), 0);
        CHECK_EQ(received_number(offer.vi), i);
        CHECK_EQ(pthread_join(thread, NULL), 0);
    }
    tell(peer, 0);
    JOIN(peer);
}

enum { PAIRS = 4 };

/* Each process runs two of these. The number is what this side sends; its lowest bit is the side. */
static void *pair_up(void *argument)
{
    int number = (intptr_t)argument;
    Endpoint e = open_endpoint();
    VIP_VI_HANDLE vis[PAIRS];
    VIP_VI_ATTRIBUTES attributes;
    for (int i = 0; i < PAIRS; i++) {
        double key = number / 2 * PAIRS + i;
        Address both = address_on(e.nic, &key, sizeof key);
        post_receive(&e, vis[i] = create_vi(&e), sizeof(int));
        CHECK_OK(VipConnectPeerRequest(vis[i], &both.net, &both.net, PATIENCE_MS));
    }
    /* The sides wait in opposite orders, so each request must go on unattended. */
    for (int step = 0; step < PAIRS; step++) {
        int i = number % 2 ? step : PAIRS - 1 - step;
        CHECK_OK(VipConnectPeerWait(vis[i], &attributes));
        send_number(&e, vis[i], 100 * i + number);
    }
    for (int i = 0; i < PAIRS; i++)
        CHECK_EQ(received_number(vis[i]), 100 * i + (number ^ 1));
    return NULL;
}

static void pair_up_on_two_threads(intptr_t side, Peer peer)
{
    pthread_t thread;
    CHECK_EQ(pthread_create(&thread, NULL, pair_up, (void *)(2 + side)), 0);
    pair_up((void *)side);
    CHECK_EQ(pthread_join(thread, NULL), 0);
    meet(peer);
}

static void pair_up_as_second(void)
{
    pair_up_on_two_threads(1, parent);
}

/* ARMCI makes all its peer requests first and awaits them afterwards, on two threads. */
CASE(peer_requests_with_identical_discriminators)
{
    Peer peer = start_peer(pair_up_as_second);
    pair_up_on_two_threads(0, peer);
    JOIN(peer);
}

/* MP_Lite passes milliseconds, whatever its comments say. */
CASE(timeouts_are_milliseconds)
{
    Endpoint e = open_endpoint();
    Address local = named(e.nic, "server"), remote;
    VIP_VI_ATTRIBUTES attributes;
    VIP_CONN_HANDLE conn;
    long start = now_ms();
    CHECK_EQ(VipConnectWait(e.nic, &local.net, 100, &remote.net, &attributes, &conn), VIP_TIMEOUT);
    CHECK(now_ms() - start >= 100 && now_ms() - start < 5000);
}
