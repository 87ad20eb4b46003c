//! Lets a link outlive its pipe.
//!
//! Each side finishes the frame it is writing, sends `PAUSE`, and then writes nothing. A side that
//! has both sent and heard one has read all that the pipe will bring, and lets it go. Held
//! requests, owed replies and all counts stay in the link, and carry on over the next pipe.

use std::time::Duration;

use super::Link;
use super::frame::{Header, kind};
use super::inbound::Stall;
use super::outbound::Route;
use crate::transport::{AnyPipe, Gap};

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Pause {
    /// How long this side may stay away, if it asked for the pause.
    asked: Option<Duration>,
    /// How long the peer may. Zero if it only answered.
    pub(super) heard: Option<Duration>,
    sent: bool,
    parted: bool,
}

impl Pause {
    #[inline]
    pub(super) fn has_begun(&self) -> bool {
        self.asked.is_some() || self.heard.is_some()
    }

    pub(super) fn is_ours(&self) -> bool {
        self.asked.is_some()
    }

    pub(super) fn is_mutual(&self) -> bool {
        self.sent && self.heard.is_some()
    }
}

impl Link {
    /// Starts to part from the pipe, for at most `absence`.
    pub(crate) fn pause(&mut self, absence: Duration) {
        (self.pause.asked, self.is_clear) = (Some(absence), false);
    }

    /// If the link has parted from its pipe: how long to wait for the peer, and whether this side
    /// asked for it.
    pub(crate) fn parted(&self) -> Option<(Duration, bool)> {
        let Pause { asked, heard, parted, .. } = self.pause;
        parted.then(|| (asked.max(heard).unwrap_or_default(), asked.is_some()))
    }

    /// Carries on over a new pipe.
    pub(crate) fn rejoin(&mut self, pipe: AnyPipe) {
        self.pause = Pause::default();
        if self.inbound.is_stalled() {
            self.inbound.stall = Stall::Since(None);
        }
        self.set_pipe(pipe);
    }

    pub(super) fn write_pause(&mut self) -> bool {
        if self.pause.sent || self.outbound.flying != 0 {
            return false;
        }
        let absence =
            self.pause.asked.unwrap_or_default().as_millis().try_into().unwrap_or(u64::MAX);
        self.pause.sent = Header { number: absence.into(), ..Header::new(kind::PAUSE) }
            .put_with(&mut *self.pipe, &[]);
        self.outbound.blocked = !self.pause.sent;
        self.pause.sent
    }

    /// Lets the pipe go once both sides have paused, and ours is sure to arrive.
    #[cold]
    pub(super) fn try_to_part(&mut self) -> bool {
        let ready = self.pause.is_mutual() && !self.pause.parted && self.peer_ended.is_none();
        if !ready || (self.pipe.departed() < self.pipe.written() && self.pipe.failure().is_none()) {
            return false;
        }
        // A peer that gave up waiting for us may have disconnected after its pause.
        if self.pipe.peek().is_some() {
            return true;
        }
        self.tickets.all_departed();
        // A question is about one pipe, and means nothing to the next.
        self.outbound.answer = None;
        if self.outbound.route != Route::Placed {
            self.outbound.route = Route::Open;
        }
        self.set_pipe(AnyPipe::Other(Box::new(Gap)));
        self.pause.parted = true;
        true
    }
}
