/* The device names that old programs open. */
#include "../support/c/cases.h"

static const char *device;

static void answer_on_default_nic(void)
{
    Endpoint e = open_endpoint();
    VIP_VI_HANDLE vi = create_vi(&e);
    accept_on(&e, vi, "server");
    send_number(&e, vi, 7);
    CHECK_OK(VipCloseNic(e.nic));
}

static void ask_on_device(void)
{
    Endpoint e = open_device(device);
    VIP_VI_HANDLE vi = create_vi(&e);
    post_receive(&e, vi, sizeof(int));
    connect_to(&e, vi, "server");
    CHECK_EQ(received_number(vi), 7);
}

static void check_reaches_default_nic(const char *name)
{
    device = name;
    Peer server = start_peer(answer_on_default_nic), client = start_peer(ask_on_device);
    if (reap(client) != 0)
        FAIL("%s does not reach the default NIC", name);
    JOIN(server);
}

/* ARMCI and MP_Lite open the cLAN device, which need not exist. */
CASE(the_giganet_name_opens)
{
    check_reaches_default_nic("/dev/clanvi0");
}

/*
 * MP_Lite takes the number from a real interface, and Madeleine always opens 0. This only opens,
 * since a real eth0 would take traffic off the loopback interface.
 */
CASE(ethernet_names_follow_the_interfaces)
{
    for (int number = 0; number < 8; number++) {
        char interface[16], name[32];
        VIP_NIC_HANDLE nic;
        sprintf(interface, "/eth%d", number);
        sprintf(name, "/sys/class/net%s", interface);
        int is_present = access(name, F_OK) == 0;
        sprintf(name, "/dev/via_eth%d", number);
        if (number == 0)
            CHECK_OK(VipOpenNic(name, &nic));
        else if (!is_present)
            CHECK_EQ(VipOpenNic(name, &nic), VIP_INVALID_PARAMETER);
    }
}

/* Madeleine opens /dev/via_lo, and MP_Lite misspells it as /etc/via_lo. */
CASE(loopback_name_in_any_folder)
{
    check_reaches_default_nic("/dev/via_lo");
    check_reaches_default_nic("/etc/via_lo");
}

/* MPICH.NT, SQL Server and Iometer try these. */
CASE(windows_names_open)
{
    const char *names[] = {"nic0", "NIC0", "\\\\.\\\\NIC0", "\\\\.\\NIC0", "VINIC", "VINIC0", "vinic0"};
    for (int i = 0; i < COUNT(names); i++)
        check_reaches_default_nic(names[i]);
}

/* Iometer finds the NICs by counting until an open fails. */
CASE(counting_upwards_ends)
{
    const char *stems[] = {"nic", "VINIC", "/dev/clanvi"};
    VIP_NIC_HANDLE nic;
    for (int i = 0; i < COUNT(stems); i++) {
        char name[32];
        int number = 0;
        VIP_RETURN result;
        do {
            CHECK(number < 64);
            sprintf(name, "%s%d", stems[i], number++);
        } while ((result = VipOpenNic(name, &nic)) == VIP_SUCCESS);
        CHECK(number > 1);
        CHECK_EQ(result, VIP_INVALID_PARAMETER);
    }
    CHECK_EQ(VipOpenNic("/dev/no_such_card", &nic), VIP_INVALID_PARAMETER);
    CHECK_CONTAINS(VipxLastErrorText(), "no_such_card");
}

static void *serve_on_own_handle(void *endpoint)
{
    VIP_VI_HANDLE vi = create_vi(endpoint);
    accept_on(endpoint, vi, "server");
    send_number(endpoint, vi, 7);
    return NULL;
}

/* ARMCI opens one device twice, and uses the handles on different threads. */
CASE(handles_of_one_device_are_independent)
{
    Endpoint spare = open_endpoint(), server = open_endpoint(), client = open_endpoint();
    VIP_VI_HANDLE vi = create_vi(&client);
    pthread_t thread;
    CHECK(server.nic != client.nic);
    CHECK_EQ(pthread_create(&thread, NULL, serve_on_own_handle, &server), 0);
    CHECK_OK(VipCloseNic(spare.nic));
    post_receive(&client, vi, sizeof(int));
    connect_to(&client, vi, "server");
    CHECK_EQ(received_number(vi), 7);
    CHECK_EQ(pthread_join(thread, NULL), 0);
}
