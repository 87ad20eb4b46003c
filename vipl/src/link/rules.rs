//! VIA's rules for descriptors, protection and faults, once each. The inline path and the general
//! path both call these.

use super::atomic;
use super::buffers::Buffers;
use super::endpoint::Endpoint;
use super::frame::{Header, flag, kind};
use crate::os::span::Span;
use crate::transport::Grant;
use crate::via::atomic::WORD;
use crate::via::attributes::{Access, WorkQueue};
use crate::via::descriptor::{CheckedDescriptor, DescriptorAddress, control};
use crate::via::error::ErrorCode;
use crate::via::limits::MAX_SEGMENTS;
use crate::via::path::{Path, unlikely};
use crate::via::queue::Posted;
use crate::via::region::MemHandle;
use crate::via::status::{Fault, Operation, Status};
use crate::via::tables::pins::Pins;

/// How many of its segments may be read. With too many, none is: it fails for its format.
#[inline(always)]
fn readable(segments: u16) -> u16 {
    if usize::from(segments) <= MAX_SEGMENTS + 1 { segments } else { 0 }
}

/// Checks a descriptor that is being posted, and clears its status. `None` if it may not be touched.
#[inline(always)]
pub(crate) fn admit(
    pins: &mut Pins,
    address: DescriptorAddress,
    region: u64,
    queue: WorkQueue,
    path: Path,
) -> Option<(Posted, CheckedDescriptor)> {
    let bounds = pins.descriptor_bounds(region, path)?;
    let segments = bounds.descriptor(address, 0)?.segment_count();
    let descriptor = bounds.descriptor(address, readable(segments))?;
    let operation = match (queue, descriptor.control() & control::OP_MASK) {
        (WorkQueue::Recv, _) => Operation::Receive,
        (_, control::OP_SENDRECV) => Operation::Send,
        (_, code) => {
            unlikely();
            match code {
                control::OP_RDMA_WRITE => Operation::RdmaWrite,
                control::OP_RDMA_READ => Operation::RdmaRead,
                _ => Operation::Send,
            }
        }
    };
    descriptor.set_status(Status(0));
    Some((Posted { address, region, segments, operation, status: Status(0) }, descriptor))
}

/// A descriptor that was admitted earlier. Its region may have gone since.
#[inline(always)]
pub(super) fn reopen(
    endpoint: &mut Endpoint,
    posted: Posted,
    path: Path,
) -> Result<CheckedDescriptor, Fault> {
    let segments = readable(posted.segments);
    endpoint.pins.descriptor(posted.address, posted.region, segments, path).ok_or(Fault::Protection)
}

/// Gives the control field, if the descriptor is well formed for its operation.
#[inline(always)]
fn check_format(
    endpoint: &Endpoint,
    posted: Posted,
    descriptor: CheckedDescriptor,
) -> Result<u16, Fault> {
    let (code, address_segments) = match posted.operation {
        Operation::RdmaWrite => (control::OP_RDMA_WRITE, 1),
        Operation::RdmaRead if endpoint.is_reliable() => (control::OP_RDMA_READ, 1),
        Operation::RdmaRead => return Err(Fault::Format),
        _ => (control::OP_SENDRECV, 0),
    };
    let control = descriptor.control();
    let is_well_formed = usize::from(posted.segments).wrapping_sub(address_segments)
        <= MAX_SEGMENTS
        && control & (control::OP_MASK | control::RESERVED) == code;
    if is_well_formed { Ok(control) } else { Err(Fault::Format) }
}

/// A descriptor of the send queue, copied and checked.
pub(super) struct Work {
    pub(super) request: Header,
    /// It waits for all earlier reads.
    pub(super) is_fenced: bool,
}

/// Checks a descriptor of the send queue, and gives each of its buffers to `list`.
#[inline(always)]
pub(super) fn check_send(
    endpoint: &mut Endpoint,
    posted: Posted,
    descriptor: CheckedDescriptor,
    path: Path,
    mut list: impl FnMut(MemHandle, Span),
) -> Result<Work, Fault> {
    let control = check_format(endpoint, posted, descriptor)?;
    let kind = match posted.operation {
        Operation::RdmaWrite => kind::WRITE,
        Operation::RdmaRead => kind::READ,
        _ => kind::SEND,
    };
    let is_rdma = kind != kind::SEND;
    let target = if is_rdma { descriptor.segment(0) } else { Default::default() };
    let (mut length, mut is_covered) = (0, true);
    for index in u16::from(is_rdma)..posted.segments {
        let segment = descriptor.segment(index);
        is_covered &= endpoint.pins.covers(segment.region, segment.span(), path);
        length += segment.span().len;
        list(segment.region, segment.span());
    }
    let is_too_long = length > endpoint.attributes.max_transfer_size;
    if is_too_long || descriptor.length() as usize != length {
        unlikely();
        if is_too_long || endpoint.is_strict() {
            return Err(Fault::Length);
        }
    }
    if !is_covered {
        return Err(Fault::Protection);
    }
    let has_immediate = control & control::IMMEDIATE != 0 && kind != kind::READ;
    let request = Header {
        flags: if has_immediate { flag::IMMEDIATE } else { 0 },
        length: (length as u32).into(),
        immediate: descriptor.immediate().into(),
        region: target.region.into(),
        number: target.address.into(),
        ..Header::new(kind)
    };
    Ok(Work { request, is_fenced: control & control::FENCE != 0 })
}

/// Checks a descriptor that is on the send queue, and lists its buffers.
#[inline(always)]
pub(super) fn list_send(
    endpoint: &mut Endpoint,
    posted: Posted,
    buffers: &mut Buffers,
) -> Result<Work, Fault> {
    buffers.clear();
    let descriptor = reopen(endpoint, posted, Path::General)?;
    if posted.operation.is_atomic() {
        let list = |region, span| buffers.push(region, span);
        let (request, control) = atomic::check(endpoint, posted, descriptor, list)?;
        return Ok(Work { request, is_fenced: control & control::FENCE != 0 });
    }
    check_send(endpoint, posted, descriptor, Path::General, |region, span| {
        buffers.push(region, span)
    })
}

/// The first bytes of a receive's buffers.
#[derive(Clone, Copy)]
pub(super) struct Room {
    len: usize,
    is_covered: bool,
}

impl Room {
    #[inline(always)]
    pub(super) fn takes(self, length: usize) -> Result<(), Fault> {
        if length > self.len {
            Err(Fault::Length)
        } else if !self.is_covered {
            Err(Fault::Protection)
        } else {
            Ok(())
        }
    }
}

/// Checks a receive, and gives its first `limit` bytes to `list`. Only those must be registered.
#[inline(always)]
pub(super) fn check_recv(
    endpoint: &mut Endpoint,
    posted: Posted,
    descriptor: CheckedDescriptor,
    limit: usize,
    path: Path,
    mut list: impl FnMut(MemHandle, Span),
) -> Result<Room, Fault> {
    check_format(endpoint, Posted { operation: Operation::Receive, ..posted }, descriptor)?;
    let mut room = Room { len: 0, is_covered: true };
    for index in 0..posted.segments {
        let segment = descriptor.segment(index);
        let span = segment.span().take(limit - room.len);
        room.is_covered &= endpoint.pins.covers(segment.region, span, path);
        room.len += span.len;
        list(segment.region, span);
    }
    Ok(room)
}

/// Lists where a message of that length goes in a posted receive.
#[inline]
pub(super) fn list_recv(
    endpoint: &mut Endpoint,
    posted: Posted,
    length: usize,
    buffers: &mut Buffers,
) -> Result<(), Fault> {
    let descriptor = reopen(endpoint, posted, Path::General)?;
    let list = |region, span| buffers.push(region, span);
    check_recv(endpoint, posted, descriptor, length, Path::General, list)?.takes(length)
}

/// What the peer may do to a region through this VI.
#[inline]
pub(super) fn grant(endpoint: &mut Endpoint, region: MemHandle) -> Option<Grant> {
    let pin = endpoint.pins.get(region, Path::General)?;
    let access = pin.access.intersection(endpoint.attributes.access);
    if access == Access::NONE {
        return None;
    }
    Some(Grant { region, span: pin.span, access })
}

/// Whether the peer may do that to the range that a request names. For no bytes at all, only the
/// VI must allow it.
#[inline]
pub(super) fn permits(endpoint: &mut Endpoint, access: Access, request: &Header) -> bool {
    if request.len() == 0 {
        return endpoint.attributes.access.allows(access);
    }
    grant(endpoint, request.region.get())
        .is_some_and(|grant| grant.access.allows(access) && grant.span.contains(request.remote()))
}

/// What a frame's header has matched. The frame takes effect once its last byte is in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Match {
    Accepted,
    NoReceive,
    /// Our own descriptor is at fault: the receive, or the read that this replies to.
    BadDescriptor(Fault),
    Forbidden,
    /// It comes after a request that broke the connection.
    Ignored,
}

/// Matches a request with a receive, whose buffers it lists, and checks its rights.
#[inline]
pub(super) fn match_request(
    endpoint: &mut Endpoint,
    request: &Header,
    into: &mut Buffers,
) -> Match {
    if request.needs_receive() {
        let Some(&receive) = endpoint.recv.waiting(0) else { return Match::NoReceive };
        let length = if request.kind == kind::SEND { request.len() } else { 0 };
        if let Err(fault) = list_recv(endpoint, receive, length, into) {
            return Match::BadDescriptor(fault);
        }
    }
    let is_allowed = match request.kind {
        kind::WRITE => permits(endpoint, Access::WRITE, request),
        kind::READ => endpoint.is_reliable() && permits(endpoint, Access::READ, request),
        kind::FETCH_ADD | kind::COMPARE_SWAP => {
            let word = request.remote();
            word.len == WORD
                && word.address.is_multiple_of(WORD)
                && permits(endpoint, Access::READ_WRITE, request)
        }
        _ => true,
    };
    if is_allowed { Match::Accepted } else { Match::Forbidden }
}

/// The status of the receive that a request consumes.
#[inline(always)]
pub(super) fn recv_status(request: &Header, fault: Option<Fault>) -> Status {
    Status::new(target_operation(request), fault).with_immediate(request.has(flag::IMMEDIATE))
}

#[inline(always)]
fn target_operation(request: &Header) -> Operation {
    match request.kind {
        kind::SEND => Operation::Receive,
        kind::READ => Operation::RdmaRead,
        _ => Operation::RemoteRdmaWrite,
    }
}

/// The target's half of the fault table. It finishes the receive that the request consumes, or
/// raises an error, and gives the fault that the initiator is to be told.
#[inline]
pub(super) fn conclude(endpoint: &mut Endpoint, request: &Header, matched: Match) -> Option<Fault> {
    let mut raise = |code, refusal| {
        endpoint.raise(code, target_operation(request), None);
        Some(refusal)
    };
    let (fault, refusal) = match (matched, request.needs_receive()) {
        (Match::Accepted, false) | (Match::Ignored, _) => return None,
        (_, false) if request.kind == kind::READ => {
            return raise(ErrorCode::RdmaReadProtection, Fault::RdmaProtection);
        }
        (_, false) => return raise(ErrorCode::RdmaWriteProtection, Fault::RdmaProtection),
        (Match::NoReceive, true) => {
            return raise(ErrorCode::RecvQueueEmpty, Fault::RemoteDescriptor);
        }
        (Match::Accepted, true) => (None, Fault::RemoteDescriptor),
        (Match::BadDescriptor(fault), true) => (Some(fault), Fault::RemoteDescriptor),
        (Match::Forbidden, true) => (Some(Fault::Protection), Fault::RdmaProtection),
    };
    let status = recv_status(request, fault);
    let succeeded = endpoint.finish_recv(status, request.length.get(), request.immediate.get());
    if succeeded { None } else { Some(refusal) }
}

/// The connection has ended in the middle of a frame that was accepted.
pub(super) fn cut_short(endpoint: &mut Endpoint, frame: &Header) {
    if frame.needs_receive() {
        conclude(endpoint, frame, Match::BadDescriptor(Fault::Partial));
    } else if frame.kind == kind::WRITE {
        endpoint.raise(ErrorCode::RdmaWriteAborted, Operation::RemoteRdmaWrite, None);
    }
}
