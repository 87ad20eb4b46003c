//! A work queue: posted descriptors, which finish and leave in posting order.

use std::collections::VecDeque;

use super::descriptor::DescriptorAddress;
use super::status::{Operation, Status};

/// A posted descriptor. The descriptor's own links and `Status` are the program's to scribble on,
/// so all that the library relies on is here.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Posted {
    pub(crate) address: DescriptorAddress,
    /// The handle of the descriptor's own region, or `pins::TRUSTED`.
    pub(crate) region: u64,
    pub(crate) segments: u16,
    pub(crate) operation: Operation,
    /// Valid once it has finished.
    pub(crate) status: Status,
}

#[derive(Debug, Default)]
pub(crate) struct Queue {
    posted: VecDeque<Posted>,
    /// How many at the front have finished.
    finished: usize,
    /// How many have finished since `take_news`.
    news: usize,
}

impl Queue {
    #[inline]
    pub(crate) fn len(&self) -> usize {
        self.posted.len()
    }

    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.posted.is_empty()
    }

    #[inline]
    pub(crate) fn unfinished(&self) -> usize {
        self.posted.len() - self.finished
    }

    #[inline]
    pub(crate) fn has_finished(&self) -> bool {
        self.finished != 0
    }

    #[inline]
    pub(crate) fn push(&mut self, posted: Posted) {
        self.posted.push_back(posted);
    }

    /// The unfinished descriptor that has `index` unfinished ones before it.
    #[inline]
    pub(crate) fn waiting(&self, index: usize) -> Option<Posted> {
        self.posted.get(self.finished + index).copied()
    }

    /// Finishes the oldest unfinished descriptor.
    #[inline]
    pub(crate) fn finish(&mut self, status: Status) {
        self.posted[self.finished].status = status;
        self.finished += 1;
        self.news += 1;
    }

    /// Dequeues the head, if it has finished.
    #[inline]
    pub(crate) fn pop(&mut self) -> Option<Posted> {
        self.finished = self.finished.checked_sub(1)?;
        self.posted.pop_front()
    }

    #[inline]
    pub(crate) fn has_news(&self) -> bool {
        self.news != 0
    }

    #[inline]
    pub(crate) fn take_news(&mut self) -> usize {
        std::mem::take(&mut self.news)
    }
}
