//! Sets up verbs. The acceptor offers a QP on its best port, and the requester answers with a QP of
//! its own. Both connect, and the acceptor probes the path. If that fails, it offers its next port.

use std::io;
use std::sync::Arc;
use std::time::Instant;

use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::address::VerbsAddress;
use super::candidate::Candidate;
use super::devices::Devices;
use super::pipe::VerbsPipe;
use super::ports::PortName;
use super::probe::Probed;
use super::rails::RailsPipe;
use super::selection::read_ports;
use super::{survey, sys};
use crate::os::fork::Fd;
use crate::os::interfaces::rdma_devices;
use crate::os::poller::{Token, has_spare_fds};
use crate::os::sync::Lock;
use crate::transport::AnyPipe;
use crate::transport::setup::{
    Attempt, Connected, DeviceParts, Medium, Negotiation, Next, Role, Setup, TransportKind,
};
use crate::via::attributes::Transport;
use crate::via::error::warn_once;

pub(crate) const KIND: TransportKind = TransportKind {
    transport: Transport::Verbs,
    title: "verbs",
    medium: Medium::Fabric,
    preload: Some(preload),
    survey: |settings| survey::survey(settings.verbs),
    survey_rails: Some(survey::survey_rails),
    advice_while_off: None,
    open,
};

/// Each offer can cost seconds of the time that the requester allows.
const MAX_OFFERS: usize = 3;

fn preload() {
    // A load that fails for want of an fd would never be tried again.
    if !rdma_devices().is_empty() && has_spare_fds() {
        sys::preload();
    }
}

fn open(device: &DeviceParts<'_>) -> Box<dyn Setup> {
    let mut devices = Devices::new(device);
    let has_rails = devices.selection.rail_ports().len() > 1;
    Box::new(VerbsSetup { devices: Arc::new(Lock::new(devices)), has_rails })
}

#[derive(Clone)]
struct VerbsSetup {
    /// Negotiations and connections with rails share them, and lock them on the progress thread.
    devices: Arc<Lock<Devices>>,
    /// Whether the user has allowed more than one port, whatever their state is now.
    has_rails: bool,
}

/// An offer or an answer, as it travels.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Endpoint {
    address: VerbsAddress,
    has_rails: u8,
}

impl Setup for VerbsSetup {
    fn check(&mut self, _: Role) -> Result<(), String> {
        let Err(why) = read_ports(self.devices.lock().selection.named.as_ref()) else {
            return Ok(());
        };
        if !rdma_devices().is_empty() {
            warn_once!("verbs cannot be used, as {why}");
        }
        Err(why)
    }

    fn offer(&mut self, attempt: Attempt) -> io::Result<Box<dyn Negotiation>> {
        Ok(Box::new(Acceptor { setup: self.clone(), attempt, trial: None, earlier: Vec::new() }))
    }

    fn answer(&mut self, attempt: Attempt, _: Option<Fd>) -> io::Result<Box<dyn Negotiation>> {
        Ok(Box::new(Requester { setup: self.clone(), attempt, trial: None, has_answered: false }))
    }

    fn on_event(&mut self, token: Token, due: &mut Vec<Token>) {
        self.devices.lock().on_event(token, due);
    }
}

impl VerbsSetup {
    fn send(&self, address: VerbsAddress) -> Next {
        Next::Send(Endpoint { address, has_rails: self.has_rails.into() }.as_bytes().into())
    }

    fn pipe(&self, trial: Option<Trial>, connected: Connected) -> AnyPipe {
        let Trial { candidate, peer } = trial.expect("a negotiation that is ready has a path");
        if self.has_rails && peer.is_some_and(|peer| peer.has_rails != 0) {
            return AnyPipe::Network(Box::new(RailsPipe::new(candidate, connected, &self.devices)));
        }
        let mut rail = candidate.into_rail(connected.vi);
        rail.deferred_destroy = None;
        AnyPipe::Network(Box::new(VerbsPipe::new(rail, connected.socket)))
    }
}

/// The path that is being tried.
struct Trial {
    candidate: Candidate,
    /// `None` until the requester has answered, and if it has declined.
    peer: Option<Endpoint>,
}

struct Acceptor {
    setup: VerbsSetup,
    attempt: Attempt,
    trial: Option<Trial>,
    /// The ports of the offers that have failed, and whether each may be offered again.
    earlier: Vec<(PortName, bool)>,
}

impl Acceptor {
    /// Offers the best port that is left.
    fn offer(&mut self, now: Instant) -> Result<Next, String> {
        let mut devices = self.setup.devices.lock();
        let mut sources = devices.selection.for_offer(&self.attempt, now)?;
        sources.retain(|source| !self.earlier.contains(&(source.port.name.clone(), false)));
        let candidate = devices.first_candidate(&sources, self.attempt, None)?;
        let address = candidate.own;
        self.trial = Some(Trial { candidate, peer: None });
        Ok(self.setup.send(address))
    }

    /// The requester has declined the last offer, or its path has failed.
    fn offer_again(&mut self, failed: Trial, why: String, now: Instant) -> Next {
        // If the requester has other ports, the fault may lie with the one that it chose.
        let may_repeat = failed.peer.is_some_and(|peer| peer.address.other_ports != 0);
        let port = failed.candidate.source.port.name.clone();
        if failed.peer.is_some() && !may_repeat {
            let path = (port.clone(), self.attempt.remote, None);
            self.setup.devices.lock().selection.on_failure(path, &why, now);
        }
        drop(failed.candidate);
        self.earlier.push((port, may_repeat));
        if self.earlier.len() < MAX_OFFERS
            && let Ok(offer) = self.offer(now)
        {
            tracing::info!("another path is tried, as {why}");
            return offer;
        }
        Next::Failed(why)
    }
}

impl Negotiation for Acceptor {
    fn step(&mut self, answer: Option<&[u8]>, now: Instant) -> Next {
        let Some(mut trial) = self.trial.take() else {
            return self.offer(now).unwrap_or_else(Next::Failed);
        };
        if let Some(answer) = answer {
            let Ok(peer) = Endpoint::read_from_bytes(answer) else {
                return self.offer_again(trial, "the peer cannot use it; see its log".into(), now);
            };
            trial.peer = Some(peer);
            trial.candidate.connect(&peer.address);
        }
        let next = match trial.candidate.probe(now) {
            Probed::Pending(until) => Next::Wait(until),
            Probed::Works => Next::Ready(None),
            Probed::Fails(why) => return self.offer_again(trial, why, now),
        };
        self.trial = Some(trial);
        next
    }

    fn into_pipe(self: Box<Self>, connected: Connected) -> AnyPipe {
        self.setup.pipe(self.trial, connected)
    }
}

struct Requester {
    setup: VerbsSetup,
    attempt: Attempt,
    trial: Option<Trial>,
    has_answered: bool,
}

impl Requester {
    /// Starts to connect a QP on the port that best suits the offer.
    fn try_port(&self, peer: Endpoint, now: Instant) -> Result<Trial, String> {
        let mut devices = self.setup.devices.lock();
        let (sources, untried) = devices.selection.for_answer(&self.attempt, &peer.address, now)?;
        let mut candidate = devices.first_candidate(&sources, self.attempt, Some(&peer.address))?;
        candidate.own.other_ports = u8::try_from(untried.saturating_sub(1)).unwrap_or(u8::MAX);
        Ok(Trial { candidate, peer: Some(peer) })
    }

    /// The trial's QP could not be connected, and the offer is still open.
    fn try_next_port(&mut self, why: String, now: Instant) -> Next {
        let Some(Trial { candidate, peer: Some(offer) }) = &self.trial else {
            return Next::Failed(why);
        };
        let (offer, other_ports) = (*offer, candidate.own.other_ports);
        self.give_up_trial(&why, now);
        // A port that cannot be opened is not recorded as failed, so this could come back to the
        // same port for ever. It goes on only while the count of untried ports falls.
        if other_ports != 0
            && let Ok(next) = self.try_port(offer, now)
            && next.candidate.own.other_ports < other_ports
        {
            tracing::info!("another path is tried, as {why}");
            self.trial = Some(next);
            return self.step(None, now);
        }
        Next::Failed(why)
    }

    fn give_up_trial(&mut self, why: &str, now: Instant) {
        self.has_answered = false;
        if let Some(Trial { candidate, peer }) = self.trial.take() {
            let offered = peer.map(|peer| peer.address.gid);
            let path = (candidate.source.port.name, self.attempt.remote, offered);
            self.setup.devices.lock().selection.on_failure(path, why, now);
        }
    }
}

impl Negotiation for Requester {
    fn step(&mut self, offer: Option<&[u8]>, now: Instant) -> Next {
        if let Some(offer) = offer {
            self.on_passed_over(now);
            let Ok(peer) = Endpoint::read_from_bytes(offer) else {
                return Next::Failed("the peer's offer is malformed".into());
            };
            match self.try_port(peer, now) {
                Ok(trial) => self.trial = Some(trial),
                Err(why) => return Next::Failed(why),
            }
        }
        let Some(trial) = &mut self.trial else { return Next::Wait(None) };
        match (trial.candidate.probe(now), trial.candidate.address()) {
            (Probed::Fails(why), _) if !self.has_answered => self.try_next_port(why, now),
            (Probed::Fails(why), _) => Next::Failed(why),
            (_, Some(address)) if !self.has_answered => {
                self.has_answered = true;
                self.setup.send(address)
            }
            (Probed::Pending(until), _) => Next::Wait(until),
            (Probed::Works, _) => Next::Ready(None),
        }
    }

    fn on_passed_over(&mut self, now: Instant) {
        self.give_up_trial("its probe failed", now);
    }

    fn into_pipe(self: Box<Self>, connected: Connected) -> AnyPipe {
        self.setup.pipe(self.trial, connected)
    }
}
