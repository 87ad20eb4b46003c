//! The library's fds and statics, of which a forked child keeps none. The child's copies of our fds
//! are closed, so that peers still notice when the parent dies. Our state is abandoned without being
//! dropped.

use std::io;
use std::marker::PhantomData;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, IntoRawFd, OwnedFd, RawFd};
use std::ptr;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU32, AtomicU64, AtomicUsize};
use std::time::{Duration, Instant};

use rustix::io::{Errno, close, fcntl_dupfd_cloexec};

use super::caller::{self, uncancelled};

/// How many forks lie between the process that loaded the library and this one.
static GENERATION: AtomicU32 = AtomicU32::new(0);

/// Rises whenever all our file descriptors cease to be ours.
static FD_EPOCH: AtomicU32 = AtomicU32::new(0);

/// One bit for each file descriptor of ours, up to the kernel's default ceiling.
static OWNED: [AtomicU64; 1 << 14] = [const { AtomicU64::new(0) }; 1 << 14];
static OWNED_WORDS: AtomicUsize = AtomicUsize::new(0);

/// Counts threads that are opening or closing an fd (low half) and forking (high half).
static GATE: AtomicU32 = AtomicU32::new(0);
const FORKING: u32 = 1 << 16;

#[inline]
pub(crate) fn generation() -> u32 {
    GENERATION.load(Relaxed)
}

pub(crate) fn is_child() -> bool {
    generation() != 0
}

/// Our fork handlers are installed at load. The program's then run before our `prepare` and after our
/// `child`, and so may call the library.
#[used]
#[unsafe(link_section = ".init_array")]
static ON_LOAD: extern "C" fn() = watch_forks;

/// Installs the fork handlers. Threads that race here may do so twice, which is harmless.
extern "C" fn watch_forks() {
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
    FD_EPOCH.fetch_add(1, Relaxed);
    GATE.store(0, Relaxed);
    caller::forget_other_threads();
    for fd in our_fds() {
        set_owned(fd, false);
        // A daemon may have closed our fds and reused their numbers, without our noticing yet.
        if !is_replaced(fd) {
            // SAFETY: the fd is ours, and an `Fd` of an older epoch never closes it.
            unsafe { close(fd) };
        }
    }
}

/// Lists our fds without a lock or an allocation, as a forked child and a signal handler must.
pub(super) fn our_fds() -> impl Iterator<Item = RawFd> {
    let is_ours = |&fd: &usize| OWNED[fd / 64].load(Relaxed) >> (fd % 64) & 1 == 1;
    (0..OWNED_WORDS.load(Relaxed) * 64).filter(is_ours).map(|fd| fd as RawFd)
}

/// Runs `work` while no fork can happen. A child then inherits no fd that `work` has open for a moment,
/// and finds each fd in step with its bit in `OWNED`. Calls must not be nested. Nothing in `work` is a
/// cancellation point.
pub(crate) fn without_fork<T>(work: impl FnOnce() -> T) -> T {
    watch_forks();
    while GATE.fetch_add(1, AcqRel) >= FORKING {
        GATE.fetch_sub(1, AcqRel);
        caller::sleep(Duration::from_micros(50));
    }
    let result = uncancelled(work);
    GATE.fetch_sub(1, AcqRel);
    result
}

fn set_owned(fd: RawFd, owned: bool) {
    let (index, bit) = (fd as usize / 64, 1 << (fd % 64));
    let Some(word) = OWNED.get(index) else { return };
    if owned {
        OWNED_WORDS.fetch_max(index + 1, Relaxed);
        word.fetch_or(bit, Relaxed);
    } else {
        word.fetch_and(!bit, Relaxed);
    }
}

/// Runs a call with which another library opens fds, while 0 to 2 are not free.
pub(crate) fn above_standard_fds<T>(open: impl FnOnce() -> T) -> T {
    use rustix::fs::{Mode, OFlags};
    // To reads and writes, such an fd is as good as closed.
    let flags = OFlags::PATH | OFlags::CLOEXEC;
    let placeholder = || rustix::fs::open("/", flags, Mode::empty()).ok();
    let _taken = [(); 3].map(|()| placeholder().filter(|fd| fd.as_raw_fd() < FIRST_FD));
    open()
}

/// A program that has closed 0 to 2 may still print to them, or open its own there.
const FIRST_FD: RawFd = 3;

/// The program's new files take the lowest free numbers. So if it closes our fds, it is unlikely to
/// reuse numbers from here on before we have noticed. Higher ones would make the kernel's table larger.
const FIRST_PRIVATE_FD: RawFd = 768;

/// Gives the file the lowest number from `first` on, if the limit leaves one, and else from 3 on.
fn moved_up(fd: OwnedFd, first: RawFd) -> io::Result<OwnedFd> {
    for first in [first, FIRST_FD] {
        if fd.as_raw_fd() >= first {
            return Ok(fd);
        }
        if let Ok(copy) = fcntl_dupfd_cloexec(&fd, first) {
            return Ok(copy);
        }
    }
    Err(Errno::MFILE.into())
}

/// We mark a file as ours by setting its signal for asynchronous I/O, which we never turn on.
const F_SETSIG: i32 = 10;
const F_GETSIG: i32 = 11;
const MARK: i32 = 61;

/// A sandbox has refused to set a mark, so a missing one proves nothing.
static CANNOT_MARK: AtomicBool = AtomicBool::new(false);

/// Whether the program has closed an fd of ours. Its number may now name another file.
fn is_replaced(fd: RawFd) -> bool {
    // SAFETY: it touches no memory.
    match unsafe { libc::fcntl(fd, F_GETSIG) } {
        MARK => false,
        -1 => io::Error::last_os_error().raw_os_error() == Some(libc::EBADF),
        _ => !CANNOT_MARK.load(Relaxed),
    }
}

/// An fd above 2, which closes on exec, and which a forked child does not keep.
#[derive(Debug)]
pub(crate) struct Fd {
    fd: RawFd,
    epoch: u32,
    /// The program has been given its number.
    is_lent: bool,
}

impl Fd {
    pub(crate) fn open<E: Into<io::Error>>(
        open: impl FnOnce() -> Result<OwnedFd, E>,
    ) -> io::Result<Self> {
        super::heap::check()?;
        without_fork(|| Self::track(open().map_err(Into::into)?, false))
    }

    /// For an fd that the program is given. It has a low number, for `select`, and a forked child
    /// keeps it, as that child's poll sets may name it.
    pub(crate) fn open_to_lend(open: impl FnOnce() -> io::Result<OwnedFd>) -> io::Result<Self> {
        super::heap::check()?;
        without_fork(|| Self::track(open()?, true))
    }

    /// Runs a call that gives a value, and may give an fd with it.
    pub(crate) fn receive<T>(
        receive: impl FnOnce() -> io::Result<(T, Option<OwnedFd>)>,
    ) -> io::Result<(T, Option<Self>)> {
        without_fork(|| {
            receive().map(|(value, fd)| (value, fd.and_then(|fd| Self::track(fd, false).ok())))
        })
    }

    fn track(fd: OwnedFd, is_lent: bool) -> io::Result<Self> {
        let fd = moved_up(fd, if is_lent { FIRST_FD } else { FIRST_PRIVATE_FD })?.into_raw_fd();
        set_owned(fd, !is_lent);
        // SAFETY: it touches no memory.
        if unsafe { libc::fcntl(fd, F_SETSIG, MARK) } != 0 {
            CANNOT_MARK.store(true, Relaxed);
        }
        Ok(Self { fd, epoch: FD_EPOCH.load(Relaxed), is_lent })
    }

    pub(crate) fn is_ours(&self) -> bool {
        self.epoch == FD_EPOCH.load(Relaxed)
    }

    /// The fd, for a write, unless the program has closed it.
    pub(crate) fn checked(&self) -> io::Result<BorrowedFd<'_>> {
        if self.check() { Ok(self.as_fd()) } else { Err(Errno::BADF.into()) }
    }

    /// Whether its number still names our file. Every write and close asks this first.
    pub(crate) fn check(&self) -> bool {
        let is_closed = !self.is_ours() || is_replaced(self.fd);
        // A program that closes an fd which it was given may well have left the others alone.
        if is_closed && !self.is_lent {
            self.disown_all();
        }
        !is_closed
    }

    /// The program has closed this fd, and so probably all of ours. Its own files may have taken
    /// their numbers, so we use or close none of them again.
    pub(crate) fn disown_all(&self) {
        if FD_EPOCH.compare_exchange(self.epoch, self.epoch + 1, Relaxed, Relaxed).is_ok() {
            for word in &OWNED[..OWNED_WORDS.load(Relaxed)] {
                word.store(0, Relaxed);
            }
        }
    }
}

/// An fd that another library opened and will close. Until then it is treated like one of ours.
#[cfg(feature = "verbs")]
pub(crate) struct ForeignFd(std::mem::ManuallyDrop<Fd>);

#[cfg(feature = "verbs")]
impl ForeignFd {
    /// Moves the file up to our fds, makes it non-blocking, and writes its new number to `field`.
    ///
    /// # Safety
    /// `field` holds an open fd, and the other library keeps that number nowhere else.
    pub(crate) unsafe fn adopt(field: &mut RawFd) -> io::Result<Self> {
        use std::os::fd::FromRawFd;
        // SAFETY: as the caller promises. If this fails, the other library closes -1.
        let take = || io::Result::Ok(unsafe { OwnedFd::from_raw_fd(std::mem::replace(field, -1)) });
        let fd = Fd::open(take)?;
        rustix::io::ioctl_fionbio(&fd, true)?;
        *field = fd.as_raw_fd();
        Ok(Self(std::mem::ManuallyDrop::new(fd)))
    }

    /// The other library is about to close it, so a forked child no longer does.
    pub(crate) fn hand_back(&self) {
        if self.is_ours() {
            without_fork(|| set_owned(self.fd, false));
        }
    }
}

#[cfg(feature = "verbs")]
impl std::ops::Deref for ForeignFd {
    type Target = Fd;

    #[inline]
    fn deref(&self) -> &Fd {
        &self.0
    }
}

impl AsFd for Fd {
    #[inline]
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: it is open for as long as `self` lives, or is a number that never can be.
        unsafe { BorrowedFd::borrow_raw(self.as_raw_fd()) }
    }
}

impl AsRawFd for Fd {
    /// An fd that is no longer ours gets a number for which every system call gives EBADF.
    #[inline]
    fn as_raw_fd(&self) -> RawFd {
        if self.is_ours() { self.fd } else { RawFd::MAX }
    }
}

impl Drop for Fd {
    fn drop(&mut self) {
        if self.check() {
            without_fork(|| {
                set_owned(self.fd, false);
                // SAFETY: the fd is ours, and this is its last use.
                unsafe { close(self.fd) };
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
        if *born == generation() { Some(value) } else { None }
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
