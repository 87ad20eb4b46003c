//! System calls and threads, wrapped so that the library stays a good guest in its process.

pub(crate) mod biased;
pub(crate) mod caller;
pub(crate) mod cross_memory;
pub(crate) mod driver;
mod event_fd;
mod exit;
pub(crate) mod fence;
pub(crate) mod fork;
pub(crate) mod futex;
pub(crate) mod heap;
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
#[cfg(feature = "stderr-log")]
pub(crate) mod stderr;
pub(crate) mod sync;
pub(crate) mod thread;
pub(crate) mod unwind;
#[cfg(feature = "verbs")]
mod userfault;
pub(crate) mod wiped;

use std::io;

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
