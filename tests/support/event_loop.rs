//! An edge-triggered loop over one event descriptor, in which a lost wake-up fails the test.

use std::os::fd::BorrowedFd;

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags};

use crate::wait::PATIENCE;

/// An epoll instance.
pub struct EventLoop(Epoll);

impl EventLoop {
    /// Watches `fd`.
    pub fn new(fd: BorrowedFd) -> Self {
        let epoll = Epoll::new(EpollCreateFlags::empty()).unwrap();
        epoll.add(fd, EpollEvent::new(EpollFlags::EPOLLIN | EpollFlags::EPOLLET, 0)).unwrap();
        Self(epoll)
    }

    /// Sleeps for an edge, and then takes all that there is, until that is something.
    #[track_caller]
    pub fn next<T>(&self, mut take: impl FnMut() -> Option<T>) -> Vec<T> {
        loop {
            let limit = PollTimeout::try_from(PATIENCE).unwrap();
            let edges = self.0.wait(&mut [EpollEvent::empty()], limit);
            assert_eq!(edges, Ok(1), "a wake-up was lost");
            let found: Vec<_> = std::iter::from_fn(&mut take).collect();
            if !found.is_empty() {
                return found;
            }
        }
    }
}

/// Whether it is so at this moment.
pub fn is_readable(fd: BorrowedFd) -> bool {
    poll(&mut [PollFd::new(fd, PollFlags::POLLIN)], PollTimeout::ZERO).unwrap() == 1
}
