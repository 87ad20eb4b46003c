//! Handles: numbers that name objects, and are never issued twice.

use std::fmt;
use std::sync::atomic::{AtomicU64, Ordering};

const INDEX_BITS: u32 = 22;

/// How many objects of one kind a process can hold.
pub(crate) const SLOTS: usize = 1 << INDEX_BITS;

/// The name of an object: a slot's index below a serial number that all kinds share. So a handle
/// that is stale, of another kind, made up or inherited through a fork matches no live object.
///
/// Safe code cannot make one up, and the safe API gives none away. That is why the provider's
/// functions are safe: they reach only objects that their caller has made through them.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Handle(pub(crate) u64);

impl Handle {
    /// No object.
    pub const NULL: Self = Self(0);

    /// # Safety
    /// The number names no object of the safe API, whose memory a call could free under its owner.
    #[inline]
    pub unsafe fn from_raw(number: u64) -> Self {
        Self(number)
    }

    /// The number.
    #[inline]
    pub fn into_raw(self) -> u64 {
        self.0
    }

    /// The top bit is set, which tells a handle from any small number or pointer.
    pub(crate) fn issue(index: usize) -> Self {
        static SERIAL: AtomicU64 = AtomicU64::new(1);
        Self(1 << 63 | SERIAL.fetch_add(1, Ordering::Relaxed) << INDEX_BITS | index as u64)
    }

    #[inline]
    pub(crate) fn index(self) -> usize {
        self.0 as usize % SLOTS
    }

    #[inline]
    pub(crate) fn is_null(self) -> bool {
        self == Self::NULL
    }

    /// Whether a number has the form of a handle.
    pub(crate) fn is_one(number: u64) -> bool {
        number >> 63 == 1
    }
}

impl fmt::Display for Handle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.0 << 1 >> (INDEX_BITS + 1))
    }
}

impl fmt::Debug for Handle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "#{self}")
    }
}
