//! The real `Span`, and a `Cursor` that copies whole words to and from the modelled memory.

use std::sync::Arc;

use super::mapping::Mapping;
pub(crate) use crate::span::Span;

pub(crate) struct Cursor {
    memory: Arc<Mapping>,
    pub(crate) words: Vec<u64>,
    next: usize,
}

impl Cursor {
    pub(crate) fn new(memory: &Arc<Mapping>, words: Vec<u64>) -> Self {
        Self { memory: memory.clone(), words, next: 0 }
    }

    pub(crate) fn remaining(&self) -> usize {
        8 * (self.words.len() - self.next)
    }

    pub(crate) unsafe fn gather(&mut self, to: Span) -> usize {
        let to = to.take(self.remaining());
        self.memory.write(to, &self.words[self.next..][..to.len / 8]);
        self.next += to.len / 8;
        to.len
    }

    pub(crate) unsafe fn gather_past_cache(&mut self, to: Span) -> usize {
        // SAFETY: as the caller promises.
        unsafe { self.gather(to) }
    }

    pub(crate) unsafe fn scatter(&mut self, from: Span) -> usize {
        let from = from.take(self.remaining());
        self.words[self.next..][..from.len / 8].copy_from_slice(&self.memory.read(from));
        self.next += from.len / 8;
        from.len
    }
}
