//! The NIC handle that every object of the safe API keeps open.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use crate::api::task::background;
use crate::os::thread::{Role, current_role};
use crate::provider::{self, Handle};

/// An open NIC handle, which is closed when the last thing made from it has gone.
pub(crate) struct LiveNic {
    pub(crate) handle: Handle,
    is_async: AtomicBool,
    /// The futures of its VIs are woken by tokio's I/O driver.
    #[cfg_attr(not(feature = "tokio"), expect(dead_code))]
    pub(crate) uses_tokio: bool,
}

impl LiveNic {
    pub(crate) fn new(handle: Handle, uses_tokio: bool) -> Self {
        Self { handle, uses_tokio, is_async: AtomicBool::new(false) }
    }

    /// From now on, drops may happen on an executor's thread, and so must not block.
    pub(crate) fn use_async(&self) {
        // Every poll comes here, and a store would have threads contend for the cache line.
        if !self.is_async.load(Relaxed) {
            self.is_async.store(true, Relaxed);
        }
    }

    /// Runs teardown that may wait for a peer or for a handler.
    pub(crate) fn tear_down(&self, job: impl FnOnce() + Send + 'static) {
        // The progress thread drops the buffers of abandoned transfers, and a close waits for it.
        let must_not_block = self.is_async.load(Relaxed) || current_role() == Some(Role::Progress);
        if must_not_block { background::tear_down(job) } else { job() }
    }
}

impl Drop for LiveNic {
    fn drop(&mut self) {
        let handle = self.handle;
        self.tear_down(move || drop(provider::close_nic(handle)));
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;
    use std::time::Duration;

    use super::*;
    use crate::os::thread::spawn;

    #[test]
    fn a_progress_thread_never_does_teardown_itself() {
        let (sender, receiver) = mpsc::channel();
        let job = move || sender.send(current_role() == Some(Role::Progress)).unwrap();
        let body = move || LiveNic::new(Handle::NULL, false).tear_down(job);
        spawn("vipl-test", Role::Progress, body).unwrap().join();
        assert_eq!(receiver.recv_timeout(Duration::from_secs(60)), Ok(false));
    }
}
