//! The commonest case, without the lists and tickets of the general path: one buffer, one record,
//! and nothing in the way. It only ever accepts. All else, every fault included, goes the long way.

use super::Link;
use super::endpoint::Endpoint;
use super::frame::{HEADER, Header, cost_of, flag, kind};
use super::inbound::{Inbound, Stall};
use super::outbound::Route;
use crate::os::span::Span;
use crate::transport::shm::{Found, LONGEST_RECORD};
use crate::transport::{AnyPipe, Direct, Opcode, Pipe, RecordFlags, Transfer};
use crate::via::attributes::Reliability;
use crate::via::descriptor::{DescriptorAddress, Pinned, Segment, control};
use crate::via::path::Path::{self, General};
use crate::via::queue::Posted;
use crate::via::status::{Operation, Status};

/// What a look for one message found.
pub(crate) enum Glance {
    Nothing,
    /// The oldest receive is complete. The caller sees to its place in the queue.
    Received(DescriptorAddress, Status),
    /// Only the general path can tell.
    Other,
}

impl Link {
    /// Each turn of the general path ends with this. Only a pause puts something in the way between.
    #[inline]
    pub(super) fn update_shortcut(&mut self, endpoint: &Endpoint) {
        self.is_clear = !self.batches
            && self.peer_ended.is_none()
            && !self.tickets.failed
            && !self.has_output(endpoint)
            && self.inbound.arrival.is_none()
            && self.inbound.refused.is_none()
            && self.inbound.stash.is_empty()
            && matches!(self.inbound.stall, Stall::None);
    }

    /// Does a short send or a direct RDMA write that is being posted, and queues it as
    /// finished. If this says false, it has not been queued. `lazily` promises a later progress.
    #[inline(always)]
    pub(crate) fn send_at_once(
        &mut self,
        endpoint: &mut Endpoint,
        address: DescriptorAddress,
        region: u64,
        lazily: bool,
        path: Path,
    ) -> bool {
        let (true, AnyPipe::Shm(pipe)) = (self.is_clear, &mut self.pipe) else { return false };
        if !endpoint.send.has_room() {
            return false;
        }
        let Some(descriptor) = endpoint.pins.descriptor(address, region, 1, path) else {
            return false;
        };
        let control = descriptor.control();
        if descriptor.segment_count() != 1 || control & !(control::FENCE | control::IMMEDIATE) != 0
        {
            return self.write_at_once(endpoint, address, region);
        }
        let Some(data) = sound_buffer(endpoint, descriptor, 0, path) else { return false };
        let len = HEADER + data.span().len;
        if len > LONGEST_RECORD
            || endpoint.attributes.reliability == Reliability::Reception
            || !self.outbound.has_credit()
        {
            return false;
        }
        let Some(room) = pipe.reserve_with(len, path) else { return false };
        let flags = if control & control::IMMEDIATE != 0 { flag::IMMEDIATE } else { 0 };
        // SAFETY: the buffer is pinned, and the pipe has lent the room.
        unsafe {
            Header::write_send(room, flags, data.length, descriptor.immediate());
            Span::new(room.address + HEADER, data.span().len).copy_from(data.span());
        }
        pipe.commit(len, RecordFlags::default());
        self.outbound.count(cost_of(data.span().len));
        finish_at_once(endpoint, descriptor, region, Operation::Send, data.length);
        if !lazily {
            pipe.flush_and_prepare(len);
        } else if pipe.peer_seems_asleep() {
            pipe.flush();
        }
        true
    }

    #[inline(never)]
    fn write_at_once(
        &mut self,
        endpoint: &mut Endpoint,
        address: DescriptorAddress,
        region: u64,
    ) -> bool {
        let (Route::Open, AnyPipe::Shm(pipe)) = (self.outbound.route, &mut self.pipe) else {
            return false;
        };
        let Some(descriptor) = endpoint.pins.descriptor(address, region, 2, General) else {
            return false;
        };
        let control = descriptor.control() & !control::FENCE;
        if descriptor.segment_count() != 2 || control != control::OP_RDMA_WRITE {
            return false;
        }
        let Some(data) =
            sound_buffer(endpoint, descriptor, 1, General).filter(|data| data.length != 0)
        else {
            return false;
        };
        let target = descriptor.segment(0);
        let transfer = Transfer {
            opcode: Opcode::Write,
            region: target.region,
            remote: Span::new(target.address as usize, data.span().len),
            local: &[data.span()],
            local_regions: &[data.region],
            announced: false,
            requests: self.outbound.requests,
            acknowledged: self.outbound.requests == self.tickets.acknowledged,
            asked: false,
        };
        // SAFETY: the buffer is pinned, and this pipe is done with it on return.
        if !matches!(unsafe { pipe.direct(&transfer) }, Direct::Done) {
            self.outbound.route = Route::Pipe;
            return false;
        }
        finish_at_once(endpoint, descriptor, region, Operation::RdmaWrite, data.length);
        true
    }

    /// Looks for one short message, for the oldest unfinished receive.
    #[inline(always)]
    pub(crate) fn glance(&mut self, endpoint: &mut Endpoint, path: Path) -> Glance {
        let (true, AnyPipe::Shm(pipe)) = (self.is_clear, &mut self.pipe) else {
            return Glance::Other;
        };
        // Checked first, so that this is done while the record's cache line is on its way.
        let Some(receive) = Receive::next(endpoint, path) else { return Glance::Other };
        let record = match pipe.look(path) {
            Found::Record(record) => record,
            Found::Nothing => return Glance::Nothing,
            Found::Unknown => return Glance::Other,
        };
        // SAFETY: the pipe lends the record until it is consumed.
        let Some((header, payload)) = (unsafe { Header::parse(record) }) else {
            return Glance::Other;
        };
        if header.has(flag::ACKNOWLEDGE) || self.inbound.owes_credit() {
            return Glance::Other;
        }
        let address = receive.descriptor.address();
        let Some(status) = receive.fill(endpoint, &mut self.inbound, &header, payload) else {
            return Glance::Other;
        };
        pipe.landed(self.inbound.landed);
        pipe.pass(record);
        Glance::Received(address, status)
    }
}

#[inline(always)]
fn finish_at_once(
    endpoint: &mut Endpoint,
    descriptor: Pinned,
    region: u64,
    operation: Operation,
    length: u32,
) {
    let (address, segments) = (descriptor.address(), descriptor.segments());
    let status = Status::new(operation, None);
    descriptor.set_status(status);
    endpoint.counters.count_sent(length);
    endpoint.send.push_finished(Posted { address, region, segments, operation, status });
}

/// A descriptor's only data segment, if it may be sent.
#[inline(always)]
fn sound_buffer(
    endpoint: &mut Endpoint,
    descriptor: Pinned,
    index: u16,
    path: Path,
) -> Option<Segment> {
    let segment = descriptor.segment(index);
    let is_sound = segment.length == descriptor.length()
        && segment.span().len <= endpoint.attributes.max_transfer_size
        && endpoint.pins.covers(segment.region, segment.span(), path);
    is_sound.then_some(segment)
}

/// The next receive, if it is well formed and has one buffer, all of which may be written.
pub(super) struct Receive {
    descriptor: Pinned,
    buffer: Span,
}

impl Receive {
    #[inline(always)]
    pub(super) fn next(endpoint: &mut Endpoint, path: Path) -> Option<Self> {
        let posted = endpoint.recv.waiting(0).filter(|posted| posted.segments == 1)?;
        let descriptor = endpoint.pins.descriptor(posted.address, posted.region, 1, path)?;
        let segment = descriptor.segment(0);
        let buffer = segment.span().take(endpoint.attributes.max_transfer_size);
        let is_plain =
            descriptor.control() & (control::OP_MASK | control::RESERVED) == control::OP_SENDRECV;
        (is_plain && endpoint.pins.covers(segment.region, buffer, path))
            .then_some(Self { descriptor, buffer })
    }

    /// Completes it with a send whose payload is in its record, and fits. The caller then sees to
    /// its place in the queue. `None` if the frame is not such a send.
    #[inline(always)]
    pub(super) fn fill(
        self,
        endpoint: &mut Endpoint,
        inbound: &mut Inbound,
        header: &Header,
        payload: Span,
    ) -> Option<Status> {
        if header.kind != kind::SEND
            || header.has(flag::PLACED)
            || header.len() != payload.len
            || payload.len > self.buffer.len
        {
            return None;
        }
        endpoint.counters.count_received(header.length.get());
        inbound.count(cost_of(payload.len));
        let status =
            Status::new(Operation::Receive, None).with_immediate(header.has(flag::IMMEDIATE));
        self.descriptor.set_length(header.length.get());
        self.descriptor.set_immediate(header.immediate.get());
        // SAFETY: the buffer is pinned, and the record is still lent.
        unsafe { self.buffer.copy_from(payload) };
        self.descriptor.set_status(status);
        Some(status)
    }
}
