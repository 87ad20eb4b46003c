//! What a device name stands for: an interface, its address, and the settings in force.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use crate::os::interfaces::{self, Interface};
use crate::via::error::{Error, Result};
use crate::via::settings::{Settings, squeezed};

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct DeviceConfig {
    pub(crate) settings: Settings,
    pub(crate) interface: String,
    pub(crate) host: SocketAddr,
    /// The user chose the interface, so its traffic keeps to it.
    pub(crate) is_named: bool,
    /// The RDMA device and port, if the user chose one.
    pub(crate) rdma_port: Option<(String, u8)>,
}

impl DeviceConfig {
    pub(crate) fn open(name: &str) -> Result<Self> {
        let settings = Settings::from_environment()?;
        let all = interfaces::list()
            .map_err(|error| Error::system("list the network interfaces", &error))?;
        let plain = squeezed(name.rsplit(['/', '\\']).next().unwrap_or(name));
        let chosen = match plain.as_str() {
            "nic0" | "vinic" | "vinic0" | "clanvi0" | "vi1" => settings.device.clone(),
            // Programs hard-code this one, whatever the interface is called, and so a setting wins.
            "via_eth0" => settings
                .device
                .clone()
                .or_else(|| all.iter().any(|entry| entry.name == "eth0").then(|| "eth0".into())),
            other => Some(other.strip_prefix("via_").unwrap_or(other).to_owned()),
        };
        let (interface, rdma_port) = match &chosen {
            None => (default_interface(&all), None),
            Some(chosen) => named_interface(&all, chosen).ok_or_else(|| {
                if settings.device.as_ref() == Some(chosen) {
                    Error::parameter(format!("VIPL_DEVICE={chosen:?} names no interface or RDMA device that is up and has an address")).logged()
                } else {
                    Error::parameter(format!("there is no device {name:?} that is up and has an address; `vipl info` lists them"))
                }
            })?,
        };
        let host = SocketAddr::new(interface.ip, settings.port);
        Ok(Self {
            settings,
            interface: interface.name,
            host,
            is_named: chosen.is_some(),
            rdma_port,
        })
    }

    /// Where to listen, best first.
    pub(crate) fn listening_addresses(&self) -> Vec<IpAddr> {
        if self.is_named {
            vec![self.host.ip()]
        } else {
            vec![Ipv6Addr::UNSPECIFIED.into(), Ipv4Addr::UNSPECIFIED.into()]
        }
    }
}

/// The names that open a NIC of their own: each interface, and each port of an RDMA device.
pub(crate) fn device_names() -> Vec<String> {
    let all = interfaces::list().unwrap_or_default();
    let mut names = vec!["nic0".to_owned()];
    for entry in &all {
        if !names.contains(&entry.name) {
            names.push(entry.name.clone());
        }
    }
    for device in interfaces::rdma_devices() {
        let ports =
            [device.clone()].into_iter().chain((2..=4).map(|port| format!("{device}:{port}")));
        names.extend(ports.filter(|name| named_interface(&all, &squeezed(name)).is_some()));
    }
    names
}

/// Whether an address is one of this host's.
pub(crate) fn is_local(ip: IpAddr) -> bool {
    ip.is_loopback() || interfaces::list().is_ok_and(|all| all.iter().any(|entry| entry.ip == ip))
}

fn default_interface(all: &[Interface]) -> Interface {
    let outward = || all.iter().filter(|entry| !entry.ip.is_loopback());
    // With one candidate, asking the resolver could only cost time.
    let by_name = outward()
        .any(|entry| Some(&entry.name) != outward().next().map(|first| &first.name))
        .then(host_name_addresses);
    let named = |addresses: &[IpAddr]| {
        outward().find(|entry| addresses.contains(&entry.ip)).map(|entry| entry.name.clone())
    };
    let name = by_name.as_deref().and_then(named).or_else(interfaces::default_route);
    let name = name.or_else(|| {
        outward().next().filter(|_| by_name.is_none()).and_then(|_| named(&host_name_addresses()))
    });
    let loopback = || Interface { name: "lo".into(), ip: Ipv4Addr::LOCALHOST.into() };
    outward().find(|entry| Some(&entry.name) == name.as_ref()).cloned().unwrap_or_else(loopback)
}

fn host_name_addresses() -> Vec<IpAddr> {
    dns_lookup::lookup_host(&interfaces::host_name()).map(Iterator::collect).unwrap_or_default()
}

/// `name` is an interface, an address, or an RDMA device with an optional `:port`.
fn named_interface(all: &[Interface], name: &str) -> Option<(Interface, Option<(String, u8)>)> {
    let find = |name: &str| {
        all.iter()
            .find(|entry| entry.name.eq_ignore_ascii_case(name) || name.parse() == Ok(entry.ip))
            .cloned()
    };
    if let Some(interface) = find(name) {
        return Some((interface, None));
    }
    if name == "lo" {
        // Shared memory works even while it is down, as in a new network namespace.
        return Some((Interface { name: name.into(), ip: Ipv4Addr::LOCALHOST.into() }, None));
    }
    let (device, port) = name.split_once(':').unwrap_or((name, "1"));
    let port = port.parse().ok().filter(|&port| port != 0)?;
    let device =
        interfaces::rdma_devices().into_iter().find(|known| known.eq_ignore_ascii_case(device))?;
    let interface =
        match interfaces::interface_of_rdma_port(&device, port).and_then(|name| find(&name)) {
            Some(interface) => interface,
            // InfiniBand needs no IP address of its own: any interface can carry the set-up.
            None if interfaces::is_infiniband_port(&device, port) => default_interface(all),
            None => return None,
        };
    Some((interface, Some((device, port))))
}
