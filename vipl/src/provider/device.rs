//! What the NIC handles of one device share. It goes with the last close.

use std::net::SocketAddr;

use super::mailbox::Mailbox;
use super::reconnect::Farewells;
use crate::connect::names::device::DeviceConfig;
use crate::os::sync::Lock;

pub(crate) struct Device {
    /// As it was opened, so that it can be looked up again at a resume.
    pub(crate) name: String,
    pub(crate) config: Lock<DeviceConfig>,
    pub(crate) mailbox: Mailbox,
    pub(crate) farewells: Farewells,
    /// Held while the progress thread is joined, so that a second stop does not return early.
    pub(crate) stopping: Lock<()>,
}

/// What `VipQueryNic` reports besides the limits.
#[derive(Clone, Debug)]
pub struct NicInfo {
    /// The RDMA device, if one was named, or else the interface.
    pub name: String,
    /// The host address.
    pub host: SocketAddr,
}

impl NicInfo {
    pub(crate) fn of(config: &DeviceConfig) -> Self {
        let name = match &config.rdma_port {
            Some((device, port)) => format!("{device}:{port}"),
            None => config.interface.clone(),
        };
        Self { name, host: config.host }
    }
}
