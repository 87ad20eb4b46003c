//! Posting descriptors and taking them back. Nothing here takes the NIC mutex until it must sleep.

use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::task::{Poll, Waker};
use std::time::Duration;

use super::blocking::{block_on_vi, give_way, is_time_to_give_way, spin, timed_out};
use super::nic::{Object, PROCESS};
use super::vi::{Vi, ViHandler, with_vi};
use super::worker::Job;
use crate::link::endpoint::admit;
use crate::link::{End, Glance};
use crate::os::park::deadline_after;
use crate::via::attributes::{ViState, WorkQueue};
use crate::via::descriptor::DescriptorAddress;
use crate::via::error::{Error, ErrorCode, Result};
use crate::via::handle::Handle;
use crate::via::limits::MAX_QUEUE_DEPTH;
use crate::via::path::Path::{self, General, Inline};
use crate::via::pins::TRUSTED;
use crate::via::queue::Posted;
use crate::via::region::MemHandle;
use crate::via::status::{Operation, Status};

const SENDS_PER_POLL: u64 = 64;

// A queue's room doubles, so one that has room is below its limit.
const _: () = assert!(MAX_QUEUE_DEPTH.is_power_of_two());

/// What a look at the head of a work queue found.
#[derive(Clone, Copy, Debug)]
pub enum Dequeued {
    /// The head has not finished.
    NotDone,
    /// Nothing is posted, so nothing will finish.
    Empty,
    /// The head had finished, well or not, and has left the queue.
    Done(DescriptorAddress, Status),
}

/// `VipPostSend` and `VipPostRecv`.
///
/// # Safety
/// If the descriptor lies in `region`, it may be read and written until it is dequeued.
#[inline(always)]
pub unsafe fn post(
    vi: Handle,
    queue: WorkQueue,
    descriptor: DescriptorAddress,
    region: MemHandle,
) -> Result<()> {
    // SAFETY: as the caller promises.
    unsafe { post_in(vi, queue, descriptor, region.into()) }
}

/// Like `post`. With `TRUSTED` for a region, every refusal is an error, and changes nothing.
///
/// # Safety
/// As for `post`. A trusted descriptor is whole and aligned.
#[inline(always)]
pub(crate) unsafe fn post_in(
    vi: Handle,
    queue: WorkQueue,
    descriptor: DescriptorAddress,
    region: u64,
) -> Result<()> {
    if let Some(mut vi) = Vi::enter(vi)
        && vi.post_briefly(queue, descriptor, region)
    {
        return Ok(());
    }
    post_in_full(vi, descriptor, region, queue)
}

#[cold]
#[inline(never)]
fn post_in_full(
    vi: Handle,
    descriptor: DescriptorAddress,
    region: u64,
    queue: WorkQueue,
) -> Result<()> {
    with_vi(vi, |vi| vi.post(queue, descriptor, region))?
}

impl Vi {
    /// The commonest posts, which leave nobody to be told. False if the descriptor was not queued.
    #[inline(always)]
    fn post_briefly(
        &mut self,
        queue: WorkQueue,
        descriptor: DescriptorAddress,
        region: u64,
    ) -> bool {
        let (Some(link), endpoint) = (&mut self.link, &mut self.endpoint) else { return false };
        if queue == WorkQueue::Recv {
            if endpoint.pool.is_some() || link.is_stalled() || !endpoint.recv.has_room() {
                return false;
            }
            let posted = admit(&mut endpoint.pins, descriptor, region, queue, Inline);
            return posted.map(|posted| endpoint.recv.push_in_room(posted)).is_some();
        }
        // A stream must now and then read its credits, or they would wake the progress thread.
        if !self.sides[queue as usize].is_quiet()
            || endpoint.counters.sent.is_multiple_of(SENDS_PER_POLL)
        {
            return false;
        }
        // With earlier sends still to reap it is a stream, and an unarmed VI is soon served.
        let lazily = !endpoint.send.is_empty() && !self.pace.is_armed;
        let is_sent = link.send_at_once(endpoint, descriptor, region, lazily, Inline);
        if is_sent {
            endpoint.send.take_news();
        }
        is_sent
    }

    fn post(&mut self, queue: WorkQueue, descriptor: DescriptorAddress, region: u64) -> Result<()> {
        if queue == WorkQueue::Recv && self.endpoint.pool.is_some() {
            return Err(Error::state(
                "this VI takes its receives from a shared receive queue; post them there",
            ));
        }
        if self.endpoint.queue(queue).len() == MAX_QUEUE_DEPTH {
            return self.refuse(queue, descriptor, region, ErrorCode::ViOverrun);
        }
        if queue == WorkQueue::Send
            && self.link.as_mut().is_some_and(|link| {
                link.send_at_once(&mut self.endpoint, descriptor, region, false, General)
            })
        {
            self.announce(queue);
            if self.endpoint.counters.sent % SENDS_PER_POLL == 1 {
                self.poll();
            }
            return Ok(());
        }
        let Some(posted) = admit(&mut self.endpoint.pins, descriptor, region, queue, General)
        else {
            return self.refuse(queue, descriptor, region, ErrorCode::PostDescriptor);
        };
        self.endpoint.queue(queue).push(posted);
        match (queue, &self.link) {
            (WorkQueue::Send, Some(_)) => self.push(),
            (WorkQueue::Recv, Some(link)) if link.is_stalled() => self.deliver_held(),
            (WorkQueue::Recv, _) if self.state != ViState::Error || self.flush_at.is_some() => {}
            _ => self.flush_posted(queue),
        }
        Ok(())
    }

    #[cold]
    fn flush_posted(&mut self, queue: WorkQueue) {
        self.endpoint.flush(queue);
        self.digest();
    }

    #[cold]
    fn refuse(
        &mut self,
        queue: WorkQueue,
        descriptor: DescriptorAddress,
        region: u64,
        code: ErrorCode,
    ) -> Result<()> {
        if region == TRUSTED {
            return Err(Error::resource(format!(
                "the queue already holds {MAX_QUEUE_DEPTH} descriptors"
            )));
        }
        let operation = if queue == WorkQueue::Send { Operation::Send } else { Operation::Receive };
        self.endpoint.raise(code, operation, Some(descriptor));
        self.end_connection(End::BrokenHere);
        self.digest();
        Ok(())
    }

    #[inline(always)]
    fn take_head(&mut self, queue: WorkQueue) -> Option<Dequeued> {
        let &Posted { address, status, .. } = self.endpoint.queue(queue).pop()?;
        self.pace.empty_polls = 0;
        Some(Dequeued::Done(address, status))
    }

    /// The commonest looks. `None` if it takes a full poll to tell.
    #[inline(always)]
    fn done_at_once(&mut self, queue: WorkQueue, path: Path) -> Option<Dequeued> {
        if self.endpoint.queue(queue).has_finished() {
            return self.take_head(queue);
        }
        // The poll that gives way is a full one, which also notices a pipe that has failed.
        let empty_polls = self.pace.empty_polls.wrapping_add(1);
        if queue == WorkQueue::Send
            || !self.sides[queue as usize].is_quiet()
            || is_time_to_give_way(empty_polls)
        {
            return None;
        }
        let (found, empty_polls) = match self.glance(path) {
            Glance::Received(descriptor, status) => {
                self.endpoint.recv.skip();
                (Dequeued::Done(descriptor, status), 0)
            }
            Glance::Nothing => (Dequeued::NotDone, empty_polls),
            Glance::Other => return None,
        };
        self.pace.empty_polls = empty_polls;
        Some(found)
    }

    /// `look` does the work, if the head has not finished yet.
    #[inline(always)]
    fn dequeue(&mut self, queue: WorkQueue, look: impl FnOnce(&mut Self)) -> Dequeued {
        if !self.endpoint.queue(queue).has_finished() {
            look(self);
        }
        if let Some(found) = self.take_head(queue) {
            return found;
        }
        self.sides[queue as usize].readiness.lower();
        let may_draw =
            queue == WorkQueue::Recv && self.endpoint.pool.is_some() && self.link.is_some();
        if self.endpoint.queue(queue).is_empty() && !may_draw {
            Dequeued::Empty
        } else {
            Dequeued::NotDone
        }
    }

    #[inline(always)]
    fn done(&mut self, queue: WorkQueue) -> Dequeued {
        self.dequeue(queue, |vi| {
            if vi.sides[queue as usize].readiness.has_event() { vi.arm() } else { vi.poll() }
        })
    }

    #[inline]
    fn look_while_waiting(&mut self, queue: WorkQueue) -> Dequeued {
        if !self.endpoint.queue(queue).has_finished() {
            self.count_as_polled();
        }
        self.done_at_once(queue, General).unwrap_or_else(|| self.done(queue))
    }

    fn poll_queue(&mut self, queue: WorkQueue, waker: &Waker) -> Poll<Dequeued> {
        match self.dequeue(queue, Self::arm) {
            Dequeued::NotDone => {
                self.sides[queue as usize].readiness.sleepers.add(waker);
                Poll::Pending
            }
            found => Poll::Ready(found),
        }
    }

    #[inline]
    fn check_unbound(&self, queue: WorkQueue) -> Result<()> {
        match self.sides[queue as usize].cq.is_null() {
            true => Ok(()),
            false => {
                Err(Error::resource("this work queue is bound to a completion queue; wait on that"))
            }
        }
    }
}

/// The commonest cases of `done`, in code to be inlined. `None` if it takes that to tell.
#[inline(always)]
pub fn done_inline(vi: Handle, queue: WorkQueue) -> Option<Dequeued> {
    Vi::enter(vi)?.done_at_once(queue, Inline)
}

/// `VipSendDone` and `VipRecvDone`.
pub fn done(vi: Handle, queue: WorkQueue) -> Result<Dequeued> {
    let (found, empty_polls) = with_vi(vi, |vi| {
        if let Some(found) = vi.done_at_once(queue, General) {
            return (found, 0);
        }
        let found = vi.done(queue);
        vi.pace.empty_polls =
            vi.pace.empty_polls.wrapping_add(matches!(found, Dequeued::NotDone).into());
        (found, vi.pace.empty_polls)
    })?;
    give_way(empty_polls);
    Ok(found)
}

/// `VipSendWait` and `VipRecvWait`. The result is never `NotDone`.
pub fn wait(vi: Handle, queue: WorkQueue, timeout: Option<Duration>) -> Result<Dequeued> {
    let look =
        || match with_vi(vi, |vi| vi.check_unbound(queue).map(|()| vi.look_while_waiting(queue))) {
            Ok(Ok(Dequeued::NotDone)) => None,
            Ok(result) => Some(result),
            Err(error) => Some(Err(error)),
        };
    spin(timeout, look).unwrap_or_else(|| {
        block_on_vi(vi, deadline_after(timeout), |vi, waker| vi.poll_queue(queue, waker))?
            .ok_or_else(|| timed_out("a descriptor"))
    })
}

/// Like `wait`, but has `waker` called rather than sleeping.
pub fn poll(vi: Handle, queue: WorkQueue, waker: &Waker) -> Poll<Result<Dequeued>> {
    with_vi(vi, |vi| vi.check_unbound(queue).map(|()| vi.poll_queue(queue, waker)))??.map(Ok)
}

/// Takes back a waker that is no longer waiting.
pub fn forget_waker(vi: Handle, waker: &Waker) {
    let _ = with_vi(vi, |vi| vi.forget_sleeper(waker));
}

/// `VipSendNotify` and `VipRecvNotify`.
pub fn notify(handle: Handle, queue: WorkQueue, handler: ViHandler) -> Result<()> {
    // A refused handler is dropped after the lock, as it may own this very VI.
    let mut handler = Some(handler);
    with_vi(handle, |vi| {
        vi.check_unbound(queue)?;
        PROCESS.get().check_awake()?;
        let side = &mut vi.sides[queue as usize];
        if side.worker.is_none() {
            let name =
                if queue == WorkQueue::Send { "vipl-notify-send" } else { "vipl-notify-recv" };
            side.worker = Some(
                vi.owner.nic.threads.start(name, move |waker| next_call(handle, queue, waker))?,
            );
        }
        side.handlers.extend(handler.take());
        side.readiness.nudge(&mut vi.woken);
        Ok(())
    })?
}

fn next_call(handle: Handle, queue: WorkQueue, waker: &Waker) -> Poll<Option<Job>> {
    let next = with_vi(handle, |vi| {
        if !vi.sides[queue as usize].handlers.is_empty()
            && let Dequeued::Done(descriptor, status) = vi.dequeue(queue, Vi::arm)
            && let Some(handler) = vi.sides[queue as usize].handlers.pop_front()
        {
            let nic = vi.owner.nic.handle;
            return Poll::Ready(Some(Box::new(move || handler(nic, descriptor, status)) as Job));
        }
        vi.sides[queue as usize].readiness.sleepers.add(waker);
        Poll::Pending
    });
    next.unwrap_or(Poll::Ready(None))
}

/// `VipxSendEventFd` and `VipxRecvEventFd`.
pub fn queue_event(vi: Handle, queue: WorkQueue) -> Result<RawFd> {
    with_vi(vi, |vi| {
        vi.check_unbound(queue)?;
        PROCESS.get().check_awake()?;
        let flag = vi.sides[queue as usize]
            .readiness
            .event()
            .map_err(|error| Error::system("make an event descriptor", &error))?;
        Ok(flag.as_fd().as_raw_fd())
    })?
}
