//! How calls wait: they spin briefly, yield to others, and only then arm and sleep. `policy::spin`
//! decides when.

use std::cell::Cell;
use std::sync::Arc;
use std::task::{Poll, Waker};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags};

use super::nic::Nic;
use super::object::Object;
use super::policy::spin::{Polling, Spin, reads_clock};
use super::process::Blocked;
use super::vi::{Vi, with_vi};
use crate::os::caller::Caller;
use crate::os::futex::Parker;
use crate::os::park::{Deadline, PendingWakers};
use crate::transport::{Sleeper, WaitSource};
use crate::via::error::{Error, ErrorKind, Result};
use crate::via::handle::Handle;

thread_local! {
    static SPIN: Cell<Spin> = const { Cell::new(Spin::NEW) };
    static POLLING: Cell<Option<Polling>> = const { Cell::new(None) };
}

/// Calls `look` until it finds something, or it is better to sleep. `look` also says how many polls
/// in a row have been in vain, which is 0 if it has moved any data.
#[inline]
pub(super) fn spin<T>(
    timeout: Option<Duration>,
    mut look: impl FnMut() -> Result<(Option<T>, u32)>,
) -> Result<Option<T>> {
    let (found, _) = look()?;
    if found.is_some() || timeout == Some(Duration::ZERO) || !with_policy(Spin::is_worth_trying) {
        return Ok(found);
    }
    // A long message takes longer than the spin, which has still paid if it has moved a part.
    let (started, mut has_moved_data) = (Instant::now(), false);
    for round in 0.. {
        for _ in 0..SPIN.get().looks_per_round() {
            let (found, empty_polls) = look()?;
            if found.is_some() {
                with_policy(Spin::on_paid);
                return Ok(found);
            }
            has_moved_data |= empty_polls == 0;
        }
        let spun = started.elapsed();
        if SPIN.get().has_spun_enough(round, spun) {
            with_policy(|spin| if has_moved_data { spin.on_paid() } else { spin.on_lost(spun) });
            break;
        }
        if !yield_core() {
            break;
        }
    }
    Ok(None)
}

fn with_policy<T>(change: impl FnOnce(&mut Spin) -> T) -> T {
    let mut spin = SPIN.get();
    let result = change(&mut spin);
    SPIN.set(spin);
    result
}

/// Lets other threads run, and says whether the core came back soon.
fn yield_core() -> bool {
    let before = Instant::now();
    std::thread::yield_now();
    with_policy(|spin| spin.on_yield(before.elapsed()))
}

/// Follows a poll, and now and then lets other threads run.
#[inline]
pub(super) fn yield_if_due(empty_polls: u32) {
    if reads_clock(empty_polls) {
        check_turn(empty_polls);
    }
}

fn check_turn(empty_polls: u32) {
    let now = Instant::now();
    let mut polling = POLLING.get().unwrap_or(Polling::starting(now));
    if with_policy(|spin| polling.should_yield(spin, empty_polls, now)) {
        if yield_core() {
            with_policy(Spin::on_paid);
        }
        polling = Polling::starting(Instant::now());
    }
    POLLING.set(Some(polling));
}

pub(super) fn timed_out(what: &str) -> Error {
    Error::new(ErrorKind::Timeout, format!("timed out waiting for {what}"))
}

/// A blocked caller's share of a VI's reference count.
struct Reference {
    vi: Handle,
    nic: Arc<Nic>,
    key: usize,
    /// `Vi::disconnects` when this was taken.
    disconnects: u64,
}

impl Reference {
    /// A caller that has already been woken takes none. So after a disconnect has woken the callers,
    /// none of them can make a destroy fail.
    fn take(vi: Handle, waker: &Waker) -> Option<Self> {
        let (nic, key) = Nic::of::<Vi>(vi).ok()?;
        let mut tables = nic.tables().ok()?;
        let disconnects = Vi::find(vi).filter(|vi| vi.completions.has_sleeper(waker))?.disconnects;
        tables.vis[key].refs.blocked.push(Caller::current());
        drop(tables);
        let _ = nic.context.device.mailbox.check_fds();
        Some(Self { vi, nic, key, disconnects })
    }
}

impl Drop for Reference {
    fn drop(&mut self) {
        let mut woken = PendingWakers::default();
        let (Ok(mut tables), Some(vi)) = (self.nic.tables(), Vi::find(self.vi)) else { return };
        let refs = &mut tables.vis[self.key].refs;
        let holders =
            if vi.disconnects == self.disconnects { &mut refs.blocked } else { &mut refs.woken };
        // It has gone already, if a signal handler on this thread has disconnected the VI.
        if let Some(index) = holders.iter().position(|caller| caller.is_current()) {
            holders.swap_remove(index);
        }
        if vi.disconnects != self.disconnects {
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
    let (_blocked, parker) = (Blocked::new(), Vi::lock(handle)?.take_parker());
    let (waker, mut reference, mut source) = (Waker::from(parker.clone()), None::<Reference>, None);
    loop {
        let left = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
        let is_last = left == Some(Duration::ZERO);
        let (polled, disconnects) = with_vi(handle, |vi| {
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
                Poll::Ready(_) => vi.keep_parker(&parker),
            }
            (polled, vi.disconnects)
        })?;
        match polled {
            Poll::Ready(value) => return Ok(Some(value)),
            Poll::Pending if is_last => return Ok(None),
            Poll::Pending => {}
        }
        // A disconnect waits for the references that it finds. A caller that sleeps on takes a new one.
        if reference.as_ref().is_none_or(|reference| reference.disconnects != disconnects) {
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
    let mut sockets = Vec::new();
    for source in sources {
        match source {
            WaitSource::Word(word) => return parker.sleep(Some(word.futex()), limit),
            WaitSource::Socket(socket, events) => {
                sockets.push(PollFd::new(socket, PollFlags::from_bits_retain(*events as u16)));
            }
        }
    }
    if sockets.is_empty() { parker.sleep(None, limit) } else { parker.poll(sockets, limit) }
}
