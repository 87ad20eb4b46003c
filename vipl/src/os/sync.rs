//! The mutex and the atomics. The loom models supply their own version of this module.

pub(crate) use std::sync::atomic::{AtomicPtr, AtomicU64, Ordering, fence};

use std::sync::{Mutex, PoisonError, TryLockError};

use super::caller;

pub(crate) type Guard<'a, T> = std::sync::MutexGuard<'a, T>;

/// A mutex that is never poisoned. It is a bare futex, which matters twice: there is no global table
/// for a fork to leave locked, and a waiter never yields, which would cost the progress thread the
/// scheduler's leave to preempt a spinning caller.
#[derive(Debug, Default)]
pub(crate) struct Lock<T>(Mutex<T>);

impl<T> Lock<T> {
    pub(crate) fn new(value: T) -> Self {
        Self(Mutex::new(value))
    }

    #[inline]
    pub(crate) fn lock(&self) -> Guard<'_, T> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    #[inline]
    pub(crate) fn try_lock(&self) -> Option<Guard<'_, T>> {
        match self.0.try_lock() {
            Ok(guard) => Some(guard),
            Err(TryLockError::Poisoned(poisoned)) => Some(poisoned.into_inner()),
            Err(TryLockError::WouldBlock) => None,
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
