//! Passive endpoints, and the connection requests that come to them.

use std::ffi::{c_int, c_void};
use std::future::poll_fn;
use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use vipl::provider::{self, Discriminator, Handle, RequestInfo};
use vipl::runtime::libfabric::*;

use super::address;
use super::cm::connection_data;
use super::endpoint::EP_OPS;
use super::eq::EventQueue;
use super::fabric::Fabric;
use super::object::{self, Class, unknown_command, unsupported};
use crate::connect;
use crate::endpoint::Request;
use crate::error::{Errno, Result, refusal};
use crate::events::{Event, Events, Source};
use crate::executor::Executor;
use crate::library::functions;
use crate::nic::Nic;

struct Passive {
    source: Source,
    nic: Arc<Nic>,
    /// Each request comes with a copy of it.
    info: Info,
    name: SocketAddr,
    /// The reservation of the name's port.
    port: Option<OwnedFd>,
    events: Option<Arc<Events>>,
    listener: Option<Handle>,
}

/// The program's hold on a passive endpoint, which it shares with the task that takes the requests.
pub struct OpenPassive {
    passive: Arc<Mutex<Passive>>,
    executor: Arc<Executor>,
}

impl Class for OpenPassive {
    type Head = fid_pep;
    const CLASS: usize = FI_CLASS_PEP;

    fn ops() -> &'static fi_ops {
        static OPS: fi_ops = fi_ops { bind, control, ..object::ops(close) };
        &OPS
    }
}

impl OpenPassive {
    pub fn name(&self) -> SocketAddr {
        self.passive.lock().name
    }
}

/// The `handle` of a request's `fi_info`. It is freed when the request is accepted or rejected.
pub struct OpenRequest {
    handle: Handle,
    nic: Weak<Nic>,
    pub peer: SocketAddr,
}

impl Class for OpenRequest {
    type Head = fid;
    const CLASS: usize = FI_CLASS_CONNREQ;

    fn ops() -> &'static fi_ops {
        static OPS: fi_ops = object::ops(close_request);
        &OPS
    }
}

impl OpenRequest {
    /// For the endpoint that is to accept it.
    pub fn claim(&self, fid: *mut fid) -> Result<Request> {
        let closed = || refusal(libc::ECONNABORTED, "the request's passive endpoint is closed");
        let nic = self.nic.upgrade().ok_or_else(closed)?;
        Ok(Request { handle: self.handle, _nic: nic, fid: fid as usize })
    }
}

static CM_OPS: fi_ops_cm = fi_ops_cm {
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

extern "C" fn getpeer(_: *mut fid_ep, _: Opaque, _: *mut usize) -> c_int {
    unsupported() as c_int
}

extern "C" fn connect(_: *mut fid_ep, _: *const c_void, _: *const c_void, _: usize) -> c_int {
    unsupported() as c_int
}

extern "C" fn accept(_: *mut fid_ep, _: *const c_void, _: usize) -> c_int {
    unsupported() as c_int
}

extern "C" fn shutdown(_: *mut fid_ep, _: u64) -> c_int {
    unsupported() as c_int
}

impl Passive {
    fn listen(&mut self) -> Result<Handle> {
        if self.events.is_none() {
            return Err(refusal(FI_ENOEQ, "the passive endpoint has no event queue"));
        }
        self.check_not_listening()?;
        if self.port.is_none() {
            self.port = Some(address::reserve_port(&mut self.name)?);
        }
        let discriminator =
            Discriminator::new(connect::discriminator(self.name.port()).as_bytes())?;
        Ok(*self.listener.insert(provider::listen(self.nic.handle, discriminator)?))
    }

    fn check_not_listening(&self) -> Result<()> {
        match self.listener {
            None => Ok(()),
            Some(_) => Err(refusal(FI_EOPBADSTATE, "the passive endpoint is listening already")),
        }
    }

    fn announce(&self, request: &RequestInfo) -> Result<Event> {
        let stranger = || refusal(libc::EINVAL, "a requester is not a libfabric endpoint");
        let (peer, data) = connect::read_request(&request.from).ok_or_else(stranger)?;
        let open = OpenRequest { handle: request.request, nic: Arc::downgrade(&self.nic), peer };
        // SAFETY: both lists are ours, and their addresses come from `malloc`.
        let info = unsafe {
            let copy = Info::copy(functions(), self.info.as_ptr()).ok_or(Errno(libc::ENOMEM))?;
            let info = &mut *copy.as_ptr();
            address::replace(&mut info.src_addr, &mut info.src_addrlen, self.name)?;
            address::replace(&mut info.dest_addr, &mut info.dest_addrlen, peer)?;
            info.handle = object::open(fid::default(), std::ptr::null_mut(), |_| open);
            Some(copy)
        };
        Ok(Event::Connection { kind: FI_CONNREQ, source: self.source, info, data: data.into() })
    }

    /// Rejects the requests that the program has not seen.
    fn close(&mut self) {
        if let Some(listener) = self.listener.take() {
            let _ = provider::close_listener(listener);
        }
        self.port = None;
        let Some(events) = self.events.take() else { return };
        for event in events.withdraw(self.source.fid) {
            if let Event::Connection { info: Some(info), .. } = event {
                // SAFETY: the handle is from `announce`, and nobody else has had it.
                unsafe { close_request((*info.as_ptr()).handle) };
            }
        }
    }
}

async fn take_requests(passive: Arc<Mutex<Passive>>, listener: Handle) {
    loop {
        let taken =
            poll_fn(|context| provider::listener_poll(listener, Some(context.waker()))).await;
        let passive = passive.lock();
        let Some(events) = &passive.events else {
            // Accepted endpoints keep the NIC open, and a requester waits without limit.
            if let Ok(request) = taken {
                let _ = provider::reject(request.request);
            }
            return;
        };
        match taken {
            Ok(request) => match passive.announce(&request) {
                Ok(event) => events.push(event),
                Err(_) => _ = provider::reject(request.request),
            },
            Err(error) => {
                let is_gone = error.kind() == vipl::ErrorKind::InvalidParameter;
                events.push(Event::Failure {
                    error: error.into(),
                    source: passive.source,
                    data: Vec::new(),
                });
                if is_gone {
                    return;
                }
            }
        }
    }
}

entry_points! {
    pub fn open(fabric: *mut fid_fabric, info: *mut fi_info, result: *mut *mut fid_pep, context: Opaque) -> c_int {
        let executor = object::body::<Fabric>(fabric).executor.clone();
        let nic = Nic::open()?;
        let name = address::own_name(address::read((*info).src_addr)?, nic.host()?);
        let info = Info::copy(functions(), info).ok_or(Errno(libc::ENOMEM))?;
        let head = fid_pep { ops: &EP_OPS, cm: &CM_OPS, ..Default::default() };
        *result = object::open(head, context, |fid| {
            let source = Source { fid, context: context as usize };
            let passive = Passive { source, nic, info, name, port: None, events: None, listener: None };
            OpenPassive { passive: Arc::new(Mutex::new(passive)), executor }
        });
        Ok(())
    }

    fn close(fid: *mut fid) -> c_int {
        object::take::<OpenPassive>(fid).body.passive.lock().close();
        Ok(())
    }

    fn close_request(fid: *mut fid) -> c_int {
        // An endpoint that was made for it and then closed has rejected it already.
        let _ = provider::reject(object::take::<OpenRequest>(fid).body.handle);
        Ok(())
    }

    fn bind(fid: *mut fid, other: *mut fid, _flags: u64) -> c_int {
        let Some(queue) = object::find::<EventQueue>(other) else {
            return Err(refusal(libc::EINVAL, "a passive endpoint takes only an event queue"));
        };
        let mut passive = object::body::<OpenPassive>(fid).passive.lock();
        passive.check_not_listening()?;
        passive.events = Some(queue.events.clone());
        Ok(())
    }

    fn control(_fid: *mut fid, command: c_int, _argument: Opaque) -> c_int {
        // The backlog has no limit.
        if command == FI_BACKLOG { Ok(()) } else { Err(unknown_command(command)) }
    }

    fn setname(fid: *mut fid, name: Opaque, _len: usize) -> c_int {
        let mut passive = object::body::<OpenPassive>(fid).passive.lock();
        passive.check_not_listening()?;
        let mut name = address::own_name(address::read(name)?, passive.nic.host()?);
        passive.port = None;
        passive.port = Some(address::reserve_port(&mut name)?);
        passive.name = name;
        Ok(())
    }

    fn getname(fid: *mut fid, buffer: Opaque, len: *mut usize) -> c_int {
        address::write(object::body::<OpenPassive>(fid).name(), buffer, len)
    }

    fn listen(pep: *mut fid_pep) -> c_int {
        let OpenPassive { passive, executor } = object::body(pep);
        let listener = passive.lock().listen()?;
        executor.spawn(take_requests(passive.clone(), listener));
        Ok(())
    }

    fn reject(pep: *mut fid_pep, handle: *mut fid, data: *const c_void, len: usize) -> c_int {
        let OpenPassive { passive, executor } = object::body(pep);
        let Some(request) = object::find::<OpenRequest>(handle) else {
            return Err(refusal(libc::EINVAL, "the handle is not that of a connection request"));
        };
        let nic = passive.lock().nic.clone();
        if len != 0 && let Ok(task) = connect::reject_with_data(nic, request.handle, connection_data(data, len)) {
            executor.spawn(task);
        }
        close_request(handle);
        Ok(())
    }
}
