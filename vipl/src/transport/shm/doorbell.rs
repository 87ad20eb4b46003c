//! Decides when the peer must be woken.
//!
//! A sleeper arms and then looks for work. A peer makes work and then looks for an armed bit. With
//! a full fence between the two steps on each side, at least one of them sees the other.

use crate::os::mapping::Mapping;
use crate::os::sync::Ordering::{Relaxed, SeqCst};
use crate::os::sync::fence;

pub(crate) const INPUT: u64 = 1;
pub(crate) const ROOM: u64 = 2;
pub(crate) const ONE_SIDED: u64 = 4;

/// The offsets of the two sides' words.
#[derive(Clone, Copy)]
pub(crate) struct Doorbell {
    pub(crate) ours: usize,
    pub(crate) theirs: usize,
}

impl Doorbell {
    /// The caller must look for work once more before it sleeps.
    pub(crate) fn arm(self, memory: &Mapping, reasons: u64) {
        memory.word(self.ours).swap(reasons, Relaxed);
        fence(SeqCst);
    }

    /// Call this after making work. It is true once for each time that the peer armed.
    #[inline(always)]
    pub(crate) fn must_ring(self, memory: &Mapping, reasons: u64) -> bool {
        fence(SeqCst);
        self.is_armed(memory, reasons) && memory.word(self.theirs).swap(0, Relaxed) != 0
    }

    /// Without a fence before it, this may be out of date.
    #[inline(always)]
    pub(crate) fn is_armed(self, memory: &Mapping, reasons: u64) -> bool {
        memory.word(self.theirs).load(Relaxed) & reasons != 0
    }
}
