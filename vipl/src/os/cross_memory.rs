//! Copies between this process and another, made by the kernel.

use std::io;

use super::span::Span;

/// Whether a later `iovec` is known to become visible after an earlier one. The kernel does not
/// promise it, so it is relied on only where a test shows it.
pub(crate) const KEEPS_ORDER: bool = cfg!(target_arch = "x86_64");

/// Copies `local` to `remote` in process `pid`, or the other way if `read` is set.
///
/// # Safety
/// For a read, `local` may be written.
pub(crate) unsafe fn copy(
    pid: i32,
    local: &[Span],
    remote: &[Span],
    read: bool,
) -> io::Result<usize> {
    let call = if read { libc::process_vm_readv } else { libc::process_vm_writev };
    // SAFETY: a `Span` is laid out as an `iovec`, and the caller vouches for what is written here.
    let count = unsafe {
        call(
            pid,
            local.as_ptr().cast(),
            local.len() as _,
            remote.as_ptr().cast(),
            remote.len() as _,
            0,
        )
    };
    usize::try_from(count).map_err(|_| io::Error::last_os_error())
}
