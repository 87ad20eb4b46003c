//! A future for each descriptor, and what hands each completion to its future.

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{
    AtomicUsize,
    Ordering::{AcqRel, Relaxed},
};
use std::task::{Context, Poll, Wake, Waker, ready};
use std::time::Instant;

use slab::Slab;

use crate::api::task::future;
use crate::api::task::spin::Spin;
use crate::api::vi::LiveVi;
use crate::api::work_queue::{completion, without_buffers};
use crate::os::park::block_on;
use crate::os::sync::Lock;
use crate::provider::{self, Handle};
use crate::via::error::{Error, Result};
use crate::{Completion, Descriptor, Refused, WorkQueue};

type Outcome = Result<Completion, Refused<Descriptor>>;

/// Takes one queue's completions, and keeps each for its transfer.
///
/// It is itself the waker that the provider calls. If one of the tasks did this for the others,
/// they would all hang while that one left its future unpolled.
pub(crate) struct Dispatcher {
    vi: Handle,
    queue: WorkQueue,
    slots: Lock<Slab<Slot>>,
    /// How many transfers have been posted, and how many have finished.
    posted: AtomicUsize,
    finished: AtomicUsize,
    /// How many calls of `arm` are under way. The first works for all, so that none recurses.
    arming: AtomicUsize,
}

enum Slot {
    Posted(Option<Waker>),
    Finished(Outcome),
    /// Its future has been dropped.
    Abandoned,
}

impl Dispatcher {
    pub(crate) fn new(vi: Handle, queue: WorkQueue) -> Arc<Self> {
        let (slots, posted, finished, arming) = Default::default();
        Arc::new(Self { vi, queue, slots, posted, finished, arming })
    }

    pub(crate) fn post(self: &Arc<Self>, vi: &Arc<LiveVi>, mut descriptor: Descriptor) -> Transfer {
        let key = self.slots.lock().insert(Slot::Posted(None));
        let number = self.posted.fetch_add(1, Relaxed);
        descriptor.set_transfer(key);
        match vi.post_to_wait(self.queue, descriptor) {
            Err(refused) => self.finish(key, Err(refused)),
            // This also frees abandoned transfers, if no future is ever polled.
            Ok(_) => {
                let next = || completion(provider::done_or_flush(self.vi, self.queue).ok()?);
                std::iter::from_fn(next)
                    .for_each(|done| self.finish(done.transfer(), done.check()));
            }
        }
        Transfer {
            vi: vi.clone(),
            dispatcher: self.clone(),
            key: Some(key),
            number,
            spin: Spin::default(),
        }
    }

    fn finish(&self, key: usize, outcome: Outcome) {
        self.finished.fetch_add(1, Relaxed);
        let mut slots = self.slots.lock();
        let before = std::mem::replace(&mut slots[key], Slot::Finished(outcome));
        let abandoned = matches!(before, Slot::Abandoned).then(|| slots.remove(key));
        // Wakers and the owners of buffers are the program's code, which runs under no lock.
        drop(slots);
        drop(abandoned);
        if let Slot::Posted(Some(waker)) = before {
            waker.wake();
        }
    }

    /// Hands out what has finished. With a waker, that is called when there is more.
    fn dispatch(&self, waker: Option<&Waker>) -> Result<()> {
        while let Poll::Ready(found) = provider::poll(self.vi, self.queue, waker)
            && let Some(done) = completion(found?)
        {
            self.finish(done.transfer(), done.check());
        }
        Ok(())
    }

    /// Sees to it that every unfinished transfer is woken when it finishes.
    fn arm(self: &Arc<Self>) -> Result<()> {
        if self.arming.fetch_add(1, AcqRel) != 0 {
            return Ok(());
        }
        let (waker, mut calls) = (Waker::from(self.clone()), 1);
        loop {
            let result = self.dispatch(Some(&waker));
            calls = self.arming.fetch_sub(calls, AcqRel) - calls;
            if calls == 0 {
                return result;
            }
        }
    }

    /// Takes a transfer's outcome. If there is none yet, `waker` replaces its waker.
    fn take(&self, key: usize, waker: Option<&Waker>) -> Option<Outcome> {
        let (mut waker, mut slots) = (waker.cloned(), self.slots.lock());
        if let Slot::Posted(known) = &mut slots[key] {
            std::mem::swap(known, &mut waker);
            drop(slots);
            return None;
        }
        let Slot::Finished(outcome) = slots.remove(key) else { unreachable!("it has a future") };
        drop(slots);
        Some(outcome)
    }

    fn abandon(&self, key: usize) {
        let mut slots = self.slots.lock();
        let _dropped_after_the_lock = match &mut slots[key] {
            Slot::Finished(_) => slots.remove(key),
            posted => std::mem::replace(posted, Slot::Abandoned),
        };
        drop(slots);
    }
}

impl Wake for Dispatcher {
    fn wake(self: Arc<Self>) {
        // This fails only once the VI is gone, and with it every future.
        let _ = self.arm();
    }
}

/// One operation on a [`SharedVi`](crate::SharedVi). Await it, or [`wait`](Self::wait) for it. A
/// failure is an error, which holds the buffers.
///
/// The operation is already posted, and goes on if this is dropped. Its buffers are then dropped
/// once it has finished, and for a receive so is the message. To give up in a `select` and carry on
/// later, await `&mut transfer`. It keeps its VI alive.
#[must_use = "dropping a transfer discards its outcome"]
pub struct Transfer {
    vi: Arc<LiveVi>,
    dispatcher: Arc<Dispatcher>,
    /// `None` once it has given its outcome.
    key: Option<usize>,
    /// How many were posted before it.
    number: usize,
    spin: Spin,
}

impl Transfer {
    /// Blocks the thread until the operation has finished.
    pub fn wait(mut self) -> Result<Completion, Refused<Descriptor>> {
        block_on(|waker| self.poll_outcome(&Context::from_waker(waker)))
    }

    fn poll_outcome(&mut self, context: &Context<'_>) -> Poll<Outcome> {
        let key = self.key.expect("a transfer was polled after it had finished");
        let outcome = ready!(self.poll_slot(key, context)).map_err(without_buffers)?;
        self.spin.on_ready(&self.vi.spin[self.dispatcher.queue as usize]);
        self.key = None;
        Poll::Ready(outcome)
    }

    fn poll_slot(&self, key: usize, context: &Context<'_>) -> Poll<Result<Outcome, Error>> {
        let dispatcher = &self.dispatcher;
        let policy = &self.vi.spin[dispatcher.queue as usize];
        // The queue finishes in order, so only the oldest has a reason to spin.
        if self.number <= dispatcher.finished.load(Relaxed) && self.spin.is_wanted(policy) {
            if self.number == dispatcher.finished.load(Relaxed) {
                dispatcher.dispatch(None)?;
            }
            if let Some(outcome) = dispatcher.take(key, None) {
                return Poll::Ready(Ok(outcome));
            }
            if self.spin.goes_on(policy, Instant::now()) {
                return future::yield_now(context);
            }
        }
        if let Some(outcome) = dispatcher.take(key, Some(context.waker())) {
            return Poll::Ready(Ok(outcome));
        }
        self.spin.on_sleep(policy);
        dispatcher.arm()?;
        Poll::Pending
    }
}

impl Future for Transfer {
    type Output = Result<Completion, Refused<Descriptor>>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        self.vi.use_async();
        ready!(future::poll_budget(context));
        self.poll_outcome(context)
    }
}

impl Drop for Transfer {
    fn drop(&mut self) {
        if let Some(key) = self.key {
            self.dispatcher.abandon(key);
            // Its buffers may be all that a pool has left, so they must not wait for the next post.
            if self.dispatcher.posted.load(Relaxed) != self.dispatcher.finished.load(Relaxed) {
                let _ = self.dispatcher.arm();
            }
        }
    }
}

impl fmt::Debug for Transfer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Transfer")
            .field("vi", &self.vi.handle)
            .field("queue", &self.dispatcher.queue)
            .finish()
    }
}
