//! This host's name, network interfaces and RDMA devices.

use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr, SocketAddrV6};

use nix::net::if_::InterfaceFlags;
use nix::sys::socket::SockaddrStorage;

use super::fork::without_fork;
use super::socket::canonical;

/// One network namespace of one running kernel. Traffic within it passes through no network.
#[derive(Clone, Copy)]
pub(crate) struct NetworkStack {
    pub(crate) boot_id: u128,
    /// The namespace's inode number.
    pub(crate) namespace: u64,
}

impl NetworkStack {
    /// The calling thread's. `None` without `/proc`.
    pub(crate) fn own() -> Option<Self> {
        let uuid = std::fs::read_to_string("/proc/sys/kernel/random/boot_id").ok()?;
        let boot_id = u128::from_str_radix(&uuid.trim().replace('-', ""), 16).ok()?;
        Some(Self { boot_id, namespace: rustix::fs::stat("/proc/thread-self/ns/net").ok()?.st_ino })
    }
}

/// One address of an interface that is up.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Interface {
    /// With its label, if the address has one, as in `eth0:1`.
    pub(crate) name: String,
    pub(crate) index: u32,
    pub(crate) ip: IpAddr,
    /// How many bits name its network.
    pub(crate) prefix: u32,
    /// It has a carrier.
    pub(crate) is_running: bool,
}

impl Interface {
    pub(crate) fn loopback() -> Self {
        Self {
            name: "lo".into(),
            index: 1,
            ip: Ipv4Addr::LOCALHOST.into(),
            prefix: 8,
            is_running: true,
        }
    }

    /// Its name without a label.
    pub(crate) fn device(&self) -> &str {
        device_of(&self.name)
    }

    /// Such an address has a meaning only together with its interface, which is called its zone.
    pub(crate) fn is_link_local(&self) -> bool {
        matches!(self.ip, IpAddr::V6(ip) if ip.is_unicast_link_local())
    }

    /// Whether it is named as container and VM managers name the networks within one host.
    pub(crate) fn is_container_bridge(&self) -> bool {
        const PREFIXES: [&str; 12] = [
            "docker",
            "podman",
            "cni",
            "virbr",
            "lxcbr",
            "lxdbr",
            "incusbr",
            "kube-",
            "nodelocaldns",
            "flannel",
            "vboxnet",
            "vmnet",
        ];
        let is_docker_network =
            |id: &str| id.len() == 12 && id.bytes().all(|it| it.is_ascii_hexdigit());
        PREFIXES.iter().any(|prefix| self.name.starts_with(prefix))
            || self.name.strip_prefix("br-").is_some_and(is_docker_network)
    }

    /// Whether `other` is on its network.
    pub(crate) fn is_beside(&self, other: IpAddr) -> bool {
        self.ip.is_ipv4() == other.is_ipv4()
            && (bits(self.ip) ^ bits(other)).leading_zeros() >= self.prefix
    }

    pub(crate) fn with_port(&self, port: u16) -> SocketAddr {
        match self.ip {
            IpAddr::V6(ip) if self.is_link_local() => {
                SocketAddrV6::new(ip, port, 0, self.index).into()
            }
            ip => SocketAddr::new(ip, port),
        }
    }

    /// Whether this is the address of `host`, zone included.
    pub(crate) fn holds(&self, host: SocketAddr) -> bool {
        self.with_port(host.port()) == host
    }
}

fn device_of(name: &str) -> &str {
    name.split_once(':').map_or(name, |(device, _)| device)
}

fn ip_of(address: &SockaddrStorage) -> Option<IpAddr> {
    match address.as_sockaddr_in() {
        Some(v4) => Some(v4.ip().into()),
        None => Some(canonical((*address.as_sockaddr_in6()?).into()).ip()),
    }
}

/// An IPv4 address fills the highest bits, so that prefixes count alike in both families.
fn bits(ip: IpAddr) -> u128 {
    match ip {
        IpAddr::V4(ip) => u128::from(ip.to_bits()) << 96,
        IpAddr::V6(ip) => ip.to_bits(),
    }
}

/// Every address, IPv4 first.
pub(crate) fn list() -> io::Result<Vec<Interface>> {
    let entries: Vec<_> = without_fork(nix::ifaddrs::getifaddrs)?.collect();
    let index_of = |name: &str| {
        let mut same = entries.iter().filter(|entry| entry.interface_name == device_of(name));
        same.find_map(|entry| Some(entry.address?.as_link_addr()?.ifindex() as u32))
    };
    let (mut found, v6): (Vec<_>, Vec<_>) = entries
        .iter()
        .filter(|entry| entry.flags.contains(InterfaceFlags::IFF_UP))
        .filter_map(|entry| {
            let (ip, name) = (ip_of(&entry.address?)?, &entry.interface_name);
            let mask = entry.netmask.as_ref().and_then(ip_of);
            Some(Interface {
                // A tunnel has no link address.
                index: index_of(name)
                    .or_else(|| self::index_of(device_of(name)))
                    .unwrap_or_default(),
                name: name.clone(),
                ip,
                prefix: mask.map_or(128, |mask| bits(mask).leading_ones()),
                is_running: entry.flags.contains(InterfaceFlags::IFF_RUNNING),
            })
        })
        .partition(|entry| entry.ip.is_ipv4());
    found.extend(v6);
    Ok(found)
}

pub(crate) fn index_of(name: &str) -> Option<u32> {
    without_fork(|| nix::net::if_::if_nametoindex(name)).ok()
}

/// Every interface, up or down.
pub(crate) fn names() -> io::Result<Vec<String>> {
    Ok(without_fork(nix::ifaddrs::getifaddrs)?.map(|entry| entry.interface_name).collect())
}

pub(crate) fn host_name() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}

/// The RDMA devices that the kernel has, whether or not this build can use them.
pub(crate) fn rdma_devices() -> Vec<String> {
    sorted_names("/sys/class/infiniband")
}

/// Their ports, as device and number.
pub(crate) fn rdma_ports() -> Vec<(String, u8)> {
    let ports_of = |device: String| {
        let numbers = sorted_names(&format!("/sys/class/infiniband/{device}/ports"));
        numbers.into_iter().filter_map(move |number| Some((device.clone(), number.parse().ok()?)))
    };
    rdma_devices().into_iter().flat_map(ports_of).collect()
}

pub(crate) fn has_slingshot() -> bool {
    !sorted_names("/sys/class/cxi").is_empty()
}

/// A device that only libfabric can drive for us, as in "the EFA device rdmap0s6".
pub(crate) fn libfabric_hardware() -> Option<String> {
    if let Some(device) = sorted_names("/sys/class/cxi").first() {
        return Some(format!("the Slingshot device {device}"));
    }
    for device in rdma_devices() {
        let has_line = |file: &str, wanted: &str| {
            let text = std::fs::read_to_string(format!("/sys/class/infiniband/{device}/{file}"));
            text.is_ok_and(|text| text.lines().any(|line| line == wanted))
        };
        if has_line("device/uevent", "DRIVER=efa") {
            return Some(format!("the EFA device {device}"));
        }
        if has_line("node_type", "4: RNIC") {
            return Some(format!("the iWARP device {device}"));
        }
    }
    None
}

fn sorted_names(directory: &str) -> Vec<String> {
    let entries = std::fs::read_dir(directory).into_iter().flatten().flatten();
    let mut names: Vec<_> =
        entries.map(|entry| entry.file_name().to_string_lossy().into_owned()).collect();
    names.sort_unstable();
    names
}

/// The network interfaces behind a port of an RDMA device. On RoCE they are those of its GIDs, among
/// which are bonds and VLANs. On InfiniBand they are those of IPoIB.
pub(crate) fn interfaces_of_rdma_port(
    device: &str,
    port: u8,
) -> impl Iterator<Item = String> + use<> {
    let root = format!("/sys/class/infiniband/{device}");
    let read = |path: String| Some(std::fs::read_to_string(path).ok()?.trim().to_owned());
    let mut own = sorted_names(&format!("{root}/device/net"));
    own.retain(|name| {
        read(format!("{root}/device/net/{name}/dev_port")) == Some((port - 1).to_string())
    });
    let has_gids = std::path::Path::new(&format!("{root}/ports/{port}")).exists();
    let places = if has_gids && !is_infiniband_port(device, port) { 0..256 } else { 0..0 };
    places
        .filter_map(move |index| read(format!("{root}/ports/{port}/gid_attrs/ndevs/{index}")))
        .chain(own)
}

pub(crate) fn is_infiniband_port(device: &str, port: u8) -> bool {
    let layer =
        std::fs::read_to_string(format!("/sys/class/infiniband/{device}/ports/{port}/link_layer"));
    layer.is_ok_and(|layer| layer.trim() == "InfiniBand")
}
