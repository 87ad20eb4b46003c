//! Tests the runner's own verdicts, by running this program again as a small suite.

use std::process::ExitCode;

use vipl_tests::{Case, command, installed, run, skip};

const SAMPLE: &str = "TEST_VIPL_SAMPLE_SUITE";

fn sample_cases() -> Vec<Case> {
    let mut cases = vec![
        Case::new("passes", || assert!(vipl_tests::home().exists())),
        Case::new("fails", || panic!("planned")),
        Case::new("cannot_check", || skip("there is no such device")),
    ];
    cases.extend(installed("needs_prefix", Vec::new));
    cases
}

/// Runs the sample cases that the filters name, and checks the verdict and a part of the output.
fn check(filters: &[&str], is_success: bool, expected: &str) {
    let mut suite = command(std::env::current_exe().unwrap());
    suite.args(filters).env(SAMPLE, "1").env("TEST_VIPL_TRANSPORTS", "shm");
    let output = suite.env_remove("TEST_VIPL_PREFIX").output().unwrap();
    let text = String::from_utf8_lossy(&output.stdout);
    assert_eq!(output.status.success(), is_success, "{text}");
    assert!(text.contains(expected), "{text}");
}

fn a_skipped_case_is_shown_with_its_reason() {
    check(&["passes", "cannot_check"], true, "... skipped\n    there is no such device");
    check(&["passes", "needs_prefix"], true, "1 passed; 0 failed; 1 skipped");
}

fn a_run_of_no_case_fails() {
    check(&["misspelt"], false, "No case ran");
    check(&["cannot_check", "needs_prefix"], false, "No case ran");
}

fn one_failure_fails_the_run() {
    check(&[], false, "1 passed; 1 failed; 2 skipped");
}

fn main() -> ExitCode {
    if std::env::var_os(SAMPLE).is_some() {
        return run(sample_cases());
    }
    run(vec![
        Case::new(
            "a_skipped_case_is_shown_with_its_reason",
            a_skipped_case_is_shown_with_its_reason,
        ),
        Case::new("a_run_of_no_case_fails", a_run_of_no_case_fails),
        Case::new("one_failure_fails_the_run", one_failure_fails_the_run),
    ])
}
