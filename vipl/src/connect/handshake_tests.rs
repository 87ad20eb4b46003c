//! The two state machines, against every loss, replay, reflection and flipped byte.

use std::net::{Ipv4Addr, SocketAddr};

use zerocopy::{FromZeros, IntoBytes};

use super::handshake::{ClientEvent, ClientHandshake, ServerEvent, ServerHandshake};
use super::key::Key;
use super::message::{
    Attributes, Extension, Foreign, Origin, Packet, Preamble, Refusal, Request, VERSION, kind,
};
use crate::transport::VerbsAddress;
use crate::via::attributes::{Transport, ViAttributes};

const NETWORK: [Transport; 2] = [Transport::Tcp, Transport::Verbs];
const TIEBREAKER: u64 = 2;

#[derive(Clone, Copy, Debug, PartialEq)]
enum To {
    Client,
    Server,
}

/// Why an end hung up.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Stop {
    Refused(Refusal),
    Foreign(Foreign),
}

/// Two ends that answer at once, and the packets that they have sent.
struct Exchange {
    transport: Transport,
    client: ClientHandshake,
    server: Option<ServerHandshake>,
    server_key: Key,
    server_nonce: u8,
    sent: Vec<(To, Packet)>,
    delivered: usize,
    /// Whether a waiter would have been given the request.
    is_admitted: bool,
    /// The client's, then the server's.
    is_connected: [bool; 2],
}

impl Exchange {
    fn new(transport: Transport, nonces: [u8; 2]) -> Self {
        let request = Request {
            attributes: Attributes::new(&ViAttributes::default()),
            transports: transport as u8,
            tiebreaker: TIEBREAKER.into(),
            from: Origin::new(SocketAddr::from((Ipv4Addr::LOCALHOST, 1)), b"client"),
            ..Request::new_zeroed()
        };
        let (key, is_local) = (Key::from_secret(b"key"), transport == Transport::Shm);
        let preamble = Preamble { nonce: [nonces[0]; 32], ..Preamble::new_zeroed() };
        Self {
            transport,
            client: match is_local {
                true => ClientHandshake::local(request),
                false => ClientHandshake::remote(request, key.clone(), &preamble),
            },
            server: is_local.then(ServerHandshake::local),
            server_key: key,
            server_nonce: nonces[1],
            sent: vec![(To::Client, Packet::bare(kind::GREETING))],
            delivered: 0,
            is_admitted: false,
            is_connected: [false; 2],
        }
    }

    /// An exchange in which the first `count` packets have arrived.
    fn after(transport: Transport, count: usize) -> Self {
        let mut exchange = Self::new(transport, [1, 2]);
        (0..count).for_each(|_| exchange.step().unwrap());
        exchange
    }

    fn transcript(transport: Transport) -> Vec<(To, Packet)> {
        let mut exchange = Self::after(transport, 0);
        exchange.finish().unwrap();
        exchange.sent
    }

    fn step(&mut self) -> Result<(), Stop> {
        let (to, packet) = self.sent[self.delivered];
        self.delivered += 1;
        self.give(to, &packet)
    }

    fn finish(&mut self) -> Result<(), Stop> {
        while self.delivered < self.sent.len() {
            self.step()?;
        }
        Ok(())
    }

    fn give(&mut self, to: To, packet: &Packet) -> Result<(), Stop> {
        let (from, replies) = match to {
            To::Client => (To::Server, self.tell_client(packet)?),
            To::Server => (To::Client, self.tell_server(packet)?),
        };
        self.sent.extend(replies.into_iter().map(|reply| (from, reply)));
        Ok(())
    }

    fn tell_client(&mut self, packet: &Packet) -> Result<Vec<Packet>, Stop> {
        Ok(match self.client.receive(packet) {
            ClientEvent::Send(packet) => vec![*packet],
            ClientEvent::Taken | ClientEvent::Queued => vec![],
            ClientEvent::Proposal(address) => vec![self.client.counter(Some(address))],
            ClientEvent::Accepted(transport, peer, _) => {
                assert_eq!((transport, peer), (self.transport, ViAttributes::default()));
                self.is_connected[0] = true;
                vec![self.client.confirm()]
            }
            ClientEvent::Refused(refusal, _) => return Err(Stop::Refused(refusal)),
            ClientEvent::Foreign(foreign) => return Err(Stop::Foreign(foreign)),
        })
    }

    fn tell_server(&mut self, packet: &Packet) -> Result<Vec<Packet>, Stop> {
        let Some(server) = &mut self.server else {
            let (server, challenge) =
                ServerHandshake::remote(&self.server_key, packet, [self.server_nonce; 32]);
            self.server = Some(server);
            return Ok(vec![challenge]);
        };
        let (event, attributes) = (server.receive(packet), ViAttributes::default());
        self.is_admitted |= matches!(event, ServerEvent::Requested(_));
        self.is_connected[1] |= event == ServerEvent::Confirmed;
        Ok(match event {
            ServerEvent::Requested(_) if self.transport == Transport::Verbs => {
                let address = VerbsAddress { queue_pair: 1.into(), ..Default::default() };
                vec![server.take(), server.propose(&address)]
            }
            ServerEvent::Requested(_) => vec![
                server.take(),
                server.accept(self.transport, &attributes, Extension::default()),
            ],
            ServerEvent::Countered(_) => {
                vec![server.accept(self.transport, &attributes, Extension::default())]
            }
            ServerEvent::Confirmed => vec![],
            ServerEvent::WrongKey => return Err(Stop::Refused(Refusal::WrongKey)),
            ServerEvent::Foreign(foreign) => return Err(Stop::Foreign(foreign)),
        })
    }

    /// Gives an end `packet` in place of the next one, and then carries on honestly.
    fn never_connects_with(mut self, packet: &Packet) {
        let (place, to) = (self.delivered, self.sent[self.delivered].0);
        self.delivered += 1;
        let was_connected = self.is_connected;
        let stop = self.give(to, packet).and_then(|()| self.finish());
        assert!(stop.is_err(), "kind {} passed for packet {place}", packet.kind);
        assert_eq!(self.is_connected, was_connected);
    }
}

#[test]
fn a_cut_at_any_step_connects_nobody_whose_peer_is_not_committed() {
    for (transport, length) in [(Transport::Shm, 5), (Transport::Tcp, 7), (Transport::Verbs, 9)] {
        assert_eq!(Exchange::transcript(transport).len(), length);
        for count in 0..=length {
            let exchange = Exchange::after(transport, count);
            assert_eq!(exchange.is_connected, [count >= length - 1, count == length]);
            // A committed server outwaits its own time-out, or hangs up on the client.
            let is_committed = exchange.server.as_ref().is_some_and(ServerHandshake::has_accepted);
            assert!(exchange.is_connected != [true, false] || is_committed);
            assert!(
                !exchange.is_admitted
                    || exchange.is_connected[0]
                    || exchange.client.has_requested()
            );
        }
    }
}

#[test]
fn no_packet_of_an_exchange_stands_in_for_another() {
    // This covers a packet that is dropped, repeated, reordered or reflected.
    for transport in Transport::ALL {
        let transcript = Exchange::transcript(transport);
        for (place, (_, due)) in transcript.iter().enumerate() {
            for (_, other) in transcript.iter().filter(|(_, other)| other != due) {
                Exchange::after(transport, place).never_connects_with(other);
            }
        }
    }
}

#[test]
fn a_recording_is_no_use_against_a_fresh_nonce() {
    for transport in NETWORK {
        for (victim, nonces) in [(To::Client, [9, 2]), (To::Server, [1, 9])] {
            let mut exchange = Exchange::new(transport, nonces);
            let mut recording = Exchange::transcript(transport).into_iter();
            let stop = recording.try_for_each(|(to, packet)| match to == victim {
                true => exchange.give(to, &packet),
                false => Ok(()),
            });
            assert_eq!(stop, Err(Stop::Refused(Refusal::WrongKey)));
            assert!(!exchange.is_admitted && !exchange.client.is_taken());
        }
    }
}

#[test]
fn a_reflected_packet_fails_for_its_signature() {
    for transport in NETWORK {
        // The client has sent its request, and expects the server's first signed packet.
        let mut exchange = Exchange::after(transport, 3);
        let (_, request) = exchange.sent[3];
        assert_eq!(exchange.give(To::Client, &request), Err(Stop::Refused(Refusal::WrongKey)));
        // The server's second signed packet has the number that the client's next would have.
        let mut exchange = Exchange::after(transport, 4);
        let (_, second) = exchange.sent[5];
        assert_eq!(exchange.give(To::Server, &second), Err(Stop::Refused(Refusal::WrongKey)));
    }
}

#[test]
fn every_byte_after_the_greeting_is_protected() {
    for transport in NETWORK {
        for (place, (_, packet)) in Exchange::transcript(transport).iter().enumerate().skip(1) {
            for at in 0..size_of::<Packet>() {
                let mut altered = *packet;
                altered.as_mut_bytes()[at] ^= 1 << (at % 8);
                Exchange::after(transport, place).never_connects_with(&altered);
            }
        }
    }
}

#[test]
fn a_client_with_another_key_reaches_no_waiter() {
    for transport in NETWORK {
        let mut exchange = Exchange::after(transport, 0);
        exchange.server_key = Key::from_secret(b"another");
        assert_eq!(exchange.finish(), Err(Stop::Refused(Refusal::WrongKey)));
        assert!(!exchange.is_admitted);
    }
}

#[test]
fn a_server_that_does_not_sign_is_not_believed() {
    let mut exchange = Exchange::after(Transport::Tcp, 3);
    let taken = ServerHandshake::local().take();
    assert_eq!(exchange.give(To::Client, &taken), Err(Stop::Refused(Refusal::WrongKey)));
}

#[test]
fn another_version_is_named_at_any_step() {
    for transport in Transport::ALL {
        for (place, (to, mut packet)) in Exchange::transcript(transport).into_iter().enumerate() {
            // The port checks a preamble before there is a server.
            if packet.kind != kind::PREAMBLE {
                for version in [VERSION - 1, VERSION + 1] {
                    packet.as_mut_bytes()[4..6].copy_from_slice(&version.to_le_bytes());
                    let stop = Exchange::after(transport, place).give(to, &packet);
                    assert_eq!(stop, Err(Stop::Foreign(Foreign::Version(version))));
                }
            }
        }
    }
}

#[test]
fn an_end_that_has_given_up_stays_unconnected() {
    for transport in Transport::ALL {
        let transcript = Exchange::transcript(transport);
        for (place, &(to, _)) in transcript.iter().enumerate() {
            let mut exchange = Exchange::after(transport, place);
            if exchange.give(to, &Refusal::Retry.packet()).is_err() {
                transcript.iter().for_each(|(_, packet)| _ = exchange.give(to, packet));
                assert!(!exchange.is_connected[to as usize]);
            }
        }
    }
}

#[test]
fn of_two_requests_that_cross_exactly_one_is_taken() {
    for transport in Transport::ALL {
        let transcript = Exchange::transcript(transport);
        let request = transcript.iter().position(|(_, it)| it.kind == kind::REQUEST).unwrap();
        for theirs in [TIEBREAKER - 1, TIEBREAKER + 1] {
            for count in 0..transcript.len() - 1 {
                let own = Exchange::after(transport, count).client;
                // Until our request is out, the peer has nothing to take in place of its own.
                assert_eq!(own.yields_to(theirs), count < request || theirs > TIEBREAKER);
            }
        }
    }
}

#[test]
fn word_of_a_queue_is_taken_only_while_the_request_is_held() {
    for transport in Transport::ALL {
        let transcript = Exchange::transcript(transport);
        let taken = transcript.iter().position(|(_, it)| it.kind == kind::TAKEN).unwrap();
        let queued = Packet::bare(kind::QUEUED);
        let mut exchange = Exchange::after(transport, taken);
        // More than the count of signed packets could hold.
        (0..300).for_each(|_| exchange.give(To::Client, &queued).unwrap());
        exchange.finish().unwrap();
        assert_eq!(exchange.is_connected, [true; 2]);
        Exchange::after(transport, taken + 1).never_connects_with(&queued);
    }
}
