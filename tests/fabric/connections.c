/* Making and ending connections, and what the event queue says of that. */
#include "rig.h"

static void check_text(const void *data, long len, const char *text)
{
    CHECK_EQ(len, strlen(text));
    CHECK_EQ(memcmp(data, text, len), 0);
}

/* One thread plays both ends, which works only if no call blocks. */
CASE(connection_data_goes_both_ways_and_no_call_blocks)
{
    End server = open_end(parent), client = open_end(parent);
    struct sockaddr_in name, seen;
    size_t len = sizeof name;
    start_connecting(&client, start_listening(&server), "may I?");
    Event request = next_event(&server, FI_CONNREQ);
    CHECK(request.fid == &server.pep->fid);
    check_text(request.data, request.data_len, "may I?");
    CHECK_EQ(fi_send(client.ep, client.arena, 8, client.desc, 0, NULL), -FI_EOPBADSTATE);

    open_ep(&server, request.info);
    CHECK_EQ(fi_accept(server.ep, "you may", 7), 0);
    Event answer = next_event(&client, FI_CONNECTED);
    CHECK(answer.fid == &client.ep->fid);
    check_text(answer.data, answer.data_len, "you may");
    CHECK(next_event(&server, FI_CONNECTED).fid == &server.ep->fid);
    CHECK_EQ(fi_getname(&client.ep->fid, &name, &len), 0);
    CHECK_EQ(fi_getpeer(server.ep, &seen, &len), 0);
    CHECK_EQ(memcmp(&name, &seen, len), 0);
    close_end(&client);
    close_end(&server);
}

CASE(a_rejection_reaches_the_requester_with_its_data)
{
    End server = open_end(parent), client = open_end(parent);
    uint16_t port = start_listening(&server);
    const char *reasons[] = {"", "not today"};
    for (int i = 0; i < COUNT(reasons); i++) {
        start_connecting(&client, port, "");
        Event request = next_event(&server, FI_CONNREQ);
        CHECK_EQ(fi_reject(server.pep, request.info->handle, reasons[i], strlen(reasons[i])), 0);
        /* The rejection must outlive all that the server has open. */
        if (i == COUNT(reasons) - 1)
            close_end(&server);
        struct fi_eq_err_entry error = next_failure(&client);
        CHECK_EQ(error.err, FI_ECONNREFUSED);
        CHECK(error.fid == &client.ep->fid && error.context == &client);
        check_text(error.err_data, error.err_data_size, reasons[i]);
        CHECK_EQ(fi_close(&client.ep->fid), 0);
    }
}

CASE(a_port_is_refused_to_a_second_listener_and_refuses_once_closed)
{
    End server = open_end(parent), client = open_end(parent);
    uint16_t port = start_listening(&server);
    struct sockaddr_in taken = loopback(port);
    CHECK_EQ(fi_passive_ep(client.fabric, client.info, &client.pep, NULL), 0);
    CHECK_EQ(fi_setname(&client.pep->fid, &taken, sizeof taken), -FI_EADDRINUSE);
    close_end(&server);
    start_connecting(&client, port, "");
    CHECK_EQ(next_failure(&client).err, FI_ECONNREFUSED);
    close_end(&client);
}

/* `MPI_Comm_spawn` and `MPI_Comm_connect` join processes that a launcher has started as different jobs. */
CASE(only_vipl_job_keeps_jobs_apart)
{
    unsetenv("VIPL_JOB");
    setenv("SLURM_JOB_ID", "1", 1);
    End server = open_end(parent);
    uint16_t port = start_listening(&server);
    setenv("SLURM_JOB_ID", "2", 1);
    End client = open_end(parent);
    start_connecting(&client, port, "");
    next_event(&server, FI_CONNREQ);
    setenv("VIPL_JOB", "other", 1);
    End stranger = open_end(parent);
    start_connecting(&stranger, port, "");
    CHECK_EQ(next_failure(&stranger).err, FI_ECONNREFUSED);
}

CASE(closing_at_any_step_leaves_no_thread_or_fd)
{
    int fds = 0;
    for (int round = 0; round < 9; round++) {
        int steps = round % 4;
        End server = open_end(parent), client = open_end(parent);
        start_connecting(&client, start_listening(&server), "");
        CHECK_EQ(fi_recv(client.ep, client.arena, 8, client.desc, 0, NULL), 0);
        if (steps >= 1)
            open_ep(&server, next_event(&server, FI_CONNREQ).info);
        if (steps >= 2)
            CHECK_EQ(fi_accept(server.ep, NULL, 0), 0);
        if (steps >= 3)
            next_event(&client, FI_CONNECTED);
        close_end(round < 4 ? &client : &server);
        close_end(round < 4 ? &server : &client);
        AWAIT(thread_count() == 1);
        if (round == 0)
            fds = count_entries("/proc/self/fd");
        CHECK_EQ(count_entries("/proc/self/fd"), fds);
    }
}

enum { LAST_WORDS = 100 };

static void speak_and_leave(End *e)
{
    for (char number = 0; number < LAST_WORDS; number++)
        CHECK_EQ(fi_inject(e->ep, &number, 1, 0), 0);
    CHECK_EQ(fi_shutdown(e->ep, 0), 0);
    CHECK(next_event(e, FI_SHUTDOWN).fid == &e->ep->fid);
    CHECK_EQ(fi_inject(e->ep, "", 1, 0), -FI_ENOTCONN);
    tell(e->peer, 0);
}

CASE(a_shutdown_comes_after_the_last_message)
{
    End e = connect_ends(speak_and_leave);
    hear(e.peer);
    for (int number = 0; number < LAST_WORDS; number++) {
        CHECK_EQ(fi_recv(e.ep, e.arena, 1, e.desc, 0, CONTEXT(number)), 0);
        completed(&e, number);
        CHECK_EQ(e.arena[0], number);
    }
    CHECK(next_event(&e, FI_SHUTDOWN).fid == &e.ep->fid);
    finish_ends(&e);
}

CASE(a_dead_peer_fails_every_operation)
{
    End e = connect_ends(stay_idle);
    struct iovec iov = {e.arena, 8};
    struct fi_msg confirmed = {.msg_iov = &iov, .desc = &e.desc, .iov_count = 1, .context = CONTEXT(8)};
    stop_peer(e.peer);
    CHECK_EQ(fi_recv(e.ep, e.arena, 8, e.desc, 0, CONTEXT(1)), 0);
    CHECK_EQ(fi_recv(e.ep, e.arena, 40 * MIB, e.desc, 0, CONTEXT(2)), 0);
    CHECK_EQ(fi_recv(e.ep, e.arena, 8, e.desc, 0, CONTEXT(4)), 0);
    CHECK_EQ(fi_sendmsg(e.ep, &confirmed, FI_DELIVERY_COMPLETE), 0);
    CHECK_EQ(fi_send(e.ep, e.arena, 90 * MIB, e.desc, 0, CONTEXT(16)), 0);
    CHECK_EQ(fi_inject(e.ep, e.arena, 8, 0), 0);
    CHECK_EQ(kill(e.peer.pid, SIGKILL), 0);
    reap(e.peer);

    uintptr_t failed = 0;
    for (int i = 0; i < 5; i++)
        failed += (uintptr_t)next_error(&e).op_context;
    CHECK_EQ(failed, 31);
    next_event(&e, FI_SHUTDOWN);
    check_nothing_completes(&e, 0);
    CHECK_EQ(fi_send(e.ep, e.arena, 8, e.desc, 0, NULL), -FI_ENOTCONN);
    close_end(&e);
}

CASE_ON(shm, an_event_that_the_program_writes_wakes_its_fd)
{
    End e = open_end(parent);
    struct fid *fid = &e.eq->fid;
    struct pollfd wait = {.events = POLLIN};
    struct fi_eq_entry written = {.data = 7}, read;
    uint32_t kind;
    CHECK_EQ(fi_control(fid, FI_GETWAIT, &wait.fd), 0);
    CHECK_EQ(fi_trywait(e.fabric, &fid, 1), 0);
    CHECK_EQ(poll(&wait, 1, 0), 0);
    CHECK_EQ(fi_eq_write(e.eq, FI_NOTIFY, &written, sizeof written, 0), sizeof written);
    CHECK_EQ(poll(&wait, 1, 0), 1);
    CHECK_EQ(fi_trywait(e.fabric, &fid, 1), -FI_EAGAIN);
    CHECK_EQ(fi_eq_read(e.eq, &kind, &read, sizeof read, FI_PEEK), sizeof read);
    CHECK_EQ(fi_eq_read(e.eq, &kind, &read, sizeof read, 0), sizeof read);
    CHECK(kind == FI_NOTIFY && read.data == 7);
    CHECK_EQ(poll(&wait, 1, 0), 0);
    close_end(&e);
}
