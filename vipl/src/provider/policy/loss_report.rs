//! When the error handler hears that a peer has left. Programs exit in that handler, so it must not
//! overtake the peer's last message.

use std::time::{Duration, Instant};

/// The longest that the report waits.
const LIMIT: Duration = Duration::from_secs(1);

/// Time for the program to act on the last message, on a loaded host too.
const MOMENT: Duration = Duration::from_millis(50);

/// How often the queue is looked at, since a dequeue tells nobody.
const LOOK: Duration = Duration::from_millis(10);

#[derive(Clone, Copy, Debug)]
pub(crate) struct LossReport {
    latest: Instant,
    /// When the last message was found to have been dequeued.
    drained_at: Option<Instant>,
}

impl LossReport {
    pub(crate) fn new(now: Instant) -> Self {
        Self { latest: now + LIMIT, drained_at: None }
    }

    /// When to ask again. `None` if it is due.
    pub(crate) fn next_look(&mut self, now: Instant, has_messages: bool) -> Option<Instant> {
        let next = match has_messages {
            true => now + LOOK,
            false => *self.drained_at.get_or_insert(now) + MOMENT,
        };
        Some(next.min(self.latest)).filter(|&next| now < next)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn delay_if_dequeued_after(dequeued: Duration) -> Duration {
        let start = Instant::now();
        let (mut report, mut now) = (LossReport::new(start), start);
        while let Some(next) = report.next_look(now, now - start < dequeued) {
            now = next;
        }
        now - start
    }

    #[test]
    fn it_comes_a_moment_after_the_last_dequeue_or_at_the_limit() {
        assert_eq!(delay_if_dequeued_after(Duration::ZERO), MOMENT);
        assert_eq!(delay_if_dequeued_after(20 * LOOK), 20 * LOOK + MOMENT);
        assert_eq!(delay_if_dequeued_after(Duration::MAX), LIMIT);
    }
}
