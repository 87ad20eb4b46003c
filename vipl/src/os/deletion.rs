//! Notices when an open file, such as a device's node, is deleted.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};

use rustix::fs::inotify::{self, CreateFlags, WatchFlags};

use super::fork::Fd;

/// It is readable when the file may have been deleted.
pub(crate) struct DeletionWatch(Fd);

impl DeletionWatch {
    pub(crate) fn of(file: BorrowedFd<'_>) -> io::Result<Self> {
        let path = format!("/proc/self/fd/{}", file.as_raw_fd());
        let watcher = Fd::open(|| inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK))?;
        // While the file is open, only its count of links changes.
        inotify::add_watch(&watcher, path, WatchFlags::ATTRIB)?;
        Ok(Self(watcher))
    }

    pub(crate) fn has_happened(&self, file: BorrowedFd<'_>) -> bool {
        while rustix::io::read(&self.0, &mut [0; 256]).is_ok() {}
        rustix::fs::fstat(file).is_ok_and(|status| status.st_nlink == 0)
    }
}

impl AsFd for DeletionWatch {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
