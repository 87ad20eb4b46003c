//! Shared receive queues. A VI draws a descriptor when a message arrives, and from then on it is an
//! ordinary receive of that VI.

use std::collections::VecDeque;

use rustc_hash::FxHashSet;

use super::handlers::Notify;
use super::object::{Object, Owner, object};
use crate::link::endpoint::SharedReceives;
use crate::os::heap;
use crate::via::handle::Handle;
use crate::via::queue::Posted;
use crate::via::tables::pins::Pins;

/// A handler for `VipxSrqNotify`. It gets the NIC.
pub type LowWaterHandler = Box<dyn FnOnce(Handle) + Send>;

pub(super) struct Srq {
    pub(super) owner: Owner,
    pub(super) pins: Pins,
    pub(super) descriptors: VecDeque<Posted>,
    /// The VIs that have a message waiting, in the order in which they found the queue empty.
    starved: VecDeque<Handle>,
    is_starved: FxHashSet<Handle>,
    /// Each handler goes to `notify` once fewer descriptors than its level are left.
    low_water: Vec<(usize, LowWaterHandler)>,
    pub(super) notify: Notify<LowWaterHandler>,
}

object!(child Srq, "shared receive queue");

impl Srq {
    pub(super) fn new(owner: Owner, pins: Pins) -> Self {
        Self {
            owner,
            pins,
            descriptors: VecDeque::new(),
            starved: VecDeque::new(),
            is_starved: FxHashSet::default(),
            low_water: Vec::new(),
            notify: Notify::default(),
        }
    }

    /// Makes room for another handler, also for when all of them fall due.
    pub(super) fn reserve_handler(&mut self) -> std::io::Result<()> {
        heap::fallibly(|| {
            self.low_water.try_reserve(1)?;
            self.notify.handlers.try_reserve(self.low_water.len() + 1)
        })
    }

    pub(super) fn notify_below(&mut self, level: usize, handler: LowWaterHandler) {
        self.low_water.push((level, handler));
        self.check_level();
    }

    pub(super) fn has_handlers(&self) -> bool {
        !self.low_water.is_empty() || self.notify.is_pending()
    }

    fn check_level(&mut self) {
        let left = self.descriptors.len();
        for (_, handler) in self.low_water.extract_if(.., |(level, _)| left < *level) {
            self.notify.push(handler);
        }
    }

    /// The next starved VI, if there is a descriptor for it.
    pub(super) fn next_to_serve(&mut self) -> Option<Handle> {
        if self.descriptors.is_empty() {
            return None;
        }
        let vi = self.starved.pop_front()?;
        self.is_starved.remove(&vi);
        Some(vi)
    }
}

/// One VI's access to the queue.
pub(super) struct SrqBinding {
    pub(super) srq: Handle,
    pub(super) vi: Handle,
}

impl SharedReceives for SrqBinding {
    fn take(&mut self) -> Option<Posted> {
        let mut srq = Srq::find(self.srq)?;
        let posted = srq.descriptors.pop_front();
        if posted.is_none() && srq.is_starved.insert(self.vi) {
            srq.starved.push_back(self.vi);
        }
        srq.check_level();
        posted
    }
}
