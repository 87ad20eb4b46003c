//! The work that callers do on a VI: polls, sends, a CQ's visits, and sleeping on its pipe.

use std::sync::Arc;
use std::time::Instant;

use crate::heuristic::Heuristic;
use crate::link::{Polled, ReadLimit};
use crate::os::futex::Parker;
use crate::provider::cq::Cq;
use crate::provider::object::Object;
use crate::provider::policy::cq_activity::{CqActivity, VisitCost};
use crate::provider::policy::pacing::Pacing;
use crate::provider::vi::connection::Connection;
use crate::provider::vi::state::Vi;
use crate::transport::{AnyPipe, Sleeper, WaitSource};
use crate::via::attributes::WorkQueue;
use crate::via::handle::Handle;
use crate::via::path::Path;

/// How a CQ visits a VI.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Visit {
    Arm,
    Poll,
    /// The CQ is busy, so the progress thread watches it instead of the VI.
    PollAndDisarm,
}

pub(crate) struct Visited {
    pub(crate) has_moved_data: bool,
    /// The VI is neither armed nor watched, so the CQ must be watched.
    pub(crate) relies_on_cq: bool,
}

impl Vi {
    /// A poll for one short message, by a caller that has been polling.
    #[inline(always)]
    pub(crate) fn poll_inline(&mut self, path: Path) -> Polled {
        match &mut self.connection {
            Connection::Connected(open) if self.wakeup.arming.allows_inline_poll() => {
                open.link.poll_inline(&mut self.endpoint, path)
            }
            _ => Polled::Unknown,
        }
    }

    /// A poll only for sends that a device has finished, when that leaves nobody to be told. False
    /// if it takes a general poll to get anywhere.
    #[inline(never)]
    pub(crate) fn reap_sends(&mut self) -> bool {
        let Connection::Connected(open) = &mut self.connection else { return false };
        let has_reaped = self.wakeup.is_polled()
            && self.completions.of(WorkQueue::Send).is_quiet()
            && open.link.reap_sends(&mut self.endpoint);
        if has_reaped {
            self.endpoint.send.take_completions();
            self.wakeup.batching.on_poll();
            self.wakeup.arming.on_poll(true, Instant::now);
        }
        has_reaped
    }

    /// A caller's turn of work.
    #[inline(never)]
    pub(crate) fn poll(&mut self) {
        self.empty_polls = self.empty_polls.wrapping_add(1);
        let Some(link) = self.connection.link() else { return };
        let reads = !link.is_idle() || self.wakeup.pacing.allows_read(Instant::now);
        let worked = reads && self.take_turn(ReadLimit::AtHand);
        if worked {
            self.empty_polls = 0;
            self.wakeup.pacing.on_found();
        }
        // A message that now waits for a receive causes no further event, but needs its timer.
        let needs_follow_up =
            worked || self.connection.link().is_some_and(|link| link.awaits_receive());
        self.wakeup.batching.on_poll();
        // A VI that others sleep on stays armed, as this caller may stop polling at any moment.
        if !self.completions.has_waiters() {
            let action = self.wakeup.arming.on_poll(worked, Instant::now);
            self.obey(action);
        }
        if needs_follow_up { self.after_caller() } else { self.publish() }
    }

    /// A receive has been posted for a message that was waiting.
    pub(crate) fn deliver_waiting(&mut self) {
        self.poll();
        // An armed pipe does not report again what was already in it.
        if self.wakeup.arming.is_armed() {
            self.rearm();
        }
    }

    /// Starts the send that has just been queued.
    #[inline(never)]
    pub(crate) fn push(&mut self) {
        let Some(link) = self.connection.link() else { return };
        let has_earlier_sends = self.endpoint.send.len() > 1;
        link.push(&mut self.endpoint, || self.wakeup.batching.on_send(has_earlier_sends));
        let cq = self.completions.of(WorkQueue::Send).cq;
        if !cq.is_null() && *self.completions.activity(cq) == CqActivity::Quiet {
            self.publish_to_cq(WorkQueue::Send, 0);
        }
        self.after_caller();
    }

    #[inline(always)]
    fn after_caller(&mut self) {
        self.publish();
        self.watch_if_needed();
        if self.wakeup.arming.is_armed()
            && !self.wakeup.batching.has_deferred()
            && self.connection.link().is_some_and(|link| link.needs_rearming())
        {
            self.rearm();
        }
    }

    /// A parker for a caller that is about to sleep on the VI.
    pub(crate) fn take_parker(&mut self) -> Arc<Parker> {
        self.wakeup.spare_parker.take().unwrap_or_default()
    }

    /// Keeps it for the next sleep. The tick that finds the VI idle drops it, and so closes its fd.
    pub(crate) fn keep_parker(&mut self, parker: &Arc<Parker>) {
        if self.is_watched() && self.connection.pipe().is_some() && Heuristic::SpareParker.is_on() {
            self.wakeup.spare_parker = Some(parker.clone());
        }
    }

    /// For a caller that has armed, and is about to sleep. If it gets something to sleep on, it
    /// stands in for the progress thread until it gives that back.
    pub(crate) fn lend(&mut self, sleeper: Sleeper<'_>) -> Option<WaitSource> {
        if !self.wakeup.arming.is_armed() {
            return None;
        }
        self.connection.pipe()?.caller_wakeup()?.lend(sleeper)
    }

    /// The caller is awake, and does the work. The VI stays unarmed unless others wait for it: on
    /// its own queues, or on a CQ for which `is_unattended` is false.
    pub(crate) fn take_back(
        &mut self,
        source: &WaitSource,
        is_unattended: impl Fn(Handle) -> bool,
    ) {
        let Some(link) = self.connection.link() else { return };
        if let Some(pipe) = link.pipe().and_then(AnyPipe::caller_wakeup) {
            pipe.take_back(source);
        }
        if !self.completions.has_waiters() && self.completions.cqs().all(is_unattended) {
            let action = self.wakeup.arming.on_caller_woken(Instant::now);
            self.obey(action);
        }
        self.wakeup.pacing = Pacing::Off;
        if self.wakeup.arming.is_armed() {
            self.arm()
        } else {
            self.poll()
        }
        if let WaitSource::Socket(..) = source {
            self.wakeup.pacing.on_sleep();
        }
    }

    /// A CQ's look for one short message. Its entry goes straight to the caller.
    #[inline(always)]
    pub(crate) fn visit_inline(&mut self, cq: Handle, cost: VisitCost) -> Polled {
        let if_fruitless = self.completions.activity(cq).after(cost);
        if self.completions.of(WorkQueue::Recv).cq != cq || if_fruitless == CqActivity::Quiet {
            return Polled::Unknown;
        }
        let polled = self.poll_inline(Path::General);
        match polled {
            Polled::Received => {
                self.endpoint.recv.take_completions();
                *self.completions.activity(cq) = CqActivity::BUSY;
            }
            Polled::Empty => {
                *self.completions.activity(cq) = if_fruitless;
                self.empty_polls = 1;
            }
            Polled::Unknown => {}
        }
        polled
    }

    /// A CQ's turn of work.
    #[inline(never)]
    pub(crate) fn visit(&mut self, cq: Handle, cost: VisitCost, visit: Visit) -> Visited {
        // Watching a CQ covers only its active VIs, and another thread may just have dropped this one.
        let is_active = *self.completions.activity(cq) != CqActivity::Quiet;
        if visit == Visit::PollAndDisarm && is_active && !self.completions.has_waiters() {
            let action = self.wakeup.arming.on_cq_poll(Instant::now);
            self.obey(action);
        }
        if visit == Visit::Arm {
            self.arm()
        } else {
            self.poll()
        }
        let has_moved_data = std::mem::replace(&mut self.empty_polls, 1) == 0;
        let before = *self.completions.activity(cq);
        let after = match self.connection.link().map(|link| link.pipe()) {
            None => CqActivity::Quiet,
            Some(Some(pipe)) if !pipe.is_cheap_to_poll() => before.after(cost.of_costly_poll()),
            Some(_) => before.after(cost),
        };
        *self.completions.activity(cq) = after;
        if after == CqActivity::Quiet && before != after {
            if let Some(mut cq) = Cq::find(cq) {
                cq.deactivate(self.handle);
            }
            self.arm();
        }
        Visited { has_moved_data, relies_on_cq: self.wakeup.arming.is_polled_by_cq() }
    }
}
