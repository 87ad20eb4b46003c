//! The link's half of direct access: when the initiator tries it, and what the target allows.

use rustc_hash::FxHashSet;
use zerocopy::{FromZeros, IntoBytes};

use super::buffers::Buffers;
use super::endpoint::Endpoint;
use super::flow::{Answer, Flow};
use super::frame::{Header, Malformed, flag, kind};
use super::in_flight::{CompletesOn, InFlightQueue};
use super::rules;
use crate::os::span::Span;
use crate::transport::{
    AnyPipe, Direct, DirectAccess, Grant, Opcode, Protection, RemoteKey, Transfer,
};
use crate::via::attributes::Access;
use crate::via::path::Path;
use crate::via::region::{self, MemHandle};

/// A shorter send is not worth asking the peer for its buffer.
const DIRECT_SEND: usize = 64 << 10;

/// RDMA goes directly only once all requests before it are acknowledged. So that the next need not
/// wait for the target's processor, this many requests after each ask for that.
const ACKNOWLEDGED_AFTER_RDMA: u8 = 8;

/// Tells a pipe with keys what the VI allows now.
pub(super) fn update_protection(pipe: &mut AnyPipe, endpoint: &Endpoint) {
    if let Some(pipe) = pipe.key_exchange() {
        let (nic, ptag) = (endpoint.pins.nic(), endpoint.pins.ptag());
        pipe.set_protection(Some(Protection { nic, ptag, access: endpoint.attributes.access }));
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

/// Where the next descriptor stands with direct access.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Route {
    #[default]
    Untried,
    Asking,
    Asked,
    /// A direct transfer failed or was put off. It goes through the pipe, where the peer checks it.
    Pipe,
    /// The payload is in place, and is still to be announced with this flag.
    Placed(u8),
}

/// What the sender does next with a descriptor.
pub(super) enum NextAction {
    /// Write the request to the pipe, with these further flags.
    Request(u8),
    /// Write this frame, and then call `on_asked`.
    Ask(Header),
    /// It has been done or started without the pipe.
    Started(CompletesOn),
    Wait,
}

#[derive(Debug, Default)]
pub(super) struct Initiator {
    route: Route,
    /// Transfers that the device is making. Theirs are the newest entries in flight.
    under_way: usize,
    /// The flag that is to announce the newest of them.
    announcement: u8,
    /// How many more requests ask to be acknowledged, since a device has lately done RDMA.
    acknowledgements_wanted: u8,
}

impl Initiator {
    #[inline]
    pub(super) fn is_idle(&self) -> bool {
        self.under_way == 0
    }

    #[inline]
    pub(super) fn is_asking(&self) -> bool {
        self.route == Route::Asking
    }

    /// Whether the next descriptor's payload is in the peer's memory already.
    pub(super) fn has_placed_next(&self) -> bool {
        matches!(self.route, Route::Placed(_))
    }

    /// The next descriptor has been started, one way or another.
    #[inline]
    pub(super) fn on_started(&mut self) {
        self.route = Route::Untried;
        self.acknowledgements_wanted = self.acknowledgements_wanted.saturating_sub(1);
    }

    pub(super) fn on_asked(&mut self) {
        self.route = Route::Asking;
    }

    /// A question is about one pipe, and means nothing to the next.
    pub(super) fn on_pipe_gone(&mut self) {
        if !matches!(self.route, Route::Placed(_)) {
            self.route = Route::Untried;
        }
    }

    /// Tries to move the payload of the next descriptor directly.
    ///
    /// # Safety
    /// The local spans are pinned, and the pipe is told before a pin goes.
    #[inline(always)]
    pub(super) unsafe fn start(
        &mut self,
        pipe: &mut (impl DirectAccess + ?Sized),
        flow: &Flow,
        request: &Header,
        local: &[Span],
        local_regions: &[MemHandle],
    ) -> NextAction {
        let announce = request.needs_receive();
        let transfer = Transfer {
            opcode: match request.kind {
                kind::WRITE => Opcode::Write,
                kind::READ => Opcode::Read,
                _ => request.atomic().map_or(Opcode::Send, Opcode::Atomic),
            },
            region: request.region.get(),
            remote: request.remote(),
            local,
            local_regions,
            announced: announce,
            requests: flow.requests(),
            acknowledged: flow.requests() == flow.acknowledged(),
            asked: self.route == Route::Asked,
        };
        // SAFETY: as the caller promises.
        match unsafe { pipe.start(&transfer) } {
            Direct::No => {
                self.route = Route::Pipe;
                self.request(0)
            }
            Direct::NotYet => NextAction::Request(flag::ACKNOWLEDGE),
            Direct::Done if announce => {
                self.route = Route::Placed(flag::PLACED);
                NextAction::Request(flag::PLACED)
            }
            Direct::Done => NextAction::Started(CompletesOn::Nothing),
            started @ (Direct::Started | Direct::BodyStarted) => {
                let is_whole = matches!(started, Direct::Started);
                self.announcement = if is_whole { flag::PLACED } else { flag::BODY_PLACED };
                self.under_way += 1;
                if request.kind != kind::SEND {
                    // The transfer itself counts as one.
                    self.acknowledgements_wanted = ACKNOWLEDGED_AFTER_RDMA + 1;
                }
                NextAction::Started(CompletesOn::Direct { announce: announce || !is_whole })
            }
            Direct::Ask(question) if self.is_idle() => NextAction::Ask(Header {
                kind: kind::ASK,
                flags: request.kind,
                immediate: question.into(),
                ..*request
            }),
            Direct::Ask(_) | Direct::Busy => NextAction::Wait,
        }
    }

    #[inline(always)]
    fn request(&self, flags: u8) -> NextAction {
        NextAction::Request(
            flags | if self.acknowledgements_wanted != 0 { flag::ACKNOWLEDGE } else { 0 },
        )
    }

    /// What to do with a request without a call of `start`. `None` if that is worth making.
    #[inline(always)]
    pub(super) fn rule_out(
        &self,
        request: &Header,
        in_flight: &InFlightQueue,
    ) -> Option<NextAction> {
        let shortest = if request.kind == kind::SEND { DIRECT_SEND } else { 1 };
        match self.route {
            Route::Placed(flag) => Some(self.request(flag)),
            Route::Pipe => Some(self.request(0)),
            _ if request.len() < shortest => Some(self.request(0)),
            // Its announcement must not be overtaken.
            _ if in_flight.newest() == Some(CompletesOn::Direct { announce: true }) => {
                Some(NextAction::Wait)
            }
            _ => None,
        }
    }

    /// Collects the transfers that have ended, and says whether there were any.
    pub(super) fn collect(&mut self, pipe: &mut AnyPipe, in_flight: &mut InFlightQueue) -> bool {
        let (before, started) = (self.under_way, &mut in_flight.started);
        while self.under_way != 0
            && let Some(succeeded) = pipe.key_exchange().and_then(|pipe| pipe.outcome())
        {
            let oldest = started.len() - self.under_way;
            if succeeded
                && started[oldest].completes_on == (CompletesOn::Direct { announce: false })
            {
                started[oldest].completes_on = CompletesOn::Nothing;
                self.under_way -= 1;
            } else {
                // No longer in flight, the descriptor is started again, by the new route.
                started.truncate(oldest);
                self.under_way = 0;
                self.route = if succeeded { Route::Placed(self.announcement) } else { Route::Pipe };
            }
        }
        self.under_way != before
    }

    /// The peer has answered our question.
    ///
    /// # Safety
    /// `payload` is readable.
    pub(super) unsafe fn on_key(
        &mut self,
        pipe: &mut AnyPipe,
        payload: Span,
    ) -> Result<(), Malformed> {
        let (Route::Asking, Some(pipe)) = (self.route, pipe.key_exchange()) else {
            return Err(Malformed);
        };
        self.route = match payload.len {
            0 => Route::Pipe,
            len if len == size_of::<RemoteKey>() => {
                let mut key = RemoteKey::new_zeroed();
                // SAFETY: as the caller promises.
                unsafe { Span::of_mut(key.as_mut_bytes()).copy_from(payload) };
                pipe.learn(key);
                Route::Asked
            }
            _ => return Err(Malformed),
        };
        Ok(())
    }
}

/// What the peer has been allowed to touch directly.
#[derive(Debug, Default)]
pub(super) struct Target {
    /// The peer may be writing straight into the next receive.
    has_granted_receive: bool,
    /// A region stays here when its grant is revoked, as the frame that announces a write may
    /// still be on its way.
    granted: FxHashSet<MemHandle>,
}

impl Target {
    #[inline]
    pub(super) fn has_granted_receive(&self) -> bool {
        self.has_granted_receive
    }

    /// Whether the peer can have placed the payload of a request that has been accepted.
    pub(super) fn had_grant_for(&self, request: &Header) -> bool {
        match request.kind {
            kind::SEND => self.has_granted_receive,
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
    pub(super) fn offer(&mut self, endpoint: &mut Endpoint, pipe: &mut AnyPipe, request: &Header) {
        if let Some(pipe) = pipe.published_grants()
            && let Some(grant) = self.grant(endpoint, request.region.get())
        {
            pipe.publish(grant);
        }
    }

    /// Answers the peer's question, whose flags hold the kind of its request.
    pub(super) fn answer(
        &mut self,
        endpoint: &mut Endpoint,
        pipe: &mut AnyPipe,
        ask: &Header,
    ) -> Answer {
        update_protection(pipe, endpoint);
        let Some(pipe) = pipe.key_exchange() else { return Answer::Key(RemoteKey::default()) };
        let grant = match ask.flags {
            kind::SEND => Self::grant_receive(endpoint, ask.len()),
            _ => self.grant(endpoint, ask.region.get()),
        };
        let key = pipe.answer(ask.immediate.get(), grant);
        self.has_granted_receive |= ask.flags == kind::SEND && key.access != 0;
        Answer::Key(key)
    }

    /// The next receive's buffer, if it takes a message of that length in one piece.
    fn grant_receive(endpoint: &mut Endpoint, length: usize) -> Option<Grant> {
        let (receive, mut buffers) = (endpoint.next_receive()?, Buffers::default());
        rules::list_recv(endpoint, receive, length, &mut buffers).ok()?;
        let (&[span], &[region]) = (buffers.cursor.rest(), &buffers.regions[..]) else {
            return None;
        };
        Some(Grant { region, span, access: Access::WRITE, for_receive: true })
    }

    /// A message is about to complete the next receive.
    #[inline]
    pub(super) fn revoke_receive(&mut self, pipe: Option<&mut AnyPipe>) {
        if std::mem::take(&mut self.has_granted_receive)
            && let Some(pipe) = pipe.and_then(AnyPipe::key_exchange)
        {
            pipe.revoke_receive();
        }
    }
}
