//! An outgoing attempt, from the program's call to its outcome. Its `Search` gets it a socket, on
//! which an `Exchange` runs the handshake. If that comes to nothing, the search goes on.

use std::time::{Duration, Instant};

use tracing::{Span, debug, debug_span};

use super::dialler::{Dialler, Diallers, PortEvent};
use super::exchange::{End, Exchange, ExchangeStep};
use super::identity::Identity;
use super::obstacle::{self, Obstacle};
use super::search::Search;
use crate::connect::context::ConnectContext;
use crate::connect::fd_budget::Permit;
use crate::connect::handshake::ClientHandshake;
use crate::connect::handshake::message::Refusal;
use crate::connect::id::Id;
use crate::connect::request::{ConnectParams, Connection, Mode};
use crate::connect::socket::{Family, HandshakeSocket};
use crate::connect::tuning::{CONFIRMATION, OVERLOAD_SLACK, RESPONSE, RETRY};
use crate::os::park::Deadline;
use crate::os::socket::Socket;
use crate::via::error::{Error, Result};

pub(crate) struct Outgoing {
    id: Id,
    identity: Identity,
    stage: AttemptStage,
    search: Search,
    /// When a client stops waiting for a host that is up.
    gives_up_at: Instant,
    has_had_socket: bool,
    /// Its next step ends it.
    pub(crate) is_withdrawn: bool,
    pub(crate) span: Span,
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
        diallers: &mut Diallers,
        id: Id,
        params: ConnectParams,
    ) -> Result<Self> {
        let (vi, mode) = (params.vi, params.mode.name());
        let span = debug_span!("outgoing", id, %vi, mode, to = %params.remote);
        debug!(parent: &span, from = %params.local, "started");
        let search = Search::new(cx, diallers, id, params);
        Ok(Self {
            id,
            identity: Identity::new()?,
            stage: AttemptStage::Behind,
            gives_up_at: search.hold_until + OVERLOAD_SLACK,
            search,
            has_had_socket: false,
            is_withdrawn: false,
            span,
        })
    }

    pub(crate) fn params(&self) -> &ConnectParams {
        &self.search.params
    }

    /// How many equal peer requests run at once. Two that name themselves may be each other's peer.
    pub(crate) fn concurrent_limit(&self) -> usize {
        1 + usize::from(self.search.is_symmetric())
    }

    /// Lets it start, as no equal peer request is ahead of it any more.
    pub(crate) fn release(&mut self, cx: &mut ConnectContext) {
        if matches!(self.stage, AttemptStage::Behind) {
            self.stage = AttemptStage::Searching;
            cx.wake(self.id);
        }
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
                AttemptStage::Handshaking(exchange) => exchange.handshake.yields_to(tiebreaker),
                AttemptStage::Behind | AttemptStage::Yielded { .. } => false,
            };
        if yields {
            debug!(parent: &self.span, incoming, "the peer's request takes its place");
            self.stage = AttemptStage::Yielded { incoming };
            self.search.on_incoming(cx, diallers.to(self.search.port));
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
        match self.search.params.mode {
            Mode::Peer => self.params().deadline.map(|deadline| deadline.max(now + CONFIRMATION)),
            _ => Some(now + CONFIRMATION),
        }
    }

    /// The connections that have come to its binding.
    pub(crate) fn accept(&mut self, cx: &mut ConnectContext) -> Result<Vec<(Socket, Permit)>> {
        let mut sockets = Vec::new();
        for binding in &mut self.search.bindings {
            binding.accept(cx, &mut sockets)?;
        }
        Ok(sockets)
    }

    /// Gives back what it holds of the device.
    pub(crate) fn finish(self, cx: &mut ConnectContext, diallers: &mut Diallers) {
        diallers.to(self.search.port).leave(cx, self.id);
        for binding in self.search.bindings {
            binding.release(cx);
        }
        cx.forget(self.id);
    }

    /// For `vipl stat`.
    pub(crate) fn note(&self, cx: &ConnectContext, diallers: &Diallers) -> Option<&'static str> {
        Some(self.obstacle(cx, diallers.find(self.search.port)?).note())
    }

    fn obstacle(&self, cx: &ConnectContext, dialler: &Dialler) -> Obstacle {
        match &self.stage {
            AttemptStage::Behind => Obstacle::NoWaiter,
            AttemptStage::Searching => self.search.obstacle(cx, dialler),
            AttemptStage::Handshaking(exchange) => exchange.obstacle(cx.now),
            AttemptStage::Yielded { .. } => Obstacle::NoReply,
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
        let dialler = diallers.to(self.search.port);
        let stage = std::mem::replace(&mut self.stage, AttemptStage::Searching);
        let connection = match (event, stage) {
            (Some(PortEvent::Greeted(socket, greeting)), AttemptStage::Searching) => {
                debug!("greeted at the port");
                let handshake = self.identity.remote_handshake(cx, socket.raw(), &self.search)?;
                let mut exchange = self.new_exchange(cx, socket, handshake);
                let step = exchange.on_packet(cx, &greeting);
                self.on_step(cx, dialler, exchange, step)?
            }
            (Some(PortEvent::Failed(failure)), AttemptStage::Searching) => {
                self.search.on_port_failure(cx, dialler, failure)?;
                None
            }
            (_, AttemptStage::Handshaking(mut exchange)) => {
                let step = exchange.advance(cx);
                self.on_step(cx, dialler, exchange, step)?
            }
            (_, stage) => {
                self.stage = stage;
                None
            }
        };
        if connection.is_some() {
            return Ok(connection);
        }
        self.check_time(cx, dialler)?;
        if matches!(self.stage, AttemptStage::Searching)
            && let Some(socket) = self.search.advance(cx, dialler)?
        {
            self.begin_local(cx, dialler, socket);
        }
        Ok(None)
    }

    fn check_time(&mut self, cx: &mut ConnectContext, dialler: &Dialler) -> Result<()> {
        let is_client = self.search.is_client();
        let is_over = self.search.params.deadline.is_some_and(|deadline| cx.now >= deadline);
        if is_over || (is_client && cx.now >= self.gives_up_at) {
            let mut obstacle = self.obstacle(cx, dialler);
            // A server is silent while it holds a request, so silence does not show that nobody waits.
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
                return Err(obstacle.error(cx, &self.search.params));
            }
            self.gives_up_at = cx.now + RESPONSE;
        }
        let is_taken =
            matches!(&self.stage, AttemptStage::Handshaking(it) if it.handshake.is_taken());
        cx.timers.set(self.id, self.search.params.deadline);
        if is_client && !is_taken {
            cx.timers.set(self.id, self.gives_up_at);
        }
        Ok(())
    }

    fn begin_local(
        &mut self,
        cx: &mut ConnectContext,
        dialler: &mut Dialler,
        socket: HandshakeSocket,
    ) {
        debug!("reached a binding on this host");
        dialler.leave(cx, self.id);
        let handshake = self.identity.local_handshake(cx, &self.search);
        self.stage = AttemptStage::Handshaking(self.new_exchange(cx, socket, handshake));
    }

    fn new_exchange(
        &mut self,
        cx: &ConnectContext,
        socket: HandshakeSocket,
        handshake: ClientHandshake,
    ) -> Box<Exchange> {
        // The waiter's time starts with our first socket, as the request may have queued here till now.
        if !self.has_had_socket {
            self.has_had_socket = true;
            self.gives_up_at = self.gives_up_at.max(cx.now + OVERLOAD_SLACK);
        }
        Box::new(Exchange::new(self.id, socket, handshake, cx.now))
    }

    /// The exchange becomes the attempt's stage again, unless this step ends it.
    fn on_step(
        &mut self,
        cx: &mut ConnectContext,
        dialler: &mut Dialler,
        mut exchange: Box<Exchange>,
        step: ExchangeStep,
    ) -> Result<Option<Connection>> {
        let family = exchange.socket.family;
        match step {
            ExchangeStep::Pending => {}
            ExchangeStep::Queued => self.gives_up_at = cx.now + OVERLOAD_SLACK,
            ExchangeStep::Request(packet) => {
                if family == Family::Tcp
                    && self.search.prefers_local()
                    && let Some(socket) = self.search.try_name_now(cx)?
                {
                    self.begin_local(cx, dialler, socket);
                    return Ok(None);
                }
                debug!("request sent");
                // A failure shows at the next read.
                exchange.send(&packet);
                dialler.leave(cx, self.id);
                if self.search.is_client() {
                    exchange.socket.release_permit();
                }
            }
            ExchangeStep::Accepted(terms) => {
                let connection = exchange.confirm(self.params(), terms, self.identity.resume_token);
                if connection.is_none() {
                    self.on_end(cx, dialler, End::HungUp, family)?;
                } else if family == Family::Tcp {
                    dialler.on_connected(cx, self.search.was_parked);
                }
                return Ok(connection);
            }
            ExchangeStep::Ended(end) => {
                self.on_end(cx, dialler, end, family)?;
                return Ok(None);
            }
        }
        self.stage = AttemptStage::Handshaking(exchange);
        Ok(None)
    }

    fn on_end(
        &mut self,
        cx: &mut ConnectContext,
        dialler: &mut Dialler,
        end: End,
        family: Family,
    ) -> Result<()> {
        debug!(?end, "the exchange has ended");
        // What a fallback meets at the port may have nothing to do with the waiter that is wanted.
        let is_fallback = family == Family::Tcp && self.search.prefers_local();
        let (obstacle, pause) = match end {
            End::Refused(Refusal::UseNetwork, _) => {
                self.search.use_network(cx, dialler);
                return Ok(());
            }
            End::HungUp => (Obstacle::HungUp, Duration::ZERO),
            End::Refused(Refusal::NoWaiter, _) => (Obstacle::NoWaiter, Duration::ZERO),
            End::Refused(Refusal::Retry, _) if self.search.is_client() => {
                (Obstacle::Busy, Duration::ZERO)
            }
            // Ours has lost to the peer's request, which needs a moment to arrive.
            End::Refused(Refusal::Retry, _) => (Obstacle::NoWaiter, RETRY),
            End::Refused(Refusal::WrongKey, _) if is_fallback => {
                (Obstacle::OtherUser, Duration::ZERO)
            }
            End::Foreign(_) if is_fallback => (Obstacle::NoWaiter, Duration::ZERO),
            End::Refused(refusal, theirs) => {
                return Err(obstacle::refusal(cx, &self.search.params, refusal, theirs));
            }
            End::Foreign(foreign) => return Err(obstacle::foreign(&self.search.params, foreign)),
            End::Failed(error) => return Err(error),
        };
        self.search.on_miss(cx, dialler, family, obstacle, pause);
        Ok(())
    }
}
