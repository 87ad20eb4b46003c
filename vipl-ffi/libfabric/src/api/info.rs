//! `fi_getinfo`.

use std::ffi::{CStr, CString, c_char, c_int};
use std::net::{IpAddr, SocketAddr, ToSocketAddrs};

use vipl::runtime::libfabric::*;

use super::address;
use super::hints::{Attributes, Unmet, offer};
use crate::error::{Errno, Result};
use crate::library::{functions, log};
use crate::nic::{self, Nic};

const FABRIC_NAME: &str = "vipl";

/// Hints that we cannot meet are usual, as every provider is asked.
fn no_match(hint: Unmet) -> Errno {
    log(FI_LOG_INFO, format_args!("the provider cannot meet this hint: {hint}"));
    Errno(libc::ENODATA)
}

/// # Safety
/// It is null or a C string.
unsafe fn text<'a>(text: *const c_char) -> Option<&'a str> {
    if text.is_null() {
        return None;
    }
    // SAFETY: as the caller promises.
    Some(unsafe { CStr::from_ptr(text) }.to_str().unwrap_or("\u{FFFD}"))
}

/// A part that is null reads as zeros, and allows every mode of memory registration.
///
/// # Safety
/// Each part is null or valid.
pub unsafe fn attributes_of(info: &fi_info) -> Attributes {
    let any_mode =
        fi_domain_attr { mr_mode: !(FI_MR_BASIC | FI_MR_SCALABLE), ..Default::default() };
    // SAFETY: as the caller promises.
    unsafe {
        Attributes {
            caps: info.caps,
            mode: info.mode,
            tx: info.tx_attr.as_ref().copied().unwrap_or_default(),
            rx: info.rx_attr.as_ref().copied().unwrap_or_default(),
            ep: info.ep_attr.as_ref().copied().unwrap_or_default(),
            domain: info.domain_attr.as_ref().copied().unwrap_or(any_mode),
        }
    }
}

/// The address that a node and a service name, in the family of the NIC's.
fn resolve(
    node: Option<&str>,
    service: Option<&str>,
    flags: u64,
    host: SocketAddr,
) -> Result<SocketAddr> {
    let port =
        service.map_or(Ok(0), str::parse).map_err(|_| no_match("a service that is no number"))?;
    let Some(node) = node else {
        let mut own = host;
        own.set_port(port);
        return Ok(own);
    };
    // This is the form of `FI_ADDR_STR`, as in fi_sockaddr_in://10.0.0.1:7.
    let found = if let Some((_, address)) = node.split_once("://") {
        address.to_socket_addrs()
    } else if flags & FI_NUMERICHOST != 0 && node.parse::<IpAddr>().is_err() {
        return Err(no_match("FI_NUMERICHOST"));
    } else {
        (node, port).to_socket_addrs()
    };
    let mut addresses = found.map_err(|_| no_match("a node that is not known"))?;
    addresses.find(|it| it.is_ipv4() == host.is_ipv4()).ok_or_else(|| no_match("the node's family"))
}

/// The source and the destination.
///
/// # Safety
/// The hints are valid.
unsafe fn addresses(
    node: Option<&str>,
    service: Option<&str>,
    flags: u64,
    hints: &fi_info,
) -> Result<(SocketAddr, Option<SocketAddr>)> {
    if hints.addr_format > FI_SOCKADDR_IN6 {
        return Err(no_match("addr_format"));
    }
    let host = Nic::open()?.host()?;
    if hints.addr_format > FI_SOCKADDR && hints.addr_format != address::format_of(host) {
        return Err(no_match("addr_format"));
    }
    // SAFETY: as the caller promises.
    let (mut source, mut destination) =
        unsafe { (address::read(hints.src_addr)?, address::read(hints.dest_addr)?) };
    if node.is_some() || service.is_some() {
        let place = if flags & FI_SOURCE == 0 { &mut destination } else { &mut source };
        *place = Some(resolve(node, service, flags, host)?);
    }
    let source = address::own_name(source, host);
    if source.is_ipv4() != host.is_ipv4() || !address::is_local(source) {
        return Err(no_match("the source address"));
    }
    if destination.is_some_and(|it| it.is_ipv4() != host.is_ipv4()) {
        return Err(no_match("the destination's family"));
    }
    Ok((source, destination))
}

fn c_copy(text: &str) -> Result<*mut c_char> {
    let text = CString::new(text).unwrap_or_default();
    // SAFETY: it is a C string.
    let copy = unsafe { libc::strdup(text.as_ptr()) };
    if copy.is_null() { Err(Errno(libc::ENOMEM)) } else { Ok(copy) }
}

entry_points! {
    pub fn getinfo(
        api_version: u32,
        node: *const c_char,
        service: *const c_char,
        flags: u64,
        hints: *const fi_info,
        result: *mut *mut fi_info,
    ) -> c_int {
        if api_version < version(1, 5) {
            return Err(no_match("a version before 1.5"));
        }
        let no_hints = fi_info { mode: !0, ..Default::default() };
        let hints = hints.as_ref().unwrap_or(&no_hints);
        let wanted = attributes_of(hints);
        let wanted_fabric = hints.fabric_attr.as_ref().and_then(|fabric| text(fabric.name));
        if wanted_fabric.is_some_and(|name| name != FABRIC_NAME) {
            return Err(no_match("fabric_attr->name"));
        }
        if text(wanted.domain.name).is_some_and(|name| name != nic::NAME) {
            return Err(no_match("domain_attr->name"));
        }
        let offered = offer(&wanted).map_err(no_match)?;
        let (source, destination) = addresses(text(node), text(service), flags, hints)?;

        let owned = Info::copy(functions(), std::ptr::null()).ok_or(Errno(libc::ENOMEM))?;
        let info = &mut *owned.as_ptr();
        (info.caps, info.mode, info.handle) = (offered.caps, offered.mode, hints.handle);
        (*info.tx_attr, *info.rx_attr) = (offered.tx, offered.rx);
        (*info.ep_attr, *info.domain_attr) = (offered.ep, offered.domain);
        (*info.domain_attr).name = c_copy(nic::NAME)?;
        (*info.fabric_attr).name = c_copy(FABRIC_NAME)?;
        info.addr_format = address::format_of(source);
        address::replace(&mut info.src_addr, &mut info.src_addrlen, source)?;
        if let Some(destination) = destination {
            address::replace(&mut info.dest_addr, &mut info.dest_addrlen, destination)?;
        }
        *result = owned.into_raw();
        Ok(())
    }
}
