/*
 * A receiver on this host copies a long message straight from the sender's VipxAllocMem memory.
 * Neither program can tell, whatever the other does meanwhile.
 */
#include "../support/c/cases.h"

#include <sys/resource.h>

enum { BYTES = 600000, WARM_UPS = 20, LAST = 99 };

typedef struct {
    char *bytes;
    VIP_DESCRIPTOR *send;
} Source;

static Source allocate(Side *side)
{
    Source source = {.send = message(&side->e, NULL, BYTES)};
    VIP_DATA_SEGMENT *segment = &source.send->DS[0].Local;
    CHECK_OK(VipxAllocMem(side->e.nic, 2 * BYTES, &(VIP_MEM_ATTRIBUTES){side->e.tag, 0, 0},
                          &segment->Data.Address, &segment->Handle));
    source.bytes = segment->Data.Address;
    return source;
}

static void free_source(Side *side, Source source)
{
    CHECK_OK(VipxFreeMem(side->e.nic, source.bytes, source.send->DS[0].Local.Handle));
}

/* Each message has a length and a place of its own. */
static size_t length_of(int number)
{
    return BYTES - number % 9 * 32771;
}

static void post(Side *side, Source source, int number)
{
    VIP_DATA_SEGMENT *segment = &source.send->DS[0].Local;
    segment->Data.Address = source.bytes + number * 4099 % BYTES;
    source.send->CS.Length = segment->Length = length_of(number);
    fill(segment->Data.Address, segment->Length, number);
    CHECK_OK(VipPostSend(side->vi, source.send, side->e.memory));
}

/* A buffer is the program's again as soon as its send has completed. */
static void complete_and_overwrite(Side *side, Source source)
{
    CHECK(sent(side->vi) == source.send);
    memset(source.bytes, 0xEE, 2 * BYTES);
}

/* It polls, since a receiver that sleeps gets its messages through the ring. */
static void expect(Side *side, int number)
{
    static VIP_DESCRIPTOR *receive;
    VIP_DESCRIPTOR *done;
    VIP_RETURN result;
    if (!receive) {
        /* The second segment starts in the middle of a chunk. */
        receive = take(&side->e, sizeof *receive);
        *receive = *message(&side->e, take(&side->e, BYTES), 70001);
        receive->CS.SegCount = 2;
        receive->DS[1].Local = (VIP_DATA_SEGMENT){
            {.Address = (char *)data_of(receive) + 70001}, side->e.memory, BYTES - 70001};
    }
    CHECK_OK(VipPostRecv(side->vi, receive, side->e.memory));
    for (int polls = 0; (result = VipRecvDone(side->vi, &done)) == VIP_NOT_DONE; polls++)
        if (number == LAST && polls == 1000)
            tell(side->peer, 0);
    CHECK_OK(result);
    CHECK_EQ(done->CS.Length, length_of(number));
    CHECK(is_filled(data_of(done), length_of(number), number));
}

static void receive_all(Side *receiver)
{
    link_up(receiver);
    for (int number = 0; number < WARM_UPS; number++)
        expect(receiver, number);
    expect(receiver, LAST);
}

/* It returns once the receiver is polling for the last message. */
static Source warm_up(Side *sender, void (*receiver)(Side *))
{
    pair_level = VIP_SERVICE_RELIABLE_DELIVERY | VIP_SERVICE_DFC;
    *sender = start_pair(receiver);
    Source source = allocate(sender);
    link_up(sender);
    for (int number = 0; number < WARM_UPS; number++) {
        post(sender, source, number);
        complete_and_overwrite(sender, source);
    }
    hear(sender->peer);
    return source;
}

static void stop(Peer peer)
{
    CHECK(kill(peer.pid, SIGSTOP) == 0 && waitpid(peer.pid, NULL, WUNTRACED) > 0);
}

CASE_ON(shm, a_send_completes_while_its_receiver_is_stopped)
{
    Side sender;
    Source source = warm_up(&sender, receive_all);
    stop(sender.peer);
    post(&sender, source, LAST);
    complete_and_overwrite(&sender, source);
    CHECK_EQ(kill(sender.peer.pid, SIGCONT), 0);
    finish_pair(&sender);
}

CASE_ON(shm, a_send_completes_while_its_receiver_is_stopped_and_its_sender_makes_no_call)
{
    Side sender;
    Source source = warm_up(&sender, receive_all);
    stop(sender.peer);
    post(&sender, source, LAST);
    AWAIT(*(volatile VIP_UINT32 *)&source.send->CS.Status & VIP_STATUS_DONE);
    complete_and_overwrite(&sender, source);
    CHECK_EQ(kill(sender.peer.pid, SIGCONT), 0);
    finish_pair(&sender);
}

CASE_ON(shm, a_message_outlasts_the_freeing_of_its_buffer)
{
    Side sender;
    Source source = warm_up(&sender, receive_all);
    stop(sender.peer);
    post(&sender, source, LAST);
    free_source(&sender, source);
    CHECK(sent(sender.vi) == source.send);
    CHECK_EQ(kill(sender.peer.pid, SIGCONT), 0);
    finish_pair(&sender);
}

CASE_ON(shm, a_disconnect_pushes_the_message_out_to_a_stopped_receiver)
{
    Side sender;
    Source source = warm_up(&sender, receive_all);
    stop(sender.peer);
    post(&sender, source, LAST);
    CHECK_OK(VipDisconnect(sender.vi));
    complete_and_overwrite(&sender, source);
    CHECK_EQ(kill(sender.peer.pid, SIGCONT), 0);
    finish_pair(&sender);
}

static void receive_all_and_disconnect(Side *receiver)
{
    receive_all(receiver);
    CHECK_OK(VipDisconnect(receiver->vi));
    tell(receiver->peer, 0);
}

CASE_ON(shm, a_send_succeeds_though_its_receiver_disconnects_at_once)
{
    Side sender;
    Source source = warm_up(&sender, receive_all_and_disconnect);
    post(&sender, source, LAST);
    hear(sender.peer);
    complete_and_overwrite(&sender, source);
    finish_pair(&sender);
}

static void receive_all_without_room_for_a_file(Side *receiver)
{
    link_up(receiver);
    CHECK_EQ(setrlimit(RLIMIT_NOFILE, &(struct rlimit){0, 0}), 0);
    send_number(&receiver->e, receiver->vi, 0);
    for (int number = 0; number < WARM_UPS; number++)
        expect(receiver, number);
}

CASE_ON(shm, messages_reach_a_receiver_that_cannot_map_the_memory)
{
    pair_level = VIP_SERVICE_RELIABLE_DELIVERY | VIP_SERVICE_DFC;
    Side sender = start_pair(receive_all_without_room_for_a_file);
    Source source = allocate(&sender);
    post_receive(&sender.e, sender.vi, sizeof(int));
    link_up(&sender);
    received(sender.vi);
    for (int number = 0; number < WARM_UPS; number++) {
        post(&sender, source, number);
        complete_and_overwrite(&sender, source);
    }
    finish_pair(&sender);
}

static void receive_until_mapped(Side *receiver)
{
    link_up(receiver);
    for (bool is_mapped = false; !is_mapped; tell(receiver->peer, is_mapped)) {
        expect(receiver, LAST);
        is_mapped = mapping_count("vipl-memory") == 1;
    }
    AWAIT(mapping_count("vipl-memory") == 0);
}

CASE_ON(shm, the_receiver_maps_the_memory_until_it_is_freed)
{
    pair_level = VIP_SERVICE_RELIABLE_DELIVERY | VIP_SERVICE_DFC;
    Side sender = start_pair(receive_until_mapped);
    Source source = allocate(&sender);
    link_up(&sender);
    do {
        hear(sender.peer);
        post(&sender, source, LAST);
        complete_and_overwrite(&sender, source);
    } while (!hear(sender.peer));
    free_source(&sender, source);
    finish_pair(&sender);
}
