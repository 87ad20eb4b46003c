/* Short forms of the VIPL calls: addresses, a NIC with memory, connections and descriptors. */
#ifndef ENDPOINT_H
#define ENDPOINT_H

#include "peer.h"

/* Addresses */

typedef union {
    VIP_NET_ADDRESS net;
    VIP_UINT8 bytes[128];
} Address;

static inline VIP_UINT8 *host_of(Address *address)
{
    return address->bytes + offsetof(VIP_NET_ADDRESS, HostAddress);
}

static inline VIP_UINT8 *discriminator_of(Address *address)
{
    return host_of(address) + address->net.HostAddressLen;
}

static inline void set_discriminator(Address *address, const void *bytes, size_t len)
{
    address->net.DiscriminatorLen = len;
    memcpy(discriminator_of(address), bytes, len);
}

static inline Address address_on(VIP_NIC_HANDLE nic, const void *discriminator, size_t len)
{
    VIP_NIC_ATTRIBUTES attributes;
    Address address = {.bytes = {0}};
    CHECK_OK(VipQueryNic(nic, &attributes));
    address.net.HostAddressLen = attributes.NicAddressLen;
    memcpy(host_of(&address), attributes.LocalNicAddress, attributes.NicAddressLen);
    set_discriminator(&address, discriminator, len);
    return address;
}

static inline Address named(VIP_NIC_HANDLE nic, const char *name)
{
    return address_on(nic, name, strlen(name));
}

/* Endpoints */

enum { ARENA_BYTES = 8 << 20, TRANSFER_BYTES = 1 << 20 };

typedef struct {
    VIP_NIC_HANDLE nic;
    VIP_PROTECTION_HANDLE tag;
    VIP_MEM_HANDLE memory; /* covers the arena, and allows RDMA writes */
    char *arena;
    size_t used;
} Endpoint;

static inline VIP_MEM_HANDLE register_range(Endpoint *e, const void *start, size_t len, int writable)
{
    VIP_MEM_ATTRIBUTES attributes = {e->tag, writable, VIP_FALSE};
    VIP_MEM_HANDLE memory;
    CHECK_OK(VipRegisterMem(e->nic, (void *)start, len, &attributes, &memory));
    return memory;
}

static inline char *map_pages(size_t len)
{
    char *pages = mmap(NULL, len, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    CHECK(pages != MAP_FAILED);
    return pages;
}

static inline Endpoint open_device(const char *device)
{
    Endpoint e = {.arena = map_pages(ARENA_BYTES)};
    CHECK_OK(VipOpenNic(device, &e.nic));
    CHECK_OK(VipCreatePtag(e.nic, &e.tag));
    e.memory = register_range(&e, e.arena, ARENA_BYTES, VIP_TRUE);
    return e;
}

static inline Endpoint open_endpoint(void)
{
    return open_device("nic0");
}

/* Zeroed arena memory, aligned for a descriptor. */
static inline void *take(Endpoint *e, size_t len)
{
    size_t room = (len + 63) & ~(size_t)63;
    size_t start = __atomic_fetch_add(&e->used, room, __ATOMIC_RELAXED);
    CHECK(start + room <= ARENA_BYTES);
    return e->arena + start;
}

static inline VIP_VI_HANDLE create_vi_on(Endpoint *e, int level, VIP_CQ_HANDLE send_cq,
                                         VIP_CQ_HANDLE recv_cq)
{
    VIP_VI_ATTRIBUTES attributes = {level, TRANSFER_BYTES, 0, e->tag, VIP_TRUE, VIP_FALSE};
    VIP_VI_HANDLE vi;
    CHECK_OK(VipCreateVi(e->nic, &attributes, send_cq, recv_cq, &vi));
    return vi;
}

static inline VIP_VI_HANDLE create_vi(Endpoint *e)
{
    return create_vi_on(e, VIP_SERVICE_RELIABLE_DELIVERY, NULL, NULL);
}

static inline VIP_VI_STATE state_of(VIP_VI_HANDLE vi)
{
    VIP_VI_STATE state;
    VIP_VI_ATTRIBUTES attributes;
    VIP_BOOLEAN send_empty, recv_empty;
    CHECK_OK(VipQueryVi(vi, &state, &attributes, &send_empty, &recv_empty));
    return state;
}

/* Connections */

static inline void accept_on(Endpoint *e, VIP_VI_HANDLE vi, const char *name)
{
    Address local = named(e->nic, name), remote;
    VIP_VI_ATTRIBUTES attributes;
    VIP_CONN_HANDLE conn;
    CHECK_OK(VipConnectWait(e->nic, &local.net, PATIENCE_MS, &remote.net, &attributes, &conn));
    CHECK_OK(VipConnectAccept(conn, vi));
}

/* Asks again on VIP_NO_MATCH alone, as the old programs do. */
static inline void request(VIP_VI_HANDLE vi, Address *local, Address *remote)
{
    VIP_VI_ATTRIBUTES attributes;
    VIP_RETURN result;
    AWAIT((result = VipConnectRequest(vi, &local->net, &remote->net, PATIENCE_MS, &attributes))
          != VIP_NO_MATCH);
    CHECK_OK(result);
}

static inline void connect_to(Endpoint *e, VIP_VI_HANDLE vi, const char *name)
{
    Address local = named(e->nic, "client"), remote = named(e->nic, name);
    request(vi, &local, &remote);
}

/* Descriptors */

static inline VIP_DESCRIPTOR *message(Endpoint *e, const void *buffer, size_t len)
{
    VIP_DESCRIPTOR *d = memset(take(e, sizeof *d), 0, sizeof *d);
    d->CS.SegCount = 1;
    d->CS.Length = len;
    d->DS[0].Local = (VIP_DATA_SEGMENT){{.Address = (void *)buffer}, e->memory, len};
    return d;
}

static inline VIP_DESCRIPTOR *rdma_write(Endpoint *e, const void *buffer, size_t len,
                                         VIP_ADDRESS_SEGMENT target)
{
    VIP_DESCRIPTOR *d = message(e, buffer, len);
    d->CS.Control = VIP_CONTROL_OP_RDMAWRITE;
    d->CS.SegCount = 2;
    d->DS[1] = d->DS[0];
    d->DS[0].Remote = target;
    return d;
}

static inline void tell_target(Peer peer, void *address, VIP_MEM_HANDLE memory)
{
    tell(peer, (uintptr_t)address);
    tell(peer, memory);
}

static inline VIP_ADDRESS_SEGMENT hear_target(Peer peer)
{
    VIP_ADDRESS_SEGMENT target = {.Data.AddressBits = hear(peer)};
    target.Handle = hear(peer);
    return target;
}

static inline void *data_of(VIP_DESCRIPTOR *d)
{
    return d->DS[0].Local.Data.Address;
}

static inline VIP_DESCRIPTOR *post_receive(Endpoint *e, VIP_VI_HANDLE vi, size_t len)
{
    VIP_DESCRIPTOR *d = message(e, take(e, len), len);
    CHECK_OK(VipPostRecv(vi, d, e->memory));
    return d;
}

static inline VIP_DESCRIPTOR *post_number(Endpoint *e, VIP_VI_HANDLE vi, int number)
{
    VIP_DESCRIPTOR *d = message(e, take(e, sizeof number), sizeof number);
    *(int *)data_of(d) = number;
    CHECK_OK(VipPostSend(vi, d, e->memory));
    return d;
}

static inline VIP_DESCRIPTOR *sent(VIP_VI_HANDLE vi)
{
    VIP_DESCRIPTOR *d = NULL;
    VIP_RETURN result = VipSendWait(vi, PATIENCE_MS, &d);
    if (result != VIP_SUCCESS)
        FAIL("a send gave %s, status %#x", VipxReturnText(result), d ? d->CS.Status : 0);
    return d;
}

static inline VIP_DESCRIPTOR *received(VIP_VI_HANDLE vi)
{
    VIP_DESCRIPTOR *d = NULL;
    VIP_RETURN result = VipRecvWait(vi, PATIENCE_MS, &d);
    if (result != VIP_SUCCESS)
        FAIL("a receive gave %s, status %#x", VipxReturnText(result), d ? d->CS.Status : 0);
    return d;
}

static inline void transmit(Endpoint *e, VIP_VI_HANDLE vi, VIP_DESCRIPTOR *d)
{
    CHECK_OK(VipPostSend(vi, d, e->memory));
    CHECK(sent(vi) == d);
}

static inline void send_number(Endpoint *e, VIP_VI_HANDLE vi, int number)
{
    VIP_DESCRIPTOR *d = post_number(e, vi, number);
    CHECK(sent(vi) == d);
}

static inline int received_number(VIP_VI_HANDLE vi)
{
    VIP_DESCRIPTOR *d = received(vi);
    CHECK_EQ(d->CS.Length, sizeof(int));
    return *(int *)data_of(d);
}

/* A pattern whose period, 251, divides no buffer or chunk size. */
static inline void fill(void *buffer, size_t len, unsigned seed)
{
    for (size_t i = 0; i < len; i++)
        ((unsigned char *)buffer)[i] = 1 + (seed + i) % 251;
}

static inline int is_filled(const void *buffer, size_t len, unsigned seed)
{
    for (size_t i = 0; i < len; i++)
        if (((const unsigned char *)buffer)[i] != 1 + (seed + i) % 251)
            return 0;
    return 1;
}

/* Errors that reach the handler */

/* A bit for each VIP_ERROR_CODE that has been reported. */
static _Atomic unsigned reported_errors __attribute__((unused));

static inline void record_error(VIP_PVOID context, VIP_ERROR_DESCRIPTOR *error)
{
    (void)context;
    reported_errors |= 1u << error->ErrorCode;
}

#endif
