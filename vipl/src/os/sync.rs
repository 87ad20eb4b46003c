//! The mutex and the atomics. The loom models supply their own version of this module.

pub(crate) use std::sync::atomic::{AtomicPtr, AtomicU64, Ordering, fence};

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

    #[cold]
    fn lock_contended(&self) -> Guard<'_, T> {
        // parking_lot's global table may be locked by, or list, threads that did not survive a
        // fork, so a child never parks there.
        if !fork::is_child() {
            return self.0.lock();
        }
        let mut tries = 0;
        loop {
            if let Some(guard) = self.0.try_lock() {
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
        _ => caller::sleep(std::time::Duration::from_micros(50)),
    }
}
