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
    /// False if the peer has only TCP. The socket has then fallen back to that.
    pub(super) has_subflows: bool,
    /// The socket has no event for departure, so that is looked for at every tick.
    pub(super) awaits_departure: bool,
    /// The subflows that have been seen to stall, so that each failover is logged once.
    stalled: Vec<String>,
}

impl Multipath {
    pub(super) fn of(socket: &Socket) -> Option<Self> {
        if socket.protocol() != Protocol::Multipath {
            return None;
        }
        // So that a rail can come back. The watch then tells of a dead host.
        socket.prolong_keepalive();
        let has_subflows = mptcp::subflows(socket).is_some();
        // The kernel shares data out by the subflows' pacing rates. BBR's can be many times too high
        // for one rail, which then gets most of a message while the others idle. Any user may choose Reno.
        if has_subflows && socket.congestion_control().is_some_and(|name| name.starts_with("bbr")) {
            socket.set_congestion_control("reno");
        }
        Some(Self { has_subflows, awaits_departure: false, stalled: Vec::new() })
    }

    /// The connection is heard if any subflow is, and stuck only if all are.
    pub(super) fn sample(&mut self, socket: &Socket) -> Sample {
        let subflows = mptcp::subflows(socket).unwrap_or_else(|| Vec::from_iter(socket.tcp_info()));
        if !self.stalled.is_empty() || subflows.iter().any(TcpInfo::is_stalled) {
            self.log_failovers(socket);
        }
        let all = subflows.iter();
        Sample {
            segments_in: all.clone().fold(0, |sum, it| it.segments_in.wrapping_add(sum)),
            bytes_acknowledged: all.clone().map(|it| it.bytes_acknowledged).sum(),
            retransmits: all.clone().map(|it| it.retransmits).min().unwrap_or_default(),
            next_try: all.map(TcpInfo::retransmit_timeout).max().unwrap_or_default(),
            pending: unacknowledged(socket),
        }
    }

    /// How many bytes would be lost if the process exited.
    pub(super) fn undeparted(&self, socket: &Socket) -> usize {
        if self.has_subflows {
            // The reset that follows an exit can overtake on one subflow what is on another.
            return socket.unacknowledged();
        }
        // The socket is asked first, as bytes move from it to the TCP beneath.
        socket.unsent() + socket.tcp_info().map_or(0, |it| it.bytes_unsent as usize)
    }

    fn log_failovers(&mut self, socket: &Socket) {
        let subflows = named_subflows(socket);
        // If all have stalled, the connection is lost or slow, and nothing has failed over.
        let is_any_up = subflows.iter().any(|(_, info)| !info.is_stalled());
        for (path, info) in subflows {
            let is_known = self.stalled.contains(&path);
            if is_known && !info.is_stalled() {
                log_up(&path);
                self.stalled.retain(|known| *known != path);
            } else if !is_known && info.is_stalled() && is_any_up {
                log_failover(&path, UNANSWERED);
                self.stalled.push(path);
            }
        }
    }
}

/// The count of a socket that has fallen back to TCP leaves out what that TCP holds.
pub(super) fn unacknowledged(socket: &Socket) -> usize {
    let own = socket.unacknowledged();
    if mptcp::subflows(socket).is_none()
        && let Some(tcp) = socket.tcp_info()
    {
        return own.max((tcp.bytes_unsent + tcp.unacknowledged_segments) as usize);
    }
    own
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
