//! Tells sleepers and event loops that a queue has something in it.

use std::io;
use std::sync::Arc;

use super::event_fd::EventFd;
use super::park::{PendingWakers, Sleepers};

/// Who must hear that a queue is not empty. It is kept under the queue's lock, so that a look at the
/// queue and a change here are one step.
#[derive(Debug, Default)]
pub(crate) struct Readiness {
    pub(crate) sleepers: Sleepers,
    /// The event fd, once one has been asked for, and whether it is readable.
    event: Option<(Arc<EventFd>, bool)>,
}

impl Readiness {
    /// The queue is not empty.
    #[inline]
    pub(crate) fn raise(&mut self, woken: &mut PendingWakers) {
        self.raise_for(usize::MAX, woken);
    }

    /// The queue has that many new items.
    #[inline]
    pub(crate) fn raise_for(&mut self, items: usize, woken: &mut PendingWakers) {
        if self.has_waiters() {
            self.tell_waiters(items, woken);
        }
    }

    #[inline(never)]
    fn tell_waiters(&mut self, items: usize, woken: &mut PendingWakers) {
        self.sleepers.release_for(items, woken);
        if let Some((flag, raised @ false)) = &mut self.event {
            flag.raise();
            *raised = true;
        }
    }

    /// Has sleepers look again, for a reason of their own.
    #[inline]
    pub(crate) fn nudge(&mut self, woken: &mut PendingWakers) {
        self.sleepers.release(woken);
    }

    /// The queue was found empty.
    #[inline]
    pub(crate) fn lower(&mut self) {
        if let Some((flag, raised @ true)) = &mut self.event {
            flag.lower();
            *raised = false;
        }
    }

    #[inline]
    pub(crate) fn has_event(&self) -> bool {
        self.event.is_some()
    }

    #[inline]
    pub(crate) fn has_waiters(&self) -> bool {
        self.has_event() || !self.sleepers.is_empty()
    }

    /// The event fd. A new one starts readable, so that its user looks at the queue first.
    pub(crate) fn event(&mut self) -> io::Result<Arc<EventFd>> {
        if let Some((flag, _)) = &self.event {
            return Ok(flag.clone());
        }
        let flag = Arc::new(EventFd::for_program()?);
        flag.raise();
        Ok(self.event.insert((flag, true)).0.clone())
    }

    pub(crate) fn drop_event(&mut self) {
        self.event = None;
    }
}
