//! An accept that is under way: it picks the transport, prepares it, and tells the client.

use std::time::Instant;

use tracing::debug;

use super::context::Context;
use super::descriptors::{NotOpened, Permit, Purpose};
use super::handshake::{AuthenticatedRequest, ServerHandshake};
use super::id::Id;
use super::message::{Packet, Refusal};
use super::request::Mode;
use super::socket::{Family, HandshakeSocket, PendingPipe};
use super::tuning::{HOLD, POLL};
use crate::os::fork::Fd;
use crate::os::park::{Deadline, earliest};
use crate::os::socket::is_congestion;
use crate::transport::shm::{Rings, Side};
use crate::transport::verbs::Candidate;
use crate::transport::{Probed, VerbsAddress, VerbsAttempt};
use crate::via::attributes::{Transport, Transports, ViAttributes};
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

/// On failure: what to tell the client, and the error if the failure is our own.
pub(super) type Answered = Result<(), (Refusal, Option<Error>)>;

const HANG_UP: (Refusal, Option<Error>) = (Refusal::Retry, None);

pub(super) struct Answer {
    id: Id,
    taker: Taker,
    /// Those that both ends allow.
    transports: Transports,
    began: Instant,
    stage: Stage,
}

enum Stage {
    Unprepared,
    /// The system has too many descriptors in flight to take the memory file.
    Unsent {
        rings: Rings,
        file: Fd,
        accept: Box<Packet>,
        permit: Permit,
    },
    Proposed(Box<Candidate>),
    /// Packets are on their way over verbs, to show that the path works.
    Probing(Box<Candidate>),
    Accepted(PendingPipe),
}

impl Answer {
    pub(super) fn new(id: Id, taker: Taker, request: &AuthenticatedRequest, cx: &Context) -> Self {
        Self { id, taker, transports: request.transports, began: cx.now, stage: Stage::Unprepared }
    }

    pub(super) fn taker(&self) -> &Taker {
        &self.taker
    }

    /// `None` unless the accept has been sent.
    pub(super) fn into_parts(self) -> Option<(Taker, PendingPipe)> {
        if let Stage::Accepted(pipe) = self.stage { Some((self.taker, pipe)) } else { None }
    }

    pub(super) fn advance(
        &mut self,
        cx: &mut Context,
        socket: &HandshakeSocket,
        handshake: &mut ServerHandshake,
    ) -> Answered {
        if self.taker.deadline.is_some_and(|deadline| cx.now >= deadline) {
            return Err(HANG_UP);
        }
        self.start(cx, socket, handshake)
    }

    /// Goes as far as it can without the client.
    pub(super) fn start(
        &mut self,
        cx: &mut Context,
        socket: &HandshakeSocket,
        handshake: &mut ServerHandshake,
    ) -> Answered {
        cx.timers.set(self.id, self.taker.deadline);
        self.stage = match std::mem::replace(&mut self.stage, Stage::Unprepared) {
            Stage::Unprepared if socket.family() == Family::Tcp => {
                self.propose(cx, socket, handshake)?
            }
            Stage::Unprepared => match cx.open(Purpose::MemoryFile, self.id, Rings::create) {
                Ok(((rings, file), permit)) => {
                    let accept =
                        handshake.accept(Transport::Shm, &self.taker.attributes, cx.extension);
                    self.stage = Stage::Unsent { rings, file, accept: Box::new(accept), permit };
                    return self.start(cx, socket, handshake);
                }
                Err(NotOpened::Wait) => Stage::Unprepared,
                Err(NotOpened::Failed(error)) => {
                    let refusal =
                        match self.transports.has_network() && cx.gives_way_to_network(&error) {
                            true => Refusal::UseNetwork,
                            false => Refusal::NoResources,
                        };
                    // A peer request carries on when its peer comes back by the network.
                    let is_final =
                        refusal == Refusal::NoResources || matches!(self.taker.mode, Mode::Client);
                    return Err((
                        refusal,
                        is_final.then(|| Error::system("make shared memory", &error)),
                    ));
                }
            },
            Stage::Unsent { rings, file, accept, permit } => {
                match socket.write_with(&accept, &file) {
                    Ok(()) => Stage::Accepted(PendingPipe::Shm(rings, Side::Acceptor)),
                    Err(error) if is_congestion(&error) => {
                        // Thousands may be waiting, and the readers need the processor.
                        cx.timers.set(self.id, cx.now + POLL + (cx.now - self.began).min(HOLD));
                        Stage::Unsent { rings, file, accept, permit }
                    }
                    Err(_) => return Err(HANG_UP),
                }
            }
            Stage::Probing(mut candidate) => match candidate.probe(cx.now) {
                Probed::Pending(until) => {
                    cx.timers.set(self.id, earliest(until, self.taker.deadline));
                    Stage::Probing(candidate)
                }
                Probed::Works => {
                    self.accept(cx, socket, handshake, PendingPipe::Verbs(candidate))?
                }
                Probed::Fails(why) => {
                    let next = cx.verbs.propose_again(*candidate, why, cx.now);
                    self.send_proposal(cx, socket, handshake, next)?
                }
            },
            waiting @ (Stage::Proposed(_) | Stage::Accepted(_)) => waiting,
        };
        Ok(())
    }

    fn propose(
        &self,
        cx: &mut Context,
        socket: &HandshakeSocket,
        handshake: &mut ServerHandshake,
    ) -> Next {
        let ends = socket.raw().local_ip().zip(socket.raw().peer_address().map(|peer| peer.ip()));
        let Some((local, remote)) = ends.filter(|_| self.transports.has(Transport::Verbs)) else {
            return self.accept(cx, socket, handshake, PendingPipe::Tcp);
        };
        let attempt = VerbsAttempt {
            local,
            remote,
            token: self.id,
            allows_tcp: self.transports.has(Transport::Tcp),
        };
        let first = cx.verbs.propose(attempt, cx.now);
        self.send_proposal(cx, socket, handshake, first)
    }

    fn send_proposal(
        &self,
        cx: &Context,
        socket: &HandshakeSocket,
        handshake: &mut ServerHandshake,
        proposal: Result<Candidate, String>,
    ) -> Next {
        match proposal {
            Ok(candidate) => {
                debug!("proposing verbs");
                socket.write(&handshake.propose(&candidate.address())).or(Err(HANG_UP))?;
                Ok(Stage::Proposed(candidate.into()))
            }
            Err(why) => self.fall_back(cx, socket, handshake, &why),
        }
    }

    pub(super) fn on_counter(
        &mut self,
        cx: &mut Context,
        socket: &HandshakeSocket,
        handshake: &mut ServerHandshake,
        address: Option<VerbsAddress>,
    ) -> Answered {
        let Stage::Proposed(mut candidate) = std::mem::replace(&mut self.stage, Stage::Unprepared)
        else {
            return Err(HANG_UP);
        };
        let address = address.ok_or_else(|| "the peer cannot use it; see its log".to_owned());
        self.stage = match address.and_then(|address| candidate.on_counter(&address, cx.now)) {
            Ok(()) => Stage::Probing(candidate),
            Err(why) => {
                let next = cx.verbs.propose_again(*candidate, why, cx.now);
                self.send_proposal(cx, socket, handshake, next)?
            }
        };
        self.start(cx, socket, handshake)
    }

    fn fall_back(
        &self,
        cx: &Context,
        socket: &HandshakeSocket,
        handshake: &mut ServerHandshake,
        why: &str,
    ) -> Next {
        if !self.transports.has(Transport::Tcp) {
            let text = format!("VIPL_TRANSPORTS demands verbs, but {why}");
            return Err((
                Refusal::NoVerbs,
                Some(Error::new(ErrorKind::NotReachable, text).logged()),
            ));
        }
        warn_once!("TCP is used in place of verbs, as {why}");
        self.accept(cx, socket, handshake, PendingPipe::Tcp)
    }

    fn accept(
        &self,
        cx: &Context,
        socket: &HandshakeSocket,
        handshake: &mut ServerHandshake,
        pipe: PendingPipe,
    ) -> Next {
        let packet = handshake.accept(pipe.transport(), &self.taker.attributes, cx.extension);
        socket.write(&packet).or(Err(HANG_UP))?;
        Ok(Stage::Accepted(pipe))
    }
}

type Next = Result<Stage, (Refusal, Option<Error>)>;
