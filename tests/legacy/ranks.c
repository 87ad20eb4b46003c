/*
 * Four ranks, each with all its VIs on one CQ, pass a last token and leave one by one. Like an
 * MPI library, a rank dies on any flushed receive that it meets before its own end.
 */
#include "../support/c/cases.h"

enum { RANKS = 4, LAPS = 20 };

static int rank;
static Endpoint e;
static VIP_CQ_HANDLE cq;
static VIP_VI_HANDLE vis[RANKS];
static VIP_DESCRIPTOR *receives[RANKS][LAPS + 1];

static void connect_to_all(void)
{
    e = open_endpoint();
    CHECK_OK(VipCreateCQ(e.nic, 1024, &cq));
    for (int other = 0; other < RANKS; other++) {
        char name[32];
        if (other == rank)
            continue;
        vis[other] = create_vi_on(&e, VIP_SERVICE_RELIABLE_RECEPTION, NULL, cq);
        for (int i = 0; i <= LAPS; i++)
            receives[other][i] = post_receive(&e, vis[other], sizeof(int));
        sprintf(name, "%d to %d", other < rank ? other : rank, other < rank ? rank : other);
        (other < rank ? accept_on : connect_to)(&e, vis[other], name);
    }
    meet(parent);
}

static VIP_RETURN next_receive(VIP_VI_HANDLE *vi, VIP_DESCRIPTOR **d)
{
    VIP_BOOLEAN is_receive;
    CHECK_OK(VipCQWait(cq, PATIENCE_MS, vi, &is_receive));
    return VipRecvDone(*vi, d);
}

static int take_token(void)
{
    VIP_VI_HANDLE vi;
    VIP_DESCRIPTOR *d;
    CHECK_OK(next_receive(&vi, &d));
    CHECK(vi == vis[(rank + RANKS - 1) % RANKS]);
    return *(int *)data_of(d);
}

static void disconnect_from_all(void)
{
    for (int other = 0; other < RANKS; other++)
        if (other != rank)
            CHECK_OK(VipDisconnect(vis[other]));
    CHECK_OK(VipCloseNic(e.nic));
}

static void pass_tokens_and_leave(void)
{
    connect_to_all();
    for (int lap = 0; lap < LAPS; lap++) {
        if (rank != 0)
            CHECK_EQ(take_token(), lap * RANKS + rank - 1);
        /* Forces the worst order: the rank before has left when the last token goes on. */
        if (lap == LAPS - 1 && rank > 1)
            AWAIT(state_of(vis[rank - 1]) == VIP_STATE_ERROR);
        send_number(&e, vis[(rank + 1) % RANKS], lap * RANKS + rank);
        if (rank == 0)
            CHECK_EQ(take_token(), lap * RANKS + RANKS - 1);
    }
    disconnect_from_all();
}

static void run_ranks(void (*body)(void))
{
    Peer peers[RANKS];
    for (rank = 0; rank < RANKS; rank++)
        peers[rank] = start_peer(body);
    for (int i = 0; i < RANKS; i++)
        hear(peers[i]);
    for (int i = 0; i < RANKS; i++)
        tell(peers[i], 0);
    for (int i = 0; i < RANKS; i++)
        JOIN(peers[i]);
}

CASE(last_token_survives_ranks_that_leave)
{
    run_ranks(pass_tokens_and_leave);
}

/* MP_Lite takes the next CQ entry to be from the rank it expects, so cause must precede effect. */
static void report_in_turn(void)
{
    VIP_VI_HANDLE vi;
    VIP_DESCRIPTOR *d;
    connect_to_all();
    for (int lap = 0; lap < LAPS / 2; lap++) {
        int step = lap % 2 ? 1 : RANKS - 1;
        if (rank == 0) {
            send_number(&e, vis[step], lap);
            /* Looks only once all have reported, which the last one's descriptor shows. */
            AWAIT(receives[RANKS - step][lap]->CS.Status & VIP_STATUS_DONE);
            for (int other = step; other != 0; other = (other + step) % RANKS) {
                CHECK_OK(next_receive(&vi, &d));
                CHECK(vi == vis[other]);
            }
        } else {
            CHECK_OK(next_receive(&vi, &d));
            send_number(&e, vis[0], lap);
            if ((rank + step) % RANKS != 0)
                send_number(&e, vis[(rank + step) % RANKS], lap);
        }
    }
    if (rank != 0)
        AWAIT(state_of(vis[0]) == VIP_STATE_ERROR);
    disconnect_from_all();
}

CASE(reliable_reception_orders_one_cq_across_ranks)
{
    run_ranks(report_in_turn);
}

static int is_strict;

/* Rank 1 leaves, and rank 0 watches. The others stay connected until rank 0 has left too. */
static void watch_one_rank_leave(void)
{
    connect_to_all();
    if (rank == 0) {
        VIP_VI_HANDLE vi;
        VIP_BOOLEAN is_receive;
        VIP_DESCRIPTOR *d;
        long start = now_ms();
        send_number(&e, vis[1], 0);
        AWAIT(state_of(vis[1]) == VIP_STATE_ERROR);
        CHECK_OK(VipCQWait(cq, is_strict ? 0 : PATIENCE_MS, &vi, &is_receive));
        CHECK(is_strict || now_ms() - start >= 900);
        CHECK(vi == vis[1] && VipRecvDone(vi, &d) == VIP_DESCRIPTOR_ERROR);
        CHECK(d->CS.Status & VIP_STATUS_DESC_FLUSHED_ERROR);
    } else if (rank == 1) {
        take_token();
    } else {
        while (state_of(vis[0]) == VIP_STATE_CONNECTED) {
            VIP_VI_HANDLE vi;
            VIP_BOOLEAN is_receive;
            VipCQWait(cq, 10, &vi, &is_receive);
        }
    }
    disconnect_from_all();
}

CASE(flush_comes_after_a_second)
{
    run_ranks(watch_one_rank_leave);
}

CASE(strict_flush_comes_at_once)
{
    is_strict = 1;
    setenv("VIPL_STRICT", "1", 1);
    run_ranks(watch_one_rank_leave);
}
