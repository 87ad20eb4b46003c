/* The library works where a container refuses copies between processes, or has no /dev/shm. */
#include "../support/c/cases.h"
#include "../support/c/sandbox.h"

#include <sys/inotify.h>
#include <sys/mount.h>
#include <sys/uio.h>

enum { TARGET_BYTES = 256, LAPS = 20 };

static atomic_int refusals;
static bool is_lying;

/* As a sandbox may: it refuses the call, or does nothing and says that all went well. */
static void on_trapped_copy(int signal, siginfo_t *info, void *context)
{
    (void)signal, (void)info, (void)context;
#ifdef __x86_64__
    greg_t *registers = ((ucontext_t *)context)->uc_mcontext.gregs, total = 0;
    for (int i = 0; i < registers[REG_RDX]; i++)
        total += ((struct iovec *)registers[REG_RSI])[i].iov_len;
    registers[REG_RAX] = is_lying ? total : -EPERM;
#endif
    refusals++;
}

static void trap_copies(int write_call, int read_call)
{
    struct sigaction action = {.sa_sigaction = on_trapped_copy, .sa_flags = SA_SIGINFO};
    CHECK_EQ(sigaction(SIGSYS, &action, NULL), 0);
    filter_calls(write_call, read_call, SECCOMP_RET_TRAP);
}

static VIP_VI_HANDLE create_readable_vi(Endpoint *e)
{
    VIP_VI_ATTRIBUTES attributes = {VIP_SERVICE_RELIABLE_RECEPTION, TRANSFER_BYTES, 0, e->tag, 1, 1};
    VIP_VI_HANDLE vi;
    CHECK_OK(VipCreateVi(e->nic, &attributes, NULL, NULL, &vi));
    return vi;
}

/* It never polls, which is when the initiator turns to the kernel. */
static void be_a_passive_target(void)
{
    Endpoint e = open_endpoint();
    VIP_MEM_HANDLE memory;
    CHECK_OK(VipRegisterMem(e.nic, e.arena, TARGET_BYTES, &(VIP_MEM_ATTRIBUTES){e.tag, 1, 1},
                            &memory));
    accept_on(&e, create_readable_vi(&e), "target");
    tell_target(parent, e.arena, memory);
    for (unsigned lap; (lap = hear(parent)); tell(parent, 0))
        CHECK(is_filled(e.arena, TARGET_BYTES, lap));
}

typedef struct {
    Peer peer;
    Endpoint e;
    VIP_VI_HANDLE vi;
    VIP_ADDRESS_SEGMENT target;
    unsigned laps;
} Initiator;

static Initiator reach_a_target(void)
{
    Initiator own = {.peer = start_peer(be_a_passive_target), .e = open_endpoint()};
    own.vi = create_readable_vi(&own.e);
    connect_to(&own.e, own.vi, "target");
    own.target = hear_target(own.peer);
    return own;
}

static void write_only(Initiator *own)
{
    own->e.used = 0;
    void *data = take(&own->e, TARGET_BYTES);
    fill(data, TARGET_BYTES, ++own->laps);
    transmit(&own->e, own->vi, rdma_write(&own->e, data, TARGET_BYTES, own->target));
    tell(own->peer, own->laps);
    hear(own->peer);
}

static void write_and_read_back(Initiator *own)
{
    write_only(own);
    void *copy = memset(take(&own->e, TARGET_BYTES), 0, TARGET_BYTES);
    VIP_DESCRIPTOR *d = rdma_write(&own->e, copy, TARGET_BYTES, own->target);
    d->CS.Control = VIP_CONTROL_OP_RDMAREAD;
    transmit(&own->e, own->vi, d);
    CHECK(is_filled(copy, TARGET_BYTES, own->laps));
}

static bool tries_the_kernel(void)
{
#ifdef __x86_64__
    return runs_on("shm");
#else
    return false;
#endif
}

/* After one refusal the library asks no more, so a write must be the first to meet it. */
static void carry_on_past_the_refusal(Initiator *own)
{
    AWAIT((write_only(own), refusals || !tries_the_kernel()));
    for (int i = 0; i < LAPS; i++)
        write_and_read_back(own);
    CHECK_EQ(refusals, tries_the_kernel());
    tell(own->peer, 0);
    JOIN(own->peer);
}

CASE(rdma_works_where_refused_from_the_start)
{
    trap_copies(SYS_process_vm_writev, SYS_process_vm_readv);
    Initiator own = reach_a_target();
    carry_on_past_the_refusal(&own);
}

CASE(rdma_works_where_refused_later_on)
{
    Initiator own = reach_a_target();
    for (int i = 0; i < LAPS; i++)
        write_only(&own);
    trap_copies(SYS_process_vm_writev, SYS_process_vm_readv);
    carry_on_past_the_refusal(&own);
}

CASE(rdma_works_where_a_sandbox_only_pretends_to_read)
{
    is_lying = true;
    trap_copies(SYS_process_vm_readv, SYS_process_vm_readv);
    Initiator own = reach_a_target();
    carry_on_past_the_refusal(&own);
}

CASE(rdma_works_where_a_sandbox_only_pretends_to_write)
{
    is_lying = true;
    trap_copies(SYS_process_vm_writev, SYS_process_vm_writev);
    Initiator own = reach_a_target();
    carry_on_past_the_refusal(&own);
}

static bool write_text(const char *path, const char *format, unsigned id)
{
    FILE *file = fopen(path, "we");
    return file && fprintf(file, format, id, id) > 0 && fclose(file) == 0;
}

/* Gives this process and its children a /dev/shm of their own, if the kernel allows that. */
static bool replace_dev_shm(unsigned long flags)
{
    unsigned user = getuid(), group = getgid();
    return unshare(CLONE_NEWUSER | CLONE_NEWNS) == 0
           && write_text("/proc/self/setgroups", "deny", 0)
           && write_text("/proc/self/uid_map", "%u %u 1", user)
           && write_text("/proc/self/gid_map", "%u %u 1", group)
           && mount("none", "/dev/shm", "tmpfs", flags, NULL) == 0;
}

static void use_every_kind_of_shared_memory(void)
{
    void *allocated;
    VIP_MEM_HANDLE memory;
    Initiator own = reach_a_target();
    CHECK_OK(VipxAllocMem(own.e.nic, 4096, &(VIP_MEM_ATTRIBUTES){own.e.tag, 1, 1}, &allocated,
                          &memory));
    write_and_read_back(&own);
    CHECK_EQ(mapping_count("/dev/shm"), 0);
    tell(own.peer, 0);
    JOIN(own.peer);
    close_endpoint(&own.e);
}

CASE(makes_nothing_in_dev_shm)
{
    int watcher = inotify_init1(IN_NONBLOCK | IN_CLOEXEC);
    char event[4096];
    /* The machine's own is not watched, as other programs use it. */
    if (replace_dev_shm(0))
        CHECK(inotify_add_watch(watcher, "/dev/shm", IN_ALL_EVENTS) >= 0);
    else
        printf("no private /dev/shm (%s), so only mappings are checked\n", strerror(errno));
    use_every_kind_of_shared_memory();
    CHECK(read(watcher, event, sizeof event) < 0 && errno == EAGAIN);
}

CASE(works_with_a_read_only_dev_shm)
{
    if (!replace_dev_shm(MS_RDONLY))
        printf("no private /dev/shm (%s), so only mappings are checked\n", strerror(errno));
    use_every_kind_of_shared_memory();
}
