//! Lets a task be woken by its own executor's I/O driver, in place of the progress thread.
//!
//! The VI is armed as ever, but the poller is kept from hearing of it. It is also watched, and each
//! tick reclaims the events. So an executor that is busy or gone delays the data by a tick at most.

use std::sync::Arc;
use std::task::Waker;

use crate::os::driver::{Driver, Watching};
use crate::provider::vi::state::Vi;
use crate::transport::AnyPipe;
use crate::via::attributes::Access;

impl Vi {
    #[cfg(feature = "tokio")]
    pub(crate) fn use_driver(&mut self, register: crate::os::driver::Register) {
        self.wakeup.driver = Some(register);
    }

    /// Has the poller hear of the pipe again, if a driver did in its place.
    pub(super) fn reclaim_events(&mut self) {
        if self.wakeup.driver.is_some()
            && let Some(socket) = self.connection.pipe().and_then(AnyPipe::socket)
        {
            socket.reclaim();
        }
    }

    /// The driver that can wake `waker`, if there is one. It wakes one task, and only for input.
    pub(crate) fn driver_for(&mut self, waker: &Waker) -> Option<Arc<dyn Driver>> {
        let register = self.wakeup.driver?;
        self.completions.forget_sleeper(waker);
        // The peer's RDMA should not have to wait for a tick while no task is waiting.
        if self.endpoint.attributes.access != Access::NONE
            || !self.completions.queues.iter().all(|queue| queue.is_quiet())
            || !self.connection.link()?.interest().is_empty()
        {
            return None;
        }
        self.connection.pipe()?.socket()?.driver(register)
    }

    /// Runs `poll`, which arms and may add a sleeper, with the pipe's events left to `driver`.
    pub(crate) fn with_driver<T>(
        &mut self,
        driver: &Arc<dyn Driver>,
        watching: Watching,
        poll: impl FnOnce(&mut Self) -> T,
    ) -> T {
        let is_alone = !self.completions.has_waiters();
        if let Some(pipe) = self.connection.pipe() {
            if watching != Watching::Quiet {
                pipe.on_event();
            }
            self.wakeup.keeps_driver = is_alone
                && watching != Watching::Unable
                && pipe.socket().is_some_and(|socket| socket.delegate(driver));
        }
        if self.wakeup.keeps_driver {
            self.watch();
        }
        let polled = poll(self);
        self.wakeup.keeps_driver = false;
        polled
    }
}
