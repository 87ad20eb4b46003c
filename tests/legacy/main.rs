//! The habits of old VI programs: the cases of each C file in this folder.

fn main() -> std::process::ExitCode {
    vipl_tests::run_installed(|| vipl_tests::c::cases("legacy"))
}
