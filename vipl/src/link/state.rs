//! A link's parts, and the states that it goes through.

use super::end::End;
use super::flow::Flow;
use super::pause::{Absence, Pause};
use super::recv::Receiver;
use super::send::Sender;
use crate::transport::AnyPipe;

/// Which side found that the link is over.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Origin {
    Local,
    Peer,
}

pub(super) enum LinkState {
    Open {
        pipe: AnyPipe,
        pause: Option<Pause>,
    },
    /// It has let its pipe go, and waits for another.
    Paused(Absence),
    /// It is over, but the peer is in the middle of a direct copy. So no descriptor is flushed yet.
    Revoking {
        pipe: AnyPipe,
        end: End,
        origin: Origin,
    },
    /// The peer is gone. Sends that completed there are still to be delivered here.
    Draining(End),
    /// It must be closed. With a pipe, the peer is still to be told.
    Ended(End, Option<AnyPipe>),
}

impl LinkState {
    pub(super) fn pipe(&mut self) -> Option<&mut AnyPipe> {
        match self {
            Self::Open { pipe, .. } | Self::Revoking { pipe, .. } => Some(pipe),
            Self::Ended(_, pipe) => pipe.as_mut(),
            Self::Paused(_) | Self::Draining(_) => None,
        }
    }

    /// The absence, once the peer has been sent our `PAUSE`. It reads nothing after that frame, and
    /// waits for another pipe.
    pub(super) fn announced_absence(&self) -> Option<Absence> {
        match self {
            Self::Open { pause: Some(pause), .. } if pause.is_sent() => Some(pause.absence),
            Self::Paused(absence) => Some(*absence),
            _ => None,
        }
    }

    /// The caller puts the next state in its place.
    pub(super) fn take_pipe(&mut self) -> Option<AnyPipe> {
        match std::mem::replace(self, Self::Paused(Absence::default())) {
            Self::Open { pipe, .. } | Self::Revoking { pipe, .. } => Some(pipe),
            Self::Ended(_, pipe) => pipe,
            Self::Paused(_) | Self::Draining(_) => None,
        }
    }
}

pub(crate) struct Link {
    pub(super) state: LinkState,
    /// Nothing is ahead of the next send or message, so the inline path may run. Set by `end_turn`.
    pub(super) is_idle: bool,
    /// Its pipe is an RDMA device's, whose posts and polls are cheap enough to deserve short paths.
    pub(super) has_device: bool,
    /// The pipe's count of output at the last `handle_timeout`. `None` if the pipe needs a first call
    /// even without output.
    pub(super) timed_output: Option<u64>,
    /// Set if this side ended the link during a pause, so that the peer must be told on a new pipe.
    pub(super) ended_during: Option<Absence>,
    /// How many turns of the general path have read something, and how many had at the last ping.
    pub(super) inputs: u64,
    pub(super) pinged_at: Option<u64>,
    pub(super) flow: Flow,
    pub(super) sender: Sender,
    pub(super) receiver: Receiver,
}
