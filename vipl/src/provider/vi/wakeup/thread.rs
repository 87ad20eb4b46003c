//! The work that the progress thread does on a VI, for events, ticks and timers.

use std::time::Instant;

use super::{MoreWork, Wakeup};
use crate::link::{Link, ReadLimit};
use crate::os::park::Deadline;
use crate::provider::mailbox::Task;
use crate::provider::vi::state::Vi;

impl Vi {
    /// The old thread's lists and timers have gone with it.
    pub(crate) fn on_new_thread(&mut self) {
        self.wakeup = Wakeup { driver: self.wakeup.driver, ..Wakeup::default() };
    }

    pub(crate) fn is_watched(&self) -> bool {
        self.wakeup.arming.is_watched()
    }

    /// The progress thread's note of when its timer for this VI fires.
    pub(crate) fn timer(&mut self) -> &mut Deadline {
        &mut self.wakeup.timer
    }

    fn serve_in_background(&mut self) -> MoreWork {
        self.wakeup.arming.on_polling_stopped();
        self.serve()
    }

    /// Its callers have stopped polling, or else its CQ's have.
    fn take_over(&mut self) -> MoreWork {
        let finished = |vi: &Self| vi.endpoint.counters.sent + vi.endpoint.counters.received;
        let one_sided = |vi: &mut Self| vi.connection.link().map(Link::one_sided_needing_arming);
        let (finished_before, one_sided_before) = (finished(self), one_sided(self));
        let was_unarmed = !self.wakeup.arming.is_armed();
        // A caller whose last poll found nothing is probably still polling, and waiting for a core.
        let may_spin_on_status = was_unarmed && self.empty_polls == 0;
        self.wakeup.batching.on_unpolled_tick();
        if may_spin_on_status {
            // TCP skips one read after it has emptied its socket. This call uses that skip up, so
            // that the next finds the message, and the miss is noticed.
            self.take_turn(ReadLimit::AtHand);
        }
        let more_work = self.serve_in_background();
        if was_unarmed && one_sided(self) != one_sided_before {
            self.wakeup.arming.stay_armed();
        } else if may_spin_on_status && finished(self) != finished_before {
            self.wakeup.arming.on_missed(Instant::now());
        }
        more_work
    }

    pub(crate) fn on_cq_unpolled(&mut self) -> MoreWork {
        if self.wakeup.arming.is_polled_by_cq() { self.take_over() } else { MoreWork::No }
    }

    /// The poller has reported the pipe.
    pub(crate) fn on_event(&mut self) -> MoreWork {
        if let Some(pipe) = self.connection.pipe() {
            pipe.on_event();
        } else if let Some(linger) = self.connection.linger() {
            linger.on_event();
        }
        self.on_work()
    }

    /// The progress thread had an event while this caller held the lock.
    #[cold]
    pub(crate) fn on_event_left_to_caller(&mut self) {
        if self.on_event() == MoreWork::Yes {
            self.mailbox().send(Task::Serve(self.handle));
        }
        // Only the progress thread can set the timers that the event may need.
        self.watch();
    }

    /// Makes up for any visits that found it locked: for an event, a timer, or a CQ that fell idle.
    pub(crate) fn catch_up(&mut self) -> MoreWork {
        self.wakeup.timer = None;
        self.wakeup.arming.on_polling_stopped();
        self.on_event()
    }

    /// The pipe has work.
    pub(crate) fn on_work(&mut self) -> MoreWork {
        if self.connection.link().is_none() || !self.wakeup.arming.is_busy() {
            return self.serve_in_background();
        }
        // The callers seem busy, but may just have stopped. So do one turn, and let a tick find out.
        if self.take_turn(ReadLimit::AtHand) {
            self.disarm();
        }
        self.publish();
        self.watch();
        MoreWork::No
    }

    pub(crate) fn on_tick(&mut self) -> MoreWork {
        self.reclaim_events();
        let is_unpolled = self.wakeup.arming.on_tick();
        let mut more_work = MoreWork::No;
        if is_unpolled || self.connection.link().is_none() {
            more_work = self.take_over();
        } else if let Some(pipe) = self.connection.pipe() {
            // A deferred send may be waiting for this, as inline polls do not flush.
            pipe.flush();
            pipe.disarm();
        }
        self.wakeup.arming.end_tick();
        if !self.is_watched() {
            self.wakeup.spare_parker = None;
        }
        more_work
    }
}
