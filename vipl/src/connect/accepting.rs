//! An accept that is under way. It tries the transports that both ends allow, carries their offers to
//! the client, and accepts on the first that is ready.

use std::io;
use std::time::Instant;

use tracing::debug;

use super::context::ConnectContext;
use super::fd_budget::{Permit, Purpose};
use super::handshake::message::{Packet, Refusal};
use super::handshake::{ServerHandshake, Terms};
use super::id::Id;
use super::request::Mode;
use super::socket::{Family, HandshakeSocket};
use super::tuning::{HOLD, POLL};
use crate::os::fork::Fd;
use crate::os::park::Deadline;
use crate::os::socket::is_congestion;
use crate::transport::setup::{Medium, Negotiation, Next, TRANSPORTS, TransportKind};
use crate::via::attributes::{Transports, ViAttributes};
use crate::via::error::{Error, ErrorKind, warn_once};
use crate::via::handle::Handle;

/// The attempt that accepts a request.
#[derive(Clone, Copy)]
pub(super) struct Taker {
    pub(super) attempt: Id,
    pub(super) mode: Mode,
    pub(super) vi: Handle,
    pub(super) attributes: ViAttributes,
    /// Until when the client may confirm.
    pub(super) deadline: Deadline,
}

/// What the settings of both ends allow a connection.
#[derive(Clone, Copy)]
pub(super) struct Allowance {
    /// Those that suit the handshake's socket. There is at least one.
    pub(super) transports: Transports,
    pub(super) encrypts: bool,
    /// Whether both ends would use the network, if the handshake is local and its transport fails.
    pub(super) may_use_network: bool,
}

/// What to tell the client, and the error if the failure is our own.
pub(super) type AcceptFailure = (Refusal, Option<Error>);

const HANG_UP: AcceptFailure = (Refusal::Retry, None);

pub(super) struct Accepting {
    id: Id,
    pub(super) taker: Taker,
    /// A transport is taken out of it when it has failed.
    allowance: Allowance,
    began: Instant,
    trial: Option<Trial>,
}

/// The transport that is being tried.
struct Trial {
    kind: &'static TransportKind,
    negotiation: Box<dyn Negotiation>,
    /// The accept and its fd, until they are sent. The user may have too many fds in flight for that.
    unsent: Option<(Packet, Option<Fd>)>,
    /// For the fd that a local transport makes, until that has been passed.
    permit: Option<Permit>,
}

impl Accepting {
    pub(super) fn new(id: Id, taker: Taker, allowance: Allowance, now: Instant) -> Self {
        Self { id, taker, allowance, began: now, trial: None }
    }

    /// After the client's confirmation: the transport, and its negotiation.
    pub(super) fn into_agreed(self) -> Option<(Terms, Box<dyn Negotiation>)> {
        let terms = self.terms(self.trial.as_ref()?.kind);
        Some((terms, self.trial?.negotiation))
    }

    fn terms(&self, kind: &TransportKind) -> Terms {
        let (attributes, encrypts) = (self.taker.attributes, self.allowance.encrypts);
        Terms { transport: kind.transport, attributes, pid: std::process::id(), encrypts }
    }

    pub(super) fn is_overdue(&self, now: Instant) -> bool {
        self.taker.deadline.is_some_and(|deadline| now >= deadline)
    }

    /// Goes as far as it can. `answer` is the client's, if that has just come.
    pub(super) fn advance(
        &mut self,
        cx: &mut ConnectContext,
        socket: &HandshakeSocket,
        handshake: &mut ServerHandshake,
        answer: Option<&[u8]>,
    ) -> Result<(), AcceptFailure> {
        cx.timers.set(self.id, self.taker.deadline);
        let Some(mut trial) = self.trial.take() else {
            return self.try_next_transport(cx, socket, handshake);
        };
        if handshake.is_our_turn() {
            match trial.negotiation.step(answer, cx.now) {
                Next::Send(offer) => {
                    debug!(transport = %trial.kind.transport, "offered");
                    let offer = handshake.offer(trial.kind.transport, &offer);
                    socket.write(&offer).or(Err(HANG_UP))?;
                }
                Next::Wait(until) => cx.timers.set(self.id, until),
                Next::Ready(fd) => {
                    trial.unsent = Some((handshake.accept(self.terms(trial.kind)), fd));
                }
                Next::Failed(why) => {
                    self.pass_over(cx, trial.kind, &io::Error::other(why))?;
                    return self.try_next_transport(cx, socket, handshake);
                }
            }
        }
        if let Some((accept, fd)) = &trial.unsent {
            let written = match fd {
                Some(fd) => socket.write_with(accept, fd),
                None => socket.write(accept),
            };
            match written {
                Ok(()) => (trial.unsent, trial.permit) = (None, None),
                // Back off: thousands of accepts may be waiting, and their readers need the processor.
                Err(error) if is_congestion(&error) => {
                    cx.timers.set(self.id, cx.now + POLL + (cx.now - self.began).min(HOLD));
                }
                Err(_) => return Err(HANG_UP),
            }
        }
        self.trial = Some(trial);
        Ok(())
    }

    fn preferred(&self) -> Option<&'static TransportKind> {
        TRANSPORTS.iter().copied().find(|kind| self.allowance.transports.has(kind.transport))
    }

    fn try_next_transport(
        &mut self,
        cx: &mut ConnectContext,
        socket: &HandshakeSocket,
        handshake: &mut ServerHandshake,
    ) -> Result<(), AcceptFailure> {
        let kind = self.preferred().ok_or(HANG_UP)?;
        let has_fallback = self.allowance.transports != kind.transport.into();
        let attempt = socket.attempt(self.id, has_fallback);
        let setup = cx.transports.setup(kind.transport).ok_or(HANG_UP)?;
        // Only a Unix socket can pass an fd, which must then fit the budget.
        let started = if socket.family == Family::Unix {
            match cx.fds.open(Purpose::PassedFd, self.id, cx.now, || setup.offer(attempt)) {
                Ok(Some((negotiation, permit))) => Ok((negotiation, Some(permit))),
                Ok(None) => return Ok(()),
                Err(error) => Err(error),
            }
        } else {
            setup.offer(attempt).map(|negotiation| (negotiation, None))
        };
        match started {
            Ok((negotiation, permit)) => {
                self.trial = Some(Trial { kind, negotiation, unsent: None, permit });
            }
            Err(error) => self.pass_over(cx, kind, &error)?,
        }
        self.advance(cx, socket, handshake, None)
    }

    /// Gives a transport up. Fails if it was the last.
    fn pass_over(
        &mut self,
        cx: &ConnectContext,
        kind: &TransportKind,
        error: &io::Error,
    ) -> Result<(), AcceptFailure> {
        self.allowance.transports.remove(kind.transport.into());
        if let Some(next) = self.preferred() {
            warn_once!("{} is used in place of {}, as {error}", next.title, kind.title);
            return Ok(());
        }
        if kind.medium != Medium::Host {
            let text = format!("VIPL_TRANSPORTS demands {}, but {error}", kind.transport);
            return Err((
                Refusal::NoPath,
                Some(Error::new(ErrorKind::NotReachable, text).logged()),
            ));
        }
        let failure = || Some(Error::system(&format!("set up {}", kind.title), error));
        if !self.allowance.may_use_network || !cx.transports.gives_way_to_network(kind, error) {
            return Err((Refusal::NoResources, failure()));
        }
        match self.taker.mode {
            Mode::Client => Err((Refusal::UseNetwork, failure())),
            // The attempt carries on when its peer comes back by the network.
            Mode::Peer | Mode::Resume { .. } => Err((Refusal::UseNetwork, None)),
        }
    }
}
