//! Chooses the way of each descriptor's payload, and follows those that a device is moving.

use std::collections::VecDeque;

use super::ledger::{Effect, Ledger};
use super::offers::Offer;
use super::update_protection;
use crate::link::endpoint::Endpoint;
use crate::link::flow::Flow;
use crate::link::frame::{Header, Malformed, flag, kind};
use crate::os::heap;
use crate::os::span::Span;
use crate::transport::{
    AnyPipe, Backlog, Direct, KeyExchange, LARGE_TRANSFER, Opcode, Outcome, PublishedGrants,
    Question, RemoteKey, Transfer,
};
use crate::via::region::MemHandle;

/// After a device's transfer, this many requests ask to be acknowledged and are noted in the ledger,
/// so that the next transfer need not ask how they have fared.
const FOLLOWED_REQUESTS: u8 = 16;

const MAX_AHEAD: usize = 64;

/// What is known of the first descriptor whose way has not been chosen.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Attempt {
    #[default]
    Untried,
    Asking,
    Asked,
    Failed,
}

/// How a descriptor reaches the peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::link) enum Route {
    /// Directly, with no frame.
    Whole,
    /// Directly, and a frame then announces it.
    Placed,
    /// Likewise, but the peer need not wait for the frame.
    Announced,
    /// All of a write directly, but for this last word, which its frame brings.
    Body([u8; 8]),
    /// In a frame, with these further flags.
    Pipe(u8),
}

/// A descriptor that has been started ahead of its turn in the pipe, or lies between such ones.
#[derive(Clone, Copy, Debug)]
pub(in crate::link) struct Ahead {
    pub(in crate::link) request: Header,
    pub(in crate::link) route: Route,
    /// The device has not finished with it.
    pub(in crate::link) is_moving: bool,
    /// The way that was chosen first. A failed transfer is repeated through the pipe.
    pub(in crate::link) first_route: Route,
}

/// What the sender does next with a descriptor.
pub(in crate::link) enum NextAction {
    /// Write the request to the pipe, and call `on_written`. It says whether the peer's key allows it.
    Request {
        is_allowed: bool,
    },
    /// Write this frame, and then call `on_asked`.
    Ask(Header),
    /// It has joined those that are ahead.
    Ahead,
    /// It has been done without the pipe.
    Done,
    Wait,
}

/// The buffers of a descriptor, and the region of each.
type Local<'a> = (&'a [Span], &'a [MemHandle]);

#[derive(Debug, Default)]
pub(in crate::link) struct Initiator {
    /// Entry `i` belongs to the descriptor that is `i` places behind those in flight.
    ahead: VecDeque<Ahead>,
    /// How many of them are moving, will be requests, and will be messages.
    moving: usize,
    requests: u64,
    messages: u64,
    /// None before this place is moving.
    first_moving: usize,
    attempt: Attempt,
    /// An `ASK` awaits its answer, perhaps for a descriptor that has found its way since.
    is_asking: bool,
    ledger: Ledger,
    followed_requests: u8,
}

/// The descriptors that are ahead.
impl Initiator {
    /// Whether the device has no transfer under way.
    #[inline]
    pub(in crate::link) fn is_idle(&self) -> bool {
        self.moving == 0
    }

    #[inline]
    pub(in crate::link) fn ahead(&self) -> &VecDeque<Ahead> {
        &self.ahead
    }

    #[inline]
    pub(in crate::link) fn has_frames_ahead(&self) -> bool {
        self.requests != 0
    }

    #[inline(always)]
    fn push(&mut self, request: &Header, route: Route, is_moving: bool) {
        self.ahead.push_back(Ahead { request: *request, route, is_moving, first_route: route });
        self.moving += usize::from(is_moving);
        self.requests += u64::from(route != Route::Whole);
        self.messages += u64::from(request.needs_receive());
        self.attempt = Attempt::Untried;
    }

    /// The oldest is now in flight, or has failed.
    #[inline]
    pub(in crate::link) fn pop(&mut self) {
        let Some(oldest) = self.ahead.pop_front() else { return };
        self.moving -= usize::from(oldest.is_moving);
        self.requests -= u64::from(oldest.route != Route::Whole);
        self.messages -= u64::from(oldest.request.needs_receive());
        self.first_moving = self.first_moving.saturating_sub(1);
    }

    /// Collects the transfers that have ended, and says whether there were any.
    #[inline]
    pub(in crate::link) fn collect(&mut self, pipe: &mut AnyPipe) -> bool {
        let before = self.moving;
        while self.moving != 0
            && let Some(outcome) = pipe.key_exchange().and_then(|pipe| pipe.outcome())
        {
            let Outcome::Landed(count) = outcome else {
                self.on_failure(outcome);
                break;
            };
            let left = self.moving - count;
            while self.moving != left {
                let was_moving = std::mem::take(&mut self.ahead[self.first_moving].is_moving);
                self.moving -= usize::from(was_moving);
                self.first_moving += 1;
            }
        }
        self.moving != before
    }

    /// Repeats all that was moving through the pipe. That shows nothing twice: the peer drops a
    /// message that it has had, and no last word has gone directly except that of a whole write.
    #[cold]
    fn on_failure(&mut self, outcome: Outcome) {
        for entry in self.ahead.iter_mut().filter(|entry| entry.is_moving) {
            let is_whole = entry.route == Route::Whole;
            let is_in_doubt =
                is_whole && entry.request.kind == kind::WRITE && outcome == Outcome::Unknown;
            entry.route = Route::Pipe(if is_in_doubt { flag::IN_DOUBT } else { 0 });
            entry.is_moving = false;
            self.requests += u64::from(is_whole);
        }
        self.moving = 0;
        self.ledger.record(None);
    }
}

/// Choosing.
impl Initiator {
    /// Whether the descriptor goes through the pipe, with no need to `choose`.
    #[inline(always)]
    pub(in crate::link) fn rules_out(&self, request: &Header) -> bool {
        let shortest = if request.kind == kind::SEND { LARGE_TRANSFER } else { 1 };
        request.len() < shortest || self.attempt == Attempt::Failed
    }

    /// Tries to move the payload of the first descriptor that is not ahead directly.
    ///
    /// # Safety
    /// The local spans are pinned, and the pipe is told before a pin goes.
    #[inline]
    pub(in crate::link) unsafe fn choose(
        &mut self,
        endpoint: &Endpoint,
        flow: &Flow,
        pipe: &mut AnyPipe,
        request: &Header,
        local: Local<'_>,
    ) -> NextAction {
        if let Some(pipe) = pipe.published_grants() {
            if heap::reserve(&mut self.ahead).is_ok() {
                // SAFETY: as the caller promises.
                return unsafe { self.copy(pipe, flow, request, local) };
            }
        // A device's atomics need not be atomic with the processor's, so none is asked.
        } else if let (Some(pipe), None) = (pipe.key_exchange(), request.atomic()) {
            // SAFETY: as the caller promises.
            return unsafe { self.start(endpoint, flow, pipe, request, local) };
        }
        NextAction::Request { is_allowed: false }
    }

    /// Like `choose`, where this side's processor does the transfer at once.
    ///
    /// # Safety
    /// As for `choose`.
    #[inline(always)]
    pub(in crate::link) unsafe fn copy(
        &mut self,
        pipe: &mut (impl PublishedGrants + ?Sized),
        flow: &Flow,
        request: &Header,
        local: Local<'_>,
    ) -> NextAction {
        if let Some(opcode) = one_sided_opcode(request) {
            let transfer = transfer(opcode, request, local, flow);
            // SAFETY: as the caller promises.
            if unsafe { pipe.start(&transfer) } == Direct::Done {
                if !transfer.announced {
                    return NextAction::Done;
                }
                self.push(request, Route::Placed, false);
                return NextAction::Ahead;
            }
        }
        self.attempt = Attempt::Failed;
        NextAction::Request { is_allowed: false }
    }

    /// Like `choose`, where a device does the transfer.
    ///
    /// # Safety
    /// As for `choose`.
    #[inline(always)]
    pub(in crate::link) unsafe fn start(
        &mut self,
        endpoint: &Endpoint,
        flow: &Flow,
        pipe: &mut dyn KeyExchange,
        request: &Header,
        local: Local<'_>,
    ) -> NextAction {
        if self.ahead.len() == MAX_AHEAD {
            return NextAction::Wait;
        }
        if heap::reserve(&mut self.ahead).is_err() {
            return NextAction::Request { is_allowed: false };
        }
        update_protection(pipe, endpoint);
        let (requests, message) = (flow.requests() + self.requests, self.next_message(flow));
        let (opcode, range) = match one_sided_opcode(request) {
            Some(opcode) => (opcode, request.remote()),
            None => {
                let offer = self.ledger.offer(message);
                // An arrival has no room for the program's immediate data, which a send delivers even
                // without the flag. On an unreliable VI, its frame might never follow.
                let has_immediate = request.has(flag::IMMEDIATE) || request.immediate != 0;
                let can_announce = endpoint.is_reliable() && !has_immediate;
                let announces = if can_announce { Some(requests + 1) } else { None };
                let opcode = Opcode::Send { message, is_offered: offer.is_some(), announces };
                (opcode, offer.map_or(Span::EMPTY, Offer::extent))
            }
        };
        let question = match self.attempt {
            Attempt::Asked => Question::Answered,
            // An answer must find every earlier request landed, or it would not settle the backlog.
            _ if self.is_asking || !self.ahead.is_empty() => Question::NotNow,
            _ => Question::Allowed,
        };
        let backlog = match requests - flow.acknowledged() {
            0 => Backlog::None,
            unacknowledged => self.ledger.backlog(unacknowledged, range),
        };
        let transfer = Transfer { backlog, question, ..transfer(opcode, request, local, flow) };
        // SAFETY: as the caller promises.
        let route = match unsafe { pipe.start(&transfer) } {
            Direct::No | Direct::Done => {
                self.attempt = Attempt::Failed;
                return NextAction::Request { is_allowed: false };
            }
            Direct::NotYet => return NextAction::Request { is_allowed: true },
            Direct::Busy => return NextAction::Wait,
            Direct::Ask(name) => {
                let (flags, immediate) = (request.kind, name.into());
                return NextAction::Ask(Header { kind: kind::ASK, flags, immediate, ..*request });
            }
            Direct::Started if request.kind == kind::SEND => Route::Placed,
            Direct::Started => Route::Whole,
            Direct::Announced => Route::Announced,
            // SAFETY: as the caller promises.
            Direct::BodyStarted => Route::Body(unsafe { last_word(request, local.0) }),
        };
        self.followed_requests = FOLLOWED_REQUESTS;
        if route != Route::Whole {
            let mut effect = self.effect(flow, request);
            if pipe.keeps_order() {
                effect.changes_receive = false;
                effect.range = effect.range.split_last_word().1;
            }
            self.ledger.record(Some(effect));
        }
        self.push(request, route, true);
        NextAction::Ahead
    }

    fn next_message(&self, flow: &Flow) -> u64 {
        flow.messages_sent() + self.messages + 1
    }

    /// What the first descriptor that is not ahead does at the peer, if all of it goes in its frame.
    fn effect(&self, flow: &Flow, request: &Header) -> Effect {
        let is_send = request.kind == kind::SEND;
        Effect {
            message: if request.needs_receive() { Some(self.next_message(flow)) } else { None },
            len: if is_send { request.len() } else { 0 },
            changes_receive: is_send,
            range: if is_send { Span::EMPTY } else { request.remote() },
        }
    }

    /// The flags that a request gets which goes through the pipe with nothing ahead.
    #[inline(always)]
    pub(in crate::link) fn flags(&self, is_allowed: bool) -> u8 {
        if is_allowed || self.followed_requests != 0 { flag::ACKNOWLEDGE } else { 0 }
    }

    /// Such a request has been written, and `flow` has counted it.
    #[inline(always)]
    pub(in crate::link) fn on_written(&mut self, flow: &Flow, request: &Header, is_allowed: bool) {
        self.attempt = Attempt::Untried;
        if self.followed_requests == 0 {
            return self.ledger.record(None);
        }
        self.followed_requests -= 1;
        let mut effect = self.effect(flow, request);
        effect.message = effect.message.and(Some(flow.messages_sent()));
        let is_known = is_allowed || request.kind == kind::SEND;
        self.ledger.record(if is_known { Some(effect) } else { None });
    }

    /// The descriptor has finished or failed without a request.
    #[inline]
    pub(in crate::link) fn on_skipped(&mut self) {
        self.attempt = Attempt::Untried;
    }

    /// Puts a request for the pipe behind those that are ahead, so that later payloads can pass it.
    /// False if none could. On an unreliable VI, its failure would give their receives to others.
    pub(in crate::link) fn defer(
        &mut self,
        endpoint: &Endpoint,
        flow: &Flow,
        request: &Header,
        is_allowed: bool,
    ) -> bool {
        let can_be_passed = endpoint.is_reliable()
            && (is_allowed || request.kind == kind::SEND)
            && self.ahead.len() < MAX_AHEAD
            && heap::reserve(&mut self.ahead).is_ok();
        if can_be_passed {
            self.ledger.record(Some(self.effect(flow, request)));
            self.push(request, Route::Pipe(0), false);
        }
        can_be_passed
    }
}

/// The exchange with the peer.
impl Initiator {
    #[inline]
    pub(in crate::link) fn is_asking(&self) -> bool {
        self.is_asking
    }

    pub(in crate::link) fn on_asked(&mut self) {
        (self.attempt, self.is_asking) = (Attempt::Asking, true);
    }

    /// The peer has answered our question. Without a key, an earlier request is waiting there.
    pub(in crate::link) fn on_key(
        &mut self,
        pipe: &mut dyn KeyExchange,
        key: Option<RemoteKey>,
    ) -> Result<(), Malformed> {
        if !std::mem::take(&mut self.is_asking) {
            return Err(Malformed);
        }
        if let Some(key) = key {
            pipe.learn(key);
        }
        if self.attempt == Attempt::Asking {
            self.attempt = if key.is_some() { Attempt::Asked } else { Attempt::Failed };
        }
        Ok(())
    }

    pub(in crate::link) fn on_offer(
        &mut self,
        pipe: &mut dyn KeyExchange,
        flow: &Flow,
        offer: Offer,
    ) {
        self.ledger.on_offer(offer);
        pipe.learn_receive(offer.message.get(), offer.key, self.next_message(flow));
    }

    /// Questions and offers are about one pipe, and mean nothing to the next.
    pub(in crate::link) fn on_pipe_gone(&mut self) {
        (self.attempt, self.is_asking, self.ledger) = (Attempt::Untried, false, Ledger::default());
    }
}

/// `None` for a send.
#[inline(always)]
fn one_sided_opcode(request: &Header) -> Option<Opcode> {
    match request.kind {
        kind::WRITE => Some(Opcode::Write),
        kind::READ => Some(Opcode::Read),
        _ => request.atomic().map(Opcode::Atomic),
    }
}

#[inline(always)]
fn transfer<'a>(opcode: Opcode, request: &Header, local: Local<'a>, flow: &Flow) -> Transfer<'a> {
    Transfer {
        opcode,
        region: request.region.get(),
        remote: request.remote(),
        local: local.0,
        local_regions: local.1,
        announced: request.needs_receive(),
        requests: flow.requests(),
        backlog: Backlog::Blocking,
        question: Question::NotNow,
    }
}

/// The bytes of a write that go to its target's last word.
///
/// # Safety
/// The spans are readable.
unsafe fn last_word(request: &Header, local: &[Span]) -> [u8; 8] {
    let (mut word, mut gathered) = ([0; 8], 0);
    let mut to_skip = request.remote().split_last_word().0.len;
    for &span in local {
        let skipped = to_skip.min(span.len);
        to_skip -= skipped;
        // SAFETY: as the caller promises.
        gathered += unsafe { Span::of_mut(&mut word[gathered..]).copy_from(span.skip(skipped)) };
    }
    word
}
