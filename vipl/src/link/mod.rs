//! VIA's data path, written once for every transport: frames, matching, protection and
//! acknowledgements. A link joins a sender and a receiver to a pipe, and is used under its VI's lock.

mod atomic;
mod buffers;
mod counters;
mod direct;
mod end;
mod ending;
pub(crate) mod endpoint;
mod flow;
mod frame;
mod in_flight;
mod inline;
mod inspect;
pub(crate) mod linger;
mod pause;
mod recv;
mod rules;
mod send;
mod short_receive;
mod state;
#[cfg(test)]
mod tests;
mod unexpected;

use std::time::{Duration, Instant};

pub(crate) use self::atomic::admit_atomic;
pub(crate) use self::end::End;
pub(crate) use self::ending::Closed;
use self::endpoint::Endpoint;
use self::flow::Flow;
use self::frame::{HEADER, Malformed};
pub(crate) use self::inline::Polled;
pub use self::inspect::Activity;
pub(crate) use self::pause::Absence;
use self::pause::Pause;
pub(crate) use self::recv::ReadLimit;
use self::recv::{Parts, PeerEvent};
pub(crate) use self::rules::admit;
use self::send::Sender;
pub(crate) use self::state::Link;
use self::state::LinkState;
use crate::os::park::{Deadline, earliest};
use crate::transport::{AnyPipe, Failure, Flush, InlinePipe, Interest};
use crate::via::region::MemHandle;

/// Moving data.
impl Link {
    pub(crate) fn new(pipe: AnyPipe) -> Self {
        let mut link = Self {
            state: LinkState::Paused(Absence::default()),
            is_idle: false,
            has_device: false,
            timed_output: None,
            inputs: 0,
            pinged_at: None,
            ended_during: None,
            flow: Default::default(),
            sender: Sender::default(),
            receiver: Default::default(),
        };
        link.open(pipe);
        link
    }

    fn open(&mut self, mut pipe: AnyPipe) {
        self.has_device = pipe.key_exchange().is_some();
        let batched = pipe.batched();
        let keeps_time = batched.as_ref().is_some_and(|it| it.keeps_time());
        self.timed_output = if keeps_time { None } else { Some(0) };
        self.sender.asks_for_acks = batched.is_some_and(|it| it.is_slow_to_depart());
        self.sender.awaits_room = false;
        self.state = LinkState::Open { pipe, pause: None };
    }

    /// Starts what has been queued. If the pipe's flush is costly, `flush` decides whether it can wait.
    #[inline]
    pub(crate) fn push(&mut self, endpoint: &mut Endpoint, flush: impl FnOnce() -> Flush) {
        if let LinkState::Open { pipe, pause: None } = &mut self.state
            && pipe.batched().is_some()
            && flush() == Flush::Deferred
        {
            self.sender.transmit(endpoint, &mut self.flow, pipe);
        } else {
            self.send(endpoint);
        }
        self.end_turn(endpoint);
    }

    /// The first half of a turn: reads a bounded amount of input, and says whether there was any.
    #[inline(always)]
    pub(crate) fn take_input(&mut self, endpoint: &mut Endpoint, read: ReadLimit) -> bool {
        self.receive(endpoint, read).unwrap_or_else(|Malformed| {
            self.stop(endpoint, End::Lost(Failure::Malformed));
            true
        })
    }

    /// Completes the sends that the input has shown to be done, and acknowledges nothing.
    pub(crate) fn finish_sends(&mut self, endpoint: &mut Endpoint) {
        if let LinkState::Open { pipe, .. } = &mut self.state
            && endpoint.send.unfinished() != 0
        {
            if self.sender.finish_frame(endpoint, pipe) {
                pipe.flush();
            }
            let acknowledged = self.flow.acknowledged();
            self.sender.in_flight.complete_ready(endpoint, acknowledged, pipe.batched());
        }
    }

    /// The second half: writes what is queued or owed, acknowledgements included.
    #[inline(always)]
    pub(crate) fn give_output(&mut self, endpoint: &mut Endpoint) -> bool {
        let worked = self.has_output(endpoint) && self.send(endpoint);
        self.end_turn(endpoint);
        worked
    }

    /// A whole turn, for a link that has no VI.
    #[cfg(any(test, feature = "fuzzing"))]
    pub(crate) fn progress(&mut self, endpoint: &mut Endpoint, read: ReadLimit) -> bool {
        self.take_input(endpoint, read) | self.give_output(endpoint)
    }

    #[inline(always)]
    fn receive(&mut self, endpoint: &mut Endpoint, read: ReadLimit) -> Result<bool, Malformed> {
        let landed = self.flow.landed();
        let mut link = Parts { endpoint, flow: &mut self.flow, sender: &mut self.sender };
        let (pipe, pause) = match &mut self.state {
            LinkState::Open { pipe, pause } => (pipe, pause),
            LinkState::Paused(_) | LinkState::Draining(_) => {
                return self.receiver.deliver_unexpected(&mut link, None);
            }
            LinkState::Revoking { .. } | LinkState::Ended(..) => return Ok(false),
        };
        // Deferred sends go first, since the peer may be waiting for them.
        pipe.flush();
        // The peer's `PAUSE` may be behind a message that waits for a receive.
        let read = if pause.is_some() { ReadLimit::Drain } else { read };
        let (worked, event) = self.receiver.poll(&mut link, pipe, read)?;
        self.inputs += u64::from(worked);
        if self.flow.landed() != landed
            && let Some(pipe) = pipe.published_grants()
        {
            pipe.set_landed(self.flow.landed());
        }
        match event {
            None => {}
            Some(PeerEvent::Paused(absence)) => pause.get_or_insert_default().on_heard(absence)?,
            Some(PeerEvent::Ended(end)) => match (pause, end) {
                // The peer closes the pipe as soon as it has read our `PAUSE`.
                (Some(pause), End::Lost(_)) if pause.is_mutual() => {}
                // A peer that disconnects while it waits for our `PAUSE` hangs up, and brings its
                // last frames on the next pipe.
                (Some(pause), End::Lost(Failure::HungUp))
                    if pause.is_unanswered() && self.sender.direct.is_idle() =>
                {
                    pause.on_sent();
                    self.sender.take_payload();
                    self.sender.in_flight.on_output_lost(pipe.batched());
                }
                _ => self.on_peer_ended(endpoint, end),
            },
        }
        Ok(worked)
    }

    /// Writes, flushes and completes what it can, and says whether there was anything.
    #[inline(never)]
    fn send(&mut self, endpoint: &mut Endpoint) -> bool {
        let Self { state, flow, sender, .. } = self;
        let (pipe, pause) = match state {
            LinkState::Open { pipe, pause } => (pipe, pause),
            LinkState::Paused(_) => {
                return sender.in_flight.complete_ready(endpoint, flow.acknowledged(), None);
            }
            _ => return false,
        };
        let mut worked = match pause {
            None => sender.transmit(endpoint, flow, pipe),
            Some(pause) => {
                sender.finish_frame(endpoint, pipe)
                    | write_pause(sender, endpoint, flow, pipe, pause)
            }
        };
        pipe.flush();
        worked |= sender.in_flight.complete_ready(endpoint, flow.acknowledged(), pipe.batched());
        if pause.is_some_and(|pause| pause.is_mutual()) {
            worked |= self.let_pipe_go(endpoint);
        }
        worked
    }

    /// Whether there is anything to write, or any descriptor of the send queue to finish.
    #[inline]
    pub(crate) fn has_output(&self, endpoint: &Endpoint) -> bool {
        endpoint.send.unfinished() != 0
            || self.flow.owes_peer()
            || self.flow.offer_due(endpoint).is_some()
            || self.sender.is_writing()
            || !matches!(self.state, LinkState::Open { pause: None, .. })
    }

    #[inline]
    fn end_turn(&mut self, endpoint: &mut Endpoint) {
        let has_fault = self.sender.in_flight.has_failed() || self.flow.has_refused();
        self.is_idle = !has_fault && !self.has_output(endpoint) && self.receiver.is_idle();
        match self.state {
            LinkState::Open { pause: None, .. } if has_fault => self.end_for_fault(endpoint),
            // A pausing link waits for its next pipe, so that the peer hears of any fault.
            LinkState::Open { .. } | LinkState::Paused(_) | LinkState::Ended(..) => {}
            LinkState::Revoking { .. } | LinkState::Draining(_) => self.advance_end(endpoint),
        }
    }
}

/// Writes our `PAUSE` once nothing of ours is half done, and says whether it wrote anything.
fn write_pause(
    sender: &mut Sender,
    endpoint: &mut Endpoint,
    flow: &mut Flow,
    pipe: &mut AnyPipe,
    pause: &mut Pause,
) -> bool {
    if pause.is_sent() {
        return false;
    }
    let worked = sender.finish_ahead(endpoint, flow, pipe);
    // `PAUSE` must not pass a frame that only lacks room, as a disconnect could no longer send that.
    let is_due = !sender.is_blocked() && sender.direct.is_idle();
    if !is_due || !sender.write_control(pipe, pause.frame(), &[]) {
        return worked;
    }
    pause.on_sent();
    true
}

/// What the provider needs in order to drive it.
impl Link {
    pub(crate) fn has_pipe(&self) -> bool {
        matches!(self.state, LinkState::Open { .. })
    }

    #[inline]
    pub(crate) fn pipe(&mut self) -> Option<&mut AnyPipe> {
        self.state.pipe()
    }

    /// Whether arming the pipe earlier no longer covers its work: a send now waits for the pipe, or
    /// the pipe holds input that no event will announce.
    #[inline]
    pub(crate) fn needs_rearming(&mut self) -> bool {
        !self.interest().is_empty()
            || self.pipe().and_then(AnyPipe::batched).is_some_and(|pipe| pipe.has_read_ahead())
    }

    /// Counts the peer's RDMA operations that consumed no receive, and that only an armed pipe
    /// reports.
    pub(crate) fn one_sided_needing_arming(&mut self) -> u32 {
        let needs_none = self.pipe().is_some_and(|pipe| pipe.always_reports_one_sided());
        if needs_none { 0 } else { self.receiver.one_sided }
    }

    /// Whether a message is waiting for a receive.
    #[inline]
    pub(crate) fn awaits_receive(&self) -> bool {
        self.receiver.unexpected.is_waiting()
    }

    /// How long a receive must be for the message that is waiting, if one is.
    pub(crate) fn waiting_len(&self) -> Option<usize> {
        self.receiver.unexpected.waiting_len()
    }

    /// Whether the peer's window has `credit` bytes free, and a send of `len` bytes would start at
    /// once. A pipe in shared memory must also have room for all of it, and reports when it may have.
    pub(crate) fn has_room_for(&mut self, len: usize, credit: usize) -> bool {
        self.sender.awaits_room = false;
        let LinkState::Open { pipe, pause: None } = &mut self.state else { return false };
        if !self.flow.has_credit_for(credit) {
            return false;
        }
        if let Some(pipe) = pipe.inline() {
            self.sender.awaits_room = !pipe.has_room_for(HEADER + len);
        }
        !self.sender.awaits_room
    }

    /// What an armed pipe must report besides input, so that no work is left undone.
    #[inline]
    pub(crate) fn interest(&self) -> Interest {
        match self.state {
            LinkState::Open { pause: Some(pause), .. } if pause.is_mutual() => {
                self.sender.interest() | Interest::DEPARTURE
            }
            _ => self.sender.interest(),
        }
    }

    /// Asks for an event at the poller when there is work. If this says true, the caller must then
    /// make progress once more.
    pub(crate) fn arm(&mut self) -> bool {
        let interest = self.interest();
        self.state.pipe().is_some_and(|pipe| pipe.arm(interest))
    }

    /// Does what depends on time, and says when that is next needed. Progress must follow.
    pub(crate) fn handle_timeout(&mut self, endpoint: &Endpoint, now: Instant) -> Deadline {
        self.timed_output = Some(self.pipe_output());
        let (pipe, absence, is_mutual) = match &mut self.state {
            LinkState::Open { pipe, pause: Some(pause) } => {
                (Some(pipe), pause.absence, pause.is_mutual())
            }
            LinkState::Open { pipe, pause: None } => (Some(pipe), Absence::default(), false),
            LinkState::Paused(absence) => (None, *absence, true),
            LinkState::Draining(_) => (None, Absence::default(), false),
            LinkState::Revoking { .. } | LinkState::Ended(..) => return Some(now),
        };
        let mut next = None;
        if let Some(pipe) = pipe {
            next = pipe.handle_timeout(now);
            if pipe.failure().is_some() && !is_mutual {
                next = Some(now);
            }
        }
        // The time that we are away does not count against a message that waits for a receive.
        if !absence.is_ours() {
            next = earliest(next, self.receiver.unexpected.handle_timeout(endpoint, now));
        }
        next
    }

    /// Whether nothing is queued, owed or half done.
    #[inline]
    pub(crate) fn is_idle(&self) -> bool {
        self.is_idle
    }

    /// Whether the pipe has had output that may need a timer, since the last `handle_timeout`.
    #[inline]
    pub(crate) fn has_untimed_output(&mut self) -> bool {
        Some(self.pipe_output()) != self.timed_output
    }

    #[inline]
    fn pipe_output(&mut self) -> u64 {
        let batched = self.state.pipe().and_then(AnyPipe::batched);
        batched.map_or(self.sender.bulk_written(), |pipe| pipe.written())
    }

    /// A number that changes whenever output makes progress, for the timeout of a disconnect.
    pub(crate) fn output_mark(&self, endpoint: &Endpoint) -> u64 {
        let departed = self.sender.in_flight.departed;
        self.sender.bulk_written() + self.flow.requests() + departed + endpoint.counters.sent
    }

    /// Whether the link needs its pin on a region to stay.
    pub(crate) fn relies_on(&mut self, region: MemHandle) -> bool {
        self.sender.reads_from(region)
            || self.receiver.writes_to(region)
            || self.pipe().and_then(AnyPipe::direct).is_some_and(|pipe| pipe.relies_on(region))
    }

    /// Whether `unpin` would now cut off no transfer that a device is making for us. Until then no
    /// other is started, so the caller must keep asking.
    pub(crate) fn quiesce(&mut self, region: Option<MemHandle>) -> bool {
        self.pipe().and_then(AnyPipe::key_exchange).is_none_or(|pipe| pipe.quiesce(region))
    }

    /// Stops touching one region or all, lets `release` give up the pins, and then carries on with
    /// whatever is still allowed. See also `has_active_copy`.
    pub(crate) fn unpin(
        &mut self,
        endpoint: &mut Endpoint,
        region: Option<MemHandle>,
        release: impl FnOnce(&mut Endpoint),
    ) {
        if self.sender.is_writing()
            && region.is_none_or(|region| self.sender.reads_from(region))
            && self.sender.copy_payload().is_err()
        {
            self.sender.take_payload();
            self.stop(endpoint, End::Lost(Failure::OutOfMemory));
        }
        if let Some(pipe) = self.state.pipe().and_then(AnyPipe::direct) {
            pipe.revoke(region);
        }
        release(endpoint);
        if let LinkState::Open { pipe, .. } = &mut self.state
            && let Some(pipe) = pipe.key_exchange()
        {
            direct::update_protection(pipe, endpoint);
        }
        let mut link = Parts { endpoint, flow: &mut self.flow, sender: &mut self.sender };
        self.receiver.on_unpinned(&mut link);
    }

    /// Whether the peer is still copying under a grant that has been revoked.
    pub(crate) fn has_active_copy(&mut self) -> bool {
        self.pipe().and_then(AnyPipe::published_grants).is_some_and(|pipe| pipe.has_active_copy())
    }
}

/// Pausing.
impl Link {
    /// Starts to let the pipe go, for at most `absence`.
    pub(crate) fn pause(&mut self, absence: Duration) {
        self.is_idle = false;
        match &mut self.state {
            LinkState::Open { pause, .. } => {
                pause.get_or_insert_default().absence.ours = Some(absence)
            }
            LinkState::Paused(paused) => paused.ours = Some(absence),
            _ => {}
        }
    }

    /// If it waits for another pipe: who is away, and for how long.
    pub(crate) fn absence(&self) -> Option<Absence> {
        if let LinkState::Paused(absence) = self.state { Some(absence) } else { None }
    }

    /// Carries on over a new pipe.
    pub(crate) fn resume(&mut self, mut pipe: AnyPipe) {
        if self.absence().is_some() {
            if let Some(pipe) = pipe.published_grants() {
                pipe.set_landed(self.flow.landed());
            }
            self.receiver.unexpected.restart_wait();
            self.open(pipe);
        }
    }

    /// Both sides have paused. Drops the pipe once its output has left, and says whether it has.
    #[cold]
    fn let_pipe_go(&mut self, endpoint: &mut Endpoint) -> bool {
        let LinkState::Open { pipe, pause: Some(pause) } = &mut self.state else { return false };
        let is_on_its_way = pipe.batched().is_some_and(|pipe| pipe.departed() < pipe.written());
        if is_on_its_way && pipe.failure().is_none() {
            return false;
        }
        let absence = pause.absence;
        self.count_direct(&mut endpoint.counters);
        self.state = LinkState::Paused(absence);
        self.flow.answer = None;
        self.flow.offering.on_pipe_gone();
        self.sender.direct.on_pipe_gone();
        self.sender.in_flight.on_all_departed();
        self.send(endpoint);
        true
    }
}
