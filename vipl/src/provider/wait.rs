//! How calls wait: they spin briefly, yield to others, and only then arm and sleep. `policy::spin`
//! decides when.

use std::cell::Cell;
use std::os::fd::{AsFd, AsRawFd};
use std::sync::Arc;
use std::task::{Poll, Waker};
use std::time::{Duration, Instant};

use super::nic::Nic;
use super::object::Object;
use super::policy::spin::{Spin, Turn, reads_clock};
use super::process::Blocked;
use super::vi::{Vi, with_vi};
use crate::os::caller::Caller;
use crate::os::futex::Parker;
use crate::os::park::{Deadline, Wakeups};
use crate::transport::{Sleeper, WaitSource};
use crate::via::error::{Error, ErrorKind, Result};
use crate::via::handle::Handle;

thread_local! {
    static SPIN: Cell<Spin> = const { Cell::new(Spin::NEW) };
    static TURN: Cell<Turn> = const { Cell::new(Turn::NEW) };
}

/// Calls `look` until it finds something, or it is better to sleep.
#[inline]
pub(super) fn spin<T>(timeout: Option<Duration>, mut look: impl FnMut() -> Option<T>) -> Option<T> {
    let found = look();
    if found.is_some() || timeout == Some(Duration::ZERO) {
        return found;
    }
    let (started, mut policy) = (Instant::now(), SPIN.get());
    for round in 0.. {
        if let found @ Some(_) = (0..policy.looks_per_round()).find_map(|_| look()) {
            return found;
        }
        let before = Instant::now();
        let goes_on = policy.should_yield(round, before - started) && {
            std::thread::yield_now();
            policy.on_yield(before.elapsed())
        };
        SPIN.set(policy);
        if !goes_on {
            break;
        }
    }
    look()
}

/// Follows a poll, and now and then lets other threads run.
#[inline]
pub(super) fn yield_if_due(empty_polls: u32) {
    if reads_clock(empty_polls) {
        check_turn(empty_polls);
    }
}

fn check_turn(empty_polls: u32) {
    let mut turn = TURN.get();
    if turn.should_yield(empty_polls, Instant::now()) {
        std::thread::yield_now();
        turn = Turn::starting(Instant::now());
    }
    TURN.set(turn);
}

pub(super) fn timed_out(what: &str) -> Error {
    Error::new(ErrorKind::Timeout, format!("timed out waiting for {what}"))
}

/// A blocked caller's share of a VI's reference count.
struct Reference {
    vi: Handle,
    nic: Arc<Nic>,
    key: usize,
    /// `Vi::epoch` when this was taken.
    epoch: u64,
}

impl Reference {
    /// A caller that has already been woken takes none. So after a disconnect has woken the callers,
    /// none of them can make a destroy fail.
    fn take(vi: Handle, waker: &Waker) -> Option<Self> {
        let (nic, key) = Nic::of::<Vi>(vi).ok()?;
        let mut tables = nic.tables().ok()?;
        let epoch = Vi::find(vi).filter(|vi| vi.completions.has_sleeper(waker))?.epoch;
        tables.vis[key].refs.blocked.push(Caller::current());
        drop(tables);
        let _ = nic.context.device.mailbox.check_fds();
        Some(Self { vi, nic, key, epoch })
    }
}

impl Drop for Reference {
    fn drop(&mut self) {
        let mut woken = Wakeups::default();
        let (Ok(mut tables), Some(vi)) = (self.nic.tables(), Vi::find(self.vi)) else { return };
        let refs = &mut tables.vis[self.key].refs;
        let holders = if vi.epoch == self.epoch { &mut refs.blocked } else { &mut refs.woken };
        // It has gone already, if a signal handler on this thread has disconnected the VI.
        if let Some(index) = holders.iter().position(|caller| caller.is_current()) {
            holders.swap_remove(index);
        }
        if vi.epoch != self.epoch {
            tables.releases.release(&mut woken);
        }
    }
}

/// Sleeps until `poll` is ready, holding a reference on the VI. `None` means that the deadline passed.
pub(super) fn block_on_vi<T>(
    handle: Handle,
    deadline: Deadline,
    mut poll: impl FnMut(&mut Vi, &Waker) -> Poll<T>,
) -> Result<Option<T>> {
    let (_blocked, parker) = (Blocked::new(), Arc::<Parker>::default());
    let (waker, mut reference, mut source) = (Waker::from(parker.clone()), None::<Reference>, None);
    loop {
        let left = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
        let is_last = left == Some(Duration::ZERO);
        let (polled, epoch) = with_vi(handle, |vi| {
            // So that the work below does not wake this very thread.
            vi.completions.forget_sleeper(&waker);
            if let Some(source) = source.take() {
                vi.take_back(&source, |_| false);
            }
            let polled = poll(vi, &waker);
            match polled {
                Poll::Pending if is_last => vi.completions.forget_sleeper(&waker),
                Poll::Pending => {
                    source = vi.lend(Sleeper { parker: &parker, has_several_pipes: false })
                }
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
        sleep(&parker, source.iter(), left);
    }
}

/// `sources` are one word, or any number of sockets.
pub(super) fn sleep<'a>(
    parker: &Parker,
    sources: impl Iterator<Item = &'a WaitSource>,
    limit: Option<Duration>,
) {
    let mut sources = sources.peekable();
    match sources.peek() {
        None => parker.sleep(None, limit),
        Some(WaitSource::Word(word)) => parker.sleep(Some(word.futex()), limit),
        Some(WaitSource::Socket(..)) => {
            let sockets = sources.filter_map(|source| match source {
                WaitSource::Socket(socket, events) => Some((socket.as_fd().as_raw_fd(), *events)),
                WaitSource::Word(_) => None,
            });
            parker.poll(sockets, limit)
        }
    }
}
