//! Suspensions that meet something else: held messages, a disconnect, a new address, many VIs.

use vipl::{Fault, Nic, Vi, ViState, resume, suspend};
use vipl_tests::safe::*;
use vipl_tests::{PATIENCE, Peer, pattern, set, two};

suite! {
    [
        a_send_that_waits_for_the_resume_needs_no_receive_until_then,
        starved_vis_keep_their_messages,
        last_words_survive_a_suspension_that_meets_the_disconnect,
        the_server_resumes_at_another_address,
        the_client_resumes_at_another_address,
        both_suspend_and_the_server_moves,
        both_suspend_and_the_client_moves,
    ]
}

fn a_send_that_waits_for_the_resume_needs_no_receive_until_then() {
    pair_with(
        |vi| vi.flow_control(false),
        |peer, nic, mut vi| {
            suspend(PATIENCE, PATIENCE).unwrap();
            peer.meet();
            // Longer than a message waits for a receive.
            std::thread::sleep(MOMENT * 10);
            vi.post_recv(nic.buffer(8).unwrap()).unwrap();
            resume().unwrap();
            assert_eq!(vi.wait_recv(PATIENCE).unwrap().data(), b"patient");
            send(nic, &mut vi, b"done");
        },
        |peer, nic, vi| {
            vi.post_recv(nic.buffer(8).unwrap()).unwrap();
            peer.meet();
            vi.post_send(nic.buffer_from(b"patient").unwrap()).unwrap();
            assert_eq!(vi.wait_recv(PATIENCE).unwrap().data(), b"done");
        },
    );
}

fn starved_vis_keep_their_messages() {
    const VIS: u64 = 40;
    let message = |index: u64| pattern(index, 1 + index as usize * 5000);
    two(
        |peer| {
            let (start, nic) = (Holdings::now(), nic());
            let (srq, cq, listener) = (nic.srq().unwrap(), nic.cq().unwrap(), listen(peer, &nic));
            let builder = nic.vi().srq(&srq).recv_cq(&cq);
            let vis: Vec<_> = (0..VIS).map(|_| accept(&listener, &builder)).collect();
            peer.meet();
            let (mut buffer, mut seen) = (nic.buffer(200_000).unwrap(), Vec::new());
            for round in 0..VIS {
                if round % 10 == 0 {
                    suspend(PATIENCE, PATIENCE).unwrap();
                    start.assert_restored();
                    resume().unwrap();
                }
                srq.post(buffer).unwrap();
                let id = cq.wait(PATIENCE).unwrap().vi;
                let index = vis.iter().position(|vi| vi.id() == id).unwrap();
                buffer = vis[index].poll_recv().unwrap().into_buffer();
                assert!(*buffer == message(index as u64) && !seen.contains(&index));
                seen.push(index);
            }
            peer.meet();
        },
        |peer| {
            let (nic, address) = (nic(), address(peer));
            let vis: Vec<_> = (0..VIS).map(|_| connect(&address, &nic.vi())).collect();
            for (vi, index) in vis.iter().zip(0..) {
                vi.post_send(nic.buffer_from(&message(index)).unwrap()).unwrap();
            }
            peer.meet();
            peer.meet();
        },
    );
}

fn last_words_survive_a_suspension_that_meets_the_disconnect() {
    const ROUNDS: u8 = 30;
    two(
        |peer| {
            let nic = nic();
            let listener = listen(peer, &nic);
            for round in 0..ROUNDS {
                let mut vi = accept(&listener, &nic.vi());
                peer.meet();
                suspend(PATIENCE, None).unwrap();
                resume().unwrap();
                expect(&nic, &mut vi, &[round]);
                let end = vi.recv(nic.buffer(1).unwrap()).unwrap_err();
                assert_eq!(
                    (end.error().fault(), vi.state()),
                    (Some(Fault::Flushed), ViState::Error)
                );
            }
        },
        |peer| {
            let (nic, address) = (nic(), address(peer));
            for round in 0..ROUNDS {
                let mut vi = connect(&address, &nic.vi());
                send(&nic, &mut vi, &[round]);
                peer.meet();
                std::thread::sleep(std::time::Duration::from_micros(u64::from(round) * 10));
            }
        },
    );
}

fn one_end_moves(first_moves: bool, both_suspend: bool) {
    let side = |moves: bool| {
        move |peer: &Peer, nic: &Nic, mut vi: Vi| {
            let (old, suspends) = (nic.host(), moves || both_suspend);
            peer.meet();
            if suspends {
                suspend(PATIENCE, PATIENCE).unwrap();
            }
            peer.meet();
            let (port, _reservation) = vipl_tests::reserve_port();
            if moves {
                set("VIPL_PORT", port.to_string());
            }
            if suspends {
                resume().unwrap();
            }
            assert_eq!(nic.host() != old, moves);
            send(nic, &mut vi, b"found");
            expect(nic, &mut vi, b"found");
            peer.meet();
        }
    };
    pair(side(first_moves), side(!first_moves));
}

fn the_server_resumes_at_another_address() {
    one_end_moves(true, false);
}

fn the_client_resumes_at_another_address() {
    one_end_moves(false, false);
}

fn both_suspend_and_the_server_moves() {
    one_end_moves(true, true);
}

fn both_suspend_and_the_client_moves() {
    one_end_moves(false, true);
}
