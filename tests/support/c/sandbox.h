/* What containers do to a process. */
#ifndef SANDBOX_H
#define SANDBOX_H

#include "check.h"

#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/syscall.h>

static inline void install_filter(struct sock_filter *rules, int count)
{
    struct sock_fprog filter = {count, rules};
    CHECK_EQ(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0), 0);
    CHECK_EQ(syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, SECCOMP_FILTER_FLAG_TSYNC, &filter), 0);
}

/* Gives two system calls that seccomp action, on every thread. */
static inline void filter_calls(int one, int other, unsigned action)
{
    struct sock_filter rules[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, one, 2, 0),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, other, 1, 0),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
        BPF_STMT(BPF_RET | BPF_K, action),
    };
    install_filter(rules, COUNT(rules));
}

/* Makes the kernel refuse the calls by which the library copies between processes. */
static inline void refuse_cross_memory_calls(int error)
{
    filter_calls(SYS_process_vm_writev, SYS_process_vm_readv, SECCOMP_RET_ERRNO | error);
}

#endif
