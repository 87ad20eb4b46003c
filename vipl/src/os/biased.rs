//! A mutex that needs no atomic operation while only one thread uses it. Atomic operations would
//! otherwise be most of the time that a short message takes.
//!
//! After a long run of locks, a thread is given the bias. It then enters by noting the lock in its
//! own `Caller` and checking that it still has the bias. Any other thread takes the mutex, withdraws
//! the bias, and waits for that note to go. With a fence between the two steps on each side, at
//! least one sees the other, and the rare side pays for both fences.

use std::cell::UnsafeCell;
use std::ops::{Deref, DerefMut};
use std::ptr;
use std::time::{Duration, Instant};

use crate::os::caller::Caller;
use crate::os::fence::{self, STREAK};
use crate::os::sync::Ordering::{Acquire, Relaxed, Release};
use crate::os::sync::{self, AtomicPtr, AtomicU64, Lock, back_off};

#[derive(Default)]
struct History {
    /// Who took the mutex last, and how many times in a row.
    last: Option<&'static Caller>,
    streak: u32,
    /// A thread whose bias has been withdrawn, but which may still be inside.
    leaving: Option<&'static Caller>,
}

pub(crate) struct BiasedLock<T> {
    /// Changes only under the mutex.
    bias: AtomicPtr<Caller>,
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
    /// The place in `Caller::entered` that names this lock.
    Bias(&'static AtomicU64),
    Mutex {
        _guard: sync::Guard<'a, History>,
    },
}

impl<T> BiasedLock<T> {
    pub(crate) fn new(value: T) -> Self {
        let (bias, mutex) = (AtomicPtr::new(ptr::null_mut()), Lock::new(History::default()));
        Self { bias, mutex, value: UnsafeCell::new(value) }
    }

    #[inline(always)]
    fn bias_owner(&self) -> Option<&'static Caller> {
        // SAFETY: the pointer is null, or a `Caller`, which is never freed.
        unsafe { self.bias.load(Acquire).as_ref() }
    }

    #[inline(always)]
    fn address(&self) -> u64 {
        ptr::from_ref(self).addr() as u64
    }

    fn is_entered_by(&self, caller: &Caller) -> bool {
        // Pairs with the releases in `note_entry` and `Guard::drop`.
        caller.entered.iter().any(|lock| lock.load(Acquire) == self.address())
    }

    /// `None` if this thread is inside as many locks as it can note, or inside this one, as when a
    /// signal handler has interrupted it.
    #[inline(always)]
    fn note_entry(&self, caller: &'static Caller) -> Option<Entry<'_>> {
        let [first, second] = &caller.entered;
        let (place, other) = if first.load(Relaxed) == 0 {
            (first, second)
        } else if second.load(Relaxed) == 0 {
            (second, first)
        } else {
            return None;
        };
        if other.load(Relaxed) == self.address() {
            return None;
        }
        place.store(self.address(), Release);
        Some(Entry::Bias(place))
    }

    /// Locks, if this thread has the bias.
    #[inline(always)]
    pub(crate) fn enter(&self) -> Option<Guard<'_, T>> {
        let owner = self.bias_owner().filter(|owner| owner.is_current())?;
        let guard = Guard { value: &self.value, entry: self.note_entry(owner)? };
        fence::light();
        if ptr::eq(self.bias.load(Relaxed), owner) { Some(guard) } else { None }
    }

    #[inline(always)]
    pub(crate) fn lock(&self) -> Guard<'_, T> {
        self.enter().unwrap_or_else(|| Guard { value: &self.value, entry: self.lock_mutex() })
    }

    #[inline(never)]
    fn lock_mutex(&self) -> Entry<'_> {
        let mut history = self.mutex.lock();
        let mut tries = 0;
        while !self.is_vacant(&mut history) {
            back_off(&mut tries);
        }
        let (caller, before) = match history.last {
            Some(last) if last.is_current() => (last, history.streak),
            _ => (Caller::current(), 0),
        };
        (history.last, history.streak) = (Some(caller), (before + 1) % STREAK);
        if history.streak == 0
            && fence::is_available()
            && let Some(entry) = self.note_entry(caller)
        {
            self.bias.store(ptr::from_ref(caller).cast_mut(), Release);
            return entry;
        }
        Entry::Mutex { _guard: history }
    }

    /// Like `lock`, but gives up after about that long, and never earns the bias.
    pub(crate) fn lock_within(&self, patience: Duration) -> Option<Guard<'_, T>> {
        let mut history = self.mutex.lock_within(patience)?;
        let (mut since, mut tries) = (None, 0);
        while !self.is_vacant(&mut history) {
            if since.get_or_insert_with(Instant::now).elapsed() >= patience {
                return None;
            }
            back_off(&mut tries);
        }
        history.last = None;
        Some(Guard { value: &self.value, entry: Entry::Mutex { _guard: history } })
    }

    /// Like `lock`, but gives up at once if anybody is inside, and never earns the bias. Each tick takes
    /// such a look at a busy VI, so the thread that loses the bias to it needs a shorter run to regain it.
    pub(crate) fn try_lock(&self) -> Option<Guard<'_, T>> {
        let mut history = self.mutex.try_lock()?;
        if let Some(owner) = self.bias_owner() {
            if self.is_entered_by(owner) {
                return None;
            }
            history.streak = STREAK - STREAK.div_ceil(32);
        }
        if !self.is_vacant(&mut history) {
            return None;
        }
        Some(Guard { value: &self.value, entry: Entry::Mutex { _guard: history } })
    }

    /// Withdraws any bias, and says whether nobody is inside.
    #[inline]
    fn is_vacant(&self, history: &mut History) -> bool {
        if let Some(owner) = self.bias_owner() {
            self.bias.store(ptr::null_mut(), Relaxed);
            fence::heavy();
            history.leaving = Some(owner);
        }
        if history.leaving.is_some_and(|owner| !self.is_entered_by(owner)) {
            history.leaving = None;
        }
        history.leaving.is_none()
    }
}

impl<T> Drop for Guard<'_, T> {
    #[inline(always)]
    fn drop(&mut self) {
        if let Entry::Bias(place) = self.entry {
            place.store(0, Release);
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
