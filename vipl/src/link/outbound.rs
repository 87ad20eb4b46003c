//! Turns descriptors, and what is owed to the peer, into frames.

use std::collections::VecDeque;

use zerocopy::IntoBytes;

use super::Link;
use super::endpoint::{Buffers, Endpoint, Work};
use super::frame::{HEADER, Header, MAX_READS, WINDOW, flag, kind};
use super::tickets::{Awaits, NO_REQUEST, Ticket};
use crate::os::span::Span;
use crate::transport::{Direct, Opcode, RemoteKey, Transfer};
use crate::via::attributes::{Access, Reliability};
use crate::via::error::ErrorCode;
use crate::via::status::{Fault, Operation};

/// A shorter send is not worth asking the peer for its buffer.
const DIRECT_SEND: usize = 64 << 10;

/// Frames with bulk bytes that one call starts, so that it returns to other work.
const BULK_PER_CALL: usize = 2 << 20;

/// Where the next descriptor stands with direct access.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Route {
    #[default]
    Open,
    Asking,
    Asked,
    /// A direct transfer failed or was put off. The pipe will get the peer's own verdict.
    Pipe,
    /// The payload is in place, and is still to be announced.
    Placed,
}

#[derive(Debug, Default)]
pub(super) struct Outbound {
    /// The payload of the frame being written. No other frame can start while any remains.
    pub(super) payload: Buffers,
    /// Holds the payload once its regions may no longer be read.
    pub(super) spill: Vec<u8>,
    /// The buffers of the descriptor being looked at.
    staging: Buffers,
    pub(super) requests: u64,
    /// Window bytes spent, and given back. Both wrap.
    spent: u32,
    pub(super) returned: u32,
    pub(super) reads: usize,
    /// Direct transfers under way. Theirs are the last tickets.
    pub(super) flying: usize,
    pub(super) route: Route,
    /// A descriptor of a reliable VI is bad, so none after it starts.
    halted: bool,
    /// The last attempt to write found the pipe full.
    pub(super) blocked: bool,
    /// The peer's reads, with their numbers.
    pub(super) replies: VecDeque<(u64, Header)>,
    /// What is owed for the peer's question. No key means "use the pipe this time".
    pub(super) answer: Option<Option<RemoteKey>>,
}

impl Outbound {
    #[inline]
    pub(super) fn is_writing(&self) -> bool {
        self.payload.cursor.remaining() != 0
    }

    #[inline]
    pub(super) fn has_credit(&self) -> bool {
        self.spent.wrapping_sub(self.returned) < WINDOW
    }

    /// Counts a request that has been written.
    #[inline]
    pub(super) fn count(&mut self, cost: u32) {
        self.requests += 1;
        self.spent = self.spent.wrapping_add(cost);
    }

    /// Takes a private copy of the rest of the payload, so that the frame can still be finished.
    pub(super) fn spill(&mut self) {
        let mut copy = vec![0; self.payload.cursor.remaining()];
        // SAFETY: the payload's regions are still pinned.
        unsafe { self.payload.cursor.gather(Span::of_mut(&mut copy)) };
        self.payload.clear();
        self.payload.cursor.push(Span::of(&copy));
        self.spill = copy;
    }
}

impl Link {
    /// Writes what can be written, without flushing. Says whether anything was.
    #[inline(never)]
    pub(super) fn transmit(&mut self, endpoint: &mut Endpoint) -> bool {
        let mut worked = self.outbound.flying != 0 && self.land_direct();
        let start = self.bulk_written;
        self.outbound.blocked = false;
        loop {
            if self.outbound.is_writing() {
                worked |= self.write_payload(endpoint);
                // Stopping early counts as blocked, so that a pipe with room is reported at once.
                if self.outbound.is_writing() || self.bulk_written - start >= BULK_PER_CALL as u64 {
                    self.outbound.blocked = true;
                    return worked;
                }
            }
            if self.pause.has_begun() {
                return self.write_pause() || worked;
            }
            // Replies and our own work take turns, so that neither starves the other.
            let answered = self.owes_peer() && self.answer_peer(endpoint);
            if answered && self.outbound.is_writing() {
                self.write_payload(endpoint);
            }
            let started = !self.outbound.is_writing() && self.start_next(endpoint);
            if !answered && !started {
                return worked;
            }
            worked = true;
        }
    }

    fn write_payload(&mut self, endpoint: &Endpoint) -> bool {
        let cursor = &mut self.outbound.payload.cursor;
        let before = cursor.remaining();
        // SAFETY: the payload is pinned, or has been spilled.
        unsafe { self.pipe.write_bulk(cursor) };
        let written = before - cursor.remaining();
        self.bulk_written += written as u64;
        if written == before {
            self.outbound.spill = Vec::new();
            if self.tickets.started.back().is_some_and(|ticket| ticket.awaits == Awaits::Payload) {
                let awaits = self.after_writing(endpoint);
                self.tickets.started.back_mut().expect("just seen").awaits = awaits;
            }
        }
        written != 0
    }

    #[inline]
    fn after_writing(&self, endpoint: &Endpoint) -> Awaits {
        match endpoint.attributes.reliability {
            Reliability::Reception => Awaits::Acknowledgement,
            _ if self.batches => Awaits::Departure(self.pipe.written()),
            _ => Awaits::Nothing,
        }
    }

    #[inline]
    pub(super) fn owes_peer(&self) -> bool {
        self.inbound.owes_report()
            || self.outbound.answer.is_some()
            || !self.outbound.replies.is_empty()
    }

    /// Writes one frame that is owed to the peer.
    fn answer_peer(&mut self, endpoint: &mut Endpoint) -> bool {
        let written = if self.inbound.owes_report() {
            let written = self.inbound.report(kind::ACK).put_with(&mut *self.pipe, &[]);
            if written {
                self.inbound.reported();
            }
            written
        } else if let Some(key) = self.outbound.answer {
            let key = key.as_slice().as_bytes();
            let header = Header { length: (key.len() as u32).into(), ..Header::new(kind::KEY) };
            header.put_with(&mut *self.pipe, key) && self.outbound.answer.take().is_some()
        } else {
            self.reply(endpoint)
        };
        self.outbound.blocked |= !written;
        written
    }

    fn reply(&mut self, endpoint: &mut Endpoint) -> bool {
        let (request, read) = self.outbound.replies[0];
        // The region may have gone since the request was accepted.
        if !endpoint.permits(Access::READ, read.region.get(), read.remote()) {
            endpoint.raise(ErrorCode::RdmaReadProtection, Operation::RdmaRead, None);
            self.inbound.refused = Some((request, Fault::RdmaProtection));
            self.outbound.replies.clear();
            return true;
        }
        self.outbound.staging.clear();
        self.outbound.staging.push(read.region.get(), read.remote());
        self.write_frame(Header { length: read.length, ..Header::new(kind::REPLY) })
            && self.outbound.replies.pop_front().is_some()
    }

    /// Writes a frame whose payload, if it has one, is in `staging`.
    #[inline]
    fn write_frame(&mut self, header: Header) -> bool {
        let outbound = &mut self.outbound;
        let fits = HEADER + header.payload_len() <= self.record_limit;
        let written =
            header.put(&mut *self.pipe, if fits { header.payload_len() } else { 0 }, |room| {
                // SAFETY: the buffers are pinned, and the pipe has lent the room.
                unsafe { outbound.staging.cursor.gather(room) };
            });
        if written && !fits {
            std::mem::swap(&mut outbound.payload, &mut outbound.staging);
        }
        outbound.blocked |= !written;
        written
    }

    /// Starts the next descriptor, if nothing holds it back.
    #[inline]
    fn start_next(&mut self, endpoint: &mut Endpoint) -> bool {
        let Some(posted) = self.tickets.next(endpoint) else { return false };
        let outbound = &mut self.outbound;
        if outbound.halted || self.tickets.failed || outbound.route == Route::Asking {
            return false;
        }
        let work = match endpoint.read_work(posted, &mut outbound.staging) {
            Ok(work) => work,
            Err(_) if outbound.flying != 0 => return false,
            Err(fault) => {
                outbound.halted = endpoint.is_reliable();
                return self.issue(Awaits::Nothing, NO_REQUEST, Err(fault));
            }
        };
        if work.fenced && outbound.reads + outbound.flying != 0 {
            return false;
        }
        let mut header = request_for(&work);
        if (work.operation != Operation::Send || work.remote.len >= DIRECT_SEND)
            && let Some(started) = self.try_direct(&work, &mut header)
        {
            return started;
        }
        let is_read = work.operation == Operation::RdmaRead;
        if self.outbound.flying != 0
            || !self.outbound.has_credit()
            || (is_read && self.outbound.reads == MAX_READS)
        {
            return false;
        }
        if endpoint.attributes.reliability == Reliability::Reception {
            header.flags |= flag::ACKNOWLEDGE;
        }
        if !self.write_frame(header) {
            return false;
        }
        self.outbound.count(header.cost());
        self.outbound.reads += usize::from(is_read);
        let awaits = match (is_read, self.outbound.is_writing()) {
            (true, _) => Awaits::Reply,
            (_, true) => Awaits::Payload,
            _ => self.after_writing(endpoint),
        };
        self.issue(awaits, self.outbound.requests, Ok(header.length.get()))
    }

    #[inline]
    fn issue(&mut self, awaits: Awaits, request: u64, outcome: Result<u32, Fault>) -> bool {
        self.tickets.started.push_back(Ticket { awaits, request, outcome });
        self.outbound.route = Route::Open;
        true
    }

    /// `None` if the work must go through the pipe, as `header`. Else whether it got anywhere.
    #[inline]
    fn try_direct(&mut self, work: &Work, header: &mut Header) -> Option<bool> {
        let outbound = &mut self.outbound;
        if outbound.route == Route::Placed {
            header.flags |= flag::PLACED;
        }
        if work.remote.len == 0 || matches!(outbound.route, Route::Pipe | Route::Placed) {
            return None;
        }
        if self
            .tickets
            .started
            .back()
            .is_some_and(|ticket| ticket.awaits == Awaits::Direct { announce: true })
        {
            return Some(false);
        }
        let announce = header.needs_receive();
        let transfer = Transfer {
            opcode: match work.operation {
                Operation::RdmaWrite => Opcode::Write,
                Operation::RdmaRead => Opcode::Read,
                _ => Opcode::Send,
            },
            region: work.region,
            remote: work.remote,
            local: outbound.staging.cursor.rest(),
            local_regions: &outbound.staging.regions,
            announced: announce,
            requests: outbound.requests,
            acknowledged: outbound.requests == self.tickets.acknowledged,
            asked: outbound.route == Route::Asked,
        };
        // SAFETY: the buffers are pinned, and the pipe is told before a pin goes.
        match unsafe { self.pipe.direct(&transfer) } {
            Direct::No => None,
            Direct::NotYet => {
                header.flags |= flag::ACKNOWLEDGE;
                None
            }
            Direct::Done if announce => {
                outbound.route = Route::Placed;
                header.flags |= flag::PLACED;
                None
            }
            Direct::Done => Some(self.issue(Awaits::Nothing, NO_REQUEST, Ok(header.length.get()))),
            Direct::Started => {
                outbound.flying += 1;
                Some(self.issue(Awaits::Direct { announce }, NO_REQUEST, Ok(header.length.get())))
            }
            Direct::Ask(question) if outbound.flying == 0 => {
                let ask = Header {
                    kind: kind::ASK,
                    flags: header.kind,
                    immediate: question.into(),
                    ..*header
                };
                let asked = self.write_frame(ask);
                if asked {
                    self.outbound.route = Route::Asking;
                }
                Some(asked)
            }
            Direct::Ask(_) | Direct::Busy => Some(false),
        }
    }

    /// Collects the direct transfers that have ended.
    pub(super) fn land_direct(&mut self) -> bool {
        let (outbound, started) = (&mut self.outbound, &mut self.tickets.started);
        let before = outbound.flying;
        while outbound.flying != 0
            && let Some(succeeded) = self.pipe.direct_outcome()
        {
            let oldest = started.len() - outbound.flying;
            if succeeded && started[oldest].awaits == (Awaits::Direct { announce: false }) {
                started[oldest].awaits = Awaits::Nothing;
                outbound.flying -= 1;
            } else {
                // Without its ticket, the descriptor is started again, by the new route.
                started.truncate(oldest);
                outbound.flying = 0;
                outbound.route = if succeeded { Route::Placed } else { Route::Pipe };
            }
        }
        outbound.flying != before
    }
}

#[inline]
fn request_for(work: &Work) -> Header {
    Header {
        kind: match work.operation {
            Operation::RdmaWrite => kind::WRITE,
            Operation::RdmaRead => kind::READ,
            _ => kind::SEND,
        },
        flags: if work.flags_immediate { flag::IMMEDIATE } else { 0 },
        unused: [0; 2],
        length: (work.remote.len as u32).into(),
        immediate: work.immediate.into(),
        region: work.region.into(),
        number: (work.remote.address as u64).into(),
    }
}
