//! Writing to the program's standard error, without ever waiting for its reader or raising a signal.

use std::io::stderr;

use nix::errno::Errno;
use nix::fcntl::{OFlag, open};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::signal::{SigSet, SigmaskHow, Signal};
use nix::sys::socket::{MsgFlags, send};
use nix::sys::stat::{Mode, fstat};
use nix::unistd::{isatty, write};

use super::fork::without_fork;

/// Makes one write, and says whether it took the whole line.
pub(crate) fn write_line(line: &[u8]) -> bool {
    // With SIGTTOU blocked, a background job writes to its terminal and is not stopped.
    let signals = Signal::SIGPIPE | Signal::SIGXFSZ | Signal::SIGTTOU;
    without_fork(|| {
        let original = signals.thread_swap_mask(SigmaskHow::SIG_BLOCK)?;
        let written = write_now(line);
        match written {
            Err(Errno::EPIPE) => take_pending(Signal::SIGPIPE),
            Err(Errno::EFBIG) => take_pending(Signal::SIGXFSZ),
            _ => {}
        }
        original.thread_set_mask().and(written)
    }) == Ok(line.len())
}

fn take_pending(signal: Signal) {
    let now = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: it only reads its arguments.
    unsafe { libc::sigtimedwait(SigSet::from(signal).as_ref(), std::ptr::null_mut(), &now) };
}

fn write_now(line: &[u8]) -> nix::Result<usize> {
    match fstat(stderr())?.st_mode & libc::S_IFMT {
        libc::S_IFSOCK => send(libc::STDERR_FILENO, line, MsgFlags::MSG_DONTWAIT),
        kind if kind == libc::S_IFIFO || isatty(stderr()) == Ok(true) => {
            // O_NONBLOCK on the descriptor itself would show in the program, and in its parent.
            let flags = OFlag::O_WRONLY | OFlag::O_NONBLOCK | OFlag::O_NOCTTY | OFlag::O_CLOEXEC;
            match open("/proc/self/fd/2", flags, Mode::empty()) {
                Ok(own) => write(own, line),
                Err(_) => write_if_ready(line),
            }
        }
        _ => write(stderr(), line),
    }
}

/// This waits only if another writer takes the last room between the two steps.
fn write_if_ready(line: &[u8]) -> nix::Result<usize> {
    let stderr = stderr();
    let fd = std::os::fd::AsFd::as_fd(&stderr);
    match poll(&mut [PollFd::new(fd, PollFlags::POLLOUT)], PollTimeout::ZERO)? {
        0 => Err(Errno::EAGAIN),
        _ => write(fd, &line[..line.len().min(libc::PIPE_BUF)]),
    }
}
