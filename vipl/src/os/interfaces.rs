//! This host's name, network interfaces and routes.

use std::io;
use std::net::IpAddr;

use nix::net::if_::InterfaceFlags;

/// One address of an interface that is up.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Interface {
    pub(crate) name: String,
    pub(crate) ip: IpAddr,
}

/// Every usable address, IPv4 first. A link-local IPv6 address means nothing to another host.
pub(crate) fn list() -> io::Result<Vec<Interface>> {
    let mut found: Vec<_> = super::fork::without_fork(nix::ifaddrs::getifaddrs)?
        .filter(|entry| entry.flags.contains(InterfaceFlags::IFF_UP))
        .filter_map(|entry| {
            Some(Interface {
                ip: super::socket::ip_of(&entry.address?)?,
                name: entry.interface_name,
            })
        })
        .filter(|entry| !matches!(entry.ip, IpAddr::V6(ip) if ip.is_unicast_link_local()))
        .collect();
    found.sort_by_key(|entry| entry.ip.is_ipv6());
    Ok(found)
}

pub(crate) fn host_name() -> String {
    nix::unistd::gethostname().map(|name| name.to_string_lossy().into_owned()).unwrap_or_default()
}

/// The interface of the best default route. The tables are read, so that no packet is sent.
pub(crate) fn default_route() -> Option<String> {
    // For each table: the columns of the prefix length, the metric and the interface.
    [("route", [7, 6, 0]), ("ipv6_route", [1, 5, 9])].into_iter().find_map(
        |(table, [mask, metric, name])| {
            let text = std::fs::read_to_string(format!("/proc/thread-self/net/{table}")).ok()?;
            let routes = text.lines().filter_map(|line| {
                let columns: Vec<_> = line.split_whitespace().collect();
                let name = *columns.get(name).filter(|&&name| name != "lo" && name != "*")?;
                let metric = u64::from_str_radix(columns.get(metric)?, 16).ok()?;
                columns.get(mask)?.bytes().all(|digit| digit == b'0').then_some((metric, name))
            });
            routes.min().map(|(_, name)| name.to_owned())
        },
    )
}

/// The RDMA devices that the kernel has, whether or not this build can use them.
pub(crate) fn rdma_devices() -> Vec<String> {
    let entries = std::fs::read_dir("/sys/class/infiniband").into_iter().flatten().flatten();
    let mut names: Vec<_> =
        entries.map(|entry| entry.file_name().to_string_lossy().into_owned()).collect();
    names.sort();
    names
}

/// The network interface behind a port of an RDMA device: the Ethernet interface of RoCE, or the
/// IPoIB interface of InfiniBand.
pub(crate) fn interface_of_rdma_port(device: &str, port: u8) -> Option<String> {
    let root = format!("/sys/class/infiniband/{device}");
    let read = |path: String| Some(std::fs::read_to_string(path).ok()?.trim().to_owned());
    read(format!("{root}/ports/{port}/gid_attrs/ndevs/0")).or_else(|| {
        let names = std::fs::read_dir(format!("{root}/device/net")).ok()?.flatten();
        names.map(|entry| entry.file_name().to_string_lossy().into_owned()).find(|name| {
            read(format!("{root}/device/net/{name}/dev_port")) == Some((port - 1).to_string())
        })
    })
}

pub(crate) fn is_infiniband_port(device: &str, port: u8) -> bool {
    let layer =
        std::fs::read_to_string(format!("/sys/class/infiniband/{device}/ports/{port}/link_layer"));
    layer.is_ok_and(|layer| layer.trim() == "InfiniBand")
}
