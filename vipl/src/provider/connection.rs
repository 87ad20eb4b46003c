//! Connection attempts. The connection manager makes them, and the VI holds a count on itself meanwhile.

use std::task::{Poll, Waker};
use std::time::Duration;

use super::blocking::block_on_vi;
use super::nic::{Object, PROCESS, Tables, stale};
use super::vi::{Rejoin, Verdict, Vi, with_vi};
use super::waiting::Request;
use crate::connect::address::{Address, Discriminator};
use crate::connect::request::{Command, ConnectParams, Connection, Id, Mode, Outcome, new_id};
use crate::link::{End, Link};
use crate::os::park::deadline_after;
use crate::transport::Failure;
use crate::via::attributes::{ViAttributes, ViState};
use crate::via::error::{Error, Result, warn_once};
use crate::via::handle::Handle;

/// A connection attempt that has begun. Its result is the attributes of the peer's VI.
#[derive(Debug)]
pub struct Attempt {
    vi: Handle,
    id: Id,
    verdict: Verdict,
}

/// Runs `work` under the NIC mutex and the VI's lock, and then wakes whom it has made ready.
pub(super) fn with_tables_and_vi<T>(
    handle: Handle,
    work: impl FnOnce(&mut Tables, &mut Vi) -> T,
) -> Result<T> {
    let owner = Vi::owner_of(handle)?;
    let (result, _woken) = {
        let mut tables = owner.nic.tables()?;
        let mut vi = Vi::lock(handle)?;
        (work(&mut tables, &mut vi), std::mem::take(&mut vi.woken))
    };
    Ok(result)
}

impl Vi {
    fn check_idle(&self) -> Result<()> {
        PROCESS.get().check_awake()?;
        match self.state {
            ViState::Idle if self.closing.is_none() => Ok(()),
            state => Err(Error::state(format!("the VI's state is {state:?}; disconnect it first"))),
        }
    }

    fn begin_attempt(&mut self, tables: &mut Tables, id: Id, command: Command) -> Attempt {
        let verdict = Verdict::default();
        tables.vis[self.owner.key].attempts += 1;
        self.set_state(ViState::ConnectPending);
        (self.attempt, self.peer_request) = (Some((id, verdict.clone())), None);
        self.owner.nic.device.mailbox.command(command);
        Attempt { vi: self.handle, id, verdict }
    }

    fn end_attempt(&mut self, tables: &mut Tables, result: Result<ViAttributes>) {
        let Some((_, verdict)) = self.attempt.take() else { return };
        tables.vis[self.owner.key].attempts -= 1;
        // A bad post may have put the VI in Error meanwhile.
        if self.state == ViState::ConnectPending {
            self.set_state(if result.is_ok() { ViState::Connected } else { ViState::Idle });
        }
        let _ = verdict.set(result);
        self.wake_all();
    }

    pub(super) fn cancel_attempt(&mut self, tables: &mut Tables, why: Error) {
        if let Some((id, _)) = self.attempt {
            self.owner.nic.device.mailbox.command(Command::Cancel(id));
            self.end_attempt(tables, Err(why));
        }
    }

    /// If the link has parted from its pipe and the process is awake, looks for the peer again.
    pub(super) fn seek_new_pipe(&mut self) {
        let (Some((absence, dials)), Some((_, peer))) =
            (self.link.as_ref().and_then(Link::parted), &self.connection)
        else {
            return;
        };
        if self.rejoin.is_none() && PROCESS.get().check_awake().is_ok() {
            let order = ConnectParams {
                vi: self.handle,
                attributes: self.endpoint.attributes,
                mode: Mode::Resume { session: peer.session, dials },
                local: peer.address.discriminator.clone(),
                remote: Address { host: peer.route, ..peer.address.clone() },
                deadline: deadline_after(Some(absence)),
            };
            let id = self.rejoin.insert(Rejoin { id: new_id(), is_withdrawn: false }).id;
            self.owner.nic.device.mailbox.command(Command::Connect(id, order));
        }
    }

    fn on_rejoin(&mut self, rejoin: Rejoin, result: Result<Connection>) {
        match (result, &mut self.link, &mut self.connection) {
            (Ok(new), Some(link), Some((transport, peer))) => {
                (*transport, peer.route) = (new.transport, new.peer.route);
                link.rejoin(new.pipe);
            }
            (Err(error), ..) if !rejoin.is_withdrawn => {
                warn_once!("a suspended connection did not come back: {error}");
                self.end_connection(End::Lost(Failure::Silent));
            }
            _ => {}
        }
    }
}

/// Gives a VI the outcome of its attempt. If it no longer waits for it, the peer sees a hang-up.
pub(super) fn deliver(Outcome { vi: handle, attempt, result }: Outcome) {
    let _ = with_tables_and_vi(handle, |tables, vi| {
        if let Some(rejoin) = vi.rejoin.take_if(|rejoin| rejoin.id == attempt) {
            vi.on_rejoin(rejoin, result);
        } else if vi.attempt.as_ref().is_some_and(|(id, _)| *id == attempt) {
            let result = result.and_then(|Connection { pipe, transport, peer }| {
                if vi.state != ViState::ConnectPending {
                    return Err(Error::state(
                        "a bad descriptor was posted while the VI was connecting",
                    ));
                }
                tracing::debug!("VI {handle}: connected to {} by {transport}", peer.address);
                vi.link = Some(Link::new(pipe));
                Ok(vi.connection.insert((transport, peer)).1.attributes)
            });
            vi.end_attempt(tables, result);
        }
    });
    let _ = with_vi(handle, |vi| {
        vi.arm();
        vi.digest();
        vi.seek_new_pipe();
    });
}

impl Attempt {
    /// `VipConnectRequest`, or with `is_peer`, `VipConnectPeerRequest`.
    pub fn start(
        vi: Handle,
        is_peer: bool,
        local: Discriminator,
        remote: Address,
        timeout: Option<Duration>,
    ) -> Result<Self> {
        with_tables_and_vi(vi, |tables, vi| {
            if timeout == Some(Duration::ZERO) {
                return Err(Error::parameter("a connection request needs a time-out above 0"));
            }
            vi.check_idle()?;
            let (id, mode) = (new_id(), if is_peer { Mode::Peer } else { Mode::Client });
            let order = ConnectParams {
                vi: vi.handle,
                attributes: vi.endpoint.attributes,
                mode,
                local,
                remote,
                deadline: deadline_after(timeout),
            };
            let attempt = vi.begin_attempt(tables, id, Command::Connect(id, order));
            vi.peer_request = is_peer.then(|| attempt.verdict.clone());
            Ok(attempt)
        })?
    }

    /// `VipConnectAccept`. If this fails, the request can still be accepted or rejected.
    pub fn accept(request: Handle, vi: Handle) -> Result<Self> {
        let (owner, vi_owner) = (Request::owner_of(request)?, Vi::owner_of(vi)?);
        if !std::sync::Arc::ptr_eq(&owner.nic.device, &vi_owner.nic.device) {
            return Err(Error::parameter("the request and the VI belong to different NICs"));
        }
        let attempt = with_tables_and_vi(vi, |tables, vi| {
            let locked = Request::lock(request)?;
            vi.check_idle()?;
            vi.endpoint.attributes.matches(&locked.offer.attributes).map_err(Error::logged)?;
            let call = Request::slots().remove(locked).offer.call;
            Ok::<_, Error>(vi.begin_attempt(
                tables,
                call,
                Command::Accept { call, vi: vi.handle, attributes: vi.endpoint.attributes },
            ))
        })??;
        // The request may have come through another handle of the device, with a mutex of its own.
        owner.nic.tables().map(|mut tables| tables.requests.remove(owner.key)).ok();
        Ok(attempt)
    }

    /// Gives the result, or has `waker` called when there is one.
    pub fn poll(&self, waker: &Waker) -> Poll<Result<ViAttributes>> {
        with_vi(self.vi, |vi| poll_verdict(&self.verdict, vi, waker))?
    }

    /// Makes the VI idle again, unless the attempt has ended.
    pub fn cancel(&self) {
        let _ = with_tables_and_vi(self.vi, |tables, vi| {
            if vi.attempt.as_ref().is_some_and(|(id, _)| *id == self.id) {
                vi.cancel_attempt(tables, Error::state("the attempt was cancelled"));
            }
        });
    }

    /// Sleeps until there is a result.
    pub fn wait(&self) -> Result<ViAttributes> {
        wait_for(self.vi, &self.verdict)
    }
}

fn poll_verdict(verdict: &Verdict, vi: &mut Vi, waker: &Waker) -> Poll<Result<ViAttributes>> {
    verdict.get().cloned().map_or_else(
        || {
            vi.changes.add(waker);
            Poll::Pending
        },
        Poll::Ready,
    )
}

fn wait_for(vi: Handle, verdict: &Verdict) -> Result<ViAttributes> {
    let waited = block_on_vi(vi, None, |vi, waker| poll_verdict(verdict, vi, waker));
    // The VI may have been disconnected and destroyed before this thread came to look.
    verdict.get().cloned().unwrap_or_else(|| waited.and(Err(stale(Vi::KIND))))
}

/// `VipConnectRequest`.
pub fn connect(
    vi: Handle,
    local: Discriminator,
    remote: Address,
    timeout: Option<Duration>,
) -> Result<ViAttributes> {
    Attempt::start(vi, false, local, remote, timeout)?.wait()
}

/// `VipConnectAccept`.
pub fn accept(request: Handle, vi: Handle) -> Result<()> {
    Attempt::accept(request, vi)?.wait().map(drop)
}

/// `VipConnectPeerRequest`.
pub fn connect_peer(
    vi: Handle,
    local: Discriminator,
    remote: Address,
    timeout: Option<Duration>,
) -> Result<()> {
    Attempt::start(vi, true, local, remote, timeout).map(drop)
}

fn peer_request(vi: Handle) -> Result<Verdict> {
    with_vi(vi, |vi| vi.peer_request.clone())?
        .ok_or_else(|| Error::state("the VI has no peer request"))
}

/// A failure is reported once. A success is reported for as long as the connection lasts.
fn collect(vi: Handle, verdict: &Verdict, result: Result<ViAttributes>) -> Result<ViAttributes> {
    result.inspect_err(|_| {
        let _ = with_vi(vi, |vi| {
            vi.peer_request.take_if(|current| std::sync::Arc::ptr_eq(current, verdict))
        });
    })
}

/// `VipConnectPeerDone`. `None` means that the request is still pending.
pub fn peer_done(vi: Handle) -> Result<Option<ViAttributes>> {
    let verdict = peer_request(vi)?;
    verdict.get().cloned().map(|result| collect(vi, &verdict, result)).transpose()
}

/// `VipConnectPeerWait`.
pub fn peer_wait(vi: Handle) -> Result<ViAttributes> {
    let verdict = peer_request(vi)?;
    collect(vi, &verdict, wait_for(vi, &verdict))
}
