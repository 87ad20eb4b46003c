//! The packets of the handshake, as they travel.

use std::net::{IpAddr, SocketAddr};

use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, TryFromBytes};

use super::noise::NoiseMessage;
use crate::connect::names::address::{Address, to_ipv6};
use crate::os::interfaces::NetworkStack;
use crate::transport::cipher::{Ciphers, TAG_LEN, Tag};
use crate::transport::setup::LONGEST_OFFER;
use crate::via::attributes::{Access, Reliability, ViAttributes};
use crate::via::encrypt::Encrypt;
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
    pub(crate) const OFFER: u8 = 6;
    pub(crate) const ANSWER: u8 = 7;
    pub(crate) const ACCEPT: u8 = 8;
    pub(crate) const CONFIRM: u8 = 9;
    pub(crate) const REFUSAL: u8 = 10;
    pub(crate) const RIVAL: u8 = 11;
    pub(crate) const QUEUED: u8 = 12;
}

/// Once a TCP handshake has its ciphers, all of a packet after the prefix is one Noise message.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct Packet {
    magic: [u8; 4],
    version: U16,
    pub(crate) kind: u8,
    /// The reason of a refusal, or the transport of an offer or an accept.
    pub(crate) code: u8,
    body: [u8; 1 + LONGEST_OFFER],
    tag: Tag,
}

const _: () = assert!(size_of::<Packet>() == 256);

/// A preamble or a challenge has a Noise handshake message from here to its end.
const NOISE_AT: usize = size_of::<Packet>() - size_of::<NoiseMessage>();

const _: () = assert!(std::mem::offset_of!(Packet, body) + size_of::<Preamble>() <= NOISE_AT);
const _: () = assert!(size_of::<Request>() <= LONGEST_OFFER);

/// A packet that is not in our protocol.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Foreign {
    Junk,
    Version(u16),
    /// It is not what the peer sealed.
    Altered,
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

    /// An offer or an answer: a transport's own bytes, behind their length.
    pub(super) fn with_opaque(kind: u8, code: u8, bytes: &[u8]) -> Self {
        let mut packet = Self::new(kind, code, &(bytes.len() as u8));
        packet.body[1..][..bytes.len()].copy_from_slice(bytes);
        packet
    }

    pub(super) fn opaque(&self) -> Option<&[u8]> {
        self.body[1..].get(..self.body[0].into())
    }

    pub(super) fn with_noise(mut self, message: &NoiseMessage) -> Self {
        self.as_mut_bytes()[NOISE_AT..].copy_from_slice(message);
        self
    }

    /// All that comes before the Noise handshake message, and that message.
    pub(super) fn split_noise(&self) -> (&[u8], &NoiseMessage) {
        self.as_bytes().split_last_chunk().expect("a packet is longer than a Noise message")
    }

    /// The packet as it travels: encrypted, if there are ciphers.
    pub(super) fn sealed(mut self, ciphers: &mut Option<Ciphers>) -> Self {
        if let Some(ciphers) = ciphers {
            self.tag = ciphers.outbound.seal(self.secret_part());
        }
        self
    }

    /// Checks a packet that has come, and undoes `sealed`.
    pub(super) fn opened(mut self, ciphers: &mut Option<Ciphers>) -> Result<Self, Foreign> {
        self.check()?;
        let tag = self.tag;
        if let Some(ciphers) = ciphers
            && !ciphers.inbound.open(self.secret_part(), tag)
        {
            return Err(Foreign::Altered);
        }
        Ok(self)
    }

    fn secret_part(&mut self) -> &mut [u8] {
        &mut self.as_mut_bytes()[PREFIX..size_of::<Self>() - TAG_LEN]
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, TryFromBytes)]
#[repr(u8)]
pub(crate) enum Refusal {
    NoWaiter = 1,
    /// The waiter has changed, or two peer requests have crossed and the other wins.
    Retry,
    Rejected,
    WrongKey,
    /// The body holds the refuser's attributes.
    Mismatch,
    /// The waiter can use no local transport with this client.
    UseNetwork,
    NoTransport,
    /// Only fabrics are allowed, and none works between the two.
    NoPath,
    NoResources,
    /// Only fabrics are allowed, and one end demands encryption.
    OnlyUnencrypted,
}

/// How both ends explain [`Refusal::OnlyUnencrypted`].
pub(crate) const ONLY_UNENCRYPTED: &str = "VIPL_ENCRYPT=always keeps a connection between hosts off \
    RDMA fabrics, and the two ends have no other transport in common; add tcp to VIPL_TRANSPORTS at both";

impl Refusal {
    pub(crate) fn from_code(code: u8) -> Option<Self> {
        Self::try_read_from_bytes(&[code]).ok()
    }

    pub(crate) fn packet(self) -> Packet {
        Packet::new(kind::REFUSAL, self as u8, &())
    }
}

/// A hash of the job, the mode and the discriminators: what a binding is named by.
pub(crate) type Subject = [u8; 16];

/// Tells whichever process owns the port which binding a network connection is for.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct Preamble {
    /// A binding with either will do, and the first is preferred. One that is not used is zeros.
    pub(crate) subjects: [Subject; 2],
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
    /// The client's [`Encrypt`].
    pub(crate) encrypt: u8,
    /// The client's TCP socket if it has dialled its own host, and otherwise zeros. A server that
    /// sees another socket is behind a relay, such as a tunnel to another host.
    pub(crate) same_host_socket: SocketName,
    pub(crate) pid: U32,
}

impl Request {
    pub(super) fn encrypt(&self) -> Option<Encrypt> {
        Encrypt::ALL.into_iter().find(|&encrypt| encrypt as u8 == self.encrypt)
    }

    /// As far as the client can tell.
    pub(super) fn leaves_host(&self) -> bool {
        self.same_host_socket == SocketName::default()
    }
}

#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Accept {
    pub(super) attributes: Attributes,
    pub(super) encrypts: u8,
    pub(super) pid: U32,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct HostAddress {
    ip: [u8; 16],
    port: U16,
}

impl HostAddress {
    fn new(address: SocketAddr) -> Self {
        Self { ip: to_ipv6(address.ip()).octets(), port: address.port().into() }
    }
}

/// Names a socket among those of all hosts. An address is not enough, as every host has 127.0.0.1.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct SocketName {
    address: HostAddress,
    boot_id: [u8; 16],
    namespace: U64,
}

impl SocketName {
    pub(crate) fn new(address: SocketAddr, stack: NetworkStack) -> Self {
        let (boot_id, namespace) = (stack.boot_id.to_be_bytes(), stack.namespace.into());
        Self { address: HostAddress::new(address), boot_id, namespace }
    }
}

/// The client's host and discriminator.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct Origin {
    host: HostAddress,
    len: u8,
    discriminator: [u8; MAX_DISCRIMINATOR_LEN],
}

impl Origin {
    pub(crate) fn new(host: SocketAddr, discriminator: &[u8]) -> Self {
        let (host, len) = (HostAddress::new(host), discriminator.len() as u8);
        let mut origin = Self { host, len, ..Self::new_zeroed() };
        origin.discriminator[..discriminator.len()].copy_from_slice(discriminator);
        origin
    }

    pub(crate) fn decode(&self) -> Option<Address> {
        let host = SocketAddr::new(IpAddr::from(self.host.ip), self.host.port.get());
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
            access: Access::from_bits_truncate(self.access),
            flow_control: self.flow_control != 0,
        })
    }
}
