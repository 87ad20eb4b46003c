//! Connection attempts. The connection manager makes them, and each holds a reference on its VI.

use std::sync::Arc;
use std::task::{Poll, Waker};
use std::time::Duration;

use super::listen::remove_request;
use crate::connect::id::{Id, new_id};
use crate::connect::names::address::{Address, Discriminator};
use crate::connect::request::{Command, ConnectParams, Mode};
use crate::os::park::deadline_after;
use crate::provider::listener::Request;
use crate::provider::object::{Object, stale};
use crate::provider::progress::with_attempt;
use crate::provider::vi::{ConnectResult, Vi, with_vi};
use crate::provider::wait::block_on_vi;
use crate::via::attributes::ViAttributes;
use crate::via::error::{Error, Result};
use crate::via::handle::Handle;

/// A connection attempt that has begun. Its result is the attributes of the peer's VI.
#[derive(Debug)]
pub struct Attempt {
    vi: Handle,
    id: Id,
    result: ConnectResult,
}

impl Attempt {
    /// `VipConnectRequest`, or with `is_peer`, `VipConnectPeerRequest`.
    pub fn start(
        handle: Handle,
        is_peer: bool,
        local: Discriminator,
        remote: Address,
        timeout: Option<Duration>,
    ) -> Result<Self> {
        with_attempt(handle, |vi| {
            if timeout == Some(Duration::ZERO) {
                return Err(Error::parameter("a connection request needs a timeout above 0"));
            }
            vi.check_idle()?;
            let (id, mode) = (new_id(), if is_peer { Mode::Peer } else { Mode::Client });
            let (attributes, deadline) = (vi.endpoint.attributes, deadline_after(timeout));
            let params = ConnectParams { vi: handle, attributes, mode, local, remote, deadline };
            let result = vi.begin_attempt(id, Command::Connect(id, params));
            if is_peer {
                vi.peer_request = Some(result.clone());
            }
            Ok(Self { vi: handle, id, result })
        })?
    }

    /// `VipConnectAccept`. If this fails, the request can still be accepted or rejected.
    pub fn accept(request: Handle, handle: Handle) -> Result<Self> {
        let device = Request::lock(request)?.owner.context.device.clone();
        let attempt = with_attempt(handle, |vi| {
            if !Arc::ptr_eq(&device, &vi.owner.context.device) {
                return Err(Error::parameter("the request and the VI belong to different NICs"));
            }
            let mut locked = Request::lock(request)?;
            let pending = locked.pending.as_ref().ok_or_else(|| stale(Request::KIND))?;
            vi.check_idle()?;
            let (id, attributes) = (pending.id, vi.endpoint.attributes);
            attributes.matches(&pending.attributes).map_err(Error::logged)?;
            locked.pending = None;
            drop(locked);
            let result = vi.begin_attempt(id, Command::Accept { id, vi: handle, attributes });
            Ok(Self { vi: handle, id, result })
        })??;
        // The request may have come through another handle of the device, with a mutex of its own.
        let _ = remove_request(request);
        Ok(attempt)
    }

    /// Gives the result, or has `waker` called when there is one.
    pub fn poll(&self, waker: &Waker) -> Poll<Result<ViAttributes>> {
        with_vi(self.vi, |vi| poll_result(&self.result, vi, waker))?
    }

    /// Makes the VI idle again, unless the attempt has ended.
    pub fn cancel(&self) {
        let _ = with_attempt(self.vi, |vi| {
            if vi.connection.attempt().is_some_and(|attempt| attempt.id == self.id) {
                vi.cancel_attempt(Error::state("the attempt was cancelled"));
            }
        });
    }

    /// Sleeps until there is a result.
    pub fn wait(&self) -> Result<ViAttributes> {
        wait_for(self.vi, &self.result)
    }
}

fn poll_result(outcome: &ConnectResult, vi: &mut Vi, waker: &Waker) -> Poll<Result<ViAttributes>> {
    if let Some(result) = outcome.get() {
        return Poll::Ready(result.clone());
    }
    vi.completions.changes.add(waker);
    Poll::Pending
}

fn wait_for(vi: Handle, outcome: &ConnectResult) -> Result<ViAttributes> {
    let waited = block_on_vi(vi, None, |vi, waker| poll_result(outcome, vi, waker));
    // The VI may have been disconnected and destroyed before this thread came to look.
    outcome.get().cloned().unwrap_or_else(|| waited.and(Err(stale(Vi::KIND))))
}

/// `VipConnectAccept`.
pub fn accept(request: Handle, vi: Handle) -> Result<()> {
    Attempt::accept(request, vi)?.wait().map(drop)
}

fn peer_request(vi: Handle) -> Result<ConnectResult> {
    with_vi(vi, |vi| vi.peer_request.clone())?
        .ok_or_else(|| Error::state("the VI has no peer request"))
}

/// A failure is reported once. A success is reported for as long as the connection lasts.
fn collect(
    vi: Handle,
    outcome: &ConnectResult,
    result: Result<ViAttributes>,
) -> Result<ViAttributes> {
    if result.is_err() {
        let _ = with_vi(vi, |vi| vi.peer_request.take_if(|current| Arc::ptr_eq(current, outcome)));
    }
    result
}

/// `VipConnectPeerDone`. `None` means that the request is still pending.
pub fn peer_done(vi: Handle) -> Result<Option<ViAttributes>> {
    let outcome = peer_request(vi)?;
    outcome.get().cloned().map(|result| collect(vi, &outcome, result)).transpose()
}

/// `VipConnectPeerWait`.
pub fn peer_wait(vi: Handle) -> Result<ViAttributes> {
    let outcome = peer_request(vi)?;
    collect(vi, &outcome, wait_for(vi, &outcome))
}
