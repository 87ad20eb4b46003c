//! An asymmetric pair of fences. The light one costs nothing, because the heavy one has the kernel run
//! a full fence on every running thread of this process.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, compiler_fence};
use std::time::Duration;

use rustix::thread::{MembarrierCommand, membarrier};

use crate::heuristic::Heuristic;

/// A heavy fence costs about as much as this many atomic operations on a large machine.
pub(crate) const STREAK: u32 = 4096;

static IS_REGISTERED: AtomicBool = AtomicBool::new(false);
static IS_FORBIDDEN: AtomicBool = AtomicBool::new(false);

/// The first call takes some milliseconds if the process already has several threads.
pub(crate) fn register() -> bool {
    let is_registered = membarrier(MembarrierCommand::RegisterPrivateExpedited).is_ok();
    IS_REGISTERED.store(is_registered, Relaxed);
    is_registered
}

pub(crate) fn forbid() {
    IS_FORBIDDEN.store(true, Relaxed);
}

/// Whether light fences may be used from now on.
pub(crate) fn is_available() -> bool {
    IS_REGISTERED.load(Relaxed) && !IS_FORBIDDEN.load(Relaxed) && Heuristic::BiasedLock.is_on()
}

#[inline(always)]
pub(crate) fn light() {
    compiler_fence(SeqCst);
}

#[cold]
pub(crate) fn heavy() {
    let run = || membarrier(MembarrierCommand::PrivateExpedited).is_ok();
    if !(run() || (register() && run())) {
        // A sandbox has forbidden the call meanwhile. A sleep does as well, since no processor holds a
        // store back for this long.
        IS_REGISTERED.store(false, Relaxed);
        super::caller::sleep(Duration::from_millis(20));
    }
}
