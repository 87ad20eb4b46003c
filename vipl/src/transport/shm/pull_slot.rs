//! The shared words by which a reader pulls a payload straight from the writer's memory file.
//!
//! The reader copies a chunk first, and only then confirms it with a compare-and-swap. The writer may
//! close the slot at any moment, which makes every later confirmation fail. So both sides agree on
//! how many bytes were pulled, and the writer never has to wait for the reader.

use std::sync::Arc;

use crate::os::mapping::Mapping;
use crate::os::sync::AtomicU64;
use crate::os::sync::Ordering::{Acquire, Relaxed, Release};

/// The state word is 0 while the slot is closed. Otherwise its high half names the payload's record,
/// and its low half counts the bytes that have been confirmed.
const OPEN: u64 = 1 << 63;
const DECLINED: u64 = 1 << 31;

/// One writer's slot, as either side sees it.
pub(crate) struct PullSlot {
    pub(crate) memory: Arc<Mapping>,
    pub(crate) offset: usize,
}

/// Where a payload lies in the file of one of the writer's regions.
#[derive(Clone, Copy)]
pub(crate) struct Extent {
    pub(crate) region: u32,
    pub(crate) offset: usize,
    pub(crate) len: usize,
}

/// How far the reader has come.
#[derive(Clone, Copy)]
pub(crate) struct Progress(u64);

impl Progress {
    fn none(record: u64) -> Self {
        Self(OPEN | record << 32)
    }

    pub(crate) fn pulled(self) -> usize {
        (self.0 & (DECLINED - 1)) as usize
    }

    /// Whether the reader wants the rest through the ring.
    pub(crate) fn is_declined(self) -> bool {
        self.0 & DECLINED != 0
    }
}

impl PullSlot {
    fn word(&self, index: usize) -> &AtomicU64 {
        self.memory.word(self.offset + 8 * index)
    }

    /// For the writer, before it commits the record at that position. The slot is closed.
    pub(crate) fn open(&self, record: u64, payload: Extent) {
        self.word(1).store((payload.len as u64) << 32 | u64::from(payload.region), Relaxed);
        self.word(2).store(payload.offset as u64, Relaxed);
        self.word(0).store(Progress::none(record).0, Release);
    }

    /// For the writer.
    pub(crate) fn progress(&self) -> Progress {
        Progress(self.word(0).load(Acquire))
    }

    /// For the writer. It gives the final progress, and the payload may then be overwritten.
    pub(crate) fn close(&self) -> Progress {
        // Pairs with the release in `confirm`.
        Progress(self.word(0).swap(0, Acquire))
    }

    /// For the reader: the payload of the record at that position, if it is to be pulled. Should the
    /// slot be reused meanwhile, this gives a wrong extent, but no confirmation then succeeds.
    pub(crate) fn find(&self, record: u64) -> Option<(Extent, Progress)> {
        let progress = Progress::none(record);
        if self.word(0).load(Acquire) != progress.0 {
            return None;
        }
        let (name, offset) = (self.word(1).load(Relaxed), self.word(2).load(Relaxed) as usize);
        Some((Extent { region: name as u32, offset, len: (name >> 32) as usize }, progress))
    }

    /// For the reader, once it has copied `count` more bytes. `None` if those must be discarded.
    pub(crate) fn confirm(&self, before: Progress, count: usize) -> Option<Progress> {
        let after = before.0.wrapping_add(count as u64);
        self.word(0).compare_exchange(before.0, after, Release, Relaxed).ok()?;
        Some(Progress(after))
    }

    /// For the reader, if it cannot pull the rest.
    pub(crate) fn decline(&self, before: Progress) {
        let _ = self.word(0).compare_exchange(before.0, before.0 | DECLINED, Release, Relaxed);
    }
}
