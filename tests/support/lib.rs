//! Runs tests between real processes, each with a deadline and with settings of its own.

mod peer;
mod process;
mod runner;
mod settings;

pub use peer::{Peer, two};
pub use process::{open_fds, threads};
pub use runner::{Case, run};
pub use settings::{reserve_port, set, transport};

use std::time::{Duration, Instant};

/// The time-out for whatever should succeed. Only a hang comes near it.
pub const PATIENCE: Duration = Duration::from_secs(30);

/// Repeats `attempt` until it gives something, and fails the test after [`PATIENCE`].
#[track_caller]
pub fn until<T>(what: &str, mut attempt: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + PATIENCE;
    loop {
        if let Some(found) = attempt() {
            return found;
        }
        assert!(Instant::now() < deadline, "timed out waiting for {what}");
        std::thread::yield_now();
    }
}

/// Bytes that differ from seed to seed and from place to place.
pub fn pattern(seed: u64, length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}

/// Makes a [`Case`] of each function, named by its path.
#[macro_export]
macro_rules! cases {
    ($($test:path),* $(,)?) => {
        vec![$($crate::Case::new(stringify!($test), $test)),*]
    };
}
