//! Keeps secrets out of freed memory and dead stack frames, which a checkpoint would also save.

use std::mem::MaybeUninit;
use std::ops::{Deref, DerefMut};

/// Its value stays in one place however the box is moved, and is overwritten with zeros when the box
/// is dropped. What the value owns elsewhere on the heap is not.
pub(crate) struct Wiped<T>(Box<MaybeUninit<T>>);

impl<T> Wiped<T> {
    pub(crate) fn new(value: T) -> Self {
        Self(Box::new(MaybeUninit::new(value)))
    }
}

impl<T> Deref for Wiped<T> {
    type Target = T;

    fn deref(&self) -> &T {
        // SAFETY: the value is there from `new` until `drop`.
        unsafe { self.0.assume_init_ref() }
    }
}

impl<T> DerefMut for Wiped<T> {
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: the value is there from `new` until `drop`.
        unsafe { self.0.assume_init_mut() }
    }
}

impl<T> Drop for Wiped<T> {
    fn drop(&mut self) {
        // SAFETY: the value is dropped once, and a `MaybeUninit` may then hold any bytes.
        unsafe {
            self.0.assume_init_drop();
            libc::explicit_bzero(self.0.as_mut_ptr().cast(), size_of::<T>());
        }
    }
}

/// Runs `work`, and then overwrites the `DEPTH` bytes of stack where it has left its temporaries.
pub(crate) fn wiping_stack<const DEPTH: usize, T>(work: impl FnOnce() -> T) -> T {
    #[inline(never)]
    fn run<T>(work: impl FnOnce() -> T) -> T {
        work()
    }

    #[inline(never)]
    fn wipe<const DEPTH: usize>() {
        std::hint::black_box(&mut [0_u8; DEPTH]);
    }

    let result = run(work);
    wipe::<DEPTH>();
    result
}
