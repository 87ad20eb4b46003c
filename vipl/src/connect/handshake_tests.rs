//! The two state machines, against every loss, replay, reflection and flipped byte.

use std::net::{Ipv4Addr, SocketAddr};

use zerocopy::{FromZeros, IntoBytes};

use super::handshake::{Callee, Caller, Heard, Told, yields};
use super::key::Key;
use super::message::{
    Attributes, Foreign, Origin, Packet, Preamble, Refusal, Request, VERSION, kind,
};
use crate::transport::VerbsAddress;
use crate::via::attributes::{Transport, ViAttributes};

const NETWORK: [Transport; 2] = [Transport::Tcp, Transport::Verbs];

#[derive(Clone, Copy, Debug, PartialEq)]
enum To {
    Caller,
    Callee,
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
    caller: Caller,
    callee: Option<Callee>,
    callee_key: Key,
    callee_nonce: u8,
    sent: Vec<(To, Packet)>,
    delivered: usize,
    /// Whether a waiter would have been given the request.
    is_admitted: bool,
    /// The caller's, then the callee's.
    is_connected: [bool; 2],
}

impl Exchange {
    fn new(transport: Transport, nonces: [u8; 2]) -> Self {
        let request = Request {
            attributes: Attributes::new(&ViAttributes::default()),
            transports: transport as u8,
            from: Origin::new(SocketAddr::from((Ipv4Addr::LOCALHOST, 1)), b"caller"),
            ..Request::new_zeroed()
        };
        let (key, is_local) = (Key::from_secret(b"key"), transport == Transport::Shm);
        let preamble = Preamble { nonce: [nonces[0]; 32], ..Preamble::new_zeroed() };
        Self {
            transport,
            caller: Caller::new(request, (!is_local).then(|| (key.clone(), preamble))),
            callee: is_local.then(Callee::local),
            callee_key: key,
            callee_nonce: nonces[1],
            sent: vec![(To::Caller, Packet::bare(kind::GREETING))],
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
            To::Caller => (To::Callee, self.tell_caller(packet)?),
            To::Callee => (To::Caller, self.tell_callee(packet)?),
        };
        self.sent.extend(replies.into_iter().map(|reply| (from, reply)));
        Ok(())
    }

    fn tell_caller(&mut self, packet: &Packet) -> Result<Vec<Packet>, Stop> {
        Ok(match self.caller.receive(packet) {
            Heard::Send(packet) => vec![*packet],
            Heard::Taken => vec![],
            Heard::Proposal(address) => vec![self.caller.counter(Some(address))],
            Heard::Accepted(transport, peer) => {
                assert_eq!((transport, peer), (self.transport, ViAttributes::default()));
                self.is_connected[0] = true;
                vec![self.caller.confirm()]
            }
            Heard::Refused(refusal, _) => return Err(Stop::Refused(refusal)),
            Heard::Foreign(foreign) => return Err(Stop::Foreign(foreign)),
        })
    }

    fn tell_callee(&mut self, packet: &Packet) -> Result<Vec<Packet>, Stop> {
        let Some(callee) = &mut self.callee else {
            let (callee, challenge) =
                Callee::remote(&self.callee_key, packet, [self.callee_nonce; 32]);
            self.callee = Some(callee);
            return Ok(vec![challenge]);
        };
        let (told, attributes) = (callee.receive(packet), ViAttributes::default());
        self.is_admitted |= matches!(told, Told::Requested(_));
        self.is_connected[1] |= told == Told::Confirmed;
        Ok(match told {
            Told::Requested(_) if self.transport == Transport::Verbs => {
                let address = VerbsAddress { queue_pair: 1.into(), ..Default::default() };
                vec![callee.take(), callee.propose(&address)]
            }
            Told::Requested(_) => vec![callee.take(), callee.accept(self.transport, &attributes)],
            Told::Countered(_) => vec![callee.accept(self.transport, &attributes)],
            Told::Confirmed => vec![],
            Told::WrongKey => return Err(Stop::Refused(Refusal::WrongKey)),
            Told::Foreign(foreign) => return Err(Stop::Foreign(foreign)),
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
            // A committed callee outwaits its own time-out, or hangs up on the caller.
            let is_committed = exchange.callee.as_ref().is_some_and(Callee::has_accepted);
            assert!(exchange.is_connected != [true, false] || is_committed);
            assert!(
                !exchange.is_admitted
                    || exchange.is_connected[0]
                    || exchange.caller.has_requested()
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
        for (victim, nonces) in [(To::Caller, [9, 2]), (To::Callee, [1, 9])] {
            let mut exchange = Exchange::new(transport, nonces);
            let mut recording = Exchange::transcript(transport).into_iter();
            let stop = recording.try_for_each(|(to, packet)| match to == victim {
                true => exchange.give(to, &packet),
                false => Ok(()),
            });
            assert_eq!(stop, Err(Stop::Refused(Refusal::WrongKey)));
            assert!(!exchange.is_admitted && !exchange.caller.is_taken());
        }
    }
}

#[test]
fn a_reflected_packet_fails_for_its_signature() {
    for transport in NETWORK {
        // The caller has sent its request, and expects the callee's first signed packet.
        let mut exchange = Exchange::after(transport, 3);
        let (_, request) = exchange.sent[3];
        assert_eq!(exchange.give(To::Caller, &request), Err(Stop::Refused(Refusal::WrongKey)));
        // The callee's second signed packet has the number that the caller's next would have.
        let mut exchange = Exchange::after(transport, 4);
        let (_, second) = exchange.sent[5];
        assert_eq!(exchange.give(To::Callee, &second), Err(Stop::Refused(Refusal::WrongKey)));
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
fn a_caller_with_another_key_reaches_no_waiter() {
    for transport in NETWORK {
        let mut exchange = Exchange::after(transport, 0);
        exchange.callee_key = Key::from_secret(b"another");
        assert_eq!(exchange.finish(), Err(Stop::Refused(Refusal::WrongKey)));
        assert!(!exchange.is_admitted);
    }
}

#[test]
fn a_callee_that_does_not_sign_is_not_believed() {
    let mut exchange = Exchange::after(Transport::Tcp, 3);
    let taken = Callee::local().take();
    assert_eq!(exchange.give(To::Caller, &taken), Err(Stop::Refused(Refusal::WrongKey)));
}

#[test]
fn another_version_is_named_at_any_step() {
    for transport in Transport::ALL {
        for (place, (to, mut packet)) in Exchange::transcript(transport).into_iter().enumerate() {
            // The port checks a preamble before there is a callee.
            if packet.kind != kind::PREAMBLE {
                packet.as_mut_bytes()[4..6].copy_from_slice(&(VERSION + 1).to_le_bytes());
                let stop = Exchange::after(transport, place).give(to, &packet);
                assert_eq!(stop, Err(Stop::Foreign(Foreign::Version(VERSION + 1))));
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
            if exchange.give(to, &Refusal::DialAgain.packet()).is_err() {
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
        for (ours, theirs) in [(1, 2), (2, 1)] {
            assert!(yields(None, ours, theirs));
            for count in 0..transcript.len() - 1 {
                let own = Exchange::after(transport, count).caller;
                // Until our request is out, the peer has nothing to take in place of its own.
                assert_eq!(yields(Some(&own), ours, theirs), count < request || theirs > ours);
            }
        }
    }
}
