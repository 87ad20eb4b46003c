//! Picks the device, port and GID for a connection, from what the kernel lists.

use std::net::{IpAddr, Ipv6Addr};

use crate::os::interfaces::{is_infiniband_port, rdma_devices};

#[derive(Clone)]
pub(super) struct Port {
    pub(super) device: String,
    pub(super) number: u8,
    pub(super) is_ethernet: bool,
}

fn read(device: &str, path: &str) -> Option<String> {
    Some(
        std::fs::read_to_string(format!("/sys/class/infiniband/{device}/{path}"))
            .ok()?
            .trim()
            .to_owned(),
    )
}

/// The ports that could carry a connection, or why there are none.
pub(super) fn usable(named: Option<&(String, u8)>) -> Result<Vec<Port>, String> {
    let (mut ports, mut obstacles) = (Vec::new(), Vec::new());
    for device in
        rdma_devices().into_iter().filter(|device| named.is_none_or(|(name, _)| name == device))
    {
        if read(&device, "node_type").is_some_and(|kind| kind.contains("RNIC")) {
            obstacles.push(format!("{device} is an iWARP device, which is not supported"));
            continue;
        }
        let states = (1..=u8::MAX)
            .map_while(|number| Some((number, read(&device, &format!("ports/{number}/state"))?)));
        for (number, state) in
            states.filter(|(number, _)| named.is_none_or(|(_, port)| port == number))
        {
            match state.ends_with("ACTIVE") {
                true => ports.push(Port { device: device.clone(), number, is_ethernet: !is_infiniband_port(&device, number) }),
                false => obstacles.push(format!("port {number} of {device} is down; check its cable, interface and subnet manager")),
            }
        }
    }
    match (ports.is_empty(), obstacles.is_empty()) {
        (false, _) => Ok(ports),
        (true, true) => {
            Err("this host has no RDMA device; load its driver, or add one with `rdma link add`"
                .into())
        }
        (true, false) => Err(obstacles.join("; ")),
    }
}

impl Port {
    /// The index and value of the first GID that `wanted` picks. On Ethernet, only RoCE v2 counts.
    fn gid(&self, wanted: impl Fn(Ipv6Addr) -> bool) -> Option<(u8, Ipv6Addr)> {
        let entry = |table: &str, index: u8| {
            read(&self.device, &format!("ports/{}/{table}/{index}", self.number))
        };
        // The table may have gaps, but not long ones.
        let mut gap = 0;
        let gids = (0..=u8::MAX).map(|index| {
            (
                index,
                entry("gids", index)
                    .and_then(|gid| gid.parse().ok())
                    .unwrap_or(Ipv6Addr::UNSPECIFIED),
            )
        });
        let gids = gids.take_while(|(_, gid)| {
            gap = if gid.is_unspecified() { gap + 1 } else { 0 };
            gap < 16
        });
        gids.filter(|&(_, gid)| !gid.is_unspecified() && wanted(gid)).find(|&(index, _)| {
            !self.is_ethernet
                || entry("gid_attrs/types", index).is_some_and(|kind| kind.contains("v2"))
        })
    }
}

/// A RoCE port that has the connection's source address, or else an InfiniBand port. Within one
/// host, any port will do.
pub(super) fn choose(ports: &[Port], source: IpAddr) -> Result<(Port, u8, Ipv6Addr), String> {
    let find = |is_ethernet: bool, wanted: &dyn Fn(Ipv6Addr) -> bool| {
        ports
            .iter()
            .filter(|port| port.is_ethernet == is_ethernet)
            .find_map(|port| port.gid(wanted).map(|(index, gid)| (port.clone(), index, gid)))
    };
    find(true, &|gid| gid.to_canonical() == source)
        .or_else(|| find(false, &|_| true))
        .or_else(|| find(true, &|gid| source.is_loopback() && !gid.is_unicast_link_local()))
        .ok_or_else(|| format!("no active RoCE v2 port has the address {source}, by which the peer is reached; name the peer by its address on the RDMA network"))
}
