/*
 * Two processes bounce a number back and forth. This uses only standard VIPL.
 *
 *     cc pingpong.c -o pingpong $(pkg-config --cflags --libs vipl)
 *     ./pingpong &            the server
 *     ./pingpong localhost    the client, given the server's host
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <vipl.h>

enum { ROUNDS = 1000, TIMEOUT_MS = 30000 };

#define CHECK(call)                                            \
    do {                                                       \
        VIP_RETURN code_ = (call);                             \
        if (code_ != VIP_SUCCESS) {                            \
            fprintf(stderr, "%s gave %d\n", #call, code_);     \
            exit(1);                                           \
        }                                                      \
    } while (0)

/* An address is a host, and then a discriminator that picks a process there. */
typedef union {
    VIP_NET_ADDRESS net;
    char room[128];
} Address;

/* Descriptors and buffers must lie in registered memory. */
static struct {
    _Alignas(VIP_DESCRIPTOR_ALIGNMENT) VIP_DESCRIPTOR send, recv;
    int out, in;
} pool;

static VIP_NIC_HANDLE nic;
static VIP_MEM_HANDLE memory;
static VIP_VI_HANDLE vi;

static void describe(VIP_DESCRIPTOR *d, int *buffer)
{
    d->CS.Control = VIP_CONTROL_OP_SENDRECV;
    d->CS.SegCount = 1;
    d->CS.Length = sizeof *buffer;
    d->DS[0].Local.Data.Address = buffer;
    d->DS[0].Local.Handle = memory;
    d->DS[0].Local.Length = sizeof *buffer;
}

static void send_number(int number)
{
    VIP_DESCRIPTOR *done;
    pool.out = number;
    CHECK(VipPostSend(vi, &pool.send, memory));
    CHECK(VipSendWait(vi, TIMEOUT_MS, &done));
}

static int receive_number(void)
{
    VIP_DESCRIPTOR *done;
    CHECK(VipRecvWait(vi, TIMEOUT_MS, &done));
    int number = pool.in;
    /* The next receive is posted before the peer is given a reason to send. */
    CHECK(VipPostRecv(vi, done, memory));
    return number;
}

static void make_address(Address *address, char *host, const char *discriminator)
{
    CHECK(VipNSGetHostByName(nic, host, &address->net, 0));
    address->net.DiscriminatorLen = strlen(discriminator);
    memcpy(address->net.HostAddress + address->net.HostAddressLen, discriminator,
           address->net.DiscriminatorLen);
}

static void server(void)
{
    Address local, remote;
    VIP_VI_ATTRIBUTES theirs;
    VIP_CONN_HANDLE request;
    make_address(&local, "localhost", "pingpong");
    CHECK(VipConnectWait(nic, &local.net, VIP_INFINITE, &remote.net, &theirs, &request));
    CHECK(VipConnectAccept(request, vi));
    for (int round = 0; round < ROUNDS; round++)
        send_number(receive_number() + 1);
    printf("server: answered %d messages\n", ROUNDS);
}

static void client(char *host)
{
    Address local, remote;
    VIP_VI_ATTRIBUTES theirs;
    VIP_RETURN connected = VIP_NO_MATCH;
    int number = 0;
    make_address(&local, "localhost", "client");
    make_address(&remote, host, "pingpong");
    /* The server may not be waiting yet. Each try lasts a second. */
    for (int tries = 0; tries < 30 && connected == VIP_NO_MATCH; tries++)
        connected = VipConnectRequest(vi, &local.net, &remote.net, TIMEOUT_MS, &theirs);
    CHECK(connected);
    for (int round = 0; round < ROUNDS; round++) {
        send_number(number);
        number = receive_number();
    }
    printf("client: the number came back as %d\n", number);
}

int main(int argc, char **argv)
{
    VIP_PROTECTION_HANDLE tag;
    CHECK(VipOpenNic("nic0", &nic));
    CHECK(VipNSInit(nic, NULL));
    CHECK(VipCreatePtag(nic, &tag));
    VIP_MEM_ATTRIBUTES region = {.Ptag = tag};
    CHECK(VipRegisterMem(nic, &pool, sizeof pool, &region, &memory));
    VIP_VI_ATTRIBUTES attributes = {
        .ReliabilityLevel = VIP_SERVICE_RELIABLE_DELIVERY, .MaxTransferSize = 32768, .Ptag = tag};
    CHECK(VipCreateVi(nic, &attributes, NULL, NULL, &vi));
    describe(&pool.send, &pool.out);
    describe(&pool.recv, &pool.in);
    CHECK(VipPostRecv(vi, &pool.recv, memory));

    if (argc > 1)
        client(argv[1]);
    else
        server();

    CHECK(VipDisconnect(vi));
    /* This releases all that was made through the handle. */
    CHECK(VipCloseNic(nic));
    return 0;
}
