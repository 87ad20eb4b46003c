//! Regions and tags: access ends when it is withdrawn, and goes by address at the time of transfer.

use vipl_tests::ffi::*;

suite! {
    ALL => [
        access_that_was_in_use_can_be_withdrawn,
        no_small_write_lands_after_deregistration,
        no_large_write_lands_after_deregistration,
        a_source_can_be_deregistered_in_mid_message,
        a_handle_follows_its_address_to_new_pages,
        constant_data_can_be_sent,
    ];
    RECEPTION => [a_null_tag_opens_other_tags_only_while_there_is_one];
    [
        attributes_are_queried_and_replaced,
        overlapping_regions_are_independent,
        a_restarted_process_issues_other_memory_handles,
    ]
}

fn access_that_was_in_use_can_be_withdrawn(level: u16) {
    let rounds = || (0..5).flat_map(|way| [(way, 64), (way, 48 * KIB)]);
    connected(
        level,
        |end| {
            for (_, len) in rounds() {
                let (remote, data) = (Segment::hear(end.peer), end.memory(len));
                // By the third, the writes go directly wherever they can.
                for _ in 0..3 {
                    end.sent(end.write(remote, &[data.fill(1)]), WRITTEN);
                    end.settle();
                }
                end.meet();
                end.vi.take(Send, end.write(remote, &[data.fill(2)]));
                end.recover();
            }
        },
        |end| {
            for (way, len) in rounds() {
                let mut vi = end.vi_attributes(level);
                ok!(VipSetViAttributes(end.vi.0, &mut vi));
                let target =
                    if way % 2 == 1 || way == 4 { end.allocated(len) } else { end.target(len) };
                target.tell(end.peer);
                (0..3).for_each(|_| end.settle());
                let closed = VIP_MEM_ATTRIBUTES { Ptag: end.ptag, ..Default::default() };
                let retagged = VIP_MEM_ATTRIBUTES {
                    Ptag: get!(VipCreatePtag(end.handle)),
                    EnableRdmaWrite: 1,
                    ..closed
                };
                let set = |mut attributes| {
                    ok!(VipSetMemAttributes(
                        end.handle,
                        target.pointer(),
                        target.handle,
                        &mut attributes
                    ))
                };
                vi.EnableRdmaWrite = VIP_FALSE;
                match way {
                    0 => end.deregister(target),
                    1 => set(closed),
                    2 => set(retagged),
                    3 => ok!(VipSetViAttributes(end.vi.0, &mut vi)),
                    _ => ok!(VipxFreeMem(end.handle, target.pointer(), target.handle)),
                }
                end.meet();
                end.expect_error(VIP_ERROR_RDMAW_PROT, end.vi);
                end.recover();
                if way != 4 {
                    target.assert_holds(1);
                }
            }
        },
    );
}

/// The peer writes without pause while the target deregisters.
fn deregister_under_writes(level: u16, len: usize) {
    connected(
        level,
        |end| {
            let (remote, data) = (Segment::hear(end.peer), end.memory(len).set(&vec![1; len]));
            let write = end.rdma(VIP_CONTROL_OP_RDMAWRITE, remote, &[data]);
            while end.vi.take(Send, end.vi.post(Send, write)) == WRITTEN {}
            end.meet();
        },
        |end| {
            let target = end.target(len).tell(end.peer);
            for _ in 0..5 {
                until("a write", || (target.last_byte() == 1).then_some(()));
                target.part(len - 1, 1).set(&[0]);
            }
            end.deregister(target);
            target.set(&vec![0; len]);
            end.expect_error(VIP_ERROR_RDMAW_PROT, end.vi);
            end.vi.disconnect();
            end.meet();
            target.assert_zero();
        },
    );
}

fn no_small_write_lands_after_deregistration(level: u16) {
    deregister_under_writes(level, 4 * KIB);
}

fn no_large_write_lands_after_deregistration(level: u16) {
    deregister_under_writes(level, MIB);
}

fn a_source_can_be_deregistered_in_mid_message(level: u16) {
    connected(
        level,
        |end| {
            let message = end.memory(8 * MIB).fill(1);
            end.meet();
            end.peer.stop();
            let send = end.send(&[message]);
            end.deregister(message);
            message.protect(libc::PROT_NONE);
            end.peer.resume();
            let status = end.vi.take(Send, send);
            assert!([SENT, SENT | VIP_STATUS_PROTECTION_ERROR].contains(&status), "{status:#x}");
            end.peer.tell((status == SENT).into());
            end.vi.disconnect();
        },
        |end| {
            let inbox = end.memory(8 * MIB);
            let receive = end.recv(&[inbox]);
            end.meet();
            // It arrives whole, or not at all.
            if end.peer.hear() == 1 {
                end.received(receive, RECEIVED);
                inbox.assert_holds(1);
            } else {
                end.received(receive, RECEIVED | FLUSHED);
            }
        },
    );
}

fn a_handle_follows_its_address_to_new_pages(level: u16) {
    // That setting is the program's promise that it never does this, so it registers again.
    let keeps_pages = std::env::var_os("VIPL_ZERO_COPY").is_some();
    let replace = |end: &End, memory: Segment| {
        if keeps_pages {
            end.deregister(memory);
        }
        memory.remap();
        if keeps_pages { end.register(memory, end.ptag, true, true) } else { memory }
    };
    connected(
        level,
        |end| {
            let mut source = end.memory(256 * KIB);
            for round in 0..4 {
                let remote = Segment::hear(end.peer);
                end.sent(end.write(remote, &[source.fill(round)]), WRITTEN);
                end.sent(end.send(&[source]), SENT);
                source = replace(end, source);
            }
        },
        |end| {
            let (mut target, mut inbox) = (end.target(256 * KIB), end.memory(256 * KIB));
            for round in 0..4 {
                let receive = end.recv(&[inbox]);
                target.tell(end.peer);
                end.received(receive, RECEIVED);
                target.assert_holds(round);
                inbox.assert_holds(round);
                (target, inbox) = (replace(end, target), replace(end, inbox));
            }
        },
    );
}

fn constant_data_can_be_sent(level: u16) {
    connected(
        level,
        |end| {
            let constant = Segment::unregistered(200 * KIB).fill(1);
            constant.protect(libc::PROT_READ);
            let constant = end.register(constant, end.ptag, true, false);
            let remote = Segment::hear(end.peer);
            end.sent(end.write(remote, &[constant]), WRITTEN);
            end.sent(end.send(&[constant]), SENT);
        },
        |end| {
            let inbox = end.memory(200 * KIB);
            let (receive, target) = (end.recv(&[inbox]), end.target(200 * KIB).tell(end.peer));
            end.received(receive, RECEIVED);
            inbox.assert_holds(1);
            target.assert_holds(1);
        },
    );
}

fn attributes_are_queried_and_replaced() {
    let nic = Nic::open();
    let (memory, tag) = (nic.memory(100), get!(VipCreatePtag(nic.handle)));
    let query =
        || -> VIP_MEM_ATTRIBUTES { get!(VipQueryMem(nic.handle, memory.pointer(), memory.handle)) };
    assert_eq!(query(), VIP_MEM_ATTRIBUTES { Ptag: nic.ptag, ..Default::default() });
    let mut wanted = VIP_MEM_ATTRIBUTES { Ptag: tag, EnableRdmaWrite: 7, EnableRdmaRead: 0 };
    ok!(VipSetMemAttributes(nic.handle, memory.pointer(), memory.handle, &mut wanted));
    wanted.EnableRdmaWrite = VIP_TRUE;
    assert_eq!(query(), wanted);

    let mut foreign = VIP_MEM_ATTRIBUTES { Ptag: Nic::open().ptag, ..Default::default() };
    gives!(
        VIP_INVALID_PTAG,
        VipSetMemAttributes(nic.handle, memory.pointer(), memory.handle, &mut foreign)
    );
    assert_eq!(query(), wanted);
    gives!(
        VIP_INVALID_PARAMETER,
        VipDeregisterMem(nic.handle, memory.part(1, 1).pointer(), memory.handle)
    );
    nic.deregister(memory);
    gives!(VIP_INVALID_PARAMETER, VipDeregisterMem(nic.handle, memory.pointer(), memory.handle));
}

fn overlapping_regions_are_independent() {
    connected(
        RECEPTION,
        |end| _ = end.sent(end.write(Segment::hear(end.peer), &[end.memory(64).fill(1)]), WRITTEN),
        |end| {
            let whole = end.target(4096);
            let inner = end.register(whole.part(100, 64), end.ptag, true, false);
            end.deregister(whole);
            inner.tell(end.peer);
            until("the write", || (inner.last_byte() == pattern(1, 64)[63]).then_some(()));
            inner.assert_holds(1);
        },
    );
}

fn a_null_tag_opens_other_tags_only_while_there_is_one(level: u16) {
    let untagged = |nic: &Nic| {
        let attributes = VIP_VI_ATTRIBUTES { Ptag: null_mut(), ..nic.vi_attributes(level) };
        nic.vi_with(attributes, [null_mut(); 2])
    };
    connected_with(
        level,
        untagged,
        |end| {
            let (remote, data) = (Segment::hear(end.peer), end.memory(48 * KIB));
            // By the third, the writes go directly wherever they can.
            for _ in 0..3 {
                end.sent(end.write(remote, &[data.fill(1)]), WRITTEN);
            }
            end.meet();
            end.meet();
            end.sent(end.write(remote, &[data.fill(2)]), WRITTEN | VIP_STATUS_RDMA_PROT_ERROR);
            end.recover();
            end.sent(end.send(&[data.part(0, 8).fill(3)]), SENT);
            end.meet();
            end.sent(end.write(remote, &[data.fill(4)]), WRITTEN);
            end.meet();
        },
        |end| {
            let target = end.allocated(48 * KIB).tell(end.peer);
            end.meet();
            let second = get!(VipCreatePtag(end.handle));
            end.meet();
            end.expect_error(VIP_ERROR_RDMAW_PROT, end.vi);
            target.assert_holds(1);
            end.recover();
            // The VI itself still posts from the region.
            end.received(end.recv(&[target.part(0, 8)]), RECEIVED);
            target.part(0, 8).assert_holds(3);
            ok!(VipDestroyPtag(end.handle, second));
            end.meet();
            end.meet();
            target.assert_holds(4);
        },
    );
}

/// Each child is forked from the same parent, as the workers of a server are.
fn a_restarted_process_issues_other_memory_handles() {
    let parents = Nic::open();
    let mut handles = vec![u64::from(parents.memory(8).handle)];
    ok!(VipCloseNic(parents.handle));
    for _ in 0..3 {
        two(
            |peer| handles.push(peer.hear()),
            |peer| peer.tell(Nic::open().memory(8).handle.into()),
        );
    }
    handles.sort();
    assert!(handles.windows(2).all(|pair| pair[0] != pair[1]), "{handles:?}");
}
