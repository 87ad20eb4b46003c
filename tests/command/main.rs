//! Tests the installed `vipl` command, under `TEST_VIPL_PREFIX`, as its user sees it.

mod info;
mod log;
mod measure;
mod program;
mod stat;
mod stop;
mod usage;

use std::process::ExitCode;

use vipl_tests::cases;

fn main() -> ExitCode {
    if std::env::var_os("TEST_VIPL_PREFIX").is_none() {
        println!(
            "The command's tests are not run: they need TEST_VIPL_PREFIX, which `make test` sets."
        );
        return ExitCode::SUCCESS;
    }
    let mut all = cases![
        measure::ping_needs_no_arguments,
        measure::ping_reaches_a_listener,
        measure::perf_runs_every_operation_polling,
        measure::perf_runs_every_operation_blocking,
        measure::damaged_echo_fails_the_initiator,
        measure::damaged_message_fails_the_listener,
        stat::shows_queues_and_traffic,
        stat::shows_a_broken_connection,
        stat::shows_whom_a_request_waits_for,
        stat::escapes_the_bytes_of_peers,
        stop::ctrl_c_stops_both_ends_and_keeps_the_figures,
        stop::listener_outlives_a_killed_peer,
        stop::initiator_fails_when_the_listener_dies,
        log::escapes_the_bytes_of_peers,
        log::explains_a_failed_descriptor,
    ];
    let once = cases![
        usage::help_and_version,
        usage::bad_usage_gives_2,
        usage::bad_settings_are_named_once,
        usage::unknown_setting_is_a_warning,
        usage::failures_give_1_and_the_cure,
        usage::unwritable_output,
        info::text_and_json_agree,
        info::shows_the_settings_in_force,
        info::says_why_tcp_is_unavailable,
        measure::progress_bar_only_on_a_terminal,
        stat::shows_a_stopped_process,
        stat::fails_for_a_process_without_a_nic,
        stop::listener_ends_by_its_signal,
        stop::ctrl_c_ends_an_unanswered_request,
        stop::own_peer_ends_with_a_killed_initiator,
        log::explains_a_refused_destroy,
        log::is_quiet_by_default,
    ];
    all.extend(once.into_iter().map(|case| case.only_on("shm")));
    vipl_tests::run(all)
}
