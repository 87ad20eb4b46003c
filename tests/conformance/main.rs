//! The conformance suite: VIPL's rules, checked through its C calls between real processes. It is
//! written once, and runs on every transport and at every reliability level.

#[macro_use]
mod rig;

mod bad_input;
mod completion;
mod connecting;
mod destroy;
mod faults;
mod layout;
mod limits;
mod loss;
mod memory;
mod model;
mod rdma;
mod transfer;

use vipl_ffi::*;
use vipl_tests::Case;

/// A case for each reliability level of each function.
fn at_levels(tests: &[(&str, fn(u16))], levels: u16) -> Vec<Case> {
    let names = [
        (VIP_SERVICE_UNRELIABLE, "unreliable"),
        (VIP_SERVICE_RELIABLE_DELIVERY, "delivery"),
        (VIP_SERVICE_RELIABLE_RECEPTION, "reception"),
    ];
    let levels = names.into_iter().filter(|(level, _)| level & levels != 0);
    let cases = levels.flat_map(|(level, level_name)| {
        tests.iter().map(move |&(name, test)| {
            Case::new(format!("{name}::{level_name}"), move || test(level))
        })
    });
    cases.collect()
}

fn main() -> std::process::ExitCode {
    let modules = [
        transfer::cases(),
        rdma::cases(),
        faults::cases(),
        memory::cases(),
        completion::cases(),
        connecting::cases(),
        loss::cases(),
        destroy::cases(),
        bad_input::cases(),
        limits::cases(),
        layout::cases(),
        model::cases(),
    ];
    vipl_tests::run(modules.into_iter().flatten().collect())
}
