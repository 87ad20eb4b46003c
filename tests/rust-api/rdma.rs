//! Regions, private and shared, and RDMA on them.

use vipl::{Access, Descriptor, ErrorCode, Fault, Nic, Operation, Region, Reliability, ViBuilder};
use vipl_tests::safe::*;
use vipl_tests::{PATIENCE, pattern, two};

suite! {
    "shm" => [
        a_region_copies_any_range,
    ];
    [
        writes_and_reads_reach_a_passive_target,
        the_last_word_announces_the_whole_write,
        a_write_with_a_word_consumes_a_receive,
        a_peer_reaches_only_what_it_may,
        a_region_can_be_dropped_under_fire,
    ]
}

pub type MakeRegion = fn(&Nic, usize, Access) -> vipl::Result<Region>;
pub const KINDS: [MakeRegion; 2] = [Nic::region, Nic::shared_region];

pub fn open(builder: ViBuilder) -> ViBuilder {
    builder.reliability(Reliability::Reception).access(Access::READ_WRITE)
}

fn a_region_copies_any_range() {
    let (nic, mut rng) = (nic(), fastrand::Rng::with_seed(1));
    for make in KINDS {
        let (region, mut model) = (make(&nic, 45, Access::NONE).unwrap(), [0; 45]);
        for seed in 0..2000 {
            let mut range = || {
                let start = rng.usize(..=45);
                start..rng.usize(start..=45)
            };
            let (written, read) = (range(), range());
            model[written.clone()].copy_from_slice(&pattern(seed, written.len()));
            region.write(written.start, &model[written]);
            let mut bytes = vec![0; read.len()];
            region.read(read.start, &mut bytes);
            assert_eq!(bytes, model[read]);
        }
        assert_eq!(region.load(32).to_le_bytes(), model[32..40]);
    }
}

fn writes_and_reads_reach_a_passive_target() {
    const LEN: usize = 600_001;
    const RANGES: [(usize, usize); 5] = [(0, LEN), (3, 1), (LEN - 9, 9), (1001, 70_000), (8, 0)];
    let write = |model: &mut [u8], (at, len): (usize, usize)| {
        model[at..][..len].copy_from_slice(&pattern(at as u64, len));
    };
    pair_with(
        open,
        |peer, nic, _vi| {
            for make in KINDS {
                let region = make(nic, LEN, Access::READ_WRITE).unwrap();
                let mut model = pattern(9, LEN);
                region.write(0, &model);
                offer(peer, &region);
                peer.meet();
                RANGES.into_iter().for_each(|range| write(&mut model, range));
                assert!(contents(&region) == model);
            }
        },
        |peer, nic, mut vi| {
            for _ in KINDS {
                let (remote, mut model) = (offered(peer), pattern(9, LEN));
                for (at, len) in RANGES {
                    vi.post_send(Descriptor::rdma_read(nic.buffer(LEN).unwrap(), remote)).unwrap();
                    let bytes = nic.buffer_from(&pattern(at as u64, len)).unwrap();
                    vi.post_send(Descriptor::rdma_write(bytes, remote.offset(at)).fence()).unwrap();
                    let read = vi.wait_send(PATIENCE).unwrap().check().unwrap();
                    assert!(read.operation() == Operation::RdmaRead && read.data() == model);
                    let written = vi.wait_send(PATIENCE).unwrap().check().unwrap();
                    assert_eq!(written.operation(), Operation::RdmaWrite);
                    assert_eq!(written.transferred(), len);
                    write(&mut model, (at, len));
                }
                let buffer = nic.buffer(8).unwrap();
                vi.send(Descriptor::rdma_read(buffer, remote)).unwrap();
                peer.meet();
            }
        },
    );
}

fn the_last_word_announces_the_whole_write() {
    const LEN: usize = 100_000;
    let message = |round: u64| [&pattern(round, LEN)[..], &round.to_le_bytes()].concat();
    pair_with(
        open,
        |peer, nic, _vi| {
            for make in KINDS {
                let region = make(nic, LEN + 8, Access::WRITE).unwrap();
                for round in 1..=20 {
                    offer(peer, &region);
                    vipl_tests::until("the write", || (region.load(LEN) == round).then_some(()));
                    assert!(contents(&region) == message(round));
                }
            }
            peer.meet();
        },
        |peer, nic, mut vi| {
            for round in (1..=20).chain(1..=20) {
                let bytes = nic.buffer_from(&message(round)).unwrap();
                vi.send(Descriptor::rdma_write(bytes, offered(peer))).unwrap();
            }
            peer.meet();
        },
    );
}

fn a_write_with_a_word_consumes_a_receive() {
    pair_with(
        open,
        |peer, nic, mut vi| {
            let region = nic.region(300, Access::WRITE).unwrap();
            offer(peer, &region);
            let news = vi.recv(nic.buffer(4).unwrap()).unwrap();
            assert_eq!(news.operation(), Operation::RemoteRdmaWrite);
            assert_eq!((news.immediate(), news.transferred()), (Some(6), 300));
            assert_eq!((news.data(), contents(&region)), (&[][..], pattern(1, 300)));
        },
        |peer, nic, mut vi| {
            let bytes = nic.buffer_from(&pattern(1, 300)).unwrap();
            vi.send(Descriptor::rdma_write(bytes, offered(peer)).immediate(6)).unwrap();
        },
    );
}

/// Each is tried after a write that succeeded, so that the peer may hold a short cut by then.
#[derive(Clone, Copy, Debug)]
enum Bar {
    Dropped,
    RegionRight,
    ViRight,
    OtherTag,
    PastTheEnd,
}

fn a_peer_reaches_only_what_it_may() {
    let bars = [Bar::Dropped, Bar::RegionRight, Bar::ViRight, Bar::OtherTag, Bar::PastTheEnd];
    let cases = || bars.into_iter().flat_map(|bar| KINDS.map(|make| (bar, make)));
    two(
        |peer| {
            let nic = nic();
            let (listener, events) = (listen(peer, &nic), errors(&nic));
            for (bar, make) in cases() {
                let vi = accept(&listener, &open(nic.vi()));
                let mut region = make(&nic, 8, Access::WRITE).unwrap();
                let mut remote = region.remote();
                offer(peer, &region);
                peer.meet();
                assert_eq!(contents(&region), [1; 8]);
                match bar {
                    Bar::Dropped => region = make(&nic, 8, Access::WRITE).unwrap(),
                    Bar::RegionRight => {
                        region.set_access(Access::READ).unwrap();
                        assert_eq!(region.access(), Access::READ);
                    }
                    Bar::ViRight => {
                        let mut attributes = vi.attributes();
                        attributes.access = Access::READ;
                        vi.set_attributes(attributes).unwrap();
                    }
                    Bar::OtherTag => {
                        region = nic.ptag().unwrap().region(8, Access::WRITE).unwrap();
                        remote = region.remote();
                    }
                    Bar::PastTheEnd => remote = remote.offset(1),
                }
                peer.tell_bytes(&remote.to_bytes());
                let event = events.iter().find(|event| event.vi == vi.id()).unwrap();
                assert_eq!(event.code, ErrorCode::RdmaWriteProtection, "{bar:?}");
                peer.meet();
                assert!(!contents(&region).contains(&2), "{bar:?}");
            }
        },
        |peer| {
            let (nic, address) = (nic(), address(peer));
            for (bar, _) in cases() {
                let mut vi = connect(&address, &open(nic.vi()));
                let mut write = |byte, to| {
                    vi.send(Descriptor::rdma_write(nic.buffer_from(&[byte; 8]).unwrap(), to))
                };
                let remote = offered(peer);
                (0..3).for_each(|_| _ = write(1, remote).unwrap());
                peer.meet();
                let (work, error) = write(2, offered(peer)).unwrap_err().into_parts();
                assert_eq!(error.fault(), Some(Fault::RdmaProtection), "{bar:?}");
                assert_eq!(*work.into_buffer(), [2; 8]);
                peer.meet();
            }
        },
    );
}

fn a_region_can_be_dropped_under_fire() {
    const LEN: usize = 100_000;
    two(
        |peer| {
            let nic = nic();
            let listener = listen(peer, &nic);
            for make in KINDS.repeat(3) {
                let _vi = accept(&listener, &open(nic.vi()));
                let region = make(&nic, LEN, Access::WRITE).unwrap();
                offer(peer, &region);
                eventually("the writes", || region.load(LEN - 8) > 5);
                drop(region);
                let heirs = vec![vec![0xAA_u8; LEN]; 4];
                peer.meet();
                assert!(heirs.iter().flatten().all(|&byte| byte == 0xAA));
            }
        },
        |peer| {
            let (nic, address) = (nic(), address(peer));
            for _ in KINDS.repeat(3) {
                let (mut vi, remote) = (connect(&address, &open(nic.vi())), offered(peer));
                let refusal = (1_u64..).find_map(|round| {
                    let bytes = nic.buffer_from(&round.to_le_bytes().repeat(LEN / 8)).unwrap();
                    vi.send(Descriptor::rdma_write(bytes, remote)).err()
                });
                assert_eq!(refusal.unwrap().error().fault(), Some(Fault::RdmaProtection));
                peer.meet();
            }
        },
    );
}
