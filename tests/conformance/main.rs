//! The conformance suite: VIPL's rules, checked through its C calls between real processes. It is
//! written once, and runs on every transport and at every reliability level.

mod atomics;
mod bad_input;
mod completion;
mod connecting;
mod destroy;
mod extension_calls;
mod extensions;
mod faults;
mod layout;
mod limits;
mod loss;
mod memory;
mod model;
mod progress;
mod rdma;
mod transfer;

fn main() -> std::process::ExitCode {
    let modules = [
        transfer::cases(),
        rdma::cases(),
        atomics::cases(),
        faults::cases(),
        memory::cases(),
        completion::cases(),
        connecting::cases(),
        loss::cases(),
        destroy::cases(),
        progress::cases(),
        extensions::cases(),
        extension_calls::cases(),
        bad_input::cases(),
        limits::cases(),
        layout::cases(),
        model::cases(),
    ];
    vipl_tests::run(modules.into_iter().flatten().collect())
}
