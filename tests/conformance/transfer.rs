//! Sends and receives.

use vipl_tests::ffi::*;

suite! {
    ALL => [
        every_size_arrives_whole,
        the_longest_message_arrives,
        gather_and_scatter_over_252_segments,
        immediate_data_and_empty_messages,
        mixed_messages_keep_their_order,
        descriptors_finish_with_no_call,
        two_ends_flood_each_other,
        posting_never_blocks_on_a_stopped_peer,
        flow_control_holds_a_message_past_the_grace,
    ];
    RECEPTION => [reception_completes_only_once_the_data_is_in_place];
    DELIVERY => [a_long_stream_of_ragged_messages_arrives];
    RELIABLE => [replies_pass_a_held_message];
}

fn every_size_arrives_whole(level: u16) {
    connected(
        level,
        |end| {
            let memory = end.memory(2 * MIB);
            for size in SIZES {
                end.meet();
                let send = end.send(&[memory.part(size % 5, size).fill(size)]);
                assert_eq!(end.sent(send, SENT).len(), size);
            }
        },
        |end| {
            for size in SIZES {
                let memory = end.memory(size + 67);
                let receive = end.recv(&[memory.part(3, size + 64)]);
                end.meet();
                assert_eq!(end.received(receive, RECEIVED).len(), size);
                memory.part(3, size).assert_holds(size);
                memory.part(0, 3).assert_zero();
                memory.part(3 + size, 64).assert_zero();
            }
        },
    );
}

fn the_longest_message_arrives(level: u16) {
    let longest = |end: &End| end.memory(end.attributes().MaxTransferSize as usize);
    connected(
        level,
        |end| {
            let message = longest(end).fill(1);
            end.meet();
            end.sent(end.send(&[message]), SENT);
        },
        |end| {
            let memory = longest(end);
            let receive = end.recv(&[memory]);
            end.meet();
            assert_eq!(end.received(receive, RECEIVED).len(), memory.len);
            memory.assert_holds(1);
        },
    );
}

fn gather_and_scatter_over_252_segments(level: u16) {
    // The pieces lie in falling order of address, and some are empty.
    let pieces = |memory: Segment, len: fn(usize) -> usize| -> Vec<_> {
        (0..252).map(|index| memory.part((251 - index) * KIB, len(index))).collect()
    };
    let joined = |pieces: &[Segment]| {
        pieces.iter().flat_map(|piece| piece.bytes()).copied().collect::<Vec<_>>()
    };
    let lengths: [fn(usize) -> usize; 2] = [|index| index % 3, |index| index % 7 * 150];
    connected(
        level,
        |end| {
            for len in lengths {
                let pieces = pieces(end.memory(252 * KIB).fill(1), len);
                end.peer.tell_bytes(&joined(&pieces));
                end.meet();
                end.sent(end.send(&pieces), SENT);
            }
        },
        |end| {
            for _ in lengths {
                let pieces = pieces(end.memory(252 * KIB), |index| index % 5 * 250);
                let (receive, message) = (end.recv(&pieces), end.peer.hear_bytes());
                end.meet();
                assert_eq!(end.received(receive, RECEIVED).len(), message.len());
                assert!(joined(&pieces).starts_with(&message));
            }
        },
    );
}

fn immediate_data_and_empty_messages(level: u16) {
    const VALUES: [u32; 3] = [0, 0x8000_0001, u32::MAX];
    connected(
        level,
        |end| {
            end.meet();
            for value in VALUES {
                let send = end.vi.post(Send, end.descriptor(0, &[]).with_immediate(value));
                assert_eq!(end.sent(send, SENT).control().ImmediateData, value);
            }
            end.sent(end.send(&[end.memory(1).part(0, 0)]), SENT);
        },
        |end| {
            let (flagged, plain) = (VALUES.map(|_| end.recv(&[])), end.recv(&[end.memory(8)]));
            end.meet();
            for (receive, value) in flagged.into_iter().zip(VALUES) {
                end.received(receive, RECEIVED | VIP_STATUS_IMMEDIATE);
                assert_eq!((receive.control().ImmediateData, receive.len()), (value, 0));
            }
            assert_eq!(end.received(plain, RECEIVED).len(), 0);
        },
    );
}

/// Mostly small messages, with a few large ones among them.
fn mixed(end: &End, count: usize) -> Vec<Segment> {
    let len = |index: usize| if index % 97 == 5 { 70_000 + index } else { 1 + index * 37 % 1500 };
    let mut rest = end.memory((0..count).map(len).sum());
    let cut = |index| {
        let piece = rest.part(0, len(index));
        rest = rest.part(piece.len, 0);
        piece
    };
    (0..count).map(cut).collect()
}

fn mixed_messages_keep_their_order(level: u16) {
    connected(
        level,
        |end| {
            let messages = mixed(end, 1500).into_iter().enumerate();
            end.meet();
            let sends: Vec<_> =
                messages.map(|(index, part)| end.send(&[part.fill(index)])).collect();
            for send in sends {
                end.sent(send, SENT);
            }
        },
        |end| {
            let receives: Vec<_> =
                mixed(end, 1500).into_iter().map(|part| (end.recv(&[part]), part)).collect();
            end.meet();
            for (index, (receive, part)) in receives.into_iter().enumerate() {
                assert_eq!(end.received(receive, RECEIVED).len(), part.len);
                part.assert_holds(index);
            }
        },
    );
}

/// It is long enough for shared memory to try each of its ways to copy.
fn a_long_stream_of_ragged_messages_arrives(level: u16) {
    let parts =
        |text: Segment, round: usize| [text.part(round, 70_001 + round), text.part(3 * round, MIB)];
    connected(
        level,
        |end| {
            let text = end.memory(2 * MIB).fill(1);
            for round in 0..62 {
                end.meet();
                end.sent(end.send(&parts(text, round)), SENT);
            }
        },
        |end| {
            let (text, inbox) = (end.memory(2 * MIB).fill(1), end.memory(2 * MIB));
            for round in 0..62 {
                let ([head, tail], receive) = (parts(text, round), end.recv(&[inbox]));
                end.meet();
                assert_eq!(end.received(receive, RECEIVED).len(), head.len + tail.len);
                inbox.part(0, head.len).assert_is(head.bytes());
                inbox.part(head.len, tail.len).assert_is(tail.bytes());
            }
        },
    );
}

fn descriptors_finish_with_no_call(level: u16) {
    const LENGTHS: [usize; 4] = [8, 8, 3 * MIB, 8];
    connected(
        level,
        |end| {
            end.meet();
            for send in LENGTHS.map(|len| end.send(&[end.memory(len).fill(len)])) {
                assert_eq!(send.await_status(), SENT);
            }
        },
        |end| {
            let receives = LENGTHS.map(|len| end.memory(len)).map(|part| (end.recv(&[part]), part));
            // Polling first makes the library count on its callers.
            (0..1000).for_each(|_| assert_eq!(end.vi.done(Recv), (VIP_NOT_DONE, null_mut())));
            end.meet();
            for (receive, part) in receives {
                assert_eq!(receive.await_status(), RECEIVED);
                part.assert_holds(part.len);
            }
        },
    );
}

fn two_ends_flood_each_other(level: u16) {
    let flood = |end: &End| {
        let (message, inbox) = (end.memory(60_000).fill(7), end.memory(100 * 60_000));
        let parts = (0..100).map(|index| inbox.part(index * 60_000, 60_000));
        let receives: Vec<_> = parts.map(|part| (end.recv(&[part]), part)).collect();
        end.meet();
        let sends: Vec<_> = (0..100).map(|_| end.send(&[message])).collect();
        for send in sends {
            end.sent(send, SENT);
        }
        for (receive, part) in receives {
            end.received(receive, RECEIVED);
            part.assert_is(message.bytes());
        }
    };
    connected(level, flood, flood);
}

fn posting_never_blocks_on_a_stopped_peer(level: u16) {
    connected(
        level,
        |end| {
            let message = end.memory(MIB).fill(1);
            end.meet();
            end.peer.stop();
            let sends = [(); 8].map(|()| end.send(&[message]));
            assert_eq!(sends[7].status(), 0, "the library must not buffer without bound");
            assert_eq!(end.vi.state(), VIP_STATE_CONNECTED);
            end.peer.resume();
            for send in sends {
                end.sent(send, SENT);
            }
        },
        |end| {
            let receives = [(); 8].map(|()| end.memory(MIB)).map(|part| (end.recv(&[part]), part));
            end.meet();
            for (receive, part) in receives {
                end.received(receive, RECEIVED);
                part.assert_holds(1);
            }
        },
    );
}

/// Returns once a message on a VI without flow control has waited out its grace.
fn outlast_the_grace(end: &End, sends: bool) {
    let vi = end.join(end.nic.vi(UNRELIABLE));
    if sends {
        vi.expect(Send, vi.post(Send, end.descriptor(0, &[])), SENT);
    } else {
        end.expect_error(VIP_ERROR_RECVQ_EMPTY, vi);
    }
    end.meet();
}

fn flow_control_holds_a_message_past_the_grace(level: u16) {
    connected(
        level | VIP_SERVICE_DFC,
        |end| {
            let sends = [8, 100 * KIB, 8].map(|len| end.send(&[end.memory(len).fill(len)]));
            outlast_the_grace(end, true);
            for send in sends {
                end.sent(send, SENT);
            }
        },
        |end| {
            outlast_the_grace(end, false);
            for part in [8, 100 * KIB, 8].map(|len| end.memory(len)) {
                end.received(end.recv(&[part]), RECEIVED);
                part.assert_holds(part.len);
            }
            end.assert_no_error();
        },
    );
}

fn reception_completes_only_once_the_data_is_in_place(level: u16) {
    connected(
        level,
        |end| {
            for len in [8, 300 * KIB] {
                end.meet();
                end.sent(end.send(&[end.memory(len).fill(len)]), SENT);
                end.meet();
            }
        },
        |end| {
            for part in [8, 300 * KIB].map(|len| end.memory(len)) {
                let receive = end.recv(&[part]);
                end.meet();
                end.meet();
                assert_eq!(receive.status(), RECEIVED);
                part.assert_holds(part.len);
            }
        },
    );
}

fn replies_pass_a_held_message(level: u16) {
    connected(
        level | VIP_SERVICE_DFC,
        |end| {
            let (remote, memory) = (Segment::hear(end.peer), end.memory(100 * KIB));
            end.sent(end.read(remote, &[memory]), READ);
            memory.assert_holds(2);
            end.received(end.recv(&[memory]), RECEIVED);
            end.received(end.recv(&[memory]), RECEIVED);
            memory.assert_holds(1);
        },
        |end| {
            let sends = [end.send(&[]), end.send(&[end.memory(100 * KIB).fill(1)])];
            end.target(100 * KIB).fill(2).tell(end.peer);
            for send in sends {
                end.sent(send, SENT);
            }
        },
    );
}
