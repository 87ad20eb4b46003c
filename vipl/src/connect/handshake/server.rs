//! The acceptor's side of the handshake.

use std::io;
use std::time::Duration;

use super::message::{Accept, Attributes, Foreign, Packet, Refusal, Request, SocketName, kind};
use super::noise::NoiseHandshake;
use super::{Progress, Terms};
use crate::connect::key::Key;
use crate::connect::names::address::Address;
use crate::transport::cipher::Ciphers;
use crate::transport::setup::Role;
use crate::via::attributes::{Transport, Transports, ViAttributes};
use crate::via::encrypt::Encrypt;

/// A request from a client that is our user, or has our key.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct AuthenticatedRequest {
    pub(crate) from: Address,
    pub(crate) pid: u32,
    pub(crate) attributes: ViAttributes,
    pub(crate) transports: Transports,
    pub(crate) hold: Duration,
    pub(crate) tiebreaker: u64,
    pub(crate) resume_token: [u8; 16],
    pub(crate) encrypt: Encrypt,
    /// See [`Request::same_host_socket`].
    pub(crate) same_host_socket: SocketName,
}

/// What the server's driver is to do.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum ServerEvent {
    Requested(AuthenticatedRequest),
    Answered(Vec<u8>),
    Confirmed,
    Foreign(Foreign),
}

/// Why a preamble gets no challenge.
#[derive(Debug)]
pub(crate) enum Unproven {
    WrongKey,
    /// We could not make our own Noise message.
    Failed(io::Error),
}

pub(crate) struct ServerHandshake {
    stage: ServerStage,
    /// On TCP.
    ciphers: Option<Ciphers>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum ServerStage {
    AwaitingRequest,
    Requested(Progress),
    Over,
}

impl ServerHandshake {
    /// For a client on this host, which has been greeted.
    pub(crate) fn local() -> Self {
        Self { stage: ServerStage::AwaitingRequest, ciphers: None }
    }

    /// For a client that has sent its preamble. Also gives the challenge to send it. A preamble can
    /// be replayed, so only the request that follows shows that the client has the key.
    pub(crate) fn remote(key: &Key, preamble: &Packet) -> Result<(Self, Packet), Unproven> {
        let (prologue, message) = preamble.split_noise();
        let mut noise = NoiseHandshake::new(Role::Acceptor, key, prologue);
        if !noise.read(message) {
            return Err(Unproven::WrongKey);
        }
        let reply = noise.write().map_err(Unproven::Failed)?;
        let server =
            Self { stage: ServerStage::AwaitingRequest, ciphers: Some(noise.into_ciphers()) };
        Ok((server, Packet::bare(kind::CHALLENGE).with_noise(&reply)))
    }

    pub(crate) fn receive(&mut self, packet: &Packet) -> ServerEvent {
        // Unless a step sets another stage, the handshake is over.
        let stage = std::mem::replace(&mut self.stage, ServerStage::Over);
        match packet.opened(&mut self.ciphers) {
            Ok(packet) => self.step(stage, &packet).unwrap_or(ServerEvent::Foreign(Foreign::Junk)),
            Err(foreign) => ServerEvent::Foreign(foreign),
        }
    }

    /// `None` for a packet that is malformed or out of turn.
    fn step(&mut self, stage: ServerStage, packet: &Packet) -> Option<ServerEvent> {
        match (stage, packet.kind) {
            (ServerStage::AwaitingRequest, kind::REQUEST) => {
                let request: Request = packet.body();
                let request = AuthenticatedRequest {
                    from: request.from.decode()?,
                    pid: request.pid.get(),
                    attributes: request.attributes.decode()?,
                    transports: Transports::from_bits_retain(request.transports),
                    hold: Duration::from_millis(request.hold_ms.get().into()),
                    tiebreaker: request.tiebreaker.get(),
                    resume_token: request.resume_token,
                    encrypt: request.encrypt()?,
                    same_host_socket: request.same_host_socket,
                };
                self.stage = ServerStage::Requested(Progress::Held);
                Some(ServerEvent::Requested(request))
            }
            (ServerStage::Requested(Progress::Offered), kind::ANSWER) => {
                let answer = packet.opaque()?.into();
                self.stage = ServerStage::Requested(Progress::Taken);
                Some(ServerEvent::Answered(answer))
            }
            (ServerStage::Requested(Progress::Accepted), kind::CONFIRM) => {
                Some(ServerEvent::Confirmed)
            }
            _ => None,
        }
    }

    /// Asks the client for patience, while earlier requests are served.
    pub(crate) fn queue(&mut self) -> Packet {
        self.say(Progress::Held, Packet::bare(kind::QUEUED))
    }

    pub(crate) fn take(&mut self) -> Packet {
        self.say(Progress::Taken, Packet::bare(kind::TAKEN))
    }

    pub(crate) fn offer(&mut self, transport: Transport, bytes: &[u8]) -> Packet {
        self.say(Progress::Offered, Packet::with_opaque(kind::OFFER, transport as u8, bytes))
    }

    pub(crate) fn accept(&mut self, terms: Terms) -> Packet {
        let attributes = Attributes::new(&terms.attributes);
        let body = Accept { attributes, encrypts: terms.encrypts.into(), pid: terms.pid.into() };
        self.say(Progress::Accepted, Packet::new(kind::ACCEPT, terms.transport as u8, &body))
    }

    /// The packet that refuses the request, with our attributes if they are the reason. `None` if
    /// only a hang-up is in order.
    pub(crate) fn refuse(
        &mut self,
        refusal: Refusal,
        ours: Option<&ViAttributes>,
    ) -> Option<Packet> {
        match std::mem::replace(&mut self.stage, ServerStage::Over) {
            // After an accept the client reads no more packets.
            ServerStage::Requested(Progress::Accepted) | ServerStage::Over => return None,
            // Nothing is sealed for a client that may be a replay.
            ServerStage::AwaitingRequest if self.ciphers.is_some() => return None,
            ServerStage::AwaitingRequest | ServerStage::Requested(_) => {}
        }
        let packet = match ours {
            Some(ours) => Packet::new(kind::REFUSAL, refusal as u8, &Attributes::new(ours)),
            None => refusal.packet(),
        };
        Some(packet.sealed(&mut self.ciphers))
    }

    /// Whether an offer or the accept is due.
    pub(crate) fn is_our_turn(&self) -> bool {
        self.stage == ServerStage::Requested(Progress::Taken)
    }

    /// Whether the client may already count itself connected.
    pub(crate) fn has_accepted(&self) -> bool {
        self.stage == ServerStage::Requested(Progress::Accepted)
    }

    /// After the confirmation: the ciphers, which carry on from there.
    pub(crate) fn into_ciphers(self) -> Option<Ciphers> {
        self.ciphers
    }

    fn say(&mut self, progress: Progress, packet: Packet) -> Packet {
        self.stage = ServerStage::Requested(progress);
        packet.sealed(&mut self.ciphers)
    }
}
