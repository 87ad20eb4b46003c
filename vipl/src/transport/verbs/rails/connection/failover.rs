//! Finding out that a rail has stalled or failed, and giving it up.

use std::time::{Duration, Instant};

use super::Rails;
use crate::os::park::Deadline;
use crate::transport::pipe::Failure;
use crate::transport::verbs::rails::active::{Active, Health};
use crate::transport::verbs::rails::seam::{Rail, RailIo};
use crate::transport::verbs::rails::slot::{Slot, SlotState};

/// How often the rails are checked while there is work, and while there is none.
const CHECK_BUSY: Duration = Duration::from_millis(100);
const CHECK_IDLE: Duration = Duration::from_secs(1);

/// How long a connection may have no rail that works, as one may just have come back. With the
/// time to find a stall, it is about what TCP allows.
const WITHOUT_RAILS: Duration = Duration::from_secs(8);

impl<D: RailIo> Rails<D> {
    /// Says when it is next needed. The connection `is_busy` if more than the stream is under way.
    pub(crate) fn check(&mut self, now: Instant, is_busy: bool) -> Deadline {
        if let Some(since) = self.without_rails_since
            && now >= since + WITHOUT_RAILS
            && self.slots.iter().all(|slot| slot.health().is_none())
        {
            self.fail(self.last_failure);
        }
        let is_busy = is_busy
            || self.without_rails_since.is_some()
            || self.outbound.unsent().0 != 0
            || self.slots.iter().filter_map(Slot::working).any(Active::has_data_in_flight);
        let period = if is_busy { CHECK_BUSY } else { CHECK_IDLE };
        if self.checked_at.is_none_or(|at| now >= at + period) {
            self.poll();
            (self.checked_at, self.has_changed) = (Some(now), true);
            let rates =
                self.slots.iter().filter_map(|slot| Some(slot.working()?.stream_rate.get()));
            let best = rates.fold(0.0, f64::max);
            for index in 0..self.slots.len() {
                let active = self.slots[index].active();
                let Some(active) = active.filter(|_| self.failure.is_none()) else { continue };
                if is_busy && active.health == Health::Working && !active.has_data_in_flight() {
                    active.stream_rate.on_passed_over(best);
                }
                if active.is_overdue(now) {
                    self.stall(index);
                }
            }
            self.transmit();
        }
        self.checked_at.map(|at| at + period).filter(|_| self.failure.is_none())
    }

    /// Stops a rail, and takes in all that its device has acknowledged.
    pub(super) fn drain(&mut self, index: usize) {
        if let Some(active) = self.slots[index].active() {
            active.rail.stop();
            active.rail.poll(true);
            active.on_polled(|| self.io.now());
            if self.receive(index, usize::MAX).is_err() {
                self.failure = Some(Failure::Malformed);
            }
        }
    }

    pub(super) fn stall(&mut self, index: usize) {
        if let Some(active) = self.slots[index].active()
            && active.health == Health::Working
        {
            active.stall();
            self.send_again();
        }
    }

    fn send_again(&mut self) {
        self.outbound.rewind();
        self.inbound.report_again();
        self.publish();
    }

    /// Ends whatever is in a slot. If no rail takes over, the connection will have that failure.
    pub(super) fn retire(&mut self, index: usize, failure: Failure, why: &str) {
        // Any status left in the rail's input is stale, so the highest version keeps it out.
        let version = std::mem::replace(&mut self.peer_version, u64::MAX);
        self.drain(index);
        self.peer_version = version;
        let state = std::mem::replace(&mut self.slots[index].state, SlotState::Down);
        self.has_changed = true;
        let SlotState::Up(Active { health, .. }) = state else { return self.publish() };
        self.last_failure = failure;
        if let Some(source) = &self.slots[index].source
            && health != Health::Unconfirmed
            && self.slots.iter().any(|slot| slot.health().is_some())
        {
            self.io.on_failover(source, why);
        }
        self.send_again();
    }
}
