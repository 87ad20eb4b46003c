//! The two state machines, against every loss, replay, reflection and flipped byte.

use zerocopy::IntoBytes;

use super::ServerHandshake;
use super::message::{Foreign, Packet, Refusal, VERSION, kind};
use super::simulation::{Scenario, Simulation, Stop, TIEBREAKER, To};
use crate::connect::key::Key;
use crate::via::attributes::Transport;

const REMOTE: [Scenario; 2] = [Scenario::Remote, Scenario::RemoteWithOffer];

/// A simulation whose packets arrive in order.
struct Run {
    ends: Simulation,
    delivered: usize,
}

impl Run {
    /// A run in which the first `count` packets have arrived.
    fn after(scenario: Scenario, count: usize) -> Self {
        let mut run = Self { ends: Simulation::new(scenario), delivered: 0 };
        for _ in 0..count {
            run.step().unwrap();
        }
        run
    }

    fn next(&self) -> (To, Packet) {
        self.ends.sent[self.delivered]
    }

    fn step(&mut self) -> Result<(), Stop> {
        let (to, packet) = self.next();
        self.delivered += 1;
        self.ends.give(to, &packet)
    }

    fn finish(&mut self) -> Result<(), Stop> {
        while self.delivered < self.ends.sent.len() {
            self.step()?;
        }
        Ok(())
    }

    /// Gives an end `packet` in place of the next one, and then carries on honestly.
    fn never_connects_with(mut self, packet: &Packet) {
        let (place, to) = (self.delivered, self.next().0);
        self.delivered += 1;
        let was_connected = self.ends.is_connected;
        let stop = self.ends.give(to, packet).and_then(|()| self.finish());
        assert!(stop.is_err(), "another packet passed for number {place}");
        assert_eq!(self.ends.is_connected, was_connected);
    }
}

/// The packets of one whole handshake. On TCP, no two have the same.
fn transcript(scenario: Scenario) -> Vec<(To, Packet)> {
    let mut run = Run::after(scenario, 0);
    run.finish().unwrap();
    run.ends.sent
}

fn place_of_request(scenario: Scenario) -> usize {
    if scenario == Scenario::Local { 1 } else { 3 }
}

#[test]
fn a_cut_at_any_step_connects_nobody_whose_peer_is_not_committed() {
    for (scenario, length) in Scenario::ALL.into_iter().zip([5, 7, 9]) {
        assert_eq!(transcript(scenario).len(), length);
        for count in 0..=length {
            let ends = Run::after(scenario, count).ends;
            assert_eq!(ends.is_connected, [count >= length - 1, count == length]);
            // A committed server outwaits its own timeout, or hangs up on the client.
            let is_committed = ends.server.as_ref().is_some_and(ServerHandshake::has_accepted);
            assert!(ends.is_connected != [true, false] || is_committed);
            assert!(!ends.is_admitted || ends.is_connected[0] || ends.client.has_requested());
        }
    }
}

#[test]
fn no_packet_of_an_exchange_stands_in_for_another() {
    // This covers a packet that is dropped, repeated, reordered or reflected.
    for scenario in Scenario::ALL {
        let length = transcript(scenario).len();
        for place in 0..length {
            for other in (0..length).filter(|&other| other != place) {
                let run = Run::after(scenario, place);
                if let Some(&(_, packet)) = run.ends.sent.get(other) {
                    run.never_connects_with(&packet);
                }
            }
        }
    }
}

#[test]
fn no_packet_of_a_recording_stands_in_for_a_fresh_one() {
    for scenario in REMOTE {
        let recording = transcript(scenario);
        for place in 1..recording.len() {
            for (_, packet) in &recording {
                Run::after(scenario, place).never_connects_with(packet);
            }
        }
    }
}

#[test]
fn a_replayed_client_reaches_no_waiter_and_is_sent_nothing_sealed() {
    let (recording, mut ends) = (transcript(Scenario::Remote), Simulation::new(Scenario::Remote));
    ends.give(To::Server, &recording[1].1).unwrap();
    assert_eq!(ends.give(To::Server, &recording[3].1), Err(Stop::Foreign(Foreign::Altered)));
    assert!(!ends.is_admitted);
    let (mut silent, _) = ServerHandshake::remote(&ends.server_key, &recording[1].1).unwrap();
    assert_eq!(silent.refuse(Refusal::Retry, None), None);
}

#[test]
fn every_byte_after_the_greeting_is_protected() {
    let scenario = Scenario::RemoteWithOffer;
    for place in 1..transcript(scenario).len() {
        for at in 0..size_of::<Packet>() {
            let run = Run::after(scenario, place);
            let mut altered = run.next().1;
            altered.as_mut_bytes()[at] ^= 1 << (at % 8);
            run.never_connects_with(&altered);
        }
    }
}

#[test]
fn the_request_and_the_offers_travel_encrypted() {
    for (_, packet) in transcript(Scenario::RemoteWithOffer) {
        for text in [b"client", b"an off", b"an ans"] {
            assert!(!packet.as_bytes().windows(text.len()).any(|bytes| bytes == text));
        }
    }
}

#[test]
fn a_client_with_another_key_reaches_no_waiter() {
    let mut run = Run::after(Scenario::Remote, 0);
    run.ends.server_key = Key::from_secret(b"another");
    assert_eq!(run.finish(), Err(Stop::Refused(Refusal::WrongKey)));
    assert!(!run.ends.is_admitted);
}

#[test]
fn a_server_that_does_not_seal_is_not_believed() {
    for packet in [ServerHandshake::local().take(), Refusal::UseNetwork.packet()] {
        let mut ends = Run::after(Scenario::Remote, 3).ends;
        assert_eq!(ends.give(To::Client, &packet), Err(Stop::Foreign(Foreign::Altered)));
    }
}

#[test]
fn a_client_takes_no_terms_that_its_request_forbids() {
    let forbidden = [(Transport::Tcp, false), (Transport::Shm, true), (Transport::Verbs, true)];
    for (transport, encrypts) in forbidden {
        let mut run = Run::after(Scenario::Remote, 0);
        (run.ends.terms.transport, run.ends.terms.encrypts) = (transport, encrypts);
        assert_eq!(run.finish(), Err(Stop::Foreign(Foreign::Junk)), "{transport}");
    }
}

#[test]
fn another_version_is_named_at_any_step() {
    for scenario in Scenario::ALL {
        for place in 0..transcript(scenario).len() {
            // The port checks a preamble before there is a server.
            if scenario != Scenario::Local && place == 1 {
                continue;
            }
            for version in [VERSION - 1, VERSION + 1] {
                let mut run = Run::after(scenario, place);
                let (to, mut packet) = run.next();
                packet.as_mut_bytes()[4..6].copy_from_slice(&version.to_le_bytes());
                let stop = run.ends.give(to, &packet);
                assert_eq!(stop, Err(Stop::Foreign(Foreign::Version(version))));
            }
        }
    }
}

#[test]
fn an_end_that_has_given_up_stays_unconnected() {
    for scenario in Scenario::ALL {
        for place in 0..transcript(scenario).len() {
            let mut run = Run::after(scenario, place);
            let to = run.next().0;
            // Until the preamble is taken there is no server, and the port hangs up for it.
            if to == To::Client || run.ends.server.is_some() {
                assert!(run.ends.give(to, &Refusal::Retry.packet()).is_err());
                while run.delivered < run.ends.sent.len() {
                    let _ = run.step();
                }
                assert!(!run.ends.is_connected[to as usize]);
            }
        }
    }
}

#[test]
fn of_two_requests_that_cross_exactly_one_is_taken() {
    for scenario in Scenario::ALL {
        for theirs in [TIEBREAKER - 1, TIEBREAKER + 1] {
            for count in 0..transcript(scenario).len() - 1 {
                let own = Run::after(scenario, count).ends.client;
                // Until our request is out, the peer has nothing to take in place of its own.
                let is_unsent = count < place_of_request(scenario);
                assert_eq!(own.yields_to(theirs), is_unsent || theirs > TIEBREAKER);
            }
        }
    }
}

#[test]
fn word_of_a_queue_is_taken_only_while_the_request_is_held() {
    for scenario in Scenario::ALL {
        let mut run = Run::after(scenario, place_of_request(scenario));
        let request = run.next().1;
        let mut server = run.ends.server.take().unwrap();
        server.receive(&request);
        for _ in 0..300 {
            run.ends.give(To::Client, &server.queue()).unwrap();
        }
        run.ends.give(To::Client, &server.take()).unwrap();
        assert!(run.ends.client.is_taken());
        assert_eq!(run.ends.give(To::Client, &server.queue()), Err(Stop::Foreign(Foreign::Junk)));
    }
}

#[test]
fn an_offer_that_claims_more_bytes_than_a_packet_has_is_junk() {
    let mut run = Run::after(Scenario::Local, 3);
    let offer = Packet::new(kind::OFFER, Transport::Shm as u8, &u8::MAX);
    assert_eq!(run.ends.give(To::Client, &offer), Err(Stop::Foreign(Foreign::Junk)));
}
