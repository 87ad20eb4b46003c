/* The levels, sizes and limits that old programs ask for. */
#include "../support/c/cases.h"

static VIP_NIC_ATTRIBUTES limits_of(Endpoint *e)
{
    VIP_NIC_ATTRIBUTES limits;
    CHECK_OK(VipQueryNic(e->nic, &limits));
    return limits;
}

static void write_then_send(Side *s)
{
    char *buffer = take(&s->e, 65472);
    fill(buffer, 65472, 1);
    link_up(s);
    transmit(&s->e, s->vi, rdma_write(&s->e, buffer, 65472, hear_target(s->peer)));
    send_number(&s->e, s->vi, 7);
}

static void check_level(void)
{
    Side s = start_pair(write_then_send);
    char *buffer = take(&s.e, 65472);
    CHECK(limits_of(&s.e).ReliabilityLevelSupport & pair_level);
    post_receive(&s.e, s.vi, sizeof(int));
    link_up(&s);
    tell_target(s.peer, buffer, s.e.memory);
    CHECK_EQ(received_number(s.vi), 7);
    CHECK(is_filled(buffer, 65472, 1));
    finish_pair(&s);
}

/* ARMCI demands Reliable Delivery and Madeleine Unreliable. MP_Lite takes the highest on offer. */
CASE(each_level_with_rdma_write)
{
    for (pair_level = 1; pair_level <= 4; pair_level *= 2)
        JOIN(start_peer(check_level));
}

static VIP_RETURN create_sized(Endpoint *e, VIP_ULONG size, VIP_VI_HANDLE *vi)
{
    VIP_VI_ATTRIBUTES attributes = {VIP_SERVICE_RELIABLE_RECEPTION, size, 0, e->tag, 1, 0};
    return VipCreateVi(e->nic, &attributes, NULL, NULL, vi);
}

static VIP_DESCRIPTOR *prepare_largest(Side *s)
{
    int size = limits_of(&s->e).MaxTransferSize;
    VIP_DESCRIPTOR *d = message(&s->e, map_pages(size), size);
    CHECK(size >= 1 << 20);
    CHECK_OK(create_sized(&s->e, size, &s->vi));
    d->DS[0].Local.Handle = register_range(&s->e, data_of(d), size, VIP_FALSE);
    return d;
}

static void send_largest(Side *s)
{
    VIP_DESCRIPTOR *d = prepare_largest(s);
    fill(data_of(d), d->CS.Length, 2);
    link_up(s);
    transmit(&s->e, s->vi, d);
}

/* ARMCI copies the NIC's MaxTransferSize, and MP_Lite fails on large messages if it is small. */
CASE(the_advertised_size_can_be_sent)
{
    Side s = start_pair(send_largest);
    VIP_DESCRIPTOR *d = prepare_largest(&s);
    CHECK_OK(VipPostRecv(s.vi, d, s.e.memory));
    link_up(&s);
    CHECK_EQ(received(s.vi)->CS.Length, limits_of(&s.e).MaxTransferSize);
    CHECK(is_filled(data_of(d), d->CS.Length, 2));
    finish_pair(&s);
}

/* Madeleine, SQL Server and MPICH.NT ask for sizes of their own, or derive one from NativeMTU. */
CASE(any_size_up_to_the_limit)
{
    Endpoint e = open_endpoint();
    VIP_NIC_ATTRIBUTES limits = limits_of(&e);
    const VIP_ULONG sizes[] = {32000, 32768, 65536, limits.NativeMTU, limits.NativeMTU - 24};
    VIP_VI_HANDLE vi;
    CHECK(limits.NativeMTU >= 32768);
    for (int i = 0; i < COUNT(sizes); i++)
        CHECK_OK(create_sized(&e, sizes[i], &vi));
    CHECK_EQ(create_sized(&e, limits.MaxTransferSize + 1, &vi), VIP_INVALID_MTU);
}

/* MP_Lite keeps the limits in an int, and programs make CQs of 1 to 8,184 entries. */
CASE(limits_survive_an_int)
{
    Endpoint e = open_endpoint();
    VIP_NIC_ATTRIBUTES n = limits_of(&e);
    const int limits[] = {n.MaxRegisterBytes, n.MaxRegisterRegions, n.MaxRegisterBlockBytes, n.MaxVI,
                          n.MaxDescriptorsPerQueue, n.MaxCQ, n.MaxCQEntries, n.MaxPtags};
    const int entries[] = {1, 1024, 8184, 8192};
    VIP_CQ_HANDLE cq;
    for (int i = 0; i < COUNT(limits); i++)
        CHECK(limits[i] >= 1024);
    for (int i = 0; i < COUNT(entries); i++)
        CHECK_OK(VipCreateCQ(e.nic, entries[i], &cq));
}

static void fill_send_queue(Side *s)
{
    int depth = limits_of(&s->e).MaxDescriptorsPerQueue;
    link_up(s);
    for (int i = 0; i < depth; i++)
        post_number(&s->e, s->vi, i);
    for (int i = 0; i < depth; i++)
        CHECK_EQ(*(int *)data_of(sent(s->vi)), i);
}

/* Iometer derives its queue depth from MaxDescriptorsPerQueue. */
CASE(queues_reach_the_advertised_depth)
{
    Side s = start_pair(fill_send_queue);
    int depth = limits_of(&s.e).MaxDescriptorsPerQueue;
    for (int i = 0; i < depth; i++)
        post_receive(&s.e, s.vi, sizeof(int));
    link_up(&s);
    for (int i = 0; i < depth; i++)
        CHECK_EQ(received_number(s.vi), i);
    finish_pair(&s);
}

/* Iometer compares a boolean with exactly 1. */
CASE(booleans_come_out_as_0_or_1)
{
    Endpoint e = open_endpoint();
    VIP_VI_ATTRIBUTES attributes = {VIP_SERVICE_RELIABLE_DELIVERY, 32768, 0, e.tag, -1, 0};
    VIP_MEM_ATTRIBUTES rights;
    VIP_BOOLEAN send_empty = -1, recv_empty = -1;
    VIP_VI_STATE state;
    VIP_VI_HANDLE vi;
    CHECK_OK(VipCreateVi(e.nic, &attributes, NULL, NULL, &vi));
    post_receive(&e, vi, 4);
    CHECK_OK(VipQueryVi(vi, &state, &attributes, &send_empty, &recv_empty));
    CHECK(attributes.EnableRdmaWrite == 1 && send_empty == 1 && recv_empty == 0);
    CHECK_OK(VipQueryMem(e.nic, e.arena, register_range(&e, e.arena, 64, 0x100), &rights));
    CHECK(rights.EnableRdmaWrite == 1 && rights.EnableRdmaRead == 0);
    CHECK_EQ(limits_of(&e).ThreadSafe, 1);
}
