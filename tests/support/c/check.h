/* Checks that end the process when they fail, and the system headers that most tests need. */
#ifndef CHECK_H
#define CHECK_H

#ifndef _GNU_SOURCE
#define _GNU_SOURCE
#endif
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>
#include <vipl.h>
#include <vipl_ext.h>

/* Only a hang comes near these. */
enum { PATIENCE_MS = 15000, DEADLINE_S = 30 };

#define COUNT(array) ((int)(sizeof(array) / sizeof((array)[0])))

#define FAIL(...)                                                          \
    do {                                                                   \
        const char *last_ = VipxLastErrorText();                           \
        fprintf(stderr, "%s:%d: ", __FILE__, __LINE__);                    \
        fprintf(stderr, __VA_ARGS__);                                      \
        fprintf(stderr, " (last error: %s)\n", last_ ? last_ : "none");    \
        _exit(1);                                                          \
    } while (0)

/* Ends a case that cannot check anything on this machine. The runner reports it as skipped. */
#define SKIP(reason) (puts(reason), exit(77))

#define CHECK(condition)                                                   \
    do {                                                                   \
        if (!(condition))                                                  \
            FAIL("%s is false", #condition);                               \
    } while (0)

#define CHECK_EQ(actual, expected)                                         \
    do {                                                                   \
        long long a_ = (long long)(actual), e_ = (long long)(expected);    \
        if (a_ != e_)                                                      \
            FAIL("%s is %lld (%#llx), not %s (%lld)", #actual, a_, a_, #expected, e_); \
    } while (0)

#define CHECK_OK(call) CHECK_EQ(call, VIP_SUCCESS)

#define CHECK_CONTAINS(text, part)                                         \
    do {                                                                   \
        const char *t_ = (text), *p_ = (part);                             \
        if (!strstr(t_, p_))                                               \
            FAIL("\"%s\" lacks \"%s\"", t_, p_);                           \
    } while (0)

static inline long now_ms(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000 + now.tv_nsec / 1000000;
}

#define AWAIT(condition)                                                   \
    do {                                                                   \
        for (long end_ = now_ms() + PATIENCE_MS; !(condition); sched_yield()) \
            if (now_ms() > end_)                                           \
                FAIL("%s never came true", #condition);                    \
    } while (0)

#endif
