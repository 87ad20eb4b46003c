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

/// The exit status of a skipped case, as in Automake. `SKIP` in `c/check.h` uses it too.
pub(crate) const SKIPPED: i32 = 77;

fn start(case: &Case, transport: &str, home: &std::path::Path) -> Pid {
    std::fs::create_dir(home).expect("a home directory");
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

/// Ends a case that cannot check anything on this machine. The runner reports it as skipped.
pub fn skip(reason: &str) -> ! {
    println!("{reason}");
    std::process::exit(SKIPPED)
}

/// Cases that test what is installed under `TEST_VIPL_PREFIX`. Without that variable, one skipped
/// case of the given name stands for them.
pub fn installed(name: &str, cases: impl FnOnce() -> Vec<Case>) -> Vec<Case> {
    if std::env::var_os("TEST_VIPL_PREFIX").is_some() {
        return cases();
    }
    vec![Case::new(name, || skip("these cases need TEST_VIPL_PREFIX, which `make test` sets"))]
}

/// Like [`run`], for a suite whose cases are all [`installed`] ones.
pub fn run_installed(cases: impl FnOnce() -> Vec<Case>) -> ExitCode {
    run(installed("all", cases))
}

/// Runs the cases whose full names contain one of the arguments, or all of them. It fails if
/// any case fails, or if none passes.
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
        for (name, ..) in &chosen {
            println!("{name}: test");
        }
        return ExitCode::SUCCESS;
    }

    let homes = tempfile::tempdir().expect("a temporary directory");
    if std::env::var_os("TEST_VIPL_PROGRAMS").is_none() {
        settings::set("TEST_VIPL_PROGRAMS", homes.path());
    }
    for (.., case) in &chosen {
        (case.build)();
    }
    if flag("--build") {
        return ExitCode::SUCCESS;
    }

    let mut chosen = chosen.into_iter().enumerate();
    let mut running = HashMap::new();
    let (mut passed, mut failed, mut skipped) = (0, 0, 0);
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
        let (count, verdict) = match status {
            WaitStatus::Exited(_, 0) => (&mut passed, "ok".into()),
            WaitStatus::Exited(_, SKIPPED) => (&mut skipped, "skipped".into()),
            WaitStatus::Signaled(_, Signal::SIGALRM, _) => (&mut failed, "FAILED: hung".into()),
            _ => (&mut failed, format!("FAILED: {status:?}")),
        };
        *count += 1;
        println!("test {name} ... {verdict}");
        if verdict != "ok" || flag("--nocapture") {
            let log = std::fs::read(home.join("log")).expect("the log");
            for line in String::from_utf8_lossy(&log).lines() {
                println!("    {line}");
            }
        }
    }
    if passed + failed == 0 {
        println!("No case ran. `--list` names the cases of this suite.");
    }
    let is_success = passed > 0 && failed == 0;
    let verdict = if is_success { "ok" } else { "FAILED" };
    println!("\ntest result: {verdict}. {passed} passed; {failed} failed; {skipped} skipped\n");
    if is_success { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
