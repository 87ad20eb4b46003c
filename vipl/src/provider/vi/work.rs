//! Posting descriptors on a VI, and taking them back.

use super::connection::Connection;
use super::state::Vi;
use crate::heuristic::Heuristic;
use crate::link::{Polled, admit, admit_atomic};

use crate::provider::policy::batching::SENDS_PER_POLL;
use crate::provider::policy::spin::ends_turn;
use crate::transport::Flush;
use crate::via::attributes::WorkQueue;
use crate::via::descriptor::{CheckedDescriptor, DescriptorAddress};
use crate::via::error::{Error, ErrorCode, Result};
use crate::via::limits::MAX_QUEUE_DEPTH;
use crate::via::path::Path;
use crate::via::queue::Posted;
use crate::via::region::MemHandle;
use crate::via::status::{Operation, Status};
use crate::via::tables::pins::TRUSTED;

// The inline path checks only for room. A queue grows by doubling, so that also keeps it within its limit.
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

pub(crate) fn queue_is_full() -> Error {
    Error::resource(format!("the queue already holds {MAX_QUEUE_DEPTH} descriptors"))
}

/// Posting.
impl Vi {
    /// The inline path of `post`, taken only if nobody waits for the completion. False if the
    /// descriptor was not queued.
    #[inline(always)]
    pub(crate) fn post_inline(
        &mut self,
        queue: WorkQueue,
        address: DescriptorAddress,
        region: u64,
    ) -> bool {
        if queue == WorkQueue::Send && self.has_device() {
            return self.post_on_device(address, region);
        }
        let is_plain = match queue {
            WorkQueue::Send => {
                matches!(&self.connection, Connection::Connected(open) if open.link.is_idle())
                    && self.completions.of(queue).is_quiet()
                    && !self.is_due_to_poll()
            }
            WorkQueue::Recv => self.endpoint.srq.is_none(),
        };
        // A program with earlier sends still to dequeue is streaming, so waking the peer can wait.
        let is_stream = !self.endpoint.send.is_empty()
            && self.wakeup.is_polled()
            && Heuristic::LateDoorbell.is_on();
        let flush = if is_stream { Flush::Deferred } else { Flush::Now };
        let is_posted = is_plain
            && admit(&mut self.endpoint.pins, address, region, queue, Path::Inline)
                .is_some_and(|admitted| self.try_post(queue, admitted, flush, Path::Inline));
        if is_posted && queue == WorkQueue::Send {
            self.endpoint.send.take_completions();
        }
        is_posted
    }

    #[inline(always)]
    fn has_device(&self) -> bool {
        matches!(&self.connection, Connection::Connected(open) if open.link.has_device())
    }

    /// `post_inline` for a send queue on an RDMA device. The descriptor finishes later, so a poll or a
    /// tick must be sure to come.
    #[inline(never)]
    fn post_on_device(&mut self, address: DescriptorAddress, region: u64) -> bool {
        let Self { connection: Connection::Connected(open), endpoint, wakeup, .. } = self else {
            return false;
        };
        if !wakeup.is_polled() || !self.completions.of(WorkQueue::Send).is_quiet() {
            return false;
        }
        let has_earlier_sends = !endpoint.send.is_empty();
        let flush = || wakeup.on_send(has_earlier_sends);
        admit(&mut endpoint.pins, address, region, WorkQueue::Send, Path::Inline)
            .is_some_and(|admitted| open.link.post_on_device(endpoint, admitted, flush))
    }

    #[inline(always)]
    fn is_due_to_poll(&self) -> bool {
        self.endpoint.counters.sent.is_multiple_of(SENDS_PER_POLL) && Heuristic::CreditPolls.is_on()
    }

    /// Queues a receive that nothing waits for, or does a send at once.
    #[inline(always)]
    fn try_post(
        &mut self,
        queue: WorkQueue,
        admitted: (Posted, CheckedDescriptor),
        flush: Flush,
        path: Path,
    ) -> bool {
        let Connection::Connected(open) = &mut self.connection else { return false };
        if queue == WorkQueue::Send {
            return open.link.post_inline(&mut self.endpoint, admitted, flush, path);
        }
        let can_queue = !open.link.awaits_receive() && self.endpoint.recv.has_room();
        if can_queue {
            self.endpoint.recv.push_in_room(admitted.0);
        }
        can_queue
    }

    /// With `is_atomic`, the descriptor must name an atomic. If it does not, or its word is misaligned,
    /// that is an error and changes nothing.
    #[inline(always)]
    pub(crate) fn post(
        &mut self,
        queue: WorkQueue,
        address: DescriptorAddress,
        region: u64,
        is_atomic: bool,
    ) -> Result<()> {
        if queue == WorkQueue::Recv && self.endpoint.srq.is_some() {
            let why = "this VI takes its receives from a shared receive queue; post them there";
            return Err(Error::state(why));
        }
        if self.endpoint.queue(queue).len() == MAX_QUEUE_DEPTH {
            return self.refuse(queue, address, region, ErrorCode::ViOverrun);
        }
        self.endpoint.queue(queue).make_room().map_err(Error::memory)?;
        let Some(mut admitted) =
            admit(&mut self.endpoint.pins, address, region, queue, Path::General)
        else {
            return self.refuse(queue, address, region, ErrorCode::PostDescriptor);
        };
        if is_atomic {
            admitted.0.operation = admit_atomic(admitted.0, admitted.1)?;
        }
        let polls = queue == WorkQueue::Send && self.is_due_to_poll();
        if self.try_post(queue, admitted, Flush::Now, Path::General) {
            self.publish_queue(queue);
            if polls {
                self.poll();
            }
            return Ok(());
        }
        self.endpoint.queue(queue).push_in_room(admitted.0);
        match (queue, self.connection.link()) {
            (WorkQueue::Send, Some(_)) => self.push(),
            (WorkQueue::Recv, Some(link)) if link.awaits_receive() => self.deliver_waiting(),
            (WorkQueue::Recv, Some(_)) => {}
            (_, None) => self.post_unconnected(),
        }
        Ok(())
    }

    /// A send fails at once. A receive waits for the coming connection, unless the last one failed.
    #[cold]
    fn post_unconnected(&mut self) {
        self.endpoint.flush(WorkQueue::Send);
        self.flush_if_failed();
        self.publish();
    }

    #[cold]
    fn refuse(
        &mut self,
        queue: WorkQueue,
        address: DescriptorAddress,
        region: u64,
        code: ErrorCode,
    ) -> Result<()> {
        if region == TRUSTED {
            return Err(queue_is_full());
        }
        if code == ErrorCode::PostDescriptor {
            self.endpoint.pins.report_misplaced(address, region as MemHandle);
        }
        let operation = if queue == WorkQueue::Send { Operation::Send } else { Operation::Receive };
        self.endpoint.raise(code, operation, Some(address));
        self.fail();
        Ok(())
    }
}

/// Dequeuing.
impl Vi {
    #[inline(always)]
    pub(crate) fn take_head(&mut self, queue: WorkQueue) -> Option<Dequeued> {
        let &Posted { address, status, .. } = self.endpoint.queue(queue).pop()?;
        self.empty_polls = 0;
        Some(Dequeued::Done(address, status))
    }

    /// The first branch of `done`. `None` if it takes a general poll to tell.
    #[inline(always)]
    pub(crate) fn done_inline(&mut self, queue: WorkQueue, path: Path) -> Option<Dequeued> {
        if !self.endpoint.queue(queue).has_finished() {
            if queue == WorkQueue::Send {
                let has_reaped = path == Path::Inline && self.has_device() && self.reap_sends();
                return if has_reaped { self.take_head(queue) } else { None };
            }
            let empty_polls = self.empty_polls.wrapping_add(1);
            if !self.completions.of(queue).is_quiet() || ends_turn(empty_polls) {
                return None;
            }
            match self.poll_inline(path) {
                Polled::Received => _ = self.endpoint.recv.take_completions(),
                Polled::Empty => {
                    self.empty_polls = empty_polls;
                    return Some(Dequeued::NotDone);
                }
                Polled::Unknown => return None,
            }
        }
        self.take_head(queue)
    }

    /// `look` does the work, if the head has not finished yet.
    #[inline(always)]
    pub(super) fn dequeue(&mut self, queue: WorkQueue, look: impl FnOnce(&mut Self)) -> Dequeued {
        if !self.endpoint.queue(queue).has_finished() {
            look(self);
        }
        if let Some(found) = self.take_head(queue) {
            return found;
        }
        self.completions.of(queue).readiness.lower();
        let may_draw = queue == WorkQueue::Recv
            && self.endpoint.srq.is_some()
            && self.connection.link().is_some();
        if self.endpoint.queue(queue).is_empty() && !may_draw {
            Dequeued::Empty
        } else {
            Dequeued::NotDone
        }
    }

    #[inline(always)]
    fn done_general(&mut self, queue: WorkQueue) -> Dequeued {
        self.dequeue(queue, |vi| {
            if vi.completions.of(queue).readiness.has_event() {
                vi.empty_polls = vi.empty_polls.wrapping_add(1);
                vi.arm();
            } else {
                vi.poll();
            }
        })
    }

    /// Also says how many polls in a row have found nothing, so that the caller can yield.
    #[inline(always)]
    pub(crate) fn done(&mut self, queue: WorkQueue) -> (Dequeued, u32) {
        if let Some(found) = self.done_inline(queue, Path::General) {
            return (found, 0);
        }
        (self.done_general(queue), self.empty_polls)
    }

    /// One look of a caller that spins before it sleeps.
    #[inline]
    pub(crate) fn done_while_waiting(&mut self, queue: WorkQueue) -> Dequeued {
        if !self.endpoint.queue(queue).has_finished() {
            self.wakeup.on_wait();
        }
        self.done_inline(queue, Path::General).unwrap_or_else(|| self.done_general(queue))
    }

    #[inline]
    pub(crate) fn check_unbound(&mut self, queue: WorkQueue) -> Result<()> {
        if self.completions.of(queue).cq.is_null() {
            return Ok(());
        }
        Err(Error::resource("this work queue is bound to a completion queue; wait on that"))
    }
}
