//! Why a link is over.

use std::fmt;

use crate::os::limits::memory_cure;
use crate::transport::Failure;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum End {
    /// This side disconnected.
    Disconnected,
    /// The peer did.
    Closed,
    BrokenHere,
    BrokenThere,
    Lost(Failure),
}

impl fmt::Display for End {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Disconnected => "this side disconnected",
            Self::Closed => "the peer disconnected",
            Self::BrokenHere => "a fault on this side ended it",
            Self::BrokenThere => "a fault on the peer's side ended it",
            Self::Lost(Failure::HungUp) => "the peer's process ended or closed it",
            Self::Lost(Failure::Silent) => "the peer no longer answers",
            Self::Lost(Failure::Unacknowledged) => {
                "the peer no longer answers; if its host is up, check the MTU of the hosts and the switches between"
            }
            Self::Lost(Failure::Undelivered) => {
                "the peer answers, but our data does not reach it; check the MTU of the hosts and the switches between"
            }
            Self::Lost(Failure::Malformed) => "the peer broke the protocol",
            Self::Lost(Failure::Tampered) => {
                "its data was changed on the way; check the network between the hosts"
            }
            Self::Lost(Failure::Device) => "the RDMA device failed",
            Self::Lost(Failure::BadBuffer) => {
                "a buffer on this side is unmapped or protected; keep registered memory mapped while it is in use"
            }
            Self::Lost(Failure::FdClosed) => "this program has closed the library's file descriptors",
            Self::Lost(Failure::OutOfMemory) => {
                return write!(f, "this side has no memory for its messages; {}", memory_cure());
            }
        })
    }
}
