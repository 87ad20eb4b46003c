//! How often polls read a socket, for a program that polls many times and then waits.
//!
//! If its polls lately ended in a sleep, they did not pay. Each read is a system call, and beside busy
//! processes the scheduler makes the thread wait several times as long as it has run. So after a few
//! reads in vain, polls that follow each other closely share one read.

use std::time::{Duration, Instant};

use crate::heuristic::Heuristic;

const FREE_READS: u32 = 2;

/// About what the wake-up would cost that the program was prepared to wait for.
const BETWEEN_READS: Duration = Duration::from_micros(10);

#[derive(Clone, Copy, Default)]
pub(crate) enum Pacing {
    #[default]
    Off,
    AfterSleep {
        reads: u32,
    },
    Paced {
        last_read: Instant,
    },
}

impl Pacing {
    pub(crate) fn on_sleep(&mut self) {
        if Heuristic::PacedPolls.is_on() {
            *self = Self::AfterSleep { reads: 0 };
        }
    }

    /// A poll has found a message, so polling pays again.
    pub(crate) fn on_found(&mut self) {
        *self = Self::Off;
    }

    /// Says whether this poll reads the socket.
    #[inline]
    pub(crate) fn allows_read(&mut self, now: impl Fn() -> Instant) -> bool {
        match *self {
            Self::Off => {}
            Self::AfterSleep { reads: reads @ ..FREE_READS } => {
                *self = Self::AfterSleep { reads: reads + 1 }
            }
            Self::Paced { last_read } if now() - last_read < BETWEEN_READS => return false,
            _ => *self = Self::Paced { last_read: now() },
        }
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn reads_of_100_polls(pacing: &mut Pacing, apart: Duration) -> usize {
        let start = Instant::now();
        (0..100).filter(|&poll| pacing.allows_read(|| start + apart * poll)).count()
    }

    #[test]
    fn only_close_polls_after_a_sleep_share_a_read_and_only_until_one_pays() {
        let (mut pacing, close) = (Pacing::Off, BETWEEN_READS / 100);
        assert_eq!(reads_of_100_polls(&mut pacing, close), 100);
        pacing.on_sleep();
        assert_eq!(reads_of_100_polls(&mut pacing, close), FREE_READS as usize + 1);
        pacing.on_sleep();
        assert_eq!(reads_of_100_polls(&mut pacing, BETWEEN_READS), 100);
        pacing.on_found();
        assert_eq!(reads_of_100_polls(&mut pacing, close), 100);
    }
}
