/* A client reads and writes the server's memory, while the server posts nothing for that. */
#include "common.h"

#include <ctype.h>

static char text[64];

static void rdma(VIP_VI_HANDLE vi, int operation, VIP_ADDRESS_SEGMENT remote, VIP_MEM_HANDLE local)
{
    VIP_DESCRIPTOR *d = &pool[0].descriptor;
    /* The first segment says where in the peer, and counts in SegCount. */
    d->CS = (VIP_CONTROL_SEGMENT){.Control = operation, .SegCount = 2, .Length = sizeof text};
    d->DS[0].Remote = remote;
    d->DS[1].Local = (VIP_DATA_SEGMENT){.Data.Address = text, .Handle = local, .Length = sizeof text};
    CHECK(VipPostSend(vi, d, pool_memory));
    CHECK(VipSendWait(vi, TIMEOUT_MS, &d));
}

static void client(void)
{
    VIP_MEM_ATTRIBUTES private = {.Ptag = tag};
    VIP_MEM_HANDLE local;
    VIP_ADDRESS_SEGMENT remote = {0};
    CHECK(VipRegisterMem(nic, text, sizeof text, &private, &local));
    VIP_VI_HANDLE vi = connect_to("rdma");
    remote.Data.AddressBits = receive_number(vi);
    remote.Handle = receive_number(vi);

    rdma(vi, VIP_CONTROL_OP_RDMAREAD, remote, local);
    printf("client: read \"%s\"\n", text);
    for (char *c = text; *c; c++)
        *c = toupper(*c);
    rdma(vi, VIP_CONTROL_OP_RDMAWRITE, remote, local);
    /* A send never passes a write, so its arrival says that the data is there. */
    send_number(vi, 0);
}

int main(void)
{
    VIP_MEM_HANDLE exposed;
    start_clients(1, client);
    open_nic();
    strcpy(text, "remote direct memory access");

    /* Both the region and the VI must allow each operation. */
    VIP_MEM_ATTRIBUTES open = {.Ptag = tag, .EnableRdmaWrite = VIP_TRUE, .EnableRdmaRead = VIP_TRUE};
    CHECK(VipRegisterMem(nic, text, sizeof text, &open, &exposed));
    attributes.EnableRdmaWrite = attributes.EnableRdmaRead = VIP_TRUE;
    VIP_VI_HANDLE vi = create_vi(NULL, NULL);
    accept_on(vi, "rdma");

    send_number(vi, (long)text);
    send_number(vi, exposed);
    receive_number(vi);
    /* From here on, the client cannot touch the text. */
    CHECK(VipDeregisterMem(nic, text, exposed));
    printf("server: now holds \"%s\"\n", text);
    return finish();
}
