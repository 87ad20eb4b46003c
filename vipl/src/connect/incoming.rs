//! An incoming request, from the moment that it reaches a binding until it is connected or over.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Instant;

use tracing::{Span, debug, debug_span};

use super::accepting::{AcceptFailure, Accepting, Allowance, Taker};
use super::backlog::{Backlog, ConnectRequest};
use super::context::{ConnectContext, Provoked};
use super::fd_budget::Permit;
use super::handshake::message::{Foreign, ONLY_UNENCRYPTED, Packet, Refusal, kind};
use super::handshake::{AuthenticatedRequest, ServerEvent, ServerHandshake, Unproven};
use super::id::Id;
use super::request::{Connection, Peer, Session};
use super::socket::{Family, HandshakeSocket};
use super::tuning::{AUTHENTICATION, HOLD};
use crate::os::socket::Socket;
use crate::transport::setup::{Medium, Role, TRANSPORTS};
use crate::via::attributes::ViAttributes;
use crate::via::error::{Error, warn_once};

pub(super) struct Incoming {
    id: Id,
    /// The binding or the attempt whose name it has come to.
    pub(super) owner: Id,
    pub(super) socket: HandshakeSocket,
    handshake: ServerHandshake,
    stage: IncomingStage,
    pub(super) span: Span,
}

enum IncomingStage {
    /// The first packet will show whether this is a client, a handoff or a rival. The kernel
    /// vouches for it, so it may take its time.
    Greeted,
    Challenged {
        until: Instant,
    },
    /// There is no waiter for it yet.
    Held {
        request: AuthenticatedRequest,
        allowance: Allowance,
        until: Instant,
    },
    /// The program has it, or can take it from the backlog.
    Offered {
        request: AuthenticatedRequest,
        allowance: Allowance,
        backlog: Arc<Backlog>,
    },
    Accepting {
        request: AuthenticatedRequest,
        accepting: Box<Accepting>,
    },
}

/// What the manager is to do after a step.
pub(super) enum IncomingStep {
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

const HANG_UP: IncomingStep = IncomingStep::Refuse(Refusal::Retry, None);

impl From<Result<(), AcceptFailure>> for IncomingStep {
    fn from(advanced: Result<(), AcceptFailure>) -> Self {
        match advanced {
            Ok(()) => Self::Pending,
            Err((refusal, error)) => Self::Refuse(refusal, error),
        }
    }
}

impl Incoming {
    /// Greets a connection to a binding. `None` if it has already gone.
    pub(super) fn greet(
        cx: &ConnectContext,
        id: Id,
        owner: Id,
        (socket, permit): (Socket, Permit),
    ) -> Result<Option<Self>, Error> {
        let socket = HandshakeSocket::new(socket, Family::Unix, permit, &cx.poller, id)
            .map_err(|error| Error::system("take a connection", &error))?;
        if socket.write(&Packet::bare(kind::GREETING)).is_err() {
            return Ok(None);
        }
        Ok(Some(Self::new(id, owner, socket)))
    }

    /// For a socket that has been greeted.
    pub(super) fn new(id: Id, owner: Id, socket: HandshakeSocket) -> Self {
        let (handshake, span) = (ServerHandshake::local(), debug_span!("incoming", id));
        Self { id, owner, socket, handshake, stage: IncomingStage::Greeted, span }
    }

    /// Whether the client may already count itself connected.
    pub(super) fn is_committed(&self) -> bool {
        self.handshake.has_accepted()
    }

    pub(super) fn request(&self) -> Option<&AuthenticatedRequest> {
        match &self.stage {
            IncomingStage::Greeted | IncomingStage::Challenged { .. } => None,
            IncomingStage::Held { request, .. }
            | IncomingStage::Offered { request, .. }
            | IncomingStage::Accepting { request, .. } => Some(request),
        }
    }

    /// The attempt that is accepting it.
    pub(super) fn taker(&self) -> Option<&Taker> {
        let IncomingStage::Accepting { accepting, .. } = &self.stage else { return None };
        Some(&accepting.taker)
    }

    pub(super) fn advance(&mut self, cx: &mut ConnectContext) -> IncomingStep {
        let _span = self.span.clone().entered();
        // The time was taken before this read, so a confirmation that came in time is never missed.
        match self.socket.read() {
            Err(_) => return HANG_UP,
            Ok(Some(packet)) => return self.on_packet(cx, &packet),
            Ok(None) => {}
        }
        match &mut self.stage {
            IncomingStage::Challenged { until } if cx.now >= *until => HANG_UP,
            IncomingStage::Held { until, .. } if cx.now >= *until => IncomingStep::HoldIsOver,
            IncomingStage::Challenged { until } | IncomingStage::Held { until, .. } => {
                cx.timers.set(self.id, *until);
                IncomingStep::Pending
            }
            IncomingStage::Accepting { accepting, .. } if accepting.is_overdue(cx.now) => HANG_UP,
            IncomingStage::Accepting { accepting, .. } => {
                accepting.advance(cx, &self.socket, &mut self.handshake, None).into()
            }
            IncomingStage::Greeted | IncomingStage::Offered { .. } => IncomingStep::Pending,
        }
    }

    fn on_packet(&mut self, cx: &mut ConnectContext, packet: &Packet) -> IncomingStep {
        if matches!(self.stage, IncomingStage::Greeted) && packet.check().is_ok() {
            match packet.kind {
                kind::RIVAL => return IncomingStep::Rival,
                kind::PREAMBLE => {
                    return match self.socket.replace_with_enclosed(&cx.poller, self.id) {
                        Ok(()) => self.challenge(cx, packet),
                        Err(error) => {
                            let error = Error::system("take a connection", &error);
                            IncomingStep::Refuse(Refusal::NoResources, Some(error))
                        }
                    };
                }
                _ => {}
            }
        }
        match (self.handshake.receive(packet), &mut self.stage) {
            (ServerEvent::Requested(request), _) => self.on_request(cx, request),
            (ServerEvent::Answered(answer), IncomingStage::Accepting { accepting, .. }) => {
                accepting.advance(cx, &self.socket, &mut self.handshake, Some(&answer)).into()
            }
            (ServerEvent::Confirmed, _) => IncomingStep::Confirmed,
            (ServerEvent::Foreign(Foreign::Altered), _) => {
                let client = self.describe_client();
                let text = format!("the handshake of {client} was changed on its way, or replayed");
                cx.warn_provoked(Provoked::Key, text);
                HANG_UP
            }
            (ServerEvent::Answered(_) | ServerEvent::Foreign(_), _) => HANG_UP,
        }
    }

    fn describe_client(&self) -> String {
        match self.socket.raw().peer_address() {
            Some(from) => format!("a client from {}", from.ip()),
            None => "a client".into(),
        }
    }

    /// The socket is a TCP connection whose preamble has been read.
    pub(super) fn challenge(&mut self, cx: &mut ConnectContext, preamble: &Packet) -> IncomingStep {
        if !cx.config.settings.transports.has_network()
            || cx.transports.network(Role::Acceptor, cx.now).is_err()
        {
            return IncomingStep::Refuse(Refusal::NoTransport, None);
        }
        if cx.key.is_loading() {
            return IncomingStep::Refuse(Refusal::Retry, None);
        }
        let Some(key) = cx.key.loaded() else {
            return IncomingStep::Refuse(Refusal::WrongKey, None);
        };
        let (handshake, challenge) = match ServerHandshake::remote(key, preamble) {
            Ok(started) => started,
            Err(Unproven::WrongKey) => {
                let (client, cure) = (self.describe_client(), cx.key_cure());
                let text = format!("{client} was refused for its key; {cure}");
                cx.warn_provoked(Provoked::Key, text);
                return IncomingStep::Refuse(Refusal::WrongKey, None);
            }
            Err(Unproven::Failed(error)) => {
                warn_once!("no session key can be agreed with a client: {error}");
                return IncomingStep::Refuse(Refusal::NoResources, None);
            }
        };
        let until = cx.now + AUTHENTICATION;
        (self.handshake, self.stage) = (handshake, IncomingStage::Challenged { until });
        cx.timers.set(self.id, until);
        debug!(parent: &self.span, "challenged");
        self.socket.write(&challenge).map_or(HANG_UP, |()| IncomingStep::Challenged)
    }

    fn on_request(
        &mut self,
        cx: &mut ConnectContext,
        mut request: AuthenticatedRequest,
    ) -> IncomingStep {
        let seen = self.socket.raw().peer_address();
        let allowance = match (self.socket.family, seen) {
            (Family::Unix, _) => local_allowance(cx, &request),
            (Family::Tcp, Some(seen)) => network_allowance(cx, &request, seen),
            (Family::Tcp, None) => return HANG_UP,
        };
        let allowance = match allowance {
            Ok(allowance) => allowance,
            Err(refusal) => return IncomingStep::Refuse(refusal, None),
        };
        // A loopback address means nothing here if the client is on another host, and a link-local
        // one nothing without our zone for it.
        let stated = request.from.host;
        if let Some(mut seen) = seen
            && (stated.ip().is_loopback()
                || stated.is_ipv4() != cx.config.host.is_ipv4()
                || stated.ip() == seen.ip())
        {
            seen.set_port(stated.port());
            request.from.host = seen;
        }
        debug!(from = %request.from, family = ?self.socket.family, "authenticated");
        let until = cx.now + HOLD.min(request.hold);
        cx.timers.set(self.id, until);
        self.stage = IncomingStage::Held { request, allowance, until };
        IncomingStep::Authenticated
    }

    /// Holds it for longer, unless its client wants an answer at once. Says whether it does.
    pub(super) fn extend_hold(&mut self, cx: &mut ConnectContext) -> bool {
        let IncomingStage::Held { request, until, .. } = &mut self.stage else { return false };
        if request.hold.is_zero() {
            return false;
        }
        *until = cx.now + HOLD;
        cx.timers.set(self.id, *until);
        debug!(parent: &self.span, "held behind earlier requests");
        self.socket.write(&self.handshake.queue()).is_ok()
    }

    /// Says whether the backlog took it.
    pub(super) fn offer(&mut self, cx: &mut ConnectContext, backlog: &Arc<Backlog>) -> bool {
        let IncomingStage::Held { request, allowance, .. } = &self.stage else { return true };
        let (from, attributes) = (request.from.clone(), request.attributes);
        if !backlog.push(ConnectRequest { id: self.id, from, attributes }) {
            return false;
        }
        debug!(parent: &self.span, discriminator = %backlog.discriminator, "offered to a waiter");
        self.stage = IncomingStage::Offered {
            request: request.clone(),
            allowance: *allowance,
            backlog: backlog.clone(),
        };
        cx.timers.cancel(self.id);
        self.say_taken();
        true
    }

    /// A failure shows at the next read.
    pub(super) fn say_taken(&mut self) {
        let _ = self.socket.write(&self.handshake.take());
    }

    pub(super) fn accept(&mut self, cx: &mut ConnectContext, taker: Taker) -> IncomingStep {
        let _span = self.span.clone().entered();
        debug!(vi = %taker.vi, "accepting");
        let (IncomingStage::Held { request, allowance, .. }
        | IncomingStage::Offered { request, allowance, .. }) = &self.stage
        else {
            return HANG_UP;
        };
        let mut accepting = Box::new(Accepting::new(self.id, taker, *allowance, cx.now));
        let step = accepting.advance(cx, &self.socket, &mut self.handshake, None).into();
        self.stage = IncomingStage::Accepting { request: request.clone(), accepting };
        step
    }

    /// After `IncomingStep::Confirmed`.
    pub(super) fn into_connection(self) -> Option<(Taker, Connection)> {
        let IncomingStage::Accepting { request, accepting } = self.stage else { return None };
        let taker = accepting.taker;
        let (terms, negotiation) = accepting.into_agreed()?;
        let mut route = self.socket.raw().peer_address().unwrap_or(request.from.host);
        route.set_port(request.from.host.port());
        let peer = Peer {
            address: request.from,
            pid: request.pid,
            route,
            attributes: request.attributes,
            session: Session { token: request.resume_token, was_client: false },
            is_encrypted: terms.encrypts_data(),
        };
        let ciphers = self.handshake.into_ciphers();
        let pipe = self.socket.into_pipe(taker.vi, terms, negotiation, ciphers);
        Some((taker, Connection { pipe, transport: terms.transport, peer }))
    }

    /// `ours` are our attributes, if they are the reason.
    pub(super) fn say_refused(&mut self, refusal: Refusal, ours: Option<&ViAttributes>) {
        if let Some(packet) = self.handshake.refuse(refusal, ours) {
            let _ = self.socket.write(&packet);
        }
    }

    pub(super) fn refuse(mut self, refusal: Refusal) {
        debug!(parent: &self.span, ?refusal, "ended");
        self.say_refused(refusal, None);
        if let IncomingStage::Offered { backlog, .. } = &self.stage {
            backlog.withdraw(self.id);
        }
    }
}

/// What both ends allow a request that has come over a Unix socket.
fn local_allowance(
    cx: &mut ConnectContext,
    request: &AuthenticatedRequest,
) -> Result<Allowance, Refusal> {
    let transports = cx.transports.local(Role::Acceptor, cx.now).intersection(request.transports);
    let may_use_network =
        cx.config.settings.transports.intersection(request.transports).has_network();
    if transports.is_empty() {
        return Err(if may_use_network { Refusal::UseNetwork } else { Refusal::NoTransport });
    }
    Ok(Allowance { transports, encrypts: false, may_use_network })
}

/// What both ends allow a request that has come over TCP, from the address `seen`.
fn network_allowance(
    cx: &mut ConnectContext,
    request: &AuthenticatedRequest,
    seen: SocketAddr,
) -> Result<Allowance, Refusal> {
    let usable = cx.transports.network(Role::Acceptor, cx.now).or(Err(Refusal::NoTransport))?;
    let mut transports = usable.intersection(request.transports);
    if transports.is_empty() {
        return Err(Refusal::NoTransport);
    }
    // Somebody on the path can change what we see, but not what the client has said under its key.
    let leaves_host =
        !cx.is_this_host(seen) || cx.socket_name(seen) != Some(request.same_host_socket);
    let encrypt = cx.config.settings.encrypt.stricter(request.encrypt);
    if !encrypt.allows_fabric(leaves_host) {
        for kind in TRANSPORTS.iter().filter(|kind| kind.medium == Medium::Fabric) {
            transports.remove(kind.transport.into());
        }
        if transports.is_empty() {
            warn_once!("a request was refused, as {ONLY_UNENCRYPTED}");
            return Err(Refusal::OnlyUnencrypted);
        }
    }
    Ok(Allowance { transports, encrypts: encrypt.encrypts_tcp(leaves_host), may_use_network: true })
}
