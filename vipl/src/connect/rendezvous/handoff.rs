//! Takes a connection from the shared port to the process that it is for. Whichever process the
//! kernel gives it to greets it, reads its preamble, and passes both to the binding that is named.

use std::io;
use std::net::IpAddr;
use std::time::{Duration, Instant};

use tracing::{Span, debug, debug_span, field};

use super::binding::{Lookup, look_up};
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
use crate::os::socket::{Socket, is_congestion};

pub(crate) struct Handoff {
    id: Id,
    pub(super) client: HandshakeSocket,
    gives_up_at: Instant,
    /// `None` until the preamble has come.
    wanted: Option<Box<Wanted>>,
    span: Span,
}

/// The binding that a client has asked for.
struct Wanted {
    preamble: Packet,
    /// Any of them will do.
    names: Vec<String>,
    hold_until: Instant,
    stage: HandoffStage,
}

enum HandoffStage {
    Searching(BindingWatch),
    /// An fd in flight counts against the whole user, so we pass one only to a process that has greeted.
    Connected {
        binding: HandshakeSocket,
        has_greeted: bool,
    },
}

pub(crate) enum HandoffStep {
    Pending,
    /// The binding is one of our own, with this id.
    Ours {
        owner: Id,
        preamble: Box<Packet>,
    },
    Passed,
    Dropped,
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
        Some(Self { id, client, gives_up_at, wanted: None, span })
    }

    /// Fails only for lack of resources.
    pub(crate) fn advance(&mut self, cx: &mut ConnectContext) -> io::Result<HandoffStep> {
        let _span = self.span.clone().entered();
        match self.client.read() {
            _ if cx.now >= self.gives_up_at => return Ok(HandoffStep::Dropped),
            Ok(None) => {}
            Ok(Some(packet)) if self.wanted.is_none() => match self.read_preamble(cx, packet) {
                Some(wanted) => self.wanted = Some(Box::new(wanted)),
                None => return Ok(HandoffStep::Dropped),
            },
            _ => return Ok(HandoffStep::Dropped),
        }
        cx.timers.set(self.id, self.gives_up_at);
        match &mut self.wanted {
            Some(wanted) => wanted.advance(cx, self.id, &self.client),
            None => Ok(HandoffStep::Pending),
        }
    }

    fn read_preamble(&self, cx: &mut ConnectContext, packet: Packet) -> Option<Wanted> {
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
        let stage = HandoffStage::Searching(BindingWatch::default());
        Some(Wanted { preamble: packet, names, hold_until: cx.now + hold, stage })
    }
}

impl Wanted {
    fn advance(
        &mut self,
        cx: &mut ConnectContext,
        id: Id,
        client: &HandshakeSocket,
    ) -> io::Result<HandoffStep> {
        let HandoffStage::Connected { binding, has_greeted } = &mut self.stage else {
            return self.search(cx, id, client);
        };
        if !*has_greeted {
            match binding.read() {
                Ok(None) => return Ok(HandoffStep::Pending),
                // After a hang-up, the write fails too.
                Ok(Some(_)) | Err(_) => *has_greeted = true,
            }
        }
        let Err(error) = binding.write_with(&self.preamble, client.raw()) else {
            debug!(name = self.names[0], "passed on");
            return Ok(HandoffStep::Passed);
        };
        if !is_congestion(&error) {
            // The name may have gone to a rival before its process took the connection.
            self.stage = HandoffStage::Searching(BindingWatch::default());
        }
        cx.timers.set(id, cx.now + QUICK_RETRY);
        Ok(HandoffStep::Pending)
    }

    fn search(
        &mut self,
        cx: &mut ConnectContext,
        id: Id,
        client: &HandshakeSocket,
    ) -> io::Result<HandoffStep> {
        if let Some(step) = self.try_names(cx, id)? {
            return Ok(step);
        }
        if cx.now >= self.hold_until {
            debug!(name = self.names[0], "no waiter");
            let _ = client.write(&Refusal::NoWaiter.packet());
            return Ok(HandoffStep::Dropped);
        }
        if let HandoffStage::Searching(watch) = &mut self.stage {
            let pause = watch.renew(cx, &self.names[0], id);
            cx.timers.set(id, self.hold_until.min(cx.now + pause));
        }
        Ok(self.try_names(cx, id)?.unwrap_or(HandoffStep::Pending))
    }

    /// `None` if none of the names is bound.
    fn try_names(&mut self, cx: &mut ConnectContext, id: Id) -> io::Result<Option<HandoffStep>> {
        for name in &self.names {
            if let Some(&owner) = cx.bound.get(name) {
                return Ok(Some(HandoffStep::Ours { owner, preamble: Box::new(self.preamble) }));
            }
            match look_up(cx, Purpose::Handoff, id, name)? {
                Lookup::Absent => continue,
                Lookup::Connected(binding) => {
                    self.stage = HandoffStage::Connected { binding, has_greeted: false };
                }
                Lookup::Full => cx.timers.set(id, cx.now + QUICK_RETRY),
                Lookup::NoFd => {}
            }
            return Ok(Some(HandoffStep::Pending));
        }
        Ok(None)
    }
}
