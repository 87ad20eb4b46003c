//! Shared receive queues. A VI draws a descriptor when a message arrives, and from then on it is an
//! ordinary receive of that VI.

use std::collections::VecDeque;
use std::sync::Arc;
use std::task::{Poll, Waker};

use rustc_hash::FxHashSet;

use super::nic::{Counted, Nic, Object, Owner, PROCESS, count, object, too_many};
use super::ptag::ptag_key;
use super::vi::{Vi, with_vi};
use super::worker::{Job, Worker};
use crate::link::endpoint::{ReceivePool, admit};
use crate::os::park::{Sleepers, Wakeups};
use crate::via::attributes::WorkQueue;
use crate::via::descriptor::DescriptorAddress;
use crate::via::error::{Error, Result};
use crate::via::handle::Handle;
use crate::via::limits::{MAX_CQS, MAX_QUEUE_DEPTH};
use crate::via::path::Path;
use crate::via::pins::Pins;
use crate::via::queue::Posted;
use crate::via::region::MemHandle;

/// A handler for `VipxSrqNotify`. It gets the NIC.
pub type LowWaterHandler = Box<dyn FnOnce(Handle) + Send>;

pub(super) struct Srq {
    pub(super) owner: Owner,
    pub(super) pins: Pins,
    pub(super) descriptors: VecDeque<Posted>,
    /// The VIs that have a message waiting, in the order in which they found the queue empty.
    starved: VecDeque<Handle>,
    is_starved: FxHashSet<Handle>,
    /// Each handler runs once fewer descriptors than its level are left.
    pub(super) handlers: Vec<(usize, LowWaterHandler)>,
    pub(super) due: VecDeque<LowWaterHandler>,
    sleepers: Sleepers,
    pub(super) worker: Option<Arc<Worker>>,
}

object!(Srq, "shared receive queue");

/// One VI's access to the queue.
struct Tap {
    srq: Handle,
    vi: Handle,
}

impl ReceivePool for Tap {
    fn take(&mut self) -> Option<Posted> {
        // The only sleeper is our own notify thread, so it may be woken under the VI's lock.
        let mut woken = Wakeups::default();
        let mut srq = Srq::slots().lock(self.srq)?;
        let posted = srq.descriptors.pop_front();
        if posted.is_none() && srq.is_starved.insert(self.vi) {
            srq.starved.push_back(self.vi);
        }
        srq.check_level(&mut woken);
        posted
    }
}

impl Srq {
    pub(super) fn tap(srq: Handle, vi: Handle) -> Box<dyn ReceivePool> {
        Box::new(Tap { srq, vi })
    }

    fn check_level(&mut self, woken: &mut Wakeups) {
        let left = self.descriptors.len();
        self.due.extend(
            self.handlers.extract_if(.., |(level, _)| left < *level).map(|(_, handler)| handler),
        );
        if !self.due.is_empty() {
            self.sleepers.release(woken);
        }
    }

    /// The next starved VI, if there is a descriptor for it.
    fn next_to_feed(&mut self) -> Option<Handle> {
        self.descriptors.front()?;
        self.starved.pop_front().inspect(|vi| {
            self.is_starved.remove(vi);
        })
    }
}

/// `VipxCreateSrq`.
pub fn create_srq(nic: Handle, ptag: Handle) -> Result<Handle> {
    let nic = Nic::find(nic)?;
    let mut tables = nic.tables()?;
    let ptag_key = ptag_key(&nic, ptag)?;
    if tables.srqs.len() == MAX_CQS {
        return Err(too_many("shared receive queues", MAX_CQS));
    }
    let handle = Srq::register(&nic, tables.srqs.vacant_key(), |handle, owner| {
        let (descriptors, starved, is_starved, handlers, due, sleepers) = Default::default();
        Srq {
            owner,
            pins: Pins::new(handle, nic.handle, ptag),
            descriptors,
            starved,
            is_starved,
            handlers,
            due,
            sleepers,
            worker: None,
        }
    })?;
    tables.srqs.insert(Counted { handle, users: 0, ptag: ptag_key });
    count(&mut tables.ptags, ptag_key, 1);
    Ok(handle)
}

/// `VipxPostSrqRecv`.
///
/// # Safety
/// As for `post`.
pub unsafe fn srq_post(
    srq: Handle,
    descriptor: DescriptorAddress,
    region: MemHandle,
) -> Result<()> {
    // SAFETY: as the caller promises.
    unsafe { srq_post_in(srq, descriptor, region.into()) }
}

/// # Safety
/// As for `post_in`.
pub(crate) unsafe fn srq_post_in(
    handle: Handle,
    descriptor: DescriptorAddress,
    region: u64,
) -> Result<()> {
    let mut srq = Srq::lock(handle)?;
    if srq.descriptors.len() == MAX_QUEUE_DEPTH {
        return Err(Error::resource(format!(
            "the queue already holds {MAX_QUEUE_DEPTH} descriptors"
        )));
    }
    let posted = admit(&mut srq.pins, descriptor, region, WorkQueue::Recv, Path::General);
    srq.descriptors.push_back(posted.ok_or_else(|| {
        Error::parameter(crate::via::error::ErrorCode::PostDescriptor.to_string()).logged()
    })?);
    let mut next = srq.next_to_feed();
    drop(srq);
    while let Some(vi) = next {
        let _ = with_vi(vi, Vi::deliver_held);
        next = Srq::slots().lock(handle).and_then(|mut srq| srq.next_to_feed());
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
    let mut woken = Wakeups::default();
    let mut srq = Srq::lock(handle)?;
    if !(1..=MAX_QUEUE_DEPTH).contains(&level) {
        return Err(Error::parameter(format!(
            "the low-water level {level} is not from 1 to {MAX_QUEUE_DEPTH}"
        )));
    }
    PROCESS.get().check_awake()?;
    if srq.worker.is_none() {
        srq.worker = Some(
            srq.owner
                .nic
                .threads
                .start("vipl-notify-srq", move |waker| next_call(handle, waker))?,
        );
    }
    srq.handlers.push((level, handler));
    srq.check_level(&mut woken);
    Ok(())
}

fn next_call(handle: Handle, waker: &Waker) -> Poll<Option<Job>> {
    let Ok(mut srq) = Srq::lock(handle) else { return Poll::Ready(None) };
    let Some(handler) = srq.due.pop_front() else {
        srq.sleepers.add(waker);
        return Poll::Pending;
    };
    let nic = srq.owner.nic.handle;
    Poll::Ready(Some(Box::new(move || handler(nic))))
}
