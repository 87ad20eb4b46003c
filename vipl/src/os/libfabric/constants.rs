//! libfabric's constants.

use std::ffi::c_int;

macro_rules! constants {
    ($($name:ident: $type:ty = $value:expr;)*) => {
        $(pub const $name: $type = $value;)*

        /// Each constant's name and value, for the layout test.
        pub const CONSTANTS: &[(&str, u64)] = &[$((stringify!($name), $name as u64)),*];
    };
}

pub const fn version(major: u32, minor: u32) -> u32 {
    major << 16 | minor
}

// This came after version 1.17.
pub const FI_MR_DMABUF: u64 = 1 << 40;

constants! {
    // Capabilities and flags.
    FI_MSG: u64 = 1 << 1;
    FI_RMA: u64 = 1 << 2;
    FI_READ: u64 = 1 << 8;
    FI_WRITE: u64 = 1 << 9;
    FI_RECV: u64 = 1 << 10;
    FI_SEND: u64 = 1 << 11;
    FI_REMOTE_READ: u64 = 1 << 12;
    FI_REMOTE_WRITE: u64 = 1 << 13;
    FI_MULTI_RECV: u64 = 1 << 16;
    FI_REMOTE_CQ_DATA: u64 = 1 << 17;
    FI_MORE: u64 = 1 << 18;
    FI_PEEK: u64 = 1 << 19;
    FI_TRIGGER: u64 = 1 << 20;
    FI_FENCE: u64 = 1 << 21;
    FI_COMPLETION: u64 = 1 << 24;
    FI_INJECT: u64 = 1 << 25;
    FI_INJECT_COMPLETE: u64 = 1 << 26;
    FI_TRANSMIT_COMPLETE: u64 = 1 << 27;
    FI_DELIVERY_COMPLETE: u64 = 1 << 28;
    FI_AFFINITY: u64 = 1 << 29;
    FI_COMMIT_COMPLETE: u64 = 1 << 30;
    FI_MATCH_COMPLETE: u64 = 1 << 31;
    FI_RMA_PMEM: u64 = 1 << 49;
    FI_LOCAL_COMM: u64 = 1 << 51;
    FI_REMOTE_COMM: u64 = 1 << 52;
    FI_NUMERICHOST: u64 = 1 << 55;
    FI_RMA_EVENT: u64 = 1 << 56;
    FI_SOURCE: u64 = 1 << 57;
    FI_SELECTIVE_COMPLETION: u64 = 1 << 59;

    // What a provider may require of its user.
    FI_CONTEXT2: u64 = 1 << 52;
    FI_LOCAL_MR: u64 = 1 << 55;
    FI_RX_CQ_DATA: u64 = 1 << 56;
    FI_ASYNC_IOV: u64 = 1 << 57;
    FI_CONTEXT: u64 = 1 << 59;
    FI_MR_BASIC: c_int = 1 << 0;
    FI_MR_SCALABLE: c_int = 1 << 1;
    FI_MR_LOCAL: c_int = 1 << 2;
    FI_MR_VIRT_ADDR: c_int = 1 << 4;
    FI_MR_ALLOCATED: c_int = 1 << 5;
    FI_MR_PROV_KEY: c_int = 1 << 6;
    FI_MR_ENDPOINT: c_int = 1 << 9;

    // Order: RAW is a read after a write, SAS a send after a send, and so on.
    FI_ORDER_RAR: u64 = 1 << 0;
    FI_ORDER_RAW: u64 = 1 << 1;
    FI_ORDER_RAS: u64 = 1 << 2;
    FI_ORDER_WAW: u64 = 1 << 4;
    FI_ORDER_WAS: u64 = 1 << 5;
    FI_ORDER_SAW: u64 = 1 << 7;
    FI_ORDER_SAS: u64 = 1 << 8;
    FI_ORDER_RMA_RAR: u64 = 1 << 32;
    FI_ORDER_RMA_RAW: u64 = 1 << 33;
    FI_ORDER_RMA_WAW: u64 = 1 << 35;
    FI_ORDER_ATOMIC_RAR: u64 = 1 << 36;
    FI_ORDER_ATOMIC_RAW: u64 = 1 << 37;
    FI_ORDER_ATOMIC_WAW: u64 = 1 << 39;
    FI_ORDER_STRICT: u64 = 0x1FF;

    // Attributes.
    FI_ADDR_UNSPEC: u64 = u64::MAX;
    FI_ADDR_NOTAVAIL: u64 = u64::MAX;
    FI_FORMAT_UNSPEC: u32 = 0;
    FI_SOCKADDR: u32 = 1;
    FI_SOCKADDR_IN: u32 = 2;
    FI_SOCKADDR_IN6: u32 = 3;
    FI_EP_MSG: u32 = 1;
    FI_EP_RDM: u32 = 3;
    FI_THREAD_SAFE: u32 = 1;
    FI_THREAD_DOMAIN: u32 = 3;
    FI_PROGRESS_AUTO: u32 = 1;
    FI_PROGRESS_MANUAL: u32 = 2;
    FI_RM_ENABLED: u32 = 2;
    FI_WAIT_NONE: u32 = 0;
    FI_WAIT_UNSPEC: u32 = 1;
    FI_WAIT_FD: u32 = 3;
    FI_WAIT_YIELD: u32 = 5;
    FI_CQ_FORMAT_UNSPEC: u32 = 0;
    FI_CQ_FORMAT_CONTEXT: u32 = 1;
    FI_CQ_FORMAT_MSG: u32 = 2;
    FI_CQ_FORMAT_DATA: u32 = 3;
    FI_CQ_FORMAT_TAGGED: u32 = 4;

    // Classes of objects.
    FI_CLASS_FABRIC: usize = 1;
    FI_CLASS_DOMAIN: usize = 2;
    FI_CLASS_EP: usize = 3;
    FI_CLASS_PEP: usize = 9;
    FI_CLASS_MR: usize = 12;
    FI_CLASS_EQ: usize = 13;
    FI_CLASS_CQ: usize = 14;
    FI_CLASS_CONNREQ: usize = 18;

    // Commands and options.
    FI_GETOPSFLAG: c_int = 2;
    FI_SETOPSFLAG: c_int = 3;
    FI_GETWAIT: c_int = 5;
    FI_ENABLE: c_int = 6;
    FI_BACKLOG: c_int = 7;
    FI_GETWAITOBJ: c_int = 16;
    FI_OPT_ENDPOINT: c_int = 0;
    FI_OPT_CM_DATA_SIZE: c_int = 1;

    // Events.
    FI_CONNREQ: u32 = 1;
    FI_CONNECTED: u32 = 2;
    FI_SHUTDOWN: u32 = 3;

    // The log.
    FI_LOG_WARN: u32 = 0;
    FI_LOG_INFO: u32 = 2;
    FI_LOG_CORE: u32 = 0;

    // The error codes that are not the system's.
    FI_EOTHER: c_int = 256;
    FI_ETOOSMALL: c_int = 257;
    FI_EOPBADSTATE: c_int = 258;
    FI_EAVAIL: c_int = 259;
    FI_EBADFLAGS: c_int = 260;
    FI_ENOEQ: c_int = 261;
    FI_EDOMAIN: c_int = 262;
    FI_ENOCQ: c_int = 263;
    FI_ETRUNC: c_int = 265;
}
