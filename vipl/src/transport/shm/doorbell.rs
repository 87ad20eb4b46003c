//! Decides when the peer must be woken.
//!
//! A sleeper arms and then looks for work. A peer makes work and then looks for an armed bit. With
//! a full fence between the two steps on each side, at least one of them sees the other.

use crate::os::mapping::Mapping;
use crate::os::sync::Ordering::{Relaxed, SeqCst};
use crate::os::sync::fence;

pub(crate) const INPUT: u8 = 1;
pub(crate) const ROOM: u8 = 2;
pub(crate) const ONE_SIDED: u8 = 4;
/// A caller sleeps on the word itself, and is woken in place of the progress thread.
pub(crate) const CALLER: u8 = 8;

/// The offsets of the two sides' words.
#[derive(Clone, Copy)]
pub(crate) struct Doorbell {
    pub(crate) ours: usize,
    pub(crate) theirs: usize,
}

impl Doorbell {
    /// The caller must look for work once more before it sleeps.
    pub(crate) fn arm(self, memory: &Mapping, reasons: u8) {
        memory.word(self.ours).swap(reasons.into(), Relaxed);
        fence(SeqCst);
    }

    /// Has the next ring go to a caller, and gives the value to sleep on. `None` if it has rung.
    pub(crate) fn add_caller(self, memory: &Mapping) -> Option<u32> {
        let add = |word: u64| (word & u64::from(INPUT) != 0).then_some(word | u64::from(CALLER));
        memory
            .word(self.ours)
            .fetch_update(Relaxed, Relaxed, add)
            .ok()
            .and_then(add)
            .map(|word| word as u32)
    }

    /// Call this after making work. Once for each time that the peer armed, it gives the peer's bits.
    #[inline(always)]
    pub(crate) fn must_ring(self, memory: &Mapping, reasons: u8) -> Option<u8> {
        fence(SeqCst);
        let take = || memory.word(self.theirs).swap(0, Relaxed) as u8;
        self.is_armed(memory, reasons).then(take).filter(|&bits| bits != 0)
    }

    /// Without a fence before it, this may be out of date.
    #[inline(always)]
    pub(crate) fn is_armed(self, memory: &Mapping, reasons: u8) -> bool {
        memory.word(self.theirs).load(Relaxed) & u64::from(reasons) != 0
    }
}
