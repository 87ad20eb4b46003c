//! Polls for one short message, in shared memory or on an RDMA device.

use crate::link::endpoint::Endpoint;
use crate::link::flow::Flow;
use crate::link::frame::{Header, LONGEST_SHORT_SEND, SHORT_HEADER};
use crate::link::short_receive::{Length, ShortReceive};
use crate::os::span::Span;
use crate::transport::{Found, InlinePipe, NetworkPipe, PublishedGrants};
use crate::via::descriptor::CheckedDescriptor;
use crate::via::path::Path;

/// What an inline poll found.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Polled {
    Empty,
    /// The oldest unfinished receive has finished.
    Received,
    /// Only the general path can tell.
    Unknown,
}

/// Looks for one short message. Nothing may be ahead of it, and it must leave nothing to be sent.
#[inline(always)]
pub(super) fn poll_inline(
    endpoint: &mut Endpoint,
    flow: &mut Flow,
    pipe: &mut (impl InlinePipe + PublishedGrants),
    path: Path,
) -> Polled {
    // First, so that this is done while the record's cache line is on its way.
    let Some(receive) = ShortReceive::next(endpoint, path) else { return Polled::Unknown };
    let record = match pipe.peek_inline(path) {
        Found::Record(record) => record,
        Found::Nothing => return Polled::Empty,
        Found::Unknown => return Polled::Unknown,
    };
    if record.len <= SHORT_HEADER + LONGEST_SHORT_SEND
        // SAFETY: the pipe lends the record until it is consumed.
        && let Some((header, payload)) = unsafe { Header::parse_short(record) }
    {
        // SAFETY: likewise.
        if !unsafe { receive.deliver_inline(endpoint, flow, &header, payload, Length::Short) } {
            return Polled::Unknown;
        }
        pipe.set_landed(flow.landed());
        pipe.consume_inline(record, None);
        return Polled::Received;
    }
    // Passing a whole `ShortReceive` would keep it on the stack, and slow the branch above.
    take_long(endpoint, flow, pipe, receive.descriptor, receive.buffer, record)
}

/// The rest of `poll_inline` for a longer record, or one that bulk bytes follow.
#[inline(never)]
fn take_long(
    endpoint: &mut Endpoint,
    flow: &mut Flow,
    pipe: &mut (impl InlinePipe + PublishedGrants),
    descriptor: CheckedDescriptor,
    buffer: Span,
    record: Span,
) -> Polled {
    // SAFETY: the pipe lends the record until it is consumed.
    let Some((header, inline)) = (unsafe { Header::parse(record) }) else { return Polled::Unknown };
    let is_bulk = inline.len == 0 && header.payload_len() != 0;
    let bulk = if is_bulk { pipe.peek_bulk(header.len()) } else { None };
    let (receive, payload) = (ShortReceive { descriptor, buffer }, bulk.unwrap_or(inline));
    // SAFETY: likewise for the bulk bytes.
    if !unsafe { receive.deliver_inline(endpoint, flow, &header, payload, Length::Any) } {
        return Polled::Unknown;
    }
    pipe.set_landed(flow.landed());
    pipe.consume_inline(record, bulk);
    Polled::Received
}

/// Like `poll_inline`, on an RDMA device.
#[inline(never)]
pub(super) fn poll_device(
    endpoint: &mut Endpoint,
    flow: &mut Flow,
    pipe: &mut dyn NetworkPipe,
) -> Polled {
    if endpoint.recv.unfinished() == 0 || flow.offer_due(endpoint).is_some() {
        return Polled::Unknown;
    }
    let Some(record) = pipe.peek() else {
        let has_news = pipe.failure().is_some() || pipe.has_read_ahead();
        return if has_news { Polled::Unknown } else { Polled::Empty };
    };
    // SAFETY: the pipe lends the record until it is consumed.
    if let Some((header, payload)) = unsafe { Header::parse_short(record) }
        && let Some(receive) = ShortReceive::next(endpoint, Path::Inline)
        // SAFETY: likewise.
        && unsafe { receive.deliver_inline(endpoint, flow, &header, payload, Length::Any) }
    {
        pipe.consume(false);
        return Polled::Received;
    }
    Polled::Unknown
}
