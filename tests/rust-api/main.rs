//! The safe Rust API and the extensions to VIPL, between real processes.

mod connecting;
mod event_fds;
mod futures;
mod handlers;
mod messages;
mod ownership;
mod rdma;
mod srq;
mod suspend;
mod suspend_edges;
mod suspend_refusals;
mod traffic;

fn main() -> std::process::ExitCode {
    let modules = [
        srq::cases(),
        suspend::cases(),
        suspend_edges::cases(),
        suspend_refusals::cases(),
        messages::cases(),
        ownership::cases(),
        connecting::cases(),
        rdma::cases(),
        handlers::cases(),
        event_fds::cases(),
        futures::cases(),
    ];
    vipl_tests::run(modules.into_iter().flatten().collect())
}
