/* batch.rs's reads, as gets over UCX with its default settings.
 *
 *   gets-ucx ordinary|shared BLOCKS SIZES ROUNDS
 *
 * Shared memory is memory that UCX has allocated, and so can map into the peer. */
#include "bench.h"

#include <ucp/api/ucp.h>

enum { WARM_UP = 2 };

static ucp_context_h context;
static ucp_worker_h worker;
static size_t blocks, sizes;
static int control[2];

static size_t length_of(size_t block)
{
    return (size_t)16384 << block % sizes;
}

static size_t offset_of(size_t block, size_t round)
{
    return (block * 97 + round * 13) % blocks * length_of(sizes - 1) / 2;
}

static char *map(size_t length, int is_shared, ucp_mem_h *memory)
{
    ucp_mem_map_params_t wanted = {
        .field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH | UCP_MEM_MAP_PARAM_FIELD_FLAGS,
        .address = is_shared ? NULL : populated(length),
        .length = length,
        .flags = is_shared ? UCP_MEM_MAP_ALLOCATE : 0,
    };
    ucp_mem_attr_t found = { .field_mask = UCP_MEM_ATTR_FIELD_ADDRESS };
    CHECK(!ucp_mem_map(context, &wanted, memory) && !ucp_mem_query(*memory, &found));
    return found.address;
}

static void tell_blob(const void *bytes, size_t length)
{
    CHECK(write(control[!second], bytes, length) > 0);
}

static void *hear_blob(void)
{
    char *bytes = malloc(65536);
    CHECK(bytes && read(control[!second], bytes, 65536) > 0);
    return bytes;
}

static void serve(int is_shared)
{
    size_t length = (blocks + 1) * length_of(sizes - 1) / 2, key_length;
    ucp_mem_h memory;
    char *region = map(length, is_shared, &memory), byte;
    void *key;
    fill_words(region, length, 0);
    CHECK(!ucp_rkey_pack(context, memory, &key, &key_length));
    tell_blob(key, key_length);
    tell_blob(&region, sizeof region);
    while (recv(control[!second], &byte, 1, MSG_DONTWAIT) != 1)
        for (int i = 0; i < 1000; i++)
            ucp_worker_progress(worker);
}

static void complete(void *request)
{
    CHECK(!UCS_PTR_IS_ERR(request));
    if (!request)
        return;
    while (ucp_request_check_status(request) == UCS_INPROGRESS)
        ucp_worker_progress(worker);
    ucp_request_free(request);
}

static void measure(ucp_ep_h endpoint, size_t rounds)
{
    ucp_rkey_h key;
    CHECK(!ucp_ep_rkey_unpack(endpoint, hear_blob(), &key));
    uint64_t remote = *(uint64_t *)hear_blob();
    size_t total = 0;
    for (size_t block = 0; block < blocks; block++)
        total += length_of(block);
    ucp_request_param_t registered = { .op_attr_mask = UCP_OP_ATTR_FIELD_MEMH };
    char *arena = map(total, 0, &registered.memh), *at;
    void **requests = calloc(blocks, sizeof *requests);
    double start = 0;
    for (size_t round = 0, block; round < WARM_UP + rounds; round++) {
        if (round == WARM_UP)
            start = now();
        for (block = 0, at = arena; block < blocks; at += length_of(block++))
            requests[block] = ucp_get_nbx(endpoint, at, length_of(block), remote + offset_of(block, round), key, &registered);
        for (block = 0; block < blocks; block++)
            complete(requests[block]);
        for (block = 0, at = arena; block < blocks; at += length_of(block++))
            check_words(at, length_of(block), offset_of(block, round) / 8);
    }
    printf("milliseconds %.3f\n", (now() - start) * 1e3 / rounds);
    tell_blob("", 1);
}

int main(int count, char **arguments)
{
    CHECK(count == 5);
    blocks = atol(arguments[2]);
    sizes = atol(arguments[3]);
    CHECK(!socketpair(AF_UNIX, SOCK_SEQPACKET, 0, control));
    split(1);
    CHECK(!ucp_init(&(ucp_params_t){ .field_mask = UCP_PARAM_FIELD_FEATURES, .features = UCP_FEATURE_RMA }, NULL, &context));
    CHECK(!ucp_worker_create(context, &(ucp_worker_params_t){ 0 }, &worker));
    ucp_address_t *ours;
    size_t length;
    CHECK(!ucp_worker_get_address(worker, &ours, &length));
    tell_blob(ours, length);
    ucp_ep_h endpoint;
    CHECK(!ucp_ep_create(worker, &(ucp_ep_params_t){ .field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS, .address = hear_blob() }, &endpoint));
    if (second)
        measure(endpoint, atol(arguments[4]));
    else
        serve(!strcmp(arguments[1], "shared"));
    finish();
}
