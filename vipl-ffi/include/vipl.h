/*
 * vipl.h: the VI Provider Library, version 1.0. Each call has a manual page; start at vipl(7).
 *
 * SPDX-License-Identifier: MIT OR Apache-2.0
 */
#ifndef VIPL_H_INCLUDED
#define VIPL_H_INCLUDED

#ifdef __cplusplus
extern "C" {
#endif

#ifndef IN
#define IN
#endif
#ifndef OUT
#define OUT
#endif

/* Lets anonymous unions through in C89. */
#ifdef __GNUC__
#define VIP_EXTENSION_ __extension__
#else
#define VIP_EXTENSION_
#endif

/* Scalars. No system header is included, so that a program's own names cannot clash. */

typedef char VIP_CHAR;
typedef unsigned char VIP_UCHAR;
typedef short VIP_SHORT;
typedef unsigned short VIP_USHORT;
typedef long VIP_LONG;
typedef unsigned long VIP_ULONG;
typedef unsigned char VIP_UINT8;
typedef unsigned short VIP_UINT16;
typedef unsigned int VIP_UINT32;
typedef unsigned long VIP_UINT64;
typedef int VIP_BOOLEAN;
typedef void *VIP_PVOID;
typedef void *VIP_QOS;
typedef VIP_USHORT VIP_RELIABILITY_LEVEL;

#define VIP_TRUE 1
#define VIP_FALSE 0

/* Timeouts are in milliseconds. This value, and any above it, never expires. */
#define VIP_INFINITE 0xFFFFFFFFU

/* Handles are numbers, and never point to anything. */

typedef void *VIP_NIC_HANDLE;
typedef void *VIP_VI_HANDLE;
typedef void *VIP_CQ_HANDLE;
typedef void *VIP_CONN_HANDLE;
typedef void *VIP_PROTECTION_HANDLE;
typedef void *VIP_EVENT_HANDLE;
typedef VIP_UINT32 VIP_MEM_HANDLE;

typedef enum _VIP_RETURN {
    VIP_SUCCESS = 0,
    VIP_NOT_DONE = 1,
    VIP_INVALID_PARAMETER = 2,
    VIP_ERROR_RESOURCE = 3,
    VIP_TIMEOUT = 4,
    VIP_REJECT = 5,
    VIP_INVALID_RELIABILITY_LEVEL = 6,
    VIP_INVALID_MTU = 7,
    VIP_INVALID_QOS = 8,
    VIP_INVALID_PTAG = 9,
    VIP_INVALID_RDMAREAD = 10,
    VIP_DESCRIPTOR_ERROR = 11,
    VIP_INVALID_STATE = 12,
    VIP_ERROR_NAMESERVICE = 13,
    VIP_NO_MATCH = 14,
    VIP_NOT_REACHABLE = 15,
    VIP_ERROR_NOT_SUPPORTED = 16, /* never returned */
    VIP_ERROR = 17                /* never returned */
} VIP_RETURN;

/* Descriptors */

#define VIP_DESCRIPTOR_ALIGNMENT 64

#define VIP_CONTROL_OP_SENDRECV 0x0000
#define VIP_CONTROL_OP_RDMAWRITE 0x0001
#define VIP_CONTROL_OP_RDMAREAD 0x0002
#define VIP_CONTROL_OP_RESERVED 0x0003
#define VIP_CONTROL_OP_MASK 0x0003
#define VIP_CONTROL_IMMEDIATE 0x0004
#define VIP_CONTROL_QFENCE 0x0008
#define VIP_CONTROL_RESERVED 0xFFF0

#define VIP_STATUS_DONE 0x00000001
#define VIP_STATUS_FORMAT_ERROR 0x00000002
#define VIP_STATUS_PROTECTION_ERROR 0x00000004
#define VIP_STATUS_LENGTH_ERROR 0x00000008
#define VIP_STATUS_PARTIAL_ERROR 0x00000010
#define VIP_STATUS_DESC_FLUSHED_ERROR 0x00000020
#define VIP_STATUS_TRANSPORT_ERROR 0x00000040
#define VIP_STATUS_RDMA_PROT_ERROR 0x00000080
#define VIP_STATUS_REMOTE_DESC_ERROR 0x00000100
#define VIP_STATUS_ERROR_MASK 0x000001FE
#define VIP_STATUS_OP_SEND 0x00000000
#define VIP_STATUS_OP_RECEIVE 0x00010000
#define VIP_STATUS_OP_RDMA_WRITE 0x00020000
#define VIP_STATUS_OP_REMOTE_RDMA_WRITE 0x00030000
#define VIP_STATUS_OP_RDMA_READ 0x00040000
#define VIP_STATUS_OP_MASK 0x00070000
#define VIP_STATUS_IMMEDIATE 0x00080000
#define VIP_STATUS_RESERVED 0xFFF0FE00

struct _VIP_DESCRIPTOR;

typedef union _VIP_PVOID64 {
    VIP_UINT64 AddressBits;
    VIP_PVOID Address;
    struct _VIP_DESCRIPTOR *Descriptor;
} VIP_PVOID64;

typedef struct _VIP_CONTROL_SEGMENT {
    VIP_PVOID64 Next;          /* never read or written by this provider */
    VIP_MEM_HANDLE NextHandle; /* likewise */
    VIP_UINT16 SegCount;       /* the address segment of an RDMA operation counts too */
    VIP_UINT16 Control;
    VIP_UINT32 Reserved;
    VIP_UINT32 ImmediateData;
    VIP_UINT32 Length;
    volatile VIP_UINT32 Status; /* cleared by the post, and written last */
} VIP_CONTROL_SEGMENT;

typedef struct _VIP_ADDRESS_SEGMENT {
    VIP_PVOID64 Data;
    VIP_MEM_HANDLE Handle;
    VIP_UINT32 Reserved;
} VIP_ADDRESS_SEGMENT;

typedef struct _VIP_DATA_SEGMENT {
    VIP_PVOID64 Data;
    VIP_MEM_HANDLE Handle;
    VIP_UINT32 Length;
} VIP_DATA_SEGMENT;

typedef union _VIP_DESCRIPTOR_SEGMENT {
    VIP_ADDRESS_SEGMENT Remote;
    VIP_DATA_SEGMENT Local;
} VIP_DESCRIPTOR_SEGMENT;

/*
 * Programs index past the ends of DS, Data and HostAddress. Where the structure is inside another,
 * gcc would stop such a loop at the array's size. So for gcc the arrays have none, and a member
 * beside them keeps the room. g++ offers only [0], and then warns of every DS[0]: there the segments
 * keep their size.
 */
#if !defined(__GNUC__) || defined(__clang__)
#define VIP_SEGMENTS_(type, name) type name[2]
#define VIP_BYTES_(name) VIP_UINT8 name[1]
#elif defined(__cplusplus)
#define VIP_SEGMENTS_(type, name) type name[2]
#define VIP_BYTES_(name) VIP_UINT8 name[0]
#else
#define VIP_SEGMENTS_(type, name) struct { char VipBefore##name##_[0]; type name[]; }
#define VIP_BYTES_(name) VIP_SEGMENTS_(VIP_UINT8, name)
#endif

/*
 * Both historical spellings work at once: CS with DS, and Control with Data. CS is a macro, since
 * in an initialiser a union of the two would need one more pair of braces than old programs write.
 */
#define CS Control

/*
 * With more than two segments, it simply runs on. The union's braces stand where those of an array
 * would, so an initialiser by position can give the first segment.
 */
VIP_EXTENSION_ typedef struct _VIP_DESCRIPTOR {
    VIP_CONTROL_SEGMENT CS;
    union {
        VIP_DESCRIPTOR_SEGMENT VipFirst_;
        VIP_DESCRIPTOR_SEGMENT VipRoom_[2];
        VIP_SEGMENTS_(VIP_DESCRIPTOR_SEGMENT, DS);
        VIP_SEGMENTS_(VIP_DATA_SEGMENT, Data);
    };
} VIP_DESCRIPTOR;

/* Attributes */

#define VIP_SERVICE_UNRELIABLE 0x0001
#define VIP_SERVICE_RELIABLE_DELIVERY 0x0002
#define VIP_SERVICE_RELIABLE_RECEPTION 0x0004
#define VIP_BASE_SERVICES 0x0007
#define VIP_SERVICE_ACK 0x4000 /* accepted, and ignored */
#define VIP_SERVICE_DFC 0x8000 /* added to a level: messages wait for a receive without limit */

typedef enum _VIP_VI_STATE {
    VIP_STATE_IDLE = 0,
    VIP_STATE_CONNECTED = 1,
    VIP_STATE_CONNECT_PENDING = 2,
    VIP_STATE_ERROR = 3
} VIP_VI_STATE;

typedef struct _VIP_VI_ATTRIBUTES {
    VIP_RELIABILITY_LEVEL ReliabilityLevel;
    VIP_ULONG MaxTransferSize;
    VIP_QOS QoS;
    VIP_PROTECTION_HANDLE Ptag;
    VIP_BOOLEAN EnableRdmaWrite;
    VIP_BOOLEAN EnableRdmaRead;
} VIP_VI_ATTRIBUTES;

typedef struct _VIP_MEM_ATTRIBUTES {
    VIP_PROTECTION_HANDLE Ptag;
    VIP_BOOLEAN EnableRdmaWrite;
    VIP_BOOLEAN EnableRdmaRead;
} VIP_MEM_ATTRIBUTES;

typedef struct _VIP_NIC_ATTRIBUTES {
    VIP_CHAR Name[64];
    VIP_ULONG HardwareVersion;
    VIP_ULONG ProviderVersion;
    VIP_UINT16 NicAddressLen;
    const VIP_UINT8 *LocalNicAddress;
    VIP_BOOLEAN ThreadSafe;
    VIP_UINT16 MaxDiscriminatorLen;
    VIP_ULONG MaxRegisterBytes;
    VIP_ULONG MaxRegisterRegions;
    VIP_ULONG MaxRegisterBlockBytes;
    VIP_ULONG MaxVI;
    VIP_ULONG MaxDescriptorsPerQueue;
    VIP_ULONG MaxSegmentsPerDesc;
    VIP_ULONG MaxCQ;
    VIP_ULONG MaxCQEntries;
    VIP_ULONG MaxTransferSize;
    VIP_ULONG NativeMTU;
    VIP_ULONG MaxPtags;
    VIP_RELIABILITY_LEVEL ReliabilityLevelSupport;
    VIP_RELIABILITY_LEVEL RDMAReadSupport;
} VIP_NIC_ATTRIBUTES;

/* The host's bytes run on past the end, and the discriminator's follow them with no padding. */
VIP_EXTENSION_ typedef struct _VIP_NET_ADDRESS {
    VIP_UINT16 HostAddressLen;
    VIP_UINT16 DiscriminatorLen;
    union {
        VIP_UINT8 VipRoom_[1];
        VIP_BYTES_(HostAddress);
    };
} VIP_NET_ADDRESS;

#define VIP_SMI_AUTODISCOVERY 1UL

typedef struct _VIP_AUTODISCOVERY_LIST {
    VIP_ULONG NumberOfHops;
    VIP_NET_ADDRESS **ADAddrArray;
    VIP_ULONG NumAdAddrs;
} VIP_AUTODISCOVERY_LIST;

/* Errors that no descriptor can report */

typedef enum _VIP_RESOURCE_CODE {
    VIP_RESOURCE_NIC = 0,
    VIP_RESOURCE_VI = 1,
    VIP_RESOURCE_CQ = 2,
    VIP_RESOURCE_DESCRIPTOR = 3
} VIP_RESOURCE_CODE;

typedef enum _VIP_ERROR_CODE {
    VIP_ERROR_POST_DESC = 0,
    VIP_ERROR_CONN_LOST = 1,
    VIP_ERROR_RECVQ_EMPTY = 2,
    VIP_ERROR_VI_OVERRUN = 3,
    VIP_ERROR_RDMAW_PROT = 4,
    VIP_ERROR_RDMAW_DATA = 5,
    VIP_ERROR_RDMAW_ABORT = 6,
    VIP_ERROR_RDMAR_PROT = 7,
    VIP_ERROR_COMP_PROT = 8,
    VIP_ERROR_RDMA_TRANSPORT = 9,
    VIP_ERROR_CATASTROPHIC = 10
} VIP_ERROR_CODE;

typedef struct _VIP_ERROR_DESCRIPTOR {
    VIP_NIC_HANDLE NicHandle;
    VIP_VI_HANDLE ViHandle;
    VIP_CQ_HANDLE CQHandle;
    VIP_DESCRIPTOR *DescriptorPtr;
    VIP_ULONG OpCode;
    VIP_RESOURCE_CODE ResourceCode;
    VIP_ERROR_CODE ErrorCode;
} VIP_ERROR_DESCRIPTOR;

/* Handlers run on the library's threads, with no lock held, and may call any function. */

typedef void (*VIP_ERROR_HANDLER)(VIP_PVOID Context, VIP_ERROR_DESCRIPTOR *Error);
typedef void (*VIP_VI_CALLBACK)(VIP_PVOID Context, VIP_NIC_HANDLE Nic, VIP_VI_HANDLE Vi,
                                VIP_DESCRIPTOR *Descriptor);
typedef void (*VIP_CQ_CALLBACK)(VIP_PVOID Context, VIP_NIC_HANDLE Nic, VIP_VI_HANDLE Vi,
                                VIP_BOOLEAN RecvQueue);

/* The NIC */

VIP_RETURN VipOpenNic(const VIP_CHAR *DeviceName, VIP_NIC_HANDLE *Nic);
VIP_RETURN VipCloseNic(VIP_NIC_HANDLE Nic);
VIP_RETURN VipQueryNic(VIP_NIC_HANDLE Nic, VIP_NIC_ATTRIBUTES *Attributes);
VIP_RETURN VipQuerySystemManagementInfo(VIP_NIC_HANDLE Nic, VIP_ULONG InfoType, VIP_PVOID Info);
VIP_RETURN VipErrorCallback(VIP_NIC_HANDLE Nic, VIP_PVOID Context, VIP_ERROR_HANDLER Handler);

/* Protection tags and memory */

VIP_RETURN VipCreatePtag(VIP_NIC_HANDLE Nic, VIP_PROTECTION_HANDLE *Ptag);
VIP_RETURN VipDestroyPtag(VIP_NIC_HANDLE Nic, VIP_PROTECTION_HANDLE Ptag);
VIP_RETURN VipRegisterMem(VIP_NIC_HANDLE Nic, VIP_PVOID Address, VIP_ULONG Length,
                          VIP_MEM_ATTRIBUTES *Attributes, VIP_MEM_HANDLE *Memory);
VIP_RETURN VipDeregisterMem(VIP_NIC_HANDLE Nic, VIP_PVOID Address, VIP_MEM_HANDLE Memory);
VIP_RETURN VipQueryMem(VIP_NIC_HANDLE Nic, VIP_PVOID Address, VIP_MEM_HANDLE Memory,
                       VIP_MEM_ATTRIBUTES *Attributes);
VIP_RETURN VipSetMemAttributes(VIP_NIC_HANDLE Nic, VIP_PVOID Address, VIP_MEM_HANDLE Memory,
                               VIP_MEM_ATTRIBUTES *Attributes);

/* VIs */

VIP_RETURN VipCreateVi(VIP_NIC_HANDLE Nic, VIP_VI_ATTRIBUTES *Attributes, VIP_CQ_HANDLE SendCQ,
                       VIP_CQ_HANDLE RecvCQ, VIP_VI_HANDLE *Vi);
VIP_RETURN VipDestroyVi(VIP_VI_HANDLE Vi);
VIP_RETURN VipQueryVi(VIP_VI_HANDLE Vi, VIP_VI_STATE *State, VIP_VI_ATTRIBUTES *Attributes,
                      VIP_BOOLEAN *SendQueueEmpty, VIP_BOOLEAN *RecvQueueEmpty);
VIP_RETURN VipSetViAttributes(VIP_VI_HANDLE Vi, VIP_VI_ATTRIBUTES *Attributes);
void VipSetUserData(VIP_VI_HANDLE Vi, VIP_PVOID Data);
VIP_PVOID VipGetUserData(VIP_VI_HANDLE Vi);

/* Connections */

VIP_RETURN VipConnectWait(VIP_NIC_HANDLE Nic, VIP_NET_ADDRESS *LocalAddr, VIP_ULONG Timeout,
                          VIP_NET_ADDRESS *RemoteAddr, VIP_VI_ATTRIBUTES *RemoteAttributes,
                          VIP_CONN_HANDLE *Conn);
VIP_RETURN VipConnectAccept(VIP_CONN_HANDLE Conn, VIP_VI_HANDLE Vi);
VIP_RETURN VipConnectReject(VIP_CONN_HANDLE Conn);
VIP_RETURN VipConnectRequest(VIP_VI_HANDLE Vi, VIP_NET_ADDRESS *LocalAddr,
                             VIP_NET_ADDRESS *RemoteAddr, VIP_ULONG Timeout,
                             VIP_VI_ATTRIBUTES *RemoteAttributes);
VIP_RETURN VipConnectPeerRequest(VIP_VI_HANDLE Vi, VIP_NET_ADDRESS *LocalAddr,
                                 VIP_NET_ADDRESS *RemoteAddr, VIP_ULONG Timeout);
VIP_RETURN VipConnectPeerDone(VIP_VI_HANDLE Vi, VIP_VI_ATTRIBUTES *RemoteAttributes);
VIP_RETURN VipConnectPeerWait(VIP_VI_HANDLE Vi, VIP_VI_ATTRIBUTES *RemoteAttributes);
VIP_RETURN VipDisconnect(VIP_VI_HANDLE Vi);

/* Work queues */

VIP_RETURN VipPostSend(VIP_VI_HANDLE Vi, VIP_DESCRIPTOR *Descriptor, VIP_MEM_HANDLE Memory);
VIP_RETURN VipPostRecv(VIP_VI_HANDLE Vi, VIP_DESCRIPTOR *Descriptor, VIP_MEM_HANDLE Memory);
VIP_RETURN VipSendDone(VIP_VI_HANDLE Vi, VIP_DESCRIPTOR **Descriptor);
VIP_RETURN VipRecvDone(VIP_VI_HANDLE Vi, VIP_DESCRIPTOR **Descriptor);
VIP_RETURN VipSendWait(VIP_VI_HANDLE Vi, VIP_ULONG Timeout, VIP_DESCRIPTOR **Descriptor);
VIP_RETURN VipRecvWait(VIP_VI_HANDLE Vi, VIP_ULONG Timeout, VIP_DESCRIPTOR **Descriptor);
VIP_RETURN VipSendNotify(VIP_VI_HANDLE Vi, VIP_PVOID Context, VIP_VI_CALLBACK Handler);
VIP_RETURN VipRecvNotify(VIP_VI_HANDLE Vi, VIP_PVOID Context, VIP_VI_CALLBACK Handler);

/* Completion queues */

VIP_RETURN VipCreateCQ(VIP_NIC_HANDLE Nic, VIP_ULONG EntryCount, VIP_CQ_HANDLE *CQ);
VIP_RETURN VipDestroyCQ(VIP_CQ_HANDLE CQ);
VIP_RETURN VipResizeCQ(VIP_CQ_HANDLE CQ, VIP_ULONG EntryCount);
VIP_RETURN VipCQDone(VIP_CQ_HANDLE CQ, VIP_VI_HANDLE *Vi, VIP_BOOLEAN *RecvQueue);
VIP_RETURN VipCQWait(VIP_CQ_HANDLE CQ, VIP_ULONG Timeout, VIP_VI_HANDLE *Vi,
                     VIP_BOOLEAN *RecvQueue);
VIP_RETURN VipCQNotify(VIP_CQ_HANDLE CQ, VIP_PVOID Context, VIP_CQ_CALLBACK Handler);

/* The name service */

VIP_RETURN VipNSInit(VIP_NIC_HANDLE Nic, VIP_PVOID HostsFile);
VIP_RETURN VipNSGetHostByName(VIP_NIC_HANDLE Nic, VIP_CHAR *Name, VIP_NET_ADDRESS *Address,
                              VIP_ULONG NameIndex);
VIP_RETURN VipNSGetHostByAddr(VIP_NIC_HANDLE Nic, VIP_NET_ADDRESS *Address, VIP_CHAR *Name,
                              VIP_ULONG *NameLen);
VIP_RETURN VipNSShutdown(VIP_NIC_HANDLE Nic);

#ifdef __cplusplus
}
#endif

#endif
