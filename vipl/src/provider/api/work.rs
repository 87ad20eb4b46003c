//! Posting descriptors and taking them back. Nothing here takes the NIC mutex until it must sleep.

use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::task::{Poll, Waker};

use crate::os::park::Wait;
use crate::os::readiness::Readiness;
use crate::provider::handlers::Job;
use crate::provider::object::Object;
use crate::provider::process::check_awake;
use crate::provider::vi::{Dequeued, Vi, ViHandler, with_vi};
use crate::provider::wait::yield_if_due;
use crate::via::attributes::WorkQueue;
use crate::via::descriptor::{DescriptorAddress, control};
use crate::via::error::{Error, Result};
use crate::via::handle::Handle;
use crate::via::path::Path;
use crate::via::region::MemHandle;
use crate::via::tables::pins::Pins;

/// The commonest cases of `post`, in code to be inlined. False if `post` itself is needed.
///
/// # Safety
/// As for `post`.
#[inline(always)]
pub unsafe fn post_inline(
    vi: Handle,
    queue: WorkQueue,
    descriptor: DescriptorAddress,
    region: u64,
) -> bool {
    // A closure here would be shared by both queues, and not inlined.
    let Some(mut vi) = Vi::enter(vi) else { return false };
    vi.post_inline(queue, descriptor, region)
}

/// `VipPostSend` and `VipPostRecv`. `region` is a `MemHandle`, or `TRUSTED`, with which every refusal
/// is an error and changes nothing.
///
/// # Safety
/// If the descriptor lies in `region`, it may be read and written until it is dequeued. A trusted
/// descriptor is whole and aligned.
#[inline(never)]
pub unsafe fn post(
    vi: Handle,
    queue: WorkQueue,
    descriptor: DescriptorAddress,
    region: u64,
) -> Result<()> {
    with_vi(vi, |vi| vi.post(queue, descriptor, region, false))?
}

/// `VipxPostAtomic`.
///
/// # Safety
/// As for `post`.
#[inline(never)]
pub unsafe fn post_atomic(vi: Handle, descriptor: DescriptorAddress, region: u64) -> Result<()> {
    with_vi(vi, |vi| vi.post(WorkQueue::Send, descriptor, region, true))?
}

/// The ranges that a send or an RDMA write would read, if it were posted now.
///
/// # Safety
/// As for `post`.
pub unsafe fn sources(
    vi: Handle,
    address: DescriptorAddress,
    region: MemHandle,
) -> Vec<Range<usize>> {
    let list = |pins: &mut Pins| {
        let count = pins.descriptor(address, region.into(), 0, Path::General)?.segment_count();
        let descriptor = pins.descriptor(address, region.into(), count, Path::General)?;
        let first = match descriptor.control() & !(control::IMMEDIATE | control::FENCE) {
            control::OP_SENDRECV => 0,
            control::OP_RDMA_WRITE => 1,
            _ => return None,
        };
        let segments = (first..count).map(|index| descriptor.segment(index));
        let spans = segments.filter(|it| pins.covers(it.region, it.span(), Path::General));
        Some(spans.map(|it| it.span().address..it.span().address + it.span().len).collect())
    };
    Vi::find(vi).and_then(|mut vi| list(&mut vi.endpoint.pins)).unwrap_or_default()
}

/// The commonest cases of `done`, in code to be inlined. `None` if `done` itself is needed.
#[inline(always)]
pub fn done_inline(vi: Handle, queue: WorkQueue) -> Option<Dequeued> {
    Vi::enter(vi)?.done_inline(queue, Path::Inline)
}

/// `VipSendDone` and `VipRecvDone`.
pub fn done(vi: Handle, queue: WorkQueue) -> Result<Dequeued> {
    let (found, empty_polls) = with_vi(vi, |vi| vi.done(queue))?;
    yield_if_due(empty_polls);
    Ok(found)
}

/// Takes back a waker that is no longer waiting.
pub fn forget_waker(vi: Handle, waker: &Waker) {
    let _ = with_vi(vi, |vi| vi.completions.forget_sleeper(waker));
}

/// `VipSendNotify` and `VipRecvNotify`.
pub fn notify(handle: Handle, queue: WorkQueue, handler: ViHandler) -> Result<()> {
    // A refused handler is dropped after this lock, as it may own this very VI.
    let vi = &mut *Vi::lock(handle)?;
    vi.check_unbound(queue)?;
    let name = if queue == WorkQueue::Send { "vipl-notify-send" } else { "vipl-notify-recv" };
    let notify = &mut vi.completions.of(queue).notify;
    notify.start(&vi.owner.context.threads, name, move |waker| next_call(handle, queue, waker))?;
    notify.push(handler);
    Ok(())
}

fn next_call(handle: Handle, queue: WorkQueue, waker: &Waker) -> Poll<Option<Job>> {
    let next = with_vi(handle, |vi| {
        if !vi.completions.of(queue).notify.is_pending() {
            return Poll::Pending;
        }
        let Poll::Ready(Ok(Dequeued::Done(descriptor, status))) =
            vi.poll_completion(queue, Some(waker), Wait::Shared)
        else {
            // An empty queue may yet be posted to.
            vi.completions.of(queue).readiness.sleepers.add(waker);
            return Poll::Pending;
        };
        let nic = vi.owner.context.nic;
        let Some(handler) = vi.completions.of(queue).notify.handlers.pop_front() else {
            return Poll::Ready(None);
        };
        Poll::Ready(Some(Box::new(move || handler(nic, descriptor, status)) as Job))
    });
    next.unwrap_or(Poll::Ready(None))
}

/// `VipxSendEventFd` and `VipxRecvEventFd`.
pub fn queue_event(vi: Handle, queue: WorkQueue) -> Result<RawFd> {
    with_vi(vi, |vi| {
        vi.check_unbound(queue)?;
        event_fd(&mut vi.completions.of(queue).readiness)
    })?
}

pub(super) fn event_fd(readiness: &mut Readiness) -> Result<RawFd> {
    check_awake()?;
    let flag = readiness.event().map_err(|error| Error::system("make an event fd", &error))?;
    Ok(flag.as_fd().as_raw_fd())
}
