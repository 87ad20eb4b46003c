//! A rail, before the two ends have agreed to use it.

use std::time::Instant;

use super::address::{VerbsAddress, agree, mtu_bytes};
use super::ports::Source;
use super::probe::{Echo, Probe, Probed};
use super::rail::Rail;
use super::sys::{Path, explain};
use super::worker::{IfBusy, Member};
use crate::transport::setup::Attempt;

/// This end's part in the probe.
enum ProbeRole {
    /// The QP is not connected yet.
    Unconnected,
    Probing(Probe),
    Echoing(Echo),
}

pub(super) struct Candidate {
    pub(super) rail: Rail,
    role: ProbeRole,
    own: VerbsAddress,
    local: Path,
    pub(super) source: Source,
    pub(super) attempt: Attempt,
}

impl Candidate {
    pub(super) fn new(
        rail: Rail,
        own: VerbsAddress,
        local: Path,
        source: Source,
        attempt: Attempt,
    ) -> Self {
        Self { rail, role: ProbeRole::Unconnected, own, local, source, attempt }
    }

    pub(super) fn address(&self) -> VerbsAddress {
        self.own
    }

    fn connect(&mut self, peer: &VerbsAddress) -> Result<Path, String> {
        let (path, theirs) = agree(self.local, &self.own, peer)?;
        self.rail
            .connect(path, peer.queue_pair.get(), theirs)
            .map_err(|error| explain("the queue pair cannot reach its peer", &error))?;
        Ok(path)
    }

    /// The requester's part: it connects to the offer, and has `other_ports` left to try.
    pub(super) fn on_offer(
        &mut self,
        peer: &VerbsAddress,
        other_ports: usize,
    ) -> Result<(), String> {
        let path = self.connect(peer)?;
        self.own.other_ports = other_ports.min(u8::MAX.into()) as u8;
        self.role = ProbeRole::Echoing(Echo::new(mtu_bytes(path.mtu)));
        self.rail.member.arm();
        Ok(())
    }

    /// The acceptor's part: it connects to the answer, and starts the probe.
    pub(super) fn on_answer(&mut self, peer: &VerbsAddress, now: Instant) -> Result<(), String> {
        let path = self.connect(peer)?;
        self.role = ProbeRole::Probing(Probe::new(mtu_bytes(path.mtu), path.psn[0], now));
        Ok(())
    }

    /// Does this end's part of the probe. The attempt's token is reported when there is more to do.
    pub(super) fn probe(&mut self, now: Instant) -> Probed {
        self.rail.member.arm();
        self.rail.collect(IfBusy::Wait);
        let messages = &mut self.rail.messages;
        match &mut self.role {
            ProbeRole::Unconnected => Probed::Pending(None),
            ProbeRole::Echoing(echo) => echo.advance(messages),
            ProbeRole::Probing(probe) => probe.advance(messages, now, self.attempt.has_fallback),
        }
    }

    pub(super) fn is_requester(&self) -> bool {
        matches!(self.role, ProbeRole::Echoing(_))
    }

    pub(super) fn member(&self) -> &Member {
        &self.rail.member
    }

    pub(super) fn into_rail(self) -> Rail {
        self.rail
    }
}
