/*
 * Bad clients, mock servers and a relay, on plain sockets: wire MODE IPV4 PORT [ARGUMENT].
 * The modes are listed in main. Clients and the relay connect to IPV4, and mocks listen on it.
 */
#include "node.h"

#include <arpa/inet.h>
#include <fcntl.h>
#include <poll.h>
#include <sched.h>

/* See docs/protocol.md. A client sends three packets: preamble, request and confirmation. */
enum { PACKET = 256, CLIENT_BYTES = 3 * PACKET, VERSION_AT = 4, KIND_AT = 6, BODY_AT = 8 };
enum { VERSION = 2 };
enum { GREETING = 1, PREAMBLE = 2, CHALLENGE = 3, REFUSAL = 10 };

static struct sockaddr_in target = {.sin_family = AF_INET};
static unsigned char packet[PACKET], tape[CLIENT_BYTES];

static int connect_to_target(void)
{
    int fd = socket(AF_INET, SOCK_STREAM, 0);
    struct timeval patience = {.tv_sec = 20};
    setsockopt(fd, SOL_SOCKET, SO_RCVTIMEO, &patience, sizeof patience);
    REQUIRE(!connect(fd, (struct sockaddr *)&target, sizeof target), "connect: %m");
    return fd;
}

static int listen_at(struct sockaddr_in address)
{
    int fd = socket(AF_INET, SOCK_STREAM, 0);
    REQUIRE(!bind(fd, (struct sockaddr *)&address, sizeof address) && !listen(fd, 64), "bind: %m");
    puts("listening");
    return fd;
}

/* Errors are of no interest: the other end may hang up on us at any time. */
static void put(int fd, const void *bytes, size_t size)
{
    send(fd, bytes, size, MSG_NOSIGNAL);
}

static void compose(int version, int kind, int filling)
{
    memset(packet, filling, PACKET);
    memcpy(packet, (char[]){'V', 'I', 'P', 'L', version, version >> 8, kind, 0}, BODY_AT);
}

/* The next packet's kind, or 0 after a hang-up. */
static int next_kind(int fd)
{
    ssize_t got = recv(fd, packet, PACKET, MSG_WAITALL);
    REQUIRE(got >= 0 || errno == ECONNRESET, "the server neither answers nor hangs up: %m");
    return got == PACKET ? packet[KIND_AT] : 0;
}

static int connect_until(int kind)
{
    int fd = connect_to_target();
    REQUIRE(next_kind(fd) == GREETING, "no greeting");
    if (kind == CHALLENGE) {
        put(fd, tape, PACKET);
        REQUIRE(next_kind(fd) == CHALLENGE, "no challenge");
    }
    return fd;
}

static void require_dismissal(int fd)
{
    for (int kind; (kind = next_kind(fd));)
        REQUIRE(kind == REFUSAL || kind == GREETING, "the server went on, with kind %d", kind);
    close(fd);
}

static void load_tape(void)
{
    FILE *file = fopen("tape", "rb");
    REQUIRE(file && fread(tape, sizeof tape, 1, file), "no handshake has been recorded");
    fclose(file);
}

static void junk(void)
{
    static unsigned char bytes[100000];
    for (size_t i = 0; i < sizeof bytes; i++)
        bytes[i] = random();
    for (int i = 0; i < 400; i++) {
        int fd = connect_until(i % 2 ? GREETING : CHALLENGE);
        put(fd, bytes + i, 1 + random() % (i % 4 < 2 ? 2 * PACKET : 90000));
        shutdown(fd, SHUT_WR);
        require_dismissal(fd);
    }
}

/* Every length, count and time in the packet is at its highest. */
static void huge(void)
{
    for (int kind = 0; kind <= 12; kind++)
        for (int stage = GREETING; stage <= CHALLENGE; stage += 2) {
            int fd = connect_until(stage);
            compose(VERSION, kind, 0xFF);
            put(fd, packet, PACKET);
            require_dismissal(fd);
        }
}

static void replay(void)
{
    int fd = connect_until(CHALLENGE);
    put(fd, tape + PACKET, 2 * PACKET);
    require_dismissal(fd);
}

static void reflect(void)
{
    for (int stage = GREETING; stage <= CHALLENGE; stage += 2) {
        int fd = connect_until(stage);
        put(fd, packet, PACKET);
        require_dismissal(fd);
    }
}

/* Clients fall silent at once, in the middle of a packet, or after a true preamble. */
static void silence(void)
{
    int fds[600];
    for (int i = 0; i < 600; i++) {
        fds[i] = connect_until(GREETING);
        put(fds[i], tape, i % 3 * PACKET / 2);
    }
    puts("holding");
    for (int i = 0; i < 600; i++)
        for (int kind; (kind = next_kind(fds[i]));)
            REQUIRE(kind == CHALLENGE || kind == REFUSAL, "the server sent kind %d", kind);
}

/* New clients keep coming, and each falls silent after a true preamble. */
static void crowd(void)
{
    int fds[300];
    for (long i = 0;; i++) {
        if (i == COUNT(fds))
            puts("crowding");
        if (i >= COUNT(fds))
            close(fds[i % COUNT(fds)]);
        put(fds[i % COUNT(fds)] = connect_to_target(), tape, PACKET);
        usleep(1000);
    }
}

/* More silent clients than the server takes in several seconds. */
static void queue(void)
{
    for (int i = 0; i < 3500; i++)
        connect_to_target();
    puts("queued");
    pause();
}

static void connect_as_version(int version)
{
    int fd = connect_until(GREETING);
    compose(version, PREAMBLE, 0);
    put(fd, packet, PACKET);
    require_dismissal(fd);
}

static void other_versions(void)
{
    connect_as_version(1);
    connect_as_version(99);
}

static void many_versions(void)
{
    for (int version = 100; version < 700; version++)
        connect_as_version(version);
}

static void mock(const char *kind)
{
    for (int listener = listen_at(target), fd; (fd = accept(listener, NULL, NULL)) >= 0;) {
        compose(!strcmp(kind, "future") ? 99 : !strcmp(kind, "past") ? 1 : VERSION, GREETING, 0);
        if (!strcmp(kind, "banner"))
            put(fd, "220 mail ready\r\n", 16);
        else if (strcmp(kind, "mute"))
            put(fd, packet, PACKET);
        while (!strcmp(kind, "mirror") && next_kind(fd))
            put(fd, packet, PACKET);
    }
}

/* Records the client's handshake, and sets 4 bytes of its frames to 0xFF unless `spoil` < 0. */
static void pass_on(int client, int server, long spoil)
{
    struct pollfd ends[2] = {{client, POLLIN, 0}, {server, POLLIN, 0}};
    unsigned char bytes[4096];
    for (long at = 0; poll(ends, 2, -1) > 0;) {
        int from = ends[0].revents ? 0 : 1;
        ssize_t got = read(ends[from].fd, bytes, sizeof bytes);
        if (got <= 0)
            return;
        for (ssize_t i = 0; from == 0 && i < got; i++, at++) {
            if (at < CLIENT_BYTES)
                tape[at] = bytes[i];
            else if (spoil >= 0 && at - CLIENT_BYTES >= spoil && at - CLIENT_BYTES < spoil + 4)
                bytes[i] = 0xFF;
            if (at == CLIENT_BYTES - 1) {
                FILE *file = fopen("tape", "wb");
                REQUIRE(file && fwrite(tape, sizeof tape, 1, file) && !fclose(file), "tape: %m");
            }
        }
        put(ends[!from].fd, bytes, got);
    }
}

static void relay(long spoil)
{
    int listener = listen_at((struct sockaddr_in){.sin_family = AF_INET, .sin_port = target.sin_port});
    signal(SIGCHLD, SIG_IGN);
    for (int fd; (fd = accept(listener, NULL, NULL)) >= 0; close(fd))
        if (!fork()) {
            close(listener);
            pass_on(fd, connect_to_target(), spoil);
            exit(0);
        }
}

/* Forwards from this host's loopback to that of the host with that namespace, and keeps each client's
 * port. So both ends see just what they would on one host. It needs root. */
static void tunnel(const char *namespace)
{
    int listener = listen_at(target);
    REQUIRE(!setns(open(namespace, O_RDONLY), CLONE_NEWNET), "setns: %m");
    for (;;) {
        struct sockaddr_in from;
        int client = accept(listener, (struct sockaddr *)&from, &(socklen_t){sizeof from});
        int server = socket(AF_INET, SOCK_STREAM, 0);
        REQUIRE(!bind(server, (struct sockaddr *)&from, sizeof from), "bind: %m");
        REQUIRE(!connect(server, (struct sockaddr *)&target, sizeof target), "connect: %m");
        pass_on(client, server, -1);
        close(client);
        close(server);
    }
}

int main(int argc, char **argv)
{
    static const struct {
        const char *name;
        void (*run)(void);
    } clients[] = {{"junk", junk},       {"huge", huge},       {"replay", replay},
                   {"reflect", reflect}, {"silence", silence}, {"other", other_versions},
                   {"crowd", crowd},     {"versions", many_versions}};
    setvbuf(stdout, NULL, _IOLBF, 0);
    REQUIRE(argc > 3 && inet_pton(AF_INET, argv[2], &target.sin_addr), "bad usage");
    target.sin_port = htons(atoi(argv[3]));
    for (size_t i = 0; i < sizeof clients / sizeof *clients; i++)
        if (!strcmp(argv[1], clients[i].name)) {
            load_tape();
            clients[i].run();
            return 0;
        }
    if (!strcmp(argv[1], "queue"))
        queue();
    else if (!strcmp(argv[1], "mock") && argc > 4)
        mock(argv[4]); /* future, past, banner, mute or mirror */
    else if (!strcmp(argv[1], "relay") && argc > 4)
        relay(atol(argv[4]));
    else if (!strcmp(argv[1], "tunnel") && argc > 4)
        tunnel(argv[4]);
    printf("wire %s failed\n", argv[1]);
    return 1;
}
