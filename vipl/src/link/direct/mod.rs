//! The link's half of direct access.
//!
//! `initiator` has the device move payloads ahead of their frames, as far as `ledger` finds that no
//! program can tell. Frames still go in order, each once its payload has landed. `offers` tells the
//! peer of our receives, so that its large sends need no round trip, and `target` grants regions.

mod initiator;
mod ledger;
mod offers;
mod target;

pub(super) use self::initiator::{Ahead, Initiator, NextAction, Route};
pub(super) use self::offers::Offering;
pub(super) use self::target::Target;
use super::buffers::Buffers;
use super::endpoint::Endpoint;
use crate::transport::{AnyPipe, KeyExchange, Protection};
use crate::via::path::Path;

/// Tells a pipe with keys what the VI allows now.
#[inline]
pub(super) fn update_protection(pipe: &mut dyn KeyExchange, endpoint: &Endpoint) {
    let (nic, ptag) = (endpoint.pins.nic(), endpoint.pins.ptag());
    pipe.set_protection(Some(Protection { nic, ptag, access: endpoint.attributes.access }));
}

/// For a send whose frame is about to be written: lets the peer copy the payload itself, if it can map it.
#[inline]
pub(super) fn allow_pull(pipe: &mut AnyPipe, endpoint: &mut Endpoint, buffers: &Buffers) {
    if let Some(pipe) = pipe.published_grants()
        && let (&[payload], &[region]) = (buffers.cursor.rest(), &buffers.regions[..])
        && let Some(pin) = endpoint.pins.get(region, Path::General)
        && pin.is_file
    {
        pipe.allow_pull(region, pin.span, payload);
    }
}

/// Ends direct access in both directions, for good.
pub(super) fn end_direct_access(pipe: &mut AnyPipe) {
    if let Some(pipe) = pipe.key_exchange() {
        pipe.set_protection(None);
    }
    if let Some(pipe) = pipe.direct() {
        pipe.revoke(None);
    }
}
