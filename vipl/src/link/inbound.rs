//! Reads frames from the pipe, and keeps the requests that cannot take effect yet.
//!
//! A request that finds no receive first stays in the pipe, which costs nothing. Once we need what
//! may lie behind it, it and the requests after it move to the stash, which the window bounds.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use zerocopy::{FromZeros, IntoBytes};

use super::delivery::Verdict;
use super::endpoint::{Buffers, Endpoint};
use super::frame::{Header, WINDOW, flag, kind};
use super::outbound::Route;
use super::shortcut::Receive;
use super::tickets::Awaits;
use super::{End, Link};
use crate::os::park::Deadline;
use crate::os::span::Span;
use crate::transport::{Failure, RemoteKey};
use crate::via::path::Path;
use crate::via::status::{Fault, Status};

/// How long a message waits for a receive, unless the VI is strict or has flow control.
const GRACE: Duration = Duration::from_millis(100);

/// After this many looks at a held request, the program is not about to post its receive.
const PATIENT_LOOKS: u32 = 64;

const MAX_BATCH: u32 = 64;
const DISCARD_CHUNK: usize = 64 << 10;

/// The peer has broken the protocol.
pub(super) struct Malformed;

/// A frame whose bulk bytes are still arriving.
#[derive(Debug)]
pub(super) struct Arrival {
    pub(super) header: Header,
    pub(super) remaining: usize,
    /// `None` if the frame is bound for the stash.
    pub(super) verdict: Option<Verdict>,
}

/// The wait of a message for a receive.
#[derive(Clone, Copy, Debug, Default)]
pub(super) enum Stall {
    #[default]
    None,
    /// The clock is read by `handle_timeout`, and not on the data path.
    Since(Option<Instant>),
    /// Until a receive is posted, no message waits again.
    Expired,
}

#[derive(Debug, Default)]
pub(super) struct Inbound {
    pub(super) arrival: Option<Arrival>,
    /// Where the payload of the current frame goes.
    pub(super) target: Buffers,
    /// The last word of an RDMA write waits here for the rest.
    pub(super) last_word: Box<[u8; 8]>,
    /// Takes bytes that are bound for the stash, or for nowhere.
    spare: Vec<u8>,
    pub(super) stash: VecDeque<(Header, Vec<u8>)>,
    stash_cost: u32,
    pub(super) stall: Stall,
    looks: u32,
    /// How many frames the next poll may read, less one.
    batch: u32,
    /// How many requests have taken effect, and what they cost. The cost wraps.
    pub(super) landed: u64,
    pub(super) one_sided: u32,
    consumed: u32,
    consumed_when_reported: u32,
    pub(super) acknowledgement_due: bool,
    /// The request that a reliable VI refused. None after it takes effect.
    pub(super) refused: Option<(u64, Fault)>,
}

impl Inbound {
    /// A frame that tells the peer how far we are.
    pub(super) fn report(&self, kind: u8) -> Header {
        Header { number: self.landed.into(), immediate: self.consumed.into(), ..Header::new(kind) }
    }

    pub(super) fn reported(&mut self) {
        self.consumed_when_reported = self.consumed;
        self.acknowledgement_due = false;
    }

    /// Counts a request that has taken effect.
    #[inline]
    pub(super) fn count(&mut self, cost: u32) {
        self.landed += 1;
        self.consumed = self.consumed.wrapping_add(cost);
    }

    #[inline]
    pub(super) fn owes_report(&self) -> bool {
        self.acknowledgement_due || self.owes_credit()
    }

    /// Whether enough of the window has been freed to tell the peer.
    #[inline]
    pub(super) fn owes_credit(&self) -> bool {
        self.consumed.wrapping_sub(self.consumed_when_reported) >= WINDOW / 4
    }

    #[inline]
    pub(super) fn is_stalled(&self) -> bool {
        matches!(self.stall, Stall::Since(_))
    }

    /// Times the wait for a receive.
    pub(super) fn handle_timeout(&mut self, endpoint: &Endpoint, now: Instant) -> Deadline {
        let Stall::Since(since) = &mut self.stall else { return None };
        if endpoint.attributes.flow_control {
            return None;
        }
        let limit = *since.get_or_insert(now) + GRACE;
        if now >= limit {
            self.stall = Stall::Expired;
        }
        Some(limit)
    }
}

impl Link {
    /// Reads what has arrived, and says whether anything had. `drain` leaves nothing held in the pipe.
    #[inline(always)]
    pub(super) fn receive(
        &mut self,
        endpoint: &mut Endpoint,
        drain: bool,
    ) -> Result<bool, Malformed> {
        let mut worked = !self.inbound.stash.is_empty() && self.deliver_stash(endpoint)?;
        // In a ping-pong, looking for a second frame would only delay the first. In a stream, the
        // last poll found something too.
        for _ in 0..=if drain { MAX_BATCH } else { self.inbound.batch } {
            if self.inbound.arrival.is_none() {
                if !self.read_record(endpoint, drain)? {
                    break;
                }
                worked = true;
            }
            if self.inbound.arrival.is_some() {
                worked |= self.read_bulk(endpoint)?;
                if self.inbound.arrival.is_some() {
                    break;
                }
            }
        }
        self.inbound.batch = if worked { (self.inbound.batch * 2 + 1).min(MAX_BATCH) } else { 0 };
        Ok(worked)
    }

    /// Whether to read on past a held request.
    fn must_pass(&mut self, endpoint: &Endpoint, drain: bool) -> bool {
        self.inbound.looks = self.inbound.looks.saturating_add(1);
        drain
            || self.inbound.looks > PATIENT_LOOKS
            || self.pause.has_begun()
            || self.outbound.route == Route::Asking
            || matches!(self.tickets.head_awaits(), Some(Awaits::Acknowledgement | Awaits::Reply))
            || (!self.outbound.has_credit() && self.tickets.next(endpoint).is_some())
    }

    #[inline(always)]
    fn read_record(&mut self, endpoint: &mut Endpoint, drain: bool) -> Result<bool, Malformed> {
        let queued = !self.inbound.stash.is_empty();
        if self.peer_ended.is_some() || (queued && !self.must_pass(endpoint, drain)) {
            return Ok(false);
        }
        let Some(record) = self.pipe.peek() else {
            self.check_pipe();
            return Ok(false);
        };
        // SAFETY: the pipe lends the record until it is consumed.
        let (header, inline) = unsafe { Header::parse(record) }.ok_or(Malformed)?;
        let is_open = !queued && self.inbound.refused.is_none() && !self.receive_granted;
        if is_open
            && let Some(receive) = Receive::next(endpoint, Path::General)
            && let Some(status) = receive.fill(endpoint, &mut self.inbound, &header, inline)
        {
            endpoint.recv.finish(status);
            (self.inbound.stall, self.inbound.looks) = (Stall::None, 0);
            self.inbound.acknowledgement_due |= header.has(flag::ACKNOWLEDGE);
            self.pipe.consume(false);
            return Ok(true);
        }
        self.take_record(endpoint, header, inline, drain)
    }

    /// Says whether the record has left the pipe.
    #[inline(never)]
    fn take_record(
        &mut self,
        endpoint: &mut Endpoint,
        header: Header,
        inline: Span,
        drain: bool,
    ) -> Result<bool, Malformed> {
        let (queued, is_bulk) =
            (!self.inbound.stash.is_empty(), inline.len != header.payload_len());
        if (is_bulk && inline.len != 0)
            || (header.kind != kind::KEY && header.len() > endpoint.attributes.max_transfer_size)
        {
            return Err(Malformed);
        }
        let verdict = match header.kind {
            kind::SEND..=kind::READ if !queued && self.can_take(endpoint, &header) => {
                Some(self.place(endpoint, &header))
            }
            kind::SEND..=kind::READ if queued || self.must_pass(endpoint, drain) => None,
            kind::SEND..=kind::READ => return Ok(false),
            kind::REPLY => Some(self.place_reply(endpoint, &header)?),
            _ if is_bulk => return Err(Malformed),
            _ => {
                self.on_control(endpoint, &header, inline)?;
                self.pipe.consume(false);
                return Ok(true);
            }
        };
        if verdict.is_none() {
            self.make_room_in_stash(&header)?;
        }
        // SAFETY: the target is pinned or our own, and the record is still lent.
        unsafe { self.inbound.target.cursor.scatter(inline) };
        self.pipe.consume(is_bulk);
        if is_bulk {
            self.inbound.arrival =
                Some(Arrival { header, remaining: header.payload_len(), verdict });
        } else {
            self.arrived(endpoint, &header, verdict)?;
        }
        Ok(true)
    }

    #[inline]
    fn check_pipe(&mut self) {
        if let Some(failure) = self.pipe.failure() {
            self.on_failure(failure);
        }
    }

    #[cold]
    fn on_failure(&mut self, failure: Failure) {
        // After its pause, the peer closes the pipe as soon as it has read ours.
        if !self.pause.is_mutual() {
            self.peer_ended = Some(End::Lost(failure));
        }
    }

    /// Whether a request can take effect now, for better or worse.
    #[inline]
    fn can_take(&mut self, endpoint: &mut Endpoint, header: &Header) -> bool {
        let inbound = &mut self.inbound;
        if !header.needs_receive() || inbound.refused.is_some() {
            return true;
        }
        if endpoint.next_receive().is_some() {
            (inbound.stall, inbound.looks) = (Stall::None, 0);
            return true;
        }
        match inbound.stall {
            Stall::None if endpoint.strict && !endpoint.attributes.flow_control => true,
            Stall::None => {
                inbound.stall = Stall::Since(None);
                false
            }
            Stall::Since(_) => false,
            Stall::Expired => true,
        }
    }

    fn make_room_in_stash(&mut self, header: &Header) -> Result<(), Malformed> {
        let inbound = &mut self.inbound;
        if inbound.stash_cost >= WINDOW {
            return Err(Malformed);
        }
        inbound.stash_cost += header.cost();
        inbound.spare = vec![0; header.payload_len()];
        inbound.target.clear();
        inbound.target.cursor.push(Span::of_mut(&mut inbound.spare));
        Ok(())
    }

    #[inline(never)]
    fn read_bulk(&mut self, endpoint: &mut Endpoint) -> Result<bool, Malformed> {
        let Inbound { arrival: Some(arrival), target, spare, .. } = &mut self.inbound else {
            return Ok(false);
        };
        if target.cursor.remaining() == 0 {
            // The frame was refused, and its bytes go nowhere.
            spare.resize(arrival.remaining.min(DISCARD_CHUNK), 0);
            target.clear();
            target.cursor.push(Span::of_mut(spare));
        }
        let before = target.cursor.remaining();
        // SAFETY: the target is pinned or our own. `recheck_arrival` keeps it so.
        unsafe { self.pipe.read_bulk(&mut target.cursor) };
        let read = before - target.cursor.remaining();
        arrival.remaining -= read;
        if arrival.remaining == 0 {
            let Arrival { header, verdict, .. } = self.inbound.arrival.take().expect("just seen");
            self.arrived(endpoint, &header, verdict)?;
            self.inbound.spare = Vec::new();
        } else if read == 0 {
            self.check_pipe();
        }
        Ok(read != 0)
    }

    #[inline]
    fn arrived(
        &mut self,
        endpoint: &mut Endpoint,
        header: &Header,
        verdict: Option<Verdict>,
    ) -> Result<(), Malformed> {
        match verdict {
            Some(verdict) => self.conclude(endpoint, header, verdict),
            None => {
                self.inbound.stash.push_back((*header, std::mem::take(&mut self.inbound.spare)));
                // The requests before it may have left while it was arriving.
                self.deliver_stash(endpoint).map(drop)
            }
        }
    }

    #[cold]
    fn deliver_stash(&mut self, endpoint: &mut Endpoint) -> Result<bool, Malformed> {
        // A frame may be half-way into the target.
        let interrupted = std::mem::take(&mut self.inbound.target);
        let mut worked = Ok(false);
        while worked.is_ok()
            && let Some(&(header, _)) = self.inbound.stash.front()
            && self.can_take(endpoint, &header)
        {
            let (_, payload) = self.inbound.stash.pop_front().expect("just seen");
            self.inbound.stash_cost -= header.cost();
            let verdict = self.place(endpoint, &header);
            // SAFETY: the target is pinned.
            unsafe { self.inbound.target.cursor.scatter(Span::of(&payload)) };
            worked = self.conclude(endpoint, &header, verdict).map(|()| true);
        }
        if self.inbound.stash.is_empty() {
            self.inbound.stash = VecDeque::new();
        }
        self.inbound.target = interrupted;
        worked
    }

    fn on_control(
        &mut self,
        endpoint: &mut Endpoint,
        header: &Header,
        payload: Span,
    ) -> Result<(), Malformed> {
        let number = header.number.get();
        if matches!(header.kind, kind::ACK | kind::CLOSE | kind::BREAK)
            && number > self.outbound.requests
        {
            return Err(Malformed);
        }
        match header.kind {
            kind::ACK | kind::CLOSE => {
                self.tickets.acknowledged = self.tickets.acknowledged.max(number);
                self.outbound.returned = header.immediate.get();
                if header.kind == kind::CLOSE {
                    self.peer_ended = Some(End::Closed);
                }
            }
            kind::BREAK => {
                match Status(header.region.get()).fault() {
                    None => self.tickets.acknowledged = self.tickets.acknowledged.max(number),
                    Some(fault @ (Fault::RdmaProtection | Fault::RemoteDescriptor)) => {
                        self.tickets.refuse(number, fault)
                    }
                    Some(_) => return Err(Malformed),
                }
                self.peer_ended = Some(End::BrokenThere);
            }
            kind::ASK => self.answer_question(endpoint, header)?,
            kind::KEY if self.outbound.route == Route::Asking && payload.len == 0 => {
                self.outbound.route = Route::Pipe
            }
            kind::KEY
                if self.outbound.route == Route::Asking
                    && payload.len == size_of::<RemoteKey>() =>
            {
                let mut key = RemoteKey::new_zeroed();
                // SAFETY: the record is still lent.
                unsafe { Span::of_mut(key.as_mut_bytes()).copy_from(payload) };
                self.pipe.learn(key);
                self.outbound.route = Route::Asked;
            }
            kind::PAUSE if self.pause.heard.is_none() => {
                self.pause.heard = Some(Duration::from_millis(number))
            }
            _ => return Err(Malformed),
        }
        Ok(())
    }
}
