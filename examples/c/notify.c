/* Handlers take the messages and hear of the peer's end. Then all is torn down, children first. */
#include "common.h"

#include <semaphore.h>

enum { NUMBERS = 100, RECEIVES = 4 };

typedef struct {
    long sum;
    sem_t ended;
} Session;

static void client(void)
{
    VIP_VI_HANDLE vi = connect_to("notify");
    for (long number = 1; number <= NUMBERS; number++)
        send_number(vi, number);
    receive_number(vi);
    CHECK(VipDisconnect(vi));
}

/* Handlers run on the library's threads, and may call it. */
static void on_receive(VIP_PVOID context, VIP_NIC_HANDLE unused, VIP_VI_HANDLE vi, VIP_DESCRIPTOR *d)
{
    Session *session = context;
    long number = number_of(d);
    (void)unused;
    if (d->CS.Status & VIP_STATUS_ERROR_MASK)
        return; /* flushed: the connection has ended */
    session->sum += number;
    CHECK(VipPostRecv(vi, d, pool_memory));
    /* Each Notify call brings one completion, so ask again. */
    if (number < NUMBERS)
        CHECK(VipRecvNotify(vi, session, on_receive));
    else
        CHECK(VipPostSend(vi, describe(&pool[RECEIVES]), pool_memory));
}

static void on_error(VIP_PVOID context, VIP_ERROR_DESCRIPTOR *error)
{
    Session *session = context;
    printf("server: %s\n", VipxErrorCodeText(error->ErrorCode));
    if (error->ErrorCode == VIP_ERROR_CONN_LOST)
        sem_post(&session->ended);
}

int main(void)
{
    Session session = {0};
    start_clients(1, client);
    open_nic();
    sem_init(&session.ended, 0, 0);
    CHECK(VipErrorCallback(nic, &session, on_error));
    VIP_VI_HANDLE vi = create_vi(NULL, NULL);
    for (int i = 0; i < RECEIVES; i++)
        CHECK(VipPostRecv(vi, describe(&pool[i]), pool_memory));
    CHECK(VipRecvNotify(vi, &session, on_receive));
    accept_on(vi, "notify");
    sem_wait(&session.ended);

    /* Once the VI is destroyed, none of its handlers is running, and none will start. */
    destroy_vi(vi);
    sem_destroy(&session.ended);
    printf("server: the numbers add up to %ld\n", session.sum);
    CHECK(VipDeregisterMem(nic, pool, pool_memory));
    CHECK(VipDestroyPtag(nic, tag));
    return finish();
}
