//! Waiting for connection requests. `VipConnectWait` is a listener that takes one request.

use std::os::fd::RawFd;
use std::sync::Arc;
use std::task::{Poll, Waker};
use std::time::Duration;

use super::work::event_fd;
use crate::connect::backlog::{Backlog, ConnectRequest};
use crate::connect::names::address::{Address, Discriminator};
use crate::connect::request::Command;
use crate::os::park::{Deadline, block_on, block_until, deadline_after};
use crate::os::poller::has_spare_fds;
use crate::provider::listener::{Listener, Request};
use crate::provider::nic::Nic;
use crate::provider::object::{Object, stale};
use crate::provider::process::{Blocked, check_awake};
use crate::provider::wait::timed_out;
use crate::via::attributes::ViAttributes;
use crate::via::error::{Error, ErrorKind, Result};
use crate::via::handle::Handle;

/// A connection request.
#[derive(Clone, Debug)]
pub struct RequestInfo {
    /// `VIP_CONN_HANDLE`.
    pub request: Handle,
    /// The requester's host, and its own discriminator.
    pub from: Address,
    /// Our own host address.
    pub to: std::net::SocketAddr,
    /// The attributes of its VI.
    pub attributes: ViAttributes,
}

fn open(nic: Handle, discriminator: Discriminator, room: usize) -> Result<Handle> {
    let (nic, backlog) = (Nic::find(nic)?, Backlog::new(discriminator, room));
    let mut tables = nic.tables()?;
    check_awake()?;
    let make = |_, owner| Listener { owner, backlog: backlog.clone() };
    let handle = nic.insert(&mut tables.listeners, make, |listener| listener)?;
    nic.context.device.mailbox.command(Command::Listen(backlog.clone()));
    drop(tables);
    // Once this returns, a request that was being held has been handed over, and none can miss us.
    let failure = block_on(|waker| {
        backlog.with(|contents| {
            if contents.is_attached || !Listener::is_live(handle) {
                return Poll::Ready(contents.failure.take());
            }
            contents.readiness.sleepers.add(waker);
            Poll::Pending
        })
    });
    match failure {
        Some(failure) => close_listener(handle).and(Err(failure)),
        None => Ok(handle),
    }
}

/// `VipxListen`: waits on a discriminator until the listener is closed.
pub fn listen(nic: Handle, discriminator: Discriminator) -> Result<Handle> {
    let _blocked = Blocked::new();
    open(nic, discriminator, usize::MAX)
}

/// `VipxCloseListener`. Requests that nobody has taken go on to any other waiter.
pub fn close_listener(handle: Handle) -> Result<()> {
    let (nic, _) = Nic::of::<Listener>(handle)?;
    let mut tables = nic.tables()?;
    let listener = tables.listeners.remove(nic.key_of::<Listener>(handle)?).into_inner();
    drop(tables);
    listener.close();
    Ok(())
}

fn backlog_of(handle: Handle) -> Result<Arc<Backlog>> {
    Ok(Listener::lock(handle)?.backlog.clone())
}

/// Takes a request. If there is none, `waker` is called when there may be.
pub fn listener_poll(handle: Handle, waker: Option<&Waker>) -> Poll<Result<RequestInfo>> {
    let (nic, _) = Nic::of::<Listener>(handle)?;
    let taken = backlog_of(handle)?.with(|contents| {
        contents.failure.take_if(|_| contents.failure_may_be_over && has_spare_fds());
        if let Some(pending) = contents.requests.pop_front() {
            return Poll::Ready(Ok(pending));
        }
        if let Some(failure) = contents.failure.take() {
            return Poll::Ready(Err(failure));
        }
        // A close kills the handle first, and then wakes the sleepers under this lock.
        if !Listener::is_live(handle) {
            return Poll::Ready(Err(stale(Listener::KIND)));
        }
        contents.readiness.lower();
        if let Some(waker) = waker {
            contents.readiness.sleepers.add(waker);
        }
        Poll::Pending
    });
    taken.map(|taken| hand_over(&nic, taken?))
}

fn hand_over(nic: &Nic, pending: ConnectRequest) -> Result<RequestInfo> {
    let ConnectRequest { id, from, attributes } = pending.clone();
    let registered = nic.tables().and_then(|mut tables| {
        let make = |_, owner| Request { owner, pending: Some(pending) };
        let request = nic.insert(&mut tables.requests, make, |request| request)?;
        Ok(RequestInfo { request, from, to: nic.context.device.config.lock().host, attributes })
    });
    registered.inspect_err(|_| nic.context.device.mailbox.command(Command::Cancel(id)))
}

/// Takes back a waker that is no longer waiting.
pub fn forget_listener_waker(handle: Handle, waker: &Waker) {
    if let Ok(backlog) = backlog_of(handle) {
        backlog.with(|contents| contents.readiness.sleepers.remove(waker));
    }
}

fn wait_until(handle: Handle, deadline: Deadline) -> Result<RequestInfo> {
    let device = Listener::lock(handle)?.owner.context.device.clone();
    device.mailbox.check_fds().map_err(|error| Error::system("wait for a request", &error))?;
    let (_blocked, mut used) = (Blocked::new(), None);
    let result =
        block_until(deadline, |waker| listener_poll(handle, Some(used.insert(waker.clone()))));
    if let Some(waker) = used {
        forget_listener_waker(handle, &waker);
    }
    result.unwrap_or_else(|| Err(timed_out("a connection request")))
}

/// `VipxListenerWait`.
pub fn listener_wait(listener: Handle, timeout: Option<Duration>) -> Result<RequestInfo> {
    wait_until(listener, deadline_after(timeout))
}

/// `VipConnectWait`.
pub fn connect_wait(
    nic: Handle,
    discriminator: Discriminator,
    timeout: Option<Duration>,
) -> Result<RequestInfo> {
    let (_blocked, deadline) = (Blocked::new(), deadline_after(timeout));
    let listener = open(nic, discriminator, 1)?;
    let info = wait_until(listener, deadline).or_else(|error| {
        // Shut the backlog before the last look, so that no request slips in behind it.
        backlog_of(listener)?.with(|contents| contents.room = 0);
        match listener_poll(listener, None) {
            Poll::Ready(Ok(info)) => Ok(info),
            _ => Err(error),
        }
    });
    close_listener(listener).and(info)
}

/// `VipxListenerReachable`.
pub fn listener_reachable(listener: Handle) -> Result<()> {
    match backlog_of(listener)?.with(|contents| contents.port_failure.clone()) {
        Some(why) => {
            Err(Error::new(ErrorKind::NotReachable, format!("other hosts cannot connect: {why}")))
        }
        None => Ok(()),
    }
}

/// `VipxListenerEventFd`.
pub fn listener_event(listener: Handle) -> Result<RawFd> {
    backlog_of(listener)?.with(|contents| event_fd(&mut contents.readiness))
}

pub(super) fn remove_request(handle: Handle) -> Result<Box<Request>> {
    let (nic, _) = Nic::of::<Request>(handle)?;
    let mut tables = nic.tables()?;
    Ok(tables.requests.remove(nic.key_of::<Request>(handle)?).into_inner())
}

/// `VipConnectReject`.
pub fn reject(request: Handle) -> Result<()> {
    let Request { owner, pending } = *remove_request(request)?;
    let pending = pending.ok_or_else(|| stale(Request::KIND))?;
    owner.context.device.mailbox.command(Command::Reject(pending.id));
    Ok(())
}
