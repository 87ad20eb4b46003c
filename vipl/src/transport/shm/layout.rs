//! What lies where in a connection's memory file. Side 0 accepted, and side 1 requested.

use super::grant_table::{GRANT_SIZE, GRANT_SLOTS};
use super::ring::Layout;

/// Processors fetch cache lines in pairs, so words that change independently are this far apart.
const APART: usize = 128;
const WORDS_PER_SIDE: usize = 16;

const GRANTS: usize = 4096;

const RECORDS: usize = 8192;
const RECORDS_LEN: usize = 16 << 10;

/// Aligned for every page size, so that the bulk rings can be given back whole.
const BULK: usize = 64 << 10;
pub(super) const BULK_LEN: usize = 1 << 20;

pub(super) const FILE_LEN: usize = BULK + 2 * BULK_LEN;

const _: () = assert!(2 * WORDS_PER_SIDE * APART <= GRANTS);
const _: () = assert!(GRANTS + 2 * GRANT_SLOTS * GRANT_SIZE <= RECORDS);
const _: () = assert!(RECORDS + 2 * RECORDS_LEN <= BULK);

#[derive(Clone, Copy, Debug)]
pub(crate) enum Side {
    Acceptor = 0,
    Requester = 1,
}

impl Side {
    #[inline]
    pub(super) fn peer(self) -> Self {
        match self {
            Self::Acceptor => Self::Requester,
            Self::Requester => Self::Acceptor,
        }
    }

    #[inline]
    fn word(self, index: usize) -> usize {
        (self as usize * WORDS_PER_SIDE + index) * APART
    }

    /// The rings that this side writes.
    pub(super) fn rings(self) -> Layout {
        Layout {
            records: RECORDS + self as usize * RECORDS_LEN,
            lines: RECORDS_LEN as u64 / 64,
            lines_read: self.word(0),
            bulk: BULK + self as usize * BULK_LEN,
            bulk_len: BULK_LEN as u64,
            bulk_written: self.word(1),
            bulk_read: self.word(2),
        }
    }

    /// The word that this side arms.
    pub(super) fn doorbell(self) -> usize {
        self.word(3)
    }

    /// How many of the peer's requests have taken effect on this side.
    #[inline]
    pub(super) fn landed(self) -> usize {
        self.word(4)
    }

    /// Names the peer's region that this side is touching, or is 0. The words of `tally` follow it.
    #[inline]
    pub(super) fn mark(self) -> usize {
        self.word(5)
    }

    /// Where this side has mapped the file.
    pub(super) fn mapped_at(self) -> usize {
        self.word(6)
    }

    /// The address of this side's landmark: see `os::cross_memory`.
    pub(super) fn landmark(self) -> usize {
        self.mapped_at() + 8
    }

    /// Where this side tests that a kernel copy reaches the peer.
    pub(super) fn copy_test(self) -> usize {
        self.word(7)
    }

    /// The three words by which the peer pulls a payload of this side's.
    pub(super) fn pull_slot(self) -> usize {
        self.word(8)
    }

    /// The first of the grants that this side publishes.
    pub(super) fn grants(self) -> usize {
        GRANTS + self as usize * GRANT_SLOTS * GRANT_SIZE
    }
}
