//! A work queue: posted descriptors, which finish and leave in posting order.

use std::io;

use super::descriptor::DescriptorAddress;
use super::status::{Operation, Status};
use crate::os::heap;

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

/// A ring that grows. Each position counts from the first descriptor ever posted.
#[derive(Debug, Default)]
pub(crate) struct Queue {
    /// Its length is 0 or a power of two.
    ring: Box<[Posted]>,
    head: usize,
    /// Those before this have finished, and those before `published` have been counted by `take_completions`.
    finished: usize,
    published: usize,
    tail: usize,
}

impl Queue {
    #[inline]
    pub(crate) fn len(&self) -> usize {
        self.tail - self.head
    }

    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.tail == self.head
    }

    #[inline]
    pub(crate) fn unfinished(&self) -> usize {
        self.tail - self.finished
    }

    #[inline]
    pub(crate) fn has_finished(&self) -> bool {
        self.finished != self.head
    }

    #[inline]
    fn place(&self, position: usize) -> usize {
        position & self.ring.len().wrapping_sub(1)
    }

    /// Whether a push would need no more memory.
    #[inline(always)]
    pub(crate) fn has_room(&self) -> bool {
        self.len() < self.ring.len()
    }

    #[inline(always)]
    pub(crate) fn make_room(&mut self) -> io::Result<()> {
        if self.has_room() { Ok(()) } else { self.grow() }
    }

    #[inline(always)]
    pub(crate) fn push_in_room(&mut self, posted: Posted) {
        debug_assert!(self.has_room());
        self.ring[self.place(self.tail)] = posted;
        self.tail += 1;
    }

    #[inline(always)]
    pub(crate) fn push_finished(&mut self, posted: Posted) {
        debug_assert!(self.unfinished() == 0);
        self.push_in_room(posted);
        self.finished = self.tail;
    }

    /// Doubles the ring by repeating it, so each position still finds its descriptor.
    #[cold]
    fn grow(&mut self) -> io::Result<()> {
        let (address, operation, status) = (DescriptorAddress(0), Operation::Send, Status(0));
        let filler = Posted { address, region: 0, segments: 0, operation, status };
        let half = if self.ring.is_empty() { &[filler; 2] } else { &*self.ring };
        let mut ring = heap::with_capacity(2 * half.len())?;
        ring.extend_from_slice(half);
        ring.extend_from_slice(half);
        self.ring = ring.into();
        Ok(())
    }

    /// The unfinished descriptor that has `index` unfinished ones before it.
    #[inline(always)]
    pub(crate) fn waiting(&self, index: usize) -> Option<&Posted> {
        self.ring.get(self.place(self.finished + index)).filter(|_| index < self.unfinished())
    }

    /// Finishes the oldest unfinished descriptor.
    #[inline]
    pub(crate) fn finish(&mut self, status: Status) {
        debug_assert!(self.unfinished() != 0);
        self.ring[self.place(self.finished)].status = status;
        self.finished += 1;
    }

    /// Whether a descriptor that has succeeded is still to be dequeued.
    pub(crate) fn holds_success(&self) -> bool {
        (self.head..self.finished).any(|position| self.ring[self.place(position)].status.is_ok())
    }

    /// Dequeues the head, if it has finished.
    #[inline(always)]
    pub(crate) fn pop(&mut self) -> Option<&Posted> {
        let head = self.ring.get(self.place(self.head)).filter(|_| self.has_finished())?;
        self.head += 1;
        Some(head)
    }

    /// How many have finished since the last call.
    #[inline]
    pub(crate) fn take_completions(&mut self) -> usize {
        self.finished - std::mem::replace(&mut self.published, self.finished)
    }
}
