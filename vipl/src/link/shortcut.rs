//! The commonest case, without the lists and tickets of the general path: one buffer, one record,
//! and nothing in the way. It only ever accepts. All else, every fault included, goes the long way.

use super::Link;
use super::endpoint::Endpoint;
use super::frame::{HEADER, Header, cost_of, flag, kind};
use super::inbound::{Inbound, Stall};
use super::outbound::Route;
use crate::os::span::Span;
use crate::transport::shm::LONGEST_RECORD;
use crate::transport::{AnyPipe, Direct, Motion, Pipe, Traits, Transfer};
use crate::via::attributes::Reliability;
use crate::via::descriptor::{DescriptorAddress, Pinned, Segment, control};
use crate::via::queue::Posted;
use crate::via::status::{Operation, Status};

/// What a look for one message found.
pub(crate) enum Glance {
    Nothing,
    /// The oldest receive has finished.
    Received,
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
    ) -> bool {
        let (true, AnyPipe::Shm(pipe)) = (self.is_clear, &mut self.pipe) else { return false };
        let Some(descriptor) = endpoint.pins.descriptor(address, region, 2) else { return false };
        let segments = descriptor.segment_count();
        let flags = descriptor.control() & !control::FENCE;
        let (operation, length) = match (flags, segments) {
            (control::OP_SENDRECV | control::IMMEDIATE, 1) => {
                let Some(data) = sound_buffer(endpoint, descriptor, 0) else { return false };
                let len = HEADER + data.span().len;
                let may_go = len <= LONGEST_RECORD
                    && endpoint.attributes.reliability != Reliability::Reception
                    && self.outbound.has_credit();
                let Some(room) = may_go.then(|| pipe.reserve(len)).flatten() else { return false };
                let flags = if flags == control::IMMEDIATE { flag::IMMEDIATE } else { 0 };
                // SAFETY: the buffer is pinned, and the pipe has lent the room.
                unsafe {
                    Span::new(room.address + HEADER, data.span().len).copy_from(data.span());
                    Header::write_send(room, flags, data.length, descriptor.immediate());
                }
                pipe.commit(len, Traits::default());
                if !lazily || pipe.peer_seems_asleep() {
                    pipe.flush();
                }
                self.outbound.count(cost_of(data.span().len));
                (Operation::Send, data.length)
            }
            (control::OP_RDMA_WRITE, 2) if self.outbound.route == Route::Open => {
                let Some(data) =
                    sound_buffer(endpoint, descriptor, 1).filter(|data| data.length != 0)
                else {
                    return false;
                };
                let target = descriptor.segment(0);
                let transfer = Transfer {
                    motion: Motion::Write,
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
                (Operation::RdmaWrite, data.length)
            }
            _ => return false,
        };
        let status = Status::new(operation, None);
        descriptor.set_status(status);
        endpoint.send.push_finished(Posted { address, region, segments, operation, status });
        endpoint.counters.count_sent(length);
        true
    }

    /// Looks for one short message, for the next receive.
    #[inline(always)]
    pub(crate) fn glance(&mut self, endpoint: &mut Endpoint) -> Glance {
        let (true, AnyPipe::Shm(pipe)) = (self.is_clear, &mut self.pipe) else {
            return Glance::Other;
        };
        // Checked first, so that this is done while the record's cache line is on its way.
        let Some(receive) = Receive::next(endpoint) else { return Glance::Other };
        let Some(record) = pipe.peek() else { return Glance::Nothing };
        // SAFETY: the pipe lends the record until it is consumed.
        let Some((header, payload)) = (unsafe { Header::parse(record) }) else {
            return Glance::Other;
        };
        let needs_answer = header.has(flag::ACKNOWLEDGE) || self.inbound.owes_credit();
        if needs_answer || !receive.fill(endpoint, &mut self.inbound, &header, payload) {
            return Glance::Other;
        }
        pipe.consume(false);
        pipe.landed(self.inbound.landed);
        Glance::Received
    }
}

/// A descriptor's only data segment, if it may be sent.
#[inline(always)]
fn sound_buffer(endpoint: &mut Endpoint, descriptor: Pinned, index: u16) -> Option<Segment> {
    let segment = descriptor.segment(index);
    let is_sound = segment.length == descriptor.length()
        && segment.span().len <= endpoint.attributes.max_transfer_size
        && endpoint.pins.covers(segment.region, segment.span());
    is_sound.then_some(segment)
}

/// The next receive, if it is well formed and has one buffer, all of which may be written.
pub(super) struct Receive {
    descriptor: Pinned,
    buffer: Span,
}

impl Receive {
    #[inline(always)]
    pub(super) fn next(endpoint: &mut Endpoint) -> Option<Self> {
        let posted = endpoint.recv.waiting(0).filter(|posted| posted.segments == 1)?;
        let descriptor = endpoint.pins.descriptor(posted.address, posted.region, 1)?;
        let segment = descriptor.segment(0);
        let buffer = segment.span().take(endpoint.attributes.max_transfer_size);
        let is_plain =
            descriptor.control() & (control::OP_MASK | control::RESERVED) == control::OP_SENDRECV;
        (is_plain && endpoint.pins.covers(segment.region, buffer))
            .then_some(Self { descriptor, buffer })
    }

    /// Finishes it with a send whose payload is in its record, and fits. False if that is not so.
    #[inline(always)]
    pub(super) fn fill(
        self,
        endpoint: &mut Endpoint,
        inbound: &mut Inbound,
        header: &Header,
        payload: Span,
    ) -> bool {
        if header.kind != kind::SEND
            || header.has(flag::PLACED)
            || header.len() != payload.len
            || payload.len > self.buffer.len
        {
            return false;
        }
        // SAFETY: the buffer is pinned, and the record is still lent.
        unsafe { self.buffer.copy_from(payload) };
        let status =
            Status::new(Operation::Receive, None).with_immediate(header.has(flag::IMMEDIATE));
        self.descriptor.set_length(header.length.get());
        self.descriptor.set_immediate(header.immediate.get());
        self.descriptor.set_status(status);
        endpoint.recv.finish(status);
        endpoint.counters.count_received(header.length.get());
        inbound.count(cost_of(payload.len));
        true
    }
}
