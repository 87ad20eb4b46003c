//! Shared receive queues.

use std::fmt;
use std::sync::Arc;

use crate::api::descriptor;
use crate::api::refused::check_unshared;
use crate::provider::{self, Handle};
use crate::via::error::Result;
use crate::via::tables::pins::TRUSTED;
use crate::{Descriptor, Nic, Ptag, Refused, WorkQueue};

/// One pool of receives for many VIs, so that memory need not grow with the number of peers.
///
/// A VI draws a receive when a message arrives, and it then completes on that VI's receive queue.
/// So give the VIs a [`Cq`](crate::Cq), whose entries name them. A VI whose connection ends has
/// nothing to flush unless it had drawn something: learn of that from [`Nic::on_error`]. Dropping a
/// VI puts what it had drawn back in the pool. Clones share the queue.
///
/// ```
/// # let nic = vipl::Nic::builder().device("lo").transports([vipl::Transport::Shm]).open()?;
/// let (srq, cq) = (nic.srq()?, nic.cq()?);
/// for _ in 0..16 {
///     srq.post(nic.buffer(4096)?)?;
/// }
/// let vi = nic.vi().srq(&srq).recv_cq(&cq).create()?;
/// assert_eq!(srq.available(), 16);
/// # Ok::<(), vipl::Error>(())
/// ```
#[doc(alias = "VIPX_SRQ_HANDLE")]
#[derive(Clone)]
pub struct Srq(Arc<LiveSrq>);

struct LiveSrq {
    handle: Handle,
    ptag: Ptag,
}

fn reclaim(srq: Handle) -> Option<Descriptor> {
    // SAFETY: only `Descriptor::post` posts to this queue.
    provider::srq_reclaim(srq).ok()?.map(|address| unsafe { descriptor::reclaim(address) })
}

impl Drop for LiveSrq {
    fn drop(&mut self) {
        let (handle, ptag) = (self.handle, self.ptag.clone());
        self.ptag.nic().tear_down(move || {
            while reclaim(handle).is_some() {}
            drop((provider::destroy_srq(handle), ptag));
        });
    }
}

impl Nic {
    /// Makes a shared receive queue.
    #[doc(alias = "VipxCreateSrq")]
    pub fn srq(&self) -> Result<Srq> {
        self.ptag.srq()
    }
}

impl Ptag {
    /// Like [`Nic::srq`], with this tag.
    pub fn srq(&self) -> Result<Srq> {
        Ok(Srq(Arc::new(LiveSrq {
            handle: provider::create_srq(self.nic().handle, self.handle())?,
            ptag: self.clone(),
        })))
    }
}

impl Srq {
    pub(crate) fn handle(&self) -> Handle {
        self.0.handle
    }

    /// Adds a receive to the pool.
    #[doc(alias = "VipxPostSrqRecv")]
    pub fn post(&self, work: impl Into<Descriptor>) -> Result<(), Refused<Descriptor>> {
        // SAFETY: the descriptor is whole, and it and its buffers stay leaked until it is dequeued.
        let post = |address| unsafe { provider::srq_post(self.0.handle, address, TRUSTED) };
        work.into().post(WorkQueue::Recv, &self.0.ptag, usize::MAX, post).map(drop)
    }

    /// How many receives no VI has drawn yet.
    #[doc(alias = "VipxQuerySrq")]
    pub fn available(&self) -> usize {
        provider::srq_len(self.0.handle).unwrap_or(0)
    }

    /// Takes back a receive that no VI has drawn, if there is one.
    #[doc(alias = "VipxSrqReclaim")]
    pub fn reclaim(&self) -> Option<Descriptor> {
        reclaim(self.0.handle)
    }

    /// Has `handler` called once, on the queue's own thread, when fewer than `level` receives are
    /// available. That may be now. The queue owns the handler, so a clone of the queue in it keeps
    /// both alive until it has run.
    #[doc(alias = "VipxSrqNotify")]
    pub fn notify_below(
        &self,
        level: usize,
        handler: impl FnOnce() + Send + 'static,
    ) -> Result<()> {
        provider::srq_notify(self.0.handle, level, Box::new(move |_| handler()))
    }

    /// Destroys the queue now, unless a VI or a clone still has it, or it still holds a receive.
    #[doc(alias = "VipxDestroySrq")]
    pub fn destroy(self) -> Result<(), Refused<Self>> {
        Refused::unless(
            check_unshared(&self.0, "shared receive queue")
                .and_then(|()| provider::destroy_srq(self.0.handle)),
            self,
        )
    }
}

impl fmt::Debug for Srq {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Srq").field("available", &self.available()).finish()
    }
}
