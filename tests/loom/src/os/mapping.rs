//! Shared memory at address 0, in which loom reports any two copies that race.

use std::sync::Arc;

use loom::cell::Cell;

use super::span::Span;
use super::sync::{AtomicU64, Ordering::Relaxed};

pub(crate) struct Mapping {
    atomics: Vec<AtomicU64>,
    plain: Vec<Cell<u64>>,
}

// SAFETY: loom runs one thread at a time, and fails the model if a cell's uses are not ordered.
unsafe impl Sync for Mapping {}

impl Mapping {
    pub(crate) fn new(len: usize) -> Arc<Self> {
        Arc::new(Self {
            atomics: (0..len / 8).map(|_| AtomicU64::new(0)).collect(),
            plain: (0..len / 8).map(|_| Cell::new(0)).collect(),
        })
    }

    pub(crate) fn span(&self) -> Span {
        Span::new(0, 8 * self.plain.len())
    }

    pub(crate) fn word(&self, offset: usize) -> &AtomicU64 {
        &self.atomics[offset / 8]
    }

    /// Payload that starts a line is also what `word` finds there later.
    pub(crate) fn write(&self, to: Span, words: &[u64]) {
        assert_eq!(to.len, 8 * words.len());
        for (at, &word) in (to.address..).step_by(8).zip(words) {
            self.plain[at / 8].set(word);
            if at % 64 == 0 {
                self.word(at).store(word, Relaxed);
            }
        }
    }

    pub(crate) fn read(&self, from: Span) -> Vec<u64> {
        self.plain[from.address / 8..][..from.len / 8].iter().map(Cell::get).collect()
    }
}

pub(crate) const LINE: usize = 64;

pub(crate) struct Lines {
    memory: Arc<Mapping>,
    offset: usize,
    count: u64,
}

impl Lines {
    pub(crate) fn new(memory: &Arc<Mapping>, offset: usize, count: u64) -> Self {
        Self { memory: memory.clone(), offset, count }
    }

    pub(crate) fn address(&self, position: u64) -> usize {
        self.offset + (position % self.count) as usize * LINE
    }

    pub(crate) fn word(&self, position: u64) -> &AtomicU64 {
        self.memory.word(self.address(position))
    }
}

pub(crate) fn prefetch(_address: usize) {}

pub(crate) fn prefetch_for_write(_address: usize) {}
