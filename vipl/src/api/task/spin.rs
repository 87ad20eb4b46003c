//! When a future keeps polling, and when it goes to sleep.
//!
//! A future that spins wakes its own task, and looks again at its next turn. So it never keeps other
//! tasks waiting, and an answer that comes soon costs neither side a system call.

use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

/// A few times what a sleep and a wake-up cost.
const WINDOW: Duration = Duration::from_micros(100);

/// After spins in vain, this many waits at most go straight to sleep before the next try.
const MAX_BACKOFF: u32 = 255;

/// The `skips` of a queue that has given no result yet. Its first may be far off, so it does not spin.
const UNUSED: u32 = u32::MAX;

/// What the waits on one queue have learned. Racing updates only make a guess worse.
pub(crate) struct SpinPolicy {
    /// How many more waits do not spin.
    skips: AtomicU32,
    /// What `skips` becomes after the next spin in vain.
    backoff: AtomicU32,
    epoch: Instant,
}

impl Default for SpinPolicy {
    fn default() -> Self {
        Self { skips: UNUSED.into(), backoff: 0.into(), epoch: Instant::now() }
    }
}

/// When one wait's spin ends, in nanoseconds from its policy's epoch. 0 while it does not spin.
#[derive(Default)]
pub(crate) struct Spin(AtomicU64);

impl Spin {
    /// Whether to look without going to sleep.
    #[inline]
    pub(crate) fn is_wanted(&self, policy: &SpinPolicy) -> bool {
        policy.skips.load(Relaxed) == 0 || self.0.load(Relaxed) != 0
    }

    /// A look found nothing. Says whether to look again.
    pub(crate) fn goes_on(&self, policy: &SpinPolicy, now: Instant) -> bool {
        let now = now.duration_since(policy.epoch).as_nanos() as u64;
        match self.0.load(Relaxed) {
            0 => self.0.store(now + WINDOW.as_nanos() as u64, Relaxed),
            end if now < end => {}
            _ => {
                let backoff = policy.backoff.load(Relaxed);
                policy.skips.store(backoff, Relaxed);
                policy.backoff.store((2 * backoff + 1).min(MAX_BACKOFF), Relaxed);
                self.0.store(0, Relaxed);
                return false;
            }
        }
        true
    }

    /// The wait goes to sleep.
    pub(crate) fn on_sleep(&self, policy: &SpinPolicy) {
        if let skips @ 1..=MAX_BACKOFF = policy.skips.load(Relaxed) {
            policy.skips.store(skips - 1, Relaxed);
        }
    }

    /// The wait has its result.
    #[inline]
    pub(crate) fn on_ready(&self, policy: &SpinPolicy) {
        if self.0.load(Relaxed) != 0 {
            self.0.store(0, Relaxed);
            policy.backoff.store(policy.backoff.load(Relaxed) / 2, Relaxed);
        } else if policy.skips.load(Relaxed) == UNUSED {
            policy.skips.store(0, Relaxed);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Runs one wait whose result comes after `delay`, and says whether it spun.
    fn wait(policy: &SpinPolicy, delay: Duration) -> bool {
        let spin = Spin::default();
        let has_spun = spin.is_wanted(policy);
        let is_awake = has_spun
            && spin.goes_on(policy, policy.epoch)
            && spin.goes_on(policy, policy.epoch + delay);
        if !is_awake {
            spin.on_sleep(policy);
        }
        spin.on_ready(policy);
        has_spun
    }

    fn spins(policy: &SpinPolicy, waits: usize, delay: Duration) -> usize {
        (0..waits).filter(|_| wait(policy, delay)).count()
    }

    #[test]
    fn quick_answers_are_spun_for_from_the_second_on() {
        assert_eq!(spins(&SpinPolicy::default(), 100, WINDOW / 2), 99);
    }

    #[test]
    fn slow_answers_are_seldom_spun_for_until_they_are_quick_again() {
        let policy = SpinPolicy::default();
        assert!(spins(&policy, 10_000, WINDOW) < 50);
        assert!(spins(&policy, 1000, WINDOW / 2) >= 1000 - MAX_BACKOFF as usize);
    }

    #[test]
    fn one_pause_costs_no_spin_after_it() {
        let policy = SpinPolicy::default();
        spins(&policy, 10, WINDOW / 2);
        assert!(wait(&policy, WINDOW) && wait(&policy, WINDOW / 2));
    }
}
