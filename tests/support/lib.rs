//! Runs tests between real processes, each with a deadline and with settings of its own.
//!
//! [`ffi`] is the rig for the C calls, and [`safe`] the one for the safe API. [`c`] starts the
//! cases that are written in C, whose own rig is the headers in `c/`.

#![allow(clippy::macro_metavars_in_unsafe, reason = "`call!` is there to hide the `unsafe`")]

pub mod c;
mod case;
mod event_loop;
#[allow(missing_docs, reason = "most names in a rig say all that there is to say")]
pub mod ffi;
mod peer;
mod process;
#[allow(missing_docs, reason = "most names in a rig say all that there is to say")]
pub mod relay;
mod runner;
#[allow(missing_docs, reason = "most names in a rig say all that there is to say")]
pub mod safe;
pub mod script;
mod settings;
#[allow(missing_docs, reason = "most names in a rig say all that there is to say")]
pub mod verbs;
mod wait;

pub use case::Case;
pub use event_loop::{EventLoop, is_readable};
pub use peer::{Peer, two};
pub use process::{Holdings, allow_many_files, command, open_fds, spawn, succeed, threads};
pub use runner::{installed, run, run_installed, skip};
pub use settings::{home, port, prefix, programs, reserve_port, set, setting, transport, unset};
pub use wait::{PATIENCE, eventually, until};

/// Bytes that differ from seed to seed and from place to place.
pub fn pattern(seed: u64, length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}
