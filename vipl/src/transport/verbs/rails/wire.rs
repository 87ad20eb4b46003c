//! The messages on a rail. See docs/protocol.md.

use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, Unaligned};

use crate::transport::verbs::address::VerbsAddress;

/// A status with this many reports fits the shortest message that a rail may have.
pub(crate) const MAX_RAILS: usize = 16;

/// Names one rail to both ends, and none that later takes its slot.
#[derive(Clone, Copy, PartialEq, Eq, FromBytes, IntoBytes, Immutable, Unaligned)]
#[repr(C)]
pub(crate) struct RailId {
    pub(crate) slot: u8,
    pub(crate) generation: U32,
}

pub(super) const HEADER: usize = size_of::<Header>();

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Header {
    /// The position in the stream of the bytes that follow, or `STATUS`.
    pub(super) offset: U64,
    /// How much of the other direction's stream has been read.
    pub(super) read: U64,
}

pub(super) const STATUS: u64 = u64::MAX;

/// All that one end knows of its rails, so that any one may be lost. The reports follow.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Status {
    pub(super) version: U64,
    pub(super) has_free_port: u8,
}

#[derive(Clone, Copy, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable, Unaligned)]
#[repr(C)]
pub(super) struct Report {
    pub(super) generation: U32,
    pub(super) stage: u8,
    pub(super) address: VerbsAddress,
}

pub(super) mod stage {
    pub(crate) const DOWN: u8 = 0;
    /// The requester has the offer, and no answer yet.
    pub(crate) const OPENING: u8 = 1;
    /// The address is the offer or the answer.
    pub(crate) const PROBING: u8 = 2;
    pub(crate) const UP: u8 = 3;
    pub(crate) const STALLED: u8 = 4;
}

const _: () = assert!(HEADER + size_of::<Status>() + MAX_RAILS * size_of::<Report>() <= 1020);
