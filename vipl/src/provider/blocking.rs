//! How calls wait: spin briefly, give way to others, and only then arm and sleep.

use std::cell::Cell;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::task::{Poll, Waker};
use std::time::{Duration, Instant};

use super::nic::{Object, Owner, PROCESS};
use super::vi::{Vi, with_vi};
use crate::os::futex::Parker;
use crate::os::park::{Deadline, Wakeups};
use crate::transport::shm::Bell;
use crate::via::error::{Error, ErrorKind, Result};
use crate::via::handle::Handle;

/// About what a sleep and a wake-up through the progress thread cost.
const SPIN: Duration = Duration::from_micros(60);

/// A yield that takes longer than this has let another thread run.
const SHARED: Duration = Duration::from_micros(2);

/// One that takes longer than this has met a thread that does not give way in turn.
const HOGGED: Duration = Duration::from_micros(800);

/// How long a thread polls in vain before it yields, and how often it looks at the clock for that.
const LONGEST_TURN: Duration = Duration::from_micros(200);
const POLLS_PER_CLOCK: u32 = 32;

thread_local! {
    /// When this thread last gave way or began to poll in vain, and when it last read the clock.
    static TURN: Cell<Option<(Instant, Instant)>> = const { Cell::new(None) };
    /// The last yield let another thread run, so spinning would only keep that one waiting.
    static CROWDED: Cell<bool> = const { Cell::new(false) };
    /// How many more waits go without yielding, and how many the next hog costs.
    static PENALTY: Cell<(u32, u32)> = const { Cell::new((0, 1)) };
}

/// Calls `look` until it finds something, or it is better to sleep.
#[inline]
pub(super) fn spin<T>(timeout: Option<Duration>, mut look: impl FnMut() -> Option<T>) -> Option<T> {
    let found = look();
    if found.is_some() || timeout == Some(Duration::ZERO) {
        return found;
    }
    let (started, (penalty, next_penalty)) = (Instant::now(), PENALTY.get());
    PENALTY.set((penalty.saturating_sub(1), next_penalty));
    for round in 0u32.. {
        for _ in 0..if CROWDED.get() { 1 } else { 32 } {
            if let Some(found) = look() {
                return Some(found);
            }
        }
        let before = Instant::now();
        // When others run in between, the time is theirs and not wasted.
        let has_had_enough = if CROWDED.get() { round >= 8 } else { before - started > SPIN };
        if penalty != 0 || has_had_enough {
            break;
        }
        std::thread::yield_now();
        let took = before.elapsed();
        CROWDED.set(took > SHARED);
        if took > HOGGED {
            PENALTY.set((next_penalty, (next_penalty * 4).min(1024)));
            break;
        }
        PENALTY.set((0, (next_penalty - 1).max(1)));
    }
    look()
}

/// Programs spin on Done with more threads than there are cores. Now and then, let the others run.
#[inline]
pub(super) fn give_way(empty_polls: u32) {
    if empty_polls % POLLS_PER_CLOCK == POLLS_PER_CLOCK - 1 {
        give_way_if_due(empty_polls);
    }
}

/// A count alone would let slow polls, as of a socket, keep the core for far longer.
fn give_way_if_due(empty_polls: u32) {
    let now = Instant::now();
    // A long gap means that the thread has other work between its polls.
    let turn =
        TURN.get().filter(|&(_, last)| empty_polls > POLLS_PER_CLOCK && now - last < LONGEST_TURN);
    let began = turn.map_or(now, |(began, _)| began);
    if is_time_to_give_way(empty_polls) || now - began > LONGEST_TURN {
        std::thread::yield_now();
        let now = Instant::now();
        TURN.set(Some((now, now)));
    } else {
        TURN.set(Some((began, now)));
    }
}

#[inline]
pub(super) fn is_time_to_give_way(empty_polls: u32) -> bool {
    empty_polls % 2048 == 2047
}

pub(super) fn timed_out(what: &str) -> Error {
    Error::new(ErrorKind::Timeout, format!("timed out waiting for {what}"))
}

/// Counts a call that is asleep, which stands in the way of a suspend.
pub(super) struct Blocked(());

impl Blocked {
    pub(super) fn new() -> Self {
        PROCESS.get().blocked.fetch_add(1, SeqCst);
        Self(())
    }
}

impl Drop for Blocked {
    fn drop(&mut self) {
        PROCESS.get().blocked.fetch_sub(1, SeqCst);
    }
}

/// A blocked caller's share of a VI's reference count.
struct Reference {
    vi: Handle,
    owner: Owner,
    /// How many disconnects the VI had finished when this was taken.
    epoch: u64,
}

impl Reference {
    /// Only a caller that is still to be woken takes one, so none appears on a VI that is drained.
    fn take(handle: Handle, waker: &Waker) -> Option<Self> {
        let owner = Vi::owner_of(handle).ok()?;
        let mut tables = owner.nic.tables().ok()?;
        let epoch = Vi::lock(handle).ok().filter(|vi| vi.has_sleeper(waker))?.epoch;
        tables.vis[owner.key].blocked += 1;
        drop(tables);
        Some(Self { vi: handle, owner, epoch })
    }
}

impl Drop for Reference {
    fn drop(&mut self) {
        let mut woken = Wakeups::default();
        let (Ok(mut tables), Ok(vi)) = (self.owner.nic.tables(), Vi::lock(self.vi)) else { return };
        if vi.epoch == self.epoch {
            tables.vis[self.owner.key].blocked -= 1;
        } else {
            tables.vis[self.owner.key].woken -= 1;
            tables.releases.release(&mut woken);
        }
    }
}

/// Sleeps until `poll` is ready, holding a count on the VI. `None` means that the deadline passed.
pub(super) fn block_on_vi<T>(
    handle: Handle,
    deadline: Deadline,
    mut poll: impl FnMut(&mut Vi, &Waker) -> Poll<T>,
) -> Result<Option<T>> {
    let (_blocked, parker) = (Blocked::new(), Arc::<Parker>::default());
    let (waker, mut reference, mut bell) = (Waker::from(parker.clone()), None::<Reference>, None);
    loop {
        let left = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
        let is_last = left == Some(Duration::ZERO);
        let (polled, epoch) = with_vi(handle, |vi| {
            // Whatever we find ourselves needs no wake-up.
            vi.forget_sleeper(&waker);
            bell.take().inspect(|bell| vi.return_bell(bell));
            let polled = poll(vi, &waker);
            match polled {
                Poll::Pending if is_last => vi.forget_sleeper(&waker),
                Poll::Pending => bell = vi.lend_bell(),
                Poll::Ready(_) => {}
            }
            (polled, vi.epoch)
        })?;
        match polled {
            Poll::Ready(value) => return Ok(Some(value)),
            Poll::Pending if is_last => return Ok(None),
            Poll::Pending => {}
        }
        if reference.as_ref().is_none_or(|reference| reference.epoch != epoch) {
            drop(reference.take());
            reference = Reference::take(handle, &waker);
        }
        parker.sleep(bell.as_ref().map(Bell::word), left);
    }
}
