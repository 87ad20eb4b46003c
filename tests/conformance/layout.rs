//! Every size, offset and constant of the headers equals that of the Rust side, and that in `layout.txt`.

use std::mem::offset_of;
use std::process::Command;

use vipl_tests::ffi::*;

// Neither involves a transport.
suite! {
    "shm" => [headers_match_rust, nothing_has_changed];
}

const FFI: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../vipl-ffi");

/// Pairs each C expression with the value of its Rust twin.
macro_rules! facts {
    (constants: $($constant:ident)*; scalars: $($scalar:ident)*; $($type:ident { $($field:ident)* })*) => {
        vec![
            $((stringify!($constant).to_owned(), $constant as u64),)*
            $((format!("sizeof({})", stringify!($scalar)), size_of::<$scalar>() as u64),)*
            $(
                (format!("sizeof({})", stringify!($type)), size_of::<$type>() as u64),
                (format!("_Alignof({})", stringify!($type)), align_of::<$type>() as u64),
                $((
                    format!("offsetof({}, {})", stringify!($type), stringify!($field)),
                    offset_of!($type, $field) as u64,
                ),)*
            )*
        ]
    };
}

/// One line for each fact, as a C assertion.
fn assertions() -> String {
    let facts = facts! {
        constants:
            VIP_TRUE VIP_FALSE VIP_INFINITE VIP_DESCRIPTOR_ALIGNMENT VIP_CONTROL_OP_SENDRECV
            VIP_CONTROL_OP_RDMAWRITE VIP_CONTROL_OP_RDMAREAD VIP_CONTROL_OP_RESERVED
            VIP_CONTROL_OP_MASK VIP_CONTROL_IMMEDIATE VIP_CONTROL_QFENCE VIP_CONTROL_RESERVED
            VIP_STATUS_DONE VIP_STATUS_FORMAT_ERROR VIP_STATUS_PROTECTION_ERROR
            VIP_STATUS_LENGTH_ERROR VIP_STATUS_PARTIAL_ERROR VIP_STATUS_DESC_FLUSHED_ERROR
            VIP_STATUS_TRANSPORT_ERROR VIP_STATUS_RDMA_PROT_ERROR VIP_STATUS_REMOTE_DESC_ERROR
            VIP_STATUS_ERROR_MASK VIP_STATUS_OP_SEND VIP_STATUS_OP_RECEIVE
            VIP_STATUS_OP_RDMA_WRITE VIP_STATUS_OP_REMOTE_RDMA_WRITE VIP_STATUS_OP_RDMA_READ
            VIP_STATUS_OP_MASK VIP_STATUS_IMMEDIATE VIP_STATUS_RESERVED VIP_SERVICE_UNRELIABLE
            VIP_SERVICE_RELIABLE_DELIVERY VIP_SERVICE_RELIABLE_RECEPTION VIP_BASE_SERVICES
            VIP_SERVICE_ACK VIP_SERVICE_DFC VIP_SMI_AUTODISCOVERY VIP_SUCCESS VIP_NOT_DONE
            VIP_INVALID_PARAMETER VIP_ERROR_RESOURCE VIP_TIMEOUT VIP_REJECT
            VIP_INVALID_RELIABILITY_LEVEL VIP_INVALID_MTU VIP_INVALID_QOS VIP_INVALID_PTAG
            VIP_INVALID_RDMAREAD VIP_DESCRIPTOR_ERROR VIP_INVALID_STATE VIP_ERROR_NAMESERVICE
            VIP_NO_MATCH VIP_NOT_REACHABLE VIP_ERROR_NOT_SUPPORTED VIP_ERROR VIP_STATE_IDLE
            VIP_STATE_CONNECTED VIP_STATE_CONNECT_PENDING VIP_STATE_ERROR VIP_RESOURCE_NIC
            VIP_RESOURCE_VI VIP_RESOURCE_CQ VIP_RESOURCE_DESCRIPTOR VIP_ERROR_POST_DESC
            VIP_ERROR_CONN_LOST VIP_ERROR_RECVQ_EMPTY VIP_ERROR_VI_OVERRUN VIP_ERROR_RDMAW_PROT
            VIP_ERROR_RDMAW_DATA VIP_ERROR_RDMAW_ABORT VIP_ERROR_RDMAR_PROT VIP_ERROR_COMP_PROT
            VIP_ERROR_RDMA_TRANSPORT VIP_ERROR_CATASTROPHIC VIPX_CONTROL_OP_FETCH_ADD
            VIPX_CONTROL_OP_COMPARE_SWAP VIPX_STATUS_OP_FETCH_ADD VIPX_STATUS_OP_COMPARE_SWAP;
        scalars:
            VIP_CHAR VIP_UCHAR VIP_SHORT VIP_USHORT VIP_LONG VIP_ULONG VIP_UINT8 VIP_UINT16
            VIP_UINT32 VIP_UINT64 VIP_BOOLEAN VIP_PVOID VIP_QOS VIP_RELIABILITY_LEVEL
            VIP_NIC_HANDLE VIP_VI_HANDLE VIP_CQ_HANDLE VIP_CONN_HANDLE VIP_PROTECTION_HANDLE
            VIP_EVENT_HANDLE VIPX_SRQ_HANDLE VIPX_LISTENER_HANDLE VIP_MEM_HANDLE VIP_RETURN
            VIP_VI_STATE VIP_RESOURCE_CODE VIP_ERROR_CODE VIP_ERROR_HANDLER VIP_VI_CALLBACK
            VIP_CQ_CALLBACK VIPX_SRQ_CALLBACK;
        VIP_PVOID64 {
            AddressBits Address Descriptor
        }
        VIP_CONTROL_SEGMENT {
            Next NextHandle SegCount Control Reserved ImmediateData Length Status
        }
        VIP_ADDRESS_SEGMENT {
            Data Handle Reserved
        }
        VIP_DATA_SEGMENT {
            Data Handle Length
        }
        VIP_DESCRIPTOR_SEGMENT {
            Remote Local
        }
        VIP_DESCRIPTOR {
            CS DS
        }
        VIP_VI_ATTRIBUTES {
            ReliabilityLevel MaxTransferSize QoS Ptag EnableRdmaWrite EnableRdmaRead
        }
        VIP_MEM_ATTRIBUTES {
            Ptag EnableRdmaWrite EnableRdmaRead
        }
        VIP_NIC_ATTRIBUTES {
            Name HardwareVersion ProviderVersion NicAddressLen LocalNicAddress ThreadSafe
            MaxDiscriminatorLen MaxRegisterBytes MaxRegisterRegions MaxRegisterBlockBytes MaxVI
            MaxDescriptorsPerQueue MaxSegmentsPerDesc MaxCQ MaxCQEntries MaxTransferSize
            NativeMTU MaxPtags ReliabilityLevelSupport RDMAReadSupport
        }
        VIP_NET_ADDRESS {
            HostAddressLen DiscriminatorLen HostAddress
        }
        VIP_AUTODISCOVERY_LIST {
            NumberOfHops ADAddrArray NumAdAddrs
        }
        VIP_ERROR_DESCRIPTOR {
            NicHandle ViHandle CQHandle DescriptorPtr OpCode ResourceCode ErrorCode
        }
        VIPX_ATOMIC_DESCRIPTOR {
            CS Remote Value Operand
        }
    };
    facts.iter().map(|(expression, value)| format!("HOLDS({expression} == {value});\n")).collect()
}

fn headers_match_rust() {
    let assertions = assertions();
    let constants = std::fs::read_to_string(format!("{FFI}/src/constants.rs")).unwrap();
    for name in
        constants.lines().filter_map(|line| line.strip_prefix("pub const ")?.split(':').next())
    {
        assert!(assertions.contains(&format!("({name} ==")), "{name} is not checked");
    }
    let source = tempfile::Builder::new().suffix(".c").tempfile().unwrap();
    let start =
        "#include <stddef.h>\n#include <vipl_ext.h>\n#define HOLDS(x) _Static_assert(x, #x)\n";
    std::fs::write(&source, format!("{start}{assertions}")).unwrap();
    let mut compiler = Command::new("cc");
    compiler.args(["-fsyntax-only", "-I", &format!("{FFI}/include")]).arg(source.path());
    assert!(compiler.status().unwrap().success());
}

/// A line may be added to that file, but never changed or removed.
fn nothing_has_changed() {
    let (now, pinned) = (assertions(), include_str!("layout.txt"));
    let lacking = |from: &str, to: &str| -> Vec<String> {
        from.lines()
            .filter(|line| !to.lines().any(|other| other == *line))
            .map(Into::into)
            .collect()
    };
    assert_eq!(lacking(pinned, &now).join("\n"), "", "these would break programs");
    assert!(
        lacking(&now, pinned).is_empty(),
        "add to layout.txt:\n{}",
        lacking(&now, pinned).join("\n")
    );
}
