/* A peer that sends a last message and goes. Its message and the news of its going both arrive. */
#include "../support/c/cases.h"

enum { LAST = 42, LOST = 1u << VIP_ERROR_CONN_LOST };

static void send_and_stay(Side *client)
{
    link_up(client);
    send_number(&client->e, client->vi, LAST);
    tell(parent, 0);
}

static void send_and_disconnect(Side *client)
{
    send_and_stay(client);
    CHECK_OK(VipDisconnect(client->vi));
}

static Side start_listening_for_errors(void (*client)(Side *))
{
    Side server = start_pair(client);
    CHECK_OK(VipErrorCallback(server.e.nic, NULL, record_error));
    return server;
}

static void kill_once_it_has_sent(Side *server)
{
    hear(server->peer);
    CHECK_EQ(kill(server->peer.pid, SIGKILL), 0);
    reap(server->peer);
}

CASE(a_dead_peer_is_reported_while_its_message_waits_for_a_receive)
{
    pair_level |= VIP_SERVICE_DFC;
    Side server = start_listening_for_errors(send_and_stay);
    link_up(&server);
    kill_once_it_has_sent(&server);
    AWAIT(state_of(server.vi) == VIP_STATE_ERROR);
    AWAIT(reported_errors == LOST);

    post_receive(&server.e, server.vi, sizeof(int));
    CHECK_EQ(received_number(server.vi), LAST);
    VIP_DESCRIPTOR *d = post_receive(&server.e, server.vi, sizeof(int));
    CHECK(d->CS.Status & VIP_STATUS_DESC_FLUSHED_ERROR);
}

CASE(a_disconnect_drops_a_dead_peers_message)
{
    pair_level |= VIP_SERVICE_DFC;
    Side server = start_pair(send_and_stay);
    link_up(&server);
    kill_once_it_has_sent(&server);
    AWAIT(state_of(server.vi) == VIP_STATE_ERROR);
    CHECK_OK(VipDisconnect(server.vi));
    CHECK_EQ(post_receive(&server.e, server.vi, sizeof(int))->CS.Status, 0);
    CHECK_EQ(state_of(server.vi), VIP_STATE_IDLE);
}

static _Atomic long reported_at;

static void note_the_time(VIP_PVOID context, VIP_ERROR_DESCRIPTOR *error)
{
    reported_at = now_ms();
    record_error(context, error);
}

/*
 * PM2's Madeleine 2 exits in its error handler. Gives the time from before the peer left until the
 * handler's call, which a loaded machine can only make longer.
 */
static long time_until_reported(void (*client)(Side *), bool kills)
{
    Side server = start_pair(client);
    CHECK_OK(VipErrorCallback(server.e.nic, NULL, note_the_time));
    post_receive(&server.e, server.vi, sizeof(int));
    long began = now_ms();
    link_up(&server);
    if (kills)
        kill_once_it_has_sent(&server);
    AWAIT(state_of(server.vi) == VIP_STATE_ERROR);
    AWAIT(reported_errors == LOST);
    CHECK_EQ(received_number(server.vi), LAST);
    return reported_at - began;
}

CASE(the_handler_waits_a_second_for_a_dead_peers_message_to_be_dequeued)
{
    CHECK(time_until_reported(send_and_stay, true) >= 1000);
}

CASE(the_handler_waits_a_second_for_a_message_before_a_disconnect_to_be_dequeued)
{
    CHECK(time_until_reported(send_and_disconnect, false) >= 1000);
}

static void send_and_exit_with_a_silent_vi(Side *client)
{
    connect_to(&client->e, create_vi_on(&client->e, pair_level, NULL, NULL), "silent");
    send_and_stay(client);
    exit(0);
}

/* Madeleine 2 has six VIs to each peer, and the handler hears of them all. */
CASE(the_handler_waits_for_a_message_on_another_vi)
{
    Side server = start_pair(send_and_exit_with_a_silent_vi);
    CHECK_OK(VipErrorCallback(server.e.nic, NULL, note_the_time));
    post_receive(&server.e, server.vi, sizeof(int));
    accept_on(&server.e, create_vi_on(&server.e, pair_level, NULL, NULL), "silent");
    long began = now_ms();
    link_up(&server);
    AWAIT(reported_errors == LOST);
    CHECK(reported_at - began >= 1000);
    CHECK_EQ(received_number(server.vi), LAST);
}

CASE(the_wait_for_a_receive_is_a_setting)
{
    setenv("VIPL_RNR_TIMEOUT", " 1500 MS", 1);
    Side server = start_pair(send_and_stay);
    CHECK_OK(VipErrorCallback(server.e.nic, NULL, note_the_time));
    long began = now_ms();
    link_up(&server);
    AWAIT(reported_errors & 1u << VIP_ERROR_RECVQ_EMPTY);
    CHECK(reported_at - began >= 1500);
    finish_pair(&server);
}

CASE(a_bad_wait_for_a_receive_fails_the_open)
{
    VIP_NIC_HANDLE nic;
    const char *good[] = {"0", "250", "250ms", "2s", "0.5 s"}, *bad[] = {"-1", "soon", "s", "1h", "nan"};
    for (int i = 0; i < COUNT(good); i++) {
        setenv("VIPL_RNR_TIMEOUT", good[i], 1);
        CHECK_OK(VipOpenNic("nic0", &nic));
        CHECK_OK(VipCloseNic(nic));
        setenv("VIPL_RNR_TIMEOUT", bad[i], 1);
        CHECK_EQ(VipOpenNic("nic0", &nic), VIP_INVALID_PARAMETER);
        CHECK_CONTAINS(VipxLastErrorText(), "VIPL_RNR_TIMEOUT");
    }
}
