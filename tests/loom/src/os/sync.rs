//! The lock and the atomics.

pub(crate) use loom::sync::MutexGuard as Guard;
pub(crate) use loom::sync::atomic::{AtomicPtr, AtomicU64, Ordering, fence};

pub(crate) struct Lock<T>(loom::sync::Mutex<T>);

impl<T> Lock<T> {
    pub(crate) fn new(value: T) -> Self {
        Self(loom::sync::Mutex::new(value))
    }

    pub(crate) fn lock(&self) -> Guard<'_, T> {
        self.0.lock().unwrap()
    }

    pub(crate) fn lock_within(&self, _: std::time::Duration) -> Option<Guard<'_, T>> {
        self.try_lock()
    }

    pub(crate) fn try_lock(&self) -> Option<Guard<'_, T>> {
        self.0.try_lock().ok()
    }
}

pub(crate) fn back_off(_tries: &mut u32) {
    loom::thread::yield_now();
}
