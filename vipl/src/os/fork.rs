//! What a forked child may keep: nothing. Its copies of our file descriptors are closed, so that
//! peers still notice when the parent dies, and our state is abandoned without being dropped.

use std::io;
use std::marker::PhantomData;
use std::mem::ManuallyDrop;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::ptr;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU32, AtomicU64, AtomicUsize};
use std::time::{Duration, Instant};

/// How many forks lie between the process that loaded the library and this one.
static GENERATION: AtomicU32 = AtomicU32::new(0);

/// One bit for each file descriptor of ours, up to the kernel's default ceiling.
static OWNED: [AtomicU64; 1 << 14] = [const { AtomicU64::new(0) }; 1 << 14];
static OWNED_WORDS: AtomicUsize = AtomicUsize::new(0);

/// Counts threads that are opening or closing a descriptor (low half) and forking (high half).
static GATE: AtomicU32 = AtomicU32::new(0);
const FORKING: u32 = 1 << 16;

#[inline]
pub(crate) fn generation() -> u32 {
    GENERATION.load(Relaxed)
}

pub(crate) fn is_child() -> bool {
    generation() != 0
}

/// Installs the fork handlers. Threads that race here may do so twice, which is harmless.
fn watch_forks() {
    static WATCHING: AtomicBool = AtomicBool::new(false);
    if !WATCHING.load(Acquire) {
        // SAFETY: the handlers are async-signal-safe, and the library is never unloaded.
        let status = unsafe { libc::pthread_atfork(Some(prepare), Some(parent), Some(child)) };
        WATCHING.store(status == 0, Release);
    }
}

extern "C" fn prepare() {
    GATE.fetch_add(FORKING, AcqRel);
    // Bounded, since a signal handler may fork on a thread that is itself inside the gate.
    let give_up = Instant::now() + Duration::from_secs(1);
    while !GATE.load(Acquire).is_multiple_of(FORKING) && Instant::now() < give_up {
        std::thread::yield_now();
    }
}

extern "C" fn parent() {
    GATE.fetch_sub(FORKING, AcqRel);
}

extern "C" fn child() {
    GENERATION.fetch_add(1, Relaxed);
    GATE.store(0, Relaxed);
    for (index, word) in OWNED[..OWNED_WORDS.swap(0, Relaxed)].iter().enumerate() {
        let bits = word.swap(0, Relaxed);
        for bit in (0..64).filter(|bit| bits >> bit & 1 == 1) {
            // SAFETY: the descriptor is ours, and an `Fd` of an older generation never closes it.
            unsafe { libc::close((index * 64 + bit) as RawFd) };
        }
    }
}

/// Runs `work` while no fork can happen, so that a child sees none of the descriptors that it has
/// open for a moment, and a descriptor and its bit change together. It must not be nested.
pub(crate) fn without_fork<T>(work: impl FnOnce() -> T) -> T {
    watch_forks();
    while GATE.fetch_add(1, AcqRel) >= FORKING {
        GATE.fetch_sub(1, AcqRel);
        std::thread::sleep(Duration::from_micros(50));
    }
    let result = work();
    GATE.fetch_sub(1, AcqRel);
    result
}

fn mark(fd: RawFd, owned: bool) {
    let (index, bit) = (fd as usize / 64, 1 << (fd % 64));
    let Some(word) = OWNED.get(index) else { return };
    if owned {
        OWNED_WORDS.fetch_max(index + 1, Relaxed);
        word.fetch_or(bit, Relaxed);
    } else {
        word.fetch_and(!bit, Relaxed);
    }
}

/// Has a forked child close `fd`, which another library owns, or no longer do so.
#[cfg(feature = "verbs")]
pub(crate) fn close_in_child(fd: RawFd, close: bool) {
    without_fork(|| mark(fd, close));
}

/// A file descriptor that a forked child does not keep.
#[derive(Debug)]
pub(crate) struct Fd {
    fd: ManuallyDrop<OwnedFd>,
    generation: u32,
}

impl Fd {
    pub(crate) fn open<E: Into<io::Error>>(
        open: impl FnOnce() -> Result<OwnedFd, E>,
    ) -> io::Result<Self> {
        without_fork(|| open().map(Self::track).map_err(Into::into))
    }

    /// Runs a call that yields a value and may bring a descriptor with it.
    pub(crate) fn receive<T>(
        receive: impl FnOnce() -> io::Result<(T, Option<OwnedFd>)>,
    ) -> io::Result<(T, Option<Self>)> {
        without_fork(|| receive().map(|(value, fd)| (value, fd.map(Self::track))))
    }

    fn track(fd: OwnedFd) -> Self {
        mark(fd.as_raw_fd(), true);
        Self { fd: ManuallyDrop::new(fd), generation: generation() }
    }
}

impl AsFd for Fd {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}

impl AsRawFd for Fd {
    fn as_raw_fd(&self) -> RawFd {
        self.fd.as_raw_fd()
    }
}

impl Drop for Fd {
    fn drop(&mut self) {
        if self.generation == generation() {
            without_fork(|| {
                mark(self.fd.as_raw_fd(), false);
                // SAFETY: this is the last use of the field.
                unsafe { ManuallyDrop::drop(&mut self.fd) };
            });
        }
    }
}

/// A static that starts afresh in a forked child.
pub(crate) struct PerProcess<T> {
    current: AtomicPtr<(u32, T)>,
    shared: PhantomData<T>,
}

impl<T: Default + Send + Sync> PerProcess<T> {
    pub(crate) const fn new() -> Self {
        Self { current: AtomicPtr::new(ptr::null_mut()), shared: PhantomData }
    }

    #[inline]
    pub(crate) fn get(&'static self) -> &'static T {
        let seen = self.current.load(Acquire);
        Self::of_this_process(seen).unwrap_or_else(|| self.start(seen))
    }

    /// The value, if this process has used it yet.
    #[inline(always)]
    pub(crate) fn started(&'static self) -> Option<&'static T> {
        Self::of_this_process(self.current.load(Acquire))
    }

    #[inline(always)]
    fn of_this_process(seen: *mut (u32, T)) -> Option<&'static T> {
        // SAFETY: the pointer is null or a box that `start` leaked.
        let (born, value) = unsafe { seen.as_ref() }?;
        (*born == generation()).then_some(value)
    }

    #[cold]
    fn start(&'static self, seen: *mut (u32, T)) -> &'static T {
        watch_forks();
        let fresh = Box::into_raw(Box::new((generation(), T::default())));
        if self.current.compare_exchange(seen, fresh, AcqRel, Acquire).is_err() {
            // SAFETY: another thread won, so nobody else has seen our box.
            drop(unsafe { Box::from_raw(fresh) });
        }
        self.get()
    }
}
