//! The counts of a connection and of a NIC.

use vipl::{
    Access, CloseReason, Descriptor, Fault, Nic, RdmaStats, Region, RemoteAddress, Stats,
    Transport, Vi, resume, suspend,
};
use vipl_tests::safe::*;
use vipl_tests::{PATIENCE, Peer, two};

use crate::rdma::open;

suite! {
    [
        both_ends_count_each_kind_in_an_ordinary_region,
        both_ends_count_each_kind_in_a_shared_region,
        served_rdma_is_counted_once_across_a_suspension_and_a_death,
        work_in_flight_counts_until_it_finishes,
        what_fails_counts_only_as_an_error,
        a_nic_keeps_the_counts_of_dropped_vis_and_why_each_connection_ended,
        registered_bytes_follow_the_regions,
    ]
}

fn rdma(stats: RdmaStats) -> [u64; 5] {
    [stats.writes, stats.bytes_written, stats.reads, stats.bytes_read, stats.atomics]
}

fn messages(stats: &Stats) -> [u64; 4] {
    [stats.sent, stats.bytes_sent, stats.received, stats.bytes_received]
}

/// What `issue_rdma` does.
const ISSUED: [u64; 5] = [10, 1000, 20, 4000, 5];

/// On one host, the first goes through the pipe, and most others do not.
fn issue_rdma(nic: &Nic, vi: &mut Vi, remote: RemoteAddress) {
    for _ in 0..20 {
        vi.send(Descriptor::rdma_read(nic.buffer_from(&[0; 200]).unwrap(), remote)).unwrap();
    }
    for _ in 0..10 {
        vi.send(Descriptor::rdma_write(nic.buffer_from(&[1; 100]).unwrap(), remote)).unwrap();
    }
    for _ in 0..5 {
        vi.send(Descriptor::fetch_add(remote, 1)).unwrap();
    }
}

#[track_caller]
fn assert_served(stats: &Stats, on_a_device: bool, expected: [u64; 5]) {
    assert_eq!(stats.served_is_partial, on_a_device);
    let served = rdma(stats.served);
    if on_a_device {
        assert!(served.iter().zip(expected).all(|(&seen, all)| seen <= all), "{served:?}");
    } else {
        assert_eq!(served, expected);
    }
}

fn is_on_a_device(vi: &Vi) -> bool {
    !matches!(vi.transport(), Some(Transport::Shm | Transport::Tcp))
}

fn both_ends_count_each_kind(region_on: fn(&Nic) -> Region) {
    const WITH_IMMEDIATE: [u64; 5] = [11, 1030, 20, 4000, 5];
    pair_with(
        open,
        |peer, nic, mut vi| {
            let region = region_on(nic);
            offer(peer, &region);
            assert_eq!(vi.recv(nic.buffer(1).unwrap()).unwrap().immediate(), Some(7));
            expect(nic, &mut vi, b"done");
            send(nic, &mut vi, b"yes");
            let stats = vi.stats();
            assert_eq!((messages(&stats), rdma(stats.issued)), ([1, 3, 2, 4], [0; 5]));
            assert_served(&stats, is_on_a_device(&vi), WITH_IMMEDIATE);
            assert_eq!(nic.stats(), stats);
            assert_eq!(vi.peer_pid(), Some(peer.hear() as u32));
            peer.tell(std::process::id().into());
            peer.meet();
        },
        |peer, nic, mut vi| {
            let remote = offered(peer);
            issue_rdma(nic, &mut vi, remote);
            let bytes = nic.buffer_from(&[2; 30]).unwrap();
            vi.send(Descriptor::rdma_write(bytes, remote).immediate(7)).unwrap();
            send(nic, &mut vi, b"done");
            expect(nic, &mut vi, b"yes");
            let stats = vi.stats();
            assert_eq!((messages(&stats), rdma(stats.issued)), ([1, 4, 1, 3], WITH_IMMEDIATE));
            assert_eq!((rdma(stats.served), stats.errors, stats.connected), ([0; 5], 0, 1));
            peer.tell(std::process::id().into());
            assert_eq!(vi.peer_pid(), Some(peer.hear() as u32));
            peer.meet();
        },
    );
}

fn both_ends_count_each_kind_in_an_ordinary_region() {
    both_ends_count_each_kind(|nic| nic.region(4096, Access::READ_WRITE).unwrap());
}

fn both_ends_count_each_kind_in_a_shared_region() {
    both_ends_count_each_kind(|nic| nic.shared_region(4096, Access::READ_WRITE).unwrap());
}

fn served_rdma_is_counted_once_across_a_suspension_and_a_death() {
    pair_with(
        open,
        |peer, nic, vi| {
            let region = nic.region(4096, Access::READ_WRITE).unwrap();
            let on_a_device = is_on_a_device(&vi);
            offer(peer, &region);
            peer.meet();
            suspend(PATIENCE, None).unwrap();
            assert_served(&vi.stats(), on_a_device, ISSUED);
            resume().unwrap();
            peer.meet();
            peer.meet();
            peer.kill();
            assert_eq!(vi.wait_closed(PATIENCE).unwrap(), CloseReason::PeerDied);
            assert_served(&vi.stats(), on_a_device, ISSUED.map(|count| 2 * count));
            vi.disconnect().unwrap();
            vi.destroy().unwrap();
            assert_served(&nic.stats(), on_a_device, ISSUED.map(|count| 2 * count));
        },
        |peer, nic, mut vi| {
            let remote = offered(peer);
            issue_rdma(nic, &mut vi, remote);
            peer.meet();
            peer.meet();
            issue_rdma(nic, &mut vi, remote);
            peer.meet();
            peer.hear();
        },
    );
}

fn work_in_flight_counts_until_it_finishes() {
    pair_with(
        |builder| builder.reliability(vipl::Reliability::Reception),
        |peer, nic, vi| {
            for _ in 0..3 {
                vi.post_send(nic.buffer_from(b"held").unwrap()).unwrap();
            }
            vi.post_recv(nic.buffer(8).unwrap()).unwrap();
            let srq = nic.srq().unwrap();
            srq.post(nic.buffer(8).unwrap()).unwrap();
            let stats = vi.stats();
            assert_eq!((stats.sends_in_flight, stats.receives_posted, stats.sent), (3, 1, 0));
            assert_eq!(nic.stats().receives_posted, 2);
            peer.meet();
            eventually("the sends", || vi.stats().sends_in_flight == 0);
            assert_eq!(messages(&vi.stats()), [3, 12, 0, 0]);
            peer.meet();
        },
        |peer, nic, mut vi| {
            peer.meet();
            for _ in 0..3 {
                expect(nic, &mut vi, b"held");
            }
            peer.meet();
        },
    );
}

fn what_fails_counts_only_as_an_error() {
    pair_with(
        open,
        |peer, nic, vi| {
            let region = nic.region(8, Access::WRITE).unwrap();
            offer(peer, &region);
            let reason = vi.wait_closed(PATIENCE).unwrap();
            let stats = vi.stats();
            assert_eq!((rdma(stats.served), stats.errors), ([0; 5], 1));
            assert_eq!((stats.ended, stats.connected), (vec![(reason, 1)], 0));
            peer.meet();
        },
        |peer, nic, vi| {
            let read = Descriptor::rdma_read(nic.buffer_from(&[0; 8]).unwrap(), offered(peer));
            vi.post_send(read).unwrap();
            assert_eq!(vi.wait_send(PATIENCE).unwrap().status(), Err(Fault::RdmaProtection));
            let stats = vi.stats();
            assert_eq!((rdma(stats.issued), stats.sent, stats.errors), ([0; 5], 0, 1));
            peer.meet();
        },
    );
}

fn a_nic_keeps_the_counts_of_dropped_vis_and_why_each_connection_ended() {
    use CloseReason::{Disconnected, PeerDied, PeerDisconnected};
    let client = |peer: &Peer| {
        let (nic, address) = (nic(), address(peer));
        let mut vi = nic.vi().create().unwrap();
        for _ in 0..2 {
            vi.connect(&address, PATIENCE).unwrap();
            send(&nic, &mut vi, b"hello");
            vi.disconnect().unwrap();
        }
        vi.connect(&address, PATIENCE).unwrap();
        assert_eq!(vi.stats().ended, [(Disconnected, 2)]);
        peer.meet();
        peer.hear();
    };
    let server = |peer: &Peer| {
        let nic = nic();
        let listener = listen(peer, &nic);
        for _ in 0..2 {
            let mut vi = accept(&listener, &nic.vi());
            expect(&nic, &mut vi, b"hello");
            vi.wait_closed(PATIENCE).unwrap();
        }
        let vi = accept(&listener, &nic.vi());
        peer.meet();
        assert_eq!(nic.stats().connected, 1);
        peer.kill();
        vi.wait_closed(PATIENCE).unwrap();
        let stats = nic.stats();
        assert_eq!((messages(&stats), stats.connected), ([0, 0, 2, 10], 0));
        assert_eq!(stats.ended, [(PeerDisconnected, 2), (PeerDied, 1)]);
        drop(vi);
        assert_eq!(nic.stats().ended, stats.ended);
    };
    two(server, client);
}

fn registered_bytes_follow_the_regions() {
    let (nic, other) = (nic(), nic());
    let registered = |stats: Stats| (stats.registrations, stats.regions, stats.registered_bytes);
    let region = nic.region(1 << 20, Access::READ).unwrap();
    let vi = nic.vi().create().unwrap();
    assert_eq!(registered(nic.stats()), (1, 1, 1 << 20));
    assert_eq!(registered(vi.stats()), (1, 1, 1 << 20));
    assert_eq!(other.stats(), Stats::default());
    drop(region);
    assert_eq!(registered(nic.stats()), (1, 0, 0));
}
