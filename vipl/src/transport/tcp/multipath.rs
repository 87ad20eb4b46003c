//! Rails on TCP, which the kernel's Multipath TCP stripes and fails over. See docs/transports.md.

use super::watch::Sample;
use crate::os::interfaces::{self, Interface};
use crate::os::mptcp::{self, PathManager};
use crate::os::socket::{Protocol, Socket, TcpInfo};
use crate::settings::rails::RailChoice;
use crate::transport::pipe::RailReport;
use crate::transport::rail_log::{UNANSWERED, log_failover, log_up};

/// The interfaces that would be rails, or what is missing and the commands that mend it.
pub(crate) fn survey(rails: &RailChoice) -> Result<String, String> {
    mptcp::check_kernel()?;
    let unreadable = |error| format!("the settings of Multipath TCP cannot be read: {error}");
    let all = interfaces::list().map_err(unreadable)?;
    diagnose(&rails.addresses(&all), &all, &mptcp::path_manager().map_err(unreadable)?)
}

fn diagnose(
    rails: &[Interface],
    all: &[Interface],
    manager: &PathManager,
) -> Result<String, String> {
    let further @ 1.. = rails.len().saturating_sub(1) as u32 else {
        return Err("VIPL_RAILS needs two interfaces that are up and have an address".into());
    };
    let is_signalled = |rail: &&Interface| {
        all.iter().any(|it| it.device() == rail.device() && manager.signalled.contains(&it.ip))
    };
    let add = |rail: &Interface| {
        format!("`ip mptcp endpoint add {} dev {} signal`", rail.ip, rail.device())
    };
    let mut commands: Vec<_> = rails.iter().filter(|rail| !is_signalled(rail)).map(add).collect();
    if manager.subflows.min(manager.addresses_accepted) < further.min(8) {
        commands.push("`ip mptcp limits set subflows 8 add_addr_accepted 8`".into());
    }
    if !commands.is_empty() {
        return Err(format!(
            "Multipath TCP is not set up; as root, run {}",
            commands.join(" and ")
        ));
    }
    let rails = rails.iter().map(|rail| format!("{} at {}", rail.device(), rail.ip));
    Ok(rails.collect::<Vec<_>>().join("; "))
}

/// What a pipe keeps for an MPTCP socket.
pub(super) struct Multipath {
    carrier: Carrier,
    /// The socket has no event for departure, so that is looked for at every tick.
    pub(super) awaits_departure: bool,
    failovers: Failovers,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Carrier {
    Subflows,
    /// The peer has only TCP, which then carries the stream in order.
    Fallback,
}

impl Multipath {
    pub(super) fn of(socket: &Socket) -> Option<Self> {
        if socket.protocol() != Protocol::Multipath {
            return None;
        }
        // So that a rail can come back. The watch then tells of a dead host.
        socket.prolong_keepalive();
        let carrier = Paths::of(socket).carrier;
        if carrier == Carrier::Subflows {
            avoid_bbr(socket);
        }
        Some(Self { carrier, awaits_departure: false, failovers: Failovers::default() })
    }

    pub(super) fn has_subflows(&self) -> bool {
        self.carrier == Carrier::Subflows
    }

    /// The connection is heard if any subflow is, and stuck only if all are.
    pub(super) fn sample(&mut self, socket: &Socket) -> Sample {
        let paths = Paths::of(socket);
        self.failovers.note(socket, &paths);
        let all = paths.subflows.iter();
        Sample {
            segments_in: all.clone().fold(0, |sum, it| it.segments_in.wrapping_add(sum)),
            bytes_acknowledged: all.clone().map(|it| it.bytes_acknowledged).sum(),
            retransmits: all.clone().map(|it| it.retransmits).min().unwrap_or_default(),
            next_try: all.map(TcpInfo::retransmit_timeout).max().unwrap_or_default(),
            pending: paths.unacknowledged(socket),
        }
    }

    /// How many bytes would be lost if the process exited.
    pub(super) fn undeparted(&self, socket: &Socket) -> usize {
        match self.carrier {
            // The reset that follows an exit can overtake on one subflow what is on another.
            Carrier::Subflows => socket.unacknowledged(),
            // The socket is asked first, as bytes move from it to the TCP beneath.
            Carrier::Fallback => {
                socket.unsent() + socket.tcp_info().map_or(0, |it| it.bytes_unsent as usize)
            }
        }
    }
}

/// The kernel shares data out by the subflows' pacing rates. BBR's can be many times too high for one
/// rail, which then gets most of a message while the others idle. Any user may choose Reno.
fn avoid_bbr(socket: &Socket) {
    if socket.congestion_control().is_some_and(|name| name.starts_with("bbr")) {
        socket.set_congestion_control("reno");
    }
}

pub(super) fn unacknowledged(socket: &Socket) -> usize {
    Paths::of(socket).unacknowledged(socket)
}

/// What the kernel says of an MPTCP socket. Its own counts leave out what waits in the subflows.
struct Paths {
    subflows: Vec<TcpInfo>,
    carrier: Carrier,
}

impl Paths {
    fn of(socket: &Socket) -> Self {
        match mptcp::subflows(socket) {
            Some(subflows) => Self { subflows, carrier: Carrier::Subflows },
            None => Self {
                subflows: socket.tcp_info().into_iter().collect(),
                carrier: Carrier::Fallback,
            },
        }
    }

    fn unacknowledged(&self, socket: &Socket) -> usize {
        let mut unacknowledged = socket.unacknowledged();
        if let (Carrier::Fallback, [tcp]) = (self.carrier, &self.subflows[..]) {
            unacknowledged =
                unacknowledged.max((tcp.bytes_unsent + tcp.unacknowledged_segments) as usize);
        }
        unacknowledged
    }
}

/// Each subflow's two addresses, as text, and its counts.
fn named_subflows(socket: &Socket) -> Vec<(String, TcpInfo)> {
    let names = mptcp::subflow_addresses(socket).into_iter();
    let names = names.map(|[local, remote]| format!("{local}-{remote}"));
    names.zip(mptcp::subflows(socket).unwrap_or_default()).collect()
}

pub(super) fn reports(socket: &Socket) -> Vec<RailReport> {
    let report = |(path, info): (String, TcpInfo)| RailReport {
        path,
        state: if info.is_stalled() { "stalled" } else { "up" }.into(),
        bytes_sent: info.bytes_acknowledged,
        bytes_received: info.bytes_received,
    };
    named_subflows(socket).into_iter().map(report).collect()
}

/// The subflows that have been seen to stall, so that each failover is logged once.
#[derive(Default)]
struct Failovers(Vec<String>);

impl Failovers {
    fn note(&mut self, socket: &Socket, paths: &Paths) {
        if self.0.is_empty() && !paths.subflows.iter().any(TcpInfo::is_stalled) {
            return;
        }
        let subflows = named_subflows(socket);
        // If all have stalled, the connection is lost or slow, and nothing has failed over.
        let is_any_up = subflows.iter().any(|(_, info)| !info.is_stalled());
        for (path, info) in subflows {
            let is_known = self.0.contains(&path);
            if is_known && !info.is_stalled() {
                log_up(&path);
                self.0.retain(|known| *known != path);
            } else if !is_known && info.is_stalled() && is_any_up {
                log_failover(&path, UNANSWERED);
                self.0.push(path);
            }
        }
    }
}
