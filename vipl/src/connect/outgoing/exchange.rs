//! One run of the client's handshake, on one socket. An attempt may need several.

use std::io;
use std::time::{Duration, Instant};

use tracing::debug;

use super::obstacle::Obstacle;
use crate::connect::context::ConnectContext;
use crate::connect::handshake::message::{Foreign, Packet, Refusal};
use crate::connect::handshake::{ClientEvent, ClientHandshake, Terms};
use crate::connect::id::Id;
use crate::connect::request::{ConnectParams, Connection, Peer, Session};
use crate::connect::socket::HandshakeSocket;
use crate::connect::tuning::HOLD;
use crate::os::socket::is_out_of_fds;
use crate::transport::setup::{Medium, Negotiation, Next, TRANSPORTS, TransportKind};
use crate::via::attributes::{Transport, ViAttributes};
use crate::via::error::{Error, warn_once};

/// A live waiter replies within its hold, and half a second more.
const REPLY: Duration = HOLD.saturating_add(Duration::from_millis(500));

pub(super) struct Exchange {
    /// The id of the attempt, which the socket's events advance.
    id: Id,
    pub(super) socket: HandshakeSocket,
    pub(super) handshake: ClientHandshake,
    trial: Option<Trial>,
    last_heard: Instant,
    is_queued: bool,
}

/// The transport that the acceptor is trying.
struct Trial {
    kind: &'static TransportKind,
    negotiation: Box<dyn Negotiation>,
    /// Whether our last answer took the offer up.
    has_agreed: bool,
}

/// What the attempt is to do after a step of its exchange.
pub(super) enum ExchangeStep {
    Pending,
    /// The waiter is known to exist, and the request is ready. Reply with `send`.
    Request(Box<Packet>),
    /// The waiter is alive, and busy with earlier requests.
    Queued,
    /// Reply with `confirm`.
    Accepted(Terms),
    Ended(End),
}

#[derive(Debug)]
pub(super) enum End {
    HungUp,
    Refused(Refusal, Option<ViAttributes>),
    Foreign(Foreign),
    Failed(Error),
}

impl Exchange {
    pub(super) fn new(
        id: Id,
        socket: HandshakeSocket,
        handshake: ClientHandshake,
        now: Instant,
    ) -> Self {
        Self { id, socket, handshake, trial: None, last_heard: now, is_queued: false }
    }

    pub(super) fn obstacle(&self, now: Instant) -> Obstacle {
        if self.handshake.is_taken() {
            Obstacle::NotAccepted
        } else if now >= self.last_heard + REPLY {
            Obstacle::NoReply
        } else if self.is_queued {
            Obstacle::Busy
        } else {
            Obstacle::NoWaiter
        }
    }

    /// Gives the transport its turn, and then reads the socket.
    pub(super) fn advance(&mut self, cx: &mut ConnectContext) -> ExchangeStep {
        if let ended @ ExchangeStep::Ended(_) = self.negotiate(cx, None) {
            return ended;
        }
        match self.socket.read() {
            Ok(None) => ExchangeStep::Pending,
            Ok(Some(packet)) => self.on_packet(cx, &packet),
            Err(_) => ExchangeStep::Ended(End::HungUp),
        }
    }

    pub(super) fn on_packet(&mut self, cx: &mut ConnectContext, packet: &Packet) -> ExchangeStep {
        self.last_heard = cx.now;
        match self.handshake.receive(packet) {
            ClientEvent::Send(request) if self.handshake.has_requested() => {
                ExchangeStep::Request(request)
            }
            ClientEvent::Send(preamble) => self.send(&preamble),
            ClientEvent::Queued => {
                self.is_queued = true;
                ExchangeStep::Queued
            }
            ClientEvent::Taken => {
                debug!("a waiter has the request");
                ExchangeStep::Pending
            }
            ClientEvent::Offered(transport, offer) => {
                debug!(%transport, "offered");
                match self.turn_to(cx, transport) {
                    Ok(()) => self.negotiate(cx, Some(&offer)),
                    Err(error) => self.decline(transport, &error.to_string()),
                }
            }
            ClientEvent::Accepted(terms) => self.on_accept(cx, terms),
            ClientEvent::Refused(refusal, theirs) => {
                ExchangeStep::Ended(End::Refused(refusal, theirs))
            }
            ClientEvent::Foreign(foreign) => ExchangeStep::Ended(End::Foreign(foreign)),
        }
    }

    pub(super) fn send(&mut self, packet: &Packet) -> ExchangeStep {
        match self.socket.write(packet) {
            Ok(()) => ExchangeStep::Pending,
            Err(_) => ExchangeStep::Ended(End::HungUp),
        }
    }

    /// Makes this the transport on trial, unless it is already.
    fn turn_to(&mut self, cx: &mut ConnectContext, transport: Transport) -> io::Result<()> {
        let kind = TransportKind::of(transport).map_err(io::Error::other)?;
        if let Some(mut earlier) = self.trial.take_if(|trial| trial.kind.transport != transport) {
            if earlier.has_agreed {
                warn_once!(
                    "{} is used in place of {}, whose set-up has failed; the peer's log says why",
                    kind.title,
                    earlier.kind.title
                );
            }
            earlier.negotiation.on_passed_over(cx.now);
        }
        if self.trial.is_none() {
            let mut later = TRANSPORTS.iter().skip_while(|it| it.transport != transport).skip(1);
            let has_fallback = later.any(|it| cx.config.settings.transports.has(it.transport));
            let attempt = self.socket.attempt(self.id, has_fallback);
            let setup = cx.transports.setup(transport).ok_or(io::ErrorKind::Unsupported)?;
            let negotiation = setup.answer(attempt, self.socket.enclosed.take())?;
            self.trial = Some(Trial { kind, negotiation, has_agreed: false });
        }
        Ok(())
    }

    /// Gives the negotiation a step, and sends its answer if one is due.
    fn negotiate(&mut self, cx: &mut ConnectContext, offer: Option<&[u8]>) -> ExchangeStep {
        let Some(trial) = &mut self.trial else { return ExchangeStep::Pending };
        match trial.negotiation.step(offer, cx.now) {
            Next::Send(answer) if self.handshake.owes_answer() => {
                trial.has_agreed = true;
                // The negotiation has not yet said what it waits for next.
                cx.wake(self.id);
                let answer = self.handshake.answer(&answer);
                self.send(&answer)
            }
            Next::Failed(why) if self.handshake.owes_answer() => {
                trial.has_agreed = false;
                let transport = trial.kind.transport;
                self.decline(transport, &why)
            }
            Next::Wait(until) => {
                cx.timers.set(self.id, until);
                ExchangeStep::Pending
            }
            // It is the acceptor's turn.
            Next::Send(_) | Next::Failed(_) | Next::Ready(_) => ExchangeStep::Pending,
        }
    }

    fn decline(&mut self, transport: Transport, why: &str) -> ExchangeStep {
        warn_once!("{transport} cannot be used, as {why}");
        let answer = self.handshake.answer(&[]);
        self.send(&answer)
    }

    fn on_accept(&mut self, cx: &mut ConnectContext, terms: Terms) -> ExchangeStep {
        if let Err(error) = self.turn_to(cx, terms.transport) {
            return ExchangeStep::Ended(setup_failure(cx, terms.transport, &error));
        }
        if let Some(trial) = &mut self.trial
            && let Next::Ready(_) = trial.negotiation.step(None, cx.now)
        {
            return ExchangeStep::Accepted(terms);
        }
        ExchangeStep::Ended(End::HungUp)
    }

    /// `None` if we were so slow that the other end has stopped waiting for us.
    pub(super) fn confirm(
        mut self,
        params: &ConnectParams,
        terms: Terms,
        resume_token: [u8; 16],
    ) -> Option<Connection> {
        let negotiation = self.trial?.negotiation;
        let (confirmation, ciphers) = self.handshake.confirm();
        if self.socket.raw().has_hung_up() || self.socket.write(&confirmation).is_err() {
            return None;
        }
        let peer = Peer {
            address: params.remote.clone(),
            pid: terms.pid,
            route: params.remote.host,
            attributes: terms.attributes,
            session: Session { token: resume_token, was_client: true },
            is_encrypted: terms.encrypts_data(),
        };
        let pipe = self.socket.into_pipe(params.vi, terms, negotiation, ciphers);
        Some(Connection { pipe, transport: terms.transport, peer })
    }
}

/// What follows when we cannot set up the transport that the acceptor has accepted on.
fn setup_failure(cx: &ConnectContext, transport: Transport, error: &io::Error) -> End {
    let Ok(kind) = TransportKind::of(transport) else { return End::Foreign(Foreign::Junk) };
    if is_out_of_fds(error) && cx.fds.may_recover(cx.now) {
        End::HungUp
    } else if kind.medium == Medium::Host && cx.transports.gives_way_to_network(kind, error) {
        End::Refused(Refusal::UseNetwork, None)
    } else {
        End::Failed(Error::system(&format!("set up {}", kind.title), error))
    }
}
