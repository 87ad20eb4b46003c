/* The program's file descriptors are its own: it may close any, and need not read its standard error. */
#include "../support/c/cases.h"

#include <sys/stat.h>

CASE(takes_no_standard_descriptor)
{
    int original = fcntl(STDERR_FILENO, F_DUPFD, 100), event, taken = 0;
    VIPX_LISTENER_HANDLE listener;
    for (int fd = 0; fd < 3; fd++)
        close(fd);
    Endpoint e = open_endpoint();
    VIP_VI_HANDLE from = create_vi(&e), to = create_vi(&e);
    Address own = named(e.nic, "own");
    connect_here(e.nic, from, to);
    CHECK_OK(VipxListen(e.nic, &own.net, &listener));
    CHECK_OK(VipxRecvEventFd(to, &event));
    CHECK_OK(VipxAllocMem(e.nic, 4096, NULL, &(void *){0}, &(VIP_MEM_HANDLE){0}));
    for (int fd = 0; fd < 3; fd++)
        taken += fcntl(fd, F_GETFD) >= 0;
    dup2(original, STDERR_FILENO);
    CHECK_EQ(taken, 0);
    check_carries(&e, from, to, 1);
}

/* Closed descriptors */

enum { FILES = 32 };

static long library_cpu_ms(void)
{
    struct timespec all, own;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &own);
    clock_gettime(CLOCK_PROCESS_CPUTIME_ID, &all);
    return (all.tv_sec - own.tv_sec) * 1000 + (all.tv_nsec - own.tv_nsec) / 1000000;
}

/* As a daemon does. Its own files then get the numbers that the library had. */
static void close_and_reuse_all(void)
{
    for (int fd = 3; fd < 1024; fd++)
        close(fd);
    for (int i = 0; i < FILES; i++)
        CHECK_EQ(open("own", O_RDWR | O_CREAT, 0600), 3 + i);
}

static void check_files_are_untouched(void)
{
    struct stat status;
    for (int i = 0; i < FILES; i++)
        CHECK(fstat(3 + i, &status) == 0 && S_ISREG(status.st_mode) && status.st_size == 0);
}

static void survive_closing(bool is_polled)
{
    Endpoint e = open_endpoint();
    VIP_VI_HANDLE from = create_vi(&e), to = create_vi(&e), idle = create_vi(&e);
    Address own = named(e.nic, "own"), remote;
    VIP_VI_ATTRIBUTES attributes;
    VIP_DESCRIPTOR *d = post_receive(&e, to, 8);
    connect_here(e.nic, from, to);
    /* The progress thread is left ticking, or asleep for good. */
    for (long end = now_ms() + 50; is_polled && now_ms() < end;)
        CHECK_EQ(VipRecvDone(to, &d), VIP_NOT_DONE);
    CHECK_EQ(VipRecvWait(to, is_polled ? 0 : 100, &d), VIP_TIMEOUT);

    close_and_reuse_all();
    CHECK_EQ(VipRecvWait(to, PATIENCE_MS, &d), VIP_DESCRIPTOR_ERROR);
    CHECK_EQ(VipConnectWait(e.nic, &own.net, 200, &remote.net, &attributes, &(VIP_CONN_HANDLE){0}),
             VIP_ERROR_RESOURCE);
    CHECK_CONTAINS(VipxLastErrorText(), "closed the library's file descriptors");
    CHECK(VipConnectRequest(idle, &own.net, &own.net, 50, &attributes) != VIP_SUCCESS);
    long before = library_cpu_ms();
    post_receive(&e, idle, 8);
    CHECK_EQ(VipRecvWait(idle, 500, &d), VIP_TIMEOUT);
    CHECK(library_cpu_ms() - before < 50);

    /* A new handle works, before the old one is closed and after. */
    Endpoint fresh = open_endpoint();
    VIP_VI_HANDLE one = create_vi(&fresh), other = create_vi(&fresh);
    connect_here(fresh.nic, one, other);
    CHECK_OK(VipDisconnect(from));
    close_endpoint(&e);
    check_carries(&fresh, one, other, 1);
    close_endpoint(&fresh);
    check_files_are_untouched();
}

CASE(an_idle_library_survives_the_closing_of_its_descriptors)
{
    survive_closing(false);
}

CASE(a_busy_library_survives_the_closing_of_its_descriptors)
{
    survive_closing(true);
}

CASE_ON(shm, a_close_that_is_the_first_to_notice_spares_the_programs_files)
{
    Endpoint e = open_endpoint();
    connect_here(e.nic, create_vi(&e), create_vi(&e));
    close_and_reuse_all();
    close_endpoint(&e);
    check_files_are_untouched();
}

/* A daemon forks before the library has had any cause to notice the closing. */
CASE_ON(shm, a_forked_child_keeps_the_files_that_have_taken_the_librarys_numbers)
{
    enum { ALL = 1000 };
    open_endpoint();
    int own = open("own", O_RDWR | O_CREAT, 0600);
    for (int fd = 3; fd < ALL; fd++)
        CHECK_EQ(dup2(own, fd), fd);
    pid_t child = fork();
    for (int fd = 3; fd < ALL; fd++)
        CHECK(fcntl(fd, F_GETFD) >= 0);
    if (child == 0)
        _exit(0);
    JOIN(((Peer){child, -1}));
}

/* The peer is stopped, so that nothing tells the library of the closing before the posts. */
static void be_stopped(Side *client)
{
    link_up(client);
    tell_target(client->peer, take(&client->e, 64), client->e.memory);
}

CASE(posts_spare_the_programs_sockets_that_have_taken_the_librarys_numbers)
{
    enum { ALL = 1000 };
    int own[2];
    char byte;
    Side server = start_pair(be_stopped);
    link_up(&server);
    VIP_DESCRIPTOR *d = rdma_write(&server.e, take(&server.e, 64), 64, hear_target(server.peer));
    for (int i = 0; i < 3; i++)
        transmit(&server.e, server.vi, d);
    CHECK(kill(server.peer.pid, SIGSTOP) == 0 && waitpid(server.peer.pid, NULL, WUNTRACED) > 0);

    CHECK_EQ(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, own), 0);
    for (int fd = 3; fd < ALL; fd++)
        CHECK(fd == own[1] || dup2(own[0], fd) == fd);
    CHECK_OK(VipPostSend(server.vi, d, server.e.memory));
    post_number(&server.e, server.vi, 1);
    close_endpoint(&server.e);
    CHECK(read(own[1], &byte, 1) < 0 && errno == EAGAIN);
    for (int fd = 3; fd < ALL; fd++)
        CHECK(fcntl(fd, F_GETFD) >= 0);
}

CASE(a_file_that_takes_the_number_of_an_event_fd_is_left_alone)
{
    int event;
    struct stat status;
    Endpoint e = open_endpoint();
    VIP_VI_HANDLE from = create_vi(&e), to = create_vi(&e);
    connect_here(e.nic, from, to);
    CHECK_OK(VipxRecvEventFd(to, &event));
    CHECK(event < FILES && dup2(open("own", O_RDWR | O_CREAT, 0600), event) == event);
    check_carries(&e, from, to, 1);
    check_carries(&e, from, to, 2);
    close_endpoint(&e);
    CHECK(fstat(event, &status) == 0 && status.st_size == 0);
}

/* Faults of this side's */

static void check_the_log_blames_a_buffer(bool is_sending)
{
    enum { BYTES = 1 << 16 };
    char text[4096] = "";
    Endpoint e = open_endpoint();
    VIP_VI_HANDLE from = create_vi(&e), to = create_vi(&e);
    connect_here(e.nic, from, to);
    char *buffers = map_pages(4 * BYTES), *bad = buffers + (is_sending ? 0 : 2 * BYTES);
    VIP_DESCRIPTOR *send = message(&e, buffers, 2 * BYTES);
    VIP_DESCRIPTOR *receive = message(&e, buffers + 2 * BYTES, 2 * BYTES);
    send->DS[0].Local.Handle = receive->DS[0].Local.Handle = register_range(&e, buffers, 4 * BYTES, 0);
    /* The start of a message may pass through a buffer of the library's, and so must be sound. */
    CHECK_EQ(mprotect(bad + BYTES, BYTES, PROT_NONE), 0);

    int original = dup(STDERR_FILENO), log = open("log", O_RDWR | O_CREAT, 0600);
    dup2(log, STDERR_FILENO);
    CHECK_OK(VipPostRecv(to, receive, e.memory));
    CHECK_OK(VipPostSend(from, send, e.memory));
    VIP_RETURN result = VipRecvWait(to, PATIENCE_MS, &receive);
    close_endpoint(&e);
    dup2(original, STDERR_FILENO);
    CHECK(result == VIP_DESCRIPTOR_ERROR && pread(log, text, sizeof text - 1, 0) > 0);
    CHECK_CONTAINS(text, "a buffer on this side is unmapped or protected");
}

CASE_ON(tcp, a_send_from_a_protected_page_is_not_blamed_on_the_peer)
{
    check_the_log_blames_a_buffer(true);
}

CASE_ON(tcp, a_receive_into_a_protected_page_is_not_blamed_on_the_peer)
{
    check_the_log_blames_a_buffer(false);
}

/* Standard error */

/* Logs on the progress thread and on the caller's until nothing more fits, and far beyond. */
static void log_into(int writer, int reader)
{
    char text[4096];
    int original = dup(STDERR_FILENO), flags = fcntl(writer, F_GETFL);
    setenv("VIPL_LOG", "debug", 1);
    Endpoint e = open_endpoint();
    dup2(writer, STDERR_FILENO);
    for (int i = 0; i < 10000; i++)
        VipDestroyVi(NULL);
    VIP_VI_HANDLE from = create_vi(&e), to = create_vi(&e);
    connect_here(e.nic, from, to);
    check_carries(&e, from, to, 1);

    /* Once there is room, the log says what it lacks. */
    fcntl(reader, F_SETFL, O_NONBLOCK);
    bool has_told = false;
    for (long end = now_ms() + PATIENCE_MS; !has_told && now_ms() < end; VipDestroyVi(NULL))
        for (ssize_t len; (len = read(reader, text, sizeof text)) > 0;)
            has_told |= memmem(text, len, "lines were lost", 15) != NULL;
    dup2(original, STDERR_FILENO);
    CHECK(has_told);
    CHECK_EQ(fcntl(writer, F_GETFL), flags);
}

CASE(logging_does_not_wait_for_a_full_pipe)
{
    int ends[2];
    CHECK_EQ(pipe(ends), 0);
    log_into(ends[1], ends[0]);
}

CASE_ON(shm, logging_does_not_wait_for_a_full_socket)
{
    int ends[2];
    CHECK_EQ(socketpair(AF_UNIX, SOCK_STREAM, 0, ends), 0);
    log_into(ends[1], ends[0]);
}

CASE_ON(shm, logging_does_not_wait_for_a_stalled_terminal)
{
    int master = posix_openpt(O_RDWR | O_NOCTTY);
    CHECK(master >= 0 && unlockpt(master) == 0);
    log_into(open(ptsname(master), O_RDWR | O_NOCTTY), master);
}
