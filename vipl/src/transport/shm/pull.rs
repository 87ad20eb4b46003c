//! One copy for a long send from a memory file: the reader pulls the payload through its own mapping
//! of that file.
//!
//! A pull stands in for the bulk bytes of one record. Either side can give up at any point, and the
//! rest of the payload then goes through the bulk ring as usual.

use std::time::{Duration, Instant};

use super::pull_slot::{Extent, Progress, PullSlot};
use super::ring::Corrupt;
use crate::os::park::Deadline;
use crate::os::span::{Cursor, Span};

/// The writer waits for a reader that makes no progress about as long as its own copy would take.
const LEAST_PATIENCE: Duration = Duration::from_micros(20);
const BYTES_PER_NANOSECOND: u64 = 4;

/// After each pull that is given up, four times as many payloads go through the ring, up to this many.
const MOST_SKIPPED: u32 = 256;

/// The pull that the writer is waiting for.
struct Pending {
    len: usize,
    /// How far the writer's cursor has been advanced.
    counted: usize,
    /// The reader's progress at the last look, and when the writer gives up unless that changes.
    pulled: usize,
    deadline: Instant,
    is_closed: bool,
}

impl Pending {
    fn deadline(len: usize, now: Instant) -> Instant {
        now + LEAST_PATIENCE + Duration::from_nanos(len as u64 / BYTES_PER_NANOSECOND)
    }

    fn note(&mut self, progress: Progress, now: Instant) {
        if progress.pulled() != self.pulled {
            (self.pulled, self.deadline) = (progress.pulled(), Self::deadline(self.len, now));
        }
    }
}

/// The writer's half.
pub(crate) struct PullSource {
    slot: PullSlot,
    pending: Option<Pending>,
    /// How many more payloads go through the ring, and how many the next failure costs.
    skips: u32,
    next_skips: u32,
}

impl PullSource {
    pub(crate) fn new(slot: PullSlot) -> Self {
        Self { slot, pending: None, skips: 0, next_skips: 1 }
    }

    /// Has the reader pull the payload of the record at that position, unless pulls have lately failed.
    pub(crate) fn start(&mut self, record: u64, payload: Extent) {
        if self.skips != 0 {
            self.skips -= 1;
            return;
        }
        self.slot.open(record, payload);
        let (len, deadline) = (payload.len, Pending::deadline(payload.len, Instant::now()));
        self.pending = Some(Pending { len, counted: 0, pulled: 0, deadline, is_closed: false });
    }

    #[inline]
    pub(crate) fn is_pending(&self) -> bool {
        self.pending.is_some()
    }

    pub(crate) fn is_complete(&self) -> bool {
        let Some(pull) = &self.pending else { return false };
        pull.len == if pull.is_closed { pull.pulled } else { self.slot.progress().pulled() }
    }

    /// Advances `from` past what has been pulled. Once the pull is no longer pending, the rest of
    /// `from` must go through the ring.
    pub(crate) fn poll(&mut self, from: &mut Cursor) -> Result<(), Corrupt> {
        if let Some(pull) = &mut self.pending
            && !pull.is_closed
        {
            let (progress, now) = (self.slot.progress(), Instant::now());
            pull.note(progress, now);
            if pull.pulled >= pull.len || progress.is_declined() || now >= pull.deadline {
                self.close();
            }
        }
        let Some(pull) = &mut self.pending else { return Ok(()) };
        let count = pull.pulled.checked_sub(pull.counted).ok_or(Corrupt)?;
        if count > from.remaining() {
            return Err(Corrupt);
        }
        from.advance(count);
        pull.counted = pull.pulled;
        if pull.is_closed {
            self.pending = None;
            if from.remaining() == 0 {
                self.next_skips = self.next_skips.div_ceil(2);
            } else {
                self.skips = self.next_skips;
                self.next_skips = (self.next_skips * 4).min(MOST_SKIPPED);
            }
        }
        Ok(())
    }

    /// Nothing that the reader copies from now on counts. The next `poll` ends the pull.
    pub(crate) fn close(&mut self) {
        if let Some(pull) = &mut self.pending
            && !pull.is_closed
        {
            (pull.pulled, pull.is_closed) = (self.slot.close().pulled(), true);
        }
    }

    /// When `poll` must be called at the latest.
    pub(crate) fn deadline(&mut self, now: Instant) -> Deadline {
        let pull = self.pending.as_mut()?;
        if pull.is_closed {
            return Some(now);
        }
        pull.note(self.slot.progress(), now);
        Some(pull.deadline)
    }
}

/// The reader's half.
pub(crate) struct Puller {
    slot: PullSlot,
    current: Option<(Extent, Progress)>,
}

impl Puller {
    pub(crate) fn new(slot: PullSlot) -> Self {
        Self { slot, current: None }
    }

    /// Bulk bytes follow the record at that position.
    pub(crate) fn start(&mut self, record: u64) {
        self.current = self.slot.find(record);
    }

    /// The writer's region that the next bytes come from. `None` if they come through the ring.
    #[inline]
    pub(crate) fn region(&self) -> Option<u32> {
        Some(self.current?.0.region)
    }

    /// Pulls at most `chunk` bytes, or ends the pull. `file` is our mapping of `region`, if we have one.
    ///
    /// # Safety
    /// `file` is readable. The rest of `into` is writable, and not empty.
    pub(crate) unsafe fn pull(&mut self, file: Option<Span>, into: &mut Cursor, chunk: usize) {
        let Some((payload, progress)) = self.current.take() else { return };
        let Some(whole) = file.and_then(|file| file.part(payload.offset, payload.len)) else {
            return self.slot.decline(progress);
        };
        let to = into.rest()[0].take(chunk);
        // SAFETY: as the caller promises.
        let count = unsafe { to.copy_from(whole.skip(progress.pulled())) };
        let Some(progress) = self.slot.confirm(progress, count) else {
            // The writer's program may have reused the buffer, and what it wrote is not for ours to see.
            // SAFETY: as the caller promises.
            return unsafe { to.pointer().write_bytes(0, count) };
        };
        into.advance(count);
        if progress.pulled() < payload.len {
            self.current = Some((payload, progress));
        }
    }
}
