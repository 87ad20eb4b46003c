//! Takes the completions of a shared work queue, and hands each to the transfer that waits for it.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::AcqRel};
use std::task::{Poll, Wake, Waker};

use rustc_hash::FxHashMap;

use crate::api::descriptor::dequeued;
use crate::os::sync::{Guard, Lock};
use crate::os::unwind::contain;
use crate::provider::{self, Handle};
use crate::via::error::Result;
use crate::{Completion, Descriptor, Refused, WorkQueue};

pub(crate) type Outcome = Result<Completion, Refused<Descriptor>>;

/// Numbers the transfers of one queue, in the order of the calls that made them.
pub(crate) type Ticket = u64;

/// The dispatcher is itself the waker that the provider calls. If one of the tasks did this for the
/// others, they would all hang while that one left its future unpolled.
pub(crate) struct Dispatcher {
    vi: Handle,
    queue: WorkQueue,
    ledger: Lock<Ledger>,
    /// How many calls of `dispatch` are under way. The first works for all, so that none recurses,
    /// and completions are handed out in the queue's order.
    calls: AtomicUsize,
}

#[derive(Default)]
struct Ledger {
    last_ticket: Ticket,
    /// The transfers that have no outcome yet.
    waiting: BTreeMap<Ticket, Option<Waker>>,
    finished: FxHashMap<Ticket, Outcome>,
    /// How many descriptors are unfinished. This exceeds `waiting` by those of dropped transfers.
    posted: usize,
    /// Messages that came for dropped transfers, by the tickets of their buffers.
    unclaimed: BTreeMap<Ticket, Completion>,
}

/// How far a transfer has got.
pub(crate) enum Standing {
    Finished(Outcome),
    /// The queue's next completion is for it.
    Next,
    Behind,
}

/// How `dispatch` asks the provider for completions.
#[derive(Clone, Copy)]
pub(crate) enum Look {
    /// Takes what has finished. On an idle VI it also flushes, as nobody can connect a shared one.
    AfterPost,
    /// The caller will look again soon.
    Spin,
    /// The provider wakes the dispatcher at the next completion.
    Arm,
}

impl Dispatcher {
    pub(crate) fn new(vi: Handle, queue: WorkQueue) -> Arc<Self> {
        Arc::new(Self { vi, queue, ledger: Lock::default(), calls: AtomicUsize::new(0) })
    }

    pub(crate) fn queue(&self) -> WorkQueue {
        self.queue
    }

    /// Begins a transfer, and has `post` queue its descriptor. A receive first takes over the message
    /// or the posted buffer of one that was dropped, and then its own descriptor is not needed.
    pub(crate) fn start(
        self: &Arc<Self>,
        mut descriptor: Descriptor,
        post: impl FnOnce(Descriptor) -> Result<(), Refused<Descriptor>>,
    ) -> Ticket {
        let mut ledger = self.ledger.lock();
        ledger.last_ticket += 1;
        let ticket = ledger.last_ticket;
        if let Some((_, message)) = ledger.unclaimed.pop_first() {
            ledger.finished.insert(ticket, Ok(message));
            return ticket;
        }
        ledger.waiting.insert(ticket, None);
        if self.queue == WorkQueue::Recv && ledger.posted >= ledger.waiting.len() {
            return ticket;
        }
        ledger.posted += 1;
        drop(ledger);
        descriptor.set_ticket(ticket);
        match post(descriptor) {
            // This also frees the buffers of dropped transfers, if no future is ever polled.
            Ok(()) => _ = self.dispatch(Look::AfterPost),
            Err(refused) => self.on_finished(ticket, Err(refused)),
        }
        if self.queue == WorkQueue::Recv && !self.ledger.lock().waiting.contains_key(&ticket) {
            // This receive may have got its message in an earlier buffer. A sleeping receive then
            // depends on the buffer that was just posted.
            self.arm_if_posted();
        }
        ticket
    }

    fn arm_if_posted(self: &Arc<Self>) {
        if self.ledger.lock().posted != 0 {
            let _ = self.dispatch(Look::Arm);
        }
    }

    /// Hands out what has finished. This fails only once the VI is gone.
    pub(crate) fn dispatch(self: &Arc<Self>, look: Look) -> Result<()> {
        if self.calls.fetch_add(1, AcqRel) != 0 {
            return Ok(());
        }
        let mut result = self.drain(look);
        let mut others = self.calls.fetch_sub(1, AcqRel) - 1;
        while others != 0 {
            // Between them, these two do whatever the other callers have asked for.
            result = self.drain(Look::AfterPost).and_then(|()| self.drain(Look::Arm));
            others = self.calls.fetch_sub(others, AcqRel) - others;
        }
        result
    }

    fn drain(self: &Arc<Self>, look: Look) -> Result<()> {
        loop {
            let polled = match look {
                Look::AfterPost => Poll::Ready(provider::done_or_flush(self.vi, self.queue)),
                Look::Spin => provider::poll(self.vi, self.queue, None),
                Look::Arm => provider::poll(self.vi, self.queue, Some(&self.clone().into())),
            };
            let Poll::Ready(found) = polled else { return Ok(()) };
            let Some(done) = dequeued(self.vi, found?) else { return Ok(()) };
            // This runs a waker, or drops a buffer's owner. A panic there must not leave `calls` raised.
            contain(|| self.on_finished(done.ticket(), done.check()));
        }
    }

    /// The descriptor that was posted with this ticket has left the queue, or was refused.
    fn on_finished(&self, ticket: Ticket, outcome: Outcome) {
        let mut ledger = self.ledger.lock();
        ledger.posted -= 1;
        self.hand_over(ledger, ticket, outcome);
    }

    /// Gives an outcome to the transfer with this ticket. If that no longer waits, a message goes to
    /// the oldest receive that does, or else is kept for the next.
    ///
    /// Waking a task and dropping a buffer run the program's code, so this releases the lock first.
    fn hand_over(&self, mut ledger: Guard<'_, Ledger>, ticket: Ticket, outcome: Outcome) {
        let is_recv = self.queue == WorkQueue::Recv;
        // A receive that has counted on this buffer has none of its own, so it gets a failure too.
        let lacks_buffer = ledger.posted < ledger.waiting.len();
        let taker = if ledger.waiting.contains_key(&ticket) {
            Some(ticket)
        } else if is_recv && (outcome.is_ok() || lacks_buffer) {
            ledger.oldest_waiting()
        } else {
            None
        };
        match (taker, outcome) {
            (Some(taker), outcome) => {
                ledger.finished.insert(taker, outcome);
                let waker = ledger.waiting.remove(&taker).flatten();
                drop(ledger);
                if let Some(waker) = waker {
                    waker.wake();
                }
            }
            (None, Ok(message)) if is_recv => {
                ledger.unclaimed.insert(message.ticket(), message);
            }
            (None, _unwanted) => drop(ledger),
        }
    }

    /// Takes a transfer's outcome. If there is none yet, `waker` replaces the transfer's waker.
    pub(crate) fn take(&self, ticket: Ticket, waker: Option<&Waker>) -> Standing {
        // Wakers are the program's code, so they are cloned and dropped outside the lock.
        let mut waker = waker.cloned();
        let mut ledger = self.ledger.lock();
        if let Some(outcome) = ledger.finished.remove(&ticket) {
            return Standing::Finished(outcome);
        }
        let known = ledger.waiting.get_mut(&ticket).expect("a live transfer waits or has finished");
        std::mem::swap(known, &mut waker);
        if ledger.oldest_waiting() == Some(ticket) { Standing::Next } else { Standing::Behind }
    }

    /// A transfer has been dropped before it gave its outcome.
    pub(crate) fn abandon(self: &Arc<Self>, ticket: Ticket) {
        let mut ledger = self.ledger.lock();
        let _waker = ledger.waiting.remove(&ticket);
        match ledger.finished.remove(&ticket) {
            Some(outcome) => self.hand_over(ledger, ticket, outcome),
            None => drop(ledger),
        }
        // Its buffers may be all that a pool has left, so they must not wait for the next post.
        self.arm_if_posted();
    }
}

impl Wake for Dispatcher {
    fn wake(self: Arc<Self>) {
        let _ = self.dispatch(Look::Arm);
    }
}

impl Ledger {
    fn oldest_waiting(&self) -> Option<Ticket> {
        self.waiting.first_key_value().map(|(&ticket, _)| ticket)
    }
}
