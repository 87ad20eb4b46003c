//! Seeded stress tests of threads, handlers and teardown, through the C calls, through futures,
//! and from a C program.
//!
//! `TEST_VIPL_SECONDS` is how long each runs, and `TEST_VIPL_SEED` fixes every choice, though not
//! how threads interleave. The tests have no data race of their own, so sanitizers can run them.

mod cycles;
mod duels;
mod futures;
mod fuzzed;
mod handles;
mod ledger;
mod memory;
mod moves;
mod rounds;
mod streams;
mod world;

use std::process::ExitCode;

use vipl_tests::Case;

fn main() -> ExitCode {
    let seed = vipl_tests::setting("TEST_VIPL_SEED").unwrap_or_else(|| fastrand::u32(..).into());
    let case = |name, test: fn(u64)| {
        Case::new(name, move || {
            println!("TEST_VIPL_SEED={seed}");
            test(seed);
        })
    };
    let mut cases = vec![
        case("streams", streams::lose_nothing),
        case("futures", futures::lose_nothing),
        case("duels", duels::end_cleanly),
        case("cycles", cycles::skip_one_join).only_on("shm"),
        case("fuzzed", fuzzed::hold).only_on("shm"),
    ];
    cases.extend(vipl_tests::installed("everything", || vipl_tests::c::cases("stress/c")));
    vipl_tests::run(cases)
}
