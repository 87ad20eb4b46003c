//! The calls that post sends, receives, writes and reads.

use libc::iovec;
use vipl::provider::MemHandle;
use vipl::runtime::libfabric::*;

use super::endpoint::OpenEndpoint;
use super::hints::{RX_FLAGS, TX_FLAGS};
use super::object::{self, check_flags, slice};
use crate::domain::Tables;
use crate::endpoint::Connection;
use crate::error::{Result, refusal};
use crate::slots::{Buffer, IOV_LIMIT, Report};
use crate::transfer::Kind::{self, Read, Send, Write};
use crate::transfer::Transmit;

pub static MSG_OPS: fi_ops_msg = fi_ops_msg {
    size: size_of::<fi_ops_msg>(),
    recv,
    recvv,
    recvmsg,
    send,
    sendv,
    sendmsg,
    inject,
    senddata,
    injectdata,
};

pub static RMA_OPS: fi_ops_rma = fi_ops_rma {
    size: size_of::<fi_ops_rma>(),
    read,
    readv,
    readmsg,
    write,
    writev,
    writemsg,
    inject: inject_write,
    writedata,
    injectdata: inject_writedata,
};

/// Where the flags of an operation come from.
#[derive(Clone, Copy)]
enum Flags {
    /// The endpoint's, and these.
    Default(u64),
    Given(u64),
    /// These, and it is copied and never reported.
    Inject(u64),
}

#[inline(always)]
fn one(address: Opaque, len: usize, descriptor: Opaque) -> [Buffer; 1] {
    [Buffer { address: address.expose_provenance(), len, region: descriptor.addr() as MemHandle }]
}

/// The places that are left over hold empty buffers.
///
/// # Safety
/// There are `count` buffers, and as many descriptors unless that pointer is null.
#[inline]
unsafe fn many(
    buffers: *const iovec,
    descriptors: *mut Opaque,
    count: usize,
) -> Result<[Buffer; IOV_LIMIT]> {
    if count > IOV_LIMIT {
        return Err(refusal(libc::EINVAL, "the operation has more buffers than iov_limit"));
    }
    let mut list = [Buffer::default(); IOV_LIMIT];
    // SAFETY: as the caller promises.
    unsafe {
        for (index, buffer) in slice(buffers, count).iter().enumerate() {
            let descriptor = if descriptors.is_null() { NONE } else { *descriptors.add(index) };
            [list[index]] = one(buffer.iov_base, buffer.iov_len, descriptor);
        }
    }
    Ok(list)
}

/// No descriptor, or no context.
const NONE: Opaque = std::ptr::null_mut();

fn target(addr: u64, key: u64, buffers: &[Buffer]) -> [fi_rma_iov; 1] {
    [fi_rma_iov { addr, len: buffers.iter().map(|buffer| buffer.len).sum(), key }]
}

/// # Safety
/// It is one of our endpoints, and the buffers of a send or write may be read.
#[inline(always)]
unsafe fn transmit(
    ep: *mut fid_ep,
    kind: Kind,
    buffers: &[Buffer],
    data: u64,
    context: Opaque,
    flags: Flags,
) -> Result<()> {
    // SAFETY: as the caller promises.
    let open = unsafe { object::body::<OpenEndpoint>(ep) };
    let tables = &mut *open.lock()?;
    // Operations that are never reported are reaped only when somebody reads the queue.
    let send = &tables.endpoints[open.key].transfers.send;
    if let (true, Some(cq)) = (send.is_full(), send.cq) {
        tables.drain(cq)?;
    }
    let endpoint = &mut tables.endpoints[open.key];
    endpoint.require(Connection::Connected)?;
    let send = &endpoint.transfers.send;
    let (flags, report) = match flags {
        Flags::Default(more) => (send.default_flags | more, send.report(send.default_flags)),
        Flags::Given(flags) => {
            check_flags(flags, TX_FLAGS | FI_REMOTE_CQ_DATA | FI_MORE)?;
            (flags, send.report(flags))
        }
        Flags::Inject(more) => (FI_INJECT | more, Report::Never),
    };
    let operation = Transmit { kind, buffers, data, context: context as usize };
    // SAFETY: as the caller promises.
    unsafe { endpoint.transfers.transmit(&mut tables.shared.slots, &operation, flags, report) }
}

#[inline(always)]
fn receive(
    open: &OpenEndpoint,
    buffers: &[Buffer],
    context: Opaque,
    flags: Option<u64>,
) -> Result<()> {
    let Tables { endpoints, shared, .. } = &mut *open.lock()?;
    let endpoint = &mut endpoints[open.key];
    if matches!(endpoint.connection, Connection::Disabled | Connection::Ended) {
        return Err(endpoint.wrong_state());
    }
    let flags = flags.unwrap_or(endpoint.transfers.recv.default_flags);
    check_flags(flags, RX_FLAGS | FI_MORE)?;
    endpoint.transfers.receive(&mut shared.slots, buffers, context as usize, flags)
}

entry_points! {
    fn recv(ep: *mut fid_ep, buf: Opaque, len: usize, desc: Opaque, _from: u64, context: Opaque) -> isize {
        receive(object::body(ep), &one(buf, len, desc), context, None)
    }

    fn recvv(ep: *mut fid_ep, iov: *const iovec, desc: *mut Opaque, count: usize, _from: u64, context: Opaque) -> isize {
        receive(object::body(ep), &many(iov, desc, count)?, context, None)
    }

    fn recvmsg(ep: *mut fid_ep, msg: *const fi_msg, flags: u64) -> isize {
        let fi_msg { msg_iov, desc, iov_count, context, .. } = *msg;
        receive(object::body(ep), &many(msg_iov, desc, iov_count)?, context, Some(flags))
    }

    fn send(ep: *mut fid_ep, buf: Opaque, len: usize, desc: Opaque, _to: u64, context: Opaque) -> isize {
        transmit(ep, Send, &one(buf, len, desc), 0, context, Flags::Default(0))
    }

    fn sendv(ep: *mut fid_ep, iov: *const iovec, desc: *mut Opaque, count: usize, _to: u64, context: Opaque) -> isize {
        transmit(ep, Send, &many(iov, desc, count)?, 0, context, Flags::Default(0))
    }

    fn sendmsg(ep: *mut fid_ep, msg: *const fi_msg, flags: u64) -> isize {
        let fi_msg { msg_iov, desc, iov_count, context, data, .. } = *msg;
        transmit(ep, Send, &many(msg_iov, desc, iov_count)?, data, context, Flags::Given(flags))
    }

    fn senddata(ep: *mut fid_ep, buf: Opaque, len: usize, desc: Opaque, data: u64, _to: u64, context: Opaque) -> isize {
        transmit(ep, Send, &one(buf, len, desc), data, context, Flags::Default(FI_REMOTE_CQ_DATA))
    }

    fn inject(ep: *mut fid_ep, buf: Opaque, len: usize, _to: u64) -> isize {
        transmit(ep, Send, &one(buf, len, NONE), 0, NONE, Flags::Inject(0))
    }

    fn injectdata(ep: *mut fid_ep, buf: Opaque, len: usize, data: u64, _to: u64) -> isize {
        transmit(ep, Send, &one(buf, len, NONE), data, NONE, Flags::Inject(FI_REMOTE_CQ_DATA))
    }

    fn read(ep: *mut fid_ep, buf: Opaque, len: usize, desc: Opaque, _from: u64, addr: u64, key: u64, context: Opaque) -> isize {
        let buffers = one(buf, len, desc);
        transmit(ep, Read(&target(addr, key, &buffers)), &buffers, 0, context, Flags::Default(0))
    }

    fn readv(
        ep: *mut fid_ep, iov: *const iovec, desc: *mut Opaque, count: usize,
        _from: u64, addr: u64, key: u64, context: Opaque,
    ) -> isize {
        let buffers = many(iov, desc, count)?;
        transmit(ep, Read(&target(addr, key, &buffers)), &buffers, 0, context, Flags::Default(0))
    }

    fn readmsg(ep: *mut fid_ep, msg: *const fi_msg_rma, flags: u64) -> isize {
        let fi_msg_rma { msg_iov, desc, iov_count, rma_iov, rma_iov_count, context, .. } = *msg;
        let kind = Read(slice(rma_iov, rma_iov_count));
        transmit(ep, kind, &many(msg_iov, desc, iov_count)?, 0, context, Flags::Given(flags))
    }

    fn write(ep: *mut fid_ep, buf: Opaque, len: usize, desc: Opaque, _to: u64, addr: u64, key: u64, context: Opaque) -> isize {
        let buffers = one(buf, len, desc);
        transmit(ep, Write(&target(addr, key, &buffers)), &buffers, 0, context, Flags::Default(0))
    }

    fn writev(
        ep: *mut fid_ep, iov: *const iovec, desc: *mut Opaque, count: usize,
        _to: u64, addr: u64, key: u64, context: Opaque,
    ) -> isize {
        let buffers = many(iov, desc, count)?;
        transmit(ep, Write(&target(addr, key, &buffers)), &buffers, 0, context, Flags::Default(0))
    }

    fn writemsg(ep: *mut fid_ep, msg: *const fi_msg_rma, flags: u64) -> isize {
        let fi_msg_rma { msg_iov, desc, iov_count, rma_iov, rma_iov_count, context, data, .. } = *msg;
        let kind = Write(slice(rma_iov, rma_iov_count));
        transmit(ep, kind, &many(msg_iov, desc, iov_count)?, data, context, Flags::Given(flags))
    }

    fn writedata(
        ep: *mut fid_ep, buf: Opaque, len: usize, desc: Opaque, data: u64,
        _to: u64, addr: u64, key: u64, context: Opaque,
    ) -> isize {
        let (buffers, flags) = (one(buf, len, desc), Flags::Default(FI_REMOTE_CQ_DATA));
        transmit(ep, Write(&target(addr, key, &buffers)), &buffers, data, context, flags)
    }

    fn inject_write(ep: *mut fid_ep, buf: Opaque, len: usize, _to: u64, addr: u64, key: u64) -> isize {
        let buffers = one(buf, len, NONE);
        transmit(ep, Write(&target(addr, key, &buffers)), &buffers, 0, NONE, Flags::Inject(0))
    }

    fn inject_writedata(ep: *mut fid_ep, buf: Opaque, len: usize, data: u64, _to: u64, addr: u64, key: u64) -> isize {
        let (buffers, flags) = (one(buf, len, NONE), Flags::Inject(FI_REMOTE_CQ_DATA));
        transmit(ep, Write(&target(addr, key, &buffers)), &buffers, data, NONE, flags)
    }
}
