//! Writing to the program's standard error, without ever waiting for its reader or raising a signal.

use nix::sys::signal::{SigSet, SigmaskHow, Signal};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{FileType, Mode, OFlags, fstat, open};
use rustix::io::{Errno, Result, write};
use rustix::net::{SendFlags, send};
use rustix::stdio::stderr;
use rustix::termios::isatty;

use super::fork::without_fork;

/// Makes one write, and says whether it took the whole line.
pub(crate) fn write_line(line: &[u8]) -> bool {
    // With SIGTTOU blocked, a background job writes to its terminal and is not stopped.
    let signals = Signal::SIGPIPE | Signal::SIGXFSZ | Signal::SIGTTOU;
    without_fork(|| {
        let Ok(original) = signals.thread_swap_mask(SigmaskHow::SIG_BLOCK) else { return false };
        let written = write_now(line);
        match written {
            Err(Errno::PIPE) => take_pending(Signal::SIGPIPE),
            Err(Errno::FBIG) => take_pending(Signal::SIGXFSZ),
            _ => {}
        }
        let _ = original.thread_set_mask();
        written == Ok(line.len())
    })
}

fn take_pending(signal: Signal) {
    let now = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: it only reads its arguments.
    unsafe { libc::sigtimedwait(SigSet::from(signal).as_ref(), std::ptr::null_mut(), &now) };
}

fn write_now(line: &[u8]) -> Result<usize> {
    match FileType::from_raw_mode(fstat(stderr())?.st_mode) {
        FileType::Socket => send(stderr(), line, SendFlags::DONTWAIT),
        kind if kind == FileType::Fifo || isatty(stderr()) => {
            // O_NONBLOCK on the fd itself would show in the program, and in its parent.
            let flags = OFlags::WRONLY | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
            match open(c"/proc/self/fd/2", flags, Mode::empty()) {
                Ok(own) => write(own, line),
                Err(_) => write_if_ready(line),
            }
        }
        _ => write(stderr(), line),
    }
}

/// This waits only if another writer takes the last room between the two steps.
fn write_if_ready(line: &[u8]) -> Result<usize> {
    match poll(&mut [PollFd::new(&stderr(), PollFlags::OUT)], Some(&Timespec::default()))? {
        0 => Err(Errno::AGAIN),
        _ => write(stderr(), &line[..line.len().min(libc::PIPE_BUF)]),
    }
}
