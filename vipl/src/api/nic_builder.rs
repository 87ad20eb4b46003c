//! Settings in code.

use std::ffi::OsString;
use std::path::PathBuf;
use std::sync::Arc;

use crate::api::live::nic::LiveNic;
use crate::settings::{Overrides, Secret};
use crate::via::error::Result;
use crate::{Encrypt, Nic, Ptag, Transport, provider};

/// The settings of one NIC. What is set here wins over the `VIPL_*` variables, which give the rest.
/// Two NICs of one process may differ, and each keeps what was set here through a
/// [`resume`](crate::resume). See [`Nic::builder`].
///
/// ```
/// use vipl::{Nic, Transport};
///
/// let nic = Nic::builder().device("lo").transports([Transport::Shm]).job("nightly").open()?;
/// assert_eq!(nic.name(), "lo");
/// # Ok::<(), vipl::Error>(())
/// ```
#[must_use]
#[derive(Clone, Debug, Default)]
pub struct NicBuilder {
    device: Option<String>,
    overrides: Overrides,
    uses_tokio: bool,
}

impl Nic {
    /// Starts to describe a NIC. Left as it is, it opens what [`new`](Self::new) does.
    pub fn builder() -> NicBuilder {
        NicBuilder::default()
    }
}

impl NicBuilder {
    fn set(mut self, name: &'static str, value: impl Into<OsString>) -> Self {
        self.overrides.values.insert(name, value.into());
        self
    }

    /// The interface or RDMA port, as for [`Nic::open`].
    #[doc(alias = "VIPL_DEVICE")]
    pub fn device(self, name: impl Into<String>) -> Self {
        Self { device: Some(name.into()), ..self }
    }

    /// The transports that may be used. There must be at least one.
    #[doc(alias = "VIPL_TRANSPORTS")]
    pub fn transports(self, transports: impl IntoIterator<Item = Transport>) -> Self {
        let names: Vec<_> = transports.into_iter().map(|transport| transport.to_string()).collect();
        // An empty value would stand for the default.
        self.set("VIPL_TRANSPORTS", if names.is_empty() { "none".into() } else { names.join(",") })
    }

    /// When connections are encrypted. By default, TCP is encrypted between hosts.
    #[doc(alias = "VIPL_ENCRYPT")]
    pub fn encrypt(self, when: Encrypt) -> Self {
        self.set("VIPL_ENCRYPT", when.to_string())
    }

    /// The interfaces and RDMA devices that one VI may use together, or `["all"]`. With none, a VI
    /// has one path.
    #[doc(alias = "VIPL_RAILS")]
    pub fn rails(self, names: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.set("VIPL_RAILS", names.into_iter().map(Into::into).collect::<Vec<_>>().join(","))
    }

    /// The port of this host's address, from 1 up. The user's processes share it.
    #[doc(alias = "VIPL_PORT")]
    pub fn port(self, port: u16) -> Self {
        self.set("VIPL_PORT", port.to_string())
    }

    /// Only NICs with the same job connect. Letter case and spaces do not count, and an empty one
    /// is none.
    #[doc(alias = "VIPL_JOB")]
    pub fn job(self, job: impl Into<String>) -> Self {
        self.set("VIPL_JOB", job.into())
    }

    /// The file with the key that admits peers over a network. It replaces a [`key`](Self::key).
    /// A leading `~/` means the home directory. A missing file is made, but its directory is not.
    #[doc(alias = "VIPL_KEY_FILE")]
    pub fn key_file(mut self, path: impl Into<PathBuf>) -> Self {
        self.overrides.key = None;
        self.set("VIPL_KEY_FILE", path.into())
    }

    /// The key itself, so that no file is read or made. As in a key file, white space at either end
    /// does not count, and at least 16 bytes must be left. Make it random: a weak key can be guessed.
    pub fn key(mut self, secret: impl AsRef<[u8]>) -> Self {
        self.overrides.key = Some(Secret(secret.as_ref().trim_ascii().into()));
        self
    }

    /// Has a task that waits on one of the NIC's VIs woken by the I/O driver of its tokio runtime,
    /// which is quicker than by the library's thread. A [`Stream`](crate::Stream) does that anyway
    /// when it is read through tokio's traits. As with tokio's sockets, waiting in a runtime that
    /// was built without I/O then panics.
    #[cfg(feature = "tokio")]
    pub fn tokio(self, on: bool) -> Self {
        Self { uses_tokio: on, ..self }
    }

    /// Opens a NIC, or names the setting that is not valid. One builder can open many.
    pub fn open(&self) -> Result<Nic> {
        let handle =
            provider::open_nic_with(self.device.as_deref().unwrap_or("nic0"), &self.overrides)?;
        let ptag = Ptag::new(Arc::new(LiveNic::new(handle, self.uses_tokio)))?;
        let info = provider::query_nic(handle)?;
        Ok(Nic { ptag, name: info.name.into(), first_host: info.host })
    }
}
