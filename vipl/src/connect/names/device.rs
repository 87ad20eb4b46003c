//! What a device name stands for: an interface, its address, and the settings in force.

use std::cell::LazyCell;
use std::io;
use std::net::{IpAddr, SocketAddr};

use super::launcher::LauncherJob;
use crate::os::interfaces::{self, Interface};
use crate::os::netlink::{self, DefaultRoute};
use crate::os::socket::is_exhaustion;
use crate::settings::{Settings, squeezed};
use crate::via::error::{Error, Result, warn_once};

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct DeviceConfig {
    pub(crate) settings: Settings,
    pub(crate) interface: String,
    pub(crate) host: SocketAddr,
    /// The user chose the interface, so its traffic keeps to it.
    pub(crate) is_named: bool,
    /// The RDMA device and port, if the user chose one.
    pub(crate) rdma_port: Option<(String, u8)>,
    /// For link-local addresses that come without one, or 0.
    pub(crate) zone: u32,
    /// A warning for when the address is first offered to other hosts, if it is only a guess.
    pub(crate) doubt: Option<String>,
    pub(in crate::connect) launcher: Option<LauncherJob>,
}

impl DeviceConfig {
    pub(crate) fn open(name: &str) -> Result<Self> {
        Self::with_settings(name, Settings::from_environment()?)
    }

    pub(crate) fn with_settings(name: &str, mut settings: Settings) -> Result<Self> {
        let launcher = LauncherJob::of_this_process();
        if settings.job == "@launcher" {
            let none = "VIPL_JOB=@launcher is not valid here: this process was not started by Slurm, PBS, Open MPI or MPICH";
            settings.job = launcher.as_ref().ok_or_else(|| Error::parameter(none).logged())?.name();
        }
        let all = unless_forbidden(interfaces::list(), "list the network interfaces")?;
        if let Some(rails) = &settings.rails {
            rails.check()?;
        }
        let plain = squeezed(name.rsplit(['/', '\\']).next().unwrap_or(name));
        let chosen = match plain.as_str() {
            "nic0" | "vinic" | "vinic0" | "clanvi0" | "vi1" => settings.device.clone(),
            // Programs hard-code this one, whatever the interface is called, and so a setting wins.
            "via_eth0" if settings.device.is_none() && all.iter().any(|it| it.name == "eth0") => {
                Some("eth0".into())
            }
            "via_eth0" => settings.device.clone(),
            other => Some(other.strip_prefix("via_").unwrap_or(other).to_owned()),
        };
        let host = Host::new(&all)?;
        let (Choice { interface, doubt }, rdma_port) = match &chosen {
            None => (host.default_choice(), None),
            Some(chosen) => host.named_choice(chosen).ok_or_else(|| {
                if settings.device.as_ref() == Some(chosen) {
                    Error::parameter(format!("VIPL_DEVICE={chosen:?} names no interface or RDMA device that is up and has an address")).logged()
                } else {
                    Error::parameter(format!("there is no device {name:?} that is up and has an address; `vipl info` lists them"))
                }
            })?,
        };
        Ok(Self {
            host: interface.with_port(settings.port),
            zone: host.zone_for(&interface),
            settings,
            interface: interface.name,
            is_named: chosen.is_some(),
            rdma_port,
            doubt,
            launcher,
        })
    }
}

/// A sandbox may hide the network from us, and still allow work on one host.
fn unless_forbidden<T: Default>(result: io::Result<T>, what: &str) -> Result<T> {
    result.or_else(|error| {
        if is_exhaustion(&error) {
            return Err(Error::system(what, &error));
        }
        warn_once!("cannot {what}: {error}; allow netlink sockets, or other hosts may not reach this process");
        Ok(T::default())
    })
}

/// The names that open a NIC of their own: each interface, and each port of an RDMA device.
pub(crate) fn device_names() -> Vec<String> {
    let all = interfaces::list().unwrap_or_default();
    let mut names = vec!["nic0".to_owned()];
    // Most interfaces with only a link-local address are ports of a bridge.
    for entry in all.iter().filter(|entry| !entry.is_link_local()) {
        if !names.contains(&entry.name) {
            names.push(entry.name.clone());
        }
    }
    let Ok(host) = Host::new(&all) else { return names };
    for device in interfaces::rdma_devices() {
        let ports =
            [device.clone()].into_iter().chain((2..=4).map(|port| format!("{device}:{port}")));
        names.extend(ports.filter(|name| host.named_choice(&squeezed(name)).is_some()));
    }
    names
}

struct Choice {
    interface: Interface,
    doubt: Option<String>,
}

impl From<Interface> for Choice {
    fn from(interface: Interface) -> Self {
        Self { interface, doubt: None }
    }
}

/// What there is to choose an address by.
struct Host<'a, Resolve = fn() -> Vec<IpAddr>> {
    all: &'a [Interface],
    route: Option<DefaultRoute>,
    /// The resolver may take seconds, so it is asked only if there is a choice.
    named: LazyCell<Vec<IpAddr>, Resolve>,
}

impl<'a> Host<'a> {
    fn new(all: &'a [Interface]) -> Result<Self> {
        let resolve = || {
            dns_lookup::lookup_host(&interfaces::host_name())
                .map(Iterator::collect)
                .unwrap_or_default()
        };
        let mut route = None;
        if !all.is_empty() {
            route = unless_forbidden(netlink::default_route(), "read the routes")?;
        }
        Ok(Self { all, route, named: LazyCell::new(resolve) })
    }
}

impl<Resolve: FnOnce() -> Vec<IpAddr>> Host<'_, Resolve> {
    fn outward(&self) -> impl Iterator<Item = &Interface> + Clone {
        self.all.iter().filter(|entry| !entry.ip.is_loopback() && !entry.is_link_local())
    }

    /// The interface of the host's name, else that of the default route, else any real one.
    fn default_choice(&self) -> Choice {
        let routed =
            self.outward().find(|entry| self.route.is_some_and(|it| it.interface == entry.index));
        // A container bridge has the same address on every host.
        let real =
            self.outward().filter(|entry| !entry.is_container_bridge() || Some(*entry) == routed);
        let mut names: Vec<_> = real.clone().map(Interface::device).collect();
        names.sort_unstable();
        names.dedup();
        let is_named = |entry: &&Interface| self.named.contains(&entry.ip);
        let sure = match names.len() {
            0 => self.outward().find(is_named),
            1 => real.clone().next(),
            _ => real.clone().find(is_named).or(routed),
        };
        if let Some(choice) = sure.and_then(|entry| self.address_on(entry.device())) {
            return choice;
        }
        let cure = "map the host's name to the right address, or set VIPL_DEVICE";
        let guess = real.min_by_key(|entry| !entry.is_running);
        if let Some(Choice { interface, .. }) =
            guess.and_then(|entry| self.address_on(entry.device()))
        {
            let doubt = format!(
                "the NIC's address {} on {} is a guess, as neither the host's name nor a default route picks among {}; {cure}",
                interface.ip,
                interface.name,
                names.join(", ")
            );
            return Choice { interface, doubt: Some(doubt) };
        }
        // Taking a link-local address would make the host address longer than old programs allow.
        let doubt = self.all.iter().find(|entry| entry.is_link_local() && entry.is_running && !entry.is_container_bridge()).map(|entry| {
            format!(
                "the NIC's address is loopback, which other hosts cannot use; to use the link-local address of {0}, set VIPL_DEVICE={0}",
                entry.name
            )
        });
        Choice { interface: Interface::loopback(), doubt }
    }

    /// Among an interface's addresses of the best kind: the one of the host's name, else the one
    /// from which the default route sends.
    fn address_on(&self, name: &str) -> Option<Choice> {
        let on = self.all.iter().filter(|it| {
            [it.name.as_str(), it.device()].iter().any(|it| it.eq_ignore_ascii_case(name))
        });
        let kind = |entry: &Interface| (entry.is_link_local(), entry.ip.is_ipv6());
        let first = on.clone().min_by_key(|entry| kind(entry))?;
        let best: Vec<_> = on.filter(|entry| kind(entry) == kind(first)).collect();
        if best.len() == 1 || first.ip.is_loopback() {
            return Some(first.clone().into());
        }
        let route = self.route.filter(|route| route.interface == first.index);
        let find =
            |is_it: &dyn Fn(&Interface) -> bool| best.iter().copied().find(|entry| is_it(entry));
        let sure = find(&|entry| self.named.contains(&entry.ip))
            .or_else(|| find(&|entry| route.is_some_and(|it| it.source == Some(entry.ip))))
            .or_else(|| {
                find(&|entry| route.and_then(|it| it.gateway).is_some_and(|it| entry.is_beside(it)))
            });
        // Several addresses on one network are as good as each other.
        if sure.is_some() || best.iter().all(|entry| first.is_beside(entry.ip)) {
            return Some(sure.unwrap_or(first).clone().into());
        }
        let doubt = format!(
            "the NIC's address {} is a guess, as {} has others; map the host's name to the right one, or name that in VIPL_DEVICE",
            first.ip, first.name
        );
        Some(Choice { interface: first.clone(), doubt: Some(doubt) })
    }

    /// `name` is an interface, an address, or an RDMA device with an optional `:port`.
    fn named_choice(&self, name: &str) -> Option<(Choice, Option<(String, u8)>)> {
        let address = name.trim_start_matches('[').trim_end_matches(']');
        let (ip, zone) = match address.split_once('%') {
            Some((ip, zone)) => (ip, Some(zone)),
            None => (address, None),
        };
        let has_address = |entry: &&Interface| {
            ip.parse() == Ok(entry.ip)
                && zone.is_none_or(|zone| entry.name.eq_ignore_ascii_case(zone))
        };
        let by_address = || self.all.iter().find(has_address).cloned().map(Choice::from);
        if let Some(choice) = self.address_on(name).or_else(by_address) {
            return Some((choice, None));
        }
        // Shared memory works even while `lo` is down, as in a new network namespace.
        if name == "lo" {
            return Some((Interface::loopback().into(), None));
        }
        let (device, port) = name.split_once(':').unwrap_or((name, "1"));
        let port = port.parse().ok().filter(|&port| port != 0)?;
        let device = interfaces::rdma_devices()
            .into_iter()
            .find(|known| known.eq_ignore_ascii_case(device))?;
        let own = interfaces::interfaces_of_rdma_port(&device, port)
            .find_map(|name| self.address_on(&name).filter(|it| !it.interface.is_link_local()));
        let choice = match own {
            Some(choice) => choice,
            // InfiniBand needs no IP address of its own: any interface can carry the set-up.
            None if interfaces::is_infiniband_port(&device, port) => self.default_choice(),
            None => return None,
        };
        Some((choice, Some((device, port))))
    }

    /// The zone for link-local addresses: the NIC's interface, or else the only link there is, or 0.
    fn zone_for(&self, own: &Interface) -> u32 {
        let links: Vec<_> =
            self.all.iter().filter(|it| it.is_link_local()).map(|it| it.index).collect();
        match links[..] {
            _ if links.contains(&own.index) => own.index,
            [first, ..] if links.iter().all(|&index| index == first) => first,
            _ => 0,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The address that is chosen, with a `?` if there is a warning. `interfaces` has words such as
    /// `eth0=10.0.0.1`, each on a /24, and the default route leads to `gateway`.
    fn chosen(interfaces: &str, host_name: &str, gateway: &str, device: Option<&str>) -> String {
        let pairs = interfaces.split(' ').map(|word| word.split_once('=').unwrap());
        let all: Vec<_> = pairs
            .map(|(name, ip)| Interface {
                name: name.into(),
                index: name.split(':').next().unwrap().bytes().map(u32::from).sum(),
                ip: ip.parse().unwrap(),
                prefix: 24,
                is_running: true,
            })
            .collect();
        let route = gateway.parse().ok().map(|gateway| DefaultRoute {
            interface: all.iter().find(|entry| entry.is_beside(gateway)).unwrap().index,
            gateway: Some(gateway),
            source: None,
        });
        let named = LazyCell::new(|| host_name.split(' ').map(|ip| ip.parse().unwrap()).collect());
        let host = Host { all: &all, route, named };
        let choice =
            device.map_or_else(|| host.default_choice(), |it| host.named_choice(it).unwrap().0);
        format!("{}{}", choice.interface.ip, if choice.doubt.is_some() { "?" } else { "" })
    }

    #[test]
    fn the_default_nic_takes_the_address_that_peers_can_reach() {
        const TWO_NETWORKS: &str = "eth0=10.0.0.2 eth1=10.1.0.2";
        const TWO_ADDRESSES: &str = "eth0=10.9.0.2 eth0:1=10.0.0.2";
        const DOCKER: &str = "docker0=172.17.0.1 eth0=10.0.0.2";
        for (interfaces, host_name, gateway, address) in [
            (TWO_NETWORKS, "10.1.0.2", "10.0.0.254", "10.1.0.2"),
            (TWO_NETWORKS, "127.0.1.1", "10.1.0.254", "10.1.0.2"),
            (TWO_NETWORKS, "127.0.1.1", "", "10.0.0.2?"),
            (TWO_ADDRESSES, "10.0.0.2", "", "10.0.0.2"),
            (TWO_ADDRESSES, "127.0.1.1", "10.0.0.254", "10.0.0.2"),
            (TWO_ADDRESSES, "127.0.1.1", "", "10.9.0.2?"),
            (DOCKER, "172.17.0.1 10.0.0.2", "", "10.0.0.2"),
            (DOCKER, "127.0.1.1", "", "10.0.0.2"),
            ("docker0=172.17.0.1", "127.0.1.1", "", "127.0.0.1"),
            ("eth0=fe80::2", "127.0.1.1", "", "127.0.0.1?"),
            ("eth0=10.0.0.2 eth0=fd00::2", "the resolver is not asked", "", "10.0.0.2"),
        ] {
            assert_eq!(chosen(interfaces, host_name, gateway, None), address, "{interfaces}");
        }
    }

    #[test]
    fn a_named_interface_takes_the_address_of_the_host_name() {
        const ALL: &str = "eth0=10.9.0.2 eth0=10.0.0.2 eth0=fe80::2 eth1=fe80::3";
        for (device, address) in [
            ("eth0", "10.0.0.2"),
            ("10.9.0.2", "10.9.0.2"),
            ("eth1", "fe80::3"),
            ("fe80::2%eth0", "fe80::2"),
            ("[fe80::2%eth0]", "fe80::2"),
        ] {
            assert_eq!(chosen(ALL, "10.0.0.2", "", Some(device)), address);
        }
    }
}
