//! The one-shot handlers of a queue, and the queue's notify thread.

use std::collections::VecDeque;
use std::sync::Arc;
use std::task::{Poll, Waker};

use super::threads::{HandlerThread, HandlerThreads, Job};
use crate::os::heap;
use crate::provider::process::check_awake;
use crate::via::error::{Error, Result};

pub(crate) struct Notify<H> {
    pub(crate) handlers: VecDeque<H>,
    pub(crate) thread: Option<Arc<HandlerThread>>,
}

impl<H> Default for Notify<H> {
    fn default() -> Self {
        Self { handlers: VecDeque::new(), thread: None }
    }
}

impl<H> Notify<H> {
    /// Starts the thread, unless it runs already, and makes room for another handler.
    pub(crate) fn start(
        &mut self,
        threads: &HandlerThreads,
        name: &str,
        next: impl FnMut(&Waker) -> Poll<Option<Job>> + Send + 'static,
    ) -> Result<()> {
        check_awake()?;
        heap::check().and_then(|()| heap::reserve(&mut self.handlers)).map_err(Error::memory)?;
        threads.ensure(&mut self.thread, name, next)
    }

    /// Wakes the thread, which does not wait on its queue while it has no handler.
    pub(crate) fn push(&mut self, handler: H) {
        self.handlers.push_back(handler);
        if let Some(thread) = &self.thread {
            thread.wake();
        }
    }

    pub(crate) fn is_pending(&self) -> bool {
        !self.handlers.is_empty()
    }
}
