//! A disconnect, a drop or a close at each moment of a suspension. The posted sends still go out,
//! and the peer hears of the end. No absence has a limit, so a peer that is not told waits for ever.

use vipl::{
    Access, CloseReason, Descriptor, ErrorKind, Fault, Nic, Reliability, Vi, resume, suspend,
};
use vipl_tests::safe::*;
use vipl_tests::{PATIENCE, Peer, pattern, two};

suite! {
    [
        a_drop_straight_after_a_resume_sends_what_was_posted,
        a_disconnect_while_suspended_is_told_at_the_resume,
        a_close_while_suspended_is_told_at_the_resume,
        a_peer_that_is_suspended_is_told_when_it_returns,
        a_peer_that_is_stopped_at_the_resume_is_told_when_it_runs,
        a_peer_that_never_settled_is_told_when_it_runs,
        an_untold_end_outlasts_another_suspension,
        both_ends_may_leave_while_suspended,
        drops_race_the_suspensions_of_either_end,
    ]
}

/// One fits in a record, and one is longer than a ring.
const LAST_WORDS: [usize; 3] = [8, 1200 << 10, 3000];

fn post_last_words(vi: &Vi) {
    for len in LAST_WORDS {
        vi.post_send(pattern(len as u64, len)).unwrap();
    }
}

fn expect_last_words(nic: &Nic, vi: &mut Vi) {
    for len in LAST_WORDS {
        expect(nic, vi, &pattern(len as u64, len));
    }
    assert_eq!(vi.wait_closed(PATIENCE).unwrap(), CloseReason::PeerDisconnected);
}

/// The first process ends the connection in `leave`, and keeps its NIC until the second has heard.
fn told(leave: impl FnOnce(&Peer, Vi), meanwhile: impl FnOnce(&Peer)) {
    pair(
        |peer, _, vi| {
            peer.meet();
            leave(peer, vi);
            peer.meet();
        },
        |peer, nic, mut vi| {
            peer.meet();
            meanwhile(peer);
            expect_last_words(nic, &mut vi);
            peer.meet();
        },
    );
}

fn a_drop_straight_after_a_resume_sends_what_was_posted() {
    let leave = |_: &Peer, vi: Vi| {
        suspend(PATIENCE, None).unwrap();
        post_last_words(&vi);
        resume().unwrap();
    };
    told(leave, |_| {});
}

fn a_disconnect_while_suspended_is_told_at_the_resume() {
    pair_with(
        |vi| vi.access(Access::READ_WRITE).reliability(Reliability::Reception),
        |peer, _, vi| {
            let remote = offered(peer);
            suspend(PATIENCE, None).unwrap();
            vi.post_send(Descriptor::rdma_write(pattern(1, 100).into(), remote)).unwrap();
            vi.post_send(vec![7]).unwrap();
            vi.post_send(Descriptor::fetch_add(remote, 1)).unwrap();
            vi.post_send(vec![8]).unwrap();
            vi.disconnect().unwrap();
            // Nobody is left to take the answer to an atomic, so the queue stops there.
            let faults = [(); 4].map(|()| vi.poll_send().unwrap().status().unwrap_err());
            assert_eq!(
                faults,
                [Fault::Transport, Fault::Transport, Fault::Flushed, Fault::Flushed]
            );
            resume().unwrap();
            peer.meet();
        },
        |peer, nic, vi| {
            let region = nic.region(100, Access::READ_WRITE).unwrap();
            for _ in 0..2 {
                vi.post_recv(vec![0]).unwrap();
            }
            offer(peer, &region);
            assert_eq!(vi.wait_recv(PATIENCE).unwrap().data(), [7]);
            assert_eq!(vi.wait_recv(PATIENCE).unwrap().status(), Err(Fault::Flushed));
            assert_eq!(vi.close_reason(), Some(CloseReason::PeerDisconnected));
            assert_eq!(contents(&region), pattern(1, 100));
            peer.meet();
        },
    );
}

fn a_close_while_suspended_is_told_at_the_resume() {
    two(
        |peer| {
            let (start, nic) = (Holdings::now(), nic());
            let vi = accept(&listen(peer, &nic), &nic.vi());
            suspend(PATIENCE, None).unwrap();
            post_last_words(&vi);
            drop((vi, nic));
            resume().unwrap();
            start.assert_restored();
        },
        |peer| {
            let nic = nic();
            expect_last_words(&nic, &mut connect(&address(peer), &nic.vi()));
        },
    );
}

fn stay_away(peer: &Peer) {
    suspend(PATIENCE, None).unwrap();
    peer.meet();
    peer.meet();
    resume().unwrap();
}

fn a_peer_that_is_suspended_is_told_when_it_returns() {
    let leave = |peer: &Peer, vi: Vi| {
        peer.meet();
        post_last_words(&vi);
        drop(vi);
        peer.meet();
    };
    told(leave, stay_away);
}

fn a_peer_that_is_stopped_at_the_resume_is_told_when_it_runs() {
    let leave = |peer: &Peer, vi: Vi| {
        suspend(PATIENCE, None).unwrap();
        peer.stop();
        resume().unwrap();
        post_last_words(&vi);
        drop(vi);
        peer.resume();
    };
    told(leave, |_| {});
}

fn a_peer_that_never_settled_is_told_when_it_runs() {
    let leave = |peer: &Peer, vi: Vi| {
        peer.stop();
        fails(suspend(MOMENT, None), ErrorKind::Timeout, "did not settle");
        post_last_words(&vi);
        drop(vi);
        peer.resume();
    };
    told(leave, |_| {});
}

fn an_untold_end_outlasts_another_suspension() {
    let leave = |peer: &Peer, vi: Vi| {
        peer.meet();
        post_last_words(&vi);
        drop(vi);
        suspend(PATIENCE, None).unwrap();
        peer.meet();
        resume().unwrap();
    };
    told(leave, stay_away);
}

fn both_ends_may_leave_while_suspended() {
    let side = |peer: &Peer, join: &dyn Fn(&Nic) -> Vi| {
        let (start, nic) = (Holdings::now(), nic());
        let vi = join(&nic);
        suspend(PATIENCE, None).unwrap();
        peer.meet();
        vi.post_send(vec![1]).unwrap();
        drop((vi, nic));
        resume().unwrap();
        start.assert_restored();
    };
    two(
        |peer| side(peer, &|nic| accept(&listen(peer, nic), &nic.vi())),
        |peer| side(peer, &|nic| connect(&address(peer), &nic.vi())),
    );
}

fn drops_race_the_suspensions_of_either_end() {
    const ROUNDS: u64 = 60;
    let take_a_break = || {
        suspend(PATIENCE, None).unwrap();
        resume().unwrap();
    };
    two(
        |peer| {
            let nic = nic();
            let listener = listen(peer, &nic);
            for round in 0..ROUNDS {
                let mut vi = accept(&listener, &nic.vi());
                peer.meet();
                if round % 3 != 0 {
                    take_a_break();
                }
                expect(&nic, &mut vi, &round.to_le_bytes());
                assert_eq!(vi.wait_closed(PATIENCE).unwrap(), CloseReason::PeerDisconnected);
                peer.meet();
            }
        },
        |peer| {
            let (nic, address) = (nic(), address(peer));
            for round in 0..ROUNDS {
                let vi = connect(&address, &nic.vi());
                peer.meet();
                let leaver = std::thread::spawn(move || {
                    std::thread::sleep(std::time::Duration::from_micros(round * 20));
                    vi.post_send(round.to_le_bytes().to_vec()).unwrap();
                });
                // A drop that is already blocked stands in the way of a suspension.
                if round % 3 != 1 {
                    match suspend(PATIENCE, None) {
                        Ok(()) => resume().unwrap(),
                        refused => fails(refused, ErrorKind::Resource, "blocked"),
                    }
                }
                leaver.join().unwrap();
                peer.meet();
            }
        },
    );
}
