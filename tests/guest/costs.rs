//! What traffic and connections cost, in calls and in pinned pages. Time means little in the guest.

use crate::rig::*;

suite! {
    [
        no_message_registers_memory,
        no_message_registers_allocated_memory,
        no_message_registers_memory_that_is_staged,
        a_region_is_pinned_once_and_unpinned_with_its_deregistration,
        two_hundred_connections_fit_the_default_limit,
        a_hundred_vis_share_a_few_domains_and_queues,
        zero_copy_needs_no_cpu_at_the_target,
        nor_does_its_static_memory,
        allocated_memory_needs_no_cpu_at_the_target,
        allocated_memory_needs_none_even_if_the_source_is_staged,
        rdma_needs_no_cpu_after_a_message_has_been_received,
        a_large_send_is_not_copied,
        an_offered_receive_needs_no_cpu,
        without_a_promise_of_order_the_target_stores_the_last_word,
    ]
}

fn registers_nothing_once_used(kind: fn(&Nic, usize) -> Segment) {
    const LENGTHS: [usize; 6] = [8, 512, 9 * KIB, 64 * KIB, 300 * KIB, 40 * KIB];
    both(RECEPTION, |end| {
        let buffers = Buffers::new(end, kind(end, 1200 * KIB));
        buffers.exchange(end, end.vi, 300 * KIB, 0);
        let before = counts().reg_mr;
        for (round, &len) in LENGTHS.iter().cycle().take(12).enumerate() {
            buffers.exchange(end, end.vi, len, round + 1);
        }
        assert_eq!(counts().reg_mr, before);
    });
}

fn no_message_registers_memory() {
    zero_copy();
    registers_nothing_once_used(Nic::target);
}

fn no_message_registers_allocated_memory() {
    registers_nothing_once_used(Nic::allocated);
}

fn no_message_registers_memory_that_is_staged() {
    registers_nothing_once_used(Nic::target);
}

fn a_region_is_pinned_once_and_unpinned_with_its_deregistration() {
    zero_copy();
    const REGION: usize = 16 * MIB;
    both(RECEPTION, |end| {
        let vis = [(); 16].map(|()| end.join(end.nic.vi(RECEPTION)));
        let (before, region) = (pinned_bytes(), end.target(REGION));
        let buffers = Buffers::new(end, region);
        vis.into_iter()
            .enumerate()
            .for_each(|(round, vi)| buffers.exchange(end, vi, 64 * KIB, round));
        let rise = pinned_bytes() - before;
        println!("16 VIs pin {} KiB for a region of {} KiB", rise / KIB, REGION / KIB);
        assert!((REGION..REGION + 256 * KIB).contains(&rise));
        end.deregister(region);
        assert_eq!(pinned_bytes(), before + rise - REGION);
    });
}

/// `TEST_VIPL_ROUNDS` asks for more.
fn two_hundred_connections_fit_the_default_limit() {
    let count = vipl_tests::setting("TEST_VIPL_ROUNDS").unwrap_or(200) as usize;
    limit_locked_memory(8 * MIB);
    both(DELIVERY, |end| {
        let (inboxes, source) = (end.memory(count * 2 * KIB), end.memory(2 * KIB));
        let inbox = |index: usize| inboxes.part(index * 2 * KIB, 2 * KIB);
        let connect = |index| {
            let vi = end.nic.vi(DELIVERY);
            (vi.post(Recv, end.descriptor(0, &[inbox(index)])), end.join(vi))
        };
        let vis: Vec<_> = (0..count).map(connect).collect();
        for (index, (receive, vi)) in vis.into_iter().enumerate() {
            vi.expect(Send, vi.post(Send, end.descriptor(0, &[source.fill(index)])), SENT);
            vi.expect(Recv, receive, RECEIVED);
            inbox(index).assert_holds(index);
        }
        println!("{count} connections pin {} KiB", pinned_bytes() / KIB);
    });
}

fn a_hundred_vis_share_a_few_domains_and_queues() {
    zero_copy();
    both(DELIVERY, |end| {
        let (cq, attributes) = (end.cq(), end.vi_attributes(DELIVERY));
        let vis = [(); 100].map(|()| end.join(end.vi_with(attributes, [cq; 2])));
        let target = end.target(8 * vis.len()).tell(end.peer);
        let (remote, source) = (Segment::hear(end.peer), end.memory(target.len).fill(1));
        for (index, vi) in vis.into_iter().enumerate() {
            let [remote, source] = [remote, source].map(|whole| whole.part(8 * index, 8));
            vi.post(Send, end.rdma(VIP_CONTROL_OP_RDMAWRITE, remote, &[source]));
        }
        for _ in vis {
            ok!(VipCQWait(cq, PATIENCE, &mut null_mut(), &mut 0));
        }
        until("the writes", || target.bytes() == source.bytes());
        let Counts { alloc_pd, create_cq, .. } = counts();
        assert!(alloc_pd == 2 && create_cq <= 4, "{:?}", counts());
    });
}

fn with_a_stopped_target(kind: fn(&Nic, usize) -> Segment) {
    between("rxe1", "rxe0");
    connected(
        RECEPTION,
        |end| {
            let remote = Segment::hear(end.peer);
            // The first use asks the target for its key.
            end.sent(end.read(remote, &[end.memory(8)]), READ);
            end.peer.stop();
            write_and_read_back(end, remote);
            end.peer.resume();
            end.meet();
        },
        |end| {
            let target = kind(end, MIB).tell(end.peer);
            end.meet();
            target.assert_holds(MIB);
        },
    );
}

fn zero_copy_needs_no_cpu_at_the_target() {
    zero_copy();
    limit_locked_memory(8 * MIB);
    with_a_stopped_target(Nic::target);
}

fn nor_does_its_static_memory() {
    zero_copy();
    static mut DATA: [u8; MIB] = [1; MIB];
    with_a_stopped_target(|nic, len| {
        nic.register(
            Segment { address: &raw mut DATA as usize, len, handle: 0 },
            nic.ptag,
            true,
            true,
        )
    });
}

fn allocated_memory_needs_no_cpu_at_the_target() {
    zero_copy();
    with_a_stopped_target(Nic::allocated);
}

fn allocated_memory_needs_none_even_if_the_source_is_staged() {
    with_a_stopped_target(Nic::allocated);
}

/// Below Reliable Reception, nothing else would acknowledge the message.
fn rdma_needs_no_cpu_after_a_message_has_been_received() {
    zero_copy();
    connected(
        DELIVERY,
        |end| {
            let remote = Segment::hear(end.peer);
            end.sent(end.read(remote, &[end.memory(8)]), READ);
            end.settle();
            let reply = end.recv(&[]);
            end.meet();
            end.received(reply, RECEIVED);
            end.peer.stop();
            write_and_read_back(end, remote);
            end.peer.resume();
        },
        |end| {
            end.target(64 * KIB).tell(end.peer);
            end.settle();
            end.meet();
            end.sent(end.send(&[]), SENT);
        },
    );
}

fn an_offered_receive_needs_no_cpu() {
    zero_copy();
    const LEN: usize = 64 * KIB;
    connected(
        DELIVERY,
        |end| {
            let (reply, data) = (end.recv(&[]), end.memory(LEN).fill(1));
            end.meet();
            end.sent(end.send(&[data]), SENT);
            end.received(reply, RECEIVED);
            end.peer.stop();
            // More than the pipe holds.
            for send in [(); 8].map(|()| end.send(&[data])) {
                end.sent(send, SENT);
            }
            end.peer.resume();
            end.meet();
        },
        |end| {
            let inboxes = [(); 9].map(|()| end.memory(LEN));
            let receives = inboxes.map(|inbox| end.recv(&[inbox]));
            end.meet();
            for (index, receive) in receives.into_iter().enumerate() {
                end.received(receive, RECEIVED);
                inboxes[index].assert_holds(1);
                if index == 0 {
                    end.sent(end.send(&[]), SENT);
                }
            }
            end.meet();
        },
    );
}

/// A read shows what the device alone has placed in the stopped target.
fn without_a_promise_of_order_the_target_stores_the_last_word() {
    set("FAKEHW", "bnxt_re");
    zero_copy();
    const LEN: usize = 64 * KIB;
    connected(
        DELIVERY,
        |end| {
            let (remote, sink) = (Segment::hear(end.peer), end.memory(LEN));
            let other = end.join(end.nic.vi(DELIVERY));
            let read = |vi: Vi| {
                let read = end.rdma(VIP_CONTROL_OP_RDMAREAD, remote, &[sink]);
                vi.expect(Send, vi.post(Send, read), READ);
            };
            read(end.vi);
            read(other);
            end.peer.stop();
            end.sent(end.write(remote, &[end.memory(LEN).set(&[1; LEN])]), WRITTEN);
            read(other);
            sink.assert_is(&[&[1; LEN - 8][..], &[0; 8]].concat());
            end.peer.resume();
            end.meet();
        },
        |end| {
            let target = end.target(LEN).tell(end.peer);
            end.join(end.nic.vi(DELIVERY));
            end.meet();
            until("the last word", || target.last_word() != 0);
        },
    );
}

/// The device has its own way to pinned pages, where the processor would fault.
fn a_large_send_is_not_copied() {
    zero_copy();
    both(RECEPTION, |end| {
        let (head, body, inbox) =
            (end.memory(4 * KIB), end.memory(196 * KIB), end.memory(200 * KIB));
        for (round, access) in
            [libc::PROT_READ | libc::PROT_WRITE, libc::PROT_NONE].into_iter().enumerate()
        {
            let memory = [head.fill(round), body.fill(round + 9), inbox];
            memory.iter().for_each(|memory| memory.protect(access));
            let receive = end.recv(&[inbox]);
            end.meet();
            end.sent(end.send(&[head, body]), SENT);
            end.received(receive, RECEIVED);
            memory.iter().for_each(|memory| memory.protect(libc::PROT_READ | libc::PROT_WRITE));
            inbox.assert_is(&[head.bytes(), body.bytes()].concat());
        }
    });
}
