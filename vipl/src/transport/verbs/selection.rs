//! Which port a connection tries next. It keeps what the kernel has listed, and what has failed.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;

use super::address::VerbsAddress;
use super::ports::{self, Port, PortName, Source, System};
use super::sys::{explain, is_installed};
use crate::os::interfaces::{self, Interface};
use crate::settings::Settings;
use crate::settings::rails::RailChoice;
use crate::transport::setup::Attempt;

/// How long a list of ports is trusted, unless an open device reports a change.
const LISTED_FOR: Duration = Duration::from_secs(30);

/// An obstacle may be mended at any moment, and nothing reports that.
const OBSTACLE_FOR: Duration = Duration::from_secs(2);

/// How long a list of rails is trusted while one is missing, as a device that is not open reports
/// nothing when its port comes back. Reading the list holds up a VI, so a slow read stretches this.
const RAIL_DOWN_FOR: Duration = Duration::from_millis(500);

/// How long a path that has failed its probe is passed over. Each probe of it costs seconds.
const FAILED_FOR: Duration = Duration::from_secs(60);

/// The ports that could carry a connection, and why the others cannot.
pub(super) fn read_ports(named: Option<&PortName>) -> Result<(Vec<Port>, Vec<String>), String> {
    let listed = ports::list(&System, named)
        .map_err(|error| explain("the RDMA devices cannot be listed", &error))?;
    let obstacles: Vec<_> = listed.iter().filter_map(|port| port.clone().err()).collect();
    let ports: Vec<_> = listed.into_iter().flatten().collect();
    match (ports.is_empty(), obstacles.is_empty()) {
        (true, true) => {
            Err("this host has no RDMA device; load its driver, or add one with `rdma link add`"
                .into())
        }
        (true, false) => Err(obstacles.join("; ")),
        // Only where there is a device is it worth loading the library.
        _ if is_installed() => Ok((ports, obstacles)),
        _ => Err("libibverbs is not installed; install libibverbs1 and ibverbs-providers".into()),
    }
}

fn gids_unreadable(error: std::io::Error) -> String {
    explain("the addresses of the RDMA ports cannot be read", &error)
}

/// A RoCE port's network is that of its address.
fn set_prefix(source: &mut Source, all: &[Interface]) {
    if let Some(entry) = all.iter().find(|entry| entry.ip == source.gid.to_canonical()) {
        source.prefix = entry.prefix + if entry.ip.is_ipv4() { 96 } else { 0 };
    }
}

/// A local port, the peer's host, and for the requester, the GID that was offered.
type PathKey = (PortName, IpAddr, Option<[u8; 16]>);

#[derive(Default)]
pub(super) struct Selection {
    /// The port by whose name the NIC was opened.
    pub(super) named: Option<PortName>,
    gid_index: Option<u8>,
    rails: Option<RailChoice>,
    /// The rails that are active, with the time until which that holds.
    rail_sources: Option<(Arc<[Source]>, Instant)>,
    /// The most that have been listed. A deleted device is not listed, and is still missing.
    most_rails: usize,
    /// Whether each port has an interface that is allowed, and when that was read. It takes hundreds
    /// of reads, and a port that is down may not show its interfaces.
    by_interface: FxHashMap<PortName, (bool, Instant)>,
    /// By the socket's own address, with the time until which each holds.
    sources: FxHashMap<IpAddr, (Result<Vec<Source>, String>, Instant)>,
    failures: FxHashMap<PathKey, (String, Instant)>,
}

impl Selection {
    pub(super) fn new(named: Option<PortName>, settings: &Settings) -> Self {
        let (gid_index, rails) = (settings.verbs.gid_index, settings.rails.clone());
        Self { named, gid_index, rails, ..Self::default() }
    }

    /// Ports or addresses may have changed.
    pub(super) fn forget_ports(&mut self) {
        self.sources.clear();
        self.rail_sources = None;
    }

    /// The ports that may be rails, whether or not they are active.
    pub(super) fn rail_ports(&mut self) -> Vec<PortName> {
        let (Some(rails), now) = (&self.rails, Instant::now()) else { return Vec::new() };
        self.by_interface.retain(|_, (is_allowed, at)| *is_allowed || now < *at + LISTED_FOR);
        let is_allowed = |port @ (device, number): &PortName| {
            let read = || {
                (interfaces::interfaces_of_rdma_port(device, *number).any(|it| rails.has(&it)), now)
            };
            self.named.as_ref() == Some(port)
                || rails.has_port(device, *number)
                || self.by_interface.entry(port.clone()).or_insert_with(read).0
        };
        interfaces::rdma_ports().into_iter().filter(is_allowed).collect()
    }

    /// Each of them that can be used now, or why it cannot.
    pub(super) fn read_rails(&mut self, all: &[Interface]) -> Vec<Result<Source, String>> {
        let names = self.rail_ports();
        let Some(rails) = &self.rails else { return Vec::new() };
        let read = |name: PortName| {
            let (device, number) = &name;
            let port = read_ports(Some(&name))?.0.remove(0);
            let is_whole = self.named.as_ref() == Some(&name) || rails.has_port(device, *number);
            let is_allowed = |interface: &str| is_whole || rails.has(interface);
            let found = ports::rail_source(&System, &port, self.gid_index, is_allowed);
            let mut source = found.map_err(gids_unreadable)?.ok_or_else(|| {
                format!("port {number} of {device} has no address; give its interface one")
            })?;
            set_prefix(&mut source, all);
            Ok(source)
        };
        names.into_iter().map(read).collect()
    }

    pub(super) fn rail_sources(&mut self, now: Instant) -> Arc<[Source]> {
        if let Some((sources, _)) = self.rail_sources.as_ref().filter(|(_, until)| now < *until) {
            return sources.clone();
        }
        let read = self.read_rails(&interfaces::list().unwrap_or_default());
        self.most_rails = self.most_rails.max(read.len());
        let sources: Arc<[_]> = read.into_iter().flatten().collect();
        let life = if sources.len() == self.most_rails {
            LISTED_FOR
        } else {
            (50 * now.elapsed()).clamp(RAIL_DOWN_FOR, 4 * RAIL_DOWN_FOR)
        };
        self.rail_sources.insert((sources, now + life)).0.clone()
    }

    fn read_sources(&mut self, local: IpAddr) -> Result<Vec<Source>, String> {
        let (ports, _) = read_ports(self.named.as_ref())?;
        let all = interfaces::list().unwrap_or_default();
        let interface = all.iter().find(|entry| entry.ip == local).map(|entry| entry.name.as_str());
        let mut sources = ports::rank(&System, &ports, (local, interface), self.gid_index)
            .map_err(gids_unreadable)?;
        for source in &mut sources {
            set_prefix(source, &all);
        }
        // The socket may go over a network that is no rail.
        let rails: Vec<_> = self.read_rails(&all).into_iter().flatten().collect();
        if self.named.is_none() && !rails.is_empty() {
            let is_among = |source: &Source, list: &[Source]| {
                list.iter().any(|it| it.port.name == source.port.name)
            };
            sources.retain(|source| is_among(source, &rails));
            let others: Vec<_> =
                rails.into_iter().filter(|rail| !is_among(rail, &sources)).collect();
            sources.extend(others);
        }
        match (sources.is_empty(), self.gid_index) {
            (false, _) => Ok(sources),
            (true, Some(index)) => {
                Err(format!("no active RDMA port has a GID at VIPL_GID_INDEX={index}"))
            }
            (true, None) => Err(format!(
                "no active RoCE v2 port has the address {local}, by which the peer is reached; name the peer by its address on the RDMA network"
            )),
        }
    }

    fn sources(&mut self, local: IpAddr, now: Instant) -> Result<Vec<Source>, String> {
        if self.sources.get(&local).is_none_or(|(_, until)| now >= *until) {
            let sources = self.read_sources(local);
            let until = now + if sources.is_ok() { LISTED_FOR } else { OBSTACLE_FOR };
            self.sources.insert(local, (sources, until));
        }
        self.sources[&local].0.clone()
    }

    pub(super) fn on_failure(&mut self, path: PathKey, why: &str, now: Instant) {
        self.failures.retain(|_, (_, until)| now < *until);
        self.failures.insert(path, (why.into(), now + FAILED_FOR));
    }

    fn failure(&self, path: &PathKey, now: Instant) -> Option<&str> {
        self.failures.get(path).filter(|(_, until)| now < *until).map(|(why, _)| why.as_str())
    }

    /// What the acceptor may offer, best first. It is not empty.
    pub(super) fn for_offer(
        &mut self,
        attempt: &Attempt,
        now: Instant,
    ) -> Result<Vec<Source>, String> {
        let mut sources = self.sources(attempt.local, now)?;
        let failure =
            |source: &Source| self.failure(&(source.port.name.clone(), attempt.remote, None), now);
        sources.sort_by_key(|source| failure(source).is_some());
        // Where nothing else is allowed, even a path that has failed is worth another try.
        if attempt.has_fallback {
            if let Some(why) = failure(&sources[0]) {
                return Err(why.into());
            }
            sources.retain(|source| failure(source).is_none());
        }
        Ok(sources)
    }

    /// What the requester may answer with, best first, and how many of those have not failed.
    pub(super) fn for_answer(
        &mut self,
        attempt: &Attempt,
        offer: &VerbsAddress,
        now: Instant,
    ) -> Result<(Vec<Source>, usize), String> {
        let mut sources = self.sources(attempt.local, now)?;
        sources.retain(|source| offer.has_link_layer_of(source));
        let has_failed = |source: &Source| {
            self.failure(&(source.port.name.clone(), attempt.remote, Some(offer.gid)), now)
                .is_some()
        };
        sources.sort_by_key(|source| (has_failed(source), !offer.is_on_network_of(source)));
        let untried = sources.iter().filter(|source| !has_failed(source)).count();
        if sources.is_empty() {
            Err("one end has InfiniBand and the other RoCE".into())
        } else {
            Ok((sources, untried))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::ports::LinkLayer;
    use super::*;

    const HOST: IpAddr = IpAddr::V4(std::net::Ipv4Addr::LOCALHOST);
    const ATTEMPT: Attempt = Attempt { local: HOST, remote: HOST, token: 1, has_fallback: true };

    /// Ports `a` and `b` on two InfiniBand subnets, and `c` on Ethernet.
    fn selection(now: Instant) -> Selection {
        let source = |(name, link, gid): (&str, _, &str)| Source {
            port: Port { name: (name.into(), 1), link, gigabits: 100.0 },
            gid_index: 0,
            gid: gid.parse().unwrap(),
            prefix: 64,
            ipoib_partition: None,
        };
        let ports = [
            ("a", LinkLayer::InfiniBand, "fe80::1"),
            ("b", LinkLayer::InfiniBand, "fec0::1"),
            ("c", LinkLayer::Ethernet, "::2"),
        ];
        let listed = (Ok(ports.map(source).into()), now + 10 * FAILED_FOR);
        Selection { sources: [(HOST, listed)].into_iter().collect(), ..Selection::default() }
    }

    fn names(sources: Vec<Source>) -> String {
        sources.into_iter().map(|source| source.port.name.0).collect()
    }

    #[test]
    fn a_failed_path_is_passed_over_for_a_while_if_tcp_can_stand_in() {
        let now = Instant::now();
        let mut selection = selection(now);
        assert_eq!(selection.for_offer(&ATTEMPT, now).map(names).unwrap(), "abc");
        selection.on_failure((("a".into(), 1), HOST, None), "cut", now);
        assert_eq!(selection.for_offer(&ATTEMPT, now).map(names).unwrap(), "bc");
        let demanded = Attempt { has_fallback: false, ..ATTEMPT };
        assert_eq!(selection.for_offer(&demanded, now).map(names).unwrap(), "bca");
        ["b", "c"]
            .into_iter()
            .for_each(|name| selection.on_failure(((name.into(), 1), HOST, None), "cut", now));
        assert_eq!(selection.for_offer(&ATTEMPT, now).unwrap_err(), "cut");
        assert_eq!(selection.for_offer(&ATTEMPT, now + FAILED_FOR).map(names).unwrap(), "abc");
    }

    #[test]
    fn the_answer_is_on_the_offers_subnet_until_that_has_failed() {
        let now = Instant::now();
        let mut selection = selection(now);
        let gid = "fec0::9".parse::<std::net::Ipv6Addr>().unwrap().octets();
        let answer = |selection: &mut Selection| {
            let offer = VerbsAddress { gid, ..VerbsAddress::default() };
            selection
                .for_answer(&ATTEMPT, &offer, now)
                .map(|(sources, untried)| (names(sources), untried))
                .unwrap()
        };
        assert_eq!(answer(&mut selection), ("ba".into(), 2));
        selection.on_failure((("b".into(), 1), HOST, Some(gid)), "cut", now);
        assert_eq!(answer(&mut selection), ("ab".into(), 1));
    }
}
