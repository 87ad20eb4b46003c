//! Shared receive queues.

use std::collections::HashMap;
use std::sync::mpsc::{TryRecvError, channel};

use vipl::{ErrorCode, ErrorKind, Fault, Nic, Srq, ViState, WorkQueue};
use vipl_tests::safe::*;
use vipl_tests::{PATIENCE, Peer, pattern, two};

use crate::ownership::kept;

suite! {
    [
        a_thousand_vis_are_served_from_256_buffers,
        low_water_asks_once_for_a_refill,
        a_dead_vi_flushes_only_what_it_took,
        a_starved_vi_that_goes_holds_up_no_other,
        a_dropped_vi_gives_back_what_it_drew,
        it_refuses_destruction_while_in_use,
        bad_input_changes_nothing,
    ]
}

fn pool(nic: &Nic, count: usize, len: usize) -> Srq {
    let srq = nic.srq().unwrap();
    (0..count).for_each(|_| srq.post(nic.buffer(len).unwrap()).unwrap());
    srq
}

/// Sends each number that it is told, until that is 0.
fn obey(peer: &Peer) {
    let nic = nic();
    let mut vi = connect(&address(peer), &nic.vi());
    while let number @ 1.. = peer.hear() {
        send(&nic, &mut vi, &number.to_le_bytes());
    }
}

fn a_thousand_vis_are_served_from_256_buffers() {
    // The emulated guest, which has the only RDMA device, takes minutes over 1,000 connections.
    let (count, buffers) = if vipl_tests::transport() == "verbs" { (64, 16) } else { (1000, 256) };
    const ROUNDS: u64 = 3;
    allow_many_files();
    two(
        |peer| {
            let nic = nic();
            let (srq, cq, listener) =
                (pool(&nic, buffers, 8), nic.cq().unwrap(), listen(peer, &nic));
            let builder = nic.vi().srq(&srq).recv_cq(&cq);
            // With each VI, the number that it must bring next.
            let vis = (0..count).map(|index| (accept(&listener, &builder), index));
            let mut vis: HashMap<_, _> = vis.map(|entry| (entry.0.id(), entry)).collect();
            eventually("the pool to run dry", || srq.available() == 0);
            for _ in 0..count * ROUNDS {
                let entry = cq.wait(PATIENCE).unwrap();
                let (vi, next) = vis.get_mut(&entry.vi).unwrap();
                let message = vi.poll_recv().unwrap();
                assert_eq!((entry.queue, number(&message)), (WorkQueue::Recv, *next));
                *next += count;
                srq.post(message.into_buffer()).unwrap();
            }
            assert!(vis.values().all(|(_, next)| next / count == ROUNDS));
            assert_eq!((srq.available(), cq.poll()), (buffers, None));
            peer.meet();
        },
        |peer| {
            let (nic, address) = (nic(), address(peer));
            let vis: Vec<_> = (0..count).map(|_| connect(&address, &nic.vi())).collect();
            for (number, vi) in (0..count * ROUNDS).zip(vis.iter().cycle()) {
                vi.post_send(nic.buffer_from(&number.to_le_bytes()).unwrap()).unwrap();
            }
            peer.meet();
        },
    );
}

fn low_water_asks_once_for_a_refill() {
    two(
        |peer| {
            let nic = nic();
            let (srq, (sender, calls)) = (pool(&nic, 5, 8), channel());
            let vi = accept(&listen(peer, &nic), &nic.vi().srq(&srq));
            let own = srq.clone();
            srq.notify_below(3, move || sender.send(own.available()).unwrap()).unwrap();
            for count in 1..=3 {
                std::thread::sleep(MOMENT);
                assert_eq!(calls.try_recv(), Err(TryRecvError::Empty));
                peer.tell(count);
                assert_eq!(number(&vi.wait_recv(PATIENCE).unwrap()), count);
            }
            assert_eq!(calls.iter().collect::<Vec<_>>(), [2]);

            // The level has been passed already, and the refill frees messages that were waiting.
            (4..=10).for_each(|count| peer.tell(count));
            eventually("the pool to run dry", || srq.available() == 0);
            let (own, buffers) = (srq.clone(), [(); 5].map(|()| nic.buffer(8).unwrap()));
            let refill = move || buffers.into_iter().for_each(|buffer| own.post(buffer).unwrap());
            srq.notify_below(1, refill).unwrap();
            (4..=10).for_each(|count| assert_eq!(number(&vi.wait_recv(PATIENCE).unwrap()), count));
            peer.tell(0);
        },
        obey,
    );
}

fn a_dead_vi_flushes_only_what_it_took() {
    const LEN: usize = 16 << 20;
    two(
        |peer| {
            let (nic, address) = (nic(), address(peer));
            let vis = [(); 2].map(|()| connect(&address, &nic.vi()));
            peer.meet();
            // The message begins, but is too long to end while its receiver is stopped.
            peer.stop();
            vis[0].post_send(nic.buffer(LEN).unwrap()).unwrap();
            drop(vis);
            peer.resume();
        },
        |peer| {
            let nic = nic();
            let (srq, events, listener) = (pool(&nic, 3, LEN), errors(&nic), listen(peer, &nic));
            let [busy, quiet] = [(); 2].map(|()| accept(&listener, &nic.vi().srq(&srq)));
            peer.meet();
            let mut lost = [(); 2].map(|()| events.recv_timeout(PATIENCE).unwrap());
            lost.sort_by_key(|event| event.vi != busy.id());
            let expected = [&busy, &quiet].map(|vi| (vi.id(), ErrorCode::ConnectionLost));
            assert_eq!(lost.map(|event| (event.vi, event.code)), expected);
            let cut = busy.poll_recv().unwrap();
            assert!(matches!(cut.status(), Err(Fault::Partial | Fault::Flushed)), "{cut:?}");
            assert_eq!(cut.into_buffer().capacity(), LEN);
            assert!(busy.poll_recv().is_none() && quiet.poll_recv().is_none());
            fails(quiet.wait_recv(None), ErrorKind::Descriptor, "nothing");
            drop((busy, quiet));
            assert_eq!(srq.available(), 2);
        },
    );
}

fn a_starved_vi_that_goes_holds_up_no_other() {
    two(
        |peer| {
            let nic = nic();
            let (srq, listener) = (nic.srq().unwrap(), listen(peer, &nic));
            let [first, second] = [(); 2].map(|()| accept(&listener, &nic.vi().srq(&srq)));
            peer.meet();
            for vi in [&first, &second] {
                fails(vi.wait_recv(MOMENT), ErrorKind::Timeout, "");
            }
            drop(first);
            srq.post(nic.buffer(100).unwrap()).unwrap();
            let message = futures_lite::future::block_on(second.wait_recv_async()).unwrap();
            assert_eq!(message.data(), pattern(1, 100));
            peer.meet();
            // No flush ends this wait, so the loss itself must.
            fails(second.wait_recv(PATIENCE), ErrorKind::Descriptor, "nothing");
            assert_eq!(second.state(), ViState::Error);
        },
        |peer| {
            let (nic, address) = (nic(), address(peer));
            let mut vis = [(); 2].map(|()| connect(&address, &nic.vi()));
            vis.iter_mut().zip(0..).for_each(|(vi, seed)| send(&nic, vi, &pattern(seed, 100)));
            peer.meet();
            peer.meet();
        },
    );
}

fn a_dropped_vi_gives_back_what_it_drew() {
    const CLIENTS: u64 = 5;
    two(
        |peer| {
            let nic = nic();
            let (srq, listener) = (pool(&nic, 2, 8), listen(peer, &nic));
            for _ in 0..CLIENTS {
                let vi = accept(&listener, &nic.vi().srq(&srq));
                eventually("the pool to run dry", || srq.available() == 0);
                drop(vi);
                assert_eq!(srq.available(), 2);
            }
            let vi = accept(&listener, &nic.vi().srq(&srq));
            assert_eq!(number(&vi.wait_recv(PATIENCE).unwrap()), u64::MAX);
        },
        |peer| {
            let (nic, address) = (nic(), address(peer));
            for _ in 0..CLIENTS {
                let mut vi = connect(&address, &nic.vi());
                (0..2).for_each(|_| send(&nic, &mut vi, b"."));
            }
            send(&nic, &mut connect(&address, &nic.vi()), &u64::MAX.to_le_bytes());
        },
    );
}

fn it_refuses_destruction_while_in_use() {
    two(
        |peer| {
            let nic = nic();
            let srq = pool(&nic, 2, 8);
            let vi = accept(&listen(peer, &nic), &nic.vi().srq(&srq));
            let srq = kept(srq.destroy(), ErrorKind::Resource, "shared receive queue");
            peer.tell(7);
            assert_eq!(number(&vi.wait_recv(PATIENCE).unwrap()), 7);
            drop(vi);
            let srq = kept(srq.destroy(), ErrorKind::InvalidState, "still holds 1");
            assert_eq!(srq.reclaim().unwrap().into_buffer().capacity(), 8);
            assert!(srq.reclaim().is_none());
            srq.destroy().unwrap();
            peer.tell(0);
        },
        obey,
    );
}

fn bad_input_changes_nothing() {
    let nic = nic();
    let (srq, tag) = (pool(&nic, 1, 8), nic.ptag().unwrap());
    fails(nic.vi().ptag(&tag).srq(&srq).create(), ErrorKind::InvalidPtag, "tag");
    fails(vipl_tests::safe::nic().vi().srq(&srq).create(), ErrorKind::InvalidParameter, "");
    fails(srq.notify_below(0, || panic!("refused")), ErrorKind::InvalidParameter, "level 0");
    let vi = nic.vi().srq(&srq).create().unwrap();
    let (work, error) = vi.post_recv(nic.buffer(3).unwrap()).unwrap_err().into_parts();
    assert_eq!((error.kind(), work.into_buffer().len()), (ErrorKind::InvalidState, 3));
    assert_eq!(srq.available(), 1);
    vi.destroy().unwrap();
    tag.destroy().unwrap();
}
