/* A peer that scribbles over the shared rings breaks its own VI and nothing else. */
#include "../support/c/cases.h"

#include <poll.h>

enum { RECEIVES = 16, SENDS = 8, BUFFER_BYTES = 20000, GUARD_BYTES = 4096, GUARD = 0xa5 };
enum { STRIDE = GUARD_BYTES + BUFFER_BYTES, FENCED_BYTES = RECEIVES * STRIDE + GUARD_BYTES };

/* The counters, grants and records all lie this near the start. */
enum { CONTROL_BYTES = 40 << 10 };

enum { RANDOM_BYTES, ALL_ONES, FLIPPED_BITS, SMALL_NUMBERS, STYLES };

static int style;

/* A second mapping, since the library unmaps its own as soon as it notices the damage. */
static volatile uint64_t *map_rings(size_t *words)
{
    char line[512];
    uintptr_t start, end;
    FILE *maps = fopen("/proc/self/maps", "re");
    CHECK_EQ(mapping_count("memfd:vipl-rings"), 1);
    while (fgets(line, sizeof line, maps) && !strstr(line, "memfd:vipl-rings"))
        continue;
    fclose(maps);
    CHECK_EQ(sscanf(line, "%lx-%lx", &start, &end), 2);
    *words = (end - start) / 8;
    void *rings = mremap((void *)start, 0, end - start, MREMAP_MAYMOVE);
    CHECK(rings != MAP_FAILED);
    return rings;
}

/* Damage to real records gets past more of the reader's checks than noise does. */
static void scribble(volatile uint64_t *rings, size_t words)
{
    for (size_t i = 0; i < (style == ALL_ONES ? words : CONTROL_BYTES / 8); i++) {
        if (style == RANDOM_BYTES)
            rings[i] = (uint64_t)below(~0u) << 32 | below(~0u);
        else if (style == ALL_ONES)
            rings[i] = ~0ull;
        else if (style == FLIPPED_BITS && rings[i] && one_in(8))
            rings[i] ^= 1ull << below(64);
        else if (style == SMALL_NUMBERS && one_in(16))
            rings[i] = below(1 << below(20));
    }
}

static void be_the_scribbler(void)
{
    size_t words;
    Endpoint e = open_endpoint();
    VIP_VI_HANDLE vi = create_vi(&e);
    connect_to(&e, vi, "victim");
    tell_target(parent, e.arena + ARENA_BYTES / 2, e.memory);
    volatile uint64_t *rings = map_rings(&words);
    /* The victim stands still meanwhile, so that it finds the records only once they are damaged. */
    hear(parent);
    CHECK_EQ(kill(parent.pid, SIGSTOP), 0);
    for (int i = 0; i < RECEIVES / 2; i++)
        CHECK_OK(VipPostSend(vi, message(&e, e.arena, below(one_in(2) ? 40 : BUFFER_BYTES)),
                             e.memory));
    scribble(rings, words);
    CHECK_EQ(kill(parent.pid, SIGCONT), 0);
    /*
     * It lives on until the victim is done, or its death would free the victim of any wait. And it
     * polls: with noise for a doorbell and for its records, it would only look like a stopped peer.
     */
    tell(parent, 0);
    while (poll(&(struct pollfd){parent.line, POLLIN, 0}, 1, 1) == 0)
        VipRecvDone(vi, &(VIP_DESCRIPTOR *){NULL});
    hear(parent);
}

static void check_all_come_back(VIP_RETURN (*done)(VIP_VI_HANDLE, VIP_DESCRIPTOR **),
                                VIP_VI_HANDLE vi, VIP_DESCRIPTOR **posted, int count)
{
    for (int i = 0; i <= count; i++) {
        VIP_DESCRIPTOR *d;
        done(vi, &d);
        CHECK(d == (i < count ? posted[i] : NULL));
        CHECK(!d || d->CS.Status & VIP_STATUS_ERROR_MASK || d->CS.Length <= BUFFER_BYTES);
    }
}

static bool is_guard(const char *bytes, size_t len)
{
    return (unsigned char)bytes[0] == GUARD && memcmp(bytes, bytes + 1, len - 1) == 0;
}

/* Returns whether the VI broke. */
static bool play_round(void)
{
    Peer peer = start_peer(be_the_scribbler);
    Endpoint e = open_endpoint();
    /* With no right to RDMA, only a receive may bring the peer's bytes in. */
    VIP_VI_ATTRIBUTES attributes = {VIP_SERVICE_RELIABLE_DELIVERY, TRANSFER_BYTES, 0, e.tag, 0, 0};
    VIP_VI_HANDLE vi, bystanders[] = {create_vi(&e), create_vi(&e)};
    VIP_DESCRIPTOR *receives[RECEIVES], *sends[SENDS];
    CHECK_OK(VipCreateVi(e.nic, &attributes, NULL, NULL, &vi));
    char *fenced = memset(take(&e, FENCED_BYTES), GUARD, FENCED_BYTES);
    for (int i = 0; i < RECEIVES; i++) {
        receives[i] = message(&e, fenced + i * STRIDE + GUARD_BYTES, BUFFER_BYTES);
        CHECK_OK(VipPostRecv(vi, receives[i], e.memory));
    }
    connect_here(e.nic, bystanders[0], bystanders[1]);
    accept_on(&e, vi, "victim");
    VIP_ADDRESS_SEGMENT target = hear_target(peer);
    meet(peer);
    for (int i = 0; i < SENDS; i++) {
        sends[i] = i % 2 ? rdma_write(&e, fenced, 64, target) : message(&e, fenced, BUFFER_BYTES);
        CHECK_OK(VipPostSend(vi, sends[i], e.memory));
        check_carries(&e, bystanders[i % 2], bystanders[!(i % 2)], i);
    }
    /* Lighter damage may miss every word that is read. */
    if (style == RANDOM_BYTES || style == ALL_ONES)
        AWAIT(state_of(vi) == VIP_STATE_ERROR);
    bool is_broken = state_of(vi) == VIP_STATE_ERROR;
    CHECK_OK(VipDisconnect(vi));
    check_all_come_back(VipSendDone, vi, sends, SENDS);
    check_all_come_back(VipRecvDone, vi, receives, RECEIVES);
    CHECK_OK(VipDestroyVi(vi));
    check_carries(&e, bystanders[0], bystanders[1], SENDS);
    for (int i = 0; i <= RECEIVES; i++)
        CHECK(is_guard(fenced + i * STRIDE, GUARD_BYTES));
    CHECK_OK(VipDeregisterMem(e.nic, e.arena, e.memory));
    close_endpoint(&e);
    tell(peer, 0);
    JOIN(peer);
    return is_broken;
}

CASE_ON(shm, a_scribbler_breaks_only_its_own_vi)
{
    unsigned long rounds = setting("TEST_VIPL_ROUNDS", 24), seed = choose_seed(), broken = 0;
    Census before = take_census();
    for (unsigned long round = 0; round < rounds; round++) {
        alarm(DEADLINE_S);
        random_state = seed + round;
        style = round % STYLES;
        broken += play_round();
    }
    AWAIT_CENSUS(before);
    printf("the VI broke in %lu of %lu rounds\n", broken, rounds);
}
