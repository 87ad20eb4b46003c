//! epoll, and the descriptors that it watches.

use std::io;
use std::ops::Deref;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::time::Instant;

pub(crate) use nix::sys::epoll::EpollFlags as Interest;
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollTimeout};
use nix::sys::eventfd::{EfdFlags, EventFd};

use super::fork::Fd;
use super::park::Deadline;

/// Names what an event is about.
pub(crate) type Token = u64;

const INTERRUPT: Token = 0;

/// Reports nothing, bar one hang-up, which epoll cannot be told to ignore.
pub(crate) const QUIET: Interest = Interest::EPOLLONESHOT;
pub(crate) const READABLE: Interest = Interest::EPOLLIN;

/// A descriptor that is readable from `raise` to `lower`.
#[derive(Debug)]
pub(crate) struct Flag(EventFd);

impl Flag {
    pub(crate) fn new() -> io::Result<Self> {
        Ok(Self(EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)?))
    }

    pub(crate) fn raise(&self) {
        let _ = self.0.write(1);
    }

    pub(crate) fn lower(&self) {
        let _ = self.0.read();
    }
}

/// Whether the process could open the few descriptors that taking a connection needs.
pub(crate) fn has_spare_descriptors() -> bool {
    super::fork::without_fork(|| [(); 3].map(|()| Flag::new()).iter().all(Result::is_ok))
}

impl AsFd for Flag {
    fn as_fd(&self) -> std::os::fd::BorrowedFd<'_> {
        self.0.as_fd()
    }
}

#[derive(Debug)]
pub(crate) struct Poller {
    epoll: Fd,
    interrupt: Fd,
}

impl Poller {
    pub(crate) fn new() -> io::Result<Arc<Self>> {
        let poller = Self {
            epoll: Fd::open(|| Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC).map(|epoll| epoll.0))?,
            interrupt: Fd::open(|| Flag::new().map(|flag| OwnedFd::from(flag.0)))?,
        };
        // Edge-triggered, so that it never has to be read.
        poller.control(
            libc::EPOLL_CTL_ADD,
            &poller.interrupt,
            INTERRUPT,
            READABLE | Interest::EPOLLET,
        )?;
        Ok(Arc::new(poller))
    }

    /// Ends the current or next `wait`.
    pub(crate) fn interrupt(&self) {
        let _ = nix::unistd::write(&self.interrupt, &1u64.to_ne_bytes());
    }

    /// Sleeps until something happens, and appends the tokens concerned.
    pub(crate) fn wait(&self, deadline: Deadline, tokens: &mut Vec<Token>) {
        let timeout = deadline.map_or(EpollTimeout::NONE, |deadline| {
            let left = deadline.saturating_duration_since(Instant::now());
            EpollTimeout::try_from(left.as_nanos().div_ceil(1_000_000)).unwrap_or(EpollTimeout::MAX)
        });
        let mut events = [EpollEvent::empty(); 64];
        // SAFETY: an `EpollEvent` is an `epoll_event`, and the array holds as many as we say.
        let count = unsafe {
            libc::epoll_wait(raw(&self.epoll), events.as_mut_ptr().cast(), 64, timeout.into())
        };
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
