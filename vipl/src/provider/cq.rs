//! A completion queue: its entries, and the VIs that are worth polling for more.

use std::collections::VecDeque;
use std::time::Instant;

use super::handlers::Notify;
use super::mailbox::Task;
use super::object::{Owner, object};
use super::policy::arming::{Action, Arming};
use super::policy::cq_activity::VisitCost;
use crate::os::heap;
use crate::os::readiness::Readiness;
use crate::via::attributes::WorkQueue;
use crate::via::error::{Error, Result};
use crate::via::handle::Handle;
use crate::via::limits::MAX_CQ_ENTRIES;

/// A handler for `VipCQNotify`. It gets the NIC, the VI and the queue.
pub type CqHandler = Box<dyn FnOnce(Handle, Handle, WorkQueue) + Send>;

pub(crate) type Entry = (Handle, WorkQueue);

/// Destroying a VI does not search these lists. Its items are dropped when a poll meets them, or
/// before a list grows, so several methods take `is_live`, which says whether a VI still exists.
pub(crate) struct Cq {
    pub(crate) owner: Owner,
    entries: VecDeque<Entry>,
    /// How many entries of each work queue found no memory in `entries`. It has room for every
    /// work queue that is bound to the CQ, so no entry is ever lost.
    overflow: Vec<(Entry, usize)>,
    /// How many entries there have ever been.
    total: u64,
    /// The VIs that a poll visits, each with `total` at its last visit. The others are armed.
    active: Vec<(Handle, u64)>,
    next_visit: usize,
    /// While it is polled busily, the progress thread watches it instead of the VIs that it has disarmed.
    pub(crate) arming: Arming,
    pub(crate) empty_polls: u32,
    /// How many of its VIs are connected.
    pub(crate) connected: usize,
    pub(crate) readiness: Readiness,
    pub(crate) notify: Notify<CqHandler>,
}

object!(child Cq, "completion queue");

/// Makes room for that many entries, and loses none.
pub(crate) fn reserve(entries: &mut VecDeque<Entry>, size: usize) -> Result<()> {
    match size {
        0 => Err(Error::parameter("a completion queue needs room for at least one entry")),
        1..=MAX_CQ_ENTRIES => {
            entries.shrink_to(size);
            let more = size.saturating_sub(entries.len());
            heap::fallibly(|| entries.try_reserve(more)).map_err(Error::memory)
        }
        _ => {
            let why =
                format!("a completion queue has at most {MAX_CQ_ENTRIES} entries, not {size}");
            Err(Error::resource(why).logged())
        }
    }
}

impl Cq {
    pub(crate) fn new(owner: Owner, entries: VecDeque<Entry>) -> Self {
        Self {
            owner,
            entries,
            overflow: Vec::new(),
            total: 0,
            active: Vec::new(),
            next_visit: 0,
            arming: Arming::default(),
            empty_polls: 0,
            connected: 0,
            readiness: Readiness::default(),
            notify: Notify::default(),
        }
    }

    /// Makes sure that it can serve that many work queues however short memory becomes.
    pub(crate) fn reserve_queues(&mut self, queues: usize) -> Result<()> {
        let more = queues.saturating_sub(self.overflow.len());
        heap::fallibly(|| self.overflow.try_reserve(more)).map_err(Error::memory)
    }

    pub(crate) fn resize(&mut self, size: usize) -> Result<()> {
        reserve(&mut self.entries, size)
    }

    #[inline]
    pub(crate) fn push(&mut self, entry: Entry, count: usize, is_live: impl Fn(Handle) -> bool) {
        self.total += count as u64;
        if self.entries.len() + count <= self.entries.capacity() || self.grow(count, &is_live) {
            self.entries.extend(std::iter::repeat_n(entry, count));
        } else {
            self.push_overflow(entry, count, is_live);
        }
    }

    /// False if memory is short, or was when the entries that are still in `overflow` came.
    #[cold]
    fn grow(&mut self, count: usize, is_live: impl Fn(Handle) -> bool) -> bool {
        if !self.overflow.is_empty() {
            return false;
        }
        self.entries.retain(|&(vi, _)| is_live(vi));
        heap::fallibly(|| self.entries.try_reserve(self.entries.len() + count)).is_ok()
    }

    #[cold]
    fn push_overflow(&mut self, entry: Entry, count: usize, is_live: impl Fn(Handle) -> bool) {
        self.overflow.retain(|&((vi, _), _)| is_live(vi));
        match self.overflow.iter_mut().find(|(known, _)| *known == entry) {
            Some((_, waiting)) => *waiting += count,
            None => self.overflow.push((entry, count)),
        }
    }

    #[inline]
    pub(crate) fn pop(&mut self, is_live: impl Fn(Handle) -> bool) -> Option<Entry> {
        loop {
            let entry = self.entries.pop_front().or_else(|| self.pop_overflow())?;
            if is_live(entry.0) {
                self.empty_polls = 0;
                return Some(entry);
            }
        }
    }

    #[inline]
    fn pop_overflow(&mut self) -> Option<Entry> {
        let (entry, count) = self.overflow.pop()?;
        if count > 1 {
            self.overflow.push((entry, count - 1));
        }
        Some(entry)
    }

    /// Counts an entry that goes straight to the caller whose poll found it.
    #[inline]
    pub(crate) fn bypass(&mut self) {
        (self.total, self.empty_polls) = (self.total + 1, 0);
    }

    #[inline]
    pub(crate) fn active_len(&self) -> usize {
        self.active.len()
    }

    pub(crate) fn active(&self) -> impl Iterator<Item = Handle> {
        self.active.iter().map(|&(vi, _)| vi)
    }

    /// Counts a visit that does not arm, and says whether the CQ is busy enough to disarm its VI.
    #[inline]
    pub(crate) fn count_visit(&mut self, handle: Handle) -> bool {
        if self.arming.on_poll(false, Instant::now) != Action::None {
            self.watch(handle);
        }
        !self.arming.is_armed()
    }

    #[inline]
    pub(crate) fn watch(&mut self, handle: Handle) {
        if self.arming.watch() {
            self.owner.context.device.mailbox.send(Task::WatchCq(handle));
        }
    }

    /// The next VI to visit, and what that costs if it is fruitless.
    #[inline]
    pub(crate) fn next_visit(&mut self, arms: bool) -> Option<(Handle, VisitCost)> {
        let len = self.active.len();
        let index = if self.next_visit < len { self.next_visit } else { 0 };
        let (vi, seen) = self.active.get_mut(index)?;
        self.next_visit = index + 1;
        Some((*vi, VisitCost::new(self.total - std::mem::replace(seen, self.total), len, arms)))
    }

    pub(crate) fn activate(&mut self, vi: Handle, is_live: impl Fn(Handle) -> bool) {
        if self.active.len() == self.active.capacity() {
            self.active.retain(|&(vi, _)| is_live(vi));
            self.active.reserve(self.active.len() + 1);
        }
        self.active.push((vi, self.total));
    }

    pub(crate) fn deactivate(&mut self, vi: Handle) {
        // It was visited a moment ago, so it is usually just before the next one.
        let last = self.next_visit.wrapping_sub(1);
        let index = match self.active.get(last) {
            Some(entry) if entry.0 == vi => Some(last),
            _ => self.active.iter().position(|entry| entry.0 == vi),
        };
        if let Some(index) = index {
            self.active.swap_remove(index);
            self.next_visit = index;
        }
    }
}
