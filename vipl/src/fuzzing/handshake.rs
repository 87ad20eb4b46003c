//! The handshake, against a network that alters it.

use std::net::{Ipv4Addr, SocketAddr};

use zerocopy::{FromZeros, IntoBytes};

use crate::connect::handshake::{ClientEvent, ClientHandshake, ServerEvent, ServerHandshake};
use crate::connect::key::Key;
use crate::connect::message::{Attributes, Extension, Origin, Packet, Preamble, Request, kind};
use crate::transport::VerbsAddress;
use crate::{Transport, ViAttributes};

/// A network lies between two honest ends, and does what the input says: it delivers, alters, drops,
/// repeats and reflects packets. No end may accept what the other did not send, and an end with
/// another key gets nowhere. On one host nothing is signed, so there the parsers see what is altered.
pub fn handshake(input: &[u8]) -> usize {
    let Some((&setup, steps)) = input.split_first() else { return 0 };
    let (is_local, same_key, proposes) = (setup % 4 == 0, setup % 4 != 1, setup & 4 != 0);
    let attributes = ViAttributes::default();
    let transport = match (is_local, proposes) {
        (true, _) => Transport::Shm,
        (_, true) => Transport::Verbs,
        _ => Transport::Tcp,
    };
    let request = Request {
        attributes: Attributes::new(&attributes),
        transports: 7,
        from: Origin::new(SocketAddr::from((Ipv4Addr::LOCALHOST, 1)), b"client"),
        ..Request::new_zeroed()
    };
    let mut client = match is_local {
        true => ClientHandshake::local(request),
        false => {
            ClientHandshake::remote(request, Key::from_secret(b"one"), &Preamble::new_zeroed())
        }
    };
    let mut server = is_local.then(ServerHandshake::local);
    let queue_pair = VerbsAddress { queue_pair: 1.into(), ..Default::default() };
    let (mut seen, mut next) = (vec![(true, Packet::bare(kind::GREETING))], 0);
    let (mut has_accepted, mut has_confirmed, mut connections) = (false, false, 0);
    for &[action, which, at, bits] in steps.as_chunks().0 {
        // Most steps are honest, so that the others come at every stage.
        let (mut to_client, mut packet) = match action % 16 {
            0..=2 => seen[usize::from(which) % seen.len()],
            _ if next == seen.len() => continue,
            _ => {
                next += 1;
                seen[next - 1]
            }
        };
        match action % 16 {
            1 => to_client = !to_client,
            2 | 3 => packet.as_mut_bytes()[usize::from(at)] ^= bits,
            _ => {}
        }
        if to_client {
            match client.receive(&packet) {
                ClientEvent::Send(packet) => seen.push((false, *packet)),
                ClientEvent::Proposal(address) => {
                    assert_eq!(address, queue_pair);
                    seen.push((false, client.counter(Some(address))));
                }
                ClientEvent::Accepted(agreed, peer, _) => {
                    assert!(
                        is_local || (has_accepted && (agreed, peer) == (transport, attributes))
                    );
                    seen.push((false, client.confirm()));
                    has_confirmed = true;
                }
                _ => {}
            }
            continue;
        }
        let Some(server) = &mut server else {
            let key = Key::from_secret(if same_key { b"one" } else { b"two" });
            let (started, challenge) = ServerHandshake::remote(&key, &packet, [setup; 32]);
            seen.push((true, challenge));
            server = Some(started);
            continue;
        };
        let accepts = match server.receive(&packet) {
            ServerEvent::Requested(request) => {
                let is_true =
                    request.attributes == attributes && request.from.discriminator() == b"client";
                assert!(is_local || (same_key && is_true));
                seen.push((true, server.take()));
                if transport == Transport::Verbs {
                    seen.push((true, server.propose(&queue_pair)));
                }
                transport != Transport::Verbs
            }
            ServerEvent::Countered(address) => {
                assert_eq!(address, Some(queue_pair));
                true
            }
            ServerEvent::Confirmed => {
                connections += 1;
                assert!(connections == 1 && (is_local || has_confirmed));
                false
            }
            _ => false,
        };
        if accepts {
            seen.push((true, server.accept(transport, &attributes, Extension::default())));
            has_accepted = true;
        }
    }
    connections
}
