//! What the provider asks of the connection manager, and what it gets back.

use std::net::SocketAddr;
use std::sync::Arc;

use super::backlog::Backlog;
use super::id::Id;
use super::names::address::{Address, Discriminator};
use crate::os::park::Deadline;
use crate::transport::AnyPipe;
use crate::via::attributes::{Transport, ViAttributes};
use crate::via::error::Result;
use crate::via::handle::Handle;

/// One end's name for a connection, by which the two find each other again after a pause.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Session {
    pub(crate) token: [u8; 16],
    pub(crate) was_client: bool,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Mode {
    Client,
    Peer,
    /// Only the side that has been away connects, and the other waits for it.
    Resume {
        session: Session,
        initiates: bool,
    },
}

impl Mode {
    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Client => "client",
            Self::Peer => "peer",
            Self::Resume { .. } => "resume",
        }
    }
}

/// What a VI is to connect to.
#[derive(Clone, Debug)]
pub(crate) struct ConnectParams {
    pub(crate) vi: Handle,
    pub(crate) attributes: ViAttributes,
    pub(crate) mode: Mode,
    pub(crate) local: Discriminator,
    pub(crate) remote: Address,
    pub(crate) deadline: Deadline,
}

pub(crate) enum Command {
    Listen(Arc<Backlog>),
    /// The backlog has been closed.
    Unlisten(Arc<Backlog>),
    Connect(Id, ConnectParams),
    /// The request's id becomes that of the attempt.
    Accept {
        id: Id,
        vi: Handle,
        attributes: ViAttributes,
    },
    Reject(Id),
    /// Drops an attempt or a request, with no outcome.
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
    /// Its process id, as it knows it.
    pub(crate) pid: u32,
    /// An address of the peer's host that is known to work from here.
    pub(crate) route: SocketAddr,
    pub(crate) attributes: ViAttributes,
    pub(crate) session: Session,
    /// Whether the data travels encrypted.
    pub(crate) is_encrypted: bool,
}

pub(crate) struct Outcome {
    pub(crate) vi: Handle,
    pub(crate) attempt: Id,
    pub(crate) result: Result<Connection>,
}
