//! Programs that run under ThreadSanitizer, with this library as it is installed.
//!
//! The sanitizer sees the library's calls of `memcpy`, `free` and the like, but not its locks. So
//! all that the library does is hidden from it, and it is told instead of the order that VIPL
//! promises. Telling it of the locks would hide real races, since the progress thread takes them all.

use std::collections::BTreeMap;
use std::ffi::{c_char, c_int};
use std::ops::Range;
use std::sync::{Mutex, PoisonError};

use vipl::WorkQueue;
use vipl::provider::{self, ConnectionEnd, Handle};

type Annotation = unsafe extern "C" fn(file: *const c_char, line: c_int);

#[repr(C)]
struct Hooks {
    acquire: Option<unsafe extern "C" fn(*const u64)>,
    release: Option<unsafe extern "C" fn(*const u64)>,
    read: Option<unsafe extern "C" fn(address: usize, len: usize)>,
    /// Each has the function that ends it, and the one that begins it.
    ignore_sync: [Option<Annotation>; 2],
    ignore_writes: [Option<Annotation>; 2],
}

// Weak references, which stable Rust cannot spell, are null unless the program has the sanitizer.
// Unlike `dlsym`, they also find one that is linked statically. Ignoring writes ignores reads too.
std::arch::global_asm!(
    ".pushsection .data.rel.ro.vipl_tsan_hooks, \"aw\"",
    ".balign 8",
    ".globl vipl_tsan_hooks",
    ".hidden vipl_tsan_hooks",
    "vipl_tsan_hooks:",
    ".irp hook, __tsan_acquire, __tsan_release, __tsan_read_range, AnnotateIgnoreSyncEnd, \
        AnnotateIgnoreSyncBegin, AnnotateIgnoreWritesEnd, AnnotateIgnoreWritesBegin",
    ".weak \\hook",
    ".8byte \\hook",
    ".endr",
    ".popsection",
);

// SAFETY: the table above has this layout, and never changes once the library is loaded.
unsafe extern "C" {
    #[link_name = "vipl_tsan_hooks"]
    safe static HOOKS: Hooks;
}

/// A build that is itself instrumented is there to be checked, and hides nothing.
#[inline(always)]
fn is_on() -> bool {
    !cfg!(instrumented) && HOOKS.acquire.is_some()
}

/// Has the library's threads hidden too. It must come before any of them starts.
pub(crate) fn start() {
    if is_on() {
        vipl::runtime::observe(hide);
    }
}

fn switch(hooks: &[Option<Annotation>; 2], on: bool) {
    if let Some(hook) = hooks[usize::from(on)] {
        // SAFETY: the arguments are only for messages.
        unsafe { hook(c"vipl".as_ptr(), 0) }
    }
}

/// Begins or ends a stretch of the library's own work.
#[inline(always)]
pub(crate) fn hide(on: bool) {
    #[cold]
    #[inline(never)]
    fn tell(on: bool) {
        switch(&HOOKS.ignore_writes, on);
        switch(&HOOKS.ignore_sync, on);
    }
    if is_on() {
        tell(on);
    }
}

/// What a thread did before it released one of these comes before what follows a later acquire.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Order {
    /// From a post, to the completion of a descriptor of that VI's queue.
    Posted(Handle, u8),
    /// From a post to any shared receive queue, to a receive.
    SharedReceives,
    /// From a send or a disconnect at this end, to a receive at the other.
    Sent(ConnectionEnd),
    /// From making or ending a connection, to learning of that. Also from a send to another process,
    /// to any receive from one, since the message may have caused it.
    Connections,
    /// From giving an object a handler or the program's data, to their use.
    Given(Handle),
    /// From the end of a handler, to the end of a call that waits for handlers.
    Handled,
}

struct Known {
    /// The sanitizer knows an order by an address.
    addresses: BTreeMap<Order, &'static u64>,
    /// Each VI's last connection, whose messages may be dequeued after it has ended.
    ends: BTreeMap<Handle, ConnectionEnd>,
}

/// It only grows, which is little beside what the sanitizer itself keeps.
static KNOWN: Mutex<Known> =
    Mutex::new(Known { addresses: BTreeMap::new(), ends: BTreeMap::new() });

fn known<T>(work: impl FnOnce(&mut Known) -> T) -> T {
    work(&mut KNOWN.lock().unwrap_or_else(PoisonError::into_inner))
}

impl Known {
    fn address(&mut self, order: Order) -> &'static u64 {
        self.addresses.entry(order).or_insert_with(|| Box::leak(Box::new(0)))
    }
}

#[cold]
#[inline(never)]
fn tell(hook: Option<unsafe extern "C" fn(*const u64)>, order: Order) {
    let address = known(|known| known.address(order));
    switch(&HOOKS.ignore_sync, false);
    if let Some(hook) = hook {
        // SAFETY: the sanitizer only uses the address as a name.
        unsafe { hook(address) };
    }
    switch(&HOOKS.ignore_sync, true);
}

#[inline(always)]
pub(crate) fn release(order: Order) {
    if is_on() {
        tell(HOOKS.release, order);
    }
}

#[inline(always)]
pub(crate) fn acquire(order: Order) {
    if is_on() {
        tell(HOOKS.acquire, order);
    }
}

/// Runs a call that makes a connection, which both tells the peer something and learns something.
pub(crate) fn connecting<T>(call: impl FnOnce() -> vipl::Result<T>) -> vipl::Result<T> {
    release(Order::Connections);
    call().inspect(|_| acquire(Order::Connections))
}

/// Runs a call that waits for handlers, and wakes those who wait on what it destroys.
pub(crate) fn destroying(call: impl FnOnce() -> vipl::Result<()>) -> vipl::Result<()> {
    release(Order::Connections);
    call().inspect(|()| acquire(Order::Handled))
}

/// The VI's end of its connection, and whether the other end has been seen in this process.
fn end_of(vi: Handle) -> Option<(ConnectionEnd, bool)> {
    let current = provider::connection_end(vi);
    known(|known| {
        known.ends.extend(current.map(|end| (vi, end)));
        let end = *known.ends.get(&vi)?;
        known.address(Order::Sent(end));
        Some((end, known.addresses.contains_key(&Order::Sent(end.other()))))
    })
}

#[inline(always)]
pub(crate) fn before_post(vi: Handle, queue: WorkQueue) {
    #[cold]
    #[inline(never)]
    fn tell(vi: Handle, queue: WorkQueue) {
        release(Order::Posted(vi, queue as u8));
        if let (Some((end, is_here)), WorkQueue::Send) = (end_of(vi), queue) {
            release(Order::Sent(end));
            if !is_here {
                release(Order::Connections);
            }
        }
    }
    if is_on() {
        tell(vi, queue);
    }
}

/// Tells the sanitizer that a send's buffers are read now, which is the earliest that they can be.
#[inline(always)]
pub(crate) fn will_send(sources: impl FnOnce() -> Vec<Range<usize>>) {
    #[cold]
    #[inline(never)]
    fn tell(sources: Vec<Range<usize>>) {
        let Some(read) = HOOKS.read else { return };
        switch(&HOOKS.ignore_writes, false);
        for range in &sources {
            // SAFETY: the sanitizer only takes note of the range.
            unsafe { read(range.start, range.len()) };
        }
        switch(&HOOKS.ignore_writes, true);
    }
    if is_on() {
        tell(sources());
    }
}

pub(crate) fn before_disconnect(vi: Handle) {
    before_post(vi, WorkQueue::Send);
    release(Order::Connections);
}

/// The program learns that a descriptor has finished.
#[inline(always)]
pub(crate) fn after_completion(vi: Handle, queue: WorkQueue, is_ok: bool) {
    #[cold]
    #[inline(never)]
    fn tell(vi: Handle, queue: WorkQueue, is_ok: bool) {
        acquire(Order::Posted(vi, queue as u8));
        let mut is_from_here = true;
        if let (Some((end, is_here)), WorkQueue::Recv) = (end_of(vi), queue) {
            acquire(Order::SharedReceives);
            is_from_here = is_here;
            if is_here {
                acquire(Order::Sent(end.other()));
            }
        }
        if !(is_ok && is_from_here) {
            acquire(Order::Connections);
        }
    }
    if is_on() {
        tell(vi, queue, is_ok);
    }
}

/// Runs a handler that was given to `object`, in the sanitizer's sight.
pub(crate) fn handler(object: Handle, handler: impl FnOnce()) {
    acquire(Order::Given(object));
    hide(false);
    handler();
    hide(true);
    release(Order::Handled);
}
