//! The send path: turns descriptors, and what is owed to the peer, into frames.
//!
//! A descriptor that has not taken the inline path is queued, and `transmit` starts it when its turn
//! comes.

use std::collections::VecDeque;

use zerocopy::IntoBytes;

use super::buffers::Buffers;
use super::direct::{Ahead, Initiator, NextAction, Route, allow_pull};
use super::endpoint::Endpoint;
use super::flow::{Answer, Flow, MAX_READS};
use super::frame::{HEADER, Header, Malformed, flag, kind};
use super::in_flight::{CompletesOn, InFlight, InFlightQueue};
use super::rules::{self, Match};
use crate::os::heap;
use crate::os::span::{Cursor, Span};
use crate::transport::{AnyPipe, Interest};
use crate::via::attributes::Access;
use crate::via::region::MemHandle;
use crate::via::status::Fault;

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
    pub(super) staging: Buffers,
    /// Our reads that await their replies.
    reads: usize,
    /// A descriptor of a reliable VI is bad, so none after it starts.
    is_halted: bool,
    /// The last attempt to write found the pipe full.
    is_blocked: bool,
    /// A stream has found too little room in the pipe for its next write.
    pub(super) awaits_room: bool,
    bulk_written: u64,
    /// How many of our requests the peer had carried out when it ended the connection.
    last_landed: u64,
    /// See `Batched::is_slow_to_depart`.
    pub(super) asks_for_acks: bool,
}

impl Sender {
    /// Whether every descriptor is in flight or ahead, and no frame is half written.
    #[inline(always)]
    pub(super) fn has_started_all(&self, endpoint: &Endpoint) -> bool {
        self.in_flight.started.len() + self.direct.ahead().len() == endpoint.send.unfinished()
            && !self.is_writing()
            && !self.in_flight.has_failed()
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
            let answered = match flow.offer_due(endpoint) {
                Some(_) => self.write_offers(endpoint, flow, pipe),
                None => flow.owes_peer() && self.answer_peer(endpoint, flow, pipe),
            };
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
        let collected = !self.direct.is_idle() && self.direct.collect(pipe);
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
        self.direct.collect(pipe);
        if pipe.published_grants().is_some_and(|pipe| pipe.is_pulled()) {
            self.write_payload(endpoint, pipe);
        }
    }

    /// Offers the receives that are due. They go before any `KEY`, so that its reader finds them.
    fn write_offers(
        &mut self,
        endpoint: &mut Endpoint,
        flow: &mut Flow,
        pipe: &mut AnyPipe,
    ) -> bool {
        let mut worked = false;
        while let Some(message) = flow.offer_due(endpoint)
            && let Some(device) = pipe.key_exchange()
        {
            let arriving = flow.next_arriving_message();
            let offer = flow.offering.make(endpoint, device, message, arriving);
            let length = (size_of_val(&offer) as u32).into();
            if !self.write_control(
                pipe,
                Header { length, ..Header::new(kind::OFFER) },
                offer.as_bytes(),
            ) {
                break;
            }
            flow.offering.on_sent();
            worked = true;
        }
        worked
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

    /// Whether another descriptor can be put in flight.
    #[inline(always)]
    pub(super) fn can_start(&mut self) -> bool {
        // If the list cannot grow, the descriptor waits until an earlier one has left it.
        let started = &mut self.in_flight.started;
        (started.is_empty() || heap::reserve(started).is_ok())
            && !self.is_halted
            && !self.in_flight.has_failed()
    }

    /// Takes a step with the next descriptor, or with a later one while a device works on that.
    #[inline(always)]
    fn start_next(&mut self, endpoint: &mut Endpoint, flow: &mut Flow, pipe: &mut AnyPipe) -> bool {
        if self.in_flight.next(endpoint).is_none() || !self.can_start() {
            return false;
        }
        if self.direct.ahead().is_empty() {
            return self.start_first(endpoint, flow, pipe);
        }
        self.start_oldest_ahead(endpoint, flow, pipe) || self.look_ahead(endpoint, flow, pipe)
    }

    /// Starts the next descriptor, when none is ahead.
    #[inline(always)]
    fn start_first(
        &mut self,
        endpoint: &mut Endpoint,
        flow: &mut Flow,
        pipe: &mut AnyPipe,
    ) -> bool {
        let Some(work) = self.list_next(endpoint) else {
            self.direct.on_skipped();
            return true;
        };
        if work.is_fenced && self.reads != 0 {
            return false;
        }
        let request = work.request;
        match self.choose(endpoint, flow, pipe, &request) {
            NextAction::Request { is_allowed } => {
                let flags = request.flags | self.direct.flags(is_allowed);
                let written = self.write_request(endpoint, flow, pipe, Header { flags, ..request });
                if written {
                    self.direct.on_written(flow, &request, is_allowed);
                }
                written
            }
            NextAction::Ask(ask) => {
                let written = self.write_frame(pipe, ask);
                if written {
                    self.direct.on_asked();
                }
                written
            }
            NextAction::Ahead => true,
            NextAction::Done => {
                self.started(CompletesOn::Nothing, None, Ok(request.length.get()));
                self.direct.on_skipped();
                true
            }
            NextAction::Wait => false,
        }
    }

    /// Lists the next descriptor's buffers in `staging`. If it is bad, it is now in flight as failed.
    #[inline(always)]
    fn list_next(&mut self, endpoint: &mut Endpoint) -> Option<rules::Work> {
        let posted = self.in_flight.next(endpoint).expect("a descriptor is waiting");
        match rules::list_send(endpoint, posted, &mut self.staging) {
            Ok(work) => Some(work),
            Err(fault) => {
                self.is_halted = endpoint.is_reliable();
                self.started(CompletesOn::Nothing, None, Err(fault));
                None
            }
        }
    }

    /// Chooses the way of the request whose buffers are in `staging`.
    #[inline(always)]
    fn choose(
        &mut self,
        endpoint: &Endpoint,
        flow: &Flow,
        pipe: &mut AnyPipe,
        request: &Header,
    ) -> NextAction {
        if self.direct.rules_out(request) {
            return NextAction::Request { is_allowed: false };
        }
        let local = (self.staging.cursor.rest(), &self.staging.regions[..]);
        // SAFETY: the buffers are pinned, and `Link::unpin` tells the pipe before a pin goes.
        unsafe { self.direct.choose(endpoint, flow, pipe, request, local) }
    }

    /// While a device is moving payloads, gives it that of the first descriptor which is not ahead.
    fn look_ahead(&mut self, endpoint: &mut Endpoint, flow: &Flow, pipe: &mut AnyPipe) -> bool {
        let place = self.in_flight.started.len() + self.direct.ahead().len();
        let Some(&posted) = endpoint.send.waiting(place).filter(|_| !self.direct.is_idle()) else {
            return false;
        };
        // A fault, like a fence, waits for the descriptor's turn.
        let request = match rules::list_send(endpoint, posted, &mut self.staging) {
            Ok(work) if !work.is_fenced => work.request,
            _ => return false,
        };
        match self.choose(endpoint, flow, pipe, &request) {
            NextAction::Ahead => true,
            NextAction::Request { is_allowed } => {
                self.direct.defer(endpoint, flow, &request, is_allowed)
            }
            NextAction::Ask(_) | NextAction::Done | NextAction::Wait => false,
        }
    }

    /// Puts the oldest descriptor that is ahead in flight, once the device has finished with it.
    #[inline]
    fn start_oldest_ahead(
        &mut self,
        endpoint: &mut Endpoint,
        flow: &mut Flow,
        pipe: &mut AnyPipe,
    ) -> bool {
        let Some(&Ahead { request, route, is_moving: false, first_route }) =
            self.direct.ahead().front()
        else {
            return false;
        };
        // The peer's acknowledgement tells the ledger what later payloads need no longer pass.
        let acknowledge = if pipe.key_exchange().is_some() { flag::ACKNOWLEDGE } else { 0 };
        let flagged = |request: Header, flags| Header {
            flags: request.flags | flags | acknowledge,
            ..request
        };
        let is_started = match &route {
            Route::Whole => {
                self.started(CompletesOn::Nothing, None, Ok(request.length.get()));
                true
            }
            Route::Placed | Route::Announced => {
                self.staging.clear();
                self.write_request(endpoint, flow, pipe, flagged(request, flag::PLACED))
            }
            Route::Body(word) => {
                self.staging.set_private(Span::of(word));
                self.write_request(endpoint, flow, pipe, flagged(request, flag::BODY_PLACED))
            }
            &Route::Pipe(flags) => self.list_next(endpoint).is_none_or(|work| {
                self.write_request(endpoint, flow, pipe, flagged(work.request, flags))
            }),
        };
        if is_started {
            let entry = self.in_flight.started.back_mut().expect("it has just been started");
            entry.is_placed = match first_route {
                Route::Pipe(_) => false,
                // A send that is repeated may have been delivered from its first payload.
                Route::Announced => route != first_route,
                _ => request.kind == kind::WRITE,
            };
            // The peer has all that it needs to deliver the message, even if this frame is lost.
            if route == Route::Announced && !endpoint.needs_ack() {
                entry.completes_on = CompletesOn::Nothing;
            }
            self.direct.pop();
        }
        is_started
    }

    /// Before a pause: puts in flight what is ahead, as far as that is possible now.
    pub(super) fn finish_ahead(
        &mut self,
        endpoint: &mut Endpoint,
        flow: &mut Flow,
        pipe: &mut AnyPipe,
    ) -> bool {
        let mut worked = false;
        while !self.is_writing()
            && self.can_start()
            && self.start_oldest_ahead(endpoint, flow, pipe)
        {
            self.write_payload(endpoint, pipe);
            worked = true;
        }
        self.is_blocked |= self.is_writing();
        worked
    }

    /// The peer has ended the connection with this frame, which counts what it has carried out.
    pub(super) fn on_last_report(&mut self, report: &Header) {
        self.last_landed = report.number.get() + u64::from(report.length.get());
        self.in_flight.on_last_report(self.last_landed);
    }

    /// The peer is gone. What is ahead and has taken effect without a frame still succeeds.
    pub(super) fn settle_ahead(&mut self, endpoint: &Endpoint, flow: &mut Flow) {
        while let Some(&oldest) = self.direct.ahead().front()
            && self.can_start()
        {
            let is_announced = oldest.first_route == Route::Announced;
            let has_landed = match oldest.route {
                _ if is_announced && flow.requests() < self.last_landed => true,
                Route::Whole => !oldest.is_moving,
                Route::Announced => !oldest.is_moving && !endpoint.needs_ack(),
                _ => false,
            };
            if !has_landed {
                break;
            }
            if is_announced {
                flow.on_request_sent(&oldest.request);
            }
            self.started(CompletesOn::Nothing, None, Ok(oldest.request.length.get()));
            self.direct.pop();
        }
        let _ = flow.acknowledge(self.last_landed.min(flow.requests()));
    }

    /// See `InFlightQueue::fail_all`.
    pub(super) fn fail_all(&mut self, endpoint: &mut Endpoint, is_lost: bool) {
        let may_be_placed = self.direct.ahead().iter().map(|entry| {
            !matches!(entry.first_route, Route::Pipe(_)) && entry.request.kind != kind::READ
        });
        self.in_flight.fail_all(endpoint, is_lost, may_be_placed);
        self.direct = Initiator::default();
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
        if !flow.has_credit() || (is_read && self.reads == MAX_READS) {
            return false;
        }
        if endpoint.needs_ack() || self.asks_for_acks {
            request.flags |= flag::ACKNOWLEDGE;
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
        } else if request.has(flag::IN_DOUBT) {
            CompletesOn::Ack
        } else if self.is_writing() {
            CompletesOn::Payload
        } else {
            once_written(endpoint, pipe)
        };
        self.started(completes_on, Some(flow.requests()), Ok(request.length.get()));
        true
    }

    #[inline(always)]
    pub(super) fn started(
        &mut self,
        completes_on: CompletesOn,
        request: Option<u64>,
        outcome: Result<u32, Fault>,
    ) {
        self.in_flight.started.push_back(InFlight {
            completes_on,
            request,
            is_placed: false,
            outcome,
        });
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

    pub(super) fn is_blocked(&self) -> bool {
        self.is_blocked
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
        if self.is_halted || self.in_flight.has_failed() || !self.direct.ahead().is_empty() {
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
