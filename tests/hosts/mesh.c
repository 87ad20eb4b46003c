/*
 * One rank of a full mesh: mesh client|peer RANK PER_HOST HOST...
 * As in MPI libraries, discriminators are bare ranks, and one CQ serves every VI.
 */
#include "node.h"

#define TEXT_BYTES 3000

static int rank, per_host, size;
static long patience_ms;
static char **hosts;
static VIP_VI_HANDLE *vis;
static VIP_VI_ATTRIBUTES theirs;

static Address address_of_rank(int which)
{
    char name[16];
    snprintf(name, sizeof name, "%d", which);
    return which == rank ? named(node.nic, name) : named_at(hosts[which / per_host], name);
}

/* The text names the user and the job, so that a crossed connection shows. */
static char *compose(char *text, int from, int to)
{
    const char *job = getenv("MESH_NAME") ?: getenv("VIPL_JOB");
    for (int i = 0; i < TEXT_BYTES; i++)
        text[i] = i * 7 + from * 31 + to;
    snprintf(text, 100, "%d to %d, user %d, job %s", from, to, getuid(), job ? job : "none");
    return text;
}

static void connect_as_client_and_server(void)
{
    Address own = address_of_rank(rank);
    for (int other = 0; other < rank; other++) {
        Address to = address_of_rank(other);
        long limit = now_ms() + patience_ms;
        VIP_RETURN result;
        /* The standard's answer while the other rank has not begun to wait. */
        do
            result = VipConnectRequest(vis[other], &own.net, &to.net, patience_ms, &theirs);
        while (result == VIP_NO_MATCH && now_ms() < limit);
        CHECK_OK(result);
    }
    for (int left = size - 1 - rank; left; left--) {
        Address from = {0};
        VIP_CONN_HANDLE connection;
        CHECK_OK(VipConnectWait(node.nic, &own.net, patience_ms, &from.net, &theirs, &connection));
        int other = atoi((char *)discriminator_of(&from));
        REQUIRE(rank < other && other < size, "a request came from rank %d", other);
        CHECK_OK(VipConnectAccept(connection, vis[other]));
    }
}

static void connect_as_peer(void)
{
    Address own = address_of_rank(rank);
    for (int other = 0; other < size; other++) {
        Address to = address_of_rank(other);
        if (other != rank)
            CHECK_OK(VipConnectPeerRequest(vis[other], &own.net, &to.net, patience_ms));
    }
    for (int other = 0; other < size; other++)
        if (other != rank)
            CHECK_OK(VipConnectPeerWait(vis[other], &theirs));
}

static void complete_one(VIP_CQ_HANDLE cq)
{
    VIP_VI_HANDLE vi;
    VIP_BOOLEAN is_receive;
    VIP_DESCRIPTOR *done;
    char wanted[TEXT_BYTES];
    CHECK_OK(VipCQWait(cq, patience_ms, &vi, &is_receive));
    VIP_RETURN result = is_receive ? VipRecvDone(vi, &done) : VipSendDone(vi, &done);
    REQUIRE(result != VIP_DESCRIPTOR_ERROR, "%s", VipxStatusText(done->CS.Status));
    CHECK_OK(result);
    require_success(done);
    if (!is_receive)
        return;
    char *got = done->DS[0].Local.Data.Address;
    compose(wanted, (intptr_t)VipGetUserData(vi), rank);
    REQUIRE(done->CS.Length == TEXT_BYTES && !memcmp(got, wanted, TEXT_BYTES),
            "got \"%.99s\", not \"%s\"", got, wanted);
}

int main(int argc, char **argv)
{
    REQUIRE(argc > 4, "usage: mesh client|peer RANK PER_HOST HOST...");
    rank = atoi(argv[2]);
    per_host = atoi(argv[3]);
    hosts = argv + 4;
    size = per_host * (argc - 4);
    /* All ranks share a few cores, and the work grows with the square of their number. */
    patience_ms = LONG_WAIT_MS + 3L * size * size;
    vis = calloc(size, sizeof *vis);
    open_node();
    VIP_CQ_HANDLE cq;
    CHECK_OK(VipCreateCQ(node.nic, 2 * size, &cq));
    for (int other = 0; other < size; other++) {
        if (other == rank)
            continue;
        vis[other] = create_vi_on(&node, VIP_SERVICE_RELIABLE_DELIVERY, cq, cq);
        VipSetUserData(vis[other], (void *)(intptr_t)other);
        VIP_DESCRIPTOR *receive = message(&node, take(&node, TEXT_BYTES), TEXT_BYTES);
        CHECK_OK(VipPostRecv(vis[other], receive, node.memory));
    }
    get_ready();
    if (!strcmp(argv[1], "peer"))
        connect_as_peer();
    else
        connect_as_client_and_server();
    for (int other = 0; other < size; other++) {
        if (other == rank)
            continue;
        require_transport(vis[other], other / per_host == rank / per_host ? "shm" : "tcp");
        char *text = compose(take(&node, TEXT_BYTES), rank, other);
        CHECK_OK(VipPostSend(vis[other], message(&node, text, TEXT_BYTES), node.memory));
    }
    for (int left = 2 * (size - 1); left; left--)
        complete_one(cq);
    puts("meshed");
    CHECK_OK(VipCloseNic(node.nic));
    return 0;
}
