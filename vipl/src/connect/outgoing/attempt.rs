//! An outgoing attempt, from the program's call to its outcome. A peer request and a resumption
//! also bind a name, so that whichever end comes later finds the other.

use std::time::{Duration, Instant};

use tracing::{Span, debug, debug_span};

use super::dialler::{Diallers, Greeted, PortEvent};
use super::exchange::{Acceptance, End, Exchange, ExchangeStep};
use super::identity::Identity;
use super::obstacle::{self, Obstacle};
use super::own_binding::{Change, OwnBinding};
use super::search::{Search, Visibility};
use crate::connect::context::ConnectContext;
use crate::connect::fd_budget::Permit;
use crate::connect::handshake::message::{Packet, Refusal};
use crate::connect::id::Id;
use crate::connect::rendezvous::name::{Whose, attempt_subjects, binding_name};
use crate::connect::request::{ConnectParams, Connection, Mode};
use crate::connect::socket::{Family, HandshakeSocket};
use crate::connect::tuning::{CONFIRMATION, OVERLOAD_SLACK, RESPONSE, RETRY};
use crate::os::park::Deadline;
use crate::os::socket::Socket;
use crate::via::error::{Error, Result, warn_once};

pub(crate) struct Outgoing {
    id: Id,
    params: ConnectParams,
    identity: Identity,
    stage: AttemptStage,
    search: Search,
    /// A client has none. In a launcher's job a second is for peers of no job, and is bound later.
    bindings: Vec<OwnBinding>,
    /// When a client stops waiting for a host that is up, and whether it has had a socket yet.
    gives_up_at: Instant,
    has_had_socket: bool,
    is_withdrawn: bool,
    span: Span,
}

enum AttemptStage {
    /// An earlier request of this device has the same two addresses.
    Behind,
    Searching,
    Handshaking(Box<Exchange>),
    /// The peer's request has taken the place of ours.
    Yielded {
        incoming: Id,
    },
}

impl Outgoing {
    /// It does nothing until `release`.
    pub(crate) fn new(
        cx: &mut ConnectContext,
        diallers: &Diallers,
        id: Id,
        params: ConnectParams,
    ) -> Result<Self> {
        let (vi, mode) = (params.vi, params.mode.name());
        let span = debug_span!("outgoing", id, %vi, mode, to = %params.remote);
        debug!(parent: &span, from = %params.local, "started");
        let search = Search::new(cx, diallers, id, &params);
        let mut bindings = Vec::new();
        if !matches!(params.mode, Mode::Client) {
            let from = match params.mode {
                Mode::Peer if search.local_name().is_none() => Some(params.remote.host.ip()),
                _ => None,
            };
            for subject in attempt_subjects(&cx.config, &params, Whose::Ours) {
                bindings.push(OwnBinding::new(binding_name(cx.config.host.port(), &subject, from)));
            }
        }
        Ok(Self {
            id,
            params,
            identity: Identity::new()?,
            stage: AttemptStage::Behind,
            gives_up_at: search.hold_until() + OVERLOAD_SLACK,
            search,
            bindings,
            has_had_socket: false,
            is_withdrawn: false,
            span,
        })
    }

    pub(crate) fn params(&self) -> &ConnectParams {
        &self.params
    }

    pub(crate) fn span(&self) -> &Span {
        &self.span
    }

    /// Whether both ends have the same address, so that the one who binds would reach itself.
    pub(crate) fn is_symmetric(&self) -> bool {
        self.bindings.first().is_some_and(|it| Some(it.name()) == self.search.local_name())
    }

    fn is_client(&self) -> bool {
        matches!(self.params.mode, Mode::Client)
    }

    /// It is this attempt's turn.
    pub(crate) fn release(&mut self, cx: &mut ConnectContext) {
        if matches!(self.stage, AttemptStage::Behind) {
            self.stage = AttemptStage::Searching;
            cx.wake(self.id);
        }
    }

    pub(crate) fn withdraw(&mut self) {
        self.is_withdrawn = true;
    }

    pub(crate) fn yielded_to(&self) -> Option<Id> {
        if let AttemptStage::Yielded { incoming } = self.stage { Some(incoming) } else { None }
    }

    /// The peer's request has come. Says whether it wins, and if so gives up ours.
    pub(crate) fn yield_to(
        &mut self,
        cx: &mut ConnectContext,
        diallers: &mut Diallers,
        incoming: Id,
        tiebreaker: u64,
    ) -> bool {
        let yields = tiebreaker != self.identity.tiebreaker
            && match &self.stage {
                AttemptStage::Searching => true,
                AttemptStage::Handshaking(exchange) => exchange.handshake().yields_to(tiebreaker),
                AttemptStage::Behind | AttemptStage::Yielded { .. } => false,
            };
        if yields {
            debug!(parent: &self.span, incoming, "the peer's request takes its place");
            self.stage = AttemptStage::Yielded { incoming };
            self.search.on_incoming(cx, diallers);
        }
        yields
    }

    /// The request that it yielded to has come to nothing.
    pub(crate) fn take_over_again(&mut self, cx: &mut ConnectContext) {
        self.stage = AttemptStage::Searching;
        cx.wake(self.id);
    }

    /// Until when the peer may confirm. If we hang up just as it confirms, it is left with a broken
    /// connection, so a peer request waits for its whole timeout. A resumption does not, since a new
    /// suspension has to wait for it.
    pub(crate) fn confirmation_deadline(&self, now: Instant) -> Deadline {
        match self.params.mode {
            Mode::Peer => self.params.deadline.map(|deadline| deadline.max(now + CONFIRMATION)),
            _ => Some(now + CONFIRMATION),
        }
    }

    /// The connections that have come to its binding.
    pub(crate) fn accept(&mut self, cx: &mut ConnectContext) -> Result<Vec<(Socket, Permit)>> {
        let mut sockets = Vec::new();
        for binding in &mut self.bindings {
            binding.accept(cx, &mut sockets)?;
        }
        Ok(sockets)
    }

    /// Gives back what it holds of the device.
    pub(crate) fn finish(self, cx: &mut ConnectContext, diallers: &mut Diallers) {
        self.search.leave_dialler(cx, diallers);
        for binding in self.bindings {
            binding.release(cx);
        }
        cx.forget(self.id);
    }

    /// For `vipl stat`.
    pub(crate) fn note(&self, cx: &ConnectContext, diallers: &Diallers) -> &'static str {
        self.obstacle(cx, diallers).note()
    }

    fn obstacle(&self, cx: &ConnectContext, diallers: &Diallers) -> Obstacle {
        match &self.stage {
            AttemptStage::Behind => Obstacle::NoWaiter,
            AttemptStage::Searching => self.search.obstacle(cx, diallers),
            AttemptStage::Handshaking(exchange) => exchange.obstacle(cx.now),
            AttemptStage::Yielded { .. } => Obstacle::NoReply,
        }
    }

    fn visibility(&self, cx: &ConnectContext) -> Visibility {
        if !self.bindings.first().is_some_and(OwnBinding::is_bound) {
            Visibility::Hidden
        } else if cx.port_is_open {
            Visibility::ToAll
        } else {
            Visibility::ToThisHost
        }
    }

    /// Takes the next steps. `event` is from the dialler, if that is what has happened.
    pub(crate) fn advance(
        &mut self,
        cx: &mut ConnectContext,
        diallers: &mut Diallers,
        event: Option<PortEvent>,
    ) -> Result<Option<Connection>> {
        let _span = self.span.clone().entered();
        if self.is_withdrawn {
            return Err(Error::state("the attempt was withdrawn"));
        }
        let visibility = self.visibility(cx);
        let step = match (event, &mut self.stage) {
            (Some(PortEvent::Greeted(greeted)), AttemptStage::Searching) => {
                self.on_greeting(cx, *greeted)?
            }
            (Some(PortEvent::Failed(failure)), AttemptStage::Searching) => {
                self.search.on_port_failure(cx, diallers, &self.params, failure, visibility)?;
                ExchangeStep::Pending
            }
            (_, AttemptStage::Handshaking(exchange)) => exchange.advance(cx),
            _ => ExchangeStep::Pending,
        };
        if let Some(connection) = self.on_step(cx, diallers, step)? {
            return Ok(Some(connection));
        }
        self.check_time(cx, diallers)?;
        if matches!(self.stage, AttemptStage::Searching) {
            self.search(cx, diallers)?;
        }
        Ok(None)
    }

    fn check_time(&mut self, cx: &mut ConnectContext, diallers: &Diallers) -> Result<()> {
        let is_client = self.is_client();
        let is_over = self.params.deadline.is_some_and(|deadline| cx.now >= deadline);
        if is_over || (is_client && cx.now >= self.gives_up_at) {
            let mut obstacle = self.obstacle(cx, diallers);
            // A handshake that is under way is silent whether or not there is a waiter.
            if matches!(self.stage, AttemptStage::Handshaking(_))
                && obstacle == Obstacle::NoWaiter
                && !self.search.has_found_no_waiter()
            {
                obstacle = Obstacle::Unfinished;
            }
            let is_worth_waiting = match obstacle {
                Obstacle::NoGreeting { is_final } => !is_final,
                Obstacle::HungUp | Obstacle::NoReply | Obstacle::NoWaiter | Obstacle::OtherUser => {
                    false
                }
                _ => true,
            };
            if is_over || !is_worth_waiting {
                return Err(obstacle.error(cx, &self.params));
            }
            self.gives_up_at = cx.now + RESPONSE;
        }
        let is_taken =
            matches!(&self.stage, AttemptStage::Handshaking(it) if it.handshake().is_taken());
        cx.timers.set(self.id, self.params.deadline);
        if is_client && !is_taken {
            cx.timers.set(self.id, self.gives_up_at);
        }
        Ok(())
    }

    fn bind(&mut self, cx: &mut ConnectContext) -> Result<()> {
        let is_symmetric = self.is_symmetric();
        for (place, binding) in self.bindings.iter_mut().enumerate() {
            match binding.bind(cx, self.id)? {
                Change::Bound => {
                    if is_symmetric {
                        self.search.skip_own_name();
                    }
                    self.search.on_bound(cx.now);
                }
                Change::Conflict
                    if place == 0 && matches!(self.params.mode, Mode::Peer) && !is_symmetric =>
                {
                    warn_once!(
                        "several processes make the same peer request as {}, and the peer connects to one of them; set VIPL_JOB to keep jobs apart",
                        self.params.local
                    )
                }
                Change::Conflict | Change::None => {}
            }
            if !binding.is_bound() {
                break;
            }
        }
        Ok(())
    }

    fn search(&mut self, cx: &mut ConnectContext, diallers: &mut Diallers) -> Result<()> {
        self.bind(cx)?;
        let visibility = self.visibility(cx);
        if visibility != Visibility::Hidden
            && matches!(self.params.mode, Mode::Resume { initiates: false, .. })
        {
            return Ok(());
        }
        if let Some(socket) = self.search.try_name(cx, visibility)? {
            self.begin_local(cx, diallers, socket);
            return Ok(());
        }
        if !self.search.has_use_for_port(visibility) {
            self.search.leave_dialler(cx, diallers);
            return Ok(());
        }
        if !self.search.is_exhausted(cx.now) {
            self.search.try_port(cx, diallers, &self.params, visibility)?;
        }
        if self.search.is_exhausted(cx.now) {
            return Err(self.search.last_obstacle().error(cx, &self.params));
        }
        Ok(())
    }

    fn begin_local(
        &mut self,
        cx: &mut ConnectContext,
        diallers: &mut Diallers,
        socket: HandshakeSocket,
    ) {
        debug!("reached a binding on this host");
        self.search.leave_dialler(cx, diallers);
        let handshake = self.identity.local_handshake(cx, &self.params, self.search.holds(cx.now));
        self.note_socket(cx.now);
        self.stage =
            AttemptStage::Handshaking(Box::new(Exchange::new(self.id, socket, handshake, cx.now)));
    }

    fn on_greeting(&mut self, cx: &mut ConnectContext, greeted: Greeted) -> Result<ExchangeStep> {
        let (Greeted { socket, packet }, holds) = (greeted, self.search.holds(cx.now));
        debug!("greeted at the port");
        let subjects = self.search.subjects_at_port(cx);
        let handshake =
            self.identity.remote_handshake(cx, socket.raw(), &self.params, holds, subjects)?;
        let mut exchange = Exchange::new(self.id, socket, handshake, cx.now);
        let step = exchange.on_packet(cx, &packet);
        self.note_socket(cx.now);
        self.stage = AttemptStage::Handshaking(Box::new(exchange));
        Ok(step)
    }

    /// The waiter's time starts with our first socket, as the request may have queued here till now.
    fn note_socket(&mut self, now: Instant) {
        if !std::mem::replace(&mut self.has_had_socket, true) {
            self.gives_up_at = self.gives_up_at.max(now + OVERLOAD_SLACK);
        }
    }

    fn on_step(
        &mut self,
        cx: &mut ConnectContext,
        diallers: &mut Diallers,
        step: ExchangeStep,
    ) -> Result<Option<Connection>> {
        let AttemptStage::Handshaking(exchange) = &self.stage else { return Ok(None) };
        let (family, is_taken) = (exchange.family(), exchange.handshake().is_taken());
        match step {
            ExchangeStep::Pending => {}
            ExchangeStep::Queued => self.gives_up_at = cx.now + OVERLOAD_SLACK,
            ExchangeStep::Request(packet) => self.request(cx, diallers, &packet, family)?,
            ExchangeStep::Accepted(acceptance) => match self.confirm(*acceptance) {
                Some(connection) => {
                    if family == Family::Tcp {
                        self.search.on_connected(cx, diallers);
                    }
                    return Ok(Some(connection));
                }
                None => self.on_end(cx, diallers, End::HungUp, family, is_taken)?,
            },
            ExchangeStep::Ended(end) => self.on_end(cx, diallers, end, family, is_taken)?,
        }
        Ok(None)
    }

    /// Sends the request, unless it turns out that a local socket can take the place of this one.
    fn request(
        &mut self,
        cx: &mut ConnectContext,
        diallers: &mut Diallers,
        packet: &Packet,
        family: Family,
    ) -> Result<()> {
        let is_fallback = family == Family::Tcp && self.search.prefers_local();
        if is_fallback && let Some(socket) = self.search.try_name_now(cx)? {
            self.begin_local(cx, diallers, socket);
        } else if let AttemptStage::Handshaking(exchange) = &mut self.stage {
            debug!("request sent");
            // A failure shows at the next read.
            exchange.send(packet);
            self.search.leave_dialler(cx, diallers);
            if let Mode::Client = self.params.mode {
                exchange.release_permit();
            }
        }
        Ok(())
    }

    fn confirm(&mut self, acceptance: Acceptance) -> Option<Connection> {
        let AttemptStage::Handshaking(exchange) =
            std::mem::replace(&mut self.stage, AttemptStage::Searching)
        else {
            return None;
        };
        exchange.confirm(&self.params, acceptance, self.identity.resume_token)
    }

    fn on_end(
        &mut self,
        cx: &mut ConnectContext,
        diallers: &mut Diallers,
        end: End,
        family: Family,
        is_taken: bool,
    ) -> Result<()> {
        debug!(?end, "the exchange has ended");
        self.stage = AttemptStage::Searching;
        // What a fallback meets at the port may have nothing to do with the waiter that is wanted.
        let is_fallback = family == Family::Tcp && self.search.prefers_local() && !is_taken;
        let (obstacle, pause) = match end {
            End::UseNetwork => {
                self.search.use_network(cx, diallers);
                return Ok(());
            }
            End::HungUp => (Obstacle::HungUp, Duration::ZERO),
            End::Refused(Refusal::NoWaiter, _) => (Obstacle::NoWaiter, Duration::ZERO),
            End::Refused(Refusal::Retry, _) if self.is_client() => (Obstacle::Busy, Duration::ZERO),
            // Ours has lost to the peer's request, which needs a moment to arrive.
            End::Refused(Refusal::Retry, _) => (Obstacle::NoWaiter, RETRY),
            End::Refused(Refusal::WrongKey, _) if is_fallback => {
                (Obstacle::OtherUser, Duration::ZERO)
            }
            End::Foreign(_) if is_fallback => (Obstacle::NoWaiter, Duration::ZERO),
            End::Refused(refusal, theirs) => {
                return Err(obstacle::refusal(cx, &self.params, refusal, theirs));
            }
            End::Foreign(foreign) => return Err(obstacle::foreign(&self.params, foreign)),
            End::Failed(error) => return Err(error),
        };
        let visibility = self.visibility(cx);
        self.search.on_miss(cx, diallers, family, obstacle, pause, visibility);
        Ok(())
    }
}
