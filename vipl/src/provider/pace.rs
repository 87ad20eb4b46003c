//! Who moves a VI's data: its callers while they poll, and the progress thread when they do not.
//!
//! A VI is armed, so that its pipe wakes the progress thread, or it is watched, so that the thread
//! visits it at each tick. It is often both, and never neither.

use std::time::Instant;

use super::mailbox::Task;
use super::vi::{Side, Vi};
use crate::link::Glance;
use crate::os::park::{Deadline, earliest};
use crate::transport::Pipe;
use crate::transport::shm::Bell;
use crate::via::attributes::WorkQueue;
use crate::via::path::Path;

/// With this many polls between two ticks, the callers are doing the work. One that finds work
/// counts for more, since it takes longer.
const BUSY: u32 = 32;
const FRUITFUL_POLL: u32 = 8;

/// For how many ticks a VI stays armed after its program was found just watching memory.
const PASSIVE_TICKS: u8 = 32;

/// Rounds of progress before a VI with endless work has to wait its turn.
const ROUNDS: usize = 8;

/// A VI with more pins than this gives up those that it does not need.
const MAX_PINS: usize = 4096;

#[derive(Default)]
pub(super) struct Pace {
    pub(super) is_armed: bool,
    pub(super) is_watched: bool,
    /// Since the last tick: how much it was polled, and whether anything happened.
    polls: u32,
    was_used: bool,
    pub(super) empty_polls: u32,
    passive_ticks: u8,
    /// Sends are waiting in the pipe for the program's next poll.
    has_lazy_sends: bool,
    /// How many more sends go at once, and how many will if a lazy one is again left for a tick.
    eager_sends: u32,
    next_eager_sends: u32,
    /// When the progress thread's timer for this VI fires.
    pub(super) timer: Deadline,
}

impl Vi {
    #[inline]
    pub(super) fn watch(&mut self) {
        self.pace.was_used = true;
        if !self.pace.is_watched {
            self.pace.is_watched = true;
            self.owner.nic.device.mailbox.send(Task::Watch(self.handle));
        }
    }

    /// A caller that waits does the work, however few turns it gets on a crowded machine.
    #[inline]
    pub(super) fn count_as_polled(&mut self) {
        self.pace.polls = self.pace.polls.max(BUSY);
    }

    /// A caller's turn of work.
    #[inline(never)]
    pub(super) fn poll(&mut self) {
        let (Some(link), pace) = (&mut self.link, &mut self.pace) else { return };
        let worked = link.progress(&mut self.endpoint, false);
        // A message that was read and now waits will cause no event, but has its time to be kept.
        let needs_visit = worked || link.is_stalled();
        if std::mem::take(&mut pace.has_lazy_sends) {
            pace.next_eager_sends -= pace.next_eager_sends / 64;
        }
        pace.polls = pace.polls.saturating_add(if worked { FRUITFUL_POLL } else { 1 });
        if pace.is_armed && pace.polls >= BUSY {
            if pace.passive_ticks == 0 {
                pace.is_armed = false;
                link.disarm();
            }
            self.watch();
        }
        if needs_visit {
            self.after_caller();
        } else {
            self.digest();
        }
    }

    /// A receive has turned up for a message that was waiting.
    pub(super) fn deliver_held(&mut self) {
        self.poll();
        // An armed pipe does not report again what was already in it.
        if self.pace.is_armed {
            self.arm_for_now();
        }
    }

    /// A poll for one short message, by a caller that has been polling.
    #[inline(always)]
    pub(super) fn glance(&mut self, path: Path) -> Glance {
        let (Some(link), pace) = (&mut self.link, &mut self.pace) else { return Glance::Other };
        if pace.is_armed {
            return Glance::Other;
        }
        pace.polls = pace.polls.wrapping_add(1);
        link.glance(&mut self.endpoint, path)
    }

    /// Starts the send that has just been posted.
    #[inline(never)]
    pub(super) fn push(&mut self) {
        let (Some(link), pace) = (&mut self.link, &mut self.pace) else { return };
        // A program that has earlier sends to reap will soon poll, and one flush can then do for all.
        let lazily = link.batches() && self.endpoint.send.len() > 1 && pace.eager_sends == 0;
        pace.eager_sends = pace.eager_sends.saturating_sub(1);
        pace.has_lazy_sends = lazily;
        let bulk = link.bulk_written();
        link.push(&mut self.endpoint, lazily);
        let side = &self.sides[WorkQueue::Send as usize];
        if !side.cq.is_null() && !side.is_active {
            self.tell_cq(WorkQueue::Send, 0);
        }
        // A needless tick costs the progress thread the credit with which it preempts a spinner.
        let is_settled = self.link.as_ref().is_some_and(|link| link.is_settled_since(bulk));
        if is_settled && self.endpoint.pins.len() <= MAX_PINS {
            self.digest()
        } else {
            self.after_caller()
        }
    }

    #[inline(always)]
    fn after_caller(&mut self) {
        self.digest();
        self.watch();
        // An armed pipe must also report what the new work waits for.
        if self.pace.is_armed
            && !self.pace.has_lazy_sends
            && self.link.as_ref().is_some_and(|link| link.needs_more_than_input())
        {
            self.arm_for_now();
        }
    }

    /// For a caller that has armed, and is about to sleep. If it gets the bell, it stands in for the
    /// progress thread until it gives that back.
    pub(super) fn lend_bell(&mut self) -> Option<Bell> {
        self.link.as_mut()?.shm().filter(|_| self.pace.is_armed)?.lend_bell()
    }

    /// The caller is awake, and will probably be back before long, so the VI is left unarmed
    /// unless others wait on it.
    pub(super) fn return_bell(&mut self, bell: &Bell) {
        let Some(link) = &mut self.link else { return };
        link.shm().into_iter().for_each(|pipe| pipe.return_bell(bell));
        if !self.sides.iter().all(Side::is_quiet) {
            return self.arm();
        }
        link.disarm();
        self.pace.is_armed = false;
        self.watch();
        self.poll();
    }

    /// Arms, but still counts the polls that will disarm.
    fn arm_for_now(&mut self) {
        let polls = self.pace.polls;
        self.arm();
        self.pace.polls = polls;
    }

    /// For a caller that is about to stop polling.
    pub(super) fn arm(&mut self) {
        self.pace.has_lazy_sends = false;
        match self.serve() {
            Served::Idle => {}
            Served::Worked => self.watch(),
            Served::Unfinished => {
                self.watch();
                self.owner.nic.device.mailbox.send(Task::Serve(self.handle));
            }
        }
    }

    /// Works until nothing is left and the pipe is armed.
    fn serve(&mut self) -> Served {
        self.pace.polls = 0;
        let (mut served, mut is_rechecking) = (Served::Idle, false);
        for _ in 0..ROUNDS {
            let Some(link) = &mut self.link else { return served };
            let worked = link.progress(&mut self.endpoint, true);
            let is_settled = match (worked && !link.batches(), is_rechecking && !worked) {
                (true, _) => false,
                (_, true) => true,
                _ => !link.arm(),
            };
            is_rechecking = !worked || link.batches();
            if worked || link.is_stalled() {
                served = Served::Worked;
            }
            self.digest();
            if is_settled {
                self.pace.is_armed = true;
                return served;
            }
        }
        Served::Unfinished
    }

    /// The progress thread's turn of work. Says whether there is more to do at once.
    fn cover(&mut self) -> bool {
        let one_sided =
            |vi: &Self| vi.link.as_ref().filter(|link| link.batches()).map(|link| link.one_sided());
        let before = one_sided(self);
        let served = self.serve();
        // Only shared memory can be armed for one-sided work alone.
        if one_sided(self) != before {
            self.pace.passive_ticks = PASSIVE_TICKS;
        }
        served == Served::Unfinished
    }

    fn is_polled(&self) -> bool {
        self.pace.polls >= BUSY && !self.pace.is_armed && self.link.is_some()
    }

    /// The pipe has an event, or has work left. Says whether there is more to do at once.
    pub(super) fn on_event(&mut self, from_poller: bool) -> bool {
        if from_poller {
            self.link.iter_mut().for_each(|link| link.on_event());
            self.linger.iter_mut().for_each(|linger| linger.on_event());
        }
        if !self.is_polled() {
            return self.cover();
        }
        // If the callers had missed it, they may have stopped polling.
        let worked =
            self.link.as_mut().is_some_and(|link| link.progress(&mut self.endpoint, false));
        self.link.iter_mut().filter(|_| worked).for_each(|link| link.disarm());
        self.digest();
        self.watch();
        false
    }

    /// A visit at a tick. Says whether there is more to do at once.
    pub(super) fn on_tick(&mut self) -> bool {
        let is_polled = self.is_polled();
        let pace = &mut self.pace;
        pace.passive_ticks = pace.passive_ticks.saturating_sub(1);
        pace.polls = 0;
        if is_polled {
            self.link.iter_mut().for_each(|link| link.disarm());
            // Inline polls do not flush, and a lazy send may just have missed the peer's arming.
            self.link.iter_mut().filter_map(|link| link.shm()).for_each(Pipe::flush);
            return false;
        }
        if std::mem::take(&mut pace.has_lazy_sends) {
            pace.next_eager_sends = (pace.next_eager_sends * 4).clamp(64, 1 << 20);
            pace.eager_sends = pace.next_eager_sends;
        }
        let is_unfinished = self.cover();
        self.pace.is_watched = std::mem::take(&mut self.pace.was_used);
        is_unfinished
    }

    /// Does what depends on time, and says when that is next needed.
    pub(super) fn handle_timeout(&mut self, now: Instant) -> Deadline {
        let mut next = self.link.as_mut().and_then(|link| link.handle_timeout(&self.endpoint, now));
        if next.is_some_and(|at| at <= now) {
            self.arm();
        }
        if self.flush_at.take_if(|at| now >= *at).is_some() {
            self.endpoint.flush(WorkQueue::Recv);
        }
        self.linger.take_if(|linger| linger.advance());
        self.advance_disconnect();
        self.seek_new_pipe();
        self.prune_pins();
        self.digest();
        if self.linger.is_some() || self.closing.is_some() {
            next = Some(now);
        }
        earliest(next, self.flush_at)
    }

    fn prune_pins(&mut self) {
        if self.endpoint.pins.len() > MAX_PINS {
            let is_needed = |region| self.link.as_ref().is_some_and(|link| link.relies_on(region));
            for region in
                self.endpoint.pins.handles().into_iter().filter(|&region| !is_needed(region))
            {
                self.endpoint.pins.release(region);
            }
        }
    }
}

#[derive(PartialEq, Eq)]
enum Served {
    Idle,
    Worked,
    Unfinished,
}
