//! An incoming call, from the moment it reaches a claim until it is connected or over.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::backlog::{Backlog, ConnectRequest};
use super::handshake::{Callee, Petition, Told};
use super::line::{Carrier, Line};
use super::manager::ConnectionManager;
use super::message::{Attributes, Packet, Refusal, kind};
use super::port::{ADMISSION, HOLD};
use super::request::{Connection, Id, Outcome, Peer, Session, new_id};
use crate::os;
use crate::os::fork::Fd;
use crate::os::socket::{Socket, is_congestion};
use crate::transport::VerbsAddress;
use crate::transport::shm::{Rings, Side};
use crate::via::attributes::{Transport, Transports, ViAttributes};
use crate::via::error::{Error, ErrorKind, Result, warn_once};
use crate::via::handle::Handle;

/// The longest that an accept waits for the caller to confirm.
const CONFIRMATION: Duration = Duration::from_secs(10);
const POLL: Duration = Duration::from_millis(1);

pub(super) struct Call {
    line: Line,
    claim: Id,
    /// `None` until the first packet shows who is calling.
    callee: Option<Callee>,
    petition: Option<Petition>,
    /// When the current stage is given up.
    limit: Option<Instant>,
    backlog: Option<Arc<Backlog>>,
    answer: Option<Answer>,
}

/// An accept that is under way.
struct Answer {
    attempt: Id,
    vi: Handle,
    attributes: ViAttributes,
    carrier: Carrier,
    is_probing: bool,
    began: Instant,
    /// The accept and its memory file, while the system has too many descriptors in flight.
    unsent: Option<(Packet, Fd)>,
}

/// What becomes of a call after a step.
enum Next {
    Stay,
    Admitted,
    Connected,
    Rival,
    Refuse(Refusal),
    Fail(Refusal, Error),
}

const HANG_UP: Next = Next::Refuse(Refusal::DialAgain);

impl Call {
    pub(super) fn is_stranger(&self) -> bool {
        self.petition.is_none()
    }

    pub(super) fn is_committed(&self) -> bool {
        self.callee.as_ref().is_some_and(Callee::has_accepted)
    }

    fn say(&mut self, packet: impl FnOnce(&mut Callee) -> Packet) -> Next {
        let sent =
            self.callee.as_mut().is_some_and(|callee| self.line.write(&packet(callee)).is_ok());
        if sent { Next::Stay } else { HANG_UP }
    }

    fn transports(&self) -> Transports {
        self.petition.as_ref().map_or(Transports(0), |petition| petition.transports)
    }
}

fn gave_up() -> Error {
    Error::new(ErrorKind::Timeout, "the requester gave up, or no longer answers")
}

impl ConnectionManager {
    /// Greets a connection to a claim. It comes from a caller, an usher or a rival.
    pub(super) fn answer(&mut self, socket: Socket, claim: Id) -> Result<()> {
        let id = new_id();
        let line = Line::new(socket, true, &self.poller, id)
            .map_err(|error| Error::system("take a connection", &error))?;
        if line.write(&Packet::bare(kind::GREETING)).is_ok() {
            // The kernel vouches for it, so it may take its time.
            self.calls.insert(
                id,
                Call {
                    line,
                    claim,
                    callee: None,
                    petition: None,
                    limit: None,
                    backlog: None,
                    answer: None,
                },
            );
        }
        Ok(())
    }

    pub(super) fn advance_call(&mut self, id: Id) {
        let Some(mut call) = self.calls.remove(&id) else { return };
        let is_held = call.petition.is_some() && call.answer.is_none();
        // Before the read, so that a confirmation that came in time is never missed.
        let is_over = call.limit.is_some_and(|limit| Instant::now() >= limit);
        let next = match call.line.read() {
            Err(_) => HANG_UP,
            Ok(Some(packet)) => self.on_packet(id, &mut call, &packet),
            Ok(None) if !is_over => self.continue_answer(&mut call),
            Ok(None) if is_held => Next::Refuse(Refusal::NoWaiter),
            Ok(None) => HANG_UP,
        };
        self.settle(id, call, next);
    }

    fn settle(&mut self, id: Id, call: Call, next: Next) {
        let claim = call.claim;
        match next {
            Next::Stay => {
                let pause = call.answer.as_ref().and_then(|answer| match answer.unsent {
                    // Thousands may be waiting, and the readers need the processor.
                    Some(_) => Some(POLL + answer.began.elapsed().min(Duration::from_secs(1))),
                    None => answer.is_probing.then_some(POLL),
                });
                if let Some(at) = pause.map(|pause| Instant::now() + pause).or(call.limit) {
                    self.wake_at(id, at);
                }
                self.calls.insert(id, call);
            }
            Next::Admitted => self.route(id, call),
            Next::Connected => self.connect(call),
            Next::Rival => {
                if let Some(held) = self.claims.get_mut(&claim) {
                    held.add_rival(call.line, claim);
                }
                self.advance_claim(claim);
            }
            Next::Refuse(refusal) => self.end_call(id, call, refusal, None),
            Next::Fail(refusal, error) => self.end_call(id, call, refusal, Some(error)),
        }
    }

    fn on_packet(&mut self, id: Id, call: &mut Call, packet: &Packet) -> Next {
        if call.callee.is_none() && packet.check().is_ok() {
            match packet.kind {
                kind::RIVAL => return Next::Rival,
                kind::PREAMBLE => return self.take_over(id, call, packet),
                _ => {}
            }
        }
        match call.callee.get_or_insert_with(Callee::local).receive(packet) {
            Told::Requested(petition) => self.on_request(call, petition),
            Told::Countered(address) => self.on_counter(call, address),
            Told::Confirmed => Next::Connected,
            Told::WrongKey => {
                let from =
                    call.line.socket.peer_ip().map_or_else(String::new, |ip| format!(" from {ip}"));
                warn_once!(
                    "a caller{from} was refused for its key; give every host the same key file (see `vipl info`)"
                );
                Next::Refuse(Refusal::WrongKey)
            }
            Told::Foreign(_) => HANG_UP,
        }
    }

    /// Takes a network connection from an usher, and challenges its caller.
    fn take_over(&mut self, id: Id, call: &mut Call, preamble: &Packet) -> Next {
        let out_of_descriptors = || std::io::Error::from_raw_os_error(libc::EMFILE);
        let socket = call.line.enclosed.take().map(Socket::from).ok_or_else(out_of_descriptors);
        match socket.and_then(|socket| Line::new(socket, false, &self.poller, id)) {
            Ok(line) => call.line = line,
            Err(error) => {
                return Next::Fail(
                    Refusal::NoResources,
                    Error::system("take a connection", &error),
                );
            }
        }
        if !self.config.settings.transports.has_network() {
            return Next::Refuse(Refusal::NoTransport);
        }
        let (Ok(key), Ok(nonce)) = (self.key().map_err(Error::logged), os::random()) else {
            return Next::Refuse(Refusal::WrongKey);
        };
        let (callee, challenge) = Callee::remote(&key, preamble, nonce);
        (call.callee, call.limit) = (Some(callee), Some(Instant::now() + ADMISSION));
        self.add_stranger(id);
        call.say(|_| challenge)
    }

    fn on_request(&mut self, call: &mut Call, mut petition: Petition) -> Next {
        let ours = self.config.settings.transports;
        if call.line.is_local && !ours.has(Transport::Shm) {
            let refusal = if ours.shared_with(petition.transports).has_network() {
                Refusal::UseNetwork
            } else {
                Refusal::NoTransport
            };
            return Next::Refuse(refusal);
        }
        if !call.line.is_local {
            petition.transports =
                petition.transports.shared_with(self.network_transports().unwrap_or(Transports(0)));
            if !petition.transports.has_network() {
                return Next::Refuse(Refusal::NoTransport);
            }
        }
        // A loopback address means nothing here if the caller is on another host.
        if let Some(ip) = call.line.socket.peer_ip()
            && (petition.from.host.ip().is_loopback()
                || petition.from.host.is_ipv4() != self.config.host.is_ipv4())
        {
            petition.from.host.set_ip(ip);
        }
        call.limit =
            Some(Instant::now() + HOLD.min(Duration::from_millis(petition.hold_ms.into())));
        call.petition = Some(petition);
        Next::Admitted
    }

    /// Takes an admitted call to whoever made its claim.
    fn route(&mut self, id: Id, mut call: Call) {
        let (claim_id, petition) =
            (call.claim, call.petition.clone().expect("it has been admitted"));
        let Some(claim) = self.claims.get_mut(&claim_id) else {
            return self.settle(id, call, HANG_UP);
        };
        let Some(dial) = claim.dial else {
            claim.held.push_back(id);
            self.settle(id, call, Next::Stay);
            return self.advance_claim(claim_id);
        };
        let Some((vi, attributes)) = self.dial_yields(dial, id, petition.rank) else {
            return self.settle(id, call, HANG_UP);
        };
        if let Err(mismatch) = attributes.matches(&petition.attributes) {
            let _ = call.line.write(&Packet::new(
                kind::REFUSAL,
                Refusal::Mismatch as u8,
                &Attributes::new(&attributes),
            ));
            return self.fail_dial(dial, mismatch.logged());
        }
        call.say(Callee::take);
        self.calls.insert(id, call);
        self.accept(id, dial, vi, attributes);
    }

    /// Says whether the backlog took the call.
    pub(super) fn offer(&mut self, id: Id, backlog: &Arc<Backlog>) -> bool {
        let Some(call) = self.calls.get_mut(&id) else { return true };
        let Petition { from, attributes, .. } =
            call.petition.clone().expect("a held call has been admitted");
        let taken = backlog.update(|contents| {
            let room = contents.room.checked_sub(1)?;
            contents.room = room;
            contents.requests.push_back(ConnectRequest { call: id, from, attributes });
            Some(())
        });
        if taken.is_some() {
            (call.limit, call.backlog) = (None, Some(backlog.clone()));
            call.say(Callee::take);
        }
        taken.is_some()
    }

    pub(super) fn accept(&mut self, id: Id, attempt: Id, vi: Handle, attributes: ViAttributes) {
        let Some(mut call) = self.calls.remove(&id) else {
            return self.outcomes.push(Outcome { vi, attempt, result: Err(gave_up()) });
        };
        // Hanging up can cross the confirmation, so a peer request does that only when it must end.
        let least = Instant::now() + CONFIRMATION;
        call.limit = self.dials.get(&attempt).map_or(Some(least), |dial| dial.timeout(least));
        call.answer = Some(Answer {
            attempt,
            vi,
            attributes,
            carrier: Carrier::Tcp,
            is_probing: false,
            began: Instant::now(),
            unsent: None,
        });
        let next = if call.line.is_local {
            self.offer_rings(&mut call)
        } else {
            self.offer_network(&mut call, vi)
        };
        self.settle(id, call, next);
    }

    fn offer_rings(&mut self, call: &mut Call) -> Next {
        let (Some(answer), Some(callee)) = (&mut call.answer, &mut call.callee) else {
            return HANG_UP;
        };
        match Rings::create() {
            Ok((rings, file)) => {
                answer.carrier = Carrier::Shm(rings, Side::Acceptor);
                answer.unsent = Some((callee.accept(Transport::Shm, &answer.attributes), file));
                self.continue_answer(call)
            }
            Err(error) => {
                Next::Fail(Refusal::NoResources, Error::system("make shared memory", &error))
            }
        }
    }

    fn offer_network(&mut self, call: &mut Call, vi: Handle) -> Next {
        let Some(source) =
            call.line.socket.local_ip().filter(|_| call.transports().has(Transport::Verbs))
        else {
            return accept_as(call, Transport::Tcp);
        };
        match (self.verbs.prepare(source, vi.0), &mut call.answer) {
            (Ok(candidate), Some(answer)) => {
                let address = candidate.address();
                answer.carrier = Carrier::Verbs(candidate.into());
                call.say(|callee| callee.propose(&address))
            }
            (Err(why), _) => fall_back(call, &why),
            (_, None) => HANG_UP,
        }
    }

    fn on_counter(&mut self, call: &mut Call, address: Option<VerbsAddress>) -> Next {
        let Some(Answer { carrier: Carrier::Verbs(candidate), is_probing, .. }) = &mut call.answer
        else {
            return HANG_UP;
        };
        *is_probing = true;
        match address
            .ok_or_else(|| "the peer cannot use it; see its log".to_owned())
            .and_then(|address| candidate.connect(&address))
        {
            Ok(()) => self.continue_answer(call),
            Err(why) => fall_back(call, &why),
        }
    }

    fn continue_answer(&mut self, call: &mut Call) -> Next {
        let Some(answer) = &mut call.answer else { return Next::Stay };
        if let Some((packet, file)) = &answer.unsent {
            match call.line.write_with(packet, file) {
                Ok(()) => answer.unsent = None,
                Err(error) if is_congestion(&error) => {}
                Err(_) => return HANG_UP,
            }
        }
        match &mut answer.carrier {
            Carrier::Verbs(candidate) if answer.is_probing => match candidate.probe() {
                None => Next::Stay,
                Some(Ok(())) => accept_as(call, Transport::Verbs),
                Some(Err(why)) => fall_back(call, &why),
            },
            _ => Next::Stay,
        }
    }

    fn connect(&mut self, call: Call) {
        let (Some(answer), Some(petition)) = (call.answer, call.petition) else { return };
        let host = petition.from.host;
        let peer = Peer {
            route: call.line.socket.peer_ip().map_or(host, |ip| SocketAddr::new(ip, host.port())),
            address: petition.from,
            attributes: petition.attributes,
            session: Session { token: petition.session, was_caller: false },
        };
        self.end_dial(answer.attempt);
        let connection = Connection {
            transport: answer.carrier.transport(),
            pipe: call.line.into_pipe(answer.carrier, answer.vi.0),
            peer,
        };
        self.outcomes.push(Outcome {
            vi: answer.vi,
            attempt: answer.attempt,
            result: Ok(connection),
        });
    }

    pub(super) fn refuse(&mut self, id: Id, refusal: Refusal) {
        if let Some(call) = self.calls.remove(&id) {
            self.end_call(id, call, refusal, None);
        }
    }

    /// `failure` is our own, and not the caller's.
    fn end_call(&mut self, id: Id, call: Call, refusal: Refusal, failure: Option<Error>) {
        // After an accept the caller reads no more packets, and only a hang-up is in order.
        if !call.is_committed() {
            let _ = call.line.write(&refusal.packet());
        }
        if let Some(backlog) = &call.backlog {
            // A single wait has been promised this request, and a listener can do without it.
            backlog.with(|contents| {
                contents.requests.retain(|offer| offer.call != id || contents.room == 0)
            });
        }
        match (call.answer, failure) {
            (Some(answer), failure) if answer.attempt == id => {
                self.outcomes.push(Outcome {
                    vi: answer.vi,
                    attempt: id,
                    result: Err(failure.unwrap_or_else(gave_up)),
                });
            }
            (Some(answer), Some(error)) => self.fail_dial(answer.attempt, error),
            (Some(answer), None) => self.wake_at(answer.attempt, Instant::now()),
            (None, Some(error)) => {
                self.claims.get(&call.claim).into_iter().for_each(|claim| claim.report(&error))
            }
            (None, None) => self.wake_at(call.claim, Instant::now()),
        }
    }
}

fn accept_as(call: &mut Call, transport: Transport) -> Next {
    let Some(answer) = &mut call.answer else { return HANG_UP };
    answer.is_probing = false;
    if transport == Transport::Tcp {
        answer.carrier = Carrier::Tcp;
    }
    let attributes = answer.attributes;
    call.say(|callee| callee.accept(transport, &attributes))
}

fn fall_back(call: &mut Call, why: &str) -> Next {
    if !call.transports().has(Transport::Tcp) {
        let error = Error::new(
            ErrorKind::NotReachable,
            format!("VIPL_TRANSPORTS demands verbs, but {why}"),
        );
        return Next::Fail(Refusal::NoVerbs, error.logged());
    }
    warn_once!("TCP is used in place of verbs, as {why}");
    accept_as(call, Transport::Tcp)
}
