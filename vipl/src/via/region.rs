//! Finds a memory region by its 32-bit handle without any shared lock.
//!
//! A handle is a level in its top three bits and a counter below. The counter, modulo the level's
//! size, is the slot. A level is kept half empty, so a value returns only after 2^28 others, while
//! a process with few regions uses only the small first level.
//!
//! Each process starts counting at a random place. Otherwise a restarted server would issue the
//! handles of its earlier process again, and a client's stale handle would reach its new memory.

use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::SystemTime;

use slab::Slab;

use super::attributes::{Access, MemAttributes};
use super::error::{Error, Result};
use super::handle::Handle;
use crate::os::fork::{Fd, PerProcess};
use crate::os::span::Span;
use crate::os::sync::Lock;
use crate::os::{heap, random};

/// The name of a memory region. It is never 0 or all ones.
pub type MemHandle = u32;

const LEVELS: usize = 8;
const COUNTER_BITS: u32 = 29;

/// What is known about the pages behind a region.
#[derive(Clone, Debug)]
pub(crate) enum Backing {
    /// The program's own, which it may unmap or replace under a live registration.
    Unknown,
    /// They stay until the region is deregistered.
    Stable,
    /// Stable, and the whole of a memory file that a peer on this host can map.
    File(Arc<Fd>),
}

#[derive(Debug)]
pub(crate) struct Region {
    pub(crate) nic: Handle,
    /// Its place in that NIC's table.
    pub(crate) key: usize,
    pub(crate) span: Span,
    pub(crate) attributes: MemAttributes,
    pub(crate) backing: Backing,
    /// Whether its NIC handle has more than one protection tag.
    pub(crate) nic_has_several_tags: Arc<AtomicBool>,
    /// Set when deregistration starts. No new pin is given.
    pub(crate) retired: bool,
    /// The VIs that hold a pin. Only a VI itself removes its entry, under its own lock.
    pub(crate) pinned_by: Slab<Handle>,
}

impl Region {
    /// What the region allows the peers of a VI with that tag. `None` if the VI itself may not use it.
    pub(crate) fn access_for(&self, nic: Handle, vi_ptag: Handle) -> Option<Access> {
        let MemAttributes { ptag, access } = self.attributes;
        if self.retired || self.nic != nic {
            None
        } else if vi_ptag == ptag {
            Some(access)
        } else if vi_ptag.is_null() {
            // ARMCI has untagged VIs and one tag for its memory. A program with several tags means
            // to keep peers apart.
            let is_only_tag = !self.nic_has_several_tags.load(Ordering::SeqCst);
            Some(if is_only_tag { access } else { Access::NONE })
        } else if ptag.is_null() {
            // Old programs send from untagged memory on tagged VIs. That gives the peer no rights.
            Some(Access::NONE)
        } else {
            None
        }
    }
}

type Slot = Lock<Option<(MemHandle, Box<Region>)>>;

struct Table {
    levels: [OnceLock<Box<[Slot]>>; LEVELS],
    used: Lock<[usize; LEVELS]>,
}

impl Default for Table {
    /// This runs once in each process, also in a forked child, whose siblings inherit the same
    /// counters. The jump is below half the range, so a child stays clear of its parent's handles.
    fn default() -> Self {
        let clock = || SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().subsec_nanos();
        let jump =
            random().map_or_else(|_| clock(), u32::from_ne_bytes) % (1 << (COUNTER_BITS - 1));
        for counter in &COUNTERS {
            counter.fetch_add(jump, Ordering::Relaxed);
        }
        Self { levels: Default::default(), used: Lock::default() }
    }
}

static TABLE: PerProcess<Table> = PerProcess::new();

/// These survive a fork, so that a child does not issue its parent's handles again.
static COUNTERS: [AtomicU32; LEVELS] = [const { AtomicU32::new(1) }; LEVELS];

fn level_size(level: usize) -> usize {
    1 << (10 + 2 * level)
}

fn level_of(handle: MemHandle) -> usize {
    (handle >> COUNTER_BITS) as usize
}

fn slot(handle: MemHandle) -> Option<&'static Slot> {
    let slots = TABLE.started()?.levels[level_of(handle)].get()?;
    Some(&slots[handle as usize & (slots.len() - 1)])
}

pub(crate) fn insert(region: Region) -> Result<MemHandle> {
    heap::check().map_err(Error::memory)?;
    let table = TABLE.get();
    let mut used = table.used.lock();
    let level = (0..LEVELS).find(|&level| used[level] < level_size(level) / 2);
    let level =
        level.ok_or_else(|| Error::resource("the process has no room for another region"))?;
    if table.levels[level].get().is_none() {
        let mut slots = heap::with_capacity(level_size(level)).map_err(Error::memory)?;
        slots.resize_with(level_size(level), || Lock::new(None));
        table.levels[level].get_or_init(|| slots.into());
    }
    used[level] += 1;
    drop(used);
    loop {
        let counter = COUNTERS[level].fetch_add(1, Ordering::Relaxed) % (1 << COUNTER_BITS);
        let handle = (level as u32) << COUNTER_BITS | counter;
        let mut slot = slot(handle).expect("the level exists").lock();
        if slot.is_none() && handle != 0 && handle != MemHandle::MAX {
            *slot = Some((handle, Box::new(region)));
            return Ok(handle);
        }
    }
}

/// Runs `work` on a region, retired or not, under the region's own lock.
pub(crate) fn with<T>(handle: MemHandle, work: impl FnOnce(&mut Region) -> T) -> Option<T> {
    match &mut *slot(handle)?.lock() {
        Some((found, region)) if *found == handle => Some(work(region)),
        _ => None,
    }
}

pub(crate) fn remove(handle: MemHandle) {
    let Some(slot) = slot(handle) else { return };
    if slot.lock().take_if(|(found, _)| *found == handle).is_some() {
        TABLE.get().used.lock()[level_of(handle)] -= 1;
    }
}
