//! How a link ends: it revokes its grants, waits for any direct copy, and only then flushes.

use super::direct;
use super::end::End;
use super::endpoint::Endpoint;
use super::frame::{Header, kind};
use super::linger::{DrainTimeout, LastFrames, Linger};
use super::pause::Absence;
use super::state::{Link, LinkState, Origin};
use crate::via::status::Fault;

/// What a closed link has left to tell its peer.
#[derive(Default)]
pub(crate) struct Closed {
    pub(crate) linger: Option<Linger>,
    /// If the link had paused: the frames that the peer is to get on the next pipe.
    pub(crate) farewell: Option<(Absence, LastFrames)>,
}

impl Link {
    #[inline]
    pub(crate) fn is_ending(&self) -> bool {
        !matches!(self.state, LinkState::Open { .. } | LinkState::Paused(_))
    }

    /// Once this is set, the link must be closed.
    #[inline]
    pub(crate) fn end(&self) -> Option<End> {
        if let LinkState::Ended(end, _) = self.state { Some(end) } else { None }
    }

    /// Why the peer is gone, while the link lasts only for messages that wait for receives.
    #[inline]
    pub(crate) fn peer_end(&self) -> Option<End> {
        if let LinkState::Draining(end) = self.state { Some(end) } else { None }
    }

    /// Whether it is over but for a direct copy of the peer's.
    pub(crate) fn is_revoking(&self) -> bool {
        matches!(self.state, LinkState::Revoking { .. })
    }

    /// Ends it from this side. `end` is set as soon as the peer can touch no memory of ours.
    #[cold]
    pub(crate) fn stop(&mut self, endpoint: &mut Endpoint, end: End) {
        self.ended_during = self.ended_during.or(self.state.announced_absence());
        match &mut self.state {
            LinkState::Open { .. } => return self.revoke(endpoint, end, Origin::Local),
            LinkState::Paused(_) | LinkState::Draining(_) => {
                self.state = LinkState::Ended(end, None)
            }
            LinkState::Revoking { .. } | LinkState::Ended(..) => {}
        }
        self.advance_end(endpoint);
    }

    #[cold]
    pub(super) fn end_for_fault(&mut self, endpoint: &mut Endpoint) {
        // Reads that came before a refused request still get their replies.
        if self.sender.in_flight.has_failed() || self.flow.reads.is_empty() {
            endpoint.faults.ours = endpoint.faults.ours.or(self.flow.refusal());
            self.stop(endpoint, End::BrokenHere);
        }
    }

    #[cold]
    pub(super) fn on_peer_ended(&mut self, endpoint: &mut Endpoint, end: End) {
        let Self { state, flow, sender, .. } = self;
        if let Some(pipe) = state.pipe() {
            sender.collect_last(endpoint, pipe);
            sender.settle_ahead(endpoint, flow);
            sender.in_flight.complete_ready(endpoint, flow.acknowledged(), pipe.batched());
        }
        self.revoke(endpoint, end, Origin::Peer);
    }

    fn revoke(&mut self, endpoint: &mut Endpoint, end: End, origin: Origin) {
        let mut pipe = self.state.take_pipe().expect("the link is open");
        direct::end_direct_access(&mut pipe);
        (self.state, self.is_idle) = (LinkState::Revoking { pipe, end, origin }, false);
        self.advance_end(endpoint);
    }

    #[cold]
    pub(super) fn advance_end(&mut self, endpoint: &mut Endpoint) {
        if let LinkState::Revoking { end, origin, .. } = self.state
            && !self.has_active_copy()
        {
            self.count_direct(&mut endpoint.counters);
            let pipe = self.state.take_pipe().filter(|_| origin == Origin::Local);
            self.state =
                pipe.map_or(LinkState::Draining(end), |pipe| LinkState::Ended(end, Some(pipe)));
            if origin == Origin::Peer {
                self.sender.take_payload();
                self.receiver.cut_short(endpoint);
            }
        }
        if let LinkState::Draining(end) = self.state {
            self.flow.reads.clear();
            if self.receiver.unexpected.is_empty() || endpoint.needs_ack() {
                self.state = LinkState::Ended(end, None);
            } else {
                self.flush_sends(endpoint, end);
            }
        }
    }

    fn flush_sends(&mut self, endpoint: &mut Endpoint, end: End) {
        self.sender.fail_all(endpoint, matches!(end, End::Lost(_)));
    }

    /// Fails the send queue of a link that has ended, and gives what is left to tell the peer.
    pub(crate) fn close(mut self, endpoint: &mut Endpoint, timeout: DrainTimeout) -> Closed {
        let end = self.end().expect("the link has ended");
        let mut output = LastFrames::default();
        if end == End::Disconnected && self.ended_during.is_some() && !timeout.is_aborted {
            output.frames = self.sender.copy_unsent(endpoint, &mut self.flow);
        }
        let closed = self.take_last_output(end, endpoint.faults.ours, output, timeout);
        self.flush_sends(endpoint, end);
        closed
    }

    /// Ends the link without touching any descriptor, and without waiting for the peer's direct
    /// copy: see `transport::await_active_copies`.
    pub(crate) fn abandon(mut self) -> Closed {
        self.ended_during = self.ended_during.or(self.state.announced_absence());
        self.take_last_output(End::Disconnected, None, LastFrames::default(), DrainTimeout::new())
    }

    /// Adds the last frame to `output`, and gives that to this pipe or keeps it for the next.
    fn take_last_output(
        &mut self,
        end: End,
        fault: Option<Fault>,
        mut output: LastFrames,
        timeout: DrainTimeout,
    ) -> Closed {
        let mut pipe = self.state.take_pipe();
        if let Some(pipe) = &mut pipe {
            direct::end_direct_access(pipe);
        }
        let last = match end {
            End::BrokenHere => {
                // Without a fault, something was posted that could not even be queued.
                let flags = fault.unwrap_or(Fault::Format) as u8;
                Header { flags, ..self.flow.last_frame(kind::BREAK) }
            }
            End::Disconnected => self.flow.last_frame(kind::CLOSE),
            End::Closed | End::BrokenThere | End::Lost(_) => return Closed::default(),
        };
        // A frame that a disconnect gave up on is never finished, so nothing can follow it.
        let has_given_up = end == End::Disconnected && self.sender.is_writing();
        if !has_given_up && self.sender.copy_payload().is_ok() {
            output.rest = self.sender.take_payload();
            output.frames.push_back((last, Vec::new()));
        }
        let farewell = self.ended_during.map(|absence| (absence, std::mem::take(&mut output)));
        Closed { linger: pipe.map(|pipe| Linger::new(pipe, output, timeout)), farewell }
    }
}
