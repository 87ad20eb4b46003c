//! One end of a connection over several rails.
//!
//! Either end drops a rail that its device has failed. One that has only stalled is dropped by the
//! acceptor alone, on word from the requester over another rail, so the two never drop one each and
//! leave none.

use std::time::{Duration, Instant};

use zerocopy::{FromBytes, IntoBytes};

use super::active::{Active, Health};
use super::rate::{self, Rate};
use super::seam::{Candidate, Driver, Port, Rail};
use super::slot::{Slot, State, best_match};
use super::stream::{Inbound, Malformed, Outbound};
use super::wire::{HEADER, Header, MAX_RAILS, Report, STATUS, Status, stage};
use crate::os::park::{Deadline, earliest};
use crate::transport::direct::Probed;
use crate::transport::pipe::{Failure, RailReport};
use crate::via::rails::UNANSWERED;

/// How often the rails are checked while there is work, and while there is none.
const CHECK_BUSY: Duration = Duration::from_millis(100);
const CHECK_IDLE: Duration = Duration::from_secs(1);

/// The longest segment that is worth asking a rail for.
const SEGMENT: usize = 8 << 10;

/// How many messages one poll takes from a rail, so that it returns to other work.
const MESSAGES_PER_POLL: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Role {
    Acceptor,
    Requester,
}

/// Names one rail to both ends, and none that later takes its place.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct RailId {
    pub(crate) slot: u8,
    pub(crate) generation: u32,
}

pub(crate) struct Rails<D: Driver> {
    slots: Vec<Slot<D>>,
    pub(crate) outbound: Outbound,
    pub(crate) inbound: Inbound,
    departed: u64,
    role: Role,
    /// Our status as it was last made, and its version.
    status: (Vec<Report>, bool),
    version: u64,
    peer_version: u64,
    /// Whether the requester has a port that no rail holds.
    has_free_port: bool,
    /// The ports are to be looked at before the next check.
    has_changed: bool,
    checked_at: Option<Instant>,
    failure: Option<Failure>,
    driver: D,
}

/// Moving data.
impl<D: Driver> Rails<D> {
    pub(crate) fn new(driver: D, role: Role, port: Port, first: D::Rail) -> Self {
        let streams = Outbound::new().and_then(|outbound| Ok((outbound, Inbound::new()?)));
        let failure = streams.is_err().then_some(Failure::OutOfMemory);
        let (outbound, inbound) = streams.unwrap_or_default();
        let mut rails = Self {
            slots: vec![Slot { port: Some(port), ..Slot::default() }],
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
            failure,
            driver,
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
            (0..self.slots.len()).for_each(|index| self.drain(index));
        }
    }

    /// Takes in what the devices have done, and sends what that allows.
    pub(crate) fn poll(&mut self) {
        for index in 0..self.slots.len() {
            let Some(active) = self.slots[index].active().filter(|_| self.failure.is_none()) else {
                continue;
            };
            active.rail.poll(false);
            let has_recovered = active.on_polled(|| self.driver.now());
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
            let Slot { state: State::Up(active), bytes_received, .. } = &mut self.slots[index]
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
                self.on_status(index, &body)?;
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
                delays.filter_map(|(index, slot)| Some((index, slot.working()?.delay(len))));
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
        let Slot { state: State::Up(active), bytes_sent, .. } = &mut self.slots[index] else {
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
        active.on_posted(message, offset, len, || self.driver.now());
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

/// Giving rails up.
impl<D: Driver> Rails<D> {
    fn drain(&mut self, index: usize) {
        if let Some(active) = self.slots[index].active() {
            active.rail.stop();
            active.rail.poll(true);
            active.on_polled(|| self.driver.now());
            if self.receive(index, usize::MAX).is_err() {
                self.failure = Some(Failure::Malformed);
            }
        }
    }

    fn stall(&mut self, index: usize) {
        if self.slots[index].working().is_some() {
            self.slots[index].active().into_iter().for_each(Active::stall);
            self.send_again();
        }
    }

    fn send_again(&mut self) {
        self.outbound.rewind();
        self.inbound.report_again();
        self.publish();
    }

    /// Ends whatever is in a place. If that was the last rail, the connection has that failure.
    fn retire(&mut self, index: usize, failure: Failure, why: &str) {
        // A status that comes with the last of its input is older than the reason for this.
        let version = std::mem::replace(&mut self.peer_version, u64::MAX);
        self.drain(index);
        self.peer_version = version;
        let state = std::mem::replace(&mut self.slots[index].state, State::Down);
        self.has_changed = true;
        let State::Up(Active { health, .. }) = state else { return self.publish() };
        if self.slots.iter().all(|slot| slot.health().is_none()) {
            self.failure.get_or_insert(failure);
        } else if let (Some(port), Health::Working | Health::Stalled) =
            (&self.slots[index].port, health)
        {
            self.driver.on_failover(port, why);
        }
        self.send_again();
    }
}

/// The exchange of statuses.
impl<D: Driver> Rails<D> {
    /// Has every rail carry our status, if that has changed.
    fn publish(&mut self) {
        let status = (self.slots.iter().map(Slot::report).collect(), self.has_free_port);
        if self.status != status {
            (self.status, self.version) = (status, self.version + 1);
            self.slots.iter_mut().filter_map(Slot::active).for_each(|it| it.owes_status = true);
        }
    }

    fn send_status(&mut self, index: usize) -> Option<()> {
        let active = self.slots[index].active().filter(|it| it.health != Health::Unconfirmed)?;
        let status = Status { version: self.version.into(), has_free_port: self.status.1.into() };
        // It reports nothing as read, since the rail may be one that has stalled.
        let header = Header { offset: STATUS.into(), read: 0.into() };
        let message = [header.as_bytes(), status.as_bytes(), self.status.0.as_bytes()].concat();
        let room = active.rail.room(message.len(), message.len())?;
        room[..message.len()].copy_from_slice(&message);
        active.rail.post(message.len());
        active.owes_status = false;
        Some(())
    }

    /// A status has come over the rail in the place `via`.
    fn on_status(&mut self, via: usize, bytes: &[u8]) -> Result<(), Malformed> {
        let (status, reports) = Status::read_from_prefix(bytes).or(Err(Malformed))?;
        let reports = <[Report]>::ref_from_bytes(reports).or(Err(Malformed))?;
        if reports.len() > MAX_RAILS || via >= reports.len() {
            return Err(Malformed);
        }
        if status.version < self.peer_version || self.failure.is_some() {
            return Ok(());
        }
        let is_new =
            std::mem::replace(&mut self.peer_version, status.version.get()) < status.version.get();
        match self.role {
            Role::Acceptor => {
                self.has_changed |= !self.has_free_port && status.has_free_port != 0;
                self.has_free_port = status.has_free_port != 0;
                let is_sound =
                    reports[via].stage == stage::UP && self.slots[via].working().is_some();
                for (index, report) in reports.iter().enumerate().take(self.slots.len()) {
                    self.on_answer(index, report, is_sound);
                }
            }
            Role::Requester if is_new => {
                self.slots.resize_with(reports.len().max(self.slots.len()), Slot::default);
                reports.iter().enumerate().for_each(|(index, report)| self.on_offer(index, report));
            }
            Role::Requester => {}
        }
        self.publish();
        Ok(())
    }

    /// The requester's report on one place. It `is_sound` if it came over a rail that both trust.
    fn on_answer(&mut self, index: usize, report: &Report, is_sound: bool) {
        let slot = &mut self.slots[index];
        if report.generation != slot.generation {
            return;
        }
        match (std::mem::replace(&mut slot.state, State::Down), report.stage) {
            (State::Offering(mut candidate), stage::PROBING) => {
                candidate.connect(&report.address);
                slot.state = State::Probing(candidate);
            }
            (state, _) => slot.state = state,
        }
        match report.stage {
            _ if matches!(slot.state, State::Down) => {}
            stage::DOWN => self.retire(index, Failure::Silent, "the peer has lost it"),
            stage::STALLED if is_sound => self.retire(index, Failure::Silent, UNANSWERED),
            _ => {}
        }
    }

    /// The acceptor's report on one place.
    fn on_offer(&mut self, index: usize, report: &Report) {
        let is_later = report.generation != self.slots[index].generation;
        if (is_later || report.stage == stage::DOWN)
            && !matches!(self.slots[index].state, State::Down)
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
            (State::Down, stage::PROBING) if is_later => {
                (slot.state, self.has_changed) = (State::Offered(report.address), true);
            }
            (State::Up(active), stage::UP | stage::STALLED)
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

/// Adding rails, and keeping time.
impl<D: Driver> Rails<D> {
    /// Says when it is next needed. The connection `is_busy` if more than the stream is under way.
    pub(crate) fn check(&mut self, now: Instant, is_busy: bool) -> Deadline {
        let is_busy = is_busy
            || self.outbound.unsent().0 != 0
            || self.slots.iter().filter_map(Slot::working).any(Active::has_data_in_flight);
        let period = if is_busy { CHECK_BUSY } else { CHECK_IDLE };
        if self.checked_at.is_none_or(|at| now >= at + period) {
            self.poll();
            (self.checked_at, self.has_changed) = (Some(now), true);
            let rates =
                self.slots.iter().filter_map(|slot| Some(slot.working()?.stream_rate.get()));
            let best = rates.fold(0.0, f64::max);
            for index in 0..self.slots.len() {
                let active =
                    self.slots[index].active().filter(|it| it.health != Health::Unconfirmed);
                let Some(active) = active.filter(|_| self.failure.is_none()) else { continue };
                if is_busy && active.health == Health::Working && !active.has_data_in_flight() {
                    active.stream_rate.on_passed_over(best);
                }
                if active.is_overdue(now) {
                    self.stall(index);
                }
            }
            self.transmit();
        }
        self.checked_at.map(|at| at + period).filter(|_| self.failure.is_none())
    }

    /// Offers, answers and probes rails. Says when that is next needed.
    pub(crate) fn maintain(&mut self, now: Instant) -> Deadline {
        let is_probing = self.slots.iter().any(|slot| matches!(slot.state, State::Probing(_)));
        if self.failure.is_some() || !(is_probing || self.has_changed) {
            return None;
        }
        let mut next = self.probe(now);
        if std::mem::take(&mut self.has_changed) {
            match self.role {
                Role::Acceptor => self.offer(now),
                Role::Requester => self.answer(),
            }
            next = earliest(next, self.probe(now));
        }
        self.publish();
        self.poll();
        // That poll may have brought a status.
        if self.has_changed { Some(now) } else { next }
    }

    fn probe(&mut self, now: Instant) -> Deadline {
        let mut next = None;
        for index in 0..self.slots.len() {
            let slot = &mut self.slots[index];
            let State::Probing(candidate) = &mut slot.state else { continue };
            let probed = candidate.probe(now);
            if let Probed::Pending(until) = probed {
                next = earliest(next, until);
                continue;
            }
            match (probed, std::mem::replace(&mut slot.state, State::Down)) {
                (Probed::Works, State::Probing(candidate)) => {
                    let is_known = self.role == Role::Acceptor;
                    let health = if is_known { Health::Working } else { Health::Unconfirmed };
                    self.activate(index, candidate.into_rail(), health);
                }
                (Probed::Fails(why), _) => self.on_refused(index, &why),
                _ => {}
            }
        }
        next
    }

    fn on_refused(&mut self, index: usize, why: &str) {
        let Slot { port, tried, .. } = &self.slots[index];
        match (port.as_ref().map(|port| &port.name), tried.len()) {
            (Some(port), ..=1) => {
                tracing::info!(target: "vipl::rails", "the rail on {port} is not up, as {why}")
            }
            (port, _) => tracing::debug!(target: "vipl::rails", port, "a rail is not up, as {why}"),
        }
        self.has_changed = true;
    }

    fn offer(&mut self, now: Instant) {
        let ports = if self.has_free_port { self.driver.ports() } else { Vec::new() };
        for port in &ports {
            let known = self.slots.iter().position(|slot| slot.is_for(port));
            let index = known.unwrap_or(self.slots.len());
            if known.is_none() && index < MAX_RAILS {
                self.slots.push(Slot::default());
            }
            let Some(slot) = self.slots.get_mut(index).filter(|slot| slot.is_due_for_offer(now))
            else {
                continue;
            };
            (slot.generation, slot.offered_at) = (slot.generation.wrapping_add(1), Some(now));
            slot.on_try(port);
            match self.driver.open(port, None) {
                Ok(candidate) => slot.state = State::Offering(candidate),
                Err(why) => self.on_refused(index, &why),
            }
        }
    }

    fn answer(&mut self) {
        let ports = self.driver.ports();
        while let Some((index, port)) = best_match(&self.slots, &ports) {
            let slot = &mut self.slots[index];
            let State::Offered(offer) = std::mem::replace(&mut slot.state, State::Down) else {
                break;
            };
            slot.on_try(port);
            match self.driver.open(port, Some(&offer)) {
                Ok(candidate) => slot.state = State::Probing(candidate),
                Err(why) => self.on_refused(index, &why),
            }
        }
        let unanswered = self.slots.iter_mut().filter(|it| matches!(it.state, State::Offered(_)));
        unanswered.for_each(|slot| slot.state = State::Down);
        self.has_free_port = ports.iter().any(|port| !self.slots.iter().any(|it| it.holds(port)));
    }

    /// Until it is measured, a new rail is taken to fall as far short of its port as another does.
    fn activate(&mut self, index: usize, rail: D::Rail, health: Health) {
        let speed = |slot: &Slot<D>| {
            slot.port.as_ref().map_or(0.0, |it| f64::from(it.gigabits)).max(1.0) * 125e6
        };
        let other = self.slots.iter().find_map(|slot| Some((slot.working()?, speed(slot))));
        let fractions = other.map_or([1.0; 2], |(other, speed)| {
            [other.stream_rate, other.direct_rate].map(|rate| rate.get() / speed)
        });
        let rates = fractions.map(|fraction| Rate::guess(fraction * speed(&self.slots[index])));
        self.slots[index].state = State::Up(Active::new(rail, health, rates, self.driver.now()));
        if health == Health::Working {
            self.on_confirmed(index);
        }
        self.publish();
    }

    fn on_confirmed(&mut self, index: usize) {
        let Slot { port: Some(port), worked_on, tried, .. } = &mut self.slots[index] else {
            return;
        };
        (*worked_on, *tried) = (Some(port.name.clone()), Vec::new());
        self.driver.on_up(port);
    }
}

/// For direct transfers, which use the rails without the stream.
impl<D: Driver> Rails<D> {
    pub(crate) fn all(&mut self) -> impl Iterator<Item = &mut D::Rail> {
        self.slots.iter_mut().filter_map(|slot| Some(&mut slot.active()?.rail))
    }

    pub(crate) fn any(&self, holds: impl Fn(&D::Rail) -> bool) -> bool {
        self.slots
            .iter()
            .any(|slot| matches!(&slot.state, State::Up(active) if holds(&active.rail)))
    }

    pub(crate) fn working(&self) -> Vec<RailId> {
        let slots = (0..).zip(&self.slots).filter(|(_, it)| it.working().is_some());
        slots.map(|(slot, it)| RailId { slot, generation: it.generation }).collect()
    }

    fn slot(&mut self, id: RailId) -> Option<&mut Slot<D>> {
        self.slots.get_mut(usize::from(id.slot)).filter(|slot| slot.generation == id.generation)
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
            let path = slot.port.as_ref()?.name.clone();
            Some(RailReport { path, state: state.into(), bytes_sent, bytes_received })
        };
        self.slots.iter().filter_map(report).collect()
    }
}
