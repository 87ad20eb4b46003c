/* Under each of a process's limits, a call fails and names that limit, and the process lives on. */
#include "../support/c/cases.h"

#include <grp.h>
#include <sys/resource.h>

enum { MIB = 1 << 20 };

static void limit(int resource, rlim_t value)
{
    struct rlimit old;
    CHECK_EQ(getrlimit(resource, &old), 0);
    value = value < old.rlim_max ? value : old.rlim_max;
    CHECK_EQ(setrlimit(resource, &(struct rlimit){value, old.rlim_max}), 0);
}

#define CHECK_NAMES(call, cure)                                            \
    do {                                                                   \
        CHECK_EQ(call, VIP_ERROR_RESOURCE);                                \
        CHECK_CONTAINS(VipxLastErrorText(), cure);                         \
    } while (0)

/* Root is above the limits on threads and on locked memory. */
static void stop_being_root(void)
{
    CHECK(geteuid() != 0 || (setgroups(0, NULL) == 0 && setgid(65534) == 0 && setuid(65534) == 0));
}

static VIP_RETURN allocate(Endpoint *e, size_t len)
{
    return VipxAllocMem(e->nic, len, &(VIP_MEM_ATTRIBUTES){e->tag, 1, 1}, &(void *){0},
                        &(VIP_MEM_HANDLE){0});
}

CASE_ON(shm, the_limit_on_file_size_raises_no_signal)
{
    Endpoint e = open_endpoint();
    int log = open("log", O_WRONLY | O_CREAT, 0600), original = dup(STDERR_FILENO);
    signal(SIGXFSZ, SIG_DFL);
    /* The warning goes to a file that may not grow either. */
    dup2(log, STDERR_FILENO);
    limit(RLIMIT_FSIZE, 0);
    VIP_RETURN result = allocate(&e, MIB);
    limit(RLIMIT_FSIZE, RLIM_INFINITY);
    dup2(original, STDERR_FILENO);
    CHECK_NAMES(result, "ulimit -f");
    CHECK_OK(allocate(&e, MIB));
}

CASE_ON(shm, a_cq_that_cannot_grow_loses_no_entry)
{
    enum { RECEIVES = 100000 };
    VIP_CQ_HANDLE cq;
    VIP_VI_HANDLE vis[2], from;
    VIP_BOOLEAN is_receive;
    int entries[2] = {0, 0};
    Endpoint e = open_endpoint();
    VIP_VI_ATTRIBUTES attributes = {VIP_SERVICE_RELIABLE_DELIVERY, 64, 0, e.tag, 0, 0};
    VIP_DESCRIPTOR *receive = message(&e, take(&e, 8), 8);
    CHECK_OK(VipCreateCQ(e.nic, 16, &cq));
    for (int v = 0; v < 2; v++) {
        CHECK_OK(VipCreateVi(e.nic, &attributes, NULL, cq, &vis[v]));
        for (int i = 0; i < RECEIVES; i++)
            CHECK_OK(VipPostRecv(vis[v], receive, e.memory));
    }
    limit(RLIMIT_DATA, 4096);
    for (int v = 0; v < 2; v++)
        CHECK_OK(VipDisconnect(vis[v]));
    while (VipCQDone(cq, &from, &is_receive) == VIP_SUCCESS)
        entries[from == vis[1]]++;
    limit(RLIMIT_DATA, RLIM_INFINITY);
    CHECK_EQ(entries[0], RECEIVES);
    CHECK_EQ(entries[1], RECEIVES);
}

CASE_ON(shm, the_limit_on_open_files_is_named)
{
    Endpoint e = open_endpoint();
    limit(RLIMIT_NOFILE, 3);
    CHECK_NAMES(allocate(&e, MIB), "ulimit -n");
    CHECK_NAMES(VipxRecvEventFd(create_vi(&e), &(int){0}), "ulimit -n");
}

CASE_ON(shm, the_limit_on_threads_is_named)
{
    stop_being_root();
    limit(RLIMIT_NPROC, 1);
    CHECK_NAMES(VipOpenNic("nic0", &(VIP_NIC_HANDLE){0}), "ulimit -u");
}

CASE_ON(shm, the_limit_on_locked_memory_is_named)
{
    stop_being_root();
    Endpoint e = open_endpoint();
    limit(RLIMIT_MEMLOCK, MIB);
    CHECK_EQ(mlockall(MCL_FUTURE), 0);
    CHECK_NAMES(allocate(&e, 4 * MIB), "ulimit -l");
    CHECK_NAMES(VipErrorCallback(e.nic, NULL, record_error), "ulimit -l");
}

/* Each has 2 MiB of rings at each end, which would be far above the limit if they were locked. */
CASE_ON(shm, connections_are_not_locked_into_memory)
{
    enum { CONNECTIONS = 16 };
    stop_being_root();
    Endpoint e = open_endpoint();
    connect_here(e.nic, create_vi(&e), create_vi(&e));
    limit(RLIMIT_MEMLOCK, 2 * MIB);
    CHECK_EQ(mlockall(MCL_FUTURE), 0);
    long before = resident_kib();
    for (int i = 0; i < CONNECTIONS; i++) {
        VIP_VI_HANDLE from = create_vi(&e), to = create_vi(&e);
        connect_here(e.nic, from, to);
        check_carries(&e, from, to, i);
    }
    CHECK((resident_kib() - before) / CONNECTIONS < 256);
}

/* Address space */

/* It comes first, so that no thread has an arena whose unused space it could still fill. */
static void cap_address_space(void)
{
    char text[256];
    CHECK(read_text("/proc/self/statm", text, sizeof text));
    limit(RLIMIT_AS, atol(text) * getpagesize() + 56 * MIB);
}

/* The program takes every page that is left, and all that malloc has. */
static void take_all_memory(void)
{
    static void *volatile taken;
    for (size_t len = 64 * MIB; len >= 4096; len /= 2)
        while (mmap(NULL, len, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) != MAP_FAILED)
            continue;
    for (size_t len = 4096; len > 0; len -= 8)
        while ((taken = malloc(len)))
            continue;
}

static void never_on_entry(void *context, VIP_NIC_HANDLE nic, VIP_VI_HANDLE vi, VIP_BOOLEAN is_recv)
{
    FAIL("a handler ran: %p %p %p %d", context, nic, vi, is_recv);
}

CASE(without_memory_nothing_is_made_and_all_is_torn_down)
{
    cap_address_space();
    Endpoint e = open_endpoint();
    VIP_VI_HANDLE from = create_vi(&e), to = create_vi(&e);
    VIP_VI_ATTRIBUTES attributes = {VIP_SERVICE_UNRELIABLE, 4096, 0, e.tag, 0, 0};
    VIP_CQ_HANDLE cq;
    CHECK_OK(VipCreateCQ(e.nic, 8, &cq));
    connect_here(e.nic, from, to);
    check_carries(&e, from, to, 1);
    Address own = named(e.nic, "own");

    take_all_memory();
    CHECK_NAMES(VipOpenNic("nic0", &(VIP_NIC_HANDLE){0}), "ulimit -v");
    CHECK_NAMES(VipCreateVi(e.nic, &attributes, NULL, NULL, &(VIP_VI_HANDLE){0}), "ulimit -v");
    CHECK_NAMES(VipCreateCQ(e.nic, 8, &(VIP_CQ_HANDLE){0}), "ulimit -v");
    CHECK_NAMES(VipResizeCQ(cq, 1 << 16), "ulimit -v");
    CHECK_NAMES(VipCreatePtag(e.nic, &(VIP_PROTECTION_HANDLE){0}), "ulimit -v");
    CHECK_NAMES(VipxCreateSrq(e.nic, e.tag, &(VIPX_SRQ_HANDLE){0}), "ulimit -v");
    CHECK_NAMES(VipxListen(e.nic, &own.net, &(VIPX_LISTENER_HANDLE){0}), "ulimit -v");
    CHECK_NAMES(VipRegisterMem(e.nic, e.arena, 64, NULL, &(VIP_MEM_HANDLE){0}), "ulimit -v");
    CHECK_NAMES(VipCQNotify(cq, NULL, never_on_entry), "ulimit -v");
    CHECK_NAMES(VipErrorCallback(e.nic, NULL, record_error), "ulimit -v");
    CHECK_NAMES(allocate(&e, 4096), "ulimit -v");
    for (int i = 0; i < 1000; i++)
        check_carries(&e, from, to, i);
    CHECK_OK(VipDisconnect(from));
    CHECK_OK(VipDestroyVi(from));
    close_endpoint(&e);
}

CASE_ON(shm, tables_and_queues_grow_until_memory_ends)
{
    enum { VIS, REGIONS, TAGS, RECEIVES, SHARED_RECEIVES, HANDLERS, KINDS };
    for (int kind = 0; kind < KINDS; kind++) {
        Peer child = fork_peer();
        if (child.pid > 0) {
            JOIN(child);
            continue;
        }
        cap_address_space();
        Endpoint e = open_endpoint();
        VIP_VI_HANDLE vi = create_vi(&e);
        VIP_VI_ATTRIBUTES attributes = {VIP_SERVICE_UNRELIABLE, 4096, 0, e.tag, 0, 0};
        VIP_DESCRIPTOR *d = message(&e, e.arena, 8);
        VIPX_SRQ_HANDLE srq;
        VIP_CQ_HANDLE cq;
        VIP_RETURN result;
        CHECK_OK(VipxCreateSrq(e.nic, e.tag, &srq));
        CHECK_OK(VipCreateCQ(e.nic, 8, &cq));
        CHECK_OK(VipCQNotify(cq, NULL, never_on_entry));
        size_t spare = (kind == TAGS ? 6 : 20) * MIB;
        void *left = map_pages(spare);
        take_all_memory();
        munmap(left, spare);
        long made = -1;
        do {
            made++;
            result = kind == VIS       ? VipCreateVi(e.nic, &attributes, NULL, NULL, &vi)
                     : kind == REGIONS ? VipRegisterMem(e.nic, e.arena, 64, NULL, &(VIP_MEM_HANDLE){0})
                     : kind == TAGS    ? VipCreatePtag(e.nic, &(VIP_PROTECTION_HANDLE){0})
                     : kind == RECEIVES        ? VipPostRecv(vi, d, e.memory)
                     : kind == SHARED_RECEIVES ? VipxPostSrqRecv(srq, d, e.memory)
                                               : VipCQNotify(cq, NULL, never_on_entry);
        } while (result == VIP_SUCCESS);
        CHECK_NAMES(result, "ulimit -v");
        CHECK(made > 1000);
        close_endpoint(&e);
        exit(0);
    }
}

static void send_early(Side *client)
{
    link_up(client);
    VIP_DESCRIPTOR *d = message(&client->e, take(&client->e, TRANSFER_BYTES), TRANSFER_BYTES);
    hear(client->peer);
    CHECK_OK(VipPostSend(client->vi, d, client->e.memory));
    tell(client->peer, 0);
}

CASE(a_message_that_finds_no_memory_ends_only_its_connection)
{
    char log[4096];
    int original = dup(STDERR_FILENO);
    pair_level |= VIP_SERVICE_DFC;
    cap_address_space();
    Side server = start_pair(send_early);
    VIP_VI_HANDLE from = create_vi(&server.e), to = create_vi(&server.e);
    connect_here(server.e.nic, from, to);
    check_carries(&server.e, from, to, 1);
    link_up(&server);
    dup2(open("log", O_WRONLY | O_CREAT, 0600), STDERR_FILENO);
    take_all_memory();
    meet(server.peer);
    AWAIT(state_of(server.vi) == VIP_STATE_ERROR);
    dup2(original, STDERR_FILENO);
    CHECK(read_text("log", log, sizeof log));
    CHECK_CONTAINS(log, "no memory for its messages; raise the limit on address space");
    check_carries(&server.e, from, to, 2);
    close_endpoint(&server.e);
    finish_pair(&server);
}
