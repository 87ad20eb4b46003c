/* The hosts file, as people really save it. Every name asked for is in it, so no resolver runs. */
#include "../support/c/cases.h"

#include <sys/stat.h>

static VIP_NIC_HANDLE nic;

static void save(const char *path, const void *bytes, size_t len)
{
    FILE *file = fopen(path, "w");
    CHECK(file && fwrite(bytes, 1, len, file) == len && fclose(file) == 0);
}

static VIP_RETURN load_bytes(const void *bytes, size_t len)
{
    if (!nic)
        CHECK_OK(VipOpenNic("nic0", &nic));
    save("hosts.txt", bytes, len);
    return VipNSInit(nic, "hosts.txt");
}

static VIP_RETURN load(const char *text)
{
    return load_bytes(text, strlen(text));
}

static void check_host(char *name, int index, int last_byte, int port)
{
    const VIP_UINT8 expected[] = {127, 0, 0, last_byte, port >> 8, port & 255};
    Address address;
    CHECK_OK(VipNSGetHostByName(nic, name, &address.net, index));
    CHECK_EQ(address.net.HostAddressLen, 6);
    if (memcmp(host_of(&address), expected, 6) != 0)
        FAIL("%s has the wrong address", name);
}

static void check_both_hosts(void)
{
    check_host("alpha", 0, 11, atoi(getenv("VIPL_PORT")));
    check_host("beta", 0, 12, 4242);
    check_host("second", 0, 12, 4242);
}

CASE(every_way_of_saving_reads_the_same)
{
    const char *forms[] = {
        "127.0.0.11 alpha\n127.0.0.12:4242 beta second\n",
        "127.0.0.11 alpha\n127.0.0.12:4242 beta second",
        "127.0.0.11 alpha\r\n127.0.0.12:4242 beta second\r\n",
        "127.0.0.11 alpha\r127.0.0.12:4242 beta second\r",
        "127.0.0.11 alpha\r\n127.0.0.12:4242 beta second\r\n\x1a",
        "\xEF\xBB\xBF" "127.0.0.11 alpha\r\n127.0.0.12:4242 beta second\r\n",
        "\xEF\xBB\xBF# hosts\n127.0.0.11 alpha\n\xEF\xBB\xBF" "127.0.0.12:4242 beta second\n",
        "\t127.0.0.11\t\talpha \t\n  127.0.0.12:4242\tbeta   second\t\n",
        "127.0.0.11\xC2\xA0" "alpha\n127.0.0.12:4242 beta second\n",
        "# caf\xE9\n127.0.0.11 alpha # first\n#127.0.0.99 beta\n127.0.0.12:4242 beta second#x\n",
        "\n\n127.0.0.11 alpha\n \t\n\r\n127.0.0.12:4242 beta second\n\n",
        "127.0.0.11 ALPHA\n127.0.0.12:4242 Beta sEcOnD\n",
        "127.0.0.11 alpha.example.\n127.0.0.12:4242 beta.example second\n",
    };
    for (int i = 0; i < COUNT(forms); i++) {
        if (load(forms[i]) != VIP_SUCCESS)
            FAIL("form %d is refused", i);
        check_both_hosts();
    }
    check_host("ALPHA.Example", 0, 11, atoi(getenv("VIPL_PORT")));
}

CASE(utf16_in_either_byte_order)
{
    const char *text = "127.0.0.11 alpha\r\n127.0.0.12:4242 beta second\r\n";
    for (int is_big = 0; is_big < 2; is_big++) {
        unsigned char bytes[200] = {0xFF - is_big, 0xFE + is_big};
        for (int i = 0; text[i]; i++)
            bytes[2 + 2 * i + is_big] = text[i];
        CHECK_OK(load_bytes(bytes, 2 + 2 * strlen(text)));
        check_both_hosts();
    }
}

CASE(bad_line_is_named_and_the_old_table_stays)
{
    const char *lines[] = {"gamma 127.0.0.13",       "127.0.0.13",        "127.0.0.256 gamma",
                           "127.0.0.13:70000 gamma", "127.0.0.13:0 gamma", "127.0.0.13,gamma",
                           "127.0.0.13 gamma,delta", "127.0.0.13 gamma ; note"};
    const char *ends[] = {"\n", "\r\n", "\r"};
    CHECK_OK(load("127.0.0.11 alpha\n127.0.0.12:4242 beta second\n"));
    for (int i = 0; i < COUNT(lines) * COUNT(ends); i++) {
        const char *end = ends[i % COUNT(ends)];
        char text[200];
        sprintf(text, "# hosts%s%s127.0.0.99 alpha%s%s%s", end, end, end, lines[i / COUNT(ends)], end);
        CHECK_EQ(load(text), VIP_ERROR_NAMESERVICE);
        CHECK_CONTAINS(VipxLastErrorText(), "hosts.txt: line 4:");
    }
    CHECK_EQ(VipNSInit(nic, "absent.txt"), VIP_ERROR_NAMESERVICE);
    CHECK_CONTAINS(VipxLastErrorText(), "absent.txt");
    check_both_hosts();
}

CASE(index_picks_among_a_hosts_lines)
{
    Address address;
    CHECK_OK(load("127.0.0.11:1 twin\n127.0.0.12:2 twin\n"));
    check_host("twin", 0, 11, 1);
    check_host("twin", 1, 12, 2);
    CHECK_EQ(VipNSGetHostByName(nic, "twin", &address.net, 2), VIP_ERROR_NAMESERVICE);
}

CASE(reverse_lookup_reports_the_room_it_needs)
{
    Address address;
    char name[8] = "xxxxxxx";
    VIP_ULONG len = 4;
    CHECK_OK(load("127.0.0.12:4242 beta second\n"));
    CHECK_OK(VipNSGetHostByName(nic, "second", &address.net, 0));
    CHECK_EQ(VipNSGetHostByAddr(nic, &address.net, name, &len), VIP_INVALID_PARAMETER);
    CHECK(len == 5 && strcmp(name, "xxxxxxx") == 0);
    CHECK_OK(VipNSGetHostByAddr(nic, &address.net, name, &len));
    CHECK(len == 4 && strcmp(name, "beta") == 0);
}

CASE(autodiscovery_counts_and_lists_the_hosts)
{
    Address found[3];
    VIP_NET_ADDRESS *places[] = {&found[0].net, &found[1].net, &found[2].net};
    VIP_AUTODISCOVERY_LIST list = {1, NULL, 0};
    CHECK_OK(load("127.0.0.11 alpha\n127.0.0.12:4242 beta second\n"));
    CHECK_OK(VipQuerySystemManagementInfo(nic, VIP_SMI_AUTODISCOVERY, &list));
    CHECK_EQ(list.NumAdAddrs, 2);
    for (int room = 1; room <= 3; room++) {
        memset(found, 0, sizeof found);
        list = (VIP_AUTODISCOVERY_LIST){1, places, room};
        CHECK_OK(VipQuerySystemManagementInfo(nic, VIP_SMI_AUTODISCOVERY, &list));
        CHECK_EQ(list.NumAdAddrs, room < 2 ? room : 2);
        CHECK_EQ(host_of(&found[0])[3], 11);
        CHECK_EQ(host_of(&found[1])[3], room < 2 ? 0 : 12);
    }
}

CASE(null_reads_the_users_own_file)
{
    const char *text = "127.0.0.11 alpha\n127.0.0.12:4242 beta second\n";
    char folder[4096];
    CHECK(mkdir("own", 0700) == 0 && mkdir("own/vipl", 0700) == 0 && realpath("own", folder));
    setenv("XDG_CONFIG_HOME", folder, 1);
    save("own/vipl/hosts", text, strlen(text));
    CHECK_OK(VipOpenNic("nic0", &nic));
    CHECK_OK(VipNSInit(nic, NULL));
    check_both_hosts();
}
