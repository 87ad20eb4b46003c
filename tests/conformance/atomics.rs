//! `VipxPostAtomic`: results, order against other work, protection and refusals.

use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use vipl_tests::ffi::*;

suite! {
    RELIABLE => [
        each_gives_the_old_value_and_touches_only_its_word,
        they_keep_their_place_among_writes_reads_and_sends,
        hundreds_at_once_are_atomic_with_the_target,
        each_missing_right_is_refused,
        a_right_that_is_taken_away_is_gone,
    ];
    ALL => [a_malformed_one_fails_for_its_format];
    DELIVERY => [a_refused_call_posts_nothing];
}

const ADD: u16 = VIPX_CONTROL_OP_FETCH_ADD;
const SWAP: u16 = VIPX_CONTROL_OP_COMPARE_SWAP;
const ADDED: u32 = VIP_STATUS_DONE | VIPX_STATUS_OP_FETCH_ADD;
const SWAPPED: u32 = VIP_STATUS_DONE | VIPX_STATUS_OP_COMPARE_SWAP;

/// Ordinary memory and that of `VipxAllocMem` take different paths.
const KINDS: [fn(&Nic, usize) -> Segment; 2] = [Nic::target, Nic::allocated];

fn fields(atomic: Desc) -> &'static mut VIPX_ATOMIC_DESCRIPTOR {
    call!(&mut *atomic.pointer.cast())
}

/// One that is not posted yet.
fn atomic(nic: &Nic, control: u16, word: Segment, value: u64, operand: u64) -> Desc {
    let atomic = nic.descriptor(control, &[word, word.part(0, 0)]);
    (fields(atomic).Value, fields(atomic).Operand) = (value, operand);
    atomic
}

fn post(end: &End, atomic: Desc) -> Desc {
    ok!(VipxPostAtomic(end.vi.0, atomic.pointer.cast(), atomic.handle));
    atomic
}

fn add(end: &End, word: Segment, operand: u64) -> Desc {
    post(end, atomic(end, ADD, word, 0, operand))
}

#[track_caller]
fn old_value(end: &End, atomic: Desc, status: u32) -> u64 {
    assert_eq!(end.sent(atomic, status).len(), 8);
    fields(atomic).Value
}

fn word(memory: Segment) -> &'static AtomicU64 {
    call!(AtomicU64::from_ptr(memory.pointer().cast()))
}

fn each_gives_the_old_value_and_touches_only_its_word(level: u16) {
    connected(
        level,
        |end| {
            for _ in KINDS {
                let at = Segment::hear(end.peer).part(8, 8);
                // Enough for the direct path to be taken, where there is one.
                let again = atomic(end, ADD, at, 0, 1 << 32 | 1);
                for round in 0..200 {
                    assert_eq!(old_value(end, post(end, again), ADDED), round << 32 | round);
                }
                let swap = |expected, new| {
                    old_value(end, post(end, atomic(end, SWAP, at, expected, new)), SWAPPED)
                };
                assert_eq!(swap(200, 1), 200 << 32 | 200);
                assert_eq!(swap(200 << 32 | 200, u64::MAX), 200 << 32 | 200);
                assert_eq!(old_value(end, add(end, at, 8), ADDED), u64::MAX);
                end.meet();
            }
        },
        |end| {
            for kind in KINDS {
                let target = kind(end, 24).tell(end.peer);
                end.meet();
                target.assert_is(&[0, 7, 0].map(u64::to_ne_bytes).concat());
            }
        },
    );
}

fn they_keep_their_place_among_writes_reads_and_sends(level: u16) {
    const LEN: usize = 100 * KIB;
    connected(
        level,
        |end| {
            let (source, seen) = (end.memory(LEN), end.memory(8));
            for _ in KINDS {
                let remote = Segment::hear(end.peer);
                for round in 1..=20_u64 {
                    source.part(0, 8).set(&(round * 100).to_ne_bytes());
                    end.meet();
                    // This one waits for its receive, and all the others must wait behind it.
                    let held = end.send(&[]);
                    let write =
                        end.write(remote, &[source.part(0, if round % 2 == 0 { LEN } else { 8 })]);
                    let first = add(end, remote, 1);
                    let read = end.read(remote, &[seen]);
                    let fenced = post(end, atomic(end, ADD | VIP_CONTROL_QFENCE, remote, 0, 1));
                    let send = end.send(&[]);
                    end.meet();
                    end.sent(held, SENT);
                    end.sent(write, WRITTEN);
                    assert_eq!(old_value(end, first, ADDED), round * 100);
                    end.sent(read, READ);
                    assert_eq!(
                        (seen.last_word(), old_value(end, fenced, ADDED)),
                        (round * 100 + 1, round * 100 + 1)
                    );
                    end.sent(send, SENT);
                }
            }
        },
        |end| {
            for kind in KINDS {
                let (target, mut before) = (kind(end, LEN).tell(end.peer), 0);
                for round in 1..=20 {
                    end.meet();
                    end.meet();
                    assert_eq!(word(target).load(SeqCst), before);
                    [end.recv(&[]), end.recv(&[])]
                        .into_iter()
                        .for_each(|receive| _ = end.received(receive, RECEIVED));
                    before = round * 100 + 2;
                    assert_eq!(word(target).load(SeqCst), before);
                }
            }
        },
    );
}

fn hundreds_at_once_are_atomic_with_the_target(level: u16) {
    const ROUNDS: u64 = 10;
    const AT_ONCE: u64 = 300;
    connected(
        level,
        |end| {
            for _ in KINDS {
                let (remote, mut count) = (Segment::hear(end.peer), 0);
                for _ in 0..ROUNDS {
                    for added in (0..AT_ONCE).map(|_| add(end, remote, 1 << 32)).collect::<Vec<_>>()
                    {
                        assert_eq!(old_value(end, added, ADDED) >> 32, count);
                        count += 1;
                    }
                }
                end.meet();
            }
        },
        |end| {
            for kind in KINDS {
                let (target, mut count) = (kind(end, 8).tell(end.peer), 0);
                until("the peer's additions", || {
                    for _ in 0..100 {
                        assert_eq!(word(target).fetch_add(1, SeqCst) as u32, count);
                        count += 1;
                    }
                    target.last_word() >> 32 == ROUNDS * AT_ONCE
                });
                end.meet();
            }
        },
    );
}

fn set_vi_rights(end: &End, write: bool, read: bool) {
    let (_, mut attributes, _) = end.vi.query();
    (attributes.EnableRdmaWrite, attributes.EnableRdmaRead) = (write.into(), read.into());
    ok!(VipSetViAttributes(end.vi.0, &mut attributes));
}

fn each_missing_right_is_refused(level: u16) {
    const WAYS: usize = 7;
    connected(
        level,
        |end| {
            for _ in 0..WAYS {
                let refused = post(end, atomic(end, SWAP, Segment::hear(end.peer), 0, 1));
                end.sent(refused, SWAPPED | VIP_STATUS_RDMA_PROT_ERROR);
                end.recover();
            }
        },
        |end| {
            for way in 0..WAYS {
                let memory = Segment::unregistered(16);
                let tag = if way == 0 { get!(VipCreatePtag(end.handle)) } else { end.ptag };
                let region = end.register(memory.part(0, 12), tag, way != 1, way != 2);
                set_vi_rights(end, way != 3, way != 4);
                (way == 5).then(|| end.deregister(region));
                region.part(if way == 6 { 8 } else { 0 }, 8).tell(end.peer);
                end.expect_error(VIP_ERROR_RDMAW_PROT, end.vi);
                end.recover();
                memory.assert_zero();
            }
        },
    );
}

fn a_right_that_is_taken_away_is_gone(level: u16) {
    connected(
        level,
        |end| {
            for _ in 0..2 {
                let remote = Segment::hear(end.peer);
                (0..200).for_each(|_| _ = end.sent(add(end, remote, 1), ADDED));
                end.meet();
                end.meet();
                // The right that is left gets a new grant, which must not do for an atomic.
                let (rest, local) = (end.peer.hear(), end.memory(8).set(&200_u64.to_ne_bytes()));
                match rest {
                    0 => end.sent(end.read(remote, &[local]), READ),
                    _ => end.sent(end.write(remote, &[local]), WRITTEN),
                };
                end.settle();
                end.sent(add(end, remote, 1), ADDED | VIP_STATUS_RDMA_PROT_ERROR);
                end.recover();
            }
        },
        |end| {
            for keeps_write in [false, true] {
                set_vi_rights(end, true, true);
                let target = end.allocated(8).tell(end.peer);
                end.meet();
                set_vi_rights(end, keeps_write, !keeps_write);
                end.meet();
                end.peer.tell(keeps_write.into());
                end.settle();
                end.expect_error(VIP_ERROR_RDMAW_PROT, end.vi);
                end.recover();
                assert_eq!(target.last_word(), 200);
            }
        },
    );
}

fn a_malformed_one_fails_for_its_format(level: u16) {
    connected(
        level,
        |end| {
            let remote = Segment::hear(end.peer);
            let bad = atomic(end, ADD, remote, 0, 1);
            // On an unreliable VI even a well-formed one fails.
            bad.control().SegCount = if level == UNRELIABLE { 2 } else { 1 };
            end.sent(post(end, bad), ADDED | VIP_STATUS_FORMAT_ERROR);
            end.recover();
            let by_the_standard_call = end.vi.post(Send, atomic(end, ADD, remote, 0, 1));
            end.sent(by_the_standard_call, SENT | VIP_STATUS_FORMAT_ERROR);
            end.recover();
        },
        |end| {
            let target = end.target(8).tell(end.peer);
            (0..2).for_each(|_| end.recover());
            target.assert_zero();
        },
    );
}

fn a_refused_call_posts_nothing(level: u16) {
    connected(
        level,
        |end| {
            let remote = Segment::hear(end.peer);
            let refuses = |vi: VIP_VI_HANDLE, bad: Desc, words: &str| {
                gives!(VIP_INVALID_PARAMETER, VipxPostAtomic(vi, bad.pointer.cast(), bad.handle));
                assert!(last_error().contains(words), "{}", last_error());
            };
            let good = atomic(end, ADD, remote, 0, 1);
            refuses(end.vi.0, atomic(end, ADD, remote.part(4, 8), 0, 1), "multiple of 8");
            refuses(end.vi.0, atomic(end, VIP_CONTROL_OP_RDMAREAD, remote, 0, 1), "no atomic");
            refuses(end.vi.0, Desc { pointer: null_mut(), ..good }, "null");
            refuses(end.ptag, good, "VI");
            assert_eq!(old_value(end, post(end, good), ADDED), 0);

            let idle = end.vi(level);
            ok!(VipxPostAtomic(idle.0, good.pointer.cast(), good.handle));
            idle.expect(Send, good, ADDED | FLUSHED);
        },
        |end| _ = end.target(16).tell(end.peer),
    );
}
