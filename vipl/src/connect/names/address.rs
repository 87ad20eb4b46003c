//! Host addresses and discriminators.

use std::fmt;
use std::net::{IpAddr, Ipv6Addr, SocketAddr};
use std::str::FromStr;

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, percent_encode};
use rustc_hash::FxHashMap;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::os::fork::PerProcess;
use crate::os::socket::canonical;
use crate::os::sync::Lock;
use crate::via::error::{Error, Result};
use crate::via::limits::MAX_DISCRIMINATOR_LEN;

/// Picks one waiter among all that a user has on a host. Any bytes will do.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Discriminator(Box<[u8]>);

impl Discriminator {
    /// Fails if there are too many bytes.
    pub fn new(bytes: &[u8]) -> Result<Self> {
        Self::check_len(bytes.len())?;
        Ok(Self(bytes.into()))
    }

    /// For callers that must know before they read the bytes.
    pub fn check_len(len: usize) -> Result<()> {
        match len {
            ..=MAX_DISCRIMINATOR_LEN => Ok(()),
            _ => Err(Error::parameter(format!(
                "the discriminator has {len} bytes, and the limit is {MAX_DISCRIMINATOR_LEN}"
            ))
            .logged()),
        }
    }

    /// Its bytes.
    pub fn as_bytes(&self) -> &[u8] {
        &self.0
    }
}

/// Escaped, since the bytes may be a peer's.
impl fmt::Display for Discriminator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "\"{}\"", self.0.escape_ascii())
    }
}

impl fmt::Debug for Discriminator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// A host, and a discriminator on it: the name that a listener has there.
///
/// It prints as `IP:PORT/NAME`, and parses from that, with serde too. As in a URL, `%20` stands for a space, and so
/// on for any byte. [`Nic::lookup`](crate::Nic::lookup) takes a host name too.
///
/// ```
/// let address: vipl::Address = "10.0.0.2:21001/cache".parse()?;
/// assert_eq!((address.host().port(), address.discriminator()), (21001, &b"cache"[..]));
/// assert_eq!(address.to_string(), "10.0.0.2:21001/cache");
/// # Ok::<(), vipl::Error>(())
/// ```
#[doc(alias = "VIP_NET_ADDRESS")]
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Address {
    pub(crate) host: SocketAddr,
    pub(crate) discriminator: Discriminator,
}

impl Address {
    /// `host` is an address of the host with the port that the user's processes there share, as
    /// [`Nic::resolve`](crate::Nic::resolve) and [`Nic::host`](crate::Nic::host) give it. The
    /// discriminator is any 64 bytes or fewer.
    pub fn new(host: SocketAddr, discriminator: impl AsRef<[u8]>) -> Result<Self> {
        Ok(Self {
            host: canonical(host),
            discriminator: Discriminator::new(discriminator.as_ref())?,
        })
    }

    /// The host.
    #[doc(alias = "HostAddress")]
    pub fn host(&self) -> SocketAddr {
        self.host
    }

    /// The discriminator.
    pub fn discriminator(&self) -> &[u8] {
        self.discriminator.as_bytes()
    }
}

/// What an address escapes of its name: all but the characters that are plain in a URL's path.
const ESCAPED: &AsciiSet =
    &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~').remove(b'/').remove(b':');

/// Splits `HOST/NAME`, and undoes the escapes in the name.
pub(crate) fn split_address(text: &str) -> Result<(&str, Vec<u8>)> {
    let Some((host, name)) = text.trim().split_once('/').filter(|(host, _)| !host.is_empty())
    else {
        return Err(Error::parameter(format!(
            "{text:?} is not an address; write a host, a port and a name, as in 10.0.0.2:21001/cache"
        )));
    };
    Ok((host, percent_decode_str(name).collect()))
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{}/{}", self.host, percent_encode(self.discriminator(), ESCAPED)))
    }
}

impl FromStr for Address {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let (host, name) = split_address(text)?;
        let Ok(host) = host.parse() else {
            return Err(Error::parameter(format!(
                "{host:?} is not an IP address with a port; Nic::lookup also takes a host name, and needs no port"
            )));
        };
        Self::new(host, name)
    }
}

impl Serialize for Address {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for Address {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        String::deserialize(deserializer)?.parse().map_err(serde::de::Error::custom)
    }
}

pub(crate) fn to_ipv6(ip: IpAddr) -> Ipv6Addr {
    match ip {
        IpAddr::V4(ip) => ip.to_ipv6_mapped(),
        IpAddr::V6(ip) => ip,
    }
}

/// Gives a link-local address this zone, unless it has one.
pub(crate) fn with_zone(mut host: SocketAddr, zone: u32) -> SocketAddr {
    if let SocketAddr::V6(host) = &mut host
        && host.ip().is_unicast_link_local()
        && host.scope_id() == 0
    {
        host.set_scope_id(zone);
    }
    host
}

/// VIPL's form has no room for the zone of a link-local address, and a zone means nothing on the
/// other hosts to which programs send it. So the process remembers the last zone of each.
static ZONES: PerProcess<Lock<FxHashMap<IpAddr, u32>>> = PerProcess::new();

/// VIPL's form of a host address: the IP address and then the port, both big-endian. It is as long
/// as the address of `nic`, since programs size their buffers by that. An IPv6 host has no 6-byte
/// form, and reads as 0.0.0.0.
pub fn host_to_bytes(host: SocketAddr, nic: SocketAddr) -> Vec<u8> {
    if let SocketAddr::V6(zoned) = host
        && zoned.scope_id() != 0
    {
        ZONES.get().lock().insert(host.ip(), zoned.scope_id());
    }
    let mut bytes = match host.ip() {
        ip if nic.is_ipv6() => to_ipv6(ip).octets().to_vec(),
        IpAddr::V4(ip) => ip.octets().to_vec(),
        IpAddr::V6(_) => vec![0; 4],
    };
    bytes.extend(host.port().to_be_bytes());
    bytes
}

/// The same for a NIC's own address, in memory that is never freed: programs read it long after.
pub fn lasting_host_bytes(host: SocketAddr) -> &'static [u8] {
    static KNOWN: PerProcess<Lock<FxHashMap<SocketAddr, &'static [u8]>>> = PerProcess::new();
    KNOWN.get().lock().entry(host).or_insert_with(|| host_to_bytes(host, host).leak())
}

/// For callers that must know before they read the bytes.
pub fn check_host_len(len: usize) -> Result<()> {
    match len {
        6 | 18 => Ok(()),
        _ => Err(Error::parameter(format!(
            "a host address has 6 or 18 bytes, not {len}; get it from VipNSGetHostByName"
        ))
        .logged()),
    }
}

/// The reverse of [`host_to_bytes`].
pub fn host_from_bytes(bytes: &[u8]) -> Result<SocketAddr> {
    check_host_len(bytes.len())?;
    let (ip, port) = bytes.split_last_chunk::<2>().expect("the length is checked");
    let ip = <[u8; 4]>::try_from(ip).map_or_else(
        |_| IpAddr::from(*ip.first_chunk::<16>().expect("the length is checked")),
        IpAddr::from,
    );
    let zone = ZONES.get().lock().get(&ip).copied().unwrap_or_default();
    Ok(with_zone(SocketAddr::new(ip.to_canonical(), u16::from_be_bytes(*port)), zone))
}
