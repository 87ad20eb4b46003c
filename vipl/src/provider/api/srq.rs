//! The calls on a shared receive queue.

use std::task::Poll;

use crate::link::admit;
use crate::os::heap;
use crate::provider::handlers::Job;
use crate::provider::nic::{Counted, Nic, Uses, check_limit};
use crate::provider::object::Object;
use crate::provider::srq::{LowWaterHandler, Srq};
use crate::provider::vi::{Vi, queue_is_full, with_vi};
use crate::via::attributes::WorkQueue;
use crate::via::descriptor::DescriptorAddress;
use crate::via::error::{Error, Result};
use crate::via::handle::Handle;
use crate::via::limits::{MAX_CQS, MAX_QUEUE_DEPTH};
use crate::via::path::Path;
use crate::via::region::MemHandle;

use crate::via::tables::pins::Pins;

/// `VipxCreateSrq`.
pub fn create_srq(nic: Handle, ptag: Handle) -> Result<Handle> {
    let nic = Nic::find(nic)?;
    let mut tables = nic.tables()?;
    let uses = Uses::ptag(nic.ptag_key(ptag)?);
    check_limit(tables.srqs.len() + 1, MAX_CQS, "shared receive queues")?;
    let make = |handle, owner| Srq::new(owner, Pins::new(handle, nic.context.nic, ptag));
    let handle = nic.insert(&mut tables.srqs, make, |srq| Counted::new(srq, uses))?;
    tables.acquire(uses);
    Ok(handle)
}

/// `VipxPostSrqRecv`.
///
/// # Safety
/// As for `post`.
pub unsafe fn srq_post(handle: Handle, descriptor: DescriptorAddress, region: u64) -> Result<()> {
    let mut srq = Srq::lock(handle)?;
    if srq.descriptors.len() == MAX_QUEUE_DEPTH {
        return Err(queue_is_full());
    }
    heap::reserve(&mut srq.descriptors).map_err(Error::memory)?;
    let admitted = admit(&mut srq.pins, descriptor, region, WorkQueue::Recv, Path::General);
    let Some((posted, _)) = admitted else {
        return Err(Error::parameter(srq.pins.report_misplaced(descriptor, region as MemHandle)));
    };
    srq.descriptors.push_back(posted);
    let mut next = srq.next_to_serve();
    drop(srq);
    while let Some(vi) = next {
        let _ = with_vi(vi, Vi::deliver_waiting);
        next = Srq::find(handle).and_then(|mut srq| srq.next_to_serve());
    }
    Ok(())
}

/// `VipxSrqReclaim`: takes back the newest descriptor that no VI has drawn.
pub fn srq_reclaim(srq: Handle) -> Result<Option<DescriptorAddress>> {
    Ok(Srq::lock(srq)?.descriptors.pop_back().map(|posted| posted.address))
}

/// `VipxQuerySrq`: how many descriptors no VI has drawn.
pub fn srq_len(srq: Handle) -> Result<usize> {
    Ok(Srq::lock(srq)?.descriptors.len())
}

/// `VipxSrqNotify`.
pub fn srq_notify(handle: Handle, level: usize, handler: LowWaterHandler) -> Result<()> {
    let srq = &mut *Srq::lock(handle)?;
    if !(1..=MAX_QUEUE_DEPTH).contains(&level) {
        let why = format!("the low-water level {level} is not from 1 to {MAX_QUEUE_DEPTH}");
        return Err(Error::parameter(why));
    }
    srq.reserve_handler().map_err(Error::memory)?;
    srq.notify.start(&srq.owner.context.threads, "vipl-notify-srq", move |_| next_call(handle))?;
    srq.notify_below(level, handler);
    Ok(())
}

fn next_call(handle: Handle) -> Poll<Option<Job>> {
    let Some(mut srq) = Srq::find(handle) else { return Poll::Ready(None) };
    let Some(handler) = srq.notify.handlers.pop_front() else { return Poll::Pending };
    let nic = srq.owner.context.nic;
    Poll::Ready(Some(Box::new(move || handler(nic))))
}
