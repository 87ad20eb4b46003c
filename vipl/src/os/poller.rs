//! epoll, and the descriptors that it watches.

use std::io;
use std::ops::Deref;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::time::Instant;

pub(crate) use nix::sys::epoll::EpollFlags as Interest;
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollTimeout};
use nix::sys::eventfd::{EfdFlags, EventFd};

use super::caller::uncancelled;
use super::fork::Fd;
use super::futex::Parker;
use super::park::Deadline;

/// Names what an event is about.
pub(crate) type Token = u64;

const INTERRUPT: Token = 0;

/// Reports nothing, bar one hang-up, which epoll cannot be told to ignore.
pub(crate) const QUIET: Interest = Interest::EPOLLONESHOT;
pub(crate) const READABLE: Interest = Interest::EPOLLIN;

fn open_event_fd(count: u32) -> io::Result<OwnedFd> {
    let flags = EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK;
    Ok(EventFd::from_value_and_flags(count, flags)?.into())
}

fn event_fd(count: u32) -> io::Result<Fd> {
    Fd::open(|| open_event_fd(count))
}

/// A descriptor for the program, which is readable from `raise` to `lower`.
#[derive(Debug)]
pub(crate) struct Flag(Fd);

impl Flag {
    pub(crate) fn new() -> io::Result<Self> {
        Fd::open_to_lend(|| open_event_fd(0)).map(Self)
    }

    /// One that stays within the library.
    #[cfg(feature = "verbs")]
    pub(crate) fn private() -> io::Result<Self> {
        event_fd(0).map(Self)
    }

    pub(crate) fn raise(&self) {
        if self.0.check() {
            let _ = uncancelled(|| nix::unistd::write(&self.0, &1u64.to_ne_bytes()));
        }
    }

    pub(crate) fn lower(&self) {
        if self.0.check() {
            let _ = uncancelled(|| nix::unistd::read(&self.0, &mut [0; 8]));
        }
    }
}

/// Whether the process could open the few descriptors that taking a connection needs.
pub(crate) fn has_spare_descriptors() -> bool {
    [0; 3].map(event_fd).iter().all(Result::is_ok)
}

impl AsFd for Flag {
    fn as_fd(&self) -> std::os::fd::BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// If the program closes its descriptors, it reports no more events, but still keeps time.
#[derive(Debug)]
pub(crate) struct Poller {
    epoll: Fd,
    /// It is always readable, so it makes one edge each time that it is registered anew. Unlike a
    /// write, that cannot reach a file of the program's that has taken its number.
    interrupt: Fd,
    /// Where `wait` sleeps once the descriptors are gone.
    parker: Parker,
}

impl Poller {
    pub(crate) fn new() -> io::Result<Arc<Self>> {
        let epoll = Fd::open(|| Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC).map(|epoll| epoll.0))?;
        let poller = Self { epoll, interrupt: event_fd(1)?, parker: Parker::default() };
        poller.register_interrupt(libc::EPOLL_CTL_ADD)?;
        Ok(Arc::new(poller))
    }

    fn register_interrupt(&self, action: i32) -> io::Result<()> {
        self.control(action, &self.interrupt, INTERRUPT, READABLE | Interest::EPOLLET)
    }

    /// Whether the process could open `count` more descriptors.
    pub(crate) fn can_open(&self, count: usize) -> bool {
        let copy = |_| self.epoll.as_fd().try_clone_to_owned();
        super::fork::without_fork(|| (0..count).map(copy).collect::<io::Result<Vec<_>>>().is_ok())
    }

    /// Ends the current or next `wait`. If it then `is_closed`, a current one may never end.
    pub(crate) fn interrupt(&self) {
        if self.register_interrupt(libc::EPOLL_CTL_MOD).is_err() {
            self.epoll.disown_all();
            self.parker.unpark();
        }
    }

    /// Whether the program is known to have closed the descriptors.
    pub(crate) fn is_closed(&self) -> bool {
        !self.epoll.is_ours()
    }

    /// Finds out whether it has, without waking anybody.
    pub(crate) fn check(&self) {
        self.epoll.check();
    }

    /// Sleeps until something happens, and appends the tokens concerned.
    pub(crate) fn wait(&self, deadline: Deadline, tokens: &mut Vec<Token>) {
        let left = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
        if self.is_closed() {
            return self.parker.sleep(None, left);
        }
        let timeout = left.map_or(EpollTimeout::NONE, |left| {
            EpollTimeout::try_from(left.as_nanos().div_ceil(1_000_000)).unwrap_or(EpollTimeout::MAX)
        });
        let mut events = [EpollEvent::empty(); 64];
        // SAFETY: an `EpollEvent` is an `epoll_event`, and the array holds as many as we say.
        let count = unsafe {
            libc::epoll_wait(raw(&self.epoll), events.as_mut_ptr().cast(), 64, timeout.into())
        };
        if count < 0 && io::Error::last_os_error().kind() != io::ErrorKind::Interrupted {
            self.epoll.disown_all();
        }
        super::exit::stop_if_exiting();
        let ready = &events[..count.max(0) as usize];
        tokens.extend(ready.iter().map(EpollEvent::data).filter(|&token| token != INTERRUPT));
    }

    fn control(
        &self,
        action: i32,
        fd: &impl AsFd,
        token: Token,
        interest: Interest,
    ) -> io::Result<()> {
        let mut event = libc::epoll_event { events: interest.bits() as u32, u64: token };
        // SAFETY: the kernel only reads the event.
        match unsafe { libc::epoll_ctl(raw(&self.epoll), action, raw(fd), &mut event) } {
            0 => Ok(()),
            _ => Err(io::Error::last_os_error()),
        }
    }
}

fn raw(fd: &impl AsFd) -> i32 {
    std::os::fd::AsRawFd::as_raw_fd(&fd.as_fd())
}

/// A descriptor that a poller watches for as long as this lives.
#[derive(Debug)]
pub(crate) struct Watched<T: AsFd> {
    fd: T,
    poller: Arc<Poller>,
    token: Token,
}

impl<T: AsFd> Watched<T> {
    pub(crate) fn new(fd: T, poller: &Arc<Poller>, token: Token) -> io::Result<Self> {
        poller.control(libc::EPOLL_CTL_ADD, &fd, token, READABLE)?;
        Ok(Self { fd, poller: poller.clone(), token })
    }

    /// Changing a registration allocates nothing, and so cannot fail.
    pub(crate) fn watch(&self, interest: Interest) {
        let _ = self.poller.control(libc::EPOLL_CTL_MOD, &self.fd, self.token, interest);
    }

    pub(crate) fn rename(&mut self, token: Token, interest: Interest) {
        self.token = token;
        self.watch(interest);
    }
}

impl<T: AsFd> Deref for Watched<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.fd
    }
}

impl<T: AsFd> Drop for Watched<T> {
    fn drop(&mut self) {
        // Closing alone would leave the registration behind while a copy of the descriptor exists.
        let _ = self.poller.control(libc::EPOLL_CTL_DEL, &self.fd, 0, Interest::empty());
    }
}
