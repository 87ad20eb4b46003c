//! A completion queue: its entries, and the VIs that are worth polling for more.

use std::collections::VecDeque;
use std::sync::Arc;

use super::nic::{Counted, Nic, Object, Owner, object, too_many};
use super::worker::Worker;
use crate::os::readiness::Readiness;
use crate::via::attributes::WorkQueue;
use crate::via::error::{Error, Result};
use crate::via::handle::Handle;
use crate::via::limits::{MAX_CQ_ENTRIES, MAX_CQS};

/// A handler for `VipCQNotify`. It gets the NIC, the VI and the queue.
pub type CqHandler = Box<dyn FnOnce(Handle, Handle, WorkQueue) + Send>;

pub(super) struct Cq {
    pub(super) owner: Owner,
    /// Entries of destroyed VIs are skipped when they are met, so that a destroy need not search.
    pub(super) entries: VecDeque<(Handle, WorkQueue)>,
    /// How many entries there have ever been.
    pub(super) total: u64,
    /// The VIs that a poll visits, each with `total` at its last visit. The others are armed.
    pub(super) active: Vec<(Handle, u64)>,
    pub(super) next_visit: usize,
    pub(super) empty_polls: u32,
    /// How many of its VIs are connected.
    pub(super) connected: usize,
    pub(super) readiness: Readiness,
    pub(super) handlers: VecDeque<CqHandler>,
    pub(super) worker: Option<Arc<Worker>>,
}

object!(Cq, "completion queue");

impl Cq {
    #[inline]
    pub(super) fn push(
        &mut self,
        vi: Handle,
        queue: WorkQueue,
        count: usize,
        is_live: impl Fn(Handle) -> bool,
    ) {
        if self.entries.len() + count > self.entries.capacity() {
            self.entries.retain(|&(vi, _)| is_live(vi));
            self.entries.reserve(self.entries.len() + count);
        }
        self.entries.extend(std::iter::repeat_n((vi, queue), count));
        self.total += count as u64;
    }

    pub(super) fn activate(&mut self, vi: Handle, is_live: impl Fn(Handle) -> bool) {
        if self.active.len() == self.active.capacity() {
            self.active.retain(|&(vi, _)| is_live(vi));
            self.active.reserve(self.active.len() + 1);
        }
        self.active.push((vi, self.total));
    }

    pub(super) fn deactivate(&mut self, vi: Handle) {
        // It was visited a moment ago, so it is usually just before the next one.
        let near = self
            .next_visit
            .checked_sub(1)
            .filter(|&index| self.active.get(index).is_some_and(|entry| entry.0 == vi));
        if let Some(index) = near.or_else(|| self.active.iter().position(|entry| entry.0 == vi)) {
            self.active.swap_remove(index);
            self.next_visit = index;
        }
    }
}

fn reserve(entries: &mut VecDeque<(Handle, WorkQueue)>, size: usize) -> Result<()> {
    match size {
        0 => Err(Error::parameter("a completion queue needs room for at least one entry")),
        1..=MAX_CQ_ENTRIES => {
            entries.shrink_to(size);
            entries
                .try_reserve(size.saturating_sub(entries.len()))
                .map_err(|_| Error::resource("there is no memory for the entries"))
        }
        _ => Err(Error::resource(format!(
            "a completion queue has at most {MAX_CQ_ENTRIES} entries, not {size}"
        ))
        .logged()),
    }
}

/// `VipCreateCQ`.
pub fn create_cq(nic: Handle, size: usize) -> Result<Handle> {
    let nic = Nic::find(nic)?;
    let mut entries = VecDeque::new();
    reserve(&mut entries, size)?;
    let mut tables = nic.tables()?;
    if tables.cqs.len() == MAX_CQS {
        return Err(too_many("completion queues", MAX_CQS));
    }
    let handle = Cq::register(&nic, tables.cqs.vacant_key(), |_, owner| Cq {
        owner,
        entries,
        total: 0,
        active: Vec::new(),
        next_visit: 0,
        empty_polls: 0,
        connected: 0,
        readiness: Readiness::default(),
        handlers: VecDeque::new(),
        worker: None,
    })?;
    tables.cqs.insert(Counted { handle, users: 0, ptag: None });
    Ok(handle)
}

/// `VipResizeCQ`. No entry is lost, whatever the size.
pub fn resize_cq(cq: Handle, size: usize) -> Result<()> {
    reserve(&mut Cq::lock(cq)?.entries, size)
}
