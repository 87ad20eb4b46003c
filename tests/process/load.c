/* What many waiters, many VIs and steady traffic cost, by counts and not by time. */
#include "../support/c/cases.h"

#include <sys/resource.h>

enum { THREADS = 12, MESSAGES = 60, STOP = -1 };

static void send_when_told(Side *client)
{
    link_up(client);
    for (int number = 0; number != STOP || hear(parent); )
        send_number(&client->e, client->vi, number = hear(parent));
}

static Side server;
static VIP_CQ_HANDLE cq;
static atomic_long sleeps, taken;
static atomic_int waiters[THREADS];

static void *take_messages(void *place)
{
    struct rusage before, after;
    VIP_VI_HANDLE vi;
    VIP_BOOLEAN is_receive;
    VIP_DESCRIPTOR *d;
    getrusage(RUSAGE_THREAD, &before);
    *(atomic_int *)place = gettid();
    do {
        if (cq)
            CHECK_OK(VipCQWait(cq, PATIENCE_MS, &vi, &is_receive));
        CHECK_OK(cq ? VipRecvDone(vi, &d) : VipRecvWait(server.vi, PATIENCE_MS, &d));
        taken++;
    } while (*(int *)data_of(d) != STOP);
    getrusage(RUSAGE_THREAD, &after);
    sleeps += after.ru_nvcsw - before.ru_nvcsw;
    return NULL;
}

static bool is_asleep(int thread)
{
    char path[64], text[512];
    snprintf(path, sizeof path, "/proc/self/task/%d/stat", thread);
    return thread && read_text(path, text, sizeof text) && strrchr(text, ')')[2] == 'S';
}

static void check_each_message_wakes_few(bool through_a_cq)
{
    pthread_t threads[THREADS];
    server = start_pair(send_when_told);
    if (through_a_cq) {
        CHECK_OK(VipCreateCQ(server.e.nic, 16, &cq));
        server.vi = create_vi_on(&server.e, pair_level, NULL, cq);
    }
    for (int i = 0; i < MESSAGES + THREADS + 1; i++)
        post_receive(&server.e, server.vi, sizeof(int));
    link_up(&server);
    for (int i = 0; i < THREADS; i++)
        CHECK_EQ(pthread_create(&threads[i], NULL, take_messages, &waiters[i]), 0);
    for (int i = 0; i < MESSAGES; i++) {
        for (int thread = 0; thread < THREADS; thread++)
            AWAIT(is_asleep(waiters[thread]));
        tell(server.peer, i);
        AWAIT(taken == i + 1);
    }
    for (int i = 0; i < THREADS; i++)
        tell(server.peer, STOP), tell(server.peer, i + 1 < THREADS);
    for (int i = 0; i < THREADS; i++)
        CHECK_EQ(pthread_join(threads[i], NULL), 0);
    /* Waking them all would make this THREADS. A wait for a lock is a sleep too. */
    CHECK(sleeps / (MESSAGES + THREADS) < THREADS / 3);
    finish_pair(&server);
}

CASE(a_completion_wakes_one_of_a_cqs_waiters)
{
    check_each_message_wakes_few(true);
}

CASE(a_completion_wakes_one_of_a_work_queues_waiters)
{
    check_each_message_wakes_few(false);
}

/* A busy CQ disarms its VIs, and stands for them at the progress thread's ticks. */
CASE(vis_that_a_busy_cq_has_polled_make_progress_once_it_stops)
{
    enum { VIS = 24, ROUNDS = 5 };
    Endpoint e = open_endpoint();
    VIP_VI_HANDLE senders[VIS], receivers[VIS], vi;
    VIP_BOOLEAN is_receive;
    VIP_DESCRIPTOR *d, *posted[VIS];
    CHECK_OK(VipCreateCQ(e.nic, VIS, &cq));
    for (int i = 0; i < VIS; i++)
        connect_here(e.nic, senders[i] = create_vi(&e), receivers[i] = create_vi_on(&e, pair_level, NULL, cq));
    for (int round = 0; round < ROUNDS; round++) {
        for (int i = 0; i < VIS; i++) {
            posted[i] = post_receive(&e, receivers[i], sizeof(int));
            send_number(&e, senders[i], round);
        }
        for (int i = 0; i < VIS; i++) {
            AWAIT(__atomic_load_n(&posted[i]->CS.Status, __ATOMIC_ACQUIRE) & VIP_STATUS_DONE);
            CHECK_EQ(*(int *)data_of(posted[i]), round);
        }
        for (int i = 0; i < VIS; i++) {
            CHECK_OK(VipCQDone(cq, &vi, &is_receive));
            CHECK_OK(VipRecvDone(vi, &d));
        }
        for (int i = 0; i < 20; i++)
            CHECK_EQ(VipCQDone(cq, &vi, &is_receive), VIP_NOT_DONE);
    }
}

/* The call may read both messages from a socket before the progress thread hears of either. */
CASE(a_message_behind_one_that_a_call_took_arrives_by_itself)
{
    Endpoint e = open_endpoint();
    VIP_VI_HANDLE from = create_vi(&e), to = create_vi(&e);
    VIP_DESCRIPTOR *d;
    connect_here(e.nic, from, to);
    for (int round = 0; round < 100; round++) {
        post_receive(&e, to, sizeof round);
        VIP_DESCRIPTOR *watched = post_receive(&e, to, sizeof round);
        usleep(5000); /* Not a wait for anything: it only lets the ticks stop. */
        send_number(&e, from, 0), send_number(&e, from, round);
        bool has_first = VipRecvDone(to, &d) == VIP_SUCCESS;
        AWAIT(__atomic_load_n(&watched->CS.Status, __ATOMIC_ACQUIRE) & VIP_STATUS_DONE);
        CHECK(has_first || received_number(to) == 0);
        CHECK_EQ(received_number(to), round);
    }
}

static long shared_kib(void)
{
    char text[8192];
    CHECK(read_text("/proc/self/status", text, sizeof text));
    return atol(strstr(text, "RssShmem:") + strlen("RssShmem:"));
}

/* Sends batches of checked messages from one VI of this process to another. */
static void stream(Endpoint *e, VIP_VI_HANDLE from, VIP_VI_HANDLE to, size_t len, int in_flight, int batches)
{
    for (int batch = 0; batch < batches; batch++) {
        e->used = 0;
        for (int i = 0; i < in_flight; i++) {
            char *bytes = take(e, len);
            post_receive(e, to, len);
            fill(bytes, len, batch + i);
            CHECK_OK(VipPostSend(from, message(e, bytes, len), e->memory));
        }
        for (int i = 0; i < in_flight; i++) {
            CHECK(is_filled(data_of(received(to)), len, batch + i));
            sent(from);
        }
    }
}

/* Both ends are in this process, so each page of the rings counts twice. */
CASE_ON(shm, ring_memory_follows_the_bytes_in_flight)
{
    Endpoint e = open_endpoint();
    VIP_VI_HANDLE from = create_vi(&e), to = create_vi(&e);
    long before = shared_kib();
    connect_here(e.nic, from, to);
    stream(&e, from, to, 8 << 10, 1, 600);
    stream(&e, from, to, 8 << 10, 3, 200);
    CHECK(shared_kib() - before <= 2 * 160);

    stream(&e, from, to, 1 << 20, 1, 3);
    CHECK(shared_kib() - before >= 2 * 1024);
    stream(&e, from, to, 100000, 7, 20);
    AWAIT((usleep(10000), shared_kib() - before <= 2 * 64));
    stream(&e, from, to, 100000, 7, 2);
}
