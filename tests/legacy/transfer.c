/* Data transfer as old programs drive it. */
#include "../support/c/cases.h"

static const int sizes[] = {4, 8, 64, 1000, 4096, 65472, 300000};
enum { LARGEST = 300000, VOLLEYS = 20 * COUNT(sizes) };

/* Each write ends at the same flag word, which its reader clears at once. */
static void volley_by_writes(Side *s)
{
    char *in = take(&s->e, LARGEST), *out = take(&s->e, LARGEST);
    _Atomic int *flag = (_Atomic int *)(in + LARGEST) - 1;
    link_up(s);
    tell_target(s->peer, in, s->e.memory);
    VIP_ADDRESS_SEGMENT base = hear_target(s->peer);
    for (int i = 0; i < VOLLEYS; i++) {
        int len = sizes[i / 2 % COUNT(sizes)];
        if (i % 2 == s->is_server) {
            VIP_ADDRESS_SEGMENT target = base;
            target.Data.AddressBits += LARGEST - len;
            fill(out, len - 4, i);
            *(int *)(out + len - 4) = ~i;
            transmit(&s->e, s->vi, rdma_write(&s->e, out, len, target));
        } else {
            int seen;
            AWAIT((seen = *flag) != 0);
            *flag = 0;
            CHECK_EQ(seen, ~i);
            CHECK(is_filled(in + LARGEST - len, len - 4, i));
        }
    }
}

/* ARMCI spins on the last word of an RDMA-written buffer, and makes no call meanwhile. */
CASE(target_spins_on_the_last_word)
{
    Side s = start_pair(volley_by_writes);
    volley_by_writes(&s);
    finish_pair(&s);
}

static const VIP_UINT32 immediates[] = {0, 1, 0x80000000, 0xFFFFFFFF};

static void write_halves_then_announce(Side *s)
{
    char *out = take(&s->e, LARGEST);
    fill(out, LARGEST, 9);
    link_up(s);
    for (int i = 0; i < COUNT(immediates); i++) {
        VIP_ADDRESS_SEGMENT target = hear_target(s->peer);
        VIP_DESCRIPTOR *first = rdma_write(&s->e, out, LARGEST - 100, target);
        target.Data.AddressBits += LARGEST - 100;
        VIP_DESCRIPTOR *last = rdma_write(&s->e, out + LARGEST - 100, 100, target);
        last->CS.Control |= VIP_CONTROL_IMMEDIATE;
        last->CS.ImmediateData = immediates[i];
        CHECK_OK(VipPostSend(s->vi, first, s->e.memory));
        CHECK_OK(VipPostSend(s->vi, last, s->e.memory));
    }
}

/* ARMCI and MP_Lite take immediate data, of any value, to mean that earlier writes have landed. */
CASE(immediate_data_announces_earlier_writes)
{
    Side s = start_pair(write_halves_then_announce);
    link_up(&s);
    for (int i = 0; i < COUNT(immediates); i++) {
        char *in = take(&s.e, LARGEST);
        post_receive(&s.e, s.vi, 0);
        tell_target(s.peer, in, s.e.memory);
        VIP_DESCRIPTOR *d = received(s.vi);
        CHECK(is_filled(in, LARGEST, 9));
        CHECK_EQ(d->CS.Status, VIP_STATUS_DONE | VIP_STATUS_OP_REMOTE_RDMA_WRITE | VIP_STATUS_IMMEDIATE);
        CHECK_EQ(d->CS.ImmediateData, immediates[i]);
    }
    finish_pair(&s);
}

enum { BURST = 200, BURST_BYTES = 32000 };

/* More than any ring or socket buffer holds, and then no further call. */
static void post_burst_and_idle(Side *s)
{
    char *out = take(&s->e, BURST_BYTES + BURST);
    fill(out, BURST_BYTES + BURST, 0);
    link_up(s);
    for (int i = 0; i < BURST; i++)
        CHECK_OK(VipPostSend(s->vi, message(&s->e, out + i, BURST_BYTES), s->e.memory));
}

/* Madeleine never retransmits, and dequeues a send only when it needs the descriptor again. */
CASE(unreaped_unreliable_sends_all_arrive_in_order)
{
    pair_level = VIP_SERVICE_UNRELIABLE;
    Side s = start_pair(post_burst_and_idle);
    for (int i = 0; i < BURST; i++)
        post_receive(&s.e, s.vi, BURST_BYTES);
    link_up(&s);
    for (int i = 0; i < BURST; i++)
        CHECK(is_filled(data_of(received(s.vi)), BURST_BYTES, i));
    finish_pair(&s);
}

static void post_numbers(Side *s)
{
    link_up(s);
    for (int i = 0; i < BURST; i++)
        post_number(&s->e, s->vi, i);
}

/* MP_Lite has no flow control for small messages, beyond ten posted receives. */
CASE(fast_sender_outruns_ten_receives)
{
    pair_level = VIP_SERVICE_RELIABLE_RECEPTION;
    Side s = start_pair(post_numbers);
    for (int i = 0; i < 10; i++)
        post_receive(&s.e, s.vi, sizeof(int));
    link_up(&s);
    for (int i = 0; i < BURST; i++) {
        CHECK_EQ(received_number(s.vi), i);
        post_receive(&s.e, s.vi, sizeof(int));
    }
    finish_pair(&s);
}

static void soil(VIP_DESCRIPTOR *d)
{
    d->CS.Next.AddressBits = 8;
    d->CS.NextHandle = 0xDEAD;
    d->CS.Reserved = 0xBEEF;
    d->CS.Control = VIP_CONTROL_IMMEDIATE;
    d->CS.Status = VIP_STATUS_DONE | VIP_STATUS_LENGTH_ERROR;
}

static void send_growing_messages(Side *s)
{
    VIP_DESCRIPTOR *d = message(&s->e, take(&s->e, 1000), 0), before;
    soil(d);
    link_up(s);
    for (int len = 1; len <= 1000; len *= 10) {
        d->CS.Length = d->DS[0].Local.Length = d->CS.ImmediateData = len;
        memcpy(&before, d, sizeof before);
        before.CS.Status = VIP_STATUS_DONE | VIP_STATUS_OP_SEND;
        hear(s->peer);
        transmit(&s->e, s->vi, d);
        d->CS.Status &= ~VIP_STATUS_IMMEDIATE;
        CHECK_EQ(memcmp(&before, d, sizeof before), 0);
    }
}

/*
 * MP_Lite and Madeleine repost descriptors as they came back, with their free list in Next, and
 * expect a completion to leave the other fields alone.
 */
CASE(dirty_descriptors_are_reposted)
{
    Side s = start_pair(send_growing_messages);
    VIP_DESCRIPTOR *d = message(&s.e, take(&s.e, 1000), 1000), expected, *none;
    soil(d);
    memcpy(&expected, d, sizeof expected);
    link_up(&s);
    for (int len = 1; len <= 1000; len *= 10) {
        CHECK_OK(VipPostRecv(s.vi, d, s.e.memory));
        CHECK_EQ(d->CS.Status, 0);
        CHECK_EQ(VipRecvDone(s.vi, &none), VIP_NOT_DONE);
        tell(s.peer, 0);
        CHECK(received(s.vi) == d);
        expected.CS.Length = expected.CS.ImmediateData = len;
        expected.CS.Status = VIP_STATUS_DONE | VIP_STATUS_OP_RECEIVE | VIP_STATUS_IMMEDIATE;
        CHECK_EQ(memcmp(&expected, d, sizeof expected), 0);
    }
    finish_pair(&s);
}

enum { SEND_HAS_SEGMENT = 1, HAS_IMMEDIATE = 2, RECEIVE_HAS_SEGMENT = 4, EMPTY_FORMS = 8 };

static void send_empty_forms(Side *s)
{
    link_up(s);
    for (int form = 0; form < EMPTY_FORMS; form++) {
        VIP_DESCRIPTOR *d = message(&s->e, s->e.arena, 0);
        d->CS.SegCount = !!(form & SEND_HAS_SEGMENT);
        d->CS.Control = form & HAS_IMMEDIATE ? VIP_CONTROL_IMMEDIATE : 0;
        d->CS.ImmediateData = 100 + form;
        transmit(&s->e, s->vi, d);
    }
}

/* Madeleine and ARMCI send empty messages, with no segment or with an empty one. */
CASE(each_empty_message_takes_a_receive)
{
    Side s = start_pair(send_empty_forms);
    for (int form = 0; form < EMPTY_FORMS; form++) {
        VIP_DESCRIPTOR *d = message(&s.e, take(&s.e, 64), 64);
        d->CS.SegCount = !!(form & RECEIVE_HAS_SEGMENT);
        CHECK_OK(VipPostRecv(s.vi, d, s.e.memory));
    }
    link_up(&s);
    for (int form = 0; form < EMPTY_FORMS; form++) {
        VIP_DESCRIPTOR *d = received(s.vi);
        CHECK_EQ(d->CS.Length, 0);
        CHECK_EQ(d->CS.ImmediateData, 100 + form);
        CHECK_EQ(!!(d->CS.Status & VIP_STATUS_IMMEDIATE), !!(form & HAS_IMMEDIATE));
    }
    finish_pair(&s);
}

static void exchange_through_cq(Side *s)
{
    VIP_DESCRIPTOR *posted[2][BURST], *d;
    int done[2] = {0, 0};
    VIP_CQ_HANDLE cq;
    CHECK_OK(VipCreateCQ(s->e.nic, 2 * BURST, &cq));
    s->vi = create_vi_on(&s->e, VIP_SERVICE_RELIABLE_RECEPTION, cq, cq);
    for (int i = 0; i < BURST; i++)
        posted[1][i] = post_receive(&s->e, s->vi, sizeof(int));
    link_up(s);
    for (int i = 0; i < BURST; i++)
        posted[0][i] = post_number(&s->e, s->vi, i);
    for (int i = 0; i < 2 * BURST; i++) {
        VIP_VI_HANDLE vi;
        VIP_BOOLEAN is_receive;
        CHECK_OK(VipCQWait(cq, PATIENCE_MS, &vi, &is_receive));
        CHECK(vi == s->vi && (is_receive == 0 || is_receive == 1));
        CHECK_OK((is_receive ? VipRecvDone : VipSendDone)(vi, &d));
        CHECK(d == posted[is_receive][done[is_receive]++]);
    }
    meet(s->peer);
}

/* ARMCI and Iometer call Done once for each entry, and expect the very pointer that they posted. */
CASE(done_succeeds_after_each_cq_entry)
{
    Side s = start_pair(exchange_through_cq);
    exchange_through_cq(&s);
    finish_pair(&s);
}

/*
 * SQL Server expects a wait that times out to leave its outputs alone. ARMCI expects VIP_NOT_DONE
 * of VipRecvWait, which is its own bug.
 */
CASE(expired_waits_time_out_and_store_no_handle)
{
    Endpoint e = open_endpoint();
    Address local = named(e.nic, "server"), remote = named(e.nic, "untouched"), before = remote;
    VIP_VI_HANDLE vi = &e, idle = create_vi(&e);
    VIP_CONN_HANDLE conn = &e;
    VIP_BOOLEAN is_receive = 77;
    VIP_VI_ATTRIBUTES attributes;
    VIP_DESCRIPTOR *d;
    VIP_CQ_HANDLE cq;
    CHECK_OK(VipCreateCQ(e.nic, 8, &cq));
    post_receive(&e, idle, 4);
    for (int timeout = 0; timeout <= 10; timeout += 10) {
        CHECK_EQ(VipCQWait(cq, timeout, &vi, &is_receive), VIP_TIMEOUT);
        CHECK_EQ(VipConnectWait(e.nic, &local.net, timeout, &remote.net, &attributes, &conn), VIP_TIMEOUT);
        CHECK_EQ(VipRecvWait(idle, timeout, &d), VIP_TIMEOUT);
    }
    CHECK(vi == &e && conn == &e && is_receive == 77);
    CHECK_EQ(memcmp(&remote, &before, sizeof remote), 0);
}

static _Atomic int is_finished;

static void *spin_on_done(void *vi)
{
    VIP_DESCRIPTOR *d;
    while (!is_finished)
        CHECK_EQ(VipRecvDone(vi, &d), VIP_NOT_DONE);
    return NULL;
}

static void write_one_word(Side *s)
{
    int *word = take(&s->e, sizeof *word);
    *word = 7;
    link_up(s);
    transmit(&s->e, s->vi, rdma_write(&s->e, word, sizeof *word, hear_target(s->peer)));
}

/* ARMCI and MP_Lite spin on Done with no yield, on more threads than there are cores. */
CASE(spinning_threads_do_not_starve_another_vi)
{
    cpu_set_t one_core;
    CPU_ZERO(&one_core);
    CPU_SET(sched_getcpu(), &one_core);
    CHECK_EQ(sched_setaffinity(0, sizeof one_core, &one_core), 0);
    Side s = start_pair(write_one_word);
    VIP_VI_HANDLE quiet = create_vi(&s.e);
    _Atomic int *word = take(&s.e, sizeof *word);
    pthread_t threads[4];
    post_receive(&s.e, quiet, 4);
    for (int i = 0; i < COUNT(threads); i++)
        CHECK_EQ(pthread_create(&threads[i], NULL, spin_on_done, quiet), 0);
    link_up(&s);
    tell_target(s.peer, word, s.e.memory);
    AWAIT(*word == 7);
    is_finished = 1;
    for (int i = 0; i < COUNT(threads); i++)
        CHECK_EQ(pthread_join(threads[i], NULL), 0);
    finish_pair(&s);
}
