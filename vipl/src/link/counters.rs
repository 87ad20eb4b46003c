//! Counts what a VI does.

use super::frame::{Header, kind};
use crate::via::stats::RdmaStats;
use crate::via::status::Operation;

/// What a VI has done since it was created.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Counters {
    /// Descriptors of the send queue that succeeded, RDMA included.
    pub(crate) sent: u64,
    /// The bytes of the messages among them.
    pub(crate) bytes_sent: u64,
    /// Descriptors of the receive queue that succeeded, and the bytes of their messages.
    pub(crate) received: u64,
    pub(crate) bytes_received: u64,
    pub(crate) issued: RdmaStats,
    /// Without the peer's direct copies over the present pipe: see `Link::count_direct`.
    pub(crate) served: RdmaStats,
    pub(crate) served_is_partial: bool,
    /// Descriptors that failed other than by a flush, and asynchronous errors.
    pub(crate) errors: u64,
}

impl Counters {
    /// A descriptor of the send queue has succeeded.
    #[inline(always)]
    pub(super) fn on_sent(&mut self, operation: Operation, length: u32) {
        self.sent += 1;
        match operation {
            Operation::RdmaWrite => {
                self.issued.writes += 1;
                self.issued.bytes_written += u64::from(length);
            }
            Operation::RdmaRead => {
                self.issued.reads += 1;
                self.issued.bytes_read += u64::from(length);
            }
            Operation::FetchAdd | Operation::CompareSwap => self.issued.atomics += 1,
            _ => self.bytes_sent += u64::from(length),
        }
    }

    /// A request that came through the pipe has taken effect.
    #[inline]
    pub(super) fn on_served(&mut self, request: &Header) {
        let (none, length) = (RdmaStats::default(), request.len() as u64);
        self.served.add(match request.kind {
            kind::SEND => return,
            kind::WRITE => RdmaStats { writes: 1, bytes_written: length, ..none },
            kind::READ => RdmaStats { reads: 1, bytes_read: length, ..none },
            _ => RdmaStats { atomics: 1, ..none },
        });
    }
}
