//! What both directions of a stream obey: its sizes, what it needs of its VI, and its errors.

use std::io;

use crate::via::error::{Error, Result};
use crate::{Access, CloseReason, Connection, Reliability, WorkQueue, provider};

/// The most bytes in one message. Both ends size their buffers by it, so it is part of the protocol.
pub(super) const CHUNK: usize = 64 << 10;

/// How many buffers each direction has at most. Two keep a copy going on each side of the pipe, and
/// the others cover for a task that is slow to wake.
pub(super) const BUFFERS: usize = 4;

/// Checks that a VI can carry a stream.
pub(super) fn check(vi: &Connection) -> Result<()> {
    let attributes = vi.attributes();
    if attributes.reliability != Reliability::Delivery || !attributes.flow_control {
        return Err(Error::parameter(
            "a stream needs a VI with reliable delivery and flow control",
        ));
    }
    if attributes.access != Access::NONE {
        return Err(Error::parameter(
            "a stream needs a VI that allows no RDMA, or its peer could reach memory past the stream",
        ));
    }
    if vi.peer().is_none() {
        return Err(Error::state("a stream needs a VI that has been connected"));
    }
    provider::check_can_wait(vi.live.handle, WorkQueue::Send)?;
    provider::check_can_wait(vi.live.handle, WorkQueue::Recv)?;
    vi.live.check_drained(WorkQueue::Send)?;
    vi.live.check_drained(WorkQueue::Recv)
}

/// The error of a read or write that the end of the connection has cut short. It holds the reason.
pub(super) fn broken(vi: &Connection, queue: WorkQueue) -> io::Error {
    let reason = vi.close_reason().unwrap_or(CloseReason::Disconnected);
    let kind = match (reason, queue) {
        (CloseReason::PeerDisconnected | CloseReason::PeerDied, WorkQueue::Send) => {
            io::ErrorKind::BrokenPipe
        }
        (CloseReason::PeerDisconnected | CloseReason::PeerDied, WorkQueue::Recv) => {
            io::ErrorKind::ConnectionReset
        }
        _ => io::ErrorKind::ConnectionAborted,
    };
    io::Error::new(kind, reason)
}
