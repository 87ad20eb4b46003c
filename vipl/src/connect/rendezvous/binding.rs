//! The abstract socket at which requests find the waiters on one discriminator.
//!
//! One process at a time holds a name. Another that waits on it connects as a rival, and is hung up
//! on when the holder lets go, which it does after each request and whenever it stops waiting.

use std::collections::{BTreeSet, VecDeque};
use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::acceptor::Acceptor;
use super::watch::BindingWatch;
use crate::connect::backlog::Backlog;
use crate::connect::context::ConnectContext;
use crate::connect::fd_budget::{Permit, Purpose};
use crate::connect::handshake::message::{Packet, kind};
use crate::connect::id::Id;
use crate::connect::names::address::Discriminator;
use crate::connect::socket::{Family, HandshakeSocket};
use crate::connect::tuning::{BINDING_LINGER, HOLD, OVERLOAD_SLACK, QUICK_RETRY};
use crate::os::park::Deadline;
use crate::os::socket::{Socket, is_exhaustion};
use crate::via::error::{Error, Result, warn_once};

pub(crate) struct Binding {
    id: Id,
    pub(crate) name: String,
    /// A launcher's job binds this name for visitors, which are clients of no job. Other jobs may do the same.
    is_for_visitors: bool,
    state: BindingState,
    backlogs: VecDeque<Arc<Backlog>>,
    /// Authenticated requests for which there is no waiter yet, oldest first.
    held: BTreeSet<Id>,
    /// When a request last went to a waiter, and how long the program may take to wait again.
    last_served: Option<(Instant, Duration)>,
    idle_since: Option<Instant>,
}

enum BindingState {
    Unbound {
        not_before: Instant,
    },
    /// Another process has the name. If it has not greeted by `greets_by`, it is taken to be stopped.
    Rival {
        holder: HandshakeSocket,
        greets_by: Deadline,
    },
    Bound {
        acceptor: Acceptor,
        rivals: Vec<HandshakeSocket>,
    },
}

impl Binding {
    pub(crate) fn new(id: Id, name: String, is_for_visitors: bool, now: Instant) -> Self {
        Self {
            id,
            name,
            is_for_visitors,
            state: BindingState::Unbound { not_before: now },
            backlogs: VecDeque::new(),
            held: BTreeSet::new(),
            last_served: None,
            idle_since: None,
        }
    }

    pub(crate) fn attach(&mut self, backlog: Arc<Backlog>) {
        self.backlogs.push_back(backlog);
    }

    /// The discriminator, if anyone waits on it. Only a waiter's first binding gives it.
    pub(crate) fn waited_on(&self) -> Option<&Discriminator> {
        if self.is_for_visitors {
            return None;
        }
        self.backlogs.front().map(|backlog| &backlog.discriminator)
    }

    pub(crate) fn on_port_opened(&self) {
        for backlog in &self.backlogs {
            backlog.with(|contents| contents.port_failure = None);
        }
    }

    /// Fails the current or next wait.
    pub(crate) fn report(&self, error: &Error) {
        for backlog in &self.backlogs {
            backlog.report(error);
        }
    }

    pub(crate) fn hold(&mut self, request: Id) {
        self.held.insert(request);
    }

    /// Says whether the request was waiting here for a waiter.
    pub(crate) fn forget(&mut self, request: Id) -> bool {
        self.held.remove(&request)
    }

    /// Whether the program is working through its requests, so that a held one's turn will come.
    pub(crate) fn is_serving(&self, now: Instant) -> bool {
        self.last_served.is_some_and(|(at, patience)| now < at + patience)
    }

    pub(crate) fn add_rival(&mut self, mut rival: HandshakeSocket) {
        if let Some(discriminator) = self.waited_on() {
            warn_once!(
                "several processes wait on the discriminator {discriminator}, and each request goes to one of them; set VIPL_JOB to keep jobs apart, or VIPL_PORT to give each rank its own host address"
            );
        }
        if let BindingState::Bound { rivals, .. } = &mut self.state {
            rival.pass_to(self.id);
            rival.release_permit();
            rivals.push(rival);
        }
    }

    /// Takes the name if it can, and gives the connections that have come.
    pub(crate) fn accept(&mut self, cx: &mut ConnectContext) -> Vec<(Socket, Permit)> {
        self.backlogs.retain(|backlog| backlog.has_room());
        if !self.backlogs.is_empty()
            && let Err(error) = self.contend(cx)
        {
            self.report(&error);
            self.unbind(cx, cx.now + BINDING_LINGER);
        }
        let mut sockets = Vec::new();
        if let BindingState::Bound { acceptor, rivals } = &mut self.state {
            rivals.retain_mut(|rival| rival.read().is_ok());
            if let Err(error) = acceptor.accept_local(cx, &mut sockets) {
                self.report(&error);
            }
        }
        sockets
    }

    /// Takes the name, or a place in the queue for it.
    fn contend(&mut self, cx: &mut ConnectContext) -> Result<()> {
        match &mut self.state {
            BindingState::Bound { .. } => return Ok(()),
            BindingState::Unbound { not_before } if cx.now < *not_before => {
                cx.timers.set(self.id, *not_before);
                return Ok(());
            }
            BindingState::Unbound { .. } => {}
            BindingState::Rival { holder, greets_by } => {
                if let Ok(greeting) = holder.read() {
                    let is_stopped = greeting.is_none() && greets_by.is_some_and(|at| cx.now >= at);
                    if greeting.is_some() || is_stopped {
                        *greets_by = None;
                    }
                    cx.timers.set(self.id, *greets_by);
                    if is_stopped && let Some(discriminator) = self.waited_on() {
                        warn_once!(
                            "a process that seems to be stopped waits on the discriminator {discriminator}, and gets its requests; end it, or set VIPL_JOB to keep jobs apart"
                        );
                    }
                    return Ok(());
                }
            }
        }
        self.state = BindingState::Unbound { not_before: cx.now };
        let failed = |error| Error::system("wait for a connection", &error);
        match Socket::listen_local(&self.name).and_then(|it| Acceptor::new(cx, it, self.id)) {
            Ok(acceptor) => {
                tracing::debug!(name = self.name, discriminator = ?self.waited_on(), "bound");
                self.state = BindingState::Bound { acceptor, rivals: Vec::new() };
                cx.bound.insert(self.name.clone(), self.id);
                BindingWatch::notify(&self.name);
                return Ok(());
            }
            Err(error) if error.kind() == io::ErrorKind::AddrInUse => {}
            Err(error) => return Err(failed(error)),
        }
        let watched = |it| HandshakeSocket::new(it, Family::Unix, None, &cx.poller, self.id);
        match Socket::connect_local(&self.name).and_then(watched) {
            Ok(holder) if !holder.raw().is_own_user() => {
                return Err(Error::resource("another user holds the socket name of this discriminator; set VIPL_JOB to a secret value").logged());
            }
            Ok(holder) if holder.write(&Packet::bare(kind::RIVAL)).is_ok() => {
                tracing::debug!(name = self.name, "queued behind another process");
                let greets_by = Some(cx.now + OVERLOAD_SLACK);
                cx.timers.set(self.id, greets_by);
                self.state = BindingState::Rival { holder, greets_by };
            }
            Err(error) if is_exhaustion(&error) => return Err(failed(error)),
            _ => cx.timers.set(self.id, cx.now + QUICK_RETRY),
        }
        Ok(())
    }

    fn unbind(&mut self, cx: &mut ConnectContext, not_before: Instant) {
        cx.bound.remove(&self.name);
        cx.timers.set(self.id, not_before);
        self.state = BindingState::Unbound { not_before };
    }

    /// Gives held requests to waiters. `offer` says whether the backlog took one. Returns the
    /// requests that must ask again, as the name has gone to a rival.
    pub(crate) fn serve(
        &mut self,
        cx: &mut ConnectContext,
        mut offer: impl FnMut(&mut ConnectContext, Id, &Arc<Backlog>) -> bool,
    ) -> BTreeSet<Id> {
        let mut has_served = false;
        while let Some(&request) = self.held.first()
            && let Some(backlog) = self.backlogs.pop_front()
        {
            if offer(cx, request, &backlog) {
                self.held.pop_first();
                // A second request shows that the program waits in a loop.
                let patience = if self.last_served.is_some() { OVERLOAD_SLACK } else { HOLD };
                self.last_served = Some((cx.now, patience));
                has_served = true;
            }
            if backlog.has_room() {
                self.backlogs.push_back(backlog);
            }
        }
        let has_rivals =
            matches!(&self.state, BindingState::Bound { rivals, .. } if !rivals.is_empty());
        if has_rivals && (has_served || self.backlogs.is_empty()) {
            self.unbind(cx, cx.now + QUICK_RETRY);
            return std::mem::take(&mut self.held);
        }
        BTreeSet::new()
    }

    /// False once it has had no waiter and no request for `BINDING_LINGER`.
    pub(crate) fn is_needed(&mut self, cx: &mut ConnectContext) -> bool {
        if !self.backlogs.is_empty() || !self.held.is_empty() {
            self.idle_since = None;
            return true;
        }
        let until = *self.idle_since.get_or_insert(cx.now) + BINDING_LINGER;
        cx.timers.set(self.id, until);
        matches!(self.state, BindingState::Bound { .. }) && cx.now < until
    }
}

/// How a try to connect to a binding has gone.
pub(crate) enum Lookup {
    Connected(HandshakeSocket),
    /// No process of our own user has bound the name.
    Absent,
    /// The binding's listen queue is full.
    Full,
    /// The asker is advanced when the budget has an fd for it.
    NoFd,
}

/// Connects to the binding with that name. Fails only for lack of resources.
pub(crate) fn look_up(
    cx: &mut ConnectContext,
    purpose: Purpose,
    asker: Id,
    name: &str,
) -> io::Result<Lookup> {
    match cx.open(purpose, asker, || Socket::connect_local(name)) {
        Ok(Some((socket, permit))) if socket.is_own_user() => {
            let socket = HandshakeSocket::new(socket, Family::Unix, permit, &cx.poller, asker)?;
            Ok(Lookup::Connected(socket))
        }
        Ok(None) => Ok(Lookup::NoFd),
        Err(error) if is_exhaustion(&error) => Err(error),
        Err(error) if error.kind() == io::ErrorKind::WouldBlock => Ok(Lookup::Full),
        _ => Ok(Lookup::Absent),
    }
}
