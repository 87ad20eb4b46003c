//! Socket addresses in C. Ours have the host's IP address, and a port that only names a listener.

use std::ffi::c_void;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::OwnedFd;

use rustix::net::{self, AddressFamily, SocketAddrAny, SocketFlags, SocketType};
use vipl::runtime::libfabric::*;

use crate::error::{Errno, Result, refusal};

pub fn format_of(address: SocketAddr) -> u32 {
    if address.is_ipv4() { FI_SOCKADDR_IN } else { FI_SOCKADDR_IN6 }
}

/// `None` if it is null.
///
/// # Safety
/// It is null or a whole socket address.
pub unsafe fn read(address: *const c_void) -> Result<Option<SocketAddr>> {
    if address.is_null() {
        return Ok(None);
    }
    // SAFETY: as the caller promises. The family says how long it is.
    let any = unsafe {
        let len = match i32::from(address.cast::<libc::sa_family_t>().read_unaligned()) {
            libc::AF_INET => size_of::<libc::sockaddr_in>(),
            libc::AF_INET6 => size_of::<libc::sockaddr_in6>(),
            _ => return Err(refusal(libc::EINVAL, "an address is neither IPv4 nor IPv6")),
        };
        SocketAddrAny::read(address.cast(), len as u32)
    };
    Ok(Some(SocketAddr::try_from(any)?))
}

/// Writes as much as fits, and the whole length.
///
/// # Safety
/// The buffer has room for `*len` bytes.
pub unsafe fn write(address: SocketAddr, buffer: Opaque, len: *mut usize) -> Result<()> {
    let any = SocketAddrAny::from(address);
    let needed = any.addr_len() as usize;
    // SAFETY: as the caller promises.
    let room = unsafe { len.replace(needed) };
    if room != 0 {
        // SAFETY: likewise.
        unsafe { buffer.copy_from(any.as_ptr().cast(), room.min(needed)) };
    }
    if room < needed { Err(Errno(FI_ETOOSMALL)) } else { Ok(()) }
}

/// Replaces an address of an `fi_info`.
///
/// # Safety
/// The old one is null, or comes from `malloc`.
pub unsafe fn replace(place: &mut Opaque, len: &mut usize, address: SocketAddr) -> Result<()> {
    // SAFETY: as the caller promises, and the new buffer has room for either family.
    unsafe {
        libc::free(*place);
        (*place, *len) =
            (libc::malloc(size_of::<libc::sockaddr_in6>()), size_of::<libc::sockaddr_in6>());
        if place.is_null() { Err(Errno(libc::ENOMEM)) } else { write(address, *place, len) }
    }
}

/// What an endpoint calls itself. Without an IP address of the program's choice, it has the NIC's.
pub fn own_name(wanted: Option<SocketAddr>, mut host: SocketAddr) -> SocketAddr {
    match wanted {
        Some(name) if !name.ip().is_unspecified() => name,
        _ => {
            host.set_port(wanted.map_or(0, |name| name.port()));
            host
        }
    }
}

fn bind(address: SocketAddr) -> rustix::io::Result<OwnedFd> {
    let family = if address.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
    let socket = net::socket_with(family, SocketType::STREAM, SocketFlags::CLOEXEC, None)?;
    net::bind(&socket, &address)?;
    Ok(socket)
}

pub fn is_local(mut address: SocketAddr) -> bool {
    address.set_port(0);
    bind(address).is_ok()
}

/// Keeps the port of a name from all other processes of this host, and picks one if it is 0. The
/// kernel does both for a TCP socket, which never listens.
pub fn reserve_port(name: &mut SocketAddr) -> Result<OwnedFd> {
    let any: IpAddr =
        if name.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    let socket = bind(SocketAddr::new(any, name.port()))?;
    name.set_port(SocketAddr::try_from(net::getsockname(&socket)?)?.port());
    Ok(socket)
}
