//! Who notices that a VI has work, and then does it. `policy::arming` decides, and this carries it out.
//!
//! That is one of `callers`, a task that its executor's `driver` wakes, or the progress `thread`.
//! Only this directory can change a [`Wakeup`].

mod callers;
mod driver;
mod thread;

use std::sync::Arc;

pub(crate) use self::callers::Visit;
use super::state::Vi;
use crate::link::ReadLimit;
use crate::os::driver::Register;
use crate::os::futex::Parker;
use crate::os::park::Deadline;
use crate::provider::mailbox::Task;
use crate::provider::policy::arming::{Action, Arming, ROUNDS};
use crate::provider::policy::batching::Batching;
use crate::provider::policy::pacing::Pacing;
use crate::transport::Flush;
use crate::via::attributes::WorkQueue;

/// A VI with more pins than this gives up those that it does not need, at the next tick.
pub(super) const MAX_PINS: usize = 4096;

#[derive(Default)]
pub(super) struct Wakeup {
    arming: Arming,
    batching: Batching,
    pacing: Pacing,
    /// Set if its tasks' executor has an I/O driver to wake them.
    driver: Option<Register>,
    /// Set while such a task arms it. Whoever else arms it needs the progress thread.
    keeps_driver: bool,
    /// When the progress thread's timer for this VI fires.
    timer: Deadline,
    /// Sleeping on a socket takes an eventfd, which costs more to make than the rest of the sleep.
    spare_parker: Option<Arc<Parker>>,
}

/// Whether the progress thread has more to do for a VI at once.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum MoreWork {
    No,
    Yes,
}

impl Wakeup {
    /// Whether a poll or a tick is sure to come soon, and to flush the pipe.
    #[inline(always)]
    pub(super) fn is_polled(&self) -> bool {
        self.arming.is_polled()
    }

    /// Whether a send that is being posted may wait for the next poll.
    #[inline(always)]
    pub(super) fn on_send(&mut self, has_earlier_sends: bool) -> Flush {
        self.batching.on_send(has_earlier_sends)
    }

    /// A caller spins in a wait, and so does the work.
    #[inline]
    pub(super) fn on_wait(&mut self) {
        self.arming.on_wait();
    }
}

impl Vi {
    /// Has the progress thread visit it at each tick, for as long as things happen.
    #[inline]
    pub(super) fn watch(&mut self) {
        if self.wakeup.arming.watch() {
            self.mailbox().send(Task::Watch(self.handle));
        }
    }

    /// Watches it only if it may need a timer. The scheduler is slower to run a progress thread that
    /// has just had a tick, so needless ticks would delay its real work beside a spinning program.
    #[inline]
    fn watch_if_needed(&mut self) {
        let has_timer = self.wakeup.timer.is_some();
        let link = self.connection.link();
        if link.is_some_and(|link| !link.is_idle() || (!has_timer && link.has_untimed_output()))
            || self.endpoint.pins.len() > MAX_PINS
        {
            self.watch();
        }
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

    fn disarm(&mut self) {
        if let Some(pipe) = self.connection.pipe() {
            pipe.disarm();
        }
    }

    /// For a caller that is about to stop polling.
    pub(crate) fn arm(&mut self) {
        if !self.wakeup.keeps_driver {
            self.reclaim_events();
        }
        self.wakeup.arming.on_polling_stopped();
        self.rearm();
    }

    fn rearm(&mut self) {
        self.wakeup.batching.on_arm();
        if self.serve() == MoreWork::Yes {
            self.mailbox().send(Task::Serve(self.handle));
        }
        self.watch_if_needed();
    }

    /// Does a bounded amount of work in both directions, and says whether there was any.
    #[inline(always)]
    fn take_turn(&mut self, read: ReadLimit) -> bool {
        let Some(link) = self.connection.link() else { return false };
        let has_read = link.take_input(&mut self.endpoint, read);
        // A CQ that serves both queues lists a send before the reply to it.
        if has_read && !self.completions.of(WorkQueue::Send).cq.is_null() {
            link.finish_sends(&mut self.endpoint);
            self.publish_queue(WorkQueue::Send);
        }
        // A message gets its CQ entry before it is acknowledged. The acknowledgement may cause a
        // message on another VI, and programs rely on that one's entry coming later.
        self.publish_queue(WorkQueue::Recv);
        has_read | self.connection.link().is_some_and(|link| link.give_output(&mut self.endpoint))
    }

    /// Works until nothing is left and the pipe is armed.
    fn serve(&mut self) -> MoreWork {
        let mut has_armed = false;
        for _ in 0..ROUNDS {
            let (worked, mut is_settled) = (self.take_turn(ReadLimit::Drain), true);
            if let Some(link) = self.connection.link() {
                if worked && link.pipe().is_none_or(|pipe| pipe.is_cheap_to_poll()) {
                    // More may follow, and looking costs less than arming and being woken.
                    (has_armed, is_settled) = (false, false);
                } else if worked || !has_armed {
                    (has_armed, is_settled) = (true, !link.arm());
                }
            }
            self.publish();
            if is_settled {
                // A driver reports only input, so the poller must hear of anything else.
                if self.connection.link().is_some_and(|link| !link.interest().is_empty()) {
                    self.reclaim_events();
                }
                self.wakeup.arming.on_armed();
                return MoreWork::No;
            }
        }
        MoreWork::Yes
    }
}
