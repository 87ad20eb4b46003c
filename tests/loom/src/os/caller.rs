//! The part of a thread's record that the biased lock uses.

use super::sync::AtomicU64;

#[derive(Default)]
pub(crate) struct Caller {
    pub(crate) entered: [AtomicU64; 2],
}

impl Caller {
    pub(crate) fn current() -> &'static Self {
        loom::thread_local!(static OWN: &'static Caller = Box::leak(Box::default()));
        OWN.with(|own| *own)
    }

    pub(crate) fn is_current(&self) -> bool {
        std::ptr::eq(self, Self::current())
    }
}
