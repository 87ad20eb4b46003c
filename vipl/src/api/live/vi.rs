//! A VI of the provider's: posting to it, waiting on it, and tearing it down.

use std::future::poll_fn;
use std::os::fd::BorrowedFd;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use crate::api::descriptor::{self, dequeued, waited, without_buffers};
use crate::api::task::budget;
use crate::api::task::spin::SpinPolicy;
use crate::api::task::waiter::Waiter;
use crate::provider::{self, Attempt, Dequeued, DescriptorAddress, Handle, NextMessage, ViQueues};
use crate::via::error::{Error, ErrorKind, Result};
use crate::via::tables::pins::TRUSTED;
use crate::{Completion, Cq, Descriptor, Fault, Ptag, Refused, Srq, ViAttributes, WorkQueue};

/// What a VI keeps alive.
#[derive(Clone, Debug)]
pub(crate) struct Bindings {
    pub(crate) send_cq: Option<Cq>,
    pub(crate) recv_cq: Option<Cq>,
    pub(crate) srq: Option<Srq>,
    pub(crate) ptag: Ptag,
}

pub(crate) struct LiveVi {
    pub(crate) handle: Handle,
    /// A copy of the attribute, so that a post can check it without a lock.
    max_transfer_size: AtomicUsize,
    pub(crate) bindings: Bindings,
    /// For each work queue.
    pub(crate) spin: [SpinPolicy; 2],
    /// The waiters of the public methods that take a `Context`.
    queue_waiters: [Waiter; 2],
    pub(crate) probe_waiter: Waiter,
    pub(crate) close_waiter: Waiter,
    #[cfg(feature = "tokio")]
    uses_tokio: std::sync::Once,
}

impl LiveVi {
    pub(crate) fn create(attributes: ViAttributes, bindings: Bindings) -> Result<Self> {
        let queues = ViQueues {
            send_cq: bindings.send_cq.as_ref().map_or(Handle::NULL, Cq::handle),
            recv_cq: bindings.recv_cq.as_ref().map_or(Handle::NULL, Cq::handle),
            srq: bindings.srq.as_ref().map_or(Handle::NULL, Srq::handle),
        };
        let ptag = &bindings.ptag;
        let handle = provider::create_vi(ptag.nic().handle, attributes, ptag.handle(), queues)?;
        let waiter = || Waiter::new(handle, provider::forget_waker);
        let vi = Self {
            handle,
            max_transfer_size: attributes.max_transfer_size.into(),
            bindings,
            spin: Default::default(),
            queue_waiters: [waiter(), waiter()],
            probe_waiter: waiter(),
            close_waiter: waiter(),
            #[cfg(feature = "tokio")]
            uses_tokio: std::sync::Once::new(),
        };
        #[cfg(feature = "tokio")]
        if vi.bindings.ptag.nic().uses_tokio {
            vi.use_tokio();
        }
        Ok(vi)
    }

    pub(crate) fn set_attributes(&self, attributes: ViAttributes) -> Result<()> {
        provider::set_vi_attributes(self.handle, attributes, self.bindings.ptag.handle())?;
        self.max_transfer_size.store(attributes.max_transfer_size, Relaxed);
        Ok(())
    }

    #[inline]
    pub(crate) fn max_transfer_size(&self) -> usize {
        self.max_transfer_size.load(Relaxed)
    }

    /// From now on, a task that waits in a tokio runtime is woken by its I/O driver.
    #[cfg(feature = "tokio")]
    pub(crate) fn use_tokio(&self) {
        self.uses_tokio
            .call_once(|| provider::use_driver(self.handle, crate::os::driver::tokio::register));
    }

    pub(crate) fn use_async(&self) {
        self.bindings.ptag.nic().use_async();
    }

    #[inline]
    pub(crate) fn new_waiter(&self) -> Waiter {
        Waiter::new(self.handle, provider::forget_waker)
    }

    /// Awaits a change of the connection.
    pub(crate) async fn watch<T>(&self, mut poll: impl FnMut(&Waker) -> Poll<T>) -> T {
        self.use_async();
        let waiter = self.new_waiter();
        poll_fn(|context| waiter.poll(context, &mut poll)).await
    }

    /// Awaits an attempt to connect, which is cancelled if the future is dropped.
    pub(crate) async fn await_attempt(&self, attempt: Attempt) -> Result<ViAttributes> {
        struct CancelOnDrop(Attempt);
        impl Drop for CancelOnDrop {
            fn drop(&mut self) {
                self.0.cancel();
            }
        }
        let attempt = CancelOnDrop(attempt);
        self.watch(|waker| attempt.0.poll(waker)).await
    }

    /// Fails if the queue holds a descriptor. A stream or a shared VI that takes the queue over would
    /// have nobody to give its completion to.
    pub(crate) fn check_drained(&self, queue: WorkQueue) -> Result<()> {
        let count = provider::query_vi(self.handle)?.depths[queue as usize];
        if count == 0 {
            return Ok(());
        }
        let what = if queue == WorkQueue::Send { "sends" } else { "receives" };
        Err(Error::state(format!(
            "the VI still holds {count} {what}; take their completions first"
        )))
    }
}

/// The work queues.
impl LiveVi {
    #[inline]
    pub(crate) fn post(
        &self,
        queue: WorkQueue,
        descriptor: Descriptor,
    ) -> Result<DescriptorAddress, Refused<Descriptor>> {
        let is_atomic = descriptor.is_atomic() && queue == WorkQueue::Send;
        // SAFETY: the descriptor is whole, and it and its buffers stay leaked until it is dequeued.
        descriptor.post(queue, &self.bindings.ptag, self.max_transfer_size(), |address| unsafe {
            if is_atomic {
                provider::post_atomic(self.handle, address, TRUSTED)
            } else if provider::post_inline(self.handle, queue, address, TRUSTED) {
                Ok(())
            } else {
                provider::unlikely();
                provider::post(self.handle, queue, address, TRUSTED)
            }
        })
    }

    /// Posts for a caller who will then wait, which is impossible on a queue that has a CQ.
    #[inline]
    pub(crate) fn post_to_wait(
        &self,
        queue: WorkQueue,
        descriptor: Descriptor,
    ) -> Result<DescriptorAddress, Refused<Descriptor>> {
        match provider::check_can_wait(self.handle, queue) {
            Ok(()) => self.post(queue, descriptor),
            Err(error) => Err(Refused::new(descriptor, error)),
        }
    }

    #[inline(always)]
    pub(crate) fn poll(&self, queue: WorkQueue) -> Option<Completion> {
        match provider::done_inline(self.handle, queue) {
            Some(found) => dequeued(self.handle, found),
            None => self.poll_general(queue),
        }
    }

    #[cold]
    fn poll_general(&self, queue: WorkQueue) -> Option<Completion> {
        dequeued(self.handle, provider::done(self.handle, queue).ok()?)
    }

    /// Like `poll`, but it moves no data, and so makes no system call.
    pub(crate) fn take_finished(&self, queue: WorkQueue) -> Option<Completion> {
        dequeued(self.handle, provider::take_finished(self.handle, queue)?)
    }

    /// Waits for the queue's oldest descriptor.
    pub(crate) fn wait(&self, queue: WorkQueue, timeout: Option<Duration>) -> Result<Completion> {
        waited(self.handle, provider::wait(self.handle, queue, timeout))
    }

    pub(crate) async fn wait_async(&self, queue: WorkQueue) -> Result<Completion> {
        waited(self.handle, self.next(queue).await)
    }

    async fn next(&self, queue: WorkQueue) -> Result<Dequeued> {
        let waiter = self.new_waiter();
        poll_fn(|context| self.poll_queue(queue, &waiter, context)).await
    }

    pub(crate) fn poll_next(
        &self,
        queue: WorkQueue,
        context: &Context<'_>,
    ) -> Poll<Result<Completion>> {
        let polled = self.poll_queue(queue, &self.queue_waiters[queue as usize], context);
        polled.map(|found| waited(self.handle, found))
    }

    fn poll_queue(
        &self,
        queue: WorkQueue,
        waiter: &Waiter,
        context: &Context<'_>,
    ) -> Poll<Result<Dequeued>> {
        self.use_async();
        let policy = &self.spin[queue as usize];
        waiter.poll_spinning(policy, context, |waker| provider::poll(self.handle, queue, waker))
    }

    /// Posts, and waits without limit.
    pub(crate) fn transfer(
        &self,
        queue: WorkQueue,
        descriptor: Descriptor,
    ) -> Result<Completion, Refused<Descriptor>> {
        let posted = self.post_to_wait(queue, descriptor)?;
        loop {
            let found = match provider::done_or_flush(self.handle, queue) {
                Ok(Dequeued::NotDone) => provider::wait(self.handle, queue, None),
                found => found,
            };
            if let Some(outcome) = outcome_for(self.handle, queue, posted, found) {
                return outcome;
            }
        }
    }

    pub(crate) async fn transfer_async(
        &self,
        queue: WorkQueue,
        descriptor: Descriptor,
    ) -> Result<Completion, Refused<Descriptor>> {
        self.use_async();
        let posted = self.post_to_wait(queue, descriptor);
        budget::spend().await;
        let posted = posted?;
        loop {
            let found = match provider::done_or_flush(self.handle, queue) {
                Ok(Dequeued::NotDone) => self.next(queue).await,
                found => found,
            };
            if let Some(outcome) = outcome_for(self.handle, queue, posted, found) {
                return outcome;
            }
        }
    }

    pub(crate) fn notify(
        &self,
        queue: WorkQueue,
        handler: impl FnOnce(Completion) + Send + 'static,
    ) -> Result<()> {
        let vi = self.handle;
        let handler = move |_nic, address, status| {
            if let Some(done) = dequeued(vi, Dequeued::Done(address, status)) {
                handler(done);
            }
        };
        provider::notify(self.handle, queue, Box::new(handler))
    }

    pub(crate) fn event_fd(&self, queue: WorkQueue) -> Result<BorrowedFd<'_>> {
        let fd = provider::queue_event(self.handle, queue)?;
        // SAFETY: the fd stays open until the VI is destroyed, which the borrow prevents.
        Ok(unsafe { BorrowedFd::borrow_raw(fd) })
    }
}

/// What `transfer` returns, or `None` if it has found an earlier send than the one that it posted.
fn outcome_for(
    vi: Handle,
    queue: WorkQueue,
    posted: DescriptorAddress,
    found: Result<Dequeued>,
) -> Option<Result<Completion, Refused<Descriptor>>> {
    let is_earlier = matches!(found, Ok(Dequeued::Done(address, _)) if address != posted);
    match waited(vi, found) {
        Ok(_) if is_earlier && queue == WorkQueue::Send => None,
        Ok(done) => Some(done.check()),
        // A notify handler has taken the completion, with its buffers.
        Err(error) => Some(Err(without_buffers(error))),
    }
}

/// Messages of unknown size.
impl LiveVi {
    pub(crate) async fn probe_async(&self) -> Result<NextMessage> {
        let waiter = self.new_waiter();
        poll_fn(|context| self.poll_probe(&waiter, context)).await
    }

    pub(crate) fn poll_probe(
        &self,
        waiter: &Waiter,
        context: &Context<'_>,
    ) -> Poll<Result<NextMessage>> {
        self.use_async();
        let policy = &self.spin[WorkQueue::Recv as usize];
        waiter.poll_spinning(policy, context, |waker| provider::poll_probe(self.handle, waker))
    }

    /// Posts a receive that just fits the message, unless one is posted already.
    pub(crate) fn post_to_fit(&self, probed: NextMessage, limit: usize) -> Result<()> {
        let NextMessage::Held(len) = probed else { return Ok(()) };
        if len > limit {
            let problem = format!("the next message has {len} bytes, and the limit is {limit}");
            return Err(Error::new(ErrorKind::Descriptor, problem).with_fault(Fault::Length));
        }
        // A `Vec`, so that `Buffer::into_vec` makes no copy.
        self.post_to_wait(WorkQueue::Recv, vec![0; len].into())?;
        Ok(())
    }
}

impl Drop for LiveVi {
    fn drop(&mut self) {
        // Started here, so that VIs which wait their turn in the background still close side by side.
        if provider::begin_disconnect(self.handle).is_err() {
            return;
        }
        let (handle, bindings) = (self.handle, self.bindings.clone());
        self.bindings.ptag.nic().tear_down(move || destroy(handle, &bindings));
    }
}

fn destroy(vi: Handle, bindings: &Bindings) {
    let _ = provider::disconnect(vi);
    while take_back(vi, WorkQueue::Send).is_some() {}
    while let Some(receive) = take_back(vi, WorkQueue::Recv) {
        // Otherwise the shared queue would shrink with each client that leaves, until it ran dry.
        if let Some(srq) = &bindings.srq {
            let _ = srq.post(receive);
        }
    }
    let _ = provider::destroy_vi_with(vi, provider::PendingReports::Deliver);
}

fn take_back(vi: Handle, queue: WorkQueue) -> Option<Descriptor> {
    let Ok(Dequeued::Done(address, _)) = provider::done(vi, queue) else { return None };
    // SAFETY: only `Descriptor::post` posts to this VI, or to its shared queue.
    Some(unsafe { descriptor::reclaim(address) })
}
