//! The types of `vipl.h` and `vipl_ext.h`. A test holds their layouts against the headers.

#![allow(missing_docs, reason = "the headers and the manual describe them")]

use std::ffi::{c_char, c_int, c_long, c_uint, c_ulong, c_void};

pub type VIP_CHAR = c_char;
pub type VIP_UCHAR = u8;
pub type VIP_SHORT = i16;
pub type VIP_USHORT = u16;
pub type VIP_LONG = c_long;
pub type VIP_ULONG = c_ulong;
pub type VIP_UINT8 = u8;
pub type VIP_UINT16 = u16;
pub type VIP_UINT32 = u32;
pub type VIP_UINT64 = u64;
pub type VIP_BOOLEAN = c_int;
pub type VIP_PVOID = *mut c_void;
pub type VIP_QOS = *mut c_void;
pub type VIP_RELIABILITY_LEVEL = u16;

pub type VIP_NIC_HANDLE = *mut c_void;
pub type VIP_VI_HANDLE = *mut c_void;
pub type VIP_CQ_HANDLE = *mut c_void;
pub type VIP_CONN_HANDLE = *mut c_void;
pub type VIP_PROTECTION_HANDLE = *mut c_void;
pub type VIP_EVENT_HANDLE = *mut c_void;
pub type VIPX_SRQ_HANDLE = *mut c_void;
pub type VIPX_LISTENER_HANDLE = *mut c_void;
pub type VIP_MEM_HANDLE = u32;

// C's enumerations can hold any value, so they are integers here.
pub type VIP_RETURN = c_uint;
pub type VIP_VI_STATE = c_uint;
pub type VIP_RESOURCE_CODE = c_uint;
pub type VIP_ERROR_CODE = c_uint;

pub type VIP_ERROR_HANDLER = Option<unsafe extern "C" fn(VIP_PVOID, *mut VIP_ERROR_DESCRIPTOR)>;
pub type VIP_VI_CALLBACK =
    Option<unsafe extern "C" fn(VIP_PVOID, VIP_NIC_HANDLE, VIP_VI_HANDLE, *mut VIP_DESCRIPTOR)>;
pub type VIP_CQ_CALLBACK =
    Option<unsafe extern "C" fn(VIP_PVOID, VIP_NIC_HANDLE, VIP_VI_HANDLE, VIP_BOOLEAN)>;
pub type VIPX_SRQ_CALLBACK =
    Option<unsafe extern "C" fn(VIP_PVOID, VIP_NIC_HANDLE, VIPX_SRQ_HANDLE)>;

/// Declares C types, whose default is all zeros.
macro_rules! c_types {
    ($($(#[$meta:meta])* $keyword:ident $name:ident { $($field:ident: $type:ty,)* })*) => {$(
        $(#[$meta])*
        #[derive(Clone, Copy)]
        #[repr(C)]
        pub $keyword $name {
            $(pub $field: $type,)*
        }

        impl Default for $name {
            fn default() -> Self {
                // SAFETY: it holds only integers and raw pointers.
                unsafe { std::mem::zeroed() }
            }
        }
    )*};
}

c_types! {
    union VIP_PVOID64 {
        AddressBits: VIP_UINT64,
        Address: VIP_PVOID,
        Descriptor: *mut VIP_DESCRIPTOR,
    }

    struct VIP_CONTROL_SEGMENT {
        Next: VIP_PVOID64,
        NextHandle: VIP_MEM_HANDLE,
        SegCount: VIP_UINT16,
        Control: VIP_UINT16,
        Reserved: VIP_UINT32,
        ImmediateData: VIP_UINT32,
        Length: VIP_UINT32,
        Status: VIP_UINT32,
    }

    struct VIP_ADDRESS_SEGMENT {
        Data: VIP_PVOID64,
        Handle: VIP_MEM_HANDLE,
        Reserved: VIP_UINT32,
    }

    struct VIP_DATA_SEGMENT {
        Data: VIP_PVOID64,
        Handle: VIP_MEM_HANDLE,
        Length: VIP_UINT32,
    }

    union VIP_DESCRIPTOR_SEGMENT {
        Remote: VIP_ADDRESS_SEGMENT,
        Local: VIP_DATA_SEGMENT,
    }

    /// It must be placed at a multiple of `VIP_DESCRIPTOR_ALIGNMENT`.
    struct VIP_DESCRIPTOR {
        CS: VIP_CONTROL_SEGMENT,
        DS: [VIP_DESCRIPTOR_SEGMENT; 2],
    }

    /// It is placed like a `VIP_DESCRIPTOR`.
    struct VIPX_ATOMIC_DESCRIPTOR {
        CS: VIP_CONTROL_SEGMENT,
        Remote: VIP_ADDRESS_SEGMENT,
        Value: VIP_UINT64,
        Operand: VIP_UINT64,
    }

    #[derive(Debug, PartialEq, Eq)]
    struct VIP_VI_ATTRIBUTES {
        ReliabilityLevel: VIP_RELIABILITY_LEVEL,
        MaxTransferSize: VIP_ULONG,
        QoS: VIP_QOS,
        Ptag: VIP_PROTECTION_HANDLE,
        EnableRdmaWrite: VIP_BOOLEAN,
        EnableRdmaRead: VIP_BOOLEAN,
    }

    #[derive(Debug, PartialEq, Eq)]
    struct VIP_MEM_ATTRIBUTES {
        Ptag: VIP_PROTECTION_HANDLE,
        EnableRdmaWrite: VIP_BOOLEAN,
        EnableRdmaRead: VIP_BOOLEAN,
    }

    #[derive(Debug)]
    struct VIP_NIC_ATTRIBUTES {
        Name: [VIP_CHAR; 64],
        HardwareVersion: VIP_ULONG,
        ProviderVersion: VIP_ULONG,
        NicAddressLen: VIP_UINT16,
        LocalNicAddress: *const VIP_UINT8,
        ThreadSafe: VIP_BOOLEAN,
        MaxDiscriminatorLen: VIP_UINT16,
        MaxRegisterBytes: VIP_ULONG,
        MaxRegisterRegions: VIP_ULONG,
        MaxRegisterBlockBytes: VIP_ULONG,
        MaxVI: VIP_ULONG,
        MaxDescriptorsPerQueue: VIP_ULONG,
        MaxSegmentsPerDesc: VIP_ULONG,
        MaxCQ: VIP_ULONG,
        MaxCQEntries: VIP_ULONG,
        MaxTransferSize: VIP_ULONG,
        NativeMTU: VIP_ULONG,
        MaxPtags: VIP_ULONG,
        ReliabilityLevelSupport: VIP_RELIABILITY_LEVEL,
        RDMAReadSupport: VIP_RELIABILITY_LEVEL,
    }

    /// The host's bytes run on past the end, and the discriminator's follow them.
    struct VIP_NET_ADDRESS {
        HostAddressLen: VIP_UINT16,
        DiscriminatorLen: VIP_UINT16,
        HostAddress: [VIP_UINT8; 1],
    }

    #[derive(Debug)]
    struct VIP_AUTODISCOVERY_LIST {
        NumberOfHops: VIP_ULONG,
        ADAddrArray: *mut *mut VIP_NET_ADDRESS,
        NumAdAddrs: VIP_ULONG,
    }

    #[derive(Debug)]
    struct VIP_ERROR_DESCRIPTOR {
        NicHandle: VIP_NIC_HANDLE,
        ViHandle: VIP_VI_HANDLE,
        CQHandle: VIP_CQ_HANDLE,
        DescriptorPtr: *mut VIP_DESCRIPTOR,
        OpCode: VIP_ULONG,
        ResourceCode: VIP_RESOURCE_CODE,
        ErrorCode: VIP_ERROR_CODE,
    }
}
