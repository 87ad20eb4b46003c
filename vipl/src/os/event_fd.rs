//! An eventfd: an fd that is readable from `raise` to `lower`.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::event::{EventfdFlags, eventfd};

use super::fork::Fd;

#[derive(Debug)]
pub(crate) struct EventFd(Fd);

fn open() -> io::Result<OwnedFd> {
    Ok(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?)
}

impl EventFd {
    /// One for the program's event loop.
    pub(crate) fn for_program() -> io::Result<Self> {
        Fd::open_to_lend(open).map(Self)
    }

    /// One that stays within the library.
    pub(crate) fn new() -> io::Result<Self> {
        Fd::open(open).map(Self)
    }

    pub(crate) fn raise(&self) {
        if let Ok(fd) = self.0.checked() {
            let _ = rustix::io::write(fd, &1u64.to_ne_bytes());
        }
    }

    pub(crate) fn lower(&self) {
        if let Ok(fd) = self.0.checked() {
            let _ = rustix::io::read(fd, &mut [0; 8]);
        }
    }
}

impl AsFd for EventFd {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
