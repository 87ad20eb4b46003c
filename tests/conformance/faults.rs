//! The fault table: what the target and the initiator see, and whether the connection survives.

use vipl_tests::ffi::*;

suite! {
    ALL => [
        no_receive_is_posted,
        a_receive_is_too_small,
        a_receive_is_bad,
        a_write_is_refused,
        a_write_with_immediate_data_is_refused,
        a_local_segment_is_bad,
        a_message_is_too_long_for_the_vi,
        a_descriptor_is_malformed,
        a_descriptor_is_misplaced,
        a_descriptor_is_deregistered_while_posted,
    ];
    RELIABLE => [a_read_is_refused, nothing_is_delivered_after_a_fault];
    UNRELIABLE => [an_unreliable_vi_cannot_read];
}

/// Small transfers go through the pipe, and large ones may go directly.
const LENGTHS: [usize; 2] = [64, 100 * KIB];

/// Only under Reliable Reception does the initiator hear of a fault at the target.
#[track_caller]
fn expect_remote_fault(end: &End, descriptor: Desc, success: u32, fault: u32) {
    let status = end.vi.take(Send, descriptor);
    match end.level {
        RECEPTION => assert_eq!(status, success | fault),
        // The connection may break before the last of a long message has left. The initiator of a
        // write cannot tell how much of it had landed by then.
        DELIVERY if descriptor.len() > 8 * KIB && status != success => {
            assert_eq!(status, success | if success == WRITTEN { IN_DOUBT } else { FLUSHED })
        }
        _ => assert_eq!(status, success),
    }
}

fn no_receive_is_posted(level: u16) {
    connected(
        level,
        |end| {
            let (remote, data) = (Segment::hear(end.peer), end.memory(8).fill(1));
            expect_remote_fault(end, end.send(&[data]), SENT, VIP_STATUS_REMOTE_DESC_ERROR);
            end.recover();
            let write = end.write_and_announce(remote, &[data], 1);
            expect_remote_fault(end, write, WRITTEN, VIP_STATUS_REMOTE_DESC_ERROR);
            end.after_fault();
        },
        |end| {
            end.target(8).tell(end.peer);
            end.expect_error(VIP_ERROR_RECVQ_EMPTY, end.vi);
            end.recover();
            end.expect_error(VIP_ERROR_RECVQ_EMPTY, end.vi);
            end.after_fault();
        },
    );
}

/// Sends a message of each length to each receive that `receives` makes, which must fail.
fn bad_receives(level: u16, count: usize, receive: impl Fn(&End, usize, usize) -> (Desc, u32)) {
    let rounds = || LENGTHS.into_iter().flat_map(|len| (0..count).map(move |kind| (len, kind)));
    connected(
        level,
        |end| {
            for (len, _) in rounds() {
                end.meet();
                let send = end.send(&[end.memory(len)]);
                expect_remote_fault(end, send, SENT, VIP_STATUS_REMOTE_DESC_ERROR);
                end.recover();
            }
        },
        |end| {
            for (len, kind) in rounds() {
                let (receive, fault) = receive(end, len, kind);
                end.vi.post(Recv, receive);
                end.meet();
                end.received(receive, RECEIVED | fault);
                end.recover();
            }
        },
    );
}

fn a_receive_is_too_small(level: u16) {
    bad_receives(level, 1, |end, len, _| {
        (end.descriptor(0, &[end.memory(len - 1)]), VIP_STATUS_LENGTH_ERROR)
    });
}

/// Segments that a VI may not use: a stale handle, a byte past either end, and another tag.
fn bad_segment(end: &End, len: usize, kind: usize, target: bool) -> Segment {
    let (range, other_tag) =
        (Segment::unregistered(len + 2).part(1, len), get!(VipCreatePtag(end.handle)));
    let good = end.register(range, if kind == 3 { other_tag } else { end.ptag }, target, target);
    match kind {
        0 => end.deregister(good),
        1 => return good.part(1, len),
        2 => return Segment { address: good.address - 1, ..good },
        _ => {}
    }
    good
}

fn a_receive_is_bad(level: u16) {
    bad_receives(level, 5, |end, len, kind| match kind {
        4 => {
            let segments = [end.memory(len); 2];
            (end.descriptor(VIP_CONTROL_OP_RDMAWRITE, &segments), VIP_STATUS_FORMAT_ERROR)
        }
        _ => {
            (end.descriptor(0, &[bad_segment(end, len, kind, false)]), VIP_STATUS_PROTECTION_ERROR)
        }
    });
}

/// The target offers memory that is closed in each way, and must find it untouched.
fn refused_rdma(
    level: u16,
    is_write: bool,
    initiate: impl Fn(&End, Segment),
    observe: impl Fn(&End),
) {
    let rounds = || (0..6).map(|kind| (LENGTHS[kind % 2], kind)).chain([(LENGTHS[0], 1)]);
    connected(
        level,
        |end| {
            for _ in rounds() {
                initiate(end, Segment::hear(end.peer));
                end.recover();
            }
        },
        |end| {
            for (len, kind) in rounds() {
                let mut attributes = end.vi_attributes(level);
                let target = match kind {
                    4 => end.register(Segment::unregistered(len), end.ptag, !is_write, is_write),
                    5 => end.target(len),
                    _ => bad_segment(end, len, kind, true),
                };
                let enable = if is_write {
                    &mut attributes.EnableRdmaWrite
                } else {
                    &mut attributes.EnableRdmaRead
                };
                *enable = (kind != 5).into();
                ok!(VipSetViAttributes(end.vi.0, &mut attributes));
                target.tell(end.peer);
                observe(end);
                end.recover();
                target.assert_zero();
            }
        },
    );
}

fn a_write_is_refused(level: u16) {
    let initiate = |end: &End, remote: Segment| {
        let write = end.write(remote, &[end.memory(remote.len).fill(1)]);
        expect_remote_fault(end, write, WRITTEN, VIP_STATUS_RDMA_PROT_ERROR);
    };
    refused_rdma(level, true, initiate, |end| _ = end.expect_error(VIP_ERROR_RDMAW_PROT, end.vi));
}

fn a_write_with_immediate_data_is_refused(level: u16) {
    let initiate = |end: &End, remote: Segment| {
        end.meet();
        let write = end.write_and_announce(remote, &[end.memory(remote.len).fill(1)], 1);
        expect_remote_fault(end, write, WRITTEN, VIP_STATUS_RDMA_PROT_ERROR);
    };
    refused_rdma(level, true, initiate, |end| {
        let receive = end.recv(&[]);
        end.meet();
        end.received(receive, ANNOUNCED | VIP_STATUS_PROTECTION_ERROR);
    });
}

fn a_read_is_refused(level: u16) {
    let initiate = |end: &End, remote: Segment| {
        let memory = end.memory(remote.len).fill(1);
        end.sent(end.read(remote, &[memory]), READ | VIP_STATUS_RDMA_PROT_ERROR);
        memory.assert_holds(1);
    };
    refused_rdma(level, false, initiate, |end| _ = end.expect_error(VIP_ERROR_RDMAR_PROT, end.vi));
}

/// Posts each descriptor that `make` builds. It fails here, and the peer's receive gets nothing.
fn local_faults(level: u16, count: usize, make: impl Fn(&End, usize) -> (Desc, u32)) {
    let short = |nic: &Nic| {
        let attributes = VIP_VI_ATTRIBUTES { MaxTransferSize: 32_768, ..nic.vi_attributes(level) };
        nic.vi_with(attributes, [null_mut(); 2])
    };
    connected_with(
        level,
        short,
        |end| {
            for kind in 0..count {
                let (descriptor, status) = make(end, kind);
                end.meet();
                end.sent(end.vi.post(Send, descriptor), status);
                let next = end.vi.post(Send, end.descriptor(0, &[]).with_immediate(7));
                end.sent(next, if level == UNRELIABLE { SENT } else { SENT | FLUSHED });
                end.recover();
            }
        },
        |end| {
            for _ in 0..count {
                let receive = end.recv(&[end.memory(64 * KIB)]);
                end.meet();
                end.received(
                    receive,
                    RECEIVED | if level == UNRELIABLE { VIP_STATUS_IMMEDIATE } else { FLUSHED },
                );
                end.recover();
            }
        },
    );
}

fn a_local_segment_is_bad(level: u16) {
    local_faults(level, 5, |end, kind| {
        let segments = [end.memory(8), bad_segment(end, 64, kind % 4, false)];
        let (control, success) =
            if kind == 4 { (VIP_CONTROL_OP_RDMAWRITE, WRITTEN) } else { (0, SENT) };
        (end.descriptor(control, &segments), success | VIP_STATUS_PROTECTION_ERROR)
    });
}

fn a_message_is_too_long_for_the_vi(level: u16) {
    local_faults(level, 1, |end, _| {
        (end.descriptor(0, &[end.memory(32_768), end.memory(1)]), SENT | VIP_STATUS_LENGTH_ERROR)
    });
}

fn a_descriptor_is_malformed(level: u16) {
    local_faults(level, 5, |end, kind| {
        let (control, segments, success) = [
            (VIP_CONTROL_OP_RESERVED, 1, SENT),
            (0x0010, 1, SENT),
            (VIP_CONTROL_OP_SENDRECV, 253, SENT),
            (VIP_CONTROL_OP_RDMAWRITE, 254, WRITTEN),
            (VIP_CONTROL_OP_RDMAWRITE, 0, WRITTEN),
        ][kind];
        (end.descriptor(control, &vec![end.memory(1); segments]), success | VIP_STATUS_FORMAT_ERROR)
    });
}

fn an_unreliable_vi_cannot_read(level: u16) {
    local_faults(level, 1, |end, _| {
        (
            end.descriptor(VIP_CONTROL_OP_RDMAREAD, &[end.memory(8); 2]),
            READ | VIP_STATUS_FORMAT_ERROR,
        )
    });
}

fn a_descriptor_is_misplaced(level: u16) {
    connected(
        level,
        |end| {
            let rooms = [end.memory(128).part(8, 64), Segment::unregistered(64), end.memory(40)];
            for (room, queue) in rooms.into_iter().zip([Send, Recv, Send]) {
                let descriptor = Desc::new(room, 0, &[end.memory(8)]);
                descriptor.control().Status = 0x55;
                end.vi.post(queue, descriptor);
                let error = end.expect_error(VIP_ERROR_POST_DESC, end.vi);
                assert_eq!(
                    (error.DescriptorPtr, error.ResourceCode),
                    (descriptor.pointer, VIP_RESOURCE_DESCRIPTOR)
                );
                end.expect_error(VIP_ERROR_CONN_LOST, end.vi);
                assert_eq!(descriptor.status(), 0x55, "it must not be written");
                let (state, _, empty) = end.vi.query();
                assert_eq!((state, empty), (VIP_STATE_ERROR, [VIP_TRUE; 2]));
                end.vi.disconnect();
                end.join(end.vi);
            }
        },
        |end| {
            for _ in 0..3 {
                end.expect_error(VIP_ERROR_CONN_LOST, end.vi);
                end.vi.disconnect();
                end.join(end.vi);
            }
        },
    );
}

fn a_descriptor_is_deregistered_while_posted(level: u16) {
    connected(
        level,
        |end| {
            end.meet();
            expect_remote_fault(end, end.send(&[]), SENT, VIP_STATUS_REMOTE_DESC_ERROR);
            end.after_fault();
        },
        |end| {
            let room = end.memory(64);
            let receive = end.vi.post(Recv, Desc::new(room, 0, &[]));
            end.deregister(room);
            room.protect(libc::PROT_NONE);
            end.meet();
            assert_eq!(
                end.expect_error(VIP_ERROR_COMP_PROT, end.vi).DescriptorPtr,
                receive.pointer
            );
            assert_eq!(end.vi.wait(Recv, PATIENCE), (VIP_DESCRIPTOR_ERROR, receive.pointer));
            end.after_fault();
        },
    );
}

fn nothing_is_delivered_after_a_fault(level: u16) {
    connected(
        level,
        |end| {
            let (remote, data) = (Segment::hear(end.peer), end.memory(8).fill(1));
            end.sent(end.write(remote.part(0, 8), &[data]), WRITTEN);
            end.settle();
            end.meet();
            let (good, bad) = (end.send(&[data.part(0, 4)]), end.send(&[data]));
            let later = [end.write(remote.part(8, 8), &[data]), end.send(&[data])];
            end.sent(good, SENT);
            expect_remote_fault(end, bad, SENT, VIP_STATUS_REMOTE_DESC_ERROR);
            for descriptor in later {
                assert!(end.vi.take(Send, descriptor) & FLUSHED != 0 || level == DELIVERY);
            }
            end.after_fault();
            end.meet();
        },
        |end| {
            let target = end.target(16).tell(end.peer);
            end.settle();
            let [good, bad, later] = [4, 4, 8].map(|len| end.recv(&[end.memory(len)]));
            end.meet();
            end.received(good, RECEIVED);
            end.received(bad, RECEIVED | VIP_STATUS_LENGTH_ERROR);
            end.received(later, RECEIVED | FLUSHED);
            end.after_fault();
            end.meet();
            target.part(8, 8).assert_zero();
        },
    );
}
