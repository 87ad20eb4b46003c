//! Completion queues.

use std::fmt;
use std::future::poll_fn;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use crate::api::live::nic::LiveNic;
use crate::api::refused::check_unshared;
use crate::api::task::spin::SpinPolicy;
use crate::api::task::waiter::Waiter;
use crate::provider::{self, Handle};
use crate::via::error::Result;
use crate::{Nic, Refused, ViId, WorkQueue};

/// One place to learn of the completions of many VIs. Its cost follows their traffic, and not their
/// number. It grows as needed. Clones share it.
///
/// ```
/// use std::collections::HashMap;
/// use vipl::{Cq, Vi, ViId};
///
/// /// Each VI was made with `nic.vi().recv_cq(cq)`, and has a receive posted.
/// fn serve(cq: &Cq, vis: &HashMap<ViId, Vi>) -> vipl::Result<()> {
///     loop {
///         let vi = &vis[&cq.wait(None)?.vi];
///         if let Some(message) = vi.poll_recv() {
///             println!("{:?}", message.data());
///             vi.post_recv(message.check()?.into_buffer())?;
///         }
///     }
/// }
/// ```
#[doc(alias = "VIP_CQ_HANDLE", alias = "VipResizeCQ")]
#[derive(Clone)]
pub struct Cq(Arc<LiveCq>);

/// Says that one descriptor has finished. Take it with [`poll_send`](crate::Vi::poll_send) or
/// [`poll_recv`](crate::Vi::poll_recv).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct CqEntry {
    /// The VI.
    pub vi: ViId,
    /// Its queue.
    pub queue: WorkQueue,
}

fn entry((vi, queue): (Handle, WorkQueue)) -> CqEntry {
    CqEntry { vi: ViId(vi), queue }
}

struct LiveCq {
    handle: Handle,
    nic: Arc<LiveNic>,
    spin: SpinPolicy,
    waiter: Waiter,
}

impl Drop for LiveCq {
    fn drop(&mut self) {
        let (handle, nic) = (self.handle, self.nic.clone());
        self.nic.tear_down(move || drop((provider::destroy_cq(handle), nic)));
    }
}

impl Nic {
    /// Makes a completion queue.
    #[doc(alias = "VipCreateCQ")]
    pub fn cq(&self) -> Result<Cq> {
        let handle = provider::create_cq(self.handle(), 256)?;
        Ok(Cq(Arc::new(LiveCq {
            handle,
            nic: self.live().clone(),
            spin: SpinPolicy::default(),
            waiter: Waiter::new(handle, provider::forget_cq_waker),
        })))
    }
}

impl Cq {
    pub(crate) fn handle(&self) -> Handle {
        self.0.handle
    }

    /// Takes the oldest entry, if there is one.
    #[doc(alias = "VipCQDone")]
    #[inline]
    pub fn poll(&self) -> Option<CqEntry> {
        provider::cq_done(self.0.handle).ok()?.map(entry)
    }

    /// Waits for an entry, and takes it.
    #[doc(alias = "VipCQWait")]
    pub fn wait(&self, timeout: impl Into<Option<Duration>>) -> Result<CqEntry> {
        provider::cq_wait(self.0.handle, timeout.into()).map(entry)
    }

    /// Like [`wait`](Self::wait). Dropping the future changes nothing.
    pub async fn wait_async(&self) -> Result<CqEntry> {
        let waiter = Waiter::new(self.0.handle, provider::forget_cq_waker);
        poll_fn(|context| self.poll_entry(&waiter, context)).await
    }

    /// Like [`wait_async`](Self::wait_async), for a future that you write yourself. Of all the
    /// queue's clones, only the task that called it last is woken.
    pub fn poll_wait(&self, context: &mut Context<'_>) -> Poll<Result<CqEntry>> {
        self.poll_entry(&self.0.waiter, context)
    }

    fn poll_entry(&self, waiter: &Waiter, context: &Context<'_>) -> Poll<Result<CqEntry>> {
        let LiveCq { handle, nic, spin, .. } = &*self.0;
        nic.use_async();
        waiter.poll_spinning(spin, context, |waker| provider::cq_poll(*handle, waker)).map_ok(entry)
    }

    /// Has the next entry given to `handler`, on the queue's own thread. The queue owns the handler,
    /// so a clone of the queue in it keeps both alive until it has run.
    #[doc(alias = "VipCQNotify")]
    pub fn notify(&self, handler: impl FnOnce(CqEntry) + Send + 'static) -> Result<()> {
        provider::cq_notify(
            self.0.handle,
            Box::new(move |_, vi, queue| handler(entry((vi, queue)))),
        )
    }

    /// An fd for `poll` or `epoll`. When it is readable, call [`poll`](Self::poll) until that
    /// gives `None`.
    #[doc(alias = "VipxCQEventFd")]
    pub fn event_fd(&self) -> Result<BorrowedFd<'_>> {
        // SAFETY: the fd stays open until the queue is destroyed, which needs its last clone.
        provider::cq_event(self.0.handle).map(|fd| unsafe { BorrowedFd::borrow_raw(fd) })
    }

    /// Destroys the queue now, unless a VI or a clone still has it. Dropping waits for that instead.
    #[doc(alias = "VipDestroyCQ")]
    pub fn destroy(self) -> Result<(), Refused<Self>> {
        Refused::unless(
            check_unshared(&self.0, "completion queue")
                .and_then(|()| provider::destroy_cq(self.0.handle)),
            self,
        )
    }
}

impl fmt::Debug for Cq {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Cq({})", self.0.handle)
    }
}
