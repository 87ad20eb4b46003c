//! Waits with a deadline.

use std::time::{Duration, Instant};

/// The time-out for whatever should succeed. Only a hang comes near it.
pub const PATIENCE: Duration = Duration::from_secs(30);

/// What one attempt gives: an `Option`, or a `bool`.
pub trait Attempt {
    type Found;

    fn found(self) -> Option<Self::Found>;
}

impl<T> Attempt for Option<T> {
    type Found = T;

    fn found(self) -> Self {
        self
    }
}

impl Attempt for bool {
    type Found = ();

    fn found(self) -> Option<()> {
        self.then_some(())
    }
}

/// Repeats `attempt` until it succeeds, and fails the test after [`PATIENCE`].
#[track_caller]
pub fn until<A: Attempt>(what: &str, attempt: impl FnMut() -> A) -> A::Found {
    repeat(what, attempt, std::thread::yield_now)
}

/// Like [`until`], but it leaves the processor to others.
#[track_caller]
pub fn eventually<A: Attempt>(what: &str, attempt: impl FnMut() -> A) -> A::Found {
    repeat(what, attempt, || std::thread::sleep(Duration::from_micros(500)))
}

#[track_caller]
fn repeat<A: Attempt>(what: &str, mut attempt: impl FnMut() -> A, pause: fn()) -> A::Found {
    let deadline = Instant::now() + PATIENCE;
    loop {
        if let Some(found) = attempt().found() {
            return found;
        }
        assert!(Instant::now() < deadline, "timed out waiting for {what}");
        pause();
    }
}
