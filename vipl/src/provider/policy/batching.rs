//! When a send may wait for its program's next call, so that one flush does for many.

use crate::heuristic::Heuristic;
use crate::transport::Flush;

/// A stream of inline sends must now and then read its credits, or they would wake the progress
/// thread.
pub(crate) const SENDS_PER_POLL: u64 = 64;

/// After a deferred send was left for a tick, this many go at once: four times more at each repeat.
const FEWEST_EAGER: u32 = 64;
const MOST_EAGER: u32 = 1 << 20;

/// For a pipe whose flush is costly.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Batching {
    /// Sends are waiting in the pipe for the program's next poll.
    has_deferred: bool,
    /// How many more sends go at once, and how many did last time.
    eager_sends: u32,
    last_eager_sends: u32,
}

impl Batching {
    #[inline]
    pub(crate) fn has_deferred(&self) -> bool {
        self.has_deferred
    }

    /// A program that has earlier sends to dequeue will soon poll.
    #[inline]
    pub(crate) fn on_send(&mut self, has_earlier_sends: bool) -> Flush {
        self.has_deferred =
            has_earlier_sends && self.eager_sends == 0 && Heuristic::SendBatching.is_on();
        self.eager_sends = self.eager_sends.saturating_sub(1);
        if self.has_deferred { Flush::Deferred } else { Flush::Now }
    }

    #[inline]
    pub(crate) fn on_poll(&mut self) {
        if std::mem::take(&mut self.has_deferred) {
            self.last_eager_sends -= self.last_eager_sends / FEWEST_EAGER;
        }
    }

    pub(crate) fn on_arm(&mut self) {
        self.has_deferred = false;
    }

    /// A tick has found that the program is not polling.
    pub(crate) fn on_unpolled_tick(&mut self) {
        if std::mem::take(&mut self.has_deferred) {
            self.last_eager_sends = (self.last_eager_sends * 4).clamp(FEWEST_EAGER, MOST_EAGER);
            self.eager_sends = self.last_eager_sends;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn eager_sends(policy: &mut Batching) -> usize {
        (0..).take_while(|_| policy.on_send(true) == Flush::Now).count()
    }

    #[test]
    fn a_lone_send_goes_at_once_and_a_stream_is_deferred() {
        let mut policy = Batching::default();
        assert!(policy.on_send(false) == Flush::Now);
        for _ in 0..100 {
            assert_eq!(eager_sends(&mut policy), 0);
            policy.on_poll();
            policy.on_unpolled_tick();
        }
    }

    #[test]
    fn a_program_that_posts_and_never_polls_is_ever_more_seldom_delayed() {
        let mut policy = Batching::default();
        let runs = [(); 4].map(|()| {
            let run = eager_sends(&mut policy);
            policy.on_unpolled_tick();
            run
        });
        assert_eq!(runs, [0, 64, 256, 1024]);
    }
}
