//! What the kernel says over netlink: the default route, and who listens on a port. No packet is
//! sent. `/proc` may be hidden, and its table of sockets takes tens of milliseconds to read.

use std::io;
use std::net::IpAddr;

use rustix::net::{Protocol, netlink};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use super::socket::Socket;

#[derive(Clone, Copy, Debug)]
pub(crate) struct DefaultRoute {
    /// Its index.
    pub(crate) interface: u32,
    pub(crate) gateway: Option<IpAddr>,
    pub(crate) source: Option<IpAddr>,
}

/// `struct nlmsghdr`
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Header {
    len: u32,
    kind: u16,
    flags: u16,
    sequence_and_port: [u32; 2],
}

/// `struct rtmsg`
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Route {
    family: u8,
    prefix: u8,
    source_prefix_and_tos: [u8; 2],
    table: u8,
    protocol_and_scope: [u8; 2],
    kind: u8,
    flags: u32,
}

/// The one with the lowest metric, of IPv4 if there is one.
pub(crate) fn default_route() -> io::Result<Option<DefaultRoute>> {
    let request = Route::new_zeroed();
    let found = dump(None, libc::RTM_GETROUTE, request.as_bytes(), parse)?;
    Ok(found.into_iter().min_by_key(|&(rank, _)| rank).map(|(_, route)| route))
}

/// The address of each TCP socket that listens on `port`, or none if the kernel does not say.
pub(crate) fn tcp_listeners(port: u16) -> Vec<IpAddr> {
    const SOCK_DIAG_BY_FAMILY: u16 = 20;
    const LISTENING: u32 = 1 << 10;
    let of_family = |family: libc::c_int| {
        // `struct inet_diag_req_v2`
        let head = [family as u8, libc::IPPROTO_TCP as u8, 0, 0];
        let request = [&head[..], &LISTENING.to_ne_bytes(), &port.to_be_bytes(), &[0; 46]].concat();
        // In `struct inet_diag_msg`, the address follows four bytes of state and two ports.
        let address = |body: &[u8]| match family {
            libc::AF_INET => Some(IpAddr::from(*body.get(8..)?.first_chunk::<4>()?)),
            _ => Some(IpAddr::from(*body.get(8..)?.first_chunk::<16>()?)),
        };
        dump(Some(netlink::SOCK_DIAG), SOCK_DIAG_BY_FAMILY, &request, address).unwrap_or_default()
    };
    [libc::AF_INET, libc::AF_INET6].into_iter().flat_map(of_family).collect()
}

pub(super) fn dump<T>(
    protocol: Option<Protocol>,
    kind: u16,
    request: &[u8],
    parse: impl Fn(&[u8]) -> Option<T>,
) -> io::Result<Vec<T>> {
    exchange(protocol, (kind, libc::NLM_F_DUMP), request, parse)
}

/// The flags must ask for a dump or an acknowledgement, either of which ends the replies.
pub(super) fn exchange<T>(
    protocol: Option<Protocol>,
    (kind, flags): (u16, libc::c_int),
    request: &[u8],
    parse: impl Fn(&[u8]) -> Option<T>,
) -> io::Result<Vec<T>> {
    let socket = Socket::netlink(protocol)?;
    let header = Header {
        len: (size_of::<Header>() + request.len()) as u32,
        kind,
        flags: (libc::NLM_F_REQUEST | flags) as u16,
        sequence_and_port: [0; 2],
    };
    socket.send(&[header.as_bytes(), request].concat())?;
    let (mut buffer, mut found) = (vec![0; 32 << 10], Vec::new());
    // The kernel makes each batch while the one before is read, so this never has to wait.
    loop {
        let count = socket.receive(&mut buffer)?;
        let mut rest = &buffer[..count];
        while let Ok((header, _)) = Header::read_from_prefix(rest) {
            if matches!(header.kind.into(), libc::NLMSG_DONE | libc::NLMSG_ERROR) {
                return Ok(found);
            }
            let Some(body) = rest.get(size_of::<Header>()..header.len as usize) else {
                return Ok(found);
            };
            found.extend(parse(body));
            rest = rest.get((header.len as usize).next_multiple_of(4)..).unwrap_or_default();
        }
    }
}

/// Gives a default route, after its family and its metric, by which routes are ranked.
fn parse(body: &[u8]) -> Option<((u8, u32), DefaultRoute)> {
    let (route, attributes) = Route::read_from_prefix(body).ok()?;
    let is_ip = matches!(route.family.into(), libc::AF_INET | libc::AF_INET6);
    let is_default =
        route.prefix == 0 && route.table == libc::RT_TABLE_MAIN && route.kind == libc::RTN_UNICAST;
    if !is_ip || !is_default {
        return None;
    }
    let number = |bytes: &[u8]| Some(u32::from_ne_bytes(*bytes.first_chunk()?));
    let ip = |kind| {
        let bytes = attribute(attributes, kind)?;
        let v4 = <[u8; 4]>::try_from(bytes).map(IpAddr::from);
        v4.or_else(|_| <[u8; 16]>::try_from(bytes).map(IpAddr::from)).ok()
    };
    // A route with several paths counts as its first. That `struct rtnexthop` has the interface in its second word.
    let first_path = || attribute(attributes, libc::RTA_MULTIPATH)?.get(4..);
    let interface = number(attribute(attributes, libc::RTA_OIF).or_else(first_path)?)?;
    let metric = attribute(attributes, libc::RTA_PRIORITY).and_then(number).unwrap_or_default();
    let (gateway, source) = (ip(libc::RTA_GATEWAY), ip(libc::RTA_PREFSRC));
    Some(((route.family, metric), DefaultRoute { interface, gateway, source }))
}

pub(super) fn attribute(mut list: &[u8], wanted: u16) -> Option<&[u8]> {
    loop {
        let ([len, kind], _) = <[u16; 2]>::read_from_prefix(list).ok()?;
        let value = list.get(4..len.into())?;
        if kind & libc::NLA_TYPE_MASK as u16 == wanted {
            return Some(value);
        }
        list = list.get(usize::from(len).next_multiple_of(4)..)?;
    }
}
