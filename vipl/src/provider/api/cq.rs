//! The calls on a completion queue. A poll visits only the VIs that have had traffic lately. The
//! quiet ones are armed, and the progress thread makes them active again.

use std::collections::VecDeque;
use std::os::fd::RawFd;
use std::sync::Arc;
use std::task::{Poll, Waker};
use std::time::{Duration, Instant};

use super::work::event_fd;
use crate::link::Polled;
use crate::os::futex::Parker;
use crate::os::park::{Deadline, Wait, deadline_after};
use crate::provider::cq::{Cq, CqHandler, Entry, reserve};
use crate::provider::handlers::Job;
use crate::provider::nic::{Counted, Nic, Uses, check_limit};
use crate::provider::object::Object;
use crate::provider::policy::cq_activity::FEW;
use crate::provider::policy::spin::ends_turn;
use crate::provider::process::Blocked;
use crate::provider::vi::{Vi, Visit, with_vi};
use crate::provider::wait::{sleep, spin, timed_out, yield_if_due};
use crate::transport::{Sleeper, WaitSource};
use crate::via::attributes::WorkQueue;
use crate::via::error::Result;
use crate::via::handle::Handle;
use crate::via::limits::MAX_CQS;

/// `VipCreateCQ`.
pub fn create_cq(nic: Handle, size: usize) -> Result<Handle> {
    let (nic, mut entries) = (Nic::find(nic)?, VecDeque::new());
    reserve(&mut entries, size)?;
    let cqs = &mut nic.tables()?.cqs;
    check_limit(cqs.len() + 1, MAX_CQS, "completion queues")?;
    nic.insert(cqs, |_, owner| Cq::new(owner, entries), |cq| Counted::new(cq, Uses::default()))
}

/// `VipResizeCQ`. No entry is lost, whatever the size.
pub fn resize_cq(cq: Handle, size: usize) -> Result<()> {
    Cq::lock(cq)?.resize(size)
}

/// Visits each active VI at most once, until `take` finds an entry. With a waker or an event
/// fd the VIs are armed, and an empty queue is sure to be reported when it fills. It also
/// says how many polls in a row have been in vain.
#[inline]
fn sweep(
    handle: Handle,
    waker: Option<(&Waker, Wait)>,
    mut take: impl FnMut(&mut Cq) -> Option<Entry>,
) -> Result<(Option<Entry>, u32)> {
    let mut cq = Cq::lock(handle)?;
    let arms = waker.is_some() || cq.readiness.has_event();
    let (mut visits, mut has_moved_data) = (cq.active_len(), false);
    if arms {
        cq.arming.on_polling_stopped();
    }
    loop {
        if let Some(entry) = take(&mut cq) {
            return Ok((Some(entry), 0));
        }
        if visits == 0 {
            break;
        }
        visits -= 1;
        let Some((vi, cost)) = cq.next_visit(arms) else { break };
        let visit = if arms {
            Visit::Arm
        } else if cq.count_visit(handle) {
            Visit::PollAndDisarm
        } else {
            Visit::Poll
        };
        if !arms && !ends_turn(cq.empty_polls.wrapping_add(1)) {
            // This takes the VI after the CQ, against the lock order. That is safe, as it never waits.
            let locked = Vi::enter(vi).or_else(|| Vi::try_lock(vi));
            match locked.map_or(Polled::Unknown, |mut vi| vi.visit_inline(handle, cost)) {
                Polled::Received => {
                    cq.bypass();
                    return Ok((Some((vi, WorkQueue::Recv)), 0));
                }
                Polled::Empty => continue,
                Polled::Unknown => {}
            }
        }
        drop(cq);
        let visited = with_vi(vi, |vi| vi.visit(handle, cost, visit));
        cq = Cq::lock(handle)?;
        let Ok(visited) = visited else {
            cq.deactivate(vi);
            continue;
        };
        has_moved_data |= visited.has_moved_data;
        // A tick may have ended the watch while the lock was released.
        if visited.relies_on_cq {
            cq.watch(handle);
        }
    }
    cq.readiness.lower();
    if let Some((waker, wait)) = waker {
        cq.readiness.sleepers.add_as(waker, wait);
    }
    cq.empty_polls = if has_moved_data { 0 } else { cq.empty_polls.wrapping_add(1) };
    Ok((None, cq.empty_polls))
}

#[inline]
fn pop(cq: &mut Cq) -> Option<Entry> {
    cq.pop(Vi::is_live)
}

/// `VipCQDone`.
#[inline]
pub fn cq_done(cq: Handle) -> Result<Option<(Handle, WorkQueue)>> {
    let (entry, empty_polls) = sweep(cq, None, pop)?;
    yield_if_due(empty_polls);
    Ok(entry)
}

/// Takes an entry. If there is none, any `waker` is called when there may be one.
pub fn cq_poll(cq: Handle, waker: Option<&Waker>) -> Poll<Result<(Handle, WorkQueue)>> {
    let (entry, _) = sweep(cq, waker.map(|waker| (waker, Wait::Shared)), pop)?;
    entry.map_or(Poll::Pending, |entry| Poll::Ready(Ok(entry)))
}

pub(crate) fn forget_cq_waker(cq: Handle, waker: &Waker) {
    if let Some(mut cq) = Cq::find(cq) {
        cq.readiness.sleepers.remove(waker);
    }
}

/// `VipCQWait`.
pub fn cq_wait(cq: Handle, timeout: Option<Duration>) -> Result<(Handle, WorkQueue)> {
    if let Some(entry) = spin(timeout, || sweep(cq, None, pop))? {
        return Ok(entry);
    }
    if timeout != Some(Duration::ZERO) {
        let device = Cq::lock(cq)?.owner.context.device.clone();
        let _ = device.mailbox.check_fds();
    }
    block_on_cq(cq, deadline_after(timeout))?.ok_or_else(|| timed_out("a completion"))
}

/// `None` means that the deadline passed.
fn block_on_cq(handle: Handle, deadline: Deadline) -> Result<Option<Entry>> {
    let (_blocked, parker) = (Blocked::new(), Arc::<Parker>::default());
    let waker = Waker::from(parker.clone());
    loop {
        let left = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
        if let (Some(entry), _) = sweep(handle, Some((&waker, Wait::Exclusive)), pop)? {
            return Ok(Some(entry));
        }
        let is_last = left == Some(Duration::ZERO);
        let mut sockets = Vec::new();
        if !is_last {
            sockets = borrow_sockets(handle, &parker);
            sleep(&parker, sockets.iter().map(|(_, socket)| socket), left);
        }
        // So that the work below does not wake this very thread.
        let is_alone = Cq::find(handle).is_some_and(|mut cq| {
            cq.readiness.sleepers.remove(&waker);
            !cq.readiness.has_waiters()
        });
        for (vi, socket) in sockets {
            let _ = with_vi(vi, |vi| vi.take_back(&socket, |cq| cq == handle && is_alone));
        }
        // An entry wakes only one sleeper. If that was this one, it must not time out without the entry.
        if is_last {
            return Ok(pop(&mut *Cq::lock(handle)?));
        }
    }
}

/// The only sleeper of a CQ with few active VIs waits on their sockets itself.
fn borrow_sockets(handle: Handle, parker: &Parker) -> Vec<(Handle, WaitSource)> {
    let active: Vec<_> = match Cq::find(handle) {
        Some(cq) if cq.active_len() <= FEW && cq.readiness.sleepers.len() == 1 => {
            cq.active().collect()
        }
        _ => Vec::new(),
    };
    let lend = |vi: &mut Vi| vi.lend(Sleeper { parker, has_several_pipes: true });
    active.into_iter().filter_map(|vi| Some((vi, with_vi(vi, lend).ok()??))).collect()
}

/// `VipCQNotify`.
pub fn cq_notify(handle: Handle, handler: CqHandler) -> Result<()> {
    let cq = &mut *Cq::lock(handle)?;
    cq.notify.start(&cq.owner.context.threads, "vipl-notify-cq", move |waker| {
        next_call(handle, waker)
    })?;
    cq.notify.push(handler);
    Ok(())
}

fn next_call(handle: Handle, waker: &Waker) -> Poll<Option<Job>> {
    // Only this thread takes handlers, so one that is there now is still there with its entry.
    if Cq::find(handle).is_some_and(|cq| !cq.notify.is_pending()) {
        return Poll::Pending;
    }
    let mut job = None;
    let swept = sweep(handle, Some((waker, Wait::Shared)), |cq| {
        let (vi, queue) = pop(cq)?;
        let (nic, handler) = (cq.owner.context.nic, cq.notify.handlers.pop_front()?);
        job = Some(Box::new(move || handler(nic, vi, queue)) as Job);
        Some((vi, queue))
    });
    if swept.is_ok() && job.is_none() { Poll::Pending } else { Poll::Ready(job) }
}

/// `VipxCQEventFd`.
pub fn cq_event(cq: Handle) -> Result<RawFd> {
    event_fd(&mut Cq::lock(cq)?.readiness)
}
