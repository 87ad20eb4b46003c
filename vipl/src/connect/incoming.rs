//! An incoming request, from the moment that it reaches a binding until it is connected or over.

use std::sync::Arc;
use std::time::Instant;

use tracing::{Span, debug, debug_span};

use super::answer::{Answer, Answered, Taker};
use super::backlog::{Backlog, ConnectRequest};
use super::context::{Context, Provoked};
use super::descriptors::Permit;
use super::handshake::{AuthenticatedRequest, ServerEvent, ServerHandshake};
use super::id::Id;
use super::message::{Attributes, Packet, Refusal, kind};
use super::request::{Connection, Peer, Session};
use super::socket::{Family, HandshakeSocket};
use super::tuning::{AUTHENTICATION, HOLD};
use crate::os;
use crate::os::socket::Socket;
use crate::transport::shm::Side;
use crate::via::attributes::{Transports, ViAttributes};
use crate::via::error::Error;

pub(super) struct Incoming {
    id: Id,
    /// The binding or the attempt whose name it has come to.
    owner: Id,
    socket: HandshakeSocket,
    handshake: ServerHandshake,
    stage: Stage,
    span: Span,
}

enum Stage {
    /// The first packet will show whether this is a client, a handoff or a rival. The kernel
    /// vouches for it, so it may take its time.
    Greeted,
    Challenged {
        until: Instant,
    },
    /// There is no waiter for it yet.
    Held {
        request: AuthenticatedRequest,
        until: Instant,
    },
    /// The program has it, or can take it from the backlog.
    Offered {
        request: AuthenticatedRequest,
        backlog: Arc<Backlog>,
    },
    Answering {
        request: AuthenticatedRequest,
        answer: Box<Answer>,
    },
}

/// What the manager is to do after a step.
pub(super) enum Step {
    Pending,
    /// A TCP client has been challenged.
    Challenged,
    Authenticated,
    HoldIsOver,
    /// It is another waiter on the same name.
    Rival,
    Confirmed,
    /// The error is our own failure, and not the client's.
    Refuse(Refusal, Option<Error>),
}

const HANG_UP: Step = Step::Refuse(Refusal::Retry, None);

impl From<Answered> for Step {
    fn from(answered: Answered) -> Self {
        match answered {
            Ok(()) => Self::Pending,
            Err((refusal, error)) => Self::Refuse(refusal, error),
        }
    }
}

impl Incoming {
    /// Greets a connection to a binding. `None` if it has already gone.
    pub(super) fn greet(
        cx: &Context,
        id: Id,
        owner: Id,
        (socket, permit): (Socket, Permit),
    ) -> Result<Option<Self>, Error> {
        let socket = HandshakeSocket::new(socket, Family::Unix, permit, &cx.poller, id)
            .map_err(|error| Error::system("take a connection", &error))?;
        let is_there = socket.write(&Packet::bare(kind::GREETING)).is_ok();
        Ok(is_there.then(|| Self::new(id, owner, socket)))
    }

    /// For a socket that has been greeted.
    pub(super) fn new(id: Id, owner: Id, socket: HandshakeSocket) -> Self {
        let (handshake, span) = (ServerHandshake::local(), debug_span!("incoming", id));
        Self { id, owner, socket, handshake, stage: Stage::Greeted, span }
    }

    pub(super) fn owner(&self) -> Id {
        self.owner
    }

    pub(super) fn span(&self) -> &Span {
        &self.span
    }

    pub(super) fn socket(&self) -> &Socket {
        self.socket.raw()
    }

    pub(super) fn into_socket(self) -> HandshakeSocket {
        self.socket
    }

    /// Whether the client may already count itself connected.
    pub(super) fn is_committed(&self) -> bool {
        self.handshake.has_accepted()
    }

    pub(super) fn request(&self) -> Option<&AuthenticatedRequest> {
        match &self.stage {
            Stage::Greeted | Stage::Challenged { .. } => None,
            Stage::Held { request, .. }
            | Stage::Offered { request, .. }
            | Stage::Answering { request, .. } => Some(request),
        }
    }

    /// The attempt that is accepting it.
    pub(super) fn taker(&self) -> Option<&Taker> {
        if let Stage::Answering { answer, .. } = &self.stage { Some(answer.taker()) } else { None }
    }

    pub(super) fn advance(&mut self, cx: &mut Context) -> Step {
        let _span = self.span.clone().entered();
        // The time was taken before this read, so a confirmation that came in time is never missed.
        match self.socket.read() {
            Err(_) => return HANG_UP,
            Ok(Some(packet)) => return self.on_packet(cx, &packet),
            Ok(None) => {}
        }
        match &mut self.stage {
            Stage::Challenged { until } if cx.now >= *until => HANG_UP,
            Stage::Held { until, .. } if cx.now >= *until => Step::HoldIsOver,
            Stage::Challenged { until } | Stage::Held { until, .. } => {
                cx.timers.set(self.id, *until);
                Step::Pending
            }
            Stage::Answering { answer, .. } => {
                answer.advance(cx, &self.socket, &mut self.handshake).into()
            }
            Stage::Greeted | Stage::Offered { .. } => Step::Pending,
        }
    }

    fn on_packet(&mut self, cx: &mut Context, packet: &Packet) -> Step {
        if matches!(self.stage, Stage::Greeted) && packet.check().is_ok() {
            match packet.kind {
                kind::RIVAL => return Step::Rival,
                kind::PREAMBLE => {
                    return match self.socket.replace_with_enclosed(&cx.poller, self.id) {
                        Ok(()) => self.challenge(cx, packet),
                        Err(error) => {
                            let error = Error::system("take a connection", &error);
                            Step::Refuse(Refusal::NoResources, Some(error))
                        }
                    };
                }
                _ => {}
            }
        }
        match (self.handshake.receive(packet), &mut self.stage) {
            (ServerEvent::Requested(request), _) => self.on_request(cx, request),
            (ServerEvent::Countered(address), Stage::Answering { answer, .. }) => {
                answer.on_counter(cx, &self.socket, &mut self.handshake, address).into()
            }
            (ServerEvent::Confirmed, _) => Step::Confirmed,
            (ServerEvent::WrongKey, _) => {
                let from = self.socket().peer_address().map(|from| format!(" from {}", from.ip()));
                let (from, cure) = (from.unwrap_or_default(), cx.key_cure());
                cx.warn_provoked(
                    Provoked::Key,
                    format!("a client{from} was refused for its key; {cure}"),
                );
                Step::Refuse(Refusal::WrongKey, None)
            }
            (ServerEvent::Countered(_) | ServerEvent::Foreign(_), _) => HANG_UP,
        }
    }

    /// The socket is a TCP connection whose preamble has been read.
    pub(super) fn challenge(&mut self, cx: &mut Context, preamble: &Packet) -> Step {
        if !cx.config.settings.transports.has_network() || cx.network_transports().is_err() {
            return Step::Refuse(Refusal::NoTransport, None);
        }
        if cx.key.is_loading() {
            return Step::Refuse(Refusal::Retry, None);
        }
        let (Some(key), Ok(nonce)) = (cx.key.loaded(), os::random()) else {
            return Step::Refuse(Refusal::WrongKey, None);
        };
        let (handshake, challenge) = ServerHandshake::remote(key, preamble, nonce);
        let until = cx.now + AUTHENTICATION;
        (self.handshake, self.stage) = (handshake, Stage::Challenged { until });
        cx.timers.set(self.id, until);
        debug!(parent: &self.span, "challenged");
        self.socket.write(&challenge).map_or(HANG_UP, |()| Step::Challenged)
    }

    fn on_request(&mut self, cx: &mut Context, mut request: AuthenticatedRequest) -> Step {
        let ours = cx.config.settings.transports;
        if self.socket.family() == Family::Tcp {
            let usable = cx.network_transports().unwrap_or(Transports(0));
            request.transports = request.transports.shared_with(usable);
            if !request.transports.has_network() {
                return Step::Refuse(Refusal::NoTransport, None);
            }
        } else if !cx.can_use_shm(Side::Acceptor) {
            let has_network = ours.shared_with(request.transports).has_network();
            return Step::Refuse(
                if has_network { Refusal::UseNetwork } else { Refusal::NoTransport },
                None,
            );
        }
        // A loopback address means nothing here if the client is on another host, and a link-local
        // one nothing without our zone for it.
        let stated = request.from.host;
        if let Some(mut seen) = self.socket().peer_address()
            && (stated.ip().is_loopback()
                || stated.is_ipv4() != cx.config.host.is_ipv4()
                || stated.ip() == seen.ip())
        {
            seen.set_port(stated.port());
            request.from.host = seen;
        }
        debug!(from = %request.from, family = ?self.socket.family(), "authenticated");
        let until = cx.now + HOLD.min(request.hold);
        cx.timers.set(self.id, until);
        self.stage = Stage::Held { request, until };
        Step::Authenticated
    }

    /// It is a client's, so what remains is up to the program.
    pub(super) fn await_waiter(&mut self) {
        self.socket.release_permit();
    }

    /// Holds it for longer, unless its client wants an answer at once. Says whether it does.
    pub(super) fn extend_hold(&mut self, cx: &mut Context) -> bool {
        let Stage::Held { request, until } = &mut self.stage else { return false };
        if request.hold.is_zero() {
            return false;
        }
        *until = cx.now + HOLD;
        cx.timers.set(self.id, *until);
        debug!(parent: &self.span, "held behind earlier requests");
        self.socket.write(&Packet::bare(kind::QUEUED)).is_ok()
    }

    /// Says whether the backlog took it.
    pub(super) fn offer(&mut self, cx: &mut Context, backlog: &Arc<Backlog>) -> bool {
        let Stage::Held { request, .. } = &self.stage else { return true };
        let (from, attributes) = (request.from.clone(), request.attributes);
        if !backlog.push(ConnectRequest { id: self.id, from, attributes }) {
            return false;
        }
        debug!(parent: &self.span, discriminator = %backlog.discriminator, "offered to a waiter");
        self.stage = Stage::Offered { request: request.clone(), backlog: backlog.clone() };
        cx.timers.cancel(self.id);
        self.say_taken();
        true
    }

    /// A failure shows at the next read.
    pub(super) fn say_taken(&mut self) {
        let _ = self.socket.write(&self.handshake.take());
    }

    pub(super) fn accept(&mut self, cx: &mut Context, taker: Taker) -> Step {
        let _span = self.span.clone().entered();
        debug!(vi = %taker.vi, "accepting");
        let Some(request) = self.request().cloned() else { return HANG_UP };
        let mut answer = Box::new(Answer::new(self.id, taker, &request, cx));
        let step = answer.start(cx, &self.socket, &mut self.handshake).into();
        self.stage = Stage::Answering { request, answer };
        step
    }

    /// After `Step::Confirmed`.
    pub(super) fn into_connection(self, cx: &mut Context) -> Option<(Taker, Connection)> {
        let Stage::Answering { request, answer } = self.stage else { return None };
        let (taker, pipe) = answer.into_parts()?;
        let mut route = self.socket.raw().peer_address().unwrap_or(request.from.host);
        route.set_port(request.from.host.port());
        let peer = Peer {
            address: request.from,
            route,
            attributes: request.attributes,
            session: Session { token: request.resume_token, was_client: false },
        };
        let has_rails = cx.extension.both_have_rails(&request.extension);
        let transport = pipe.transport();
        cx.check_rails(transport);
        let pipe = self.socket.into_pipe(pipe, taker.vi.0, &cx.verbs, has_rails);
        Some((taker, Connection { pipe, transport, peer }))
    }

    /// Tells a peer that its attributes are not `ours`.
    pub(super) fn refuse_mismatch(&self, ours: &ViAttributes) {
        let packet = Packet::new(kind::REFUSAL, Refusal::Mismatch as u8, &Attributes::new(ours));
        let _ = self.socket.write(&packet);
    }

    pub(super) fn refuse(self, refusal: Refusal) {
        debug!(parent: &self.span, ?refusal, "ended");
        // After an accept the client reads no more packets, and only a hang-up is in order.
        if !self.is_committed() {
            let _ = self.socket.write(&refusal.packet());
        }
        if let Stage::Offered { backlog, .. } = &self.stage {
            backlog.withdraw(self.id);
        }
    }
}
