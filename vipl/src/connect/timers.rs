//! A time for each id, such as when an attempt or a socket is to be advanced next.

use std::collections::BTreeSet;
use std::time::Instant;

use rustc_hash::FxHashMap;

use super::id::Id;
use crate::os::park::Deadline;

/// Advancing early is harmless, so each id keeps only its earliest time.
#[derive(Default)]
pub(super) struct Timers {
    by_time: BTreeSet<(Instant, Id)>,
    by_id: FxHashMap<Id, Instant>,
}

impl Timers {
    /// Makes `id` due at `at`, unless it is due earlier.
    pub(super) fn set(&mut self, id: Id, at: impl Into<Deadline>) {
        if let Some(at) = at.into()
            && self.by_id.get(&id).is_none_or(|&due| at < due)
        {
            self.cancel(id);
            self.by_id.insert(id, at);
            self.by_time.insert((at, id));
        }
    }

    /// Says whether `id` had a time.
    pub(super) fn cancel(&mut self, id: Id) -> bool {
        let Some(at) = self.by_id.remove(&id) else { return false };
        self.by_time.remove(&(at, id))
    }

    pub(super) fn len(&self) -> usize {
        self.by_id.len()
    }

    pub(super) fn first(&self) -> Option<(Instant, Id)> {
        self.by_time.first().copied()
    }

    pub(super) fn pop_due(&mut self, now: Instant) -> Option<Id> {
        let (_, id) = self.first().filter(|(at, _)| *at <= now)?;
        self.cancel(id);
        Some(id)
    }

    pub(super) fn next(&self) -> Deadline {
        self.first().map(|(at, _)| at)
    }
}
