//! The commonest case, without the lists and tickets of the general path: one buffer, one record,
//! and nothing in the way. It only ever accepts. All else, every fault included, goes the long way.

use super::Link;
use super::endpoint::Endpoint;
use super::frame::{HEADER, Header, cost_of, flag};
use super::inbound::Stall;
use super::outbound::Route;
use crate::os::span::Span;
use crate::transport::{Direct, Motion, Transfer};
use crate::via::attributes::Reliability;
use crate::via::descriptor::{Pinned, Segment, control};
use crate::via::queue::Posted;
use crate::via::status::{Operation, Status};

impl Link {
    /// Does a short send or a direct RDMA write that has just been admitted, and queues it as
    /// finished. If this says false, it has not been queued.
    #[inline(always)]
    pub(crate) fn send_at_once(
        &mut self,
        endpoint: &mut Endpoint,
        posted: Posted,
        descriptor: Pinned,
    ) -> bool {
        if self.batches || self.has_output(endpoint) || self.peer_ended.is_some() {
            return false;
        }
        let flags = descriptor.control();
        let is_write = match (flags & !control::FENCE, posted.segments) {
            (control::OP_SENDRECV | control::IMMEDIATE, 1) => false,
            (control::OP_RDMA_WRITE, 2) => true,
            _ => return false,
        };
        let data = descriptor.segment(is_write.into());
        let is_sound = data.length == descriptor.length()
            && data.span().len <= endpoint.attributes.max_transfer_size
            && endpoint.pins.covers(data.region, data.span());
        let (operation, done) = match is_write {
            _ if !is_sound => return false,
            true => (Operation::RdmaWrite, self.write_directly(descriptor.segment(0), data)),
            false => (Operation::Send, self.put_send(endpoint, descriptor, flags, data.span())),
        };
        if done {
            let status = Status::new(operation, None);
            descriptor.set_status(status);
            endpoint.send.push_finished(Posted { operation, status, ..posted });
            endpoint.counters.count_sent(data.length);
        }
        done
    }

    #[inline(always)]
    fn put_send(&mut self, endpoint: &Endpoint, descriptor: Pinned, flags: u16, data: Span) -> bool {
        if HEADER + data.len > self.record_limit
            || endpoint.attributes.reliability == Reliability::Reception
            || !self.outbound.has_credit()
        {
            return false;
        }
        let flags = if flags & control::IMMEDIATE != 0 { flag::IMMEDIATE } else { 0 };
        let words = Header::words_of_send(flags, data.len as u32, descriptor.immediate());
        // SAFETY: the buffer is pinned.
        let written = unsafe { self.pipe.send_record(words, data) };
        if written {
            self.outbound.count(cost_of(data.len));
        }
        written
    }

    #[inline(always)]
    fn write_directly(&mut self, target: Segment, data: Segment) -> bool {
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
        // SAFETY: the buffer is pinned, and a pipe that does not batch is done with it on return.
        let done = data.length != 0 && matches!(unsafe { self.pipe.direct(&transfer) }, Direct::Done);
        if !done {
            self.outbound.route = Route::Pipe;
        }
        done
    }

    /// Gives a send whose payload is in its record to the next receive. False if it did not.
    #[inline(always)]
    pub(super) fn receive_at_once(
        &mut self,
        endpoint: &mut Endpoint,
        header: &Header,
        payload: Span,
    ) -> bool {
        let Some(posted) = endpoint.recv.waiting(0) else { return false };
        if posted.segments != 1 || self.inbound.refused.is_some() || self.receive_granted {
            return false;
        }
        let Some(descriptor) = endpoint.pins.descriptor(posted.address, posted.region, 1) else {
            return false;
        };
        let data = descriptor.segment(0);
        let target = data.span().take(payload.len);
        if descriptor.control() & (control::OP_MASK | control::RESERVED) != control::OP_SENDRECV
            || target.len != payload.len
            || !endpoint.pins.covers(data.region, target)
        {
            return false;
        }
        // SAFETY: the target is pinned, and the record is still lent.
        unsafe { target.copy_from(payload) };
        let status = Status::new(Operation::Receive, None).with_immediate(header.has(flag::IMMEDIATE));
        descriptor.set_length(header.length.get());
        descriptor.set_immediate(header.immediate.get());
        descriptor.set_status(status);
        endpoint.recv.finish(status);
        endpoint.counters.count_received(header.length.get());
        (self.inbound.stall, self.inbound.looks) = (Stall::None, 0);
        self.inbound.count(cost_of(payload.len), header.has(flag::ACKNOWLEDGE));
        true
    }
}
