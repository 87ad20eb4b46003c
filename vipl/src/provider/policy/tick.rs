//! The time between ticks.

use std::time::Duration;

/// The poller rounds this up to a millisecond.
pub(crate) const TICK: Duration = Duration::from_micros(900);

/// On a machine so slow, as under emulation, that even the cheapest tick would take over one part in
/// `SHARE` of a core from the callers, the period is stretched, by at most `STRETCH`.
const SHARE: u32 = 30;
const STRETCH: u32 = 16;

#[derive(Default)]
pub(crate) struct TickPeriod {
    /// The progress thread's processor time at the last tick, and the least seen between two.
    used: Option<Duration>,
    cheapest: Option<Duration>,
}

impl TickPeriod {
    pub(crate) fn get(&self) -> Duration {
        (self.cheapest.unwrap_or_default() * SHARE).clamp(TICK, STRETCH * TICK)
    }

    /// Once one tick has been cheap, `cpu_time` is not asked again.
    pub(crate) fn on_tick(&mut self, cpu_time: impl FnOnce() -> Duration) {
        if self.cheapest.is_none() || self.get() > TICK {
            let used = cpu_time();
            let cost = self.used.replace(used).map(|before| used.saturating_sub(before));
            self.cheapest = self.cheapest.into_iter().chain(cost).min();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_machine_whose_every_tick_is_dear_ticks_less_often() {
        let (mut period, mut used) = (TickPeriod::default(), Duration::ZERO);
        let periods = [0, 5000, 100, 200, 10, 5000].map(|micros| {
            used += Duration::from_micros(micros);
            period.on_tick(|| used);
            period.get().as_micros()
        });
        assert_eq!(periods, [900, 14_400, 3000, 3000, 900, 900]);
    }
}
