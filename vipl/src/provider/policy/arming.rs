//! Who moves a VI's data: its callers while they poll, and the progress thread when they do not.
//!
//! A VI is *armed*, so that its pipe wakes the progress thread, or it is *watched*, so that the
//! thread visits it at each tick. It is always at least one of the two, with one exception. A CQ that
//! is busy with many VIs is watched instead of those VIs, so that a tick need not visit them all.

use std::time::{Duration, Instant};

use crate::heuristic::Heuristic;

/// With this many polls between two ticks, the callers are doing the work.
const BUSY: u32 = 32;

/// A poll that finds work counts for this many, since it takes longer.
const FRUITFUL_POLL: u32 = 8;

/// A program that carries on this soon after a tick has finished its descriptor was spinning on the
/// `Status`.
const PROMPT: Duration = Duration::from_micros(300);

/// For how many ticks a VI stays armed once work has had to wait for a tick.
const SHORTEST_HOLD: u16 = 8;
const LONGEST_HOLD: u16 = 1024;

/// Rounds of progress before a VI with endless work has to wait its turn.
pub(crate) const ROUNDS: usize = 8;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum ArmingMode {
    #[default]
    Armed,
    /// Armed, however much it is polled.
    Passive { ticks_left: u16 },
    /// Not armed, so its peer makes no system call to wake anyone.
    Polled,
    /// Not armed, and its CQ is watched instead of it.
    PolledByCq,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Watch {
    #[default]
    Off,
    /// The next tick is the last, unless something happens.
    Idle,
    Used,
}

/// What must follow a poll.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Action {
    None,
    Watch,
    Disarm,
    DisarmAndWatch,
}

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Arming {
    mode: ArmingMode,
    watch: Watch,
    /// Since the last tick, or since it was last armed.
    polls: u32,
    /// When a tick finished a descriptor that the callers had left, and for how long that last kept
    /// the VI armed.
    missed_at: Option<Instant>,
    hold: u16,
}

impl Arming {
    #[inline(always)]
    pub(crate) fn is_armed(&self) -> bool {
        !matches!(self.mode, ArmingMode::Polled | ArmingMode::PolledByCq)
    }

    /// Whether it is unarmed, and so sure of a tick of its own.
    #[inline(always)]
    pub(crate) fn is_polled(&self) -> bool {
        self.mode == ArmingMode::Polled
    }

    pub(crate) fn is_polled_by_cq(&self) -> bool {
        self.mode == ArmingMode::PolledByCq
    }

    pub(crate) fn is_watched(&self) -> bool {
        self.watch != Watch::Off
    }

    /// Whether the progress thread may leave the work to the callers.
    pub(crate) fn is_busy(&self) -> bool {
        self.is_polled_by_cq() || (self.is_polled() && self.polls >= BUSY)
    }

    /// Something has happened that may need a timer. True if the VI must be added to the ticks.
    #[inline]
    pub(crate) fn watch(&mut self) -> bool {
        std::mem::replace(&mut self.watch, Watch::Used) == Watch::Off
    }

    /// Counts an inline poll. An armed VI allows none, so that its polls can disarm it.
    #[inline(always)]
    pub(crate) fn allows_inline_poll(&mut self) -> bool {
        self.polls = self.polls.wrapping_add((!self.is_armed()).into());
        !self.is_armed()
    }

    #[inline]
    pub(crate) fn on_poll(&mut self, found_work: bool, now: impl FnOnce() -> Instant) -> Action {
        self.polls = self.polls.saturating_add(if found_work { FRUITFUL_POLL } else { 1 });
        match self.mode {
            ArmingMode::Armed | ArmingMode::Passive { .. } if self.polls >= BUSY => {
                self.disarm(ArmingMode::Polled, now)
            }
            _ => Action::None,
        }
    }

    /// A CQ that is busy, and watched, polls it.
    pub(crate) fn on_cq_poll(&mut self, now: impl FnOnce() -> Instant) -> Action {
        match self.mode {
            ArmingMode::PolledByCq => Action::None,
            _ => self.disarm(ArmingMode::PolledByCq, now),
        }
    }

    #[cold]
    fn disarm(&mut self, unarmed: ArmingMode, now: impl FnOnce() -> Instant) -> Action {
        if self.missed_at.take().is_some_and(|at| now() - at < PROMPT)
            && self.mode == ArmingMode::Armed
        {
            self.stay_armed();
        }
        if !Heuristic::Disarming.is_on() {
            return Action::None;
        }
        if let ArmingMode::Passive { .. } = self.mode {
            return Action::Watch;
        }
        self.mode = unarmed;
        if unarmed == ArmingMode::Polled { Action::DisarmAndWatch } else { Action::Disarm }
    }

    /// A tick has finished a descriptor of an unarmed VI, whose caller was not held up in a poll.
    pub(crate) fn on_missed(&mut self, now: Instant) {
        self.missed_at = Some(now);
    }

    /// Work has waited for a tick, because the program mixes its polls with other things. Polls now
    /// leave the VI armed for a while, which is four times longer at each repeat.
    pub(crate) fn stay_armed(&mut self) {
        if self.is_armed() && Heuristic::StayingArmed.is_on() {
            self.hold = (self.hold * 4).clamp(SHORTEST_HOLD, LONGEST_HOLD);
            self.mode = ArmingMode::Passive { ticks_left: self.hold };
        }
    }

    /// A caller that waits does the work, however few turns it gets on a crowded machine.
    #[inline]
    pub(crate) fn on_wait(&mut self) {
        self.polls = self.polls.max(BUSY);
    }

    /// A caller that slept in place of the progress thread is awake, and will probably be back
    /// before long. Unless this disarms, the pipe must be armed again.
    pub(crate) fn on_caller_woken(&mut self, now: impl FnOnce() -> Instant) -> Action {
        self.disarm(ArmingMode::Polled, now)
    }

    /// The callers have stopped polling, or are about to.
    pub(crate) fn on_polling_stopped(&mut self) {
        self.polls = 0;
        // Its CQ may no longer be watched, and it is served until its pipe is armed.
        if self.is_polled_by_cq() {
            self.mode = ArmingMode::Armed;
        }
    }

    /// Nothing is left to do, and the pipe is armed.
    pub(crate) fn on_armed(&mut self) {
        if !self.is_armed() {
            self.mode = ArmingMode::Armed;
        }
    }

    /// Says whether the progress thread must work until the pipe is armed.
    pub(crate) fn on_tick(&mut self) -> bool {
        let is_busy = self.is_busy();
        self.polls = 0;
        if is_busy {
            self.hold = self.hold.saturating_sub(self.hold / 16 + 1);
        }
        self.mode = match self.mode {
            ArmingMode::Passive { ticks_left: 1 } => ArmingMode::Armed,
            ArmingMode::Passive { ticks_left } => {
                ArmingMode::Passive { ticks_left: ticks_left - 1 }
            }
            mode => mode,
        };
        !is_busy
    }

    /// The tick's work has been done, or is queued.
    pub(crate) fn end_tick(&mut self) {
        if !self.is_polled() {
            self.watch = if self.watch == Watch::Used { Watch::Idle } else { Watch::Off };
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// What a VI does with the policy's answers.
    #[derive(Default)]
    struct Model {
        policy: Arming,
        is_disarmed: bool,
        is_ticked: bool,
        is_cq_ticked: bool,
    }

    impl Model {
        fn obey(&mut self, action: Action) {
            self.is_disarmed |= matches!(action, Action::Disarm | Action::DisarmAndWatch);
            if matches!(action, Action::Watch | Action::DisarmAndWatch) && self.policy.watch() {
                assert!(!std::mem::replace(&mut self.is_ticked, true), "it is ticked twice");
            }
        }

        fn poll(&mut self, times: u32) {
            for _ in 0..times {
                let action = self.policy.on_poll(false, Instant::now);
                self.obey(action);
            }
        }

        fn arm(&mut self) {
            self.policy.on_polling_stopped();
            self.policy.on_armed();
            self.is_disarmed = false;
        }

        fn tick(&mut self) {
            if self.is_ticked {
                if self.policy.on_tick() {
                    self.arm();
                }
                self.policy.end_tick();
                self.is_ticked = self.policy.is_watched();
            }
        }

        fn tick_idle_cq(&mut self) {
            if std::mem::take(&mut self.is_cq_ticked) && self.policy.is_polled_by_cq() {
                self.arm();
            }
        }

        fn step(&mut self, event: u32) {
            match event {
                0 => self.poll(1),
                1 => self.poll(BUSY),
                2 => self.tick(),
                3 => self.arm(),
                4 => self.policy.stay_armed(),
                5 => self.policy.on_wait(),
                6 => self.policy.on_missed(Instant::now()),
                7 => self.tick_idle_cq(),
                8 => {
                    let action = self.policy.on_cq_poll(Instant::now);
                    self.obey(action);
                    self.is_cq_ticked = true;
                }
                _ => {
                    let action = self.policy.on_caller_woken(Instant::now);
                    self.obey(action);
                }
            }
        }
    }

    #[test]
    fn a_vi_is_always_armed_or_watched_and_goes_quiet_when_left_alone() {
        const EVENTS: u32 = 10;
        for sequence in 0..EVENTS.pow(5) {
            let mut vi = Model::default();
            for place in 0..5 {
                vi.step(sequence / EVENTS.pow(place) % EVENTS);
                let is_watched =
                    if vi.policy.is_polled_by_cq() { vi.is_cq_ticked } else { vi.is_ticked };
                assert!(!vi.is_disarmed || is_watched, "after sequence {sequence}");
                assert_eq!(vi.is_disarmed, !vi.policy.is_armed());
            }
            vi.tick_idle_cq();
            (0..3).for_each(|_| vi.tick());
            assert!(!vi.is_disarmed && !vi.is_ticked, "after sequence {sequence}");
        }
    }

    #[test]
    fn only_busy_polling_disarms_and_it_lasts_while_that_does() {
        let mut vi = Model::default();
        vi.poll(BUSY - 1);
        assert!(!vi.is_disarmed);
        for _ in 0..100 {
            vi.poll(BUSY);
            vi.tick();
            assert!(vi.is_disarmed);
        }
        vi.poll(BUSY - 1);
        vi.tick();
        assert!(!vi.is_disarmed);
    }

    /// For how many ticks busy polling leaves it armed, if that begins so long after a miss.
    fn ticks_held(vi: &mut Model, after: Duration) -> usize {
        let missed_at = Instant::now();
        vi.arm();
        vi.policy.on_missed(missed_at);
        let held = (0..).take_while(|_| {
            vi.policy.on_wait();
            let action = vi.policy.on_poll(false, || missed_at + after);
            vi.obey(action);
            vi.tick();
            !vi.is_disarmed
        });
        held.count()
    }

    #[test]
    fn a_program_that_spins_on_a_status_between_calls_stays_armed_ever_longer() {
        let mut vi = Model::default();
        assert_eq!(ticks_held(&mut vi, PROMPT), 0);
        let holds = [(); 6].map(|()| ticks_held(&mut vi, PROMPT / 10));
        assert!(holds[0] == usize::from(SHORTEST_HOLD) && holds.is_sorted(), "{holds:?}");
        assert_eq!(holds[5], usize::from(LONGEST_HOLD));
    }

    #[test]
    fn work_that_has_waited_for_a_tick_keeps_a_polled_vi_armed_for_a_while() {
        let mut vi = Model::default();
        vi.policy.stay_armed();
        let armed_ticks = (0..).take_while(|_| {
            vi.poll(BUSY);
            vi.tick();
            !vi.is_disarmed
        });
        assert_eq!(armed_ticks.count(), usize::from(SHORTEST_HOLD));
    }
}
