/* One thread serves many clients through one completion queue. It squares their numbers. */
#include "common.h"

enum { CLIENTS = 8, REQUESTS = 100 };

static void client(void)
{
    VIP_VI_HANDLE vi = connect_to("squares");
    long sum = 0;
    for (long number = 1; number <= REQUESTS; number++) {
        send_number(vi, number);
        sum += receive_number(vi);
    }
    printf("client: the squares add up to %ld\n", sum);
    send_number(vi, 0); /* goodbye */
}

int main(void)
{
    VIP_CQ_HANDLE cq;
    int answers = 0;
    start_clients(CLIENTS, client);
    open_nic();
    CHECK(VipCreateCQ(nic, CLIENTS, &cq));

    /* Each client has one message, which is a receive and a send by turns. */
    for (int i = 0; i < CLIENTS; i++) {
        VIP_VI_HANDLE vi = create_vi(cq, cq);
        CHECK(VipPostRecv(vi, describe(&pool[i]), pool_memory));
        accept_on(vi, "squares");
    }

    for (int left = CLIENTS; left > 0;) {
        VIP_VI_HANDLE vi;
        VIP_BOOLEAN is_receive;
        VIP_DESCRIPTOR *d;
        /* An entry names a VI and a queue. The descriptor is then taken from that queue. */
        CHECK(VipCQWait(cq, TIMEOUT_MS, &vi, &is_receive));
        VIP_RETURN result = is_receive ? VipRecvDone(vi, &d) : VipSendDone(vi, &d);
        if (result != VIP_SUCCESS || number_of(d) == 0) {
            /* A client that dies shows up as a flushed descriptor. */
            destroy_vi(vi);
            left--;
        } else if (is_receive) {
            ((Message *)d)->number *= number_of(d);
            CHECK(VipPostSend(vi, d, pool_memory));
            answers++;
        } else {
            CHECK(VipPostRecv(vi, d, pool_memory));
        }
    }
    printf("server: %d answers to %d clients\n", answers, CLIENTS);
    CHECK(VipDestroyCQ(cq));
    return finish();
}
