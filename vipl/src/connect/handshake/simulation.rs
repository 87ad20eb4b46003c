//! Two honest ends of a handshake, for the tests and the fuzz target to put a network between.

use std::net::{Ipv4Addr, SocketAddr};

use zerocopy::FromZeros;

use super::message::{Attributes, Foreign, Origin, Packet, Preamble, Refusal, Request, kind};
use super::{ClientEvent, ClientHandshake, ServerEvent, ServerHandshake, Terms};
use crate::connect::key::Key;
use crate::via::attributes::{Transport, ViAttributes};

pub(crate) const TIEBREAKER: u64 = 2;

const OFFER: &[u8] = b"an offer";
const ANSWER: &[u8] = b"an answer";

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Scenario {
    Local,
    Remote,
    /// The server makes an offer before it accepts.
    RemoteWithOffer,
}

impl Scenario {
    pub(crate) const ALL: [Self; 3] = [Self::Local, Self::Remote, Self::RemoteWithOffer];
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum To {
    Client,
    Server,
}

/// Why an end hung up.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Stop {
    Refused(Refusal),
    Foreign(Foreign),
}

/// Both ends reply at once. On TCP, each panics if it takes in what the other did not send.
pub(crate) struct Simulation {
    scenario: Scenario,
    pub(crate) client: ClientHandshake,
    pub(crate) server: Option<ServerHandshake>,
    pub(crate) server_key: Key,
    /// What the server accepts with.
    pub(crate) terms: Terms,
    /// Every packet so far, in order.
    pub(crate) sent: Vec<(To, Packet)>,
    /// Whether a waiter would have been given the request.
    pub(crate) is_admitted: bool,
    /// The client's, then the server's.
    pub(crate) is_connected: [bool; 2],
}

impl Simulation {
    pub(crate) fn new(scenario: Scenario) -> Self {
        let is_local = scenario == Scenario::Local;
        let transport = if is_local { Transport::Shm } else { Transport::Tcp };
        let request = Request {
            attributes: Attributes::new(&ViAttributes::default()),
            transports: transport as u8,
            tiebreaker: TIEBREAKER.into(),
            from: Origin::new(SocketAddr::from((Ipv4Addr::LOCALHOST, 1)), b"client"),
            ..Request::new_zeroed()
        };
        let key = Key::from_secret(b"key");
        let (client, server) = if is_local {
            (ClientHandshake::local(request), Some(ServerHandshake::local()))
        } else {
            (ClientHandshake::remote(request, &key, &Preamble::new_zeroed()).unwrap(), None)
        };
        Self {
            scenario,
            client,
            server,
            server_key: key,
            terms: Terms {
                transport,
                attributes: ViAttributes::default(),
                pid: 1,
                encrypts: !is_local,
            },
            sent: vec![(To::Client, Packet::bare(kind::GREETING))],
            is_admitted: false,
            is_connected: [false; 2],
        }
    }

    /// Hands an end a packet, and adds its replies to `sent`.
    pub(crate) fn give(&mut self, to: To, packet: &Packet) -> Result<(), Stop> {
        match to {
            To::Client => self.tell_client(packet),
            To::Server => self.tell_server(packet),
        }
    }

    fn tell_client(&mut self, packet: &Packet) -> Result<(), Stop> {
        let is_local = self.scenario == Scenario::Local;
        let reply = match self.client.receive(packet) {
            ClientEvent::Send(packet) => *packet,
            ClientEvent::Taken | ClientEvent::Queued => return Ok(()),
            ClientEvent::Offered(_, offer) => {
                assert!(is_local || offer == OFFER);
                self.client.answer(ANSWER)
            }
            ClientEvent::Accepted(terms) => {
                assert!(is_local || (self.is_admitted && terms == self.terms));
                self.is_connected[0] = true;
                self.client.confirm().0
            }
            ClientEvent::Refused(refusal, _) => return Err(Stop::Refused(refusal)),
            ClientEvent::Foreign(foreign) => return Err(Stop::Foreign(foreign)),
        };
        self.sent.push((To::Server, reply));
        Ok(())
    }

    fn tell_server(&mut self, packet: &Packet) -> Result<(), Stop> {
        let is_local = self.scenario == Scenario::Local;
        let Some(server) = &mut self.server else {
            let (server, challenge) = ServerHandshake::remote(&self.server_key, packet)
                .or(Err(Stop::Refused(Refusal::WrongKey)))?;
            self.server = Some(server);
            self.sent.push((To::Client, challenge));
            return Ok(());
        };
        let reply = match server.receive(packet) {
            ServerEvent::Requested(request) => {
                assert!(is_local || request.from.discriminator() == b"client");
                self.is_admitted = true;
                self.sent.push((To::Client, server.take()));
                match self.scenario {
                    Scenario::RemoteWithOffer => server.offer(self.terms.transport, OFFER),
                    Scenario::Local | Scenario::Remote => server.accept(self.terms),
                }
            }
            ServerEvent::Answered(answer) => {
                assert_eq!(answer, ANSWER);
                server.accept(self.terms)
            }
            ServerEvent::Confirmed => {
                assert!(!self.is_connected[1] && (is_local || self.is_connected[0]));
                self.is_connected[1] = true;
                return Ok(());
            }
            ServerEvent::Foreign(foreign) => return Err(Stop::Foreign(foreign)),
        };
        self.sent.push((To::Client, reply));
        Ok(())
    }
}
