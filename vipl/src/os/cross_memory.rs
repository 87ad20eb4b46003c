//! Copies between this process and another, made by the kernel.
//!
//! They go through `/proc/PID/mem`, and not `process_vm_writev`. That call names a process, which may
//! run another program by the time the call is made. The file is bound to the address space that it
//! was opened on. The kernel allows both under the same rules.

use std::io;
use std::os::fd::AsRawFd;
use std::sync::{Arc, Weak};

use nix::fcntl::{OFlag, open};
use nix::sys::stat::Mode;
use rustc_hash::FxHashMap;

use super::fork::{Fd, PerProcess};
use super::span::Span;
use super::sync::Lock;

/// Whether a later `iovec` is known to become visible after an earlier one. The kernel does not
/// promise it, so it is relied on only where a test shows it.
pub(crate) const KEEPS_ORDER: bool = cfg!(target_arch = "x86_64");

pub(crate) struct AddressSpace(Fd);

/// So that many connections to one process take one descriptor.
static OPEN: PerProcess<Lock<FxHashMap<i32, Weak<AddressSpace>>>> = PerProcess::new();

impl AddressSpace {
    /// The address space of a process, if `is_right` finds it to be the one that is meant. It may
    /// not be, after an exec, or if `/proc` is that of another PID namespace or of a sandbox.
    pub(crate) fn open(
        pid: i32,
        is_right: impl Fn(&Self) -> io::Result<bool>,
    ) -> io::Result<Arc<Self>> {
        let known = OPEN.get().lock().get(&pid).and_then(Weak::upgrade);
        if let Some(known) = known.filter(|known| is_right(known).unwrap_or(false)) {
            return Ok(known);
        }
        let (path, flags) = (format!("/proc/{pid}/mem"), OFlag::O_RDWR | OFlag::O_CLOEXEC);
        let space = Arc::new(Self(Fd::open(|| open(path.as_str(), flags, Mode::empty()))?));
        if !is_right(&space)? {
            return Err(io::Error::other(format!("{path} does not reach the peer")));
        }
        let mut open = OPEN.get().lock();
        open.retain(|_, space| space.strong_count() != 0);
        open.insert(pid, Arc::downgrade(&space));
        Ok(space)
    }

    /// Copies `from` there, one span after another. Once the address space has gone, that is 0 bytes.
    pub(crate) fn write(&self, address: usize, from: &[Span]) -> io::Result<usize> {
        // SAFETY: the kernel only reads the spans, and checks their addresses.
        unsafe { self.copy(libc::SYS_pwritev, address, from) }
    }

    /// # Safety
    /// `into` may be written.
    pub(crate) unsafe fn read(&self, address: usize, into: &[Span]) -> io::Result<usize> {
        // SAFETY: as the caller promises.
        unsafe { self.copy(libc::SYS_preadv, address, into) }
    }

    /// The C library's own wrappers are cancellation points.
    ///
    /// # Safety
    /// `call` may do to `local` what it does.
    unsafe fn copy(&self, call: libc::c_long, address: usize, local: &[Span]) -> io::Result<usize> {
        // SAFETY: a `Span` is laid out as an `iovec`, and the caller vouches for the rest.
        let count = unsafe {
            libc::syscall(call, self.0.as_raw_fd(), local.as_ptr(), local.len(), address, 0)
        };
        usize::try_from(count).map_err(|_| io::Error::last_os_error())
    }
}
