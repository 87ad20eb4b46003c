//! The future of a batch.

use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use async_task::Task;

use super::Batch;
use super::run::run;
use crate::api::task::background::BATCHES;
use crate::api::task::budget::Budget;
use crate::os::park::{block_on, block_until, deadline_after};
use crate::via::error::Result;
use crate::{Connection, Refused, SharedSendQueue};

/// A [`Batch`] that is under way. Await it, or [`wait`](Self::wait) for it. Either gives the batch back,
/// also in an error. It goes on whether or not it is polled, and it keeps its VI alive.
///
/// Dropping it cancels the batch. Up to 8 MiB may be posted already, and those are still moved. The
/// batch's memory is released once they have been, or once the connection is
/// [aborted](Connection::abort).
///
/// ```
/// use std::time::Duration;
/// use vipl::{Batch, SharedVi};
///
/// /// Gives up on a peer that takes more than a second. The batch comes back in any case.
/// fn within_a_second(vi: &SharedVi, batch: Batch) -> Result<Batch, vipl::Refused<Batch>> {
///     vi.send_batch(batch).wait_timeout(Duration::from_secs(1)).unwrap_or_else(|late| {
///         vi.abort();
///         late.into_inner().wait()
///     })
/// }
/// ```
#[must_use = "dropping a batch's transfer cancels it"]
pub struct BatchTransfer {
    task: Task<Result<Batch, Refused<Batch>>>,
    connection: Connection,
    budget: Budget,
}

impl BatchTransfer {
    pub(crate) fn start(queue: SharedSendQueue, batch: Batch) -> Self {
        let (connection, is_small) = (queue.share(), batch.is_small());
        let future = run(queue, batch);
        let task = if is_small { BATCHES.start_here(future) } else { BATCHES.spawn(future) };
        Self { task, connection, budget: Budget::default() }
    }

    /// Blocks the thread until the batch has finished.
    pub fn wait(mut self) -> Result<Batch, Refused<Batch>> {
        block_on(|waker| poll_task(&mut self.task, waker))
    }

    /// Like [`Transfer::wait_timeout`](crate::Transfer::wait_timeout).
    pub fn wait_timeout(
        mut self,
        timeout: Duration,
    ) -> Result<Result<Batch, Refused<Batch>>, Refused<Self>> {
        match block_until(deadline_after(Some(timeout)), |waker| poll_task(&mut self.task, waker)) {
            Some(outcome) => Ok(outcome),
            None => {
                let error = self.connection.timed_out("a batch", timeout);
                Err(Refused::new(self, error))
            }
        }
    }
}

fn poll_task<T>(task: &mut Task<T>, waker: &Waker) -> Poll<T> {
    Pin::new(task).poll(&mut Context::from_waker(waker))
}

impl Future for BatchTransfer {
    type Output = Result<Batch, Refused<Batch>>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let Self { task, connection, budget } = self.get_mut();
        connection.live.use_async();
        budget.poll(context, || poll_task(task, context.waker()))
    }
}

impl fmt::Debug for BatchTransfer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("BatchTransfer").field("vi", &self.connection.id()).finish()
    }
}
