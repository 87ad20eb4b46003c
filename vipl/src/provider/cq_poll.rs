//! Taking entries from a completion queue. A poll visits only the VIs that have had traffic lately.
//! The quiet ones are armed, and the progress thread makes them active again.

use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::task::{Poll, Waker};
use std::time::Duration;

use super::blocking::{Blocked, give_way, is_time_to_give_way, spin, timed_out};
use super::cq::{Cq, CqHandler};
use super::nic::{Object, PROCESS};
use super::vi::{Vi, with_vi};
use super::worker::Job;
use crate::link::Glance;
use crate::os::park::{block_until, deadline_after};
use crate::via::attributes::WorkQueue;
use crate::via::error::{Error, Result};
use crate::via::handle::Handle;
use crate::via::path::Path;

/// A VI stops being visited when its idleness reaches this.
const IDLENESS_LIMIT: u32 = 1 << 16;

/// What each entry from another VI adds to a VI's idleness.
const PER_ENTRY: u64 = 64;

/// Up to this many VIs stay active however long the whole queue is idle.
const FEW: usize = 8;

type Entry = (Handle, WorkQueue);

impl Cq {
    #[inline]
    fn pop(&mut self) -> Option<Entry> {
        let entry = std::iter::from_fn(|| self.entries.pop_front())
            .find(|&(vi, _)| Vi::slots().is_live(vi))?;
        self.empty_polls = 0;
        Some(entry)
    }

    /// The next VI to visit, and what a fruitless visit adds to its idleness.
    #[inline]
    fn next_to_visit(&mut self, arming: bool) -> Option<(Handle, u32)> {
        let len = self.active.len();
        let index = if self.next_visit < len { self.next_visit } else { 0 };
        let (vi, seen) = self.active.get_mut(index)?;
        self.next_visit = index + 1;
        let others = (self.total - std::mem::replace(seen, self.total)).min(16) * PER_ENTRY;
        let crowd = if len <= FEW {
            0
        } else if arming {
            len * 256
        } else {
            len
        };
        Some((*vi, others as u32 + crowd as u32))
    }
}

/// Visits each active VI at most once, until there is an entry. With a waker or an event descriptor
/// the VIs are armed, and an empty queue is sure to be reported when it fills.
#[inline]
fn sweep(
    handle: Handle,
    waker: Option<&Waker>,
    may_take: impl Fn(&Cq) -> bool,
) -> Result<(Option<Entry>, u32)> {
    let mut cq = Cq::lock(handle)?;
    let arming = waker.is_some() || cq.readiness.has_event();
    let mut visits = cq.active.len();
    loop {
        if may_take(&cq) {
            if let Some(entry) = cq.pop() {
                return Ok((Some(entry), 0));
            }
        } else {
            visits = 0;
        }
        let Some((vi, idleness)) = (visits != 0).then(|| cq.next_to_visit(arming)).flatten() else {
            break;
        };
        visits -= 1;
        // The poll that gives way is a full one, which also notices a pipe that has failed.
        if !arming && !is_time_to_give_way(cq.empty_polls.wrapping_add(1)) {
            // This is against the lock order, but entering never waits.
            match Vi::enter(vi).map_or(Glance::Other, |mut vi| vi.visit_briefly(handle, idleness)) {
                Glance::Received(..) => {
                    (cq.total, cq.empty_polls) = (cq.total + 1, 0);
                    return Ok((Some((vi, WorkQueue::Recv)), 0));
                }
                Glance::Nothing => continue,
                Glance::Other => {}
            }
        }
        drop(cq);
        let stays = with_vi(vi, |vi| vi.visit(handle, idleness, arming));
        cq = Cq::lock(handle)?;
        if stays.is_err() {
            cq.deactivate(vi);
        }
    }
    if cq.entries.is_empty() {
        cq.readiness.lower();
    }
    waker.inspect(|waker| cq.readiness.sleepers.add(waker));
    cq.empty_polls = cq.empty_polls.wrapping_add(1);
    Ok((None, cq.empty_polls))
}

impl Vi {
    /// Looks for one short message. Its entry goes straight to the caller, and not through the CQ.
    #[inline(always)]
    fn visit_briefly(&mut self, cq: Handle, idleness: u32) -> Glance {
        let side = self.side_for(cq);
        let idleness = self.sides[side].idleness.saturating_add(idleness);
        if self.sides[WorkQueue::Recv as usize].cq != cq || idleness >= IDLENESS_LIMIT {
            return Glance::Other;
        }
        let found = self.glance(Path::General);
        match found {
            Glance::Received(_, status) => {
                self.endpoint.recv.finish(status);
                self.endpoint.recv.take_news();
                self.sides[side].idleness = 0;
            }
            Glance::Nothing => self.sides[side].idleness = idleness,
            Glance::Other => {}
        }
        found
    }

    #[inline(never)]
    fn visit(&mut self, cq: Handle, idleness: u32, arming: bool) {
        if arming {
            self.arm()
        } else {
            self.poll()
        }
        let side = self.side_for(cq);
        // A costlier poll is given up sooner.
        let weight = if self.link.as_ref().is_some_and(|link| link.batches()) { 8 } else { 1 };
        self.sides[side].idleness =
            self.sides[side].idleness.saturating_add(idleness.saturating_mul(weight));
        if self.sides[side].is_active
            && (self.sides[side].idleness >= IDLENESS_LIMIT || self.link.is_none())
        {
            self.sides[side].is_active = false;
            Cq::lock(cq).into_iter().for_each(|mut cq| cq.deactivate(self.handle));
            self.arm();
        }
    }
}

/// `VipCQDone`.
#[inline]
pub fn cq_done(cq: Handle) -> Result<Option<(Handle, WorkQueue)>> {
    let (entry, empty_polls) = sweep(cq, None, |_| true)?;
    give_way(empty_polls);
    Ok(entry)
}

/// Takes an entry, or has `waker` called when there may be one.
pub fn cq_poll(cq: Handle, waker: &Waker) -> Poll<Result<(Handle, WorkQueue)>> {
    sweep(cq, Some(waker), |_| true)
        .map(|(entry, _)| entry)
        .transpose()
        .map_or(Poll::Pending, Poll::Ready)
}

pub(crate) fn forget_cq_waker(cq: Handle, waker: &Waker) {
    Cq::lock(cq).into_iter().for_each(|mut cq| cq.readiness.sleepers.remove(waker));
}

/// `VipCQWait`.
pub fn cq_wait(cq: Handle, timeout: Option<Duration>) -> Result<(Handle, WorkQueue)> {
    if let Some(result) =
        spin(timeout, || sweep(cq, None, |_| true).map(|(entry, _)| entry).transpose())
    {
        return result;
    }
    let (_blocked, mut used) = (Blocked::new(), None);
    let result =
        block_until(deadline_after(timeout), |waker| cq_poll(cq, used.insert(waker.clone())));
    used.inspect(|waker| forget_cq_waker(cq, waker));
    result.unwrap_or_else(|| Err(timed_out("a completion")))
}

/// `VipCQNotify`.
pub fn cq_notify(handle: Handle, handler: CqHandler) -> Result<()> {
    let mut woken = Default::default();
    let mut cq = Cq::lock(handle)?;
    PROCESS.get().check_awake()?;
    if cq.worker.is_none() {
        cq.worker = Some(
            cq.owner.nic.threads.start("vipl-notify-cq", move |waker| next_call(handle, waker))?,
        );
    }
    cq.handlers.push_back(handler);
    cq.readiness.nudge(&mut woken);
    Ok(())
}

fn next_call(handle: Handle, waker: &Waker) -> Poll<Option<Job>> {
    // The entry and its handler are taken in one step, so this only fills the queue.
    loop {
        let Ok(mut cq) = Cq::lock(handle) else { return Poll::Ready(None) };
        if !cq.handlers.is_empty()
            && let Some((vi, queue)) = cq.pop()
            && let Some(handler) = cq.handlers.pop_front()
        {
            let nic = cq.owner.nic.handle;
            return Poll::Ready(Some(Box::new(move || handler(nic, vi, queue))));
        }
        if cq.readiness.sleepers.has(waker) {
            return Poll::Pending;
        }
        cq.readiness.sleepers.add(waker);
        let is_wanted = !cq.handlers.is_empty();
        drop(cq);
        if is_wanted {
            let _ = sweep(handle, Some(waker), |cq| cq.entries.is_empty());
        }
    }
}

/// `VipxCQEventFd`.
pub fn cq_event(cq: Handle) -> Result<RawFd> {
    let mut cq = Cq::lock(cq)?;
    PROCESS.get().check_awake()?;
    let flag =
        cq.readiness.event().map_err(|error| Error::system("make an event descriptor", &error))?;
    Ok(flag.as_fd().as_raw_fd())
}
