//! The handshake, as two state machines without I/O or clocks. See docs/protocol.md.
//!
//! The caller is connected once it confirms an accept, and the callee once it has the confirmation.
//! Either may give up before that just by hanging up, so neither is left connected alone.

use hmac::{Hmac, Mac};
use sha2::Sha256;
use zerocopy::IntoBytes;

use super::address::Address;
use super::key::Key;
use super::message::{Attributes, Foreign, Nonce, Packet, Preamble, Refusal, Request, kind};
use crate::transport::VerbsAddress;
use crate::via::attributes::{Transport, Transports, ViAttributes};

/// Signs and checks packets. A MAC covers both nonces, the preamble, who sent the packet and its
/// place in the exchange, so it is of no use in a replay or a reflection. On one host the kernel
/// vouches for the peer, and nothing is signed.
#[derive(Default)]
struct Seal {
    base: Option<Hmac<Sha256>>,
    sent: u8,
    received: u8,
}

const FROM_CALLER: u8 = b'>';
const FROM_CALLEE: u8 = b'<';

impl Seal {
    fn new(key: &Key, preamble: &Packet, challenge: &Packet) -> Self {
        let base =
            key.0.clone().chain_update(preamble.as_bytes()).chain_update(challenge.as_bytes());
        Self { base: Some(base), ..Self::default() }
    }

    fn mac(&self, from: u8, number: u8, packet: &Packet) -> Option<Hmac<Sha256>> {
        Some(self.base.clone()?.chain_update([from, number]).chain_update(packet.signed_part()))
    }

    fn sign(&mut self, from: u8, mut packet: Packet) -> Packet {
        self.sent += 1;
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

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Stage {
    Greeting,
    Challenge,
    Request,
    /// The request is with the callee, and no waiter has it yet.
    Requested,
    Taken,
    Proposed,
    Countered,
    Accepted,
    Over,
}

/// What the caller's driver is to do.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Heard {
    Send(Box<Packet>),
    Taken,
    /// Answer with `counter`.
    Proposal(VerbsAddress),
    /// Answer with `confirm`, or hang up.
    Accepted(Transport, ViAttributes),
    Refused(Refusal, Option<ViAttributes>),
    Foreign(Foreign),
}

pub(crate) struct Caller {
    stage: Stage,
    request: Request,
    /// For a network connection.
    admission: Option<(Key, Packet)>,
    seal: Seal,
}

impl Caller {
    pub(crate) fn new(request: Request, admission: Option<(Key, Preamble)>) -> Self {
        let admission =
            admission.map(|(key, preamble)| (key, Packet::new(kind::PREAMBLE, 0, &preamble)));
        Self { stage: Stage::Greeting, request, admission, seal: Seal::default() }
    }

    /// Whether the callee may be acting on our request.
    pub(crate) fn has_requested(&self) -> bool {
        !matches!(self.stage, Stage::Greeting | Stage::Challenge | Stage::Over)
    }

    /// Whether a waiter has the request.
    pub(crate) fn is_taken(&self) -> bool {
        self.has_requested() && self.stage != Stage::Requested
    }

    pub(crate) fn receive(&mut self, packet: &Packet) -> Heard {
        let (stage, heard) =
            self.step(packet).unwrap_or((Stage::Over, Heard::Foreign(Foreign::Junk)));
        self.stage = stage;
        heard
    }

    fn step(&mut self, packet: &Packet) -> Option<(Stage, Heard)> {
        if let Err(foreign) = packet.check() {
            return Some((Stage::Over, Heard::Foreign(foreign)));
        }
        // A refusal cannot always be signed, and a forged one does no more than a forged reset.
        if packet.kind == kind::REFUSAL {
            return Some((
                Stage::Over,
                Heard::Refused(
                    Refusal::from_code(packet.code)?,
                    packet.body::<Attributes>().decode(),
                ),
            ));
        }
        if self.has_requested() && !self.seal.verify(FROM_CALLEE, packet) {
            return Some((Stage::Over, Heard::Refused(Refusal::WrongKey, None)));
        }
        Some(match (self.stage, packet.kind, &self.admission) {
            (Stage::Greeting, kind::GREETING, Some((_, preamble))) => {
                (Stage::Challenge, Heard::Send(Box::new(*preamble)))
            }
            (Stage::Greeting, kind::GREETING, None) => self.send_request(),
            (Stage::Challenge, kind::CHALLENGE, Some((key, preamble))) => {
                self.seal = Seal::new(key, preamble, packet);
                self.send_request()
            }
            (Stage::Requested, kind::TAKEN, _) => (Stage::Taken, Heard::Taken),
            (Stage::Taken, kind::PROPOSAL, Some(_)) => {
                (Stage::Proposed, Heard::Proposal(packet.body()))
            }
            (Stage::Taken | Stage::Countered, kind::ACCEPT, admission) => {
                let transport =
                    Transport::ALL.into_iter().find(|&transport| transport as u8 == packet.code)?;
                let fits = match transport {
                    Transport::Shm => admission.is_none(),
                    Transport::Tcp => admission.is_some(),
                    Transport::Verbs => self.stage == Stage::Countered,
                };
                let peer = packet.body::<Attributes>().decode()?;
                let agreed = self.request.attributes.decode()?.matches(&peer).is_ok();
                (fits && agreed && Transports(self.request.transports).has(transport))
                    .then_some(())?;
                (Stage::Accepted, Heard::Accepted(transport, peer))
            }
            _ => return None,
        })
    }

    fn send_request(&mut self) -> (Stage, Heard) {
        let packet = self.seal.sign(FROM_CALLER, Packet::new(kind::REQUEST, 0, &self.request));
        (Stage::Requested, Heard::Send(Box::new(packet)))
    }

    pub(crate) fn counter(&mut self, address: Option<VerbsAddress>) -> Packet {
        self.stage = Stage::Countered;
        self.seal.sign(FROM_CALLER, Packet::new(kind::COUNTER, 0, &address.unwrap_or_default()))
    }

    pub(crate) fn confirm(&mut self) -> Packet {
        self.stage = Stage::Over;
        self.seal.sign(FROM_CALLER, Packet::bare(kind::CONFIRM))
    }
}

/// A request from a caller that has been admitted.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Petition {
    pub(crate) from: Address,
    pub(crate) attributes: ViAttributes,
    pub(crate) transports: Transports,
    pub(crate) hold_ms: u32,
    pub(crate) rank: u64,
    pub(crate) session: [u8; 16],
}

/// What the callee's driver is to do.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Told {
    Requested(Petition),
    Countered(Option<VerbsAddress>),
    Confirmed,
    WrongKey,
    Foreign(Foreign),
}

pub(crate) struct Callee {
    stage: Stage,
    seal: Seal,
}

impl Callee {
    /// For a caller on this host, which has been greeted.
    pub(crate) fn local() -> Self {
        Self { stage: Stage::Request, seal: Seal::default() }
    }

    /// For a caller that has sent its preamble. Also gives the challenge to send it.
    pub(crate) fn remote(key: &Key, preamble: &Packet, nonce: Nonce) -> (Self, Packet) {
        let challenge = Packet::new(kind::CHALLENGE, 0, &nonce);
        (Self { stage: Stage::Request, seal: Seal::new(key, preamble, &challenge) }, challenge)
    }

    pub(crate) fn receive(&mut self, packet: &Packet) -> Told {
        let (stage, told) =
            self.step(packet).unwrap_or((Stage::Over, Told::Foreign(Foreign::Junk)));
        self.stage = stage;
        told
    }

    fn step(&mut self, packet: &Packet) -> Option<(Stage, Told)> {
        if let Err(foreign) = packet.check() {
            return Some((Stage::Over, Told::Foreign(foreign)));
        }
        if !self.seal.verify(FROM_CALLER, packet) {
            return Some((Stage::Over, Told::WrongKey));
        }
        Some(match (self.stage, packet.kind) {
            (Stage::Request, kind::REQUEST) => {
                let request: Request = packet.body();
                let petition = Petition {
                    from: request.from.decode()?,
                    attributes: request.attributes.decode()?,
                    transports: Transports(request.transports),
                    hold_ms: request.hold_ms.get(),
                    rank: request.rank.get(),
                    session: request.session,
                };
                (Stage::Requested, Told::Requested(petition))
            }
            (Stage::Proposed, kind::COUNTER) => (
                Stage::Countered,
                Told::Countered(
                    Some(packet.body()).filter(|address: &VerbsAddress| address.queue_pair != 0),
                ),
            ),
            (Stage::Accepted, kind::CONFIRM) => (Stage::Over, Told::Confirmed),
            _ => return None,
        })
    }

    pub(crate) fn take(&mut self) -> Packet {
        self.say(Stage::Taken, Packet::bare(kind::TAKEN))
    }

    pub(crate) fn propose(&mut self, address: &VerbsAddress) -> Packet {
        self.say(Stage::Proposed, Packet::new(kind::PROPOSAL, 0, address))
    }

    pub(crate) fn accept(&mut self, transport: Transport, attributes: &ViAttributes) -> Packet {
        self.say(
            Stage::Accepted,
            Packet::new(kind::ACCEPT, transport as u8, &Attributes::new(attributes)),
        )
    }

    /// Whether the caller may already count itself connected.
    pub(crate) fn has_accepted(&self) -> bool {
        self.stage == Stage::Accepted
    }

    fn say(&mut self, stage: Stage, packet: Packet) -> Packet {
        self.stage = stage;
        self.seal.sign(FROM_CALLEE, packet)
    }
}

/// Two peers each dial the other. Whether to take the other's call, and give up our own.
pub(crate) fn yields(own: Option<&Caller>, own_rank: u64, their_rank: u64) -> bool {
    !own.is_some_and(Caller::has_requested) || their_rank > own_rank
}
