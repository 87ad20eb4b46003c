//! A sleep that a `Waker` can end, and so can another process or a socket.

use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};
use std::sync::{Arc, OnceLock};
use std::task::Wake;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;
use rustix::thread::futex::{self, ClockId, Flags, Timespec, Wait, WaitFlags, WaitPtr, WaitvFlags};

use super::caller::Caller;
use super::event_fd::EventFd;
use super::read_clock;

/// Waiting on two words needs Linux 5.16, and a sandbox may forbid it.
static IS_REFUSED: AtomicBool = AtomicBool::new(false);

/// A call in a signal handler sleeps no longer at a time. The call that it interrupted may be the one
/// that the peer wakes, and then nobody would wake this one.
const SLEEP_IN_HANDLER: Duration = Duration::from_millis(1);

pub(crate) fn can_sleep_on_shared_word() -> bool {
    cfg!(target_endian = "little") && !IS_REFUSED.load(Relaxed)
}

/// Wakes whoever sleeps on a word in shared memory.
pub(crate) fn wake_shared(word: &AtomicU64) {
    // SAFETY: the half is aligned, and the kernel only uses its address.
    let half = unsafe { AtomicU32::from_ptr(word.as_ptr().cast()) };
    let _ = futex::wake(half, Flags::empty(), i32::MAX as u32);
}

/// Where one thread sleeps.
#[derive(Debug, Default)]
pub(crate) struct Parker {
    state: AtomicU32,
    /// Raised to end a sleep on sockets.
    event: OnceLock<Option<EventFd>>,
}

const EMPTY: u32 = 0;
/// From a wake to the end of the next sleep.
const NOTIFIED: u32 = 1;
const POLLING: u32 = 2;

impl Wake for Parker {
    fn wake(self: Arc<Self>) {
        self.unpark();
    }
}

impl Parker {
    pub(crate) fn unpark(&self) {
        match (self.state.swap(NOTIFIED, AcqRel), self.event.get()) {
            (EMPTY, _) => _ = futex::wake(&self.state, Flags::PRIVATE, 1),
            (POLLING, Some(Some(event))) => event.raise(),
            _ => {}
        }
    }

    /// Sleeps until woken, or for `limit`, or while `shared` has its value. It may end early.
    pub(crate) fn sleep(&self, shared: Option<(&AtomicU64, u32)>, limit: Option<Duration>) {
        self.asleep(limit, |limit| match shared {
            Some((word, value)) => self.wait_on_both(word, value, limit),
            None => _ = futex::wait(&self.state, Flags::PRIVATE, EMPTY, limit.as_ref()),
        });
    }

    /// Whether `poll` may be used. That takes an fd, for as long as the parker lives.
    pub(crate) fn can_poll(&self) -> bool {
        self.event.get_or_init(|| EventFd::new().ok()).is_some()
    }

    /// Like `sleep`, but it also ends when one of those fds has one of its `poll` events.
    pub(crate) fn poll<'a>(&'a self, mut fds: Vec<PollFd<'a>>, limit: Option<Duration>) {
        let event = self.event.get().and_then(Option::as_ref).expect("it can poll");
        fds.insert(0, PollFd::new(event, PollFlags::IN));
        self.asleep(limit, |limit| {
            if self.state.compare_exchange(EMPTY, POLLING, AcqRel, Acquire).is_ok() {
                let _ = poll(&mut fds, limit.as_ref());
            }
        });
        if !fds[0].revents().is_empty() {
            event.lower();
        }
    }

    fn asleep(&self, mut limit: Option<Duration>, sleep: impl FnOnce(Option<Timespec>)) {
        Caller::current().while_asleep(|is_in_signal_handler| {
            if is_in_signal_handler {
                limit = Some(limit.map_or(SLEEP_IN_HANDLER, |limit| limit.min(SLEEP_IN_HANDLER)));
            }
            sleep(limit.map(timespec));
        });
        self.state.swap(EMPTY, AcqRel);
    }

    fn wait_on_both(&self, shared: &AtomicU64, value: u32, limit: Option<Timespec>) {
        let (mut ours, mut theirs) = (Wait::new(), Wait::new());
        ours.val = EMPTY.into();
        ours.uaddr = WaitPtr::new(self.state.as_ptr().cast());
        ours.flags = WaitFlags::SIZE_U32 | WaitFlags::PRIVATE;
        theirs.val = value.into();
        theirs.uaddr = WaitPtr::new(shared.as_ptr().cast());
        theirs.flags = WaitFlags::SIZE_U32;
        let until = limit.map(|limit| timespec(read_clock(libc::CLOCK_MONOTONIC)) + limit);
        match futex::waitv(&[ours, theirs], WaitvFlags::empty(), until.as_ref(), ClockId::Monotonic)
        {
            Ok(_) | Err(Errno::AGAIN | Errno::TIMEDOUT | Errno::INTR) => {}
            Err(_) => IS_REFUSED.store(true, Relaxed),
        }
    }
}

/// It is cut to over a century, so that adding it to the clock cannot overflow.
pub(super) fn timespec(time: Duration) -> Timespec {
    let seconds = time.as_secs().min(u32::MAX.into());
    Timespec { tv_sec: seconds as i64, tv_nsec: time.subsec_nanos().into() }
}
