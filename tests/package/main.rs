//! What a user gets: the installed files, the Debian package and the crates. `check` has the cases.

use std::process::ExitCode;
use std::time::Duration;

use vipl_tests::{Case, c, command, home, set, succeed};

fn main() -> ExitCode {
    let script = || command(c::tests().join("package/check"));
    let names = String::from_utf8(script().arg("--list").output().unwrap().stdout).unwrap();
    assert!(!names.is_empty(), "`check --list` has failed");
    let users_home = home();
    let case = |name: &str| {
        let (check, users_home) = (name.to_owned(), users_home.clone());
        // Cargo needs the real home folder. The key has a place of its own.
        let test = move || succeed(script().arg(&check).env("HOME", &users_home));
        // Each check picks its own transports, and some compile the crates.
        Case::new(name, test).only_on("shm").deadline(Duration::from_secs(900))
    };
    // They share make's and Cargo's output folders.
    set("TEST_VIPL_JOBS", "1");
    vipl_tests::run_installed(|| names.lines().map(case).collect())
}
