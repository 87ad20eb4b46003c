//! The names of attempts, requests and sockets.

use std::sync::atomic::{AtomicU64, Ordering};

/// An id is also its owner's token at the poller. Ids rise, and none can be mistaken for a VI's handle.
pub(crate) type Id = u64;

pub(crate) fn new_id() -> Id {
    static NEXT: AtomicU64 = AtomicU64::new(1);
    NEXT.fetch_add(1, Ordering::Relaxed)
}
