/* Addresses, discriminators and the name service. */
#include "../support/c/cases.h"

static Address garbage(void)
{
    Address address;
    memset(&address, 0xEE, sizeof address);
    return address;
}

static int is_garbage_from(Address *address, size_t start)
{
    return memcmp(address->bytes + start, garbage().bytes, sizeof *address - start) == 0;
}

/*
 * MPICH.NT hard-codes 6 bytes, and MP_Lite and Madeleine read LocalNicAddress long after the query.
 */
CASE(own_address_is_6_bytes_and_lasts)
{
    Endpoint e = open_endpoint();
    VIP_NIC_ATTRIBUTES attributes;
    VIP_UINT8 expected[6] = {127, 0, 0, 1, atoi(getenv("VIPL_PORT")) >> 8, atoi(getenv("VIPL_PORT"))};
    CHECK_OK(VipQueryNic(e.nic, &attributes));
    CHECK_EQ(attributes.NicAddressLen, 6);
    for (int i = 0; i < 20; i++) {
        Endpoint other = open_endpoint();
        named(other.nic, "another query");
        CHECK_OK(VipCloseNic(other.nic));
    }
    CHECK_EQ(memcmp(attributes.LocalNicAddress, expected, 6), 0);
}

/* ARMCI leaves HostAddressLen unset, and Madeleine sets DiscriminatorLen before the lookup. */
CASE(lookup_writes_only_the_host)
{
    Endpoint e = open_endpoint();
    const VIP_UINT16 lengths[] = {0, 1, 6, 0xEEEE};
    CHECK_OK(VipNSInit(e.nic, NULL));
    for (int i = 0; i < COUNT(lengths); i++) {
        Address address = garbage();
        address.net.HostAddressLen = lengths[i];
        address.net.DiscriminatorLen = 4;
        CHECK_OK(VipNSGetHostByName(e.nic, "localhost", &address.net, 0));
        CHECK_EQ(address.net.HostAddressLen, 6);
        CHECK_EQ(address.net.DiscriminatorLen, 4);
        CHECK(is_garbage_from(&address, 4 + 6));
    }
}

/* These differ only in length, or after a zero byte. */
static const struct {
    const char *bytes;
    size_t len;
} keys[] = {{"", 0},
            {"\0\0\0\0", 4},
            {"\0\0\0\0\0\0\0\0", 8},
            {"\0\0\0\0\0\0\0\1", 8},
            {"sixteen bytes: A", 16},
            {"sixteen bytes: B", 16}};
static int rank;

static void answer_with_rank(void)
{
    Endpoint e = open_endpoint();
    VIP_VI_HANDLE vi = create_vi(&e);
    Address local = garbage(), remote;
    VIP_VI_ATTRIBUTES attributes;
    VIP_CONN_HANDLE conn;
    local.net.HostAddressLen = 6;
    set_discriminator(&local, keys[rank].bytes, keys[rank].len);
    CHECK_OK(VipConnectWait(e.nic, &local.net, PATIENCE_MS, &remote.net, &attributes, &conn));
    CHECK_OK(VipConnectAccept(conn, vi));
    send_number(&e, vi, rank);
    CHECK_OK(VipCloseNic(e.nic));
}

/*
 * ARMCI, MP_Lite and Madeleine find a host by name alone, and tell its processes apart by binary
 * discriminators. MPICH.NT leaves its own host bytes unset, and ARMCI uses addresses after
 * VipNSShutdown.
 */
CASE(discriminator_alone_picks_the_process)
{
    Peer peers[COUNT(keys)];
    for (rank = 0; rank < COUNT(keys); rank++)
        peers[rank] = start_peer(answer_with_rank);
    Endpoint e = open_endpoint();
    Address local = garbage(), remote;
    local.net.HostAddressLen = 6;
    set_discriminator(&local, "twelve bytes", 12);
    CHECK_OK(VipNSInit(e.nic, NULL));
    CHECK_OK(VipNSGetHostByName(e.nic, "localhost", &remote.net, 0));
    CHECK_OK(VipNSShutdown(e.nic));
    for (rank = COUNT(keys) - 1; rank >= 0; rank--) {
        VIP_VI_HANDLE vi = create_vi(&e);
        set_discriminator(&remote, keys[rank].bytes, keys[rank].len);
        post_receive(&e, vi, sizeof(int));
        request(vi, &local, &remote);
        CHECK_EQ(received_number(vi), rank);
        JOIN(peers[rank]);
    }
}

/* SQL Server names a Windows hosts file, and MPICH.NT repeats the call with no shutdown. */
CASE(name_service_takes_null_repeats_and_a_windows_path)
{
    Endpoint e = open_endpoint();
    Address address;
    CHECK_EQ(VipNSGetHostByName(e.nic, "localhost", &address.net, 0), VIP_ERROR_NAMESERVICE);
    CHECK_CONTAINS(VipxLastErrorText(), "VipNSInit");
    CHECK_OK(VipNSInit(e.nic, NULL));
    CHECK_OK(VipNSInit(e.nic, NULL));
    CHECK_OK(VipNSInit(e.nic, "C:\\WINNT\\system32\\drivers\\etc\\vihosts"));
    CHECK_OK(VipNSGetHostByName(e.nic, "localhost", &address.net, 0));
}

static void ask_twice_as_rank_three(void)
{
    Endpoint e = open_endpoint();
    Address local = address_on(e.nic, "\3\0\0\0", 4), remote = named(e.nic, "server");
    request(create_vi(&e), &local, &remote);
    request(create_vi(&e), &local, &remote);
    hear(parent);
}

/*
 * MP_Lite leaves room only for the discriminator that it expects. Madeleine passes the buffer
 * zeroed, and reads the caller's rank from it.
 */
CASE(wait_writes_exactly_the_callers_address)
{
    Peer peer = start_peer(ask_twice_as_rank_three);
    Endpoint e = open_endpoint();
    Address local = named(e.nic, "server"), expected = address_on(e.nic, "\3\0\0\0", 4);
    for (int is_zeroed = 0; is_zeroed < 2; is_zeroed++) {
        Address remote = garbage();
        VIP_VI_ATTRIBUTES attributes;
        VIP_CONN_HANDLE conn;
        if (is_zeroed)
            memset(&remote, 0, 14);
        CHECK_OK(VipConnectWait(e.nic, &local.net, PATIENCE_MS, &remote.net, &attributes, &conn));
        CHECK_EQ(memcmp(&remote, &expected, 14), 0);
        CHECK(is_garbage_from(&remote, 14));
        CHECK_OK(VipConnectAccept(conn, create_vi(&e)));
    }
    tell(peer, 0);
    JOIN(peer);
}
