//! What a rail really carries, and the shares that follow from it.
//!
//! A rail that is given too little finishes early, and so is given more the next time. The shares
//! settle where all finish together.

use std::time::Duration;

/// A part shorter than this costs more than it carries.
const SHORTEST_PART: usize = 4 << 10;

/// Bytes a second.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Rate {
    estimate: f64,
    is_measured: bool,
}

impl Rate {
    pub(super) fn guess(estimate: f64) -> Self {
        Self { estimate: estimate.max(1.0), is_measured: false }
    }

    pub(super) fn get(self) -> f64 {
        self.estimate
    }

    pub(super) fn is_measured(self) -> bool {
        self.is_measured
    }

    pub(crate) fn measure(&mut self, bytes: usize, time: Duration) {
        let sample = bytes as f64 / time.as_secs_f64().max(1e-9);
        // The geometric mean, so that one late look does not count for more than one early one.
        self.estimate = if self.is_measured { (self.estimate * sample).sqrt() } else { sample };
        self.is_measured = true;
    }

    /// A rail that gets nothing is not measured, and would never be found to have recovered.
    pub(super) fn on_passed_over(&mut self, best: f64) {
        self.estimate = (self.estimate * 1.05).min(best);
    }
}

/// The length of each rail's part of `len` bytes. Parts are whole pages, but for the fastest rail's.
pub(super) fn split(len: usize, rates: &mut [&mut Rate]) -> Vec<usize> {
    let total: f64 = rates.iter().map(|rate| rate.estimate).sum();
    let fastest = (0..rates.len()).max_by(|&a, &b| rates[a].estimate.total_cmp(&rates[b].estimate));
    let Some(fastest) = fastest else { return Vec::new() };
    let best = rates[fastest].estimate;
    let share = |rate: &&mut Rate| (len as f64 * rate.estimate / total) as usize;
    let mut parts: Vec<_> =
        rates.iter().map(|rate| share(rate) / SHORTEST_PART * SHORTEST_PART).collect();
    parts[fastest] += len - parts.iter().sum::<usize>();
    let unused = rates.iter_mut().zip(&parts).filter(|(_, part)| **part == 0);
    for (rate, _) in unused {
        rate.on_passed_over(best);
    }
    parts
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How long the last of `rounds` transfers of 1 MiB takes on rails of those speeds.
    fn settle(rates: &mut [Rate; 2], speeds: [f64; 2], rounds: usize) -> f64 {
        let mut round = || {
            let parts = split(1 << 20, &mut rates.each_mut());
            assert_eq!(parts.iter().sum::<usize>(), 1 << 20);
            let mut longest = 0f64;
            for rail in (0..2).filter(|&rail| parts[rail] != 0) {
                let time = 2e-6 + parts[rail] as f64 / speeds[rail];
                rates[rail].measure(parts[rail], Duration::from_secs_f64(time));
                longest = longest.max(time);
            }
            longest
        };
        (0..rounds).fold(0.0, |_, _| round())
    }

    #[test]
    fn the_shares_follow_the_speeds_and_their_changes() {
        let mut rates = [Rate::guess(1e9); 2];
        for (speeds, rounds) in [([1e9, 4e9], 3), ([4e9, 1e9], 8), ([1e6, 4e9], 8), ([4e9; 2], 200)]
        {
            let ideal = f64::from(1 << 20) / speeds.iter().sum::<f64>();
            let time = settle(&mut rates, speeds, rounds);
            assert!(time < 1.05 * ideal, "{speeds:?}: {time} s, not {ideal}");
        }
    }
}
