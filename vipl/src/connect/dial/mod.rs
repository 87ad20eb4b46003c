//! An outgoing attempt: a client's request, a peer request, or a resumption. The last two also make
//! a claim, so that whichever end comes later finds the other.

mod answers;

use std::io;
use std::time::{Duration, Instant};

use self::answers::on_line_error;
use super::address::to_ipv6;
use super::call::Call;
use super::device::is_local;
use super::handshake::{Caller, yields};
use super::line::Line;
use super::manager::ConnectionManager;
use super::message::{Attributes, Origin, Preamble, Request};
use super::port::HOLD;
use super::request::{ConnectParams, Connection, Id, Mode, Outcome, claim_name};
use super::vigil::Vigil;
use crate::os::park::earliest;
use crate::os::socket::{Socket, is_exhaustion};
use crate::os::{self, interfaces};
use crate::transport::verbs::Candidate;
use crate::via::attributes::{Transport, ViAttributes};
use crate::via::error::{Error, ErrorKind, Result};
use crate::via::handle::Handle;

/// How long past the hold a handshake may take, on a machine that is overloaded.
const SLACK: Duration = Duration::from_secs(3);

/// A process that is stopped still gets its share of the port's connections, and never greets them.
/// So after this long, a further one is opened beside them.
const GREETING: Duration = Duration::from_millis(30);
const MAX_UNGREETED: usize = 4;

/// A peer on this host that comes after our claim finds it, so looking for the peer is a safety net.
/// A full mesh has tens of thousands of such requests, and quick retries starve the late ranks.
const LOOK_AGAIN: Duration = Duration::from_secs(5);

pub(super) struct Dial {
    order: ConnectParams,
    is_local: bool,
    by_network: bool,
    /// The rank, and then the session.
    luck: [u8; 24],
    hold_until: Instant,
    next_try: Instant,
    tries: u32,
    ungreeted: Vec<Line>,
    engaged: Option<(Line, Caller)>,
    candidate: Option<Candidate>,
    vigil: Option<Vigil>,
    claim: Option<Id>,
    /// The other end's call, which has taken the place of ours.
    rival_call: Option<Id>,
    /// The host has answered in some way, so silence is not the network's.
    host_is_up: bool,
    withdrawn: bool,
}

impl Dial {
    fn is_client(&self) -> bool {
        matches!(self.order.mode, Mode::Client)
    }

    fn rank(&self) -> u64 {
        u64::from_le_bytes(*self.luck.first_chunk().expect("there are more"))
    }

    fn session(&self) -> [u8; 16] {
        *self.luck.last_chunk().expect("there are more")
    }

    fn error(&self, kind: ErrorKind, what: impl std::fmt::Display) -> Error {
        Error::new(kind, format!("cannot connect to {}: {what}", self.order.remote))
    }

    fn no_match(&self) -> Error {
        self.error(
            ErrorKind::NoMatch,
            "nobody waits there; check that both ends have the same user, VIPL_PORT and VIPL_JOB",
        )
    }

    /// This try has come to nothing. A client gives up if that is sure and its hold is over.
    fn missed(&mut self, now: Instant, is_sure: bool) -> Result<()> {
        (self.engaged, self.candidate) = (None, None);
        self.ungreeted.clear();
        self.host_is_up = true;
        if self.is_client() && is_sure && now >= self.hold_until {
            return Err(self.no_match());
        }
        self.next_try =
            now + Duration::from_millis(if self.is_client() { 1 } else { 1 << self.tries.min(9) });
        Ok(())
    }

    /// Until when the other end may confirm its call. A resumption must stay easy to withdraw.
    pub(super) fn timeout(&self, least: Instant) -> Option<Instant> {
        match self.order.mode {
            Mode::Peer => self.order.deadline.map(|deadline| deadline.max(least)),
            _ => Some(least),
        }
    }

    /// When the attempt fails, if nothing changes.
    fn limit(&self) -> Option<Instant> {
        let is_taken = self.engaged.as_ref().is_some_and(|(_, caller)| caller.is_taken());
        let gives_up = self.is_client() && self.host_is_up && !is_taken;
        earliest(self.order.deadline, gives_up.then_some(self.hold_until + SLACK))
    }

    /// Whom it is calling, and what it is held up by.
    pub(super) fn describe(&self) -> (String, &'static str) {
        let why = match &self.engaged {
            Some((_, caller)) if caller.is_taken() => "it has not accepted yet",
            _ if self.host_is_up => "nobody waits there yet",
            _ => "the host does not answer",
        };
        (self.order.remote.to_string(), why)
    }

    fn expired(&self) -> Error {
        match &self.engaged {
            Some((_, caller)) if caller.is_taken() => {
                self.error(ErrorKind::Timeout, "it neither accepted nor rejected in time")
            }
            _ if !self.is_client() && self.host_is_up => {
                self.error(ErrorKind::Timeout, "the peer did not ask in time")
            }
            _ if !self.ungreeted.is_empty() && self.host_is_up => {
                let why = "it does not greet; the process may be stopped, or another program may hold the port, which VIPL_PORT changes";
                self.error(ErrorKind::NoMatch, why).logged()
            }
            _ if self.host_is_up => self.no_match(),
            _ => self
                .error(
                    ErrorKind::Timeout,
                    "the host does not answer; check the address and the firewall",
                )
                .logged(),
        }
    }
}

impl ConnectionManager {
    pub(super) fn start_dial(&mut self, id: Id, order: ConnectParams) {
        let (now, settings) = (Instant::now(), &self.config.settings);
        let is_local = is_local(order.remote.host.ip());
        let holds = matches!(order.mode, Mode::Client) && !settings.strict;
        let mut dial = Dial {
            is_local,
            by_network: !is_local || !settings.transports.has(Transport::Shm),
            luck: [0; 24],
            hold_until: if holds { now + HOLD } else { now },
            next_try: now,
            tries: 0,
            ungreeted: Vec::new(),
            engaged: None,
            candidate: None,
            vigil: None,
            claim: None,
            rival_call: None,
            host_is_up: is_local,
            withdrawn: false,
            order,
        };
        let luck = os::random().map_err(|error| Error::system("get random bytes", &error));
        let prepared = luck
            .map(|luck| dial.luck = luck)
            .and_then(|()| if dial.is_client() { Ok(()) } else { self.serve_network() });
        self.dials.insert(id, dial);
        match prepared {
            Ok(()) => self.advance_dial(id),
            Err(error) => self.fail_dial(id, error),
        }
    }

    pub(super) fn end_dial(&mut self, id: Id) -> Option<Dial> {
        let dial = self.dials.remove(&id)?;
        dial.claim.map(|claim| self.claims.remove(&claim));
        dial.rival_call.map(|call| self.calls.remove(&call));
        Some(dial)
    }

    pub(super) fn fail_dial(&mut self, id: Id, error: Error) {
        if let Some(dial) = self.end_dial(id) {
            self.outcomes.push(Outcome { vi: dial.order.vi, attempt: id, result: Err(error) });
        }
    }

    pub(super) fn withdraw_dial(&mut self, id: Id) {
        if let Some(dial) = self.dials.get_mut(&id) {
            dial.withdrawn = true;
            self.advance_dial(id);
        }
    }

    /// The other end has called. If its call is to win, this gives up ours, and names our VI.
    pub(super) fn dial_yields(
        &mut self,
        id: Id,
        call: Id,
        their_rank: u64,
    ) -> Option<(Handle, ViAttributes)> {
        let dial = self.dials.get_mut(&id)?;
        let is_free = !dial.rival_call.is_some_and(|other| self.calls.contains_key(&other));
        let own = dial.engaged.as_ref().map(|(_, caller)| caller);
        (is_free && their_rank != dial.rank() && yields(own, dial.rank(), their_rank)).then(|| {
            (dial.engaged, dial.candidate, dial.rival_call) = (None, None, Some(call));
            dial.ungreeted.clear();
            (dial.order.vi, dial.order.attributes)
        })
    }

    pub(super) fn advance_dial(&mut self, id: Id) {
        let Some(mut dial) = self.dials.remove(&id) else { return };
        let (vi, result) = (dial.order.vi, self.pursue(id, &mut dial, Instant::now()));
        self.dials.insert(id, dial);
        if let Some(result) = result.transpose() {
            self.end_dial(id);
            self.outcomes.push(Outcome { vi, attempt: id, result });
        }
    }

    fn pursue(&mut self, id: Id, dial: &mut Dial, now: Instant) -> Result<Option<Connection>> {
        let rival_call = dial.rival_call.and_then(|call| self.calls.get(&call));
        if rival_call.is_some_and(Call::is_committed) {
            return Ok(None);
        }
        let is_answering = rival_call.is_some();
        if dial.withdrawn {
            return Err(Error::state("the attempt was withdrawn"));
        }
        if let Some(connection) = self.listen_to_lines(dial, now)? {
            return Ok(Some(connection));
        }
        if dial.limit().is_some_and(|limit| now >= limit) {
            return Err(dial.expired());
        }
        let mut next = dial.limit();
        if dial.engaged.is_none() && !is_answering {
            if (now >= dial.next_try || dial.vigil.is_some()) && !self.try_again(id, dial, now)? {
                dial.next_try = now + Duration::from_secs(3600);
            }
            next = earliest(next, Some(dial.next_try));
        }
        next.into_iter().for_each(|at| self.wake_at(id, at));
        Ok(None)
    }

    /// Makes the claim if there should be one, and dials. False if there is only waiting to do.
    fn try_again(&mut self, id: Id, dial: &mut Dial, now: Instant) -> Result<bool> {
        let (order, job) = (&dial.order, &self.config.settings.job);
        let theirs = claim_name(order.remote.host.port(), &order.subject(job, false), None);
        if !dial.is_client() {
            let from = (matches!(order.mode, Mode::Peer) && !dial.is_local)
                .then(|| order.remote.host.ip());
            let ours = claim_name(self.config.host.port(), &order.subject(job, true), from);
            // With equal addresses, the end that has the claim would only dial itself.
            let waits = ours == theirs || matches!(order.mode, Mode::Resume { dials: false, .. });
            if dial.claim.is_none() {
                dial.claim = self.claim_for_dial(ours, id)?;
            }
            if waits && dial.claim.is_some() {
                return Ok(false);
            }
        }
        dial.tries += 1;
        if dial.by_network {
            self.dial_network(id, dial, now)?
        } else {
            self.dial_local(id, dial, &theirs, now)?
        }
        Ok(true)
    }

    fn dial_local(&mut self, id: Id, dial: &mut Dial, name: &str, now: Instant) -> Result<()> {
        let (mut connected, mut pause) = (Socket::connect_local(name), Duration::ZERO);
        if connected.is_err() && now < dial.hold_until {
            pause = Vigil::keep(&mut dial.vigil, name, &self.poller, id);
            connected = Socket::connect_local(name);
        }
        match connected.and_then(|socket| Line::new(socket, true, &self.poller, id)) {
            Ok(line) if line.socket.is_own_user() => {
                dial.vigil = None;
                dial.engaged = Some((line, Caller::new(self.request(dial, now), None)));
            }
            Err(error) if is_exhaustion(&error) => return Err(Error::system("connect", &error)),
            Err(error)
                if matches!(dial.order.mode, Mode::Peer)
                    && dial.claim.is_some()
                    && error.kind() == io::ErrorKind::ConnectionRefused =>
            {
                dial.next_try = now + LOOK_AGAIN;
            }
            other => {
                dial.missed(
                    now,
                    !other.is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock),
                )?;
                dial.next_try = dial.next_try.max(dial.hold_until.min(now + pause));
            }
        }
        Ok(())
    }

    fn dial_network(&mut self, id: Id, dial: &mut Dial, now: Instant) -> Result<()> {
        self.network_transports()?;
        self.key().map_err(Error::logged)?;
        let (own, mut to) = (self.config.host.ip(), dial.order.remote.host);
        if to.ip().is_loopback() {
            to.set_ip(own);
        }
        if to.ip().is_unspecified() || to.port() == 0 {
            return Err(dial
                .error(ErrorKind::NotReachable, "that is not a host's address")
                .logged());
        }
        let from = (self.config.is_named && own.is_ipv4() == to.is_ipv4()).then_some(own);
        dial.host_is_up |= dial.ungreeted.iter().any(|line| line.socket.peer_ip().is_some());
        if dial.ungreeted.len() == MAX_UNGREETED {
            // The oldest stays, in case the host is only slow.
            dial.ungreeted.remove(1);
        }
        let waited = now.saturating_duration_since(dial.hold_until);
        dial.next_try = now + (GREETING + waited / 4).min(Duration::from_secs(1));
        match Socket::connect_tcp(to, from)
            .and_then(|socket| Line::new(socket, false, &self.poller, id))
        {
            Ok(line) => dial.ungreeted.push(line),
            Err(error) => on_line_error(dial, &error, now)?,
        }
        Ok(())
    }

    fn request(&mut self, dial: &Dial, now: Instant) -> Request {
        let allowed = self.config.settings.transports;
        Request {
            attributes: Attributes::new(&dial.order.attributes),
            transports: if dial.by_network {
                self.network_transports().unwrap_or(allowed)
            } else {
                allowed
            }
            .0,
            hold_ms: (dial.hold_until.saturating_duration_since(now).as_millis() as u32).into(),
            rank: dial.rank().into(),
            session: dial.session(),
            from: Origin::new(self.config.host, dial.order.local.as_bytes()),
        }
    }

    fn network_caller(&mut self, dial: &Dial, now: Instant) -> Result<Caller> {
        let (request, names_host) =
            (self.request(dial, now), matches!(dial.order.mode, Mode::Peer));
        let mut preamble = Preamble {
            subject: dial.order.subject(&self.config.settings.job, false),
            nonce: os::random().map_err(|error| Error::system("get random bytes", &error))?,
            hold_ms: request.hold_ms,
            names_host: names_host.into(),
            hosts: Default::default(),
        };
        if names_host {
            let others = interfaces::list().unwrap_or_default().into_iter().map(|entry| entry.ip);
            let ips =
                [self.config.host.ip()].into_iter().chain(others).filter(|ip| !ip.is_loopback());
            preamble
                .hosts
                .iter_mut()
                .zip(ips)
                .for_each(|(place, ip)| *place = to_ipv6(ip).octets());
        }
        Ok(Caller::new(request, Some((self.key()?, preamble))))
    }

    fn listen_to_lines(&mut self, dial: &mut Dial, now: Instant) -> Result<Option<Connection>> {
        let read = match &mut dial.engaged {
            Some((line, _)) => line.read(),
            None => {
                let mut reads =
                    dial.ungreeted.iter_mut().map(|line| line.read().transpose()).enumerate();
                let Some((index, read)) = reads.find_map(|(index, read)| Some((index, read?)))
                else {
                    return Ok(None);
                };
                dial.engaged =
                    Some((dial.ungreeted.swap_remove(index), self.network_caller(dial, now)?));
                dial.ungreeted.clear();
                read.map(Some)
            }
        };
        match read {
            Ok(None) => Ok(None),
            Ok(Some(packet)) => self.on_answer(dial, &packet, now),
            Err(error) => on_line_error(dial, &error, now).map(|()| None),
        }
    }
}
