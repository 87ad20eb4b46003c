//! Stretches the patience of connection set-up on a crowded machine.
//!
//! A process that waits for a processor looks like one that is stopped. Treating it so makes more
//! work for everyone, and so more such processes. Ranks start together, so our own machine's load is
//! the best sign that we have of the peer's.

use super::tuning::{CROWD, MOST_STRETCH};
use crate::os::procfs::threads_per_processor;

/// The factor for now, from 1 up.
pub(super) fn stretch() -> u32 {
    (1 + threads_per_processor() / CROWD).min(MOST_STRETCH)
}
