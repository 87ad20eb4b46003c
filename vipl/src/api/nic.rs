//! The NIC, from which every other object is made.

use std::fmt;
use std::net::SocketAddr;
use std::sync::Arc;

use crate::api::live::nic::LiveNic;
use crate::api::task::{background, budget};
use crate::connect::names::address::{Address, split_address};
use crate::provider::{self, Handle};
use crate::via::error::{ErrorCode, Result};
use crate::{Ptag, Stats, ViId};

/// A network interface controller: here, a way to reach this host and others. Clones share it.
///
/// It has a protection tag of its own, which its VIs and memory get unless you give them a [`Ptag`].
///
/// Once any `_async` method has been polled on a NIC or its objects, dropping them never blocks:
/// what might have to wait goes on in the background, and the process's exit waits for it.
///
/// ```
/// fn find_service(host: &str) -> vipl::Result<(vipl::Nic, vipl::Address)> {
///     let nic = vipl::Nic::new()?;
///     let service = vipl::Address::new(nic.resolve(host)?, "greeter")?;
///     Ok((nic, service))
/// }
/// ```
#[doc(alias = "VIP_NIC_HANDLE", alias = "VipCloseNic")]
#[derive(Clone)]
pub struct Nic {
    pub(crate) ptag: Ptag,
    pub(super) name: Arc<str>,
    /// As the NIC was opened. Only a forked child, which cannot ask the provider, needs it.
    pub(super) first_host: SocketAddr,
}

/// Something that went wrong on a VI, and that no descriptor could report.
#[doc(alias = "VIP_ERROR_DESCRIPTOR")]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ErrorEvent {
    /// The VI.
    pub vi: ViId,
    /// What happened.
    pub code: ErrorCode,
}

impl Nic {
    /// Opens the default NIC, which reaches every host. The `VIPL_*` settings are read now.
    /// [`builder`](Self::builder) sets them in code.
    pub fn new() -> Result<Self> {
        Self::builder().open()
    }

    /// Opens a NIC by name: an interface such as `lo`, or an RDMA port such as `mlx5_0:1`.
    #[doc(alias = "VipOpenNic")]
    pub fn open(name: &str) -> Result<Self> {
        Self::builder().device(name).open()
    }

    pub(crate) fn live(&self) -> &Arc<LiveNic> {
        self.ptag.nic()
    }

    pub(crate) fn handle(&self) -> Handle {
        self.live().handle
    }

    /// The interface or RDMA port behind it. Its limits are in [`limits`](crate::limits).
    #[doc(alias = "VipQueryNic")]
    pub fn name(&self) -> &str {
        &self.name
    }

    /// This host's address, which is the same for all of the user's processes here.
    #[doc(alias = "LocalNicAddress")]
    pub fn host(&self) -> SocketAddr {
        provider::query_nic(self.handle()).map_or(self.first_host, |info| info.host)
    }

    /// The sum over all the VIs that this NIC and its clones have had. It visits each live VI, and
    /// no VI can be made or dropped meanwhile, so it suits a scrape of metrics and not a hot loop.
    pub fn stats(&self) -> Stats {
        provider::nic_stats(self.handle()).unwrap_or_default()
    }

    /// Finds a host by name or address, with an optional `:port`. The user's hosts file is asked
    /// first, and then the system.
    #[doc(alias = "VipNSGetHostByName")]
    pub fn resolve(&self, name: &str) -> Result<SocketAddr> {
        Ok(provider::resolver(self.handle())?.resolve(name)?[0])
    }

    /// Like [`resolve`](Self::resolve), on a thread of its own.
    pub async fn resolve_async(&self, name: &str) -> Result<SocketAddr> {
        self.live().use_async();
        let (nic, name) = (self.clone(), name.to_owned());
        budget::spend().await;
        background::LOOKUPS.spawn(async move { nic.resolve(&name) }).await
    }

    /// Finds the address that `HOST/NAME` or `HOST:PORT/NAME` stands for, such as `node2/cache`.
    /// The host is read as by [`resolve`](Self::resolve), and the name as by [`Address`].
    pub fn lookup(&self, address: &str) -> Result<Address> {
        let (host, name) = split_address(address)?;
        Address::new(self.resolve(host)?, name)
    }

    /// Like [`lookup`](Self::lookup), on a thread of its own.
    pub async fn lookup_async(&self, address: &str) -> Result<Address> {
        let (host, name) = split_address(address)?;
        Address::new(self.resolve_async(host).await?, name)
    }

    /// Has `handler` called, on a thread of its own, for each error that no descriptor can report,
    /// such as a lost connection. It replaces any earlier one.
    ///
    /// The NIC owns the handler. So one that owns a VI, a buffer or a clone of the NIC keeps the NIC
    /// open until it is replaced: give it a [`Weak`](std::sync::Weak) or a channel.
    #[doc(alias = "VipErrorCallback")]
    pub fn on_error(&self, handler: impl Fn(ErrorEvent) + Send + Sync + 'static) -> Result<()> {
        let handler = move |report: provider::ErrorReport| {
            handler(ErrorEvent { vi: ViId(report.vi), code: report.code })
        };
        provider::set_error_handler(self.handle(), Some(Arc::new(handler)))
    }

    /// Makes a new protection tag.
    #[doc(alias = "VipCreatePtag")]
    pub fn ptag(&self) -> Result<Ptag> {
        Ptag::new(self.live().clone())
    }
}

impl fmt::Debug for Nic {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Nic").field("name", &self.name).field("host", &self.host()).finish()
    }
}
