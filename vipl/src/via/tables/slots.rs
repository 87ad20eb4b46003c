//! Finds an object by its handle without any shared lock.
//!
//! Slots are never moved or freed, so a lookup is safe whatever another thread destroys. A slot's
//! lock is the lock of its object, and the handle is checked under it.

use std::ops::{Deref, DerefMut};
use std::sync::OnceLock;
use std::time::Duration;

use crossbeam::utils::CachePadded;

use crate::os::biased::{BiasedLock, Guard};
use crate::os::sync::{AtomicU64, Lock, Ordering};
use crate::via::handle::{Handle, SLOTS};

const CHUNK: usize = 1 << 10;
const CHUNKS: usize = SLOTS / CHUNK;

struct Slot<T> {
    /// Changes only under the lock. 0 while the slot is free.
    handle: AtomicU64,
    /// 1 while there is a note for whoever holds the lock. See `lock_or_leave_note`.
    note: AtomicU64,
    object: BiasedLock<Option<Box<T>>>,
}

type Chunk<T> = Box<[CachePadded<Slot<T>>; CHUNK]>;

pub(crate) struct Slots<T> {
    /// Chunk 0, which is all that most processes need. Keeping it apart saves a load in each lookup.
    first: Chunk<T>,
    chunks: Box<[OnceLock<Chunk<T>>; CHUNKS]>,
    indices: Lock<slab::Slab<()>>,
}

/// The array is never on the stack, which may be small.
fn on_heap<T, const N: usize>(make: impl FnMut() -> T) -> Box<[T; N]> {
    let items: Box<[T]> = std::iter::repeat_with(make).take(N).collect();
    items.try_into().ok().expect("there are that many")
}

fn free<T>() -> CachePadded<Slot<T>> {
    CachePadded::new(Slot {
        handle: AtomicU64::new(0),
        note: AtomicU64::new(0),
        object: BiasedLock::new(None),
    })
}

impl<T> Default for Slots<T> {
    fn default() -> Self {
        Self {
            first: on_heap(free),
            chunks: on_heap(OnceLock::new),
            indices: Lock::new(slab::Slab::new()),
        }
    }
}

impl<T> Slots<T> {
    /// What `default` allocates.
    pub(crate) const FIRST_BYTES: usize =
        CHUNK * size_of::<CachePadded<Slot<T>>>() + CHUNKS * size_of::<OnceLock<Chunk<T>>>();

    /// At most how many bytes the next `insert` adds to the tables.
    pub(crate) fn growth(&self) -> usize {
        match self.indices.lock().len() {
            len @ 1.. if len % CHUNK == 0 => Self::FIRST_BYTES + 2 * len * size_of::<[usize; 2]>(),
            _ => 0,
        }
    }

    /// Stores the object that `make` builds around its new handle, unless every slot is taken.
    pub(crate) fn insert(&self, make: impl FnOnce(Handle) -> T) -> Option<Handle> {
        let mut indices = self.indices.lock();
        if indices.len() == SLOTS {
            return None;
        }
        let index = indices.insert(());
        let slot = self.first.get(index).unwrap_or_else(|| {
            &self.chunks[index / CHUNK].get_or_init(|| on_heap(free))[index % CHUNK]
        });
        drop(indices);
        let handle = Handle::issue(index);
        let made = Box::new(make(handle));
        let mut object = slot.object.lock();
        *object = Some(made);
        slot.handle.store(handle.0, Ordering::Relaxed);
        Some(handle)
    }

    #[inline(always)]
    fn slot(&self, handle: Handle) -> Option<&Slot<T>> {
        let index = handle.index();
        let chunk = if index < CHUNK { &self.first } else { self.chunks[index / CHUNK].get()? };
        Some(&chunk[index % CHUNK])
    }

    #[inline(always)]
    pub(crate) fn lock(&self, handle: Handle) -> Option<Locked<'_, T>> {
        let slot = self.slot(handle)?;
        Locked::checked(slot, slot.object.lock(), handle)
    }

    /// Like `lock`, but gives `None` too unless this thread has the lock's bias.
    #[inline(always)]
    pub(crate) fn enter(&self, handle: Handle) -> Option<Locked<'_, T>> {
        let slot = self.slot(handle)?;
        Locked::checked(slot, slot.object.enter()?, handle)
    }

    /// Like `lock`, but gives `None` too if the object stays busy for that long.
    pub(crate) fn lock_within(&self, handle: Handle, patience: Duration) -> Option<Locked<'_, T>> {
        let slot = self.slot(handle)?;
        Locked::checked(slot, slot.object.lock_within(patience)?, handle)
    }

    /// Like `lock`, but gives `None` too if the object is busy.
    pub(crate) fn try_lock(&self, handle: Handle) -> Option<Locked<'_, T>> {
        let slot = self.slot(handle)?;
        Locked::checked(slot, slot.object.try_lock()?, handle)
    }

    /// Locks if that takes no more than a moment. Otherwise the holder will find a note, unless it has
    /// already looked for one, so the caller must come back later and ask `has_note`.
    pub(crate) fn lock_or_leave_note(&self, handle: Handle) -> Option<Locked<'_, T>> {
        let slot = self.slot(handle).filter(|_| self.is_live(handle))?;
        slot.note.store(1, Ordering::Relaxed);
        for _ in 0..32 {
            if let Some(locked) = self.try_lock(handle) {
                locked.take_note();
                return Some(locked);
            }
            std::hint::spin_loop();
        }
        None
    }

    pub(crate) fn has_note(&self, handle: Handle) -> bool {
        self.slot(handle).is_some_and(|slot| slot.note.load(Ordering::Relaxed) != 0)
    }

    #[inline(always)]
    pub(crate) fn is_live(&self, handle: Handle) -> bool {
        self.slot(handle).is_some_and(|slot| slot.handle.load(Ordering::Relaxed) == handle.0)
    }

    /// Takes the object out. Its handle is dead before the lock is released.
    pub(crate) fn remove(&self, mut locked: Locked<'_, T>) -> Box<T> {
        let handle = Handle(locked.slot.handle.swap(0, Ordering::Relaxed));
        let object = locked.object.take().expect("a locked slot is in use");
        drop(locked);
        self.indices.lock().remove(handle.index());
        object
    }
}

/// A live object, locked.
pub(crate) struct Locked<'a, T> {
    slot: &'a Slot<T>,
    object: Guard<'a, Option<Box<T>>>,
}

impl<'a, T> Locked<'a, T> {
    #[inline(always)]
    fn checked(
        slot: &'a Slot<T>,
        object: Guard<'a, Option<Box<T>>>,
        handle: Handle,
    ) -> Option<Self> {
        let live = slot.handle.load(Ordering::Relaxed) == handle.0 && object.is_some();
        if live { Some(Self { slot, object }) } else { None }
    }

    /// Says whether another thread has left a note.
    #[inline(always)]
    pub(crate) fn take_note(&self) -> bool {
        self.slot.note.load(Ordering::Relaxed) != 0
            && self.slot.note.swap(0, Ordering::Relaxed) != 0
    }
}

impl<T> Deref for Locked<'_, T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        self.object.as_ref().expect("a locked slot is in use")
    }
}

impl<T> DerefMut for Locked<'_, T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut T {
        self.object.as_mut().expect("a locked slot is in use")
    }
}
