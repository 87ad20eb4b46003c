//! Gets an attempt a socket to its waiter: at the waiter's name on this host, or through the port.
//! After each try that comes to nothing, it decides when and where to try next.

use std::io;
use std::net::SocketAddr;
use std::task::Poll;
use std::time::{Duration, Instant};

use super::dialler::{Diallers, PortFailure};
use super::identity::Holds;
use super::obstacle::{self, Obstacle, host_failure};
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
use crate::os::park::Deadline;
use crate::os::socket::is_exhaustion;
use crate::transport::setup::{Medium, Role};
use crate::via::error::{Error, ErrorKind, Result};

pub(super) struct Search {
    id: Id,
    mode: Mode,
    /// The waiter's port.
    port: SocketAddr,
    /// A binding with any of these will do.
    subjects: Vec<Subject>,
    /// The names of those bindings, if the waiter is on this host.
    local_names: Vec<String>,
    /// Both ends have one address, and we have bound the first of the names ourselves.
    skips_own_name: bool,
    route: Route,
    port_try: PortTry,
    started: Instant,
    deadline: Deadline,
    hold_until: Instant,
    /// When the last try ended, and how.
    last_miss: (Instant, Obstacle),
    misses: u32,
    was_parked: bool,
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

/// Whether the peer of a peer request or resumption can find us.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Visibility {
    Hidden,
    ToThisHost,
    ToAll,
}

impl Search {
    pub(super) fn new(
        cx: &mut ConnectContext,
        diallers: &Diallers,
        id: Id,
        params: &ConnectParams,
    ) -> Self {
        let (now, remote, own) = (cx.now, params.remote.host, cx.config.host);
        let mut port = with_zone(remote, cx.config.zone);
        let is_local = cx.is_this_host(port);
        if remote.ip().is_loopback() {
            port = own;
            port.set_port(remote.port());
        }
        let holds = matches!(params.mode, Mode::Client) && !cx.config.settings.strict;
        let hold_until = if holds { now + HOLD } else { now };
        let (mut route, mut port_try) = (Route::Port, PortTry::At(now));
        if is_local && !cx.transports.local(Role::Requester, now).is_empty() {
            route = Route::Local { next_try: now, watch: BindingWatch::default() };
            let time = params.deadline.map_or(HOLD, |at| at.saturating_duration_since(now));
            if !cx.transports.allows(Medium::Socket) {
                port_try = PortTry::Never;
            } else if !diallers.find(port).is_some_and(|it| it.has_connected()) {
                port_try = PortTry::At(hold_until.min(now + PORT_FALLBACK.min(time / 4)));
            }
        }
        let subjects = attempt_subjects(&cx.config, params, Whose::Theirs);
        let mut local_names = Vec::new();
        if is_local {
            local_names.extend(subjects.iter().map(|it| binding_name(remote.port(), it, None)));
        }
        Self {
            id,
            mode: params.mode,
            port,
            subjects,
            local_names,
            skips_own_name: false,
            route,
            port_try,
            started: now,
            deadline: params.deadline,
            hold_until,
            last_miss: (now, if is_local { Obstacle::Unfinished } else { Obstacle::NoAnswer }),
            misses: 0,
            was_parked: false,
        }
    }

    pub(super) fn local_name(&self) -> Option<&str> {
        self.local_names.first().map(String::as_str)
    }

    pub(super) fn skip_own_name(&mut self) {
        self.skips_own_name = true;
    }

    /// If our own port is not open, the first subject may find a waiter of the user who holds it.
    pub(super) fn subjects_at_port(&self, cx: &ConnectContext) -> &[Subject] {
        &self.subjects[usize::from(self.skips_own_name && cx.port_is_open)..]
    }

    /// False if a connection to the port could only lead back to us, or to a name that we try anyway.
    pub(super) fn has_use_for_port(&self, visibility: Visibility) -> bool {
        if !self.skips_own_name {
            true
        } else if self.prefers_local() {
            visibility != Visibility::ToAll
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

    fn is_client(&self) -> bool {
        matches!(self.mode, Mode::Client)
    }

    pub(super) fn hold_until(&self) -> Instant {
        self.hold_until
    }

    pub(super) fn holds(&self, now: Instant) -> Holds {
        let mut hold = self.hold_until.saturating_duration_since(now);
        if self.hold_until > self.started {
            // The request may have spent its whole hold in our own queue, and the waiter still needs a moment.
            hold = hold.max(BINDING_LINGER);
        }
        // Only a refusal proves that nobody waits, so the first must come before the timeout.
        if let Some(deadline) = self.deadline
            && !self.has_found_no_waiter()
        {
            hold = hold.min(deadline.saturating_duration_since(now) / 2);
        }
        // Shared memory must win if a waiter of our own user comes meanwhile.
        Holds {
            at_port: if self.prefers_local() { Duration::ZERO } else { hold },
            at_binding: hold,
        }
    }

    pub(super) fn obstacle(&self, cx: &ConnectContext, diallers: &Diallers) -> Obstacle {
        let (since, obstacle) = self.last_miss;
        match self.route {
            Route::Local { .. } if cx.fds.is_waiting(self.id) => Obstacle::NoFds,
            Route::Local { .. } => obstacle,
            Route::Port if cx.key.is_awaited_by(self.id) => Obstacle::ReadingKey,
            Route::Port => {
                let dialler = diallers.find(self.port);
                dialler.and_then(|it| it.obstacle(cx, self.id, since)).unwrap_or(obstacle)
            }
        }
    }

    /// Tries the waiter's name, if that is due.
    pub(super) fn try_name(
        &mut self,
        cx: &mut ConnectContext,
        visibility: Visibility,
    ) -> Result<Option<HandshakeSocket>> {
        let (is_client, backoff) = (self.is_client(), self.backoff());
        let Route::Local { next_try, watch } = &mut self.route else { return Ok(None) };
        let names = &self.local_names[usize::from(self.skips_own_name)..];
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
            Lookup::Full => (backoff, Obstacle::NoReply),
            Lookup::Absent if is_client => (pause, Obstacle::NoWaiter),
            Lookup::Absent
                if matches!(self.mode, Mode::Peer) && visibility != Visibility::Hidden =>
            {
                (LOCAL_PEER_RETRY, Obstacle::NoWaiter)
            }
            Lookup::Absent => (backoff, Obstacle::NoWaiter),
        };
        *next_try = cx.now + pause;
        cx.timers.set(self.id, *next_try);
        self.note_miss(cx.now, obstacle);
        Ok(None)
    }

    /// The port has shown that there is a waiter. It may be one of our own user's, which has just
    /// come.
    pub(super) fn try_name_now(
        &mut self,
        cx: &mut ConnectContext,
    ) -> Result<Option<HandshakeSocket>> {
        let names = &self.local_names[usize::from(self.skips_own_name)..];
        match connect_to_any(cx, self.id, names)? {
            Lookup::Connected(socket) => Ok(Some(socket)),
            _ => Ok(None),
        }
    }

    /// Queues for a connection to the port, if that is due.
    pub(super) fn try_port(
        &mut self,
        cx: &mut ConnectContext,
        diallers: &mut Diallers,
        params: &ConnectParams,
        visibility: Visibility,
    ) -> Result<()> {
        let PortTry::At(due) = self.port_try else { return Ok(()) };
        if cx.now < due {
            cx.timers.set(self.id, due);
            return Ok(());
        }
        let is_fallback = self.prefers_local();
        if !is_fallback {
            self.check_port(cx, params)?;
        }
        // Work on one host never makes a key.
        match cx.key.poll(self.id, if is_fallback { IfMissing::Fail } else { IfMissing::Make }) {
            Poll::Pending => {}
            Poll::Ready(Err(_)) if is_fallback => self.plan_fallback(cx, diallers, visibility),
            Poll::Ready(Err(error)) => return Err(error.logged()),
            Poll::Ready(Ok(())) if is_fallback && !self.is_client() => {
                self.park(cx, diallers, visibility)
            }
            Poll::Ready(Ok(())) => {
                self.port_try = PortTry::UnderWay;
                diallers.to(self.port).enqueue(cx, self.id, is_fallback);
            }
        }
        Ok(())
    }

    fn check_port(&self, cx: &mut ConnectContext, params: &ConnectParams) -> Result<()> {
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
        Err(host_failure(params, ErrorKind::NotReachable, why))
    }

    pub(super) fn last_obstacle(&self) -> Obstacle {
        self.last_miss.1
    }

    /// Whether a client has its answer: its hold is over, and no try is left.
    pub(super) fn is_exhausted(&self, now: Instant) -> bool {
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
        diallers: &mut Diallers,
        family: Family,
        obstacle: Obstacle,
        pause: Duration,
        visibility: Visibility,
    ) {
        let at = cx.now + self.backoff().max(pause);
        self.leave_dialler(cx, diallers);
        match (&mut self.route, family) {
            (Route::Local { next_try, .. }, Family::Unix) => {
                *next_try = at;
                self.note_miss(cx.now, obstacle);
                if self.port_try == PortTry::UnderWay {
                    self.plan_fallback(cx, diallers, visibility);
                }
            }
            (Route::Local { .. }, Family::Tcp) if obstacle == Obstacle::OtherUser => {
                self.last_miss.1 = obstacle;
                self.port_try = PortTry::Never;
            }
            (Route::Local { .. }, Family::Tcp) => self.plan_fallback(cx, diallers, visibility),
            (Route::Port, _) => {
                self.note_miss(cx.now, obstacle);
                self.port_try = PortTry::At(at);
                if obstacle == Obstacle::NoWaiter && pause.is_zero() && !self.is_client() {
                    self.park(cx, diallers, visibility);
                }
            }
        }
    }

    fn plan_fallback(
        &mut self,
        cx: &mut ConnectContext,
        diallers: &mut Diallers,
        visibility: Visibility,
    ) {
        let again = cx.now + (cx.now - self.started).max(PORT_FALLBACK);
        if !self.is_client() && cx.key.loaded().is_some() {
            self.park(cx, diallers, visibility);
        } else if cx.now < self.hold_until {
            self.port_try = PortTry::At(again.min(self.hold_until));
            cx.timers.set(self.id, again.min(self.hold_until));
        } else {
            self.port_try = PortTry::Never;
        }
    }

    fn park(&mut self, cx: &mut ConnectContext, diallers: &mut Diallers, visibility: Visibility) {
        let peer_will_connect = visibility == Visibility::ToAll
            && (matches!(self.mode, Mode::Peer) || self.prefers_local());
        let first = if peer_will_connect { RESPONSE } else { QUICK_RETRY };
        self.port_try = PortTry::UnderWay;
        self.was_parked = true;
        diallers.to(self.port).park(cx, self.id, first, self.prefers_local());
    }

    pub(super) fn on_port_failure(
        &mut self,
        cx: &mut ConnectContext,
        diallers: &mut Diallers,
        params: &ConnectParams,
        PortFailure { code, kind, lasted }: PortFailure,
        visibility: Visibility,
    ) -> Result<()> {
        if self.prefers_local() {
            self.leave_dialler(cx, diallers);
            self.plan_fallback(cx, diallers, visibility);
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
                if !may_pass && !matches!(self.mode, Mode::Resume { .. }) {
                    return Err(obstacle::unreachable(params, code));
                }
                Obstacle::Unreachable(code)
            }
        };
        self.note_miss(cx.now, obstacle);
        let is_expected = matches!(self.mode, Mode::Resume { .. });
        if obstacle == Obstacle::Refused && lasted >= REFUSED_WARNING && !is_expected {
            // A program that asks in a loop never shows the error.
            obstacle::warn_of_refusal(params);
        }
        if kind == FailureKind::Refused && !self.is_client() && visibility == Visibility::ToAll {
            self.park(cx, diallers, visibility);
        }
        Ok(())
    }

    /// From now on, only the port is tried.
    pub(super) fn use_network(&mut self, cx: &mut ConnectContext, diallers: &mut Diallers) {
        self.leave_dialler(cx, diallers);
        self.route = Route::Port;
        self.port_try = PortTry::At(cx.now);
        self.misses = 0;
        self.last_miss = (cx.now, Obstacle::Queued);
    }

    /// Our name has been bound. The peer may have looked for it before, and now waits for us.
    pub(super) fn on_bound(&mut self, now: Instant) {
        match &mut self.route {
            Route::Local { next_try, .. } => *next_try = now,
            Route::Port => self.port_try = PortTry::At(now),
        }
    }

    /// The peer's request has taken the place of ours.
    pub(super) fn on_incoming(&mut self, cx: &mut ConnectContext, diallers: &mut Diallers) {
        self.leave_dialler(cx, diallers);
        if self.port_try != PortTry::Never {
            diallers.to(self.port).on_incoming(cx);
            self.port_try = PortTry::At(cx.now);
        }
        self.on_bound(cx.now);
    }

    pub(super) fn on_connected(&self, cx: &mut ConnectContext, diallers: &mut Diallers) {
        diallers.to(self.port).on_connected(cx, self.was_parked);
    }

    pub(super) fn leave_dialler(&self, cx: &mut ConnectContext, diallers: &mut Diallers) {
        if diallers.find(self.port).is_some() {
            diallers.to(self.port).leave(cx, self.id);
        }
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
