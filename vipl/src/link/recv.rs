//! The receive path: reads frames from the pipe, and gives them their effect.
//!
//! A short message for a plain receive is delivered by `ShortReceive`. Any other frame is matched by
//! its header, and concluded once its last byte is in.

use std::time::Duration;

use zerocopy::{FromBytes, IntoBytes};

use super::buffers::Buffers;
use super::direct::Target;
use super::end::End;
use super::endpoint::Endpoint;
use super::flow::{Answer, Flow, MAX_READS};
use super::frame::{Header, Malformed, flag, kind};
use super::rules::{self, Match};
use super::send::Sender;
use super::short_receive::{Length, ShortReceive};
use super::unexpected::Unexpected;
use crate::heuristic::Heuristic;
use crate::os::span::Span;
use crate::transport::{ARRIVAL_BITS, AnyPipe, Batched, Failure, LARGE_TRANSFER};
use crate::via::atomic::Operands;
use crate::via::path::Path;
use crate::via::region::MemHandle;
use crate::via::status::{Fault, Status};

/// The most frames that one poll reads, so that it returns to other work.
const FRAMES_PER_POLL: u32 = 64;

/// The payload of a refused frame is read in pieces of this size.
const DISCARD_CHUNK: usize = 64 << 10;

/// How far a poll reads.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum ReadLimit {
    /// One message, and any more that have been read with it. The caller will poll again.
    AtHand,
    /// The caller is about to stop polling, so no request may be left waiting in the pipe.
    Drain,
}

/// What the peer has said or shown about the link itself.
pub(super) enum PeerEvent {
    Paused(Duration),
    Ended(End),
}

/// The parts of the link that frames act on, besides the receiver itself.
pub(super) struct Parts<'a> {
    pub(super) endpoint: &'a mut Endpoint,
    pub(super) flow: &'a mut Flow,
    pub(super) sender: &'a mut Sender,
}

/// Copies a payload that must be exactly one `T`.
///
/// # Safety
/// `payload` is readable.
unsafe fn decode<T: FromBytes + IntoBytes>(payload: Span) -> Result<T, Malformed> {
    if payload.len != size_of::<T>() {
        return Err(Malformed);
    }
    let mut value = T::new_zeroed();
    // SAFETY: as the caller promises.
    unsafe { Span::of_mut(value.as_mut_bytes()).copy_from(payload) };
    Ok(value)
}

/// Whether to read on after a message. Asking the kernel or a device for more would delay that message,
/// and without a receive, the next one would have to wait.
#[inline]
fn has_more_at_hand(endpoint: &Endpoint, pipe: &mut AnyPipe) -> bool {
    !Heuristic::ShortPolls.is_on()
        || (endpoint.recv.unfinished() != 0 && pipe.batched().is_some_and(Batched::has_read_ahead))
}

/// Where a frame's payload goes.
#[derive(Debug)]
enum Destination {
    /// To `Receiver::target` if it is accepted, and else nowhere.
    Matched(Match),
    Unexpected(Vec<u8>),
}

/// A frame whose bulk bytes are still arriving.
#[derive(Debug)]
struct PartialFrame {
    header: Header,
    remaining: usize,
    destination: Destination,
}

/// What became of a look at the pipe.
enum Taken {
    Nothing,
    Record,
    Event(PeerEvent),
}

#[derive(Debug, Default)]
pub(super) struct Receiver {
    pub(super) unexpected: Unexpected,
    direct: Target,
    partial: Option<PartialFrame>,
    /// Where the rest of the current frame's payload goes.
    target: Buffers,
    /// The last word of an RDMA write waits here for the rest.
    last_word: Box<[u8; 8]>,
    operands: Box<Operands>,
    discarded: Vec<u8>,

    /// How many requests have taken effect that consume no receive. It wraps.
    pub(super) one_sided: u32,
}

impl Receiver {
    #[inline]
    pub(super) fn is_idle(&self) -> bool {
        self.partial.is_none() && self.unexpected.is_idle()
    }

    pub(super) fn writes_to(&self, region: MemHandle) -> bool {
        self.target.regions.contains(&region)
    }

    /// Reads what has arrived, up to any event, and says whether anything had.
    #[inline(always)]
    pub(super) fn poll(
        &mut self,
        link: &mut Parts<'_>,
        pipe: &mut AnyPipe,
        read: ReadLimit,
    ) -> Result<(bool, Option<PeerEvent>), Malformed> {
        let mut worked =
            !self.unexpected.is_empty() && self.deliver_unexpected(link, Some(pipe))?;
        let received = link.endpoint.counters.received;
        for _ in 0..FRAMES_PER_POLL {
            let taken = match self.partial {
                None => self.read_record(link, pipe, read)?,
                Some(_) => Taken::Record,
            };
            let has_read = match taken {
                Taken::Nothing => break,
                Taken::Event(event) => return Ok((true, Some(event))),
                Taken::Record => self.partial.is_none() || self.read_bulk(link, pipe)?,
            };
            worked |= has_read;
            if self.partial.is_some() {
                if !has_read && let Some(failure) = pipe.failure() {
                    return Ok((true, Some(PeerEvent::Ended(End::Lost(failure)))));
                }
                break;
            }
            let has_received = link.endpoint.counters.received != received;
            if has_received && read == ReadLimit::AtHand && !has_more_at_hand(link.endpoint, pipe) {
                break;
            }
        }
        Ok((worked, None))
    }

    /// Whether to read on past a request that waits for a receive.
    fn must_pass(&mut self, link: &Parts<'_>, read: ReadLimit) -> bool {
        self.unexpected.is_overdue()
            || read == ReadLimit::Drain
            || link.sender.awaits_peer(link.endpoint, link.flow)
    }

    #[inline(always)]
    fn read_record(
        &mut self,
        link: &mut Parts<'_>,
        pipe: &mut AnyPipe,
        read: ReadLimit,
    ) -> Result<Taken, Malformed> {
        if !self.unexpected.is_empty() && !self.must_pass(link, read) {
            return Ok(Taken::Nothing);
        }
        let Some(record) = pipe.peek() else {
            if link.flow.offering.has_offered(1) && self.deliver_arrival(link, pipe) {
                return Ok(Taken::Record);
            }
            let lost = |failure| Taken::Event(PeerEvent::Ended(End::Lost(failure)));
            return Ok(pipe.failure().map_or(Taken::Nothing, lost));
        };
        // SAFETY: the pipe lends the record until it is consumed.
        let (header, inline) = unsafe { Header::parse(record) }.ok_or(Malformed)?;
        if self.unexpected.is_empty()
            && !link.flow.has_refused()
            && let Some(receive) = ShortReceive::next(link.endpoint, Path::General)
            // SAFETY: likewise.
            && unsafe { receive.deliver(link.endpoint, link.flow, &header, inline, Length::Any) }
        {
            self.unexpected.on_receive_found();
            pipe.consume(false);
            return Ok(Taken::Record);
        }
        self.take_record(link, pipe, header, inline, read)
    }

    /// Completes the oldest receive, if a device has brought its message and all requests before that
    /// have taken effect. Its frame comes a round trip later, or never if the peer has died.
    fn deliver_arrival(&mut self, link: &mut Parts<'_>, pipe: &mut AnyPipe) -> bool {
        let Parts { endpoint, flow, .. } = link;
        let message = flow.next_arriving_message();
        let Some(arrival) = pipe.key_exchange().and_then(|pipe| pipe.arrival(message)) else {
            return false;
        };
        let request = flow.landed() + u64::from(flow.landed_early) + 1;
        let send = Header { length: arrival.len.into(), ..Header::new(kind::SEND) };
        // A fault is left to the frame.
        let is_deliverable = arrival.request == request as u32 & ARRIVAL_BITS
            && self.unexpected.is_empty()
            && !flow.has_refused()
            && rules::match_request(endpoint, &send, &mut self.target) == Match::Accepted;
        self.target.clear();
        if is_deliverable {
            rules::conclude(endpoint, &send, Match::Accepted);
            self.unexpected.on_receive_found();
            flow.offering.on_large_transfer(message);
            flow.landed_early += 1;
        }
        is_deliverable
    }

    #[inline(never)]
    fn take_record(
        &mut self,
        link: &mut Parts<'_>,
        pipe: &mut AnyPipe,
        header: Header,
        inline: Span,
        read: ReadLimit,
    ) -> Result<Taken, Malformed> {
        let is_bulk = inline.len != header.payload_len();
        let longest = link.endpoint.attributes.max_transfer_size;
        let is_about_access = matches!(header.kind, kind::KEY | kind::OFFER);
        if (is_bulk && inline.len != 0) || (header.len() > longest && !is_about_access) {
            return Err(Malformed);
        }
        let is_behind = !self.unexpected.is_empty();
        let destination = match header.kind {
            // It has been delivered already, even if the peer has found reason to repeat its payload.
            kind::SEND if link.flow.landed_early != 0 => {
                link.flow.landed_early -= 1;
                link.flow.on_request_landed(&header);
                self.target.clear();
                Destination::Matched(Match::Ignored)
            }
            _ if header.is_request() && (is_behind || self.must_wait(link, &header)) => {
                if !is_behind && !self.must_pass(link, read) {
                    return Ok(Taken::Nothing);
                }
                // Left in the pipe, it would hold up the acknowledgements behind it for good.
                let Some(mut payload) = self.unexpected.reserve(&header)? else {
                    return Ok(Taken::Event(PeerEvent::Ended(End::Lost(Failure::OutOfMemory))));
                };
                self.target.set_private(Span::of_mut(&mut payload));
                Destination::Unexpected(payload)
            }
            _ if header.is_request() || header.kind == kind::REPLY => {
                Destination::Matched(self.match_frame(link, &header)?)
            }
            _ if is_bulk => return Err(Malformed),
            _ => {
                let event = self.on_control(link, pipe, &header, inline)?;
                pipe.consume(false);
                return Ok(event.map_or(Taken::Record, Taken::Event));
            }
        };
        // SAFETY: the target is pinned or our own, and the record is still lent.
        unsafe { self.target.cursor.scatter(inline) };
        pipe.consume(is_bulk);
        if is_bulk {
            self.partial =
                Some(PartialFrame { header, remaining: header.payload_len(), destination });
        } else {
            self.on_complete(link, pipe, header, destination)?;
        }
        Ok(Taken::Record)
    }

    #[inline]
    fn must_wait(&mut self, link: &mut Parts<'_>, request: &Header) -> bool {
        !link.flow.has_refused() && self.unexpected.must_wait(link.endpoint, request)
    }

    /// Matches a request or a reply, and lists where its payload goes. The list is empty unless it
    /// is accepted.
    #[inline]
    fn match_frame(&mut self, link: &mut Parts<'_>, header: &Header) -> Result<Match, Malformed> {
        self.target.clear();
        let matched = match header.kind {
            kind::REPLY => link.sender.match_reply(link.endpoint, header, &mut self.target)?,
            _ if link.flow.has_refused() => Match::Ignored,
            _ => rules::match_request(link.endpoint, header, &mut self.target),
        };
        match (matched, header.kind) {
            // Carrying it out could make it land twice, and dropping it could lose it.
            (Match::Accepted, kind::WRITE) if header.has(flag::IN_DOUBT) => {
                link.flow.refuse_next(Fault::Transport);
                return Ok(Match::Ignored);
            }
            (Match::Accepted, kind::SEND | kind::WRITE) if header.has(flag::PLACED) => {
                if !self.direct.had_grant_for(header, link.flow) {
                    return Err(Malformed);
                }
            }
            (Match::Accepted, kind::WRITE) => {
                let (body, last) = header.remote().split_last_word();
                if !header.has(flag::BODY_PLACED) {
                    self.target.cursor.push(body);
                } else if !self.direct.had_grant_for(header, link.flow) {
                    return Err(Malformed);
                }
                self.target.cursor.push(Span::of_mut(&mut self.last_word[..last.len]));
                self.target.regions.push(header.region.get());
            }
            (Match::Accepted, kind::FETCH_ADD | kind::COMPARE_SWAP) => {
                self.target.cursor.push(Span::of_mut(self.operands.as_mut_bytes()));
                self.target.regions.push(header.region.get());
            }
            (Match::Accepted, _) => {}
            _ => self.target.clear(),
        }
        Ok(matched)
    }

    /// Says whether any bytes had come.
    #[inline(never)]
    fn read_bulk(&mut self, link: &mut Parts<'_>, pipe: &mut AnyPipe) -> Result<bool, Malformed> {
        let Some(partial) = &mut self.partial else { return Ok(false) };
        if self.target.cursor.remaining() == 0 {
            self.discarded.resize(partial.remaining.min(DISCARD_CHUNK), 0);
            self.target.set_private(Span::of_mut(&mut self.discarded));
        }
        let before = self.target.cursor.remaining();
        // SAFETY: the target is pinned or our own. `on_unpinned` keeps it so.
        unsafe { pipe.read_bulk(&mut self.target.cursor) };
        let count = before - self.target.cursor.remaining();
        partial.remaining -= count;
        if let Some(frame) = self.partial.take_if(|partial| partial.remaining == 0) {
            self.discarded = Vec::new();
            self.on_complete(link, pipe, frame.header, frame.destination)?;
        }
        Ok(count != 0)
    }

    /// The last byte of a frame is in.
    #[inline]
    fn on_complete(
        &mut self,
        link: &mut Parts<'_>,
        pipe: &mut AnyPipe,
        header: Header,
        destination: Destination,
    ) -> Result<(), Malformed> {
        match destination {
            Destination::Matched(Match::Ignored) => Ok(()),
            Destination::Matched(matched) if header.kind == kind::REPLY => {
                link.sender.on_reply(link.flow, matched)
            }
            Destination::Matched(matched) => self.conclude(link, Some(pipe), &header, matched),
            Destination::Unexpected(payload) => {
                self.unexpected.push(header, payload);
                // The requests before it may have left while it was arriving.
                self.deliver_unexpected(link, Some(pipe)).map(drop)
            }
        }
    }

    /// Gives a request its effect.
    #[inline]
    fn conclude(
        &mut self,
        link: &mut Parts<'_>,
        pipe: Option<&mut AnyPipe>,
        request: &Header,
        matched: Match,
    ) -> Result<(), Malformed> {
        let Parts { endpoint, flow, .. } = link;
        match (request.kind, matched) {
            (_, Match::Ignored) => return Ok(()),
            (kind::SEND, _) => {}
            _ if request.needs_reply()
                && (!endpoint.is_reliable() || flow.reads.len() == MAX_READS) =>
            {
                return Err(Malformed);
            }
            (kind::WRITE, _) if request.has(flag::PLACED) => {}
            (_, Match::Accepted) => {
                // The peer may go directly as soon as it sees an effect of this request.
                if let Some(pipe) = pipe {
                    self.direct.publish(endpoint, pipe, request);
                }
                match request.atomic() {
                    Some(atomic) => {
                        // SAFETY: the word is pinned, and was found aligned and writable for the peer.
                        let old = unsafe { atomic.apply(request.remote().address, *self.operands) };
                        flow.owe_reply(&Header { number: old.into(), ..*request });
                    }
                    None if request.kind == kind::READ => flow.owe_reply(request),
                    // SAFETY: the range is pinned, and was found writable for the peer.
                    _ => unsafe { request.remote().split_last_word().1.publish(*self.last_word) },
                }
            }
            _ => {}
        }
        if request.len() >= LARGE_TRANSFER {
            flow.offering.on_large_transfer(flow.next_arriving_message());
        }
        match rules::conclude(endpoint, request, matched) {
            Some(fault) if endpoint.is_reliable() => flow.refuse_next(fault),
            refusal => {
                if refusal.is_none() {
                    endpoint.counters.on_served(request);
                }
                flow.on_request_landed(request);
                self.one_sided = self.one_sided.wrapping_add((!request.needs_receive()).into());
            }
        }
        Ok(())
    }

    /// Gives effect to the queued requests that need wait no longer. Says whether there were any.
    #[cold]
    pub(super) fn deliver_unexpected(
        &mut self,
        link: &mut Parts<'_>,
        mut pipe: Option<&mut AnyPipe>,
    ) -> Result<bool, Malformed> {
        // A frame may be half-way into the target.
        let interrupted = std::mem::take(&mut self.target);
        let mut worked = Ok(false);
        while worked.is_ok()
            && let Some(request) = self.unexpected.front()
            && !self.must_wait(link, &request)
        {
            let payload = self.unexpected.pop();
            worked = self.match_frame(link, &request).and_then(|matched| {
                // SAFETY: the target is pinned.
                unsafe { self.target.cursor.scatter(Span::of(&payload)) };
                self.conclude(link, pipe.as_deref_mut(), &request, matched).map(|()| true)
            });
        }
        self.target = interrupted;
        worked
    }

    fn on_control(
        &mut self,
        link: &mut Parts<'_>,
        pipe: &mut AnyPipe,
        header: &Header,
        payload: Span,
    ) -> Result<Option<PeerEvent>, Malformed> {
        let (Parts { endpoint, flow, sender }, number) = (link, header.number.get());
        match header.kind {
            kind::ACK => flow.on_report(header)?,
            kind::PING => flow.owe_report(),
            kind::CLOSE => {
                flow.on_report(header)?;
                sender.on_last_report(header);
                return Ok(Some(PeerEvent::Ended(End::Closed)));
            }
            kind::BREAK => {
                flow.acknowledge(number)?;
                let refusal = Status(header.region.get()).fault();
                match refusal {
                    None => sender.on_last_report(header),
                    Some(
                        fault
                        @ (Fault::RdmaProtection | Fault::RemoteDescriptor | Fault::Transport),
                    ) => sender.in_flight.on_refusal(number, fault),
                    Some(_) => return Err(Malformed),
                }
                let fault = refusal.or(Fault::from_number(header.flags)).ok_or(Malformed)?;
                endpoint.faults.theirs = Some(fault);
                return Ok(Some(PeerEvent::Ended(End::BrokenThere)));
            }
            kind::PAUSE => return Ok(Some(PeerEvent::Paused(Duration::from_millis(number)))),
            // A direct transfer would overtake the requests that wait here, so the pipe must be used.
            kind::ASK if !self.unexpected.is_empty() || flow.has_refused() => {
                flow.owe_answer(Answer::UsePipe)?
            }
            kind::ASK => {
                let answer = self.direct.answer(endpoint, flow, pipe, header);
                flow.owe_answer(answer)?;
            }
            kind::KEY => {
                // SAFETY: the record is still lent.
                let key = if payload.len == 0 { None } else { Some(unsafe { decode(payload) }?) };
                sender.direct.on_key(pipe.key_exchange().ok_or(Malformed)?, key)?;
            }
            kind::OFFER => {
                // SAFETY: likewise.
                let offer = unsafe { decode(payload) }?;
                sender.direct.on_offer(pipe.key_exchange().ok_or(Malformed)?, flow, offer);
            }
            _ => return Err(Malformed),
        }
        Ok(None)
    }

    /// The frame that is arriving, if its payload goes into the program's memory.
    fn take_accepted_frame(&mut self) -> Option<PartialFrame> {
        self.partial.take_if(|it| matches!(it.destination, Destination::Matched(Match::Accepted)))
    }

    /// Pins have been taken away, perhaps in the middle of a frame, which is then matched again.
    pub(super) fn on_unpinned(&mut self, link: &mut Parts<'_>) {
        let Some(frame) = self.take_accepted_frame() else { return };
        let matched = self.match_frame(link, &frame.header).unwrap_or(Match::Ignored);
        if matched == Match::Accepted {
            self.target.cursor.advance(frame.header.payload_len() - frame.remaining);
        } else {
            self.target.clear();
        }
        self.partial = Some(PartialFrame { destination: Destination::Matched(matched), ..frame });
    }

    /// The rest of the current frame will never come.
    pub(super) fn cut_short(&mut self, endpoint: &mut Endpoint) {
        self.target.clear();
        if let Some(frame) = self.take_accepted_frame() {
            rules::cut_short(endpoint, &frame.header);
        }
        self.partial = None;
    }
}
