//! One end of a connection over several rails, and the moving of its stream.

mod failover;
mod setup;
mod status;

use std::time::Instant;

use zerocopy::{FromBytes, IntoBytes};

use super::active::{Active, Health};
use super::rate;
use super::seam::{Rail, RailIo};
use super::slot::{Slot, SlotState};
use super::stream::{Inbound, Malformed, Outbound};
use super::wire::{HEADER, Header, RailId, Report, STATUS};
use crate::transport::pipe::{Failure, RailReport};
use crate::transport::rail_log::UNANSWERED;
use crate::transport::setup::Role;
use crate::transport::verbs::ports::Source;

/// The longest segment that is worth asking a rail for.
const SEGMENT: usize = 8 << 10;

/// How many messages one poll takes from a rail, so that it returns to other work.
const MESSAGES_PER_POLL: usize = 64;

pub(crate) struct Rails<D: RailIo> {
    slots: Vec<Slot<D>>,
    pub(crate) outbound: Outbound,
    pub(crate) inbound: Inbound,
    departed: u64,
    role: Role,
    /// The reports and `has_free_port` as they were last published, under `version`.
    status: (Vec<Report>, bool),
    version: u64,
    peer_version: u64,
    /// Whether the requester has a port that no rail holds.
    has_free_port: bool,
    /// The next `maintain` is to make or answer offers.
    has_changed: bool,
    checked_at: Option<Instant>,
    without_rails_since: Option<Instant>,
    /// The peer has sent a status through the socket, and none over a sound rail since.
    peer_uses_socket: bool,
    /// Why the last rail was given up. It becomes `failure` if no other rail takes over.
    last_failure: Failure,
    failure: Option<Failure>,
    io: D,
}

/// Moving data.
impl<D: RailIo> Rails<D> {
    pub(crate) fn new(io: D, role: Role, source: Source, first: D::Rail) -> Self {
        let streams = Outbound::new().and_then(|outbound| Ok((outbound, Inbound::new()?)));
        let failure = if streams.is_err() { Some(Failure::OutOfMemory) } else { None };
        let (outbound, inbound) = streams.unwrap_or_default();
        let mut rails = Self {
            slots: vec![Slot { source: Some(source), ..Slot::default() }],
            outbound,
            inbound,
            departed: 0,
            role,
            status: (Vec::new(), false),
            version: 0,
            peer_version: 0,
            has_free_port: true,
            has_changed: true,
            checked_at: None,
            without_rails_since: None,
            peer_uses_socket: false,
            last_failure: Failure::Silent,
            failure,
            io,
        };
        if failure.is_none() {
            rails.activate(0, first, Health::Working);
        }
        rails
    }

    /// Set once nothing more can be sent. What has arrived can still be read.
    pub(crate) fn failure(&self) -> Option<Failure> {
        self.failure
    }

    /// Takes in all that has been acknowledged, and sends nothing more.
    pub(crate) fn fail(&mut self, failure: Failure) {
        if self.failure.is_none() {
            self.failure = Some(failure);
            for index in 0..self.slots.len() {
                self.drain(index);
            }
        }
    }

    /// Takes in what the devices have done, and sends what that allows.
    pub(crate) fn poll(&mut self) {
        for index in 0..self.slots.len() {
            let Some(active) = self.slots[index].active().filter(|_| self.failure.is_none()) else {
                continue;
            };
            active.rail.poll(false);
            let has_recovered = active.on_polled(|| self.io.now());
            let (failure, is_port_down) = (active.rail.failure(), active.rail.take_port_down());
            if has_recovered {
                self.publish();
            }
            if self.receive(index, MESSAGES_PER_POLL).is_err() {
                self.failure = Some(Failure::Malformed);
            } else if let Some(failure) = failure {
                let why = if failure == Failure::Device { "its device failed" } else { UNANSWERED };
                self.retire(index, failure, why);
            } else if is_port_down {
                self.stall(index);
            }
        }
        self.transmit();
    }

    fn receive(&mut self, index: usize, most: usize) -> Result<(), Malformed> {
        for _ in 0..most {
            let Slot { state: SlotState::Up(active), bytes_received, .. } = &mut self.slots[index]
            else {
                break;
            };
            let Some(message) = active.rail.input() else { break };
            let (header, body) = Header::read_from_prefix(message).or(Err(Malformed))?;
            self.outbound.on_read(header.read.get())?;
            if header.offset != STATUS {
                self.inbound.insert(header.offset.get(), body)?;
                *bytes_received += body.len() as u64;
                active.rail.consume();
            } else {
                let body = body.to_vec();
                active.rail.consume();
                self.on_status(Some(index), &body)?;
            }
        }
        Ok(())
    }

    /// Sends what is owed and what has been written, as far as the rails have room.
    pub(crate) fn transmit(&mut self) {
        if self.failure.is_some() {
            return;
        }
        for index in 0..self.slots.len() {
            if self.slots[index].active().is_some_and(|active| active.owes_status) {
                self.send_status(index);
            }
        }
        loop {
            let (len, routed) = self.outbound.unsent();
            if len == 0 && !self.inbound.owes_report() {
                return;
            }
            let len = len.min(SEGMENT);
            // Where the soonest rail is full, waiting for it is still quicker than taking another.
            let delays = self.slots.iter().enumerate();
            let delays =
                delays.filter_map(|(index, slot)| Some((index, slot.working()?.delay(len)?)));
            let soonest = delays.min_by(|a, b| a.1.total_cmp(&b.1)).map(|(index, _)| index);
            let routed = routed.filter(|&index| self.slots[index].working().is_some());
            if routed.or(soonest).and_then(|index| self.send_segment(index, len)).is_none() {
                return;
            }
        }
    }

    /// Follows a read of the stream.
    pub(crate) fn report_if_due(&mut self) {
        if self.inbound.owes_report() {
            self.transmit();
        }
    }

    fn send_segment(&mut self, index: usize, wanted: usize) -> Option<()> {
        let Slot { state: SlotState::Up(active), bytes_sent, .. } = &mut self.slots[index] else {
            return None;
        };
        let room = active.rail.room(HEADER + 1, HEADER + wanted)?;
        let (offset, len) = (self.outbound.next(), wanted.min(room.len() - HEADER));
        let header = Header { offset: offset.into(), read: self.inbound.report().into() };
        room[..HEADER].copy_from_slice(header.as_bytes());
        if len != 0 {
            self.outbound.take(&mut room[HEADER..][..len]);
        }
        let message = active.rail.post(HEADER + len);
        active.on_posted(message, offset, len, || self.io.now());
        *bytes_sent += len as u64;
        Some(())
    }

    /// The position up to which the peer's devices have acknowledged the stream.
    pub(crate) fn departed(&mut self) -> u64 {
        let oldest = self.slots.iter().filter_map(|slot| slot.working()?.oldest_offset());
        self.departed = self.departed.max(oldest.fold(self.outbound.next(), u64::min));
        self.departed
    }
}

/// For direct transfers, which use the rails without the stream.
impl<D: RailIo> Rails<D> {
    pub(crate) fn all(&mut self) -> impl Iterator<Item = &mut D::Rail> {
        self.slots.iter_mut().filter_map(|slot| Some(&mut slot.active()?.rail))
    }

    pub(crate) fn any(&self, holds: impl Fn(&D::Rail) -> bool) -> bool {
        self.slots
            .iter()
            .any(|slot| matches!(&slot.state, SlotState::Up(active) if holds(&active.rail)))
    }

    pub(crate) fn working(&self) -> Vec<RailId> {
        let slots = (0..).zip(&self.slots).filter(|(_, it)| it.working().is_some());
        slots.map(|(slot, it)| RailId { slot, generation: it.generation.into() }).collect()
    }

    fn slot(&mut self, id: RailId) -> Option<&mut Slot<D>> {
        self.slots.get_mut(usize::from(id.slot)).filter(|slot| id.generation == slot.generation)
    }

    pub(crate) fn get(&mut self, id: RailId) -> Option<&mut Active<D::Rail>> {
        self.slot(id)?.active()
    }

    /// The length of each rail's part of a transfer.
    pub(crate) fn split(&mut self, len: usize, rails: &[RailId]) -> Vec<usize> {
        let chosen = (0..)
            .zip(&mut self.slots)
            .filter(|(index, _)| rails.iter().any(|id| id.slot == *index));
        let mut rates: Vec<_> =
            chosen.filter_map(|(_, slot)| Some(&mut slot.active()?.direct_rate)).collect();
        rate::split(len, &mut rates)
    }

    pub(crate) fn count(&mut self, id: RailId, sent: usize, received: usize) {
        if let Some(slot) = self.slot(id) {
            slot.bytes_sent += sent as u64;
            slot.bytes_received += received as u64;
        }
    }

    pub(crate) fn reports(&self) -> Vec<RailReport> {
        let report = |slot: &Slot<D>| {
            let state = match slot.health() {
                Some(Health::Working) => "up",
                Some(Health::Stalled) => "stalled",
                Some(Health::Unconfirmed) | None => "down",
            };
            let &Slot { bytes_sent, bytes_received, .. } = slot;
            let path = slot.source.as_ref()?.label();
            Some(RailReport { path, state: state.into(), bytes_sent, bytes_received })
        };
        self.slots.iter().filter_map(report).collect()
    }
}
