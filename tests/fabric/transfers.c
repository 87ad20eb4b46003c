/* Messages, RMA, and their completions. */
#include "rig.h"

/* One descriptor moves up to 16 MiB. */
static const size_t lengths[] = {0, 1, 321, 16 * MIB - 1, 16 * MIB, 5, 32 * MIB, 33 * MIB + 7, 3};

static void send_every_length(End *e)
{
    for (int i = 0; i < COUNT(lengths); i++) {
        size_t third = lengths[i] / 3;
        struct iovec iov[] = {{e->arena, third}, {NULL, 0}, {e->arena + third, lengths[i] - third}};
        void *descs[] = {e->desc, NULL, e->desc};
        struct fi_msg message = {iov, descs, COUNT(iov), 0, CONTEXT(i), 100 + i};
        write_pattern(e->arena, lengths[i], i);
        CHECK_EQ(fi_sendmsg(e->ep, &message, FI_REMOTE_CQ_DATA), 0);
        CHECK_EQ(completed(e, i).flags, FI_MSG | FI_SEND);
    }
}

CASE(a_message_of_any_length_takes_one_receive)
{
    End e = connect_ends(send_every_length);
    char *places[COUNT(lengths)], *next = e.arena;
    for (int i = 0; i < COUNT(lengths); i++) {
        /* The first has far more room than it needs, and the others have just enough. */
        size_t room = i == 0 ? 40 * MIB : lengths[i];
        struct iovec iov[] = {{next, room / 2}, {next + room / 2, room - room / 2}};
        void *descs[] = {e.desc, e.desc};
        CHECK_EQ(fi_recvv(e.ep, iov, descs, COUNT(iov), 0, CONTEXT(i)), 0);
        places[i] = next;
        next += lengths[i];
    }
    for (int i = 0; i < COUNT(lengths); i++) {
        struct fi_cq_data_entry entry = completed(&e, i);
        CHECK_EQ(entry.flags, FI_MSG | FI_RECV | FI_REMOTE_CQ_DATA);
        CHECK_EQ(entry.len, lengths[i]);
        CHECK_EQ(entry.data, 100 + i);
        check_pattern(places[i], lengths[i], i);
    }
    finish_ends(&e);
}

enum { LONG = 35 * MIB };

static void check_written(End *e)
{
    CHECK_EQ(fi_recv(e->ep, NULL, 0, NULL, 0, CONTEXT(9)), 0);
    struct fi_cq_data_entry entry = completed(e, 9);
    CHECK_EQ(entry.flags, FI_RMA | FI_REMOTE_WRITE | FI_REMOTE_CQ_DATA);
    CHECK_EQ(entry.data, 77);
    /* The two targets were given in reverse. */
    memcpy(e->arena + LONG + 100, e->arena, 100);
    check_pattern(e->arena + 200, LONG, 1);
}

CASE(long_writes_and_reads_reach_several_targets)
{
    End e = connect_ends(check_written);
    struct iovec iov = {e.arena, LONG};
    struct fi_rma_iov targets[] = {{e.remote + 200, LONG - 100, e.remote_key}, {e.remote, 100, e.remote_key}};
    struct fi_msg_rma message = {&iov, &e.desc, 1, 0, targets, COUNT(targets), CONTEXT(1), 77};
    write_pattern(e.arena, LONG, 1);
    CHECK_EQ(fi_writemsg(e.ep, &message, FI_REMOTE_CQ_DATA), 0);
    iov.iov_base = e.arena + LONG;
    message.context = CONTEXT(2);
    CHECK_EQ(fi_readmsg(e.ep, &message, 0), 0);
    CHECK_EQ(completed(&e, 1).flags, FI_RMA | FI_WRITE);
    CHECK_EQ(completed(&e, 2).flags, FI_RMA | FI_READ);
    check_pattern(e.arena + LONG, LONG, 1);
    finish_ends(&e);
}

static void exchange_long_messages(End *e)
{
    struct fi_cq_data_entry entry;
    write_pattern(e->arena, LONG, 1);
    for (int is_polling = 0; is_polling < 2; is_polling++) {
        memset(e->arena + LONG, 0, LONG);
        CHECK_EQ(fi_recv(e->ep, e->arena + LONG, LONG, e->desc, 0, CONTEXT(2)), 0);
        CHECK_EQ(fi_send(e->ep, e->arena, LONG, e->desc, 0, CONTEXT(1)), 0);
        if (is_polling)
            AWAIT(fi_cq_read(e->cq, &entry, 1) == 1);
        else
            completed(e, 1);
        CHECK_EQ(fi_cq_sread(e->recv_cq, &entry, 1, NULL, PATIENCE_MS), 1);
        CHECK_EQ(entry.len, LONG);
        check_pattern(e->arena + LONG, LONG, 1);
    }
}

CASE(long_messages_cross_while_both_ends_wait_on_their_send_queues)
{
    has_recv_cq = true;
    End e = connect_ends(exchange_long_messages);
    exchange_long_messages(&e);
    finish_ends(&e);
}

static void post_two_receives(End *e)
{
    for (int i = 0; i < 2; i++)
        CHECK_EQ(fi_recv(e->ep, e->arena, 8, e->desc, 0, NULL), 0);
    tell(e->peer, 0);
}

/* A stopped peer's RDMA NIC would still confirm. */
static void check_levels_against_a_stopped_peer(uint64_t level)
{
    End e = connect_ends(post_two_receives);
    struct iovec iov = {e.arena, 8};
    struct fi_msg message = {&iov, &e.desc, 1, 0, CONTEXT(1), 0};
    hear(e.peer);
    stop_peer(e.peer);
    CHECK_EQ(fi_sendmsg(e.ep, &message, FI_INJECT_COMPLETE), 0);
    completed(&e, 1);
    CHECK_EQ(fi_sendmsg(e.ep, &message, level), 0);
    check_nothing_completes(&e, 200);
    CHECK_EQ(kill(e.peer.pid, SIGCONT), 0);
    completed(&e, 1);
    finish_ends(&e);
}

CASE(transmit_complete_waits_for_the_peer)
{
    check_levels_against_a_stopped_peer(FI_TRANSMIT_COMPLETE);
}

CASE(delivery_complete_waits_for_the_peer)
{
    check_levels_against_a_stopped_peer(FI_DELIVERY_COMPLETE);
}

static void lend_for_reading(End *e)
{
    struct fid_mr *mr;
    CHECK_EQ(fi_mr_reg(e->domain, e->arena, 8, FI_REMOTE_READ, 0, 0, 0, &mr, NULL), 0);
    tell(e->peer, fi_mr_key(mr));
    next_event(e, FI_SHUTDOWN);
    CHECK_EQ(e->arena[0], 0);
    CHECK_EQ(fi_close(&mr->fid), 0);
}

CASE(a_write_without_the_right_fails_and_changes_nothing)
{
    End e = connect_ends(lend_for_reading);
    struct iovec iov = {"intruder", 8};
    struct fi_rma_iov target = {e.remote, 8, hear(e.peer)};
    struct fi_msg_rma message = {&iov, NULL, 1, 0, &target, 1, CONTEXT(1), 0};
    CHECK_EQ(fi_writemsg(e.ep, &message, FI_INJECT | FI_DELIVERY_COMPLETE), 0);
    struct fi_cq_err_entry error = next_error(&e);
    CHECK(error.op_context == CONTEXT(1) && error.flags == (FI_RMA | FI_WRITE));
    next_event(&e, FI_SHUTDOWN);
    finish_ends(&e);
}

static void send_when_told(End *e)
{
    hear(e->peer);
    CHECK_EQ(fi_inject(e->ep, "twelve bytes", 12, 0), 0);
}

CASE(a_message_that_does_not_fit_is_an_error)
{
    End e = connect_ends(send_when_told);
    CHECK_EQ(fi_recv(e.ep, e.arena, 8, e.desc, 0, CONTEXT(1)), 0);
    tell(e.peer, 0);
    struct fi_cq_err_entry error = next_error(&e);
    CHECK_EQ(error.err, FI_ETRUNC);
    CHECK_CONTAINS(fi_cq_strerror(e.cq, error.prov_errno, NULL, NULL, 0), "longer than the receive");
    CHECK_EQ(e.arena[8], 0);
    finish_ends(&e);
}

enum { FLOOD = 20000 };

static void flood(End *e)
{
    long result;
    for (int number = 0; number < FLOOD; number++) {
        struct iovec iov = {&number, sizeof number};
        struct fi_msg message = {&iov, NULL, 1, 0, CONTEXT(number), 0};
        uint64_t flags = FI_INJECT | (number == FLOOD - 1 ? FI_COMPLETION : 0);
        AWAIT((result = fi_sendmsg(e->ep, &message, flags)) != -FI_EAGAIN);
        CHECK_EQ(result, 0);
    }
    completed(e, FLOOD - 1);
}

/* The sender never reads its queue until the end, and the receiver has one receive at a time. */
CASE(only_selected_operations_are_reported_and_none_is_lost)
{
    bind_flags = FI_SELECTIVE_COMPLETION;
    End e = connect_ends(flood);
    struct iovec iov = {e.arena, sizeof(int)};
    struct fi_msg message = {&iov, &e.desc, 1, 0, CONTEXT(1), 0};
    for (int number = 0; number < FLOOD; number++) {
        CHECK_EQ(fi_recvmsg(e.ep, &message, FI_COMPLETION), 0);
        completed(&e, 1);
        CHECK_EQ(*(int *)e.arena, number);
    }
    finish_ends(&e);
}

static void write_with_data(End *e)
{
    CHECK_EQ(fi_inject_writedata(e->ep, "w", 1, 77, 0, e->remote, e->remote_key), 0);
}

CASE(cq_data_is_reported_though_its_receive_was_not_selected)
{
    bind_flags = FI_SELECTIVE_COMPLETION;
    End e = connect_ends(write_with_data);
    CHECK_EQ(fi_recv(e.ep, NULL, 0, NULL, 0, CONTEXT(1)), 0);
    CHECK_EQ(completed(&e, 1).data, 77);
    CHECK_EQ(e.arena[0], 'w');
    finish_ends(&e);
}

CASE(the_fd_of_a_completion_queue_sleeps_until_a_message_comes)
{
    End e = connect_ends(send_when_told);
    struct fid *fid = &e.cq->fid;
    struct pollfd wait = {.events = POLLIN};
    struct fi_cq_data_entry entry;
    CHECK_EQ(fi_control(fid, FI_GETWAIT, &wait.fd), 0);
    CHECK_EQ(fi_recv(e.ep, e.arena, 12, e.desc, 0, CONTEXT(1)), 0);
    /* Busy polling turns the wake-ups off, and fi_trywait must turn them on again. */
    for (int i = 0; i < 10000; i++)
        CHECK_EQ(fi_cq_read(e.cq, &entry, 1), -FI_EAGAIN);
    CHECK_EQ(fi_trywait(e.fabric, &fid, 1), 0);
    CHECK_EQ(poll(&wait, 1, 100), 0);
    tell(e.peer, 0);
    CHECK_EQ(poll(&wait, 1, PATIENCE_MS), 1);
    CHECK_EQ(fi_trywait(e.fabric, &fid, 1), -FI_EAGAIN);
    completed(&e, 1);
    finish_ends(&e);
}

static void *wait_without_limit(void *end)
{
    check_nothing_completes(end, -1);
    return NULL;
}

CASE_ON(shm, a_signal_ends_a_wait_without_limit)
{
    End e = open_end(parent);
    pthread_t waiter;
    CHECK_EQ(pthread_create(&waiter, NULL, wait_without_limit, &e), 0);
    CHECK_EQ(fi_cq_signal(e.cq), 0);
    CHECK_EQ(pthread_join(waiter, NULL), 0);
    close_end(&e);
}
