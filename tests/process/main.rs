//! Kills, forks, sandboxes and failed acquisitions: the cases of each C file in this folder.

fn main() -> std::process::ExitCode {
    vipl_tests::run_installed(|| vipl_tests::c::cases("process"))
}
