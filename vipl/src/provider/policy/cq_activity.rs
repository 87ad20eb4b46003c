//! Which VIs a CQ's polls visit. The others are armed, so cost follows traffic.

/// A VI stops being visited when its idleness reaches this.
const IDLENESS_LIMIT: u32 = 1 << 16;

/// What each entry from another VI adds to a VI's idleness, for up to so many in one visit.
const PER_ENTRY: u64 = 64;
const ENTRIES_COUNTED: u64 = 16;

/// Up to this many VIs stay active however long the whole queue is idle.
const FEW: usize = 8;

/// A visit that arms, or that makes a system call, costs as much as this many plain ones.
const ARMING_WEIGHT: usize = 256;
const BATCHED_WEIGHT: u32 = 8;

/// What a fruitless visit adds to a VI's idleness.
#[derive(Clone, Copy)]
pub(crate) struct VisitCost(u32);

impl VisitCost {
    /// `entries` have come from other VIs since the last visit, and `active` VIs are being visited.
    #[inline]
    pub(crate) fn new(entries: u64, active: usize, arms: bool) -> Self {
        let crowd = match active {
            ..=FEW => 0,
            _ if arms => active * ARMING_WEIGHT,
            _ => active,
        };
        Self((entries.min(ENTRIES_COUNTED) * PER_ENTRY) as u32 + crowd as u32)
    }

    pub(crate) fn batched(self) -> Self {
        Self(self.0.saturating_mul(BATCHED_WEIGHT))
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
    fn a_silent_vi_is_given_up_the_sooner_the_more_it_costs() {
        let beside_a_busy_one = VisitCost::new(1, 2, false);
        assert_eq!(visits_until_quiet(beside_a_busy_one), Some(1024));
        assert_eq!(visits_until_quiet(beside_a_busy_one.batched()), Some(128));
        assert_eq!(visits_until_quiet(VisitCost::new(0, 256, true)), Some(1));
    }
}
