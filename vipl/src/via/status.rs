//! The `Status` word of a descriptor.

use std::fmt;

/// What a descriptor did.
#[doc(alias = "VIP_STATUS_OP_MASK")]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Operation {
    /// Sent a message.
    Send = 0,
    /// Received a message.
    Receive = 1,
    /// Wrote to the peer's memory.
    RdmaWrite = 2,
    /// Was consumed by the peer's RDMA write with immediate data. Its own buffers were not used.
    RemoteRdmaWrite = 3,
    /// Read from the peer's memory.
    RdmaRead = 4,
    /// Added to a word of the peer's memory.
    FetchAdd = 5,
    /// Compared a word of the peer's memory, and replaced it if it was equal.
    CompareSwap = 6,
}

impl Operation {
    #[inline]
    pub(crate) fn is_atomic(self) -> bool {
        matches!(self, Self::FetchAdd | Self::CompareSwap)
    }
}

/// Why a descriptor failed.
#[doc(alias = "VIP_STATUS_ERROR_MASK")]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
#[non_exhaustive]
pub enum Fault {
    /// The descriptor is malformed, or asks for something that its queue or VI cannot do.
    #[doc(alias = "VIP_STATUS_FORMAT_ERROR")]
    Format = 1,
    /// A buffer is outside its region, or the region is gone or has another tag.
    #[doc(alias = "VIP_STATUS_PROTECTION_ERROR")]
    Protection = 2,
    /// The message is longer than the VI allows, or than the receive.
    #[doc(alias = "VIP_STATUS_LENGTH_ERROR")]
    Length = 3,
    /// The connection was lost in the middle of the message.
    #[doc(alias = "VIP_STATUS_PARTIAL_ERROR")]
    Partial = 4,
    /// It was not done, as the VI was not connected or the connection ended first. It has changed
    /// nothing at the peer, so it is safe to post it again on another connection.
    #[doc(alias = "VIP_STATUS_DESC_FLUSHED_ERROR")]
    Flushed = 5,
    /// The connection ended while it was on its way. It may have taken effect, wholly or in part,
    /// or may still do so.
    #[doc(alias = "VIP_STATUS_TRANSPORT_ERROR")]
    Transport = 6,
    /// The peer refused the RDMA operation.
    #[doc(alias = "VIP_STATUS_RDMA_PROT_ERROR")]
    RdmaProtection = 7,
    /// The peer had no receive posted, or one that could not take the message.
    #[doc(alias = "VIP_STATUS_REMOTE_DESC_ERROR")]
    RemoteDescriptor = 8,
}

impl Fault {
    const ALL: [Self; 8] = [
        Self::Format,
        Self::Protection,
        Self::Length,
        Self::Partial,
        Self::Flushed,
        Self::Transport,
        Self::RdmaProtection,
        Self::RemoteDescriptor,
    ];

    /// The reverse of `as u8`.
    pub(crate) fn from_number(number: u8) -> Option<Self> {
        Self::ALL.into_iter().find(|&fault| fault as u8 == number)
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Format => "the descriptor is malformed, or its operation is not possible on this queue or VI",
            Self::Protection => "a buffer is outside its region, or the region is gone or has another protection tag",
            Self::Length => "the message is too long for the VI or the receive, or its length is wrong",
            Self::Partial => "the connection was lost in the middle of the message",
            Self::Flushed => "the descriptor was flushed, as the VI is not connected",
            Self::Transport => "the connection ended before the peer answered, so the work may or may not take effect",
            Self::RdmaProtection => "the peer refused the RDMA operation",
            Self::RemoteDescriptor => "the peer had no receive that could take the message",
        })
    }
}

impl std::error::Error for Fault {}

/// The status of a finished descriptor, in VIPL's encoding.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Status(pub u32);

impl Status {
    const DONE: u32 = 1;
    const ERRORS: u32 = 0x1FE;
    const IMMEDIATE: u32 = 0x8_0000;

    #[inline]
    pub(crate) fn new(operation: Operation, fault: Option<Fault>) -> Self {
        Self(Self::DONE | (operation as u32) << 16 | fault.map_or(0, |fault| 1 << fault as u32))
    }

    #[inline]
    pub(crate) fn with_immediate(self, present: bool) -> Self {
        Self(self.0 | if present { Self::IMMEDIATE } else { 0 })
    }

    /// Whether no error bit is set.
    #[inline]
    pub fn is_ok(self) -> bool {
        self.0 & Self::ERRORS == 0
    }

    /// The first error bit that is set.
    #[inline]
    pub fn fault(self) -> Option<Fault> {
        Fault::ALL.get((self.0 >> 1).trailing_zeros() as usize).copied()
    }

    pub(crate) fn has_immediate(self) -> bool {
        self.0 & Self::IMMEDIATE != 0
    }

    #[inline]
    pub(crate) fn operation(self) -> Operation {
        match self.0 >> 16 & 7 {
            0 => Operation::Send,
            1 => Operation::Receive,
            2 => Operation::RdmaWrite,
            3 => Operation::RemoteRdmaWrite,
            4 => Operation::RdmaRead,
            5 => Operation::FetchAdd,
            _ => Operation::CompareSwap,
        }
    }
}
