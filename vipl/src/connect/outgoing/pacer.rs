//! Decides when to open TCP connections to one host's port, and how many. It has no clock or I/O.
//!
//! A connection that is not greeted has met a busy process or a stopped one, and the two look
//! alike. While the host greets others, it is replaced. While the host greets nothing, further ones
//! are opened in growing rounds, until one finds a process that runs. These are marked as probes,
//! which a busy process drops. The rounds grow only while TCP sets them up.

use std::time::{Duration, Instant};

use crate::connect::tuning::*;
use crate::os::park::Deadline;
use crate::os::socket::Syn;

#[derive(Default)]
pub(super) struct Pacer {
    state: State,
    last_greeting: Option<Instant>,
    /// The longest that a greeting has taken, which each quicker one wears down.
    slowest: Option<Duration>,
    round_trip: Duration,
    /// The highest overload since the last greeting, or 0.
    stretch: u32,
    failing: Option<Failing>,
}

#[derive(Clone, Copy, Default)]
enum State {
    #[default]
    Steady,
    Probing(Rounds),
    BackingOff {
        until: Instant,
    },
}

#[derive(Clone, Copy)]
struct Rounds {
    last: Instant,
    next: Instant,
    size: usize,
    spent: usize,
}

/// An unbroken run of failures of one kind.
#[derive(Clone, Copy)]
struct Failing {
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

#[derive(Debug, Default)]
pub(super) struct Plan {
    pub(super) open: usize,
    pub(super) syn: Syn,
    /// How many ungreeted connections to keep beyond those wanted, if some are to be closed.
    pub(super) surplus: Option<usize>,
    pub(super) wake: Deadline,
}

impl Plan {
    fn wait(until: Instant) -> Self {
        Self { wake: Some(until), ..Self::default() }
    }
}

impl Pacer {
    /// `opened` is when each ungreeted connection was, oldest first. `established_since` gives the
    /// round trip of any that TCP has set up, among those opened at a time or later. `stretch` gives
    /// the factor for this machine's load.
    pub(super) fn plan(
        &mut self,
        now: Instant,
        wanted: usize,
        opened: &[Instant],
        established_since: impl Fn(Instant) -> Option<Duration>,
        stretch: impl FnOnce() -> u32,
    ) -> Plan {
        match self.state {
            _ if wanted == 0 => return Plan::default(),
            State::BackingOff { until } if now < until => return Plan::wait(until),
            _ => {}
        }
        let quiet_since = self.quiet_since(opened.first().copied()).unwrap_or(now);
        // A crowd that delays the first greeting may have dispersed by the time that it is overdue.
        let is_first = opened.is_empty() && !self.is_greeting(now) && self.failing.is_none();
        if is_first || now >= quiet_since + self.patience() {
            self.stretch = self.stretch.max(stretch());
        }
        if now < quiet_since + self.patience() {
            self.state = State::Steady;
            return self.top_up(now, wanted, opened, quiet_since);
        }
        let rounds = match self.state {
            State::Probing(rounds) => rounds,
            _ => Rounds { last: opened[0], next: now, size: 1, spent: 0 },
        };
        if now < rounds.next {
            return Plan::wait(rounds.next);
        }
        let quiet = now - quiet_since;
        let Some(round_trip) = established_since(rounds.last) else {
            let is_up = established_since(opened[0]).is_some();
            let pause = match is_up {
                true => (rounds.last - quiet_since).max(SYN_RETRY_LEAST * self.stretch),
                false => (quiet / 2).clamp(SYN_RETRY_LEAST, SYN_RETRY_MOST),
            };
            if now < rounds.last + pause {
                return Plan::wait(rounds.last + pause);
            }
            let plan = self.round(now, Rounds { size: 1, ..rounds }, SLOW_ROUND, 3);
            return if is_up { Plan { syn: Syn::Probe, ..plan } } else { plan };
        };
        self.round_trip = round_trip;
        let (size, period) = match quiet.saturating_sub(2 * round_trip) {
            _ if quiet < self.patience() => return Plan::wait(quiet_since + self.patience()),
            _ if rounds.spent >= BURST_BUDGET => (RARE_BURST, RARE_ROUND),
            waited if waited < BURST_AFTER * self.stretch => (1, SLOW_ROUND),
            _ => ((4 * rounds.size).min(BURST), QUICK_ROUND),
        };
        self.round(
            now,
            Rounds { size, ..rounds },
            period * self.stretch + 2 * round_trip,
            2 * size + 2,
        )
    }

    /// One connection finds out whether the host is there. Once it greets, each request gets one.
    fn top_up(
        &self,
        now: Instant,
        wanted: usize,
        opened: &[Instant],
        quiet_since: Instant,
    ) -> Plan {
        let fresh = &opened[opened.partition_point(|&at| at + self.patience() <= now)..];
        let open = if self.is_greeting(now) { wanted } else { 1 }.saturating_sub(fresh.len());
        let watched = fresh.first().map_or(quiet_since, |&at| at.min(quiet_since));
        Plan {
            open,
            syn: Syn::Plain,
            surplus: Some(2 * WINDOW),
            wake: Some(watched + self.patience()),
        }
    }

    fn is_greeting(&self, now: Instant) -> bool {
        self.failing.is_none() && self.last_greeting.is_some_and(|at| now < at + CACHE_LIFE)
    }

    fn round(&mut self, now: Instant, rounds: Rounds, period: Duration, surplus: usize) -> Plan {
        let (next, spent) = (now + period, rounds.spent + rounds.size);
        self.state = State::Probing(Rounds { last: now, next, spent, ..rounds });
        // A single one is left to the port's steering, which a probe goes past.
        let syn = if rounds.size == 1 { Syn::Plain } else { Syn::Probe };
        Plan { open: rounds.size, syn, surplus: Some(surplus), wake: Some(next) }
    }

    /// Since when nothing has been greeted, given when the oldest ungreeted connection was opened.
    pub(super) fn quiet_since(&self, oldest: Option<Instant>) -> Option<Instant> {
        oldest.map(|oldest| self.last_greeting.map_or(oldest, |greeting| greeting.max(oldest)))
    }

    /// When the last probes were sent, if that is the state.
    pub(super) fn last_round(&self) -> Option<Instant> {
        if let State::Probing(rounds) = self.state { Some(rounds.last) } else { None }
    }

    /// How long a greeting may take.
    pub(super) fn patience(&self) -> Duration {
        let measured =
            self.slowest.map(|slowest| (4 * slowest).clamp(GREETING_LEAST, GREETING_MOST));
        measured.unwrap_or(GREETING_UNKNOWN) * self.stretch.max(1) + 2 * self.round_trip
    }

    pub(super) fn round_trip(&self) -> Duration {
        self.round_trip
    }

    pub(super) fn last_greeting(&self) -> Option<Instant> {
        self.last_greeting
    }

    pub(super) fn on_greeting(&mut self, now: Instant, opened: Instant, round_trip: Duration) {
        let worn = self.slowest.unwrap_or_default() * 15 / 16;
        self.slowest = Some(worn.max(now - opened));
        (self.state, self.failing, self.stretch) = (State::Steady, None, 0);
        (self.last_greeting, self.round_trip) = (Some(now), round_trip);
    }

    /// A connection has failed. Says for how long they have been failing like that.
    pub(super) fn on_failure(
        &mut self,
        now: Instant,
        opened: Instant,
        kind: FailureKind,
    ) -> Duration {
        let run = self.failing.filter(|run| run.kind == kind && opened < run.last + OUTAGE);
        let since = run.map_or(opened, |run| run.since);
        self.failing = Some(Failing { kind, since, last: now });
        let pause = ((now - since) / 4).clamp(REFUSED_RETRY_LEAST, REFUSED_RETRY_MOST);
        self.state = State::BackingOff { until: now + pause };
        now - since
    }

    pub(super) fn is_failing(&self, now: Instant) -> bool {
        self.failing.is_some_and(|run| now < run.last + OUTAGE)
    }

    /// No request waits any more, so the next one need not sit out a pause that others earned.
    pub(super) fn on_idle(&mut self) {
        (self.state, self.stretch) = (State::Steady, 0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MS: Duration = Duration::from_millis(1);

    /// Runs the pacer for `span`, and gives the time of each connection that it opens. TCP sets
    /// one up after `round_trip`, if ever, and nothing is greeted.
    fn ungreeted(pacer: &mut Pacer, wanted: usize, round_trip: Option<u32>, span: u32) -> Vec<u32> {
        let start = pacer.last_greeting.unwrap_or_else(Instant::now);
        let (mut now, mut opened) = (start, Vec::new());
        while now < start + span * MS {
            let established = |since| {
                let round_trip = round_trip? * MS;
                opened.iter().any(|&at| at >= since && at + round_trip <= now).then_some(round_trip)
            };
            let plan = pacer.plan(now, wanted, &opened, established, || 1);
            opened.extend(std::iter::repeat_n(now, plan.open));
            now = plan.wake.filter(|&wake| wake > now).expect("it wakes later");
        }
        opened.iter().map(|&at| (at - start).as_millis() as u32).collect()
    }

    #[test]
    fn a_silent_host_gets_about_one_connection_a_second_however_many_wait() {
        let opened = ungreeted(&mut Pacer::default(), WINDOW, None, 10_000);
        assert!((10..=15).contains(&opened.len()), "{opened:?}");
    }

    #[test]
    fn a_distant_host_is_not_taken_for_a_stopped_one() {
        // Its greeting would come after two round trips.
        assert_eq!(ungreeted(&mut Pacer::default(), 1, Some(100), 250), [0]);
    }

    #[test]
    fn stopped_processes_are_outnumbered_within_half_a_second_and_then_left_in_peace() {
        let opened = ungreeted(&mut Pacer::default(), 1, Some(0), 4000);
        let before = |limit| opened.iter().filter(|&&at| at < limit).count();
        assert_eq!((before(150), before(200)), (1, 2));
        assert!((64f64 / 65.).powi(before(500) as i32) < 1e-5);
        assert!(opened.len() < 900);
    }

    #[test]
    fn a_host_that_drops_probes_gets_ever_fewer() {
        let (mut pacer, start) = (Pacer::default(), Instant::now());
        let (mut now, mut opened, mut last_plain) = (start, vec![start], start);
        while now < start + 10_000 * MS {
            let plan =
                pacer.plan(now, 1, &opened, |since| (since <= last_plain).then_some(MS), || 1);
            if plan.open != 0 && plan.syn == Syn::Plain {
                last_plain = now;
            }
            opened.extend(std::iter::repeat_n(now, plan.open));
            now = plan.wake.unwrap();
        }
        assert!((6..=15).contains(&opened.len()), "{opened:?}");
    }

    #[test]
    fn a_crowded_machine_is_not_made_more_so() {
        let mut pacer = Pacer { stretch: MOST_STRETCH, ..Pacer::default() };
        let opened = ungreeted(&mut pacer, 1, Some(0), 4000);
        assert!(opened[1] > 1000 && opened.len() > 500, "{opened:?}");
    }

    #[test]
    fn a_host_that_pauses_in_a_storm_gets_no_second_window() {
        let (mut pacer, now) = (Pacer::default(), Instant::now());
        pacer.on_greeting(now, now, Duration::ZERO);
        let opened = ungreeted(&mut pacer, WINDOW, Some(0), 190);
        assert!((WINDOW..=WINDOW + 4).contains(&opened.len()), "{opened:?}");
    }

    #[test]
    fn an_outage_counts_from_its_first_failure_until_a_greeting_or_a_long_pause() {
        let (mut pacer, start) = (Pacer::default(), Instant::now());
        let fail = |pacer: &mut Pacer, at: u32| {
            pacer.on_failure(start + at * MS, start + at * MS, FailureKind::Unreachable)
        };
        assert_eq!([0, 1000, 9000].map(|at| fail(&mut pacer, at)), [0, 1000, 0].map(|it| it * MS));
        pacer.on_greeting(start + 9100 * MS, start + 9100 * MS, Duration::ZERO);
        assert_eq!(fail(&mut pacer, 9200), Duration::ZERO);
    }
}
