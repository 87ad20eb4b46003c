//! Waiting for connections.

use std::fmt;
use std::future::poll_fn;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use crate::api::live::nic::LiveNic;
use crate::api::task::waiter::Waiter;
use crate::provider::{self, Attempt, Discriminator, Handle, RequestInfo};
use crate::via::error::Result;
use crate::{Address, Nic, Refused, Vi, ViAttributes};

/// A claim on a discriminator. Requests queue up at it for as long as it exists.
///
/// ```
/// fn serve(nic: &vipl::Nic) -> vipl::Result<()> {
///     let listener = nic.listen("greeter")?;
///     loop {
///         let mut vi = nic.vi().create()?;
///         listener.wait(None)?.accept(&vi)?;
///         vi.send(b"hello".to_vec())?;
///     }
/// }
/// ```
#[doc(alias = "VIPX_LISTENER_HANDLE", alias = "VipxCloseListener")]
pub struct Listener {
    handle: Handle,
    discriminator: Discriminator,
    pub(crate) waiter: Waiter,
    pub(crate) nic: Nic,
}

impl Nic {
    /// Listens on a discriminator: any 64 bytes or fewer, such as the name of a service.
    #[doc(alias = "VipxListen")]
    pub fn listen(&self, discriminator: impl AsRef<[u8]>) -> Result<Listener> {
        let discriminator = Discriminator::new(discriminator.as_ref())?;
        let handle = provider::listen(self.handle(), discriminator.clone())?;
        let waiter = Waiter::new(handle, provider::forget_listener_waker);
        Ok(Listener { handle, discriminator, waiter, nic: self.clone() })
    }
}

impl Listener {
    fn request(&self, info: RequestInfo) -> Request {
        Request { info, _nic: self.nic.live().clone() }
    }

    /// The address at which clients reach it.
    pub fn local_addr(&self) -> Address {
        Address { host: self.nic.host(), discriminator: self.discriminator.clone() }
    }

    /// The requests as they come, each by a [`wait`](Self::wait) without a timeout. It never ends.
    pub fn incoming(&self) -> impl Iterator<Item = Result<Request>> {
        std::iter::repeat_with(|| self.wait(None))
    }

    /// Waits for a request.
    #[doc(alias = "VipConnectWait", alias = "VipxListenerWait")]
    pub fn wait(&self, timeout: impl Into<Option<Duration>>) -> Result<Request> {
        provider::listener_wait(self.handle, timeout.into()).map(|info| self.request(info))
    }

    /// Like [`wait`](Self::wait). Dropping the future loses no request.
    pub async fn wait_async(&self) -> Result<Request> {
        self.nic.live().use_async();
        let waiter = Waiter::new(self.handle, provider::forget_listener_waker);
        poll_fn(|context| waiter.poll(context, |waker| self.poll_with(waker))).await
    }

    /// Like [`wait_async`](Self::wait_async), for a future that you write yourself. Only the task
    /// that called it last is woken.
    pub fn poll_wait(&self, context: &mut Context<'_>) -> Poll<Result<Request>> {
        self.nic.live().use_async();
        self.waiter.poll(context, |waker| self.poll_with(waker))
    }

    pub(crate) fn poll_with(&self, waker: &Waker) -> Poll<Result<Request>> {
        provider::listener_poll(self.handle, Some(waker)).map_ok(|info| self.request(info))
    }

    /// Fails, with the reason, if only this host can connect. That is so while another program holds
    /// the NIC's port, which the listener then gets within about a second after it becomes free.
    #[doc(alias = "VipxListenerReachable")]
    pub fn check_reachable(&self) -> Result<()> {
        provider::listener_reachable(self.handle)
    }

    /// Takes a request, if there is one.
    pub fn poll(&self) -> Result<Option<Request>> {
        match provider::listener_poll(self.handle, None) {
            Poll::Ready(info) => Ok(Some(self.request(info?))),
            Poll::Pending => Ok(None),
        }
    }

    /// An fd for `poll` or `epoll`. When it is readable, call [`poll`](Self::poll) until that
    /// gives `None`.
    #[doc(alias = "VipxListenerEventFd")]
    pub fn event_fd(&self) -> Result<BorrowedFd<'_>> {
        // SAFETY: the fd stays open until the listener is closed, which the borrow prevents.
        provider::listener_event(self.handle).map(|fd| unsafe { BorrowedFd::borrow_raw(fd) })
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        let _ = provider::close_listener(self.handle);
    }
}

impl fmt::Debug for Listener {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Listener({})", self.handle)
    }
}

/// A request from a peer that has proved who it is. Dropping it rejects it.
#[doc(alias = "VIP_CONN_HANDLE")]
pub struct Request {
    info: RequestInfo,
    _nic: Arc<LiveNic>,
}

impl Request {
    /// The requester's host, and its own discriminator.
    pub fn peer(&self) -> &Address {
        &self.info.from
    }

    /// The attributes of the requester's VI.
    pub fn attributes(&self) -> ViAttributes {
        self.info.attributes
    }

    /// Connects an idle VI to the requester. If the VI is not idle or its attributes do not match,
    /// the request that comes back can still be accepted with another.
    #[doc(alias = "VipConnectAccept")]
    pub fn accept(self, vi: &Vi) -> Result<(), Refused<Self>> {
        Refused::unless(provider::accept(self.info.request, vi.live.handle), self)
    }

    /// Like [`accept`](Self::accept). Dropping the future ends the attempt, unless it has succeeded.
    pub async fn accept_async(self, vi: &Vi) -> Result<(), Refused<Self>> {
        let accepted = async {
            vi.live.await_attempt(Attempt::accept(self.info.request, vi.live.handle)?).await
        };
        Refused::unless(accepted.await.map(drop), self)
    }

    /// Like `accept`, but the caller waits for the result. A failure here rejects the request.
    pub(crate) fn start_accept(self, vi: &Vi) -> Result<Attempt> {
        Attempt::accept(self.info.request, vi.live.handle)
    }

    /// Tells the requester no.
    #[doc(alias = "VipConnectReject")]
    pub fn reject(self) {}
}

impl Drop for Request {
    fn drop(&mut self) {
        let _ = provider::reject(self.info.request);
    }
}

impl fmt::Debug for Request {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Request")
            .field("peer", self.peer())
            .field("attributes", &self.attributes())
            .finish()
    }
}
