//! This process's part of the shared port: it accepts connections while there is room for them,
//! and runs the handoff of each.

use std::task::{Poll, ready};

use rustc_hash::FxHashMap;

use super::acceptor::Accepted;
use super::admission::Admission;
use super::handoff::{Handoff, HandoffStep};
use super::port::Port;
use crate::connect::context::ConnectContext;
use crate::connect::handshake::message::Packet;
use crate::connect::id::{Id, new_id};
use crate::connect::key::IfMissing;
use crate::connect::socket::HandshakeSocket;
use crate::connect::tuning::{ACCEPTS_PER_TURN, RETRY, SLOW_RETRY};
use crate::os::socket::Socket;
use crate::transport::setup::{Medium, Role};
use crate::via::error::{Error, Result, warn_once};

pub(crate) struct Gateway {
    /// While the port is closed, this id is advanced when `open` is worth another call.
    pub(crate) id: Id,
    port: Option<Port>,
    /// Why the last try did not open the port.
    pub(crate) failure: Option<Error>,
    /// The port is paused until a client leaves `admission`.
    awaits_room: bool,
    handoffs: FxHashMap<Id, Handoff>,
    /// The handoffs, and the incoming requests that have been challenged.
    admission: Admission,
}

/// What the gateway leaves to the manager.
pub(crate) enum GatewayEvent {
    /// A client has come for one of our own names. It keeps its id.
    Arrived { id: Id, owner: Id, client: HandshakeSocket, preamble: Box<Packet> },
    /// This incoming request must be dropped, to make room.
    Evict(Id),
    /// A client could not be taken, for lack of resources.
    Failed(Error),
}

impl Gateway {
    pub(crate) fn new() -> Self {
        Self {
            id: new_id(),
            port: None,
            failure: None,
            awaits_room: false,
            handoffs: FxHashMap::default(),
            admission: Admission::default(),
        }
    }

    /// Opens the port, unless it is open. That is pending while the key file is read.
    pub(crate) fn open(&mut self, cx: &mut ConnectContext) -> Poll<Result<()>> {
        if self.port.is_some() {
            return Poll::Ready(Ok(()));
        }
        if !cx.config.settings.transports.has_network() {
            let why = "VIPL_TRANSPORTS allows only shared memory, so no port is open";
            return Poll::Ready(Err(Error::resource(why)));
        }
        match ready!(self.open_port(cx)) {
            Ok(port) => {
                if self.failure.take().is_some() {
                    tracing::info!("other hosts can now connect");
                }
                self.port = Some(port);
                cx.port_is_open = true;
                Poll::Ready(Ok(()))
            }
            Err(error) => {
                if cx.transports.allows(Medium::Host) {
                    warn_once!("only this host can connect: {error}");
                } else {
                    warn_once!("{error}");
                }
                // The kernel gives no event when a port becomes free.
                if cx.key.loaded().is_some() {
                    cx.timers.set(self.id, cx.now + SLOW_RETRY);
                }
                let error = Error::resource(error.to_string());
                self.failure = Some(error.clone());
                Poll::Ready(Err(error))
            }
        }
    }

    fn open_port(&self, cx: &mut ConnectContext) -> Poll<Result<Port>> {
        cx.transports.network(Role::Acceptor, cx.now)?;
        ready!(cx.key.poll(self.id, IfMissing::Make))?;
        Poll::Ready(Port::open(cx, self.id))
    }

    pub(crate) fn handoffs(&self) -> usize {
        self.handoffs.len()
    }

    /// `None` if `id` is not the gateway's.
    pub(crate) fn advance(&mut self, cx: &mut ConnectContext, id: Id) -> Option<Vec<GatewayEvent>> {
        let mut events = Vec::new();
        if let Some(handoff) = self.handoffs.remove(&id) {
            events.extend(self.advance_handoff(cx, id, handoff));
        } else if id == self.id {
            self.port.as_mut()?.read_notices(cx);
            self.accept(cx, &mut events);
        } else {
            return None;
        }
        Some(events)
    }

    fn advance_handoff(
        &mut self,
        cx: &mut ConnectContext,
        id: Id,
        mut handoff: Handoff,
    ) -> Option<GatewayEvent> {
        let event = match handoff.advance(cx) {
            Ok(HandoffStep::Pending) => {
                self.handoffs.insert(id, handoff);
                return None;
            }
            Ok(HandoffStep::Ours { owner, preamble }) => {
                Some(GatewayEvent::Arrived { id, owner, client: handoff.client, preamble })
            }
            Ok(HandoffStep::Passed) => {
                self.admission.pass(id, cx.now);
                None
            }
            Ok(HandoffStep::Dropped) => None,
            Err(error) => Some(GatewayEvent::Failed(Error::system("pass a connection on", &error))),
        };
        cx.forget(id);
        self.forget(cx, id);
        event
    }

    fn accept(&mut self, cx: &mut ConnectContext, events: &mut Vec<GatewayEvent>) {
        let Some(mut port) = self.port.take() else { return };
        self.awaits_room = false;
        for _ in 0..ACCEPTS_PER_TURN {
            let accepted = if !self.admission.is_full(cx.now) {
                port.accept(cx)
            } else if port.has_connection() {
                Accepted::Later
            } else {
                Accepted::Nothing
            };
            match accepted {
                Accepted::Connection(socket, permit) => {
                    let (id, round_trip) = (new_id(), socket.round_trip());
                    if let Some(handoff) = Handoff::start(cx, id, socket, permit) {
                        self.admission.insert(id, round_trip, cx.now);
                        self.handoffs.insert(id, handoff);
                    }
                }
                Accepted::Nothing => break,
                Accepted::Later | Accepted::Exhausted(_) if self.evict(cx, events) => {
                    // If the evicted client is the manager's, its fd is free only once we have returned.
                    cx.wake(self.id);
                    if !events.is_empty() {
                        break;
                    }
                }
                Accepted::Later => {
                    port.pause();
                    self.awaits_room = true;
                    let soonest = cx.now + RETRY;
                    cx.timers
                        .set(self.id, self.admission.next_evictable().map(|at| at.max(soonest)));
                    break;
                }
                Accepted::Exhausted(error) => {
                    events.push(GatewayEvent::Failed(error));
                    break;
                }
            }
        }
        self.port = Some(port);
    }

    /// Says whether there was a client to evict.
    fn evict(&mut self, cx: &mut ConnectContext, events: &mut Vec<GatewayEvent>) -> bool {
        let Some(id) = self.admission.evictable(cx.now) else { return false };
        tracing::debug!(id, "an overdue client makes room");
        self.admission.remove(id);
        cx.forget(id);
        if self.handoffs.remove(&id).is_none() {
            events.push(GatewayEvent::Evict(id));
        }
        true
    }

    /// An incoming request has been challenged, and counts until it has answered.
    pub(crate) fn on_challenge(
        &mut self,
        cx: &mut ConnectContext,
        id: Id,
        socket: &Socket,
    ) -> Vec<GatewayEvent> {
        let mut events = Vec::new();
        while self.admission.is_full(cx.now) && self.evict(cx, &mut events) {}
        self.admission.insert(id, socket.round_trip(), cx.now);
        events
    }

    pub(crate) fn on_authenticated(&mut self, cx: &mut ConnectContext, id: Id) {
        self.admission.pass(id, cx.now);
        self.forget(cx, id);
    }

    pub(crate) fn forget(&mut self, cx: &mut ConnectContext, id: Id) {
        self.admission.remove(id);
        if self.awaits_room {
            cx.wake(self.id);
        }
    }
}
