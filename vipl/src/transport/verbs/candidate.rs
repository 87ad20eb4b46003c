//! A rail, before the two ends have agreed to use it.

use std::time::Instant;

use super::address::{agree, mtu_bytes};
use super::ports::{PortName, Source};
use super::probe::{Echo, Probe};
use super::rail::Rail;
use super::sys::{Path, explain};
use super::worker::{IfBusy, Member};
use crate::transport::direct::{Probed, VerbsAddress, VerbsAttempt};

enum Stage {
    Proposed,
    Probing(Probe),
    Echoing(Echo),
}

pub(crate) struct Candidate {
    pub(super) rail: Rail,
    stage: Stage,
    own: VerbsAddress,
    local: Path,
    pub(super) source: Source,
    /// Known once the queue pair has been connected.
    pub(super) peer: Option<VerbsAddress>,
    pub(super) attempt: VerbsAttempt,
    /// The acceptor's earlier proposals in this attempt, and whether each may be made again.
    pub(super) earlier: Vec<(PortName, bool)>,
}

impl Candidate {
    pub(super) fn new(
        rail: Rail,
        own: VerbsAddress,
        local: Path,
        source: Source,
        attempt: VerbsAttempt,
    ) -> Self {
        Self {
            rail,
            stage: Stage::Proposed,
            own,
            local,
            source,
            peer: None,
            attempt,
            earlier: Vec::new(),
        }
    }

    pub(crate) fn address(&self) -> VerbsAddress {
        self.own
    }

    fn connect(&mut self, peer: &VerbsAddress) -> Result<Path, String> {
        let (path, windows) = agree(self.local, &self.own, peer)?;
        self.peer = Some(*peer);
        self.rail
            .connect(path, peer.queue_pair.get(), windows)
            .map_err(|error| explain("the queue pair cannot reach its peer", &error))?;
        Ok(path)
    }

    /// The requester's part: it connects to the proposal, and has `other_ports` left to try.
    pub(super) fn on_proposal(
        &mut self,
        peer: &VerbsAddress,
        other_ports: usize,
    ) -> Result<(), String> {
        let path = self.connect(peer)?;
        self.own.other_ports = other_ports.min(u8::MAX.into()) as u8;
        self.stage = Stage::Echoing(Echo::new(mtu_bytes(path.mtu)));
        self.rail.member.arm();
        Ok(())
    }

    /// The acceptor's part: it connects to the counter-proposal, and starts the probe.
    pub(crate) fn on_counter(&mut self, peer: &VerbsAddress, now: Instant) -> Result<(), String> {
        let path = self.connect(peer)?;
        self.stage = Stage::Probing(Probe::new(mtu_bytes(path.mtu), path.psn[0], now));
        Ok(())
    }

    /// Does this end's part of the probe. The attempt's token is reported when there is more to do.
    pub(crate) fn probe(&mut self, now: Instant) -> Probed {
        self.rail.member.arm();
        self.rail.collect(IfBusy::Wait);
        let messages = &mut self.rail.messages;
        match &mut self.stage {
            Stage::Proposed => Probed::Pending(None),
            Stage::Echoing(echo) => echo.advance(messages),
            Stage::Probing(probe) => probe.advance(messages, now, self.attempt.allows_tcp),
        }
    }

    pub(super) fn is_requester(&self) -> bool {
        matches!(self.stage, Stage::Echoing(_))
    }

    pub(super) fn member(&self) -> &Member {
        &self.rail.member
    }

    pub(super) fn into_rail(self) -> Rail {
        self.rail
    }
}
