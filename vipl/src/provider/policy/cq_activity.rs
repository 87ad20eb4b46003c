//! Which VIs a CQ's polls visit. The others are armed, so cost follows traffic.

use crate::heuristic::Heuristic;

/// A VI stops being visited once its fruitless visits have cost about what it costs to arm it and to
/// be woken for it: this many plain ones.
const IDLENESS_LIMIT: u32 = 1024;

/// Up to this many VIs stay active however long the whole queue is idle. A caller that waits on the
/// CQ sleeps on their sockets itself.
pub(crate) const FEW: usize = 8;

/// A visit to a pipe that is not cheap to poll, such as a socket, costs as much as this many plain ones.
const COSTLY_POLL: u32 = 8;

/// What a fruitless visit adds to a VI's idleness.
#[derive(Clone, Copy)]
pub(crate) struct VisitCost(u32);

impl VisitCost {
    /// `entries` have come from other VIs since the last visit, and `active` VIs are being visited.
    #[inline]
    pub(crate) fn new(entries: u64, active: usize, arms: bool) -> Self {
        Self(match active {
            _ if !Heuristic::QuietVis.is_on() => 0,
            ..=FEW => (entries != 0).into(),
            // The visit arms it anyway, and dropping it spares each later sleep a visit.
            _ if arms => 4 * active as u32,
            _ => 1,
        })
    }

    pub(crate) fn of_costly_poll(self) -> Self {
        Self(self.0 * COSTLY_POLL)
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum CqActivity {
    #[default]
    Quiet,
    Active {
        idleness: u32,
    },
}

impl CqActivity {
    pub(crate) const BUSY: Self = Self::Active { idleness: 0 };

    /// What it is after a fruitless visit.
    #[inline]
    pub(crate) fn after(self, VisitCost(cost): VisitCost) -> Self {
        match self {
            Self::Active { idleness } if cost < IDLENESS_LIMIT - idleness => {
                Self::Active { idleness: idleness + cost }
            }
            _ => Self::Quiet,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn visits_until_quiet(cost: VisitCost) -> Option<usize> {
        let states = std::iter::successors(Some(CqActivity::BUSY), |state| Some(state.after(cost)));
        states.take(1 << 20).position(|state| state == CqActivity::Quiet)
    }

    #[test]
    fn a_few_vis_on_an_idle_queue_stay_active() {
        assert_eq!(visits_until_quiet(VisitCost::new(0, FEW, true)), None);
    }

    #[test]
    fn each_of_a_crowd_is_visited_as_long_as_one_of_a_few() {
        assert_eq!(visits_until_quiet(VisitCost::new(1000, 1000, false)), Some(1024));
    }

    #[test]
    fn a_silent_vi_is_given_up_the_sooner_the_more_it_costs() {
        let beside_a_busy_one = VisitCost::new(1, 2, false);
        assert_eq!(visits_until_quiet(beside_a_busy_one), Some(1024));
        assert_eq!(visits_until_quiet(beside_a_busy_one.of_costly_poll()), Some(128));
        assert_eq!(visits_until_quiet(VisitCost::new(0, 256, true)), Some(1));
    }
}
