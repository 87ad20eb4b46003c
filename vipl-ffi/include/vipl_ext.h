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

/* "shm", "tcp" or "verbs". */

VIP_RETURN VipxQueryTransport(VIP_VI_HANDLE Vi, const VIP_CHAR **Name);

/* Registered memory that a peer on the same host maps, so that its RDMA is a plain copy. */

VIP_RETURN VipxAllocMem(VIP_NIC_HANDLE Nic, VIP_ULONG Length, VIP_MEM_ATTRIBUTES *Attributes,
                        VIP_PVOID *Address, VIP_MEM_HANDLE *Memory);
VIP_RETURN VipxFreeMem(VIP_NIC_HANDLE Nic, VIP_PVOID Address, VIP_MEM_HANDLE Memory);

/* A claim on a discriminator that lasts between waits. */

VIP_RETURN VipxListen(VIP_NIC_HANDLE Nic, VIP_NET_ADDRESS *LocalAddr,
                      VIPX_LISTENER_HANDLE *Listener);
VIP_RETURN VipxListenerWait(VIPX_LISTENER_HANDLE Listener, VIP_ULONG Timeout,
                            VIP_NET_ADDRESS *RemoteAddr, VIP_VI_ATTRIBUTES *RemoteAttributes,
                            VIP_CONN_HANDLE *Conn);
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
