//! What the provider asks of the connection manager, and what it gets back.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use sha2::{Digest, Sha256};

use super::address::{Address, Discriminator};
use super::backlog::Backlog;
use super::message::Subject;
use crate::os::park::Deadline;
use crate::transport::AnyPipe;
use crate::via::attributes::{Transport, ViAttributes};
use crate::via::error::Result;
use crate::via::handle::Handle;

/// Names an attempt, a call or a claim, and is its token at the poller. It never has a handle's form.
pub(crate) type Id = u64;

pub(crate) fn new_id() -> Id {
    static NEXT: AtomicU64 = AtomicU64::new(1);
    NEXT.fetch_add(1, Ordering::Relaxed)
}

/// One end's name for a connection, by which the two find each other again after a pause.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Session {
    pub(crate) token: [u8; 16],
    pub(crate) was_caller: bool,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Mode {
    Client,
    Peer,
    /// Only the side that has been away dials.
    Resume {
        session: Session,
        dials: bool,
    },
}

/// A VI's wish for a connection.
#[derive(Clone, Debug)]
pub(crate) struct ConnectParams {
    pub(crate) vi: Handle,
    pub(crate) attributes: ViAttributes,
    pub(crate) mode: Mode,
    pub(crate) local: Discriminator,
    pub(crate) remote: Address,
    pub(crate) deadline: Deadline,
}

impl ConnectParams {
    /// The subject of the claim that the other end makes, or with `own`, that this end does.
    pub(super) fn subject(&self, job: &str, own: bool) -> Subject {
        let (local, remote) = (self.local.as_bytes(), self.remote.discriminator());
        match self.mode {
            Mode::Client => waiter_subject(job, remote),
            Mode::Peer if own => subject(&[job.as_bytes(), b"peer", local, remote]),
            Mode::Peer => subject(&[job.as_bytes(), b"peer", remote, local]),
            Mode::Resume { session, .. } => {
                subject(&[b"", b"resume", &session.token, &[u8::from(session.was_caller == own)]])
            }
        }
    }
}

pub(super) fn waiter_subject(job: &str, discriminator: &[u8]) -> Subject {
    subject(&[job.as_bytes(), b"client", discriminator])
}

fn subject(parts: &[&[u8]]) -> Subject {
    let hash = parts.iter().fold(Sha256::new(), |hash, part| {
        hash.chain_update((part.len() as u32).to_le_bytes()).chain_update(part)
    });
    *hash.finalize().first_chunk().expect("a hash is longer")
}

/// The abstract socket name of a claim. `from` is the other host of a peer request, unless it is
/// this one.
pub(super) fn claim_name(port: u16, subject: &Subject, from: Option<IpAddr>) -> String {
    let name =
        format!("vipl/{}/{port}/{:032x}", crate::os::user_id(), u128::from_be_bytes(*subject));
    from.map_or_else(|| name.clone(), |ip| format!("{name}/{ip}"))
}

pub(crate) enum Command {
    Listen(Arc<Backlog>),
    /// The backlog has been closed.
    Unlisten(Arc<Backlog>),
    Connect(Id, ConnectParams),
    /// The call's id becomes that of the attempt.
    Accept {
        call: Id,
        vi: Handle,
        attributes: ViAttributes,
    },
    Reject(Id),
    /// Drops an attempt or a call, with no outcome.
    Cancel(Id),
    /// Ends an attempt with an outcome, unless the peer may already count itself connected.
    Withdraw(Id),
}

pub(crate) struct Connection {
    pub(crate) pipe: AnyPipe,
    pub(crate) transport: Transport,
    pub(crate) peer: Peer,
}

#[derive(Clone, Debug)]
pub(crate) struct Peer {
    pub(crate) address: Address,
    /// An address of the peer's host that is known to work from here.
    pub(crate) route: SocketAddr,
    pub(crate) attributes: ViAttributes,
    pub(crate) session: Session,
}

pub(crate) struct Outcome {
    pub(crate) vi: Handle,
    pub(crate) attempt: Id,
    pub(crate) result: Result<Connection>,
}
