//! The `_async` methods, on an executor that knows nothing of the library.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::mpsc::channel;
use std::task::{Context, RawWaker, RawWakerVTable, Wake, Waker};
use std::time::Duration;

use futures_lite::future::{block_on, poll_fn, poll_once, zip};
use vipl::{Access, Address, Descriptor, ErrorKind, Fault, ViState, WorkQueue};
use vipl_tests::safe::*;
use vipl_tests::{PATIENCE, Peer, pattern, two};

use crate::rdma::open;

suite! {
    [
        a_vi_that_is_dropped_just_before_the_exit_pushes_out_its_sends,
        accept_connect_send_receive_and_rdma,
        one_thread_runs_both_ends,
        halves_and_a_cq_share_a_task,
        the_poll_forms_wake_their_task,
        a_future_stops_spinning_when_the_peer_falls_silent,
        dropped_receives_lose_no_message,
        dropped_and_forgotten_sends_arrive_whole,
        dropped_attempts_leave_the_vi_idle_and_the_listener_whole,
        a_task_that_never_has_to_wait_still_yields,
        only_the_latest_waker_is_kept_and_called,
        a_waker_whose_clones_differ_causes_no_busy_loop,
        a_drop_does_not_block_and_causes_no_refusal,
        a_waker_may_drop_the_last_of_everything,
        a_dropped_accept_leaves_nobody_waiting,
    ]
}

fn accept_connect_send_receive_and_rdma() {
    const LEN: usize = 300_000;
    let serve = async |peer: &Peer| -> vipl::Result<()> {
        let nic = nic();
        let (listener, mut vi) = (listen(peer, &nic), open(nic.vi()).create()?);
        let request = listener.wait_async().await?;
        assert_eq!(request.peer().discriminator(), b"caller");
        request.accept_async(&vi).await?;
        let region = nic.region(LEN, Access::READ_WRITE)?;
        vi.send_async(nic.buffer_from(&region.remote().to_bytes())?).await?;
        assert!(vi.recv_async(nic.buffer(LEN)?).await?.data() == pattern(2, LEN));
        assert!(contents(&region) == pattern(1, LEN));
        let end = vi.recv_async(nic.buffer(1)?).await.unwrap_err();
        assert_eq!(end.error().fault(), Some(Fault::Flushed));
        Ok(())
    };
    let call = async |peer: &Peer| -> vipl::Result<()> {
        let nic = nic();
        let host = nic.resolve_async(&address(peer).host().to_string()).await?;
        let mut vi = open(nic.vi()).create()?;
        vi.connect_as_async("caller", &Address::new(host, "test")?, PATIENCE).await?;
        let offer = vi.recv_async(nic.buffer(12)?).await?;
        let remote = vipl::RemoteAddress::from_bytes(offer.data().try_into().unwrap());
        vi.send_async(Descriptor::rdma_write(nic.buffer_from(&pattern(1, LEN))?, remote)).await?;
        let read = vi.send_async(Descriptor::rdma_read(nic.buffer(LEN)?, remote)).await?;
        assert!(read.data() == pattern(1, LEN));
        vi.send_async(nic.buffer_from(&pattern(2, LEN))?).await?;
        vi.disconnect_async().await?;
        Ok(vi.destroy()?)
    };
    two(|peer| block_on(serve(peer)).unwrap(), |peer| block_on(call(peer)).unwrap());
}

/// Any call that blocked would keep the other end from running.
fn one_thread_runs_both_ends() {
    let nic = nic();
    let [mut left, mut right] = [(); 2].map(|()| open(nic.vi()).create().unwrap());
    let (listener, bytes) = (nic.listen("one").unwrap(), pattern(1, 8 << 20));
    let [one, other] = ["one", "other"].map(|name| Address::new(nic.host(), name).unwrap());
    block_on(async {
        let accepted = async { listener.wait_async().await.unwrap().accept_async(&left).await };
        let (connected, accepted) = zip(right.connect_async(&one, None), accepted).await;
        (_, _) = (connected.unwrap(), accepted.unwrap());
        let (outbox, inbox) = (nic.buffer_from(&bytes).unwrap(), nic.buffer(8 << 20).unwrap());
        let (sent, received) = zip(left.send_async(outbox), right.recv_async(inbox)).await;
        assert!(sent.is_ok() && received.unwrap().data() == bytes);
        let (a, b) = zip(left.disconnect_async(), right.disconnect_async()).await;
        a.and(b).unwrap();
        let first = left.connect_peer_async("one", &other, PATIENCE);
        let (a, b) = zip(first, right.connect_peer_async("other", &one, PATIENCE)).await;
        a.and(b).unwrap();
    });
}

fn the_poll_forms_wake_their_task() {
    const COUNT: u64 = 300;
    two(
        |peer| {
            let nic = nic();
            let (cq, listener) = (nic.cq().unwrap(), listen(peer, &nic));
            let [plain, bound] = [nic.vi(), nic.vi().recv_cq(&cq)].map(|builder| {
                let request = block_on(poll_fn(|context| listener.poll_wait(context))).unwrap();
                let vi = builder.create().unwrap();
                request.accept(&vi).unwrap();
                vi
            });
            let refusal = block_on(poll_fn(|context| bound.poll_wait_recv(context)));
            fails(refusal, ErrorKind::Resource, "completion queue");
            for count in 0..COUNT {
                plain.post_recv(nic.buffer(8).unwrap()).unwrap();
                bound.post_recv(nic.buffer(8).unwrap()).unwrap();
                let message = block_on(poll_fn(|context| plain.poll_wait_recv(context))).unwrap();
                assert_eq!(number(&message), count);
                plain.post_send(message.into_buffer()).unwrap();
                assert_eq!(
                    number(&block_on(poll_fn(|context| plain.poll_wait_send(context))).unwrap()),
                    count
                );
                assert_eq!(
                    block_on(poll_fn(|context| cq.poll_wait(context))).unwrap().vi,
                    bound.id()
                );
                assert_eq!(number(&bound.poll_recv().unwrap()), count);
            }
        },
        |peer| {
            let (nic, address) = (nic(), address(peer));
            let [mut plain, mut bound] = [(); 2].map(|()| connect(&address, &nic.vi()));
            for count in 0..COUNT {
                // Some answers come while the task still spins, and some once it sleeps.
                std::thread::sleep(Duration::from_micros(if count % 7 == 0 { 500 } else { 0 }));
                send(&nic, &mut plain, &count.to_le_bytes());
                expect(&nic, &mut plain, &count.to_le_bytes());
                send(&nic, &mut bound, &count.to_le_bytes());
            }
        },
    );
}

fn a_future_stops_spinning_when_the_peer_falls_silent() {
    pair(
        |peer, nic, mut vi| {
            (0..100).for_each(|_| _ = block_on(vi.recv_async(nic.buffer(1).unwrap())).unwrap());
            let (task, mut waiting) =
                (Arc::new(Task::default()), pin!(vi.recv_async(nic.buffer(1).unwrap())));
            let waker = Waker::from(task.clone());
            vipl_tests::until("a poll that does not wake its own task", || {
                assert!(waiting.as_mut().poll(&mut Context::from_waker(&waker)).is_pending());
                task.0.swap(0, SeqCst) == 0
            });
            peer.meet();
            eventually("the wake-up", || task.0.load(SeqCst) != 0);
            assert_eq!(block_on(waiting).unwrap().data(), b"!");
        },
        |peer, nic, mut vi| {
            (0..100).for_each(|_| send(nic, &mut vi, b"."));
            peer.meet();
            send(nic, &mut vi, b"!");
        },
    );
}

fn halves_and_a_cq_share_a_task() {
    const COUNT: u64 = 500;
    two(
        |peer| {
            let nic = nic();
            let cq = nic.cq().unwrap();
            let (mut sender, receiver) =
                accept(&listen(peer, &nic), &nic.vi().recv_cq(&cq)).split();
            let sending = async {
                for count in 0..COUNT {
                    sender
                        .send_async(nic.buffer_from(&count.to_le_bytes()).unwrap())
                        .await
                        .unwrap();
                }
            };
            let receiving = async {
                for count in 0..COUNT {
                    receiver.post_recv(nic.buffer(8).unwrap()).unwrap();
                    assert_eq!(cq.wait_async().await.unwrap().queue, WorkQueue::Recv);
                    assert_eq!(number(&receiver.poll_recv().unwrap()), count);
                }
            };
            block_on(zip(sending, receiving));
        },
        |peer| {
            let nic = nic();
            assert_eq!(echo(&nic, &mut connect(&address(peer), &nic.vi())), COUNT);
        },
    );
}

fn dropped_receives_lose_no_message() {
    const COUNT: u64 = 200;
    pair(
        |peer, nic, mut vi| {
            for count in 0..COUNT {
                // Nothing has been sent yet, so this one is always dropped unfinished.
                assert!(block_on(poll_once(vi.recv_async(nic.buffer(8).unwrap()))).is_none());
                peer.tell(count);
                let message = match count % 3 {
                    0 => block_on(vi.recv_async(nic.buffer(8).unwrap())).unwrap(),
                    1 => block_on(vi.wait_recv_async()).unwrap(),
                    _ => vipl_tests::until("it", || block_on(poll_once(vi.wait_recv_async())))
                        .unwrap(),
                };
                assert_eq!(number(&message), count);
            }
        },
        |peer, nic, mut vi| (0..COUNT).for_each(|_| send(nic, &mut vi, &peer.hear().to_le_bytes())),
    );
}

fn dropped_and_forgotten_sends_arrive_whole() {
    const LEN: usize = 200_000;
    pair_with(
        open,
        |peer, nic, mut vi| {
            for seed in 0..10 {
                let mut sending =
                    Box::pin(vi.send_async(nic.buffer_from(&pattern(seed, LEN)).unwrap()));
                assert!(block_on(poll_once(&mut sending)).is_none());
                if seed % 2 == 0 {
                    std::mem::forget(sending);
                }
            }
            peer.meet();
            let last = block_on(vi.send_async(nic.buffer_from(b"last").unwrap())).unwrap();
            assert!(last.data() == b"last" && vi.poll_send().is_none());
        },
        |peer, nic, mut vi| {
            peer.meet();
            (0..10).for_each(|seed| expect(nic, &mut vi, &pattern(seed, LEN)));
            expect(nic, &mut vi, b"last");
        },
    );
}

fn dropped_attempts_leave_the_vi_idle_and_the_listener_whole() {
    two(
        |peer| {
            let nic = nic();
            let listener = listen(peer, &nic);
            let request = vipl_tests::until("it", || block_on(poll_once(listener.wait_async())));
            let mut vi = nic.vi().create().unwrap();
            block_on(request.unwrap().accept_async(&vi)).unwrap();
            expect(&nic, &mut vi, b"here");
        },
        |peer| {
            let (nic, address) = (nic(), address(peer));
            let mut vi = nic.vi().create().unwrap();
            let nobody = Address::new(address.host(), "nobody").unwrap();
            for _ in 0..10 {
                assert!(block_on(poll_once(vi.connect_async(&nobody, None))).is_none());
                assert_eq!(vi.state(), ViState::Idle);
            }
            fails(block_on(vi.connect_peer_async("", &nobody, MOMENT)), ErrorKind::Timeout, "");
            block_on(vi.connect_async(&address, PATIENCE)).unwrap();
            send(&nic, &mut vi, b"here");
        },
    );
}

fn a_task_that_never_has_to_wait_still_yields() {
    let nic = nic();
    // On an idle VI, each is flushed at once.
    let mut vi = nic.vi().create().unwrap();
    for queue in [WorkQueue::Send, WorkQueue::Recv] {
        let busy = async {
            for _ in 0..1000 {
                let buffer = nic.buffer(0).unwrap();
                let result = match queue {
                    WorkQueue::Send => vi.send_async(buffer).await,
                    WorkQueue::Recv => vi.recv_async(buffer).await,
                };
                assert_eq!(result.unwrap_err().error().fault(), Some(Fault::Flushed));
            }
        };
        let mut busy = pin!(busy);
        assert!(block_on(poll_once(&mut busy)).is_none());
        block_on(busy);
    }
}

#[derive(Default)]
struct Task(AtomicUsize);

impl Wake for Task {
    fn wake(self: Arc<Self>) {
        self.0.fetch_add(1, SeqCst);
    }
}

fn only_the_latest_waker_is_kept_and_called() {
    let nic = nic();
    let vi = nic.vi().create().unwrap();
    vi.post_recv(nic.buffer(1).unwrap()).unwrap();
    let [old, new] = [(); 2].map(|()| Arc::new(Task::default()));
    let mut waiting = pin!(vi.wait_recv_async());
    for task in [&old, &new] {
        let waker = Waker::from(task.clone());
        let mut context = Context::from_waker(&waker);
        assert!(waiting.as_mut().poll(&mut context).is_pending());
        // A second future of the same task comes and goes.
        assert!(pin!(vi.wait_recv_async()).poll(&mut context).is_pending());
    }
    assert_eq!((Arc::strong_count(&old), new.0.load(SeqCst)), (1, 0));
    vi.disconnect().unwrap();
    assert_eq!((old.0.load(SeqCst), new.0.load(SeqCst)), (0, 1));
}

fn a_waker_whose_clones_differ_causes_no_busy_loop() {
    static CLONES: AtomicUsize = AtomicUsize::new(0);
    static WAKES: AtomicUsize = AtomicUsize::new(0);
    static TABLE: RawWakerVTable = RawWakerVTable::new(clone, wake, wake, drop);
    fn clone(_: *const ()) -> RawWaker {
        RawWaker::new(std::ptr::without_provenance(CLONES.fetch_add(1, SeqCst)), &TABLE)
    }
    fn wake(_: *const ()) {
        WAKES.fetch_add(1, SeqCst);
    }
    // SAFETY: the functions never use the pointer.
    let waker = unsafe { Waker::from_raw(clone(std::ptr::null())) };
    let cq = nic().cq().unwrap();
    let mut waiting = pin!(cq.wait_async());
    (0..5).for_each(|_| {
        assert!(waiting.as_mut().poll(&mut Context::from_waker(&waker)).is_pending())
    });
    assert_eq!(WAKES.load(SeqCst), 0);
}

fn a_drop_does_not_block_and_causes_no_refusal() {
    let (start, nic) = (Holdings::now(), nic());
    let cq = nic.cq().unwrap();
    assert!(block_on(poll_once(cq.wait_async())).is_none());
    let vi = nic.vi().recv_cq(&cq).create().unwrap();
    let ((sender, started), (release, released)) = (channel(), channel());
    let handler = move |_| {
        sender.send(()).unwrap();
        released.recv_timeout(PATIENCE).expect("the drop has blocked");
        std::thread::sleep(MOMENT);
    };
    vi.notify_send(handler).unwrap();
    vi.post_send(nic.buffer(1).unwrap()).unwrap();
    started.recv().unwrap();
    drop(vi);
    release.send(()).unwrap();
    cq.destroy().unwrap();
    drop(nic.shared_region(8, Access::READ).unwrap());
    vipl::suspend(PATIENCE, None).unwrap();
    start.assert_restored();
    vipl::resume().unwrap();
    drop(nic);
    eventually("everything to go", || Holdings::now() == start);
}

/// An executor that has shut down drops a task as it is woken, and so on the library's own thread.
fn a_waker_may_drop_the_last_of_everything() {
    struct Doomed(std::sync::Mutex<Option<std::pin::Pin<Box<dyn Future<Output = ()> + Send>>>>);
    impl Wake for Doomed {
        fn wake(self: Arc<Self>) {
            drop(self.0.lock().unwrap().take());
        }
    }
    two(
        |peer| {
            let (start, nic) = (Holdings::now(), nic());
            let mut vi = accept(&listen(peer, &nic), &nic.vi());
            let task = Arc::new(Doomed(std::sync::Mutex::new(Some(Box::pin(async move {
                let _owned = (nic.buffer(8).unwrap(), nic.listen("owned").unwrap());
                vi.recv_async(nic.buffer(8).unwrap()).await.unwrap();
            })))));
            let (waker, mut future) = (Waker::from(task.clone()), task.0.lock().unwrap());
            let polled = future.as_mut().unwrap().as_mut().poll(&mut Context::from_waker(&waker));
            assert!(polled.is_pending());
            drop(future);
            peer.meet();
            eventually("everything to go", || Holdings::now() == start);
        },
        |peer| {
            let nic = nic();
            let vi = connect(&address(peer), &nic.vi());
            peer.meet();
            vi.post_send(nic.buffer(1).unwrap()).unwrap();
            await_state(&vi, ViState::Error);
        },
    );
}

fn a_dropped_accept_leaves_nobody_waiting() {
    two(
        |peer| {
            let nic = nic();
            let listener = listen(peer, &nic);
            for polls in [0, 1].repeat(10) {
                let (request, vi) = (listener.wait(PATIENCE).unwrap(), nic.vi().create().unwrap());
                let mut accepting = Box::pin(request.accept_async(&vi));
                (0..polls).for_each(|_| drop(block_on(poll_once(&mut accepting))));
                drop(accepting);
                assert_ne!(vi.state(), ViState::ConnectPending);
            }
            send(&nic, &mut accept(&listener, &nic.vi()), b"at last");
        },
        |peer| {
            let (nic, address) = (nic(), address(peer));
            // One call may make several requests: it asks again if it was left without an answer.
            let message = vipl_tests::until("the last accept", || {
                let mut vi = nic.vi().create().unwrap();
                if let Err(error) = vi.connect(&address, PATIENCE) {
                    assert_eq!(error.kind(), ErrorKind::Rejected);
                }
                vi.recv(nic.buffer(8).unwrap()).ok()
            });
            assert_eq!(message.data(), b"at last");
        },
    );
}

fn a_vi_that_is_dropped_just_before_the_exit_pushes_out_its_sends() {
    const LEN: usize = 12 << 20;
    pair(
        |_, nic, mut vi| {
            expect(nic, &mut vi, b"first");
            assert!(vi.recv(vec![0; LEN]).unwrap().data() == vipl_tests::pattern(1, LEN));
        },
        |_, _, vi| {
            vi.post_send(b"first".to_vec()).unwrap();
            block_on(vi.wait_send_async()).unwrap().check().unwrap();
            vi.post_send(vipl_tests::pattern(1, LEN)).unwrap();
        },
    );
}
