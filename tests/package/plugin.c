/* A library that connects in its constructor, and tears down in its destructor. */
#include "../support/c/process.h"

static Endpoint e;
static VIP_VI_HANDLE from, to;
static atomic_bool has_arrived;

static void on_receive(void *context, VIP_NIC_HANDLE nic, VIP_VI_HANDLE vi, VIP_DESCRIPTOR *d)
{
    (void)context, (void)nic, (void)vi, (void)d;
    has_arrived = true;
}

static void carry_to_a_handler(void)
{
    has_arrived = false;
    post_receive(&e, to, sizeof(int));
    CHECK_OK(VipRecvNotify(to, NULL, on_receive));
    send_number(&e, from, 1);
    AWAIT(has_arrived);
}

__attribute__((constructor)) static void on_load(void)
{
    e = open_endpoint();
    CHECK_OK(VipErrorCallback(e.nic, NULL, record_error));
    connect_here(e.nic, from = create_vi(&e), to = create_vi(&e));
    carry_to_a_handler();
}

__attribute__((destructor)) static void on_unload(void)
{
    carry_to_a_handler();
    CHECK_OK(VipDisconnect(from));
    AWAIT(reported_errors);
    close_endpoint(&e);
    puts("unloaded");
}
