//! Listeners, requests and connections.

use vipl::{Access, Address, ErrorKind, Reliability, ViState};
use vipl_tests::safe::*;
use vipl_tests::{PATIENCE, Peer, transport, two};

suite! {
    [
        a_listener_keeps_its_claim_between_accepts,
        a_request_is_rejected_dropped_or_accepted_at_the_second_try,
        peers_connect_again_and_again,
    ]
}

fn a_listener_keeps_its_claim_between_accepts() {
    // A request is then not held for a waiter that is yet to come.
    vipl_tests::set("VIPL_STRICT", "1");
    two(
        |peer| {
            let nic = nic();
            let listener = listen(peer, &nic);
            for round in 0..3 {
                assert!(listener.poll().unwrap().is_none());
                fails(listener.wait(MOMENT), ErrorKind::Timeout, "connection request");
                peer.meet();
                std::thread::sleep(MOMENT * 3);
                expect(&nic, &mut accept(&listener, &nic.vi()), &[round]);
            }
            drop(listener);
            peer.meet();
            peer.meet();
        },
        |peer| {
            let (nic, address) = (nic(), address(peer));
            for round in 0..3 {
                peer.meet();
                send(&nic, &mut connect(&address, &nic.vi()), &[round]);
            }
            peer.meet();
            let vi = nic.vi().create().unwrap();
            fails(vi.connect(&address, PATIENCE), ErrorKind::NoMatch, "test");
            peer.meet();
        },
    );
}

fn a_request_is_rejected_dropped_or_accepted_at_the_second_try() {
    two(
        |peer| {
            let nic = nic();
            let listener = listen(peer, &nic);
            listener.wait(PATIENCE).unwrap().reject();
            drop(listener.wait(PATIENCE).unwrap());
            let request = listener.wait(PATIENCE).unwrap();
            drop(listener);
            assert_eq!(request.peer().discriminator(), b"caller");
            let vi = nic.vi().create().unwrap();
            let (request, error) = request.accept(&vi).unwrap_err().into_parts();
            assert_eq!(error.kind(), ErrorKind::InvalidReliability);
            let mut attributes = request.attributes();
            attributes.access = Access::WRITE;
            vi.set_attributes(attributes).unwrap();
            request.accept(&vi).unwrap();
            assert_eq!(vi.attributes(), attributes);
            assert_eq!(vi.peer().unwrap().discriminator(), b"caller");
            peer.meet();
        },
        |peer| {
            let (nic, address) = (nic(), address(peer));
            let vi = nic.vi().reliability(Reliability::Reception).create().unwrap();
            for _ in 0..2 {
                fails(vi.connect(&address, PATIENCE), ErrorKind::Rejected, "");
                assert_eq!((vi.state(), vi.transport()), (ViState::Idle, None));
            }
            assert_eq!(vi.connect_as("caller", &address, None).unwrap().access, Access::WRITE);
            assert_eq!(vi.transport().unwrap().to_string(), transport());
            fails(vi.connect(&address, PATIENCE), ErrorKind::InvalidState, "disconnect");
            peer.meet();
        },
    );
}

fn peers_connect_again_and_again() {
    let side = |peer: &Peer, own: &str, other: &str| {
        let nic = nic();
        peer.tell_host(nic.host());
        let host = nic.resolve(&peer.hear_host().to_string()).unwrap();
        let mut vi = nic.vi().create().unwrap();
        for _ in 0..3 {
            vi.connect_peer(own, &Address::new(host, other).unwrap(), PATIENCE).unwrap();
            send(&nic, &mut vi, own.as_bytes());
            expect(&nic, &mut vi, other.as_bytes());
            peer.meet();
            vi.disconnect().unwrap();
        }
    };
    two(|peer| side(peer, "left", "right"), |peer| side(peer, "right", "left"));
}
