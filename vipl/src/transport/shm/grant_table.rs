//! The shared words by which a target grants direct access, and takes it back.
//!
//! The initiator sets its mark and then reads the grant. The target clears the grant and then reads
//! the mark. With a full fence between the two steps on each side, either the initiator finds no
//! grant, or the target finds it at work and waits for the mark to change.

use std::sync::Arc;

use crate::os::mapping::Mapping;
use crate::os::span::Span;
use crate::os::sync::Ordering::{Acquire, Relaxed, Release, SeqCst};
use crate::os::sync::{AtomicU64, fence};

/// One target's grants and its initiator's mark, as either of them sees them.
#[derive(Clone)]
pub(crate) struct GrantTable {
    pub(crate) memory: Arc<Mapping>,
    /// The offsets of the first grant and of the mark.
    pub(crate) grants: usize,
    pub(crate) mark: usize,
}

pub(crate) const GRANT_SLOTS: usize = 64;
/// A grant is three words: its rights and its region's handle, its address, and its length.
pub(crate) const GRANT_SIZE: usize = 32;

#[inline]
pub(crate) fn slot_of(region: u32) -> usize {
    region as usize % GRANT_SLOTS
}

/// One copy: a count of copies in the high half, and the region's handle in the low.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Mark(u64);

impl Mark {
    #[inline(always)]
    pub(crate) fn new(count: u32, region: u32) -> Self {
        Self(u64::from(count) << 32 | u64::from(region))
    }

    #[inline(always)]
    pub(crate) fn region(self) -> u32 {
        self.0 as u32
    }
}

impl GrantTable {
    #[inline(always)]
    fn grant(&self, region: u32, word: usize) -> &AtomicU64 {
        self.memory.word(self.grants + slot_of(region) * GRANT_SIZE + 8 * word)
    }

    /// For the target. The region's slot is free.
    pub(crate) fn publish(&self, region: u32, rights: u8, span: Span) {
        // These pair with the acquires in `begin_copy`.
        self.grant(region, 1).store(span.address as u64, Release);
        self.grant(region, 2).store(span.len as u64, Release);
        self.grant(region, 0).store(u64::from(rights) << 32 | u64::from(region), Release);
    }

    /// For the target. It gives the copy that may still touch the region.
    pub(crate) fn revoke(&self, region: u32) -> Option<Mark> {
        self.grant(region, 0).store(0, Relaxed);
        fence(SeqCst);
        // Pairs with the releases in `begin_copy` and `end_copy`.
        let mark = Mark(self.memory.word(self.mark).load(Acquire));
        if mark.region() == region { Some(mark) } else { None }
    }

    /// For the target. Once this is false, all of that copy has happened.
    pub(crate) fn is_copying(&self, mark: Mark) -> bool {
        self.memory.word(self.mark).load(Acquire) == mark.0
    }

    /// For the initiator: where the region starts, for a prefetch. Nothing is checked.
    #[inline(always)]
    pub(crate) fn start_hint(&self, region: u32) -> usize {
        self.grant(region, 1).load(Relaxed) as usize
    }

    /// For the initiator. It gives the whole region, if that is granted with those rights. Either
    /// way, `end_copy` must follow.
    #[inline(always)]
    pub(crate) fn begin_copy(&self, mark: Mark, rights: u8) -> Option<Span> {
        self.memory.word(self.mark).store(mark.0, Release);
        fence(SeqCst);
        let word = |index| self.grant(mark.region(), index).load(Acquire);
        let name = word(0);
        let span = Span::new(word(1) as usize, word(2) as usize);
        let is_granted = name as u32 == mark.region() && (name >> 32) as u8 & rights == rights;
        // The slot may have been reused between the loads.
        let is_sound = word(0) == name && span.address.checked_add(span.len).is_some();
        if is_granted && is_sound { Some(span) } else { None }
    }

    #[inline(always)]
    pub(crate) fn end_copy(&self) {
        self.memory.word(self.mark).store(0, Release);
    }
}
