//! A VI's two work queues. Their methods are on [`Vi`], and on the halves that it splits into.

use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::Duration;

use crate::buffer::Allocation;
use crate::provider::{self, Dequeued, DescriptorAddress};
use crate::vi::LiveVi;
use crate::via::error::{Error, ErrorKind, Result};
use crate::via::pins::TRUSTED;
use crate::{
    Address, Buffer, Completion, Descriptor, Refused, Vi, ViId, ViState, WorkQueue, future,
};

/// The half of a VI that sends. See [`Vi::split`].
#[derive(Debug)]
pub struct SendQueue(Vi);

/// The half of a VI that receives. See [`Vi::split`].
#[derive(Debug)]
pub struct RecvQueue(Vi);

impl Vi {
    #[inline]
    fn live(&self) -> &LiveVi {
        &self.0
    }

    /// Splits the VI into halves for two threads or tasks. It lasts until both are dropped.
    pub fn split(self) -> (SendQueue, RecvQueue) {
        (SendQueue(Vi(self.0.clone())), RecvQueue(self))
    }
}

/// What either half can do to the whole VI.
macro_rules! half_methods {
    ($($type:ident),*) => {$(
        impl $type {
            #[inline]
            fn live(&self) -> &LiveVi {
                self.0.live()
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
    )*};
}

half_methods!(SendQueue, RecvQueue);

impl SendQueue {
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
        match provider::done_briefly(self.handle, queue) {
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
        future::take_turns().await;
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

/// The methods of one work queue.
macro_rules! queue_methods {
    (
        $type:ident, $queue:ident, $noun:literal, $transfer_doc:literal,
        $post:ident $post_alias:literal, $poll:ident $poll_alias:literal, $wait:ident $wait_alias:literal,
        $notify:ident $notify_alias:literal, $event_fd:ident $event_alias:literal,
        $wait_async:ident, $transfer:ident, $transfer_async:ident
    ) => {
        impl $type {
            #[doc = concat!("Posts ", $noun, " and waits, without limit. ", $transfer_doc)]
            pub fn $transfer(&mut self, work: impl Into<Descriptor>) -> Result<Completion, Refused<Descriptor>> {
                self.live().transfer(WorkQueue::$queue, work.into())
            }

            #[doc = concat!("Like [`", stringify!($transfer), "`](Self::", stringify!($transfer), ").")]
            /// If the future is dropped after its first poll, the work stays posted, and nothing is lost.
            pub async fn $transfer_async(&mut self, work: impl Into<Descriptor>) -> Result<Completion, Refused<Descriptor>> {
                self.live().transfer_async(WorkQueue::$queue, work.into()).await
            }

            #[doc = concat!("Posts ", $noun, ", and returns at once. Faults show in its completion.")]
            #[doc(alias = $post_alias)]
            #[inline]
            pub fn $post(&self, work: impl Into<Descriptor>) -> Result<(), Refused<Descriptor>> {
                self.live().post(WorkQueue::$queue, work.into()).map(drop)
            }

            /// Takes the oldest descriptor off the queue, if it has finished.
            #[doc(alias = $poll_alias)]
            #[inline]
            pub fn $poll(&self) -> Option<Completion> {
                self.live().poll(WorkQueue::$queue)
            }

            /// Waits for the oldest descriptor to finish, well or not, and takes it off the queue.
            /// This fails at once if nothing is posted, or if the queue has a [`Cq`](crate::Cq).
            #[doc(alias = $wait_alias)]
            pub fn $wait(&self, timeout: impl Into<Option<Duration>>) -> Result<Completion> {
                waited(provider::wait(self.live().handle, WorkQueue::$queue, timeout.into()))
            }

            #[doc = concat!("Like [`", stringify!($wait), "`](Self::", stringify!($wait), ").")]
            /// Dropping the future changes nothing, so this is the one to use in a `select`.
            pub async fn $wait_async(&self) -> Result<Completion> {
                waited(self.live().next(WorkQueue::$queue).await)
            }

            /// Has the queue's next completion given to `handler`, on the queue's own thread.
            /// The queue owns the handler, so let that reach the VI through a [`Weak`](std::sync::Weak).
            #[doc(alias = $notify_alias)]
            pub fn $notify(&self, handler: impl FnOnce(Completion) + Send + 'static) -> Result<()> {
                self.live().notify(WorkQueue::$queue, handler)
            }

            /// A descriptor for `poll` or `epoll`. When it is readable, call
            #[doc = concat!("[`", stringify!($poll), "`](Self::", stringify!($poll), ") until that gives `None`.")]
            #[doc(alias = $event_alias)]
            pub fn $event_fd(&self) -> Result<BorrowedFd<'_>> {
                self.live().event_fd(WorkQueue::$queue)
            }
        }
    };
}

macro_rules! send_methods {
    ($type:ident) => {
        queue_methods! {
            $type, Send, "a send or an RDMA operation",
            "A failure is an error. The completions of any earlier sends are dropped.",
            post_send "VipPostSend", poll_send "VipSendDone", wait_send "VipSendWait",
            notify_send "VipSendNotify", send_event_fd "VipxSendEventFd",
            wait_send_async, send, send_async
        }
    };
}

macro_rules! recv_methods {
    ($type:ident) => {
        queue_methods! {
            $type, Recv, "a receive",
            "It gives the next message, which is in an earlier buffer if one was still posted. A failure is an error, whose [fault](Error::fault) is [`Flushed`](crate::Fault::Flushed) if the VI is not connected.",
            post_recv "VipPostRecv", poll_recv "VipRecvDone", wait_recv "VipRecvWait",
            notify_recv "VipRecvNotify", recv_event_fd "VipxRecvEventFd",
            wait_recv_async, recv, recv_async
        }
    };
}

send_methods!(Vi);
recv_methods!(Vi);
send_methods!(SendQueue);
recv_methods!(RecvQueue);
