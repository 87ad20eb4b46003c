//! What an outgoing attempt does with each answer, and with a line that fails.

use std::io;
use std::net::SocketAddr;
use std::time::Instant;

use super::Dial;
use crate::connect::handshake::Heard;
use crate::connect::line::Carrier;
use crate::connect::manager::ConnectionManager;
use crate::connect::message::{Foreign, Packet, Refusal, VERSION};
use crate::connect::request::{Connection, Mode, Peer, Session};
use crate::os::socket::is_exhaustion;
use crate::transport::shm::{Rings, Side};
use crate::transport::verbs::Candidate;
use crate::via::attributes::{Transport, ViAttributes};
use crate::via::error::{Error, ErrorKind, Result, warn_once};

impl ConnectionManager {
    pub(super) fn on_answer(
        &mut self,
        dial: &mut Dial,
        packet: &Packet,
        now: Instant,
    ) -> Result<Option<Connection>> {
        dial.host_is_up = true;
        let Some((line, caller)) = &mut dial.engaged else { return Ok(None) };
        let reply = match caller.receive(packet) {
            Heard::Send(packet) => *packet,
            Heard::Taken => return Ok(None),
            Heard::Proposal(address) => {
                let source = line.socket.local_ip().unwrap_or(self.config.host.ip());
                let prepared = self.verbs.prepare(source, dial.order.vi.0);
                let connected = prepared
                    .and_then(|mut candidate| candidate.connect(&address).map(|()| candidate));
                dial.candidate =
                    connected.inspect_err(|why| warn_once!("verbs cannot be used, as {why}")).ok();
                caller.counter(dial.candidate.as_ref().map(Candidate::address))
            }
            Heard::Accepted(transport, attributes) => {
                return confirm(dial, transport, attributes, now);
            }
            Heard::Refused(refusal, attributes) => {
                return on_refusal(dial, refusal, attributes, now).map(|()| None);
            }
            Heard::Foreign(Foreign::Version(version)) => {
                let why = format!(
                    "it speaks protocol version {version}, and this library {VERSION}; install the same release at both ends"
                );
                return Err(dial.error(ErrorKind::Rejected, why).logged());
            }
            Heard::Foreign(Foreign::Junk) => {
                let why = "another program holds that port; set VIPL_PORT to a free port, the same on every host";
                return Err(dial.error(ErrorKind::NotReachable, why).logged());
            }
        };
        line.write(&reply).or_else(|_| dial.missed(now, false)).map(|()| None)
    }
}

pub(super) fn on_line_error(dial: &mut Dial, error: &io::Error, now: Instant) -> Result<()> {
    match error.raw_os_error() {
        _ if is_exhaustion(error) => Err(Error::system("connect", error)),
        Some(libc::ECONNREFUSED) => dial.missed(now, true),
        None
        | Some(
            libc::ECONNRESET
            | libc::EPIPE
            | libc::ECONNABORTED
            | libc::EADDRNOTAVAIL
            | libc::ETIMEDOUT,
        ) => dial.missed(now, false),
        // A suspended peer's host may be away too.
        _ if matches!(dial.order.mode, Mode::Resume { .. }) => dial.missed(now, false),
        _ => Err(dial.error(ErrorKind::NotReachable, error).logged()),
    }
}

fn on_refusal(
    dial: &mut Dial,
    refusal: Refusal,
    theirs: Option<ViAttributes>,
    now: Instant,
) -> Result<()> {
    let (kind, why) = match refusal {
        Refusal::NoWaiter | Refusal::DialAgain | Refusal::UseNetwork => {
            dial.by_network |= refusal == Refusal::UseNetwork;
            return dial.missed(now, refusal == Refusal::NoWaiter);
        }
        Refusal::Rejected => return Err(dial.error(ErrorKind::Rejected, "it rejected the request")),
        Refusal::Mismatch => {
            theirs.map_or(Ok(()), |theirs| {
                dial.order.attributes.matches(&theirs).map_err(Error::logged)
            })?;
            (ErrorKind::Rejected, "its attributes do not match")
        }
        Refusal::WrongKey => (
            ErrorKind::Rejected,
            "it has another key; give every host the same key file (see `vipl info`), or if another user holds that port, set VIPL_PORT",
        ),
        Refusal::NoTransport => (
            ErrorKind::NotReachable,
            "the two ends have no transport in common; check VIPL_TRANSPORTS at both",
        ),
        Refusal::NoVerbs => (
            ErrorKind::NotReachable,
            "verbs does not work between the two ends, and VIPL_TRANSPORTS forbids tcp",
        ),
        Refusal::NoResources => {
            (ErrorKind::Resource, "it has run out of file descriptors or memory")
        }
    };
    Err(dial.error(kind, why).logged())
}

fn confirm(
    dial: &mut Dial,
    transport: Transport,
    attributes: ViAttributes,
    now: Instant,
) -> Result<Option<Connection>> {
    let Some((mut line, mut caller)) = dial.engaged.take() else { return Ok(None) };
    let carrier = match transport {
        Transport::Shm => {
            let file =
                line.enclosed.take().ok_or_else(|| io::Error::from_raw_os_error(libc::EMFILE));
            let rings = file
                .and_then(|file| Rings::open(&file))
                .map_err(|error| Error::system("map shared memory", &error))?;
            Some(Carrier::Shm(rings, Side::Requester))
        }
        Transport::Tcp => Some(Carrier::Tcp),
        Transport::Verbs => dial.candidate.take().map(|candidate| Carrier::Verbs(candidate.into())),
    };
    // If we were slow, the other end may have stopped waiting for us.
    let Some(carrier) =
        carrier.filter(|_| !line.socket.has_hung_up() && line.write(&caller.confirm()).is_ok())
    else {
        return dial.missed(now, false).map(|()| None);
    };
    let address = dial.order.remote.clone();
    let route: SocketAddr = address.host;
    let peer = Peer {
        address,
        route,
        attributes,
        session: Session { token: dial.session(), was_caller: true },
    };
    Ok(Some(Connection { pipe: line.into_pipe(carrier, dial.order.vi.0), transport, peer }))
}
