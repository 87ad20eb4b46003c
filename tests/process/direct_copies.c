/*
 * A peer on this host copies straight into or out of our memory. If it is held up in the middle of
 * that, whatever takes the memory away waits for it. A fault on its own buffer holds it up here.
 */
#include "../support/c/cases.h"

enum { BYTES = 4096, WARM_UPS = 100, OLD = 1, LATE = 2, HELD = 77 };

static bool is_allocated;
static char *source;

static void hold_the_copy(int signal)
{
    (void)signal;
    tell(parent, HELD);
    hear(parent);
    CHECK_EQ(mprotect(source, BYTES, PROT_READ | PROT_WRITE), 0);
}

static void write_and_be_held(void)
{
    Endpoint e = open_endpoint();
    VIP_VI_HANDLE vi = create_vi_on(&e, VIP_SERVICE_RELIABLE_RECEPTION, NULL, NULL);
    source = take(&e, BYTES);
    connect_to(&e, vi, "target");
    VIP_DESCRIPTOR *d = rdma_write(&e, source, BYTES, hear_target(parent));
    fill(source, BYTES, OLD);
    for (int i = 0; i < WARM_UPS; i++)
        transmit(&e, vi, d), meet(parent);
    AWAIT(mapping_count("vipl-memory") == is_allocated);

    fill(source, BYTES, LATE);
    signal(SIGSEGV, hold_the_copy);
    CHECK_EQ(mprotect(source, BYTES, PROT_NONE), 0);
    CHECK_OK(VipPostSend(vi, d, e.memory));
    tell(parent, 0);
    hear(parent);
}

static struct {
    Peer writer;
    Endpoint e;
    VIP_VI_HANDLE vi;
    VIP_DESCRIPTOR *receive;
    char *bytes;
    VIP_MEM_HANDLE memory;
    FILE *log;
} target;

static void hold_a_write(bool allocated)
{
    is_allocated = allocated;
    target.writer = start_peer(write_and_be_held);
    target.e = open_endpoint();
    target.vi = create_vi_on(&target.e, VIP_SERVICE_RELIABLE_RECEPTION, NULL, NULL);
    if (allocated)
        CHECK_OK(VipxAllocMem(target.e.nic, BYTES, &(VIP_MEM_ATTRIBUTES){target.e.tag, 1, 0},
                              (void **)&target.bytes, &target.memory));
    else
        target.memory = register_range(&target.e, target.bytes = map_pages(BYTES), BYTES, VIP_TRUE);
    target.receive = post_receive(&target.e, target.vi, 8);
    accept_on(&target.e, target.vi, "target");
    tell_target(target.writer, target.bytes, target.memory);
    for (int i = 0; i < WARM_UPS; i++)
        meet(target.writer);
    CHECK_EQ(hear(target.writer), HELD);
    CHECK(is_filled(target.bytes, BYTES, OLD));
}

static atomic_bool has_returned;

static void *call_and_report(void *call)
{
    ((void (*)(void))call)();
    has_returned = true;
    return NULL;
}

static bool log_names_the_writer(void)
{
    char text[4096] = "", name[64];
    snprintf(name, sizeof name, "waiting for process %d,", target.writer.pid);
    CHECK(pread(fileno(target.log), text, sizeof text - 1, 0) >= 0);
    return strstr(text, name);
}

/* The warning comes once the call has waited for a while. Until then nothing may have happened. */
static pthread_t start_waiting_call(void (*call)(void))
{
    pthread_t thread;
    int original = dup(2);
    CHECK((target.log = tmpfile()) && dup2(fileno(target.log), 2) == 2);
    CHECK_EQ(pthread_create(&thread, NULL, call_and_report, (void *)call), 0);
    for (long end = now_ms() + PATIENCE_MS; !has_returned && !log_names_the_writer() && now_ms() < end;)
        usleep(5000);
    CHECK_EQ(dup2(original, 2), 2);
    CHECK(!has_returned && log_names_the_writer());
    CHECK_EQ(target.receive->CS.Status, 0);
    return thread;
}

static void check_waits_for_the_write(bool allocated, void (*call)(void))
{
    hold_a_write(allocated);
    pthread_t thread = start_waiting_call(call);
    tell(target.writer, 0);
    CHECK_EQ(pthread_join(thread, NULL), 0);
    CHECK(is_filled(target.bytes, BYTES, LATE));
    meet(target.writer);
    JOIN(target.writer);
}

static void disconnect(void)
{
    CHECK_OK(VipDisconnect(target.vi));
}

static void reduce_the_regions_rights(void)
{
    VIP_MEM_ATTRIBUTES attributes = {target.e.tag, VIP_FALSE, VIP_FALSE};
    CHECK_OK(VipSetMemAttributes(target.e.nic, target.bytes, target.memory, &attributes));
}

static void reduce_the_vis_rights(void)
{
    VIP_VI_ATTRIBUTES attributes = {VIP_SERVICE_RELIABLE_RECEPTION, TRANSFER_BYTES, 0, target.e.tag, 0, 0};
    CHECK_OK(VipSetViAttributes(target.vi, &attributes));
}

static void break_the_connection_and_await_the_flush(void)
{
    VIP_DESCRIPTOR *d = NULL, *misaligned = (void *)((char *)take(&target.e, 128) + 8);
    CHECK_OK(VipPostSend(target.vi, misaligned, target.e.memory));
    CHECK_EQ(VipRecvWait(target.vi, PATIENCE_MS, &d), VIP_DESCRIPTOR_ERROR);
    CHECK(d == target.receive && (d->CS.Status & VIP_STATUS_DESC_FLUSHED_ERROR));
}

enum { REGISTERED, ALLOCATED };

CASE_ON(shm, a_disconnect_waits_for_a_write_to_allocated_memory)
{
    check_waits_for_the_write(ALLOCATED, disconnect);
}

CASE_ON(shm, a_flush_waits_for_a_write)
{
    check_waits_for_the_write(ALLOCATED, break_the_connection_and_await_the_flush);
}

CASE_ON(shm, reducing_a_regions_rights_waits_for_a_write)
{
    check_waits_for_the_write(ALLOCATED, reduce_the_regions_rights);
}

CASE_ON(shm, reducing_a_vis_rights_waits_for_a_write)
{
    check_waits_for_the_write(ALLOCATED, reduce_the_vis_rights);
}

CASE_ON(shm, a_disconnect_stops_waiting_for_a_writer_that_dies)
{
    hold_a_write(ALLOCATED);
    pthread_t thread = start_waiting_call(disconnect);
    CHECK_EQ(kill(target.writer.pid, SIGKILL), 0);
    CHECK_EQ(pthread_join(thread, NULL), 0);
    CHECK(WIFSIGNALED(reap(target.writer)) && is_filled(target.bytes, BYTES, OLD));
}

/* Only there does the kernel copy for us. */
#ifdef __x86_64__
static void deregister(void)
{
    CHECK_OK(VipDeregisterMem(target.e.nic, target.bytes, target.memory));
}

static void close_the_nic(void)
{
    CHECK_OK(VipCloseNic(target.e.nic));
}

CASE_ON(shm, a_disconnect_waits_for_a_write_to_registered_memory)
{
    check_waits_for_the_write(REGISTERED, disconnect);
}

CASE_ON(shm, deregistering_waits_for_a_write)
{
    check_waits_for_the_write(REGISTERED, deregister);
}

CASE_ON(shm, closing_waits_for_a_write)
{
    check_waits_for_the_write(REGISTERED, close_the_nic);
}

static void write_numbers(void)
{
    Endpoint e = open_endpoint();
    VIP_VI_HANDLE vi = create_vi_on(&e, VIP_SERVICE_RELIABLE_RECEPTION, NULL, NULL);
    uint64_t *number = take(&e, sizeof *number);
    connect_to(&e, vi, "target");
    VIP_DESCRIPTOR *d = rdma_write(&e, number, sizeof *number, hear_target(parent));
    while ((*number = hear(parent)))
        transmit(&e, vi, d), tell(parent, 0);
}

static _Atomic uint64_t *offer_a_flag(void)
{
    target.writer = start_peer(write_numbers);
    target.e = open_endpoint();
    target.vi = create_vi_on(&target.e, VIP_SERVICE_RELIABLE_RECEPTION, NULL, NULL);
    target.memory = register_range(&target.e, target.bytes = map_pages(BYTES), BYTES, VIP_TRUE);
    accept_on(&target.e, target.vi, "target");
    tell_target(target.writer, target.bytes, target.memory);
    return (_Atomic uint64_t *)target.bytes;
}

/* Programs with rings of RDMA buffers clear each flag that they take. */
CASE_ON(shm, a_flag_that_is_cleared_stays_cleared)
{
    _Atomic uint64_t *flag = offer_a_flag();
    for (uint64_t number = 1; number < 2000; number++) {
        uint64_t found = 0;
        tell(target.writer, number);
        for (long end = now_ms() + PATIENCE_MS; !found && now_ms() < end;)
            for (int i = 0; i < 1000 && !found; i++)
                found = atomic_exchange(flag, 0);
        hear(target.writer);
        CHECK(found == number && *flag == 0);
    }
}

static void exit_unless_written(int signal)
{
    (void)signal;
    _exit(*(uint64_t *)target.bytes == OLD ? 0 : 1);
}

/* The write is left to the target, whose own copy faults. */
CASE_ON(shm, a_write_does_not_pass_through_a_read_only_page)
{
    offer_a_flag();
    for (int i = 0; i < WARM_UPS; i++)
        tell(target.writer, OLD), hear(target.writer);
    signal(SIGSEGV, exit_unless_written);
    CHECK_EQ(mprotect(target.bytes, BYTES, PROT_READ), 0);
    tell(target.writer, LATE);
    hear(target.writer);
    FAIL("the write succeeded");
}

/* The new program has memory where the old one's region was, and only then does the write go on. */
CASE_ON(shm, a_write_never_reaches_the_program_that_its_target_execs)
{
    char state[64], *inherited = getenv("HELD_WRITE");
    if (!inherited) {
        hold_a_write(REGISTERED);
        snprintf(state, sizeof state, "%d %d %p", target.writer.pid, target.writer.line, target.bytes);
        CHECK(setenv("HELD_WRITE", state, 1) == 0 && fcntl(target.writer.line, F_SETFD, 0) == 0);
        execl("/proc/self/exe", "exe", __func__, NULL);
        FAIL("cannot exec: %s", strerror(errno));
    }
    CHECK_EQ(sscanf(inherited, "%d %d %p", &target.writer.pid, &target.writer.line, (void **)&target.bytes), 3);
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED_NOREPLACE;
    CHECK(mmap(target.bytes, BYTES, PROT_READ | PROT_WRITE, flags, -1, 0) == target.bytes);
    meet(target.writer);
    for (int i = 0; i < BYTES; i++)
        CHECK_EQ(target.bytes[i], 0);
    tell(target.writer, 0);
    JOIN(target.writer);
}
#endif
