//! epoll, and the fds that it watches.

use std::io;
use std::ops::Deref;
use std::os::fd::{AsFd, AsRawFd};
use std::sync::Arc;
use std::time::Instant;

pub(crate) use rustix::event::epoll::EventFlags as Interest;
use rustix::event::epoll::{self, CreateFlags, EventData};

pub(crate) use super::event_fd::EventFd;
use super::fork::Fd;
use super::futex::Parker;
use super::park::Deadline;

/// Names what an event is about.
pub(crate) type Token = u64;

const INTERRUPT: Token = 0;

/// Reports nothing, apart from one hang-up, which epoll cannot be told to ignore.
pub(crate) const QUIET: Interest = Interest::ONESHOT;
pub(crate) const READABLE: Interest = Interest::IN;
const EDGE: Interest = READABLE.union(Interest::ET);

/// Whether the process could open the few fds that taking a connection needs.
pub(crate) fn has_spare_fds() -> bool {
    [EventFd::new(), EventFd::new(), EventFd::new()].iter().all(Result::is_ok)
}

/// If the program closes its fds, it reports no more events, but still keeps time.
#[derive(Debug)]
pub(crate) struct Poller {
    epoll: Fd,
    /// An eventfd that is always readable, so that each change of its registration makes one event.
    /// Unlike a write, that does no harm to a file of the program's that has taken its number.
    interrupt: EventFd,
    /// Where `wait` sleeps once the fds are gone.
    parker: Parker,
}

impl Poller {
    pub(crate) fn new() -> io::Result<Arc<Self>> {
        let (epoll, interrupt) =
            (Fd::open(|| epoll::create(CreateFlags::CLOEXEC))?, EventFd::new()?);
        interrupt.raise();
        epoll::add(&epoll, &interrupt, EventData::new_u64(INTERRUPT), EDGE)?;
        Ok(Arc::new(Self { epoll, interrupt, parker: Parker::default() }))
    }

    /// Whether the process could open `count` more fds.
    pub(crate) fn can_open(&self, count: usize) -> bool {
        let copy = |_| self.epoll.as_fd().try_clone_to_owned();
        super::fork::without_fork(|| (0..count).map(copy).collect::<io::Result<Vec<_>>>().is_ok())
    }

    /// Ends the current or next `wait`. If the program has closed our fds, a current one may never end.
    pub(crate) fn interrupt(&self) {
        if epoll::modify(&self.epoll, &self.interrupt, EventData::new_u64(INTERRUPT), EDGE).is_err()
        {
            self.epoll.disown_all();
            self.parker.unpark();
        }
    }

    /// Whether the program is known to have closed the fds.
    pub(crate) fn is_closed(&self) -> bool {
        !self.epoll.is_ours()
    }

    /// Finds out whether the program has closed the fds, without waking anybody.
    pub(crate) fn check(&self) {
        self.epoll.check();
    }

    /// Sleeps until something happens, and appends the tokens concerned.
    pub(crate) fn wait(&self, deadline: Deadline, tokens: &mut Vec<Token>) {
        let left = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
        if self.is_closed() {
            return self.parker.sleep(None, left);
        }
        let milliseconds = match left {
            Some(left) => left.as_nanos().div_ceil(1_000_000).try_into().unwrap_or(i32::MAX),
            None => -1,
        };
        let mut events = [libc::epoll_event { events: 0, u64: 0 }; 64];
        let (fd, room) = (self.epoll.as_fd().as_raw_fd(), events.len() as i32);
        // rustix leaves an unused argument of this call undefined, which Valgrind reports as an error.
        // SAFETY: the kernel writes at most `room` events.
        let count = unsafe { libc::epoll_wait(fd, events.as_mut_ptr(), room, milliseconds) };
        if let Ok(count) = usize::try_from(count) {
            let ready = events[..count].iter().map(|event| event.u64);
            tokens.extend(ready.filter(|&token| token != INTERRUPT));
        } else if io::Error::last_os_error().kind() != io::ErrorKind::Interrupted {
            self.epoll.disown_all();
        }
        super::exit::stop_if_exiting();
    }
}

/// An fd that a poller watches for as long as this lives.
#[derive(Debug)]
pub(crate) struct Watched<T: AsFd> {
    fd: T,
    poller: Arc<Poller>,
    token: Token,
}

impl<T: AsFd> Watched<T> {
    pub(crate) fn new(fd: T, poller: &Arc<Poller>, token: Token) -> io::Result<Self> {
        epoll::add(&poller.epoll, &fd, EventData::new_u64(token), READABLE)?;
        Ok(Self { fd, poller: poller.clone(), token })
    }

    /// Changing a registration allocates nothing, and so cannot fail.
    pub(crate) fn watch(&self, interest: Interest) {
        let _ =
            epoll::modify(&self.poller.epoll, &self.fd, EventData::new_u64(self.token), interest);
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
        // Closing alone would leave the registration behind while a copy of the fd exists.
        let _ = epoll::delete(&self.poller.epoll, &self.fd);
    }
}
