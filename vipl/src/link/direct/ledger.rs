//! What our latest requests will do at the peer, so that a payload may pass them.
//!
//! A payload that passes a request lands before that has taken effect. No program can tell, provided
//! that the request succeeds, that it touches other bytes, and that the payload's last word or its
//! receive's status still comes after it.

use std::collections::VecDeque;

use super::offers::Offer;
use crate::os::span::Span;
use crate::transport::Backlog;

/// How many requests and offers are remembered.
const REMEMBERED: usize = 64;

/// A request that is known to be allowed. If it is a message, it still needs its receive.
#[derive(Clone, Copy, Debug)]
pub(super) struct Effect {
    pub(super) message: Option<u64>,
    /// The room that it needs in that receive.
    pub(super) len: usize,
    /// What it may still change after later payloads have landed: its receive, and a range.
    pub(super) changes_receive: bool,
    pub(super) range: Span,
}

#[derive(Debug, Default)]
pub(super) struct Ledger {
    /// The latest requests, with no gap. Of any before them, nothing is known.
    effects: VecDeque<Effect>,
    /// In rising order.
    offers: VecDeque<Offer>,
}

fn remember<T>(items: &mut VecDeque<T>, item: T) {
    if items.len() == REMEMBERED {
        items.pop_front();
    }
    items.push_back(item);
}

/// The addresses are the peer's, and could overflow.
fn overlap(a: Span, b: Span) -> bool {
    let starts_in =
        |inner: Span, outer: Span| inner.address.wrapping_sub(outer.address) < outer.len;
    a.len != 0 && b.len != 0 && (starts_in(a, b) || starts_in(b, a))
}

impl Ledger {
    /// Notes the next request. `None` stands for one that nothing may pass.
    #[inline]
    pub(super) fn record(&mut self, effect: Option<Effect>) {
        match effect {
            Some(effect) => remember(&mut self.effects, effect),
            None => self.effects.clear(),
        }
    }

    /// The peer may offer a receive again.
    pub(super) fn on_offer(&mut self, offer: Offer) {
        if self.offers.back().is_none_or(|newest| newest.message < offer.message) {
            remember(&mut self.offers, offer);
        }
    }

    pub(super) fn offer(&self, message: u64) -> Option<&Offer> {
        let found = self.offers.binary_search_by_key(&message, |offer| offer.message.get());
        self.offers.get(found.ok()?)
    }

    /// How the latest `unacknowledged` requests, at least one, stand to a transfer that touches `range`.
    pub(super) fn backlog(&self, unacknowledged: u64, range: Span) -> Backlog {
        let Some(first) = (self.effects.len() as u64).checked_sub(unacknowledged) else {
            return Backlog::Blocking;
        };
        let mut backlog = Backlog::Writes;
        for effect in self.effects.range(first as usize..) {
            if overlap(effect.range, range) {
                return Backlog::Blocking;
            }
            let Some(message) = effect.message else { continue };
            match self.offer(message) {
                Some(offer) if effect.changes_receive && overlap(offer.extent(), range) => {
                    return Backlog::Blocking;
                }
                Some(offer) if offer.takes(effect.len) => backlog = Backlog::Messages,
                _ => return Backlog::Blocking,
            }
        }
        backlog
    }
}
