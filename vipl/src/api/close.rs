//! Learning that a connection has ended, and why.

use std::task::{Context, Poll};
use std::time::Duration;

use crate::api::task::future;
use crate::via::error::Result;
use crate::{CloseReason, Vi, provider};

/// The end of the connection.
impl Vi {
    /// Why the last connection ended, from when it has until the VI next tries to connect. Messages
    /// that arrived before the end can still be received.
    pub fn close_reason(&self) -> Option<CloseReason> {
        provider::close_reason(self.0.handle)
    }

    /// Waits for the connection to end, and gives the [reason](Self::close_reason). It needs no
    /// descriptor to be posted. It fails if the VI has neither a connection nor a reason to give.
    pub fn wait_closed(&self, timeout: impl Into<Option<Duration>>) -> Result<CloseReason> {
        provider::wait_closed(self.0.handle, timeout.into())
    }

    /// Like [`wait_closed`](Self::wait_closed). Dropping the future changes nothing.
    pub async fn wait_closed_async(&self) -> Result<CloseReason> {
        self.0.use_async();
        let poll = |waker: &_| provider::poll_closed(self.0.handle, waker);
        future::watch(poll, |waker| self.0.forget(waker)).await
    }

    /// Like [`wait_closed_async`](Self::wait_closed_async), for a future that you write yourself.
    /// Only the task that called it last is woken.
    pub fn poll_wait_closed(&self, context: &mut Context<'_>) -> Poll<Result<CloseReason>> {
        self.0.use_async();
        self.0.waiters.close.poll(context, |waker| provider::poll_closed(self.0.handle, waker))
    }
}
