/* Tags and registration as old programs use them. */
#include "../support/c/cases.h"

#include <sys/resource.h>
#include <sys/shm.h>

enum { LARGE = 200000 };

static void use_untagged_vi(Side *s)
{
    Endpoint untagged = s->e;
    untagged.tag = NULL;
    s->vi = create_vi(&untagged);
}

/* Writes a pattern to each target that it hears of, and announces it, until a null one. */
static void write_to_targets(Side *s)
{
    char *buffer = take(&s->e, LARGE);
    fill(buffer, LARGE, 5);
    link_up(s);
    for (VIP_ADDRESS_SEGMENT target; (target = hear_target(s->peer)).Data.Address;) {
        CHECK_OK(VipPostSend(s->vi, rdma_write(&s->e, buffer, LARGE, target), s->e.memory));
        post_number(&s->e, s->vi, 7);
    }
}

static void check_writable(Side *s, void *start, VIP_MEM_HANDLE memory)
{
    memset(start, 0, LARGE);
    post_receive(&s->e, s->vi, sizeof(int));
    tell_target(s->peer, start, memory);
    CHECK_EQ(received_number(s->vi), 7);
    CHECK(is_filled(start, LARGE, 5));
}

static void finish_writer(Side *s)
{
    tell_target(s->peer, NULL, 0);
    finish_pair(s);
}

static void write_from_untagged_vi(Side *s)
{
    use_untagged_vi(s);
    write_to_targets(s);
}

/* ARMCI creates its VIs with a null tag, and registers its memory under a real one. */
CASE(null_tag_vi_reaches_tagged_memory)
{
    Side s = start_pair(write_from_untagged_vi);
    use_untagged_vi(&s);
    link_up(&s);
    check_writable(&s, take(&s.e, LARGE), s.e.memory);
    finish_writer(&s);
}

static void check_write_is_refused(Side *s, char *start, VIP_MEM_HANDLE memory)
{
    memset(start, 0, LARGE);
    CHECK_OK(VipErrorCallback(s->e.nic, NULL, record_error));
    tell_target(s->peer, start, memory);
    AWAIT(reported_errors & 1 << VIP_ERROR_RDMAW_PROT);
    CHECK(start[0] == 0 && memcmp(start, start + 1, LARGE - 1) == 0);
}

CASE(real_tags_stay_apart)
{
    Side s = start_pair(write_to_targets);
    Endpoint other = s.e;
    char *buffer = take(&s.e, LARGE);
    CHECK_OK(VipCreatePtag(s.e.nic, &other.tag));
    link_up(&s);
    check_write_is_refused(&s, buffer, register_range(&other, buffer, LARGE, VIP_TRUE));
    finish_writer(&s);
}

static void untag_memory(Side *s)
{
    CHECK_OK(VipRegisterMem(s->e.nic, s->e.arena, ARENA_BYTES, NULL, &s->e.memory));
}

static void send_from_untagged_memory(Side *s)
{
    untag_memory(s);
    link_up(s);
    send_number(&s->e, s->vi, 7);
}

static void send_without_tags(Side *s)
{
    use_untagged_vi(s);
    send_from_untagged_memory(s);
}

/* MPICH.NT creates no tag, and registers memory with a null pointer for its attributes. */
CASE(null_attributes_mean_no_tag_and_no_rdma)
{
    Side s = start_pair(send_without_tags);
    VIP_MEM_ATTRIBUTES rights;
    use_untagged_vi(&s);
    untag_memory(&s);
    CHECK_OK(VipQueryMem(s.e.nic, s.e.arena, s.e.memory, &rights));
    CHECK(!rights.Ptag && !rights.EnableRdmaWrite && !rights.EnableRdmaRead);
    post_receive(&s.e, s.vi, sizeof(int));
    link_up(&s);
    CHECK_EQ(received_number(s.vi), 7);
    finish_pair(&s);
}

CASE(tagged_vi_uses_untagged_memory)
{
    Side s = start_pair(send_from_untagged_memory);
    untag_memory(&s);
    post_receive(&s.e, s.vi, sizeof(int));
    link_up(&s);
    CHECK_EQ(received_number(s.vi), 7);
    finish_pair(&s);
}

CASE(peer_of_tagged_vi_cannot_write_untagged_memory)
{
    Side s = start_pair(write_to_targets);
    Endpoint untagged = s.e;
    char *buffer = take(&s.e, LARGE);
    untagged.tag = NULL;
    link_up(&s);
    check_write_is_refused(&s, buffer, register_range(&untagged, buffer, LARGE, VIP_TRUE));
    finish_writer(&s);
}

/*
 * ARMCI and MP_Lite register around each large message, and ARMCI and Iometer use the handles 0 and
 * all ones as signals. There are more rounds than regions, so a slot that is not freed shows.
 */
CASE(handles_never_run_out_and_are_never_signals)
{
    Endpoint e = open_endpoint();
    VIP_NIC_ATTRIBUTES limits;
    CHECK_OK(VipQueryNic(e.nic, &limits));
    for (VIP_ULONG i = 0; i <= limits.MaxRegisterRegions; i++) {
        VIP_MEM_HANDLE memory = register_range(&e, e.arena, LARGE, VIP_TRUE);
        CHECK(memory != 0 && memory != 0xFFFFFFFF);
        CHECK_OK(VipDeregisterMem(e.nic, e.arena, memory));
    }
}

/* ARMCI registers one unaligned range twice, with different rights. */
CASE(rights_belong_to_the_handle)
{
    Side s = start_pair(write_to_targets);
    char *odd = (char *)take(&s.e, LARGE + 64) + 3;
    VIP_MEM_HANDLE writable = register_range(&s.e, odd, LARGE, VIP_TRUE);
    VIP_MEM_HANDLE closed = register_range(&s.e, odd, LARGE, VIP_FALSE);
    link_up(&s);
    check_writable(&s, odd, writable);
    CHECK(odd[-1] == 0 && odd[LARGE] == 0);
    check_write_is_refused(&s, odd, closed);
    finish_writer(&s);
}

/* MP_Lite, ARMCI and Madeleine register whatever buffer their caller passes. */
CASE(any_kind_of_memory_with_no_locked_pages)
{
    static char in_data[LARGE];
    char on_stack[LARGE];
    CHECK_EQ(setrlimit(RLIMIT_MEMLOCK, &(struct rlimit){0, 0}), 0);
    Side s = start_pair(write_to_targets);
    int segment = shmget(IPC_PRIVATE, LARGE, 0600);
    char *places[] = {in_data, on_stack, malloc(LARGE), shmat(segment, NULL, 0)};
    CHECK_EQ(shmctl(segment, IPC_RMID, NULL), 0);
    link_up(&s);
    for (int i = 0; i < COUNT(places); i++)
        check_writable(&s, places[i], register_range(&s.e, places[i], LARGE, VIP_TRUE));
    finish_writer(&s);
}

static const char constant[] = "this lies in read-only pages";

static void send_constant(Side *s)
{
    VIP_DESCRIPTOR *d = message(&s->e, constant, sizeof constant);
    d->DS[0].Local.Handle = register_range(&s->e, constant, sizeof constant, VIP_TRUE);
    link_up(s);
    transmit(&s->e, s->vi, d);
}

/* MP_Lite asks for RDMA write even on buffers that it only sends from. */
CASE(constant_data_registered_as_writable)
{
    Side s = start_pair(send_constant);
    post_receive(&s.e, s.vi, 64);
    link_up(&s);
    CHECK_EQ(strcmp(data_of(received(s.vi)), constant), 0);
    finish_pair(&s);
}

/* MP_Lite caches a registration while NetPIPE frees the memory and gets the address back. */
CASE(registration_outlives_its_pages)
{
    Side s = start_pair(write_to_targets);
    char *pages = map_pages(LARGE);
    VIP_MEM_HANDLE memory = register_range(&s.e, pages, LARGE, VIP_TRUE);
    link_up(&s);
    check_writable(&s, pages, memory);
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED;
    CHECK(mmap(pages, LARGE, PROT_READ | PROT_WRITE, flags, -1, 0) == pages);
    check_writable(&s, pages, memory);
    CHECK_EQ(munmap(pages, LARGE), 0);
    CHECK_OK(VipDeregisterMem(s.e.nic, pages, memory));
    finish_writer(&s);
}

/* ARMCI posts receives that are longer than what is left of their region. */
CASE(receive_may_claim_more_than_its_region)
{
    Side s = start_pair(send_constant);
    VIP_DESCRIPTOR *d = message(&s.e, take(&s.e, 64), 65536);
    d->DS[0].Local.Handle = register_range(&s.e, data_of(d), sizeof constant, VIP_FALSE);
    CHECK_OK(VipPostRecv(s.vi, d, s.e.memory));
    link_up(&s);
    CHECK_EQ(strcmp(data_of(received(s.vi)), constant), 0);
    finish_pair(&s);
}
