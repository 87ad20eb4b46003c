//! The place of one rail. Both ends number the places alike, one for each port of the acceptor, who
//! alone starts a new rail in a place. Each rail there is a new generation.

use std::time::{Duration, Instant};

use super::active::{Active, Health};
use super::seam::{Candidate, Driver, Port};
use super::wire::{Report, stage};
use crate::transport::verbs::address::VerbsAddress;

/// From one offer to the next. It doubles while the place has never had a rail.
const RETRY: Duration = Duration::from_secs(1);
const MAX_DOUBLINGS: u32 = 5;

/// An offer to a stopped peer is taken back, as it keeps its device from being deleted.
const OFFER_LIFE: Duration = Duration::from_secs(10);

pub(super) enum State<D: Driver> {
    Down,
    /// The acceptor's offer, before the answer.
    Offering(D::Candidate),
    Answered(D::Candidate, VerbsAddress),
    /// At the requester, before it has chosen a port.
    Offered(VerbsAddress),
    Probing(D::Candidate),
    Up(Active<D::Rail>),
}

pub(super) struct Slot<D: Driver> {
    pub(super) state: State<D>,
    pub(super) generation: u32,
    /// That of the newest generation.
    pub(super) port: Option<Port>,
    /// The name of the port on which a rail last worked here.
    pub(super) worked_on: Option<String>,
    /// The ports of the latest generations, none of which has come up.
    pub(super) tried: Vec<String>,
    pub(super) offered_at: Option<Instant>,
    pub(super) bytes_sent: u64,
    pub(super) bytes_received: u64,
}

impl<D: Driver> Default for Slot<D> {
    fn default() -> Self {
        Self {
            state: State::Down,
            generation: 0,
            port: None,
            worked_on: None,
            tried: Vec::new(),
            offered_at: None,
            bytes_sent: 0,
            bytes_received: 0,
        }
    }
}

impl<D: Driver> Slot<D> {
    pub(super) fn active(&mut self) -> Option<&mut Active<D::Rail>> {
        if let State::Up(active) = &mut self.state { Some(active) } else { None }
    }

    pub(super) fn health(&self) -> Option<Health> {
        if let State::Up(active) = &self.state { Some(active.health) } else { None }
    }

    pub(super) fn working(&self) -> Option<&Active<D::Rail>> {
        let State::Up(active) = &self.state else { return None };
        (active.health == Health::Working).then_some(active)
    }

    pub(super) fn is_for(&self, port: &Port) -> bool {
        self.port.as_ref().is_some_and(|own| own.name == port.name)
    }

    pub(super) fn holds(&self, port: &Port) -> bool {
        !matches!(self.state, State::Down | State::Offered(_)) && self.is_for(port)
    }

    pub(super) fn has_worked_on(&self, port: &Port) -> bool {
        self.worked_on.as_ref() == Some(&port.name)
    }

    pub(super) fn on_try(&mut self, port: &Port) {
        self.tried.push(port.name.clone());
        if self.tried.len() > 2 * super::wire::MAX_RAILS {
            self.tried.remove(0);
        }
        self.port = Some(port.clone());
    }

    /// Connects an offer that has been answered, and takes back one that is too old.
    pub(super) fn advance_offer(&mut self, now: Instant) {
        let is_old = self.offered_at.is_some_and(|at| now >= at + OFFER_LIFE);
        self.state = match std::mem::replace(&mut self.state, State::Down) {
            State::Offering(_) if is_old => State::Down,
            State::Answered(mut candidate, answer) => {
                candidate.connect(&answer);
                State::Probing(candidate)
            }
            state => state,
        };
    }

    pub(super) fn is_due_for_offer(&self, now: Instant) -> bool {
        let failures = if self.worked_on.is_some() { 0 } else { self.tried.len() as u32 };
        let gap = RETRY * (1 << failures.saturating_sub(1).min(MAX_DOUBLINGS));
        matches!(self.state, State::Down) && self.offered_at.is_none_or(|at| now >= at + gap)
    }

    pub(super) fn report(&self) -> Report {
        let (stage, address) = match &self.state {
            State::Down => (stage::DOWN, None),
            State::Offered(_) => (stage::OPENING, None),
            State::Offering(candidate)
            | State::Answered(candidate, _)
            | State::Probing(candidate) => match candidate.address() {
                None => (stage::OPENING, None),
                address => (stage::PROBING, address),
            },
            State::Up(Active { health: Health::Stalled, .. }) => (stage::STALLED, None),
            State::Up(_) => (stage::UP, None),
        };
        Report { generation: self.generation.into(), stage, address: address.unwrap_or_default() }
    }
}

/// The offer that the requester answers next, and with which port: one that has worked in that
/// place, or else the least tried, and of those, one on the offer's network.
pub(super) fn best_match<'a, D: Driver>(
    slots: &[Slot<D>],
    ports: &'a [Port],
) -> Option<(usize, &'a Port)> {
    let free = ports.iter().filter(|port| !slots.iter().any(|slot| slot.holds(port)));
    let pairs = free
        .flat_map(|port| slots.iter().enumerate().map(move |(index, slot)| (index, slot, port)));
    let ranked = pairs.filter_map(|(index, slot, port)| {
        let State::Offered(offer) = &slot.state else { return None };
        let (is_own, is_beside) =
            (slot.has_worked_on(port), offer.is_beside(port.gid, port.prefix));
        let is_anothers = !is_own && slots.iter().any(|other| other.has_worked_on(port));
        let tries = slot.tried.iter().filter(|name| **name == port.name).count();
        let fits = port.is_ethernet == (offer.is_ethernet != 0) && (is_beside || !is_anothers);
        fits.then_some(((!is_own, tries, !is_beside, is_anothers), (index, port)))
    });
    ranked.min_by_key(|(rank, _)| *rank).map(|(_, found)| found)
}
