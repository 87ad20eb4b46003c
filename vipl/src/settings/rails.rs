//! What `VIPL_RAILS` allows.

use crate::os::interfaces::{self, Interface};
use crate::via::error::{Error, Result};

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum RailChoice {
    All,
    /// Interfaces, RDMA devices, and ports of those as `device:port`.
    Named(Vec<String>),
}

impl RailChoice {
    pub(super) fn parse(value: &str) -> Result<Option<Self>, &'static str> {
        let names: Vec<_> = super::words(value).map(str::to_owned).collect();
        let has = |word| names.iter().any(|name| name.eq_ignore_ascii_case(word));
        match (has("all"), has("none"), names.len()) {
            (true, _, 1) => Ok(Some(Self::All)),
            (_, true, 1) => Ok(None),
            (false, false, 1..) => Ok(Some(Self::Named(names))),
            _ => Err("all, none, or interfaces and RDMA devices with commas between"),
        }
    }

    pub(crate) fn has(&self, name: &str) -> bool {
        match self {
            Self::All => true,
            Self::Named(names) => names.iter().any(|it| it.eq_ignore_ascii_case(name)),
        }
    }

    pub(crate) fn has_port(&self, device: &str, number: u8) -> bool {
        self.has(device) || self.has(&format!("{device}:{number}"))
    }

    /// One address of each interface that may be a rail.
    pub(crate) fn addresses(&self, all: &[Interface]) -> Vec<Interface> {
        let mut found: Vec<Interface> = Vec::new();
        for entry in all {
            let stays_on_host =
                entry.ip.is_loopback() || (*self == Self::All && entry.is_container_bridge());
            let is_usable =
                !stays_on_host && !entry.is_link_local() && self.has_interface(entry.device());
            if is_usable && found.iter().all(|known| known.device() != entry.device()) {
                found.push(entry.clone());
            }
        }
        found
    }

    /// Whether an interface is allowed, by its own name or by that of an RDMA port on it.
    fn has_interface(&self, name: &str) -> bool {
        let is_on = |(device, number): &(String, u8)| {
            self.has_port(device, *number)
                && interfaces::interfaces_of_rdma_port(device, *number).any(|it| it == name)
        };
        self.has(name) || interfaces::rdma_ports().iter().any(is_on)
    }

    /// Each name must exist. It may be down, since a rail is used once it comes up.
    pub(crate) fn check(&self) -> Result<()> {
        let Self::Named(names) = self else { return Ok(()) };
        let mut known = interfaces::names()
            .map_err(|error| Error::system("list the network interfaces", &error))?;
        for (device, number) in interfaces::rdma_ports() {
            known.extend([format!("{device}:{number}"), device]);
        }
        for name in names {
            if !known.iter().any(|it| it.eq_ignore_ascii_case(name)) {
                let text = format!(
                    "VIPL_RAILS names {name:?}, which is no interface or RDMA device of this host"
                );
                return Err(Error::parameter(text).logged());
            }
        }
        Ok(())
    }
}
