//! System calls, threads and locks.

pub(crate) mod biased;
pub(crate) mod cross_memory;
pub(crate) mod driver;
mod event_fd;
pub(crate) mod fence;
pub(crate) mod futex;
mod guest;
pub(crate) mod interfaces;
pub(crate) mod limits;
pub(crate) mod mapping;
#[cfg(feature = "verbs")]
mod maps;
#[cfg(feature = "verbs")]
pub(crate) mod memory_monitor;
pub(crate) mod mptcp;
pub(crate) mod netlink;
pub(crate) mod park;
pub(crate) mod pipe_socket;
pub(crate) mod poller;
pub(crate) mod procfs;
pub(crate) mod readiness;
#[cfg(feature = "verbs")]
pub(crate) mod removal;
pub(crate) mod socket;
pub(crate) mod span;
pub(crate) mod sync;
#[cfg(feature = "verbs")]
mod userfault;
pub(crate) mod wiped;

use std::io;

use self::guest::exit;
#[cfg(feature = "stderr-log")]
pub(crate) use self::guest::stderr;
pub(crate) use self::guest::{caller, fork, heap, thread, unwind};

/// The user that the kernel will name to our peers.
pub(crate) fn user_id() -> u32 {
    rustix::process::geteuid().as_raw()
}

/// Bytes that nobody else can predict.
pub(crate) fn random<const N: usize>() -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    caller::uncancelled(|| getrandom::fill(&mut bytes))?;
    Ok(bytes)
}
