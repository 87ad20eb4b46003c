//! Which ports could carry a connection, and which are best, from what the kernel lists.

use std::io::{self, ErrorKind};
use std::net::{IpAddr, Ipv6Addr};
use std::ops::Range;

const DEVICES: &str = "/sys/class/infiniband";
const NODES: &str = "/sys/class/infiniband_verbs";

/// In a partition key: its holder may talk to every member, and not only to full ones.
const FULL_MEMBER: u16 = 0x8000;

/// The files of the system.
pub(super) trait Files {
    fn read(&self, path: &str) -> io::Result<String>;

    /// The names in a folder, in any order.
    fn list(&self, path: &str) -> io::Result<Vec<String>>;

    fn exists(&self, path: &str) -> bool;

    /// An entry that is absent or unused reads as empty. Any other failure is an error.
    fn entry(&self, path: &str) -> io::Result<String> {
        match self.read(path) {
            Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::InvalidInput) => {
                Ok(String::new())
            }
            text => Ok(text?.trim().to_owned()),
        }
    }

    fn sorted(&self, path: &str) -> io::Result<Vec<String>> {
        let mut names = match self.list(path) {
            Err(error) if error.kind() == ErrorKind::NotFound => Vec::new(),
            names => names?,
        };
        names.sort();
        Ok(names)
    }
}

pub(super) struct System;

impl Files for System {
    fn read(&self, path: &str) -> io::Result<String> {
        std::fs::read_to_string(path)
    }

    fn list(&self, path: &str) -> io::Result<Vec<String>> {
        std::fs::read_dir(path)?
            .map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned()))
            .collect()
    }

    fn exists(&self, path: &str) -> bool {
        std::path::Path::new(path).exists()
    }
}

/// A device's name, and the number of a port of it.
pub(super) type PortName = (String, u8);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum LinkLayer {
    InfiniBand,
    Ethernet,
}

#[derive(Clone, Debug)]
pub(super) struct Port {
    pub(super) name: PortName,
    pub(super) link: LinkLayer,
    pub(super) gigabits: f32,
}

/// Each port that is allowed, or why it or its device cannot be used.
pub(super) fn list(
    files: &impl Files,
    named: Option<&PortName>,
) -> io::Result<Vec<Result<Port, String>>> {
    let mut nodes = Vec::new();
    for node in files.sorted(NODES)?.into_iter().filter(|name| name.starts_with("uverbs")) {
        nodes.push((
            files.entry(&format!("{NODES}/{node}/ibdev"))?,
            format!("/dev/infiniband/{node}"),
        ));
    }
    let mut found = Vec::new();
    for device in files.sorted(DEVICES)? {
        if named.is_some_and(|(name, _)| *name != device) {
            continue;
        }
        let node = nodes.iter().find(|(owner, _)| *owner == device).map(|(_, node)| node);
        if files.entry(&format!("{DEVICES}/{device}/node_type"))?.contains("RNIC") {
            found.push(Err(format!("{device} is an iWARP device, which is not supported")));
        } else if node.is_none() {
            found.push(Err(format!("{device} has no device node; load the module ib_uverbs")));
        } else if let Some(node) = node.filter(|node| !files.exists(node)) {
            let why =
                format!("the node of {device}, {node}, is missing; in a container, pass it in");
            found.push(Err(why));
        } else {
            for number in files.sorted(&format!("{DEVICES}/{device}/ports"))? {
                if let Ok(number) = number.parse()
                    && named.is_none_or(|(_, port)| *port == number)
                {
                    found.push(read_port(files, (device.clone(), number))?);
                }
            }
        }
    }
    Ok(found)
}

fn path((device, number): &PortName, file: &str) -> String {
    format!("{DEVICES}/{device}/ports/{number}/{file}")
}

/// Whether the kernel's rdmavt drives the device. That knows local memory by its own address, whatever
/// base it was registered with, and it changes a key before it uses that again.
pub(super) fn is_rdmavt(device: &str) -> bool {
    let about = System.entry(&format!("{DEVICES}/{device}/device/uevent")).unwrap_or_default();
    about.lines().any(|line| matches!(line, "DRIVER=hfi1" | "DRIVER=ib_qib"))
}

/// Whether the kernel does the device's work, so that posting a request is a system call.
pub(super) fn is_software(device: &str) -> bool {
    // Only Soft-RoCE has this file.
    System.exists(&format!("{DEVICES}/{device}/parent")) || is_rdmavt(device)
}

pub(super) fn no_reliable_connections(device: &str) -> String {
    format!("{device} has no reliable connections, which VIs need")
}

pub(super) fn is_down((device, number): &PortName) -> String {
    format!("port {number} of {device} is down; check its cable, interface and subnet manager")
}

fn read_port(files: &impl Files, name: PortName) -> io::Result<Result<Port, String>> {
    let read = |file| files.entry(&path(&name, file));
    let link = match read("link_layer")?.as_str() {
        "InfiniBand" => LinkLayer::InfiniBand,
        "Ethernet" => LinkLayer::Ethernet,
        // As on EFA.
        _ => return Ok(Err(no_reliable_connections(&name.0))),
    };
    if !read("state")?.ends_with(": ACTIVE") {
        return Ok(Err(is_down(&name)));
    }
    let gigabits =
        read("rate")?.split(' ').next().and_then(|rate| rate.parse().ok()).unwrap_or(0.0);
    Ok(Ok(Port { name, link, gigabits }))
}

/// A port, and the address that a connection would use on it.
#[derive(Clone, Debug)]
pub(super) struct Source {
    pub(super) port: Port,
    pub(super) gid_index: u8,
    pub(super) gid: Ipv6Addr,
    /// How many bits of the GID name its network.
    pub(super) prefix: u32,
    /// Set if the socket goes through this port's IPoIB interface.
    pub(super) ipoib_partition: Option<u16>,
}

impl Source {
    pub(super) fn is_ethernet(&self) -> bool {
        self.port.link == LinkLayer::Ethernet
    }

    /// Its port as a user names it, as in `mlx5_0:1`.
    pub(super) fn label(&self) -> String {
        let (device, number) = &self.port.name;
        format!("{device}:{number}")
    }
}

/// The first GID at those indices of a port's table that `is_wanted`. Each address that has been
/// deleted leaves a gap there.
fn find_gid(
    files: &impl Files,
    port: &Port,
    indices: Range<usize>,
    mut is_wanted: impl FnMut(usize, Ipv6Addr) -> io::Result<bool>,
) -> io::Result<Option<Source>> {
    for index in indices {
        let Ok(gid) = files.entry(&path(&port.name, &format!("gids/{index}")))?.parse::<Ipv6Addr>()
        else {
            break;
        };
        if gid.to_bits() as u64 != 0 && is_wanted(index, gid)? {
            return Ok(Some(Source {
                port: port.clone(),
                gid_index: index as u8,
                gid,
                prefix: 64,
                ipoib_partition: None,
            }));
        }
    }
    Ok(None)
}

/// The ports for a connection whose socket has the address `local` on `interface`, best first: the
/// one behind that interface if it is IPoIB, and then by speed. A RoCE port must have the address,
/// unless the user has named the index of its GID. Within one host, any port will do.
pub(super) fn rank(
    files: &impl Files,
    ports: &[Port],
    (local, interface): (IpAddr, Option<&str>),
    gid_index: Option<u8>,
) -> io::Result<Vec<Source>> {
    let mut sources = Vec::new();
    for port in
        ports.iter().filter(|port| port.link == LinkLayer::InfiniBand || gid_index.is_some())
    {
        let index = usize::from(gid_index.unwrap_or(0));
        sources.extend(find_gid(files, port, index..index + 1, |_, _| Ok(true))?);
    }
    // A queue pair can name no higher index. Reading them all is slow, and seldom needed.
    for indices in [0..16, 16..256] {
        if gid_index.is_some() || sources.iter().any(Source::is_ethernet) {
            break;
        }
        for port in ports.iter().filter(|port| port.link == LinkLayer::Ethernet) {
            sources.extend(find_gid(files, port, indices.clone(), |index, gid| {
                let fits = gid.to_canonical() == local
                    || (local.is_loopback() && !gid.is_unicast_link_local());
                Ok(fits
                    && files
                        .entry(&path(&port.name, &format!("gid_attrs/types/{index}")))?
                        .ends_with("v2"))
            })?);
        }
    }
    if let Some(interface) = interface {
        // The address of an IPoIB interface ends in its port's GUID, on a bond or a partition too.
        let address = files.entry(&format!("/sys/class/net/{interface}/address"))?.replace(':', "");
        let partition = parse_pkey(&files.entry(&format!("/sys/class/net/{interface}/pkey"))?);
        let is_behind = |source: &&mut Source| {
            source.port.link == LinkLayer::InfiniBand
                && address.ends_with(&format!("{:016x}", source.gid.to_bits() as u64))
        };
        for source in sources.iter_mut().filter(is_behind) {
            source.ipoib_partition = Some(partition);
        }
    }
    let has_address = |source: &Source| source.gid.to_canonical() == local;
    sources.sort_by(|a, b| {
        (b.ipoib_partition.is_some().cmp(&a.ipoib_partition.is_some()))
            .then(b.port.gigabits.total_cmp(&a.port.gigabits))
            .then(has_address(b).cmp(&has_address(a)))
    });
    Ok(sources)
}

/// The address of a port as a rail. On RoCE it is one that can be routed, of IPv4 if there is one,
/// on an interface that `is_allowed`.
pub(super) fn rail_source(
    files: &impl Files,
    port: &Port,
    gid_index: Option<u8>,
    is_allowed: impl Fn(&str) -> bool,
) -> io::Result<Option<Source>> {
    if port.link == LinkLayer::InfiniBand || gid_index.is_some() {
        let index = usize::from(gid_index.unwrap_or(0));
        return find_gid(files, port, index..index + 1, |_, _| Ok(true));
    }
    let attribute =
        |name, index| files.entry(&path(&port.name, &format!("gid_attrs/{name}/{index}")));
    for indices in [0..16, 16..256] {
        for is_ipv4 in [true, false] {
            let found = find_gid(files, port, indices.clone(), |index, gid| {
                Ok(gid.to_ipv4_mapped().is_some() == is_ipv4
                    && !gid.is_unicast_link_local()
                    && attribute("types", index)?.ends_with("v2")
                    && is_allowed(&attribute("ndevs", index)?))
            })?;
            if found.is_some() {
                return Ok(found);
            }
        }
    }
    Ok(None)
}

fn parse_pkey(text: &str) -> u16 {
    u16::from_str_radix(text.trim_start_matches("0x"), 16).unwrap_or(0)
}

/// The index and value of a port's key for that partition, or if it is 0, for any. A key of a full
/// member is taken first, as two limited members cannot talk to each other.
pub(super) fn find_pkey(
    files: &impl Files,
    port: &PortName,
    partition: u16,
) -> io::Result<Option<(u16, u16)>> {
    let (wanted, mut limited) = (partition & !FULL_MEMBER, None);
    for index in 0..=u16::MAX {
        let text = files.entry(&path(port, &format!("pkeys/{index}")))?;
        let key = parse_pkey(&text);
        let fits = key & !FULL_MEMBER != 0 && (wanted == 0 || wanted == key & !FULL_MEMBER);
        if text.is_empty() {
            break;
        } else if fits && key & FULL_MEMBER != 0 {
            return Ok(Some((index, key)));
        } else if fits {
            limited = limited.or(Some((index, key)));
        }
    }
    Ok(limited)
}

#[cfg(test)]
#[path = "ports_tests.rs"]
mod tests;
