//! The buffers of a descriptor, with the region that each is in.

use crate::os::span::{Cursor, Span};
use crate::via::region::MemHandle;

#[derive(Debug, Default)]
pub(super) struct Buffers {
    pub(super) cursor: Cursor,
    pub(super) regions: Vec<MemHandle>,
}

impl Buffers {
    #[inline]
    pub(super) fn clear(&mut self) {
        self.cursor.clear();
        self.regions.clear();
    }

    #[inline(always)]
    pub(super) fn push(&mut self, region: MemHandle, span: Span) {
        if span.len != 0 {
            self.cursor.push(span);
            self.regions.push(region);
        }
    }

    /// Makes it a list of memory of the library's own.
    pub(super) fn set_private(&mut self, span: Span) {
        self.clear();
        self.cursor.push(span);
    }
}
