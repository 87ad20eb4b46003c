//! The names of attempts, requests and sockets.

use std::sync::atomic::{AtomicU64, Ordering};

/// Also its owner's token at the poller. Ids rise, and never have a handle's form.
pub(crate) type Id = u64;

pub(crate) fn new_id() -> Id {
    static NEXT: AtomicU64 = AtomicU64::new(1);
    NEXT.fetch_add(1, Ordering::Relaxed)
}
