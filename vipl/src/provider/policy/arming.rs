//! Who moves a VI's data: its callers while they poll, and the progress thread when they do not.
//!
//! A VI is *armed*, so that its pipe wakes the progress thread, or it is *watched*, so that the
//! thread visits it at each tick. It is often both, and never neither.

/// With this many polls between two ticks, the callers are doing the work.
const BUSY: u32 = 32;

/// A poll that finds work counts for this many, since it takes longer.
const FRUITFUL_POLL: u32 = 8;

/// For how many ticks a VI stays armed after its program was found just watching memory.
const PASSIVE_TICKS: u8 = 32;

/// Rounds of progress before a VI with endless work has to wait its turn.
pub(crate) const ROUNDS: usize = 8;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Mode {
    #[default]
    Armed,
    /// Armed, however much it is polled.
    Passive { ticks_left: u8 },
    /// Not armed, so its peer makes no system call to wake anyone.
    Polled,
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
    DisarmAndWatch,
}

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Arming {
    mode: Mode,
    watch: Watch,
    /// Since the last tick, or since it was last armed.
    polls: u32,
}

impl Arming {
    #[inline(always)]
    pub(crate) fn is_armed(&self) -> bool {
        self.mode != Mode::Polled
    }

    pub(crate) fn is_watched(&self) -> bool {
        self.watch != Watch::Off
    }

    /// Whether the progress thread may leave the work to the callers.
    pub(crate) fn is_busy(&self) -> bool {
        self.mode == Mode::Polled && self.polls >= BUSY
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
    pub(crate) fn on_poll(&mut self, found_work: bool) -> Action {
        self.polls = self.polls.saturating_add(if found_work { FRUITFUL_POLL } else { 1 });
        match self.mode {
            Mode::Armed if self.polls >= BUSY => {
                self.mode = Mode::Polled;
                Action::DisarmAndWatch
            }
            Mode::Passive { .. } if self.polls >= BUSY => Action::Watch,
            _ => Action::None,
        }
    }

    /// A caller that waits does the work, however few turns it gets on a crowded machine.
    #[inline]
    pub(crate) fn on_wait(&mut self) {
        self.polls = self.polls.max(BUSY);
    }

    /// A caller that slept in place of the progress thread is awake, and will probably be back
    /// before long.
    pub(crate) fn on_caller_woken(&mut self) -> Action {
        self.mode = Mode::Polled;
        Action::DisarmAndWatch
    }

    /// The callers have stopped polling, or are about to.
    pub(crate) fn on_polling_stopped(&mut self) {
        self.polls = 0;
    }

    /// Nothing is left to do, and the pipe is armed.
    pub(crate) fn on_armed(&mut self) {
        if self.mode == Mode::Polled {
            self.mode = Mode::Armed;
        }
    }

    /// The progress thread did one-sided work, on a pipe that cannot be armed for that alone.
    pub(crate) fn on_one_sided_work(&mut self) {
        if self.is_armed() {
            self.mode = Mode::Passive { ticks_left: PASSIVE_TICKS };
        }
    }

    /// Says whether the progress thread must work until the pipe is armed. If not, it stays watched.
    pub(crate) fn on_tick(&mut self) -> bool {
        let is_busy = self.is_busy();
        self.polls = 0;
        self.mode = match self.mode {
            Mode::Passive { ticks_left: 1 } => Mode::Armed,
            Mode::Passive { ticks_left } => Mode::Passive { ticks_left: ticks_left - 1 },
            mode => mode,
        };
        !is_busy
    }

    /// That work has been done, or is queued.
    pub(crate) fn on_tick_served(&mut self) {
        self.watch = if self.watch == Watch::Used { Watch::Idle } else { Watch::Off };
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
    }

    impl Model {
        fn obey(&mut self, action: Action) {
            self.is_disarmed |= action == Action::DisarmAndWatch;
            if action != Action::None && self.policy.watch() {
                assert!(!std::mem::replace(&mut self.is_ticked, true), "it is ticked twice");
            }
        }

        fn poll(&mut self, times: u32) {
            for _ in 0..times {
                let action = self.policy.on_poll(false);
                self.obey(action);
            }
        }

        fn arm(&mut self) {
            self.policy.on_polling_stopped();
            self.policy.on_armed();
            self.is_disarmed = false;
        }

        fn tick(&mut self) {
            if self.is_ticked && self.policy.on_tick() {
                self.arm();
                self.policy.on_tick_served();
                self.is_ticked = self.policy.is_watched();
            }
        }

        fn step(&mut self, event: u32) {
            match event {
                0 => self.poll(1),
                1 => self.poll(BUSY),
                2 => self.tick(),
                3 => self.arm(),
                4 => self.policy.on_one_sided_work(),
                5 => self.policy.on_wait(),
                _ => {
                    let action = self.policy.on_caller_woken();
                    self.obey(action);
                }
            }
        }
    }

    #[test]
    fn a_vi_is_always_armed_or_watched_and_goes_quiet_when_left_alone() {
        const EVENTS: u32 = 7;
        for sequence in 0..EVENTS.pow(6) {
            let mut vi = Model::default();
            for place in 0..6 {
                vi.step(sequence / EVENTS.pow(place) % EVENTS);
                assert!(!vi.is_disarmed || vi.is_ticked, "after sequence {sequence}");
                assert_eq!(vi.is_disarmed, !vi.policy.is_armed());
            }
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

    #[test]
    fn one_sided_work_keeps_a_polled_vi_armed_for_a_while() {
        let mut vi = Model::default();
        vi.policy.on_one_sided_work();
        let armed_ticks = (0..).take_while(|_| {
            vi.poll(BUSY);
            vi.tick();
            !vi.is_disarmed
        });
        assert_eq!(armed_ticks.count(), PASSIVE_TICKS.into());
    }
}
