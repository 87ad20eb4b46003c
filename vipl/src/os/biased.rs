//! A mutex that costs a thread which uses it alone no atomic operation. Those are most of the time
//! that a short message takes.
//!
//! After a long run of locks, a thread is given the bias. It then enters by raising its own flag and
//! checking that it still has the bias. Any other thread takes the mutex, withdraws the bias, and
//! waits for that flag to fall. With a fence between the two steps on each side, at least one sees
//! the other, and the rare side pays for both fences.

use std::cell::UnsafeCell;
use std::ops::{Deref, DerefMut};
use std::ptr;

use crossbeam::utils::CachePadded;

use crate::os::fence::{self, STREAK};
use crate::os::sync::Ordering::{Acquire, Relaxed, Release};
use crate::os::sync::{self, AtomicBool, AtomicPtr, Lock, back_off, thread_id};

/// A lock keeps a `BiasOwner` for each thread that has had its bias. Further threads never get it.
const MAX_OWNERS: usize = 16;

/// A thread may look at one long after the bias has gone, so none is freed or passed on.
struct BiasOwner {
    thread: usize,
    is_inside: AtomicBool,
}

#[derive(Default)]
struct History {
    /// Who took the mutex last, and how many times in a row.
    thread: usize,
    streak: u32,
    owners: Vec<&'static BiasOwner>,
    /// Its bias has been withdrawn, but it may still be inside.
    leaving: Option<&'static BiasOwner>,
}

pub(crate) struct BiasedLock<T> {
    /// Changes only under the mutex.
    bias: AtomicPtr<BiasOwner>,
    mutex: Lock<History>,
    value: UnsafeCell<T>,
}

// SAFETY: only a guard reaches the value, and there is at most one.
unsafe impl<T: Send> Sync for BiasedLock<T> {}

pub(crate) struct Guard<'a, T> {
    value: &'a UnsafeCell<T>,
    entry: Entry<'a>,
}

enum Entry<'a> {
    Bias(&'static BiasOwner),
    Mutex { _guard: sync::Guard<'a, History> },
}

impl<T> BiasedLock<T> {
    pub(crate) fn new(value: T) -> Self {
        let (bias, mutex) = (AtomicPtr::new(ptr::null_mut()), Lock::new(History::default()));
        Self { bias, mutex, value: UnsafeCell::new(value) }
    }

    #[inline(always)]
    fn bias_owner(&self) -> Option<&'static BiasOwner> {
        // SAFETY: the pointer is null, or an owner that was leaked.
        unsafe { self.bias.load(Acquire).as_ref() }
    }

    /// Locks, if this thread has the bias.
    #[inline(always)]
    pub(crate) fn enter(&self) -> Option<Guard<'_, T>> {
        // A signal handler that finds its own thread inside must wait, as on any mutex.
        let owner = self.bias_owner()?;
        if owner.thread != thread_id() || owner.is_inside.load(Acquire) {
            return None;
        }
        owner.is_inside.store(true, Relaxed);
        fence::light();
        let guard = Guard { value: &self.value, entry: Entry::Bias(owner) };
        ptr::eq(self.bias.load(Relaxed), owner).then_some(guard)
    }

    #[inline(always)]
    pub(crate) fn lock(&self) -> Guard<'_, T> {
        self.enter()
            .unwrap_or_else(|| Guard { value: &self.value, entry: self.lock_mutex(thread_id()) })
    }

    #[inline(never)]
    fn lock_mutex(&self, thread: usize) -> Entry<'_> {
        let mut history = self.mutex.lock();
        let mut tries = 0;
        while !self.is_vacant(&mut history) {
            back_off(&mut tries);
        }
        let before = if history.thread == thread { history.streak } else { 0 };
        (history.thread, history.streak) = (thread, (before + 1) % STREAK);
        let Some(owner) = (history.streak == 0).then(|| history.owner()).flatten() else {
            return Entry::Mutex { _guard: history };
        };
        owner.is_inside.store(true, Relaxed);
        self.bias.store(ptr::from_ref(owner).cast_mut(), Release);
        Entry::Bias(owner)
    }

    /// For a brief look now and then, at this lock and others, `crowd` in all. A thread that loses
    /// its bias to this soon has it back: the fewer fences a round of looks can cost, the sooner.
    pub(crate) fn try_lock(&self, crowd: usize) -> Option<Guard<'_, T>> {
        let mut history = self.mutex.try_lock()?;
        if let Some(owner) = self.bias_owner() {
            if owner.is_inside.load(Relaxed) {
                return None;
            }
            history.streak = STREAK - STREAK.div_ceil(1024 / crowd.clamp(1, 64) as u32);
        }
        self.is_vacant(&mut history)
            .then(|| Guard { value: &self.value, entry: Entry::Mutex { _guard: history } })
    }

    /// Withdraws any bias, and says whether nobody is inside.
    #[inline]
    fn is_vacant(&self, history: &mut History) -> bool {
        if let Some(owner) = self.bias_owner() {
            self.bias.store(ptr::null_mut(), Relaxed);
            fence::heavy();
            history.leaving = Some(owner);
        }
        // Pairs with the release in `Guard::drop`.
        history.leaving.take_if(|owner| !owner.is_inside.load(Acquire));
        history.leaving.is_none()
    }
}

impl History {
    #[cold]
    fn owner(&mut self) -> Option<&'static BiasOwner> {
        let known = self.owners.iter().copied().find(|owner| owner.thread == self.thread);
        known.or_else(|| {
            (fence::is_available() && self.owners.len() < MAX_OWNERS).then(|| {
                let owner = BiasOwner { thread: self.thread, is_inside: AtomicBool::new(false) };
                let owner = &**Box::leak(Box::new(CachePadded::new(owner)));
                self.owners.push(owner);
                owner
            })
        })
    }
}

impl<T> Drop for Guard<'_, T> {
    #[inline(always)]
    fn drop(&mut self) {
        if let Entry::Bias(owner) = self.entry {
            owner.is_inside.store(false, Release);
        }
    }
}

impl<T> Deref for Guard<'_, T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        // SAFETY: this is the only guard.
        unsafe { &*self.value.get() }
    }
}

impl<T> DerefMut for Guard<'_, T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: this is the only guard, and the borrow is unique.
        unsafe { &mut *self.value.get() }
    }
}
