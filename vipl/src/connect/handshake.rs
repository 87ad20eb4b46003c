//! The handshake, as two state machines without I/O or clocks. See docs/protocol.md.
//!
//! The client is connected once it confirms an accept, and the server once it has the confirmation.
//! Either may give up before that just by hanging up, so neither is left connected alone.

use std::time::Duration;

use hmac::{Hmac, Mac};
use sha2::Sha256;
use zerocopy::IntoBytes;

use super::address::Address;
use super::key::Key;
use super::message::{
    Accept, Attributes, Extension, Foreign, Nonce, Packet, Preamble, Refusal, Request, kind,
};
use crate::transport::VerbsAddress;
use crate::via::attributes::{Transport, Transports, ViAttributes};

/// Signs and checks packets. A MAC covers both nonces, the preamble, who sent the packet and its
/// place in the exchange, so it is of no use in a replay or a reflection. On one host the kernel
/// vouches for the peer, and nothing is signed.
#[derive(Default)]
struct Authenticator {
    base: Option<Hmac<Sha256>>,
    sent: u8,
    received: u8,
}

const FROM_CLIENT: u8 = b'>';
const FROM_SERVER: u8 = b'<';

impl Authenticator {
    fn new(key: &Key, preamble: &Packet, challenge: &Packet) -> Self {
        let base = key.mac().chain_update(preamble.as_bytes()).chain_update(challenge.as_bytes());
        Self { base: Some(base), ..Self::default() }
    }

    fn is_local(&self) -> bool {
        self.base.is_none()
    }

    fn mac(&self, from: u8, number: u8, packet: &Packet) -> Option<Hmac<Sha256>> {
        Some(self.base.clone()?.chain_update([from, number]).chain_update(packet.signed_part()))
    }

    fn sign(&mut self, from: u8, mut packet: Packet) -> Packet {
        self.sent = self.sent.saturating_add(1);
        if let Some(mac) = self.mac(from, self.sent, &packet) {
            packet.mac = mac.finalize().into_bytes().into();
        }
        packet
    }

    fn verify(&mut self, from: u8, packet: &Packet) -> bool {
        self.received = self.received.saturating_add(1);
        self.mac(from, self.received, packet)
            .is_none_or(|mac| mac.verify_slice(&packet.mac).is_ok())
    }
}

/// What the client's driver is to do.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum ClientEvent {
    Send(Box<Packet>),
    /// The waiter is serving requests that came earlier.
    Queued,
    Taken,
    /// Answer with `counter`.
    Proposal(VerbsAddress),
    /// Answer with `confirm`, or hang up.
    Accepted(Transport, ViAttributes, Extension),
    Refused(Refusal, Option<ViAttributes>),
    Foreign(Foreign),
}

pub(crate) struct ClientHandshake {
    request: Request,
    stage: ClientStage,
}

enum ClientStage {
    AwaitingLocalGreeting,
    AwaitingGreeting(Box<(Key, Packet)>),
    /// The preamble has been sent.
    AwaitingChallenge(Box<(Key, Packet)>),
    Requested(Authenticator, Progress),
    Over,
}

/// How far a request has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Progress {
    /// No waiter has it yet.
    Held,
    Taken,
    Proposed,
    Countered,
    Accepted,
}

impl ClientHandshake {
    pub(crate) fn local(request: Request) -> Self {
        Self { request, stage: ClientStage::AwaitingLocalGreeting }
    }

    pub(crate) fn remote(request: Request, key: Key, preamble: &Preamble) -> Self {
        let preamble = Packet::new(kind::PREAMBLE, 0, preamble);
        Self { request, stage: ClientStage::AwaitingGreeting(Box::new((key, preamble))) }
    }

    /// Whether the server may be acting on our request.
    pub(crate) fn has_requested(&self) -> bool {
        matches!(self.stage, ClientStage::Requested(..))
    }

    /// Whether a waiter has the request.
    pub(crate) fn is_taken(&self) -> bool {
        matches!(self.stage, ClientStage::Requested(_, progress) if progress != Progress::Held)
    }

    /// Two peers each ask the other. Whether to take the other's request, and give up this one.
    pub(crate) fn yields_to(&self, tiebreaker: u64) -> bool {
        !self.has_requested() || tiebreaker > self.request.tiebreaker.get()
    }

    pub(crate) fn receive(&mut self, packet: &Packet) -> ClientEvent {
        let stage = std::mem::replace(&mut self.stage, ClientStage::Over);
        self.step(stage, packet).unwrap_or(ClientEvent::Foreign(Foreign::Junk))
    }

    /// Unless it sets another stage, the handshake is over.
    fn step(&mut self, stage: ClientStage, packet: &Packet) -> Option<ClientEvent> {
        if let Err(foreign) = packet.check() {
            return Some(ClientEvent::Foreign(foreign));
        }
        Some(match (stage, packet.kind) {
            // A refusal cannot always be signed, and a forged one does no more than a forged reset.
            (_, kind::REFUSAL) => {
                let attributes = packet.body::<Attributes>().decode();
                ClientEvent::Refused(Refusal::from_code(packet.code)?, attributes)
            }
            (ClientStage::AwaitingLocalGreeting, kind::GREETING) => {
                self.send_request(Authenticator::default())
            }
            (ClientStage::AwaitingGreeting(secrets), kind::GREETING) => {
                let preamble = Box::new(secrets.1);
                self.stage = ClientStage::AwaitingChallenge(secrets);
                ClientEvent::Send(preamble)
            }
            (ClientStage::AwaitingChallenge(secrets), kind::CHALLENGE) => {
                self.send_request(Authenticator::new(&secrets.0, &secrets.1, packet))
            }
            // It may come any number of times, and only asks for patience, so it is not signed.
            (stage @ ClientStage::Requested(_, Progress::Held), kind::QUEUED) => {
                self.stage = stage;
                ClientEvent::Queued
            }
            (ClientStage::Requested(mut authenticator, progress), _) => {
                if !authenticator.verify(FROM_SERVER, packet) {
                    return Some(ClientEvent::Refused(Refusal::WrongKey, None));
                }
                let (progress, event) = self.answer(progress, authenticator.is_local(), packet)?;
                self.stage = ClientStage::Requested(authenticator, progress);
                event
            }
            _ => return None,
        })
    }

    fn answer(
        &self,
        progress: Progress,
        is_local: bool,
        packet: &Packet,
    ) -> Option<(Progress, ClientEvent)> {
        match (progress, packet.kind) {
            (Progress::Held, kind::TAKEN) => Some((Progress::Taken, ClientEvent::Taken)),
            (Progress::Taken | Progress::Countered, kind::PROPOSAL) if !is_local => {
                Some((Progress::Proposed, ClientEvent::Proposal(packet.body())))
            }
            (Progress::Taken | Progress::Countered, kind::ACCEPT) => {
                let transport = Transport::ALL.into_iter().find(|&it| it as u8 == packet.code)?;
                let fits = match transport {
                    Transport::Shm => is_local,
                    Transport::Tcp => !is_local,
                    Transport::Verbs => progress == Progress::Countered,
                };
                let Accept { attributes, extension } = packet.body();
                let attributes = attributes.decode()?;
                let agreed = self.request.attributes.decode()?.matches(&attributes).is_ok();
                let event = ClientEvent::Accepted(transport, attributes, extension);
                (fits && agreed && Transports(self.request.transports).has(transport))
                    .then_some((Progress::Accepted, event))
            }
            _ => None,
        }
    }

    fn send_request(&mut self, mut authenticator: Authenticator) -> ClientEvent {
        let packet = authenticator.sign(FROM_CLIENT, Packet::new(kind::REQUEST, 0, &self.request));
        self.stage = ClientStage::Requested(authenticator, Progress::Held);
        ClientEvent::Send(Box::new(packet))
    }

    pub(crate) fn counter(&mut self, address: Option<VerbsAddress>) -> Packet {
        self.say(Progress::Countered, Packet::new(kind::COUNTER, 0, &address.unwrap_or_default()))
    }

    pub(crate) fn confirm(&mut self) -> Packet {
        let packet = self.say(Progress::Accepted, Packet::bare(kind::CONFIRM));
        self.stage = ClientStage::Over;
        packet
    }

    fn say(&mut self, next: Progress, packet: Packet) -> Packet {
        let ClientStage::Requested(authenticator, progress) = &mut self.stage else {
            unreachable!("only a proposal or an accept is answered");
        };
        *progress = next;
        authenticator.sign(FROM_CLIENT, packet)
    }
}

/// A request from a client that is our user, or has our key.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct AuthenticatedRequest {
    pub(crate) from: Address,
    pub(crate) attributes: ViAttributes,
    pub(crate) transports: Transports,
    pub(crate) hold: Duration,
    pub(crate) tiebreaker: u64,
    pub(crate) resume_token: [u8; 16],
    pub(crate) extension: Extension,
}

/// What the server's driver is to do.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum ServerEvent {
    Requested(AuthenticatedRequest),
    Countered(Option<VerbsAddress>),
    Confirmed,
    WrongKey,
    Foreign(Foreign),
}

pub(crate) struct ServerHandshake {
    stage: ServerStage,
    authenticator: Authenticator,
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
        Self { stage: ServerStage::AwaitingRequest, authenticator: Authenticator::default() }
    }

    /// For a client that has sent its preamble. Also gives the challenge to send it.
    pub(crate) fn remote(key: &Key, preamble: &Packet, nonce: Nonce) -> (Self, Packet) {
        let challenge = Packet::new(kind::CHALLENGE, 0, &nonce);
        let authenticator = Authenticator::new(key, preamble, &challenge);
        (Self { stage: ServerStage::AwaitingRequest, authenticator }, challenge)
    }

    pub(crate) fn receive(&mut self, packet: &Packet) -> ServerEvent {
        let junk = (ServerStage::Over, ServerEvent::Foreign(Foreign::Junk));
        let (stage, event) = self.step(packet).unwrap_or(junk);
        self.stage = stage;
        event
    }

    fn step(&mut self, packet: &Packet) -> Option<(ServerStage, ServerEvent)> {
        use ServerStage::{AwaitingRequest, Over, Requested};
        if let Err(foreign) = packet.check() {
            return Some((Over, ServerEvent::Foreign(foreign)));
        }
        if !self.authenticator.verify(FROM_CLIENT, packet) {
            return Some((Over, ServerEvent::WrongKey));
        }
        Some(match (self.stage, packet.kind) {
            (AwaitingRequest, kind::REQUEST) => {
                let request: Request = packet.body();
                let request = AuthenticatedRequest {
                    from: request.from.decode()?,
                    attributes: request.attributes.decode()?,
                    transports: Transports(request.transports),
                    hold: Duration::from_millis(request.hold_ms.get().into()),
                    tiebreaker: request.tiebreaker.get(),
                    resume_token: request.resume_token,
                    extension: request.extension,
                };
                (Requested(Progress::Held), ServerEvent::Requested(request))
            }
            (Requested(Progress::Proposed), kind::COUNTER) => {
                let address = Some(packet.body()).filter(|it: &VerbsAddress| it.queue_pair != 0);
                (Requested(Progress::Countered), ServerEvent::Countered(address))
            }
            (Requested(Progress::Accepted), kind::CONFIRM) => (Over, ServerEvent::Confirmed),
            _ => return None,
        })
    }

    pub(crate) fn take(&mut self) -> Packet {
        self.say(Progress::Taken, Packet::bare(kind::TAKEN))
    }

    pub(crate) fn propose(&mut self, address: &VerbsAddress) -> Packet {
        self.say(Progress::Proposed, Packet::new(kind::PROPOSAL, 0, address))
    }

    pub(crate) fn accept(
        &mut self,
        transport: Transport,
        attributes: &ViAttributes,
        extension: Extension,
    ) -> Packet {
        let body = Accept { attributes: Attributes::new(attributes), extension };
        self.say(Progress::Accepted, Packet::new(kind::ACCEPT, transport as u8, &body))
    }

    /// Whether the client may already count itself connected.
    pub(crate) fn has_accepted(&self) -> bool {
        self.stage == ServerStage::Requested(Progress::Accepted)
    }

    fn say(&mut self, progress: Progress, packet: Packet) -> Packet {
        self.stage = ServerStage::Requested(progress);
        self.authenticator.sign(FROM_SERVER, packet)
    }
}
