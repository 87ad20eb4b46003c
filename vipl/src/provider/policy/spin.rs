//! Whether a thread spins and yields. It does so only while that has lately paid.
//!
//! A wait spins for a moment before it sleeps, and a Done call that is repeated in vain yields now and
//! then. Both bet that the result is near, and that other threads give the core back soon. A lost bet
//! makes the thread pass up its next chances, and more of them for each further loss.

use std::time::{Duration, Instant};

use crate::heuristic::Heuristic;

/// How long a wait spins: about what a sleep and a wake-up through the progress thread cost.
const SPIN: Duration = Duration::from_micros(60);

/// Looks between two yields, on a core of one's own.
const LOOKS_PER_ROUND: u32 = 32;

/// On a shared core, other threads use the time between yields, so a wait counts rounds instead.
const SHARED_ROUNDS: u32 = 8;

/// A yield that takes longer than this has let another thread run.
const SHARED: Duration = Duration::from_micros(2);

/// One that takes longer than this has met a thread that does not yield in turn.
const MONOPOLISED: Duration = Duration::from_micros(800);

/// What one thread has learned.
#[derive(Clone, Copy)]
pub(crate) struct Spin {
    /// The last yield let another thread run, so many looks in a row would only keep that one waiting.
    is_shared: bool,
    /// How many more chances to spin or yield are passed up, and how many the next loss costs.
    skips: u32,
    backoff: u32,
}

impl Spin {
    pub(crate) const NEW: Self = Self { is_shared: false, skips: 0, backoff: 0 };

    /// Says whether to take this chance to spin or yield.
    pub(crate) fn is_worth_trying(&mut self) -> bool {
        let is_worth_it = self.skips == 0 && Heuristic::Spinning.is_on();
        self.skips = self.skips.saturating_sub(1);
        is_worth_it
    }

    pub(crate) fn on_paid(&mut self) {
        self.backoff /= 2;
    }

    /// A loss costs at most one skip for each microsecond that it took. So a thread that always loses
    /// wastes about a microsecond for each wait, and still notices soon when things change.
    pub(crate) fn on_lost(&mut self, wasted: Duration) {
        self.skips = self.backoff.min(wasted.as_micros().min(4096) as u32);
        self.backoff = 4 * self.skips + 1;
    }

    #[inline]
    pub(crate) fn looks_per_round(&self) -> u32 {
        if self.is_shared { 1 } else { LOOKS_PER_ROUND }
    }

    /// Whether a wait that has spun for that many rounds and that long should now sleep.
    pub(crate) fn has_spun_enough(&self, rounds: u32, spun: Duration) -> bool {
        if self.is_shared { rounds >= SHARED_ROUNDS } else { spun > SPIN }
    }

    /// Says whether the core came back soon enough. If not, the bet is lost.
    pub(crate) fn on_yield(&mut self, took: Duration) -> bool {
        self.is_shared = took > SHARED;
        if took > MONOPOLISED {
            self.on_lost(took);
        }
        took <= MONOPOLISED
    }
}

/// Programs spin on Done with more threads than there are cores. So a thread that polls in vain has a
/// chance to yield after this many polls, or after this long if its polls are slow, as of a socket.
const POLLS_PER_TURN: u32 = 2048;
const LONGEST_TURN: Duration = Duration::from_micros(200);

/// The clock is read once in this many polls.
const POLLS_PER_CLOCK: u32 = 32;

/// Whether the poll that makes that many in vain ends a turn. It is then a general one, which also
/// notices a pipe that has failed.
#[inline(always)]
pub(crate) fn ends_turn(empty_polls: u32) -> bool {
    empty_polls % POLLS_PER_TURN == POLLS_PER_TURN - 1
}

#[inline(always)]
pub(crate) fn reads_clock(empty_polls: u32) -> bool {
    empty_polls % POLLS_PER_CLOCK == POLLS_PER_CLOCK - 1
}

/// One thread's run of polls in vain.
#[derive(Clone, Copy)]
pub(crate) struct Polling {
    /// When the run began or the thread last yielded, and when its present turn began.
    has_core_since: Instant,
    turn_began: Instant,
    last_clocked: Instant,
}

impl Polling {
    pub(crate) fn starting(now: Instant) -> Self {
        Self { has_core_since: now, turn_began: now, last_clocked: now }
    }

    /// For a poll that `reads_clock`.
    pub(crate) fn should_yield(&mut self, spin: &mut Spin, empty_polls: u32, now: Instant) -> bool {
        // A long gap means that the thread has other work between its polls.
        if empty_polls < POLLS_PER_CLOCK || now - self.last_clocked > LONGEST_TURN {
            *self = Self::starting(now);
        }
        self.last_clocked = now;
        if !ends_turn(empty_polls) && now - self.turn_began <= LONGEST_TURN {
            return false;
        }
        self.turn_began = now;
        // Keeping the core this long has not paid either, and a thread that never waits has no other
        // way to give it up. If a crowd of such threads backed off, each would monopolise the core.
        if ends_turn(empty_polls) || now - self.has_core_since > MONOPOLISED {
            *spin = Spin::NEW;
        }
        spin.is_worth_trying()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MICROSECOND: Duration = Duration::from_micros(1);
    const SLICE: Duration = Duration::from_millis(3);

    /// Which of that many waits spin, if each spin has that end.
    fn tries(spin: &mut Spin, waits: u32, end: impl Fn(&mut Spin)) -> Vec<u32> {
        let mut tried = Vec::new();
        for wait in 0..waits {
            if spin.is_worth_trying() {
                tried.push(wait);
                end(spin);
            }
        }
        tried
    }

    #[test]
    fn a_wait_spins_by_time_on_its_own_core_and_by_rounds_on_a_shared_one() {
        let mut spin = Spin::NEW;
        assert!(!spin.has_spun_enough(1000, SPIN) && spin.has_spun_enough(1, SPIN + MICROSECOND));
        assert!(spin.on_yield(100 * MICROSECOND));
        assert!(!spin.has_spun_enough(SHARED_ROUNDS - 1, SLICE));
        assert!(spin.has_spun_enough(SHARED_ROUNDS, MICROSECOND));
    }

    #[test]
    fn a_thread_that_keeps_the_core_is_ever_more_seldom_yielded_to() {
        let tried = tries(&mut { Spin::NEW }, 8000, |spin| assert!(!spin.on_yield(SLICE)));
        assert_eq!(tried, [0, 1, 3, 9, 31, 117, 459, 1825, 4826, 7827]);
    }

    #[test]
    fn slow_answers_are_seldom_spun_for_until_they_are_quick_again() {
        let mut spin = Spin::NEW;
        assert!(tries(&mut spin, 6000, |spin| spin.on_lost(SPIN)).len() < 110);
        assert!(tries(&mut spin, 1000, Spin::on_paid).len() >= 1000 - 60);
        spin.on_lost(SPIN);
        assert!(spin.is_worth_trying(), "one pause costs no spin after it");
    }

    /// The first poll that yields, of at most that many.
    fn first_yield(spin: &mut Spin, polls: u32, each: Duration) -> Option<u32> {
        let start = Instant::now();
        let (mut run, mut clocked) =
            (Polling::starting(start), (1..polls).filter(|&it| reads_clock(it)));
        clocked.find(|&polls| run.should_yield(spin, polls, start + each * polls))
    }

    #[test]
    fn slow_polls_yield_by_time_and_others_by_count() {
        let first = |each| first_yield(&mut { Spin::NEW }, u32::MAX, each);
        assert_eq!(first(Duration::from_nanos(10)), Some(POLLS_PER_TURN - 1));
        assert_eq!(first(MICROSECOND), Some(255));
        // The thread works between these.
        assert_eq!(first(50 * MICROSECOND), Some(POLLS_PER_TURN - 1));
    }

    #[test]
    fn polls_back_off_like_waits_but_never_keep_the_core_for_long() {
        let mut spin = Spin::NEW;
        tries(&mut spin, 200, |spin| _ = spin.on_yield(SLICE));
        assert_eq!(first_yield(&mut spin, 500, MICROSECOND), None);
        assert!(first_yield(&mut { spin }, 1100, MICROSECOND).is_some());
        assert!(first_yield(&mut spin, POLLS_PER_TURN, Duration::ZERO).is_some());
    }
}
