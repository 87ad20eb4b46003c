//! The time between ticks.

use std::time::Duration;

/// The poller rounds this up to a millisecond.
pub(crate) const TICK: Duration = Duration::from_micros(900);

/// On a machine so slow, as under emulation, that even the cheapest tick would take over one part in
/// `SHARE` of a core from the callers, the period is stretched, by at most `STRETCH`.
const SHARE: u32 = 30;
const STRETCH: u32 = 16;

/// A tick with no more than this many visits and events since the last shows the machine, and not
/// the load. The cheapest of so many such ticks decides.
const LIGHT: usize = 4;
const SAMPLES: u32 = 8;

#[derive(Default)]
pub(crate) struct TickPeriod {
    /// The progress thread's processor time at the last tick, and the least seen between two.
    used: Option<Duration>,
    cheapest: Option<Duration>,
    samples: u32,
}

impl TickPeriod {
    pub(crate) fn get(&self) -> Duration {
        let cost = self.cheapest.filter(|_| self.samples >= SAMPLES).unwrap_or_default();
        (cost * SHARE).clamp(TICK, STRETCH * TICK)
    }

    /// Once one tick has been cheap, `cpu_time` is not asked again.
    pub(crate) fn on_tick(&mut self, visits: usize, cpu_time: impl FnOnce() -> Duration) {
        if self.cheapest.is_none_or(|cheapest| cheapest * SHARE > TICK) {
            let used = cpu_time();
            if let Some(before) = self.used.replace(used).filter(|_| visits <= LIGHT) {
                let cost = used.saturating_sub(before);
                self.cheapest = Some(self.cheapest.map_or(cost, |cheapest| cheapest.min(cost)));
                self.samples = self.samples.saturating_add(1);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_machine_whose_every_tick_is_dear_ticks_less_often() {
        let (mut period, mut used) = (TickPeriod::default(), Duration::ZERO);
        let mut after = |ticks, visits, micros| {
            for _ in 0..ticks {
                used += Duration::from_micros(micros);
                period.on_tick(visits, || used);
            }
            period.get().as_micros()
        };
        assert_eq!(after(100, 1000, 500), 900, "that is load");
        assert_eq!(after(SAMPLES - 1, 1, 5000), 900);
        assert_eq!(after(1, 1, 5000), 14_400);
        assert_eq!(after(1, 1, 100), 3000);
        assert_eq!(after(1, 1, 10), 900);
        assert_eq!(after(100, 1, 5000), 900);
    }
}
