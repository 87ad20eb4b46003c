//! Completion queues, notify handlers and the error handler.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::mpsc::{Sender, channel};
use std::sync::{Arc, Weak};
use std::task::{Context, Wake, Waker};

use vipl::{ErrorCode, ErrorKind, Fault, Vi, ViState, WorkQueue};
use vipl_tests::safe::*;
use vipl_tests::{PATIENCE, two};

suite! {
    "shm" => [
        a_cq_grows,
    ];
    [
        one_cq_serves_many_vis,
        a_queue_with_a_cq_is_waited_for_only_there,
        a_handler_renews_itself,
        a_drop_waits_for_a_running_handler,
        a_handler_may_drop_the_last_of_everything,
        a_handler_that_panics_stops_no_other,
        a_waker_that_panics_stops_no_other,
        the_error_handler_hears_what_no_descriptor_can_say,
        a_loss_is_reported_though_the_vi_and_its_nic_are_dropped_at_once,
    ]
}

fn one_cq_serves_many_vis() {
    const CLIENTS: u64 = 12;
    const ROUNDS: u64 = 20;
    two(
        |peer| {
            let nic = nic();
            let (cq, listener) = (nic.cq().unwrap(), listen(peer, &nic));
            assert_eq!(cq.poll(), None);
            let builder = nic.vi().send_cq(&cq).recv_cq(&cq);
            let vis = (0..CLIENTS).map(|_| accept(&listener, &builder));
            let vis: HashMap<_, _> = vis.map(|vi| (vi.id(), vi)).collect();
            vis.values().for_each(|vi| vi.post_recv(nic.buffer(8).unwrap()).unwrap());
            for _ in 0..2 * CLIENTS * ROUNDS {
                let entry = cq.wait(PATIENCE).unwrap();
                let vi = &vis[&entry.vi];
                match entry.queue {
                    WorkQueue::Recv => vi.post_send(vi.poll_recv().unwrap().into_buffer()),
                    WorkQueue::Send => vi.post_recv(vi.poll_send().unwrap().into_buffer()),
                }
                .unwrap();
            }
            fails(cq.wait(MOMENT), ErrorKind::Timeout, "completion");
            peer.meet();
        },
        |peer| {
            let (nic, address) = (nic(), address(peer));
            let mut vis: Vec<_> = (0..CLIENTS).map(|_| connect(&address, &nic.vi())).collect();
            for round in 0..ROUNDS as u8 {
                vis.iter_mut().zip(0..).for_each(|(vi, index)| send(&nic, vi, &[round, index]));
                vis.iter_mut().zip(0..).for_each(|(vi, index)| expect(&nic, vi, &[round, index]));
            }
            peer.meet();
        },
    );
}

fn a_queue_with_a_cq_is_waited_for_only_there() {
    let nic = nic();
    let cq = nic.cq().unwrap();
    let mut vi = nic.vi().send_cq(&cq).create().unwrap();
    let (work, error) = vi.send(nic.buffer_from(b"kept").unwrap()).unwrap_err().into_parts();
    assert_eq!((error.kind(), cq.poll()), (ErrorKind::Resource, None));
    fails(vi.wait_send(MOMENT), ErrorKind::Resource, "completion queue");
    fails(vi.notify_send(drop), ErrorKind::Resource, "completion queue");
    fails(vi.send_event_fd(), ErrorKind::Resource, "completion queue");
    let (sender, entries) = channel();
    cq.notify(move |entry| sender.send(entry).unwrap()).unwrap();
    vi.post_send(work).unwrap();
    let entry = entries.recv_timeout(PATIENCE).unwrap();
    assert_eq!((entry.vi, entry.queue, cq.poll()), (vi.id(), WorkQueue::Send, None));
    assert_eq!(vi.poll_send().unwrap().data(), b"kept");
}

fn a_cq_grows() {
    let nic = nic();
    let cq = nic.cq().unwrap();
    let vi = nic.vi().send_cq(&cq).create().unwrap();
    (0..5000).for_each(|_| vi.post_send(nic.buffer(0).unwrap()).unwrap());
    assert_eq!(std::iter::from_fn(|| cq.poll()).count(), 5000);
}

fn forward(vi: &Vi, weak: Weak<Vi>, numbers: Sender<u64>) {
    let handler = move |message: vipl::Completion| {
        if let (Ok(()), Some(vi)) = (message.status(), weak.upgrade()) {
            numbers.send(number(&message)).unwrap();
            vi.post_recv(message.into_buffer()).unwrap();
            forward(&vi, weak, numbers);
        }
    };
    vi.notify_recv(handler).unwrap();
}

fn a_handler_renews_itself() {
    pair(
        |peer, nic, vi| {
            let (vi, (sender, numbers)) = (Arc::new(vi), channel());
            vi.post_recv(nic.buffer(8).unwrap()).unwrap();
            forward(&vi, Arc::downgrade(&vi), sender);
            assert!(numbers.iter().take(200).eq(0..200));
            drop(vi);
            assert!(numbers.recv().is_err(), "the handler has gone with the VI");
            peer.meet();
        },
        |peer, nic, mut vi| {
            (0..200_u64).for_each(|number| send(nic, &mut vi, &number.to_le_bytes()));
            peer.meet();
        },
    );
}

fn a_drop_waits_for_a_running_handler() {
    let (nic, has_ended) = (nic(), Arc::new(AtomicBool::new(false)));
    let (vi, (sender, started), ended) = (nic.vi().create().unwrap(), channel(), has_ended.clone());
    let handler = move |_| {
        sender.send(()).unwrap();
        std::thread::sleep(MOMENT * 3);
        ended.store(true, SeqCst);
    };
    vi.notify_send(handler).unwrap();
    vi.post_send(nic.buffer(1).unwrap()).unwrap();
    started.recv().unwrap();
    drop(vi);
    assert!(has_ended.load(SeqCst));
}

fn a_handler_may_drop_the_last_of_everything() {
    two(
        |peer| {
            let (start, nic) = (Holdings::now(), nic());
            let vi = Arc::new(accept(&listen(peer, &nic), &nic.vi()));
            vi.post_recv(nic.buffer(8).unwrap()).unwrap();
            let owned = (vi.clone(), nic);
            vi.notify_recv(move |message| drop((message, owned))).unwrap();
            drop(vi);
            peer.meet();
            peer.meet();
            eventually("everything to go", || Holdings::now() == start);
        },
        |peer| {
            let nic = nic();
            let mut vi = connect(&address(peer), &nic.vi());
            peer.meet();
            send(&nic, &mut vi, b"go");
            await_state(&vi, ViState::Error);
            peer.meet();
        },
    );
}

fn a_handler_that_panics_stops_no_other() {
    let nic = nic();
    let (vi, (sender, statuses)) = (nic.vi().create().unwrap(), channel());
    let hook = std::panic::take_hook();
    vi.notify_send(|_| panic!("as planned")).unwrap();
    vi.notify_send(move |sent| sender.send(sent.status()).unwrap()).unwrap();
    (0..2).for_each(|_| vi.post_send(nic.buffer(1).unwrap()).unwrap());
    let status = statuses.recv_timeout(PATIENCE);
    std::panic::set_hook(hook);
    assert_eq!(status, Ok(Err(Fault::Flushed)));
    vi.destroy().unwrap();
}

fn a_waker_that_panics_stops_no_other() {
    /// As a payload, it panics once more when it is dropped.
    struct Fuse;

    impl Drop for Fuse {
        fn drop(&mut self) {
            panic!("as planned");
        }
    }

    struct Broken(Sender<()>);

    impl Wake for Broken {
        fn wake(self: Arc<Self>) {
            self.0.send(()).unwrap();
            std::panic::panic_any(Fuse);
        }
    }

    pair(
        |peer, nic, vi| {
            let ((woken, wakes), (sender, messages)) = (channel(), channel());
            // The last planned panic may come at any time, so they stay allowed.
            let hook = std::panic::take_hook();
            std::panic::set_hook(Box::new(move |panic| {
                let payload = panic.payload();
                if !payload.is::<Fuse>() && payload.downcast_ref() != Some(&"as planned") {
                    hook(panic);
                }
            }));
            vi.post_recv(nic.buffer(8).unwrap()).unwrap();
            let waker = Waker::from(Arc::new(Broken(woken)));
            let mut waits = [(); 2].map(|()| Box::pin(vi.wait_recv_async()));
            for wait in &mut waits {
                assert!(wait.as_mut().poll(&mut Context::from_waker(&waker)).is_pending());
            }
            peer.meet();
            let both_woken = [(); 2].map(|()| wakes.recv_timeout(PATIENCE));
            drop(waits);

            // Nobody polls, so only the progress thread can bring the second message.
            vi.post_recv(nic.buffer(8).unwrap()).unwrap();
            vi.wait_recv(PATIENCE).unwrap();
            vi.notify_recv(move |message| sender.send(message.data().to_vec()).unwrap()).unwrap();
            peer.meet();
            let second = messages.recv_timeout(PATIENCE);
            assert_eq!((both_woken, second), ([Ok(()); 2], Ok(b"two".to_vec())));
            peer.meet();
        },
        |peer, nic, mut vi| {
            for text in [b"one", b"two"] {
                peer.meet();
                send(nic, &mut vi, text);
            }
            peer.meet();
        },
    );
}

fn the_error_handler_hears_what_no_descriptor_can_say() {
    pair_with(
        |vi| vi.flow_control(false),
        |peer, nic, vi| {
            let (replaced, events) = (errors(nic), errors(nic));
            peer.meet();
            for code in [ErrorCode::RecvQueueEmpty, ErrorCode::ConnectionLost] {
                let event = events.recv_timeout(PATIENCE).unwrap();
                assert_eq!((event.vi, event.code), (vi.id(), code));
            }
            assert!(replaced.recv().is_err());
        },
        |peer, nic, vi| {
            peer.meet();
            vi.post_send(nic.buffer(1).unwrap()).unwrap();
            await_state(&vi, ViState::Error);
        },
    );
}

fn a_loss_is_reported_though_the_vi_and_its_nic_are_dropped_at_once() {
    const VIS: usize = 8;
    two(
        |peer| {
            let nic = nic();
            let (listener, events) = (listen(peer, &nic), errors(&nic));
            let vis = [(); VIS].map(|()| accept(&listener, &nic.vi()));
            let ids = vis.each_ref().map(|vi| vi.id());
            peer.kill();
            for vi in vis {
                vi.wait_closed(PATIENCE).unwrap();
            }
            drop((listener, nic));
            let events: Vec<_> = events.iter().map(|event| (event.vi, event.code)).collect();
            assert_eq!(events.len(), VIS);
            assert!(ids.iter().all(|&id| events.contains(&(id, ErrorCode::ConnectionLost))));
        },
        |peer| {
            let (nic, address) = (nic(), address(peer));
            let _vis = [(); VIS].map(|()| connect(&address, &nic.vi()));
            peer.hear();
        },
    );
}
