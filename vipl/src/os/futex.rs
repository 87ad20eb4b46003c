//! A sleep that a `Waker` can end, and so can another process or a socket.

use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};
use std::sync::{Arc, OnceLock};
use std::task::Wake;
use std::time::Duration;

use nix::sys::eventfd::{EfdFlags, EventFd};
use nix::time::{ClockId, clock_gettime};

use super::caller::{Caller, uncancelled};
use super::fork::Fd;

/// Waiting on two words needs Linux 5.16, and a sandbox may forbid it.
static IS_REFUSED: AtomicBool = AtomicBool::new(false);

pub(crate) fn can_sleep_on_shared_word() -> bool {
    cfg!(target_endian = "little") && !IS_REFUSED.load(Relaxed)
}

/// Wakes whoever sleeps on a word in shared memory.
pub(crate) fn wake_shared(word: &AtomicU64) {
    // SAFETY: the kernel only uses the address.
    unsafe { libc::syscall(libc::SYS_futex, word, libc::FUTEX_WAKE, i32::MAX) };
}

/// Where one thread sleeps.
#[derive(Debug, Default)]
pub(crate) struct Parker {
    state: AtomicU32,
    /// It ends a sleep on sockets.
    event: OnceLock<Option<Fd>>,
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
            (EMPTY, _) => {
                let wake = libc::FUTEX_WAKE | libc::FUTEX_PRIVATE_FLAG;
                // SAFETY: the kernel only uses the address.
                unsafe { libc::syscall(libc::SYS_futex, &self.state, wake, 1) };
            }
            (POLLING, Some(Some(event))) => {
                event.check();
                let _ = uncancelled(|| nix::unistd::write(event, &1u64.to_ne_bytes()));
            }
            _ => {}
        }
    }

    /// Sleeps until woken, or for `limit`, or while `shared` has its value. It may end early.
    pub(crate) fn sleep(&self, shared: Option<(&AtomicU64, u32)>, limit: Option<Duration>) {
        self.asleep(limit, |limit| self.wait(shared, limit));
    }

    /// Whether `poll` may be used. That takes a file descriptor, for as long as the parker lives.
    pub(crate) fn can_poll(&self) -> bool {
        let flags = EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK;
        self.event
            .get_or_init(|| Fd::open(|| EventFd::from_flags(flags).map(OwnedFd::from)).ok())
            .is_some()
    }

    /// Like `sleep`, but it also ends when one of those descriptors has one of its `poll` events.
    pub(crate) fn poll(&self, fds: impl Iterator<Item = (i32, i16)>, limit: Option<Duration>) {
        let event = self.event.get().and_then(Option::as_ref).expect("it can poll");
        let own = std::iter::once((event.as_raw_fd(), libc::POLLIN));
        let mut fds: Vec<_> =
            own.chain(fds).map(|(fd, events)| libc::pollfd { fd, events, revents: 0 }).collect();
        self.asleep(limit, |limit| {
            if self.state.compare_exchange(EMPTY, POLLING, AcqRel, Acquire).is_ok() {
                let mut limit = limit.map(|limit| timespec(Duration::ZERO, limit));
                // SAFETY: the kernel writes only the events and the time, which is null or valid.
                unsafe {
                    libc::syscall(
                        libc::SYS_ppoll,
                        fds.as_mut_ptr(),
                        fds.len(),
                        limit.as_mut(),
                        0,
                        0,
                    )
                };
            }
        });
        if fds[0].revents != 0 {
            event.check();
            let _ = uncancelled(|| nix::unistd::read(event, &mut [0; 8]));
        }
    }

    fn asleep(&self, limit: Option<Duration>, sleep: impl FnOnce(Option<Duration>)) {
        Caller::current().while_asleep(|is_in_signal_handler| {
            // The peer may be waking the interrupted call, in place of the progress thread.
            let most = is_in_signal_handler.then_some(Duration::from_millis(1));
            sleep(limit.into_iter().chain(most).min());
        });
        self.state.swap(EMPTY, AcqRel);
    }

    fn wait(&self, shared: Option<(&AtomicU64, u32)>, limit: Option<Duration>) {
        let from = |start: Duration| limit.map(|limit| timespec(start, limit));
        if let Some((word, value)) = shared {
            const SIZE_32: u64 = 2;
            // Each is a `futex_waitv`: the value, the address and the flags.
            let words = [
                [0, self.state.as_ptr() as u64, SIZE_32 | libc::FUTEX_PRIVATE_FLAG as u64],
                [value.into(), word.as_ptr() as u64, SIZE_32],
            ];
            let until =
                limit.and_then(|_| from(clock_gettime(ClockId::CLOCK_MONOTONIC).ok()?.into()));
            // SAFETY: the kernel only reads, and the time is null or valid.
            let woken = unsafe {
                libc::syscall(
                    libc::SYS_futex_waitv,
                    &words,
                    2,
                    0,
                    until.as_ref(),
                    libc::CLOCK_MONOTONIC,
                )
            };
            let is_usual = || {
                matches!(
                    nix::errno::Errno::last_raw(),
                    libc::EAGAIN | libc::ETIMEDOUT | libc::EINTR
                )
            };
            if woken < 0 && !is_usual() {
                IS_REFUSED.store(true, Relaxed);
            }
        } else {
            let wait = libc::FUTEX_WAIT | libc::FUTEX_PRIVATE_FLAG;
            // SAFETY: likewise.
            unsafe {
                libc::syscall(libc::SYS_futex, &self.state, wait, 0, from(Duration::ZERO).as_ref())
            };
        }
    }
}

fn timespec(start: Duration, limit: Duration) -> libc::timespec {
    let time = start + limit.min(Duration::from_secs(u32::MAX.into()));
    libc::timespec { tv_sec: time.as_secs() as _, tv_nsec: time.subsec_nanos().into() }
}
