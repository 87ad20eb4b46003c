//! Bounds the TCP clients that have not proved their key. It has no clock or I/O.
//!
//! When it is full, new connections wait in the kernel's queue. Only a client that is overdue makes
//! way for them, so a storm of real clients loses none.

use std::time::{Duration, Instant};

use crate::connect::id::Id;
use crate::connect::timers::Timers;
use crate::connect::tuning::{
    ADMISSION_GROWTH, CACHE_LIFE, EVICTION_GRACE, MOST_UNAUTHENTICATED, UNAUTHENTICATED,
};
use crate::os::park::Deadline;

#[derive(Default)]
pub(crate) struct Admission {
    /// The clients, and when each is overdue.
    clients: Timers,
    /// Extra room for the clients that have lately proved their key, and when it lapses.
    earned: Option<(usize, Instant)>,
}

impl Admission {
    pub(crate) fn insert(&mut self, id: Id, round_trip: Duration, now: Instant) {
        self.clients.cancel(id);
        self.clients.set(id, now + EVICTION_GRACE + 3 * round_trip);
    }

    pub(crate) fn remove(&mut self, id: Id) {
        self.clients.cancel(id);
    }

    /// The client has proved its key, or has been passed to the process that will check it.
    pub(crate) fn pass(&mut self, id: Id, now: Instant) {
        if self.clients.cancel(id) {
            self.earned = Some((self.earned(now) + ADMISSION_GROWTH, now + CACHE_LIFE));
        }
    }

    fn earned(&self, now: Instant) -> usize {
        self.earned.filter(|&(_, until)| now < until).map_or(0, |(room, _)| room)
    }

    pub(crate) fn is_full(&self, now: Instant) -> bool {
        self.clients.len() >= (UNAUTHENTICATED + self.earned(now)).min(MOST_UNAUTHENTICATED)
    }

    /// The client to drop if room is needed. Other processes pass clients on without asking, so
    /// beyond the highest limit, even one that is not overdue must go.
    pub(crate) fn evictable(&self, now: Instant) -> Option<Id> {
        let (overdue, id) = self.clients.first()?;
        if overdue <= now || self.clients.len() > MOST_UNAUTHENTICATED { Some(id) } else { None }
    }

    pub(crate) fn next_evictable(&self) -> Deadline {
        self.clients.next()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn filled(now: Instant) -> Admission {
        let mut admission = Admission::default();
        for id in 0..UNAUTHENTICATED as Id {
            admission.insert(id, Duration::ZERO, now);
        }
        admission
    }

    #[test]
    fn only_an_overdue_client_makes_way() {
        let now = Instant::now();
        let mut admission = filled(now);
        admission.insert(0, Duration::from_millis(100), now);
        assert!(admission.is_full(now));
        assert_eq!(admission.evictable(now), None);
        assert_eq!(admission.evictable(now + EVICTION_GRACE), Some(1), "0 is far away");
    }

    #[test]
    fn proofs_make_room_for_a_while_and_hang_ups_do_not() {
        let now = Instant::now();
        let mut admission = filled(now);
        admission.remove(0);
        admission.insert(0, Duration::ZERO, now);
        assert!(admission.is_full(now));
        admission.pass(0, now);
        admission.insert(0, Duration::ZERO, now);
        assert!(!admission.is_full(now));
        assert!(admission.is_full(now + CACHE_LIFE));
    }
}
