/*
 * Checked traffic on one VI, for the tests and the benchmark of rails.
 *
 *   traffic MODE LEVEL          the server, under the name of its level: 1, 2 or 4
 *   traffic MODE LEVEL HOST     the client
 *
 * mixed    sends, writes, reads and atomics until the file `stop` appears. The client keeps the count
 *          of rounds in the file rounds-LEVEL, and at the end prints the longest round.
 * stream   1 MiB sends for 3 s. The client prints the megabytes a second.
 * latency  8 B ping-pong for 2 s. The client prints the microseconds one way.
 */
#include "node.h"

#include <fcntl.h>

enum { SHIFTS = 4096, LONGEST = 256 << 10, DEPTH = 2 };

/* What the server opens to the client. A write ends where `written` does. */
typedef struct {
    uint64_t written[LONGEST / 8], readable[LONGEST / 8 + SHIFTS], counter;
} Window;

static VIP_VI_HANDLE vi;
static int level;
static uint64_t *pattern;

static double seconds(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec + now.tv_nsec / 1e9;
}

static const uint64_t *data_of_round(uint64_t round)
{
    return pattern + round % SHIFTS;
}

/* Both ends know each round's lengths: as many small as large, on both sides of every threshold. */
static size_t length_in(uint64_t round, int which)
{
    uint64_t bits = (4 * round + which) * 0x9E3779B97F4A7C15 >> 32;
    return 8 + bits / 8 % ((bits & 1 ? LONGEST : bits & 2 ? 20000 : 200) / 8) * 8;
}

static void post(VIP_DESCRIPTOR *send, const void *buffer, size_t len)
{
    send->DS[send->CS.SegCount - 1].Local = (VIP_DATA_SEGMENT){{.Address = (void *)buffer}, node.memory, len};
    send->CS.Length = len;
    CHECK_OK(VipPostSend(vi, send, node.memory));
}

static void expect(VIP_DESCRIPTOR *receive)
{
    CHECK_OK(VipPostRecv(vi, receive, node.memory));
}

static VIP_DESCRIPTOR *receive_of(size_t len)
{
    VIP_DESCRIPTOR *receive = message(&node, take(&node, len), len);
    expect(receive);
    return receive;
}

static void require_data(const void *buffer, uint64_t round, size_t len, const char *what)
{
    REQUIRE(!memcmp(buffer, data_of_round(round), len), "the %s of round %lu is wrong", what, round);
}

/* It clears what was written, so a write that lands again or late is seen before the next. */
static void serve_mixed(void)
{
    static const uint64_t zeros[LONGEST / 8];
    Window *window = (Window *)map_pages(sizeof *window);
    VIP_MEM_ATTRIBUTES rights = {node.tag, VIP_TRUE, VIP_TRUE};
    VIP_ADDRESS_SEGMENT *address = take(&node, sizeof *address);
    VIP_DESCRIPTOR *send = message(&node, NULL, 0), *receive = receive_of(LONGEST);
    memcpy(window->readable, pattern, sizeof window->readable);
    CHECK_OK(VipRegisterMem(node.nic, window, sizeof *window, &rights, &address->Handle));
    address->Data.Address = window;
    post(send, address, sizeof *address);
    sent(vi);
    for (uint64_t round = 0;; round++) {
        size_t len = length_in(round, 0);
        uint64_t *end = window->written + LONGEST / 8, *start = end - len / 8;
        for (long limit = now_ms() + LONG_WAIT_MS; !__atomic_load_n(end - 1, __ATOMIC_ACQUIRE); usleep(200))
            REQUIRE(now_ms() < limit, "the write of round %lu has not come", round);
        require_data(start, round, len, "write");
        memset(start, 0, len);
        received(vi);
        if (receive->CS.Length == 0)
            break;
        CHECK_EQ(receive->CS.Length, length_in(round, 1));
        require_data(data_of(receive), round, receive->CS.Length, "message");
        REQUIRE(!memcmp(window->written, zeros, LONGEST), "a write landed again in round %lu", round);
        expect(receive);
        post(send, data_of_round(round), length_in(round, 2));
        sent(vi);
    }
    post(send, NULL, 0);
    sent(vi);
}

static void read_and_add(VIP_ADDRESS_SEGMENT window, uint64_t round)
{
    static VIP_DESCRIPTOR *read;
    static VIPX_ATOMIC_DESCRIPTOR *add;
    static char *sink;
    if (!read) {
        sink = take(&node, LONGEST), add = take(&node, sizeof *add);
        read = rdma_write(&node, NULL, 0, window);
        read->CS.Control = VIP_CONTROL_OP_RDMAREAD;
    }
    read->DS[0].Remote.Data.AddressBits =
        window.Data.AddressBits + offsetof(Window, readable) + round % SHIFTS * 8;
    post(read, sink, length_in(round, 3));
    window.Data.AddressBits += offsetof(Window, counter);
    *add = (VIPX_ATOMIC_DESCRIPTOR){{.Control = VIPX_CONTROL_OP_FETCH_ADD, .SegCount = 2}, window, 0, 1};
    CHECK_OK(VipxPostAtomic(vi, add, node.memory));
    CHECK(sent(vi) == read);
    require_data(sink, round, length_in(round, 3), "read");
    sent(vi);
    CHECK_EQ(add->Value, round);
}

static void drive_mixed(void)
{
    char name[16];
    snprintf(name, sizeof name, "rounds-%d", level);
    int progress = open(name, O_WRONLY | O_CREAT, 0644);
    VIP_DESCRIPTOR *receive = receive_of(LONGEST), *send = message(&node, NULL, 0);
    VIP_ADDRESS_SEGMENT window = *(VIP_ADDRESS_SEGMENT *)data_of(received(vi));
    VIP_DESCRIPTOR *write = rdma_write(&node, NULL, 0, window);
    double longest = 0;
    for (uint64_t round = 0, is_last = 0; !is_last; round++) {
        double began = seconds();
        is_last = !access("stop", F_OK);
        expect(receive);
        write->DS[0].Remote.Data.AddressBits = window.Data.AddressBits + LONGEST - length_in(round, 0);
        post(write, data_of_round(round), length_in(round, 0));
        post(send, data_of_round(round), is_last ? 0 : length_in(round, 1));
        CHECK(sent(vi) == write && sent(vi) == send);
        if (level != VIP_SERVICE_UNRELIABLE && !is_last)
            read_and_add(window, round);
        received(vi);
        CHECK_EQ(receive->CS.Length, is_last ? 0 : length_in(round, 2));
        require_data(data_of(receive), round, receive->CS.Length, "reply");
        if (round > 3 && seconds() - began > longest)
            longest = seconds() - began;
        char count[16];
        CHECK(pwrite(progress, count, snprintf(count, sizeof count, "%9lu\n", round + 1), 0) > 0);
    }
    printf("result %.3f\n", longest);
}

/* Checks each message, and answers those that are short. */
static void serve_messages(void)
{
    VIP_DESCRIPTOR *send = message(&node, NULL, 0);
    for (int i = 0; i < DEPTH + 1; i++)
        receive_of(TRANSFER_BYTES);
    for (uint64_t round = 0, len = 1; len; round++) {
        VIP_DESCRIPTOR *receive = received(vi);
        require_data(data_of(receive), round, len = receive->CS.Length, "message");
        if (len <= 8) {
            post(send, data_of_round(round), len);
            sent(vi);
        }
        if (len)
            expect(receive);
    }
}

/* Gives the seconds that each message took, after a quarter of the time has passed unmeasured. */
static double drive_messages(size_t len, double duration)
{
    VIP_DESCRIPTOR *receive = receive_of(8), *send;
    uint64_t round = 0, counted = 0;
    for (int i = 0; i < (len > 8 ? DEPTH : 1); i++)
        post(message(&node, NULL, 0), data_of_round(round++), len);
    double began = seconds(), from = 0, now;
    for (;; post(send, data_of_round(round++), len)) {
        send = sent(vi);
        if (len <= 8)
            expect(received(vi));
        now = seconds();
        counted += from != 0;
        if (from && now >= from + duration)
            break;
        if (!from && now >= began + duration / 4)
            from = now;
    }
    post(send, NULL, 0);
    CHECK(received(vi) == receive);
    return (now - from) / counted;
}

int main(int argc, char **argv)
{
    REQUIRE(argc == 3 || argc == 4, "usage: traffic mixed|stream|latency LEVEL [HOST]");
    int is_mixed = !strcmp(argv[1], "mixed");
    open_node();
    level = atoi(argv[2]);
    pattern = take(&node, TRANSFER_BYTES + 8 * SHIFTS);
    for (uint64_t i = 0; i < TRANSFER_BYTES / 8 + SHIFTS; i++)
        pattern[i] = (i + 1) * 0x9E3779B97F4A7C15;
    VIP_VI_ATTRIBUTES attributes = {level | VIP_SERVICE_DFC, TRANSFER_BYTES, 0, node.tag, VIP_TRUE,
                                    level != VIP_SERVICE_UNRELIABLE};
    CHECK_OK(VipCreateVi(node.nic, &attributes, NULL, NULL, &vi));
    if (argc == 3) {
        accept_on(&node, vi, argv[2]);
        is_mixed ? serve_mixed() : serve_messages();
    } else {
        Address own = named(node.nic, ""), to = named_at(argv[3], argv[2]);
        request(vi, &own, &to);
        get_ready();
        if (is_mixed)
            drive_mixed();
        else if (!strcmp(argv[1], "stream"))
            printf("result %.4g\n", TRANSFER_BYTES / drive_messages(TRANSFER_BYTES, 3) / 1e6);
        else
            printf("result %.4g\n", drive_messages(8, 2) / 2 * 1e6);
    }
    CHECK_OK(VipDisconnect(vi));
    CHECK_OK(VipCloseNic(node.nic));
    return 0;
}
