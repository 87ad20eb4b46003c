/* Each leniency beside what VIPL_STRICT=1 makes of it. The late flush is in ranks.c. */
#include "../support/c/cases.h"

static void be_strict(void)
{
    setenv("VIPL_STRICT", "1", 1);
}

static long time_unmatched_requests(int count)
{
    Endpoint e = open_endpoint();
    VIP_VI_HANDLE vi = create_vi(&e);
    Address local = named(e.nic, "client"), remote = named(e.nic, "nobody");
    VIP_VI_ATTRIBUTES attributes;
    long start = now_ms();
    for (int i = 0; i < count; i++)
        CHECK_EQ(VipConnectRequest(vi, &local.net, &remote.net, PATIENCE_MS, &attributes), VIP_NO_MATCH);
    return now_ms() - start;
}

CASE(unmatched_request_is_held)
{
    CHECK(time_unmatched_requests(1) >= 900);
}

/* Held requests would take twice the bound. */
CASE(strict_unmatched_request_is_not_held)
{
    be_strict();
    CHECK(time_unmatched_requests(10) < 5000);
}

static void send_into_the_void(Side *s)
{
    VIP_DESCRIPTOR *d;
    link_up(s);
    hear(s->peer);
    post_number(&s->e, s->vi, 7);
    CHECK_EQ(VipSendWait(s->vi, PATIENCE_MS, &d), VIP_DESCRIPTOR_ERROR);
    CHECK_EQ(d->CS.Status & VIP_STATUS_ERROR_MASK, VIP_STATUS_REMOTE_DESC_ERROR);
}

CASE(message_without_a_receive_is_held_and_then_faults)
{
    pair_level = VIP_SERVICE_RELIABLE_RECEPTION;
    Side s = start_pair(send_into_the_void);
    CHECK_OK(VipErrorCallback(s.e.nic, NULL, record_error));
    link_up(&s);
    long start = now_ms();
    tell(s.peer, 0);
    AWAIT(reported_errors & 1 << VIP_ERROR_RECVQ_EMPTY);
    CHECK(now_ms() - start >= 90);
    AWAIT(state_of(s.vi) == VIP_STATE_ERROR);
    finish_pair(&s);
}

static void send_when_told(Side *s)
{
    link_up(s);
    for (int number; (number = hear(s->peer));)
        send_number(&s->e, s->vi, number);
}

/* Unreliable VIs survive the fault, so it can be repeated: 40 held messages would take 4 s. */
CASE(strict_message_without_a_receive_faults_at_once)
{
    be_strict();
    pair_level = VIP_SERVICE_UNRELIABLE;
    Side s = start_pair(send_when_told);
    CHECK_OK(VipErrorCallback(s.e.nic, NULL, record_error));
    link_up(&s);
    long start = now_ms();
    for (int i = 0; i < 40; i++) {
        reported_errors = 0;
        tell(s.peer, 1);
        AWAIT(reported_errors == 1 << VIP_ERROR_RECVQ_EMPTY);
        post_receive(&s.e, s.vi, sizeof(int));
        tell(s.peer, 2);
        CHECK_EQ(received_number(s.vi), 2);
    }
    CHECK(now_ms() - start < 3600);
    tell(s.peer, 0);
    finish_pair(&s);
}

CASE(strict_null_tag_is_refused)
{
    be_strict();
    Endpoint e = open_endpoint();
    VIP_VI_ATTRIBUTES attributes = {VIP_SERVICE_RELIABLE_DELIVERY, 32768, 0, NULL, 1, 0};
    VIP_MEM_ATTRIBUTES rights = {NULL, 1, 0};
    VIP_MEM_HANDLE memory;
    VIP_VI_HANDLE vi;
    CHECK_EQ(VipCreateVi(e.nic, &attributes, NULL, NULL, &vi), VIP_INVALID_PTAG);
    CHECK_EQ(VipRegisterMem(e.nic, e.arena, 64, &rights, &memory), VIP_INVALID_PTAG);
}

static VIP_UINT32 expected_error;

static void send_with_stale_length(Side *s)
{
    VIP_DESCRIPTOR *d = message(&s->e, take(&s->e, 100), 100), *done;
    d->CS.Length = 7;
    link_up(s);
    CHECK_OK(VipPostSend(s->vi, d, s->e.memory));
    CHECK_EQ(VipSendWait(s->vi, PATIENCE_MS, &done), expected_error ? VIP_DESCRIPTOR_ERROR : VIP_SUCCESS);
    CHECK_EQ(d->CS.Status & VIP_STATUS_ERROR_MASK, expected_error);
}

CASE(segments_outweigh_a_wrong_length)
{
    Side s = start_pair(send_with_stale_length);
    post_receive(&s.e, s.vi, 200);
    link_up(&s);
    CHECK_EQ(received(s.vi)->CS.Length, 100);
    finish_pair(&s);
}

CASE(strict_wrong_length_is_an_error)
{
    be_strict();
    expected_error = VIP_STATUS_LENGTH_ERROR;
    Side s = start_pair(send_with_stale_length);
    VIP_DESCRIPTOR *d;
    post_receive(&s.e, s.vi, 200);
    link_up(&s);
    CHECK_EQ(VipRecvWait(s.vi, PATIENCE_MS, &d), VIP_DESCRIPTOR_ERROR);
    CHECK(d->CS.Status & VIP_STATUS_DESC_FLUSHED_ERROR);
    finish_pair(&s);
}
