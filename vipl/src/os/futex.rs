//! A sleep that either a `Waker` or another process can end.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};
use std::task::Wake;
use std::time::Duration;

use nix::time::{ClockId, clock_gettime};

use super::caller::Caller;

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

/// Where one thread sleeps. The word is 1 from a wake to the end of the next sleep.
#[derive(Debug, Default)]
pub(crate) struct Parker(AtomicU32);

impl Wake for Parker {
    fn wake(self: Arc<Self>) {
        self.unpark();
    }
}

impl Parker {
    pub(crate) fn unpark(&self) {
        if self.0.swap(1, Release) == 0 {
            let wake = libc::FUTEX_WAKE | libc::FUTEX_PRIVATE_FLAG;
            // SAFETY: the kernel only uses the address.
            unsafe { libc::syscall(libc::SYS_futex, &self.0, wake, 1) };
        }
    }

    /// Sleeps until woken, or for `limit`, or while `shared` has its value. It may end early.
    pub(crate) fn sleep(&self, shared: Option<(&AtomicU64, u32)>, limit: Option<Duration>) {
        Caller::current().while_asleep(|is_in_signal_handler| {
            // The peer may be waking the interrupted call, in place of the progress thread.
            let most = is_in_signal_handler.then_some(Duration::from_millis(1));
            self.wait(shared, limit.into_iter().chain(most).min());
        });
    }

    fn wait(&self, shared: Option<(&AtomicU64, u32)>, limit: Option<Duration>) {
        let from = |start: Duration| {
            let time = start + limit?.min(Duration::from_secs(u32::MAX.into()));
            Some(libc::timespec {
                tv_sec: time.as_secs() as _,
                tv_nsec: time.subsec_nanos().into(),
            })
        };
        if let Some((word, value)) = shared {
            const SIZE_32: u64 = 2;
            // Each is a `futex_waitv`: the value, the address and the flags.
            let words = [
                [0, self.0.as_ptr() as u64, SIZE_32 | libc::FUTEX_PRIVATE_FLAG as u64],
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
                libc::syscall(libc::SYS_futex, &self.0, wait, 0, from(Duration::ZERO).as_ref())
            };
        }
        self.0.swap(0, Acquire);
    }
}
