//! Takes a connection from the shared port to the process that it is for. Whichever process the
//! kernel gives it to greets it, reads its preamble, and passes both to the binding that is named.

use std::io;
use std::net::IpAddr;
use std::time::{Duration, Instant};

use tracing::{Span, debug, debug_span, field};

use super::name::binding_name;
use super::watch::BindingWatch;
use crate::connect::context::{ConnectContext, Provoked};
use crate::connect::fd_budget::{Permit, Purpose};
use crate::connect::handshake::message::{
    Foreign, Packet, Preamble, Refusal, Subject, VERSION, kind,
};
use crate::connect::id::Id;
use crate::connect::socket::{Family, HandshakeSocket};
use crate::connect::tuning::{AUTHENTICATION, HOLD, QUICK_RETRY};
use crate::os::socket::{Socket, is_congestion, is_exhaustion};
use crate::via::error::Error;

pub(crate) struct Handoff {
    id: Id,
    client: HandshakeSocket,
    gives_up_at: Instant,
    stage: HandoffStage,
    span: Span,
}

enum HandoffStage {
    AwaitingPreamble,
    Searching(Box<Wanted>, BindingWatch),
    /// An fd in flight counts against the whole user, so we pass one only to a process that has greeted.
    AwaitingGreeting(Box<Wanted>, HandshakeSocket),
    Passing(Box<Wanted>, HandshakeSocket),
}

struct Wanted {
    preamble: Packet,
    /// Any of them will do.
    names: Vec<String>,
    hold_until: Instant,
}

pub(crate) enum HandoffStep {
    Pending(Box<Handoff>),
    /// The binding is one of our own, with this id.
    Ours {
        owner: Id,
        client: HandshakeSocket,
        preamble: Box<Packet>,
    },
    Passed,
    Dropped,
    Failed(Error),
}

impl Handoff {
    /// Greets a new connection.
    pub(crate) fn start(
        cx: &mut ConnectContext,
        id: Id,
        socket: Socket,
        permit: Permit,
    ) -> Option<Self> {
        socket.tune_tcp().ok()?;
        let client = HandshakeSocket::new(socket, Family::Tcp, permit, &cx.poller, id).ok()?;
        client.write(&Packet::bare(kind::GREETING)).ok()?;
        let from = || client.raw().peer_address().map(field::display);
        let span = debug_span!("handoff", id, from = from());
        let gives_up_at = cx.now + AUTHENTICATION;
        cx.timers.set(id, gives_up_at);
        Some(Self { id, client, gives_up_at, stage: HandoffStage::AwaitingPreamble, span })
    }

    pub(crate) fn advance(mut self: Box<Self>, cx: &mut ConnectContext) -> HandoffStep {
        let _span = self.span.clone().entered();
        match (self.client.read(), &self.stage) {
            _ if cx.now >= self.gives_up_at => return HandoffStep::Dropped,
            (Ok(None), _) => {}
            (Ok(Some(preamble)), HandoffStage::AwaitingPreamble) => {
                let Some(wanted) = self.wanted(cx, preamble) else { return HandoffStep::Dropped };
                self.stage = HandoffStage::Searching(Box::new(wanted), BindingWatch::default());
            }
            _ => return HandoffStep::Dropped,
        }
        cx.timers.set(self.id, self.gives_up_at);
        self.pursue(cx).unwrap_or_else(|error| {
            HandoffStep::Failed(Error::system("pass a connection on", &error))
        })
    }

    fn wanted(&self, cx: &mut ConnectContext, packet: Packet) -> Option<Wanted> {
        let from = self.client.raw().peer_address()?;
        if let Err(Foreign::Version(version)) = packet.check() {
            let text = format!(
                "a client speaks protocol version {version}, and this library {VERSION}; install the same release on every host"
            );
            cx.warn_provoked(Provoked::Version, text);
        }
        if packet.check().is_err() || packet.kind != kind::PREAMBLE {
            return None;
        }
        let (preamble, port) = (packet.body::<Preamble>(), cx.config.host.port());
        let mut hosts = vec![None];
        if preamble.names_host != 0 && !cx.is_this_host(from) {
            let others = preamble.hosts.iter().map(|&ip| IpAddr::from(ip).to_canonical());
            let others = others.filter(|&ip| !ip.is_unspecified() && ip != from.ip());
            hosts = [from.ip()].into_iter().chain(others).map(Some).collect();
        }
        let [first, second] = &preamble.subjects;
        let mut names: Vec<_> = hosts.iter().map(|&host| binding_name(port, first, host)).collect();
        if *second != Subject::default() {
            names.extend(hosts.iter().map(|&host| binding_name(port, second, host)));
        }
        let hold = HOLD.min(Duration::from_millis(preamble.hold_ms.get().into()));
        Some(Wanted { preamble: packet, names, hold_until: cx.now + hold })
    }

    fn pursue(mut self: Box<Self>, cx: &mut ConnectContext) -> io::Result<HandoffStep> {
        // The binding may go to a rival before it has taken the connection.
        let search_again = |wanted| HandoffStage::Searching(wanted, BindingWatch::default());
        self.stage = match self.stage {
            HandoffStage::AwaitingPreamble => return Ok(HandoffStep::Pending(self)),
            HandoffStage::Searching(wanted, mut watch) => {
                match wanted.search(cx, self.id, &mut watch)? {
                    Found::Ours(owner) => {
                        let preamble = Box::new(wanted.preamble);
                        return Ok(HandoffStep::Ours { owner, client: self.client, preamble });
                    }
                    Found::Elsewhere(binding) => HandoffStage::AwaitingGreeting(wanted, binding),
                    Found::NotYet => HandoffStage::Searching(wanted, watch),
                    Found::Nobody => {
                        debug!(name = wanted.names[0], "no waiter");
                        let _ = self.client.write(&Refusal::NoWaiter.packet());
                        return Ok(HandoffStep::Dropped);
                    }
                }
            }
            HandoffStage::AwaitingGreeting(wanted, mut binding) => match binding.read() {
                Ok(None) => HandoffStage::AwaitingGreeting(wanted, binding),
                Ok(Some(_)) => {
                    self.stage = HandoffStage::Passing(wanted, binding);
                    return self.pursue(cx);
                }
                Err(_) => {
                    cx.timers.set(self.id, cx.now + QUICK_RETRY);
                    search_again(wanted)
                }
            },
            HandoffStage::Passing(wanted, binding) => {
                let written = binding.write_with(&wanted.preamble, self.client.raw());
                match written {
                    Ok(()) => {
                        debug!(name = wanted.names[0], "passed on");
                        return Ok(HandoffStep::Passed);
                    }
                    Err(error) => {
                        cx.timers.set(self.id, cx.now + QUICK_RETRY);
                        if is_congestion(&error) {
                            HandoffStage::Passing(wanted, binding)
                        } else {
                            search_again(wanted)
                        }
                    }
                }
            }
        };
        Ok(HandoffStep::Pending(self))
    }
}

enum Found {
    Ours(Id),
    Elsewhere(HandshakeSocket),
    NotYet,
    Nobody,
}

impl Wanted {
    fn search(
        &self,
        cx: &mut ConnectContext,
        id: Id,
        watch: &mut BindingWatch,
    ) -> io::Result<Found> {
        let found = self.look(cx, id)?;
        if !matches!(found, Found::Nobody) || cx.now >= self.hold_until {
            return Ok(found);
        }
        let pause = watch.renew(cx, &self.names[0], id);
        cx.timers.set(id, self.hold_until.min(cx.now + pause));
        Ok(match self.look(cx, id)? {
            Found::Nobody => Found::NotYet,
            found => found,
        })
    }

    fn look(&self, cx: &mut ConnectContext, id: Id) -> io::Result<Found> {
        for name in &self.names {
            if let Some(&owner) = cx.bound.get(name) {
                return Ok(Found::Ours(owner));
            }
            match cx.open(Purpose::Handoff, id, || Socket::connect_local(name)) {
                Ok(Some((socket, permit))) if socket.is_own_user() => {
                    let socket = HandshakeSocket::new(socket, Family::Unix, permit, &cx.poller, id);
                    return socket.map(Found::Elsewhere);
                }
                Ok(None) => return Ok(Found::NotYet),
                Err(error) if is_exhaustion(&error) => return Err(error),
                // The waiter is there, and its queue is full.
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                    cx.timers.set(id, cx.now + QUICK_RETRY);
                    return Ok(Found::NotYet);
                }
                _ => {}
            }
        }
        Ok(Found::Nobody)
    }
}
