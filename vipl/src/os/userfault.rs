//! userfaultfd, as a source of news about unmapped memory. Ranges are registered for write
//! protection, which is never turned on, so no page fault is ever reported. Nothing here allocates.

use std::io;
use std::mem::zeroed;
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};

use linux_raw_sys::general::*;
use linux_raw_sys::ioctl::{UFFDIO_API, UFFDIO_REGISTER, UFFDIO_UNREGISTER, UFFDIO_WRITEPROTECT};
use nix::errno::Errno;

use super::fork::Fd;

pub(super) enum Event {
    /// The pages are gone.
    Unmapped(Range<usize>),
    /// The pages are about to go, by `madvise`.
    Discarded(Range<usize>),
    /// The pages, and their registration with us, are now elsewhere.
    Moved { from: Range<usize>, to: Range<usize> },
}

pub(super) struct Userfault(Fd);

impl Userfault {
    pub(super) fn open() -> io::Result<Self> {
        // The usual profiles forbid the call, and nothing tells whether a filter would kill for it.
        // SAFETY: it touches no memory.
        if unsafe { libc::prctl(libc::PR_GET_SECCOMP) } > 0 {
            return Err(io::Error::other("the process is under a seccomp filter"));
        }
        let events =
            UFFD_FEATURE_EVENT_UNMAP | UFFD_FEATURE_EVENT_REMOVE | UFFD_FEATURE_EVENT_REMAP;
        // From Linux 6.7, this feature admits a program's initialised data too.
        Self::with_features(events | UFFD_FEATURE_WP_ASYNC).or_else(|_| Self::with_features(events))
    }

    fn with_features(features: u32) -> io::Result<Self> {
        // Without the last flag, it would take privilege.
        let flags = libc::O_CLOEXEC | libc::O_NONBLOCK | UFFD_USER_MODE_ONLY as i32;
        // SAFETY: the call touches no memory, and gives a descriptor that nobody else owns.
        let file = Self(Fd::open(|| unsafe {
            Errno::result(libc::syscall(libc::SYS_userfaultfd, flags))
                .map(|fd| OwnedFd::from_raw_fd(fd as i32))
        })?);
        let mut api = uffdio_api { api: UFFD_API.into(), features: features.into(), ioctls: 0 };
        // SAFETY: the request takes this structure.
        unsafe { file.control(UFFDIO_API, &mut api) }?;
        Ok(file)
    }

    /// # Safety
    /// `T` is the structure that `request` takes.
    unsafe fn control<T>(&self, request: u32, argument: &mut T) -> nix::Result<()> {
        // SAFETY: as the caller promises.
        Errno::result(unsafe { libc::ioctl(self.0.as_raw_fd(), request as _, &raw mut *argument) })
            .map(drop)
    }

    pub(super) fn register(&self, pages: &Range<usize>) -> nix::Result<()> {
        let mode = UFFDIO_REGISTER_MODE_WP.into();
        let mut request = uffdio_register { range: raw(pages), mode, ioctls: 0 };
        // SAFETY: the request takes this structure.
        unsafe { self.control(UFFDIO_REGISTER, &mut request) }
    }

    /// It fails if the pages are gone, and then there is nothing to undo.
    pub(super) fn unregister(&self, pages: &Range<usize>) {
        // SAFETY: the request takes this structure.
        let _ = unsafe { self.control(UFFDIO_UNREGISTER, &mut raw(pages)) };
    }

    /// Whether some thread has begun to unmap registered pages, and has not yet been let go on.
    pub(super) fn has_event_under_way(&self) -> bool {
        // The kernel tests for that before it looks at the range, which is not valid.
        let mut nothing = uffdio_writeprotect { range: raw(&(0..0)), mode: 0 };
        // SAFETY: the request takes this structure.
        unsafe { self.control(UFFDIO_WRITEPROTECT, &mut nothing) == Err(Errno::EAGAIN) }
    }

    /// Takes an event, which lets the thread that caused it go on at once.
    pub(super) fn next_event(&self) -> Option<Event> {
        // SAFETY: all-zero is valid for the message, the kernel writes at most one, and its kind
        // says which part of the union that was.
        unsafe {
            let mut message: uffd_msg = zeroed();
            let len = size_of_val(&message);
            if libc::read(self.0.as_raw_fd(), (&raw mut message).cast(), len) != len as isize {
                return None;
            }
            let (removed, moved) = (message.arg.remove, message.arg.remap);
            let span = |start: u64| start as usize..start.wrapping_add(moved.len) as usize;
            Some(match u32::from(message.event) {
                UFFD_EVENT_REMAP => Event::Moved { from: span(moved.from), to: span(moved.to) },
                UFFD_EVENT_REMOVE => Event::Discarded(removed.start as usize..removed.end as usize),
                _ => Event::Unmapped(removed.start as usize..removed.end as usize),
            })
        }
    }
}

fn raw(pages: &Range<usize>) -> uffdio_range {
    uffdio_range { start: pages.start as u64, len: pages.len() as u64 }
}

impl AsFd for Userfault {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
