//! Text for codes.

use std::ffi::CStr;

use crate::*;

const RETURNS: [&CStr; 18] = [
    c"VIP_SUCCESS: success",
    c"VIP_NOT_DONE: not finished yet",
    c"VIP_INVALID_PARAMETER: a handle, pointer, argument or setting is not valid",
    c"VIP_ERROR_RESOURCE: a limit was reached, or the object is in use",
    c"VIP_TIMEOUT: the time ran out",
    c"VIP_REJECT: the other side refused the connection",
    c"VIP_INVALID_RELIABILITY_LEVEL: the reliability level is unknown, or is not the peer's",
    c"VIP_INVALID_MTU: the maximum transfer size is out of range, or is not the peer's",
    c"VIP_INVALID_QOS: the quality of service is not 0",
    c"VIP_INVALID_PTAG: the protection tag is not valid",
    c"VIP_INVALID_RDMAREAD: RDMA read needs a reliable VI",
    c"VIP_DESCRIPTOR_ERROR: the descriptor failed, or the queue is empty",
    c"VIP_INVALID_STATE: the object's state does not allow the call",
    c"VIP_ERROR_NAMESERVICE: the name service failed, or does not know the host",
    c"VIP_NO_MATCH: nobody waits on the discriminator",
    c"VIP_NOT_REACHABLE: the host cannot be reached",
    c"VIP_ERROR_NOT_SUPPORTED: not supported",
    c"VIP_ERROR: an error",
];

/// By bit, from the lowest.
const STATUS_ERRORS: [&CStr; 8] = [
    c"format error: the descriptor is malformed",
    c"protection error: a buffer's handle, range or tag is wrong",
    c"length error: the message is too long, or its length is wrong",
    c"partial error: the connection was lost in the middle of the message",
    c"flushed: the VI is not connected",
    c"transport error: the connection was lost before the peer answered",
    c"RDMA protection error: the peer refused the operation",
    c"remote descriptor error: the peer had no receive that could take the message",
];

const ERROR_CODES: [&CStr; 11] = [
    c"VIP_ERROR_POST_DESC: a descriptor is misaligned, or outside its region",
    c"VIP_ERROR_CONN_LOST: the connection is lost",
    c"VIP_ERROR_RECVQ_EMPTY: a message found no receive",
    c"VIP_ERROR_VI_OVERRUN: a work queue is full",
    c"VIP_ERROR_RDMAW_PROT: the peer's RDMA write was refused",
    c"VIP_ERROR_RDMAW_DATA: the peer's RDMA write was corrupt",
    c"VIP_ERROR_RDMAW_ABORT: the peer's RDMA write was cut short",
    c"VIP_ERROR_RDMAR_PROT: the peer's RDMA read was refused",
    c"VIP_ERROR_COMP_PROT: a descriptor's status could not be written",
    c"VIP_ERROR_RDMA_TRANSPORT: an RDMA operation failed in transport",
    c"VIP_ERROR_CATASTROPHIC: the device failed",
];

fn lookup(table: &[&CStr], index: u32, otherwise: &'static CStr) -> *const VIP_CHAR {
    table.get(index as usize).unwrap_or(&otherwise).as_ptr()
}

/// The name and meaning of a return code.
#[unsafe(no_mangle)]
pub extern "C" fn VipxReturnText(code: VIP_RETURN) -> *const VIP_CHAR {
    lookup(&RETURNS, code, c"an unknown return code")
}

/// The meaning of a descriptor's `Status`.
#[unsafe(no_mangle)]
pub extern "C" fn VipxStatusText(status: VIP_UINT32) -> *const VIP_CHAR {
    let otherwise = if status & VIP_STATUS_DONE == 0 { c"not done" } else { c"done" };
    lookup(&STATUS_ERRORS, (status >> 1).trailing_zeros(), otherwise)
}

/// The name and meaning of the code that an error handler gets.
#[unsafe(no_mangle)]
pub extern "C" fn VipxErrorCodeText(code: VIP_ERROR_CODE) -> *const VIP_CHAR {
    lookup(&ERROR_CODES, code, c"an unknown error code")
}

/// Why this thread's last call failed. It lasts until the thread's next failure.
#[unsafe(no_mangle)]
pub extern "C" fn VipxLastErrorText() -> *const VIP_CHAR {
    last_error::text()
}
