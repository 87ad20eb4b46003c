//! Programs replace the pages under a live registration. Data must then go by address, so such
//! memory is never pinned.

use std::os::fd::AsRawFd;

use crate::rig::*;

suite! {
    [
        memory_is_unmapped_and_mapped_again,
        memory_is_mapped_over,
        one_page_is_replaced,
        memory_is_moved,
        memory_is_discarded,
        the_heap_shrinks_and_grows,
        realloc_moves_a_block,
        free_trims_the_heap,
        a_shared_file_is_never_pinned,
        a_system_v_segment_is_never_pinned,
        an_overlapping_region_goes_by_address,
        a_fork_leaves_the_pages_with_the_parent,
        an_old_kernel_pins_nothing_that_a_fork_could_take,
        an_old_kernel_hides_the_queues_from_a_child,
        a_sparse_region_stays_untouched,
        a_static_array_is_a_target,
        writes_to_other_memory_land_once_meanwhile,
    ]
}

const PART: usize = 128 * KIB;
const LEN: usize = 4 * PART;
const PAGE: usize = 4 * KIB;

#[derive(Clone, Copy, PartialEq)]
enum Expected {
    Pinned,
    Staged,
}

/// Exchanges data through one handle, before and after each of `times` changes to its pages.
fn follows(expected: Expected, make: impl Fn() -> Segment, times: usize, change: impl Fn(Segment)) {
    both(RECEPTION, |end| {
        let (memory, before) = (make(), pinned_bytes());
        let buffers = Buffers::new(end, end.register(memory, end.ptag, true, true));
        buffers.exchange(end, end.vi, PART, 0);
        assert_eq!(pinned_bytes() >= before + LEN, expected == Expected::Pinned);
        for round in 1..=times {
            change(memory);
            buffers.exchange(end, end.vi, PART, round);
        }
        assert!(pinned_bytes() < before + 2 * LEN, "old pages are still pinned");
    });
}

fn anonymous() -> Segment {
    Segment::unregistered(LEN)
}

fn at(address: *mut libc::c_void) -> Segment {
    assert!(!matches!(address as isize, 0 | -1));
    Segment { address: address as usize, len: LEN, handle: 0 }
}

fn memory_is_unmapped_and_mapped_again() {
    follows(Expected::Staged, anonymous, 3, Segment::remap);
}

fn memory_is_mapped_over() {
    follows(Expected::Staged, anonymous, 3, |memory| map_at(memory, libc::MAP_FIXED));
}

fn one_page_is_replaced() {
    follows(Expected::Staged, anonymous, 2, |memory| memory.part(LEN - 2 * PAGE, PAGE).remap());
}

fn memory_is_moved() {
    follows(Expected::Staged, anonymous, 2, |memory| {
        let (to, flags) = (anonymous().pointer(), libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED);
        assert_eq!(call!(libc::mremap(memory.pointer(), LEN, LEN, flags, to)), to);
        map_at(memory, libc::MAP_FIXED_NOREPLACE);
    });
}

fn memory_is_discarded() {
    follows(Expected::Staged, anonymous, 3, |memory| {
        assert_eq!(call!(libc::madvise(memory.pointer(), LEN, libc::MADV_DONTNEED)), 0);
    });
}

fn the_heap_shrinks_and_grows() {
    let make = || {
        // The allocator takes enough now to leave the break alone from here on.
        call!(libc::mallopt(libc::M_TOP_PAD, 64 * MIB as i32));
        let start = call!(libc::sbrk(0));
        while call!(libc::sbrk(0)) == start {
            std::hint::black_box(call!(libc::malloc(64 * KIB)));
        }
        at(call!(libc::sbrk(LEN as isize)))
    };
    follows(Expected::Staged, make, 2, |memory| {
        call!(libc::sbrk(-(LEN as isize)));
        assert_eq!(call!(libc::sbrk(LEN as isize)), memory.pointer());
    });
}

/// The old address then comes back from a later allocation.
fn realloc_moves_a_block() {
    call!(libc::mallopt(libc::M_MMAP_THRESHOLD, PART as i32));
    follows(
        Expected::Staged,
        || at(call!(libc::malloc(LEN))),
        1,
        |memory| {
            assert_ne!(call!(libc::realloc(memory.pointer(), 1 << 30)), memory.pointer());
            map_at(
                Segment { address: memory.address / PAGE * PAGE, len: LEN + PAGE, ..memory },
                libc::MAP_FIXED_NOREPLACE,
            );
        },
    );
}

fn free_trims_the_heap() {
    call!(libc::mallopt(libc::M_MMAP_THRESHOLD, 16 * MIB as i32));
    both(RECEPTION, |end| {
        for round in 0..4 {
            let block = at(call!(libc::malloc(LEN)));
            Buffers::new(end, end.register(block, end.ptag, true, true))
                .exchange(end, end.vi, PART, round);
            call!(libc::free(block.pointer()));
            assert_eq!(call!(libc::malloc_trim(0)), 1);
        }
    });
}

fn a_shared_file_is_never_pinned() {
    let file = std::cell::OnceCell::new();
    let make = || {
        let file = file.get_or_init(|| tempfile::tempfile_in("/dev/shm").unwrap());
        file.set_len(LEN as u64).unwrap();
        let access = libc::PROT_READ | libc::PROT_WRITE;
        at(call!(libc::mmap(null_mut(), LEN, access, libc::MAP_SHARED, file.as_raw_fd(), 0)))
    };
    follows(Expected::Staged, make, 1, |_| {
        [0, LEN].into_iter().for_each(|len| file.get().unwrap().set_len(len as u64).unwrap());
    });
}

fn a_system_v_segment_is_never_pinned() {
    let attach = |address: *mut libc::c_void| {
        let id = call!(libc::shmget(libc::IPC_PRIVATE, LEN, 0o600));
        let segment = at(call!(libc::shmat(id, address, 0)));
        call!(libc::shmctl(id, libc::IPC_RMID, null_mut()));
        segment
    };
    follows(
        Expected::Staged,
        || attach(null_mut()),
        1,
        |memory| {
            assert_eq!(call!(libc::shmdt(memory.pointer())), 0);
            attach(memory.pointer());
        },
    );
}

fn an_overlapping_region_goes_by_address() {
    both(RECEPTION, |end| {
        let first = end.target(LEN);
        let buffers = [first, end.register(first, end.ptag, true, true)]
            .map(|region| Buffers::new(end, region));
        buffers.iter().for_each(|buffers| buffers.exchange(end, end.vi, PART, 0));
        end.deregister(first);
        first.remap();
        buffers[1].exchange(end, end.vi, PART, 1);
    });
}

/// The child lives on, so the parent's next write to a page that they shared would copy it.
fn fork_an_idle_child(_: Segment) {
    if call!(libc::fork()) == 0 {
        call!(libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL));
        call!(libc::sleep(60));
        call!(libc::_exit(0));
    }
}

fn a_fork_leaves_the_pages_with_the_parent() {
    zero_copy();
    follows(Expected::Pinned, anonymous, 1, fork_an_idle_child);
}

fn an_old_kernel_pins_nothing_that_a_fork_could_take() {
    set("FAKEHW_OLD_KERNEL", "1");
    zero_copy();
    follows(Expected::Staged, anonymous, 1, fork_an_idle_child);
}

/// mlx5 keeps its queues in the heap, and libibverbs hides them only after `ibv_fork_init`.
fn an_old_kernel_hides_the_queues_from_a_child() {
    set("FAKEHW_OLD_KERNEL", "1");
    both(DELIVERY, |_| assert_eq!((counts().timely_fork_init, counts().create_qp), (1, 1)));
}

fn a_sparse_region_stays_untouched() {
    const REGION: usize = 400 * MIB;
    both(RECEPTION, |end| {
        let region = end.target(REGION).tell(end.peer);
        end.sent(end.write(Segment::hear(end.peer), &[end.memory(8).fill(1)]), WRITTEN);
        end.meet();
        region.part(0, 8).assert_holds(1);
        let mut pages = vec![0u8; REGION / PAGE];
        assert_eq!(call!(libc::mincore(region.pointer(), REGION, pages.as_mut_ptr())), 0);
        // The one write may have touched a huge page.
        assert!(pages.iter().filter(|&page| page & 1 == 1).count() * PAGE <= 2 * MIB);
    });
}

fn a_static_array_is_a_target() {
    static mut ZEROS: [u8; LEN] = [0; LEN];
    follows(Expected::Staged, || at((&raw mut ZEROS).cast()), 0, |_| ());
}

/// The target clears each word that it sees, so one that is lost or repeated shows.
fn writes_to_other_memory_land_once_meanwhile() {
    const WORDS: usize = 400;
    connected(
        RECEPTION,
        |end| {
            let (words, other) = (Segment::hear(end.peer), Segment::hear(end.peer));
            let (ones, sink) = (end.memory(8).set(&[1; 8]), end.memory(8));
            for first in (0..WORDS).step_by(20) {
                end.sent(end.read(other, &[sink]), READ);
                let writes: Vec<_> = (first..first + 20)
                    .map(|index| end.write(words.part(8 * index, 8), &[ones]))
                    .collect();
                writes.into_iter().for_each(|write| _ = end.sent(write, WRITTEN));
            }
            end.meet();
        },
        |end| {
            let (words, other) =
                (end.target(8 * WORDS).tell(end.peer), end.target(PAGE).tell(end.peer));
            for index in 0..WORDS {
                let word = words.part(8 * index, 8);
                until("a write", || word.last_word() != 0);
                word.set(&[0; 8]);
                if index % 20 == 2 {
                    map_at(other, libc::MAP_FIXED);
                }
            }
            end.meet();
            words.assert_zero();
        },
    );
}
