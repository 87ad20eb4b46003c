//! Waiting on a VI. Each `poll_*` never blocks: without a waker it only does a turn of
//! work, and with one it has that called when there may be a result.

use std::ops::ControlFlow::{Break, Continue};
use std::task::{Poll, Waker};
use std::time::Duration;

use super::work::forget_waker;
use crate::os::park::{Wait, block_until, deadline_after};
use crate::provider::process::{Blocked, check_awake};
use crate::provider::vi::{Demand, Dequeued, NextMessage, Vi, with_vi};
use crate::provider::wait::{block_on_vi, spin, timed_out};
use crate::via::attributes::WorkQueue;
use crate::via::close_reason::CloseReason;
use crate::via::error::{Error, Result};
use crate::via::handle::Handle;
use crate::via::status::Fault;

#[inline]
fn poll_vi<T>(
    handle: Handle,
    waker: Option<&Waker>,
    poll: impl Fn(&mut Vi, Option<&Waker>) -> Poll<Result<T>>,
) -> Poll<Result<T>> {
    let Some(waker) = waker else { return with_vi(handle, |vi| poll(vi, None))? };
    let first = with_vi(handle, |vi| match vi.driver_for(waker) {
        None => Break(poll(vi, Some(waker))),
        // Once the driver has woken the task, the result is there, and all else can wait.
        Some(driver) => match poll(vi, None) {
            Poll::Pending => Continue(driver),
            ready => Break(ready),
        },
    });
    match first? {
        Break(polled) => polled,
        Continue(driver) => {
            let watching = driver.watch(waker);
            with_vi(handle, |vi| vi.with_driver(&driver, watching, |vi| poll(vi, Some(waker))))?
        }
    }
}

/// From now on, a task that waits on the VI is woken by its executor's I/O driver where it can be.
#[cfg(feature = "tokio")]
pub(crate) fn use_driver(vi: Handle, register: crate::os::driver::Register) {
    let _ = with_vi(vi, |vi| vi.use_driver(register));
}

/// Spins, and then sleeps, until `poll` is ready.
#[inline]
fn block<T>(
    handle: Handle,
    timeout: Option<Duration>,
    what: &str,
    poll: impl Fn(&mut Vi, Option<&Waker>) -> Poll<Result<T>>,
) -> Result<T> {
    let look = |vi: &mut Vi| match poll(vi, None) {
        Poll::Ready(result) => Ok((Some(result?), 0)),
        Poll::Pending => Ok((None, vi.empty_polls)),
    };
    if let Some(found) = spin(timeout, || with_vi(handle, look)?)? {
        return Ok(found);
    }
    block_on_vi(handle, deadline_after(timeout), |vi, waker| poll(vi, Some(waker)))?
        .unwrap_or_else(|| Err(timed_out(what)))
}

/// `VipSendWait` and `VipRecvWait`. The result is never `NotDone`.
pub fn wait(vi: Handle, queue: WorkQueue, timeout: Option<Duration>) -> Result<Dequeued> {
    block(vi, timeout, "a descriptor", |vi, waker| {
        vi.poll_completion(queue, waker, Wait::Exclusive)
    })
}

/// Like `wait`.
pub(crate) fn poll(vi: Handle, queue: WorkQueue, waker: Option<&Waker>) -> Poll<Result<Dequeued>> {
    poll_vi(vi, waker, |vi, waker| vi.poll_completion(queue, waker, Wait::Shared))
}

/// Fails if `wait` would, so that the caller need post nothing.
#[inline]
pub(crate) fn check_can_wait(vi: Handle, queue: WorkQueue) -> Result<()> {
    with_vi(vi, |vi| vi.check_unbound(queue))?
}

/// See `Vi::done_or_flush`.
pub(crate) fn done_or_flush(vi: Handle, queue: WorkQueue) -> Result<Dequeued> {
    with_vi(vi, |vi| vi.done_or_flush(queue))
}

/// Like `done`, but it moves no data.
pub(crate) fn take_finished(vi: Handle, queue: WorkQueue) -> Option<Dequeued> {
    with_vi(vi, |vi| vi.take_head(queue)).ok()?
}

/// Waits for a message that has no receive.
pub(crate) fn probe(vi: Handle, timeout: Option<Duration>) -> Result<NextMessage> {
    block(vi, timeout, "a message", Vi::poll_probe)
}

pub(crate) fn poll_probe(vi: Handle, waker: Option<&Waker>) -> Poll<Result<NextMessage>> {
    poll_vi(vi, waker, Vi::poll_probe)
}

/// Waits until a stream's next message could be delivered without the peer's program.
pub(crate) fn wait_for_room(vi: Handle, demand: Demand, timeout: Option<Duration>) -> Result<()> {
    block(vi, timeout, "the peer to read", |vi, waker| vi.poll_room(demand, waker))
}

pub(crate) fn poll_room(vi: Handle, demand: Demand, waker: Option<&Waker>) -> Poll<Result<()>> {
    poll_vi(vi, waker, |vi, waker| vi.poll_room(demand, waker))
}

/// Whether it has unfinished sends, and the process is not suspended, so that they can still leave.
pub(crate) fn is_sending(vi: Handle) -> bool {
    check_awake().is_ok() && with_vi(vi, |vi| vi.endpoint.send.unfinished() != 0).unwrap_or(false)
}

/// Why the VI's last connection has ended, if it has.
pub fn close_reason(vi: Handle) -> Option<CloseReason> {
    with_vi(vi, |vi| vi.close_reason()).ok()?
}

/// See `Vi::explain`.
#[cold]
pub(crate) fn explain(vi: Handle, fault: Fault) -> Error {
    with_vi(vi, |vi| vi.explain(fault)).unwrap_or_else(|_| fault.into())
}

/// It may last as long as the connection, so it leaves the data and the pipe's wake-ups to others.
pub(crate) fn wait_closed(vi: Handle, timeout: Option<Duration>) -> Result<CloseReason> {
    let (_blocked, mut used) = (Blocked::new(), None);
    let result =
        block_until(deadline_after(timeout), |waker| poll_closed(vi, used.insert(waker.clone())));
    if let Some(waker) = used {
        forget_waker(vi, &waker);
    }
    result.unwrap_or_else(|| Err(timed_out("the end of the connection")))
}

pub(crate) fn poll_closed(vi: Handle, waker: &Waker) -> Poll<Result<CloseReason>> {
    with_vi(vi, |vi| vi.poll_end(waker))?
}
