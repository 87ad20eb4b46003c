//! What a user gets: the installed files, the Debian package and the crates. `check` has the cases.

fn main() -> std::process::ExitCode {
    // They share make's and Cargo's output folders.
    vipl_tests::set("TEST_VIPL_JOBS", "1");
    vipl_tests::run_installed(|| vipl_tests::script::cases("package/check", "package", &[]))
}
