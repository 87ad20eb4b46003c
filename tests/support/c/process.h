/* Seeded choices, counts of what the process holds, and both ends of a connection in it. */
#ifndef PROCESS_H
#define PROCESS_H

#include "endpoint.h"

static _Thread_local uint64_t random_state __attribute__((unused));

/* SplitMix64, so that neighbouring seeds give unrelated choices. */
static inline unsigned below(unsigned limit)
{
    uint64_t z = random_state += 0x9e3779b97f4a7c15;
    z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9;
    z = (z ^ z >> 27) * 0x94d049bb133111eb;
    return (z ^ z >> 31) % limit;
}

static inline bool one_in(unsigned odds)
{
    return below(odds) == 0;
}

/* A number from the environment, such as TEST_VIPL_ROUNDS. */
static inline unsigned long setting(const char *name, unsigned long otherwise)
{
    const char *text = getenv(name);
    return text ? strtoul(text, NULL, 0) : otherwise;
}

/* Prints it too, so that a failure can be repeated. */
static inline unsigned long choose_seed(void)
{
    unsigned long seed = setting("TEST_VIPL_SEED", (now_ms() * 7919 + getpid()) % 1000000000);
    printf("TEST_VIPL_SEED=%lu\n", seed);
    return seed;
}

/* False if the file has gone, as that of a thread may at any time. */
static inline bool read_text(const char *path, char *text, size_t size)
{
    int fd = open(path, O_RDONLY | O_CLOEXEC);
    if (fd < 0)
        return false;
    ssize_t len = read(fd, text, size - 1);
    close(fd);
    text[len > 0 ? len : 0] = 0;
    return len > 0;
}

static inline long resident_kib(void)
{
    char text[4096];
    CHECK(read_text("/proc/self/smaps_rollup", text, sizeof text));
    return atol(strstr(text, "Rss:") + strlen("Rss:"));
}

/* The entries of a folder such as /proc/self/fd. */
static inline int count_entries(const char *path)
{
    int count = 0;
    DIR *folder = opendir(path);
    CHECK(folder);
    for (struct dirent *entry; (entry = readdir(folder));)
        count += entry->d_name[0] != '.';
    closedir(folder);
    return count;
}

static inline int descriptor_count(void)
{
    return count_entries("/proc/self/fd");
}

static inline int thread_count(void)
{
    return count_entries("/proc/self/task");
}

static inline int mapping_count(const char *name)
{
    char line[512];
    int count = 0;
    FILE *maps = fopen("/proc/self/maps", "re");
    CHECK(maps);
    while (fgets(line, sizeof line, maps))
        count += strstr(line, name) != NULL;
    fclose(maps);
    return count;
}

typedef struct {
    int descriptors, threads, mappings;
} Census;

static inline Census take_census(void)
{
    return (Census){descriptor_count(), thread_count(), mapping_count("memfd:vipl")};
}

/* Waits, because the kernel lists a thread for a moment after it has been joined. */
#define AWAIT_CENSUS(expected)                                             \
    do {                                                                   \
        AWAIT(thread_count() == (expected).threads);                       \
        AWAIT(descriptor_count() == (expected).descriptors);               \
        AWAIT(mapping_count("memfd:vipl") == (expected).mappings);         \
    } while (0)

static inline bool runs_on(const char *transport)
{
    const char *chosen = getenv("VIPL_TRANSPORTS");
    return strcmp(chosen ? chosen : "shm", transport) == 0;
}

static inline void close_endpoint(Endpoint *e)
{
    CHECK_OK(VipCloseNic(e->nic));
    CHECK_EQ(munmap(e->arena, ARENA_BYTES), 0);
}

/* Connects two VIs of this process, without a second thread. */
static inline void connect_here(VIP_NIC_HANDLE nic, VIP_VI_HANDLE first, VIP_VI_HANDLE second)
{
    VIP_VI_ATTRIBUTES attributes;
    char names[2][48];
    snprintf(names[0], sizeof names[0], "%d-%p", getpid(), first);
    snprintf(names[1], sizeof names[1], "%d-%p", getpid(), second);
    Address one = named(nic, names[0]), other = named(nic, names[1]);
    CHECK_OK(VipConnectPeerRequest(first, &one.net, &other.net, PATIENCE_MS));
    CHECK_OK(VipConnectPeerRequest(second, &other.net, &one.net, PATIENCE_MS));
    CHECK_OK(VipConnectPeerWait(first, &attributes));
    CHECK_OK(VipConnectPeerWait(second, &attributes));
}

static inline void check_carries(Endpoint *e, VIP_VI_HANDLE from, VIP_VI_HANDLE to, int number)
{
    post_receive(e, to, sizeof number);
    send_number(e, from, number);
    CHECK_EQ(received_number(to), number);
}

#endif
