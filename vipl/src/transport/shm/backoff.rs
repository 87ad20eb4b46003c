//! Lets the writer of a fast one-way stream get ahead of a reader that has caught up.
//!
//! A reader that polls the line being written takes it from the writer at each message, and both
//! then move at the speed of that exchange. So it looks away for a moment, and finds a batch.

use std::time::{Duration, Instant};

use super::RECORD_LIMIT;

const LENGTH: Duration = Duration::from_micros(2);

/// A backoff that gathers fewer records only delayed them: the stream is slow, or the peer was waiting
/// for an answer that goes by another VI. Each such backoff doubles the run that counts as a stream.
const BATCH: u64 = 8;
/// The writer is slow until the reader has erased a whole ring, so a smaller batch does for that long.
const FIRST_LAP: u64 = 256;
const FIRST_BATCH: u64 = 2;
const SHORTEST_STREAM: u64 = 32;
const LONGEST_THRESHOLD: u64 = 4096;

pub(super) struct PollBackoff {
    /// Records since we last sent or a backoff failed, and how many make a stream.
    run: u64,
    threshold: u64,
    /// `run` at the start of the last backoff, and the end of one that is under way.
    began_at: u64,
    until: Option<Instant>,
}

impl PollBackoff {
    pub(super) fn new() -> Self {
        Self { run: 0, threshold: SHORTEST_STREAM, began_at: 0, until: None }
    }

    #[inline(always)]
    pub(super) fn is_stream(&self) -> bool {
        self.run >= self.threshold
    }

    fn is_long_stream(&self) -> bool {
        self.run >= self.threshold + FIRST_LAP
    }

    #[inline(always)]
    pub(super) fn on_record(&mut self, len: usize) {
        // So few longer messages fit in the ring that the writer would run out of room during a backoff.
        if len <= RECORD_LIMIT { self.run += 1 } else { self.on_send() }
    }

    #[inline(always)]
    pub(super) fn on_send(&mut self) {
        (self.run, self.began_at) = (0, 0);
    }

    /// The reader of a stream has found nothing.
    pub(super) fn on_empty(&mut self, now: Instant) {
        let batch = if self.is_long_stream() { BATCH } else { FIRST_BATCH };
        if self.run - self.began_at < batch {
            *self = Self { threshold: (self.threshold * 2).min(LONGEST_THRESHOLD), ..Self::new() };
            return;
        }
        if self.is_long_stream() && self.began_at != 0 {
            self.threshold = SHORTEST_STREAM;
        }
        (self.began_at, self.until) = (self.run, Some(now + LENGTH));
    }

    #[inline(always)]
    pub(super) fn has_begun(&self) -> bool {
        self.until.is_some()
    }

    pub(super) fn is_over(&mut self, now: Instant) -> bool {
        if self.until.is_some_and(|until| now >= until) {
            self.until = None;
        }
        self.until.is_none()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many backoffs there are, if the reader catches up after each burst.
    fn backoffs(bursts: u64, burst: u64, is_answered: bool) -> u64 {
        let (mut backoff, now, mut count) = (PollBackoff::new(), Instant::now(), 0);
        for _ in 0..bursts {
            for _ in 0..burst {
                backoff.on_record(8);
            }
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
    fn an_exchange_has_none() {
        assert_eq!(backoffs(1000, SHORTEST_STREAM, true), 0);
    }

    #[test]
    fn an_exchange_through_another_vi_has_few() {
        assert!((1..40).contains(&backoffs(100_000, 1, false)));
    }
}
