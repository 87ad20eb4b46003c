//! Decides when pages of the bulk ring are given back: those that a whole period has not used.

use std::ops::Range;
use std::time::{Duration, Instant};

/// Faulting a ring in again costs several times the copy through it. So a period is longer than a
/// round among many peers, and doubles whenever pages that were given back are soon needed again.
const SHORTEST_PERIOD: Duration = Duration::from_secs(3);
const LONGEST_PERIOD: Duration = Duration::from_secs(96);
const SOON: Duration = Duration::from_secs(120);

/// A multiple of every page size.
const GRANULE: u64 = 64 << 10;

pub(super) struct Residency {
    /// How much of the ring may have pages.
    resident: u64,
    period: Duration,
    /// When this period ends, and the writer's position when it began.
    current: Option<(Instant, u64)>,
    released_at: Option<Instant>,
}

impl Residency {
    pub(super) fn new() -> Self {
        Self { resident: 0, period: SHORTEST_PERIOD, current: None, released_at: None }
    }

    pub(super) fn deadline(&self) -> Option<Instant> {
        self.current.map(|(end, _)| end)
    }

    /// For when there is no deadline, or it has passed. The writer has `used` that much of the ring
    /// since the last call. It gives the offsets to give back.
    pub(super) fn advance(
        &mut self,
        now: Instant,
        used: u64,
        written: u64,
        read: u64,
    ) -> Option<Range<u64>> {
        let (used, before) = (used.next_multiple_of(GRANULE), self.resident);
        if used > before && self.released_at.take().is_some_and(|at| now - at < SOON) {
            self.period = (self.period * 2).min(LONGEST_PERIOD);
        }
        // What was written before this period may lie anywhere.
        let is_old_data_read = self.current.is_some_and(|(_, began)| read >= began);
        self.resident = if is_old_data_read { used } else { used.max(before) };
        self.current = if self.resident == 0 { None } else { Some((now + self.period, written)) };
        if self.resident >= before {
            return None;
        }
        self.released_at = Some(now);
        Some(self.resident..before)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const ALL: u64 = 16 * GRANULE;

    fn end_period(ring: &mut Residency, used: u64, read: u64) -> Option<Range<u64>> {
        ring.advance(ring.deadline().unwrap(), used, 100, read)
    }

    #[test]
    fn only_pages_that_a_period_left_alone_and_that_hold_nothing_are_given_back() {
        let mut ring = Residency::new();
        assert_eq!(ring.advance(Instant::now(), ALL, 100, 100), None);
        assert_eq!(end_period(&mut ring, ALL, 100), None);
        assert_eq!(end_period(&mut ring, 0, 99), None);
        assert_eq!(end_period(&mut ring, 1, 100), Some(GRANULE..ALL));
        assert_eq!(end_period(&mut ring, 0, 100), Some(0..GRANULE));
        assert_eq!(ring.deadline(), None);
    }

    #[test]
    fn a_ring_that_is_used_every_half_minute_soon_keeps_its_pages() {
        let (mut ring, start, mut releases) = (Residency::new(), Instant::now(), 0);
        let mut used = 0;
        for second in 0..1000 {
            let now = start + Duration::from_secs(second);
            used = if second % 30 == 0 { ALL } else { used };
            if ring.deadline().is_none_or(|deadline| now >= deadline) {
                releases += ring.advance(now, std::mem::take(&mut used), 0, 0).iter().count();
            }
        }
        assert_eq!(releases, 4);
    }
}
