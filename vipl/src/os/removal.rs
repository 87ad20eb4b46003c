//! Notices when an open file, such as a device's node, is deleted.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

use nix::sys::inotify::{AddWatchFlags, InitFlags, Inotify};

use super::fork::Fd;

/// It is readable when the file may have been deleted.
pub(crate) struct Removal(Fd);

impl Removal {
    pub(crate) fn of(file: BorrowedFd<'_>) -> io::Result<Self> {
        let path = format!("/proc/self/fd/{}", file.as_raw_fd());
        Fd::open(|| {
            let inotify = Inotify::init(InitFlags::IN_CLOEXEC | InitFlags::IN_NONBLOCK)?;
            // While the file is open, only its count of links changes.
            inotify.add_watch(path.as_str(), AddWatchFlags::IN_ATTRIB)?;
            nix::Result::Ok(OwnedFd::from(inotify))
        })
        .map(Self)
    }

    pub(crate) fn has_happened(&self, file: BorrowedFd<'_>) -> bool {
        while nix::unistd::read(&self.0, &mut [0; 1024]).is_ok() {}
        nix::sys::stat::fstat(file).is_ok_and(|status| status.st_nlink == 0)
    }
}

impl AsFd for Removal {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
