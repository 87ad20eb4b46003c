/*
 * The stress test's account of its descriptors: each comes back once, in order and intact, however
 * many threads post to a queue and take from it.
 */
#ifndef LEDGER_H
#define LEDGER_H

#include "../../support/c/process.h"

enum { POOL_SLOTS = 128, BUFFER_BYTES = 72 << 10, TARGET_BYTES = 16 << 10, QUEUE_DEPTH = 8 };

typedef struct {
    pthread_mutex_t posting; /* makes the tickets follow the order of the queue */
    uint32_t tickets;
    _Atomic uint64_t last_ticket, last_message;
    atomic_int depth;
} Queue;

/* What had come back before a dequeue began. Whatever that dequeue yields must be later. */
typedef struct {
    uint64_t ticket, message;
} Floor;

enum { FREE, HELD, POSTED };

typedef struct {
    _Alignas(64) VIP_DESCRIPTOR descriptor;
    atomic_int state;
    Queue *queue; /* null on a shared receive queue */
    uint32_t ticket, length, offset;
    _Alignas(8) unsigned char buffer[BUFFER_BYTES];
} Slot;

typedef struct {
    Slot *slots;
    VIP_MEM_HANDLE memory;
} Pool;

static atomic_long messages, rdma_writes, rdma_reads, flushes;

static inline void tally(atomic_long *counter)
{
    atomic_fetch_add_explicit(counter, 1, memory_order_relaxed);
}

static inline Slot *claim_slot(Pool *pool, uint32_t length)
{
    for (unsigned i = 0, start = below(POOL_SLOTS); i < POOL_SLOTS; i++) {
        Slot *slot = &pool->slots[(start + i) % POOL_SLOTS];
        if (!atomic_compare_exchange_strong(&slot->state, &(int){FREE}, HELD))
            continue;
        slot->descriptor = (VIP_DESCRIPTOR){.CS = {.SegCount = 1, .Length = length}};
        slot->descriptor.DS[0].Local =
            (VIP_DATA_SEGMENT){{.Address = slot->buffer}, pool->memory, length};
        slot->length = length;
        slot->queue = NULL;
        return slot;
    }
    return NULL;
}

static inline Floor floor_of(Queue *queue)
{
    return (Floor){queue->last_ticket, queue->last_message};
}

static inline void raise_to(_Atomic uint64_t *highest, uint64_t value)
{
    uint64_t seen = *highest;
    while (seen < value && !atomic_compare_exchange_weak(highest, &seen, value))
        continue;
}

/* A VI only ever hears from its partner, whose tickets travel as immediate data. */
static inline void check_message(Queue *queue, Floor floor, Slot *slot)
{
    VIP_CONTROL_SEGMENT *control = &slot->descriptor.CS;
    CHECK(control->ImmediateData > floor.message);
    raise_to(&queue->last_message, control->ImmediateData);
    CHECK(control->Length >= sizeof(uint32_t) && control->Length <= BUFFER_BYTES);
    CHECK_EQ(*(uint32_t *)slot->buffer, control->Length);
    CHECK(is_filled(slot->buffer + sizeof(uint32_t), control->Length - sizeof(uint32_t),
                    control->ImmediateData));
    tally(&messages);
}

static inline void release_slot(Slot *slot)
{
    CHECK_EQ(atomic_exchange(&slot->state, FREE), POSTED);
}

/* Accounts for a descriptor that came off `queue`. */
static inline void settle(Queue *queue, Floor floor, VIP_DESCRIPTOR *descriptor)
{
    Slot *slot = (Slot *)descriptor;
    CHECK_EQ(atomic_exchange(&slot->state, HELD), POSTED);
    uint32_t status = descriptor->CS.Status;
    CHECK(status & VIP_STATUS_DONE);
    CHECK_EQ(status & (VIP_STATUS_FORMAT_ERROR | VIP_STATUS_LENGTH_ERROR), 0);
    if (slot->queue) {
        CHECK(slot->queue == queue);
        CHECK(slot->ticket > floor.ticket);
        raise_to(&queue->last_ticket, slot->ticket);
        queue->depth--;
    }
    if (status & VIP_STATUS_ERROR_MASK) {
        tally(&flushes);
    } else if ((status & VIP_STATUS_OP_MASK) == VIP_STATUS_OP_RECEIVE) {
        check_message(queue, floor, slot);
    } else {
        CHECK_EQ(descriptor->CS.Length, slot->length);
        if ((status & VIP_STATUS_OP_MASK) == VIP_STATUS_OP_RDMA_WRITE)
            tally(&rdma_writes);
        if ((status & VIP_STATUS_OP_MASK) == VIP_STATUS_OP_RDMA_READ) {
            CHECK(is_filled(slot->buffer, slot->length, slot->offset));
            tally(&rdma_reads);
        }
    }
    slot->state = FREE;
}

typedef VIP_RETURN Post(VIP_VI_HANDLE, VIP_DESCRIPTOR *, VIP_MEM_HANDLE);

static inline VIP_RETURN post_slot(Post *post, VIP_VI_HANDLE vi, Queue *queue, Pool *pool,
                                   Slot *slot)
{
    pthread_mutex_lock(&queue->posting);
    slot->queue = queue;
    slot->ticket = ++queue->tickets;
    if (post == VipPostSend && slot->descriptor.CS.SegCount == 1) {
        slot->descriptor.CS.Control = VIP_CONTROL_IMMEDIATE;
        slot->descriptor.CS.ImmediateData = slot->ticket;
        *(uint32_t *)slot->buffer = slot->length;
        fill(slot->buffer + sizeof(uint32_t), slot->length - sizeof(uint32_t), slot->ticket);
    }
    queue->depth++;
    slot->state = POSTED;
    VIP_RETURN result = post(vi, &slot->descriptor, pool->memory);
    pthread_mutex_unlock(&queue->posting);
    if (result != VIP_SUCCESS) {
        queue->depth--;
        release_slot(slot);
    }
    return result;
}

#endif
