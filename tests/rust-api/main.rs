//! The safe Rust API and the extensions to VIPL, between real processes.

mod addresses;
mod atomics;
mod batches;
mod builder;
mod closing;
mod connecting;
mod encryption;
mod event_fds;
mod futures;
mod giving_up;
mod handlers;
mod messages;
mod own_memory;
mod ownership;
mod rdma;
mod scheduling;
mod shared_vi;
mod splitting;
mod srq;
mod stats;
mod streams;
mod suspend;
mod suspend_edges;
mod suspend_ends;
mod suspend_refusals;
mod traffic;
mod unknown_size;

fn main() -> std::process::ExitCode {
    let modules = [
        srq::cases(),
        suspend::cases(),
        suspend_edges::cases(),
        suspend_ends::cases(),
        suspend_refusals::cases(),
        messages::cases(),
        ownership::cases(),
        connecting::cases(),
        rdma::cases(),
        handlers::cases(),
        event_fds::cases(),
        futures::cases(),
        own_memory::cases(),
        unknown_size::cases(),
        scheduling::cases(),
        shared_vi::cases(),
        splitting::cases(),
        batches::cases(),
        giving_up::cases(),
        addresses::cases(),
        atomics::cases(),
        closing::cases(),
        builder::cases(),
        encryption::cases(),
        stats::cases(),
        streams::cases(),
    ];
    vipl_tests::run(modules.into_iter().flatten().collect())
}
