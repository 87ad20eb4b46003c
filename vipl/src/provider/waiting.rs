//! Waiting for connection requests. `VipConnectWait` is a listener that takes one request.

use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::sync::Arc;
use std::task::{Poll, Waker};
use std::time::Duration;

use super::blocking::{Blocked, timed_out};
use super::nic::{Nic, Object, Owner, PROCESS, object, stale};
use crate::connect::address::{Address, Discriminator};
use crate::connect::backlog::{Backlog, ConnectRequest};
use crate::connect::request::Command;
use crate::os::park::{Deadline, block_on, block_until, deadline_after};
use crate::os::poller::has_spare_descriptors;
use crate::via::attributes::ViAttributes;
use crate::via::error::{Error, Result};
use crate::via::handle::Handle;

pub(super) struct Listener {
    owner: Owner,
    pub(super) backlog: Arc<Backlog>,
}

object!(Listener, "listener");

/// A request that the program has been given, and has not answered.
pub(super) struct Request {
    owner: Owner,
    pub(super) offer: ConnectRequest,
}

object!(Request, "connection request");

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
    PROCESS.get().check_awake()?;
    let handle = Listener::register(&nic, tables.listeners.vacant_key(), |_, owner| Listener {
        owner,
        backlog: backlog.clone(),
    })?;
    tables.listeners.insert(handle);
    nic.device.mailbox.command(Command::Listen(backlog.clone()));
    drop(tables);
    // Once this returns, a request that was being held has been handed over, and none can miss us.
    let failure = block_on(|waker| {
        backlog.with(|contents| {
            if contents.is_attached || !Listener::slots().is_live(handle) {
                return Poll::Ready(contents.failure.take());
            }
            contents.readiness.sleepers.add(waker);
            Poll::Pending
        })
    });
    failure.map_or(Ok(handle), |failure| close_listener(handle).and(Err(failure)))
}

/// `VipxListen`: claims a discriminator until the listener is closed.
pub fn listen(nic: Handle, discriminator: Discriminator) -> Result<Handle> {
    let _blocked = Blocked::new();
    open(nic, discriminator, usize::MAX)
}

impl Listener {
    /// The handle is dead already.
    pub(super) fn close(&self) {
        self.backlog.update(|contents| {
            contents.room = 0;
            contents.readiness.drop_event();
        });
        self.owner.nic.device.mailbox.command(Command::Unlisten(self.backlog.clone()));
    }
}

/// `VipxCloseListener`. Requests that nobody has taken go on to any other waiter.
pub fn close_listener(handle: Handle) -> Result<()> {
    let owner = Listener::owner_of(handle)?;
    let mut tables = owner.nic.tables()?;
    let listener = Listener::slots().take(handle).ok_or_else(|| stale(Listener::KIND))?;
    tables.listeners.remove(owner.key);
    drop(tables);
    listener.close();
    Ok(())
}

fn backlog_of(handle: Handle) -> Result<(Arc<Nic>, Arc<Backlog>)> {
    Listener::lock(handle).map(|listener| (listener.owner.nic.clone(), listener.backlog.clone()))
}

/// Takes a request. If there is none, `waker` is called when there may be.
pub fn listener_poll(handle: Handle, waker: Option<&Waker>) -> Poll<Result<RequestInfo>> {
    let (nic, backlog) = backlog_of(handle)?;
    let taken = backlog.with(|contents| {
        contents.failure.take_if(|_| contents.failure_may_be_over && has_spare_descriptors());
        // A close kills the handle first, and then wakes the sleepers under this lock.
        let closed = || (!Listener::slots().is_live(handle)).then(|| stale(Listener::KIND));
        let taken = contents
            .requests
            .pop_front()
            .map(Ok)
            .or_else(|| contents.failure.take().or_else(closed).map(Err));
        if taken.is_none() {
            contents.readiness.lower();
            waker.inspect(|waker| contents.readiness.sleepers.add(waker));
        }
        taken
    });
    taken.map_or(Poll::Pending, |taken| Poll::Ready(taken.and_then(|offer| hand_over(&nic, offer))))
}

fn hand_over(nic: &Arc<Nic>, offer: ConnectRequest) -> Result<RequestInfo> {
    let ConnectRequest { call, from, attributes } = offer.clone();
    let registered = nic.tables().and_then(|mut tables| {
        let request = Request::register(nic, tables.requests.vacant_key(), |_, owner| Request {
            owner,
            offer,
        })?;
        tables.requests.insert(request);
        Ok(RequestInfo { request, from, to: nic.device.config.lock().host, attributes })
    });
    registered.inspect_err(|_| nic.device.mailbox.command(Command::Cancel(call)))
}

/// Takes back a waker that is no longer waiting.
pub fn forget_listener_waker(handle: Handle, waker: &Waker) {
    if let Ok((_, backlog)) = backlog_of(handle) {
        backlog.with(|contents| contents.readiness.sleepers.remove(waker));
    }
}

fn wait_until(handle: Handle, deadline: Deadline) -> Result<RequestInfo> {
    let (_blocked, mut used) = (Blocked::new(), None);
    let result =
        block_until(deadline, |waker| listener_poll(handle, Some(used.insert(waker.clone()))));
    used.inspect(|waker| forget_listener_waker(handle, waker));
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
        backlog_of(listener)?.1.with(|contents| contents.room = 0);
        match listener_poll(listener, None) {
            Poll::Ready(Ok(info)) => Ok(info),
            _ => Err(error),
        }
    });
    close_listener(listener).and(info)
}

/// `VipxListenerEventFd`.
pub fn listener_event(listener: Handle) -> Result<RawFd> {
    let (_, backlog) = backlog_of(listener)?;
    PROCESS.get().check_awake()?;
    let flag = backlog
        .with(|contents| contents.readiness.event())
        .map_err(|error| Error::system("make an event descriptor", &error))?;
    Ok(flag.as_fd().as_raw_fd())
}

/// `VipConnectReject`.
pub fn reject(request: Handle) -> Result<()> {
    let owner = Request::owner_of(request)?;
    let mut tables = owner.nic.tables()?;
    let taken = Request::slots().take(request).ok_or_else(|| stale(Request::KIND))?;
    tables.requests.remove(owner.key);
    owner.nic.device.mailbox.command(Command::Reject(taken.offer.call));
    Ok(())
}
