//! Delivers a message that has come whole to a receive of one buffer. The inline path and the general
//! path both do that.

use super::endpoint::Endpoint;
use super::flow::Flow;
use super::frame::{Header, flag, kind};
use super::rules;
use crate::os::span::Span;
use crate::via::descriptor::CheckedDescriptor;
use crate::via::path::Path;

/// What is known of a payload's length. It is always a constant, which picks the code that copies.
#[derive(Clone, Copy)]
pub(super) enum Length {
    /// Within the limit of `Span::copy_short`.
    Short,
    Any,
}

/// The next receive, if it has one buffer and nothing is wrong with it.
pub(super) struct ShortReceive {
    pub(super) descriptor: CheckedDescriptor,
    pub(super) buffer: Span,
}

impl ShortReceive {
    #[inline(always)]
    pub(super) fn next(endpoint: &mut Endpoint, path: Path) -> Option<Self> {
        let posted = *endpoint.recv.waiting(0).filter(|posted| posted.segments == 1)?;
        let descriptor = rules::reopen(endpoint, posted, path).ok()?;
        let (mut buffer, limit) = (Span::EMPTY, endpoint.attributes.max_transfer_size);
        let list = |_, span| buffer = span;
        let room = rules::check_recv(endpoint, posted, descriptor, limit, path, list).ok()?;
        room.takes(buffer.len).ok()?;
        Some(Self { descriptor, buffer })
    }

    /// Completes it, if the frame is a send whose whole payload this is, and fits.
    ///
    /// # Safety
    /// `payload` is readable, and no longer than `length` says.
    #[inline(always)]
    pub(super) unsafe fn deliver(
        self,
        endpoint: &mut Endpoint,
        flow: &mut Flow,
        header: &Header,
        payload: Span,
        length: Length,
    ) -> bool {
        let is_short = header.kind == kind::SEND
            && !header.has(flag::PLACED)
            && header.len() == payload.len
            && payload.len <= self.buffer.len;
        if is_short {
            flow.on_request_landed(header);
            // SAFETY: the buffer is pinned, and the caller vouches for the payload.
            unsafe {
                match length {
                    Length::Short => self.buffer.copy_short(payload),
                    Length::Any => _ = self.buffer.copy_from(payload),
                }
            }
            let (length, immediate) = (header.length.get(), header.immediate.get());
            let status = rules::recv_status(header, None);
            endpoint.complete_recv(self.descriptor, status, length, immediate);
        }
        is_short
    }

    /// Like `deliver`, unless the peer would then be owed a report.
    ///
    /// # Safety
    /// As for `deliver`.
    #[inline(always)]
    pub(super) unsafe fn deliver_inline(
        self,
        endpoint: &mut Endpoint,
        flow: &mut Flow,
        header: &Header,
        payload: Span,
        length: Length,
    ) -> bool {
        !header.has(flag::ACKNOWLEDGE)
            && !flow.owes_credit()
            // SAFETY: as the caller promises.
            && unsafe { self.deliver(endpoint, flow, header, payload, length) }
    }
}
