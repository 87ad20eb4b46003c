/* Uses the header as old C and C++ programs do, and holds the sizes that they count on. */
#include "vipl.h"

struct packet {
    VIP_DESCRIPTOR descriptor;
    char data[64];
} packets[2];

struct peer {
    VIP_NET_ADDRESS address;
    char more[34];
} peer;

VIP_DESCRIPTOR by_position = {{{0}, 0, 1, 0, 0, 7, 100, 0}, {{{{0}, 9, 100}}}};

volatile int six = 6;

/* g++ gets this loop right, but warns of it. */
#ifdef __cplusplus
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Warray-bounds"
#endif
static void fill(VIP_NET_ADDRESS *address, int len)
{
    int i;
    for (i = 0; i < len; i++)
        address->HostAddress[i] = (VIP_UINT8)(i + 1);
}

#ifdef __cplusplus
#pragma GCC diagnostic pop
#endif

int main(void)
{
    VIP_DESCRIPTOR *d = &packets[1].descriptor;
    d->CS.SegCount = 2;
    d->DS[0].Remote.Handle = 3;
    d->DS[1].Local.Length = 4;
    packets[0] = packets[1];
    d = &packets[0].descriptor;
    if (d->Control.SegCount != 2 || d->Data[0].Handle != 3 || d->Data[1].Length != 4)
        return 1;
    if (sizeof(VIP_DESCRIPTOR) != 64 || sizeof(VIP_NET_ADDRESS) != 6)
        return 2;
    if (by_position.CS.ImmediateData != 7 || by_position.DS[0].Local.Length != 100)
        return 5;
    fill(&peer.address, six);
    /* The call shows C linkage, and makes the compiler store the bytes. */
    if (VipCloseNic(&peer) != VIP_INVALID_PARAMETER)
        return 3;
    return peer.more[3] == 6 ? 0 : 4;
}
