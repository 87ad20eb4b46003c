/*
 * One end of many connections that are all asked for at once: storm MODE COUNT [HOST].
 * The modes are listed at the end. Each connection then carries its number both ways.
 */
#include "node.h"

static int count;
static char *host;
static VIP_VI_HANDLE *vis;
static pthread_barrier_t start;

static Address numbered(Address address, int number)
{
    set_discriminator(&address, &number, sizeof number);
    return address;
}

/* SIDE keeps the two ends' discriminators apart, so that they can be on one host. */
static void ask_peers(bool are_equal)
{
    int side = setting("SIDE", 0);
    Address here = named(node.nic, ""), there = named_at(host, "");
    VIP_VI_ATTRIBUTES theirs;
    for (int i = 0; i < count; i++) {
        int pair = are_equal ? 0 : 2 * i;
        Address own = numbered(here, pair + side), to = numbered(there, pair + !side);
        CHECK_OK(VipConnectPeerRequest(vis[i], &own.net, &to.net, LONG_WAIT_MS));
    }
    puts("asked");
    for (int i = 0; i < count; i++)
        CHECK_OK(VipConnectPeerWait(vis[i], &theirs));
}

static void peers(void)
{
    ask_peers(false);
}

static void equal_peers(void)
{
    ask_peers(true);
}

static Address server;

/* One request, with no second try. */
static void *be_a_client(void *argument)
{
    int number = (intptr_t)argument;
    Address own = numbered(named(node.nic, ""), number);
    VIP_VI_ATTRIBUTES theirs;
    pthread_barrier_wait(&start);
    CHECK_OK(VipConnectRequest(vis[number], &own.net, &server.net, LONG_WAIT_MS, &theirs));
    return NULL;
}

static void clients(void)
{
    pthread_t *threads = calloc(count, sizeof *threads);
    pthread_attr_t small;
    pthread_attr_init(&small);
    pthread_attr_setstacksize(&small, 256 << 10);
    pthread_barrier_init(&start, NULL, count);
    server = named_at(host, "s");
    for (intptr_t i = 0; i < count; i++)
        CHECK_EQ(pthread_create(&threads[i], &small, be_a_client, (void *)i), 0);
    for (int i = 0; i < count; i++)
        pthread_join(threads[i], NULL);
    free(threads);
}

/* WORK_MS is how long it is busy after each accept, and away from VipConnectWait. */
static void serve(VIPX_LISTENER_HANDLE listener)
{
    Address own = named(node.nic, "s"), from;
    VIP_VI_ATTRIBUTES theirs;
    VIP_CONN_HANDLE request;
    for (int left = count, number; left; left--) {
        CHECK_OK(listener ? VipxListenerWait(listener, LONG_WAIT_MS, &from.net, &theirs, &request)
                          : VipConnectWait(node.nic, &own.net, LONG_WAIT_MS, &from.net, &theirs, &request));
        memcpy(&number, discriminator_of(&from), sizeof number);
        CHECK_OK(VipConnectAccept(request, vis[number]));
        usleep(1000 * setting("WORK_MS", 0));
    }
}

static void listener(void)
{
    Address own = named(node.nic, "s");
    VIPX_LISTENER_HANDLE handle;
    CHECK_OK(VipxListen(node.nic, &own.net, &handle));
    serve(handle);
}

static void waiter(void)
{
    serve(NULL);
}

/* Peers that then come back from a checkpoint, once the file "resume" exists. */
static void suspending_peers(void)
{
    peers();
    CHECK_OK(VipxSuspend(LONG_WAIT_MS, 0));
    puts("suspended");
    await_file("resume");
    CHECK_OK(VipxResume());
}

/* Each of COUNT processes makes one request, and all start together. */
static void client_processes(void)
{
    int ready[2], go[2], status;
    char byte = 0;
    CHECK(!pipe(ready) && !pipe(go));
    for (int number = 0; number < count; number++) {
        pid_t child = fork();
        CHECK(child >= 0);
        if (child)
            continue;
        close(go[1]);
        open_node();
        VIP_VI_HANDLE vi = create_vi(&node);
        Address own = numbered(named(node.nic, ""), number), to = named_at(host, "s");
        post_receive(&node, vi, sizeof number);
        CHECK(write(ready[1], &byte, 1) == 1 && read(go[0], &byte, 1) == 0);
        CHECK_OK(VipConnectRequest(vi, &own.net, &to.net, LONG_WAIT_MS, &(VIP_VI_ATTRIBUTES){0}));
        send_number(&node, vi, number);
        VIP_DESCRIPTOR *done;
        CHECK_OK(VipRecvWait(vi, LONG_WAIT_MS, &done));
        CHECK_EQ(*(int *)data_of(done), number);
        exit(0);
    }
    for (int number = 0; number < count; number++)
        CHECK(read(ready[0], &byte, 1) == 1);
    close(go[1]);
    while (wait(&status) > 0)
        CHECK_EQ(status, 0);
}

static void trade_numbers(bool are_paired)
{
    VIP_DESCRIPTOR *done;
    for (int i = 0; i < count; i++)
        post_number(&node, vis[i], i);
    for (int i = 0; i < count; i++) {
        CHECK_OK(VipSendWait(vis[i], LONG_WAIT_MS, &done));
        CHECK_OK(VipRecvWait(vis[i], LONG_WAIT_MS, &done));
        REQUIRE(!are_paired || *(int *)data_of(done) == i, "connection %d is crossed", i);
    }
}

static const struct mode {
    const char *name;
    void (*connect)(void);
} modes[] = {
    {"peers", peers},                       /* the other end has SIDE=1 */
    {"equal-peers", equal_peers},           /* all with the same two addresses */
    {"suspending-peers", suspending_peers}, /* the other end is "peers" */
    {"clients", clients},                   /* a thread each */
    {"client-processes", client_processes},
    {"listener", listener},
    {"waiter", waiter}, /* VipConnectWait in a loop */
    {NULL, NULL},
};

int main(int argc, char **argv)
{
    const struct mode *mode = modes;
    while (argc > 2 && mode->name && strcmp(mode->name, argv[1]))
        mode++;
    REQUIRE(argc > 2 && mode->name, "usage: storm MODE COUNT [HOST]");
    count = atoi(argv[2]);
    host = argv[3];
    if (mode->connect == client_processes)
        return client_processes(), 0;
    open_node();
    vis = calloc(count, sizeof *vis);
    for (int i = 0; i < count; i++)
        post_receive(&node, vis[i] = create_vi(&node), sizeof i);
    get_ready();
    long began = now_ms();
    mode->connect();
    printf("connected in %ld ms\n", now_ms() - began);
    trade_numbers(mode->connect != equal_peers);
    CHECK_OK(VipCloseNic(node.nic));
    return 0;
}
