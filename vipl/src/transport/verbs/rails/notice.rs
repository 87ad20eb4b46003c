//! Records about direct transfers, which travel in the stream among the link's. See docs/protocol.md.

use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, Unaligned};

use crate::transport::direct::RemoteKey;
use crate::transport::verbs::rails::{MAX_RAILS, RailId};

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, Unaligned)]
#[repr(C)]
pub(super) struct RailQuestion {
    pub(super) rail: RailId,
    pub(super) pair: U32,
}

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, Unaligned)]
#[repr(C)]
pub(super) struct Answer {
    pub(super) rail: RailId,
    pub(super) key: RemoteKey,
}

/// How many bytes of a message a rail should carry.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, Unaligned)]
#[repr(C)]
pub(super) struct Share {
    pub(super) rail: RailId,
    pub(super) len: U32,
}

/// The part of a message's receive that is posted on one rail.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, Unaligned)]
#[repr(C)]
pub(super) struct PostedPart {
    pub(super) rail: RailId,
    pub(super) pair: U32,
    pub(super) message: U64,
    pub(super) offset: U32,
    pub(super) len: U32,
}

pub(super) enum Notice {
    /// It goes on that rail, behind a write or a send. Only a completion of the same device shows the
    /// target that what the device has acknowledged has reached memory.
    Mark(RailId),
    /// A transfer on that rail was given up, and no late packet of it may land from here on.
    Fence(RailId),
    /// They belong to the next `ASK`, and to the next `KEY`.
    Questions(Vec<RailQuestion>),
    Answers(Vec<Answer>),
    /// How receives are to be cut from now on, in the order of the parts.
    Shares(Vec<Share>),
    Posted(Vec<PostedPart>),
}

/// At most one item for each rail.
fn list<T: FromBytes + Immutable + Unaligned + Clone>(bytes: &[u8]) -> Option<Vec<T>> {
    let items = <[T]>::ref_from_bytes(bytes).ok()?;
    if items.len() <= MAX_RAILS { Some(items.into()) } else { None }
}

impl Notice {
    /// The kind is never 0, which is that of the link's records.
    pub(super) fn encode(&self) -> (u16, &[u8]) {
        match self {
            Self::Mark(rail) => (1, rail.as_bytes()),
            Self::Fence(rail) => (2, rail.as_bytes()),
            Self::Questions(questions) => (3, questions.as_bytes()),
            Self::Answers(answers) => (4, answers.as_bytes()),
            Self::Shares(shares) => (5, shares.as_bytes()),
            Self::Posted(parts) => (6, parts.as_bytes()),
        }
    }

    pub(super) fn decode(kind: u16, bytes: &[u8]) -> Option<Self> {
        Some(match kind {
            1 => Self::Mark(RailId::read_from_bytes(bytes).ok()?),
            2 => Self::Fence(RailId::read_from_bytes(bytes).ok()?),
            3 => Self::Questions(list(bytes)?),
            4 => Self::Answers(list(bytes)?),
            5 => Self::Shares(list(bytes)?),
            6 => Self::Posted(list(bytes)?),
            _ => return None,
        })
    }
}
