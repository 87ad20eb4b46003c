//! A VI's two work queues: posting descriptors, and taking their completions. A whole VI and its
//! halves get their methods from the same two macros.

use std::os::fd::BorrowedFd;
use std::task::{Context, Poll};
use std::time::Duration;

use crate::api::connection::deref_to_connection;
use crate::provider::{self, NextMessage};
use crate::via::error::{Error, Result};
use crate::{Completion, Connection, Descriptor, Refused, Vi, WorkQueue};

/// The half of a VI that sends. See [`Vi::split`].
#[derive(Debug)]
pub struct SendQueue {
    pub(crate) connection: Connection,
}

/// The half of a VI that receives. See [`Vi::split`].
#[derive(Debug)]
pub struct RecvQueue {
    connection: Connection,
}

deref_to_connection!(SendQueue, RecvQueue);

impl Vi {
    /// Splits the VI into halves for two threads or tasks. It lasts until both are dropped.
    ///
    /// ```
    /// fn count_answers(vi: vipl::Vi, questions: Vec<String>) -> vipl::Result<usize> {
    ///     let (mut sender, mut receiver) = vi.split();
    ///     let counter = std::thread::spawn(move || {
    ///         std::iter::from_fn(|| receiver.recv_up_to(4096).ok()).count()
    ///     });
    ///     for question in questions {
    ///         sender.send(question)?;
    ///     }
    ///     Ok(counter.join().unwrap())
    /// }
    /// ```
    pub fn split(self) -> (SendQueue, RecvQueue) {
        (SendQueue { connection: self.share() }, RecvQueue { connection: self.connection })
    }
}

impl SendQueue {
    /// Puts the VI together again. This fails if the halves are not of the same one.
    pub fn reunite(self, other: RecvQueue) -> Result<Vi, Refused<(Self, RecvQueue)>> {
        if self.id() != other.id() {
            let error = Error::parameter("the halves belong to different VIs");
            return Err(Refused::new((self, other), error));
        }
        Ok(Vi { connection: self.connection })
    }
}

macro_rules! send_methods {
    ($handle:ty) => {
        /// The send queue.
        impl $handle {
            /// Posts a send or an RDMA operation and waits, without limit. A failure is an error. The
            /// completions of any earlier sends are dropped.
            pub fn send(
                &mut self,
                work: impl Into<Descriptor>,
            ) -> Result<Completion, Refused<Descriptor>> {
                self.live.transfer(WorkQueue::Send, work.into())
            }

            /// Like [`send`](Self::send). If the future is dropped after its first poll, the work
            /// stays posted, and nothing is lost.
            pub async fn send_async(
                &mut self,
                work: impl Into<Descriptor>,
            ) -> Result<Completion, Refused<Descriptor>> {
                self.live.transfer_async(WorkQueue::Send, work.into()).await
            }

            /// Posts a send or an RDMA operation, and returns at once. Faults show in its completion.
            /// What is over a [limit](crate::limits) is refused here, and the connection lives on.
            #[doc(alias = "VipPostSend")]
            #[inline]
            pub fn post_send(
                &self,
                work: impl Into<Descriptor>,
            ) -> Result<(), Refused<Descriptor>> {
                self.live.post(WorkQueue::Send, work.into()).map(drop)
            }

            /// Takes the oldest descriptor off the send queue, if it has finished.
            #[doc(alias = "VipSendDone")]
            #[inline]
            pub fn poll_send(&self) -> Option<Completion> {
                self.live.poll(WorkQueue::Send)
            }

            /// Waits for the oldest descriptor to finish, well or not, and takes it off the send
            /// queue. This fails at once if nothing is posted, or if the queue has a
            /// [`Cq`](crate::Cq).
            #[doc(alias = "VipSendWait")]
            pub fn wait_send(&self, timeout: impl Into<Option<Duration>>) -> Result<Completion> {
                self.live.wait(WorkQueue::Send, timeout.into())
            }

            /// Like [`wait_send`](Self::wait_send). Dropping the future changes nothing, so this is
            /// the one to use in a `select`.
            pub async fn wait_send_async(&self) -> Result<Completion> {
                self.live.wait_async(WorkQueue::Send).await
            }

            /// Like [`wait_send_async`](Self::wait_send_async), for a future that you write yourself.
            /// Only the task that called it last is woken.
            pub fn poll_wait_send(&self, context: &mut Context<'_>) -> Poll<Result<Completion>> {
                self.live.poll_next(WorkQueue::Send, context)
            }

            /// Has the send queue's next completion given to `handler`, on the queue's own thread.
            /// The queue owns the handler, so let that reach the VI through a
            /// [`Weak`](std::sync::Weak).
            #[doc(alias = "VipSendNotify")]
            pub fn notify_send(
                &self,
                handler: impl FnOnce(Completion) + Send + 'static,
            ) -> Result<()> {
                self.live.notify(WorkQueue::Send, handler)
            }

            /// An fd for `poll` or `epoll`. When it is readable, call
            /// [`poll_send`](Self::poll_send) until that gives `None`.
            #[doc(alias = "VipxSendEventFd")]
            pub fn send_event_fd(&self) -> Result<BorrowedFd<'_>> {
                self.live.event_fd(WorkQueue::Send)
            }
        }
    };
}

macro_rules! recv_methods {
    ($handle:ty) => {
        /// The receive queue.
        impl $handle {
            /// Posts a receive and waits, without limit. It gives the next message, which is in an
            /// earlier buffer if one was still posted. A failure is an error, whose
            /// [fault](Error::fault) is [`Flushed`](crate::Fault::Flushed) if the VI is not connected.
            pub fn recv(
                &mut self,
                work: impl Into<Descriptor>,
            ) -> Result<Completion, Refused<Descriptor>> {
                self.live.transfer(WorkQueue::Recv, work.into())
            }

            /// Like [`recv`](Self::recv). If the future is dropped after its first poll, the work
            /// stays posted, and nothing is lost.
            pub async fn recv_async(
                &mut self,
                work: impl Into<Descriptor>,
            ) -> Result<Completion, Refused<Descriptor>> {
                self.live.transfer_async(WorkQueue::Recv, work.into()).await
            }

            /// Posts a receive, and returns at once. Faults show in its completion.
            #[doc(alias = "VipPostRecv")]
            #[inline]
            pub fn post_recv(
                &self,
                work: impl Into<Descriptor>,
            ) -> Result<(), Refused<Descriptor>> {
                self.live.post(WorkQueue::Recv, work.into()).map(drop)
            }

            /// Takes the oldest descriptor off the receive queue, if it has finished.
            #[doc(alias = "VipRecvDone")]
            #[inline]
            pub fn poll_recv(&self) -> Option<Completion> {
                self.live.poll(WorkQueue::Recv)
            }

            /// Waits for the oldest descriptor to finish, well or not, and takes it off the receive
            /// queue. This fails at once if nothing is posted, or if the queue has a
            /// [`Cq`](crate::Cq).
            #[doc(alias = "VipRecvWait")]
            pub fn wait_recv(&self, timeout: impl Into<Option<Duration>>) -> Result<Completion> {
                self.live.wait(WorkQueue::Recv, timeout.into())
            }

            /// Like [`wait_recv`](Self::wait_recv). Dropping the future changes nothing, so this is
            /// the one to use in a `select`.
            pub async fn wait_recv_async(&self) -> Result<Completion> {
                self.live.wait_async(WorkQueue::Recv).await
            }

            /// Like [`wait_recv_async`](Self::wait_recv_async), for a future that you write yourself.
            /// Only the task that called it last is woken.
            pub fn poll_wait_recv(&self, context: &mut Context<'_>) -> Poll<Result<Completion>> {
                self.live.poll_next(WorkQueue::Recv, context)
            }

            /// Has the receive queue's next completion given to `handler`, on the queue's own thread.
            /// The queue owns the handler, so let that reach the VI through a
            /// [`Weak`](std::sync::Weak).
            #[doc(alias = "VipRecvNotify")]
            pub fn notify_recv(
                &self,
                handler: impl FnOnce(Completion) + Send + 'static,
            ) -> Result<()> {
                self.live.notify(WorkQueue::Recv, handler)
            }

            /// An fd for `poll` or `epoll`. When it is readable, call
            /// [`poll_recv`](Self::poll_recv) until that gives `None`.
            #[doc(alias = "VipxRecvEventFd")]
            pub fn recv_event_fd(&self) -> Result<BorrowedFd<'_>> {
                self.live.event_fd(WorkQueue::Recv)
            }
        }

        /// Messages of unknown size. A message waits for these calls only on a VI with
        /// [flow control](crate::ViAttributes::flow_control), which is the default.
        impl $handle {
            /// Waits for the next message, without limit, and receives it into a new buffer that just
            /// fits. If a receive is still posted, it gives the message in that one.
            ///
            /// A message of more than `limit` bytes is an error with the [fault](Error::fault)
            /// [`Length`](crate::Fault::Length). It stays where it is: receive it after all, or
            /// disconnect. Other failures are those of [`recv`](Self::recv).
            pub fn recv_up_to(&mut self, limit: usize) -> Result<Completion> {
                self.live.post_to_fit(provider::probe(self.live.handle, None)?, limit)?;
                Ok(self.wait_recv(None)?.check()?)
            }

            /// Like [`recv_up_to`](Self::recv_up_to). Dropping the future loses nothing: the next
            /// call gives the message.
            pub async fn recv_up_to_async(&mut self, limit: usize) -> Result<Completion> {
                self.live.post_to_fit(self.live.probe_async().await?, limit)?;
                Ok(self.wait_recv_async().await?.check()?)
            }

            /// Waits for a message, and gives its length without receiving it. For an RDMA write with
            /// immediate data that is 0. A timeout of zero only looks.
            ///
            /// It fails while the receive queue holds a descriptor, which would take the message. If
            /// the VI is not connected, the [fault](Error::fault) is
            /// [`Flushed`](crate::Fault::Flushed).
            #[doc(alias = "peek")]
            pub fn probe_recv(&self, timeout: impl Into<Option<Duration>>) -> Result<usize> {
                message_len(provider::probe(self.live.handle, timeout.into()))
            }

            /// Like [`probe_recv`](Self::probe_recv). Dropping the future changes nothing.
            pub async fn probe_recv_async(&self) -> Result<usize> {
                message_len(self.live.probe_async().await)
            }

            /// Like [`probe_recv_async`](Self::probe_recv_async), for a future that you write
            /// yourself. Only the task that called it last is woken.
            pub fn poll_probe_recv(&self, context: &mut Context<'_>) -> Poll<Result<usize>> {
                self.live.poll_probe(&self.live.probe_waiter, context).map(message_len)
            }
        }
    };
}

send_methods!(Vi);
recv_methods!(Vi);
send_methods!(SendQueue);
recv_methods!(RecvQueue);

fn message_len(probed: Result<NextMessage>) -> Result<usize> {
    match probed? {
        NextMessage::Held(len) => Ok(len),
        NextMessage::ReceivePosted => Err(Error::state(
            "the receive queue holds a descriptor, which gets the next message; take its completion first",
        )),
    }
}
