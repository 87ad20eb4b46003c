//! Chooses how a stream's bulk bytes are stored. Through the cache is quickest between cores that
//! share one, and several times slower than straight to memory between cores that do not. Threads
//! move, and a virtual machine hides where they are, so each way is tried now and then.
//!
//! A pull, too, pays only between cores that share a cache. Otherwise the sender's program must take
//! each line of its buffer back from the distant core, which costs more than the copy that was saved.

use std::time::{Duration, Instant};

/// Each cycle of laps round the ring ends with a trial of the other way.
const CYCLE: u64 = 64;
const TRIAL: u64 = 3;

/// Pulls may stand in for this many laps at the start of a cycle, each for at most `LAPS_PER_PULL`. The
/// ring then has some laps to settle before it is timed.
const PULLED_LAPS: u64 = 50;
pub(super) const LAPS_PER_PULL: usize = 4;

#[derive(Default)]
pub(super) struct NonTemporalPolicy {
    /// The lap that is under way, and when it began.
    lap: Option<(u64, Instant)>,
    prefers_memory: bool,
    /// The quickest of the last laps through the cache, and to memory. A slower lap may include a pause.
    best: [Option<Duration>; 2],
}

impl NonTemporalPolicy {
    fn bypasses_cache(&self, lap: u64) -> bool {
        self.prefers_memory != (lap % CYCLE >= CYCLE - TRIAL)
    }

    /// Says whether this lap's bytes go straight to memory.
    pub(super) fn is_non_temporal(&mut self, lap: u64, now: impl FnOnce() -> Instant) -> bool {
        if self.lap.is_none_or(|(current, _)| current != lap) {
            let now = now();
            if let Some((last, began)) = self.lap.replace((lap, now)) {
                self.record(last, now - began);
            }
        }
        self.bypasses_cache(lap)
    }

    pub(super) fn allows_pull(&mut self, lap: u64, now: impl FnOnce() -> Instant) -> bool {
        !self.is_non_temporal(lap, now) && lap % CYCLE < PULLED_LAPS
    }

    fn record(&mut self, lap: u64, took: Duration) {
        if lap % CYCLE >= CYCLE - 2 * TRIAL {
            let best = &mut self.best[usize::from(self.bypasses_cache(lap))];
            *best = Some(best.map_or(took, |best| best.min(took)));
        }
        if lap % CYCLE == CYCLE - 1
            && let [Some(cache), Some(memory)] = std::mem::take(&mut self.best)
        {
            // If the program itself sets the pace, the two are equal, and the cache is kept.
            self.prefers_memory = memory < cache * 4 / 5;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_follows_the_quicker_way_and_keeps_the_cache_on_a_tie() {
        let (mut non_temporal, mut now, mut lap) =
            (NonTemporalPolicy::default(), Instant::now(), 0);
        for (micros, expected) in
            [([400, 120], 61), ([70, 120], 3), ([500, 120], 61), ([200, 190], 3)]
        {
            let mut cycle = || {
                let to_memory = (0..CYCLE).filter(|_| {
                    let bypasses = non_temporal.is_non_temporal(lap, || now);
                    (lap, now) =
                        (lap + 1, now + Duration::from_micros(micros[usize::from(bypasses)]));
                    bypasses
                });
                to_memory.count()
            };
            cycle();
            assert_eq!(cycle(), expected, "with laps of {micros:?}");
            assert_eq!(non_temporal.allows_pull(lap, || now), expected == 3);
        }
    }
}
