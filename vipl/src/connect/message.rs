//! The packets of the handshake, as they travel.

use std::net::{IpAddr, SocketAddr};

use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use super::address::{Address, to_ipv6};
use crate::via::attributes::{Access, Reliability, ViAttributes};
use crate::via::limits::MAX_DISCRIMINATOR_LEN;

const MAGIC: [u8; 4] = *b"VIPL";
pub(crate) const VERSION: u16 = 2;

/// Every version starts its packets with the magic and its number, so a mismatch can be named.
pub(crate) const PREFIX: usize = 6;

pub(crate) mod kind {
    pub(crate) const GREETING: u8 = 1;
    pub(crate) const PREAMBLE: u8 = 2;
    pub(crate) const CHALLENGE: u8 = 3;
    pub(crate) const REQUEST: u8 = 4;
    pub(crate) const TAKEN: u8 = 5;
    pub(crate) const PROPOSAL: u8 = 6;
    pub(crate) const COUNTER: u8 = 7;
    pub(crate) const ACCEPT: u8 = 8;
    pub(crate) const CONFIRM: u8 = 9;
    pub(crate) const REFUSAL: u8 = 10;
    pub(crate) const RIVAL: u8 = 11;
    pub(crate) const QUEUED: u8 = 12;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct Packet {
    magic: [u8; 4],
    version: U16,
    pub(crate) kind: u8,
    /// The reason of a refusal, or the transport of an accept.
    pub(crate) code: u8,
    body: [u8; 216],
    pub(crate) mac: [u8; 32],
}

const _: () = assert!(size_of::<Packet>() == 256);

/// A packet that is not in our protocol.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Foreign {
    Junk,
    Version(u16),
}

impl Packet {
    pub(crate) fn new(kind: u8, code: u8, body: &(impl IntoBytes + Immutable)) -> Self {
        let mut packet =
            Self { magic: MAGIC, version: VERSION.into(), kind, code, ..Self::new_zeroed() };
        body.write_to_prefix(&mut packet.body).expect("every body fits");
        packet
    }

    pub(crate) fn bare(kind: u8) -> Self {
        Self::new(kind, 0, &())
    }

    pub(crate) fn body<T: FromBytes>(&self) -> T {
        T::read_from_prefix(&self.body).expect("every body fits").0
    }

    /// Needs only the first `PREFIX` bytes.
    pub(crate) fn check(&self) -> Result<(), Foreign> {
        match (self.magic, self.version.get()) {
            (MAGIC, VERSION) => Ok(()),
            (MAGIC, version) => Err(Foreign::Version(version)),
            _ => Err(Foreign::Junk),
        }
    }

    pub(crate) fn signed_part(&self) -> &[u8] {
        &self.as_bytes()[..std::mem::offset_of!(Self, mac)]
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Refusal {
    NoWaiter = 1,
    /// The waiter has changed, or two peer requests have crossed and the other wins.
    Retry,
    Rejected,
    WrongKey,
    /// The body holds the refuser's attributes.
    Mismatch,
    /// The waiter cannot use shared memory with this client.
    UseNetwork,
    NoTransport,
    /// Only verbs is allowed, and it does not work between the two.
    NoVerbs,
    NoResources,
}

impl Refusal {
    pub(crate) fn from_code(code: u8) -> Option<Self> {
        use Refusal::*;
        let all = [
            NoWaiter,
            Retry,
            Rejected,
            WrongKey,
            Mismatch,
            UseNetwork,
            NoTransport,
            NoVerbs,
            NoResources,
        ];
        all.into_iter().find(|&refusal| refusal as u8 == code)
    }

    pub(crate) fn packet(self) -> Packet {
        Packet::new(kind::REFUSAL, self as u8, &())
    }
}

pub(crate) type Nonce = [u8; 32];

/// A hash of the job, the mode and the discriminators: what a binding is named by.
pub(crate) type Subject = [u8; 16];

/// Tells whichever process owns the port which binding a network connection is for.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct Preamble {
    /// A binding with either will do, and the first is preferred. One that is not used is zeros.
    pub(crate) subjects: [Subject; 2],
    pub(crate) nonce: Nonce,
    pub(crate) hold_ms: U32,
    /// 1 for a peer request, whose binding also names the client's host.
    pub(crate) names_host: u8,
    /// Other addresses of that host, or zeros.
    pub(crate) hosts: [[u8; 16]; 8],
}

#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct Request {
    pub(crate) attributes: Attributes,
    pub(crate) transports: u8,
    pub(crate) hold_ms: U32,
    /// Decides between two peer requests that cross.
    pub(crate) tiebreaker: U64,
    /// Names the connection when it is resumed.
    pub(crate) resume_token: [u8; 16],
    pub(crate) from: Origin,
    pub(crate) extension: Extension,
}

#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct Accept {
    pub(crate) attributes: Attributes,
    pub(crate) extension: Extension,
}

/// What an end says of its rails.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct Extension {
    /// 1 if the user has allowed several RDMA ports.
    has_rails: u8,
}

impl Extension {
    pub(crate) fn ours(has_rails: bool) -> Self {
        Self { has_rails: has_rails.into() }
    }

    pub(crate) fn both_have_rails(&self, theirs: &Self) -> bool {
        self.has_rails != 0 && theirs.has_rails != 0
    }
}

#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct Origin {
    ip: [u8; 16],
    port: U16,
    len: u8,
    discriminator: [u8; MAX_DISCRIMINATOR_LEN],
}

impl Origin {
    pub(crate) fn new(host: SocketAddr, discriminator: &[u8]) -> Self {
        let (ip, port, len) =
            (to_ipv6(host.ip()).octets(), host.port().into(), discriminator.len() as u8);
        let mut origin = Self { ip, port, len, ..Self::new_zeroed() };
        origin.discriminator[..discriminator.len()].copy_from_slice(discriminator);
        origin
    }

    pub(crate) fn decode(&self) -> Option<Address> {
        let host = SocketAddr::new(IpAddr::from(self.ip), self.port.get());
        Address::new(host, self.discriminator.get(..self.len.into())?).ok()
    }
}

#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct Attributes {
    max_transfer_size: U32,
    reliability: u8,
    access: u8,
    flow_control: u8,
}

impl Attributes {
    pub(crate) fn new(attributes: &ViAttributes) -> Self {
        Self {
            max_transfer_size: (attributes.max_transfer_size as u32).into(),
            reliability: attributes.reliability as u8,
            access: attributes.access.bits(),
            flow_control: attributes.flow_control.into(),
        }
    }

    pub(crate) fn decode(&self) -> Option<ViAttributes> {
        Some(ViAttributes {
            reliability: Reliability::from_bit(self.reliability.into())?,
            max_transfer_size: self.max_transfer_size.get() as usize,
            access: Access::from_bits(self.access),
            flow_control: self.flow_control != 0,
        })
    }
}
