//! When each attempt or socket is to be advanced next.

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
    /// Has `id` advanced at `at`, or before.
    pub(super) fn set(&mut self, id: Id, at: impl Into<Deadline>) {
        if let Some(at) = at.into()
            && self.by_id.get(&id).is_none_or(|&due| at < due)
        {
            self.cancel(id);
            self.by_id.insert(id, at);
            self.by_time.insert((at, id));
        }
    }

    pub(super) fn cancel(&mut self, id: Id) {
        if let Some(at) = self.by_id.remove(&id) {
            self.by_time.remove(&(at, id));
        }
    }

    pub(super) fn pop_due(&mut self, now: Instant) -> Option<Id> {
        let &(_, id) = self.by_time.first().filter(|(at, _)| *at <= now)?;
        self.cancel(id);
        Some(id)
    }

    pub(super) fn next(&self) -> Deadline {
        self.by_time.first().map(|&(at, _)| at)
    }
}
