//! Opening, binding, enabling and closing an active endpoint.

use std::ffi::{c_int, c_void};
use std::sync::Arc;

use parking_lot::MutexGuard;
use vipl::provider::{self, Handle};
use vipl::runtime::libfabric::*;

use super::cq::CompletionQueue;
use super::domain::OpenDomain;
use super::eq::EventQueue;
use super::hints::{DEFAULT_QUEUE_SIZE, MAX_QUEUE_SIZE, RX_FLAGS, TX_FLAGS};
use super::info::attributes_of;
use super::object::{self, Class, Object, UNSUPPORTED, check_flags, unknown_command, unsupported};
use super::passive::{OpenPassive, OpenRequest};
use super::{address, cm, messages};
use crate::connect::MAX_DATA;
use crate::domain::{Domain, Tables};
use crate::endpoint::{Connection, Endpoint};
use crate::error::{Errno, Result, refusal};
use crate::events::Source;
use crate::executor::Executor;
use crate::transfer::{Direction, Transfers};

/// The program's hold on an endpoint, which itself lies in the domain's table.
pub struct OpenEndpoint {
    pub domain: Arc<Domain>,
    pub executor: Arc<Executor>,
    pub key: usize,
    fid: usize,
}

impl Class for OpenEndpoint {
    type Head = fid_ep;
    const CLASS: usize = FI_CLASS_EP;

    fn ops() -> &'static fi_ops {
        static OPS: fi_ops = fi_ops { bind, control, ..object::ops(close) };
        &OPS
    }
}

/// Passive endpoints have it too.
pub static EP_OPS: fi_ops_ep = fi_ops_ep {
    size: size_of::<fi_ops_ep>(),
    // VIA cannot take a descriptor back.
    cancel: unsupported,
    getopt,
    setopt,
    tx_ctx: unsupported,
    rx_ctx: unsupported,
    rx_size_left: unsupported,
    tx_size_left: unsupported,
};

impl OpenEndpoint {
    /// Locks the domain. It fails after the close: see `Completions::closed`.
    #[inline(always)]
    pub fn lock(&self) -> Result<MutexGuard<'_, Tables>> {
        let tables = self.domain.tables.lock();
        match tables.endpoints.get(self.key) {
            Some(endpoint) if endpoint.source.fid == self.fid => Ok(tables),
            _ => Err(Errno(libc::ENOTCONN)),
        }
    }

    fn bind_cq(&self, endpoint: &mut Endpoint, queue: &CompletionQueue, flags: u64) -> Result<()> {
        check_flags(flags, FI_SEND | FI_RECV | FI_SELECTIVE_COMPLETION)?;
        if !Arc::ptr_eq(&queue.domain, &self.domain) {
            return Err(refusal(FI_EDOMAIN, "the completion queue belongs to another domain"));
        }
        let Transfers { send, recv, .. } = &mut endpoint.transfers;
        let mut directions = vec![(FI_SEND, send), (FI_RECV, recv)];
        directions.retain(|(flag, _)| flags & flag != 0);
        if directions.is_empty() || directions.iter().any(|(_, direction)| direction.cq.is_some()) {
            return Err(refusal(libc::EINVAL, "a direction takes exactly one completion queue"));
        }
        for (_, direction) in directions {
            direction.cq = Some(queue.key);
            direction.is_selective = flags & FI_SELECTIVE_COMPLETION != 0;
        }
        Ok(())
    }
}

/// What is still posted is reported as cancelled, since `ofi_rxm` frees its buffers only then.
fn close_endpoint(object: Box<Object<OpenEndpoint>>) -> Result<()> {
    let (domain, key) = (object.body.domain.clone(), object.body.key);
    let mut tables = domain.tables.lock();
    let mut endpoint = tables.endpoints.remove(key);
    let vi = endpoint.transfers.vi;
    tables.keys.remove(&vi);
    endpoint.shut_down(&mut tables.shared);
    if let Some(events) = &endpoint.events {
        events.withdraw(endpoint.source.fid);
    }
    if let Some(cq) = endpoint.transfers.recv.cq {
        tables.shared.cqs[cq].closed.push(object);
    }
    // A destroy waits for the error handler, which may be waiting for this lock.
    drop(tables);
    if vi != Handle::NULL {
        provider::destroy_vi(vi)?;
    }
    Ok(())
}

fn direction(size: usize, flags: u64, known_flags: u64) -> Result<Direction> {
    check_flags(flags, known_flags)?;
    match size {
        0 => Ok(Direction::new(DEFAULT_QUEUE_SIZE, flags)),
        1..=MAX_QUEUE_SIZE => Ok(Direction::new(size, flags)),
        _ => Err(refusal(libc::EINVAL, format_args!("a queue's size is at most {MAX_QUEUE_SIZE}"))),
    }
}

/// `FI_GETOPSFLAG` and `FI_SETOPSFLAG`, whose flags also name the direction.
fn default_flags(transfers: &mut Transfers, command: c_int, flags: &mut u64) -> Result<()> {
    let (direction, known) = match *flags & (FI_SEND | FI_RECV) {
        FI_SEND => (&mut transfers.send, FI_SEND | TX_FLAGS),
        FI_RECV => (&mut transfers.recv, FI_RECV | RX_FLAGS),
        _ => return Err(refusal(libc::EINVAL, "the flags must name one direction")),
    };
    if command == FI_GETOPSFLAG {
        *flags = direction.default_flags;
    } else {
        check_flags(*flags, known)?;
        direction.default_flags = *flags & !(FI_SEND | FI_RECV);
    }
    Ok(())
}

entry_points! {
    pub fn open(domain: *mut fid_domain, info: *mut fi_info, result: *mut *mut fid_ep, context: Opaque) -> c_int {
        let (OpenDomain { domain, executor, .. }, info) = (object::body(domain), &*info);
        let wanted = attributes_of(info);
        if wanted.ep.r#type > FI_EP_MSG {
            return Err(refusal(libc::EINVAL, "the only type of endpoint is FI_EP_MSG"));
        }
        let send = direction(wanted.tx.size, wanted.tx.op_flags, TX_FLAGS)?;
        let recv = direction(wanted.rx.size, wanted.rx.op_flags, RX_FLAGS)?;
        let mut name = address::own_name(address::read(info.src_addr)?, domain.nic.host()?);
        let (mut peer, mut request) = (address::read(info.dest_addr)?, None);
        if let Some(open) = object::find::<OpenRequest>(info.handle) {
            (peer, request) = (Some(open.peer), Some(open.claim(info.handle)?));
        } else if let Some(passive) = object::find::<OpenPassive>(info.handle) {
            name = passive.name();
        }
        let others = (&raw const UNSUPPORTED).cast();
        let head = fid_ep {
            ops: &EP_OPS,
            cm: &cm::CM_OPS,
            msg: &messages::MSG_OPS,
            rma: &messages::RMA_OPS,
            tagged: others,
            atomic: others,
            collective: others,
            ..Default::default()
        };
        *result = object::open(head, context, |fid| {
            let key = domain.tables.lock().endpoints.insert(Endpoint {
                source: Source { fid, context: context as usize },
                name,
                peer,
                request,
                events: None,
                connection: Connection::Disabled,
                transfers: Transfers::new(send, recv),
            });
            OpenEndpoint { domain: domain.clone(), executor: executor.clone(), key, fid }
        });
        Ok(())
    }

    fn close(fid: *mut fid) -> c_int {
        close_endpoint(object::take(fid))
    }

    fn bind(fid: *mut fid, other: *mut fid, flags: u64) -> c_int {
        let open = object::body::<OpenEndpoint>(fid);
        let endpoint = &mut open.lock()?.endpoints[open.key];
        endpoint.require(Connection::Disabled)?;
        if let Some(queue) = object::find::<CompletionQueue>(other) {
            open.bind_cq(endpoint, queue, flags)
        } else if let Some(queue) = object::find::<EventQueue>(other) {
            endpoint.events = Some(queue.events.clone());
            Ok(())
        } else {
            Err(refusal(libc::ENOSYS, "an endpoint takes only this provider's queues"))
        }
    }

    fn control(fid: *mut fid, command: c_int, argument: Opaque) -> c_int {
        let open = object::body::<OpenEndpoint>(fid);
        let mut tables = open.lock()?;
        match command {
            FI_ENABLE => tables.enable(&open.domain.nic, open.key),
            FI_GETOPSFLAG | FI_SETOPSFLAG => {
                default_flags(&mut tables.endpoints[open.key].transfers, command, &mut *argument.cast())
            }
            _ => Err(unknown_command(command)),
        }
    }

    fn getopt(_fid: *mut fid, level: c_int, name: c_int, value: Opaque, len: *mut usize) -> c_int {
        if (level, name) != (FI_OPT_ENDPOINT, FI_OPT_CM_DATA_SIZE) {
            return Err(Errno(libc::ENOPROTOOPT));
        }
        if len.replace(size_of::<usize>()) < size_of::<usize>() {
            return Err(Errno(FI_ETOOSMALL));
        }
        *value.cast() = MAX_DATA;
        Ok(())
    }

    fn setopt(_fid: *mut fid, _level: c_int, _name: c_int, _value: *const c_void, _len: usize) -> c_int {
        Err::<(), _>(Errno(libc::ENOPROTOOPT))
    }
}
