//! How long a thread spins before it yields or sleeps.

use std::time::{Duration, Instant};

/// About what a sleep and a wake-up through the progress thread cost.
const SPIN: Duration = Duration::from_micros(60);

/// Looks between two yields, on a core of one's own.
const LOOKS_PER_ROUND: u32 = 32;

/// On a shared core, the time between yields is the others' and not wasted, so rounds are counted.
const SHARED_ROUNDS: u32 = 8;

/// A yield that takes longer than this has let another thread run.
const SHARED: Duration = Duration::from_micros(2);

/// One that takes longer than this has met a thread that does not yield in turn.
const MONOPOLISED: Duration = Duration::from_micros(800);

/// After such a yield, up to this many waits go without any.
const LONGEST_BACKOFF: u32 = 1024;

/// One thread's waits. Each is rounds of looks with yields between, and then a sleep.
#[derive(Clone, Copy)]
pub(crate) struct Spin {
    /// The last yield let another thread run, so spinning would only keep that one waiting.
    is_shared: bool,
    /// How many more waits go without yielding, and how many the next long yield costs.
    backoff: u32,
    next_backoff: u32,
}

impl Spin {
    pub(crate) const NEW: Self = Self { is_shared: false, backoff: 0, next_backoff: 1 };

    #[inline]
    pub(crate) fn looks_per_round(&self) -> u32 {
        if self.is_shared { 1 } else { LOOKS_PER_ROUND }
    }

    /// After a round: whether to yield and go on, rather than sleep.
    pub(crate) fn should_yield(&mut self, round: u32, spun: Duration) -> bool {
        let has_had_enough = if self.is_shared { round >= SHARED_ROUNDS } else { spun > SPIN };
        let is_backing_off = self.backoff != 0;
        self.backoff = self.backoff.saturating_sub(1);
        !is_backing_off && !has_had_enough
    }

    /// Says whether to go on.
    pub(crate) fn on_yield(&mut self, took: Duration) -> bool {
        self.is_shared = took > SHARED;
        (self.backoff, self.next_backoff) = match took > MONOPOLISED {
            true => (self.next_backoff, (self.next_backoff * 4).min(LONGEST_BACKOFF)),
            false => (0, (self.next_backoff - 1).max(1)),
        };
        self.backoff == 0
    }
}

/// Programs spin on Done with more threads than there are cores. So a thread that polls in vain
/// yields after this many polls, or after this long if its polls are slow, as of a socket.
const POLLS_PER_TURN: u32 = 2048;
const LONGEST_TURN: Duration = Duration::from_micros(200);

/// The clock is read once in this many polls.
const POLLS_PER_CLOCK: u32 = 32;

/// Whether the poll that makes that many in vain must yield. It is then a general one, which also
/// notices a pipe that has failed.
#[inline(always)]
pub(crate) fn ends_turn(empty_polls: u32) -> bool {
    empty_polls % POLLS_PER_TURN == POLLS_PER_TURN - 1
}

#[inline(always)]
pub(crate) fn reads_clock(empty_polls: u32) -> bool {
    empty_polls % POLLS_PER_CLOCK == POLLS_PER_CLOCK - 1
}

/// One thread's polls in vain: when it began or last yielded, and when it last read the clock.
#[derive(Clone, Copy)]
pub(crate) struct Turn(Option<(Instant, Instant)>);

impl Turn {
    pub(crate) const NEW: Self = Self(None);

    pub(crate) fn starting(now: Instant) -> Self {
        Self(Some((now, now)))
    }

    /// For a poll that `reads_clock`.
    pub(crate) fn should_yield(&mut self, empty_polls: u32, now: Instant) -> bool {
        // A long gap means that the thread has other work between its polls.
        let goes_on = |&(_, last): &_| empty_polls > POLLS_PER_CLOCK && now - last < LONGEST_TURN;
        let began = self.0.filter(goes_on).map_or(now, |(began, _)| began);
        self.0 = Some((began, now));
        ends_turn(empty_polls) || now - began > LONGEST_TURN
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How often one fruitless wait yields, if a round takes 1 µs and a yield that long.
    fn yields(spin: &mut Spin, took: Duration) -> u32 {
        let (mut count, round) = (0, Duration::from_micros(1));
        while spin.should_yield(count, round + (round + took) * count) {
            count += 1;
            if !spin.on_yield(took) {
                break;
            }
        }
        count
    }

    #[test]
    fn a_wait_spins_by_time_on_its_own_core_and_by_rounds_on_a_shared_one() {
        assert_eq!(yields(&mut { Spin::NEW }, Duration::ZERO), 60);
        assert_eq!(yields(&mut { Spin::NEW }, Duration::from_micros(100)), SHARED_ROUNDS);
    }

    #[test]
    fn a_thread_that_keeps_the_core_is_ever_more_seldom_yielded_to() {
        let mut spin = Spin::NEW;
        let yielding = (0..100).filter(|_| yields(&mut spin, Duration::from_millis(3)) != 0);
        assert_eq!(yielding.collect::<Vec<_>>(), [0, 2, 7, 24, 89]);
    }

    fn polls_until_yield(each: Duration) -> u32 {
        let (mut turn, start) = (Turn::NEW, Instant::now());
        let mut clocked = (1..).filter(|&polls| reads_clock(polls));
        clocked.find(|&polls| turn.should_yield(polls, start + each * polls)).unwrap()
    }

    #[test]
    fn slow_polls_yield_by_time_and_others_by_count() {
        assert_eq!(polls_until_yield(Duration::from_nanos(10)), POLLS_PER_TURN - 1);
        assert_eq!(polls_until_yield(Duration::from_micros(1)), 255);
        // The thread works between these.
        assert_eq!(polls_until_yield(Duration::from_micros(50)), POLLS_PER_TURN - 1);
    }
}
