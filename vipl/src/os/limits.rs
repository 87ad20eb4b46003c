//! The process's limits, and which of them a failed system call has met.

use std::io;

use rustix::process::Resource;

/// The soft limit, if there is one. rustix's `getrlimit` gives rubbish if a sandbox refuses the call.
fn soft(resource: Resource) -> Option<u64> {
    let mut limit = libc::rlimit { rlim_cur: libc::RLIM_INFINITY, rlim_max: 0 };
    // SAFETY: the kernel writes one `rlimit`.
    unsafe { libc::getrlimit(resource as _, &mut limit) };
    if limit.rlim_cur == libc::RLIM_INFINITY { None } else { Some(limit.rlim_cur) }
}

/// How many bytes the process may pin.
#[cfg(feature = "verbs")]
pub(crate) fn locked_memory() -> usize {
    soft(Resource::Memlock).map_or(usize::MAX, |limit| limit as usize)
}

/// Making a file longer than the limit raises SIGXFSZ, even if the file is only in memory.
pub(super) fn check_file_size(len: usize) -> io::Result<()> {
    match soft(Resource::Fsize) {
        Some(limit) if len as u64 > limit => Err(io::Error::from_raw_os_error(libc::EFBIG)),
        _ => Ok(()),
    }
}

/// The error of a failed `mmap`. Its EAGAIN means that the program has called `mlockall`.
pub(super) fn mapping_error(error: io::Error) -> io::Error {
    match error.raw_os_error() {
        Some(libc::EAGAIN) => io::Error::new(
            io::ErrorKind::OutOfMemory,
            "the program locks all its memory; raise the limit on that (ulimit -l)",
        ),
        _ => error,
    }
}

/// The error of a failed `pthread_create` that has had room for its stack.
pub(super) fn thread_error(error: io::Error) -> io::Error {
    match error.raw_os_error() {
        Some(libc::EAGAIN) => io::Error::new(
            error.kind(),
            format!("{error}; raise the limit on threads (ulimit -u, or the cgroup's pids.max)"),
        ),
        _ => error,
    }
}

/// What the user can do about a lack of memory.
pub(crate) fn memory_cure() -> &'static str {
    match (soft(Resource::As), soft(Resource::Data)) {
        (Some(_), Some(_)) => "raise the limits on address space and data (ulimit -v and -d)",
        (Some(_), None) => "raise the limit on address space (ulimit -v)",
        (None, Some(_)) => "raise the limit on data (ulimit -d)",
        (None, None) => {
            "free some, or raise the limit on mappings (sysctl vm.max_map_count) \
             or, after mlockall, on locked memory (ulimit -l)"
        }
    }
}

/// What the user can do about an error.
pub(crate) fn cure(error: &io::Error) -> Option<&'static str> {
    Some(match error.raw_os_error()? {
        libc::EMFILE => "raise the limit on open files (ulimit -n)",
        libc::ENFILE => "raise the system's limit on open files (sysctl fs.file-max)",
        libc::EFBIG => "raise the limit on the size of files (ulimit -f), which memory files obey",
        libc::ENOSPC => "free some memory, or raise sysctl fs.epoll.max_user_watches",
        libc::ENOMEM => memory_cure(),
        libc::EBADF => {
            "the program has closed the library's file descriptors; close the NIC and open it again"
        }
        libc::EPERM | libc::ENOSYS => "a sandbox may forbid the system call",
        _ => return None,
    })
}
