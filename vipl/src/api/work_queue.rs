//! A VI's two work queues: posting descriptors, and taking their completions.

use std::future::poll_fn;
use std::io::IoSlice;
use std::os::fd::BorrowedFd;
use std::task::{Context, Poll};
use std::time::Duration;

use crate::api::task::future;
use crate::api::vi::LiveVi;
use crate::os::span::{Cursor, Span};
use crate::provider::{self, Dequeued, DescriptorAddress};
use crate::via::error::{Error, ErrorKind, Result};
use crate::via::pins::TRUSTED;
use crate::{Buffer, Completion, Descriptor, Refused, Vi, WorkQueue};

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

    /// Like [`wait_send_async`](Self::wait_send_async), for a future that you write yourself. Only
    /// the task that called it last is woken.
    pub fn poll_wait_send(&self, context: &mut Context<'_>) -> Poll<Result<Completion>> {
        self.0.poll_next(WorkQueue::Send, context).map(waited)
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

    /// Like [`wait_recv_async`](Self::wait_recv_async), for a future that you write yourself. Only
    /// the task that called it last is woken.
    pub fn poll_wait_recv(&self, context: &mut Context<'_>) -> Poll<Result<Completion>> {
        self.0.poll_next(WorkQueue::Recv, context).map(waited)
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
pub(crate) fn completion(found: Dequeued) -> Option<Completion> {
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

/// A failure of a call that has no buffers to give back.
pub(crate) fn without_buffers(error: Error) -> Refused<Descriptor> {
    Refused::new(Buffer::empty().into(), error)
}

impl LiveVi {
    #[inline]
    fn post(
        &self,
        queue: WorkQueue,
        descriptor: Descriptor,
    ) -> Result<DescriptorAddress, Refused<Descriptor>> {
        let (mut posted, is_atomic) = (DescriptorAddress(0), descriptor.is_atomic());
        descriptor.post(queue, &self.bindings.ptag, |address| {
            posted = address;
            // SAFETY: the descriptor is whole, and it and its buffers stay leaked until it is dequeued.
            unsafe {
                match is_atomic && queue == WorkQueue::Send {
                    true => provider::post_atomic_in(self.handle, address, TRUSTED),
                    false => provider::post_in(self.handle, queue, address, TRUSTED),
                }
            }
        })?;
        Ok(posted)
    }

    /// Sends the first bytes of `parts`, as many as `message` has room for, and says how many. It
    /// holds those that cannot leave at once, and what it holds afterwards is unspecified.
    pub(crate) fn post_from(&self, mut message: Buffer, parts: &[IoSlice<'_>]) -> Result<usize> {
        let mut source = Cursor::default();
        for part in parts {
            source.push(Span::of(part).take(message.capacity() - source.remaining()));
        }
        message.set_len(source.remaining());
        let buffer = Span::of_mut(&mut message);
        Descriptor::from(message).post(WorkQueue::Send, &self.bindings.ptag, |address| {
            // SAFETY: as in `post`. The buffer was ours to write, and `parts` outlives the call.
            unsafe { provider::post_from(self.handle, address, buffer, &mut source) }
        })?;
        Ok(buffer.len)
    }

    #[inline(always)]
    fn poll(&self, queue: WorkQueue) -> Option<Completion> {
        match provider::done_inline(self.handle, queue) {
            Some(found) => completion(found),
            None => self.poll_in_full(queue),
        }
    }

    /// Like `poll`, but it does no work, and so makes no system call.
    pub(crate) fn take_finished(&self, queue: WorkQueue) -> Option<Completion> {
        completion(provider::take_finished(self.handle, queue)?)
    }

    #[cold]
    fn poll_in_full(&self, queue: WorkQueue) -> Option<Completion> {
        completion(provider::done(self.handle, queue).ok()?)
    }

    async fn next(&self, queue: WorkQueue) -> Result<Dequeued> {
        self.use_async();
        let poll = |waker: Option<&_>| provider::poll(self.handle, queue, waker);
        future::watch_spinning(&self.spin[queue as usize], poll, |waker| self.forget(waker)).await
    }

    fn poll_next(&self, queue: WorkQueue, context: &Context<'_>) -> Poll<Result<Dequeued>> {
        self.use_async();
        self.waiters.queues[queue as usize].poll_spinning(
            &self.spin[queue as usize],
            context,
            |waker| provider::poll(self.handle, queue, waker),
            |waker| self.forget(waker),
        )
    }

    /// Posts for a caller who will then wait, and so must be able to.
    #[inline]
    pub(crate) fn post_to_wait(
        &self,
        queue: WorkQueue,
        descriptor: Descriptor,
    ) -> Result<DescriptorAddress, Refused<Descriptor>> {
        match provider::check_can_wait(self.handle, queue) {
            Ok(()) => self.post(queue, descriptor),
            Err(error) => Err(Refused::new(descriptor, error)),
        }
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
        Some(waited(found).map_err(without_buffers).and_then(Completion::check))
            .filter(|_| !is_earlier)
    }

    fn transfer(
        &self,
        queue: WorkQueue,
        descriptor: Descriptor,
    ) -> Result<Completion, Refused<Descriptor>> {
        let posted = self.post_to_wait(queue, descriptor)?;
        loop {
            let found = match provider::done_or_flush(self.handle, queue) {
                Ok(Dequeued::NotDone) => provider::wait(self.handle, queue, None),
                found => found,
            };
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
        poll_fn(|context| future::poll_budget(context)).await;
        loop {
            let found = match provider::done_or_flush(self.handle, queue) {
                Ok(Dequeued::NotDone) => self.next(queue).await,
                found => found,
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
