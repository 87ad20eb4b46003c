/*
 * vipl_ext.h: this provider's additions to VIPL. Each call has a manual page; start at vipl(7).
 *
 * SPDX-License-Identifier: MIT OR Apache-2.0
 */
#ifndef VIPL_EXT_H_INCLUDED
#define VIPL_EXT_H_INCLUDED

#include "vipl.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef void *VIPX_SRQ_HANDLE;
typedef void *VIPX_LISTENER_HANDLE;

typedef void (*VIPX_SRQ_CALLBACK)(VIP_PVOID Context, VIP_NIC_HANDLE Nic, VIPX_SRQ_HANDLE Srq);

/* Text. The last error is the calling thread's, and lasts until its next failed call. */

const VIP_CHAR *VipxReturnText(VIP_RETURN Code);
const VIP_CHAR *VipxStatusText(VIP_UINT32 Status);
const VIP_CHAR *VipxErrorCodeText(VIP_ERROR_CODE Code);
const VIP_CHAR *VipxLastErrorText(void);

/* "shm", "tcp", "verbs" or "ofi". */

VIP_RETURN VipxQueryTransport(VIP_VI_HANDLE Vi, const VIP_CHAR **Name);

/* Whether the connection is encrypted, as TCP between hosts is by default. */

VIP_RETURN VipxQueryEncryption(VIP_VI_HANDLE Vi, VIP_BOOLEAN *Encrypted);

/* Registered memory that a peer on the same host maps, so that its RDMA is a plain copy. */

VIP_RETURN VipxAllocMem(VIP_NIC_HANDLE Nic, VIP_ULONG Length, VIP_MEM_ATTRIBUTES *Attributes,
                        VIP_PVOID *Address, VIP_MEM_HANDLE *Memory);
VIP_RETURN VipxFreeMem(VIP_NIC_HANDLE Nic, VIP_PVOID Address, VIP_MEM_HANDLE Memory);

/* 64-bit atomics on a peer's memory. They finish on the send queue. */

#define VIPX_CONTROL_OP_FETCH_ADD 0x0013
#define VIPX_CONTROL_OP_COMPARE_SWAP 0x0023
#define VIPX_STATUS_OP_FETCH_ADD 0x00050000
#define VIPX_STATUS_OP_COMPARE_SWAP 0x00060000

/* It has the size of a VIP_DESCRIPTOR, and is aligned, registered and dequeued like one. */
typedef struct _VIPX_ATOMIC_DESCRIPTOR {
    VIP_CONTROL_SEGMENT CS; /* SegCount is 2 */
    VIP_ADDRESS_SEGMENT Remote;
    VIP_UINT64 Value;   /* what a swap expects; afterwards, what the word held before */
    VIP_UINT64 Operand; /* what to add, or to store */
} VIPX_ATOMIC_DESCRIPTOR;

VIP_RETURN VipxPostAtomic(VIP_VI_HANDLE Vi, VIPX_ATOMIC_DESCRIPTOR *Descriptor,
                          VIP_MEM_HANDLE Memory);

/* A claim on a discriminator that lasts between waits. */

VIP_RETURN VipxListen(VIP_NIC_HANDLE Nic, VIP_NET_ADDRESS *LocalAddr,
                      VIPX_LISTENER_HANDLE *Listener);
VIP_RETURN VipxListenerWait(VIPX_LISTENER_HANDLE Listener, VIP_ULONG Timeout,
                            VIP_NET_ADDRESS *RemoteAddr, VIP_VI_ATTRIBUTES *RemoteAttributes,
                            VIP_CONN_HANDLE *Conn);
VIP_RETURN VipxListenerReachable(VIPX_LISTENER_HANDLE Listener);
VIP_RETURN VipxCloseListener(VIPX_LISTENER_HANDLE Listener);

/*
 * File descriptors for poll and epoll. When one is readable, call the Done function, or
 * VipxListenerWait with a time-out of 0, until it finds nothing. Never read or close them.
 */

VIP_RETURN VipxCQEventFd(VIP_CQ_HANDLE CQ, int *Fd);
VIP_RETURN VipxSendEventFd(VIP_VI_HANDLE Vi, int *Fd);
VIP_RETURN VipxRecvEventFd(VIP_VI_HANDLE Vi, int *Fd);
VIP_RETURN VipxListenerEventFd(VIPX_LISTENER_HANDLE Listener, int *Fd);

/* Shared receive queues. What a VI draws completes on its own receive queue. */

VIP_RETURN VipxCreateSrq(VIP_NIC_HANDLE Nic, VIP_PROTECTION_HANDLE Ptag, VIPX_SRQ_HANDLE *Srq);
VIP_RETURN VipxDestroySrq(VIPX_SRQ_HANDLE Srq);
VIP_RETURN VipxCreateViWithSrq(VIP_NIC_HANDLE Nic, VIP_VI_ATTRIBUTES *Attributes,
                               VIP_CQ_HANDLE SendCQ, VIP_CQ_HANDLE RecvCQ, VIPX_SRQ_HANDLE Srq,
                               VIP_VI_HANDLE *Vi);
VIP_RETURN VipxPostSrqRecv(VIPX_SRQ_HANDLE Srq, VIP_DESCRIPTOR *Descriptor, VIP_MEM_HANDLE Memory);
VIP_RETURN VipxSrqReclaim(VIPX_SRQ_HANDLE Srq, VIP_DESCRIPTOR **Descriptor);
VIP_RETURN VipxQuerySrq(VIPX_SRQ_HANDLE Srq, VIP_ULONG *Available);
VIP_RETURN VipxSrqNotify(VIPX_SRQ_HANDLE Srq, VIP_ULONG Level, VIP_PVOID Context,
                         VIPX_SRQ_CALLBACK Handler);

/*
 * Checkpoints, for the whole process. Peers have Timeout to settle, and then wait for Absence
 * milliseconds, or 10 minutes if that is 0.
 */

VIP_RETURN VipxSuspend(VIP_ULONG Timeout, VIP_ULONG Absence);
VIP_RETURN VipxResume(void);

#ifdef __cplusplus
}
#endif

#endif
