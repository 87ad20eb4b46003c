//! What stands in the way of a suspension, and what a suspension stands in the way of.

use std::sync::mpsc::channel;
use std::time::Duration;

use futures_lite::future::{block_on, poll_once};
use vipl::{Access, Address, ErrorKind, Nic, resume, suspend};
use vipl_tests::safe::*;
use vipl_tests::{PATIENCE, two};

suite! {
    [
        a_pending_notify,
        a_handler_cannot_suspend_and_one_that_has_run_is_no_obstacle,
        an_event_descriptor,
        a_shared_region,
        a_connection_being_made,
        a_blocked_call,
        a_waiting_future_is_no_obstacle,
        nothing_takes_a_resource_while_suspended,
    ]
}

/// Suspend is refused for this reason until `obstacle` is dropped.
#[track_caller]
fn refused_until_dropped<T>(obstacle: T, reason: &str) {
    fails(suspend(PATIENCE, None), ErrorKind::Resource, reason);
    drop(obstacle);
    suspend(PATIENCE, None).unwrap();
    resume().unwrap();
}

fn a_pending_notify() {
    let nic = nic();
    let vi = || nic.vi().create().unwrap();
    let (sender, receiver, cq, srq) = (vi(), vi(), nic.cq().unwrap(), nic.srq().unwrap());
    sender.notify_send(drop).unwrap();
    refused_until_dropped(sender, "Notify is pending");
    receiver.notify_recv(drop).unwrap();
    refused_until_dropped(receiver, "Notify is pending");
    cq.notify(drop).unwrap();
    refused_until_dropped(cq, "Notify is pending");
    srq.post(nic.buffer(1).unwrap()).unwrap();
    srq.notify_below(1, || ()).unwrap();
    refused_until_dropped(srq, "Notify is pending");
}

fn a_handler_cannot_suspend_and_one_that_has_run_is_no_obstacle() {
    let (start, nic) = (Holdings::now(), nic());
    let vi = nic.vi().create().unwrap();
    for _ in 0..2 {
        let (sender, results) = channel();
        vi.notify_send(move |_| sender.send(suspend(PATIENCE, None)).unwrap()).unwrap();
        vi.post_send(nic.buffer(1).unwrap()).unwrap();
        fails(results.recv().unwrap(), ErrorKind::Resource, "handler");
        suspend(PATIENCE, None).unwrap();
        start.assert_restored();
        resume().unwrap();
    }
}

fn an_event_descriptor() {
    let nic = nic();
    let vi = || nic.vi().create().unwrap();
    let (sender, receiver, cq, listener) = (vi(), vi(), nic.cq().unwrap(), nic.listen("").unwrap());
    sender.send_event_fd().unwrap();
    refused_until_dropped(sender, "event descriptor");
    receiver.recv_event_fd().unwrap();
    refused_until_dropped(receiver, "event descriptor");
    cq.event_fd().unwrap();
    refused_until_dropped(cq, "event descriptor");
    listener.event_fd().unwrap();
    refused_until_dropped(listener, "event descriptor");
}

fn a_shared_region() {
    let nic = nic();
    let _private = nic.region(8, Access::READ).unwrap();
    refused_until_dropped(nic.shared_region(8, Access::READ).unwrap(), "VipxAllocMem");
}

fn a_connection_being_made() {
    two(
        |peer| {
            let nic = nic();
            let listener = listen(peer, &nic);
            let request = listener.wait(PATIENCE).unwrap();
            refused_until_dropped(request, "connection request");
            let (vi, nobody) = (nic.vi().create().unwrap(), Address::new(nic.host(), "").unwrap());
            let mut attempt = Box::pin(vi.connect_peer_async("one", &nobody, None));
            assert!(block_on(poll_once(&mut attempt)).is_none());
            refused_until_dropped(attempt, "connection attempt");
        },
        |peer| {
            let vi = nic().vi().create().unwrap();
            fails(vi.connect(&address(peer), PATIENCE), ErrorKind::Rejected, "");
        },
    );
}

/// A call spins before it sleeps, and a suspension that comes first is let through.
fn await_refusal() {
    eventually("the call to block", || match suspend(PATIENCE, None) {
        Ok(()) => resume().map(|()| false).unwrap(),
        refused => {
            fails(refused, ErrorKind::Resource, "a call is blocked");
            true
        }
    });
}

fn a_blocked_call() {
    two(
        |peer| {
            let nic = nic();
            let (cq, listener) = (nic.cq().unwrap(), listen(peer, &nic));
            let (mut plain, bound) = (accept(&listener, &nic.vi()), nic.vi().send_cq(&cq).create());
            let while_blocked = |wait: &mut (dyn FnMut() + Send), release: &dyn Fn()| {
                std::thread::scope(|scope| {
                    scope.spawn(wait);
                    await_refusal();
                    release();
                });
            };
            while_blocked(&mut || expect(&nic, &mut plain, b"go"), &|| peer.meet());
            let post = || bound.as_ref().unwrap().post_send(nic.buffer(1).unwrap()).unwrap();
            while_blocked(&mut || _ = cq.wait(PATIENCE).unwrap(), &post);
            while_blocked(&mut || listener.wait(PATIENCE).unwrap().reject(), &|| peer.meet());
            suspend(PATIENCE, None).unwrap();
            resume().unwrap();
            peer.meet();
        },
        |peer| {
            let (nic, address) = (nic(), address(peer));
            let mut vi = connect(&address, &nic.vi());
            peer.meet();
            send(&nic, &mut vi, b"go");
            peer.meet();
            fails(nic.vi().create().unwrap().connect(&address, PATIENCE), ErrorKind::Rejected, "");
            peer.meet();
        },
    );
}

fn a_waiting_future_is_no_obstacle() {
    pair(
        |peer, nic, mut vi| {
            let mut receiving = Box::pin(vi.recv_async(nic.buffer(8).unwrap()));
            let checkpoint = async {
                suspend(PATIENCE, PATIENCE).unwrap();
                resume().unwrap();
                peer.meet();
            };
            let (message, ()) = block_on(futures_lite::future::zip(&mut receiving, checkpoint));
            assert_eq!(message.unwrap().data(), b"after");
        },
        |peer, nic, mut vi| {
            peer.meet();
            send(nic, &mut vi, b"after");
        },
    );
}

fn nothing_takes_a_resource_while_suspended() {
    #[track_caller]
    fn barred<T: std::fmt::Debug>(result: vipl::Result<T>) {
        fails(result, ErrorKind::InvalidState, "suspended");
    }
    let (start, nic) = (Holdings::now(), nic());
    let listener = nic.listen("kept").unwrap();
    fails(resume(), ErrorKind::InvalidState, "not suspended");
    fails(suspend(None, Duration::ZERO), ErrorKind::InvalidParameter, "millisecond");
    suspend(None, None).unwrap();
    let (vi, cq, srq) = (nic.vi().create().unwrap(), nic.cq().unwrap(), nic.srq().unwrap());
    vi.post_recv(nic.buffer(8).unwrap()).unwrap();
    barred(suspend(None, None));
    barred(Nic::new());
    barred(nic.listen("new"));
    barred(nic.shared_region(8, Access::READ));
    barred(nic.on_error(drop));
    barred(vi.connect(&Address::new(nic.host(), "kept").unwrap(), PATIENCE));
    barred(vi.notify_recv(drop));
    barred(vi.recv_event_fd());
    barred(cq.notify(drop));
    barred(cq.event_fd());
    barred(srq.notify_below(1, || ()));
    barred(listener.event_fd());
    start.assert_restored();
    resume().unwrap();
    vi.recv_event_fd().unwrap();
}
