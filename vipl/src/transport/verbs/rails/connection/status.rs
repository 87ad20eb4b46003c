//! The exchange of statuses.
//!
//! Either end drops a rail that its device has failed. One that has only stalled is dropped by the
//! acceptor alone, on word from the requester over another rail, so the two never drop one each and
//! leave none. While no rail works, statuses also go through the handshake's socket, so that one
//! which has come back can be set up.

use zerocopy::{FromBytes, IntoBytes};

use super::{Rails, Role};
use crate::transport::pipe::Failure;
use crate::transport::rail_log::UNANSWERED;
use crate::transport::verbs::rails::active::Health;
use crate::transport::verbs::rails::seam::{Candidate, Rail, RailIo};
use crate::transport::verbs::rails::slot::{Slot, SlotState};
use crate::transport::verbs::rails::stream::Malformed;
use crate::transport::verbs::rails::wire::{Header, MAX_RAILS, Report, STATUS, Status, stage};

impl<D: RailIo> Rails<D> {
    /// Has every rail carry our status, if that has changed.
    pub(super) fn publish(&mut self) {
        let has_rail = self.slots.iter().any(|slot| slot.working().is_some());
        if has_rail {
            self.without_rails_since = None;
        } else if self.without_rails_since.is_none() {
            self.without_rails_since = Some(self.io.now());
        }
        let status = (self.slots.iter().map(Slot::report).collect(), self.has_free_port);
        if self.status != status {
            (self.status, self.version) = (status, self.version + 1);
            for it in self.slots.iter_mut().filter_map(Slot::active) {
                it.owes_status = true;
            }
            if !has_rail || self.peer_uses_socket {
                self.io.send_on_socket(&self.encoded_status());
            }
        }
    }

    fn encoded_status(&self) -> Vec<u8> {
        let status = Status { version: self.version.into(), has_free_port: self.status.1.into() };
        [status.as_bytes(), self.status.0.as_bytes()].concat()
    }

    pub(crate) fn on_socket_status(&mut self, bytes: &[u8]) {
        // Our last one may be on a rail that has been cut.
        if !std::mem::replace(&mut self.peer_uses_socket, true) {
            self.io.send_on_socket(&self.encoded_status());
        }
        if self.on_status(None, bytes).is_err() {
            self.fail(Failure::Malformed);
        }
        self.transmit();
    }

    pub(super) fn send_status(&mut self, index: usize) -> Option<()> {
        // It reports nothing as read, since the rail may be one that has stalled.
        let header = Header { offset: STATUS.into(), read: 0.into() };
        let message = [header.as_bytes(), &self.encoded_status()].concat();
        let active = self.slots[index].active().filter(|it| it.health != Health::Unconfirmed)?;
        let room = active.rail.room(message.len(), message.len())?;
        room[..message.len()].copy_from_slice(&message);
        active.rail.post(message.len());
        active.owes_status = false;
        Some(())
    }

    /// A status has come over the rail in the slot `via`, or else through the socket.
    pub(super) fn on_status(&mut self, via: Option<usize>, bytes: &[u8]) -> Result<(), Malformed> {
        let (status, reports) = Status::read_from_prefix(bytes).or(Err(Malformed))?;
        let reports = <[Report]>::ref_from_bytes(reports).or(Err(Malformed))?;
        // The highest version is what `retire` keeps statuses out with.
        if reports.len() > MAX_RAILS
            || status.version == u64::MAX
            || via.is_some_and(|via| via >= reports.len())
        {
            return Err(Malformed);
        }
        if status.version < self.peer_version || self.failure.is_some() {
            return Ok(());
        }
        let is_new =
            std::mem::replace(&mut self.peer_version, status.version.get()) < status.version.get();
        let is_sound = via.is_some_and(|via| {
            reports[via].stage == stage::UP && self.slots[via].working().is_some()
        });
        self.peer_uses_socket &= !is_sound;
        match self.role {
            Role::Acceptor => {
                self.has_changed |= !self.has_free_port && status.has_free_port != 0;
                self.has_free_port = status.has_free_port != 0;
                for (index, report) in reports.iter().enumerate().take(self.slots.len()) {
                    self.on_answer(index, report, is_sound);
                }
            }
            Role::Requester if is_new => {
                self.slots.resize_with(reports.len().max(self.slots.len()), Slot::default);
                for (index, report) in reports.iter().enumerate() {
                    self.on_offer(index, report);
                }
            }
            Role::Requester => {}
        }
        self.publish();
        Ok(())
    }

    /// The requester's report on one slot. It `is_sound` if it came over a rail that both trust.
    fn on_answer(&mut self, index: usize, report: &Report, is_sound: bool) {
        let slot = &mut self.slots[index];
        if report.generation != slot.generation {
            return;
        }
        match (std::mem::replace(&mut slot.state, SlotState::Down), report.stage) {
            (SlotState::Offering(mut candidate), stage::PROBING) => {
                candidate.connect(&report.address);
                (slot.state, self.has_changed) = (SlotState::Probing(candidate), true);
            }
            (state, _) => slot.state = state,
        }
        match report.stage {
            _ if matches!(slot.state, SlotState::Down) => {}
            stage::DOWN => self.retire(index, Failure::Silent, "the peer has lost it"),
            stage::STALLED if is_sound => self.retire(index, Failure::Silent, UNANSWERED),
            _ => {}
        }
    }

    /// The acceptor's report on one slot.
    fn on_offer(&mut self, index: usize, report: &Report) {
        let is_later = report.generation != self.slots[index].generation;
        if (is_later || report.stage == stage::DOWN)
            && !matches!(self.slots[index].state, SlotState::Down)
        {
            let is_stalled = self.slots[index].health() == Some(Health::Stalled);
            self.retire(
                index,
                Failure::Silent,
                if is_stalled { UNANSWERED } else { "the peer has lost it" },
            );
        }
        let slot = &mut self.slots[index];
        slot.generation = report.generation.get();
        match (&mut slot.state, report.stage) {
            (SlotState::Down, stage::PROBING) if is_later => {
                (slot.state, self.has_changed) = (SlotState::Offered(report.address), true);
            }
            (SlotState::Up(active), stage::UP | stage::STALLED)
                if active.health == Health::Unconfirmed =>
            {
                active.health = Health::Working;
                self.on_confirmed(index);
            }
            _ => {}
        }
        if report.stage == stage::STALLED {
            self.stall(index);
        }
    }
}
