//! System calls, threads and locks.

pub(crate) mod biased;
pub(crate) mod cross_memory;
#[cfg(feature = "verbs")]
pub(crate) mod deletion;
pub(crate) mod driver;
mod event_fd;
pub(crate) mod fence;
pub(crate) mod futex;
mod guest;
pub(crate) mod interfaces;
pub mod libfabric;
pub(crate) mod limits;
pub(crate) mod mapping;
pub(crate) mod mptcp;
pub(crate) mod netlink;
pub(crate) mod park;
pub(crate) mod pipe_socket;
pub(crate) mod poller;
pub(crate) mod procfs;
pub(crate) mod readiness;
pub(crate) mod socket;
pub(crate) mod span;
pub(crate) mod sync;
pub(crate) mod timer;
pub(crate) mod wiped;

use std::io;
use std::time::Duration;

use ring::rand::{SecureRandom, SystemRandom};

use self::guest::exit;
#[cfg(feature = "stderr-log")]
pub(crate) use self::guest::stderr;
pub(crate) use self::guest::{caller, environment, fork, heap, thread, unwind};

/// The user that the kernel will name to our peers.
pub(crate) fn user_id() -> u32 {
    rustix::process::geteuid().as_raw()
}

/// rustix's own `clock_gettime` calls `dlsym` at its first use. That would wait for good on a thread of
/// ours while a plugin's constructor, which holds the loader's lock, waits for that thread.
fn read_clock(clock: libc::clockid_t) -> Duration {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: it writes one `timespec`.
    unsafe { libc::clock_gettime(clock, &mut time) };
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}

/// Bytes that nobody else can predict. Unlike rustix, ring also works where a sandbox refuses the
/// system call, as it then reads `/dev/urandom`.
pub(crate) fn random<const N: usize>() -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    caller::uncancelled(|| SystemRandom::new().fill(&mut bytes))
        .map_err(|_| io::Error::other("neither getrandom nor /dev/urandom works"))?;
    Ok(bytes)
}
