//! The calls that connect and disconnect an active endpoint.

use std::ffi::{c_int, c_void};

use vipl::provider::Attempt;
use vipl::runtime::libfabric::*;

use super::address;
use super::endpoint::OpenEndpoint;
use super::object::{self, check_flags, unsupported};
use super::passive::OpenRequest;
use crate::connect::{self, MAX_DATA};
use crate::endpoint::Connection;
use crate::error::{Errno, refusal};

pub static CM_OPS: fi_ops_cm = fi_ops_cm {
    size: size_of::<fi_ops_cm>(),
    setname,
    getname,
    getpeer,
    connect,
    listen,
    accept,
    reject,
    shutdown,
    join: unsupported,
};

extern "C" fn listen(_: *mut fid_pep) -> c_int {
    unsupported() as c_int
}

extern "C" fn reject(_: *mut fid_pep, _: *mut fid, _: *const c_void, _: usize) -> c_int {
    unsupported() as c_int
}

/// Data beyond `FI_OPT_CM_DATA_SIZE` is cut off, as fi_cm(3) says.
///
/// # Safety
/// That many bytes may be read.
pub unsafe fn connection_data(data: *const c_void, len: usize) -> Vec<u8> {
    // SAFETY: as the caller promises.
    unsafe { object::slice(data.cast::<u8>(), len.min(MAX_DATA)) }.into()
}

entry_points! {
    fn setname(fid: *mut fid, name: Opaque, _len: usize) -> c_int {
        let open = object::body::<OpenEndpoint>(fid);
        let name = address::own_name(address::read(name)?, open.domain.nic.host()?);
        let endpoint = &mut open.lock()?.endpoints[open.key];
        if endpoint.connection != Connection::Disabled {
            endpoint.require(Connection::Enabled)?;
        }
        endpoint.name = name;
        Ok(())
    }

    fn getname(fid: *mut fid, buffer: Opaque, len: *mut usize) -> c_int {
        let open = object::body::<OpenEndpoint>(fid);
        address::write(open.lock()?.endpoints[open.key].name, buffer, len)
    }

    fn getpeer(ep: *mut fid_ep, buffer: Opaque, len: *mut usize) -> c_int {
        let open = object::body::<OpenEndpoint>(ep);
        address::write(open.lock()?.endpoints[open.key].peer.ok_or(Errno(libc::ENOTCONN))?, buffer, len)
    }

    fn connect(ep: *mut fid_ep, peer: *const c_void, data: *const c_void, len: usize) -> c_int {
        let open @ OpenEndpoint { domain, .. } = object::body(ep);
        let mut tables = open.lock()?;
        tables.enable(&domain.nic, open.key)?;
        let endpoint = &mut tables.endpoints[open.key];
        endpoint.require(Connection::Enabled)?;
        let (Some(peer), None) = (address::read(peer)?.or(endpoint.peer), &endpoint.request) else {
            return Err(refusal(libc::EINVAL, "there is no address, or the endpoint was made to accept"));
        };
        let vi = endpoint.transfers.vi;
        let attempt = connect::request(&domain.nic, vi, endpoint.name, peer, &connection_data(data, len))?;
        (endpoint.connection, endpoint.peer) = (Connection::Connecting, Some(peer));
        open.executor.spawn(connect::finish_request(domain.clone(), vi, attempt));
        Ok(())
    }

    fn accept(ep: *mut fid_ep, data: *const c_void, len: usize) -> c_int {
        let open @ OpenEndpoint { domain, .. } = object::body(ep);
        let mut tables = open.lock()?;
        tables.enable(&domain.nic, open.key)?;
        let endpoint = &mut tables.endpoints[open.key];
        endpoint.require(Connection::Enabled)?;
        let Some(request) = &endpoint.request else {
            return Err(refusal(libc::EINVAL, "the endpoint was not made from a connection request"));
        };
        let vi = endpoint.transfers.vi;
        let attempt = Attempt::accept(request.handle, vi)?;
        drop(object::take::<OpenRequest>(request.fid as *mut fid));
        endpoint.connection = Connection::Connecting;
        open.executor.spawn(connect::finish_accept(domain.clone(), vi, attempt, connection_data(data, len)));
        Ok(())
    }

    fn shutdown(ep: *mut fid_ep, flags: u64) -> c_int {
        check_flags(flags, 0)?;
        let open = object::body::<OpenEndpoint>(ep);
        let tables = &mut *open.lock()?;
        tables.endpoints[open.key].shut_down(&mut tables.shared);
        Ok(())
    }
}
