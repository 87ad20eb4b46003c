//! The one thing that the library does at exit: it waits until TCP's output has been acknowledged.
//!
//! Once the process has gone, its kernel answers any input with a reset, and sends nothing again.
//! So a message whose send had succeeded would be lost with a single dropped packet.

use std::ffi::{c_int, c_void};
use std::os::fd::BorrowedFd;
use std::ptr;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use super::caller::sleep;
use super::fork::our_fds;
use crate::os::socket::{TcpInfo, queued};

/// The bounds are those of a disconnect.
const WITHOUT_PROGRESS: Duration = Duration::from_secs(1);
const IN_ALL: Duration = Duration::from_secs(3);

const LOOK_EVERY: Duration = Duration::from_micros(500);

/// No segment that the kernel counts is longer.
const LONGEST_SEGMENT: u64 = 64 << 10;

static IS_EXITING: AtomicBool = AtomicBool::new(false);

#[used]
#[unsafe(link_section = ".fini_array")]
static ON_EXIT: extern "C" fn() = wait_after_all_destructors;

/// Other libraries' destructors may still send. An exit handler that is added now runs after them.
extern "C" fn wait_after_all_destructors() {
    unsafe extern "C" {
        fn __cxa_atexit(
            handler: extern "C" fn(*mut c_void),
            argument: *mut c_void,
            library: *mut c_void,
        ) -> c_int;
    }
    // This also runs when a Rust plugin is unloaded, which must leave no handler behind. Such a
    // plugin has closed its NICs by then.
    if our_fds().next().is_none() {
        return;
    }
    // SAFETY: the handler ignores its argument, and stays loaded while the library has fds.
    if unsafe { __cxa_atexit(await_output, ptr::null_mut(), ptr::null_mut()) } != 0 {
        await_output(ptr::null_mut());
        IS_EXITING.store(false, Relaxed);
    }
}

/// A signal handler may have called `exit`, so this takes no lock and allocates nothing.
extern "C" fn await_output(_: *mut c_void) {
    IS_EXITING.store(true, Relaxed);
    let give_up = Instant::now() + IN_ALL;
    for fd in our_fds() {
        // SAFETY: the fd is only asked about, so it does no harm if another thread closes it.
        await_acknowledgement(unsafe { BorrowedFd::borrow_raw(fd) }, give_up);
    }
}

/// Returns at once unless it is a TCP socket with output under way.
fn await_acknowledgement(socket: BorrowedFd<'_>, give_up: Instant) {
    let Some(first) = TcpInfo::of(socket) else { return };
    // What other threads send from now on is not waited for.
    let goal = first.bytes_acknowledged + most_unacknowledged(socket, &first);
    let (mut acknowledged, mut moved_at) = (first.bytes_acknowledged, Instant::now());
    while let Some(info) = TcpInfo::of(socket)
        && info.can_send()
        && info.bytes_acknowledged < goal
        && most_unacknowledged(socket, &info) != 0
    {
        let now = Instant::now();
        if info.bytes_acknowledged != acknowledged {
            (acknowledged, moved_at) = (info.bytes_acknowledged, now);
        }
        if now >= give_up || now - moved_at >= WITHOUT_PROGRESS {
            return;
        }
        sleep(LOOK_EVERY);
    }
}

/// An upper bound, in bytes. The count of a Multipath socket that has fallen back to TCP leaves out
/// what that TCP holds.
fn most_unacknowledged(socket: BorrowedFd<'_>, info: &TcpInfo) -> u64 {
    let beneath =
        u64::from(info.bytes_unsent) + u64::from(info.unacknowledged_segments) * LONGEST_SEGMENT;
    queued(socket, libc::TIOCOUTQ) as u64 + beneath
}

/// Holds a progress thread still during that wait. The program's posted buffers may have been on the
/// stack of `main`, or have been freed by its destructors.
pub(in crate::os) fn stop_if_exiting() {
    while IS_EXITING.load(Relaxed) {
        sleep(LOOK_EVERY);
    }
}
