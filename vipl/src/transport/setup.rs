//! The seam between connection set-up and a transport.
//!
//! `connect` finds a peer and authenticates it. The acceptor then tries the transports that both
//! ends allow, in the order of [`TRANSPORTS`]. Each may exchange offers and answers with its
//! counterpart, as bytes that the handshake protects and does not read. The first that is ready
//! makes the connection's pipe. All of this runs on the progress thread, so no method may block.

use std::io;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Instant;

use super::AnyPipe;
use super::cipher::Ciphers;
use crate::os::fork::Fd;
use crate::os::park::Deadline;
use crate::os::poller::{Poller, Token, Watched};
use crate::os::socket::Socket;
use crate::settings::Settings;
use crate::via::attributes::Transport;

/// The transports of this build, the most preferred first.
pub(crate) const TRANSPORTS: &[&TransportKind] = &[
    &super::shm::setup::KIND,
    #[cfg(feature = "verbs")]
    &super::verbs::setup::KIND,
    &super::ofi::setup::KIND,
    &super::tcp::setup::KIND,
];

/// An offer or an answer has at most this many bytes.
pub(crate) const LONGEST_OFFER: usize = 231;

/// What `vipl info` prints: what would be used, or what is missing and how to mend that.
pub(crate) type Survey = Result<String, String>;

/// A transport, as the rest of the library knows it.
pub(crate) struct TransportKind {
    pub(crate) transport: Transport,
    /// Its name in a sentence.
    pub(crate) title: &'static str,
    pub(crate) medium: Medium,
    /// Loads its library, on the thread that opens a NIC. In a library's constructor that thread
    /// holds the dynamic loader's lock, so the progress thread could not load anything for it.
    pub(crate) preload: Option<fn()>,
    pub(crate) survey: fn(&Settings) -> Survey,
    /// Asked only if `VIPL_RAILS` is set.
    pub(crate) survey_rails: Option<fn(&Settings) -> Survey>,
    /// For one that is off by default: what `vipl info` says while it is.
    pub(crate) advice_while_off: Option<fn() -> String>,
    /// Called for each device that allows the transport. What is costly waits for the first need.
    pub(crate) open: fn(&DeviceParts<'_>) -> Box<dyn Setup>,
}

impl TransportKind {
    /// Fails if this build has left the transport out.
    pub(crate) fn of(transport: Transport) -> Result<&'static Self, String> {
        let kind = TRANSPORTS.iter().find(|kind| kind.transport == transport);
        kind.copied().ok_or_else(|| {
            format!(
                "this build has no {transport} support; build with `make`, or with the Cargo feature `{transport}`"
            )
        })
    }
}

/// Where a transport's data travels.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Medium {
    /// Within one host. The handshake runs on a Unix socket, which can pass an fd.
    Host,
    /// Through the TCP connection of the handshake, where it can be encrypted.
    Socket,
    /// Over a network that is trusted, beside the TCP connection of the handshake.
    Fabric,
}

/// What a device gives each of its transports.
pub(crate) struct DeviceParts<'a> {
    pub(crate) settings: &'a Settings,
    /// The NIC's own address.
    pub(crate) ip: IpAddr,
    /// The RDMA device and port, if the NIC was opened by that name.
    pub(crate) rdma_port: Option<(String, u8)>,
    pub(crate) poller: &'a Arc<Poller>,
    /// Makes a token for an fd of the transport's own, whose events go to [`Setup::on_event`].
    pub(crate) new_token: fn() -> Token,
}

/// Which end of a handshake this is. The acceptor makes the offers, and the requester answers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Role {
    Acceptor,
    Requester,
}

/// A connection that is being set up.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Attempt {
    /// The addresses of the handshake's TCP connection. They are unspecified on a Unix socket.
    #[cfg_attr(not(feature = "verbs"), expect(dead_code))]
    pub(crate) local: IpAddr,
    pub(crate) remote: IpAddr,
    /// When [`Setup::on_event`] reports this token, the negotiation gets a step.
    pub(crate) token: Token,
    /// Whether another transport may follow. If none can, a slow path is better than no path.
    pub(crate) has_fallback: bool,
}

/// One transport of one device.
pub(crate) trait Setup: Send {
    /// Whether the transport is worth trying, or why not. The result is kept for a short while.
    fn check(&mut self, role: Role) -> Result<(), String>;

    /// Starts the acceptor's part.
    fn offer(&mut self, attempt: Attempt) -> io::Result<Box<dyn Negotiation>>;

    /// Starts the requester's part, at the transport's first offer, or at its accept if it made no
    /// offer. `enclosed` is the fd that came with that.
    fn answer(
        &mut self,
        attempt: Attempt,
        enclosed: Option<Fd>,
    ) -> io::Result<Box<dyn Negotiation>>;

    /// If the token is one of its own, adds the tokens of the VIs and attempts that have work.
    fn on_event(&mut self, _token: Token, _due: &mut Vec<Token>) {}
}

/// One end's part in setting a transport up for one connection. It may be dropped at any step.
pub(crate) trait Negotiation: Send {
    /// Goes as far as it can. `heard` is the peer's offer or answer, if one has just come, and an
    /// empty answer declines the offer. Between an offer and its answer, the acceptor gets no step.
    fn step(&mut self, heard: Option<&[u8]>, now: Instant) -> Next;

    /// Tells the requester that the acceptor has gone on to another transport.
    fn on_passed_over(&mut self, _now: Instant) {}

    /// Called once both ends are ready.
    fn into_pipe(self: Box<Self>, connected: Connected) -> AnyPipe;
}

/// What a negotiation needs next.
pub(crate) enum Next {
    /// The acceptor's next offer, or the requester's one answer to the last.
    Send(Vec<u8>),
    /// Another step when the attempt's token is reported, or at this time.
    Wait(Deadline),
    /// The acceptor accepts, and passes the fd with that. The requester must be ready by then.
    Ready(Option<Fd>),
    /// The acceptor goes on to the next transport. The requester declines the last offer, if it has
    /// not answered it, and may get another. The text completes "it cannot be used, as ...".
    Failed(String),
}

/// What a finished handshake leaves to the pipe.
pub(crate) struct Connected {
    /// Its hang-up is the news of the peer's death. It is watched for input, under `vi`.
    pub(crate) socket: Watched<Arc<Socket>>,
    /// The token under which the pipe's events are to be reported.
    pub(crate) vi: Token,
    /// If there are any, all further bytes on the socket must be sealed with them.
    pub(crate) ciphers: Option<Ciphers>,
}
