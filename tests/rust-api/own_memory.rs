//! The program's own memory as buffers and regions, parts of buffers, and pools.

use std::io::Write;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use bytes::{Bytes, BytesMut};
use futures_lite::future::{block_on, poll_once};
use vipl::{Access, Buffer, Descriptor, ErrorKind, Fault};
use vipl_tests::safe::*;
use vipl_tests::{PATIENCE, pattern, two};

use crate::rdma::open;

suite! {
    "shm" => [
        a_buffer_gives_back_only_what_it_was_made_from,
        read_only_memory_is_never_written,
        slices_nest_and_keep_to_their_bounds,
        a_region_of_own_memory_keeps_to_its_bytes,
        a_pool_is_bounded_and_outlives_its_handle,
    ];
    [
        own_memory_moves_without_a_copy_and_comes_back,
        a_mapped_file_is_sent_and_read_by_rdma,
        a_part_of_a_buffer_is_sent_and_received,
        own_memory_takes_the_tag_of_each_vi,
        own_memory_is_opened_to_rdma_and_closed_again,
        an_odd_last_word_leaves_its_neighbours_alone,
        what_is_abandoned_is_freed_only_after_its_transfer,
        pooled_buffers_come_back_by_way_of_bytes,
    ]
}

const SIZES: [usize; 4] = [0, 13, 5000, 300_000];

/// Memory whose drop shows in a count of owners.
struct Counted(Vec<u8>, #[expect(dead_code)] Arc<()>);

impl AsMut<[u8]> for Counted {
    fn as_mut(&mut self) -> &mut [u8] {
        &mut self.0
    }
}

fn panics(misuse: impl FnOnce()) -> bool {
    let hook = std::panic::take_hook();
    let has_panicked = catch_unwind(AssertUnwindSafe(misuse)).is_err();
    std::panic::set_hook(hook);
    has_panicked
}

fn own_memory_moves_without_a_copy_and_comes_back() {
    pair(
        |_, _, mut vi| {
            for size in SIZES {
                let bytes = pattern(1, size);
                let start = bytes.as_ptr();
                let bytes: Vec<u8> = vi.send(bytes).unwrap().into_buffer().into_owner().unwrap();
                assert_eq!(bytes.as_ptr(), start);
                let boxed = vi.send(bytes.into_boxed_slice()).unwrap().into_buffer();
                let shared = Bytes::from(boxed.into_owner::<Box<[u8]>>().unwrap());
                // Both are in flight at once, over the same memory.
                vi.post_send(shared.clone()).unwrap();
                let sent = vi.send(shared.clone()).unwrap();
                assert_eq!(sent.data().as_ptr(), shared.as_ptr());
                drop(sent);
                assert!(size == 0 || shared.is_unique());
            }
        },
        |_, _, mut vi| {
            for size in SIZES {
                let (expected, room) = (pattern(1, size), vec![0; size + 9]);
                let start = room.as_ptr();
                let message = vi.recv(room).unwrap().into_buffer().into_vec();
                assert!(message == expected && message.as_ptr() == start);
                let message = vi.recv(BytesMut::zeroed(size)).unwrap().into_buffer();
                assert!(message.into_owner::<BytesMut>().unwrap() == expected);
                let halves = Descriptor::from(vec![0; size / 2]).and(vec![0; size].into());
                let halves = vi.recv(halves).unwrap().into_buffers();
                assert!([&halves[0][..], &halves[1]].concat() == expected);
                let message = vi.recv(vec![0; size].into_boxed_slice()).unwrap().into_buffer();
                let start = message.as_ptr();
                let message = message.into_bytes();
                assert!(message == expected && (size == 0 || message.as_ptr() == start));
            }
        },
    );
}

fn a_buffer_gives_back_only_what_it_was_made_from() {
    let refused = Buffer::from(vec![1, 2, 3]).into_owner::<Box<[u8]>>().unwrap_err();
    assert!(refused.error().to_string().contains("Box<[u8]>"));
    assert_eq!(refused.into_inner().slice(1..).into_vec(), [2, 3]);
    let made = nic().buffer_from(b"made").unwrap();
    assert_eq!(made.into_owner::<Vec<u8>>().unwrap_err().into_inner().into_vec(), b"made");
    // An array moves with its value, so it must be lent from where it comes to rest.
    let mut array = Buffer::from_owner([7_u8; 4]);
    array[0] = 1;
    assert_eq!(array.into_owner::<[u8; 4]>().unwrap(), [1, 7, 7, 7]);
}

fn a_mapped_file_is_sent_and_read_by_rdma() {
    const LEN: usize = 400_001;
    pair_with(
        open,
        |peer, nic, mut vi| {
            let mut file = tempfile::tempfile().unwrap();
            file.write_all(&pattern(1, LEN)).unwrap();
            // SAFETY: nobody else has the file.
            let mapping = unsafe { memmap2::Mmap::map(&file) }.unwrap();
            let sent = vi.send(Buffer::from_read_only(mapping)).unwrap().into_buffer();
            let region = nic.region_from(sent, Access::READ).unwrap();
            assert!(contents(&region) == pattern(1, LEN));
            offer(peer, &region);
            peer.meet();
            let mapping: memmap2::Mmap = region.into_buffer().unwrap().into_owner().unwrap();
            let writable = Buffer::from_owner(mapping.make_mut().unwrap());
            vi.recv(writable).unwrap().into_buffer().into_owner::<memmap2::MmapMut>().unwrap();
            let mut stored = vec![0; LEN];
            std::os::unix::fs::FileExt::read_exact_at(&file, &mut stored, 0).unwrap();
            assert!(stored == pattern(2, LEN));
        },
        |peer, nic, mut vi| {
            expect(nic, &mut vi, &pattern(1, LEN));
            let read = Descriptor::rdma_read(vec![0; LEN].into(), offered(peer));
            assert!(vi.send(read).unwrap().data() == pattern(1, LEN));
            peer.meet();
            vi.send(pattern(2, LEN)).unwrap();
        },
    );
}

fn read_only_memory_is_never_written() {
    let (nic, constant) = (nic(), || Buffer::from_read_only(b"constant"));
    let (vi, srq) = (nic.vi().create().unwrap(), nic.srq().unwrap());
    let region = nic.region_from(constant(), Access::READ).unwrap();
    let refusals = [
        vi.post_recv(constant()),
        vi.post_recv(Descriptor::from(vec![0; 8]).and(constant())),
        vi.post_send(Descriptor::rdma_read(constant(), region.remote())),
        srq.post(constant()),
    ];
    for refusal in refusals {
        let (descriptor, error) = refusal.unwrap_err().into_parts();
        fails(Err::<(), _>(error), ErrorKind::InvalidParameter, "read-only");
        assert_eq!(&descriptor.into_buffers().pop().unwrap()[..], b"constant");
    }
    fails(nic.region_from(constant(), Access::WRITE), ErrorKind::InvalidParameter, "read-only");
    fails(region.set_access(Access::READ_WRITE), ErrorKind::InvalidParameter, "read-only");
    assert!(constant().write(b"x").is_err() && constant().is_read_only());
    assert!(panics(|| constant()[0] = 1));
    assert!(panics(|| region.write(0, b"x")));
    assert!(panics(|| _ = region.atomic(0)));
}

fn a_part_of_a_buffer_is_sent_and_received() {
    pair(
        |_, nic, mut vi| {
            let mut buffer = nic.buffer_from(b"0123456789").unwrap();
            for range in [2..5, 7..10, 0..6] {
                buffer = vi.send(buffer.slice(range)).unwrap().into_buffer().unslice();
            }
            assert_eq!(&buffer[..], b"0123456789");
        },
        |_, _, mut vi| {
            let mut buffer = Buffer::from(vec![b'.'; 12]);
            buffer.set_len(1);
            for _ in 0..2 {
                let end = buffer.len();
                buffer = vi.recv(buffer.slice(end..)).unwrap().into_buffer().unslice();
            }
            assert_eq!(&buffer[..], b".234789");
            let (descriptor, error) = vi.recv(buffer.slice(1..6)).unwrap_err().into_parts();
            assert_eq!(error.fault(), Some(Fault::Length));
            assert_eq!(descriptor.into_buffer().into_owner::<Vec<u8>>().unwrap(), b".234789.....");
        },
    );
}

fn slices_nest_and_keep_to_their_bounds() {
    let digits = || Buffer::from(b"0123456789".to_vec());
    let inner = digits().slice(2..=7).slice(1..3);
    assert_eq!((&inner[..], inner.capacity()), (&b"34"[..], 2));
    assert_eq!(inner.unslice().len(), 10);
    assert!(panics(|| _ = digits().slice(..11)));
    assert!(panics(|| _ = digits().slice(..=usize::MAX)));
    assert!(panics(|| _ = digits().slice(2..5).slice(4..)));
    assert!(panics(|| digits().slice(2..5).set_len(4)));
}

fn own_memory_takes_the_tag_of_each_vi() {
    two(
        |peer| {
            let nic = nic();
            let (listener, tag) = (listen(peer, &nic), nic.ptag().unwrap());
            let mut buffer = Buffer::from(b"mine".to_vec());
            for builder in [nic.vi().ptag(&tag), nic.vi()] {
                buffer = accept(&listener, &builder).send(buffer).unwrap().into_buffer();
            }
            // The buffer is no longer registered with it.
            tag.destroy().unwrap();
        },
        |peer| {
            let (nic, address) = (nic(), address(peer));
            (0..2).for_each(|_| expect(&nic, &mut connect(&address, &nic.vi()), b"mine"));
        },
    );
}

fn a_region_of_own_memory_keeps_to_its_bytes() {
    let (nic, mut rng) = (nic(), fastrand::Rng::with_seed(1));
    for (start, end) in [(0, 45), (3, 45), (3, 6), (8, 32)] {
        let mut model = [9; 64];
        let region =
            nic.region_from(Buffer::from(model.to_vec()).slice(start..end), Access::NONE).unwrap();
        for seed in 0..500 {
            let from = rng.usize(start..=end);
            let range = from..rng.usize(from..=end);
            model[range.clone()].copy_from_slice(&pattern(seed, range.len()));
            region.write(from - start, &model[range]);
            assert_eq!(contents(&region), model[start..end]);
        }
        assert!(panics(|| region.write(end - start, &[1])));
        assert_eq!(panics(|| _ = region.load(0)), start % 8 != 0);
        assert_eq!(region.into_buffer().unwrap().into_owner::<Vec<u8>>().unwrap(), model);
    }
    let array = nic.region_from(Buffer::from_owner([1; 64]), Access::NONE).unwrap();
    assert_eq!(array.load(0), u64::from_ne_bytes([1; 8]));
    fails(nic.region_from(Vec::new(), Access::READ), ErrorKind::InvalidParameter, "empty");
    let shared = nic.shared_region(8, Access::READ).unwrap();
    assert_eq!(shared.into_buffer().unwrap_err().into_inner().access(), Access::READ);
}

fn an_odd_last_word_leaves_its_neighbours_alone() {
    let ranges = || (8..16).flat_map(|start| (start + 1..=16).map(move |end| start..end));
    pair_with(
        |builder| builder.access(Access::WRITE),
        |peer, nic, mut vi| {
            for range in ranges() {
                let buffer = nic.buffer_from(&[0xAA; 24]).unwrap().slice(range.clone());
                let region = nic.region_from(buffer, Access::WRITE).unwrap();
                offer(peer, &region);
                vi.recv_up_to(0).unwrap();
                let mut expected = [0xAA; 24];
                expected[range.clone()].copy_from_slice(&pattern(1, range.len()));
                assert_eq!(region.into_buffer().unwrap().unslice()[..], expected);
            }
        },
        |peer, _, mut vi| {
            for range in ranges() {
                let write = Descriptor::rdma_write(pattern(1, range.len()).into(), offered(peer));
                vi.send(write.immediate(0)).unwrap();
            }
        },
    );
}

fn own_memory_is_opened_to_rdma_and_closed_again() {
    const LEN: usize = 100_003;
    pair_with(
        open,
        |peer, nic, vi| {
            let bytes = pattern(1, LEN);
            let start = bytes.as_ptr();
            let region = nic.region_from(bytes, Access::READ_WRITE).unwrap();
            offer(peer, &region);
            peer.meet();
            let bytes = region.into_buffer().unwrap().into_vec();
            peer.meet();
            vi.wait_closed(PATIENCE).unwrap();
            assert!(bytes == pattern(2, LEN) && bytes.as_ptr() == start);
        },
        |peer, _, mut vi| {
            let remote = offered(peer);
            let read = vi.send(Descriptor::rdma_read(vec![0; LEN].into(), remote)).unwrap();
            assert!(read.data() == pattern(1, LEN));
            vi.send(Descriptor::rdma_write(pattern(2, LEN).into(), remote)).unwrap();
            peer.meet();
            peer.meet();
            let late = vi.send(Descriptor::rdma_write(vec![1; 8].into(), remote)).unwrap_err();
            assert_eq!(late.error().fault(), Some(Fault::RdmaProtection));
        },
    );
}

fn what_is_abandoned_is_freed_only_after_its_transfer() {
    const LEN: usize = 200_000;
    pair_with(
        open,
        |peer, nic, mut vi| {
            let owners = Arc::new(());
            let counted = |seed| Buffer::from_owner(Counted(pattern(seed, LEN), owners.clone()));
            for seed in 0..4 {
                let mut sending = Box::pin(vi.send_async(counted(seed)));
                assert!(block_on(poll_once(&mut sending)).is_none());
                if seed % 2 == 0 {
                    std::mem::forget(sending);
                }
            }
            assert_eq!(Arc::strong_count(&owners), 5);
            peer.meet();
            vi.send(counted(4)).unwrap();
            assert_eq!(Arc::strong_count(&owners), 1);

            // The peer can still reach these, so they must stay allocated.
            let region = nic.region_from(counted(5), Access::READ).unwrap();
            vi.post_recv(counted(6)).unwrap();
            offer(peer, &region);
            std::mem::forget((region, vi));
            peer.meet();
            assert_eq!(Arc::strong_count(&owners), 3);
        },
        |peer, nic, mut vi| {
            peer.meet();
            (0..5).for_each(|seed| expect(nic, &mut vi, &pattern(seed, LEN)));
            let read = Descriptor::rdma_read(vec![0; LEN].into(), offered(peer));
            let bytes = vi.send(read).unwrap().into_buffer();
            assert!(*bytes == pattern(5, LEN));
            vi.send(bytes).unwrap();
            peer.meet();
        },
    );
}

fn a_pool_is_bounded_and_outlives_its_handle() {
    let (start, nic) = (Holdings::now(), nic());
    fails(nic.pool(0, 8), ErrorKind::InvalidParameter, "empty");
    fails(nic.pool(3, usize::MAX), ErrorKind::Resource, "no memory");
    let pool = nic.pool(3, 100).unwrap();
    let mut taken: Vec<_> = std::iter::from_fn(|| pool.try_get()).collect();
    taken.iter_mut().zip(0..).for_each(|(buffer, mark)| buffer.fill(mark));
    assert!(taken.iter().map(|buffer| buffer.to_vec()).eq((0..3).map(|mark| vec![mark; 100])));
    fails(pool.get(MOMENT), ErrorKind::Timeout, "free buffer");
    assert!(block_on(poll_once(pool.get_async())).is_none());
    std::thread::scope(|scope| {
        let waiters = [
            scope.spawn(|| pool.get(PATIENCE).unwrap()),
            scope.spawn(|| block_on(pool.get_async())),
        ];
        drop(taken.pop().unwrap().slice(5..6));
        waiters.into_iter().rev().for_each(|waiter| {
            taken.pop();
            assert_eq!(waiter.join().unwrap().len(), 100);
        });
    });
    assert_eq!(pool.available(), 3);
    let mut last = pool.try_get().unwrap();
    drop((pool, nic));
    last.fill(1);
    drop(last);
    eventually("everything to go", || Holdings::now() == start);
}

fn pooled_buffers_come_back_by_way_of_bytes() {
    const COUNT: u64 = 100;
    pair(
        |_, nic, mut vi| {
            let pool = nic.pool(2, 1000).unwrap();
            for count in 0..COUNT {
                let message = vi.recv(pool.try_get().unwrap()).unwrap().into_buffer().into_bytes();
                let tail = message.slice(4..);
                drop(message);
                assert_eq!((pool.available(), &tail[..]), (1, &pattern(count, 900)[4..]));
                vi.send(tail).unwrap();
                assert_eq!(pool.available(), 2);
            }
        },
        |_, nic, mut vi| {
            for count in 0..COUNT {
                vi.send(pattern(count, 900)).unwrap();
                expect(nic, &mut vi, &pattern(count, 900)[4..]);
            }
        },
    );
}
