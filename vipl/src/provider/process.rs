//! Whether the process is suspended, and what stands in the way of that.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};

use crate::os::fork::PerProcess;
use crate::os::sync::{Guard, Lock};
use crate::via::error::{Error, Result};

#[derive(Default)]
pub(super) struct Process {
    /// Held throughout an open, a suspend or a resume.
    pub(super) transition: Lock<()>,
    pub(super) is_suspended: AtomicBool,
    /// Calls that are asleep.
    blocked: AtomicUsize,
}

pub(super) static PROCESS: PerProcess<Process> = PerProcess::new();

impl Process {
    /// Takes `transition`, unless the process is suspended or about to be. A suspend holds that
    /// lock while it waits for handlers, and the caller may be one.
    pub(super) fn while_awake(&self) -> Result<Guard<'_, ()>> {
        loop {
            let guard = self.transition.try_lock();
            check_awake()?;
            match guard {
                Some(guard) => return Ok(guard),
                None => std::thread::sleep(std::time::Duration::from_micros(50)),
            }
        }
    }

    pub(super) fn has_blocked_calls(&self) -> bool {
        self.blocked.load(SeqCst) != 0
    }
}

pub(super) fn is_awake() -> bool {
    !PROCESS.get().is_suspended.load(SeqCst)
}

/// For calls that need a thread, a socket or a mapping.
pub(super) fn check_awake() -> Result<()> {
    if is_awake() { Ok(()) } else { Err(Error::state("the process is suspended; resume it first")) }
}

/// Counts a call that is asleep, which stands in the way of a suspend.
pub(super) struct Blocked(());

impl Blocked {
    pub(super) fn new() -> Self {
        PROCESS.get().blocked.fetch_add(1, SeqCst);
        Self(())
    }
}

impl Drop for Blocked {
    fn drop(&mut self) {
        PROCESS.get().blocked.fetch_sub(1, SeqCst);
    }
}
