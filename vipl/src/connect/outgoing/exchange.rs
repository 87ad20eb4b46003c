//! One run of the client's handshake, on one socket. An attempt may need several.

use std::io;
use std::time::{Duration, Instant};

use tracing::debug;

use super::obstacle::Obstacle;
use crate::connect::context::Context;
use crate::connect::handshake::{ClientEvent, ClientHandshake};
use crate::connect::id::Id;
use crate::connect::message::{Extension, Foreign, Packet, Refusal};
use crate::connect::request::{ConnectParams, Connection, Peer, Session};
use crate::connect::socket::{Family, HandshakeSocket, PendingPipe};
use crate::connect::tuning::HOLD;
use crate::os::socket::is_out_of_descriptors;
use crate::transport::VerbsAttempt;
use crate::transport::shm::{Rings, Side};
use crate::transport::verbs::Candidate;
use crate::via::attributes::{Transport, ViAttributes};
use crate::via::error::{Error, warn_once};

/// A live waiter answers within its hold, and this much more.
const REPLY: Duration = HOLD.saturating_add(Duration::from_millis(500));

pub(super) struct Exchange {
    /// The attempt's.
    id: Id,
    socket: HandshakeSocket,
    handshake: ClientHandshake,
    candidate: Option<Candidate>,
    last_heard: Instant,
    is_queued: bool,
}

pub(super) enum Step {
    Pending,
    /// The waiter is known to exist, and the request is ready. Answer with `send`.
    Request(Box<Packet>),
    /// The waiter is alive, and busy with earlier requests.
    Queued,
    /// Answer with `confirm`.
    Accepted(Box<Acceptance>),
    Ended(End),
}

pub(super) struct Acceptance {
    pipe: PendingPipe,
    attributes: ViAttributes,
    extension: Extension,
}

#[derive(Debug)]
pub(super) enum End {
    HungUp,
    /// Shared memory will not do for these two ends.
    UseNetwork,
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
        Self { id, socket, handshake, candidate: None, last_heard: now, is_queued: false }
    }

    pub(super) fn handshake(&self) -> &ClientHandshake {
        &self.handshake
    }

    pub(super) fn family(&self) -> Family {
        self.socket.family()
    }

    pub(super) fn release_permit(&mut self) {
        self.socket.release_permit();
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

    pub(super) fn read(&mut self, cx: &mut Context, params: &ConnectParams) -> Step {
        if let Some(candidate) = &mut self.candidate {
            candidate.probe(cx.now);
        }
        match self.socket.read() {
            Ok(None) => Step::Pending,
            Ok(Some(packet)) => self.on_packet(cx, params, &packet),
            Err(_) => Step::Ended(End::HungUp),
        }
    }

    pub(super) fn on_packet(
        &mut self,
        cx: &mut Context,
        params: &ConnectParams,
        packet: &Packet,
    ) -> Step {
        self.last_heard = cx.now;
        match self.handshake.receive(packet) {
            ClientEvent::Send(request) if self.handshake.has_requested() => Step::Request(request),
            ClientEvent::Send(preamble) => self.send(&preamble),
            ClientEvent::Queued => {
                self.is_queued = true;
                Step::Queued
            }
            ClientEvent::Taken => {
                debug!("a waiter has the request");
                Step::Pending
            }
            ClientEvent::Proposal(address) => {
                debug!("verbs is proposed");
                self.pass_over_candidate(cx);
                let attempt = VerbsAttempt {
                    local: self.socket.raw().local_ip().unwrap_or(cx.config.host.ip()),
                    remote: params.remote.host.ip(),
                    token: self.id,
                    allows_tcp: cx.config.settings.transports.has(Transport::Tcp),
                };
                let countered = cx.verbs.counter(attempt, &address, cx.now);
                self.candidate =
                    countered.inspect_err(|why| warn_once!("verbs cannot be used, as {why}")).ok();
                let counter =
                    self.handshake.counter(self.candidate.as_ref().map(Candidate::address));
                self.send(&counter)
            }
            ClientEvent::Accepted(transport, attributes, extension) => match self
                .pipe(cx, transport)
            {
                Ok(pipe) => Step::Accepted(Box::new(Acceptance { pipe, attributes, extension })),
                Err(end) => Step::Ended(end),
            },
            ClientEvent::Refused(Refusal::UseNetwork, _) => Step::Ended(End::UseNetwork),
            ClientEvent::Refused(refusal, theirs) => Step::Ended(End::Refused(refusal, theirs)),
            ClientEvent::Foreign(foreign) => Step::Ended(End::Foreign(foreign)),
        }
    }

    pub(super) fn send(&mut self, packet: &Packet) -> Step {
        self.socket.write(packet).map_or(Step::Ended(End::HungUp), |()| Step::Pending)
    }

    fn pass_over_candidate(&mut self, cx: &mut Context) {
        if let Some(candidate) = self.candidate.take() {
            cx.verbs.on_passed_over(candidate, cx.now);
        }
    }

    fn pipe(&mut self, cx: &mut Context, transport: Transport) -> Result<PendingPipe, End> {
        let no_rings = |error: io::Error| {
            if is_out_of_descriptors(&error) && cx.descriptors.may_recover(cx.now) {
                End::HungUp
            } else if cx.gives_way_to_network(&error) {
                End::UseNetwork
            } else {
                End::Failed(Error::system("map shared memory", &error))
            }
        };
        match transport {
            Transport::Shm => {
                let rings = self.socket.take_enclosed().and_then(|file| Rings::open(&file));
                rings.map(|rings| PendingPipe::Shm(rings, Side::Requester)).map_err(no_rings)
            }
            Transport::Tcp => {
                if self.candidate.is_some() {
                    warn_once!(
                        "TCP is used in place of verbs, as the path did not pass its probe; the peer's log says why"
                    );
                }
                self.pass_over_candidate(cx);
                Ok(PendingPipe::Tcp)
            }
            Transport::Verbs => {
                self.candidate.take().map(|it| PendingPipe::Verbs(it.into())).ok_or(End::HungUp)
            }
        }
    }

    /// `None` if we were so slow that the other end has stopped waiting for us.
    pub(super) fn confirm(
        mut self,
        cx: &mut Context,
        params: &ConnectParams,
        Acceptance { pipe, attributes, extension }: Acceptance,
        resume_token: [u8; 16],
    ) -> Option<Connection> {
        if self.socket.raw().has_hung_up() || self.socket.write(&self.handshake.confirm()).is_err()
        {
            return None;
        }
        let peer = Peer {
            address: params.remote.clone(),
            route: params.remote.host,
            attributes,
            session: Session { token: resume_token, was_client: true },
        };
        let has_rails = cx.extension.both_have_rails(&extension);
        let transport = pipe.transport();
        cx.check_rails(transport);
        let pipe = self.socket.into_pipe(pipe, params.vi.0, &cx.verbs, has_rails);
        Some(Connection { pipe, transport, peer })
    }
}
