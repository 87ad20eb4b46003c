//! Runs every connection attempt of one device. It belongs to the progress thread, so nothing here
//! is locked, and nothing waits for a socket or a file.
//!
//! Each part has an id, and is advanced when its socket or its timer fires. It works out for itself
//! what has changed, and returns what concerns another part. Only the manager passes that on.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::task::Poll;
use std::time::Instant;

use rustc_hash::FxHashMap;
use tracing::debug;

use super::accepting::Taker;
use super::backlog::Backlog;
use super::context::ConnectContext;
use super::fd_budget::Permit;
use super::handshake::message::Refusal;
use super::id::{Id, new_id};
use super::incoming::{Incoming, IncomingStep};
use super::key::Key;
use super::names::address::{Address, Discriminator};
use super::names::device::DeviceConfig;
use super::outgoing::attempt::Outgoing;
use super::outgoing::dialler::{Diallers, PortEvent};
use super::rendezvous::binding::Binding;
use super::rendezvous::gateway::{Gateway, GatewayEvent};
use super::rendezvous::name::waiter_names;
use super::request::{Command, ConnectParams, Connection, Mode, Outcome};
use super::tuning::{CONFIRMATION, RETRY};
use crate::os::park::{Deadline, earliest};
use crate::os::poller::{Poller, Token};
use crate::os::socket::Socket;
use crate::transport::setup::Medium;
use crate::via::error::{Error, ErrorKind, Result};
use crate::via::handle::Handle;

pub(crate) struct ConnectionManager {
    cx: ConnectContext,
    /// `Instant::now`, except in the tests of races.
    pub(super) clock: fn() -> Instant,
    outgoing: FxHashMap<Id, Outgoing>,
    /// Peer requests by their two addresses. Equal ones share a name, and so take turns.
    peer_requests: FxHashMap<(Discriminator, Address), BTreeSet<Id>>,
    diallers: Diallers,
    incoming: FxHashMap<Id, Incoming>,
    bindings: FxHashMap<Id, Binding>,
    binding_ids: FxHashMap<String, Id>,
    gateway: Gateway,
    awaiting_port: Vec<PortWaiter>,
    pub(crate) outcomes: Vec<Outcome>,
    /// VIs for which a transport has reported work.
    pub(crate) vis_with_work: Vec<Token>,
}

/// It has asked for the port to be opened, and waits to hear how that went.
enum PortWaiter {
    Listener(Arc<Backlog>),
    Attempt(Id),
}

impl ConnectionManager {
    pub(crate) fn new(config: DeviceConfig, poller: Arc<Poller>) -> Self {
        Self {
            cx: ConnectContext::new(config, poller),
            clock: Instant::now,
            outgoing: FxHashMap::default(),
            peer_requests: FxHashMap::default(),
            diallers: Diallers::default(),
            incoming: FxHashMap::default(),
            bindings: FxHashMap::default(),
            binding_ids: FxHashMap::default(),
            gateway: Gateway::new(),
            awaiting_port: Vec::new(),
            outcomes: Vec::new(),
            vis_with_work: Vec::new(),
        }
    }

    fn begin_step(&mut self) {
        self.cx.now = (self.clock)();
        let attempts = self.outgoing.len() + self.incoming.len() + self.gateway.handoffs();
        self.cx.fds.set_attempts(attempts);
    }

    pub(crate) fn obey(&mut self, command: Command) {
        self.begin_step();
        match command {
            Command::Listen(backlog) => self.listen(backlog),
            Command::Unlisten(backlog) => self.unlisten(&backlog),
            Command::Connect(id, params) => self.connect(id, params),
            Command::Accept { id, vi, attributes } => {
                let deadline = Some(self.cx.now + CONFIRMATION);
                let taker = Taker { attempt: id, mode: Mode::Client, vi, attributes, deadline };
                self.accept(id, taker);
            }
            Command::Reject(id) => self.refuse(id, Refusal::Rejected, None),
            Command::Cancel(id) => {
                self.remove_incoming(id);
                self.remove_outgoing(id);
            }
            Command::Withdraw(id) => {
                if let Some(attempt) = self.outgoing.get_mut(&id) {
                    attempt.is_withdrawn = true;
                }
                self.advance_outgoing(id, None);
            }
        }
    }

    /// A socket with this token is ready, or its time has come.
    pub(crate) fn advance(&mut self, id: Id) {
        self.begin_step();
        if self.outgoing.contains_key(&id) {
            self.advance_outgoing(id, None);
        } else if let Some(incoming) = self.incoming.get_mut(&id) {
            let step = incoming.advance(&mut self.cx);
            self.on_step(id, step);
        } else if self.bindings.contains_key(&id) {
            self.advance_binding(id);
        } else if let Some(dialler) = self.diallers.get_mut(id) {
            for (attempt, event) in dialler.advance(&mut self.cx) {
                self.advance_outgoing(attempt, Some(event));
            }
        } else if id == self.gateway.id && !self.cx.port_is_open {
            let is_wanted = !self.awaiting_port.is_empty()
                || !self.bindings.is_empty()
                || !self.cx.bound.is_empty();
            if is_wanted {
                self.open_port();
            }
        } else if let Some(events) = self.gateway.advance(&mut self.cx, id) {
            self.on_gateway_events(events);
        } else {
            self.cx.transports.on_event(id, &mut self.vis_with_work);
            let attempts = self.vis_with_work.extract_if(.., |token| !Handle::is_one(*token));
            for attempt in attempts {
                self.cx.wake(attempt);
            }
        }
    }

    /// Advances what is due, and says when to be called next.
    pub(crate) fn run_timers(&mut self, now: Instant) -> Deadline {
        for id in self.cx.key.finish() {
            self.advance(id);
        }
        // `ConnectContext::wake` sets a timer for the last step's time, which may be later than `now`.
        let now = now.max(self.cx.now);
        while let Some(id) = self.cx.timers.pop_due(now) {
            self.advance(id);
        }
        for _ in 0..self.cx.fds.waiters() {
            let Some(id) = self.cx.fds.pop_ready(now) else { break };
            self.advance(id);
        }
        if self.cx.fds.waiters() == 0 {
            return self.cx.timers.next();
        }
        // No event tells us when the program closes an fd.
        earliest(self.cx.timers.next(), Some(now + RETRY))
    }

    /// Whom an attempt is connecting to, and what it is held up by.
    pub(crate) fn describe_attempt(&self, id: Id) -> Option<(Address, &'static str)> {
        let attempt = self.outgoing.get(&id)?;
        Some((attempt.params().remote.clone(), attempt.note(&self.cx, &self.diallers)?))
    }

    /// The discriminators that are being waited on.
    pub(crate) fn waited_on(&self) -> Vec<&Discriminator> {
        self.bindings.values().filter_map(Binding::waited_on).collect()
    }

    /// The fingerprint of the key in use, once one has been needed.
    pub(crate) fn key_fingerprint(&self) -> Option<String> {
        self.cx.key.loaded().map(Key::fingerprint)
    }

    /// Why other hosts cannot connect, though this process has waited for them.
    pub(crate) fn port_failure(&self) -> Option<&Error> {
        self.gateway.failure.as_ref()
    }

    /// Tries to open the port, and tells those who wait for it how that went.
    fn open_port(&mut self) {
        let was_open = self.cx.port_is_open;
        let Poll::Ready(opened) = self.gateway.open(&mut self.cx) else { return };
        if self.cx.port_is_open && !was_open {
            for binding in self.bindings.values() {
                binding.on_port_opened();
            }
        }
        let port_failure = opened.err();
        let serves_this_host = self.cx.transports.allows(Medium::Host);
        let failure = if serves_this_host { None } else { port_failure.clone() };
        for waiter in std::mem::take(&mut self.awaiting_port) {
            match (waiter, failure.clone()) {
                (PortWaiter::Listener(backlog), failure) => {
                    backlog.on_attached(port_failure.clone(), failure)
                }
                (PortWaiter::Attempt(id), Some(error)) => self.end_outgoing(id, Err(error)),
                (PortWaiter::Attempt(id), None) => self.advance_outgoing(id, None),
            }
        }
    }

    // Outgoing attempts

    fn connect(&mut self, id: Id, params: ConnectParams) {
        let (vi, mode) = (params.vi, params.mode);
        let mut attempt = match Outgoing::new(&mut self.cx, &mut self.diallers, id, params) {
            Ok(attempt) => attempt,
            Err(error) => {
                return self.outcomes.push(Outcome { vi, attempt: id, result: Err(error) });
            }
        };
        let mut ahead = 0;
        if let Some(addresses) = addresses_of(&attempt) {
            let equal = self.peer_requests.entry(addresses).or_default();
            ahead = equal.len();
            equal.insert(id);
        }
        if ahead < attempt.concurrent_limit() {
            attempt.release(&mut self.cx);
        }
        self.outgoing.insert(id, attempt);
        self.begin_step();
        // `release` has asked for a step, which the attempt gets below.
        self.cx.timers.cancel(id);
        if let Mode::Client = mode {
            return self.advance_outgoing(id, None);
        }
        self.awaiting_port.push(PortWaiter::Attempt(id));
        self.open_port();
        // Its timeout runs while the key is read, and a peer on this host needs no key.
        if !self.awaiting_port.is_empty() {
            self.advance_outgoing(id, None);
        }
    }

    fn advance_outgoing(&mut self, id: Id, event: Option<PortEvent>) {
        let Some(attempt) = self.outgoing.get_mut(&id) else { return };
        let rival = attempt.yielded_to().and_then(|incoming| self.incoming.get(&incoming));
        // The peer may already count itself connected, so only its answer can end the attempt.
        if !rival.is_some_and(Incoming::is_committed)
            && let Some(result) =
                attempt.advance(&mut self.cx, &mut self.diallers, event).transpose()
        {
            return self.end_outgoing(id, result);
        }
        if let Err(error) = attempt.accept(&mut self.cx).and_then(|sockets| self.greet(id, sockets))
        {
            self.end_outgoing(id, Err(error));
        }
    }

    fn end_outgoing(&mut self, id: Id, result: Result<Connection>) {
        let Some(attempt) = self.outgoing.get(&id) else { return };
        let outcome = Outcome { vi: attempt.params().vi, attempt: id, result };
        attempt.span.in_scope(|| log_outcome(&outcome));
        self.remove_outgoing(id);
        self.outcomes.push(outcome);
    }

    fn remove_outgoing(&mut self, id: Id) {
        let Some(attempt) = self.outgoing.remove(&id) else { return };
        if let Some(incoming) = attempt.yielded_to() {
            self.remove_incoming(incoming);
        }
        if let Some(addresses) = addresses_of(&attempt)
            && let Some(equal) = self.peer_requests.get_mut(&addresses)
        {
            equal.remove(&id);
            for next in equal.iter().take(attempt.concurrent_limit()) {
                if let Some(next) = self.outgoing.get_mut(next) {
                    next.release(&mut self.cx);
                }
            }
            if equal.is_empty() {
                self.peer_requests.remove(&addresses);
            }
        }
        attempt.finish(&mut self.cx, &mut self.diallers);
    }

    // Waiters

    fn listen(&mut self, backlog: Arc<Backlog>) {
        let names = waiter_names(&self.cx.config, &backlog.discriminator);
        for (place, name) in names.into_iter().enumerate() {
            let id = *self.binding_ids.entry(name.clone()).or_insert_with(new_id);
            let is_for_visitors = place != 0;
            let new = || Binding::new(id, name, is_for_visitors, self.cx.now);
            self.bindings.entry(id).or_insert_with(new).attach(backlog.clone());
            self.advance_binding(id);
        }
        self.awaiting_port.push(PortWaiter::Listener(backlog));
        self.open_port();
    }

    fn unlisten(&mut self, backlog: &Backlog) {
        for request in backlog.with(|contents| std::mem::take(&mut contents.requests)) {
            self.refuse(request.id, Refusal::Retry, None);
        }
        for name in waiter_names(&self.cx.config, &backlog.discriminator) {
            if let Some(&id) = self.binding_ids.get(&name) {
                self.advance_binding(id);
            }
        }
    }

    fn advance_binding(&mut self, id: Id) {
        let Some(mut binding) = self.bindings.remove(&id) else { return };
        let sockets = binding.accept(&mut self.cx);
        if let Err(error) = self.greet(id, sockets) {
            binding.report(&error);
        }
        let turned_away = binding.serve(&mut self.cx, |cx, request, backlog| {
            self.incoming.get_mut(&request).is_none_or(|incoming| incoming.offer(cx, backlog))
        });
        for request in turned_away {
            self.refuse(request, Refusal::Retry, None);
        }
        if binding.is_needed(&mut self.cx) {
            self.bindings.insert(id, binding);
        } else {
            self.binding_ids.remove(&binding.name);
            self.cx.bound.remove(&binding.name);
            self.cx.forget(id);
        }
    }

    // Incoming requests

    fn greet(&mut self, owner: Id, sockets: Vec<(Socket, Permit)>) -> Result<()> {
        for socket in sockets {
            let id = new_id();
            if let Some(incoming) = Incoming::greet(&self.cx, id, owner, socket)? {
                self.incoming.insert(id, incoming);
            }
        }
        Ok(())
    }

    fn on_gateway_events(&mut self, events: Vec<GatewayEvent>) {
        for event in events {
            match event {
                GatewayEvent::Arrived { id, owner, client, preamble } => {
                    let mut incoming = Incoming::new(id, owner, client);
                    let step = incoming.challenge(&mut self.cx, &preamble);
                    self.incoming.insert(id, incoming);
                    self.on_step(id, step);
                }
                GatewayEvent::Evict(id) => drop(self.remove_incoming(id)),
                GatewayEvent::Failed(error) => {
                    for binding in self.bindings.values() {
                        binding.report(&error);
                    }
                }
            }
        }
    }

    fn on_step(&mut self, id: Id, step: IncomingStep) {
        let Some(incoming) = self.incoming.get_mut(&id) else { return };
        let owner = incoming.owner;
        match step {
            IncomingStep::Pending => {}
            IncomingStep::Challenged => {
                let events = self.gateway.on_challenge(&mut self.cx, id, incoming.socket.raw());
                self.on_gateway_events(events);
            }
            IncomingStep::Authenticated => {
                self.gateway.on_authenticated(&mut self.cx, id);
                if let Some(binding) = self.bindings.get_mut(&owner) {
                    // It now waits for the program, and no longer counts as a handshake under way.
                    incoming.socket.release_permit();
                    binding.hold(id);
                    self.advance_binding(owner);
                } else {
                    self.pair(id, owner);
                }
            }
            IncomingStep::HoldIsOver => {
                let is_serving =
                    self.bindings.get(&owner).is_some_and(|it| it.is_serving(self.cx.now));
                if !(is_serving && incoming.extend_hold(&mut self.cx)) {
                    self.refuse(id, Refusal::NoWaiter, None);
                }
            }
            IncomingStep::Rival => {
                if let (Some(rival), Some(binding)) =
                    (self.remove_incoming(id), self.bindings.get_mut(&owner))
                {
                    binding.add_rival(rival.socket);
                    self.advance_binding(owner);
                }
            }
            IncomingStep::Confirmed => {
                let span = incoming.span.clone();
                let connected = self.remove_incoming(id).and_then(Incoming::into_connection);
                if let Some((taker, connection)) = connected {
                    span.in_scope(|| self.end_accept(taker, Ok(connection)));
                }
            }
            IncomingStep::Refuse(refusal, failure) => self.refuse(id, refusal, failure),
        }
    }

    /// The peer's request has come to the binding of one of ours.
    fn pair(&mut self, id: Id, owner: Id) {
        let Some(incoming) = self.incoming.get_mut(&id) else { return };
        let (Some(request), Some(attempt)) = (incoming.request(), self.outgoing.get_mut(&owner))
        else {
            return self.refuse(id, Refusal::Retry, None);
        };
        if !attempt.yield_to(&mut self.cx, &mut self.diallers, id, request.tiebreaker) {
            return self.refuse(id, Refusal::Retry, None);
        }
        let &ConnectParams { vi, attributes, mode, .. } = attempt.params();
        if let Err(mismatch) = attributes.matches(&request.attributes) {
            incoming.say_refused(Refusal::Mismatch, Some(&attributes));
            return self.end_outgoing(owner, Err(mismatch.logged()));
        }
        let deadline = attempt.confirmation_deadline(self.cx.now);
        incoming.say_taken();
        self.accept(id, Taker { attempt: owner, mode, vi, attributes, deadline });
    }

    fn accept(&mut self, id: Id, taker: Taker) {
        match self.incoming.get_mut(&id).map(|incoming| incoming.accept(&mut self.cx, taker)) {
            Some(step) => self.on_step(id, step),
            None => self.end_accept(taker, Err(gave_up())),
        }
    }

    fn end_accept(&mut self, Taker { attempt, mode, vi, .. }: Taker, result: Result<Connection>) {
        if let Mode::Client = mode {
            let outcome = Outcome { vi, attempt, result };
            log_outcome(&outcome);
            self.outcomes.push(outcome);
        } else {
            self.end_outgoing(attempt, result);
        }
    }

    /// `failure` is our own, and not the client's.
    fn refuse(&mut self, id: Id, refusal: Refusal, failure: Option<Error>) {
        let Some(incoming) = self.remove_incoming(id) else { return };
        let (owner, taker) = (incoming.owner, incoming.taker().copied());
        incoming.refuse(refusal);
        match (taker, failure) {
            (Some(taker), Some(error)) => self.end_accept(taker, Err(error)),
            (Some(taker @ Taker { mode: Mode::Client, .. }), None) => {
                self.end_accept(taker, Err(gave_up()))
            }
            (Some(_), None) => {
                if let Some(attempt) = self.outgoing.get_mut(&owner) {
                    attempt.take_over_again(&mut self.cx);
                }
            }
            (None, Some(error)) => {
                if let Some(binding) = self.bindings.get(&owner) {
                    binding.report(&error);
                }
            }
            (None, None) => {}
        }
    }

    fn remove_incoming(&mut self, id: Id) -> Option<Incoming> {
        let incoming = self.incoming.remove(&id)?;
        self.cx.forget(id);
        self.gateway.forget(&mut self.cx, id);
        if self.bindings.get_mut(&incoming.owner).is_some_and(|binding| binding.forget(id)) {
            self.cx.wake(incoming.owner);
        }
        Some(incoming)
    }
}

/// The two ends of a peer request, or `None` for any other attempt.
fn addresses_of(attempt: &Outgoing) -> Option<(Discriminator, Address)> {
    let ConnectParams { mode, local, remote, .. } = attempt.params();
    if let Mode::Peer = mode { Some((local.clone(), remote.clone())) } else { None }
}

fn gave_up() -> Error {
    Error::new(ErrorKind::Timeout, "the requester gave up, or no longer answers")
}

fn log_outcome(Outcome { vi, result, .. }: &Outcome) {
    match result {
        Ok(Connection { transport, peer, .. }) => {
            debug!(%vi, peer = %peer.address, %transport, encrypted = peer.is_encrypted, "connected")
        }
        Err(error) => debug!(%vi, %error, "failed"),
    }
}
