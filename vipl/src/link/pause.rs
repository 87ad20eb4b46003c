//! The exchange that lets a link outlive its pipe.
//!
//! Each side finishes the frame it is writing, sends `PAUSE`, and then writes nothing. A side that
//! has both sent and heard one has read all that the pipe will bring, and lets it go. Unexpected
//! requests, owed replies and all counts stay in the link, and carry on over the next pipe.

use std::time::Duration;

use super::frame::{Header, Malformed, kind};

/// How long each side may stay away.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Absence {
    /// `None` if this side only answered.
    pub(super) ours: Option<Duration>,
    theirs: Duration,
}

impl Absence {
    pub(crate) fn is_ours(self) -> bool {
        self.ours.is_some()
    }

    pub(crate) fn longest(self) -> Duration {
        self.ours.unwrap_or_default().max(self.theirs)
    }
}

/// Which of the two `PAUSE` frames have crossed the pipe.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Exchanged {
    #[default]
    Nothing,
    Sent,
    Heard,
    Mutual,
}

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Pause {
    pub(super) absence: Absence,
    exchanged: Exchanged,
}

impl Pause {
    pub(super) fn is_mutual(&self) -> bool {
        self.exchanged == Exchanged::Mutual
    }

    pub(super) fn is_sent(&self) -> bool {
        matches!(self.exchanged, Exchanged::Sent | Exchanged::Mutual)
    }

    /// Whether the peer's `PAUSE` has come, and ours has not gone.
    pub(super) fn is_unanswered(&self) -> bool {
        self.exchanged == Exchanged::Heard
    }

    pub(super) fn frame(&self) -> Header {
        let ours = self.absence.ours.unwrap_or_default().as_millis().try_into().unwrap_or(u64::MAX);
        Header { number: ours.into(), ..Header::new(kind::PAUSE) }
    }

    pub(super) fn on_sent(&mut self) {
        self.exchanged =
            if self.exchanged == Exchanged::Heard { Exchanged::Mutual } else { Exchanged::Sent };
    }

    pub(super) fn on_heard(&mut self, absence: Duration) -> Result<(), Malformed> {
        self.exchanged = match self.exchanged {
            Exchanged::Nothing => Exchanged::Heard,
            Exchanged::Sent => Exchanged::Mutual,
            Exchanged::Heard | Exchanged::Mutual => return Err(Malformed),
        };
        self.absence.theirs = absence;
        Ok(())
    }
}
