//! Tests the installed `vipl` command, under `TEST_VIPL_PREFIX`, as its user sees it.

mod info;
mod log;
mod measure;
mod program;
mod stat;
mod stop;
mod usage;

fn main() -> std::process::ExitCode {
    let modules = [
        measure::cases(),
        stat::cases(),
        stop::cases(),
        log::cases(),
        usage::cases(),
        info::cases(),
    ];
    vipl_tests::run_installed(|| modules.into_iter().flatten().collect())
}
