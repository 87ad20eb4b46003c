/*
 * The objects that the stress test's threads share. Their records last the whole round, so a
 * thread may use one whose handle has died, which is the point.
 */
#ifndef OBJECTS_H
#define OBJECTS_H

#include "ledger.h"

enum { SEND, RECV };
enum { NICS = 2, PLACES = 3, MAX_PAIRS = 128, MAX_SHARED = 64 };
enum { ALIVE, ENDED_BY_THREAD, ENDED_BY_HANDLER };

typedef struct Nic Nic;

typedef struct {
    void *_Atomic handle;
    atomic_int fate; /* set once its destroy or close has returned */
    Nic *nic;
} Object;

struct Nic {
    Object object;
    VIP_PROTECTION_HANDLE tag;
    Pool pool;
    Object *_Atomic cq, *_Atomic srq;
    Object cqs[MAX_SHARED], srqs[MAX_SHARED];
    atomic_int cqs_made, srqs_made;
};

/* Byte i always holds pattern byte i: writes bring the same bytes, and reads check them. */
typedef struct {
    void *address;
    VIP_MEM_HANDLE memory;
    bool is_allocated;
} Target;

typedef struct Vi {
    Object object;
    struct Vi *partner;
    Object *cqs[2], *srq;
    Queue queues[2];
    Address address;
    pthread_mutex_t aiming;
    Target target;
} Vi;

typedef struct Leftover {
    struct Leftover *next;
    void *memory;
} Leftover;

typedef struct {
    bool may_close, may_suspend;
    atomic_bool is_over;
    Nic nics[NICS];
    Vi vis[MAX_PAIRS][2];
    atomic_int pairs_made;
    Vi *_Atomic places[PLACES];
    Leftover *_Atomic leftovers;
} Round;

static Round *round_;
static atomic_long destroys, destroys_by_handlers, closes_by_handlers;
static _Thread_local bool is_handler, has_torn_down;

#define ON(code) (1u << VIP_##code)

/* Any handle may have died by the time of the call, and a suspended process refuses new work. */
#define TRY(call, allowed) allow(call, allowed, #call)

static inline VIP_RETURN allow(VIP_RETURN result, unsigned allowed, const char *call)
{
    allowed |= ON(SUCCESS) | ON(INVALID_PARAMETER) | (round_->may_suspend ? ON(INVALID_STATE) : 0);
    if (!(allowed >> result & 1))
        FAIL("%s gave %s", call, VipxReturnText(result));
    return result;
}

/* For memory that the library may use until its NIC has closed. */
static inline void *free_with_round(void *memory)
{
    Leftover *leftover = malloc(sizeof *leftover);
    CHECK(leftover && memory);
    leftover->memory = memory;
    leftover->next = atomic_exchange(&round_->leftovers, leftover);
    return memory;
}

static inline bool end_object(Object *object, VIP_RETURN (*end)(void *), unsigned refusals)
{
    has_torn_down = true;
    if (TRY(end(object->handle), refusals) != VIP_SUCCESS)
        return false;
    int fate = is_handler ? ENDED_BY_HANDLER : ENDED_BY_THREAD;
    CHECK_EQ(atomic_exchange(&object->fate, fate), ALIVE);
    return true;
}

static inline void renew_cq(Nic *nic)
{
    int index = nic->cqs_made++;
    VIP_CQ_HANDLE cq;
    if (index >= MAX_SHARED || TRY(VipCreateCQ(nic->object.handle, 1 + below(8), &cq), 0))
        return;
    nic->cqs[index].nic = nic;
    nic->cqs[index].handle = cq;
    nic->cq = &nic->cqs[index];
}

static inline void renew_srq(Nic *nic)
{
    int index = nic->srqs_made++;
    VIPX_SRQ_HANDLE srq;
    if (index >= MAX_SHARED
        || TRY(VipxCreateSrq(nic->object.handle, nic->tag, &srq), ON(INVALID_PTAG)))
        return;
    nic->srqs[index].nic = nic;
    nic->srqs[index].handle = srq;
    nic->srq = &nic->srqs[index];
}

static inline void reclaim_all(Object *srq)
{
    VIP_DESCRIPTOR *descriptor;
    while (TRY(VipxSrqReclaim(srq->handle, &descriptor), ON(NOT_DONE) | ON(DESCRIPTOR_ERROR))
           == VIP_SUCCESS)
        release_slot((Slot *)descriptor);
}

static inline Target make_target(Nic *nic)
{
    VIP_MEM_ATTRIBUTES rights = {nic->tag, VIP_TRUE, VIP_TRUE};
    VIP_NIC_HANDLE handle = nic->object.handle;
    /* Allocated memory bars a suspend, and a close would unmap it under the fill. */
    Target target = {.is_allocated = !round_->may_suspend && !round_->may_close && one_in(2)};
    if (target.is_allocated) {
        /*
         * The rights come after the fill, as a registration does. The ring also orders the fill
         * before any RDMA, but ThreadSanitizer cannot follow that from one mapping to the other.
         */
        VIP_MEM_ATTRIBUTES none = {nic->tag, VIP_FALSE, VIP_FALSE};
        CHECK_OK(VipxAllocMem(handle, TARGET_BYTES, &none, &target.address, &target.memory));
        fill(target.address, TARGET_BYTES, 0);
        CHECK_OK(VipSetMemAttributes(handle, target.address, target.memory, &rights));
        return target;
    }
    CHECK(target.address = malloc(TARGET_BYTES));
    fill(target.address, TARGET_BYTES, 0);
    if (!TRY(VipRegisterMem(handle, target.address, TARGET_BYTES, &rights, &target.memory),
             ON(INVALID_PTAG)))
        return target;
    free(target.address);
    return (Target){0};
}

/* Freeing at once lets a sanitizer see any late access. */
static inline void drop_target(Nic *nic, Target target)
{
    if (target.is_allocated) {
        CHECK_OK(VipxFreeMem(nic->object.handle, target.address, target.memory));
    } else if (target.address) {
        if (TRY(VipDeregisterMem(nic->object.handle, target.address, target.memory), 0))
            free_with_round(target.address);
        else
            free(target.address);
    }
}

static inline bool make_vi(Vi *vi, int level)
{
    Nic *nic = vi->object.nic;
    VIP_BOOLEAN reads = !(level & VIP_SERVICE_UNRELIABLE);
    VIP_VI_ATTRIBUTES attributes = {level, BUFFER_BYTES, 0, nic->tag, VIP_TRUE, reads};
    VIP_CQ_HANDLE cqs[2] = {NULL, NULL};
    VIP_VI_HANDLE handle;
    for (int side = SEND; side <= RECV; side++)
        if (one_in(3))
            cqs[side] = (vi->cqs[side] = nic->cq)->handle;
    vi->srq = one_in(4) ? nic->srq : NULL;
    if (TRY(vi->srq ? VipxCreateViWithSrq(nic->object.handle, &attributes, cqs[SEND], cqs[RECV],
                                          vi->srq->handle, &handle)
                    : VipCreateVi(nic->object.handle, &attributes, cqs[SEND], cqs[RECV], &handle),
            ON(INVALID_PTAG)))
        return false;
    vi->target = make_target(nic);
    vi->object.handle = handle;
    return true;
}

static inline Vi *find_vi(VIP_VI_HANDLE handle)
{
    for (int pair = 0; pair < MAX_PAIRS; pair++)
        for (int end = 0; end < 2; end++)
            if (round_->vis[pair][end].object.handle == handle)
                return &round_->vis[pair][end];
    FAIL("the library named a VI that was never made");
}

/* Dequeues one descriptor, if it can. A negative time-out polls. */
static inline bool dequeue(Vi *vi, int side, long timeout)
{
    VIP_DESCRIPTOR *descriptor = NULL;
    VIP_VI_HANDLE handle = vi->object.handle;
    Floor floor = floor_of(&vi->queues[side]);
    if (timeout < 0 || vi->cqs[side])
        TRY((side == SEND ? VipSendDone : VipRecvDone)(handle, &descriptor),
            ON(NOT_DONE) | ON(DESCRIPTOR_ERROR));
    else
        TRY((side == SEND ? VipSendWait : VipRecvWait)(handle, timeout, &descriptor),
            ON(TIMEOUT) | ON(DESCRIPTOR_ERROR));
    if (descriptor)
        settle(&vi->queues[side], floor, descriptor);
    return descriptor;
}

static inline bool tear_down(Vi *vi)
{
    TRY(VipDisconnect(vi->object.handle), 0);
    for (int side = SEND; side <= RECV; side++)
        while (dequeue(vi, side, -1))
            continue;
    if (!end_object(&vi->object, VipDestroyVi, ON(INVALID_STATE) | ON(ERROR_RESOURCE)))
        return false;
    tally(is_handler ? &destroys_by_handlers : &destroys);
    return true;
}

static inline void open_nic(Nic *nic, VIP_ERROR_HANDLER on_error)
{
    VIP_NIC_HANDLE handle;
    CHECK_OK(VipOpenNic("nic0", &handle));
    nic->object.handle = handle;
    nic->object.nic = nic;
    CHECK_OK(VipCreatePtag(handle, &nic->tag));
    nic->pool.slots = (Slot *)map_pages(POOL_SLOTS * sizeof(Slot));
    CHECK_OK(VipRegisterMem(handle, nic->pool.slots, POOL_SLOTS * sizeof(Slot),
                            &(VIP_MEM_ATTRIBUTES){nic->tag, 0, 0}, &nic->pool.memory));
    CHECK_OK(VipErrorCallback(handle, nic, on_error));
    renew_cq(nic);
    renew_srq(nic);
}

static inline void open_round(long number, VIP_ERROR_HANDLER on_error)
{
    CHECK(round_ = calloc(1, sizeof *round_));
    round_->may_close = number % 2 == 1;
    round_->may_suspend = number % 4 == 2 || number % 16 == 15;
    for (int i = 0; i < NICS; i++)
        open_nic(&round_->nics[i], on_error);
    for (int i = 0; i < 2 * MAX_PAIRS; i++) {
        Vi *vi = &round_->vis[i / 2][i % 2];
        long name[] = {getpid(), number, i};
        vi->object.nic = &round_->nics[below(NICS)];
        vi->partner = &round_->vis[i / 2][!(i % 2)];
        vi->address = address_on(vi->object.nic->object.handle, name, sizeof name);
        pthread_mutex_init(&vi->aiming, NULL);
        for (int side = SEND; side <= RECV; side++)
            pthread_mutex_init(&vi->queues[side].posting, NULL);
    }
}

static inline bool is_open(Object *object)
{
    return object->handle && object->fate == ALIVE && object->nic->object.fate == ALIVE;
}

/* Nothing else posts or connects by now, so each destroy must succeed at the first try. */
static inline void empty_nic(Nic *nic)
{
    for (int i = 0; i < 2 * MAX_PAIRS; i++) {
        Vi *vi = &round_->vis[i / 2][i % 2];
        if (vi->object.nic != nic)
            continue;
        if (is_open(&vi->object))
            CHECK(tear_down(vi));
        drop_target(nic, vi->target);
    }
    for (int i = 0; i < MAX_SHARED; i++) {
        if (is_open(&nic->cqs[i]))
            CHECK(end_object(&nic->cqs[i], VipDestroyCQ, 0));
        if (is_open(&nic->srqs[i])) {
            reclaim_all(&nic->srqs[i]);
            CHECK(end_object(&nic->srqs[i], VipxDestroySrq, 0));
        }
    }
}

static inline void audit_and_close(Nic *nic)
{
    if (!is_open(&nic->object))
        return;
    for (int i = 0; i < POOL_SLOTS; i++)
        CHECK_EQ(nic->pool.slots[i].state, FREE);
    CHECK_OK(VipDeregisterMem(nic->object.handle, nic->pool.slots, nic->pool.memory));
    /* This is refused unless every count on the tag has returned to zero. */
    CHECK_OK(VipDestroyPtag(nic->object.handle, nic->tag));
    CHECK(end_object(&nic->object, VipCloseNic, 0));
}

static inline void free_round(void)
{
    for (int i = 0; i < NICS; i++)
        CHECK_EQ(munmap(round_->nics[i].pool.slots, POOL_SLOTS * sizeof(Slot)), 0);
    for (Leftover *leftover; (leftover = round_->leftovers); free(leftover)) {
        round_->leftovers = leftover->next;
        free(leftover->memory);
    }
    free(round_);
}

#endif
