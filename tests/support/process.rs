//! Forking, and what a process holds.

use nix::sys::signal::Signal;
use nix::unistd::{ForkResult, Pid, fork, getppid};

/// Runs `work` in a child, which dies with this process, or at its first panic on any thread.
pub fn spawn(work: impl FnOnce()) -> Pid {
    let parent = Pid::this();
    // SAFETY: tests fork before they open a NIC or start a thread.
    match unsafe { fork() }.expect("fork") {
        ForkResult::Parent { child } => child,
        ForkResult::Child => {
            nix::sys::prctl::set_pdeathsig(Signal::SIGKILL).expect("prctl");
            assert_eq!(getppid(), parent, "the parent has gone");
            std::panic::set_hook(Box::new(|panic| {
                eprintln!("process {} {panic}", Pid::this());
                // SAFETY: it only ends the process.
                unsafe { libc::_exit(101) }
            }));
            work();
            std::process::exit(0)
        }
    }
}

fn entries(folder: &str) -> usize {
    std::fs::read_dir(folder).expect("/proc").count()
}

/// The number of open file descriptors.
pub fn open_fds() -> usize {
    // One is the listing's own.
    entries("/proc/self/fd") - 1
}

/// The number of threads. One that has been joined can be listed for a moment longer.
pub fn threads() -> usize {
    entries("/proc/self/task")
}
