//! Moves a VI's data, for its callers and for the progress thread, as `policy::arming` decides.

use std::time::{Duration, Instant};

use super::connection::Connection;
use super::state::Vi;
use crate::connect::request;
use crate::link::endpoint::Endpoint;
use crate::link::{Polled, Read};
use crate::os::park::{Deadline, earliest};
use crate::provider::cq::Cq;
use crate::provider::mailbox::Task;
use crate::provider::object::Object;
use crate::provider::policy::arming::{Action, ROUNDS};
use crate::provider::policy::cq_activity::{CqActivity, VisitCost};
use crate::transport::{Flush, WaitSource};
use crate::via::attributes::WorkQueue;
use crate::via::error::{Error, Result};
use crate::via::handle::Handle;
use crate::via::path::Path;
use crate::via::region::MemHandle;

/// A VI with more pins than this gives up those that it does not need.
const MAX_PINS: usize = 4096;

/// How a CQ visits a VI.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Visit {
    Arm,
    Poll,
    /// The CQ is busy, and is watched in the VI's place.
    PollAndDisarm,
}

/// Whether the progress thread has more to do for a VI at once.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum MoreWork {
    No,
    Yes,
}

/// For callers.
impl Vi {
    /// A poll for one short message, by a caller that has been polling.
    #[inline(always)]
    pub(super) fn poll_inline(&mut self, path: Path) -> Polled {
        match &mut self.connection {
            Connection::Connected(open) if self.arming.allows_inline_poll() => {
                open.link.poll_inline(&mut self.endpoint, path)
            }
            _ => Polled::Unknown,
        }
    }

    /// A caller's turn of work.
    #[inline(never)]
    pub(super) fn poll(&mut self) {
        let Some(link) = self.connection.link() else { return };
        let worked = link.progress(&mut self.endpoint, Read::OneMessage);
        self.batching.on_poll();
        // Whoever sleeps on the VI would be left to depend on this caller's polls.
        if !self.completions.has_audience() {
            let action = self.arming.on_poll(worked, Instant::now);
            self.obey(action);
        }
        // A message that was read and now waits will cause no event, but has its time to be kept.
        let awaits_receive = self.connection.link().is_some_and(|link| link.awaits_receive());
        if worked || awaits_receive { self.after_caller() } else { self.publish() }
    }

    #[inline]
    fn obey(&mut self, action: Action) {
        if let Action::Disarm | Action::DisarmAndWatch = action {
            self.disarm();
        }
        if let Action::Watch | Action::DisarmAndWatch = action {
            self.watch();
        }
    }

    /// A needless tick uses up the scheduler's leave for the progress thread to preempt a spinner.
    #[inline]
    fn watch_if_needed(&mut self) {
        let has_timer = self.timer.is_some();
        let link = self.connection.link();
        if link.is_some_and(|link| !link.is_idle() || (!has_timer && link.has_untimed_output()))
            || self.endpoint.pins.len() > MAX_PINS
        {
            self.watch();
        }
    }

    fn disarm(&mut self) {
        self.connection.link().into_iter().for_each(|link| link.disarm());
    }

    /// A receive has turned up for a message that was waiting.
    pub(crate) fn deliver_waiting(&mut self) {
        self.poll();
        // An armed pipe does not report again what was already in it.
        if self.arming.is_armed() {
            self.rearm();
        }
    }

    /// Starts the send that has just been queued.
    #[inline(never)]
    pub(super) fn push(&mut self) {
        let Some(link) = self.connection.link() else { return };
        let flush = match link.is_batched() {
            true => self.batching.on_send(self.endpoint.send.len() > 1),
            false => Flush::Now,
        };
        link.push(&mut self.endpoint, flush);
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
        // An armed pipe must also report what the new work waits for, and never reports what has
        // been read ahead.
        if self.arming.is_armed()
            && !self.batching.has_deferred()
            && (self.connection.link())
                .is_some_and(|link| !link.interest().is_empty() || link.has_read_ahead())
        {
            self.rearm();
        }
    }

    /// For a caller that is about to stop polling.
    pub(crate) fn arm(&mut self) {
        if !self.keeps_driver {
            self.reclaim_events();
        }
        self.arming.on_polling_stopped();
        self.rearm();
    }

    /// Has the poller hear of the pipe again, if an executor's driver did in its place.
    fn reclaim_events(&mut self) {
        if self.register_with_driver.is_some()
            && let Some(socket) = self.connection.link().and_then(|link| link.socket())
        {
            socket.reclaim();
        }
    }

    fn rearm(&mut self) {
        self.batching.on_arm();
        if self.serve() == MoreWork::Yes {
            self.owner.context.device.mailbox.send(Task::Serve(self.handle));
        }
        self.watch_if_needed();
    }

    /// Works until nothing is left and the pipe is armed.
    fn serve(&mut self) -> MoreWork {
        let mut has_armed = false;
        for _ in 0..ROUNDS {
            let is_settled = self.connection.link().is_none_or(|link| {
                let worked = link.progress(&mut self.endpoint, Read::Drain);
                // Where a look costs less than arming, the pipe is armed only after a fruitless one.
                let looks_again = worked && !link.is_batched();
                let was_armed = std::mem::replace(&mut has_armed, !looks_again);
                !looks_again && ((was_armed && !worked) || !link.arm())
            });
            self.publish();
            if is_settled {
                if self.connection.link().is_some_and(|link| !link.interest().is_empty()) {
                    self.reclaim_events();
                }
                self.arming.on_armed();
                return MoreWork::No;
            }
        }
        MoreWork::Yes
    }

    /// For a caller that has armed, and is about to sleep. If it gets something to sleep on, it
    /// stands in for the progress thread until it gives that back.
    pub(crate) fn lend(&mut self) -> Option<WaitSource> {
        self.connection.link()?.caller_wakeup().filter(|_| self.arming.is_armed())?.lend()
    }

    /// Whether `lend` would give a socket.
    pub(crate) fn lends_socket(&mut self) -> bool {
        self.connection
            .link()
            .is_some_and(|link| link.is_batched() && link.caller_wakeup().is_some())
    }

    /// The caller is awake. It does the work, and leaves the VI unarmed unless others wait for that:
    /// on its own queues, or on a CQ for which `is_unattended` is false.
    pub(crate) fn take_back(
        &mut self,
        source: &WaitSource,
        is_unattended: impl Fn(Handle) -> bool,
    ) {
        let Some(link) = self.connection.link() else { return };
        link.caller_wakeup().into_iter().for_each(|pipe| pipe.take_back(source));
        if !self.completions.has_audience() && self.completions.cqs().all(is_unattended) {
            let action = self.arming.on_caller_woken(Instant::now);
            self.obey(action);
        }
        if self.arming.is_armed() { self.arm() } else { self.poll() }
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
            Polled::Empty => (*self.completions.activity(cq), self.empty_polls) = (if_fruitless, 1),
            Polled::Unknown => {}
        }
        polled
    }

    /// A CQ's turn of work. Says whether the CQ must now be watched for this VI.
    #[inline(never)]
    pub(crate) fn visit(&mut self, cq: Handle, cost: VisitCost, visit: Visit) -> bool {
        // Another thread may just have taken it off the CQ's list, and the CQ is watched only for those.
        let is_active = *self.completions.activity(cq) != CqActivity::Quiet;
        if visit == Visit::PollAndDisarm && is_active && !self.completions.has_audience() {
            let action = self.arming.on_cq_poll(Instant::now);
            self.obey(action);
        }
        if visit == Visit::Arm {
            self.arm()
        } else {
            self.poll()
        }
        self.empty_polls = 1;
        let before = *self.completions.activity(cq);
        let after = self.connection.link().map_or(CqActivity::Quiet, |link| {
            before.after(if link.is_batched() { cost.batched() } else { cost })
        });
        *self.completions.activity(cq) = after;
        if after == CqActivity::Quiet && before != after {
            Cq::find(cq).into_iter().for_each(|mut cq| cq.deactivate(self.handle));
            self.arm();
        }
        self.arming.is_polled_by_cq()
    }

    /// Starts a disconnect, once any attempt has been cancelled. The progress thread carries it on.
    pub(crate) fn begin_disconnect(&mut self) {
        self.cancel_attempt(Error::state("the VI was disconnected while it was connecting"));
        self.connection.begin_disconnect();
    }

    pub(crate) fn drive_disconnect(&mut self) {
        self.arm();
        self.advance_disconnect();
        if self.connection.is_disconnecting() {
            self.watch();
        }
    }

    /// Takes a step towards having no pipe, and says whether it has none.
    pub(crate) fn pause(&mut self, absence: Duration) -> bool {
        // A disconnect is left to push out its sends, and soon lets its pipe go by itself.
        if !self.connection.is_disconnecting()
            && let Some(open) = self.connection.established()
        {
            open.search.withdraw(&self.owner.context.device.mailbox);
            open.link.pause(absence);
        }
        self.arm();
        !self.connection.is_disconnecting()
            && self.connection.linger().is_none()
            && self
                .connection
                .established()
                .is_none_or(|open| !open.can_send() && !open.link.is_revoking())
    }

    pub(crate) fn has_active_copy(&mut self) -> bool {
        self.connection.link().is_some_and(|link| link.has_active_copy())
    }

    /// Gives up the pin on one region or on all, and applies `change` before anything is pinned again.
    pub(crate) fn unpin(&mut self, region: Option<MemHandle>, change: impl FnOnce(&mut Endpoint)) {
        let release = |endpoint: &mut Endpoint| {
            match region {
                Some(region) => endpoint.pins.release(region),
                None => endpoint.pins.release_all(),
            }
            change(endpoint);
        };
        let Some(link) = self.connection.link() else { return release(&mut self.endpoint) };
        link.unpin(&mut self.endpoint, region, release);
        // The pipe may have collected events while it waited for the device.
        if link.has_output(&self.endpoint) {
            self.watch();
        }
    }
}

/// For the progress thread.
impl Vi {
    /// The thread's lists and timers have gone with it.
    pub(crate) fn on_new_thread(&mut self) {
        (self.arming, self.batching, self.timer) = Default::default();
    }

    pub(crate) fn is_watched(&self) -> bool {
        self.arming.is_watched()
    }

    /// Its search for a new pipe has ended.
    pub(crate) fn on_reconnected(&mut self, result: Result<request::Connection>) {
        if let Some(open) = self.connection.established() {
            open.on_reconnected(&mut self.endpoint, result);
        }
        self.after_outcome();
    }

    /// An attempt has ended, and the VI may have a new pipe.
    pub(crate) fn after_outcome(&mut self) {
        self.arm();
        self.publish();
        self.reconnect();
    }

    fn progress_in_background(&mut self) -> MoreWork {
        let one_sided = |vi: &mut Self| {
            let link = vi.connection.link()?;
            link.selective_wakeup().is_none().then(|| link.one_sided())
        };
        let before = one_sided(self);
        self.arming.on_polling_stopped();
        let served = self.serve();
        if one_sided(self) != before {
            self.arming.on_one_sided_work();
        }
        served
    }

    /// Its callers have stopped polling, or else its CQ's have.
    fn take_over(&mut self) -> MoreWork {
        let finished = |vi: &Self| vi.endpoint.counters.sent + vi.endpoint.counters.received;
        // After a poll in vain, its caller is probably just waiting for a core.
        let (before, may_spin) = (finished(self), !self.arming.is_armed() && self.empty_polls == 0);
        self.batching.on_unpolled_tick();
        if let Some(link) = self.connection.link().filter(|_| may_spin) {
            // A pipe that was last found empty skips one read, and would leave this to an event.
            link.progress(&mut self.endpoint, Read::OneMessage);
        }
        let more_work = self.progress_in_background();
        if may_spin && finished(self) != before {
            self.arming.on_missed(Instant::now());
        }
        more_work
    }

    pub(crate) fn on_cq_unpolled(&mut self) -> MoreWork {
        if self.arming.is_polled_by_cq() { self.take_over() } else { MoreWork::No }
    }

    /// The poller has reported the pipe.
    pub(crate) fn on_event(&mut self) -> MoreWork {
        self.connection.link().into_iter().for_each(|link| link.on_event());
        self.connection.linger().into_iter().for_each(|linger| linger.on_event());
        self.on_work()
    }

    /// Makes up for any visits that found it locked: for an event, a timer, or a CQ that fell idle.
    pub(crate) fn catch_up(&mut self) -> MoreWork {
        self.timer = None;
        self.arming.on_polling_stopped();
        self.on_event()
    }

    /// The pipe has work.
    pub(crate) fn on_work(&mut self) -> MoreWork {
        let Some(link) = self.connection.link().filter(|_| self.arming.is_busy()) else {
            return self.progress_in_background();
        };
        // If the callers had missed it, they may have stopped polling.
        if link.progress(&mut self.endpoint, Read::OneMessage) {
            self.disarm();
        }
        self.publish();
        self.watch();
        MoreWork::No
    }

    pub(crate) fn on_tick(&mut self) -> MoreWork {
        self.reclaim_events();
        let more_work = match (self.arming.on_tick(), self.connection.link()) {
            (false, Some(link)) => {
                // Inline polls do not flush, and a deferred send may just have missed the peer's
                // arming. Among many VIs, a CQ's next poll of this one may be far off.
                if !link.is_batched() || self.arming.is_polled_by_cq() {
                    link.flush();
                }
                self.disarm();
                MoreWork::No
            }
            _ => self.take_over(),
        };
        self.arming.end_tick();
        more_work
    }

    /// Does what depends on time, and says when that is next needed.
    pub(crate) fn handle_timeout(&mut self, now: Instant) -> Deadline {
        let link = self.connection.link().and_then(|link| link.handle_timeout(&self.endpoint, now));
        if link.is_some_and(|at| at <= now) {
            self.arm();
        }
        self.connection.remains().into_iter().for_each(|remains| remains.advance_linger());
        self.advance_disconnect();
        self.reconnect();
        self.prune_pins();
        self.publish();
        let next = earliest(link, earliest(self.flush_if_due(now), self.report_loss_if_due(now)));
        self.publish();
        let is_ending = self.connection.is_disconnecting() || self.connection.linger().is_some();
        if is_ending { Some(now) } else { next }
    }

    fn flush_if_due(&mut self, now: Instant) -> Deadline {
        let Connection::Error { flush_at, .. } = &mut self.connection else { return None };
        if flush_at.take_if(|at| now >= *at).is_none() {
            return *flush_at;
        }
        self.flush_if_failed();
        None
    }

    fn report_loss_if_due(&mut self, now: Instant) -> Deadline {
        let report = self.loss_report.take()?;
        let has_messages = self.has_messages();
        let next = report.next_look(now, has_messages, &mut self.owner.context.last_unread.lock());
        match next {
            Some(_) => self.loss_report = Some(report),
            None => self.report_loss(),
        }
        next
    }

    fn prune_pins(&mut self) {
        if self.endpoint.pins.len() > MAX_PINS {
            for region in self.endpoint.pins.handles() {
                if !self.connection.link().is_some_and(|link| link.relies_on(region)) {
                    self.endpoint.pins.release(region);
                }
            }
        }
    }
}
