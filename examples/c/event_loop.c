/* One epoll loop takes both connection requests and messages. Other descriptors could join them. */
#include "common.h"

#include <sys/epoll.h>

enum { CLIENTS = 4, NUMBERS = 100 };

static VIPX_LISTENER_HANDLE listener;
static VIP_CQ_HANDLE cq;
static int arrived, departed;
static long sum;

static void client(void)
{
    VIP_VI_HANDLE vi = connect_to("events");
    for (long number = NUMBERS; number > 0; number--)
        send_number(vi, number);
    /* Stay until the server has it all. */
    receive_number(vi);
}

/* A descriptor stays readable until a call finds nothing, so each of these loops until then. */

static void take_requests(void)
{
    Address remote;
    VIP_VI_ATTRIBUTES theirs;
    VIP_CONN_HANDLE request;
    while (VipxListenerWait(listener, 0, &remote.net, &theirs, &request) == VIP_SUCCESS) {
        VIP_VI_HANDLE vi = create_vi(NULL, cq);
        CHECK(VipPostRecv(vi, describe(&pool[arrived++]), pool_memory));
        CHECK(VipConnectAccept(request, vi));
    }
}

static void take_messages(void)
{
    VIP_VI_HANDLE vi;
    VIP_BOOLEAN is_receive;
    VIP_DESCRIPTOR *d;
    while (VipCQDone(cq, &vi, &is_receive) == VIP_SUCCESS) {
        CHECK(VipRecvDone(vi, &d));
        sum += number_of(d);
        if (number_of(d) > 1) {
            CHECK(VipPostRecv(vi, d, pool_memory));
        } else {
            /* The disconnect pushes this out first. */
            CHECK(VipPostSend(vi, d, pool_memory));
            destroy_vi(vi);
            departed++;
        }
    }
}

static void watch(int epoll, int fd)
{
    if (epoll_ctl(epoll, EPOLL_CTL_ADD, fd, &(struct epoll_event){EPOLLIN, {.fd = fd}}) != 0) {
        perror("epoll_ctl");
        exit(1);
    }
}

int main(void)
{
    int listener_fd, cq_fd;
    start_clients(CLIENTS, client);
    open_nic();
    Address local = on_this_host("events");
    CHECK(VipCreateCQ(nic, CLIENTS, &cq));
    CHECK(VipxListen(nic, &local.net, &listener));
    CHECK(VipxListenerEventFd(listener, &listener_fd));
    CHECK(VipxCQEventFd(cq, &cq_fd));

    int epoll = epoll_create1(EPOLL_CLOEXEC);
    watch(epoll, listener_fd);
    watch(epoll, cq_fd);
    while (departed < CLIENTS) {
        struct epoll_event event;
        if (epoll_wait(epoll, &event, 1, -1) != 1)
            continue;
        if (event.data.fd == listener_fd)
            take_requests();
        else
            take_messages();
    }
    close(epoll);
    printf("server: the numbers of %d clients add up to %ld\n", departed, sum);
    return finish();
}
