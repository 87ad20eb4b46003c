//! A VI for many tasks or threads, and the future that each of its operations gives.

use std::fmt;
use std::ops::Deref;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use crate::api::connection::deref_to_connection;
use crate::api::descriptor::without_buffers;
use crate::api::task::budget::{Budget, yield_now};
use crate::api::task::dispatcher::{Dispatcher, Look, Outcome, Standing, Ticket};
use crate::api::task::spin::Spin;
use crate::os::park::{block_on, block_until, deadline_after};
use crate::via::error::Result;
use crate::{
    Batch, BatchTransfer, Completion, Connection, Descriptor, Refused, SendQueue, Vi, WorkQueue,
};

/// A connected VI that many tasks or threads use at once. Each operation is a [`Transfer`], which
/// gives the completion of just that operation. Clones share the VI. See [`Vi::into_shared`].
///
/// Each receive needs its buffer in advance. For messages of unknown size, [split](Vi::split) the VI
/// and share only [its send queue](SharedSendQueue).
///
/// ```
/// async fn ask(vi: vipl::SharedVi) -> vipl::Result<Vec<u8>> {
///     let answer = vi.recv(vec![0; 4096]);
///     vi.send(b"question".to_vec()).await?;
///     Ok(answer.await?.into_buffer().into_vec())
/// }
/// ```
#[derive(Clone)]
pub struct SharedVi {
    sender: SharedSendQueue,
    receives: Arc<Dispatcher>,
}

/// The sending half of a VI, for many tasks or threads at once, as in a server that reads requests in
/// one task and answers them from others. Clones share it. See [`SendQueue::into_shared`].
pub struct SharedSendQueue {
    connection: Connection,
    sends: Arc<Dispatcher>,
}

deref_to_connection!(SharedSendQueue);

impl Deref for SharedVi {
    type Target = Connection;

    fn deref(&self) -> &Connection {
        &self.sender
    }
}

impl Vi {
    /// Gives each operation from now on a future of its own. Connect the VI first. This is refused
    /// while either queue holds a descriptor.
    pub fn into_shared(self) -> Result<SharedVi, Refused<Self>> {
        for queue in [WorkQueue::Send, WorkQueue::Recv] {
            if let Err(error) = self.live.check_drained(queue) {
                return Err(Refused::new(self, error));
            }
        }
        Ok(SharedVi {
            receives: Dispatcher::new(self.live.handle, WorkQueue::Recv),
            sender: SharedSendQueue::new(self.connection),
        })
    }
}

impl SendQueue {
    /// Like [`Vi::into_shared`], for this half alone. The other keeps all its methods.
    pub fn into_shared(self) -> Result<SharedSendQueue, Refused<Self>> {
        if let Err(error) = self.live.check_drained(WorkQueue::Send) {
            return Err(Refused::new(self, error));
        }
        Ok(SharedSendQueue::new(self.connection))
    }
}

impl SharedVi {
    /// Posts a send, an RDMA operation or an atomic. They start in the order of these calls.
    pub fn send(&self, work: impl Into<Descriptor>) -> Transfer {
        self.sender.send(work)
    }

    /// Starts a batch of RDMA reads and writes, and returns at once. Its copies are made on the
    /// library's threads, and other work on the VI can pass between its ranges.
    ///
    /// Every range is checked first. If one is out of bounds or lacks a right, the batch is refused,
    /// nothing is posted, and the connection lives on. The VI must be reliable, and the peer's VI must
    /// [allow](crate::ViBuilder::access) the access.
    pub fn send_batch(&self, batch: Batch) -> BatchTransfer {
        self.sender.send_batch(batch)
    }

    /// Posts a receive. Messages go to the receives in the order of these calls.
    ///
    /// Dropping the transfer, as a timeout or a `select!` does, loses no message. Its buffer stays
    /// posted, and the next receive gives the message in that buffer. If that receive is a new call,
    /// its own `work` is not needed, and is dropped.
    pub fn recv(&self, work: impl Into<Descriptor>) -> Transfer {
        Transfer::start(self, &self.receives, work.into())
    }
}

impl SharedSendQueue {
    fn new(connection: Connection) -> Self {
        Self { sends: Dispatcher::new(connection.live.handle, WorkQueue::Send), connection }
    }

    /// Like [`SharedVi::send`].
    pub fn send(&self, work: impl Into<Descriptor>) -> Transfer {
        Transfer::start(self, &self.sends, work.into())
    }

    /// Like [`SharedVi::send_batch`].
    pub fn send_batch(&self, batch: Batch) -> BatchTransfer {
        BatchTransfer::start(self.clone(), batch)
    }
}

impl Clone for SharedSendQueue {
    fn clone(&self) -> Self {
        Self { connection: self.share(), sends: self.sends.clone() }
    }
}

impl fmt::Debug for SharedVi {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("SharedVi").field(&**self).finish()
    }
}

impl fmt::Debug for SharedSendQueue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("SharedSendQueue").field(&self.connection).finish()
    }
}

/// One operation on a [`SharedVi`]. Await it, or [`wait`](Self::wait) for it. A failure is an error,
/// which holds the buffers. A transfer keeps its VI alive.
///
/// The operation is already posted, and goes on if this is dropped. A send's buffers are then dropped
/// once it has finished, and a receive's message [goes to the next receive](SharedVi::recv).
///
/// ```
/// fn send_all(vi: &vipl::SharedVi, lines: Vec<String>) -> vipl::Result<()> {
///     let transfers: Vec<vipl::Transfer> = lines.into_iter().map(|line| vi.send(line)).collect();
///     for transfer in transfers {
///         transfer.wait()?;
///     }
///     Ok(())
/// }
/// ```
#[must_use = "dropping a transfer discards its outcome"]
pub struct Transfer {
    connection: Connection,
    dispatcher: Arc<Dispatcher>,
    /// `None` once it has given its outcome.
    ticket: Option<Ticket>,
    spin: Spin,
    budget: Budget,
}

impl Transfer {
    fn start(connection: &Connection, dispatcher: &Arc<Dispatcher>, work: Descriptor) -> Self {
        let post = |work| connection.live.post_to_wait(dispatcher.queue(), work).map(drop);
        Self {
            ticket: Some(dispatcher.start(work, post)),
            connection: connection.share(),
            dispatcher: dispatcher.clone(),
            spin: Spin::default(),
            budget: Budget::default(),
        }
    }

    /// Blocks the thread until the operation has finished.
    pub fn wait(mut self) -> Result<Completion, Refused<Descriptor>> {
        block_on(|waker| self.poll_outcome(&Context::from_waker(waker)))
    }

    /// Like [`wait`](Self::wait), for at most `timeout`. The outer error is a
    /// [`Timeout`](crate::ErrorKind::Timeout), and holds the transfer, which goes on. Wait for it
    /// again, drop it, or [abort](Connection::abort) the connection to get its buffers back at once.
    ///
    /// Async code uses its executor's timer on `&mut transfer`.
    pub fn wait_timeout(
        mut self,
        timeout: Duration,
    ) -> Result<Result<Completion, Refused<Descriptor>>, Refused<Self>> {
        let poll = |waker: &_| self.poll_outcome(&Context::from_waker(waker));
        match block_until(deadline_after(Some(timeout)), poll) {
            Some(outcome) => Ok(outcome),
            None => {
                let error = self.connection.timed_out("a transfer", timeout);
                Err(Refused::new(self, error))
            }
        }
    }

    /// Awaits it for the library itself, which does not put the NIC in async use.
    pub(crate) async fn outcome(mut self) -> Outcome {
        std::future::poll_fn(|context| self.poll_outcome(context)).await
    }

    fn poll_outcome(&mut self, context: &Context<'_>) -> Poll<Outcome> {
        let ticket = self.ticket.expect("a transfer was polled after it had finished");
        let polled = self.look(ticket, context);
        if polled.is_ready() {
            self.ticket = None;
        }
        polled
    }

    fn look(&self, ticket: Ticket, context: &Context<'_>) -> Poll<Outcome> {
        let dispatcher = &self.dispatcher;
        let policy = &self.connection.live.spin[dispatcher.queue() as usize];
        let mut standing = dispatcher.take(ticket, None);
        // The queue finishes in order, so only the oldest transfer has a reason to spin.
        if matches!(standing, Standing::Next) && self.spin.is_wanted(policy) {
            dispatcher.dispatch(Look::Spin).map_err(without_buffers)?;
            standing = dispatcher.take(ticket, None);
            if matches!(standing, Standing::Next) && self.spin.goes_on(policy, Instant::now()) {
                return yield_now(context);
            }
        }
        if !matches!(standing, Standing::Finished(_)) {
            standing = dispatcher.take(ticket, Some(context.waker()));
        }
        if let Standing::Finished(outcome) = standing {
            self.spin.on_ready(policy);
            return Poll::Ready(outcome);
        }
        self.spin.on_sleep(policy);
        dispatcher.dispatch(Look::Arm).map_err(without_buffers)?;
        Poll::Pending
    }
}

impl Future for Transfer {
    type Output = Result<Completion, Refused<Descriptor>>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        self.connection.live.use_async();
        let budget = std::mem::take(&mut self.budget);
        let polled = budget.poll(context, || self.poll_outcome(context));
        self.budget = budget;
        polled
    }
}

impl Drop for Transfer {
    fn drop(&mut self) {
        if let Some(ticket) = self.ticket {
            self.dispatcher.abandon(ticket);
        }
    }
}

impl fmt::Debug for Transfer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Transfer")
            .field("vi", &self.connection.id())
            .field("queue", &self.dispatcher.queue())
            .finish()
    }
}
