//! Registered memory, and who owns it at each moment.

pub(crate) mod allocation;
pub(crate) mod buffer;
pub(crate) mod pool;
pub(crate) mod ptag;
pub(crate) mod region;
pub(crate) mod remote_address;
pub(crate) mod remote_region;

use std::ops::{Bound, Range, RangeBounds};

/// Where a range starts and ends in something of that length. It may lie outside.
pub(crate) fn bounds(range: impl RangeBounds<usize>, len: usize) -> Range<usize> {
    let start = match range.start_bound() {
        Bound::Included(&start) => start,
        Bound::Excluded(before) => before.saturating_add(1),
        Bound::Unbounded => 0,
    };
    let end = match range.end_bound() {
        Bound::Included(last) => last.saturating_add(1),
        Bound::Excluded(&end) => end,
        Bound::Unbounded => len,
    };
    start..end
}
