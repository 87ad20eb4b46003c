//! A rail, before the two ends have agreed to use it.
//!
//! Its QP is connected on the device's QP thread. On RoCE that call waits up to a second for the
//! neighbour's address, which the progress thread must not do.

use std::io;
use std::sync::Arc;
use std::time::Instant;

use super::address::{VerbsAddress, agree, mtu_bytes};
use super::device::OpenDevice;
use super::ports::{self, Source, System};
use super::probe::{Echo, Probe, Probed};
use super::qp_thread::{DeferredDestroy, Jobs};
use super::rail::Rail;
use super::survey;
use super::sys::{Path, explain};
use super::worker::IfBusy;
use crate::os::poller::Token;
use crate::os::sync::Lock;
use crate::settings::VerbsSettings;
use crate::transport::setup::{Attempt, Role};

/// Where the QP thread leaves the rail and the result of connecting it. A rail that has failed comes
/// back too, as the attempt's token is reported only while the rail lives.
type Handback = Lock<Option<(Box<Rail>, io::Result<()>)>>;

enum Stage {
    Unconnected(Box<Rail>),
    /// The QP thread's job has the rail, and the only weak reference to this.
    Connecting(Arc<Handback>),
    Probing(Box<Rail>, Probe),
    Echoing(Box<Rail>, Echo),
    Failed(String),
}

pub(super) struct Candidate {
    stage: Stage,
    pub(super) role: Role,
    /// The offer or the answer.
    pub(super) own: VerbsAddress,
    /// It lacks the peer's half until `connect`.
    path: Path,
    pub(super) source: Source,
    pub(super) attempt: Attempt,
    jobs: Arc<Jobs>,
}

/// The index and value of the partition key: the user's, the offer's, or that of IPoIB.
fn partition(
    source: &Source,
    settings: VerbsSettings,
    offer: Option<&VerbsAddress>,
) -> Result<(u16, u16), String> {
    if source.is_ethernet() {
        return Ok((0, 0));
    }
    let offered = offer.map(|peer| peer.partition.get());
    let wanted = settings.pkey.or(offered).or(source.ipoib_partition).unwrap_or(0);
    let name @ (device, number) = &source.port.name;
    let found = ports::find_pkey(&System, name, wanted);
    found.map_err(|error| explain("the partition keys cannot be read", &error))?.ok_or_else(|| {
        format!("port {number} of {device} is not in the partition {wanted:#06x}; check VIPL_PKEY at both ends")
    })
}

impl Candidate {
    /// With the peer's offer it is the requester's, and starts to connect.
    pub(super) fn new(
        open: &mut OpenDevice,
        source: &Source,
        settings: VerbsSettings,
        attempt: Attempt,
        offer: Option<&VerbsAddress>,
    ) -> Result<Self, String> {
        let name @ (device, number) = &source.port.name;
        let (pkey_index, partition) = partition(source, settings, offer)?;
        let obstacle = |error| survey::obstacle(device, &error);
        let port = open.device.context.port(*number).map_err(obstacle)?;
        if !port.is_active {
            return Err(ports::is_down(name));
        }
        let member = open.join(attempt.token).map_err(obstacle)?;
        let mut rail = Rail::new(open.device.clone(), member).map_err(obstacle)?;
        rail.deferred_destroy = Some(DeferredDestroy::new(&open.qp_thread.jobs));
        let window = rail.messages.window();
        let own = VerbsAddress {
            gid: source.gid.octets(),
            queue_pair: rail.messages.queue_pair.number.into(),
            lid: u32::from(port.lid).into(),
            mtu: port.mtu,
            reads: open.device.context.limits.reads,
            is_ethernet: source.is_ethernet().into(),
            needs_global_header: port.needs_global_header.into(),
            other_ports: 0,
            credits: window.credits as u8,
            message_size: (window.message_size as u16).into(),
            partition: partition.into(),
            psn: u32::from_ne_bytes(crate::os::random().map_err(obstacle)?).into(),
            longest_message: port.longest_message.into(),
        };
        let path = Path {
            port: *number,
            gid_index: source.gid_index,
            pkey_index,
            service_level: settings.service_level,
            traffic_class: settings.traffic_class,
            ..Path::default()
        };
        let stage = Stage::Unconnected(Box::new(rail));
        let role = if offer.is_some() { Role::Requester } else { Role::Acceptor };
        let (source, jobs) = (source.clone(), open.qp_thread.jobs.clone());
        let mut candidate = Self { stage, role, own, path, source, attempt, jobs };
        if let Some(offer) = offer {
            candidate.connect(offer);
        }
        Ok(candidate)
    }

    /// What to tell the peer. An answer is `None` until `probe` has found its QP connected, so that
    /// no packet of the acceptor's comes too early.
    pub(super) fn address(&self) -> Option<VerbsAddress> {
        let is_ready = self.role == Role::Acceptor || matches!(self.stage, Stage::Echoing(..));
        if is_ready { Some(self.own) } else { None }
    }

    /// Has the QP thread connect the QP. A `probe` must follow, which also tells of any failure.
    pub(super) fn connect(&mut self, peer: &VerbsAddress) {
        let (path, window) = match agree(self.path, &self.own, peer) {
            Ok(agreed) => agreed,
            Err(why) => {
                self.stage = Stage::Failed(why);
                return;
            }
        };
        let handback = Arc::new(Handback::new(None));
        let (weak, peer) = (Arc::downgrade(&handback), peer.queue_pair.get());
        let earlier = std::mem::replace(&mut self.stage, Stage::Connecting(handback));
        let Stage::Unconnected(mut rail) = earlier else {
            self.stage = Stage::Failed("the peer has answered twice".into());
            return;
        };
        self.path = path;
        self.jobs.push(move || {
            let Some(handback) = weak.upgrade() else { return };
            let inbox = rail.member.inbox.clone();
            let result = rail.connect(path, peer, window);
            *handback.lock() = Some((rail, result));
            inbox.alert();
        });
    }

    /// The stage that follows `Connecting`, once the QP thread is done.
    fn after_connecting(&self, now: Instant) -> Option<Stage> {
        let Stage::Connecting(handback) = &self.stage else { return None };
        let packet = mtu_bytes(self.path.mtu);
        let mut returned = handback.lock();
        Some(match returned.take() {
            Some((rail, Ok(()))) => match self.role {
                Role::Acceptor => Stage::Probing(rail, Probe::new(packet, self.path.psn[0], now)),
                Role::Requester => Stage::Echoing(rail, Echo::new(packet)),
            },
            Some((_, Err(error))) => {
                Stage::Failed(explain("the queue pair cannot reach its peer", &error))
            }
            // The jobs of a device that fails are dropped.
            None if Arc::weak_count(handback) == 0 => Stage::Failed("its device has gone".into()),
            None => return None,
        })
    }

    /// Does this end's part of the probe. The attempt's token is reported when there is more to do.
    pub(super) fn probe(&mut self, now: Instant) -> Probed {
        if let Some(stage) = self.after_connecting(now) {
            self.stage = stage;
        }
        if let Stage::Probing(rail, _) | Stage::Echoing(rail, _) = &mut self.stage {
            rail.member.arm();
            rail.collect(IfBusy::Wait);
        }
        match &mut self.stage {
            Stage::Unconnected(_) | Stage::Connecting(_) => Probed::Pending(None),
            Stage::Probing(rail, probe) => {
                probe.advance(&mut rail.messages, now, self.attempt.has_fallback)
            }
            Stage::Echoing(rail, echo) => echo.advance(&mut rail.messages),
            Stage::Failed(why) => Probed::Fails(why.clone()),
        }
    }

    /// For a candidate that has passed its probe. The rail's events are reported under `vi`.
    pub(super) fn into_rail(self, vi: Token) -> Rail {
        let (Stage::Probing(rail, _) | Stage::Echoing(rail, _)) = self.stage else {
            unreachable!("a candidate that has passed its probe is connected")
        };
        rail.member.rename(vi);
        *rail
    }
}
