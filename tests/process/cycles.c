/* Cycles of create, connect, notify and destroy leave the process flat. */
#include "../support/c/cases.h"

#include <malloc.h>
#include <semaphore.h>

/* Neither allowance grows with the count, so a longer run finds a smaller leak. */
enum { WARM_UP = 500, HEAP_SLACK_KIB = 32, RESIDENT_SLACK_KIB = 1024 };

static sem_t notified;

static long heap_kib(void)
{
    struct mallinfo2 heap = mallinfo2();
    return (heap.uordblks + heap.hblkhd) / 1024;
}

static void on_receive(void *expected, VIP_NIC_HANDLE nic, VIP_VI_HANDLE vi, VIP_DESCRIPTOR *d)
{
    (void)nic, (void)vi;
    CHECK_EQ(d->CS.Status, VIP_STATUS_DONE | VIP_STATUS_OP_RECEIVE);
    CHECK_EQ(*(int *)data_of(d), (intptr_t)expected);
    sem_post(&notified);
}

static void on_entry(void *context, VIP_NIC_HANDLE nic, VIP_VI_HANDLE vi, VIP_BOOLEAN is_recv)
{
    VIP_DESCRIPTOR *d;
    (void)context, (void)nic, (void)is_recv;
    CHECK_OK(VipSendDone(vi, &d));
    sem_post(&notified);
}

static void cycle(Endpoint *e, intptr_t number)
{
    VIP_CQ_HANDLE cq;
    alarm(DEADLINE_S);
    e->used = 0;
    CHECK_OK(VipCreatePtag(e->nic, &e->tag));
    e->memory = register_range(e, e->arena, ARENA_BYTES, VIP_TRUE);
    CHECK_OK(VipCreateCQ(e->nic, 4, &cq));
    VIP_VI_HANDLE vis[] = {create_vi_on(e, VIP_SERVICE_RELIABLE_DELIVERY, cq, NULL), create_vi(e)};
    connect_here(e->nic, vis[0], vis[1]);
    post_receive(e, vis[1], sizeof(int));
    CHECK_OK(VipRecvNotify(vis[1], (void *)number, on_receive));
    CHECK_OK(VipCQNotify(cq, NULL, on_entry));
    post_number(e, vis[0], number);
    for (int i = 0; i < 2; i++)
        CHECK_EQ(sem_wait(&notified), 0);
    for (int i = 0; i < 2; i++) {
        CHECK_OK(VipDisconnect(vis[(number + i) % 2]));
        CHECK_OK(VipDestroyVi(vis[(number + i) % 2]));
    }
    CHECK_OK(VipDestroyCQ(cq));
    CHECK_OK(VipDeregisterMem(e->nic, e->arena, e->memory));
    CHECK_OK(VipDestroyPtag(e->nic, e->tag));
}

static void report(const char *when)
{
    printf("%s: %d threads, %d descriptors, %ld KiB resident, %ld KiB of heap\n", when,
           thread_count(), descriptor_count(), resident_kib(), heap_kib());
}

CASE(leave_the_process_flat)
{
    long count = setting("TEST_VIPL_ROUNDS", 1500);
    CHECK_EQ(sem_init(&notified, 0, 0), 0);
    Census unopened = take_census();
    Endpoint e = open_endpoint();
    CHECK_OK(VipErrorCallback(e.nic, NULL, record_error));
    for (int i = 0; i < WARM_UP; i++)
        cycle(&e, i);
    report("warm");
    Census warm = take_census();
    long resident = resident_kib(), heap = heap_kib();
    for (long i = 0; i < count; i++)
        cycle(&e, i);
    /* The first census may have caught something on its way out. */
    AWAIT(thread_count() <= warm.threads && descriptor_count() <= warm.descriptors);
    AWAIT(mapping_count("memfd:vipl") == 0);
    report("after");
    CHECK(heap_kib() - heap <= HEAP_SLACK_KIB);
    CHECK(resident_kib() - resident <= RESIDENT_SLACK_KIB);
    close_endpoint(&e);
    AWAIT_CENSUS(unopened);
}
