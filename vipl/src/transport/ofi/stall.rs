//! Tells a fabric that has lost our messages from a peer that is only stopped. It has no clock or I/O.
//!
//! While messages go unacknowledged, we ask the peer over the handshake's TCP connection whether it
//! is running. One that keeps answering has not got them.

use std::time::{Duration, Instant};

use crate::transport::pipe::Failure;

const ASK_EVERY: Duration = Duration::from_secs(1);

/// After this many answers the messages count as lost.
const ANSWERS: u32 = 9;

/// Keepalive stops while a question is on its way, so this takes its place.
const SILENCE: Duration = Duration::from_secs(9);

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Verdict {
    Idle,
    Wait(Instant),
    /// Ask the peer, and wait.
    Ask(Instant),
    Lost(Failure),
}

#[derive(Default)]
pub(super) struct StallWatch {
    /// The count of acknowledged messages when it last changed, and when to ask next.
    progress: Option<(u64, Instant)>,
    answers: u32,
    /// When the question was asked that has no answer yet.
    asked_at: Option<Instant>,
}

impl StallWatch {
    pub(super) fn on_answer(&mut self) {
        self.answers += u32::from(self.asked_at.take().is_some());
    }

    /// `acknowledged` is `None` if no message waits for that. `has_reached_host` says whether the
    /// peer's kernel has the question.
    pub(super) fn check(
        &mut self,
        now: Instant,
        acknowledged: Option<u64>,
        has_reached_host: impl FnOnce() -> bool,
    ) -> Verdict {
        let next = now + ASK_EVERY;
        if self.progress.map(|(count, _)| count) != acknowledged {
            (self.progress, self.answers) = (acknowledged.map(|count| (count, next)), 0);
        }
        match (self.asked_at, &mut self.progress) {
            (Some(asked_at), _) if now - asked_at < SILENCE => Verdict::Wait(next),
            (Some(_), _) if !has_reached_host() => Verdict::Lost(Failure::Silent),
            // The peer is stopped, and its answer will be an event.
            (Some(_), _) | (None, None) => Verdict::Idle,
            (None, Some(_)) if self.answers >= ANSWERS => Verdict::Lost(Failure::Undelivered),
            (None, Some((_, due))) if now < *due => Verdict::Wait(*due),
            (None, Some((_, due))) => {
                (*due, self.asked_at) = (next, Some(now));
                Verdict::Ask(next)
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The first failure within a minute, and its second.
    fn outcome(answers: bool, is_host_up: bool, count: fn(u64) -> u64) -> Option<(Failure, u64)> {
        let (start, mut watch) = (Instant::now(), StallWatch::default());
        for second in 0..60 {
            match watch
                .check(start + Duration::from_secs(second), Some(count(second)), || is_host_up)
            {
                Verdict::Lost(failure) => return Some((failure, second)),
                Verdict::Ask(_) if answers => watch.on_answer(),
                _ => {}
            }
        }
        None
    }

    #[test]
    fn only_a_lost_host_or_lost_messages_end_a_connection() {
        assert_eq!(outcome(true, true, |_| 0), Some((Failure::Undelivered, 10)));
        assert_eq!(outcome(false, false, |_| 0), Some((Failure::Silent, 10)));
        assert_eq!(outcome(false, true, |_| 0), None);
        assert_eq!(outcome(true, true, |second| second / 8), None);
    }
}
