//! Decides when unacknowledged output means that the connection is lost. It has no clock or I/O.
//!
//! Keepalive does not run while output is pending, and `TCP_USER_TIMEOUT` would also end a peer that
//! is only stopped. So we watch for ourselves.

use std::time::{Duration, Instant};

use crate::transport::pipe::Failure;

pub(super) const CHECK_EVERY: Duration = Duration::from_millis(500);

/// Even a stopped peer's keepalive probes arrive every 3 s.
const SILENCE: Duration = Duration::from_secs(9);

/// After a longer gap between those probes, the link was down, and the kernel may not have tried again yet.
const GAP: Duration = Duration::from_secs(5);

/// How long a peer that is heard may acknowledge nothing. It covers the kernel's next try after a
/// shorter gap, and the kernel's own search for an MTU.
const UNDELIVERED: Duration = Duration::from_secs(12);

/// How long the answer to a retransmission may take, the kernel's coarse timers included.
const ANSWER: Duration = Duration::from_secs(2);

/// Every IP path carries this much in one packet.
const SMALL: usize = 1200;

/// What the kernel says while output is pending.
#[derive(Clone, Copy, Default)]
pub(super) struct Sample {
    /// Probes and bare acknowledgements included.
    pub(super) segments_in: u32,
    pub(super) bytes_acknowledged: u64,
    /// How often in a row the oldest segment has timed out. Probes of a shut window do not count.
    pub(super) retransmits: u8,
    pub(super) pending: usize,
    /// With several subflows: the longest that the kernel may wait before it tries one of them again.
    /// A rail that has been mended shows that only at that try.
    pub(super) next_try: Duration,
}

impl Sample {
    /// `least` after `now`, or later if some subflow will not have been tried by then.
    fn deadline(&self, now: Instant, least: Duration) -> Instant {
        // The kernel rounds a long timer up by as much as an eighth.
        now + least.max(self.next_try * 9 / 8 + ANSWER)
    }

    fn may_be_too_large(&self) -> bool {
        self.retransmits != 0 && self.pending > SMALL
    }
}

pub(super) struct DeliveryWatch {
    last: Option<Sample>,
    last_heard: Instant,
    /// When the peer counts as gone, unless it is heard again.
    silent_at: Instant,
    last_moved: Instant,
    /// When our data counts as stuck, if the peer goes on being heard and acknowledges nothing.
    stuck_at: Instant,
    /// How many retransmissions there had been when `stuck_at` was set.
    earlier_retransmits: u8,
}

impl DeliveryWatch {
    pub(super) fn new(now: Instant) -> Self {
        Self {
            last: None,
            last_heard: now,
            silent_at: now + SILENCE,
            last_moved: now,
            stuck_at: now + UNDELIVERED,
            earlier_retransmits: 0,
        }
    }

    pub(super) fn check(&mut self, now: Instant, sample: Sample) -> Option<Failure> {
        let (last, silence) = (self.last.replace(sample), now - self.last_heard);
        let has_moved =
            last.is_none_or(|last| last.bytes_acknowledged != sample.bytes_acknowledged);
        if has_moved || sample.retransmits == 0 {
            self.last_moved = now;
        }
        if has_moved || sample.retransmits == 0 || silence > GAP {
            self.stuck_at = sample.deadline(now, UNDELIVERED);
            self.earlier_retransmits = sample.retransmits;
        }
        if last.is_none_or(|last| last.segments_in != sample.segments_in) {
            self.last_heard = now;
            self.silent_at = sample.deadline(now, SILENCE);
        } else if now >= self.silent_at {
            // If the peer's large packets are stuck too, it sends no probes.
            let may_be_size = sample.may_be_too_large();
            return Some(if may_be_size { Failure::Unacknowledged } else { Failure::Silent });
        }
        let is_stuck = now >= self.stuck_at && sample.retransmits > self.earlier_retransmits;
        if is_stuck && self.last_heard == now { Some(Failure::Undelivered) } else { None }
    }

    /// What a reset means. If large packets are stuck both ways, the peer may just have given up first.
    pub(super) fn on_reset(&self, now: Instant) -> Failure {
        let is_stuck =
            self.last.is_some_and(|last| last.may_be_too_large()) && now - self.last_moved >= GAP;
        if is_stuck { Failure::Unacknowledged } else { Failure::HungUp }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The first failure within a minute, and its second. The kernel retransmits at doubling
    /// intervals from `first_ms` on, unless the window is shut. Each succeeds only from `up_at` on,
    /// and the peer's probes arrive whenever `is_heard`.
    fn outcome(
        first_ms: Option<u64>,
        up_at: u64,
        is_heard: fn(u64) -> bool,
    ) -> Option<(Failure, u64)> {
        let (start, mut sample) =
            (Instant::now(), Sample { pending: 1 << 16, ..Sample::default() });
        let mut watch = DeliveryWatch::new(start);
        for ms in (0..60_000).step_by(100) {
            if first_ms.is_some_and(|first| ms == first * ((2 << sample.retransmits) - 1)) {
                if ms >= 1000 * up_at {
                    return None;
                }
                sample.retransmits += 1;
            }
            sample.segments_in += u32::from(ms % 3000 == 0 && is_heard(ms / 1000));
            if ms % 500 == 0
                && let Some(failure) = watch.check(start + Duration::from_millis(ms), sample)
            {
                return Some((failure, ms / 1000));
            }
        }
        None
    }

    #[test]
    fn a_peer_that_is_heard_and_gets_nothing_is_told_from_one_that_is_gone() {
        assert_eq!(outcome(Some(200), 99, |_| true), Some((Failure::Undelivered, 12)));
        assert_eq!(outcome(Some(200), 99, |_| false), Some((Failure::Unacknowledged, 9)));
        assert_eq!(outcome(None, 99, |_| false), Some((Failure::Silent, 9)));
    }

    #[test]
    fn a_reset_is_a_hang_up_unless_large_packets_have_long_been_stuck() {
        let after = |seconds, retransmits, pending| {
            let start = Instant::now();
            let (mut watch, end) =
                (DeliveryWatch::new(start), start + Duration::from_secs(seconds));
            for now in [start, end] {
                watch.check(now, Sample { retransmits, pending, ..Sample::default() });
            }
            watch.on_reset(end)
        };
        assert_eq!(after(8, 5, 1 << 16), Failure::Unacknowledged);
        for hang_up in [after(2, 3, 1 << 16), after(8, 0, 1 << 16), after(8, 5, 100)] {
            assert_eq!(hang_up, Failure::HungUp);
        }
    }

    #[test]
    fn a_subflow_that_has_backed_off_gets_its_next_try() {
        let lost_after = |is_heard: bool| {
            let start = Instant::now();
            let mut watch = DeliveryWatch::new(start);
            (0..60).find(|&second: &u8| {
                let sample = Sample {
                    segments_in: if is_heard { second.into() } else { 0 },
                    retransmits: second,
                    // It doubles at that try.
                    next_try: Duration::from_secs(if second < 20 { 24 } else { 48 }),
                    ..Sample::default()
                };
                watch.check(start + Duration::from_secs(second.into()), sample).is_some()
            })
        };
        assert_eq!(lost_after(false), Some(29));
        assert_eq!(lost_after(true), Some(29));
    }

    #[test]
    fn a_stopped_peer_and_a_link_that_comes_back_lose_nothing() {
        assert_eq!(outcome(None, 99, |_| true), None);
        for first_ms in [200, 500, 1000] {
            assert_eq!(outcome(Some(first_ms), 8, |second| second >= 8), None, "{first_ms}");
        }
    }
}
