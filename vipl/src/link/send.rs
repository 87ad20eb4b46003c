//! The send path: turns descriptors, and what is owed to the peer, into frames.
//!
//! A descriptor that is being posted first tries `post_inline`. Otherwise it is queued, and
//! `transmit` starts it when its turn comes. Both apply `rules::check_send`.

use std::collections::VecDeque;

use zerocopy::IntoBytes;

use super::atomic;
use super::buffers::Buffers;
use super::direct::{Initiator, NextAction, allow_pull, update_protection};
use super::endpoint::Endpoint;
use super::flow::{Answer, Flow, MAX_READS};
use super::frame::{HEADER, Header, LONGEST_SHORT_SEND, Malformed, SHORT_HEADER, flag, kind};
use super::in_flight::{CompletesOn, InFlight, InFlightQueue};
use super::rules::{self, Match};
use crate::os::heap;
use crate::os::span::{Cursor, Span};
use crate::transport::{AnyPipe, DirectAccess, Flush, InlinePipe, Interest, PublishedGrants};
use crate::via::attributes::Access;
use crate::via::descriptor::{CheckedDescriptor, DescriptorAddress};
use crate::via::path::Path;
use crate::via::queue::Posted;
use crate::via::region::MemHandle;
use crate::via::status::{Fault, Operation, Status};

/// The bulk bytes that one call writes, at most, before it returns to other work.
const BULK_PER_CALL: u64 = 2 << 20;

#[derive(Debug, Default)]
pub(super) struct Sender {
    pub(super) in_flight: InFlightQueue,
    pub(super) direct: Initiator,
    /// The payload of the frame being written. No other frame can start while any remains.
    payload: Buffers,
    /// Holds the payload once its regions may no longer be read.
    copy: Vec<u8>,
    /// The buffers of the frame that is about to be written.
    staging: Buffers,
    /// Our reads that await their replies.
    reads: usize,
    /// A descriptor of a reliable VI is bad, so none after it starts.
    is_halted: bool,
    /// The last attempt to write found the pipe full.
    is_blocked: bool,
    /// A stream has found too little room in the pipe for its next write.
    pub(super) awaits_room: bool,
    bulk_written: u64,
    /// See `Batched::is_slow_to_depart`.
    pub(super) asks_for_acks: bool,
}

/// A send of one buffer, which has been checked.
struct ShortSend {
    region: u64,
    descriptor: CheckedDescriptor,
    request: Header,
    data: Span,
}

impl ShortSend {
    /// Like `finish`, for a longer payload, which may follow as bulk bytes by way of `cursor`. It is
    /// not inlined, so that the code for short messages stays small.
    #[inline(never)]
    fn finish_long(
        self,
        endpoint: &mut Endpoint,
        flow: &mut Flow,
        pipe: &mut impl InlinePipe,
        cursor: &mut Cursor,
        (flush, path): (Flush, Path),
    ) -> bool {
        if let Some(room) = pipe.reserve_inline(HEADER + self.data.len, path) {
            // SAFETY: the buffer is pinned, and the pipe has lent the room.
            unsafe {
                self.request.write(room);
                room.skip(HEADER).copy_from(self.data);
            }
            self.commit(endpoint, flow, pipe, room, flush);
            return true;
        }
        let is_bulk = HEADER + self.data.len > pipe.record_limit();
        if !(is_bulk && pipe.has_bulk_room(self.data.len) && self.request.put(pipe, 0, |_| ())) {
            return false;
        }
        cursor.clear();
        cursor.push(self.data);
        // SAFETY: the buffer is pinned.
        unsafe { pipe.write_bulk(cursor) };
        debug_assert_eq!(cursor.remaining(), 0);
        self.complete(endpoint, flow);
        pipe.flush_inline(HEADER, flush);
        true
    }

    /// For a short record. False if it needs more room than the pipe has at once.
    #[inline(always)]
    fn finish(
        &self,
        endpoint: &mut Endpoint,
        flow: &mut Flow,
        pipe: &mut impl InlinePipe,
        flush: Flush,
        path: Path,
    ) -> bool {
        let Some(room) = pipe.reserve_inline(SHORT_HEADER + self.data.len, path) else {
            return false;
        };
        // The header shares its cache line with the word that the peer polls, so it goes last.
        // SAFETY: the buffer is pinned, and the pipe has lent the room.
        unsafe {
            room.skip(SHORT_HEADER).copy_short(self.data);
            self.request.write_short(room);
        }
        self.commit(endpoint, flow, pipe, room, flush);
        true
    }

    #[inline(always)]
    fn commit(
        &self,
        endpoint: &mut Endpoint,
        flow: &mut Flow,
        pipe: &mut impl InlinePipe,
        room: Span,
        flush: Flush,
    ) {
        pipe.commit_inline(room.len);
        self.complete(endpoint, flow);
        pipe.flush_inline(room.len, flush);
    }

    #[inline(always)]
    fn complete(&self, endpoint: &mut Endpoint, flow: &mut Flow) {
        flow.on_request_sent(&self.request);
        let length = self.data.len as u32;
        endpoint.post_completed(self.descriptor, self.region, Operation::Send, length);
    }
}

impl Sender {
    /// Does a short send, or a direct RDMA write or atomic, that is being posted, and queues it as finished.
    /// Nothing may be ahead of it. If this says false, it has not been queued: a fault, like all
    /// else that is unusual, is left to `transmit`.
    #[inline(always)]
    pub(super) fn post_inline(
        &mut self,
        endpoint: &mut Endpoint,
        flow: &mut Flow,
        pipe: &mut (impl InlinePipe + PublishedGrants),
        (posted, descriptor): (Posted, CheckedDescriptor),
        flush: Flush,
        path: Path,
    ) -> bool {
        match (posted.operation, posted.segments) {
            _ if !endpoint.send.has_room() => return false,
            (Operation::Send, 1) if !endpoint.needs_ack() && flow.has_credit() => {}
            (Operation::RdmaWrite, 2) => {
                // Passing a whole `Posted` would put it on the stack, and slow sends too.
                let place = (descriptor.address(), posted.region);
                return self.write_inline(endpoint, flow, pipe, place, path);
            }
            (Operation::FetchAdd | Operation::CompareSwap, _) if path == Path::General => {
                return self.atomic_inline(endpoint, flow, pipe, posted, descriptor);
            }
            _ => return false,
        }
        let mut data = Span::EMPTY;
        let checked = rules::check_send(endpoint, posted, descriptor, path, |_, span| data = span);
        let Ok(rules::Work { request, .. }) = checked else { return false };
        let region = posted.region;
        // Each branch builds its own `ShortSend`, so that the short one stays in registers.
        if data.len > LONGEST_SHORT_SEND {
            let send = ShortSend { region, descriptor, request, data };
            return send.finish_long(endpoint, flow, pipe, &mut self.staging.cursor, (flush, path));
        }
        ShortSend { region, descriptor, request, data }.finish(endpoint, flow, pipe, flush, path)
    }

    #[inline(never)]
    fn write_inline(
        &mut self,
        endpoint: &mut Endpoint,
        flow: &Flow,
        pipe: &mut impl PublishedGrants,
        (address, region): (DescriptorAddress, u64),
        path: Path,
    ) -> bool {
        let operation = Operation::RdmaWrite;
        let posted = Posted { address, region, segments: 2, operation, status: Status(0) };
        let Ok(descriptor) = rules::reopen(endpoint, posted, path) else { return false };
        let mut local = (0, Span::EMPTY);
        let list = |handle, span| local = (handle, span);
        let Ok(work) = rules::check_send(endpoint, posted, descriptor, path, list) else {
            return false;
        };
        let request = &work.request;
        let is_done = !request.needs_receive()
            && (path == Path::General || pipe.is_mapped(request.region.get()))
            && self.transfer_at_once(flow, pipe, request, local);
        if is_done {
            endpoint.post_completed(descriptor, region, operation, request.length.get());
        }
        is_done
    }

    #[inline(never)]
    fn atomic_inline(
        &mut self,
        endpoint: &mut Endpoint,
        flow: &Flow,
        pipe: &mut impl PublishedGrants,
        posted: Posted,
        descriptor: CheckedDescriptor,
    ) -> bool {
        let mut operands = Span::EMPTY;
        let Ok((request, _)) =
            atomic::check(endpoint, posted, descriptor, |_, span| operands = span)
        else {
            return false;
        };
        let is_done = self.transfer_at_once(flow, pipe, &request, (0, operands));
        if is_done {
            let length = request.length.get();
            endpoint.post_completed(descriptor, posted.region, posted.operation, length);
        }
        is_done
    }

    /// Does a request by direct access, if the pipe can. Its one local buffer has been checked.
    #[inline(always)]
    fn transfer_at_once(
        &mut self,
        flow: &Flow,
        pipe: &mut impl PublishedGrants,
        request: &Header,
        (region, data): (MemHandle, Span),
    ) -> bool {
        if self.direct.rule_out(request, &self.in_flight).is_some() {
            return false;
        }
        // SAFETY: the buffer is pinned, and such a pipe is done with it on return.
        let next = unsafe { self.direct.start(pipe, flow, request, &[data], &[region]) };
        matches!(next, NextAction::Started(_))
    }

    /// Writes what can be written, without flushing. Says whether anything was.
    #[inline(never)]
    pub(super) fn transmit(
        &mut self,
        endpoint: &mut Endpoint,
        flow: &mut Flow,
        pipe: &mut AnyPipe,
    ) -> bool {
        let limit = self.bulk_written + BULK_PER_CALL;
        let mut worked = self.finish_frame(endpoint, pipe);
        while !self.is_writing() && self.bulk_written < limit {
            // What is owed and our own work take turns, so that neither starves the other.
            let answered = flow.owes_peer() && self.answer_peer(endpoint, flow, pipe);
            self.write_payload(endpoint, pipe);
            let started = !self.is_writing() && self.start_next(endpoint, flow, pipe);
            self.write_payload(endpoint, pipe);
            if !answered && !started {
                return worked;
            }
            worked = true;
        }
        // Work is left, so ask to hear of room. If the pipe has some, that event comes at once.
        self.is_blocked = true;
        worked
    }

    /// Carries on with what has been started, and starts nothing. Says whether that got anywhere.
    #[inline]
    pub(super) fn finish_frame(&mut self, endpoint: &Endpoint, pipe: &mut AnyPipe) -> bool {
        let collected = !self.direct.is_idle() && self.direct.collect(pipe, &mut self.in_flight);
        let wrote = self.write_payload(endpoint, pipe);
        self.is_blocked = self.is_writing();
        collected | wrote
    }

    #[inline]
    fn write_payload(&mut self, endpoint: &Endpoint, pipe: &mut AnyPipe) -> bool {
        let before @ 1.. = self.payload.cursor.remaining() else { return false };
        // SAFETY: the payload is pinned, or is our own copy.
        unsafe { pipe.write_bulk(&mut self.payload.cursor) };
        let written = before - self.payload.cursor.remaining();
        self.bulk_written += written as u64;
        if !self.is_writing() {
            self.copy = Vec::new();
            if let Some(newest) = self.in_flight.started.back_mut()
                && newest.completes_on == CompletesOn::Payload
            {
                newest.completes_on = once_written(endpoint, pipe);
            }
        }
        written != 0
    }

    /// The peer has ended the connection. Collects the transfers that were done before that.
    pub(super) fn collect_last(&mut self, endpoint: &Endpoint, pipe: &mut AnyPipe) {
        self.direct.collect(pipe, &mut self.in_flight);
        if pipe.published_grants().is_some_and(|pipe| pipe.is_pulled()) {
            self.write_payload(endpoint, pipe);
        }
    }

    /// Writes one frame that is owed to the peer.
    fn answer_peer(
        &mut self,
        endpoint: &mut Endpoint,
        flow: &mut Flow,
        pipe: &mut AnyPipe,
    ) -> bool {
        if flow.owes_report() {
            let written = self.write_control(pipe, flow.report(kind::ACK), &[]);
            if written {
                flow.on_report_sent();
            }
            return written;
        }
        if let Some(answer) = &flow.answer {
            let key = match answer {
                Answer::Key(key) => key.as_bytes(),
                Answer::UsePipe => &[],
            };
            let header = Header { length: (key.len() as u32).into(), ..Header::new(kind::KEY) };
            return self.write_control(pipe, header, key) && flow.answer.take().is_some();
        }
        let (request, read) = flow.reads[0];
        let reply = Header { length: read.length, ..Header::new(kind::REPLY) };
        if read.atomic().is_some() {
            return self.write_control(pipe, reply, &read.number.get().to_ne_bytes())
                && flow.reads.pop_front().is_some();
        }
        // The region may have gone since the request was accepted.
        if !rules::permits(endpoint, Access::READ, &read) {
            if let Some(fault) = rules::conclude(endpoint, &read, Match::Forbidden) {
                flow.refuse_read(request, fault);
            }
            return true;
        }
        self.staging.clear();
        self.staging.push(read.region.get(), read.remote());
        self.write_frame(pipe, reply) && flow.reads.pop_front().is_some()
    }

    /// Writes a frame that is no request, and has a short payload or none.
    pub(super) fn write_control(
        &mut self,
        pipe: &mut AnyPipe,
        header: Header,
        bytes: &[u8],
    ) -> bool {
        let written = header.put_with(&mut **pipe, bytes);
        self.is_blocked |= !written;
        written
    }

    /// Writes a frame whose payload, if it has one, is in `staging`.
    #[inline(always)]
    fn write_frame(&mut self, pipe: &mut AnyPipe, header: Header) -> bool {
        let fits = HEADER + header.payload_len() <= pipe.record_limit();
        let written =
            header.put(&mut **pipe, if fits { header.payload_len() } else { 0 }, |room| {
                // SAFETY: the buffers are pinned, and the pipe has lent the room.
                unsafe { self.staging.cursor.gather(room) };
            });
        if written && !fits {
            std::mem::swap(&mut self.payload, &mut self.staging);
        }
        self.is_blocked |= !written;
        written
    }

    /// Starts the next descriptor, if nothing holds it back.
    #[inline(always)]
    fn start_next(&mut self, endpoint: &mut Endpoint, flow: &mut Flow, pipe: &mut AnyPipe) -> bool {
        let Some(posted) = self.in_flight.next(endpoint) else { return false };
        if self.is_halted || self.in_flight.has_failed() || self.direct.is_asking() {
            return false;
        }
        // If the list cannot grow, the descriptor waits until an earlier one has left it.
        let started = &mut self.in_flight.started;
        if !started.is_empty() && heap::reserve(started).is_err() {
            return false;
        }
        let work = match rules::list_send(endpoint, posted, &mut self.staging) {
            Ok(work) => work,
            Err(_) if !self.direct.is_idle() => return false,
            Err(fault) => {
                self.is_halted = endpoint.is_reliable();
                return self.started(CompletesOn::Nothing, None, Err(fault));
            }
        };
        if work.is_fenced && (self.reads != 0 || !self.direct.is_idle()) {
            return false;
        }
        let (request, Buffers { cursor, regions }) = (work.request, &self.staging);
        let next = self.direct.rule_out(&request, &self.in_flight).unwrap_or_else(|| {
            update_protection(pipe, endpoint);
            // A device's atomics need not be atomic with the processor's, so none is asked.
            let pipe = match request.atomic() {
                Some(_) => pipe.published_grants().map(|pipe| pipe as &mut dyn DirectAccess),
                None => pipe.direct(),
            };
            pipe.map_or(NextAction::Request(0), |pipe| {
                // SAFETY: the buffers are pinned, and `Link::unpin` tells the pipe before a pin goes.
                unsafe { self.direct.start(pipe, flow, &request, cursor.rest(), regions) }
            })
        });
        match next {
            NextAction::Request(flags) => {
                let flags = request.flags | flags;
                self.write_request(endpoint, flow, pipe, Header { flags, ..request })
            }
            NextAction::Ask(ask) => {
                let written = self.write_frame(pipe, ask);
                if written {
                    self.direct.on_asked();
                }
                written
            }
            NextAction::Started(completes_on) => {
                self.started(completes_on, None, Ok(request.length.get()))
            }
            NextAction::Wait => false,
        }
    }

    #[inline(always)]
    fn write_request(
        &mut self,
        endpoint: &mut Endpoint,
        flow: &mut Flow,
        pipe: &mut AnyPipe,
        mut request: Header,
    ) -> bool {
        let is_read = request.needs_reply();
        if !self.direct.is_idle() || !flow.has_credit() || (is_read && self.reads == MAX_READS) {
            return false;
        }
        if endpoint.needs_ack() || self.asks_for_acks {
            request.flags |= flag::ACKNOWLEDGE;
        }
        if request.has(flag::BODY_PLACED) {
            self.staging.cursor.advance(request.len() - request.payload_len());
        }
        if request.kind == kind::SEND {
            allow_pull(pipe, endpoint, &self.staging);
        }
        if !self.write_frame(pipe, request) {
            return false;
        }
        flow.on_request_sent(&request);
        self.reads += usize::from(is_read);
        let completes_on = if is_read {
            CompletesOn::Reply
        } else if self.is_writing() {
            CompletesOn::Payload
        } else {
            once_written(endpoint, pipe)
        };
        self.started(completes_on, Some(flow.requests()), Ok(request.length.get()))
    }

    #[inline(always)]
    fn started(
        &mut self,
        completes_on: CompletesOn,
        request: Option<u64>,
        outcome: Result<u32, Fault>,
    ) -> bool {
        self.in_flight.started.push_back(InFlight { completes_on, request, outcome });
        self.direct.on_started();
        true
    }

    /// Lists the buffers of the read that a reply answers.
    pub(super) fn match_reply(
        &mut self,
        endpoint: &mut Endpoint,
        reply: &Header,
        into: &mut Buffers,
    ) -> Result<Match, Malformed> {
        let (index, read) = self.in_flight.oldest_read().ok_or(Malformed)?;
        if read.outcome != Ok(reply.length.get()) {
            return Err(Malformed);
        }
        let posted = *endpoint.send.waiting(index).expect("what is in flight has a descriptor");
        Ok(match rules::list_send(endpoint, posted, into) {
            Ok(work) if work.request.len() == reply.len() => {
                if let (Some(_), &[operands]) = (work.request.atomic(), into.cursor.rest()) {
                    into.cursor.clear();
                    into.cursor.push(operands.take(reply.len()));
                }
                Match::Accepted
            }
            Ok(_) => Match::BadDescriptor(Fault::Length),
            Err(fault) => Match::BadDescriptor(fault),
        })
    }

    /// The last byte of a reply is in.
    pub(super) fn on_reply(&mut self, flow: &mut Flow, matched: Match) -> Result<(), Malformed> {
        let (_, read) = self.in_flight.oldest_read().ok_or(Malformed)?;
        read.completes_on = CompletesOn::Nothing;
        if let Match::BadDescriptor(fault) = matched {
            read.outcome = Err(fault);
        }
        self.reads -= 1;
        read.request.map_or(Ok(()), |request| flow.acknowledge(request))
    }

    #[inline]
    pub(super) fn is_writing(&self) -> bool {
        self.payload.cursor.remaining() != 0
    }

    /// Whether it cannot go on until some frame of the peer's has been read.
    pub(super) fn awaits_peer(&self, endpoint: &Endpoint, flow: &Flow) -> bool {
        self.direct.is_asking()
            || matches!(self.in_flight.oldest(), Some(CompletesOn::Ack | CompletesOn::Reply))
            || (!flow.has_credit() && self.in_flight.next(endpoint).is_some())
    }

    /// What it waits for from the pipe.
    #[inline]
    pub(super) fn interest(&self) -> Interest {
        let mut interest = Interest::empty();
        interest.set(Interest::ROOM, self.is_blocked || self.awaits_room);
        let oldest = self.in_flight.oldest();
        interest.set(Interest::DEPARTURE, matches!(oldest, Some(CompletesOn::Departure(_))));
        interest
    }

    pub(super) fn bulk_written(&self) -> u64 {
        self.bulk_written
    }

    pub(super) fn reads_from(&self, region: MemHandle) -> bool {
        self.payload.regions.contains(&region)
    }

    /// Takes a private copy of the rest of the payload, so that the frame can still be finished.
    pub(super) fn copy_payload(&mut self) -> std::io::Result<()> {
        let mut copy = heap::zeroed(self.payload.cursor.remaining())?;
        // SAFETY: the payload's regions are still pinned.
        unsafe { self.payload.cursor.gather(Span::of_mut(&mut copy)) };
        self.payload.set_private(Span::of(&copy));
        self.copy = copy;
        Ok(())
    }

    /// For a disconnect during a pause: starts the sends and RDMA writes that wait for the next pipe,
    /// as frames in memory of our own. It stops where a live link would have to wait for the peer.
    pub(super) fn copy_unsent(
        &mut self,
        endpoint: &mut Endpoint,
        flow: &mut Flow,
    ) -> VecDeque<(Header, Vec<u8>)> {
        let mut frames = VecDeque::new();
        if self.is_halted || self.in_flight.has_failed() || self.direct.has_placed_next() {
            return frames;
        }
        while flow.has_credit()
            && let Some(posted) = self.in_flight.next(endpoint)
            && let Ok(work) = rules::list_send(endpoint, posted, &mut self.staging)
            && !(work.request.needs_reply() || (work.is_fenced && self.reads != 0))
            && heap::reserve(&mut frames).is_ok()
            && heap::reserve(&mut self.in_flight.started).is_ok()
            && let Ok(mut payload) = heap::zeroed(work.request.len())
        {
            // SAFETY: the buffers are pinned.
            unsafe { self.staging.cursor.gather(Span::of_mut(&mut payload)) };
            frames.push_back((work.request, payload));
            flow.on_request_sent(&work.request);
            self.started(CompletesOn::Ack, Some(flow.requests()), Ok(work.request.length.get()));
        }
        frames
    }

    /// Gives up the frame that is being written: the rest of it, and our copy if there is one.
    pub(super) fn take_payload(&mut self) -> (Cursor, Vec<u8>) {
        (std::mem::take(&mut self.payload).cursor, std::mem::take(&mut self.copy))
    }
}

/// What a send or a write waits for once all of it is in the pipe.
#[inline]
fn once_written(endpoint: &Endpoint, pipe: &mut AnyPipe) -> CompletesOn {
    match pipe.batched() {
        _ if endpoint.needs_ack() => CompletesOn::Ack,
        Some(pipe) => CompletesOn::Departure(pipe.written()),
        None => CompletesOn::Nothing,
    }
}
