//! The virtual interface: making one, connecting it, and ending it.

use std::fmt;
use std::sync::Arc;
use std::task::Waker;
use std::time::Duration;

use crate::api::descriptor;
use crate::api::task::future;
use crate::api::task::future::Waiter;
use crate::api::task::spin::SpinPolicy;
use crate::provider::{self, Attempt, Dequeued, Discriminator, Handle, ViInfo, ViQueues};
use crate::via::error::{Error, Result};
use crate::{
    Access, Address, Cq, Nic, Ptag, Refused, Reliability, Srq, Transport, ViAttributes, ViId,
    ViState, WorkQueue,
};

/// Describes a VI. See [`Nic::vi`].
#[must_use]
#[derive(Clone, Debug)]
pub struct ViBuilder {
    attributes: ViAttributes,
    bindings: Bindings,
}

/// What a VI keeps alive.
#[derive(Clone, Debug)]
pub(crate) struct Bindings {
    cqs: [Option<Cq>; 2],
    srq: Option<Srq>,
    pub(crate) ptag: Ptag,
}

impl Nic {
    /// Starts to describe a VI. Left as it is, it has the [default attributes](ViAttributes::default).
    pub fn vi(&self) -> ViBuilder {
        ViBuilder {
            attributes: ViAttributes::default(),
            bindings: Bindings { cqs: [None, None], srq: None, ptag: self.ptag.clone() },
        }
    }
}

impl ViBuilder {
    /// Sets all the attributes, such as those of a [`Request`](crate::Request).
    pub fn attributes(self, attributes: ViAttributes) -> Self {
        Self { attributes, ..self }
    }

    /// Sets [`ViAttributes::reliability`].
    pub fn reliability(mut self, reliability: Reliability) -> Self {
        self.attributes.reliability = reliability;
        self
    }

    /// Sets [`ViAttributes::access`].
    pub fn access(mut self, access: Access) -> Self {
        self.attributes.access = access;
        self
    }

    /// Sets [`ViAttributes::max_transfer_size`].
    pub fn max_transfer_size(mut self, bytes: usize) -> Self {
        self.attributes.max_transfer_size = bytes;
        self
    }

    /// Sets [`ViAttributes::flow_control`]. Without it, a message waits only briefly for a receive.
    pub fn flow_control(mut self, on: bool) -> Self {
        self.attributes.flow_control = on;
        self
    }

    /// Gives the VI this tag in place of the NIC's own.
    pub fn ptag(mut self, ptag: &Ptag) -> Self {
        self.bindings.ptag = ptag.clone();
        self
    }

    /// Announces the send queue's completions on `cq`.
    pub fn send_cq(mut self, cq: &Cq) -> Self {
        self.bindings.cqs[WorkQueue::Send as usize] = Some(cq.clone());
        self
    }

    /// Announces the receive queue's completions on `cq`.
    pub fn recv_cq(mut self, cq: &Cq) -> Self {
        self.bindings.cqs[WorkQueue::Recv as usize] = Some(cq.clone());
        self
    }

    /// Draws receives from `srq`, whose tag the VI must have.
    #[doc(alias = "VipxCreateViWithSrq")]
    pub fn srq(mut self, srq: &Srq) -> Self {
        self.bindings.srq = Some(srq.clone());
        self
    }

    /// Makes an idle VI. One builder can make many.
    #[doc(alias = "VipCreateVi")]
    pub fn create(&self) -> Result<Vi> {
        let Bindings { cqs, srq, ptag } = &self.bindings;
        let [send_cq, recv_cq] =
            cqs.each_ref().map(|cq| cq.as_ref().map_or(Handle::NULL, Cq::handle));
        let queues =
            ViQueues { send_cq, recv_cq, srq: srq.as_ref().map_or(Handle::NULL, Srq::handle) };
        let handle =
            provider::create_vi(ptag.nic().handle, self.attributes, ptag.handle(), queues)?;
        let vi = LiveVi {
            handle,
            attributes: self.attributes,
            bindings: self.bindings.clone(),
            spin: Default::default(),
            waiters: Default::default(),
            #[cfg(feature = "tokio")]
            uses_tokio: std::sync::Once::new(),
        };
        #[cfg(feature = "tokio")]
        if ptag.nic().uses_tokio {
            vi.use_tokio();
        }
        Ok(Vi(Arc::new(vi)))
    }
}

pub(crate) struct LiveVi {
    pub(crate) handle: Handle,
    /// As it was created.
    attributes: ViAttributes,
    pub(crate) bindings: Bindings,
    /// For each work queue.
    pub(crate) spin: [SpinPolicy; 2],
    pub(crate) waiters: Waiters,
    #[cfg(feature = "tokio")]
    uses_tokio: std::sync::Once,
}

/// One for each method that takes a `Context`.
#[derive(Default)]
pub(crate) struct Waiters {
    pub(crate) queues: [Waiter; 2],
    pub(crate) probe: Waiter,
    pub(crate) close: Waiter,
}

impl LiveVi {
    /// From now on, a task that waits in a tokio runtime is woken by its I/O driver.
    #[cfg(feature = "tokio")]
    pub(crate) fn use_tokio(&self) {
        self.uses_tokio
            .call_once(|| provider::use_driver(self.handle, crate::os::driver::tokio::register));
    }

    /// Takes back the waker of a wait that is over.
    pub(crate) fn forget(&self, waker: &Waker) {
        provider::forget_waker(self.handle, waker);
    }

    pub(crate) fn use_async(&self) {
        self.bindings.ptag.nic().use_async();
    }

    /// This fails only in a forked child, where the VI counts as broken.
    pub(crate) fn info(&self) -> Option<ViInfo> {
        provider::query_vi(self.handle).ok()
    }
}

impl Drop for LiveVi {
    fn drop(&mut self) {
        let (handle, bindings) = (self.handle, self.bindings.clone());
        // Started here, so that VIs which wait their turn in the background still close side by side.
        if provider::begin_disconnect(handle).is_err() {
            return;
        }
        self.bindings.ptag.nic().tear_down(move || {
            let _ = provider::disconnect(handle);
            for queue in [WorkQueue::Send, WorkQueue::Recv] {
                while let Ok(Dequeued::Done(address, _)) = provider::done(handle, queue) {
                    // SAFETY: only `Descriptor::post` posts to this VI.
                    drop(unsafe { descriptor::reclaim(address) });
                }
            }
            let _ = provider::destroy_vi_with(handle, provider::PendingReports::Deliver);
            drop(bindings);
        });
    }
}

/// A virtual interface: one end of a connection, with a send queue and a receive queue.
///
/// Each queue finishes its descriptors in the order in which they were posted. Data moves whether
/// or not the program calls the library. Dropping a VI [disconnects](Self::disconnect) it, frees the
/// buffers that are still queued, and waits for any handler of its that is running.
#[doc(alias = "VIP_VI_HANDLE")]
pub struct Vi(pub(crate) Arc<LiveVi>);

impl Vi {
    /// Its name in [`CqEntry`](crate::CqEntry) and [`ErrorEvent`](crate::ErrorEvent).
    pub fn id(&self) -> ViId {
        ViId(self.0.handle)
    }

    /// Its state, which changes by itself when the connection ends.
    #[doc(alias = "VipQueryVi")]
    pub fn state(&self) -> ViState {
        provider::vi_state(self.0.handle).unwrap_or(ViState::Error)
    }

    /// Its attributes.
    pub fn attributes(&self) -> ViAttributes {
        self.0.info().map_or(self.0.attributes, |info| info.attributes)
    }

    /// Changes its attributes. Unless it is idle, only [`access`](ViAttributes::access) may differ.
    #[doc(alias = "VipSetViAttributes")]
    pub fn set_attributes(&self, attributes: ViAttributes) -> Result<()> {
        provider::set_vi_attributes(self.0.handle, attributes, self.0.bindings.ptag.handle())
    }

    /// For those who take over the queues, and would not know what to do with an earlier descriptor.
    pub(crate) fn check_drained(&self, queues: &[WorkQueue]) -> Result<()> {
        let depths = provider::query_vi(self.0.handle)?.depths;
        queues.iter().try_for_each(|&queue| match depths[queue as usize] {
            0 => Ok(()),
            count => {
                let what = if queue == WorkQueue::Send { "sends" } else { "receives" };
                Err(Error::state(format!(
                    "the VI still holds {count} {what}; take their completions first"
                )))
            }
        })
    }

    /// What carries the connection, from when it is made until the VI is idle again.
    pub fn transport(&self) -> Option<Transport> {
        Some(self.0.info()?.connection?.0)
    }

    /// The other end, from when the connection is made until the VI is idle again.
    pub fn peer(&self) -> Option<Address> {
        Some(self.0.info()?.connection?.1)
    }

    fn start_attempt(
        &self,
        is_peer: bool,
        local: &[u8],
        remote: &Address,
        timeout: Option<Duration>,
    ) -> Result<Attempt> {
        Attempt::start(self.0.handle, is_peer, Discriminator::new(local)?, remote.clone(), timeout)
    }

    /// Connects to a [`Listener`](crate::Listener), and gives the attributes of the peer's VI. If
    /// nobody listens within a second, the error is [`NoMatch`](crate::ErrorKind::NoMatch).
    #[doc(alias = "VipConnectRequest")]
    pub fn connect(
        &self,
        remote: &Address,
        timeout: impl Into<Option<Duration>>,
    ) -> Result<ViAttributes> {
        self.connect_as([], remote, timeout)
    }

    /// Like [`connect`](Self::connect), with a discriminator of our own for the listener to see.
    pub fn connect_as(
        &self,
        local: impl AsRef<[u8]>,
        remote: &Address,
        timeout: impl Into<Option<Duration>>,
    ) -> Result<ViAttributes> {
        self.start_attempt(false, local.as_ref(), remote, timeout.into())?.wait()
    }

    /// Connects to a peer that makes the same call, before or after, with the two ends swapped.
    #[doc(alias = "VipConnectPeerRequest", alias = "VipConnectPeerWait")]
    pub fn connect_peer(
        &self,
        local: impl AsRef<[u8]>,
        remote: &Address,
        timeout: impl Into<Option<Duration>>,
    ) -> Result<ViAttributes> {
        self.start_attempt(true, local.as_ref(), remote, timeout.into())?.wait()
    }

    /// Like [`connect`](Self::connect). Dropping the future ends the attempt, unless it has succeeded.
    pub async fn connect_async(
        &self,
        remote: &Address,
        timeout: impl Into<Option<Duration>>,
    ) -> Result<ViAttributes> {
        self.connect_as_async([], remote, timeout).await
    }

    /// Like [`connect_as`](Self::connect_as), and dropped like [`connect_async`](Self::connect_async).
    pub async fn connect_as_async(
        &self,
        local: impl AsRef<[u8]>,
        remote: &Address,
        timeout: impl Into<Option<Duration>>,
    ) -> Result<ViAttributes> {
        self.finish(self.start_attempt(false, local.as_ref(), remote, timeout.into())?).await
    }

    /// Like [`connect_peer`](Self::connect_peer), and dropped like [`connect_async`](Self::connect_async).
    pub async fn connect_peer_async(
        &self,
        local: impl AsRef<[u8]>,
        remote: &Address,
        timeout: impl Into<Option<Duration>>,
    ) -> Result<ViAttributes> {
        self.finish(self.start_attempt(true, local.as_ref(), remote, timeout.into())?).await
    }

    pub(crate) async fn finish(&self, attempt: Attempt) -> Result<ViAttributes> {
        struct Cancel(Attempt);
        impl Drop for Cancel {
            fn drop(&mut self) {
                self.0.cancel();
            }
        }
        self.0.use_async();
        let attempt = Cancel(attempt);
        future::watch(
            |waker| attempt.0.poll(waker),
            |waker| provider::forget_waker(self.0.handle, waker),
        )
        .await
    }

    /// Pushes out the posted sends, for at most 3 s, and ends the connection. Every descriptor that
    /// is left finishes as [`Flushed`](crate::Fault::Flushed), or as [`Transport`](crate::Fault::Transport)
    /// if it may take effect. The VI is then idle, and can connect again.
    #[doc(alias = "VipDisconnect")]
    pub fn disconnect(&self) -> Result<()> {
        provider::disconnect(self.0.handle)
    }

    /// Like [`disconnect`](Self::disconnect). It goes on if the future is dropped.
    pub async fn disconnect_async(&self) -> Result<()> {
        let handle = self.0.handle;
        self.0.use_async();
        provider::begin_disconnect(handle)?;
        future::watch(
            |waker| provider::poll_disconnected(handle, waker),
            |waker| provider::forget_waker(handle, waker),
        )
        .await
    }

    /// Destroys the VI, unless it is not idle or a queue still holds a descriptor. Use this in place
    /// of a drop to be sure that no completion goes unseen.
    #[doc(alias = "VipDestroyVi")]
    pub fn destroy(self) -> Result<(), Refused<Self>> {
        let destroyed = provider::destroy_vi_with(self.0.handle, provider::PendingReports::Deliver);
        Refused::unless(destroyed, self)
    }
}

impl fmt::Debug for Vi {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Vi")
            .field("id", &self.0.handle)
            .field("state", &self.state())
            .field("peer", &self.peer())
            .finish()
    }
}
