//! The mutex and the atomics. The loom models supply their own version of this module.

pub(crate) use std::sync::atomic::{AtomicPtr, AtomicU64, Ordering, fence};

use std::time::{Duration, Instant};

use super::{caller, fork};

pub(crate) type Guard<'a, T> = parking_lot::MutexGuard<'a, T>;

/// A mutex that also works in a forked child.
#[derive(Debug, Default)]
pub(crate) struct Lock<T>(parking_lot::Mutex<T>);

impl<T> Lock<T> {
    pub(crate) fn new(value: T) -> Self {
        Self(parking_lot::Mutex::new(value))
    }

    #[inline]
    pub(crate) fn lock(&self) -> Guard<'_, T> {
        self.0.try_lock().unwrap_or_else(|| self.lock_contended())
    }

    #[inline]
    pub(crate) fn try_lock(&self) -> Option<Guard<'_, T>> {
        self.0.try_lock()
    }

    /// Like `lock`, but gives up after about that long.
    pub(crate) fn lock_within(&self, patience: Duration) -> Option<Guard<'_, T>> {
        if !fork::is_child() {
            return self.0.try_lock_for(patience);
        }
        self.lock_without_parking(Some(Instant::now() + patience))
    }

    #[cold]
    fn lock_contended(&self) -> Guard<'_, T> {
        if !fork::is_child() {
            return self.0.lock();
        }
        self.lock_without_parking(None).expect("there is no deadline")
    }

    /// For a forked child. parking_lot's global table may be locked by, or list, threads that did not
    /// survive the fork.
    fn lock_without_parking(&self, deadline: Option<Instant>) -> Option<Guard<'_, T>> {
        let mut tries = 0;
        loop {
            let guard = self.0.try_lock();
            if guard.is_some() || deadline.is_some_and(|deadline| Instant::now() >= deadline) {
                return guard;
            }
            back_off(&mut tries);
        }
    }
}

/// Lets time pass before another try: the more tries there have been, the more.
pub(crate) fn back_off(tries: &mut u32) {
    *tries = tries.saturating_add(1);
    match tries {
        ..64 => std::hint::spin_loop(),
        64..128 => std::thread::yield_now(),
        _ => caller::sleep(Duration::from_micros(50)),
    }
}
