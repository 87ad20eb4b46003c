//! Claims: the abstract sockets at which requests find their waiter.
//!
//! One process at a time holds a name. Another that waits on it connects as a rival, and is hung up
//! on when the holder lets go, which it does after each request and whenever it stops waiting.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::backlog::Backlog;
use super::line::Line;
use super::manager::ConnectionManager;
use super::message::{Packet, Refusal, kind};
use super::port::Door;
use super::request::{Id, claim_name, new_id, waiter_subject};
use super::vigil::Vigil;
use crate::os::poller::Watched;
use crate::os::socket::{Socket, is_exhaustion};
use crate::via::attributes::Transport;
use crate::via::error::{Error, Result, warn_once};

/// A claim outlasts its last waiter by this long, and while it holds requests, so that a program
/// which waits in a loop loses none in between.
const LINGER: Duration = Duration::from_millis(30);

const RETRY: Duration = Duration::from_millis(2);

pub(super) struct Claim {
    name: String,
    door: Option<Door>,
    /// The peer request that made it. Otherwise it serves inboxes.
    pub(super) dial: Option<Id>,
    inboxes: VecDeque<Arc<Backlog>>,
    /// Admitted calls for which there is no waiter yet.
    pub(super) held: VecDeque<Id>,
    rivals: Vec<Line>,
    /// Our own place as a rival.
    queued: Option<Line>,
    not_before: Instant,
    idle_since: Option<Instant>,
}

impl Claim {
    fn new(name: String, dial: Option<Id>) -> Self {
        let (inboxes, held, rivals) = Default::default();
        Self {
            name,
            door: None,
            dial,
            inboxes,
            held,
            rivals,
            queued: None,
            not_before: Instant::now(),
            idle_since: None,
        }
    }

    pub(super) fn report(&self, error: &Error) {
        for backlog in &self.inboxes {
            backlog.update(|contents| {
                contents.failure = Some(error.clone());
                contents.failure_may_be_over = !contents.readiness.has_audience();
            });
        }
    }

    pub(super) fn waited_on(&self) -> Option<String> {
        self.inboxes.front().map(|backlog| backlog.discriminator.to_string())
    }

    pub(super) fn add_rival(&mut self, mut line: Line, id: Id) {
        if let Some(discriminator) = self.waited_on() {
            warn_once!(
                "several processes wait on the discriminator {discriminator}, and each request goes to one of them; set VIPL_JOB to keep jobs apart, or VIPL_PORT to give each rank its own host address"
            );
        }
        line.socket.rename(id, crate::os::poller::READABLE);
        self.rivals.push(line);
    }
}

impl ConnectionManager {
    pub(super) fn listen(&mut self, backlog: Arc<Backlog>) {
        let failure = self.serve_network().err();
        if failure.is_none() {
            let name = self.name_for(&backlog);
            let id = *self.claims_by_name.entry(name.clone()).or_insert_with(new_id);
            self.claims
                .entry(id)
                .or_insert_with(|| Claim::new(name, None))
                .inboxes
                .push_back(backlog.clone());
            self.advance_claim(id);
        }
        backlog.update(|contents| {
            contents.is_attached = true;
            contents.failure_may_be_over = false;
            contents.failure = contents.failure.take().or(failure);
        });
    }

    /// Opens the port if it should be. That fails only if shared memory cannot stand in.
    pub(super) fn serve_network(&mut self) -> Result<()> {
        let transports = self.config.settings.transports;
        match transports.has_network().then(|| self.open_port()) {
            Some(Err(error)) if transports.has(Transport::Shm) => {
                warn_once!("only this host can connect: {error}");
                Ok(())
            }
            Some(Err(error)) => Err(Error::resource(error.logged().to_string())),
            _ => Ok(()),
        }
    }

    fn name_for(&self, backlog: &Backlog) -> String {
        let subject = waiter_subject(&self.config.settings.job, backlog.discriminator.as_bytes());
        claim_name(self.config.host.port(), &subject, None)
    }

    pub(super) fn unlisten(&mut self, backlog: &Backlog) {
        for offer in backlog.with(|contents| std::mem::take(&mut contents.requests)) {
            self.refuse(offer.call, Refusal::DialAgain);
        }
        if let Some(&id) = self.claims_by_name.get(&self.name_for(backlog)) {
            self.advance_claim(id);
        }
    }

    /// Makes the claim of a peer request. `None` if another request holds the name.
    pub(super) fn claim_for_dial(&mut self, name: String, dial: Id) -> Result<Option<Id>> {
        let (id, mut claim) = (new_id(), Claim::new(name, Some(dial)));
        claim.door = self.bind(id, &claim.name)?;
        Ok(claim.door.is_some().then(|| {
            self.claims.insert(id, claim);
            id
        }))
    }

    fn bind(&self, id: Id, name: &str) -> Result<Option<Door>> {
        match Socket::listen_local(name).and_then(|socket| Watched::new(socket, &self.poller, id)) {
            Ok(socket) => Ok(Some(Door::new(socket))),
            Err(error) if error.kind() == io::ErrorKind::AddrInUse => Ok(None),
            Err(error) => Err(Error::system("wait for a connection", &error)),
        }
    }

    pub(super) fn advance_claim(&mut self, id: Id) {
        let Some(mut claim) = self.claims.remove(&id) else { return };
        let now = Instant::now();
        claim.inboxes.retain(|backlog| backlog.with(|contents| contents.room != 0));
        claim.rivals.retain_mut(|rival| rival.read().is_ok());
        if claim.door.is_none()
            && !claim.inboxes.is_empty()
            && let Err(error) = self.contend(id, &mut claim, now)
        {
            claim.report(&error);
            claim.not_before = now + LINGER;
            self.wake_at(id, claim.not_before);
        }
        if let Some(mut door) = claim.door.take() {
            let (sockets, failure) = self.admit(id, &mut door);
            claim.door = Some(door);
            let greeted = sockets
                .into_iter()
                .filter(Socket::is_own_user)
                .try_for_each(|socket| self.answer(socket, id));
            if let Some(error) = failure.or(greeted.err()) {
                claim.report(&error);
                if let Some(dial) = claim.dial {
                    return self.fail_dial(dial, error);
                }
            }
        }
        if claim.dial.is_some() || self.serve_inboxes(id, &mut claim, now) {
            self.claims.insert(id, claim);
        } else {
            self.claims_by_name.remove(&claim.name);
        }
    }

    /// Takes the name, or a place in the queue for it.
    fn contend(&mut self, id: Id, claim: &mut Claim, now: Instant) -> Result<()> {
        if claim.queued.as_mut().is_some_and(|holder| holder.read().is_ok()) {
            return Ok(());
        }
        claim.queued = None;
        if now < claim.not_before {
            self.wake_at(id, claim.not_before);
            return Ok(());
        }
        claim.door = self.bind(id, &claim.name)?;
        if claim.door.is_some() {
            Vigil::end(&claim.name);
            return Ok(());
        }
        match Socket::connect_local(&claim.name)
            .and_then(|socket| Line::new(socket, true, &self.poller, id))
        {
            Ok(holder) if !holder.socket.is_own_user() => {
                return Err(Error::resource("another user holds the socket name of this discriminator; set VIPL_JOB to a secret value").logged());
            }
            Ok(holder) if holder.write(&Packet::bare(kind::RIVAL)).is_ok() => {
                claim.queued = Some(holder)
            }
            Err(error) if is_exhaustion(&error) => {
                return Err(Error::system("wait for a connection", &error));
            }
            _ => self.wake_at(id, now + RETRY),
        }
        Ok(())
    }

    /// Gives held calls to waiters, and says whether the claim is still needed.
    fn serve_inboxes(&mut self, id: Id, claim: &mut Claim, now: Instant) -> bool {
        claim.held.retain(|call| self.calls.contains_key(call));
        let mut served = false;
        while let Some(&call) = claim.held.front()
            && let Some(backlog) = claim.inboxes.pop_front()
        {
            if self.offer(call, &backlog) {
                claim.held.pop_front();
                served = true;
            }
            if backlog.with(|contents| contents.room != 0) {
                claim.inboxes.push_back(backlog);
            }
        }
        if !claim.rivals.is_empty() && (served || claim.inboxes.is_empty()) {
            claim.door = None;
            claim.rivals.clear();
            claim.held.drain(..).for_each(|call| self.refuse(call, Refusal::DialAgain));
            claim.not_before = now + RETRY;
            self.wake_at(id, claim.not_before);
        }
        if !claim.inboxes.is_empty() || !claim.held.is_empty() {
            claim.idle_since = None;
            return true;
        }
        let until = *claim.idle_since.get_or_insert(now) + LINGER;
        self.wake_at(id, until);
        claim.door.is_some() && now < until
    }
}
