//! The default route. The kernel's table is read over netlink, so no packet is sent, and `/proc`
//! is not needed.

use std::io;
use std::net::IpAddr;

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
    let socket = Socket::routing()?;
    let header = Header {
        len: (size_of::<Header>() + size_of::<Route>()) as u32,
        kind: libc::RTM_GETROUTE,
        flags: (libc::NLM_F_REQUEST | libc::NLM_F_DUMP) as u16,
        sequence_and_port: [0; 2],
    };
    socket.send(&[header.as_bytes(), Route::new_zeroed().as_bytes()].concat())?;
    let (mut buffer, mut found) = (vec![0; 32 << 10], Vec::new());
    // The kernel makes each batch while the one before is read, so this never has to wait.
    loop {
        let count = socket.receive(&mut buffer)?;
        let mut rest = &buffer[..count];
        while let Ok((header, _)) = Header::read_from_prefix(rest) {
            let body = rest.get(size_of::<Header>()..header.len as usize);
            let Some(body) = body.filter(|_| header.kind == libc::RTM_NEWROUTE) else {
                return Ok(found.into_iter().min_by_key(|&(rank, _)| rank).map(|(_, route)| route));
            };
            found.extend(parse(body));
            rest = rest.get((header.len as usize).next_multiple_of(4)..).unwrap_or_default();
        }
    }
}

/// With what ranks it: its family and its metric.
fn parse(body: &[u8]) -> Option<((u8, u32), DefaultRoute)> {
    let (route, attributes) = Route::read_from_prefix(body).ok()?;
    let is_ip = matches!(route.family.into(), libc::AF_INET | libc::AF_INET6);
    (is_ip
        && (route.prefix, route.table, route.kind) == (0, libc::RT_TABLE_MAIN, libc::RTN_UNICAST))
        .then_some(())?;
    let number = |bytes: &[u8]| Some(u32::from_ne_bytes(*bytes.first_chunk()?));
    let ip = |kind| {
        let bytes = attribute(attributes, kind)?;
        let v4 = <[u8; 4]>::try_from(bytes).map(IpAddr::from);
        v4.or_else(|_| <[u8; 16]>::try_from(bytes).map(IpAddr::from)).ok()
    };
    // Of several paths, the first: its `struct rtnexthop` has the interface in its second word.
    let first_path = || attribute(attributes, libc::RTA_MULTIPATH)?.get(4..);
    let interface = number(attribute(attributes, libc::RTA_OIF).or_else(first_path)?)?;
    let metric = attribute(attributes, libc::RTA_PRIORITY).and_then(number).unwrap_or_default();
    let (gateway, source) = (ip(libc::RTA_GATEWAY), ip(libc::RTA_PREFSRC));
    Some(((route.family, metric), DefaultRoute { interface, gateway, source }))
}

fn attribute(mut list: &[u8], wanted: u16) -> Option<&[u8]> {
    loop {
        let ([len, kind], _) = <[u16; 2]>::read_from_prefix(list).ok()?;
        let value = list.get(4..len.into())?;
        if kind == wanted {
            return Some(value);
        }
        list = list.get(usize::from(len).next_multiple_of(4)..)?;
    }
}
