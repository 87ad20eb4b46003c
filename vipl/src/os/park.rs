//! Sleeping until a `Waker` is called. Blocking calls, notify threads and futures all wait this way.

use std::sync::Arc;
use std::task::{Poll, Waker};
use std::time::{Duration, Instant};

use super::futex::Parker;
use super::unwind::contain;

/// When to give up. `None` is never.
pub(crate) type Deadline = Option<Instant>;

pub(crate) fn deadline_after(timeout: Option<Duration>) -> Deadline {
    Instant::now().checked_add(timeout?)
}

pub(crate) fn earliest(a: Deadline, b: Deadline) -> Deadline {
    match (a, b) {
        (Some(a), Some(b)) => Some(a.min(b)),
        _ => a.or(b),
    }
}

/// Calls `poll` until it is ready, asleep in between. `None` means that the deadline passed.
pub(crate) fn block_until<T>(
    deadline: Deadline,
    mut poll: impl FnMut(&Waker) -> Poll<T>,
) -> Option<T> {
    let parker = Arc::<Parker>::default();
    let waker = Waker::from(parker.clone());
    loop {
        if let Poll::Ready(value) = poll(&waker) {
            return Some(value);
        }
        match deadline {
            None => parker.sleep(None, None),
            Some(at) => parker.sleep(None, Some(at.checked_duration_since(Instant::now())?)),
        }
    }
}

pub(crate) fn block_on<T>(poll: impl FnMut(&Waker) -> Poll<T>) -> T {
    block_until(None, poll).expect("there is no deadline")
}

/// Those who wait for one condition. It lives under the lock that guards the condition.
#[derive(Debug, Default)]
pub(crate) struct Sleepers(Vec<(Waker, Wait)>);

/// How a sleeper waits for the items of a queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Wait {
    /// Every item wakes the sleeper. Tasks wait like this, since a woken task may never be polled again.
    Shared,
    /// The sleeper is sure to look once it is woken, so each item wakes only one sleeper of this kind.
    Exclusive,
}

impl Sleepers {
    pub(crate) fn add(&mut self, waker: &Waker) {
        self.add_as(waker, Wait::Shared);
    }

    pub(crate) fn add_as(&mut self, waker: &Waker, wait: Wait) {
        if !self.has(waker) {
            self.0.push((waker.clone(), wait));
        }
    }

    pub(crate) fn remove(&mut self, waker: &Waker) {
        self.0.retain(|(known, _)| !known.will_wake(waker));
    }

    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(crate) fn len(&self) -> usize {
        self.0.len()
    }

    pub(crate) fn has(&self, waker: &Waker) -> bool {
        self.0.iter().any(|(known, _)| known.will_wake(waker))
    }

    /// Moves everybody to `woken`, to be woken once the lock is released.
    #[inline]
    pub(crate) fn release(&mut self, woken: &mut PendingWakers) {
        if !self.0.is_empty() {
            self.release_for(usize::MAX, woken);
        }
    }

    /// Like `release`, but of the exclusive sleepers it moves one for each item, the oldest first.
    pub(crate) fn release_for(&mut self, mut items: usize, woken: &mut PendingWakers) {
        let concerned = self.0.extract_if(.., |(_, wait)| match wait {
            Wait::Shared => true,
            Wait::Exclusive if items == 0 => false,
            Wait::Exclusive => {
                items -= 1;
                true
            }
        });
        woken.0.extend(concerned.map(|(waker, _)| waker));
    }
}

/// Wakers that are called on drop. A waker is foreign code, so it never runs under a lock,
/// and its panic keeps nobody else from being woken.
#[derive(Debug, Default)]
pub(crate) struct PendingWakers(Vec<Waker>);

impl PendingWakers {
    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

impl Drop for PendingWakers {
    fn drop(&mut self) {
        for waker in self.0.drain(..) {
            contain(|| waker.wake());
        }
    }
}
