//! Why a connection has ended.

use std::fmt;

use super::status::Fault;

/// Why a connection has ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
#[non_exhaustive]
pub enum CloseReason {
    /// This side disconnected.
    Disconnected,
    /// The peer disconnected, or dropped its VI.
    PeerDisconnected,
    /// The peer hung up without a word: its process was killed, or exited while connected.
    PeerDied,
    /// The peer no longer answers: its host or the network has failed.
    LinkLost,
    /// A fault on this side ended a reliable connection: a descriptor failed, or a request of the
    /// peer's was refused.
    Fault(Fault),
    /// A fault on the peer's side did.
    PeerFault(Fault),
    /// The peer sent something that the protocol does not allow.
    ProtocolError,
    /// Encrypted data was changed, dropped, repeated or reordered on its way from the peer. None of
    /// that data, and nothing after it, has reached the program.
    Tampered,
    /// The RDMA device failed or was removed.
    DeviceFailed,
    /// This side had no memory for the connection, or for a message that came before its receive.
    OutOfMemory,
    /// This program has closed the library's file descriptors.
    FdClosed,
}

impl CloseReason {
    /// Whether one of the two programs chose to end it.
    pub fn is_orderly(self) -> bool {
        matches!(self, Self::Disconnected | Self::PeerDisconnected)
    }
}

impl fmt::Display for CloseReason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Disconnected => f.write_str("this side disconnected"),
            Self::PeerDisconnected => f.write_str("the peer disconnected"),
            Self::PeerDied => f.write_str("the peer's process ended"),
            Self::LinkLost => f.write_str("the peer no longer answers"),
            Self::Fault(fault) => write!(f, "a fault on this side ended the connection: {fault}"),
            Self::PeerFault(fault) => {
                write!(f, "a fault on the peer's side ended the connection: {fault}")
            }
            Self::ProtocolError => f.write_str("the peer broke the protocol"),
            Self::OutOfMemory => f.write_str("this side has run out of memory"),
            Self::FdClosed => f.write_str("this program has closed the library's file descriptors"),
            Self::Tampered => f.write_str("the peer's data was changed on its way"),
            Self::DeviceFailed => f.write_str("the RDMA device failed"),
        }
    }
}

impl std::error::Error for CloseReason {}
