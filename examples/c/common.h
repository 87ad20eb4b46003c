/*
 * The set-up that pingpong.c spells out, for the other examples. Each of those starts its own
 * peers, and is built like this:
 *
 *     cc NAME.c -o NAME $(pkg-config --cflags --libs vipl)
 */
#ifndef COMMON_H
#define COMMON_H

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>
#include <vipl_ext.h>

enum { TIMEOUT_MS = 30000, POOL_SIZE = 64 };

#define CHECK(call) check(call, #call)

static inline void check(VIP_RETURN code, const char *call)
{
    if (code != VIP_SUCCESS) {
        fprintf(stderr, "%s\n    gave %s\n    last error: %s\n", call, VipxReturnText(code),
                VipxLastErrorText());
        exit(1);
    }
}

/* The descriptor comes first, so a pointer to it is also a pointer to the message. */
typedef struct {
    _Alignas(VIP_DESCRIPTOR_ALIGNMENT) VIP_DESCRIPTOR descriptor;
    long number;
} Message;

typedef union {
    VIP_NET_ADDRESS net;
    char room[128];
} Address;

static VIP_NIC_HANDLE nic;
static VIP_PROTECTION_HANDLE tag;
static Message pool[POOL_SIZE];
static VIP_MEM_HANDLE pool_memory;

/* With VIP_SERVICE_DFC, a message that finds no receive waits for one. */
static VIP_VI_ATTRIBUTES attributes = {
    .ReliabilityLevel = VIP_SERVICE_RELIABLE_DELIVERY | VIP_SERVICE_DFC,
    .MaxTransferSize = 1 << 20};

static inline void open_nic(void)
{
    CHECK(VipOpenNic("nic0", &nic));
    CHECK(VipCreatePtag(nic, &tag));
    VIP_MEM_ATTRIBUTES region = {.Ptag = tag};
    CHECK(VipRegisterMem(nic, pool, sizeof pool, &region, &pool_memory));
    attributes.Ptag = tag;
}

/* Makes a message of the pool ready to send or receive its number. */
static inline VIP_DESCRIPTOR *describe(Message *message)
{
    VIP_DESCRIPTOR *d = &message->descriptor;
    d->CS = (VIP_CONTROL_SEGMENT){.SegCount = 1, .Length = sizeof message->number};
    d->DS[0].Local = (VIP_DATA_SEGMENT){
        .Data.Address = &message->number, .Handle = pool_memory, .Length = d->CS.Length};
    return d;
}

static inline long number_of(VIP_DESCRIPTOR *d)
{
    return ((Message *)d)->number;
}

/* These two block, and use the last message of the pool. */

static inline void send_number(VIP_VI_HANDLE vi, long number)
{
    VIP_DESCRIPTOR *d = describe(&pool[POOL_SIZE - 1]);
    pool[POOL_SIZE - 1].number = number;
    CHECK(VipPostSend(vi, d, pool_memory));
    CHECK(VipSendWait(vi, TIMEOUT_MS, &d));
}

static inline long receive_number(VIP_VI_HANDLE vi)
{
    VIP_DESCRIPTOR *d = describe(&pool[POOL_SIZE - 1]);
    CHECK(VipPostRecv(vi, d, pool_memory));
    CHECK(VipRecvWait(vi, TIMEOUT_MS, &d));
    return number_of(d);
}

static inline Address on_this_host(const char *discriminator)
{
    VIP_NIC_ATTRIBUTES own;
    Address address;
    CHECK(VipQueryNic(nic, &own));
    address.net.HostAddressLen = own.NicAddressLen;
    address.net.DiscriminatorLen = strlen(discriminator);
    memcpy(address.net.HostAddress, own.LocalNicAddress, own.NicAddressLen);
    memcpy(address.net.HostAddress + own.NicAddressLen, discriminator, strlen(discriminator));
    return address;
}

static inline VIP_VI_HANDLE create_vi(VIP_CQ_HANDLE send_cq, VIP_CQ_HANDLE recv_cq)
{
    VIP_VI_HANDLE vi;
    CHECK(VipCreateVi(nic, &attributes, send_cq, recv_cq, &vi));
    return vi;
}

static inline void accept_on(VIP_VI_HANDLE vi, const char *discriminator)
{
    Address local = on_this_host(discriminator), remote;
    VIP_VI_ATTRIBUTES theirs;
    VIP_CONN_HANDLE request;
    CHECK(VipConnectWait(nic, &local.net, TIMEOUT_MS, &remote.net, &theirs, &request));
    CHECK(VipConnectAccept(request, vi));
}

static inline VIP_VI_HANDLE connect_to(const char *discriminator)
{
    Address local = on_this_host("client"), remote = on_this_host(discriminator);
    VIP_VI_HANDLE vi = create_vi(NULL, NULL);
    VIP_VI_ATTRIBUTES theirs;
    VIP_RETURN connected = VIP_NO_MATCH;
    /* The server may not be waiting yet. Each try lasts a second. */
    for (int tries = 0; tries < 30 && connected == VIP_NO_MATCH; tries++)
        connected = VipConnectRequest(vi, &local.net, &remote.net, TIMEOUT_MS, &theirs);
    CHECK(connected);
    return vi;
}

/* A VI can be destroyed once it is idle and its queues are empty. */
static inline void destroy_vi(VIP_VI_HANDLE vi)
{
    VIP_DESCRIPTOR *d;
    CHECK(VipDisconnect(vi));
    do
        VipSendDone(vi, &d);
    while (d);
    do
        VipRecvDone(vi, &d);
    while (d);
    CHECK(VipDestroyVi(vi));
}

/* Runs `client` in that many processes, each with a NIC handle of its own. */
static inline void start_clients(int count, void (*client)(void))
{
    while (count-- > 0) {
        if (fork() == 0) {
            open_nic();
            client();
            CHECK(VipCloseNic(nic));
            exit(0);
        }
    }
}

/* Closes the NIC and waits for the clients. The result is the exit status for main. */
static inline int finish(void)
{
    int failed = 0;
    CHECK(VipCloseNic(nic));
    for (int status; wait(&status) > 0;)
        failed |= status != 0;
    return failed;
}

#endif
