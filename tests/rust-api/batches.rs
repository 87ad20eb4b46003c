//! Batches of RDMA reads and writes, with their notifications and their refusals.

use futures_lite::future::{block_on, poll_once};
use vipl::limits::MAX_TRANSFER_SIZE;
use vipl::{
    Access, Batch, Buffer, CloseReason, Descriptor, ErrorKind, Fault, Region, Reliability,
    RemoteRegion, ViState,
};
use vipl_tests::safe::*;
use vipl_tests::{PATIENCE, Peer, pattern};

use crate::rdma::{KINDS, open};

suite! {
    "shm" => [
        a_description_has_bounds_and_survives_as_bytes,
        a_batch_needs_a_reliable_vi,
        the_callers_thread_makes_no_long_copy,
    ];
    [
        scattered_ranges_are_read_and_written,
        batches_share_the_registrations_of_the_first,
        a_range_may_be_longer_than_any_message,
        a_notification_follows_every_read_and_write,
        a_swap_as_the_notification_expects_the_same_each_time,
        a_region_serves_and_is_the_local_end_of_many_batches,
        a_bad_range_is_refused_before_any_is_posted,
        a_range_that_the_peer_refuses_holds_back_the_notification,
        a_batch_goes_on_unpolled_and_ends_when_dropped,
        a_dropped_region_is_closed_while_its_batch_goes_on,
        a_dropped_batch_does_not_put_off_the_drop_of_its_vi,
        a_batch_outlasts_a_suspension_of_either_end,
    ]
}

pub const MIB: usize = 1 << 20;

pub fn describe(peer: &Peer, region: &Region) {
    peer.tell_bytes(&region.describe().to_bytes());
}

pub fn described(peer: &Peer) -> RemoteRegion {
    RemoteRegion::from_bytes(&peer.hear_bytes()).unwrap()
}

pub fn read_of(remote: RemoteRegion, buffer: impl Into<Buffer>) -> Batch {
    let mut batch = Batch::new();
    batch.read(remote, buffer);
    batch
}

fn a_description_has_bounds_and_survives_as_bytes() {
    let region = nic().region(100, Access::WRITE).unwrap();
    let whole = region.describe();
    assert_eq!(whole, RemoteRegion::new(region.remote(), 100, Access::WRITE));
    let part = whole.slice(10..).unwrap().slice(..=4).unwrap();
    assert_eq!((part.address(), part.len()), (region.remote().offset(10), 5));
    assert_eq!(RemoteRegion::from_bytes(&part.to_bytes()).unwrap(), part);
    assert!(whole.slice(100..).unwrap().is_empty());
    for (start, end) in [(0, 6), (6, 6), (3, 2), (usize::MAX, usize::MAX)] {
        fails(part.slice(start..end), ErrorKind::InvalidParameter, "region of 5 bytes");
    }
    for bytes in [&[][..], &[0; 12], &[0; 25], &[255; 24]] {
        fails(RemoteRegion::from_bytes(bytes), ErrorKind::InvalidParameter, "not the 24");
    }
}

fn a_batch_needs_a_reliable_vi() {
    let vi = nic().vi().reliability(Reliability::Unreliable).create().unwrap();
    let refused = vi.into_shared().unwrap().send_batch(Batch::new()).wait();
    fails(refused, ErrorKind::InvalidParameter, "reliable VI");
}

fn scattered_ranges_are_read_and_written() {
    const LEN: usize = 3 * MIB;
    // More ranges than a window or a descriptor holds, and some longer than this VI's messages.
    let ranges = || {
        let mut rng = fastrand::Rng::with_seed(7);
        let mut cuts: Vec<usize> = (0..700).map(|_| rng.usize(..MIB)).collect();
        cuts.extend([0, 0, 1, 2 * MIB + 3, LEN]);
        cuts.sort();
        let mut ranges: Vec<_> = cuts.windows(2).map(|pair| pair[0]..pair[1]).collect();
        rng.shuffle(&mut ranges);
        ranges
    };
    pair_with(
        |builder| open(builder).max_transfer_size(300_001),
        |peer, nic, vi| {
            let (sender, _receiver) = vi.split();
            let sender = sender.into_shared().unwrap();
            for _ in KINDS {
                let (remote, expected) = (described(peer), pattern(1, LEN));
                let (mut arena, mut batch) = (nic.buffer(LEN + 1000).unwrap(), Batch::new());
                for range in ranges() {
                    let buffer = arena.split_off(arena.capacity() - range.len() - 1);
                    batch.read(remote.slice(range).unwrap(), buffer);
                }
                let buffers = block_on(sender.send_batch(batch)).unwrap().into_buffers();
                assert_eq!(buffers.len(), ranges().len());
                let mut batch = Batch::new();
                for (mut buffer, range) in buffers.into_iter().zip(ranges()) {
                    assert!(*buffer == expected[range.clone()]);
                    buffer.copy_from_slice(&pattern_part(2, &range));
                    batch.write(buffer, remote.slice(range.start..).unwrap());
                }
                batch.notify(Vec::new());
                sender.send_batch(batch).wait().unwrap();
            }
            peer.meet();
        },
        |peer, nic, mut vi| {
            for make in KINDS {
                let region = make(nic, LEN, Access::READ_WRITE).unwrap();
                region.write(0, &pattern(1, LEN));
                describe(peer, &region);
                vi.recv_up_to(0).unwrap();
                let found = contents(&region);
                assert!(
                    ranges().iter().all(|range| found[range.clone()] == pattern_part(2, range))
                );
            }
            peer.meet();
        },
    );
}

fn pattern_part(seed: u64, range: &std::ops::Range<usize>) -> Vec<u8> {
    pattern(seed + range.start as u64, range.len())
}

fn batches_share_the_registrations_of_the_first() {
    const BLOCK: usize = 20_000;
    pair_with(
        open,
        |peer, nic, vi| {
            let (vi, remote) = (vi.into_shared().unwrap(), described(peer));
            let region = nic.region(BLOCK, Access::NONE).unwrap();
            let (mut arena, before) = (Buffer::from(vec![0; 8 * BLOCK]), nic.stats().registrations);
            for _ in 0..3 {
                let mut batch = Batch::new();
                for index in (0..8).rev() {
                    batch.read(remote, arena.split_off(index * BLOCK));
                }
                batch.read_to_region(remote, &region, 0);
                batch.notify(Vec::new());
                for part in vi.send_batch(batch).wait().unwrap().into_buffers().into_iter().rev() {
                    arena.join(part).unwrap();
                }
                assert_eq!(nic.stats().registrations, before + 1);
            }
            assert!(arena.into_vec() == pattern(1, BLOCK).repeat(8));
            peer.meet();
        },
        |peer, nic, mut vi| {
            let region = nic.region_from(pattern(1, BLOCK), Access::READ).unwrap();
            describe(peer, &region);
            for _ in 0..3 {
                vi.recv_up_to(0).unwrap();
            }
            peer.meet();
        },
    );
}

fn a_range_may_be_longer_than_any_message() {
    const LEN: usize = MAX_TRANSFER_SIZE + MIB + 5;
    pair_with(
        open,
        |peer, _, vi| {
            let (vi, remote) = (vi.into_shared().unwrap(), described(peer));
            let mut batch = Batch::new();
            batch.write(pattern(1, LEN), remote);
            let written = vi.send_batch(batch).wait().unwrap().into_buffers().remove(0);
            let read = vi.send_batch(read_of(remote, vec![0; LEN])).wait().unwrap();
            assert!(read.into_buffers().remove(0).into_vec() == written.into_vec());
            peer.meet();
        },
        |peer, nic, _vi| {
            let region = nic.region(LEN, Access::READ_WRITE).unwrap();
            describe(peer, &region);
            peer.meet();
        },
    );
}

/// At each notification, the target checks what was written and changes what was to be read. It starts
/// with the last words, which a notification that came early would overtake.
fn a_notification_follows_every_read_and_write() {
    const BLOCK: usize = 100_000;
    const BLOCKS: usize = 32;
    const HALF: usize = BLOCK * BLOCKS;
    let last_words = || (0..BLOCKS).rev().map(|block| (block + 1) * BLOCK - 8);
    pair_with(
        open,
        |peer, nic, vi| {
            let (vi, ours) =
                (vi.into_shared().unwrap(), nic.region(2 * HALF, Access::NONE).unwrap());
            for _ in KINDS {
                let (remote, mut batch) = (described(peer), Batch::new());
                for start in (HALF..2 * HALF).step_by(BLOCK) {
                    let range = start..start + BLOCK;
                    batch.write_from_region(&ours, range.clone(), remote.slice(range).unwrap());
                }
                for start in (0..HALF).step_by(BLOCK) {
                    batch.read_to_region(remote.slice(start..start + BLOCK).unwrap(), &ours, start);
                }
                batch.notify(Descriptor::from(b"done".to_vec()).immediate(9));
                for round in 0..5_u64 {
                    last_words().for_each(|at| ours.write(HALF + at, &(!round).to_le_bytes()));
                    batch = vi.send_batch(batch).wait().unwrap();
                    assert!(last_words().all(|at| ours.load(at) == round));
                    peer.meet();
                }
            }
        },
        |peer, nic, mut vi| {
            for make in KINDS {
                let region = make(nic, 2 * HALF, Access::READ_WRITE).unwrap();
                describe(peer, &region);
                for round in 0..5_u64 {
                    let message = vi.recv(vec![0; 4]).unwrap();
                    last_words().for_each(|at| region.write(at, &(round + 1).to_le_bytes()));
                    assert!(last_words().all(|at| region.load(HALF + at) == !round));
                    assert_eq!((message.data(), message.immediate()), (&b"done"[..], Some(9)));
                    peer.meet();
                }
            }
        },
    );
}

fn a_swap_as_the_notification_expects_the_same_each_time() {
    pair_with(
        open,
        |peer, _, vi| {
            let (vi, lock) = (vi.into_shared().unwrap(), described(peer).address());
            let mut batch = Batch::new();
            batch.notify(Descriptor::compare_swap(lock, 0, 1));
            for _ in 0..2 {
                batch = vi.send_batch(batch).wait().unwrap();
            }
            assert_eq!(vi.send(Descriptor::fetch_add(lock, 0)).wait().unwrap().fetched(), Some(7));
            peer.meet();
        },
        |peer, nic, _vi| {
            let region = nic.region(8, Access::READ_WRITE).unwrap();
            region.write(0, &7_u64.to_le_bytes());
            describe(peer, &region);
            peer.meet();
        },
    );
}

/// Each end fills the second half of its region from the first half of the other's, in four threads.
fn a_region_serves_and_is_the_local_end_of_many_batches() {
    const PART: usize = MIB / 2 + 1;
    const HALF: usize = 4 * PART;
    let node = |seed: u64| {
        move |peer: &Peer, nic: &vipl::Nic, vi: vipl::Vi| {
            let vi = &vi.into_shared().unwrap();
            for make in KINDS {
                let region = &make(nic, 2 * HALF, Access::READ).unwrap();
                region.write(0, &pattern(seed, HALF));
                describe(peer, region);
                let remote = described(peer);
                std::thread::scope(|scope| {
                    for start in (0..HALF).step_by(PART) {
                        let (part, mut batch) = (remote.slice(start..start + PART), Batch::new());
                        batch.read_to_region(part.unwrap(), region, HALF + start);
                        scope.spawn(move || vi.send_batch(batch).wait().unwrap());
                    }
                });
                assert!(contents(region)[HALF..] == pattern(3 - seed, HALF));
                peer.meet();
            }
        }
    };
    pair_with(open, node(1), node(2));
}

fn a_bad_range_is_refused_before_any_is_posted() {
    pair_with(
        open,
        |peer, nic, vi| {
            let (vi, readable, writable) =
                (vi.into_shared().unwrap(), described(peer), described(peer));
            let (ours, tag) = (nic.region(64, Access::NONE).unwrap(), nic.ptag().unwrap());
            let foreign = tag.region(100, Access::NONE).unwrap();
            let fixed = || Buffer::from_read_only([0; 100]);
            let fixed_region = nic.region_from(fixed(), Access::NONE).unwrap();
            let refuses = |add: &dyn Fn(&mut Batch), words: &str| {
                let mut batch = Batch::new();
                batch.write(vec![1; 100], writable);
                batch.notify(b"wrong".to_vec());
                add(&mut batch);
                let (batch, error) = vi.send_batch(batch).wait().unwrap_err().into_parts();
                assert!(error.to_string().contains(words), "{error}");
                assert_eq!(*batch.into_buffers()[0], [1; 100]);
            };
            refuses(&|it| it.read(writable, vec![0; 100]), "range 1 of the batch");
            refuses(&|it| it.read(writable, vec![0; 100]), "allows no reads");
            refuses(&|it| it.write(vec![0], readable), "allows no writes");
            refuses(
                &|it| it.write(vec![0; 101], writable),
                "101 bytes do not fit a remote region of 100",
            );
            refuses(&|it| it.read(readable, vec![0; 99]), "100 bytes do not fit a buffer of 99");
            refuses(&|it| it.read_to_region(readable, &ours, 0), "local region of 64 bytes");
            refuses(
                &|it| it.read_to_region(readable, &ours, usize::MAX),
                "local region of 64 bytes",
            );
            refuses(&|it| it.write_from_region(&ours, 65.., writable), "local region of 64 bytes");
            refuses(&|it| it.read(readable, fixed()), "read-only");
            refuses(&|it| it.read_to_region(readable, &fixed_region, 0), "read-only");
            refuses(&|it| it.read(readable, tag.buffer(100).unwrap()), "another protection tag");
            refuses(&|it| it.write_from_region(&foreign, .., writable), "another protection tag");
            refuses(&|it| it.notify(vec![0; MAX_TRANSFER_SIZE + 1]), "limit is 16777216");
            let mut only_a_notification = Batch::new();
            only_a_notification.notify(b"right".to_vec());
            vi.send_batch(only_a_notification).wait().unwrap();
            peer.meet();
        },
        |peer, nic, mut vi| {
            let regions =
                [Access::READ, Access::WRITE].map(|access| nic.region(100, access).unwrap());
            regions.iter().for_each(|region| describe(peer, region));
            expect(nic, &mut vi, b"right");
            assert_eq!(contents(&regions[1]), [0; 100]);
            peer.meet();
        },
    );
}

fn a_range_that_the_peer_refuses_holds_back_the_notification() {
    for is_write in [false, true] {
        pair_with(
            open,
            |peer, _, vi| {
                let (vi, live, stale) =
                    (vi.into_shared().unwrap(), described(peer), described(peer));
                peer.meet();
                let mut batch = read_of(live, vec![0; 8]);
                if is_write {
                    batch.write(vec![1; 8], stale);
                }
                batch.read(if is_write { live } else { stale }, vec![0; 8]);
                batch.notify(b"wrong".to_vec());
                let (batch, error) = vi.send_batch(batch).wait().unwrap_err().into_parts();
                assert_eq!(batch.into_buffers().len(), 2 + usize::from(is_write));
                assert_eq!(
                    error.close_reason(),
                    Some(CloseReason::PeerFault(Fault::RdmaProtection))
                );
            },
            |peer, nic, mut vi| {
                let [live, stale] = [(); 2].map(|()| nic.region(8, Access::READ_WRITE).unwrap());
                describe(peer, &live);
                describe(peer, &stale);
                drop(stale);
                peer.meet();
                assert_eq!(vi.recv_up_to(5).unwrap_err().fault(), Some(Fault::Flushed));
            },
        );
    }
}

fn a_batch_goes_on_unpolled_and_ends_when_dropped() {
    const LEN: usize = 12 * MIB;
    let start = Holdings::now();
    pair_with(
        open,
        |peer, nic, vi| {
            let (vi, remote, pool) =
                (vi.into_shared().unwrap(), described(peer), nic.pool(1, LEN).unwrap());
            let start = |message: &[u8]| {
                let mut batch = read_of(remote, pool.get(PATIENCE).unwrap());
                batch.notify(message.to_vec());
                vi.send_batch(batch)
            };
            let unpolled = start(b"first");
            peer.meet();
            drop(unpolled);
            peer.stop();
            let mut dropped = start(b"wrong");
            assert!(block_on(poll_once(&mut dropped)).is_none());
            let dropped = dropped.wait_timeout(MOMENT).unwrap_err();
            drop(dropped);
            peer.resume();
            start(b"second").wait().unwrap();
            peer.meet();
        },
        |peer, nic, mut vi| {
            let region = nic.region(LEN, Access::READ).unwrap();
            describe(peer, &region);
            for message in [&b"first"[..], b"second"] {
                expect(nic, &mut vi, message);
                peer.meet();
            }
        },
    );
    eventually("everything to go", || Holdings::now() == start);
}

fn a_dropped_region_is_closed_while_its_batch_goes_on() {
    const LEN: usize = 10 * MIB;
    pair_with(
        open,
        |peer, nic, vi| {
            let (vi, remote) = (vi.into_shared().unwrap(), described(peer));
            let region = nic.region_from(pattern(1, LEN), Access::READ).unwrap();
            describe(peer, &region);
            let mut batch = Batch::new();
            batch.write_from_region(&region, .., remote);
            batch.notify(Vec::new());
            let (region, error) = region.into_buffer().unwrap_err().into_parts();
            assert!(error.to_string().contains("a batch still has"));
            let transfer = vi.send_batch(batch);
            drop(region);
            let _batch = transfer.wait().unwrap();
            peer.meet();
            peer.meet();
        },
        |peer, nic, mut vi| {
            let region = nic.region(LEN, Access::WRITE).unwrap();
            describe(peer, &region);
            let read = Descriptor::rdma_read(vec![0; 8].into(), described(peer).address());
            vi.recv_up_to(0).unwrap();
            assert!(contents(&region) == pattern(1, LEN));
            peer.meet();
            assert_eq!(vi.send(read).unwrap_err().error().fault(), Some(Fault::RdmaProtection));
            peer.meet();
        },
    );
}

/// A program may exit straight after the drop, so the disconnect must be over by then.
fn a_dropped_batch_does_not_put_off_the_drop_of_its_vi() {
    const LEN: usize = 12 * MIB;
    pair_with(
        open,
        |peer, nic, vi| {
            let (vi, remote) = (vi.into_shared().unwrap(), described(peer));
            let transfer = vi.send_batch(read_of(remote, vec![0; LEN]));
            drop(vi.send(b"last".to_vec()));
            drop(transfer);
            drop(vi);
            let stats = nic.stats();
            assert_eq!((stats.connected, stats.sends_in_flight), (0, 0));
            peer.meet();
        },
        |peer, nic, vi| {
            let region = nic.region(LEN, Access::READ).unwrap();
            vi.post_recv(vec![0; 4]).unwrap();
            describe(peer, &region);
            assert_eq!(vi.wait_recv(PATIENCE).unwrap().check().unwrap().data(), b"last");
            peer.meet();
        },
    );
}

fn a_batch_outlasts_a_suspension_of_either_end() {
    const LEN: usize = 12 * MIB;
    let suspend_briefly = || {
        vipl::suspend(PATIENCE, None).unwrap();
        eventually("the library's threads to go", || vipl_tests::threads() == 1);
        vipl::resume().unwrap();
    };
    pair_with(
        open,
        |peer, _, vi| {
            let (vi, remote) = (vi.into_shared().unwrap(), described(peer));
            let transfer = vi.send_batch(read_of(remote, vec![0; LEN]));
            suspend_briefly();
            let first = transfer.wait().unwrap();
            let transfer = vi.send_batch(read_of(remote, vec![0; LEN]));
            peer.meet();
            let (second, expected) = (transfer.wait().unwrap(), pattern(1, LEN));
            assert!([first, second].into_iter().all(|it| *it.into_buffers()[0] == expected));
            assert_eq!(vi.state(), ViState::Connected);
            peer.meet();
        },
        |peer, nic, _vi| {
            let region = nic.region_from(pattern(1, LEN), Access::READ).unwrap();
            describe(peer, &region);
            peer.meet();
            suspend_briefly();
            peer.meet();
        },
    );
}

/// Whoever copies from the peer's region takes the page faults of its new mapping.
fn the_callers_thread_makes_no_long_copy() {
    const LEN: usize = 32 * MIB;
    let page_faults = || -> u64 {
        let stat = std::fs::read_to_string("/proc/thread-self/stat").unwrap();
        stat.rsplit(") ").next().unwrap().split(' ').nth(7).unwrap().parse().unwrap()
    };
    pair_with(
        open,
        |peer, nic, vi| {
            let (vi, remote) = (vi.into_shared().unwrap(), described(peer));
            for _ in 0..100 {
                block_on(vi.send_batch(read_of(remote.slice(..8).unwrap(), vec![0; 8]))).unwrap();
            }
            let (ours, mut batch) = (nic.shared_region(LEN, Access::NONE).unwrap(), Batch::new());
            batch.read_to_region(remote, &ours, 0);
            let before = page_faults();
            block_on(vi.send_batch(batch)).unwrap();
            let faults = page_faults() - before;
            assert!(faults < 100, "{faults} page faults");
            assert_eq!(ours.load(LEN - 8), 77);
            peer.meet();
        },
        |peer, nic, _vi| {
            let region = nic.shared_region(LEN, Access::READ).unwrap();
            region.write(LEN - 8, &77_u64.to_le_bytes());
            describe(peer, &region);
            peer.meet();
        },
    );
}
