//! The `Vipx*` calls, where they differ from the safe API or can be given what it cannot express.

use std::os::fd::BorrowedFd;
use std::ptr::without_provenance_mut;
use std::sync::mpsc::{Sender, channel};

use vipl_tests::ffi::*;
use vipl_tests::{EventLoop, Holdings, is_readable, safe};

suite! {
    [
        a_server_on_event_fds_and_a_shared_queue,
        bad_handles_are_refused,
        bad_arguments_change_nothing,
        suspend_gives_its_reason_as_text,
    ]
}

fn borrowed(fd: i32) -> BorrowedFd<'static> {
    // SAFETY: the tests use it only while its object lives.
    unsafe { BorrowedFd::borrow_raw(fd) }
}

unsafe extern "C" fn report(context: VIP_PVOID, nic: VIP_NIC_HANDLE, srq: VIPX_SRQ_HANDLE) {
    // SAFETY: the context is a leaked sender.
    unsafe { &*context.cast::<Sender<[usize; 2]>>() }.send([nic.addr(), srq.addr()]).unwrap();
}

fn rust_client(peer: &Peer) {
    let nic = safe::nic();
    let mut vi = safe::connect(&safe::address(peer), &nic.vi());
    while let number @ 1.. = peer.hear() {
        safe::send(&nic, &mut vi, &number.to_ne_bytes());
    }
}

fn a_server_on_event_fds_and_a_shared_queue() {
    two(
        |peer| {
            let c = Nic::open();
            // A tag of its own, so that only the shared queue keeps it in use at the end.
            let ptag = get!(VipCreatePtag(c.handle));
            let memory = c.register(Segment::unregistered(4 * KIB), ptag, false, false);
            let data = |index| memory.part(KIB + 8 * index, 8);
            let receives =
                [0, 1, 2].map(|index| Desc::new(memory.part(64 * index, 64), 0, &[data(index)]));
            let (cq, srq) = (get!(VipCreateCQ(c.handle, 4)), get!(VipxCreateSrq(c.handle, ptag)));
            let mut attributes =
                VIP_VI_ATTRIBUTES { Ptag: ptag, ..c.vi_attributes(DELIVERY | VIP_SERVICE_DFC) };
            let vi = get!(VipxCreateViWithSrq(c.handle, &mut attributes, null_mut(), cq, srq));
            receives
                .iter()
                .for_each(|receive| ok!(VipxPostSrqRecv(srq, receive.pointer, receive.handle)));
            let (sender, reports) = channel::<[usize; 2]>();
            ok!(VipxSrqNotify(srq, 2, Box::into_raw(Box::new(sender)).cast(), Some(report)));

            let listener = get!(VipxListen(c.handle, c.here("test").raw()));
            let requests = EventLoop::new(borrowed(get!(VipxListenerEventFd(listener))));
            peer.tell_host(safe::nic().host());
            let take = || {
                let (mut from, mut attributes, mut request) =
                    (c.here(""), c.vi_attributes(DELIVERY), null_mut());
                succeeds!(
                    VipxListenerWait(listener, 0, from.raw(), &mut attributes, &mut request),
                    VIP_TIMEOUT
                )
                .then_some(request)
            };
            ok!(VipConnectAccept(requests.next(take)[0], vi));
            ok!(VipxCloseListener(listener));
            gives!(VIP_INVALID_PARAMETER, VipxCloseListener(listener));

            let fd = get!(VipxCQEventFd(cq));
            assert_eq!(get!(VipxCQEventFd(cq)), fd);
            let completions = EventLoop::new(borrowed(fd));
            for (index, receive) in receives[..2].iter().enumerate() {
                peer.tell(index as u64 + 1);
                let entries = completions.next(|| {
                    let mut entry = (null_mut(), 0);
                    succeeds!(VipCQDone(cq, &mut entry.0, &mut entry.1), VIP_NOT_DONE)
                        .then_some(entry)
                });
                assert_eq!((entries, is_readable(borrowed(fd))), (vec![(vi, VIP_TRUE)], false));
                assert_eq!(get!(VipRecvDone(vi)), receive.pointer);
                assert_eq!(data(index).last_word(), index as u64 + 1);
            }
            assert_eq!(
                reports.recv_timeout(vipl_tests::PATIENCE),
                Ok([c.handle.addr(), srq.addr()])
            );
            peer.tell(0);

            gives!(VIP_ERROR_RESOURCE, VipxDestroySrq(srq));
            ok!(VipDisconnect(vi));
            ok!(VipDestroyVi(vi));
            gives!(VIP_INVALID_STATE, VipxDestroySrq(srq));
            let mut left = get!(VipxSrqReclaim(srq));
            assert_eq!(left, receives[2].pointer);
            gives!(VIP_DESCRIPTOR_ERROR, VipxSrqReclaim(srq, &mut left));
            assert!(left.is_null());
            c.deregister(memory);
            gives!(VIP_ERROR_RESOURCE, VipDestroyPtag(c.handle, ptag));
            ok!(VipxDestroySrq(srq));
            ok!(VipDestroyPtag(c.handle, ptag));
        },
        rust_client,
    );
}

fn bad_handles_are_refused() {
    let (c, closed) = (Nic::open(), Nic::open());
    let srq = get!(VipxCreateSrq(closed.handle, closed.ptag));
    let cq = get!(VipCreateCQ(closed.handle, 1));
    let vi =
        get!(VipxCreateViWithSrq(closed.handle, &mut closed.vi_attributes(DELIVERY), cq, cq, srq));
    let listener = get!(VipxListen(closed.handle, closed.here("test").raw()));
    ok!(VipCloseNic(closed.handle));
    let (data, receive) = (c.memory(8), c.descriptor(0, &[]));
    let made_up = [1, 0xDEAD_BEEF, usize::MAX].map(without_provenance_mut);
    for bad in [null_mut(), c.ptag, closed.handle, srq, cq, vi, listener].into_iter().chain(made_up)
    {
        let (mut handle, mut fd, mut count, mut descriptor) = (null_mut(), -1, 7, null_mut());
        let (mut attributes, none) = (c.vi_attributes(DELIVERY), null_mut());
        // SAFETY: each pointer is null, or to a live value of its type.
        let codes = unsafe {
            [
                VipxCreateSrq(bad, c.ptag, &mut handle),
                VipxDestroySrq(bad),
                VipxCreateViWithSrq(c.handle, &mut attributes, none, none, bad, &mut handle),
                VipxPostSrqRecv(bad, receive.pointer, receive.handle),
                VipxSrqReclaim(bad, &mut descriptor),
                VipxQuerySrq(bad, &mut count),
                VipxSrqNotify(bad, 1, none, Some(report)),
                VipxListen(bad, c.here("test").raw(), &mut handle),
                VipxListenerWait(bad, 0, c.here("test").raw(), &mut attributes, &mut handle),
                VipxCloseListener(bad),
                VipxCQEventFd(bad, &mut fd),
                VipxSendEventFd(bad, &mut fd),
                VipxRecvEventFd(bad, &mut fd),
                VipxListenerEventFd(bad, &mut fd),
                VipxQueryTransport(bad, &mut std::ptr::null()),
                VipxAllocMem(bad, 8, &mut Default::default(), &mut handle, &mut 0),
                VipxFreeMem(bad, data.pointer(), data.handle),
            ]
        };
        assert_eq!(codes, [VIP_INVALID_PARAMETER; 17], "{bad:?}");
        assert_eq!((handle, fd, count), (null_mut(), -1, 7));
    }
}

fn bad_arguments_change_nothing() {
    let c = Nic::open();
    let (srq, cq) = (get!(VipxCreateSrq(c.handle, c.ptag)), get!(VipCreateCQ(c.handle, 1)));
    let vi = get!(VipCreateVi(c.handle, &mut c.vi_attributes(DELIVERY), null_mut(), null_mut()));
    let listener = get!(VipxListen(c.handle, c.here("test").raw()));
    let (mut handle, none, outside) = (null_mut(), null_mut(), Segment::unregistered(64));
    let (data, receive) = (c.memory(8), c.descriptor(0, &[]));
    let mut long = Address::new(&[0; 6], &[0; 65]);
    let mut memory = VIP_MEM_ATTRIBUTES { Ptag: c.ptag, ..Default::default() };
    // SAFETY: each pointer is null, or to a live value of its type, or is refused unread.
    let codes = unsafe {
        [
            VipxCreateSrq(c.handle, c.ptag, null_mut()),
            VipxCreateViWithSrq(c.handle, null_mut(), none, none, srq, &mut handle),
            VipxCreateViWithSrq(
                c.handle,
                &mut c.vi_attributes(DELIVERY),
                none,
                none,
                srq,
                null_mut(),
            ),
            VipxPostSrqRecv(srq, null_mut(), receive.handle),
            VipxPostSrqRecv(srq, receive.pointer, receive.handle + 1),
            VipxPostSrqRecv(srq, receive.pointer.byte_add(8), receive.handle),
            VipxPostSrqRecv(srq, outside.pointer().cast(), receive.handle),
            VipxSrqReclaim(srq, null_mut()),
            VipxQuerySrq(srq, null_mut()),
            VipxSrqNotify(srq, 1, none, None),
            VipxSrqNotify(srq, 0, none, Some(report)),
            VipxSrqNotify(srq, VIP_ULONG::MAX, none, Some(report)),
            VipxListen(c.handle, null_mut(), &mut handle),
            VipxListen(c.handle, long.raw(), &mut handle),
            VipxListen(c.handle, c.here("test").raw(), null_mut()),
            VipxListenerWait(
                listener,
                0,
                c.here("test").raw(),
                &mut c.vi_attributes(DELIVERY),
                null_mut(),
            ),
            VipxCQEventFd(cq, null_mut()),
            VipxSendEventFd(vi, null_mut()),
            VipxRecvEventFd(vi, null_mut()),
            VipxListenerEventFd(listener, null_mut()),
            VipxAllocMem(c.handle, 0, &mut memory, &mut handle, &mut 0),
            VipxAllocMem(c.handle, 8, &mut memory, null_mut(), &mut 0),
            VipxAllocMem(c.handle, 8, &mut memory, &mut handle, null_mut()),
            VipxFreeMem(c.handle, data.pointer(), data.handle),
        ]
    };
    assert_eq!(codes, [VIP_INVALID_PARAMETER; 24]);
    gives!(VIP_INVALID_PTAG, VipxCreateSrq(c.handle, cq, &mut handle));
    assert_eq!(get!(VipxQuerySrq(srq)), 0);
    // This would be refused if a descriptor, a handler or memory had been left behind.
    ok!(VipxSuspend(0, 0));
    ok!(VipxResume());
    ok!(VipxDestroySrq(srq));
}

fn suspend_gives_its_reason_as_text() {
    let (start, c) = (Holdings::now(), Nic::open());
    let (mut place, mut attributes) = (null_mut(), VIP_MEM_ATTRIBUTES::default());
    let memory = get!(VipxAllocMem(c.handle, 4096, &mut attributes, &mut place));
    gives!(VIP_ERROR_RESOURCE, VipxSuspend(VIP_INFINITE, 0));
    assert!(last_error().contains("VipxAllocMem"), "{}", last_error());
    gives!(VIP_INVALID_PARAMETER, VipDeregisterMem(c.handle, place, memory));
    ok!(VipxFreeMem(c.handle, place, memory));
    gives!(VIP_INVALID_STATE, VipxResume());
    ok!(VipxSuspend(VIP_INFINITE, VIP_INFINITE));
    start.assert_restored();
    gives!(VIP_INVALID_STATE, VipxSuspend(0, 0));
    gives!(VIP_INVALID_STATE, VipOpenNic(c"nic0".as_ptr(), &mut null_mut()));
    ok!(VipxResume());
    ok!(VipCloseNic(c.handle));
    start.assert_restored();
}
