//! Dropping, forgetting and destroying, and the traits that users rely on.

use std::any::Any;
use std::fmt::Debug;
use std::panic::{AssertUnwindSafe, catch_unwind};

use vipl::*;
use vipl_tests::safe::*;
use vipl_tests::{PATIENCE, pattern, two};

suite! {
    "shm" => [
        misuse_panics_and_touches_nothing,
        errors_convert_with_the_question_mark,
    ];
    [
        drops_in_any_order_leave_nothing,
        objects_work_after_their_nic_is_dropped,
        what_is_forgotten_stays_allocated,
        a_refused_destroy_hands_the_vi_back,
        a_refused_destroy_hands_the_cq_and_the_tag_back,
        bad_input_is_explained,
    ]
}

fn drops_in_any_order_leave_nothing() {
    const ROUNDS: u64 = 30;
    two(
        |peer| {
            let start = Holdings::now();
            for seed in 0..ROUNDS {
                let nic = nic();
                let (cq, tag) = (nic.cq().unwrap(), nic.ptag().unwrap());
                let (srq, listener) = (tag.srq().unwrap(), listen(peer, &nic));
                let builder = nic.vi().ptag(&tag).srq(&srq).recv_cq(&cq);
                let (sender, receiver) = accept(&listener, &builder).split();
                (0..3).for_each(|_| srq.post(tag.buffer(8).unwrap()).unwrap());
                sender.post_send(tag.buffer_from(b"last words").unwrap()).unwrap();
                sender.notify_send(drop).unwrap();
                nic.on_error(drop).unwrap();
                cq.event_fd().unwrap();
                let mut things: Vec<Box<dyn Any>> = vec![
                    Box::new(tag.buffer(8).unwrap()),
                    Box::new(tag.region(8, Access::WRITE).unwrap()),
                    Box::new(nic.shared_region(8, Access::READ).unwrap()),
                    Box::new(nic),
                    Box::new(cq),
                    Box::new(tag),
                    Box::new(srq),
                    Box::new(listener),
                    Box::new(builder),
                    Box::new(sender),
                    Box::new(receiver),
                ];
                fastrand::Rng::with_seed(seed).shuffle(&mut things);
                drop(things);
                start.assert_restored();
            }
        },
        |peer| {
            let nic = nic();
            for _ in 0..ROUNDS {
                expect(&nic, &mut connect(&address(peer), &nic.vi()), b"last words");
            }
        },
    );
}

fn objects_work_after_their_nic_is_dropped() {
    two(
        |peer| {
            let nic = nic();
            let (listener, builder, inbox) = (listen(peer, &nic), nic.vi(), nic.buffer(8).unwrap());
            drop(nic);
            let mut vi = accept(&listener, &builder);
            drop((listener, builder));
            let message = vi.recv(inbox).unwrap();
            drop(vi);
            assert_eq!(message.data(), b"still");
        },
        |peer| {
            let nic = nic();
            send(&nic, &mut connect(&address(peer), &nic.vi()), b"still");
        },
    );
}

fn what_is_forgotten_stays_allocated() {
    const LEN: usize = 50_000;
    two(
        |peer| {
            let nic = nic();
            let builder = nic.vi().reliability(Reliability::Reception).access(Access::READ_WRITE);
            let vi = accept(&listen(peer, &nic), &builder);
            let region = nic.region(LEN, Access::READ_WRITE).unwrap();
            offer(peer, &region);
            vi.post_recv(nic.buffer(LEN).unwrap()).unwrap();
            vi.post_send(nic.buffer_from(&pattern(1, LEN)).unwrap()).unwrap();
            std::mem::forget((vi, region));
            drop((builder, nic));
            // These would take the place of anything that had been freed.
            let bystanders = vec![vec![0xAA_u8; LEN]; 16];
            peer.meet();
            peer.meet();
            assert!(bystanders.iter().flatten().all(|&byte| byte == 0xAA));
        },
        |peer| {
            let nic = nic();
            let mut vi = connect(&address(peer), &nic.vi().reliability(Reliability::Reception));
            let remote = offered(peer);
            peer.meet();
            expect(&nic, &mut vi, &pattern(1, LEN));
            send(&nic, &mut vi, &pattern(2, LEN));
            let bytes = nic.buffer_from(&pattern(3, LEN)).unwrap();
            vi.send(Descriptor::rdma_write(bytes, remote)).unwrap();
            let read = vi.send(Descriptor::rdma_read(nic.buffer(LEN).unwrap(), remote)).unwrap();
            assert!(read.data() == pattern(3, LEN));
            peer.meet();
        },
    );
}

/// The object of a refused destroy.
#[track_caller]
pub fn kept<T>(result: Result<(), Refused<T>>, kind: ErrorKind, words: &str) -> T {
    let (object, error) = result.unwrap_err().into_parts();
    fails(Err::<(), _>(error), kind, words);
    object
}

fn a_refused_destroy_hands_the_vi_back() {
    pair(
        |_, nic, vi| {
            let mut vi = kept(vi.destroy(), ErrorKind::InvalidState, "not idle");
            send(nic, &mut vi, b"alive");
            vi.post_send(nic.buffer(1).unwrap()).unwrap();
            (0..2).for_each(|_| vi.post_recv(nic.buffer(1).unwrap()).unwrap());
            vi.disconnect().unwrap();
            let vi = kept(vi.destroy(), ErrorKind::InvalidState, "send queue still holds 1");
            vi.poll_send().unwrap();
            let vi = kept(vi.destroy(), ErrorKind::InvalidState, "receive queue still holds 2");
            (0..2).for_each(|_| assert_eq!(vi.poll_recv().unwrap().status(), Err(Fault::Flushed)));
            vi.destroy().unwrap();
        },
        |_, nic, mut vi| {
            expect(nic, &mut vi, b"alive");
            vi.recv(nic.buffer(1).unwrap()).unwrap();
        },
    );
}

fn a_refused_destroy_hands_the_cq_and_the_tag_back() {
    let nic = nic();
    let (cq, tag) = (nic.cq().unwrap(), nic.ptag().unwrap());
    let vi = nic.vi().ptag(&tag).send_cq(&cq).create().unwrap();
    let cq = kept(cq.destroy(), ErrorKind::Resource, "completion queue");
    let tag = kept(tag.destroy(), ErrorKind::Resource, "protection tag");
    vi.post_send(tag.buffer(1).unwrap()).unwrap();
    assert_eq!(cq.poll().unwrap().vi, vi.id());
    let buffer = vi.poll_send().unwrap().into_buffer();
    drop(vi);
    // A clone may have lent its event descriptor.
    kept(cq.clone().destroy(), ErrorKind::Resource, "other owners");
    cq.destroy().unwrap();
    let tag = kept(tag.destroy(), ErrorKind::Resource, "protection tag");
    drop(buffer);
    tag.destroy().unwrap();
}

fn misuse_panics_and_touches_nothing() {
    let nic = nic();
    let (mut buffer, region) = (nic.buffer(8).unwrap(), nic.region(12, Access::NONE).unwrap());
    let hook = std::panic::take_hook();
    let panics = |misuse: &mut dyn FnMut()| catch_unwind(AssertUnwindSafe(misuse)).is_err();
    let outcomes = [
        panics(&mut || buffer.set_len(9)),
        panics(&mut || region.write(5, &[1; 8])),
        panics(&mut || region.write(usize::MAX, &[1; 2])),
        panics(&mut || region.read(12, &mut [0])),
        panics(&mut || _ = region.load(8)),
        panics(&mut || _ = region.load(4)),
    ];
    std::panic::set_hook(hook);
    assert_eq!((outcomes, buffer.len(), contents(&region)), ([true; 6], 8, vec![0; 12]));
}

fn bad_input_is_explained() {
    use ErrorKind::*;
    let nic = nic();
    fails(Nic::open("no-such-nic"), InvalidParameter, "no-such-nic");
    fails(nic.listen([0; 65]), InvalidParameter, "65 bytes");
    fails(Address::new(nic.host(), [0; 65]), InvalidParameter, "65 bytes");
    fails(nic.buffer(usize::MAX), Resource, "no memory");
    fails(nic.region(0, Access::READ), InvalidParameter, "empty");
    fails(nic.shared_region(0, Access::READ), InvalidParameter, "empty");
    fails(nic.shared_region(usize::MAX, Access::READ), Resource, "at most");
    fails(nic.vi().max_transfer_size(0).create(), InvalidTransferSize, "size 0");
    let unreliable = nic.vi().reliability(Reliability::Unreliable);
    fails(unreliable.access(Access::READ).create(), InvalidRdmaRead, "reliable");
    let foreign = vipl_tests::safe::nic().cq().unwrap();
    fails(nic.vi().recv_cq(&foreign).create(), InvalidParameter, "completion queue");
}

fn errors_convert_with_the_question_mark() {
    type Anything = Box<dyn std::error::Error + Send + Sync>;
    let nic = nic();
    let mut vi = nic.vi().create().unwrap();
    let mut boxed = || -> Result<_, Anything> { Ok(vi.send(nic.buffer(1)?)?) };
    assert!(boxed().unwrap_err().to_string().contains("not connected"));
    let own = || -> Result<()> {
        vi.post_send(nic.buffer(1)?)?;
        Ok(vi.wait_send(PATIENCE)?.status()?)
    };
    assert_eq!(own().unwrap_err().fault(), Some(Fault::Flushed));
    let io = || -> std::io::Result<_> { Ok(nic.cq()?.wait(MOMENT)?) };
    assert_eq!(io().unwrap_err().kind(), std::io::ErrorKind::TimedOut);
}

// Losing one of these would break users, so it must break the build.
const _: fn() = || {
    fn shareable<T: Send + Sync + Unpin + Debug + 'static>() {}
    shareable::<(Nic, Ptag, Vi, ViBuilder, SendQueue, RecvQueue, Cq, Srq, Listener, Request)>();
    shareable::<(Buffer, Region, RemoteAddress, Descriptor, Completion, CqEntry, ErrorEvent)>();
    shareable::<(Address, ViId, ViAttributes, Error, Refused<Descriptor>, Refused<Vi>)>();
    shareable::<(Pool, SharedVi, SharedSendQueue, Transfer, NicBuilder, CloseReason)>();
    shareable::<(Stream, StreamReader, StreamWriter, StreamListener, Connection)>();

    shareable::<(Batch, BatchTransfer, RemoteRegion)>();

    fn connected<T: std::ops::Deref<Target = Connection>>() {}
    let _ = [connected::<Vi>, connected::<SendQueue>, connected::<RecvQueue>];
    let _ = [connected::<SharedVi>, connected::<SharedSendQueue>];
    let _ = [connected::<Stream>, connected::<StreamReader>, connected::<StreamWriter>];

    fn unwind_safe<T: std::panic::UnwindSafe + std::panic::RefUnwindSafe>() {}
    unwind_safe::<(Nic, Ptag, Vi, ViBuilder, SendQueue, RecvQueue, Cq, Srq, Listener, Request)>();
    unwind_safe::<(Buffer, Region, Descriptor, Completion, Error)>();
};

const _: fn(Nic, Vi, Cq, Listener, Request, Address, [Buffer; 2]) =
    |nic, mut vi, cq, listener, request, address, [a, b]| {
        fn spawnable(_: impl Future + Send) {}
        spawnable(nic.resolve_async(""));
        spawnable(cq.wait_async());
        spawnable(listener.wait_async());
        spawnable(request.accept_async(&vi));
        spawnable(vi.connect_async(&address, None));
        spawnable(vi.connect_peer_async("", &address, None));
        spawnable(vi.send_async(a));
        spawnable(vi.recv_async(b));
        spawnable(vi.wait_recv_async());
        spawnable(vi.disconnect_async());
        spawnable(vi.wait_closed_async());
        spawnable(vi.probe_recv_async());
        spawnable(vi.recv_up_to_async(1));
        spawnable(nic.pool(1, 1).unwrap().get_async());
        spawnable(Stream::connect_async(&nic, &address, None));
        spawnable(StreamListener::bind(&nic, "").unwrap().accept_async());
    };
