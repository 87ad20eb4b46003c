//! Adding rails: the acceptor offers each of its ports, and the requester answers with one of its own.

use std::sync::Arc;
use std::time::Instant;

use super::{Rails, Role};
use crate::os::park::{Deadline, earliest};
use crate::transport::verbs::ports::Source;
use crate::transport::verbs::probe::Probed;
use crate::transport::verbs::rails::active::{Active, Health};
use crate::transport::verbs::rails::rate::Rate;
use crate::transport::verbs::rails::seam::{Candidate, RailIo};
use crate::transport::verbs::rails::slot::{Slot, SlotState, best_match};
use crate::transport::verbs::rails::wire::MAX_RAILS;

impl<D: RailIo> Rails<D> {
    /// Offers, answers and probes rails. Says when that is next needed.
    pub(crate) fn maintain(&mut self, now: Instant) -> Deadline {
        let is_probing = self.slots.iter().any(|slot| matches!(slot.state, SlotState::Probing(_)));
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
            let SlotState::Probing(candidate) = &mut slot.state else { continue };
            let probed = candidate.probe(now);
            if let Probed::Pending(until) = probed {
                next = earliest(next, until);
                continue;
            }
            match (probed, std::mem::replace(&mut slot.state, SlotState::Down)) {
                (Probed::Works, SlotState::Probing(candidate)) => {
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
        let slot = &self.slots[index];
        let port = slot.source.as_ref().map(Source::label).unwrap_or_default();
        if slot.tried.len() <= 1 {
            tracing::info!(target: "vipl::rails", "the rail on {port} is not up, as {why}");
        } else {
            tracing::debug!(target: "vipl::rails", port, "a rail is not up, as {why}");
        }
        self.has_changed = true;
    }

    fn offer(&mut self, now: Instant) {
        for slot in &mut self.slots {
            slot.withdraw_old_offer(now);
        }
        let sources = if self.has_free_port { self.io.sources() } else { Arc::default() };
        for source in sources.iter() {
            let known = self.slots.iter().position(|slot| slot.is_for(source));
            let index = known.unwrap_or(self.slots.len());
            if known.is_none() && index < MAX_RAILS {
                self.slots.push(Slot::default());
            }
            let Some(slot) = self.slots.get_mut(index).filter(|slot| slot.is_due_for_offer(now))
            else {
                continue;
            };
            (slot.generation, slot.offered_at) = (slot.generation.wrapping_add(1), Some(now));
            slot.on_try(source);
            match self.io.open(source, None) {
                Ok(candidate) => slot.state = SlotState::Offering(candidate),
                Err(why) => self.on_refused(index, &why),
            }
        }
    }

    fn answer(&mut self) {
        let sources = self.io.sources();
        while let Some((index, source)) = best_match(&self.slots, &sources) {
            let slot = &mut self.slots[index];
            let SlotState::Offered(offer) = std::mem::replace(&mut slot.state, SlotState::Down)
            else {
                break;
            };
            slot.on_try(source);
            match self.io.open(source, Some(&offer)) {
                Ok(candidate) => slot.state = SlotState::Probing(candidate),
                Err(why) => self.on_refused(index, &why),
            }
        }
        let unanswered =
            self.slots.iter_mut().filter(|it| matches!(it.state, SlotState::Offered(_)));
        for slot in unanswered {
            slot.state = SlotState::Down;
        }
        self.has_free_port =
            sources.iter().any(|source| !self.slots.iter().any(|it| it.holds(source)));
    }

    /// Until a new rail is measured, it is assumed to reach the same fraction of its port's speed as
    /// a rail that already works.
    pub(super) fn activate(&mut self, index: usize, rail: D::Rail, health: Health) {
        let speed = |slot: &Slot<D>| {
            slot.source.as_ref().map_or(0.0, |it| f64::from(it.port.gigabits)).max(1.0) * 125e6
        };
        let other = self.slots.iter().find_map(|slot| Some((slot.working()?, speed(slot))));
        let fractions = other.map_or([1.0; 2], |(other, speed)| {
            [other.stream_rate, other.direct_rate].map(|rate| rate.get() / speed)
        });
        let rates = fractions.map(|fraction| Rate::guess(fraction * speed(&self.slots[index])));
        self.slots[index].state = SlotState::Up(Active::new(rail, health, rates, self.io.now()));
        if health == Health::Working {
            self.on_confirmed(index);
        }
        self.publish();
    }

    pub(super) fn on_confirmed(&mut self, index: usize) {
        let Slot { source: Some(source), worked_on, tried, .. } = &mut self.slots[index] else {
            return;
        };
        (*worked_on, *tried) = (Some(source.port.name.clone()), Vec::new());
        self.io.on_up(source);
    }
}
