/*
 * The processor's work for one message: one thread sends on one VI, and receives on another.
 *
 *   overhead pingpong|stream|write BYTES ROUNDS [copies]
 *
 * Prints the nanoseconds for each message. With `copies`, which needs the ideal NIC, it prints how many
 * bytes the processor copies for each. Those are all that the device does not itself read from the
 * program's memory, and all that it does not itself write there.
 */
#include "bench.h"

#include <dlfcn.h>

enum { BURST = 32 };

static VIP_VI_HANDLE vis[2];
static VIP_DESCRIPTOR *sends[2][BURST];
static int burst, is_write;

static void run(long rounds)
{
    for (long round = 0; round < rounds; round++) {
        int from = burst == 1 && round % 2;
        for (int i = 0; i < burst; i++)
            post_send(vis[from], sends[from][i]);
        for (int i = 0; i < burst; i++)
            spin_on(VipSendDone, vis[from]);
        for (int i = 0; i < burst && !is_write; i++)
            post_recv(vis[!from], spin_on(VipRecvDone, vis[!from]));
    }
}

/* The bytes that the ideal NIC has read from and written to that range. */
static uint64_t moved_by_device(memory range, size_t len)
{
    uint64_t (*count)(void *, size_t) = dlsym(dlopen("libibverbs.so.1", RTLD_NOW), "ideal_nic_bytes_moved");
    CHECK(count);
    return count(range.at, len);
}

int main(int argc, char **argv)
{
    if (argc < 4)
        return fputs("usage: overhead pingpong|stream|write BYTES ROUNDS [copies]\n", stderr), 2;
    is_write = !strcmp(argv[1], "write");
    burst = strcmp(argv[1], "pingpong") ? BURST : 1;
    size_t size = atol(argv[2]), stride = (size + 63) & ~63ul, len = 4 * BURST * stride;
    long rounds = atol(argv[3]) / burst;
    own = open_endpoint();
    level |= VIP_SERVICE_DFC;
    memory all = registered(len), next = all;
    for (int end = 0; end < 2; end++) {
        vis[end] = create_large_vi(NULL);
        for (int i = 0; i < BURST; i++, next.at += 2 * stride) {
            memory inbox = { next.at + stride, next.handle };
            post_recv(vis[end], describe(NULL, inbox, size));
            sends[end][i] = describe(is_write ? &inbox : NULL, next, size);
        }
    }
    connect_here(own.nic, vis[0], vis[1]);
    run(rounds / 10 + 2);
    uint64_t moved = argc > 4 ? moved_by_device(all, len) : 0;
    double began = now();
    run(rounds);
    if (argc > 4)
        printf("%.0f\n", 2.0 * size - (double)(moved_by_device(all, len) - moved) / rounds / burst);
    else
        printf("%.1f\n", (now() - began) * 1e9 / rounds / burst);
}
