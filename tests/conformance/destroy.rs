//! The steps of `VipDestroyVi` in their order, the joins, the counts, and closing a NIC.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Barrier, mpsc};

use vipl_tests::{open_fds, threads};

use crate::completion::Calls;
use crate::connecting::request_peer;
use vipl_tests::ffi::*;

suite! {
    ALL => [a_vi_that_is_not_idle_is_refused, disconnect_drain_and_destroy_succeed_under_waiters];
    [
        a_dead_handle_is_refused,
        a_connection_attempt_is_a_reference,
        a_blocked_caller_is_a_reference,
        descriptors_are_refused_send_queue_first,
        notify_threads_start_on_first_use_and_are_joined,
        a_running_handler_is_waited_for,
        a_handler_destroys_its_own_vi,
        two_handlers_destroy_each_others_vis,
        a_handler_closes_its_nic,
        a_key_destructor_closes_the_nic_while_its_thread_is_joined,
        a_key_destructor_and_a_handler_destroy_each_others_vis,
        no_error_handler_starts_after_a_destroy,
        counts_on_cqs_and_tags_are_dropped,
        closing_wakes_every_waiter,
        closing_releases_all_and_touches_nothing,
    ]
}

fn refusal(vi: Vi, code: VIP_RETURN, reason: &str) {
    let before = vi.query();
    gives!(code, VipDestroyVi(vi.0));
    assert!(last_error().contains(reason), "{}", last_error());
    assert_eq!(vi.query(), before, "a refusal changes nothing");
}

fn await_threads(count: usize) {
    until("threads to end", || (threads() == count).then_some(()));
}

/// Has `handler` run on the notify thread of the VI's send queue, for a send that is flushed.
fn on_notify_thread(nic: &Nic, vi: Vi, handler: impl FnOnce() + 'static) {
    unsafe extern "C" fn run(
        context: VIP_PVOID,
        _: VIP_PVOID,
        _: VIP_PVOID,
        _: *mut VIP_DESCRIPTOR,
    ) {
        call!(Box::from_raw(context.cast::<Box<dyn FnOnce()>>()))();
    }
    let handler: Box<Box<dyn FnOnce()>> = Box::new(Box::new(handler));
    vi.post(Send, nic.descriptor(0, &[]));
    ok!(VipSendNotify(vi.0, Box::into_raw(handler).cast(), Some(run)));
}

fn a_dead_handle_is_refused() {
    let nic = Nic::open();
    let vi = nic.vi(DELIVERY);
    ok!(VipDestroyVi(vi.0));
    let successor = nic.vi(DELIVERY);
    for handle in [vi.0, null_mut(), nic.cq(), nic.handle] {
        gives!(VIP_INVALID_PARAMETER, VipDestroyVi(handle));
    }
    ok!(VipDestroyVi(successor.0));
}

fn a_connection_attempt_is_a_reference() {
    let nic = Nic::open();
    let vi = nic.vi(DELIVERY);
    vi.post(Recv, nic.descriptor(0, &[]));
    request_peer(&nic, vi, ["a", "b"], VIP_INFINITE);
    refusal(vi, VIP_ERROR_RESOURCE, "connection attempt");
    vi.destroy();
}

fn a_blocked_caller_is_a_reference() {
    let nic = Nic::open();
    let vi = nic.vi(DELIVERY);
    vi.post(Recv, nic.descriptor(0, &[]));
    let waiter = blocked(move || vi.wait(Recv, VIP_INFINITE).0);
    refusal(vi, VIP_ERROR_RESOURCE, "blocked");
    vi.disconnect();
    ok!(VipDestroyVi(vi.0));
    assert_eq!(waiter.join().unwrap(), VIP_DESCRIPTOR_ERROR);
}

fn a_vi_that_is_not_idle_is_refused(level: u16) {
    connected(
        level,
        |end| {
            end.recv(&[]);
            refusal(end.vi, VIP_INVALID_STATE, "not idle");
            end.meet();
            end.vi.await_state(VIP_STATE_ERROR);
            refusal(end.vi, VIP_INVALID_STATE, "not idle");
            end.vi.destroy();
        },
        |end| {
            end.meet();
            end.vi.destroy();
        },
    );
}

fn descriptors_are_refused_send_queue_first() {
    let nic = Nic::open();
    let vi = nic.vi(DELIVERY);
    let [send, _] = [Send, Recv].map(|queue| vi.post(queue, nic.descriptor(0, &[])));
    refusal(vi, VIP_INVALID_STATE, "send queue still holds 1");
    vi.take(Send, send);
    refusal(vi, VIP_INVALID_STATE, "receive queue still holds 1");
    vi.disconnect();
    refusal(vi, VIP_INVALID_STATE, "receive queue still holds 1");
    assert_eq!(vi.done(Recv).0, VIP_DESCRIPTOR_ERROR);
    ok!(VipDestroyVi(vi.0));
}

fn disconnect_drain_and_destroy_succeed_under_waiters(level: u16) {
    let run = |end: &End| {
        for _ in 0..3 {
            let vi = end.join(end.nic.vi(level));
            (0..4).for_each(|_| _ = vi.post(Recv, end.descriptor(0, &[])));
            let waiters = [(); 2].map(|()| blocked(move || vi.wait(Recv, VIP_INFINITE).0));
            end.meet();
            vi.destroy();
            for waiter in waiters {
                assert_eq!(waiter.join().unwrap(), VIP_DESCRIPTOR_ERROR);
            }
        }
    };
    connected(level, run, run);
}

fn notify_threads_start_on_first_use_and_are_joined() {
    let (nic, calls) = (Nic::open(), Calls::new());
    let (vi, cq, before) = (nic.vi(DELIVERY), nic.cq(), threads());
    for (queue, started) in [(Send, 1), (Send, 1), (Recv, 2)] {
        assert_eq!(calls.notify(vi, queue, 0), VIP_SUCCESS);
        assert_eq!(threads(), before + started);
    }
    calls.notify_cq(cq, 0);
    assert_eq!(threads(), before + 3);
    ok!(VipDestroyVi(vi.0));
    await_threads(before + 1);
    ok!(VipDestroyCQ(cq));
    await_threads(before);
    calls.assert_none();
}

fn a_running_handler_is_waited_for() {
    let nic = Nic::open();
    let (vi, handle, ptag) = (nic.vi(DELIVERY), nic.handle, get!(VipCreatePtag(nic.handle)));
    let (gate, returned) = (Arc::new(Barrier::new(2)), Arc::new(AtomicBool::new(false)));
    let (own_gate, own_flag) = (gate.clone(), returned.clone());
    on_notify_thread(&nic, vi, move || {
        own_gate.wait();
        own_gate.wait();
        // The destroy must be joining without the NIC mutex, with the handle already dead.
        ok!(VipDestroyPtag(handle, ptag));
        assert_eq!(vi.done(Send).0, VIP_INVALID_PARAMETER);
        own_flag.store(true, SeqCst);
    });
    gate.wait();
    let destroyer = blocked(move || (call!(VipDestroyVi(vi.0)), returned.load(SeqCst)));
    gate.wait();
    assert_eq!(destroyer.join().unwrap(), (VIP_SUCCESS, true));
}

/// Checks that `count` handlers each report success.
fn expect_successes(results: mpsc::Receiver<VIP_RETURN>, count: usize) {
    for _ in 0..count {
        assert_eq!(results.recv_timeout(vipl_tests::PATIENCE), Ok(VIP_SUCCESS));
    }
}

fn a_handler_destroys_its_own_vi() {
    let (nic, (sender, results)) = (Nic::open(), mpsc::channel());
    let (vi, before) = (nic.vi(DELIVERY), threads());
    on_notify_thread(&nic, vi, move || sender.send(call!(VipDestroyVi(vi.0))).unwrap());
    expect_successes(results, 1);
    await_threads(before);
}

fn two_handlers_destroy_each_others_vis() {
    let (nic, (sender, results)) = (Nic::open(), mpsc::channel());
    let (vis, gate, before) =
        ([(); 2].map(|()| nic.vi(DELIVERY)), Arc::new(Barrier::new(2)), threads());
    for (own, other) in [(vis[0], vis[1]), (vis[1], vis[0])] {
        let (gate, sender) = (gate.clone(), sender.clone());
        on_notify_thread(&nic, own, move || {
            gate.wait();
            sender.send(call!(VipDestroyVi(other.0))).unwrap();
        });
    }
    expect_successes(results, 2);
    await_threads(before);
}

fn a_handler_closes_its_nic() {
    let (before, (sender, results)) = (threads(), mpsc::channel());
    let nic = Nic::open();
    let handle = nic.handle;
    on_notify_thread(&nic, nic.vi(DELIVERY), move || {
        sender.send(call!(VipCloseNic(handle))).unwrap()
    });
    expect_successes(results, 1);
    await_threads(before);
}

/// Has `destructor` run as the calling thread ends.
fn at_thread_exit(destructor: impl FnOnce() + 'static) {
    unsafe extern "C" fn run(value: VIP_PVOID) {
        call!(Box::from_raw(value.cast::<Box<dyn FnOnce()>>()))();
    }
    let (destructor, mut key): (Box<Box<dyn FnOnce()>>, _) = (Box::new(Box::new(destructor)), 0);
    assert_eq!(call!(libc::pthread_key_create(&mut key, Some(run))), 0);
    assert_eq!(call!(libc::pthread_setspecific(key, Box::into_raw(destructor).cast())), 0);
}

fn a_key_destructor_closes_the_nic_while_its_thread_is_joined() {
    let (before, (sender, results)) = (threads(), mpsc::channel());
    let (nic, gate) = (Nic::open(), Arc::new(Barrier::new(2)));
    let (handle, vi, own_gate) = (nic.handle, nic.vi(DELIVERY), gate.clone());
    on_notify_thread(&nic, vi, move || {
        own_gate.wait();
        at_thread_exit(move || {
            own_gate.wait();
            sender.send(call!(VipCloseNic(handle))).unwrap();
        });
    });
    gate.wait();
    let destroyer = blocked(move || call!(VipDestroyVi(vi.0)));
    gate.wait();
    expect_successes(results, 1);
    assert_eq!(destroyer.join().unwrap(), VIP_SUCCESS);
    await_threads(before);
}

fn a_key_destructor_and_a_handler_destroy_each_others_vis() {
    let (nic, (sender, results)) = (Nic::open(), mpsc::channel());
    let ([first, second], before) = ([(); 2].map(|()| nic.vi(DELIVERY)), threads());
    let gate = Arc::new(Barrier::new(2));
    let (own_gate, own_sender) = (gate.clone(), sender.clone());
    on_notify_thread(&nic, first, move || {
        at_thread_exit(move || own_sender.send(call!(VipDestroyVi(second.0))).unwrap());
        own_gate.wait();
    });
    on_notify_thread(&nic, second, move || {
        gate.wait();
        sender.send(call!(VipDestroyVi(first.0))).unwrap();
    });
    expect_successes(results, 2);
    await_threads(before);
}

fn no_error_handler_starts_after_a_destroy() {
    unsafe extern "C" fn report(context: VIP_PVOID, error: *mut VIP_ERROR_DESCRIPTOR) {
        let named = call!(&*context.cast::<mpsc::SyncSender<usize>>());
        named.send(call!((*error).ViHandle) as usize).unwrap();
    }
    let (nic, (sender, named)) = (Nic::open(), mpsc::sync_channel::<usize>(0));
    ok!(VipErrorCallback(nic.handle, Box::into_raw(Box::new(sender)).cast(), Some(report)));
    // The handler is held up in the first report, while the second waits behind it.
    let vis = [(); 3].map(|()| nic.vi(DELIVERY));
    for vi in vis {
        vi.post(Send, Desc::new(Segment::unregistered(64), 0, &[]));
    }
    vis[1].destroy();
    assert!(named.iter().take(2).eq([vis[0].0 as usize, vis[2].0 as usize]));
}

fn counts_on_cqs_and_tags_are_dropped() {
    let nic = Nic::open();
    let (shared, own, tag) = (nic.cq(), nic.cq(), get!(VipCreatePtag(nic.handle)));
    let attributes = VIP_VI_ATTRIBUTES { Ptag: tag, ..nic.vi_attributes(DELIVERY) };
    let [first, second] = [[shared, shared], [shared, own]].map(|cqs| nic.vi_with(attributes, cqs));
    let memory = nic.register(Segment::unregistered(1), tag, false, false);
    // A create that fails takes no count.
    let mut bad = VIP_VI_ATTRIBUTES { MaxTransferSize: VIP_ULONG::MAX, ..attributes };
    gives!(VIP_INVALID_MTU, VipCreateVi(nic.handle, &mut bad, shared, own, &mut null_mut()));

    for vi in [first, second] {
        gives!(VIP_ERROR_RESOURCE, VipDestroyCQ(shared));
        gives!(VIP_ERROR_RESOURCE, VipDestroyCQ(own));
        gives!(VIP_ERROR_RESOURCE, VipDestroyPtag(nic.handle, tag));
        ok!(VipDestroyVi(vi.0));
    }
    ok!(VipDestroyCQ(shared));
    ok!(VipDestroyCQ(own));
    gives!(VIP_ERROR_RESOURCE, VipDestroyPtag(nic.handle, tag));
    nic.deregister(memory);

    let vi = nic.vi_with(attributes, [null_mut(); 2]);
    gives!(VIP_ERROR_RESOURCE, VipDestroyPtag(nic.handle, tag));
    ok!(VipSetViAttributes(vi.0, &mut nic.vi_attributes(DELIVERY)));
    ok!(VipDestroyPtag(nic.handle, tag));
}

fn closing_wakes_every_waiter() {
    let nic = Nic::open();
    let (handle, cq, [receiving, pairing]) =
        (nic.handle, nic.cq(), [(); 2].map(|()| nic.vi(DELIVERY)));
    let (mut here, mut from) = (nic.here("server"), nic.here(""));
    receiving.post(Recv, nic.descriptor(0, &[]));
    request_peer(&nic, pairing, ["a", "b"], VIP_INFINITE);
    let waiters = [
        blocked(move || receiving.wait(Recv, VIP_INFINITE).0),
        blocked(move || call!(VipCQWait(cq, VIP_INFINITE, &mut null_mut(), &mut 0))),
        blocked(move || call!(VipConnectPeerWait(pairing.0, &mut Default::default()))),
        blocked(move || {
            call!(VipConnectWait(
                handle,
                here.raw(),
                VIP_INFINITE,
                from.raw(),
                &mut Default::default(),
                &mut null_mut()
            ))
        }),
    ];
    ok!(VipCloseNic(handle));
    assert_eq!(waiters.map(|waiter| waiter.join().unwrap()), [VIP_INVALID_PARAMETER; 4]);
}

fn closing_releases_all_and_touches_nothing() {
    let run = |peer: &Peer, join: fn(&Nic, Vi), is_second: bool| {
        let before = (open_fds(), threads());
        let (nic, bystander, calls) = (Nic::beside(peer), Nic::beside(peer), Calls::new());
        let (vi, kept, room) = (nic.vi(DELIVERY), bystander.vi(DELIVERY), nic.memory(4096));
        join(&nic, vi);
        join(&bystander, kept);
        vi.post(Recv, Desc::new(room, 0, &[room.part(64, 64)]));
        assert_eq!(calls.notify(vi, Send, 0), VIP_SUCCESS);
        let receive = kept.post(Recv, bystander.descriptor(0, &[]));
        peer.meet();
        if is_second {
            peer.meet();
            ok!(VipCloseNic(nic.handle));
        } else {
            room.protect(libc::PROT_NONE);
            ok!(VipCloseNic(nic.handle));
            peer.meet();
        }
        assert_eq!(vi.done(Recv).0, VIP_INVALID_PARAMETER);
        kept.expect(Send, kept.post(Send, bystander.descriptor(0, &[])), SENT);
        kept.expect(Recv, receive, RECEIVED);
        peer.meet();
        ok!(VipCloseNic(bystander.handle));
        await_threads(before.1);
        assert_eq!(open_fds(), before.0);
        calls.assert_none();
    };
    two(|peer| run(peer, Nic::connect, false), |peer| run(peer, Nic::accept, true));
}
