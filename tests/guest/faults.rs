//! Lost packets, stopped and killed peers, and devices that go away.

use vipl::CloseReason;
use vipl_tests::safe::pair;

use crate::rig::*;

suite! {
    [
        traffic_survives_packet_loss,
        a_cut_link_is_a_lost_connection,
        a_write_whose_acknowledgement_is_lost_lands_once,
        a_deregistration_that_waits_for_the_device_holds_no_lock,
        a_stopped_peer_holds_up_no_other_connection,
        a_sleeping_vi_is_woken_beside_one_that_is_polled,
        connections_that_end_in_mid_message_take_no_buffer_from_others,
        closing_leaves_no_verbs_object_and_no_thread,
        closing_spares_files_that_have_taken_the_numbers_of_its_fds,
        a_device_is_deleted_under_traffic,
        rust_is_told_that_the_link_was_lost,
        rust_is_told_that_the_device_failed,
    ]
}

fn counter(device: &str, name: &str) -> u64 {
    let folder = format!("/sys/class/infiniband/{device}/ports/1/hw_counters");
    // The kernel otherwise gives a reading that is up to 10 ms old.
    std::fs::write(format!("{folder}/lifespan"), "0").unwrap();
    std::fs::read_to_string(format!("{folder}/{name}")).unwrap().trim().parse().unwrap()
}

fn traffic_survives_packet_loss() {
    between("rxe1", "rxe0");
    with_loss("5%", || {
        let retries =
            || counter("rxe0", "completer_retry_err") + counter("rxe1", "completer_retry_err");
        let before = retries();
        both(RECEPTION, |end| {
            exercise(end, Nic::target, &[8, 40 * KIB]);
            exercise(end, Nic::allocated, &[8, 5000, 200 * KIB, 8]);
        });
        assert!(retries() > before, "no packet was sent again");
    });
}

fn a_cut_link_is_a_lost_connection() {
    between("rxe1", "rxe0");
    let cut = |end: &End| {
        with_loss("100%", || {
            end.sent(end.send(&[]), SENT | VIP_STATUS_TRANSPORT_ERROR);
            end.expect_error(VIP_ERROR_CONN_LOST, end.vi);
        })
    };
    connected(RECEPTION, cut, |end| _ = end.expect_error(VIP_ERROR_CONN_LOST, end.vi));
}

/// The target's packets are lost until the writer's device has given up.
fn a_write_whose_acknowledgement_is_lost_lands_once() {
    between("rxe1", "rxe0");
    connected(
        RECEPTION,
        |end| {
            let (remote, one) = (Segment::hear(end.peer), end.memory(8).set(&[1; 8]));
            end.sent(end.read(remote, &[end.memory(8)]), READ);
            shell("tc qdisc add dev veth0 root netem loss 100%");
            let write = end.write(remote, &[one]);
            end.meet();
            end.sent(write, WRITTEN | IN_DOUBT);
            shell("tc qdisc del dev veth0 root");
            end.meet();
        },
        |end| {
            let flag = end.allocated(8).tell(end.peer);
            until("the write", || flag.last_word() != 0);
            flag.set(&[0; 8]);
            end.meet();
            end.meet();
            flag.assert_zero();
        },
    );
}

fn a_deregistration_that_waits_for_the_device_holds_no_lock() {
    between("rxe1", "rxe0");
    zero_copy();
    connected(
        RECEPTION,
        |end| {
            let (remote, source) = (Segment::hear(end.peer), end.memory(4 * KIB).fill(1));
            end.sent(end.read(remote, &[end.memory(8)]), READ);
            let (nic, mut write, mut deregistering) = (Shared::new(end.handle), None, None);
            with_loss("100%", || {
                write = Some(end.write(remote, &[source]));
                let thread = deregistering.insert(std::thread::spawn(move || {
                    ok!(VipDeregisterMem(nic.get(), source.pointer(), source.handle));
                }));
                let query = || {
                    call!(VipQueryMem(
                        end.handle,
                        source.pointer(),
                        source.handle,
                        &mut Default::default()
                    ))
                };
                until("the deregistration to begin", || query() != VIP_SUCCESS);
                assert!((0..1000).all(|_| end.vi.state() == VIP_STATE_CONNECTED));
                assert!(!thread.is_finished());
            });
            deregistering.unwrap().join().unwrap();
            end.sent(write.unwrap(), WRITTEN);
            end.meet();
        },
        |end| {
            let target = end.target(4 * KIB).tell(end.peer);
            end.meet();
            target.assert_holds(1);
        },
    );
}

/// Eight connections use all their credits on a stopped peer, which has a buffer for each of them.
fn a_stopped_peer_holds_up_no_other_connection() {
    const LEN: usize = 60 * KIB;
    const EACH: usize = 3;
    let join = |end: &End| [(); 8].map(|()| end.join(end.nic.vi(DELIVERY)));
    let post = |end: &End, vis: [Vi; 8], queue, memory| -> Vec<_> {
        vis.repeat(EACH)
            .into_iter()
            .map(|vi| (vi, vi.post(queue, end.descriptor(0, &[memory]))))
            .collect()
    };
    connected(
        DELIVERY,
        |end| {
            let (vis, own) = (join(end), [(); 2].map(|()| end.nic.vi(DELIVERY)));
            let (handle, mut address, accepting) =
                (Shared::new(end.handle), end.here("own"), Shared::new(own[1].0));
            let waiter = std::thread::spawn(move || {
                let (mut from, mut attributes) = (Address::new(&[], &[]), Default::default());
                let request = get!(VipConnectWait(
                    handle.get(),
                    address.raw(),
                    PATIENCE,
                    from.raw(),
                    &mut attributes
                ));
                ok!(VipConnectAccept(request, accepting.get()));
            });
            assert_eq!(end.ask(own[0], b"", b"own").0, VIP_SUCCESS);
            waiter.join().unwrap();
            end.meet();
            end.peer.stop();
            let not_ready = counter("rxe0", "send_rnr_err");
            let (data, inbox) = (end.memory(LEN).fill(1), end.memory(LEN));
            let sends = post(end, vis, Send, data);
            let receive = own[1].post(Recv, end.descriptor(0, &[inbox]));
            own[0].expect(Send, own[0].post(Send, end.descriptor(0, &[data])), SENT);
            own[1].expect(Recv, receive, RECEIVED);
            inbox.assert_holds(1);
            end.peer.resume();
            sends.into_iter().for_each(|(vi, send)| _ = vi.expect(Send, send, SENT));
            assert_eq!(counter("rxe0", "send_rnr_err"), not_ready);
        },
        |end| {
            let (vis, inbox) = (join(end), end.memory(LEN));
            let receives = post(end, vis, Recv, inbox);
            end.meet();
            receives.into_iter().for_each(|(vi, receive)| _ = vi.expect(Recv, receive, RECEIVED));
            inbox.assert_holds(1);
        },
    );
}

/// With more VIs than workers, some share the polled one's completion queue. The server spins on a
/// VI that gets nothing, and makes no call on the others.
fn a_sleeping_vi_is_woken_beside_one_that_is_polled() {
    let join = |end: &End| [(); 4].map(|()| end.join(end.nic.vi(DELIVERY)));
    connected(
        DELIVERY,
        |end| {
            for vi in join(end).repeat(6) {
                end.peer.hear();
                vi.expect(Send, vi.post(Send, end.descriptor(0, &[])), SENT);
            }
        },
        |end| {
            let vis = join(end);
            end.recv(&[]);
            let poll = || assert_eq!(end.vi.done(Recv).0, VIP_NOT_DONE);
            for (round, vi) in vis.repeat(6).into_iter().enumerate() {
                let receive = vi.post(Recv, end.descriptor(0, &[]));
                (0..200).for_each(|_| poll());
                end.peer.tell(0);
                // In every third round, the polling stops just before the message comes.
                until("the message", || {
                    (round % 3 != 0).then(poll);
                    receive.status() != 0
                });
                vi.expect(Recv, receive, RECEIVED);
            }
        },
    );
}

/// Each of these messages loses its second packet, and its connection ends while the receiver's
/// device waits for that. Soft-RoCE then never completes the receive.
fn connections_that_end_in_mid_message_take_no_buffer_from_others() {
    between("rxe1", "rxe0");
    // The memory for them runs out unless each gives all of its own back.
    limit_locked_memory(MIB);
    let drop_last_packets = |drops: bool| {
        shell(match drops {
            true => {
                "tc qdisc add dev veth1 root handle 1: prio
                 tc qdisc add dev veth1 parent 1:3 netem loss 100%
                 tc filter add dev veth1 parent 1: protocol ip u32 match ip dport 4791 0xffff match u8 2 0xff at 28 flowid 1:3"
            }
            false => "tc qdisc del dev veth1 root",
        })
    };
    let run = |end: &End, sends: bool| {
        let data = end.memory(6 * KIB);
        if sends {
            drop_last_packets(true);
        }
        for _ in 0..12 {
            let vi = end.join(end.nic.vi(DELIVERY));
            let received = || counter("rxe0", "rcvd_pkts");
            let before = received();
            end.meet();
            if sends {
                vi.post(Send, end.descriptor(0, &[data]));
                vi.await_state(VIP_STATE_ERROR);
            } else {
                until("the first packet", || received() > before);
            }
            vi.destroy();
        }
        if sends {
            drop_last_packets(false);
        }
        end.meet();
        exercise(end, Nic::target, &[8, 40 * KIB]);
    };
    connected(DELIVERY, |end| run(end, true), |end| run(end, false));
}

fn closing_leaves_no_verbs_object_and_no_thread() {
    between("rxe1", "rxe0");
    let before = shell("rdma resource");
    both(DELIVERY, |end| {
        exercise(end, Nic::allocated, &[8, 100 * KIB]);
        assert_ne!(shell("rdma resource"), before);
        end.meet();
        ok!(VipCloseNic(end.handle));
        end.meet();
        assert_eq!((shell("rdma resource"), pinned_bytes()), (before.clone(), 0));
        until("the threads to end", || vipl_tests::threads() == 1);
    });
}

/// The program closes every fd, as a daemon does, and then fills the table with files of its own.
fn closing_spares_files_that_have_taken_the_numbers_of_its_fds() {
    const LAST: i32 = 1000;
    let nic = Nic::open();
    let vis = [(); 2].map(|()| nic.vi(DELIVERY));
    let own = nic.here("own");
    for vi in vis {
        ok!(VipConnectPeerRequest(vi.0, own.input(), own.input(), PATIENCE));
    }
    for vi in vis {
        ok!(VipConnectPeerWait(vi.0, &mut Default::default()));
    }
    assert_eq!(call!(libc::syscall(libc::SYS_close_range, 3, LAST, 0)), 0);
    for fd in 3..=LAST {
        assert_eq!(call!(libc::memfd_create(c"own".as_ptr(), 0)), fd);
    }
    call!(VipCloseNic(nic.handle));
    for fd in 3..=LAST {
        assert_eq!(
            call!(libc::lseek(fd, 0, libc::SEEK_END)),
            0,
            "fd {fd} was closed or written to"
        );
    }
}

fn a_device_is_deleted_under_traffic() {
    add_device(3);
    let run = |end: &End, deletes: bool| {
        end.allocated(100 * KIB).tell(end.peer);
        let (remote, data) = (Segment::hear(end.peer), end.memory(100 * KIB));
        let (write, receive) = (end.rdma(VIP_CONTROL_OP_RDMAWRITE, remote, &[data]), end.recv(&[]));
        end.sent(end.vi.post(Send, write), WRITTEN);
        end.meet();
        let deleter = deletes.then(|| std::thread::spawn(|| shell("rdma link delete rxe3")));
        until("the loss", || {
            (end.vi.take(Send, end.vi.post(Send, write)) != WRITTEN).then_some(())
        });
        end.received(receive, RECEIVED | FLUSHED);
        // One end may hear of the other's loss before it hears from the device.
        let was_first = end.next_error().ErrorCode == VIP_ERROR_CATASTROPHIC;
        if was_first {
            end.expect_error(VIP_ERROR_CONN_LOST, end.vi);
        }
        end.peer.tell(was_first.into());
        assert!(end.peer.hear() == 1 || was_first);
        // The deletion returns only once both processes have let go of the device.
        deleter.map(|thread| thread.join().unwrap());
        end.vi.destroy();
    };
    connected(DELIVERY, |end| run(end, true), |end| run(end, false));
    assert!(!shell("rdma link").contains("rxe3"));
}

fn rust_is_told_that_the_link_was_lost() {
    between("rxe1", "rxe0");
    pair(
        |peer, _, vi| {
            peer.meet();
            with_loss("100%", || {
                vi.post_send(vec![0; 8]).unwrap();
                assert_eq!(vi.wait_closed(vipl_tests::PATIENCE).unwrap(), CloseReason::LinkLost);
            });
            peer.meet();
        },
        |peer, _, _vi| (0..2).for_each(|_| peer.meet()),
    );
}

/// The peer is stopped, or its own loss might be heard of first.
fn rust_is_told_that_the_device_failed() {
    add_device(9);
    pair(
        |peer, _, vi| {
            peer.meet();
            peer.stop();
            let deleter = std::thread::spawn(|| shell("rdma link delete rxe9"));
            assert_eq!(vi.wait_closed(vipl_tests::PATIENCE).unwrap(), CloseReason::DeviceFailed);
            peer.resume();
            deleter.join().unwrap();
            peer.meet();
        },
        |peer, _, _vi| (0..2).for_each(|_| peer.meet()),
    );
}
