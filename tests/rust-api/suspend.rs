//! Connections across a suspension.

use std::time::{Duration, Instant};

use vipl::{
    Access, Descriptor, ErrorCode, ErrorKind, Fault, Nic, Reliability, Transport, Vi, ViState,
    resume, suspend,
};
use vipl_tests::safe::*;
use vipl_tests::{PATIENCE, Peer, pattern, set, two};

use crate::rdma::open;
use crate::traffic::Traffic;

suite! {
    "shm" => [
        a_resume_moves_from_shm_to_tcp_and_back,
    ];
    "tcp" => [
        a_resume_with_another_key_is_not_admitted,
    ];
    [
        the_server_suspends_100_times,
        the_client_suspends_100_times,
        both_suspend_100_times,
        unreliable_vis_lose_nothing_either,
        both_suspend_and_resume_in_every_order,
        peers_stay_connected_and_their_work_waits,
        listeners_queues_and_handlers_carry_on,
        a_connection_within_the_process_comes_back,
        a_peer_that_cannot_settle_fails_it_and_traffic_carries_on,
        a_peer_that_dies_suspended_is_lost_after_its_time,
        a_peer_that_returns_too_late_is_lost_to_both,
        a_resume_in_another_job_finds_its_peer,
        a_resume_that_fails_can_be_tried_again,
        everything_can_be_dropped_while_suspended,
    ]
}

const ABSENCE: Duration = Duration::from_millis(700);

/// Each side suspends the given number of times, at moments of its own, amid traffic.
fn suspensions(reliability: Reliability, first: u32, second: u32) {
    const TOTAL: u32 = 1000;
    let side = |peer: &Peer, times: u32, join: &dyn Fn(&Nic) -> Vi| {
        let (start, nic) = (Holdings::now(), nic());
        let (vi, events) = (join(&nic), errors(&nic));
        let mut traffic = Traffic::new(&nic, &vi, TOTAL);
        for time in 0..times {
            traffic.advance_to(time * TOTAL / times);
            suspend(PATIENCE, PATIENCE).unwrap();
            start.assert_restored();
            assert_eq!(vi.state(), ViState::Connected);
            resume().unwrap();
        }
        (1..10).for_each(|tenth| traffic.advance_to(tenth * TOTAL / 10));
        traffic.advance_to(TOTAL);
        assert_eq!(events.try_recv().ok(), None);
        traffic.finish(peer);
    };
    let builder = |nic: &Nic| nic.vi().reliability(reliability);
    two(
        |peer| side(peer, first, &|nic| accept(&listen(peer, nic), &builder(nic))),
        |peer| side(peer, second, &|nic| connect(&address(peer), &builder(nic))),
    );
}

fn the_server_suspends_100_times() {
    suspensions(Reliability::Delivery, 100, 0);
}

fn the_client_suspends_100_times() {
    suspensions(Reliability::Reception, 0, 100);
}

fn both_suspend_100_times() {
    suspensions(Reliability::Delivery, 100, 100);
}

fn unreliable_vis_lose_nothing_either() {
    suspensions(Reliability::Unreliable, 20, 13);
}

fn both_suspend_and_resume_in_every_order() {
    let side = |own: u32| {
        move |peer: &Peer, nic: &Nic, vi: Vi| {
            let mut traffic = Traffic::new(nic, &vi, 200);
            // A turn of 2 is both at once.
            let in_turn = |first: u32, step: &dyn Fn()| {
                peer.meet();
                if first != 1 - own {
                    step();
                }
                peer.meet();
                if first == 1 - own {
                    step();
                }
            };
            for order in 0..9 {
                in_turn(order / 3, &|| suspend(PATIENCE, PATIENCE).unwrap());
                in_turn(order % 3, &|| resume().unwrap());
                traffic.exchange(peer, order * 20 + 20);
            }
            traffic.finish(peer);
        }
    };
    pair(side(0), side(1));
}

fn peers_stay_connected_and_their_work_waits() {
    pair_with(
        open,
        |peer, nic, vi| {
            let region = nic.region(100, Access::READ_WRITE).unwrap();
            offer(peer, &region);
            vi.post_recv(nic.buffer(8).unwrap()).unwrap();
            suspend(PATIENCE, None).unwrap();
            peer.meet();
            vi.post_send(nic.buffer_from(b"posted asleep").unwrap()).unwrap();
            peer.meet();
            assert!(vi.poll_recv().is_none() && vi.poll_send().is_none());
            assert_eq!(contents(&region), [0; 100]);
            resume().unwrap();
            assert_eq!(vi.wait_recv(PATIENCE).unwrap().data(), b"waited");
            assert_eq!(contents(&region), pattern(1, 100));
            peer.meet();
        },
        |peer, nic, mut vi| {
            let remote = offered(peer);
            peer.meet();
            let bytes = nic.buffer_from(&pattern(1, 100)).unwrap();
            vi.post_send(Descriptor::rdma_write(bytes, remote)).unwrap();
            vi.post_send(nic.buffer_from(b"waited").unwrap()).unwrap();
            vi.post_send(Descriptor::rdma_read(nic.buffer(100).unwrap(), remote)).unwrap();
            fails(vi.wait_send(MOMENT * 10), ErrorKind::Timeout, "");
            assert_eq!(vi.state(), ViState::Connected);
            peer.meet();
            let [_, _, read] = [(); 3].map(|()| vi.wait_send(PATIENCE).unwrap().check().unwrap());
            assert_eq!(read.data(), pattern(1, 100));
            expect(nic, &mut vi, b"posted asleep");
            peer.meet();
        },
    );
}

fn listeners_queues_and_handlers_carry_on() {
    two(
        |peer| {
            let (start, nic) = (Holdings::now(), nic());
            let (cq, srq, listener) = (nic.cq().unwrap(), nic.srq().unwrap(), listen(peer, &nic));
            let (builder, events) = (nic.vi().srq(&srq).recv_cq(&cq), errors(&nic));
            (0..2).for_each(|_| srq.post(nic.buffer(8).unwrap()).unwrap());
            let old = accept(&listener, &builder);
            peer.meet();
            suspend(PATIENCE, PATIENCE).unwrap();
            start.assert_restored();
            resume().unwrap();
            peer.meet();
            let new = accept(&listener, &builder);
            for (vi, count) in [(&old, 1), (&new, 2)] {
                peer.tell(count);
                assert_eq!(cq.wait(PATIENCE).unwrap().vi, vi.id());
                assert_eq!(number(&vi.poll_recv().unwrap()), count);
            }
            assert_eq!(events.recv_timeout(PATIENCE).unwrap().code, ErrorCode::ConnectionLost);
        },
        |peer| {
            let (nic, address) = (nic(), address(peer));
            let old = connect(&address, &nic.vi());
            peer.meet();
            peer.meet();
            let mut vis = [old, connect(&address, &nic.vi())];
            vis.iter_mut().for_each(|vi| send(&nic, vi, &peer.hear().to_le_bytes()));
        },
    );
}

fn a_connection_within_the_process_comes_back() {
    let (start, nic, other) = (Holdings::now(), nic(), nic());
    let listener = nic.listen("self").unwrap();
    let (builder, address) = (other.vi(), vipl::Address::new(nic.host(), "self").unwrap());
    let client = std::thread::spawn(move || connect(&address, &builder));
    let (mut server, mut client) = (accept(&listener, &nic.vi()), client.join().unwrap());
    for round in 0..5 {
        client.post_send(other.buffer_from(&[round]).unwrap()).unwrap();
        suspend(PATIENCE, PATIENCE).unwrap();
        start.assert_restored();
        resume().unwrap();
        expect(&nic, &mut server, &[round]);
        send(&nic, &mut server, b"back");
        expect(&other, &mut client, b"back");
    }
}

fn a_peer_that_cannot_settle_fails_it_and_traffic_carries_on() {
    pair(
        |peer, nic, vi| {
            let mut traffic = Traffic::new(nic, &vi, 300);
            traffic.advance_to(50);
            peer.stop();
            fails(suspend(MOMENT * 5, PATIENCE), ErrorKind::Timeout, "did not settle");
            fails(resume(), ErrorKind::InvalidState, "not suspended");
            peer.resume();
            traffic.advance_to(200);
            suspend(PATIENCE, PATIENCE).unwrap();
            resume().unwrap();
            traffic.finish(peer);
        },
        |peer, nic, vi| Traffic::new(nic, &vi, 300).finish(peer),
    );
}

/// Has the peer suspend, calls `meanwhile`, and expects the loss, though not before its time.
fn await_loss(peer: &Peer, nic: &Nic, vi: &Vi, meanwhile: impl FnOnce()) {
    let (events, before) = (errors(nic), Instant::now());
    vi.post_recv(nic.buffer(8).unwrap()).unwrap();
    peer.meet();
    peer.meet();
    vi.post_send(nic.buffer(8).unwrap()).unwrap();
    meanwhile();
    assert_eq!(events.recv_timeout(PATIENCE).unwrap().code, ErrorCode::ConnectionLost);
    assert!(before.elapsed() >= ABSENCE);
    assert_eq!(vi.state(), ViState::Error);
    assert_eq!(vi.poll_recv().unwrap().status(), Err(Fault::Flushed));
    assert_eq!(vi.poll_send().unwrap().status(), Err(Fault::Flushed));
}

fn leave(peer: &Peer) {
    peer.meet();
    suspend(PATIENCE, ABSENCE).unwrap();
    peer.meet();
}

fn a_peer_that_dies_suspended_is_lost_after_its_time() {
    pair(
        |peer, nic, vi| await_loss(peer, nic, &vi, || peer.kill()),
        |peer, _, _vi| {
            leave(peer);
            peer.hear();
        },
    );
}

fn a_peer_that_returns_too_late_is_lost_to_both() {
    pair(
        |peer, nic, vi| {
            await_loss(peer, nic, &vi, || ());
            peer.meet();
            peer.meet();
        },
        |peer, _, vi| {
            leave(peer);
            peer.meet();
            resume().unwrap();
            await_state(&vi, ViState::Error);
            peer.meet();
        },
    );
}

fn a_resume_with_another_key_is_not_admitted() {
    pair(
        |peer, nic, vi| {
            await_loss(peer, nic, &vi, || ());
            peer.meet();
        },
        |peer, nic, mut vi| {
            leave(peer);
            set("XDG_CONFIG_HOME", std::env::home_dir().unwrap().join("elsewhere"));
            resume().unwrap();
            vi.send(nic.buffer(8).unwrap()).unwrap_err();
            peer.meet();
        },
    );
}

/// A scheduler gives a restarted job a new number.
fn a_resume_in_another_job_finds_its_peer() {
    pair(
        |_, nic, mut vi| {
            suspend(PATIENCE, PATIENCE).unwrap();
            set("VIPL_JOB", format!("other-{}", std::process::id()));
            resume().unwrap();
            send(nic, &mut vi, b"back");
        },
        |_, nic, mut vi| expect(nic, &mut vi, b"back"),
    );
}

fn a_resume_moves_from_shm_to_tcp_and_back() {
    set("VIPL_TRANSPORTS", "shm,tcp");
    let side = |moves: bool| {
        move |peer: &Peer, nic: &Nic, vi: Vi| {
            let mut traffic = Traffic::new(nic, &vi, 300);
            for (count, now, next) in
                [(100, Transport::Shm, "tcp"), (200, Transport::Tcp, "shm,tcp")]
            {
                traffic.exchange(peer, count);
                assert_eq!(vi.transport(), Some(now));
                peer.meet();
                if moves {
                    suspend(PATIENCE, PATIENCE).unwrap();
                    set("VIPL_TRANSPORTS", next);
                    resume().unwrap();
                }
                peer.meet();
            }
            traffic.advance_to(300);
            assert_eq!(vi.transport(), Some(Transport::Shm));
            traffic.finish(peer);
        }
    };
    // The one that stays has only ever dialled, so it opens its port for this.
    pair(side(true), side(false));
}

fn a_resume_that_fails_can_be_tried_again() {
    pair(
        |_, nic, mut vi| {
            let port = std::env::var("VIPL_PORT").unwrap();
            suspend(PATIENCE, PATIENCE).unwrap();
            set("VIPL_PORT", "many");
            fails(resume(), ErrorKind::InvalidParameter, "VIPL_PORT");
            fails(suspend(PATIENCE, None), ErrorKind::InvalidState, "suspended");
            set("VIPL_PORT", port);
            resume().unwrap();
            send(nic, &mut vi, b"back");
        },
        |_, nic, mut vi| expect(nic, &mut vi, b"back"),
    );
}

fn everything_can_be_dropped_while_suspended() {
    two(
        |peer| {
            let (start, nic) = (Holdings::now(), nic());
            let listener = listen(peer, &nic);
            let vi = accept(&listener, &nic.vi());
            peer.meet();
            suspend(PATIENCE, ABSENCE).unwrap();
            vi.post_send(nic.buffer(8).unwrap()).unwrap();
            drop((vi, listener, nic));
            resume().unwrap();
            start.assert_restored();
            vipl_tests::safe::nic().listen("again").unwrap();
        },
        |peer| {
            let nic = nic();
            let mut vi = connect(&address(peer), &nic.vi());
            peer.meet();
            expect(&nic, &mut vi, &[0; 8]);
            vi.recv(nic.buffer(8).unwrap()).unwrap_err();
        },
    );
}
