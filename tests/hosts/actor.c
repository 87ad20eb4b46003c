/*
 * A VI program whose arguments are its script, such as: actor connect h2 db post 9 64 reap.
 * The table at the end lists the steps. The first step that goes wrong ends it with status 1.
 */
#include "node.h"

#include <fcntl.h>
#include <sys/resource.h>
#include <sys/syscall.h>

/* Message n is the pattern from word n % SHIFTS on, so thousands of sends need one buffer. */
#define SHIFTS 4096
#define PATTERN_WORDS (TRANSFER_BYTES / 8 + SHIFTS)

static struct channel {
    VIP_VI_HANDLE vi;
    long posted, reaped, expected, received;
} channels[64], *current;

static int channel_count, hogged[1024], hog_count;
static uint64_t *pattern;
static VIPX_LISTENER_HANDLE listener;
static VIP_VI_ATTRIBUTES theirs;

/* With SLOW_DISK=FILE, the library's fsync hangs until that file exists. */
int fsync(int fd)
{
    if (getenv("SLOW_DISK"))
        await_file(getenv("SLOW_DISK"));
    return syscall(SYS_fsync, fd);
}

static VIP_VI_HANDLE new_channel(void)
{
    REQUIRE(channel_count < 64, "too many connections");
    current = &channels[channel_count++];
    int level = VIP_SERVICE_RELIABLE_DELIVERY | VIP_SERVICE_DFC;
    return current->vi = create_vi_on(&node, level, NULL, NULL);
}

static VIP_RETURN await_request(char *name, VIP_ULONG timeout, VIP_CONN_HANDLE *connection)
{
    Address own = named(node.nic, name), from = {0};
    VIP_RETURN result =
        listener ? VipxListenerWait(listener, timeout, &from.net, &theirs, connection)
                 : VipConnectWait(node.nic, &own.net, timeout, &from.net, &theirs, connection);
    if (result == VIP_SUCCESS)
        printf("request from %.*s\n", from.net.DiscriminatorLen, (char *)discriminator_of(&from));
    return result;
}

static VIP_RETURN ask(char *host, char *name, VIP_ULONG timeout)
{
    char pid[16];
    snprintf(pid, sizeof pid, "%d", getpid());
    Address own = named(node.nic, pid), to = named_at(host, name);
    return VipConnectRequest(new_channel(), &own.net, &to.net, timeout, &theirs);
}

static void require_code(VIP_RETURN result, const char *wanted)
{
    CHECK_CONTAINS(VipxReturnText(result), wanted);
}

static void do_listen(char **args)
{
    Address own = named(node.nic, args[0]);
    CHECK_OK(VipxListen(node.nic, &own.net, &listener));
    puts("listening");
}

static void do_reachable(char **args)
{
    require_code(VipxListenerReachable(listener), args[0]);
}

static void do_resolves(char **args)
{
    Address address = named_at(args[0], "");
    const VIP_UINT8 *bytes = host_of(&address);
    char text[32];
    snprintf(text, sizeof text, "%d.%d.%d.%d:%d", bytes[0], bytes[1], bytes[2], bytes[3],
             bytes[4] << 8 | bytes[5]);
    REQUIRE(!strcmp(text, args[1]), "%s resolves to %s", args[0], text);
}

static void do_unknown(char **args)
{
    Address address;
    CHECK_EQ(VipNSGetHostByName(node.nic, args[0], &address.net, 0), VIP_ERROR_NAMESERVICE);
}

static void do_serve(char **args)
{
    VIP_CONN_HANDLE connection;
    CHECK_OK(await_request(args[0], LONG_WAIT_MS, &connection));
    CHECK_OK(VipConnectAccept(connection, new_channel()));
}

static void do_wait_gives(char **args)
{
    VIP_CONN_HANDLE connection;
    require_code(await_request(args[0], atol(args[1]), &connection), args[2]);
}

static void do_connect(char **args)
{
    CHECK_OK(ask(args[0], args[1], LONG_WAIT_MS));
}

static void do_connect_soon(char **args)
{
    Address own = named(node.nic, ""), to = named_at(args[0], args[1]);
    request(new_channel(), &own, &to);
}

static void do_connect_gives(char **args)
{
    require_code(ask(args[0], args[1], atol(args[2])), args[3]);
}

static VIP_RETURN ask_peer(char *host, char *name, VIP_ULONG timeout)
{
    Address own = named(node.nic, name), to = named_at(host, name);
    CHECK_OK(VipConnectPeerRequest(new_channel(), &own.net, &to.net, timeout));
    puts("asked");
    return VipConnectPeerWait(current->vi, &theirs);
}

static void do_peer(char **args)
{
    CHECK_OK(ask_peer(args[0], args[1], 20000));
}

static void do_peer_gives(char **args)
{
    require_code(ask_peer(args[0], args[1], atol(args[2])), args[3]);
}

static void post(long count, size_t size)
{
    while (count--) {
        VIP_DESCRIPTOR *send = message(&node, pattern + current->posted++ % SHIFTS, size);
        CHECK_OK(VipPostSend(current->vi, send, node.memory));
    }
}

static void do_post(char **args)
{
    post(atol(args[0]), atol(args[1]));
}

static void do_reap(char **args)
{
    (void)args;
    for (VIP_DESCRIPTOR *done; current->reaped < current->posted; current->reaped++) {
        CHECK_OK(VipSendWait(current->vi, LONG_WAIT_MS, &done));
        require_success(done);
    }
}

static void do_backlog(char **args)
{
    (void)args;
    for (VIP_DESCRIPTOR *done; VipSendDone(current->vi, &done) == VIP_SUCCESS; current->reaped++)
        require_success(done);
    REQUIRE(current->reaped < current->posted, "every send has completed, so no data waits");
}

static void expect_into(void *buffer, size_t size)
{
    CHECK_OK(VipPostRecv(current->vi, message(&node, buffer, size), node.memory));
    current->expected++;
}

static void do_expect(char **args)
{
    for (long count = atol(args[0]); count--;)
        expect_into(take(&node, atol(args[1])), atol(args[1]));
}

static void do_check(char **args)
{
    (void)args;
    for (VIP_DESCRIPTOR *done; current->received < current->expected; current->received++) {
        CHECK_OK(VipRecvWait(current->vi, LONG_WAIT_MS, &done));
        require_success(done);
        VIP_DATA_SEGMENT data = done->DS[0].Local;
        REQUIRE(done->CS.Length == data.Length &&
                    !memcmp(data.Data.Address, pattern + current->received % SHIFTS, data.Length),
                "message %ld is damaged", current->received);
    }
}

static void receive(long count, size_t size)
{
    for (void *buffer = take(&node, size); count--; do_check(NULL))
        expect_into(buffer, size);
}

static void do_receive(char **args)
{
    receive(atol(args[0]), atol(args[1]));
}

static void do_trade(char **args)
{
    post(4, 20000);
    receive(4, 20000);
    do_reap(args);
}

static void do_serve_all(char **args)
{
    for (;;) {
        do_serve(args);
        do_trade(args);
    }
}

/* The state, the handler and a flushed receive must all tell of it. */
static void do_lost(char **args)
{
    (void)args;
    VIP_DESCRIPTOR *done;
    if (current->received == current->expected)
        expect_into(take(&node, 256), 256);
    CHECK_EQ(VipRecvWait(current->vi, LONG_WAIT_MS, &done), VIP_DESCRIPTOR_ERROR);
    CHECK_EQ(state_of(current->vi), VIP_STATE_ERROR);
    AWAIT(reported_errors & 1u << VIP_ERROR_CONN_LOST);
    puts("lost");
}

static void do_connected(char **args)
{
    (void)args;
    CHECK_EQ(state_of(current->vi), VIP_STATE_CONNECTED);
}

static void do_disconnect(char **args)
{
    long start = now_ms();
    CHECK_OK(VipDisconnect(current->vi));
    long took = now_ms() - start;
    printf("measured: VipDisconnect took %ld ms\n", took);
    REQUIRE(took <= atol(args[0]), "that is over %s ms", args[0]);
    CHECK_EQ(state_of(current->vi), VIP_STATE_IDLE);
}

static void do_await(char **args)
{
    await_file(args[0]);
}

static void do_chdir(char **args)
{
    CHECK_EQ(chdir(args[0]), 0);
}

static void do_suspend(char **args)
{
    (void)args;
    CHECK_OK(VipxSuspend(LONG_WAIT_MS, 0));
}

static void do_resume(char **args)
{
    (void)args;
    CHECK_OK(VipxResume());
}

static void do_checkpoint(char **args)
{
    do_suspend(args);
    do_resume(args);
}

static void do_hog(char **args)
{
    (void)args;
    for (int fd; hog_count < 1024 && (fd = open("/dev/null", O_RDONLY)) >= 0;)
        hogged[hog_count++] = fd;
    REQUIRE(hog_count < 1024 && errno == EMFILE, "the descriptors did not run out");
}

static void do_fd_limit(char **args)
{
    struct rlimit limit;
    CHECK_EQ(getrlimit(RLIMIT_NOFILE, &limit), 0);
    limit.rlim_cur = atol(args[0]);
    CHECK_EQ(setrlimit(RLIMIT_NOFILE, &limit), 0);
}

static void do_release(char **args)
{
    for (long count = atol(args[0]); count-- && hog_count;)
        close(hogged[--hog_count]);
}

static void do_address_length(char **args)
{
    int length = named(node.nic, "").net.HostAddressLen;
    REQUIRE(length == atoi(args[0]), "the host address has %d bytes", length);
}

static void do_transport(char **args)
{
    require_transport(current->vi, args[0]);
}

static void do_encrypted(char **args)
{
    VIP_BOOLEAN is_encrypted;
    CHECK_OK(VipxQueryEncryption(current->vi, &is_encrypted));
    CHECK_EQ(is_encrypted, atoi(args[0]));
}

static void do_use(char **args)
{
    current = &channels[atoi(args[0])];
}

static void do_say(char **args)
{
    puts(args[0]);
}

static void do_vanish(char **args)
{
    (void)args;
    _exit(0);
}

static void do_exit(char **args)
{
    (void)args;
    exit(0);
}

static const struct step {
    const char *name;
    int arguments;
    void (*run)(char **args);
} steps[] = {
    {"listen", 1, do_listen},                 /* NAME: later waits use this listener */
    {"reachable", 1, do_reachable},           /* CODE: what VipxListenerReachable gives */
    {"resolves", 2, do_resolves},             /* HOST IPV4:PORT */
    {"unknown", 1, do_unknown},               /* HOST: it does not resolve */
    {"serve", 1, do_serve},                   /* NAME */
    {"serve-all", 1, do_serve_all},           /* NAME: serve and trade, for ever */
    {"wait-gives", 3, do_wait_gives},         /* NAME MS CODE */
    {"connect", 2, do_connect},               /* HOST NAME */
    {"connect-soon", 2, do_connect_soon},     /* HOST NAME: ask again while there is no match */
    {"connect-gives", 4, do_connect_gives},   /* HOST NAME MS CODE */
    {"peer", 2, do_peer},                     /* HOST NAME */
    {"peer-gives", 4, do_peer_gives},         /* HOST NAME MS CODE */
    {"use", 1, do_use},                       /* N: go back to that connection, from 0 */
    {"post", 2, do_post},                     /* COUNT SIZE: post sends */
    {"reap", 0, do_reap},                     /* all sends succeed */
    {"backlog", 0, do_backlog},               /* some send is unfinished */
    {"expect", 2, do_expect},                 /* COUNT SIZE: post receives */
    {"check", 0, do_check},                   /* all receives get the right data */
    {"receive", 2, do_receive},               /* COUNT SIZE: expect and check, one at a time */
    {"trade", 0, do_trade},                   /* a few checked messages each way */
    {"lost", 0, do_lost},                     /* wait for the connection to break */
    {"connected", 0, do_connected},           /* it has not broken */
    {"disconnect", 1, do_disconnect},         /* MS: the longest that it may take */
    {"transport", 1, do_transport},           /* NAME */
    {"encrypted", 1, do_encrypted},           /* 0 or 1 */
    {"address-length", 1, do_address_length}, /* BYTES */
    {"hog", 0, do_hog},                       /* use up all file descriptors */
    {"release", 1, do_release},               /* COUNT: give some back */
    {"fd-limit", 1, do_fd_limit},             /* COUNT: the soft limit of file descriptors */
    {"await", 1, do_await},                   /* FILE */
    {"chdir", 1, do_chdir},                   /* DIRECTORY */
    {"suspend", 0, do_suspend},               /* the whole process */
    {"resume", 0, do_resume},                 /* after that */
    {"checkpoint", 0, do_checkpoint},         /* suspend and resume */
    {"say", 1, do_say},                       /* WORD */
    {"exit", 0, do_exit},                     /* with the NIC still open */
    {"vanish", 0, do_vanish},                 /* exit, with no clean-up at all */
    {NULL, 0, NULL},
};

int main(int argc, char **argv)
{
    open_node();
    pattern = take(&node, PATTERN_WORDS * 8);
    for (uint64_t i = 0; i < PATTERN_WORDS; i++)
        pattern[i] = (i + 1) * 0x9E3779B97F4A7C15;
    for (int at = 1; at < argc;) {
        const struct step *step = steps;
        while (step->name && strcmp(step->name, argv[at]))
            step++;
        REQUIRE(step->name && at + step->arguments < argc, "bad step: %s", argv[at]);
        step->run(argv + at + 1);
        at += 1 + step->arguments;
    }
    CHECK_OK(VipCloseNic(node.nic));
    return 0;
}
