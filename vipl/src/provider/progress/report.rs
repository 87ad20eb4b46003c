//! What a process tells `vipl stat` of one device.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::thread::PATIENCE;
use crate::Address;
use crate::connect::manager::ConnectionManager;
use crate::link::{Activity, Link};
use crate::provider::device::{Device, NicInfo};
use crate::provider::nic::nics_of;
use crate::provider::object::{Object, Owned};
use crate::provider::vi::{Vi, with_locked};
use crate::transport::RailReport;
use crate::via::stats::Stats;

/// One device of a process, with all of its NIC handles.
#[derive(Debug, Serialize, Deserialize)]
pub struct DeviceReport {
    /// The device's name.
    pub nic: String,
    /// Its host address.
    pub host: SocketAddr,
    /// Its `VIPL_JOB`.
    pub job: String,
    /// The fingerprint of its key, if it has needed one.
    pub key: Option<String>,
    /// Why other hosts cannot connect, though it has waited for them.
    pub port_failure: Option<String>,
    /// The discriminators being waited on.
    pub waiting: Vec<Vec<u8>>,
    /// The sum over its NIC handles.
    pub stats: Stats,
    /// Its VIs.
    pub vis: Vec<ViReport>,
    /// False if a NIC handle or a VI was locked, and so is missing from `vis` or `stats`.
    pub is_whole: bool,
}

/// One VI of a process.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct ViReport {
    /// Its number.
    pub vi: String,
    /// Its state. A VI whose lock was held for too long has only its number and a note.
    pub state: Option<String>,
    /// Its reliability level.
    pub reliability: Option<String>,
    /// What carries its connection.
    pub transport: Option<String>,
    /// Whether its data travels encrypted.
    pub is_encrypted: bool,
    /// The other end, or the one being asked.
    pub peer: Option<Address>,
    /// The process id of the other end, as that process knows it.
    pub peer_pid: Option<u32>,
    /// What holds it up, if one look can tell.
    pub note: Option<String>,
    /// How many descriptors have not been dequeued from its send queue and its receive queue.
    pub depths: [usize; 2],
    /// Its counts.
    pub stats: Stats,
    /// While it is connected. The peer has been pinged.
    pub activity: Option<Activity>,
    /// How long it has been in its state.
    pub lasted: Duration,
    /// Why its last connection ended, if it has started no other since.
    pub end: Option<String>,
    /// Its paths, if it may have several.
    pub rails: Vec<RailReport>,
}

pub(super) fn describe(device: &Arc<Device>, manager: &ConnectionManager) -> DeviceReport {
    let (mut stats, mut handles, mut vis) = (Stats::default(), Vec::new(), Vec::new());
    // The progress thread must not wait long for a lock, so the command asks again.
    let mut is_whole = true;
    for nic in nics_of(device) {
        let Some(tables) = nic.tables.lock_within(PATIENCE) else {
            is_whole = false;
            continue;
        };
        stats.add(&tables.stats_without_vis());
        handles.extend(tables.vis().map(Owned::handle));
    }
    for handle in handles {
        if let Some(locked) = Vi::lock_within(handle, PATIENCE) {
            let report = with_locked(locked, |vi| describe_vi(vi, manager));
            stats.add(&report.stats);
            vis.push(report);
        } else if Vi::is_live(handle) {
            is_whole = false;
            let note = Some("a call of the program holds it".into());
            vis.push(ViReport { vi: handle.to_string(), note, ..ViReport::default() });
        }
    }
    let config = device.config.lock().clone();
    let NicInfo { name, host } = NicInfo::of(&config);
    DeviceReport {
        nic: name,
        host,
        job: config.settings.job,
        key: manager.key_fingerprint(),
        port_failure: manager.port_failure().map(ToString::to_string),
        waiting: manager.waited_on().iter().map(|name| name.as_bytes().into()).collect(),
        stats,
        vis,
        is_whole,
    }
}

fn describe_vi(vi: &mut Vi, manager: &ConnectionManager) -> ViReport {
    let info = vi.info();
    let (transport, mut peer) = info.connection.unzip();
    let is_disconnecting = vi.connection.is_disconnecting();
    let mut note = match vi.connection.link() {
        Some(link) if link.absence().is_some() => Some("the peer is suspended"),
        Some(link) if link.is_revoking() => Some("the peer is in the middle of a direct copy"),
        Some(link) if link.awaits_receive() => Some("a message waits for a receive"),
        _ if is_disconnecting => Some("disconnecting"),
        _ => None,
    };
    if let Some(attempt) = vi.connection.attempt() {
        (peer, note) = manager.describe_attempt(attempt.id).unzip();
    }
    ViReport {
        vi: vi.handle.to_string(),
        state: Some(format!("{:?}", info.state)),
        reliability: Some(format!("{:?}", info.attributes.reliability)),
        transport: transport.map(|transport| transport.to_string()),
        peer,
        is_encrypted: info.is_encrypted,
        peer_pid: info.peer_pid,
        note: note.map(Into::into),
        depths: info.depths,
        stats: vi.stats(),
        activity: vi.ping(),
        lasted: vi.since.elapsed(),
        end: vi.end.map(|end| end.to_string()),
        rails: vi
            .connection
            .link()
            .and_then(Link::pipe)
            .map(|pipe| pipe.rails())
            .unwrap_or_default(),
    }
}
