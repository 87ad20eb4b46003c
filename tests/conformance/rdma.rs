//! RDMA write and read, and their order against other work.

use vipl_tests::ffi::*;

suite! {
    ALL => [
        writes_of_every_size_land_exactly,
        a_write_with_immediate_data_takes_a_receive,
        a_send_follows_the_writes_before_it,
        a_write_follows_the_sends_before_it,
        the_last_word_lands_last,
        an_unaligned_last_word_lands_last,
    ];
    RELIABLE => [
        reads_of_every_size_scatter_exactly,
        a_read_sees_the_writes_before_it,
        a_fence_waits_for_the_reads_before_it,
        hundreds_of_reads_in_both_directions,
    ];
    DELIVERY => [a_volley_of_writes_never_shows_its_flag_early];
}

/// Ordinary memory and that of `VipxAllocMem` take different paths.
const KINDS: [fn(&Nic, usize) -> Segment; 2] = [Nic::target, Nic::allocated];

/// Three pieces that make up `whole`.
fn split(whole: Segment) -> [Segment; 3] {
    let third = whole.len / 3;
    [whole.part(0, third), whole.part(third, third), whole.part(2 * third, whole.len - 2 * third)]
}

fn writes_of_every_size_land_exactly(level: u16) {
    connected(
        level,
        |end| {
            for _ in KINDS {
                let (remote, memory) = (Segment::hear(end.peer), end.memory(2 * MIB));
                for size in SIZES {
                    let write =
                        end.write(remote.part(5, size), &split(memory.part(1, size).fill(size)));
                    assert_eq!(end.sent(write, WRITTEN).len(), size);
                    end.settle();
                    end.meet();
                }
            }
        },
        |end| {
            for kind in KINDS {
                let target = kind(end, 2 * MIB).tell(end.peer);
                for size in SIZES {
                    end.settle();
                    target.part(5, size).assert_holds(size);
                    target.part(0, 5).assert_zero();
                    target.part(5 + size, 64).assert_zero();
                    end.meet();
                }
            }
        },
    );
}

fn a_write_with_immediate_data_takes_a_receive(level: u16) {
    const LENGTHS: [usize; 5] = [0, 8, 8, 200 * KIB, 200 * KIB];
    connected(
        level,
        |end| {
            for _ in KINDS {
                let (remote, memory) = (Segment::hear(end.peer), end.memory(200 * KIB));
                for (round, len) in LENGTHS.into_iter().enumerate() {
                    end.meet();
                    let data = memory.part(0, len).fill(round);
                    end.sent(end.write_and_announce(remote, &[data], round as u32), WRITTEN);
                }
            }
        },
        |end| {
            for kind in KINDS {
                let (target, unused) = (kind(end, 200 * KIB).tell(end.peer), end.memory(4));
                for (round, len) in LENGTHS.into_iter().enumerate() {
                    let receive = end.recv(&[unused]);
                    end.meet();
                    end.received(receive, ANNOUNCED);
                    assert_eq!(
                        (receive.len(), receive.control().ImmediateData),
                        (len, round as u32)
                    );
                    target.part(0, len).assert_holds(round);
                }
                unused.assert_zero();
            }
        },
    );
}

fn a_send_follows_the_writes_before_it(level: u16) {
    // Each write lands on the start of the one before.
    const LENGTHS: [usize; 4] = [300 * KIB, 40 * KIB, 2 * KIB, 8];
    connected(
        level,
        |end| {
            let remotes = KINDS.map(|_| Segment::hear(end.peer));
            let sources = LENGTHS.map(|len| end.memory(len));
            for round in 0..8 {
                end.meet();
                let writes = sources.map(|source| {
                    end.write(remotes[round % 2], &[source.fill(round + source.len)])
                });
                let send = end.send(&[]);
                for write in writes {
                    end.sent(write, WRITTEN);
                }
                end.sent(send, SENT);
            }
        },
        |end| {
            let targets = KINDS.map(|kind| kind(end, LENGTHS[0]).tell(end.peer));
            for round in 0..8 {
                let (receive, mut expected) = (end.recv(&[]), vec![0; LENGTHS[0]]);
                for len in LENGTHS {
                    expected[..len].copy_from_slice(&pattern((round + len) as u64, len));
                }
                end.meet();
                end.received(receive, RECEIVED);
                targets[round % 2].assert_is(&expected);
            }
        },
    );
}

fn a_write_follows_the_sends_before_it(level: u16) {
    connected(
        level,
        |end| {
            let remotes = KINDS.map(|_| Segment::hear(end.peer));
            let (message, flag) = (end.memory(50 * KIB), end.memory(8));
            for round in 1..=20 {
                end.meet();
                let send = end.send(&[message.fill(round)]);
                let write = end.write(remotes[round % 2], &[flag.set(&round.to_ne_bytes())]);
                end.sent(send, SENT);
                end.sent(write, WRITTEN);
            }
        },
        |end| {
            let (flags, inbox) =
                (KINDS.map(|kind| kind(end, 8).tell(end.peer)), end.memory(50 * KIB));
            for round in 1..=20 {
                let receive = end.recv(&[inbox]);
                end.meet();
                until("the flag", || (flags[round % 2].last_word() == round as u64).then_some(()));
                inbox.assert_holds(round);
                end.received(receive, RECEIVED);
            }
        },
    );
}

/// The target makes no call. It watches the last byte, and then checks all the others.
fn flagged_writes(level: u16, offset: usize, lengths: [usize; 4]) {
    let contents = |round: usize, len| [pattern(round as u64, len - 1), vec![round as u8]].concat();
    let rounds = || (1..=48).map(move |round| (round, round % 2, lengths[round / 2 % 4]));
    connected(
        level,
        |end| {
            let (remotes, memory) = (KINDS.map(|_| Segment::hear(end.peer)), end.memory(MIB));
            for (round, kind, len) in rounds() {
                let source = memory.part(0, len).set(&contents(round, len));
                end.meet();
                end.sent(end.write(remotes[kind].part(offset, len), &[source]), WRITTEN);
            }
        },
        |end| {
            let targets = KINDS.map(|kind| kind(end, MIB).tell(end.peer));
            for (round, kind, len) in rounds() {
                let (target, expected) = (targets[kind].part(offset, len), contents(round, len));
                target.part(len - 1, 1).set(&[0]);
                end.meet();
                until("the flag", || (0..100).any(|_| target.last_byte() != 0).then_some(()));
                target.assert_is(&expected);
            }
        },
    );
}

fn the_last_word_lands_last(level: u16) {
    flagged_writes(level, 0, [8, KIB, 48 * KIB, 256 * KIB]);
}

fn an_unaligned_last_word_lands_last(level: u16) {
    flagged_writes(level, 3, [4, 999, 48 * KIB, 256 * KIB + 4]);
}

/// On one host this relies on an order within the kernel's copy, which the kernel does not promise.
/// It runs for `TEST_VIPL_SECONDS`, or for one second.
fn a_volley_of_writes_never_shows_its_flag_early(level: u16) {
    const LEN: usize = 2 * KIB;
    const LAST: u64 = u64::MAX;
    let seconds = std::env::var("TEST_VIPL_SECONDS").map_or(1, |text| text.parse().unwrap());
    let play = |end: &End, serves: bool| {
        let (target, source) = (end.target(LEN).tell(end.peer), end.memory(LEN));
        let write = end.rdma(VIP_CONTROL_OP_RDMAWRITE, Segment::hear(end.peer), &[source]);
        let (began, mut seen) = (std::time::Instant::now(), 0);
        let strike = |value: u64| {
            source.set(&value.to_ne_bytes().repeat(LEN / 8));
            end.sent(end.vi.post(Send, write), WRITTEN);
        };
        while seen != LAST {
            if serves {
                strike(if began.elapsed().as_secs() < seconds { seen + 1 } else { LAST });
            }
            seen = until("the flag", || {
                (0..2000).map(|_| target.last_word()).find(|&flag| flag != seen)
            });
            // Backwards, to look first where a late copy would still be at work.
            assert!(
                target.bytes().rchunks(8).all(|word| word == seen.to_ne_bytes()),
                "in round {seen}"
            );
            if !serves {
                strike(seen);
            }
        }
    };
    connected(level, |end| play(end, true), |end| play(end, false));
}

fn reads_of_every_size_scatter_exactly(level: u16) {
    connected(
        level,
        |end| {
            let expected = pattern(9, 2 * MIB);
            for _ in KINDS {
                let (remote, memory) = (Segment::hear(end.peer), end.memory(2 * MIB));
                for size in [0].into_iter().chain(SIZES) {
                    let read = end.read(remote.part(size % 11, size), &split(memory.part(2, size)));
                    assert_eq!(end.sent(read, READ).len(), size);
                    memory.part(2, size).assert_is(&expected[size % 11..][..size]);
                    memory.part(2 + size, 64).assert_zero();
                }
            }
        },
        |end| KINDS.into_iter().for_each(|kind| _ = kind(end, 2 * MIB).fill(9).tell(end.peer)),
    );
}

fn a_read_sees_the_writes_before_it(level: u16) {
    connected(
        level,
        |end| {
            let remotes = KINDS.map(|_| Segment::hear(end.peer));
            let (source, sink) = (end.memory(200 * KIB), end.memory(200 * KIB));
            for round in 0..24 {
                let (remote, len) = (remotes[round % 2], [8, 20 * KIB, 200 * KIB][round % 3]);
                let write = end.write(remote, &[source.part(0, len).fill(round)]);
                let read = end.read(remote, &[sink.part(0, len)]);
                end.sent(write, WRITTEN);
                end.sent(read, READ);
                sink.part(0, len).assert_holds(round);
            }
        },
        |end| KINDS.into_iter().for_each(|kind| _ = kind(end, 200 * KIB).tell(end.peer)),
    );
}

fn a_fence_waits_for_the_reads_before_it(level: u16) {
    let rounds = || (0..12).map(|round| (round, [64, 20 * KIB, 200 * KIB][round % 3]));
    connected(
        level,
        |end| {
            let remotes = KINDS.map(|_| Segment::hear(end.peer));
            for (round, len) in rounds() {
                let buffer = end.memory(len);
                end.meet();
                let read = end.read(remotes[round % 2], &[buffer]);
                let echo = end.vi.post(Send, end.descriptor(VIP_CONTROL_QFENCE, &[buffer]));
                end.sent(read, READ);
                end.sent(echo, SENT);
            }
        },
        |end| {
            let sources = KINDS.map(|kind| kind(end, 200 * KIB).tell(end.peer));
            for (round, len) in rounds() {
                let inbox = end.memory(len);
                let receive = end.recv(&[inbox]);
                sources[round % 2].part(0, len).fill(round);
                end.meet();
                end.received(receive, RECEIVED);
                inbox.assert_holds(round);
            }
        },
    );
}

fn hundreds_of_reads_in_both_directions(level: u16) {
    const PIECE: usize = 9 * KIB;
    let read_all = |end: &End| {
        end.target(300 * PIECE).fill(4).tell(end.peer);
        let (remote, memory) = (Segment::hear(end.peer), end.memory(300 * PIECE));
        let read = |index| {
            end.read(remote.part(index * PIECE, PIECE), &[memory.part(index * PIECE, PIECE)])
        };
        for read in (0..300).map(read).collect::<Vec<_>>() {
            end.sent(read, READ);
        }
        memory.assert_holds(4);
    };
    connected(level, read_all, read_all);
}
