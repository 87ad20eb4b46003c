//! The virtual interface: making one, connecting it, and destroying it. `queues.rs` has the methods
//! that move data.

use std::sync::Arc;
use std::time::Duration;

use crate::api::connection::deref_to_connection;
use crate::api::live::vi::{Bindings, LiveVi};
use crate::provider::{self, Attempt, Discriminator};
use crate::via::error::Result;
use crate::{Access, Address, Connection, Cq, Nic, Ptag, Refused, Reliability, Srq, ViAttributes};

/// Describes a VI. See [`Nic::vi`].
///
/// ```
/// use vipl::{Access, Nic, Vi};
///
/// fn vi_for_readers(nic: &Nic) -> vipl::Result<Vi> {
///     nic.vi().access(Access::READ).create()
/// }
/// ```
#[must_use]
#[derive(Clone, Debug)]
pub struct ViBuilder {
    attributes: ViAttributes,
    bindings: Bindings,
}

impl Nic {
    /// Starts to describe a VI. Left as it is, the VI has reliable delivery and flow control, and
    /// allows its peer no RDMA.
    pub fn vi(&self) -> ViBuilder {
        let bindings =
            Bindings { send_cq: None, recv_cq: None, srq: None, ptag: self.ptag.clone() };
        ViBuilder { attributes: ViAttributes::default(), bindings }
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
        self.bindings.send_cq = Some(cq.clone());
        self
    }

    /// Announces the receive queue's completions on `cq`.
    pub fn recv_cq(mut self, cq: &Cq) -> Self {
        self.bindings.recv_cq = Some(cq.clone());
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
        let live = Arc::new(LiveVi::create(self.attributes, self.bindings.clone())?);
        Ok(Vi { connection: Connection { live } })
    }
}

/// A virtual interface: one end of a connection, with a send queue and a receive queue. It derefs to
/// its [`Connection`].
///
/// Each queue finishes its descriptors in the order in which they were posted. Data moves whether
/// or not the program calls the library. Dropping a VI [disconnects](Connection::disconnect) it,
/// frees the buffers that are still queued, and waits for any handler of its that is running.
///
/// ```
/// use std::time::Duration;
/// use vipl::{Address, Nic};
///
/// fn ask(nic: &Nic, server: &Address) -> vipl::Result<Vec<u8>> {
///     let mut vi = nic.vi().create()?;
///     vi.connect(server, Duration::from_secs(5))?;
///     vi.send(b"question".to_vec())?;
///     Ok(vi.recv_up_to(4096)?.into_buffer().into_vec())
/// }
/// ```
#[doc(alias = "VIP_VI_HANDLE")]
#[derive(Debug)]
pub struct Vi {
    pub(crate) connection: Connection,
}

deref_to_connection!(Vi);

impl Vi {
    /// Changes its attributes. Unless it is idle, only [`access`](ViAttributes::access) may differ.
    #[doc(alias = "VipSetViAttributes")]
    pub fn set_attributes(&self, attributes: ViAttributes) -> Result<()> {
        self.live.set_attributes(attributes)
    }

    fn start_attempt(
        &self,
        is_peer: bool,
        local: &[u8],
        remote: &Address,
        timeout: Option<Duration>,
    ) -> Result<Attempt> {
        Attempt::start(
            self.live.handle,
            is_peer,
            Discriminator::new(local)?,
            remote.clone(),
            timeout,
        )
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
        let attempt = self.start_attempt(false, local.as_ref(), remote, timeout.into())?;
        self.live.await_attempt(attempt).await
    }

    /// Like [`connect_peer`](Self::connect_peer), and dropped like [`connect_async`](Self::connect_async).
    pub async fn connect_peer_async(
        &self,
        local: impl AsRef<[u8]>,
        remote: &Address,
        timeout: impl Into<Option<Duration>>,
    ) -> Result<ViAttributes> {
        let attempt = self.start_attempt(true, local.as_ref(), remote, timeout.into())?;
        self.live.await_attempt(attempt).await
    }

    /// Destroys the VI, unless it is not idle or a queue still holds a descriptor. Use this in place
    /// of a drop to be sure that no completion goes unseen.
    #[doc(alias = "VipDestroyVi")]
    pub fn destroy(self) -> Result<(), Refused<Self>> {
        let reports = provider::PendingReports::Deliver;
        Refused::unless(provider::destroy_vi_with(self.live.handle, reports), self)
    }
}
