//! Lets the writer of a fast one-way stream get ahead of a reader that has caught up.
//!
//! A reader that polls the line being written takes it from the writer at each message, and both
//! then move at the speed of that exchange. So does one that is merely close behind, whose processor
//! prefetches that line. So it looks away for a moment, and finds a batch.

use std::time::{Duration, Instant};

const LENGTH: Duration = Duration::from_micros(2);

/// So few longer records fit in the ring that the writer would run out of room meanwhile.
const LONGEST_RECORD: usize = 1080;

/// A backoff that gathers fewer records only delayed them: the stream is slow, or the peer was waiting
/// for an answer that goes by another VI. Each such backoff doubles what it takes to make a stream.
const BATCH: u64 = 8;
/// The writer is slow until the reader has erased a whole ring. Even so it beats an exchange.
const FIRST_LAP: u64 = 256;
const FIRST_BATCH: u64 = 2;
const SHORTEST_STREAM: u64 = 32;
const LONGEST_PROOF: u64 = 4096;

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    Polling,
    /// The next poll, which may read the clock, starts one.
    Due,
    Until(Instant),
}

pub(super) struct PollBackoff {
    /// Records since we last sent or a backoff failed, and how many make a stream.
    run: u64,
    proof: u64,
    /// `run` when the reader last caught up.
    began_at: u64,
    state: State,
}

impl PollBackoff {
    pub(super) fn new() -> Self {
        Self { run: 0, proof: SHORTEST_STREAM, began_at: 0, state: State::Polling }
    }

    #[inline(always)]
    pub(super) fn is_stream(&self) -> bool {
        self.run >= self.proof
    }

    #[inline(always)]
    pub(super) fn is_long_stream(&self) -> bool {
        self.run >= self.proof + FIRST_LAP
    }

    #[inline(always)]
    pub(super) fn on_record(&mut self, len: usize) {
        if len <= LONGEST_RECORD { self.run += 1 } else { self.on_send() }
    }

    #[inline(always)]
    pub(super) fn on_send(&mut self) {
        (self.run, self.began_at) = (0, 0);
    }

    /// The reader of a stream has found nothing.
    pub(super) fn on_empty(&mut self, now: Instant) {
        let batch = if self.is_long_stream() { BATCH } else { FIRST_BATCH };
        if self.run - self.began_at < batch {
            *self = Self { proof: (self.proof * 2).min(LONGEST_PROOF), ..Self::new() };
            return;
        }
        if self.is_long_stream() && self.began_at != 0 {
            self.proof = SHORTEST_STREAM;
        }
        (self.began_at, self.state) = (self.run, State::Until(now + LENGTH));
    }

    /// The reader of a stream is close behind its writer.
    #[inline(always)]
    pub(super) fn on_close(&mut self) {
        self.state = State::Due;
    }

    #[inline(always)]
    pub(super) fn has_begun(&self) -> bool {
        self.state != State::Polling
    }

    pub(super) fn is_over(&mut self, now: Instant) -> bool {
        self.state = match self.state {
            State::Due => State::Until(now + LENGTH),
            State::Until(until) if now < until => self.state,
            _ => State::Polling,
        };
        !self.has_begun()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many backoffs there are, if the reader catches up after each burst.
    fn backoffs(bursts: u64, burst: u64, is_answered: bool) -> u64 {
        let (mut backoff, now, mut count) = (PollBackoff::new(), Instant::now(), 0);
        for _ in 0..bursts {
            (0..burst).for_each(|_| backoff.on_record(8));
            if is_answered {
                backoff.on_send();
            }
            if backoff.is_stream() {
                backoff.on_empty(now);
            }
            count += u64::from(!backoff.is_over(now));
            assert!(backoff.is_over(now + LENGTH));
        }
        count
    }

    #[test]
    fn a_fast_stream_has_a_backoff_whenever_the_reader_catches_up() {
        assert_eq!(backoffs(1000, SHORTEST_STREAM, false), 1000);
    }

    #[test]
    fn a_reader_that_is_close_behind_looks_away_once() {
        let (mut backoff, now) = (PollBackoff::new(), Instant::now());
        backoff.on_close();
        assert!(!backoff.is_over(now) && !backoff.is_over(now + LENGTH / 2));
        assert!(backoff.is_over(now + LENGTH) && !backoff.has_begun());
    }

    #[test]
    fn an_exchange_has_none() {
        assert_eq!(backoffs(1000, SHORTEST_STREAM, true), 0);
    }

    #[test]
    fn an_exchange_through_another_vi_has_few() {
        assert!((1..40).contains(&backoffs(100_000, 1, false)));
    }
}
