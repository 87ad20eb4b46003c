/* Encryption is a guest too: it allocates nothing for a message, and leaves no key behind. */
#include "../support/c/cases.h"

#include <fcntl.h>

/* Of the calling thread, which seals and opens its own messages. */
static _Thread_local long allocations;

void *__libc_malloc(size_t), *__libc_calloc(size_t, size_t), *__libc_realloc(void *, size_t);

void *malloc(size_t size)
{
    allocations++;
    return __libc_malloc(size);
}

void *calloc(size_t count, size_t size)
{
    allocations++;
    return __libc_calloc(count, size);
}

void *realloc(void *block, size_t size)
{
    allocations++;
    return __libc_realloc(block, size);
}

static void link_up_encrypted(Side *side)
{
    VIP_BOOLEAN is_encrypted = VIP_FALSE;
    CHECK_EQ(VipxQueryEncryption(side->vi, &is_encrypted), VIP_INVALID_STATE);
    link_up(side);
    CHECK_OK(VipxQueryEncryption(side->vi, &is_encrypted));
    CHECK_EQ(is_encrypted, VIP_TRUE);
}

static Side start_encrypted_pair(void (*client)(Side *))
{
    setenv("VIPL_ENCRYPT", "always", 1);
    pair_level = VIP_SERVICE_RELIABLE_DELIVERY | VIP_SERVICE_DFC;
    return start_pair(client);
}

static void trade(Side *side)
{
    post_receive(&side->e, side->vi, sizeof(int));
    send_number(&side->e, side->vi, 7);
    CHECK_EQ(received_number(side->vi), 7);
}

enum { SCHEDULE_WORDS = 60 };

/* In an expanded AES-256 key, three words in four are the XOR of two earlier ones. */
static bool is_key_schedule(const uint32_t *words)
{
    for (int i = 9; i < SCHEDULE_WORDS; i++)
        if (i % 4 != 0 && (words[i] == 0 || words[i] != (words[i - 1] ^ words[i - 8])))
            return false;
    return true;
}

/* Searches what a checkpoint would hold: heaps, stacks and all other private, writable memory. */
static int keys_in_memory(void)
{
    enum { CHUNK = 1 << 20 };
    uint32_t *copy = mmap(NULL, CHUNK, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    FILE *maps = fopen("/proc/self/maps", "re");
    int memory = open("/proc/self/mem", O_RDONLY | O_CLOEXEC), found = 0;
    CHECK(copy != MAP_FAILED && maps && memory >= 0);
    char rights[5];
    for (unsigned long at, end; fscanf(maps, "%lx-%lx %4s%*[^\n]", &at, &end, rights) == 3;) {
        while (strcmp(rights, "rw-p") == 0 && at + 4 * SCHEDULE_WORDS <= end) {
            ssize_t got = pread(memory, copy, end - at < CHUNK ? end - at : CHUNK, at);
            if (got < 4 * SCHEDULE_WORDS)
                break;
            size_t places = got / 4 - SCHEDULE_WORDS + 1;
            for (size_t i = 0; i < places; i++)
                found += is_key_schedule(copy + i);
            at += 4 * places;
        }
    }
    fclose(maps);
    close(memory);
    munmap(copy, CHUNK);
    return found;
}

/* Each message is a record, and a key is renewed after 65,536 of them. One thread polls both ends,
 * as a wait that sleeps allocates on any transport. */
static void *send_past_a_new_key(void *unused)
{
    Endpoint e = open_endpoint();
    VIP_VI_HANDLE from = create_vi(&e), to = create_vi(&e);
    VIP_DESCRIPTOR *out = message(&e, take(&e, sizeof(int)), sizeof(int)), *done;
    VIP_DESCRIPTOR *in = message(&e, take(&e, sizeof(int)), sizeof(int));
    connect_here(e.nic, from, to);
    long before = allocations;
    for (int round = 0; round < 66000; round++) {
        *(int *)data_of(out) = round;
        CHECK_OK(VipPostRecv(to, in, e.memory));
        CHECK_OK(VipPostSend(from, out, e.memory));
        AWAIT(VipSendDone(from, &done) == VIP_SUCCESS);
        AWAIT(VipRecvDone(to, &done) == VIP_SUCCESS);
        CHECK_EQ(*(int *)data_of(in), round);
    }
    /* Lists grow at first, and the progress thread's mailbox takes a block now and then. */
    if (allocations - before > 660)
        FAIL("66,000 messages took %ld allocations", allocations - before);
    return unused;
}

/* The C library keeps the stack of a thread that has ended, so the search covers it. */
CASE_ON(tcp, messages_allocate_nothing_and_a_new_key_leaves_no_copy)
{
    pthread_t thread;
    setenv("VIPL_ENCRYPT", "always", 1);
    CHECK_EQ(pthread_create(&thread, NULL, send_past_a_new_key, NULL), 0);
    CHECK_EQ(pthread_join(thread, NULL), 0);
    /* Two at each end. */
    CHECK_EQ(keys_in_memory(), 4);
}

static void trade_before_and_after(Side *side)
{
    link_up_encrypted(side);
    trade(side);
    hear(side->peer);
    trade(side);
}

CASE_ON(tcp, a_suspend_wipes_the_keys)
{
    Side server = start_encrypted_pair(trade_before_and_after);
    link_up_encrypted(&server);
    trade(&server);
    /* One for each direction. That also shows that the search can find them. */
    CHECK_EQ(keys_in_memory(), 2);
    CHECK_OK(VipxSuspend(PATIENCE_MS, 0));
    CHECK_EQ(keys_in_memory(), 0);
    CHECK_OK(VipxResume());
    tell(server.peer, 0);
    trade(&server);
    CHECK_EQ(keys_in_memory(), 2);
    finish_pair(&server);
}

/* The child has a copy of the keys and their nonces, so it must never seal anything. */
CASE_ON(tcp, a_forked_child_cannot_use_the_keys)
{
    Side server = start_encrypted_pair(trade_before_and_after);
    link_up_encrypted(&server);
    trade(&server);
    pid_t child = fork();
    if (child == 0) {
        VIP_DESCRIPTOR *d = message(&server.e, take(&server.e, 8), 8);
        CHECK_EQ(VipPostSend(server.vi, d, server.e.memory), VIP_INVALID_PARAMETER);
        exit(0);
    }
    int status;
    CHECK(waitpid(child, &status, 0) == child && status == 0);
    tell(server.peer, 0);
    trade(&server);
    finish_pair(&server);
}
