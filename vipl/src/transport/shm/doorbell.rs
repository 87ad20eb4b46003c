//! Decides when the peer must be woken.
//!
//! A sleeper arms and then looks for work. A peer makes work and then looks for an armed bit. With
//! a full fence between the two steps on each side, at least one of them sees the other.

use std::sync::Arc;

use crate::os::mapping::{Lines, Mapping};
use crate::os::sync::Ordering::{Relaxed, SeqCst};
use crate::os::sync::{AtomicU64, fence};

pub(crate) const INPUT: u8 = 1;
pub(crate) const ROOM: u8 = 2;
pub(crate) const ONE_SIDED: u8 = 4;
/// A caller sleeps on the word itself, and is woken in place of the progress thread.
pub(crate) const CALLER: u8 = 8;

pub(crate) struct Doorbell {
    ours: Lines,
    theirs: Lines,
}

impl Doorbell {
    /// Takes the offsets of the two sides' words.
    pub(crate) fn new(memory: &Arc<Mapping>, ours: usize, theirs: usize) -> Self {
        Self { ours: Lines::new(memory, ours, 1), theirs: Lines::new(memory, theirs, 1) }
    }

    #[inline(always)]
    pub(crate) fn theirs(&self) -> &AtomicU64 {
        self.theirs.word(0)
    }

    /// The caller must look for work once more before it sleeps.
    pub(crate) fn arm(&self, reasons: u8) {
        self.ours.word(0).swap(reasons.into(), Relaxed);
        fence(SeqCst);
    }

    /// Has the next ring go to a caller, and gives the value to sleep on. `None` if it has rung.
    pub(crate) fn add_caller(&self) -> Option<u32> {
        let add = |word: u64| {
            if word & u64::from(INPUT) == 0 { None } else { Some(word | u64::from(CALLER)) }
        };
        let before = self.ours.word(0).fetch_update(Relaxed, Relaxed, add).ok()?;
        Some(before as u32 | u32::from(CALLER))
    }

    /// Call this after making work. Once for each time that the peer armed, it gives the peer's bits.
    #[inline(always)]
    pub(crate) fn must_ring(&self, reasons: u8) -> Option<u8> {
        fence(SeqCst);
        if !self.is_armed(reasons) {
            return None;
        }
        let bits = self.theirs().swap(0, Relaxed) as u8;
        if bits == 0 { None } else { Some(bits) }
    }

    /// Without a fence before it, this may be out of date.
    #[inline(always)]
    pub(crate) fn is_armed(&self, reasons: u8) -> bool {
        self.theirs().load(Relaxed) & u64::from(reasons) != 0
    }
}
