//! Who hears that a VI's descriptors have finished, or that its state has changed.

use std::task::Waker;

use crate::os::park::{PendingWakers, Sleepers};
use crate::os::readiness::Readiness;
use crate::provider::handlers::Notify;
use crate::provider::policy::cq_activity::CqActivity;
use crate::via::attributes::WorkQueue;
use crate::via::descriptor::DescriptorAddress;
use crate::via::handle::Handle;
use crate::via::status::Status;

/// A handler for `VipSendNotify` or `VipRecvNotify`. It gets the NIC and the descriptor.
pub type ViHandler = Box<dyn FnOnce(Handle, DescriptorAddress, Status) + Send>;

/// A work queue's CQ, or else its own waiters.
#[derive(Default)]
pub(crate) struct QueueBinding {
    pub(crate) cq: Handle,
    activity: CqActivity,
    pub(crate) readiness: Readiness,
    pub(crate) notify: Notify<ViHandler>,
}

impl QueueBinding {
    /// Whether nobody but a caller of Done is to hear of a completion.
    #[inline]
    pub(super) fn is_quiet(&self) -> bool {
        self.cq.is_null() && !self.readiness.has_waiters()
    }
}

/// What the sleepers of the work queues wait for, other than a completion.
#[derive(Clone, Copy, Default)]
pub(super) struct Awaited {
    /// A message that has no receive.
    pub(super) message: bool,
    pub(super) room: Option<Demand>,
}

/// What a stream needs before it accepts a write.
#[derive(Clone, Copy)]
pub(crate) struct Demand {
    /// The length of the message.
    pub(crate) len: usize,
    /// How many bytes of the peer's window must be free.
    pub(crate) credit: usize,
}

#[derive(Default)]
pub(crate) struct Completions {
    pub(super) awaited: Awaited,
    pub(crate) queues: [QueueBinding; 2],
    /// Those who wait for an attempt or a disconnect to end.
    pub(crate) changes: Sleepers,
    /// Called once the VI's lock is released.
    pub(crate) woken: PendingWakers,
}

impl Completions {
    pub(super) fn new(cqs: [Handle; 2]) -> Self {
        let queues = cqs.map(|cq| QueueBinding { cq, ..QueueBinding::default() });
        Self { queues, ..Self::default() }
    }

    #[inline(always)]
    pub(crate) fn of(&mut self, queue: WorkQueue) -> &mut QueueBinding {
        &mut self.queues[queue as usize]
    }

    /// Its CQs, each once.
    pub(super) fn cqs(&self) -> impl Iterator<Item = Handle> + use<> {
        let (send, recv) = (self.queues[0].cq, self.queues[1].cq);
        [send, if recv == send { Handle::NULL } else { recv }]
            .into_iter()
            .filter(|cq| !cq.is_null())
    }

    /// Whether that CQ's polls visit the VI. If both queues have that CQ, the send queue's field is used.
    #[inline(always)]
    pub(super) fn activity(&mut self, cq: Handle) -> &mut CqActivity {
        &mut self.queues[usize::from(self.queues[0].cq != cq)].activity
    }

    /// Tells those who wait on a work queue itself that it has new completions.
    #[inline]
    pub(super) fn raise(&mut self, queue: WorkQueue, items: usize) {
        self.queues[queue as usize].readiness.raise_for(items, &mut self.woken);
    }

    /// Whether anyone but a caller that polls waits on one of the work queues themselves.
    #[inline]
    pub(super) fn has_waiters(&self) -> bool {
        self.queues.iter().any(|queue| queue.readiness.has_waiters())
    }

    /// Has those who wait on a work queue look again.
    pub(super) fn nudge(&mut self, queue: WorkQueue) {
        self.queues[queue as usize].readiness.nudge(&mut self.woken);
    }

    pub(crate) fn has_sleeper(&self, waker: &Waker) -> bool {
        self.changes.has(waker)
            || self.queues.iter().any(|queue| queue.readiness.sleepers.has(waker))
    }

    pub(crate) fn forget_sleeper(&mut self, waker: &Waker) {
        self.changes.remove(waker);
        for queue in &mut self.queues {
            queue.readiness.sleepers.remove(waker);
        }
    }

    pub(crate) fn wake_all(&mut self) {
        self.changes.release(&mut self.woken);
        for queue in &mut self.queues {
            queue.readiness.nudge(&mut self.woken);
        }
    }
}
