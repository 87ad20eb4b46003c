//! The states of a VI's connection, and the steps between them.

use std::sync::{Arc, OnceLock};
use std::time::Instant;

use tracing::{Span, debug, debug_span};

use crate::connect::id::Id;
use crate::connect::request::{self, Command, Peer};
use crate::link::endpoint::Endpoint;
use crate::link::linger::{DrainTimeout, Linger};
use crate::link::{Closed, End, Link};
use crate::provider::device::Device;
use crate::provider::mailbox::Mailbox;
use crate::provider::reconnect::{PipeSearch, SearchTerms};
use crate::transport::{AnyPipe, Failure};
use crate::via::attributes::{Transport, ViAttributes, ViState};
use crate::via::error::{Error, Result, warn_once};
use crate::via::handle::Handle;

/// The `tracing` target of a connection's life.
pub(super) const TARGET: &str = "vipl::connection";

/// How a connection attempt ended: with the peer's attributes, or why not.
pub(crate) type ConnectResult = Arc<OnceLock<Result<ViAttributes>>>;

pub(crate) struct PendingAttempt {
    pub(crate) id: Id,
    pub(super) result: ConnectResult,
}

/// The other end, as it is known until the VI is idle again.
pub(crate) struct Remote {
    pub(crate) transport: Transport,
    pub(crate) peer: Peer,
    pub(super) span: Span,
}

pub(crate) struct Established {
    pub(super) link: Link,
    remote: Remote,
    pub(super) search: PipeSearch,
}

/// What is left of a connection that is ending.
#[expect(clippy::large_enum_variant, reason = "a VI has room for a link anyway")]
pub(crate) enum Remains {
    /// There was none.
    Nothing,
    /// It still has sends to push out, or the peer's last messages to deliver.
    Link(Established),
    /// Its pipe lingers until the last frames have arrived.
    Closed(Remote, Option<Linger>),
}

pub(crate) enum Connection {
    Idle,
    Connecting(PendingAttempt),
    /// A bad descriptor has put the VI in Error, and the attempt goes on to its end.
    FailedWhileConnecting(PendingAttempt),
    Connected(Established),
    /// The VI keeps its old state until the disconnect has ended.
    Disconnecting {
        reported: ViState,
        remains: Remains,
        timeout: DrainTimeout,
    },
    /// Until `flush_at`, the receives stay posted.
    Error {
        remains: Remains,
        flush_at: Option<Instant>,
    },
}

impl Established {
    /// If the link waits for a pipe, starts to look for the peer.
    pub(super) fn reconnect(&mut self, endpoint: &Endpoint, mailbox: &Mailbox) {
        if let (Some(absence), PipeSearch::Off) = (self.link.absence(), self.search) {
            debug!(target: TARGET, parent: &self.remote.span, absence = ?absence.longest(), "paused");
            self.search.start(&SearchTerms::new(endpoint, &self.remote.peer, absence), mailbox);
        }
    }

    pub(super) fn on_reconnected(
        &mut self,
        endpoint: &mut Endpoint,
        result: Result<request::Connection>,
    ) {
        match (result, std::mem::take(&mut self.search)) {
            (Ok(new), _) => {
                debug!(target: TARGET, parent: &self.remote.span, transport = %new.transport, "resumed");
                self.remote.transport = new.transport;
                self.remote.peer.is_encrypted = new.peer.is_encrypted;
                // The session keeps its first token, by which both ends name it.
                self.remote.peer.route = new.peer.route;
                self.remote.peer.pid = new.peer.pid;
                self.link.resume(new.pipe);
            }
            (Err(error), PipeSearch::Running(_)) => {
                warn_once!(target: TARGET, "a suspended connection did not come back: {error}");
                self.link.stop(endpoint, End::Lost(Failure::Silent));
            }
            (Err(_), _) => {}
        }
    }

    /// Whether it has a pipe, or is looking for one.
    pub(super) fn can_send(&self) -> bool {
        self.link.has_pipe() || self.search != PipeSearch::Off
    }
}

impl Remote {
    /// Leaves a closed link's farewell with the device, and gives what is left of its pipe.
    fn on_closed(
        &self,
        closed: Closed,
        search: PipeSearch,
        endpoint: &Endpoint,
        device: &Device,
    ) -> Option<Linger> {
        if let Some((absence, frames)) = closed.farewell {
            let terms = SearchTerms::new(endpoint, &self.peer, absence);
            device.farewells.add(endpoint.pins.nic(), terms, search, frames, &device.mailbox);
        } else if let Some(id) = search.id() {
            device.mailbox.command(Command::Cancel(id));
        }
        closed.linger
    }
}

impl Remains {
    /// Closes a link that has ended, and says whether there was one.
    pub(super) fn close_link(
        &mut self,
        endpoint: &mut Endpoint,
        device: &Device,
        timeout: DrainTimeout,
    ) -> bool {
        let open = match std::mem::replace(self, Self::Nothing) {
            Self::Link(open) if open.link.end().is_some() => open,
            other => {
                *self = other;
                return false;
            }
        };
        let closed = open.link.close(endpoint, timeout);
        let linger = open.remote.on_closed(closed, open.search, endpoint, device);
        *self = Self::Closed(open.remote, linger);
        self.advance_linger();
        true
    }

    pub(super) fn advance_linger(&mut self) {
        if let Self::Closed(remote, linger) = self
            && linger.take_if(Linger::advance).is_some()
        {
            debug!(target: TARGET, parent: &remote.span, "the pipe is closed");
        }
    }
}

impl Connection {
    pub(crate) fn state(&self) -> ViState {
        match self {
            Self::Idle => ViState::Idle,
            Self::Connecting(_) => ViState::ConnectPending,
            Self::Connected(_) => ViState::Connected,
            Self::Disconnecting { reported, .. } => *reported,
            Self::FailedWhileConnecting(_) | Self::Error { .. } => ViState::Error,
        }
    }

    pub(crate) fn attempt(&self) -> Option<&PendingAttempt> {
        match self {
            Self::Connecting(attempt) | Self::FailedWhileConnecting(attempt) => Some(attempt),
            _ => None,
        }
    }

    pub(crate) fn is_disconnecting(&self) -> bool {
        matches!(self, Self::Disconnecting { .. })
    }

    #[inline]
    pub(super) fn remains(&mut self) -> Option<&mut Remains> {
        match self {
            Self::Disconnecting { remains, .. } | Self::Error { remains, .. } => Some(remains),
            _ => None,
        }
    }

    #[inline(always)]
    pub(super) fn established(&mut self) -> Option<&mut Established> {
        match self {
            Self::Connected(open)
            | Self::Disconnecting { remains: Remains::Link(open), .. }
            | Self::Error { remains: Remains::Link(open), .. } => Some(open),
            _ => None,
        }
    }

    #[inline(always)]
    pub(crate) fn link(&mut self) -> Option<&mut Link> {
        self.established().map(|open| &mut open.link)
    }

    #[inline]
    pub(super) fn pipe(&mut self) -> Option<&mut AnyPipe> {
        self.link()?.pipe()
    }

    pub(super) fn linger(&mut self) -> Option<&mut Linger> {
        if let Remains::Closed(_, linger) = self.remains()? { linger.as_mut() } else { None }
    }

    pub(crate) fn remote(&self) -> Option<&Remote> {
        match self {
            Self::Connected(open) => Some(&open.remote),
            Self::Disconnecting { remains, .. } | Self::Error { remains, .. } => match remains {
                Remains::Link(Established { remote, .. }) | Remains::Closed(remote, _) => {
                    Some(remote)
                }
                Remains::Nothing => None,
            },
            _ => None,
        }
    }

    fn take(&mut self) -> Self {
        std::mem::replace(self, Self::Idle)
    }

    /// The caller has dealt with any attempt.
    fn take_remains(&mut self) -> Remains {
        match self.take() {
            Self::Connected(open) => Remains::Link(open),
            Self::Disconnecting { remains, .. } | Self::Error { remains, .. } => remains,
            _ => Remains::Nothing,
        }
    }

    /// If the VI no longer wants the connection that has been made, the peer sees a hang-up.
    pub(super) fn end_attempt(&mut self, vi: Handle, result: Result<request::Connection>) {
        let (attempt, result) = match self.take() {
            Self::Connecting(attempt) => (attempt, result),
            Self::FailedWhileConnecting(attempt) => {
                *self = Self::Error { remains: Remains::Nothing, flush_at: None };
                let why = "a bad descriptor was posted while the VI was connecting";
                (attempt, result.and_then(|_| Err(Error::state(why))))
            }
            other => return *self = other,
        };
        let request::Connection { pipe, transport, peer } = match result {
            Ok(connection) => connection,
            Err(error) => {
                let _ = attempt.result.set(Err(error));
                return;
            }
        };
        let span = debug_span!(target: TARGET, "connection", %vi, peer = %peer.address);
        debug!(target: TARGET, parent: &span, %transport, "connected");
        let _ = attempt.result.set(Ok(peer.attributes));
        let (link, remote) = (Link::new(pipe), Remote { transport, peer, span });
        *self = Self::Connected(Established { link, remote, search: PipeSearch::Off });
    }

    /// Enters the Error state, unless our own disconnect is about to make the VI idle.
    pub(super) fn fail(&mut self) {
        *self = match self.take() {
            Self::Connecting(attempt) => Self::FailedWhileConnecting(attempt),
            Self::Idle => Self::Error { remains: Remains::Nothing, flush_at: None },
            Self::Connected(open) => Self::Error { remains: Remains::Link(open), flush_at: None },
            Self::Error { remains, .. } => Self::Error { remains, flush_at: None },
            other @ (Self::FailedWhileConnecting(_) | Self::Disconnecting { .. }) => other,
        };
    }

    /// The caller has ended any attempt.
    pub(super) fn begin_disconnect(&mut self) {
        if !self.is_disconnecting() {
            if let Some(remote) = self.remote() {
                debug!(target: TARGET, parent: &remote.span, "disconnecting");
            }
            let (reported, remains) = (self.state(), self.take_remains());
            *self = Self::Disconnecting { reported, remains, timeout: DrainTimeout::new() };
        }
    }

    /// Has a disconnect that has begun wait for nothing but the peer's direct copy.
    pub(super) fn abort(&mut self) {
        if let Self::Disconnecting { remains, timeout, .. } = self {
            timeout.is_aborted = true;
            if let Remains::Closed(_, Some(linger)) = remains {
                linger.abort();
            }
            remains.advance_linger();
        }
    }

    /// Ends it without touching any descriptor, and gives what is left to tell the peer.
    pub(super) fn abandon(&mut self, endpoint: &Endpoint, device: &Device) -> Option<Linger> {
        if let Some(attempt) = self.attempt() {
            device.mailbox.command(Command::Cancel(attempt.id));
        }
        match self.take_remains() {
            Remains::Link(open) => {
                debug!(target: TARGET, parent: &open.remote.span, "closed with its NIC");
                open.remote.on_closed(open.link.abandon(), open.search, endpoint, device)
            }
            Remains::Closed(_, linger) => linger,
            Remains::Nothing => None,
        }
    }
}
