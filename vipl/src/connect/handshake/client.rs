//! The requester's side of the handshake.

use std::io;

use super::message::{Accept, Attributes, Foreign, Packet, Preamble, Refusal, Request, kind};
use super::noise::NoiseHandshake;
use super::{Progress, Terms};
use crate::connect::key::Key;
use crate::transport::cipher::Ciphers;
use crate::transport::setup::{Medium, Role, TransportKind};
use crate::via::attributes::{Transport, Transports, ViAttributes};

/// What the client's driver is to do.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum ClientEvent {
    Send(Box<Packet>),
    /// The waiter is serving requests that came earlier.
    Queued,
    Taken,
    /// Reply with `answer`.
    Offered(Transport, Vec<u8>),
    /// Reply with `confirm`, or hang up.
    Accepted(Terms),
    Refused(Refusal, Option<ViAttributes>),
    Foreign(Foreign),
}

pub(crate) struct ClientHandshake {
    request: Request,
    stage: ClientStage,
    /// On TCP, from the challenge on.
    ciphers: Option<Ciphers>,
}

enum ClientStage {
    AwaitingLocalGreeting,
    /// With the preamble to send.
    AwaitingGreeting(NoiseHandshake, Box<Packet>),
    AwaitingChallenge(NoiseHandshake),
    Requested(Progress),
    Over,
}

impl ClientHandshake {
    pub(crate) fn local(request: Request) -> Self {
        Self { request, stage: ClientStage::AwaitingLocalGreeting, ciphers: None }
    }

    /// Fails if the system gives no random bytes.
    pub(crate) fn remote(request: Request, key: &Key, preamble: &Preamble) -> io::Result<Self> {
        let preamble = Packet::new(kind::PREAMBLE, 0, preamble);
        let mut noise = NoiseHandshake::new(Role::Requester, key, preamble.split_noise().0);
        let preamble = Box::new(preamble.with_noise(&noise.write()?));
        Ok(Self { request, stage: ClientStage::AwaitingGreeting(noise, preamble), ciphers: None })
    }

    /// Whether the server may be acting on our request.
    pub(crate) fn has_requested(&self) -> bool {
        matches!(self.stage, ClientStage::Requested(_))
    }

    /// Whether a waiter has the request.
    pub(crate) fn is_taken(&self) -> bool {
        matches!(self.stage, ClientStage::Requested(progress) if progress != Progress::Held)
    }

    pub(crate) fn owes_answer(&self) -> bool {
        matches!(self.stage, ClientStage::Requested(Progress::Offered))
    }

    /// When two peers each ask the other: whether to take the other's request, and give up this one.
    pub(crate) fn yields_to(&self, tiebreaker: u64) -> bool {
        !self.has_requested() || tiebreaker > self.request.tiebreaker.get()
    }

    pub(crate) fn receive(&mut self, packet: &Packet) -> ClientEvent {
        // Unless a step sets another stage, the handshake is over.
        let stage = std::mem::replace(&mut self.stage, ClientStage::Over);
        match packet.opened(&mut self.ciphers) {
            Ok(packet) => self.step(stage, &packet).unwrap_or(ClientEvent::Foreign(Foreign::Junk)),
            Err(foreign) => ClientEvent::Foreign(foreign),
        }
    }

    /// `None` for a packet that is malformed or out of turn.
    fn step(&mut self, stage: ClientStage, packet: &Packet) -> Option<ClientEvent> {
        Some(match (stage, packet.kind) {
            // Before the challenge anybody could send this, but it does no more than a forged reset.
            (_, kind::REFUSAL) => {
                let attributes = packet.body::<Attributes>().decode();
                ClientEvent::Refused(Refusal::from_code(packet.code)?, attributes)
            }
            (ClientStage::AwaitingLocalGreeting, kind::GREETING) => self.send_request(),
            (ClientStage::AwaitingGreeting(noise, preamble), kind::GREETING) => {
                self.stage = ClientStage::AwaitingChallenge(noise);
                ClientEvent::Send(preamble)
            }
            (ClientStage::AwaitingChallenge(mut noise), kind::CHALLENGE) => {
                let message = packet.split_noise().1;
                if *packet != Packet::bare(kind::CHALLENGE).with_noise(message)
                    || !noise.read(message)
                {
                    return Some(ClientEvent::Refused(Refusal::WrongKey, None));
                }
                self.ciphers = Some(noise.into_ciphers());
                self.send_request()
            }
            (ClientStage::Requested(progress), _) => {
                let (progress, event) = self.on_reply(progress, packet)?;
                self.stage = ClientStage::Requested(progress);
                event
            }
            _ => return None,
        })
    }

    fn on_reply(&self, progress: Progress, packet: &Packet) -> Option<(Progress, ClientEvent)> {
        match (progress, packet.kind) {
            (Progress::Held, kind::QUEUED) => Some((Progress::Held, ClientEvent::Queued)),
            (Progress::Held, kind::TAKEN) => Some((Progress::Taken, ClientEvent::Taken)),
            (Progress::Taken, kind::OFFER) => {
                let transport = self.allowed_transport(packet.code)?;
                Some((Progress::Offered, ClientEvent::Offered(transport, packet.opaque()?.into())))
            }
            (Progress::Taken, kind::ACCEPT) => {
                let accept: Accept = packet.body();
                let terms = Terms {
                    transport: self.allowed_transport(packet.code)?,
                    attributes: accept.attributes.decode()?,
                    pid: accept.pid.get(),
                    encrypts: accept.encrypts != 0,
                };
                self.request.attributes.decode()?.matches(&terms.attributes).ok()?;
                let must_encrypt = self.ciphers.is_some()
                    && self.request.encrypt()?.encrypts_tcp(self.request.leaves_host());
                if must_encrypt && !terms.encrypts {
                    return None;
                }
                Some((Progress::Accepted, ClientEvent::Accepted(terms)))
            }
            _ => None,
        }
    }

    /// The transport with that code, if our request allows it on this kind of socket.
    fn allowed_transport(&self, code: u8) -> Option<Transport> {
        let transport = Transport::ALL.into_iter().find(|&transport| transport as u8 == code)?;
        let is_remote = self.ciphers.is_some();
        let fits = match TransportKind::of(transport).ok()?.medium {
            Medium::Host => !is_remote,
            Medium::Socket => is_remote,
            Medium::Fabric => {
                is_remote && self.request.encrypt()?.allows_fabric(self.request.leaves_host())
            }
        };
        if fits && Transports::from_bits_retain(self.request.transports).has(transport) {
            Some(transport)
        } else {
            None
        }
    }

    fn send_request(&mut self) -> ClientEvent {
        self.stage = ClientStage::Requested(Progress::Held);
        let request = Packet::new(kind::REQUEST, 0, &self.request);
        ClientEvent::Send(Box::new(request.sealed(&mut self.ciphers)))
    }

    /// Replies to an offer. No bytes decline it.
    pub(crate) fn answer(&mut self, bytes: &[u8]) -> Packet {
        self.stage = ClientStage::Requested(Progress::Taken);
        Packet::with_opaque(kind::ANSWER, 0, bytes).sealed(&mut self.ciphers)
    }

    /// Replies to an accept. Also gives the ciphers, which carry on from there.
    pub(crate) fn confirm(&mut self) -> (Packet, Option<Ciphers>) {
        self.stage = ClientStage::Over;
        (Packet::bare(kind::CONFIRM).sealed(&mut self.ciphers), self.ciphers.take())
    }
}
