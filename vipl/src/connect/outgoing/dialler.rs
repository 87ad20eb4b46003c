//! Opens the TCP connections to other hosts' ports, and gives them to the attempts that queue here.
//!
//! Until it is greeted, a connection belongs to no attempt. So one that is slow still serves a
//! later request, and one that fails tells all of them about the host.

use std::collections::BTreeSet;
use std::io;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;
use tracing::debug;

use super::obstacle::Obstacle;
use super::redial::{Demand, FailureKind, Redial};
use crate::connect::context::ConnectContext;
use crate::connect::fd_budget::Purpose;
use crate::connect::handshake::message::Packet;
use crate::connect::id::{Id, new_id};
use crate::connect::socket::{Family, HandshakeSocket};
use crate::connect::tuning::{RECHECK_SHARE, RESPONSE, SLOW_RETRY, WINDOW};
use crate::os::socket::{Socket, is_exhaustion, with_input};

/// One for each port that an attempt has named. An idle one holds no socket and no timer.
#[derive(Default)]
pub(crate) struct Diallers {
    by_id: FxHashMap<Id, Dialler>,
    ids: FxHashMap<SocketAddr, Id>,
}

impl Diallers {
    pub(super) fn to(&mut self, to: SocketAddr) -> &mut Dialler {
        let id = *self.ids.entry(to).or_insert_with(new_id);
        self.by_id.entry(id).or_insert_with(|| Dialler::new(id, to))
    }

    pub(super) fn find(&self, to: SocketAddr) -> Option<&Dialler> {
        self.by_id.get(self.ids.get(&to)?)
    }

    pub(crate) fn get_mut(&mut self, id: Id) -> Option<&mut Dialler> {
        self.by_id.get_mut(&id)
    }
}

pub(crate) struct Dialler {
    id: Id,
    to: SocketAddr,
    /// Attempts that want a connection, oldest first.
    queue: BTreeSet<Id>,
    /// The attempts that have a connection and are not yet authenticated. Each counts against
    /// `WINDOW` only until its time here, so that those for an absent waiter hold up no others.
    window: Vec<(Id, Instant)>,
    /// With the time at which each was dialled, oldest first.
    ungreeted: Vec<(HandshakeSocket, Instant)>,
    redial: Redial,
    parked: Parked,
    /// The attempts have another way to their waiter, so the port is not worth many tries.
    is_fallback: bool,
    /// An attempt has connected through this port, so later ones on this host ask it at once.
    pub(super) has_connected: bool,
}

/// Peer requests that have missed, and wait for the peer to connect to us.
#[derive(Default)]
struct Parked {
    attempts: BTreeSet<Id>,
    /// When some of them next ask again, and the pause before that, which doubles each time.
    recheck: Option<(Instant, Duration)>,
    /// The last attempt to ask again. They take turns from the newest down, as the peer is likely to
    /// dial us for the oldest first.
    last_rechecked: Id,
    /// When the host last connected to us.
    last_incoming: Option<Instant>,
}

/// What a dialler has for an attempt.
pub(crate) enum PortEvent {
    /// A connection, and the first packet that has come on it.
    Greeted(HandshakeSocket, Box<Packet>),
    Failed(PortFailure),
}

#[derive(Clone, Copy)]
pub(crate) struct PortFailure {
    /// `None` for a hang-up.
    pub(super) code: Option<i32>,
    pub(super) kind: FailureKind,
    /// For how long connections have been failing like this.
    pub(super) lasted: Duration,
}

impl Dialler {
    fn new(id: Id, to: SocketAddr) -> Self {
        Self {
            id,
            to,
            queue: BTreeSet::new(),
            window: Vec::new(),
            ungreeted: Vec::new(),
            redial: Redial::default(),
            parked: Parked::default(),
            is_fallback: false,
            has_connected: false,
        }
    }

    pub(super) fn enqueue(&mut self, cx: &mut ConnectContext, attempt: Id, is_fallback: bool) {
        self.parked.attempts.remove(&attempt);
        self.is_fallback = is_fallback && (self.is_fallback || self.queue.is_empty());
        self.queue.insert(attempt);
        cx.wake(self.id);
    }

    /// `first` is how soon to ask again, unless others are parked already.
    pub(super) fn park(
        &mut self,
        cx: &mut ConnectContext,
        attempt: Id,
        first: Duration,
        is_fallback: bool,
    ) {
        self.is_fallback = is_fallback;
        self.leave(cx, attempt);
        self.parked.attempts.insert(attempt);
        cx.timers.set(self.id, self.parked.recheck.get_or_insert((cx.now + first, first)).0);
    }

    /// The attempt needs nothing from here any more.
    pub(super) fn leave(&mut self, cx: &mut ConnectContext, attempt: Id) {
        let before = self.window.len();
        self.window.retain(|&(id, _)| id != attempt);
        let was_parked = self.parked.attempts.remove(&attempt);
        self.queue.remove(&attempt);
        if self.queue.is_empty() {
            self.rest(cx);
        } else if self.window.len() != before {
            cx.wake(self.id);
        }
        if was_parked && self.parked.attempts.is_empty() {
            self.parked.recheck = None;
        }
        if self.queue.is_empty() && self.parked.attempts.is_empty() {
            cx.forget(self.id);
        }
    }

    /// The host has connected to us, so the parked requests can expect the same.
    pub(super) fn on_incoming(&mut self, cx: &ConnectContext) {
        if let Some((at, interval)) = &mut self.parked.recheck {
            *at = cx.now + *interval;
            self.parked.last_incoming = Some(cx.now);
        }
    }

    /// An attempt has connected. If it had been parked, and the host has not connected to us lately,
    /// a firewall may let only our connections through. So two more parked requests ask again.
    pub(super) fn on_connected(&mut self, cx: &mut ConnectContext, was_parked: bool) {
        self.has_connected = true;
        let is_one_way = self.parked.last_incoming.is_none_or(|at| cx.now >= at + SLOW_RETRY);
        if was_parked && is_one_way && !self.parked.attempts.is_empty() {
            self.unpark(2);
            cx.wake(self.id);
        } else if self.parked.attempts.is_empty() {
            self.parked.recheck = None;
        }
    }

    fn unpark(&mut self, count: usize) {
        let Parked { attempts, last_rechecked, .. } = &mut self.parked;
        for _ in 0..count {
            let next = attempts.range(..*last_rechecked).next_back().or(attempts.last());
            let Some(&attempt) = next else { return };
            attempts.remove(&attempt);
            self.queue.insert(attempt);
            *last_rechecked = attempt;
        }
    }

    /// What holds up the queue, if this knows better than an attempt's last answer.
    pub(super) fn obstacle(
        &self,
        cx: &ConnectContext,
        attempt: Id,
        since: Instant,
    ) -> Option<Obstacle> {
        if !self.queue.contains(&attempt) {
            return None;
        }
        if let Some(&(_, oldest)) = self.ungreeted.first()
            && cx.now >= self.redial.silent_since(oldest) + self.redial.patience()
        {
            return if any_round_trip(&self.ungreeted).is_some() {
                Some(Obstacle::NoGreeting { is_final: self.redial.has_tried_enough() })
            } else if self.redial.is_failing(cx.now) {
                // A firewall sends only one ICMP error a second, and is silent between them.
                None
            } else {
                Some(Obstacle::NoAnswer)
            };
        }
        if cx.fds.is_waiting(self.id) {
            Some(Obstacle::NoFds)
        } else if self.redial.last_greeting.is_some_and(|at| at > since) {
            Some(Obstacle::AwaitingTurn)
        } else {
            None
        }
    }

    pub(crate) fn advance(&mut self, cx: &mut ConnectContext) -> Vec<(Id, PortEvent)> {
        let mut events = Vec::new();
        self.recheck(cx);
        self.read_greetings(cx, &mut events);
        self.window.retain(|&(_, until)| cx.now < until);
        if self.queue.is_empty() {
            self.rest(cx);
        } else if events.iter().all(|(_, event)| matches!(event, PortEvent::Greeted(..))) {
            cx.timers.set(self.id, self.window.first().map(|&(_, until)| until));
            self.open_sockets(cx, &mut events);
        }
        events
    }

    /// Nobody wants a connection, so none is kept.
    fn rest(&mut self, cx: &mut ConnectContext) {
        self.close(0..self.ungreeted.len());
        self.redial.on_idle();
        cx.fds.forget(self.id);
    }

    /// Closes ungreeted connections by a reset, which leaves no socket in TIME_WAIT.
    fn close(&mut self, range: std::ops::Range<usize>) {
        for (socket, _) in self.ungreeted.drain(range) {
            socket.raw().reset_on_close();
        }
    }

    fn recheck(&mut self, cx: &mut ConnectContext) {
        if let Some((_, interval)) = self.parked.recheck.filter(|&(at, _)| cx.now >= at) {
            let interval = (2 * interval).min(SLOW_RETRY);
            let count = self.parked.attempts.len().div_ceil(RECHECK_SHARE);
            self.parked.recheck =
                if count == 0 { None } else { Some((cx.now + interval, interval)) };
            // The requests of the last round may still be queued for a silent host, and count too.
            self.unpark(count.saturating_sub(self.queue.len()));
        }
        cx.timers.set(self.id, self.parked.recheck.map(|(at, _)| at));
    }

    fn read_greetings(&mut self, cx: &mut ConnectContext, events: &mut Vec<(Id, PortEvent)>) {
        let has_input = with_input(self.ungreeted.iter().map(|(socket, _)| socket.raw()));
        let mut failure = None;
        for ((mut socket, dialled), has_input) in
            std::mem::take(&mut self.ungreeted).into_iter().zip(has_input)
        {
            let read = if has_input && !self.queue.is_empty() { socket.read() } else { Ok(None) };
            match read {
                Ok(None) => self.ungreeted.push((socket, dialled)),
                Ok(Some(packet)) => {
                    let attempt = self.queue.pop_first().expect("the queue is not empty");
                    let round_trip = socket.raw().round_trip();
                    let older = self.ungreeted.iter().map(|&(_, at)| at);
                    self.redial.on_greeting(cx.now, dialled, round_trip, older);
                    self.window.push((attempt, cx.now + RESPONSE + 4 * round_trip));
                    socket.pass_to(attempt);
                    events.push((attempt, PortEvent::Greeted(socket, Box::new(packet))));
                }
                Err(error) => failure = Some((error, dialled)),
            }
        }
        if let Some((error, dialled)) = failure {
            self.fail(cx, &error, dialled, events);
        }
    }

    fn open_sockets(&mut self, cx: &mut ConnectContext, events: &mut Vec<(Id, PortEvent)>) {
        let wanted = self.queue.len().min(WINDOW.saturating_sub(self.window.len()));
        if wanted == 0 {
            return;
        }
        let dialled: Vec<_> = self.ungreeted.iter().map(|&(_, at)| at).collect();
        let demand = Demand { wanted, is_fallback: self.is_fallback, dialled: &dialled };
        let plan = self.redial.plan(cx.now, &demand, || any_round_trip(&self.ungreeted));
        cx.timers.set(self.id, plan.wake);
        // Of too many connections, the middle ones go. The oldest stay in case the host is only slow.
        let first_kept =
            self.ungreeted.len().saturating_sub(plan.surplus.saturating_sub(plan.dials));
        if first_kept > wanted {
            self.close(wanted..first_kept);
        }
        let (own, protocol) = (cx.config.host, cx.protocol);
        let keeps_to_own = cx.config.is_named && own.is_ipv4() == self.to.is_ipv4();
        let from = if keeps_to_own { Some(own) } else { None };
        for _ in 0..plan.dials {
            let watched = match cx
                .open(Purpose::Connect, self.id, || Socket::connect_tcp(self.to, from, protocol))
            {
                Ok(Some((socket, permit))) => {
                    HandshakeSocket::new(socket, Family::Tcp, permit, &cx.poller, self.id)
                }
                Ok(None) => break,
                Err(error) => Err(error),
            };
            match watched {
                Ok(socket) => self.ungreeted.push((socket, cx.now)),
                Err(error) => return self.fail(cx, &error, cx.now, events),
            }
        }
        if plan.dials != 0 {
            let (ungreeted, queued) = (self.ungreeted.len(), self.queue.len());
            debug!(to = %self.to, opened = plan.dials, ungreeted, queued, "connecting to the port");
        }
    }

    /// Tells every attempt in the queue, unless the failure is our own lack of resources.
    fn fail(
        &mut self,
        cx: &mut ConnectContext,
        error: &io::Error,
        dialled: Instant,
        events: &mut Vec<(Id, PortEvent)>,
    ) {
        let kind = match error.raw_os_error() {
            Some(libc::ECONNREFUSED) => FailureKind::Refused,
            Some(libc::ENETUNREACH | libc::EHOSTUNREACH | libc::ENETDOWN | libc::EHOSTDOWN) => {
                FailureKind::Unreachable
            }
            _ => FailureKind::Other,
        };
        let lasted = self.redial.on_failure(cx.now, dialled, kind);
        debug!(to = %self.to, %error, ?lasted, "a connection to the port failed");
        let failure = PortFailure { code: error.raw_os_error(), kind, lasted };
        let told = self.queue.iter().take(if is_exhaustion(error) { 1 } else { usize::MAX });
        events.extend(told.map(|&attempt| (attempt, PortEvent::Failed(failure))));
        cx.wake(self.id);
    }
}

/// The round trip of a connection that TCP has set up, if there is one.
fn any_round_trip(ungreeted: &[(HandshakeSocket, Instant)]) -> Option<Duration> {
    let mut sockets = ungreeted.iter().map(|(socket, _)| socket.raw());
    sockets.find(|socket| socket.peer_address().is_some()).map(Socket::round_trip)
}
