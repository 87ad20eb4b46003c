//! Gets an attempt a socket to its waiter: at the waiter's name on this host, or through the port.
//! After each *miss*, which is a try that comes to nothing, it decides when and where to try next.
//!
//! A peer request and a resumption also bind a name, so that whichever end comes later finds the
//! other.

use std::io;
use std::net::SocketAddr;
use std::task::Poll;
use std::time::{Duration, Instant};

use super::dialler::{Dialler, Diallers, PortFailure};
use super::obstacle::{self, Obstacle, host_failure};
use super::own_binding::OwnBinding;
use super::redial::FailureKind;
use crate::connect::context::ConnectContext;
use crate::connect::fd_budget::Purpose;
use crate::connect::handshake::message::Subject;
use crate::connect::id::Id;
use crate::connect::key::IfMissing;
use crate::connect::names::address::with_zone;
use crate::connect::rendezvous::binding::{Lookup, look_up};
use crate::connect::rendezvous::name::{Whose, attempt_subjects, binding_name};
use crate::connect::rendezvous::watch::BindingWatch;
use crate::connect::request::{ConnectParams, Mode};
use crate::connect::socket::{Family, HandshakeSocket};
use crate::connect::tuning::*;
use crate::os::socket::is_exhaustion;
use crate::transport::setup::{Medium, Role};
use crate::via::error::{Error, ErrorKind, Result, warn_once};

pub(super) struct Search {
    id: Id,
    pub(super) params: ConnectParams,
    /// The waiter's port.
    pub(super) port: SocketAddr,
    /// A binding with any of these will do.
    subjects: Vec<Subject>,
    /// The names of those bindings, if the waiter is on this host.
    local_names: Vec<String>,
    /// A client has none. In a launcher's job a second is for peers of no job, and is bound later.
    pub(super) bindings: Vec<OwnBinding>,
    route: Route,
    port_try: PortTry,
    started: Instant,
    /// Until then, a client waits for a waiter to come.
    pub(super) hold_until: Instant,
    /// When the last try ended, and how.
    last_miss: (Instant, Obstacle),
    misses: u32,
    pub(super) was_parked: bool,
}

enum Route {
    /// The port is only a fallback, for a waiter of another user or user namespace.
    Local {
        next_try: Instant,
        watch: BindingWatch,
    },
    Port,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum PortTry {
    Never,
    At(Instant),
    /// It is queued or parked at the dialler, or has been given a connection.
    UnderWay,
}

impl Search {
    pub(super) fn new(
        cx: &mut ConnectContext,
        diallers: &mut Diallers,
        id: Id,
        params: ConnectParams,
    ) -> Self {
        let (now, remote, own) = (cx.now, params.remote.host, cx.config.host);
        let mut port = with_zone(remote, cx.config.zone);
        let is_local = cx.is_this_host(port);
        if remote.ip().is_loopback() {
            port = own;
            port.set_port(remote.port());
        }
        let dialler = diallers.to(port);
        let holds = matches!(params.mode, Mode::Client) && !cx.config.settings.strict;
        let hold_until = if holds { now + HOLD } else { now };
        let (mut route, mut port_try) = (Route::Port, PortTry::At(now));
        if is_local && !cx.transports.local(Role::Requester, now).is_empty() {
            route = Route::Local { next_try: now, watch: BindingWatch::default() };
            let time = params.deadline.map_or(HOLD, |at| at.saturating_duration_since(now));
            if !cx.transports.allows(Medium::Socket) {
                port_try = PortTry::Never;
            } else if !dialler.has_connected {
                port_try = PortTry::At(hold_until.min(now + PORT_FALLBACK.min(time / 4)));
            }
        }
        let subjects = attempt_subjects(&cx.config, &params, Whose::Theirs);
        let mut local_names = Vec::new();
        if is_local {
            local_names.extend(subjects.iter().map(|it| binding_name(remote.port(), it, None)));
        }
        let mut bindings = Vec::new();
        if !matches!(params.mode, Mode::Client) {
            let names_host = matches!(params.mode, Mode::Peer) && !is_local;
            let from = if names_host { Some(remote.ip()) } else { None };
            for subject in attempt_subjects(&cx.config, &params, Whose::Ours) {
                bindings.push(OwnBinding::new(binding_name(own.port(), &subject, from)));
            }
        }
        Self {
            id,
            params,
            port,
            subjects,
            local_names,
            bindings,
            route,
            port_try,
            started: now,
            hold_until,
            last_miss: (now, if is_local { Obstacle::Unfinished } else { Obstacle::NoAnswer }),
            misses: 0,
            was_parked: false,
        }
    }

    /// Whether both ends have the same address, so that the one who binds would reach itself.
    pub(super) fn is_symmetric(&self) -> bool {
        self.bindings.first().is_some_and(|own| self.local_names.first() == Some(&own.name))
    }

    /// Whether a peer on this host can find us.
    fn is_bound(&self) -> bool {
        self.bindings.first().is_some_and(OwnBinding::is_bound)
    }

    /// Whether a peer on any host can find us.
    fn is_reachable(&self, cx: &ConnectContext) -> bool {
        self.is_bound() && cx.port_is_open
    }

    /// Whether the first name that we look for is one that we have bound ourselves.
    fn skips_own_name(&self) -> bool {
        self.is_bound() && self.is_symmetric()
    }

    /// If our own port is not open, the first subject may find a waiter of the user who holds it.
    pub(super) fn subjects_at_port(&self, cx: &ConnectContext) -> &[Subject] {
        &self.subjects[usize::from(self.skips_own_name() && cx.port_is_open)..]
    }

    /// False if a connection to the port could only lead back to us, or to a name that we try anyway.
    fn has_use_for_port(&self, cx: &ConnectContext) -> bool {
        if !self.skips_own_name() {
            true
        } else if self.prefers_local() {
            !cx.port_is_open
        } else {
            self.subjects.len() > 1
        }
    }

    /// Whether the last try has shown that nobody waits.
    pub(super) fn has_found_no_waiter(&self) -> bool {
        self.last_miss.1 == Obstacle::NoWaiter
    }

    /// Whether a connection through the port is only a fallback.
    pub(super) fn prefers_local(&self) -> bool {
        matches!(self.route, Route::Local { .. })
    }

    pub(super) fn is_client(&self) -> bool {
        matches!(self.params.mode, Mode::Client)
    }

    /// How long the other end may keep a request that is sent now, for a waiter to come.
    pub(super) fn hold(&self, now: Instant) -> Duration {
        let mut hold = self.hold_until.saturating_duration_since(now);
        if self.hold_until > self.started {
            // The request may have spent its whole hold in our own queue, and the waiter still needs a moment.
            hold = hold.max(BINDING_LINGER);
        }
        // Only a refusal proves that nobody waits, so the first must come before the timeout.
        if let Some(deadline) = self.params.deadline
            && !self.has_found_no_waiter()
        {
            hold = hold.min(deadline.saturating_duration_since(now) / 2);
        }
        hold
    }

    pub(super) fn obstacle(&self, cx: &ConnectContext, dialler: &Dialler) -> Obstacle {
        let (since, obstacle) = self.last_miss;
        match self.route {
            Route::Local { .. } if cx.fds.is_waiting(self.id) => Obstacle::NoFds,
            Route::Local { .. } => obstacle,
            Route::Port if cx.key.is_awaited_by(self.id) => Obstacle::ReadingKey,
            Route::Port => dialler.obstacle(cx, self.id, since).unwrap_or(obstacle),
        }
    }

    /// Makes the tries that are due. Gives a socket if it has reached a binding on this host. One to
    /// the port comes later, from the dialler.
    pub(super) fn advance(
        &mut self,
        cx: &mut ConnectContext,
        dialler: &mut Dialler,
    ) -> Result<Option<HandshakeSocket>> {
        self.bind(cx)?;
        if self.is_bound() && matches!(self.params.mode, Mode::Resume { initiates: false, .. }) {
            return Ok(None);
        }
        if let Some(socket) = self.try_name(cx)? {
            return Ok(Some(socket));
        }
        if !self.has_use_for_port(cx) {
            dialler.leave(cx, self.id);
            return Ok(None);
        }
        if !self.is_exhausted(cx.now) {
            self.try_port(cx, dialler)?;
        }
        if self.is_exhausted(cx.now) {
            return Err(self.last_miss.1.error(cx, &self.params));
        }
        Ok(None)
    }

    /// Binds our names in order, as far as it can.
    fn bind(&mut self, cx: &mut ConnectContext) -> Result<()> {
        while let Some(binding) = self.bindings.iter_mut().find(|it| !it.is_bound()) {
            binding.bind(cx, self.id)?;
            if !binding.is_bound() {
                break;
            }
            // The peer may have looked for this name before, and now waits for us.
            self.try_again_at(cx.now);
        }
        if let Mode::Peer = self.params.mode
            && self.bindings[0].is_taken_elsewhere(cx)
            && !self.is_symmetric()
        {
            warn_once!(
                "several processes make the same peer request as {}, and the peer connects to one of them; set VIPL_JOB to keep jobs apart",
                self.params.local
            );
        }
        Ok(())
    }

    fn try_again_at(&mut self, at: Instant) {
        match &mut self.route {
            Route::Local { next_try, .. } => *next_try = at,
            Route::Port => self.port_try = PortTry::At(at),
        }
    }

    /// Tries the waiter's name, if that is due.
    fn try_name(&mut self, cx: &mut ConnectContext) -> Result<Option<HandshakeSocket>> {
        let names = &self.local_names[usize::from(self.skips_own_name())..];
        let Route::Local { next_try, watch } = &mut self.route else { return Ok(None) };
        if cx.now < *next_try && !watch.is_active() {
            cx.timers.set(self.id, *next_try);
            return Ok(None);
        }
        let (mut tried, mut pause) = (connect_to_any(cx, self.id, names)?, RETRY);
        if matches!(tried, Lookup::Absent) && cx.now < self.hold_until {
            pause = watch.renew(cx, &names[0], self.id).min(self.hold_until - cx.now);
            tried = connect_to_any(cx, self.id, names)?;
        }
        let (pause, obstacle) = match tried {
            Lookup::Connected(socket) => {
                *watch = BindingWatch::default();
                return Ok(Some(socket));
            }
            Lookup::NoFd => return Ok(None),
            Lookup::Full => (self.backoff(), Obstacle::NoReply),
            Lookup::Absent => match self.params.mode {
                Mode::Client => (pause, Obstacle::NoWaiter),
                Mode::Peer if self.is_bound() => (LOCAL_PEER_RETRY, Obstacle::NoWaiter),
                _ => (self.backoff(), Obstacle::NoWaiter),
            },
        };
        self.try_again_at(cx.now + pause);
        cx.timers.set(self.id, cx.now + pause);
        self.note_miss(cx.now, obstacle);
        Ok(None)
    }

    /// The port has shown that there is a waiter. It may be one of our own user's, which has just
    /// come.
    pub(super) fn try_name_now(&self, cx: &mut ConnectContext) -> Result<Option<HandshakeSocket>> {
        let names = &self.local_names[usize::from(self.skips_own_name())..];
        match connect_to_any(cx, self.id, names)? {
            Lookup::Connected(socket) => Ok(Some(socket)),
            _ => Ok(None),
        }
    }

    /// Queues for a connection to the port, if that is due.
    fn try_port(&mut self, cx: &mut ConnectContext, dialler: &mut Dialler) -> Result<()> {
        let PortTry::At(due) = self.port_try else { return Ok(()) };
        if cx.now < due {
            cx.timers.set(self.id, due);
            return Ok(());
        }
        let is_fallback = self.prefers_local();
        if !is_fallback {
            self.check_port(cx)?;
        }
        // Work on one host never makes a key.
        match cx.key.poll(self.id, if is_fallback { IfMissing::Fail } else { IfMissing::Make }) {
            Poll::Pending => {}
            Poll::Ready(Err(_)) if is_fallback => self.plan_fallback(cx, dialler),
            Poll::Ready(Err(error)) => return Err(error.logged()),
            Poll::Ready(Ok(())) if is_fallback && !self.is_client() => self.park(cx, dialler),
            Poll::Ready(Ok(())) => {
                self.port_try = PortTry::UnderWay;
                dialler.enqueue(cx, self.id, is_fallback);
            }
        }
        Ok(())
    }

    fn check_port(&self, cx: &mut ConnectContext) -> Result<()> {
        cx.transports.network(Role::Requester, cx.now)?;
        let why = match self.port {
            port if port.ip().is_unspecified() || port.port() == 0 => {
                "that is not a host's address"
            }
            SocketAddr::V6(port) if port.ip().is_unicast_link_local() && port.scope_id() == 0 => {
                "a link-local address needs its zone, as in fe80::2%eth0, or VIPL_DEVICE"
            }
            _ => return Ok(()),
        };
        Err(host_failure(&self.params, ErrorKind::NotReachable, why))
    }

    /// Whether a client has its answer: its hold is over, and no try is left.
    fn is_exhausted(&self, now: Instant) -> bool {
        let is_sure = matches!(
            self.last_miss.1,
            Obstacle::NoWaiter | Obstacle::Refused | Obstacle::OtherUser
        );
        let has_tried_all = match self.route {
            Route::Local { .. } => {
                self.port_try == PortTry::Never || now >= self.hold_until + 2 * RESPONSE
            }
            Route::Port => self.misses != 0,
        };
        self.is_client() && is_sure && has_tried_all && self.last_miss.0 >= self.hold_until
    }

    fn note_miss(&mut self, now: Instant, obstacle: Obstacle) {
        // Once the port has shown a waiter of another user, that explains more than each later miss
        // at our own user's socket name.
        let is_known = (self.last_miss.1, obstacle) == (Obstacle::OtherUser, Obstacle::NoWaiter);
        self.last_miss = (now, if is_known { Obstacle::OtherUser } else { obstacle });
        self.misses += 1;
    }

    fn backoff(&self) -> Duration {
        let longest = if self.is_client() { BINDING_LINGER } else { SLOW_RETRY };
        (POLL * (1 << self.misses.min(10))).min(longest)
    }

    /// An exchange on a socket of this family has come to nothing. `pause` is the least until the
    /// next.
    pub(super) fn on_miss(
        &mut self,
        cx: &mut ConnectContext,
        dialler: &mut Dialler,
        family: Family,
        obstacle: Obstacle,
        pause: Duration,
    ) {
        let at = cx.now + self.backoff().max(pause);
        dialler.leave(cx, self.id);
        match (&mut self.route, family) {
            (Route::Local { next_try, .. }, Family::Unix) => {
                *next_try = at;
                self.note_miss(cx.now, obstacle);
                if self.port_try == PortTry::UnderWay {
                    self.plan_fallback(cx, dialler);
                }
            }
            (Route::Local { .. }, Family::Tcp) if obstacle == Obstacle::OtherUser => {
                self.last_miss.1 = obstacle;
                self.port_try = PortTry::Never;
            }
            (Route::Local { .. }, Family::Tcp) => self.plan_fallback(cx, dialler),
            (Route::Port, _) => {
                self.note_miss(cx.now, obstacle);
                self.port_try = PortTry::At(at);
                if obstacle == Obstacle::NoWaiter && pause.is_zero() && !self.is_client() {
                    self.park(cx, dialler);
                }
            }
        }
    }

    /// The waiter is on this host, and the port has not led to it. Decides when to ask there again.
    fn plan_fallback(&mut self, cx: &mut ConnectContext, dialler: &mut Dialler) {
        let again = cx.now + (cx.now - self.started).max(PORT_FALLBACK);
        if !self.is_client() && cx.key.loaded().is_some() {
            self.park(cx, dialler);
        } else if cx.now < self.hold_until {
            self.port_try = PortTry::At(again.min(self.hold_until));
            cx.timers.set(self.id, again.min(self.hold_until));
        } else {
            self.port_try = PortTry::Never;
        }
    }

    /// Waits for the peer to connect to us, and leaves it to the dialler when to ask again.
    fn park(&mut self, cx: &mut ConnectContext, dialler: &mut Dialler) {
        let peer_will_connect = self.is_reachable(cx)
            && (matches!(self.params.mode, Mode::Peer) || self.prefers_local());
        let first = if peer_will_connect { RESPONSE } else { QUICK_RETRY };
        self.port_try = PortTry::UnderWay;
        self.was_parked = true;
        dialler.park(cx, self.id, first, self.prefers_local());
    }

    pub(super) fn on_port_failure(
        &mut self,
        cx: &mut ConnectContext,
        dialler: &mut Dialler,
        PortFailure { code, kind, lasted }: PortFailure,
    ) -> Result<()> {
        if self.prefers_local() {
            dialler.leave(cx, self.id);
            self.plan_fallback(cx, dialler);
            return Ok(());
        }
        let obstacle = match code {
            Some(code) if is_exhaustion(&io::Error::from_raw_os_error(code)) => {
                return Err(Error::system("connect", &io::Error::from_raw_os_error(code)));
            }
            Some(libc::ECONNREFUSED) if !self.local_names.is_empty() => Obstacle::NoWaiter,
            Some(libc::ECONNREFUSED) => Obstacle::Refused,
            Some(libc::ETIMEDOUT) => Obstacle::NoAnswer,
            None | Some(libc::ECONNRESET | libc::EPIPE | libc::ECONNABORTED) => Obstacle::HungUp,
            Some(code) => {
                let may_pass = code == libc::EADDRNOTAVAIL
                    || (kind == FailureKind::Unreachable && lasted < OUTAGE);
                // A suspended peer's host may be away too.
                if !may_pass && !matches!(self.params.mode, Mode::Resume { .. }) {
                    return Err(obstacle::unreachable(&self.params, code));
                }
                Obstacle::Unreachable(code)
            }
        };
        self.note_miss(cx.now, obstacle);
        let is_expected = matches!(self.params.mode, Mode::Resume { .. });
        if obstacle == Obstacle::Refused && lasted >= REFUSED_WARNING && !is_expected {
            // A program that asks in a loop never shows the error.
            obstacle::warn_of_refusal(&self.params);
        }
        if kind == FailureKind::Refused && !self.is_client() && self.is_reachable(cx) {
            self.park(cx, dialler);
        }
        Ok(())
    }

    /// From now on, only the port is tried.
    pub(super) fn use_network(&mut self, cx: &mut ConnectContext, dialler: &mut Dialler) {
        dialler.leave(cx, self.id);
        self.route = Route::Port;
        self.port_try = PortTry::At(cx.now);
        self.misses = 0;
        self.last_miss = (cx.now, Obstacle::AwaitingTurn);
    }

    /// The peer's request has taken the place of ours. If it comes to nothing, we try again at once.
    pub(super) fn on_incoming(&mut self, cx: &mut ConnectContext, dialler: &mut Dialler) {
        dialler.leave(cx, self.id);
        if self.port_try != PortTry::Never {
            dialler.on_incoming(cx);
            self.port_try = PortTry::At(cx.now);
        }
        self.try_again_at(cx.now);
    }
}

/// Tries the names in order, up to the first that is bound.
fn connect_to_any(cx: &mut ConnectContext, id: Id, names: &[String]) -> Result<Lookup> {
    for name in names {
        match look_up(cx, Purpose::Connect, id, name) {
            Ok(Lookup::Absent) => {}
            found => return found.map_err(|error| Error::system("connect", &error)),
        }
    }
    Ok(Lookup::Absent)
}
