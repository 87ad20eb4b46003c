//! Decides when to dial one host's port, and how many times. It has no clock or I/O.
//!
//! The kernel deals a port's connections among all processes that listen there, stopped ones too. A
//! connection that is not greeted has met a stopped process or a busy one, and the two look alike.
//! So we keep it and dial again: slowly at first, in case the process is only busy, and then ever
//! faster, to get past dozens of stopped ones. If that has not helped, we back off.

use std::time::{Duration, Instant};

use crate::connect::tuning::{
    CACHE_LIFE, OUTAGE, QUICK_RETRY, REDIALS, RESPONSE, RETRY, SLOW_RETRY, WINDOW,
};

#[derive(Default)]
pub(super) struct Redial {
    pub(super) last_greeting: Option<Instant>,
    /// The longest that a greeting has taken. Each quicker one lowers it a little.
    slowest_greeting: Option<Duration>,
    /// The last greeting came while older connections had none, so stopped processes share the port.
    has_met_stopped: bool,
    /// How often we have dialled again since the last greeting.
    redials: usize,
    round_trip: Duration,
    failures: Option<FailureRun>,
    /// The back-off after a failure.
    not_before: Option<Instant>,
}

/// An unbroken run of failures of one kind.
#[derive(Clone, Copy)]
struct FailureRun {
    kind: FailureKind,
    since: Instant,
    last: Instant,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum FailureKind {
    Refused,
    Unreachable,
    Other,
}

/// What the dialler needs, and has under way.
pub(super) struct Demand<'a> {
    /// How many attempts could use a connection now. It is at least 1.
    pub(super) wanted: usize,
    /// The attempts have another way to their waiter, so the port is not worth many tries.
    pub(super) is_fallback: bool,
    /// When each ungreeted connection was dialled, oldest first.
    pub(super) dialled: &'a [Instant],
}

#[derive(Debug)]
pub(super) struct Plan {
    pub(super) dials: usize,
    /// How many ungreeted connections to keep beyond those that are wanted.
    pub(super) surplus: usize,
    pub(super) wake: Instant,
}

impl Plan {
    fn new(dials: usize, wake: Instant) -> Self {
        Self { dials, surplus: 2 * WINDOW, wake }
    }
}

impl Redial {
    /// `established` gives the round trip of any ungreeted connection that TCP has set up.
    pub(super) fn plan(
        &mut self,
        now: Instant,
        demand: &Demand<'_>,
        established: impl FnOnce() -> Option<Duration>,
    ) -> Plan {
        if let Some(until) = self.not_before.filter(|&until| now < until) {
            return Plan::new(0, until);
        }
        let (Some(&oldest), Some(&newest)) = (demand.dialled.first(), demand.dialled.last()) else {
            return self.top_up(now, demand, self.patience());
        };
        let silent_since = self.silent_since(oldest);
        if self.has_met_stopped && self.is_greeting(now) {
            // Most connections are wasted, so even one request gets many. The process that runs may
            // be busy too, so each round without a greeting is longer.
            let demand = &Demand { wanted: demand.wanted.max(WINDOW / 2), ..*demand };
            let silence = newest.saturating_duration_since(silent_since);
            return self.top_up(now, demand, self.patience().max(silence / 2));
        }
        if now < silent_since + self.patience() {
            let plan = self.top_up(now, demand, self.patience());
            return Plan { wake: plan.wake.min(silent_since + self.patience()), ..plan };
        }
        let round_trip = established();
        self.round_trip = round_trip.unwrap_or(self.round_trip);
        let pause_after = |dial: Instant| {
            let silence = dial.saturating_duration_since(silent_since);
            if round_trip.is_none() {
                (silence / 2).clamp(RESPONSE, SLOW_RETRY)
            } else if !self.has_tried_enough() && !demand.is_fallback {
                self.patience().saturating_sub(silence / 4).max(QUICK_RETRY)
            } else {
                self.patience().max(RETRY)
            }
        };
        let due = newest + pause_after(newest);
        let plan = if now < due { Plan::new(0, due) } else { Plan::new(1, now + pause_after(now)) };
        if round_trip.is_none() {
            // The kernel repeats the SYN of each connection that is not set up, so a few are enough.
            return Plan { surplus: 3, ..plan };
        }
        self.redials += plan.dials;
        plan
    }

    /// Whether a process that runs there would have been met by now.
    pub(super) fn has_tried_enough(&self) -> bool {
        self.redials >= REDIALS
    }

    /// One connection finds out whether the host is there. Once it greets, each request gets one,
    /// and those that are overdue are replaced.
    fn top_up(&self, now: Instant, demand: &Demand<'_>, patience: Duration) -> Plan {
        let overdue = demand.dialled.partition_point(|&at| at + patience <= now);
        let fresh = &demand.dialled[overdue..];
        let wanted = if self.is_greeting(now) { demand.wanted } else { 1 };
        let wake = *fresh.first().unwrap_or(&now) + patience;
        Plan::new(wanted.saturating_sub(fresh.len()), wake)
    }

    fn is_greeting(&self, now: Instant) -> bool {
        self.failures.is_none() && self.last_greeting.is_some_and(|at| now < at + CACHE_LIFE)
    }

    /// Since when nothing has been greeted, given when the oldest ungreeted connection was dialled.
    pub(super) fn silent_since(&self, oldest: Instant) -> Instant {
        self.last_greeting.map_or(oldest, |greeting| greeting.max(oldest))
    }

    /// How long a greeting may take before it is overdue.
    pub(super) fn patience(&self) -> Duration {
        let least = if self.has_met_stopped { QUICK_RETRY } else { RETRY };
        let response = match self.slowest_greeting {
            Some(slowest) => (4 * slowest).clamp(least, RESPONSE),
            None => RESPONSE,
        };
        response + 2 * self.round_trip
    }

    /// `older` is when each connection was dialled that is older and still not greeted.
    pub(super) fn on_greeting(
        &mut self,
        now: Instant,
        dialled: Instant,
        round_trip: Duration,
        older: impl Iterator<Item = Instant>,
    ) {
        // One that is overdue may only have met a slower process.
        self.has_met_stopped = older.filter(|&at| at + self.patience() <= now).count() >= 2;
        let earlier = self.slowest_greeting.unwrap_or_default() * 15 / 16;
        self.slowest_greeting = Some(earlier.max(now - dialled));
        self.last_greeting = Some(now);
        self.round_trip = round_trip;
        self.redials = 0;
        self.failures = None;
        self.not_before = None;
    }

    /// A connection has failed. Says for how long they have been failing like that.
    pub(super) fn on_failure(
        &mut self,
        now: Instant,
        dialled: Instant,
        kind: FailureKind,
    ) -> Duration {
        let since = match self.failures {
            Some(run) if run.kind == kind && dialled < run.last + OUTAGE => run.since,
            _ => dialled,
        };
        self.failures = Some(FailureRun { kind, since, last: now });
        // The back-off stays short, since the port of a rank that starts late may open at any moment.
        self.not_before = Some(now + ((now - since) / 4).clamp(QUICK_RETRY, 2 * RETRY));
        now - since
    }

    pub(super) fn is_failing(&self, now: Instant) -> bool {
        self.failures.is_some_and(|run| now < run.last + OUTAGE)
    }

    /// No request waits any more, so the next one starts without a back-off.
    pub(super) fn on_idle(&mut self) {
        self.redials = 0;
        self.not_before = None;
    }
}

#[cfg(test)]
mod tests {
    use std::iter;

    use super::*;

    const MS: Duration = Duration::from_millis(1);

    /// Runs for `span` ms in which nothing is greeted, and gives the time of each dial. TCP sets a
    /// connection up after `round_trip`, if ever.
    fn dials(redial: &mut Redial, wanted: usize, round_trip: Option<u32>, span: u32) -> Vec<u32> {
        let start = redial.last_greeting.unwrap_or_else(Instant::now);
        let (mut now, mut dialled) = (start, Vec::new());
        while now < start + span * MS {
            let established = || round_trip.map(|it| it * MS).filter(|&it| start + it <= now);
            let demand = Demand { wanted, is_fallback: false, dialled: &dialled };
            let plan = redial.plan(now, &demand, established);
            dialled.extend(iter::repeat_n(now, plan.dials));
            assert!(plan.wake > now);
            now = plan.wake;
        }
        dialled.iter().map(|&at| (at - start).as_millis() as u32).collect()
    }

    #[test]
    fn a_silent_host_gets_about_one_connection_a_second_however_many_wait() {
        let dials = dials(&mut Redial::default(), WINDOW, None, 10_000);
        assert!((10..=15).contains(&dials.len()), "{dials:?}");
    }

    #[test]
    fn a_distant_host_is_not_taken_for_a_stopped_one() {
        // Its greeting would come after two round trips.
        assert_eq!(dials(&mut Redial::default(), 1, Some(100), 400), [0]);
    }

    #[test]
    fn stopped_processes_are_outnumbered_within_three_seconds_and_then_left_in_peace() {
        let dials = dials(&mut Redial::default(), 1, Some(0), 10_000);
        let before = |limit| dials.iter().filter(|&&at| at < limit).count();
        assert_eq!((before(250), before(500)), (1, 3));
        assert!((64f64 / 65.).powi(before(3000) as i32) < 1e-5);
        assert!(dials.len() < before(3000) + 40);
    }

    #[test]
    fn a_host_that_pauses_in_a_storm_gets_no_second_window() {
        let (mut redial, now) = (Redial::default(), Instant::now());
        redial.on_greeting(now, now, Duration::ZERO, iter::empty());
        let dials = dials(&mut redial, WINDOW, Some(0), 190);
        assert!((WINDOW..WINDOW + 16).contains(&dials.len()), "{dials:?}");
    }

    #[test]
    fn beside_stopped_processes_connections_go_in_rounds_that_grow_longer() {
        let (mut redial, start) = (Redial::default(), Instant::now());
        let now = start + 1000 * MS;
        redial.on_greeting(now, now, Duration::ZERO, [start; 2].into_iter());
        let mut rounds = dials(&mut redial, WINDOW, Some(0), 10);
        assert_eq!(rounds.len(), 5 * WINDOW);
        rounds.dedup();
        assert_eq!(rounds, [0, 2, 4, 6, 9]);
        assert!(dials(&mut redial, 1, Some(0), 10).len() > WINDOW);
        assert!(dials(&mut redial, WINDOW, Some(0), 999).len() < 20 * WINDOW);
    }

    #[test]
    fn an_outage_counts_from_its_first_failure_until_a_greeting_or_a_long_pause() {
        let (mut redial, start) = (Redial::default(), Instant::now());
        let fail = |redial: &mut Redial, at: u32| {
            redial.on_failure(start + at * MS, start + at * MS, FailureKind::Unreachable)
        };
        assert_eq!([0, 1000, 9000].map(|at| fail(&mut redial, at)), [0, 1000, 0].map(|it| it * MS));
        redial.on_greeting(start + 9100 * MS, start + 9100 * MS, Duration::ZERO, iter::empty());
        assert_eq!(fail(&mut redial, 9200), Duration::ZERO);
    }
}
