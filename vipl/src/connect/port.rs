//! The TCP port that a user's processes share. Whichever of them the kernel gives a connection
//! greets it, reads its preamble, and hands it to the process whose claim it names.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, Instant};

use super::device::is_local;
use super::line::Line;
use super::manager::ConnectionManager;
use super::message::{Foreign, Packet, Preamble, Refusal, VERSION, kind};
use super::request::{Id, claim_name, new_id};
use super::vigil::Vigil;
use crate::os::poller::{QUIET, READABLE, Watched};
use crate::os::socket::{Socket, is_congestion, is_exhaustion};
use crate::via::error::{Error, Result, warn_once};

/// The longest that a request is held for a waiter to come.
pub(super) const HOLD: Duration = Duration::from_secs(1);

/// The longest that a caller may take to prove who it is.
pub(super) const ADMISSION: Duration = Duration::from_secs(5);

/// Connections taken in one turn: few enough that each is heard before newer ones can evict it.
const ACCEPTS_PER_TURN: usize = 16;

/// A listening socket, which rests while the process is out of descriptors.
pub(super) struct Door {
    socket: Watched<Socket>,
    resting_until: Option<Instant>,
}

impl Door {
    pub(super) fn new(socket: Watched<Socket>) -> Self {
        Self { socket, resting_until: None }
    }
}

pub(super) struct Port {
    pub(super) id: Id,
    door: Door,
}

/// Takes one network connection to its claim.
pub(super) struct Usher {
    caller: Line,
    give_up: Instant,
    search: Option<Search>,
}

struct Search {
    preamble: Packet,
    names: Vec<String>,
    hold_until: Instant,
    vigil: Option<Vigil>,
    claimant: Option<Line>,
    greeted: bool,
}

impl ConnectionManager {
    /// Opens the port, unless it is open. Without it, this process still serves its own host.
    pub(super) fn open_port(&mut self) -> Result<()> {
        if self.port.is_some() {
            return Ok(());
        }
        self.network_transports()?;
        self.key()?;
        let (id, number) = (new_id(), self.config.host.port());
        let mut opened = Err(io::ErrorKind::AddrNotAvailable.into());
        for ip in self.config.listening_addresses() {
            opened = opened.or_else(|_: io::Error| Socket::listen_tcp(SocketAddr::new(ip, number)));
        }
        let socket = opened.and_then(|socket| Watched::new(socket, &self.poller, id)).map_err(|error| match error.kind() {
            io::ErrorKind::AddrInUse => Error::resource(format!(
                "port {number} is held by another user or program; set VIPL_PORT to a free port, the same on every host"
            )),
            _ => Error::system(&format!("listen on port {number}"), &error),
        })?;
        self.port = Some(Port { id, door: Door::new(socket) });
        Ok(())
    }

    /// Takes some connections from a door. The error is a lack of resources.
    pub(super) fn admit(&mut self, id: Id, door: &mut Door) -> (Vec<Socket>, Option<Error>) {
        let (now, mut sockets) = (Instant::now(), Vec::new());
        if let Some(until) = door.resting_until.filter(|&until| now < until) {
            self.wake_at(id, until);
            return (sockets, None);
        }
        if door.resting_until.take().is_some() {
            door.socket.watch(READABLE);
        }
        for _ in 0..ACCEPTS_PER_TURN {
            match door.socket.accept() {
                Ok(socket) => sockets.push(socket),
                // The kernel looks for a free descriptor before it looks for a connection.
                Err(error)
                    if is_exhaustion(&error)
                        && sockets.is_empty()
                        && door.socket.await_input(0) =>
                {
                    if !self.evict_stranger() {
                        door.socket.watch(QUIET);
                        self.wake_at(
                            id,
                            *door.resting_until.insert(now + Duration::from_millis(50)),
                        );
                        return (sockets, Some(Error::system("take a connection", &error)));
                    }
                }
                Err(_) => break,
            }
        }
        (sockets, None)
    }

    pub(super) fn advance_port(&mut self) {
        let Some(mut port) = self.port.take() else { return };
        let (sockets, failure) = self.admit(port.id, &mut port.door);
        self.port = Some(port);
        if let Some(error) = failure {
            self.claims.values().for_each(|claim| claim.report(&error));
        }
        for socket in sockets {
            let id = new_id();
            if socket.tune_tcp().is_ok()
                && let Ok(caller) = Line::new(socket, false, &self.poller, id)
                && caller.write(&Packet::bare(kind::GREETING)).is_ok()
            {
                let give_up = Instant::now() + ADMISSION;
                self.add_stranger(id);
                self.ushers.insert(id, Usher { caller, give_up, search: None });
                self.wake_at(id, give_up);
            }
        }
    }

    pub(super) fn advance_usher(&mut self, id: Id) {
        let Some(mut usher) = self.ushers.remove(&id) else { return };
        if Instant::now() < usher.give_up
            && let Some(next) = self.usher(id, &mut usher)
        {
            self.wake_at(id, next.min(usher.give_up));
            self.ushers.insert(id, usher);
        }
    }

    /// When to look again, or `None` if the usher is done, one way or the other.
    fn usher(&mut self, id: Id, usher: &mut Usher) -> Option<Instant> {
        let now = Instant::now();
        match (usher.caller.read().ok()?, &usher.search) {
            (None, _) => {}
            (Some(preamble), None) => {
                usher.search = Some(self.start_search(&usher.caller, preamble, now)?)
            }
            (Some(_), Some(_)) => return None,
        }
        let Some(search) = &mut usher.search else { return Some(usher.give_up) };
        if search.claimant.is_none() {
            let connect = |names: &[String]| {
                let mut tries = names.iter().map(|name| Socket::connect_local(name));
                tries.find(|tried| tried.as_ref().map_or_else(is_exhaustion, Socket::is_own_user))
            };
            let mut pause = Duration::ZERO;
            let found = connect(&search.names).or_else(|| {
                (now < search.hold_until).then_some(())?;
                pause = Vigil::keep(&mut search.vigil, &search.names[0], &self.poller, id);
                connect(&search.names)
            });
            match found {
                Some(Ok(socket)) => {
                    search.claimant = Some(Line::new(socket, true, &self.poller, id).ok()?)
                }
                Some(Err(error)) => {
                    let error = Error::system("pass a connection on", &error);
                    self.claims.values().for_each(|claim| claim.report(&error));
                    return None;
                }
                None if now < search.hold_until => return Some(search.hold_until.min(now + pause)),
                None => return usher.caller.write(&Refusal::NoWaiter.packet()).ok().and(None),
            }
            search.vigil = None;
        }
        let claimant = search.claimant.as_mut()?;
        // Descriptors in flight count against the whole user, so one goes only to a process that runs.
        search.greeted |= claimant.read().ok()?.is_some();
        if !search.greeted {
            return Some(usher.give_up);
        }
        let congested = claimant
            .write_with(&search.preamble, &**usher.caller.socket)
            .is_err_and(|error| is_congestion(&error));
        congested.then(|| now + Duration::from_millis(2))
    }

    fn start_search(&mut self, caller: &Line, packet: Packet, now: Instant) -> Option<Search> {
        let from = caller.socket.peer_ip()?;
        // Anyone can claim any version, and must not fill the log that way.
        if let Err(Foreign::Version(version)) = packet.check()
            && self.version_warnings_left != 0
        {
            self.version_warnings_left -= 1;
            warn_once!(
                "a caller speaks protocol version {version}, and this library {VERSION}; install the same release on every host"
            );
        }
        (packet.check().is_ok() && packet.kind == kind::PREAMBLE).then_some(())?;
        let preamble: Preamble = packet.body();
        let name = |from| claim_name(self.config.host.port(), &preamble.subject, from);
        let names = if preamble.names_host == 0 || is_local(from) {
            vec![name(None)]
        } else {
            let others = preamble
                .hosts
                .iter()
                .map(|&ip| IpAddr::from(ip).to_canonical())
                .filter(|ip| !ip.is_unspecified());
            [from].into_iter().chain(others).map(Some).map(name).collect()
        };
        let hold_until = now + HOLD.min(Duration::from_millis(preamble.hold_ms.get().into()));
        Some(Search {
            preamble: packet,
            names,
            hold_until,
            vigil: None,
            claimant: None,
            greeted: false,
        })
    }
}
