/* Many VIs draw on one shared receive queue, so the server needs fewer buffers than it has clients. */
#include "common.h"

enum { CLIENTS = 16, NUMBERS = 100, BUFFERS = 4 };

static void client(void)
{
    VIP_VI_HANDLE vi = connect_to("shared");
    for (long number = 1; number <= NUMBERS; number++)
        send_number(vi, number);
    /* Stay until the server has it all. */
    receive_number(vi);
}

int main(void)
{
    VIPX_SRQ_HANDLE srq;
    VIP_CQ_HANDLE cq;
    VIP_VI_HANDLE vis[CLIENTS];
    VIP_DESCRIPTOR *d;
    long sum = 0;
    int buffers = 0;
    start_clients(CLIENTS, client);
    open_nic();
    CHECK(VipCreateCQ(nic, BUFFERS, &cq));
    CHECK(VipxCreateSrq(nic, tag, &srq));
    for (int i = 0; i < BUFFERS; i++)
        CHECK(VipxPostSrqRecv(srq, describe(&pool[i]), pool_memory));
    for (int i = 0; i < CLIENTS; i++) {
        CHECK(VipxCreateViWithSrq(nic, &attributes, NULL, cq, srq, &vis[i]));
        accept_on(vis[i], "shared");
    }

    for (int i = 0; i < CLIENTS * NUMBERS; i++) {
        VIP_VI_HANDLE vi;
        VIP_BOOLEAN is_receive;
        /* A receive completes on the VI that drew it, and goes back to the shared queue. */
        CHECK(VipCQWait(cq, TIMEOUT_MS, &vi, &is_receive));
        CHECK(VipRecvDone(vi, &d));
        sum += number_of(d);
        CHECK(VipxPostSrqRecv(srq, d, pool_memory));
    }

    for (int i = 0; i < CLIENTS; i++) {
        send_number(vis[i], 0);
        destroy_vi(vis[i]);
    }
    while (VipxSrqReclaim(srq, &d) == VIP_SUCCESS)
        buffers++;
    CHECK(VipxDestroySrq(srq));
    printf("server: the numbers of %d clients add up to %ld, in %d buffers\n", CLIENTS, sum, buffers);
    return finish();
}
