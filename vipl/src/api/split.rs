//! The halves of a VI. Each has the methods of its work queue, which `work_queue.rs` implements.

use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use crate::via::error::{Error, Result};
use crate::{Address, CloseReason, Completion, Descriptor, Refused, Vi, ViId, ViState};

/// The half of a VI that sends. See [`Vi::split`].
#[derive(Debug)]
pub struct SendQueue(pub(crate) Vi);

/// The half of a VI that receives. See [`Vi::split`].
#[derive(Debug)]
pub struct RecvQueue(Vi);

impl Vi {
    /// Splits the VI into halves for two threads or tasks. It lasts until both are dropped.
    pub fn split(self) -> (SendQueue, RecvQueue) {
        (SendQueue(Vi(self.0.clone())), RecvQueue(self))
    }
}

impl SendQueue {
    /// See [`Vi::send`].
    pub fn send(&mut self, work: impl Into<Descriptor>) -> Result<Completion, Refused<Descriptor>> {
        self.0.send(work)
    }

    /// See [`Vi::send_async`].
    pub async fn send_async(
        &mut self,
        work: impl Into<Descriptor>,
    ) -> Result<Completion, Refused<Descriptor>> {
        self.0.send_async(work).await
    }

    /// See [`Vi::post_send`].
    #[inline]
    pub fn post_send(&self, work: impl Into<Descriptor>) -> Result<(), Refused<Descriptor>> {
        self.0.post_send(work)
    }

    /// See [`Vi::poll_send`].
    #[inline]
    pub fn poll_send(&self) -> Option<Completion> {
        self.0.poll_send()
    }

    /// See [`Vi::wait_send`].
    pub fn wait_send(&self, timeout: impl Into<Option<Duration>>) -> Result<Completion> {
        self.0.wait_send(timeout)
    }

    /// See [`Vi::wait_send_async`].
    pub async fn wait_send_async(&self) -> Result<Completion> {
        self.0.wait_send_async().await
    }

    /// See [`Vi::poll_wait_send`].
    pub fn poll_wait_send(&self, context: &mut Context<'_>) -> Poll<Result<Completion>> {
        self.0.poll_wait_send(context)
    }

    /// See [`Vi::close_reason`].
    pub fn close_reason(&self) -> Option<CloseReason> {
        self.0.close_reason()
    }

    /// See [`Vi::wait_closed`].
    pub fn wait_closed(&self, timeout: impl Into<Option<Duration>>) -> Result<CloseReason> {
        self.0.wait_closed(timeout)
    }

    /// See [`Vi::wait_closed_async`].
    pub async fn wait_closed_async(&self) -> Result<CloseReason> {
        self.0.wait_closed_async().await
    }

    /// See [`Vi::notify_send`].
    pub fn notify_send(&self, handler: impl FnOnce(Completion) + Send + 'static) -> Result<()> {
        self.0.notify_send(handler)
    }

    /// See [`Vi::send_event_fd`].
    pub fn send_event_fd(&self) -> Result<BorrowedFd<'_>> {
        self.0.send_event_fd()
    }

    /// See [`Vi::id`].
    pub fn id(&self) -> ViId {
        self.0.id()
    }

    /// See [`Vi::state`].
    pub fn state(&self) -> ViState {
        self.0.state()
    }

    /// See [`Vi::peer`].
    pub fn peer(&self) -> Option<Address> {
        self.0.peer()
    }

    /// [Disconnects](Vi::disconnect) the whole VI, which also ends a wait on the other half.
    pub fn disconnect(&self) -> Result<()> {
        self.0.disconnect()
    }

    /// See [`Vi::disconnect_async`].
    pub async fn disconnect_async(&self) -> Result<()> {
        self.0.disconnect_async().await
    }

    /// Puts the VI together again. This fails if the halves are not of the same one.
    pub fn reunite(self, other: RecvQueue) -> Result<Vi, Refused<(Self, RecvQueue)>> {
        match Arc::ptr_eq(&self.0.0, &other.0.0) {
            true => Ok(self.0),
            false => Err(Refused::new(
                (self, other),
                Error::parameter("the halves belong to different VIs"),
            )),
        }
    }
}

impl RecvQueue {
    /// See [`Vi::recv`].
    pub fn recv(&mut self, work: impl Into<Descriptor>) -> Result<Completion, Refused<Descriptor>> {
        self.0.recv(work)
    }

    /// See [`Vi::recv_async`].
    pub async fn recv_async(
        &mut self,
        work: impl Into<Descriptor>,
    ) -> Result<Completion, Refused<Descriptor>> {
        self.0.recv_async(work).await
    }

    /// See [`Vi::post_recv`].
    #[inline]
    pub fn post_recv(&self, work: impl Into<Descriptor>) -> Result<(), Refused<Descriptor>> {
        self.0.post_recv(work)
    }

    /// See [`Vi::poll_recv`].
    #[inline]
    pub fn poll_recv(&self) -> Option<Completion> {
        self.0.poll_recv()
    }

    /// See [`Vi::wait_recv`].
    pub fn wait_recv(&self, timeout: impl Into<Option<Duration>>) -> Result<Completion> {
        self.0.wait_recv(timeout)
    }

    /// See [`Vi::wait_recv_async`].
    pub async fn wait_recv_async(&self) -> Result<Completion> {
        self.0.wait_recv_async().await
    }

    /// See [`Vi::poll_wait_recv`].
    pub fn poll_wait_recv(&self, context: &mut Context<'_>) -> Poll<Result<Completion>> {
        self.0.poll_wait_recv(context)
    }

    /// See [`Vi::recv_up_to`].
    pub fn recv_up_to(&mut self, limit: usize) -> Result<Completion> {
        self.0.recv_up_to(limit)
    }

    /// See [`Vi::recv_up_to_async`].
    pub async fn recv_up_to_async(&mut self, limit: usize) -> Result<Completion> {
        self.0.recv_up_to_async(limit).await
    }

    /// See [`Vi::probe_recv`].
    pub fn probe_recv(&self, timeout: impl Into<Option<Duration>>) -> Result<usize> {
        self.0.probe_recv(timeout)
    }

    /// See [`Vi::probe_recv_async`].
    pub async fn probe_recv_async(&self) -> Result<usize> {
        self.0.probe_recv_async().await
    }

    /// See [`Vi::poll_probe_recv`].
    pub fn poll_probe_recv(&self, context: &mut Context<'_>) -> Poll<Result<usize>> {
        self.0.poll_probe_recv(context)
    }

    /// See [`Vi::close_reason`].
    pub fn close_reason(&self) -> Option<CloseReason> {
        self.0.close_reason()
    }

    /// See [`Vi::wait_closed`].
    pub fn wait_closed(&self, timeout: impl Into<Option<Duration>>) -> Result<CloseReason> {
        self.0.wait_closed(timeout)
    }

    /// See [`Vi::wait_closed_async`].
    pub async fn wait_closed_async(&self) -> Result<CloseReason> {
        self.0.wait_closed_async().await
    }

    /// See [`Vi::notify_recv`].
    pub fn notify_recv(&self, handler: impl FnOnce(Completion) + Send + 'static) -> Result<()> {
        self.0.notify_recv(handler)
    }

    /// See [`Vi::recv_event_fd`].
    pub fn recv_event_fd(&self) -> Result<BorrowedFd<'_>> {
        self.0.recv_event_fd()
    }

    /// See [`Vi::id`].
    pub fn id(&self) -> ViId {
        self.0.id()
    }

    /// See [`Vi::state`].
    pub fn state(&self) -> ViState {
        self.0.state()
    }

    /// See [`Vi::peer`].
    pub fn peer(&self) -> Option<Address> {
        self.0.peer()
    }

    /// [Disconnects](Vi::disconnect) the whole VI, which also ends a wait on the other half.
    pub fn disconnect(&self) -> Result<()> {
        self.0.disconnect()
    }

    /// See [`Vi::disconnect_async`].
    pub async fn disconnect_async(&self) -> Result<()> {
        self.0.disconnect_async().await
    }
}
