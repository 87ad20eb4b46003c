//! Shares the process's free file descriptors among handshakes.
//!
//! A handshake needs more fds than the connection that it makes. If thousands started at
//! once, none could finish. So one of each kind may always run, and further ones only while there
//! are fds to spare. The rest wait here, oldest first.

use std::collections::BTreeSet;
use std::io;
use std::sync::Arc;
use std::time::Instant;

use super::id::Id;
use super::tuning::{FD_STALL, SPARE_FDS};
use crate::os::poller::Poller;
use crate::os::socket::is_out_of_fds;

/// What an fd is for. Those nearer the end of a handshake come first.
#[derive(Clone, Copy, Debug)]
pub(super) enum Purpose {
    PassedFd,
    BindingAccept,
    Handoff,
    PortAccept,
    Connect,
    RequestBinding,
}

const PURPOSES: usize = Purpose::RequestBinding as usize + 1;

/// Counts as a handshake under way, for as long as it lives.
pub(super) struct Permit {
    _count: Arc<()>,
}

pub(super) struct FdBudget {
    poller: Arc<Poller>,
    /// For each purpose, an `Arc` that every live `Permit` shares.
    permits: [Arc<()>; PURPOSES],
    waiting: [BTreeSet<Id>; PURPOSES],
    last_opened: Instant,
    /// Whether there are other attempts, which may give fds back.
    has_other_attempts: bool,
}

impl FdBudget {
    pub(super) fn new(poller: Arc<Poller>, now: Instant) -> Self {
        Self {
            poller,
            permits: Default::default(),
            waiting: Default::default(),
            last_opened: now,
            has_other_attempts: false,
        }
    }

    pub(super) fn set_attempts(&mut self, count: usize) {
        self.has_other_attempts = count > 1;
    }

    /// Runs `open` if the budget allows it. After `None`, `asker` is advanced when it is worth
    /// another try.
    pub(super) fn open<T>(
        &mut self,
        purpose: Purpose,
        asker: Id,
        now: Instant,
        open: impl FnOnce() -> io::Result<T>,
    ) -> io::Result<Option<(T, Permit)>> {
        let index = purpose as usize;
        if !self.is_in_use(index) || self.has_spare() {
            match open() {
                Ok(opened) => {
                    self.last_opened = now;
                    return Ok(Some((opened, Permit { _count: self.permits[index].clone() })));
                }
                Err(error) if is_out_of_fds(&error) && self.may_recover(now) => {}
                Err(error) => return Err(error),
            }
        }
        self.waiting[index].insert(asker);
        Ok(None)
    }

    /// Whether fds are plentiful, so that taking one cannot keep a handshake from finishing.
    pub(super) fn has_spare(&self) -> bool {
        self.poller.can_open(SPARE_FDS)
    }

    /// Whether a lack of fds may pass by itself.
    pub(super) fn may_recover(&self, now: Instant) -> bool {
        self.has_other_attempts && now < self.last_opened + FD_STALL
    }

    fn is_in_use(&self, index: usize) -> bool {
        Arc::strong_count(&self.permits[index]) > 1
    }

    /// The next waiter whose try would now succeed, or fail for good.
    pub(super) fn pop_ready(&mut self, now: Instant) -> Option<Id> {
        for index in 0..PURPOSES {
            if !self.waiting[index].is_empty() && self.is_worth_a_try(index, now) {
                return self.waiting[index].pop_first();
            }
        }
        None
    }

    fn is_worth_a_try(&self, index: usize, now: Instant) -> bool {
        if self.is_in_use(index) {
            self.has_spare()
        } else {
            self.poller.can_open(1) || !self.may_recover(now)
        }
    }

    pub(super) fn waiters(&self) -> usize {
        self.waiting.iter().map(BTreeSet::len).sum()
    }

    pub(super) fn is_waiting(&self, id: Id) -> bool {
        self.waiting.iter().any(|waiting| waiting.contains(&id))
    }

    pub(super) fn forget(&mut self, id: Id) {
        for waiting in &mut self.waiting {
            waiting.remove(&id);
        }
    }
}
