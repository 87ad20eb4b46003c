//! The regions that the peer has been allowed to touch directly.

use rustc_hash::FxHashSet;

use super::update_protection;
use crate::link::endpoint::Endpoint;
use crate::link::flow::{Answer, Flow};
use crate::link::frame::{Header, kind};
use crate::link::rules;
use crate::transport::{AnyPipe, Grant, LARGE_TRANSFER, RemoteKey};
use crate::via::region::{self, MemHandle};

#[derive(Debug, Default)]
pub(in crate::link) struct Target {
    /// A region stays here when its grant is revoked, as the frame that announces a write may
    /// still be on its way.
    granted: FxHashSet<MemHandle>,
}

impl Target {
    /// Whether the peer can have placed the payload of a request that has been accepted.
    pub(in crate::link) fn had_grant_for(&self, request: &Header, flow: &Flow) -> bool {
        match request.kind {
            kind::SEND => flow.offering.has_offered(flow.next_arriving_message()),
            _ => self.granted.contains(&request.region.get()),
        }
    }

    fn grant(&mut self, endpoint: &mut Endpoint, region: MemHandle) -> Option<Grant> {
        let grant = rules::grant(endpoint, region)?;
        if self.granted.len() == self.granted.capacity() && !self.granted.contains(&region) {
            self.granted.retain(|&region| region::with(region, |_| ()).is_some());
            self.granted.reserve(self.granted.len() + 1);
        }
        self.granted.insert(region);
        Some(grant)
    }

    /// The peer has used a region through the pipe, and may do so directly from now on.
    pub(in crate::link) fn publish(
        &mut self,
        endpoint: &mut Endpoint,
        pipe: &mut AnyPipe,
        request: &Header,
    ) {
        if let Some(pipe) = pipe.published_grants()
            && let Some(grant) = self.grant(endpoint, request.region.get())
        {
            pipe.publish(grant);
        }
    }

    /// Answers the peer's question, whose flags hold the kind of its request.
    pub(in crate::link) fn answer(
        &mut self,
        endpoint: &mut Endpoint,
        flow: &mut Flow,
        pipe: &mut AnyPipe,
        ask: &Header,
    ) -> Answer {
        let Some(pipe) = pipe.key_exchange() else { return Answer::Key(RemoteKey::default()) };
        update_protection(pipe, endpoint);
        if ask.len() >= LARGE_TRANSFER {
            flow.offering.restart(flow.next_arriving_message());
        }
        let grant = if ask.flags == kind::SEND {
            // With a shared receive queue, this takes a receive that can then be offered.
            endpoint.next_receive();
            None
        } else {
            self.grant(endpoint, ask.region.get())
        };
        Answer::Key(pipe.answer(ask.immediate.get(), grant))
    }
}
