//! Copies between this process and another, made by the kernel.
//!
//! `process_vm_writev` names its target by a pid. By the time of the call, that may belong to another
//! process, or to a program that the target has since become by `exec`. So each copy starts with a
//! word of the target's *landmark*, a page that only the right address space has. The kernel holds
//! on to one address space throughout a call, and stops at the first range that is missing there.

use std::io;
use std::sync::OnceLock;

use super::fork::PerProcess;
use super::mapping::Mapping;
use super::span::Span;

/// Whether a later `iovec` is known to become visible after an earlier one. The kernel does not
/// promise it, so it is relied on only where a test shows it.
pub(crate) const KEEPS_ORDER: bool = cfg!(target_arch = "x86_64");

static LANDMARK: PerProcess<OnceLock<Option<Mapping>>> = PerProcess::new();

/// The address of this process's landmark, or 0 if it can have none. What the page holds means nothing.
pub(crate) fn landmark() -> usize {
    let page = LANDMARK.get().get_or_init(Mapping::page_at_random);
    page.as_ref().map_or(0, |page| page.span().address)
}

/// The memory of another process.
pub(crate) struct AddressSpace {
    pid: i32,
    landmark: Span,
    /// The local ranges of the current copy.
    local: Vec<Span>,
}

impl AddressSpace {
    pub(crate) fn new(pid: i32, landmark: usize) -> Self {
        Self { pid, landmark: Span::new(landmark, 8), local: Vec::new() }
    }

    /// Copies the spans of `from` to `to`, one after another, and says whether all was copied.
    pub(crate) fn write(&mut self, to: Span, from: &[Span]) -> io::Result<bool> {
        // SAFETY: the kernel only reads the local spans, and checks their addresses.
        unsafe { self.copy(libc::SYS_process_vm_writev, to, from) }
    }

    /// # Safety
    /// `into` may be written.
    pub(crate) unsafe fn read(&mut self, from: Span, into: &[Span]) -> io::Result<bool> {
        // SAFETY: as the caller promises.
        unsafe { self.copy(libc::SYS_process_vm_readv, from, into) }
    }

    /// # Safety
    /// `call` may do to `local` what it does.
    unsafe fn copy(
        &mut self,
        call: libc::c_long,
        remote: Span,
        local: &[Span],
    ) -> io::Result<bool> {
        let mut scratch = [0; 8];
        self.local.clear();
        self.local.push(Span::of_mut(&mut scratch));
        self.local.extend(local);
        let (ours, theirs) = (&self.local, [self.landmark, remote]);
        // SAFETY: a `Span` is laid out as an `iovec`, and the caller vouches for the rest.
        let count = unsafe {
            libc::syscall(call, self.pid, ours.as_ptr(), ours.len(), &theirs, theirs.len(), 0_usize)
        };
        match usize::try_from(count) {
            Ok(count) => Ok(count == scratch.len() + remote.len),
            Err(_) => Err(io::Error::last_os_error()),
        }
    }
}
