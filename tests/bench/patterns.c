/*
 * Transfers of one kind between two processes, eight at a time. Prints the microseconds for each.
 *
 *   patterns PATTERN BYTES COUNT [UNTIMED]
 *
 * The patterns are stream, pingpong, write, write-immediate, write-then-send and read. Both ends sleep
 * while they wait, so that an emulated processor has time for its device. UNTIMED transfers come first.
 */
#include "bench.h"

enum { DEPTH = 8 };

static const char *pattern;
static size_t size;
static VIP_VI_HANDLE vi;
static VIP_DESCRIPTOR *transfers[DEPTH], *notes[DEPTH];

static int is(const char *name)
{
    return !strcmp(pattern, name);
}

static void start(int slot)
{
    post_send(vi, transfers[slot]);
    if (is("write-then-send"))
        post_send(vi, notes[slot]);
}

static void finish_oldest(void)
{
    VIP_DESCRIPTOR *done;
    for (int left = is("write-then-send") ? 2 : 1; left; left--)
        CHECK_OK(VipSendWait(vi, PATIENCE_MS, &done));
}

static void receive(void)
{
    VIP_DESCRIPTOR *done;
    CHECK_OK(VipRecvWait(vi, PATIENCE_MS, &done));
    post_recv(vi, done);
}

static double run(int count)
{
    meet(other);
    double began = now();
    for (int i = 0; i < count; i++) {
        if (is("pingpong")) {
            if (!second)
                receive();
            start(0);
            if (second)
                receive();
            finish_oldest();
        } else if (second) {
            if (i >= DEPTH)
                finish_oldest();
            start(i % DEPTH);
        } else if (!is("write") && !is("read")) {
            receive();
        }
    }
    for (int i = 0; second && !is("pingpong") && i < DEPTH && i < count; i++)
        finish_oldest();
    meet(other);
    return (now() - began) * 1e6 / count / (is("pingpong") ? 2 : 1);
}

int main(int argc, char **argv)
{
    if (argc < 4)
        return fputs("usage: patterns PATTERN BYTES COUNT [UNTIMED]\n", stderr), 2;
    pattern = argv[1], size = atol(argv[2]);
    split(0);
    own = open_endpoint();
    level |= VIP_SERVICE_DFC;
    vi = connect_across(create_large_vi(NULL));
    memory local = registered(DEPTH * size), inbox = registered(DEPTH * size), remote = swap(registered(DEPTH * size));
    for (int i = 0; i < DEPTH; i++, local.at += size, inbox.at += size, remote.at += size) {
        transfers[i] = describe(is("stream") || is("pingpong") ? NULL : &remote, local, size);
        if (is("read"))
            transfers[i]->CS.Control = VIP_CONTROL_OP_RDMAREAD;
        if (is("write-immediate"))
            transfers[i]->CS.Control |= VIP_CONTROL_IMMEDIATE;
        notes[i] = describe(NULL, local, 8);
        post_recv(vi, describe(NULL, inbox, size));
    }
    run(argc > 4 ? atoi(argv[4]) : 3);
    double each = run(atoi(argv[3]));
    finish();
    printf("%.0f\n", each);
}
