//! A slot holds one rail at a time, and is a *place* in docs/protocol.md. Both ends number the slots
//! alike, one for each port of the acceptor. Only the acceptor starts a rail in a slot, and each
//! rail there is a new generation.

use std::time::{Duration, Instant};

use super::active::{Active, Health};
use super::seam::{Candidate, RailIo};
use super::wire::{Report, stage};
use crate::transport::verbs::address::VerbsAddress;
use crate::transport::verbs::ports::{PortName, Source};

/// From one offer to the next. It doubles while the slot has never had a rail.
const RETRY: Duration = Duration::from_secs(1);
const MAX_DOUBLINGS: u32 = 5;

/// An offer to a stopped peer is taken back, as it keeps its device from being deleted.
const OFFER_LIFE: Duration = Duration::from_secs(10);

pub(super) enum SlotState<D: RailIo> {
    Down,
    /// The acceptor's offer, before the answer.
    Offering(D::Candidate),
    /// At the requester, before it has chosen a port.
    Offered(VerbsAddress),
    Probing(D::Candidate),
    Up(Active<D::Rail>),
}

pub(super) struct Slot<D: RailIo> {
    pub(super) state: SlotState<D>,
    pub(super) generation: u32,
    /// The local port of the newest generation.
    pub(super) source: Option<Source>,
    /// The name of the port on which a rail last worked here.
    pub(super) worked_on: Option<PortName>,
    /// The ports of the latest generations, none of which has come up.
    pub(super) tried: Vec<PortName>,
    pub(super) offered_at: Option<Instant>,
    pub(super) bytes_sent: u64,
    pub(super) bytes_received: u64,
}

impl<D: RailIo> Default for Slot<D> {
    fn default() -> Self {
        Self {
            state: SlotState::Down,
            generation: 0,
            source: None,
            worked_on: None,
            tried: Vec::new(),
            offered_at: None,
            bytes_sent: 0,
            bytes_received: 0,
        }
    }
}

impl<D: RailIo> Slot<D> {
    pub(super) fn active(&mut self) -> Option<&mut Active<D::Rail>> {
        if let SlotState::Up(active) = &mut self.state { Some(active) } else { None }
    }

    pub(super) fn health(&self) -> Option<Health> {
        if let SlotState::Up(active) = &self.state { Some(active.health) } else { None }
    }

    pub(super) fn working(&self) -> Option<&Active<D::Rail>> {
        let SlotState::Up(active) = &self.state else { return None };
        if active.health == Health::Working { Some(active) } else { None }
    }

    pub(super) fn is_for(&self, source: &Source) -> bool {
        self.source.as_ref().is_some_and(|own| own.port.name == source.port.name)
    }

    pub(super) fn holds(&self, source: &Source) -> bool {
        !matches!(self.state, SlotState::Down | SlotState::Offered(_)) && self.is_for(source)
    }

    pub(super) fn has_worked_on(&self, source: &Source) -> bool {
        self.worked_on.as_ref() == Some(&source.port.name)
    }

    pub(super) fn on_try(&mut self, source: &Source) {
        self.tried.push(source.port.name.clone());
        if self.tried.len() > 2 * super::wire::MAX_RAILS {
            self.tried.remove(0);
        }
        self.source = Some(source.clone());
    }

    pub(super) fn withdraw_old_offer(&mut self, now: Instant) {
        let is_old = self.offered_at.is_some_and(|at| now >= at + OFFER_LIFE);
        if is_old && matches!(self.state, SlotState::Offering(_)) {
            self.state = SlotState::Down;
        }
    }

    pub(super) fn is_due_for_offer(&self, now: Instant) -> bool {
        let failures = if self.worked_on.is_some() { 0 } else { self.tried.len() as u32 };
        let gap = RETRY * (1 << failures.saturating_sub(1).min(MAX_DOUBLINGS));
        matches!(self.state, SlotState::Down) && self.offered_at.is_none_or(|at| now >= at + gap)
    }

    pub(super) fn report(&self) -> Report {
        let (stage, address) = match &self.state {
            SlotState::Down => (stage::DOWN, None),
            SlotState::Offered(_) => (stage::OPENING, None),
            SlotState::Offering(candidate) | SlotState::Probing(candidate) => {
                let address = candidate.address();
                (if address.is_some() { stage::PROBING } else { stage::OPENING }, address)
            }
            SlotState::Up(Active { health: Health::Stalled, .. }) => (stage::STALLED, None),
            SlotState::Up(_) => (stage::UP, None),
        };
        Report { generation: self.generation.into(), stage, address: address.unwrap_or_default() }
    }
}

/// How well a port suits an offer. The least is the best, and earlier fields count for more.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Rank {
    /// No rail has worked on it in the offer's slot.
    is_unproven: bool,
    tries: usize,
    is_on_other_network: bool,
    /// A rail has worked on it in another slot.
    belongs_elsewhere: bool,
}

/// `None` if the slot has no offer that the port could answer.
fn rank<D: RailIo>(slots: &[Slot<D>], slot: &Slot<D>, source: &Source) -> Option<Rank> {
    let SlotState::Offered(offer) = &slot.state else { return None };
    let is_unproven = !slot.has_worked_on(source);
    let rank = Rank {
        is_unproven,
        tries: slot.tried.iter().filter(|name| **name == source.port.name).count(),
        is_on_other_network: !offer.is_on_network_of(source),
        belongs_elsewhere: is_unproven && slots.iter().any(|other| other.has_worked_on(source)),
    };
    if offer.has_link_layer_of(source) && !(rank.is_on_other_network && rank.belongs_elsewhere) {
        Some(rank)
    } else {
        None
    }
}

/// The slot of the offer that the requester answers next, and the port with which it does.
pub(super) fn best_match<'a, D: RailIo>(
    slots: &[Slot<D>],
    sources: &'a [Source],
) -> Option<(usize, &'a Source)> {
    let mut best: Option<(Rank, usize, &Source)> = None;
    for source in sources.iter().filter(|source| !slots.iter().any(|slot| slot.holds(source))) {
        for (index, slot) in slots.iter().enumerate() {
            if let Some(rank) = rank(slots, slot, source)
                && best.as_ref().is_none_or(|(best, ..)| rank < *best)
            {
                best = Some((rank, index, source));
            }
        }
    }
    best.map(|(_, index, source)| (index, source))
}
