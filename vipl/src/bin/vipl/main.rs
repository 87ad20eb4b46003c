//! The `vipl` command.

mod info;
mod interrupt;
mod perf;
mod plan;
mod responder;
mod session;
mod stat;
mod table;

use std::io;
use std::process::ExitCode;

use clap::{Parser, Subcommand};

/// Any failure. Its text is for the user.
type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

/// Inspect, test and measure VIA connections.
#[derive(Parser)]
#[command(
    version,
    after_help = "Exit status: 0 on success, 1 on failure, 2 for bad usage, 130 after Ctrl-C.\nSettings come from VIPL_* variables, which `vipl info` lists."
)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
    /// Print JSON in place of text
    #[arg(long, global = true)]
    json: bool,
}

#[derive(Subcommand)]
enum Command {
    /// Show NICs, transports, limits and settings, and how to mend what is unavailable
    Info,
    /// Check a connection, with checked data, and show its latency and bandwidth
    Ping(perf::Ping),
    /// Measure sends, RDMA writes or RDMA reads over a range of sizes
    Perf(perf::Perf),
    /// Show the VIs of your own running processes, and what they wait for
    Stat {
        /// Only these processes
        pids: Vec<u32>,
    },
}

fn run(Arguments { command, json }: Arguments) -> Result<()> {
    vipl::stderr_log::install()?;
    match command {
        Command::Info => info::run(json),
        Command::Ping(ping) => ping.run(json),
        Command::Perf(perf) => perf.run(json),
        Command::Stat { pids } => stat::run(&pids, json),
    }
}

fn main() -> ExitCode {
    let result = run(Arguments::parse());
    interrupt::obey();
    let Err(error) = result else { return ExitCode::SUCCESS };
    // A reader such as `head` closes our output once it has seen enough.
    if error.downcast_ref::<io::Error>().is_some_and(|it| it.kind() == io::ErrorKind::BrokenPipe) {
        return ExitCode::SUCCESS;
    }
    if !vipl::stderr_log::has_warned(&error.to_string()) {
        eprintln!("vipl: {error}");
    }
    ExitCode::FAILURE
}
