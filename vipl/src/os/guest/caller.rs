//! What the library knows of each thread that calls it: whether a call is under way, so that a
//! signal handler's call does not wait for the one that it interrupted, and whether `pthread_cancel`
//! is being held off.
//!
//! It is a table, not a thread-local, since a shared library reaches those through the loader.

use std::ffi::c_int;
use std::iter::successors;
use std::ptr;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, SeqCst};
use std::sync::atomic::{
    AtomicBool, AtomicI32, AtomicPtr, AtomicU32, AtomicU64, AtomicUsize, compiler_fence,
};
use std::time::Duration;

use rustix::thread::{NanosleepRelativeResult, nanosleep};

use crate::os::futex::timespec;

/// One thread's record. It is never freed, but passes to the next thread that gets the same id.
#[repr(align(128))]
pub(crate) struct Caller {
    /// 0 until a thread claims it.
    thread: AtomicUsize,
    /// The addresses of the biased locks that the thread is inside, or 0.
    pub(in crate::os) entered: [AtomicU64; 2],
    /// Each call under way adds 1, and 1 more while it sleeps. So this is odd while a call is at work.
    depth: AtomicU32,
    defers_cancel: AtomicBool,
    /// The program's own cancel state, while `defers_cancel`.
    cancel_state: AtomicI32,
    /// Another whose id has the same place in the table.
    next: AtomicPtr<Caller>,
}

static CALLERS: [Caller; 256] = [const { Caller::new() }; 256];

/// A number that no other live thread has.
#[inline(always)]
fn thread_id() -> usize {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: the ABI keeps the thread's own pointer there. Reading it saves a call.
    unsafe {
        let id;
        std::arch::asm!("mov {}, fs:0", out(reg) id, options(nostack, preserves_flags, readonly));
        id
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: likewise.
    unsafe {
        let id;
        std::arch::asm!("mrs {}, tpidr_el0", out(reg) id, options(nostack, preserves_flags, nomem));
        id
    }
    #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
    // SAFETY: it cannot fail.
    unsafe {
        libc::pthread_self() as usize
    }
}

impl Caller {
    const fn new() -> Self {
        Self {
            thread: AtomicUsize::new(0),
            entered: [AtomicU64::new(0), AtomicU64::new(0)],
            depth: AtomicU32::new(0),
            defers_cancel: AtomicBool::new(false),
            cancel_state: AtomicI32::new(0),
            next: AtomicPtr::new(ptr::null_mut()),
        }
    }

    #[inline(always)]
    pub(crate) fn current() -> &'static Self {
        // An id is an address at the end of the thread's stack. With their guard pages, stacks lie an
        // odd number of pages apart, so page numbers spread well over the table.
        let (id, len) = (thread_id(), CALLERS.len());
        let first = &CALLERS[(id >> 12) % len];
        if first.thread.load(Relaxed) == id { first } else { first.find(id) }
    }

    #[cold]
    #[inline(never)]
    fn find(&'static self, id: usize) -> &'static Self {
        let mut caller = self;
        loop {
            let thread = caller.thread.load(Relaxed);
            if thread == id
                || (thread == 0 && caller.thread.compare_exchange(0, id, Relaxed, Relaxed).is_ok())
            {
                return caller;
            }
            match caller.next() {
                Some(next) => caller = next,
                None => caller.extend(),
            }
        }
    }

    fn next(&self) -> Option<&'static Self> {
        // SAFETY: the pointer is null, or a box that `extend` leaked.
        unsafe { self.next.load(Acquire).as_ref() }
    }

    fn extend(&self) {
        let fresh = Box::into_raw(Box::new(Self::new()));
        if self.next.compare_exchange(ptr::null_mut(), fresh, AcqRel, Acquire).is_err() {
            // SAFETY: another thread won, so nobody else has seen our box.
            drop(unsafe { Box::from_raw(fresh) });
        }
    }

    #[inline(always)]
    pub(crate) fn is_current(&self) -> bool {
        self.thread.load(Relaxed) == thread_id()
    }

    /// Runs a sleep under no lock, during which a signal handler may make calls. `sleep` is told
    /// whether it is itself part of such a call.
    pub(in crate::os) fn while_asleep(&self, sleep: impl FnOnce(bool)) {
        let depth = self.depth.load(Relaxed);
        if depth.is_multiple_of(2) {
            return sleep(false);
        }
        // A thread that asked for asynchronous cancellation would be ended in here.
        self.defer_cancel();
        self.set_depth(depth + 1);
        sleep(depth > 1);
        self.set_depth(depth);
    }

    #[inline(always)]
    fn set_depth(&self, depth: u32) {
        compiler_fence(SeqCst);
        self.depth.store(depth, Relaxed);
        compiler_fence(SeqCst);
    }

    fn defer_cancel(&self) {
        if !self.defers_cancel.load(Relaxed) {
            self.cancel_state.store(set_cancel_state(CANCEL_DISABLE), Relaxed);
            self.defers_cancel.store(true, Relaxed);
        }
    }
}

/// A call from C, from its start to `end`.
pub struct Call {
    caller: &'static Caller,
    outer_depth: u32,
}

impl Call {
    /// `None` if the thread is already running in the library, which only a signal handler can find.
    #[inline(always)]
    pub fn begin() -> Option<Self> {
        let caller = Caller::current();
        let (outer_depth, [first, second]) = (caller.depth.load(Relaxed), &caller.entered);
        if u64::from(outer_depth % 2) | first.load(Relaxed) | second.load(Relaxed) != 0 {
            return None;
        }
        caller.set_depth(outer_depth + 1);
        Some(Self { caller, outer_depth })
    }

    /// Holds `pthread_cancel` off until the call ends.
    #[inline]
    pub fn defer_cancel(&self) {
        self.caller.defer_cancel();
    }

    /// A pending asynchronous cancel ends the thread in here. So the caller must have nothing left to
    /// drop, and must not be catching panics.
    #[inline(always)]
    pub fn end(self) {
        self.caller.set_depth(self.outer_depth);
        if self.caller.defers_cancel.load(Relaxed) && self.outer_depth == 0 {
            self.caller.defers_cancel.store(false, Relaxed);
            set_cancel_state(self.caller.cancel_state.load(Relaxed));
        }
    }
}

const CANCEL_DISABLE: c_int = 1;

fn set_cancel_state(state: c_int) -> c_int {
    unsafe extern "C-unwind" {
        fn pthread_setcancelstate(state: c_int, old: *mut c_int) -> c_int;
    }
    let mut old = 0;
    // SAFETY: it writes one int.
    unsafe { pthread_setcancelstate(state, &mut old) };
    old
}

/// Runs a function of the C library that is a cancellation point, so that it is none.
///
/// Posts, polls and waits do not hold cancels off from their start, which would cost two atomic
/// operations. So they make their system calls with rustix, and any others through this.
pub(crate) fn uncancelled<T>(work: impl FnOnce() -> T) -> T {
    let caller = Caller::current();
    if caller.depth.load(Relaxed) != 0 {
        caller.defer_cancel();
        return work();
    }
    let state = set_cancel_state(CANCEL_DISABLE);
    let result = work();
    set_cancel_state(state);
    result
}

/// Like `std::thread::sleep`, but no cancellation point.
pub(crate) fn sleep(time: Duration) {
    let mut left = timespec(time);
    while let NanosleepRelativeResult::Interrupted(rest) = nanosleep(&left) {
        left = rest;
    }
}

/// In a forked child, whose new threads get the ids of those that did not survive.
pub(super) fn forget_other_threads() {
    let all = CALLERS.iter().flat_map(|first| successors(Some(first), |caller| caller.next()));
    for caller in all.filter(|caller| caller.thread.load(Relaxed) != 0 && !caller.is_current()) {
        for lock in &caller.entered {
            lock.store(0, Relaxed);
        }
        caller.depth.store(0, Relaxed);
        caller.defers_cancel.store(false, Relaxed);
    }
}
