/*
 * One end of connections between two versions of the library. It is built against each, so it and
 * the headers that it includes use only what the oldest release has.
 *
 *   interop first|second server_and_client|peers TRANSPORTS
 *   interop key
 *
 * Standard input is a socket to the other end, and the user's hosts file names both. The first end
 * is the server. The second form only has the key file made.
 */
#include "../support/c/endpoint.h"

enum { LONGEST = TRANSFER_BYTES, BURST = 500, BURSTS = 8 };

/* On both sides of each transport's thresholds. */
static const size_t sizes[] = {0, 1, 8, 33, 220, 1056, 1057, 4096, 4193, 8233, 65536, 65537, LONGEST};

static const Peer other = {.line = STDIN_FILENO};
static bool is_first;
static Endpoint e;
static Address here, there;
static VIP_VI_HANDLE vi;
static int level;

static void read_hosts_file(void)
{
    VIP_AUTODISCOVERY_LIST list = {1, NULL, 0};
    CHECK_OK(VipNSInit(e.nic, NULL));
    /* Without the file, the lookup below would go to the system's resolver. */
    CHECK_OK(VipQuerySystemManagementInfo(e.nic, VIP_SMI_AUTODISCOVERY, &list));
    CHECK(list.NumAdAddrs > 0);
    char *other_name = is_first ? "second" : "first";
    here = named(e.nic, is_first ? "first" : "second");
    CHECK_OK(VipNSGetHostByName(e.nic, other_name, &there.net, 0));
    set_discriminator(&there, other_name, strlen(other_name));
}

/* Connections. Each gives the other end's attributes. */

static VIP_VI_ATTRIBUTES reject_and_then_accept(void)
{
    VIP_VI_ATTRIBUTES theirs;
    VIP_CONN_HANDLE conn;
    for (int is_welcome = 0; is_welcome < 2; is_welcome++) {
        Address from;
        CHECK_OK(VipConnectWait(e.nic, &here.net, PATIENCE_MS, &from.net, &theirs, &conn));
        CHECK_EQ(memcmp(&from, &there, discriminator_of(&there) - there.bytes + there.net.DiscriminatorLen), 0);
        CHECK_OK(is_welcome ? VipConnectAccept(conn, vi) : VipConnectReject(conn));
    }
    return theirs;
}

static VIP_VI_ATTRIBUTES ask_twice(void)
{
    VIP_VI_ATTRIBUTES theirs;
    VIP_RETURN result;
    for (int is_welcome = 0; is_welcome < 2; is_welcome++) {
        AWAIT((result = VipConnectRequest(vi, &here.net, &there.net, PATIENCE_MS, &theirs)) != VIP_NO_MATCH);
        CHECK_EQ(result, is_welcome ? VIP_SUCCESS : VIP_REJECT);
    }
    return theirs;
}

static VIP_VI_ATTRIBUTES join_as_peer(void)
{
    VIP_VI_ATTRIBUTES theirs;
    CHECK_OK(VipConnectPeerRequest(vi, &here.net, &there.net, PATIENCE_MS));
    CHECK_OK(VipConnectPeerWait(vi, &theirs));
    return theirs;
}

static bool can_read(void)
{
    return level != VIP_SERVICE_UNRELIABLE;
}

static void connect_vi(bool as_peers, const char *transports)
{
    VIP_VI_ATTRIBUTES ours = {level, LONGEST, 0, e.tag, VIP_TRUE, can_read()};
    const VIP_CHAR *transport;
    CHECK_OK(VipCreateVi(e.nic, &ours, NULL, NULL, &vi));
    VIP_VI_ATTRIBUTES theirs = as_peers ? join_as_peer() : is_first ? reject_and_then_accept() : ask_twice();
    CHECK(theirs.ReliabilityLevel == level && theirs.MaxTransferSize == LONGEST);
    CHECK(theirs.EnableRdmaWrite && theirs.EnableRdmaRead == can_read());
    CHECK_OK(VipxQueryTransport(vi, &transport));
    CHECK_CONTAINS(transports, transport);
    printf("level %d on %s\n", level, transport);
}

/* Transfers. The data of each step has a seed of its own. */

enum { READ = 1, WRITTEN, SENT };

static void empty_arena(void)
{
    memset(e.arena, 0, e.used);
    e.used = 0;
}

static VIP_DESCRIPTOR *with_immediate(VIP_DESCRIPTOR *d, VIP_UINT32 value)
{
    d->CS.Control |= VIP_CONTROL_IMMEDIATE;
    d->CS.ImmediateData = value;
    return d;
}

static void read_write_and_send(size_t len)
{
    VIP_ADDRESS_SEGMENT target = hear_target(other);
    char *buffer = take(&e, len);
    if (can_read()) {
        VIP_DESCRIPTOR *read = rdma_write(&e, buffer, len, target);
        read->CS.Control = VIP_CONTROL_OP_RDMAREAD;
        transmit(&e, vi, read);
        CHECK(is_filled(buffer, len, len + READ));
    }
    fill(buffer, len, len + WRITTEN);
    transmit(&e, vi, rdma_write(&e, buffer, len, target));
    transmit(&e, vi, with_immediate(rdma_write(&e, buffer, 0, target), ~len));
    fill(buffer, len, len + SENT);
    transmit(&e, vi, message(&e, buffer, len));
    tell(other, 0);
}

/* It makes no call until the other end is done, so that one-sided work stays one-sided. */
static void be_the_target(size_t len, char *target, VIP_MEM_HANDLE memory)
{
    fill(target, len, len + READ);
    post_receive(&e, vi, 0);
    post_receive(&e, vi, len);
    tell_target(other, target, memory);
    hear(other);
    VIP_DESCRIPTOR *d = received(vi);
    CHECK_EQ(d->CS.Status, VIP_STATUS_DONE | VIP_STATUS_OP_REMOTE_RDMA_WRITE | VIP_STATUS_IMMEDIATE);
    CHECK_EQ(d->CS.ImmediateData, (VIP_UINT32)~len);
    CHECK(is_filled(target, len, len + WRITTEN));
    d = received(vi);
    CHECK_EQ(d->CS.Length, len);
    CHECK(is_filled(data_of(d), len, len + SENT));
}

static void transfer_each_size(bool is_target, char *target, VIP_MEM_HANDLE memory)
{
    for (int i = 0; i < COUNT(sizes); i++, empty_arena())
        is_target ? be_the_target(sizes[i], target, memory) : read_write_and_send(sizes[i]);
}

/* Registered and allocated memory take different routes. */
static void transfer_to_each_kind_of_memory(bool is_target)
{
    VIP_MEM_ATTRIBUTES rights = {e.tag, VIP_TRUE, VIP_TRUE};
    VIP_MEM_HANDLE memory;
    void *target = map_pages(LONGEST);
    CHECK_OK(VipRegisterMem(e.nic, target, LONGEST, &rights, &memory));
    transfer_each_size(is_target, target, memory);
    CHECK_OK(VipDeregisterMem(e.nic, target, memory));
    CHECK_OK(VipxAllocMem(e.nic, LONGEST, &rights, &target, &memory));
    transfer_each_size(is_target, target, memory);
    CHECK_OK(VipxFreeMem(e.nic, target, memory));
}

/* Enough small messages, both ways at once, to lap any ring and renew any credit. */
static void exchange_bursts(void)
{
    for (int start = 0; start < BURSTS * BURST; start += BURST, empty_arena()) {
        for (int i = 0; i < BURST; i++)
            post_receive(&e, vi, sizeof(int));
        meet(other);
        for (int i = 0; i < BURST; i++)
            post_number(&e, vi, start + i);
        for (int i = 0; i < BURST; i++) {
            CHECK_EQ(received_number(vi), start + i);
            sent(vi);
        }
    }
}

/* A resume is a handshake too. The message is posted while its receiver is away. */
static void cross_a_suspension(bool suspends)
{
    meet(other);
    if (suspends) {
        post_receive(&e, vi, sizeof(int));
        CHECK_OK(VipxSuspend(PATIENCE_MS, 0));
        meet(other);
        meet(other);
        CHECK_OK(VipxResume());
        CHECK_EQ(received_number(vi), 7);
    } else {
        meet(other);
        post_number(&e, vi, 7);
        meet(other);
        sent(vi);
    }
}

/* The refusal must leave the connection as it was, for the steps that follow. */
static void refuse_an_atomic(void)
{
#ifdef VIPX_CONTROL_OP_FETCH_ADD
    VIP_DESCRIPTOR *d = rdma_write(&e, e.arena, 8, (VIP_ADDRESS_SEGMENT){{8}, 1, 0});
    d->CS.Control = VIPX_CONTROL_OP_FETCH_ADD;
    CHECK_EQ(VipxPostAtomic(vi, (VIPX_ATOMIC_DESCRIPTOR *)d, e.memory), VIP_INVALID_STATE);
    CHECK_CONTAINS(VipxLastErrorText(), "the peer has no atomics");
#endif
}

/* Ends the connection, and the other end must notice. Only Reliable Reception reports a fault. */
static void end_connection(bool is_cause)
{
    VIP_DESCRIPTOR *d;
    meet(other);
    if (is_cause && level == VIP_SERVICE_RELIABLE_RECEPTION) {
        CHECK_OK(VipPostSend(vi, rdma_write(&e, e.arena, 8, (VIP_ADDRESS_SEGMENT){{8}, 1, 0}), e.memory));
        CHECK_EQ(VipSendWait(vi, PATIENCE_MS, &d), VIP_DESCRIPTOR_ERROR);
        CHECK(d->CS.Status & VIP_STATUS_RDMA_PROT_ERROR);
    } else if (!is_cause) {
        AWAIT(state_of(vi) == VIP_STATE_ERROR);
    }
    CHECK_OK(VipDisconnect(vi));
    CHECK_OK(VipDestroyVi(vi));
    meet(other);
}

int main(int argc, char **argv)
{
    setvbuf(stdout, NULL, _IOLBF, 0);
    e = open_endpoint();
    if (argc == 2 && strcmp(argv[1], "key") == 0) {
        VIPX_LISTENER_HANDLE listener;
        here = named(e.nic, "key");
        CHECK_OK(VipxListen(e.nic, &here.net, &listener));
        return 0;
    }
    CHECK_EQ(argc, 4);
    is_first = strcmp(argv[1], "first") == 0;
    CHECK_OK(VipErrorCallback(e.nic, NULL, record_error));
    read_hosts_file();
    for (level = VIP_SERVICE_UNRELIABLE; level <= VIP_SERVICE_RELIABLE_RECEPTION; level *= 2) {
        connect_vi(strcmp(argv[2], "peers") == 0, argv[3]);
        if (getenv("TEST_PEER_LACKS_ATOMICS"))
            refuse_an_atomic();
        transfer_to_each_kind_of_memory(is_first);
        transfer_to_each_kind_of_memory(!is_first);
        cross_a_suspension(is_first);
        cross_a_suspension(!is_first);
        exchange_bursts();
        end_connection(is_first);
    }
    CHECK_OK(VipCloseNic(e.nic));
    return 0;
}
