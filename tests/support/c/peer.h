/* Other processes, and a line to each that is apart from the library under test. */
#ifndef PEER_H
#define PEER_H

#include "check.h"

typedef struct {
    pid_t pid;
    int line;
} Peer;

/* In a peer, the line to the process that started it. */
static Peer parent __attribute__((unused)) = {.line = -1};

/* Returns in both processes, as fork does: the child gets a pid of 0. It dies with its parent. */
static inline Peer fork_peer(void)
{
    int ends[2];
    CHECK_EQ(socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends), 0);
    fflush(NULL);
    pid_t pid = fork();
    CHECK(pid >= 0);
    close(ends[pid == 0 ? 0 : 1]);
    if (pid > 0)
        return (Peer){pid, ends[0]};
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    parent = (Peer){getppid(), ends[1]};
    return (Peer){0, ends[1]};
}

/* Runs `body` in a child, under a deadline. Start peers before opening a NIC. */
static inline Peer start_peer(void (*body)(void))
{
    Peer peer = fork_peer();
    if (peer.pid > 0)
        return peer;
    alarm(DEADLINE_S);
    body();
    exit(0);
}

/* Returns the status, as waitpid gives it. */
static inline int reap(Peer peer)
{
    int status;
    while (waitpid(peer.pid, &status, 0) < 0)
        CHECK_EQ(errno, EINTR);
    close(peer.line);
    return status;
}

#define JOIN(peer) CHECK_EQ(reap(peer), 0)

static inline void tell(Peer peer, uint64_t value)
{
    CHECK_EQ(send(peer.line, &value, sizeof value, MSG_NOSIGNAL), sizeof value);
}

static inline uint64_t hear(Peer peer)
{
    uint64_t value;
    CHECK_EQ(TEMP_FAILURE_RETRY(recv(peer.line, &value, sizeof value, MSG_WAITALL)), sizeof value);
    return value;
}

static inline void meet(Peer peer)
{
    tell(peer, 0);
    hear(peer);
}

#endif
