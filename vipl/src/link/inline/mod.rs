//! The inline path: the short way for a simple message with nothing ahead of it. It applies the same
//! rules as the general path, and leaves to that whatever is unusual, faults included.

mod device;
mod recv;
mod send;

pub(crate) use self::recv::Polled;
use super::endpoint::Endpoint;
use super::state::{Link, LinkState};
use crate::transport::Flush;
use crate::via::descriptor::CheckedDescriptor;
use crate::via::path::Path;
use crate::via::queue::Posted;

impl Link {
    /// See `Sender::post_inline`.
    #[inline(always)]
    pub(crate) fn post_inline(
        &mut self,
        endpoint: &mut Endpoint,
        admitted: (Posted, CheckedDescriptor),
        flush: Flush,
        path: Path,
    ) -> bool {
        let (true, LinkState::Open { pipe, .. }) = (self.is_idle, &mut self.state) else {
            return false;
        };
        let Some(pipe) = pipe.inline() else { return false };
        self.sender.post_inline(endpoint, &mut self.flow, pipe, admitted, flush, path)
    }

    /// Looks for one short message, for the oldest unfinished receive.
    #[inline(always)]
    pub(crate) fn poll_inline(&mut self, endpoint: &mut Endpoint, path: Path) -> Polled {
        let (true, LinkState::Open { pipe, .. }) = (self.is_idle, &mut self.state) else {
            return Polled::Unknown;
        };
        if let Some(pipe) = pipe.inline() {
            return recv::poll_inline(endpoint, &mut self.flow, pipe, path);
        }
        match pipe.network() {
            Some(pipe) if self.has_device => recv::poll_device(endpoint, &mut self.flow, pipe),
            _ => Polled::Unknown,
        }
    }
}
