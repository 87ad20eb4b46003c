//! Starting processes, and what a process holds.

use std::ffi::OsStr;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use nix::sys::signal::Signal;
use nix::unistd::{ForkResult, Pid, fork, getppid};

use crate::wait::eventually;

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

/// A program that ends with the test, if not before.
pub fn command(program: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new(program);
    // Cargo sets this for tests, and it would outrank the run path that picks a program's libvipl.
    command.stdin(Stdio::null()).env_remove("LD_LIBRARY_PATH");
    // SAFETY: prctl is safe between fork and exec.
    unsafe { command.pre_exec(|| Ok(nix::sys::prctl::set_pdeathsig(Signal::SIGKILL)?)) };
    command
}

/// Runs a program, which must end with status 0. Its output goes with the test's.
#[track_caller]
pub fn succeed(command: &mut Command) {
    let status = command.status().unwrap_or_else(|error| panic!("{command:?}: {error}"));
    assert!(status.success(), "{command:?} ended with {status}");
}

/// Runs a program that is a whole case, and so may ask to be skipped.
pub(crate) fn run_as_case(command: &mut Command) {
    let status = command.status().unwrap_or_else(|error| panic!("{command:?}: {error}"));
    if status.code() == Some(crate::runner::SKIPPED) {
        std::process::exit(crate::runner::SKIPPED);
    }
    assert!(status.success(), "{command:?} ended with {status}");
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

/// What a process holds that a checkpoint tool would have to deal with.
#[derive(Debug, PartialEq)]
pub struct Holdings {
    fds: usize,
    threads: usize,
    shared_mappings: usize,
}

impl Holdings {
    /// Counts them.
    pub fn now() -> Self {
        let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
        let is_shared = |line: &&str| line.split(' ').nth(1).unwrap().ends_with('s');
        let shared_mappings = maps.lines().filter(is_shared).count();
        Self { fds: open_fds(), threads: threads(), shared_mappings }
    }

    /// Only threads are waited for, as the kernel lists one for a moment after it is joined.
    #[track_caller]
    pub fn assert_restored(&self) {
        assert_eq!(Self { threads: self.threads, ..Self::now() }, *self);
        eventually("the threads to go", || threads() == self.threads);
    }
}

/// Raises the limit on open files, for tests with many connections.
pub fn allow_many_files() {
    let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: both calls only touch `limit`.
    unsafe {
        assert_eq!(libc::getrlimit(libc::RLIMIT_NOFILE, &mut limit), 0);
        limit.rlim_cur = limit.rlim_max.min(1 << 16);
        assert_eq!(libc::setrlimit(libc::RLIMIT_NOFILE, &limit), 0);
    }
}
