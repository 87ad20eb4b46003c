//! The library's threads.

use std::io;
use std::thread::{Builder, JoinHandle};

use nix::sys::signal::{SigSet, SigmaskHow, Signal};

/// Starts a thread that takes none of the program's signals.
pub(crate) fn spawn(
    name: &str,
    body: impl FnOnce() + Send + 'static,
) -> io::Result<JoinHandle<()>> {
    let mut blocked = SigSet::all();
    // These come from the thread's own faults. Blocking them would only bypass a crash handler.
    for fault in [Signal::SIGSEGV, Signal::SIGBUS, Signal::SIGFPE, Signal::SIGILL] {
        blocked.remove(fault);
    }
    let original = blocked.thread_swap_mask(SigmaskHow::SIG_BLOCK)?;
    let thread = Builder::new().name(name.into()).spawn(body);
    let _ = original.thread_set_mask();
    thread
}

/// How much processor time the calling thread has used.
pub(crate) fn cpu_time() -> std::time::Duration {
    nix::time::ClockId::CLOCK_THREAD_CPUTIME_ID.now().map(Into::into).unwrap_or_default()
}

/// Asks for short time slices, with which the calling thread preempts a spinning one as soon as it
/// wakes. This needs no privilege. Kernels before 6.12 ignore it.
pub(crate) fn request_short_slices() {
    // SAFETY: all-zero is a valid `sched_attr`.
    let mut attr: libc::sched_attr = unsafe { std::mem::zeroed() };
    // SAFETY: the kernel writes at most the given size.
    let read =
        unsafe { libc::syscall(libc::SYS_sched_getattr, 0, &raw mut attr, size_of_val(&attr), 0) };
    if read == 0 && attr.sched_policy == libc::SCHED_OTHER as u32 {
        attr.sched_runtime = 100_000;
        // SAFETY: the kernel only reads the structure, whose size field it has just filled in.
        unsafe { libc::syscall(libc::SYS_sched_setattr, 0, &raw const attr, 0) };
    }
}
