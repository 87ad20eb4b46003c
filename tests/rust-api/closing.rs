//! Awaiting the end of a connection, and its reason.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::pin::pin;

use futures_lite::future::{block_on, poll_fn, poll_once};
use vipl::{Access, CloseReason, Descriptor, ErrorKind, Fault};
use vipl_tests::safe::*;
use vipl_tests::{PATIENCE, two};

suite! {
    "shm" => [damaged_rings_are_a_protocol_error];
    [
        each_end_knows_who_disconnected_until_it_connects_again,
        a_killed_peer_has_died,
        unread_messages_do_not_hide_the_end,
        both_ends_learn_which_fault_it_was,
    ]
}

fn each_end_knows_who_disconnected_until_it_connects_again() {
    two(
        |peer| {
            let nic = nic();
            let (listener, vi) = (listen(peer, &nic), nic.vi().create().unwrap());
            fails(vi.wait_closed(None), ErrorKind::InvalidState, "not connected");
            for _ in 0..3 {
                listener.wait(PATIENCE).unwrap().accept(&vi).unwrap();
                assert_eq!(vi.close_reason(), None);
                fails(vi.wait_closed(MOMENT), ErrorKind::Timeout, "end of the connection");
                let mut closed = pin!(vi.wait_closed_async());
                assert!(block_on(poll_once(&mut closed)).is_none());
                peer.meet();
                assert_eq!(block_on(closed).unwrap(), CloseReason::PeerDisconnected);
                vi.disconnect().unwrap();
                assert_eq!(vi.close_reason(), Some(CloseReason::PeerDisconnected));
            }
        },
        |peer| {
            let (vi, address) = (nic().vi().create().unwrap(), address(peer));
            for _ in 0..3 {
                vi.connect(&address, PATIENCE).unwrap();
                std::thread::scope(|scope| {
                    let waiter = scope.spawn(|| vi.wait_closed(PATIENCE).unwrap());
                    peer.meet();
                    vi.disconnect().unwrap();
                    assert_eq!(waiter.join().unwrap(), CloseReason::Disconnected);
                });
            }
        },
    );
}

fn a_killed_peer_has_died() {
    pair(
        |peer, _, vi| {
            let mut closed = pin!(poll_fn(|context| vi.poll_wait_closed(context)));
            assert!(block_on(poll_once(&mut closed)).is_none());
            peer.kill();
            let reason = block_on(closed).unwrap();
            assert!(reason == CloseReason::PeerDied && !reason.is_orderly());
        },
        |peer, _, _vi| peer.meet(),
    );
}

fn unread_messages_do_not_hide_the_end() {
    pair(
        |peer, nic, mut vi| {
            let mut closed = Box::pin(vi.wait_closed_async());
            assert!(block_on(poll_once(&mut closed)).is_none());
            peer.meet();
            assert_eq!(block_on(closed).unwrap(), CloseReason::PeerDisconnected);
            expect(nic, &mut vi, b"last words");
        },
        |peer, nic, mut vi| {
            peer.meet();
            send(nic, &mut vi, b"last words");
        },
    );
}

fn both_ends_learn_which_fault_it_was() {
    // What each side is told of a message that is too long, a forbidden read and a foreign buffer.
    let reasons = [
        (CloseReason::PeerFault(Fault::RemoteDescriptor), CloseReason::Fault(Fault::Length)),
        (CloseReason::PeerFault(Fault::RdmaProtection), CloseReason::Fault(Fault::RdmaProtection)),
        (CloseReason::Fault(Fault::Protection), CloseReason::PeerFault(Fault::Protection)),
    ];
    two(
        |peer| {
            let (nic, address) = (nic(), address(peer));
            let foreign = nic.ptag().unwrap().buffer(1).unwrap();
            let read = Descriptor::rdma_read(vec![0; 8].into(), offered(peer));
            for (work, (reason, _)) in
                [vec![0; 2].into(), read, foreign.into()].into_iter().zip(reasons)
            {
                let vi = connect(&address, &nic.vi());
                vi.post_send(work).unwrap();
                assert_eq!(vi.wait_closed(PATIENCE).unwrap(), reason);
            }
        },
        |peer| {
            let nic = nic();
            let (listener, region) = (listen(peer, &nic), nic.region(8, Access::READ).unwrap());
            offer(peer, &region);
            for (_, reason) in reasons {
                let vi = accept(&listener, &nic.vi());
                vi.post_recv(vec![0; 1]).unwrap();
                assert_eq!(vi.wait_closed(PATIENCE).unwrap(), reason);
            }
        },
    );
}

/// The peer is stopped, so that it does not find the damage first.
fn damaged_rings_are_a_protocol_error() {
    pair(
        |peer, _, vi| {
            peer.meet();
            peer.stop();
            let maps = fs::read_to_string("/proc/self/maps").unwrap();
            let rings = maps.lines().find(|line| line.contains("memfd:vipl-rings")).unwrap();
            let start = u64::from_str_radix(rings.split_once('-').unwrap().0, 16).unwrap();
            let memory = File::options().write(true).open("/proc/self/mem").unwrap();
            memory.write_all_at(&[0xff; 4096], start).unwrap();
            vi.post_send(vec![0; 4 << 20]).unwrap();
            assert_eq!(vi.wait_closed(PATIENCE).unwrap(), CloseReason::ProtocolError);
            peer.kill();
        },
        |peer, _, _vi| (0..2).for_each(|_| peer.meet()),
    );
}
