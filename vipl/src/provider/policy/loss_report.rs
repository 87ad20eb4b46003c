//! When the error handler hears that a peer has left. Programs exit in that handler, so it must not
//! overtake the peer's last message, on this VI or on another.

use std::time::{Duration, Instant};

/// The longest that the report waits.
const LIMIT: Duration = Duration::from_secs(1);

/// Time for the program to act on the last message, on a loaded host too.
const MOMENT: Duration = Duration::from_millis(50);

/// How often the queue is looked at, since a dequeue tells nobody.
const LOOK: Duration = Duration::from_millis(10);

#[derive(Clone, Copy, Debug)]
pub(crate) struct LossReport {
    left_at: Instant,
}

impl LossReport {
    pub(crate) fn new(now: Instant) -> Self {
        Self { left_at: now }
    }

    /// When to ask again. `None` if it is due. All VIs of a NIC handle share `last_unread`.
    pub(crate) fn next_look(
        self,
        now: Instant,
        has_messages: bool,
        last_unread: &mut Option<Instant>,
    ) -> Option<Instant> {
        if has_messages {
            *last_unread = Some(now);
        }
        let drained_at = last_unread.map_or(self.left_at, |at| self.left_at.max(at + LOOK));
        let due = (drained_at + MOMENT).min(self.left_at + LIMIT);
        if now < due { Some(due.min(now + LOOK)) } else { None }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn delay_if_dequeued_after(dequeued: Duration) -> Duration {
        let start = Instant::now();
        let (report, mut now, mut last_unread) = (LossReport::new(start), start, None);
        while let Some(next) = report.next_look(now, now - start < dequeued, &mut last_unread) {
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
