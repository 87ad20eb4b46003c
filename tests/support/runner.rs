//! The `main` of a test program: each case gets a process, once for each transport.

use std::collections::HashMap;
use std::fs::File;
use std::os::fd::AsRawFd;
use std::process::ExitCode;

use nix::sys::signal::Signal;
use nix::sys::wait::{WaitStatus, wait};
use nix::unistd::{Pid, alarm};

use crate::case::Case;
use crate::{process, settings};

fn start(case: &Case, transport: &str, home: &std::path::Path) -> Pid {
    std::fs::create_dir(home).expect("a home folder");
    let log = File::create(home.join("log")).expect("a log");
    process::spawn(|| {
        for output in [libc::STDOUT_FILENO, libc::STDERR_FILENO] {
            // SAFETY: both descriptors are open, and nothing is buffered for them.
            unsafe { libc::dup2(log.as_raw_fd(), output) };
        }
        let _port = settings::isolate(transport, home);
        if !case.deadline.is_zero() {
            alarm::set(case.deadline.as_secs() as u32);
        }
        (case.test)();
    })
}

/// Like [`run`], for a suite that tests what is installed under `TEST_VIPL_PREFIX`.
pub fn run_installed(cases: impl FnOnce() -> Vec<Case>) -> ExitCode {
    if std::env::var_os("TEST_VIPL_PREFIX").is_none() {
        println!("These tests are not run: they need TEST_VIPL_PREFIX, which `make test` sets.");
        return ExitCode::SUCCESS;
    }
    run(cases())
}

/// Runs the cases whose full names contain one of the arguments, or all of them.
///
/// `TEST_VIPL_TRANSPORTS` lists the transports, and `TEST_VIPL_JOBS` is how many cases run at once.
/// `--list` only names them, `--build` only builds their C programs, and `--nocapture` shows the
/// output of those that pass, too.
pub fn run(cases: Vec<Case>) -> ExitCode {
    let (flags, filters): (Vec<_>, Vec<_>) =
        std::env::args().skip(1).partition(|argument| argument.starts_with('-'));
    let flag = |name: &str| flags.iter().any(|flag| flag == name);
    let transports = std::env::var("TEST_VIPL_TRANSPORTS").unwrap_or("shm,tcp".into());
    let jobs = settings::setting("TEST_VIPL_JOBS").map_or(4, |jobs| jobs.max(1) as usize);
    let chosen: Vec<_> = transports
        .split(',')
        .flat_map(|transport| cases.iter().map(move |case| (transport, case)))
        .filter(|(transport, case)| case.transport.as_ref().is_none_or(|only| only == transport))
        .map(|(transport, case)| (format!("{transport}::{}", case.name), transport, case))
        .filter(|(name, ..)| filters.is_empty() || filters.iter().any(|part| name.contains(part)))
        .collect();
    if flag("--list") {
        chosen.iter().for_each(|(name, ..)| println!("{name}: test"));
        return ExitCode::SUCCESS;
    }

    let homes = tempfile::tempdir().expect("a temporary folder");
    if std::env::var_os("TEST_VIPL_PROGRAMS").is_none() {
        settings::set("TEST_VIPL_PROGRAMS", homes.path());
    }
    chosen.iter().for_each(|(.., case)| (case.build)());
    if flag("--build") {
        return ExitCode::SUCCESS;
    }

    let mut chosen = chosen.into_iter().enumerate();
    let mut running = HashMap::new();
    let (mut passed, mut failed) = (0, 0);
    loop {
        for (number, (name, transport, case)) in chosen.by_ref().take(jobs - running.len()) {
            let home = homes.path().join(number.to_string());
            running.insert(start(case, transport, &home), (name, home));
        }
        if running.is_empty() {
            break;
        }
        let status = wait().expect("a running case");
        let Some((name, home)) = status.pid().and_then(|pid| running.remove(&pid)) else {
            continue;
        };
        let success = matches!(status, WaitStatus::Exited(_, 0));
        match status {
            _ if success => println!("test {name} ... ok"),
            WaitStatus::Signaled(_, Signal::SIGALRM, _) => println!("test {name} ... FAILED: hung"),
            _ => println!("test {name} ... FAILED: {status:?}"),
        }
        *(if success { &mut passed } else { &mut failed }) += 1;
        if !success || flag("--nocapture") {
            let log = std::fs::read(home.join("log")).expect("the log");
            String::from_utf8_lossy(&log).lines().for_each(|line| println!("    {line}"));
        }
    }
    let verdict = if failed == 0 { "ok" } else { "FAILED" };
    println!("\ntest result: {verdict}. {passed} passed; {failed} failed\n");
    if failed == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
