//! A VI's two work queues: posting descriptors, and taking their completions.

use std::os::fd::BorrowedFd;
use std::time::Duration;

use crate::buffer::Allocation;
use crate::provider::{self, Dequeued, DescriptorAddress};
use crate::vi::LiveVi;
use crate::via::error::{Error, ErrorKind, Result};
use crate::via::pins::TRUSTED;
use crate::{Buffer, Completion, Descriptor, Refused, Vi, ViState, WorkQueue, future};

/// The send queue.
impl Vi {
    /// Posts a send or an RDMA operation and waits, without limit. A failure is an error. The
    /// completions of any earlier sends are dropped.
    pub fn send(&mut self, work: impl Into<Descriptor>) -> Result<Completion, Refused<Descriptor>> {
        self.0.transfer(WorkQueue::Send, work.into())
    }

    /// Like [`send`](Self::send). If the future is dropped after its first poll, the work stays
    /// posted, and nothing is lost.
    pub async fn send_async(
        &mut self,
        work: impl Into<Descriptor>,
    ) -> Result<Completion, Refused<Descriptor>> {
        self.0.transfer_async(WorkQueue::Send, work.into()).await
    }

    /// Posts a send or an RDMA operation, and returns at once. Faults show in its completion.
    #[doc(alias = "VipPostSend")]
    #[inline]
    pub fn post_send(&self, work: impl Into<Descriptor>) -> Result<(), Refused<Descriptor>> {
        self.0.post(WorkQueue::Send, work.into()).map(drop)
    }

    /// Takes the oldest descriptor off the send queue, if it has finished.
    #[doc(alias = "VipSendDone")]
    #[inline]
    pub fn poll_send(&self) -> Option<Completion> {
        self.0.poll(WorkQueue::Send)
    }

    /// Waits for the oldest descriptor to finish, well or not, and takes it off the send queue.
    /// This fails at once if nothing is posted, or if the queue has a [`Cq`](crate::Cq).
    #[doc(alias = "VipSendWait")]
    pub fn wait_send(&self, timeout: impl Into<Option<Duration>>) -> Result<Completion> {
        waited(provider::wait(self.0.handle, WorkQueue::Send, timeout.into()))
    }

    /// Like [`wait_send`](Self::wait_send). Dropping the future changes nothing, so this is the one
    /// to use in a `select`.
    pub async fn wait_send_async(&self) -> Result<Completion> {
        waited(self.0.next(WorkQueue::Send).await)
    }

    /// Has the send queue's next completion given to `handler`, on the queue's own thread. The
    /// queue owns the handler, so let that reach the VI through a [`Weak`](std::sync::Weak).
    #[doc(alias = "VipSendNotify")]
    pub fn notify_send(&self, handler: impl FnOnce(Completion) + Send + 'static) -> Result<()> {
        self.0.notify(WorkQueue::Send, handler)
    }

    /// A file descriptor for `poll` or `epoll`. When it is readable, call
    /// [`poll_send`](Self::poll_send) until that gives `None`.
    #[doc(alias = "VipxSendEventFd")]
    pub fn send_event_fd(&self) -> Result<BorrowedFd<'_>> {
        self.0.event_fd(WorkQueue::Send)
    }
}

/// The receive queue.
impl Vi {
    /// Posts a receive and waits, without limit. It gives the next message, which is in an earlier
    /// buffer if one was still posted. A failure is an error, whose [fault](Error::fault) is
    /// [`Flushed`](crate::Fault::Flushed) if the VI is not connected.
    pub fn recv(&mut self, work: impl Into<Descriptor>) -> Result<Completion, Refused<Descriptor>> {
        self.0.transfer(WorkQueue::Recv, work.into())
    }

    /// Like [`recv`](Self::recv). If the future is dropped after its first poll, the work stays
    /// posted, and nothing is lost.
    pub async fn recv_async(
        &mut self,
        work: impl Into<Descriptor>,
    ) -> Result<Completion, Refused<Descriptor>> {
        self.0.transfer_async(WorkQueue::Recv, work.into()).await
    }

    /// Posts a receive, and returns at once. Faults show in its completion.
    #[doc(alias = "VipPostRecv")]
    #[inline]
    pub fn post_recv(&self, work: impl Into<Descriptor>) -> Result<(), Refused<Descriptor>> {
        self.0.post(WorkQueue::Recv, work.into()).map(drop)
    }

    /// Takes the oldest descriptor off the receive queue, if it has finished.
    #[doc(alias = "VipRecvDone")]
    #[inline]
    pub fn poll_recv(&self) -> Option<Completion> {
        self.0.poll(WorkQueue::Recv)
    }

    /// Waits for the oldest descriptor to finish, well or not, and takes it off the receive queue.
    /// This fails at once if nothing is posted, or if the queue has a [`Cq`](crate::Cq).
    #[doc(alias = "VipRecvWait")]
    pub fn wait_recv(&self, timeout: impl Into<Option<Duration>>) -> Result<Completion> {
        waited(provider::wait(self.0.handle, WorkQueue::Recv, timeout.into()))
    }

    /// Like [`wait_recv`](Self::wait_recv). Dropping the future changes nothing, so this is the one
    /// to use in a `select`.
    pub async fn wait_recv_async(&self) -> Result<Completion> {
        waited(self.0.next(WorkQueue::Recv).await)
    }

    /// Has the receive queue's next completion given to `handler`, on the queue's own thread. The
    /// queue owns the handler, so let that reach the VI through a [`Weak`](std::sync::Weak).
    #[doc(alias = "VipRecvNotify")]
    pub fn notify_recv(&self, handler: impl FnOnce(Completion) + Send + 'static) -> Result<()> {
        self.0.notify(WorkQueue::Recv, handler)
    }

    /// A file descriptor for `poll` or `epoll`. When it is readable, call
    /// [`poll_recv`](Self::poll_recv) until that gives `None`.
    #[doc(alias = "VipxRecvEventFd")]
    pub fn recv_event_fd(&self) -> Result<BorrowedFd<'_>> {
        self.0.event_fd(WorkQueue::Recv)
    }
}

#[inline]
fn completion(found: Dequeued) -> Option<Completion> {
    match found {
        // SAFETY: only `Descriptor::post` posts to a VI of the safe API, or to its shared queue.
        Dequeued::Done(address, status) => Some(unsafe { Completion::new(address, status) }),
        Dequeued::NotDone | Dequeued::Empty => None,
    }
}

#[inline]
fn waited(found: Result<Dequeued>) -> Result<Completion> {
    completion(found?).ok_or_else(|| {
        Error::new(ErrorKind::Descriptor, "nothing is posted on this queue, so nothing can finish")
    })
}

impl LiveVi {
    #[inline]
    fn post(
        &self,
        queue: WorkQueue,
        descriptor: Descriptor,
    ) -> Result<DescriptorAddress, Refused<Descriptor>> {
        let mut posted = DescriptorAddress(0);
        descriptor.post(queue, |address| {
            posted = address;
            // SAFETY: the descriptor is whole, and it and its buffers stay leaked until it is dequeued.
            unsafe { provider::post_in(self.handle, queue, address, TRUSTED) }
        })?;
        Ok(posted)
    }

    #[inline(always)]
    fn poll(&self, queue: WorkQueue) -> Option<Completion> {
        match provider::done_inline(self.handle, queue) {
            Some(found) => completion(found),
            None => self.poll_in_full(queue),
        }
    }

    #[cold]
    fn poll_in_full(&self, queue: WorkQueue) -> Option<Completion> {
        completion(provider::done(self.handle, queue).ok()?)
    }

    async fn next(&self, queue: WorkQueue) -> Result<Dequeued> {
        self.use_async();
        future::watch(
            |waker| provider::poll(self.handle, queue, waker),
            |waker| provider::forget_waker(self.handle, waker),
        )
        .await
    }

    /// Posts for a caller who will then wait, and so must be able to.
    fn post_to_wait(
        &self,
        queue: WorkQueue,
        descriptor: Descriptor,
    ) -> Result<DescriptorAddress, Refused<Descriptor>> {
        match self.bindings.cqs[queue as usize] {
            Some(_) => Err(Refused::new(
                descriptor,
                Error::resource(
                    "this work queue is bound to a completion queue; post, and wait on that",
                ),
            )),
            None => self.post(queue, descriptor),
        }
    }

    /// The first look of a caller who has posted, and has the queue to itself. Nobody can connect
    /// the VI meanwhile, so on an idle one a receive would wait for ever. It is flushed, as a send is.
    fn first_look(&self, queue: WorkQueue) -> Option<Result<Dequeued>> {
        if queue == WorkQueue::Send {
            return None;
        }
        let found = provider::done(self.handle, queue);
        if !matches!(found, Ok(Dequeued::NotDone)) {
            return Some(found);
        }
        if provider::vi_state(self.handle).is_ok_and(|state| state == ViState::Idle) {
            let _ = provider::begin_disconnect(self.handle);
        }
        None
    }

    /// `None` if this is an earlier send than the one that is waited for.
    fn conclude(
        &self,
        queue: WorkQueue,
        posted: DescriptorAddress,
        found: Result<Dequeued>,
    ) -> Option<Result<Completion, Refused<Descriptor>>> {
        let is_earlier = queue == WorkQueue::Send
            && matches!(found, Ok(Dequeued::Done(address, _)) if address != posted);
        // There is no completion only if a notify handler has taken it, with the buffers.
        let no_buffers = |error| {
            Refused::new(Buffer::over(Allocation::empty(&self.bindings.ptag)).into(), error)
        };
        Some(waited(found).map_err(no_buffers).and_then(Completion::check)).filter(|_| !is_earlier)
    }

    fn transfer(
        &self,
        queue: WorkQueue,
        descriptor: Descriptor,
    ) -> Result<Completion, Refused<Descriptor>> {
        let posted = self.post_to_wait(queue, descriptor)?;
        loop {
            let found =
                self.first_look(queue).unwrap_or_else(|| provider::wait(self.handle, queue, None));
            if let Some(result) = self.conclude(queue, posted, found) {
                return result;
            }
        }
    }

    async fn transfer_async(
        &self,
        queue: WorkQueue,
        descriptor: Descriptor,
    ) -> Result<Completion, Refused<Descriptor>> {
        self.use_async();
        let posted = self.post_to_wait(queue, descriptor)?;
        future::yield_if_due().await;
        loop {
            let found = match self.first_look(queue) {
                Some(found) => found,
                None => self.next(queue).await,
            };
            if let Some(result) = self.conclude(queue, posted, found) {
                return result;
            }
        }
    }

    fn notify(
        &self,
        queue: WorkQueue,
        handler: impl FnOnce(Completion) + Send + 'static,
    ) -> Result<()> {
        let handler = move |_, address, status| {
            completion(Dequeued::Done(address, status)).map_or((), handler)
        };
        provider::notify(self.handle, queue, Box::new(handler))
    }

    fn event_fd(&self, queue: WorkQueue) -> Result<BorrowedFd<'_>> {
        // SAFETY: the descriptor stays open until the VI is destroyed, which the borrow prevents.
        provider::queue_event(self.handle, queue).map(|fd| unsafe { BorrowedFd::borrow_raw(fd) })
    }
}
