//! Event descriptors. The loops are edge-triggered and each message waits for the one before, so a
//! single lost wake-up stops the test.

use std::time::Duration;

use vipl::{Fault, Nic, Reliability, Vi, WorkQueue};
use vipl_tests::safe::*;
use vipl_tests::{EventLoop, PATIENCE, is_readable, two};

suite! {
    [
        work_queues_lose_no_wake_up,
        a_cq_loses_no_wake_up,
        a_listener_loses_no_wake_up,
        it_is_readable_for_what_finished_before_it_was_asked_for,
    ]
}

const ROUNDS: u64 = 600;

/// Sends numbers and awaits their echo, now and then after a pause that lets the other end sleep.
fn ask(nic: &Nic, vis: &mut [Vi]) {
    let mut rng = fastrand::Rng::with_seed(1);
    for round in 0..ROUNDS {
        if rng.u8(..10) == 0 {
            std::thread::sleep(Duration::from_micros(rng.u64(..3000)));
        }
        let vi = &mut vis[rng.usize(..vis.len())];
        send(nic, vi, &round.to_le_bytes());
        expect(nic, vi, &round.to_le_bytes());
    }
}

fn work_queues_lose_no_wake_up() {
    pair_with(
        // A send then finishes by the peer's doing, and not within the post.
        |vi| vi.reliability(Reliability::Reception),
        |peer, nic, vi| {
            let fds = [vi.send_event_fd().unwrap(), vi.recv_event_fd().unwrap()];
            let [sends, receives] = fds.map(EventLoop::new);
            for round in 0..ROUNDS {
                vi.post_recv(nic.buffer(8).unwrap()).unwrap();
                let message = receives.next(|| vi.poll_recv()).remove(0);
                assert_eq!(number(&message), round);
                vi.post_send(message.into_buffer()).unwrap();
                assert_eq!(number(&sends.next(|| vi.poll_send())[0]), round);
            }
            vi.post_recv(nic.buffer(8).unwrap()).unwrap();
            assert_eq!(fds.map(is_readable), [false; 2]);
            peer.kill();
            assert_eq!(receives.next(|| vi.poll_recv())[0].status(), Err(Fault::Flushed));
        },
        |peer, nic, vi| {
            let mut vis = [vi];
            ask(nic, &mut vis);
            peer.hear();
        },
    );
}

fn a_cq_loses_no_wake_up() {
    // More than a CQ keeps active, so that some must be woken from quiet.
    const CLIENTS: usize = 20;
    two(
        |peer| {
            let nic = nic();
            let (cq, listener) = (nic.cq().unwrap(), listen(peer, &nic));
            let events = EventLoop::new(cq.event_fd().unwrap());
            let builder = nic.vi().recv_cq(&cq);
            let mut vis: Vec<_> = (0..CLIENTS).map(|_| accept(&listener, &builder)).collect();
            vis.iter().for_each(|vi| vi.post_recv(nic.buffer(8).unwrap()).unwrap());
            let mut served = 0;
            while served < ROUNDS {
                for entry in events.next(|| cq.poll()) {
                    let vi = vis.iter_mut().find(|vi| vi.id() == entry.vi).unwrap();
                    let message = vi.poll_recv().unwrap();
                    assert_eq!((entry.queue, number(&message)), (WorkQueue::Recv, served));
                    let sent = vi.send(message.into_buffer()).unwrap();
                    vi.post_recv(sent.into_buffer()).unwrap();
                    served += 1;
                }
            }
            assert!(!is_readable(cq.event_fd().unwrap()));
            peer.meet();
        },
        |peer| {
            let (nic, address) = (nic(), address(peer));
            let mut vis: Vec<_> = (0..CLIENTS).map(|_| connect(&address, &nic.vi())).collect();
            ask(&nic, &mut vis);
            peer.meet();
        },
    );
}

fn a_listener_loses_no_wake_up() {
    two(
        |peer| {
            let nic = nic();
            let listener = listen(peer, &nic);
            let events = EventLoop::new(listener.event_fd().unwrap());
            for round in 0..50 {
                let request = events.next(|| listener.poll().unwrap()).remove(0);
                assert_eq!(request.peer().discriminator(), [round]);
                assert!(!is_readable(listener.event_fd().unwrap()));
                let mut vi = nic.vi().create().unwrap();
                request.accept(&vi).unwrap();
                expect(&nic, &mut vi, &[round]);
            }
        },
        |peer| {
            let (nic, address) = (nic(), address(peer));
            for round in 0..50 {
                let mut vi = nic.vi().create().unwrap();
                vi.connect_as([round], &address, PATIENCE).unwrap();
                send(&nic, &mut vi, &[round]);
            }
        },
    );
}

fn it_is_readable_for_what_finished_before_it_was_asked_for() {
    let nic = nic();
    let vi = nic.vi().create().unwrap();
    (0..2).for_each(|_| vi.post_send(nic.buffer(1).unwrap()).unwrap());
    let fd = vi.send_event_fd().unwrap();
    for _ in 0..2 {
        assert!(is_readable(fd) && vi.poll_send().is_some());
    }
    assert!(vi.poll_send().is_none() && !is_readable(fd));
}
