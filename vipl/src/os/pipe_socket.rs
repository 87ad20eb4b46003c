//! A pipe's socket, whose events can be delegated to an executor's I/O driver.

use std::ops::Deref;
use std::sync::Arc;

use super::driver::{Driver, Register};
use super::poller::{Interest, QUIET, Watched};
use super::socket::Socket;

pub(crate) struct PipeSocket {
    watched: Watched<Arc<Socket>>,
    /// What the poller is to report while the socket is not delegated.
    interest: Interest,
    is_delegated: bool,
    /// The registration outlasts `reclaim`, so that delegating again is cheap.
    driver: Option<Arc<dyn Driver>>,
}

impl PipeSocket {
    pub(crate) fn new(watched: Watched<Arc<Socket>>, interest: Interest) -> Self {
        Self { watched, interest, is_delegated: false, driver: None }
    }

    pub(crate) fn watch(&mut self, interest: Interest) {
        self.interest = interest;
        if !self.is_delegated {
            self.watched.watch(interest);
        }
    }

    /// Its registration with the driver of the calling thread's executor.
    pub(crate) fn driver(&mut self, register: Register) -> Option<Arc<dyn Driver>> {
        if !self.driver.as_ref().is_some_and(|driver| driver.is_current()) {
            self.driver = register(&self.watched);
        }
        self.driver.clone()
    }

    /// Keeps the poller from reporting it, if `driver` is still the one that has it.
    pub(crate) fn delegate(&mut self, driver: &Arc<dyn Driver>) -> bool {
        let has_it = self.driver.as_ref().is_some_and(|known| Arc::ptr_eq(known, driver));
        if has_it && !self.is_delegated {
            self.is_delegated = true;
            self.watched.watch(QUIET);
        }
        has_it
    }

    /// Has the poller watch the socket again. It then reports any input that is still unread.
    #[inline]
    pub(crate) fn reclaim(&mut self) {
        if self.is_delegated {
            self.is_delegated = false;
            self.watched.watch(self.interest);
        }
    }
}

impl Deref for PipeSocket {
    type Target = Arc<Socket>;

    fn deref(&self) -> &Arc<Socket> {
        &self.watched
    }
}
