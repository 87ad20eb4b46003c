/* Choices that docs/porting.md lists, where the standard is silent. */
#include "../support/c/cases.h"

#include <limits.h>

CASE(byte_limits_read_as_int_max)
{
    VIP_NIC_ATTRIBUTES limits;
    CHECK_OK(VipQueryNic(open_endpoint().nic, &limits));
    CHECK(limits.MaxRegisterBytes > INT_MAX && limits.MaxRegisterBlockBytes > INT_MAX);
    CHECK_EQ((int)limits.MaxRegisterBytes, INT_MAX);
    CHECK_EQ((int)limits.MaxRegisterBlockBytes, INT_MAX);
}

static void wait_and_never_answer(void)
{
    Endpoint e = open_endpoint();
    Address local = named(e.nic, "server"), remote;
    VIP_VI_ATTRIBUTES attributes;
    VIP_CONN_HANDLE conn;
    CHECK_OK(VipConnectWait(e.nic, &local.net, PATIENCE_MS, &remote.net, &attributes, &conn));
    meet(parent);
}

static VIP_RETURN ask_until_answered(Side *s)
{
    Address local = named(s->e.nic, "client"), remote = named(s->e.nic, "server");
    VIP_VI_ATTRIBUTES attributes;
    VIP_RETURN result;
    AWAIT((result = VipConnectRequest(s->vi, &local.net, &remote.net, PATIENCE_MS, &attributes))
          != VIP_NO_MATCH);
    return result;
}

static void *cancel_when_seen(void *side)
{
    Side *s = side;
    hear(s->peer);
    CHECK_OK(VipDisconnect(s->vi));
    return NULL;
}

CASE(cancelled_request_gives_invalid_state)
{
    Side s = open_side(start_peer(wait_and_never_answer), 0);
    pthread_t thread;
    CHECK_EQ(pthread_create(&thread, NULL, cancel_when_seen, &s), 0);
    CHECK_EQ(ask_until_answered(&s), VIP_INVALID_STATE);
    CHECK_EQ(pthread_join(thread, NULL), 0);
    CHECK_EQ(state_of(s.vi), VIP_STATE_IDLE);
    finish_pair(&s);
}

static void listen_with_another_key(void)
{
    const char key[] = "0123456789abcdef0123456789abcdef0123456789abcdef0123456789abcdef";
    int file = open("other.key", O_WRONLY | O_CREAT, 0600);
    CHECK(file >= 0 && write(file, key, strlen(key)) > 0 && close(file) == 0);
    setenv("VIPL_KEY_FILE", "other.key", 1);
    wait_and_never_answer();
}

CASE_ON(tcp, wrong_key_gives_reject)
{
    Side s = open_side(start_peer(listen_with_another_key), 0);
    CHECK_EQ(ask_until_answered(&s), VIP_REJECT);
    CHECK_CONTAINS(VipxLastErrorText(), "key");
    CHECK_EQ(kill(s.peer.pid, SIGKILL), 0);
    CHECK_EQ(WTERMSIG(reap(s.peer)), SIGKILL);
}

static void write_nothing_to_nowhere(Side *s)
{
    VIP_ADDRESS_SEGMENT nowhere = {.Handle = 0};
    VIP_DESCRIPTOR *d;
    link_up(s);
    transmit(&s->e, s->vi, rdma_write(&s->e, s->e.arena, 0, nowhere));
    meet(s->peer);
    hear(s->peer);
    CHECK_OK(VipPostSend(s->vi, rdma_write(&s->e, s->e.arena, 0, nowhere), s->e.memory));
    CHECK_EQ(VipSendWait(s->vi, PATIENCE_MS, &d), VIP_DESCRIPTOR_ERROR);
    CHECK(d->CS.Status & VIP_STATUS_RDMA_PROT_ERROR);
    tell(s->peer, 0);
}

CASE(empty_rdma_write_needs_only_the_vis_enable_bit)
{
    pair_level = VIP_SERVICE_RELIABLE_RECEPTION;
    Side s = start_pair(write_nothing_to_nowhere);
    VIP_VI_ATTRIBUTES closed = {pair_level, TRANSFER_BYTES, 0, s.e.tag, VIP_FALSE, VIP_FALSE};
    link_up(&s);
    meet(s.peer);
    CHECK_OK(VipSetViAttributes(s.vi, &closed));
    meet(s.peer);
    finish_pair(&s);
}
