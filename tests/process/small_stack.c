/* Programs with thousands of threads, and coroutine libraries, call from very small stacks. */
#include "../support/c/cases.h"

#include <limits.h>

enum { LONG_MESSAGE = 100000 };

static void *call(void *body)
{
    (*(void (**)(void))body)();
    return NULL;
}

static void on_smallest_stack(void (*body)(void))
{
    pthread_t thread;
    pthread_attr_t attributes;
    CHECK_EQ(pthread_attr_init(&attributes), 0);
    CHECK_EQ(pthread_attr_setstacksize(&attributes, PTHREAD_STACK_MIN), 0);
    CHECK_EQ(pthread_create(&thread, &attributes, call, &body), 0);
    CHECK_EQ(pthread_join(thread, NULL), 0);
}

static void ignore_entry(void *context, VIP_NIC_HANDLE nic, VIP_VI_HANDLE vi, VIP_BOOLEAN is_receive)
{
    (void)context, (void)nic, (void)vi, (void)is_receive;
}

static void live_through_a_connection(void)
{
    VIP_CQ_HANDLE cq;
    VIP_VI_HANDLE named_vi;
    VIP_BOOLEAN is_receive;
    VIP_DESCRIPTOR *done;
    Endpoint e = open_endpoint();
    CHECK_OK(VipErrorCallback(e.nic, NULL, record_error));
    CHECK_OK(VipCreateCQ(e.nic, 16, &cq));
    VIP_VI_HANDLE from = create_vi(&e), to = create_vi_on(&e, VIP_SERVICE_RELIABLE_DELIVERY, NULL, cq);
    connect_here(e.nic, from, to);

    char *source = take(&e, LONG_MESSAGE), *target = take(&e, LONG_MESSAGE);
    for (unsigned round = 1; round <= 3; round++) {
        VIP_DESCRIPTOR *receive = post_receive(&e, to, LONG_MESSAGE);
        fill(source, LONG_MESSAGE, round);
        transmit(&e, from, rdma_write(&e, source, LONG_MESSAGE, (VIP_ADDRESS_SEGMENT){{.Address = target}, e.memory, 0}));
        /* The send then waits for the new pipe. */
        if (round == 3) {
            CHECK_OK(VipxSuspend(PATIENCE_MS, 0));
            CHECK_OK(VipxResume());
        }
        transmit(&e, from, message(&e, source, LONG_MESSAGE));
        CHECK_OK(VipCQWait(cq, PATIENCE_MS, &named_vi, &is_receive));
        CHECK_OK(VipRecvDone(to, &done));
        CHECK(is_filled(data_of(receive), LONG_MESSAGE, round) && is_filled(target, LONG_MESSAGE, round));
    }
    CHECK_OK(VipCQNotify(cq, NULL, ignore_entry));
    CHECK_OK(VipDeregisterMem(e.nic, source, register_range(&e, source, 8, VIP_TRUE)));
    CHECK_OK(VipDisconnect(from));
    CHECK_OK(VipDestroyVi(from));
    close_endpoint(&e);
}

CASE(a_whole_connection_fits_the_smallest_stack)
{
    on_smallest_stack(live_through_a_connection);
}

static void use_the_other_objects(void)
{
    VIPX_LISTENER_HANDLE listener;
    VIPX_SRQ_HANDLE srq;
    VIP_MEM_HANDLE memory;
    VIP_CONN_HANDLE conn;
    VIP_VI_ATTRIBUTES attributes;
    VIP_PVOID allocated;
    int fd;
    Endpoint e = open_endpoint();
    static Address local, remote;
    local = named(e.nic, "small");
    CHECK_OK(VipNSInit(e.nic, NULL));
    CHECK_OK(VipNSGetHostByName(e.nic, "127.0.0.1", &remote.net, 0));
    CHECK_OK(VipNSShutdown(e.nic));
    CHECK_OK(VipxCreateSrq(e.nic, e.tag, &srq));
    CHECK_OK(VipxDestroySrq(srq));
    CHECK_OK(VipxAllocMem(e.nic, 4096, NULL, &allocated, &memory));
    CHECK_OK(VipxFreeMem(e.nic, allocated, memory));
    CHECK_OK(VipxListen(e.nic, &local.net, &listener));
    CHECK_OK(VipxListenerEventFd(listener, &fd));
    CHECK_OK(VipxCloseListener(listener));
    CHECK_EQ(VipConnectWait(e.nic, &local.net, 1, &remote.net, &attributes, &conn), VIP_TIMEOUT);
    /* A failure also formats its text and a log line. */
    CHECK_EQ(VipOpenNic("no such device", &e.nic), VIP_INVALID_PARAMETER);
    CHECK_CONTAINS(VipxLastErrorText(), "no such device");
    close_endpoint(&e);
}

CASE(the_other_calls_fit_the_smallest_stack_with_every_log_line)
{
    CHECK_EQ(setenv("VIPL_LOG", "trace", 1), 0);
    on_smallest_stack(use_the_other_objects);
}
