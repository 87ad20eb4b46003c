//! The rules for the descriptors of atomics. Such a request carries its operands, and is answered
//! like a read of the word, whose bytes go back into the descriptor.

use super::endpoint::Endpoint;
use super::frame::{Header, kind};
use crate::os::span::Span;
use crate::via::atomic::WORD;
use crate::via::descriptor::{CheckedDescriptor, control};
use crate::via::error::{Error, Result};
use crate::via::queue::Posted;
use crate::via::region::MemHandle;
use crate::via::status::{Fault, Operation};

/// The address segment, and the operands.
const SEGMENTS: u16 = 2;

fn operation_of(control: u16) -> Option<Operation> {
    match control & (control::OP_MASK | control::RESERVED) {
        control::OP_FETCH_ADD => Some(Operation::FetchAdd),
        control::OP_COMPARE_SWAP => Some(Operation::CompareSwap),
        _ => None,
    }
}

/// Says which atomic a descriptor that is being posted asks for, or why the call fails. Either
/// mistake would otherwise end the connection.
#[inline]
pub(crate) fn admit_atomic(posted: Posted, descriptor: CheckedDescriptor) -> Result<Operation> {
    let operation = operation_of(descriptor.control())
        .ok_or_else(|| Error::parameter("the descriptor's control field names no atomic"))?;
    if posted.segments == SEGMENTS && !descriptor.segment(0).address.is_multiple_of(WORD as u64) {
        let address = descriptor.segment(0).address;
        let why =
            format!("the address of an atomic must be a multiple of 8, and {address:#x} is not");
        return Err(Error::parameter(why));
    }
    Ok(operation)
}

/// Checks one that is on the send queue, and lists its operands. It gives the request, and the
/// control field.
#[inline]
pub(super) fn check(
    endpoint: &Endpoint,
    posted: Posted,
    descriptor: CheckedDescriptor,
    list: impl FnOnce(MemHandle, Span),
) -> Result<(Header, u16), Fault> {
    let control = descriptor.control();
    if posted.segments != SEGMENTS
        || operation_of(control) != Some(posted.operation)
        || !endpoint.is_reliable()
    {
        return Err(Fault::Format);
    }
    if endpoint.attributes.max_transfer_size < WORD {
        return Err(Fault::Length);
    }
    let (target, start) = (descriptor.segment(0), posted.address.extent(1).len);
    list(posted.region as MemHandle, posted.address.extent(SEGMENTS).skip(start));
    let is_add = posted.operation == Operation::FetchAdd;
    let request = Header {
        length: (WORD as u32).into(),
        region: target.region.into(),
        number: target.address.into(),
        ..Header::new(if is_add { kind::FETCH_ADD } else { kind::COMPARE_SWAP })
    };
    Ok((request, control))
}
