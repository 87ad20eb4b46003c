//! Cases that are checks in a shell script.

use std::process::Command;
use std::time::Duration;

use crate::c::tests;
use crate::case::Case;
use crate::process::{command, run_as_case};
use crate::settings::home;

/// A script, named from `tests/`. It may run make and Cargo as the user would.
pub fn start(script: &str) -> Command {
    let mut command = command(tests().join(script));
    for name in ["MAKEFLAGS", "MAKELEVEL", "MFLAGS", "VIPL_TRANSPORTS", "TEST_VIPL_PROGRAMS"] {
        command.env_remove(name);
    }
    command
}

/// A case for each check that `SCRIPT --list` names, which runs `SCRIPT CHECK ARGUMENT...`.
pub fn cases(script: &'static str, group: &str, arguments: &[&str]) -> Vec<Case> {
    let listed = start(script).arg("--list").output().expect("a script");
    assert!(listed.status.success(), "{listed:?}");
    let case = |check: &str| {
        let arguments: Vec<String> =
            [&[check], arguments].concat().into_iter().map(Into::into).collect();
        // Cargo needs the real home folder. The key still goes to the case's own configuration folder.
        let users_home = home();
        let test = move || run_as_case(start(script).args(&arguments).env("HOME", &users_home));
        // A check picks its own transports, so it runs once. Some compile the crates.
        Case::new(format!("{group}::{check}"), test)
            .only_on("shm")
            .deadline(Duration::from_secs(1200))
    };
    String::from_utf8(listed.stdout).expect("text").lines().map(case).collect()
}
