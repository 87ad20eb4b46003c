/* Rows N: the device names that old programs open. */
#include "support.h"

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

static void n1_giganet_name(void)
{
    check_reaches_default_nic("/dev/clanvi0");
}

/* Only opens, since a real eth0 would take traffic off the loopback interface. */
static void n2_ethernet_names_follow_the_interfaces(void)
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

static void n3_loopback_name_in_any_folder(void)
{
    check_reaches_default_nic("/dev/via_lo");
    check_reaches_default_nic("/etc/via_lo");
}

static void n4_windows_names(void)
{
    const char *names[] = {"nic0", "NIC0", "\\\\.\\\\NIC0", "\\\\.\\NIC0", "VINIC", "VINIC0", "vinic0"};
    for (int i = 0; i < COUNT(names); i++)
        check_reaches_default_nic(names[i]);
}

static void n5_counting_upwards_ends(void)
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

static void n6_handles_of_one_device_are_independent(void)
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

int main(void)
{
    RUN(n1_giganet_name);
    RUN(n2_ethernet_names_follow_the_interfaces);
    RUN(n3_loopback_name_in_any_folder);
    RUN(n4_windows_names);
    RUN(n5_counting_upwards_ends);
    RUN(n6_handles_of_one_device_are_independent);
    return failed_cases;
}
