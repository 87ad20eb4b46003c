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
use crate::{Connection, Refused, SharedSendQueue, provider};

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
    /// `None` once it has given its outcome.
    task: Option<Task<Result<Batch, Refused<Batch>>>>,
    connection: Connection,
    budget: Budget,
}

impl BatchTransfer {
    pub(crate) fn start(queue: SharedSendQueue, batch: Batch) -> Self {
        let (connection, is_small) = (queue.share(), batch.is_small());
        let future = run(queue, batch);
        let task = if is_small { BATCHES.start_here(future) } else { BATCHES.spawn(future) };
        Self { task: Some(task), connection, budget: Budget::default() }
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

fn poll_task<T>(task: &mut Option<Task<T>>, waker: &Waker) -> Poll<T> {
    let running = task.as_mut().expect("a batch's transfer was polled after it had finished");
    let polled = Pin::new(running).poll(&mut Context::from_waker(waker));
    if polled.is_ready() {
        *task = None;
    }
    polled
}

impl Future for BatchTransfer {
    type Output = Result<Batch, Refused<Batch>>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let Self { task, connection, budget } = self.get_mut();
        connection.live.use_async();
        budget.poll(context, || poll_task(task, context.waker()))
    }
}

/// The task owns the VI too, so this keeps the VI until the task has gone. Otherwise a thread of the
/// batches could be left to disconnect it, and the process's exit does not wait for those.
impl Drop for BatchTransfer {
    fn drop(&mut self) {
        let Some(task) = self.task.take() else { return };
        let mut cancel = Box::pin(task.cancel());
        let mut poll = move |waker: &Waker| cancel.as_mut().poll(&mut Context::from_waker(waker));
        // The first poll cancels the task. In a forked child, the VI and the task's thread are gone.
        let vi = &self.connection.live;
        if poll(Waker::noop()).is_ready() || provider::vi_state(vi.handle).is_err() {
            return;
        }
        let connection = self.connection.share();
        vi.bindings.ptag.nic().tear_down(move || {
            block_on(poll);
            drop(connection);
        });
    }
}

impl fmt::Debug for BatchTransfer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("BatchTransfer").field("vi", &self.connection.id()).finish()
    }
}
