//! Plays rounds until the time is up, and checks after each that the library holds nothing.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use fastrand::Rng;
use vipl_tests::{Peer, open_fds, setting, two, until};

/// A round that takes longer is hung, and the alarm ends the process.
const HANG_SECONDS: u32 = 90;

/// By then, everything that a test is about has happened, however slow the machine.
const ENOUGH_ROUNDS: u64 = 3000;

/// Counts something that must happen for a run to mean anything. It orders no memory, and so hides
/// no race.
pub struct Tally(&'static str, AtomicU64);

impl Tally {
    pub const fn new(name: &'static str) -> Self {
        Self(name, AtomicU64::new(0))
    }

    pub fn add(&self, happened: bool) -> bool {
        self.1.fetch_add(happened.into(), Relaxed);
        happened
    }
}

fn library_threads() -> usize {
    let tasks = std::fs::read_dir("/proc/self/task").expect("/proc");
    let names = tasks.filter_map(|task| std::fs::read(task.ok()?.path().join("comm")).ok());
    names.filter(|name| name.starts_with(b"vipl-")).count()
}

/// `agree` is told whether this process wants another round, and says whether there is one.
pub fn play(seed: u64, tallies: &[&Tally], agree: impl Fn(bool) -> bool, round: impl Fn(Rng)) {
    let end = Instant::now() + Duration::from_secs(setting("TEST_VIPL_SECONDS").unwrap_or(2));
    let (mut rng, descriptors, mut played) = (Rng::with_seed(seed), open_fds(), 0);
    loop {
        // SAFETY: it only sets a timer.
        unsafe { libc::alarm(HANG_SECONDS) };
        let gap = tallies.iter().find(|tally| tally.1.load(Relaxed) == 0);
        if let Some(Tally(name, _)) = gap {
            assert!(played < ENOUGH_ROUNDS, "no {name} in {played} rounds");
        }
        if !agree(gap.is_some() || Instant::now() < end) {
            break;
        }
        round(rng.fork());
        played += 1;
        until("the library's threads to end", || (library_threads() == 0).then_some(()));
        until("its file descriptors to close", || (open_fds() == descriptors).then_some(()));
    }
    let counts = tallies.iter().map(|Tally(name, count)| format!(", {count:?} {name}"));
    println!("{played} rounds{}", counts.collect::<String>());
}

/// Two processes play the same rounds, and `round` is told which of them it is in.
pub fn play_in_two(seed: u64, tallies: &[&Tally], round: fn(Rng, &Peer, usize)) {
    let run = |peer: &Peer, me| {
        let agree = |wanted: bool| {
            peer.tell(wanted.into());
            (peer.hear() != 0) | wanted
        };
        play(seed, tallies, agree, |rng| round(rng, peer, me));
    };
    two(|peer| run(peer, 0), |peer| run(peer, 1));
}
