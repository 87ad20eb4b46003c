//! The `Vipx*` calls, where they differ from the safe API or can be given what it cannot express.

use std::ffi::CStr;
use std::os::fd::BorrowedFd;
use std::ptr::{null_mut, without_provenance_mut};
use std::sync::mpsc::{Sender, channel};

use vipl_ffi::*;
use vipl_tests::{PATIENCE, Peer, two};

use crate::common::*;
use crate::event_fds::{EventLoop, is_readable};

/// Makes a call, and checks its result.
macro_rules! call {
    ($call:expr) => {
        call!($call, VIP_SUCCESS)
    };
    ($call:expr, $expected:expr) => {{
        // SAFETY: each pointer in these tests is null, or to a live value of its type.
        let code = unsafe { $call };
        assert_eq!(code, $expected, "{}: {}", stringify!($call), last_error());
    }};
}

/// Makes a call that succeeds, and gives what it wrote to its last argument.
macro_rules! output {
    ($function:ident($($argument:expr),*)) => {{
        let mut value = Default::default();
        call!($function($($argument,)* &mut value));
        value
    }};
}

fn last_error() -> String {
    // SAFETY: the text lasts until this thread's next failed call.
    unsafe { CStr::from_ptr(VipxLastErrorText()) }.to_string_lossy().into_owned()
}

fn borrowed(fd: i32) -> BorrowedFd<'static> {
    // SAFETY: the tests use it only while its object lives.
    unsafe { BorrowedFd::borrow_raw(fd) }
}

#[repr(C)]
struct NetAddress([u16; 2], [u8; 18 + 64]);

impl NetAddress {
    fn as_c(&mut self) -> *mut VIP_NET_ADDRESS {
        std::ptr::from_mut(self).cast()
    }
}

#[derive(Clone, Copy, Default)]
#[repr(C, align(64))]
struct Slot {
    descriptor: VIP_DESCRIPTOR,
    data: u64,
}

/// A NIC with a tag, and some registered receives.
struct Fixture {
    nic: VIP_NIC_HANDLE,
    ptag: VIP_PROTECTION_HANDLE,
    slots: *mut Slot,
    memory: VIP_MEM_HANDLE,
}

impl Fixture {
    fn new() -> Self {
        let nic = output!(VipOpenNic(c"nic0".as_ptr()));
        let ptag = output!(VipCreatePtag(nic));
        let slots = vec![Slot::default(); 4].leak().as_mut_ptr();
        let mut attributes = VIP_MEM_ATTRIBUTES { Ptag: ptag, ..Default::default() };
        let len = 4 * size_of::<Slot>() as VIP_ULONG;
        let memory = output!(VipRegisterMem(nic, slots.cast(), len, &mut attributes));
        Self { nic, ptag, slots, memory }
    }

    /// Those of the safe API's default.
    fn attributes(&self) -> VIP_VI_ATTRIBUTES {
        VIP_VI_ATTRIBUTES {
            ReliabilityLevel: VIP_SERVICE_RELIABLE_DELIVERY | VIP_SERVICE_DFC,
            MaxTransferSize: vipl::limits::MAX_TRANSFER_SIZE as VIP_ULONG,
            Ptag: self.ptag,
            ..Default::default()
        }
    }

    fn receive(&self, index: usize) -> *mut VIP_DESCRIPTOR {
        assert!(index < 4);
        // SAFETY: the slot exists, and is not posted.
        unsafe {
            let slot = self.slots.add(index);
            let data = VIP_PVOID64 { Address: (&raw mut (*slot).data).cast() };
            (*slot).descriptor.CS.SegCount = 1;
            (*slot).descriptor.DS[0].Local =
                VIP_DATA_SEGMENT { Data: data, Handle: self.memory, Length: 8 };
            slot.cast()
        }
    }

    fn address(&self) -> NetAddress {
        let nic: VIP_NIC_ATTRIBUTES = output!(VipQueryNic(self.nic));
        let len = usize::from(nic.NicAddressLen);
        let mut address = NetAddress([nic.NicAddressLen, 4], [0; 82]);
        // SAFETY: the NIC's address has that many bytes, and is never freed.
        let host = unsafe { std::slice::from_raw_parts(nic.LocalNicAddress, len) };
        address.1[..len + 4].copy_from_slice(&[host, b"test"].concat());
        address
    }
}

unsafe extern "C" fn report(context: VIP_PVOID, nic: VIP_NIC_HANDLE, srq: VIPX_SRQ_HANDLE) {
    // SAFETY: the context is a leaked sender.
    unsafe { &*context.cast::<Sender<[usize; 2]>>() }.send([nic.addr(), srq.addr()]).unwrap();
}

fn rust_client(peer: &Peer) {
    let nic = nic();
    let mut vi = connect(&address(peer), &nic.vi());
    while let number @ 1.. = peer.hear() {
        send(&nic, &mut vi, &number.to_ne_bytes());
    }
}

pub fn a_server_on_event_fds_and_a_shared_queue() {
    two(
        |peer| {
            let c = Fixture::new();
            let (cq, srq) = (output!(VipCreateCQ(c.nic, 4)), output!(VipxCreateSrq(c.nic, c.ptag)));
            let vi = output!(VipxCreateViWithSrq(c.nic, &mut c.attributes(), null_mut(), cq, srq));
            (0..3).for_each(|index| call!(VipxPostSrqRecv(srq, c.receive(index), c.memory)));
            let (sender, reports) = channel::<[usize; 2]>();
            call!(VipxSrqNotify(srq, 2, Box::into_raw(Box::new(sender)).cast(), Some(report)));

            let listener = output!(VipxListen(c.nic, c.address().as_c()));
            let requests = EventLoop::new(borrowed(output!(VipxListenerEventFd(listener))));
            peer.tell_host(nic().host());
            let take = || {
                let (mut from, mut attributes, mut request) =
                    (c.address(), c.attributes(), null_mut());
                // SAFETY: each pointer is to a live value of its type.
                let code = unsafe {
                    VipxListenerWait(listener, 0, from.as_c(), &mut attributes, &mut request)
                };
                assert!([VIP_SUCCESS, VIP_TIMEOUT].contains(&code));
                (code == VIP_SUCCESS).then_some(request)
            };
            call!(VipConnectAccept(requests.next(take)[0], vi));
            call!(VipxCloseListener(listener));
            call!(VipxCloseListener(listener), VIP_INVALID_PARAMETER);

            let fd = output!(VipxCQEventFd(cq));
            assert_eq!(output!(VipxCQEventFd(cq)), fd);
            let completions = EventLoop::new(borrowed(fd));
            for index in 0..2 {
                peer.tell(index as u64 + 1);
                let entries = completions.next(|| {
                    let mut entry = (null_mut(), 0);
                    // SAFETY: each pointer is to a live value of its type.
                    (unsafe { VipCQDone(cq, &mut entry.0, &mut entry.1) } == VIP_SUCCESS)
                        .then_some(entry)
                });
                assert_eq!((entries, is_readable(borrowed(fd))), (vec![(vi, VIP_TRUE)], false));
                let slot = c.slots.wrapping_add(index);
                assert_eq!(output!(VipRecvDone(vi)), slot.cast());
                // SAFETY: it has left the queue.
                assert_eq!(unsafe { (*slot).data }, index as u64 + 1);
            }
            assert_eq!(reports.recv_timeout(PATIENCE), Ok([c.nic.addr(), srq.addr()]));
            peer.tell(0);

            call!(VipxDestroySrq(srq), VIP_ERROR_RESOURCE);
            call!(VipDisconnect(vi));
            call!(VipDestroyVi(vi));
            call!(VipxDestroySrq(srq), VIP_INVALID_STATE);
            let mut left = output!(VipxSrqReclaim(srq));
            assert_eq!(left, c.receive(2));
            call!(VipxSrqReclaim(srq, &mut left), VIP_DESCRIPTOR_ERROR);
            assert!(left.is_null());
            call!(VipDeregisterMem(c.nic, c.slots.cast(), c.memory));
            call!(VipDestroyPtag(c.nic, c.ptag), VIP_ERROR_RESOURCE);
            call!(VipxDestroySrq(srq));
            call!(VipDestroyPtag(c.nic, c.ptag));
        },
        rust_client,
    );
}

pub fn bad_handles_are_refused() {
    let (c, closed) = (Fixture::new(), Fixture::new());
    let srq = output!(VipxCreateSrq(closed.nic, closed.ptag));
    let cq = output!(VipCreateCQ(closed.nic, 1));
    let vi = output!(VipxCreateViWithSrq(closed.nic, &mut closed.attributes(), cq, cq, srq));
    let listener = output!(VipxListen(closed.nic, closed.address().as_c()));
    call!(VipCloseNic(closed.nic));
    let made_up = [1, 0xDEAD_BEEF, usize::MAX].map(without_provenance_mut);
    for bad in [null_mut(), c.ptag, closed.nic, srq, cq, vi, listener].into_iter().chain(made_up) {
        let (mut handle, mut fd, mut count, mut descriptor) = (null_mut(), -1, 7, null_mut());
        let (mut attributes, none) = (c.attributes(), null_mut());
        // SAFETY: each pointer is null, or to a live value of its type.
        let codes = unsafe {
            [
                VipxCreateSrq(bad, c.ptag, &mut handle),
                VipxDestroySrq(bad),
                VipxCreateViWithSrq(c.nic, &mut attributes, none, none, bad, &mut handle),
                VipxPostSrqRecv(bad, c.receive(0), c.memory),
                VipxSrqReclaim(bad, &mut descriptor),
                VipxQuerySrq(bad, &mut count),
                VipxSrqNotify(bad, 1, none, Some(report)),
                VipxListen(bad, c.address().as_c(), &mut handle),
                VipxListenerWait(bad, 0, c.address().as_c(), &mut attributes, &mut handle),
                VipxCloseListener(bad),
                VipxCQEventFd(bad, &mut fd),
                VipxSendEventFd(bad, &mut fd),
                VipxRecvEventFd(bad, &mut fd),
                VipxListenerEventFd(bad, &mut fd),
                VipxQueryTransport(bad, &mut std::ptr::null()),
                VipxAllocMem(bad, 8, &mut Default::default(), &mut handle, &mut 0),
                VipxFreeMem(bad, c.slots.cast(), c.memory),
            ]
        };
        assert_eq!(codes, [VIP_INVALID_PARAMETER; 17], "{bad:?}");
        assert_eq!((handle, fd, count), (null_mut(), -1, 7));
    }
}

pub fn bad_arguments_change_nothing() {
    let c = Fixture::new();
    let (srq, cq) = (output!(VipxCreateSrq(c.nic, c.ptag)), output!(VipCreateCQ(c.nic, 1)));
    let vi = output!(VipCreateVi(c.nic, &mut c.attributes(), null_mut(), null_mut()));
    let listener = output!(VipxListen(c.nic, c.address().as_c()));
    let (mut handle, none, mut outside) = (null_mut(), null_mut(), Slot::default());
    let mut long = NetAddress([6, 65], [0; 82]);
    let mut memory = VIP_MEM_ATTRIBUTES { Ptag: c.ptag, ..Default::default() };
    // SAFETY: each pointer is null, or to a live value of its type, or is refused unread.
    let codes = unsafe {
        [
            VipxCreateSrq(c.nic, c.ptag, null_mut()),
            VipxCreateViWithSrq(c.nic, null_mut(), none, none, srq, &mut handle),
            VipxCreateViWithSrq(c.nic, &mut c.attributes(), none, none, srq, null_mut()),
            VipxPostSrqRecv(srq, null_mut(), c.memory),
            VipxPostSrqRecv(srq, c.receive(0), c.memory + 1),
            VipxPostSrqRecv(srq, c.receive(0).byte_add(8), c.memory),
            VipxPostSrqRecv(srq, &mut outside.descriptor, c.memory),
            VipxSrqReclaim(srq, null_mut()),
            VipxQuerySrq(srq, null_mut()),
            VipxSrqNotify(srq, 1, none, None),
            VipxSrqNotify(srq, 0, none, Some(report)),
            VipxSrqNotify(srq, VIP_ULONG::MAX, none, Some(report)),
            VipxListen(c.nic, null_mut(), &mut handle),
            VipxListen(c.nic, long.as_c(), &mut handle),
            VipxListen(c.nic, c.address().as_c(), null_mut()),
            VipxListenerWait(listener, 0, c.address().as_c(), &mut c.attributes(), null_mut()),
            VipxCQEventFd(cq, null_mut()),
            VipxSendEventFd(vi, null_mut()),
            VipxRecvEventFd(vi, null_mut()),
            VipxListenerEventFd(listener, null_mut()),
            VipxAllocMem(c.nic, 0, &mut memory, &mut handle, &mut 0),
            VipxAllocMem(c.nic, 8, &mut memory, null_mut(), &mut 0),
            VipxAllocMem(c.nic, 8, &mut memory, &mut handle, null_mut()),
            VipxFreeMem(c.nic, c.slots.cast(), c.memory),
        ]
    };
    assert_eq!(codes, [VIP_INVALID_PARAMETER; 24]);
    call!(VipxCreateSrq(c.nic, cq, &mut handle), VIP_INVALID_PTAG);
    assert_eq!(output!(VipxQuerySrq(srq)), 0);
    // This would be refused if a descriptor, a handler or memory had been left behind.
    call!(VipxSuspend(0, 0));
    call!(VipxResume());
    call!(VipxDestroySrq(srq));
}

pub fn suspend_gives_its_reason_as_text() {
    let (start, c) = (Holdings::now(), Fixture::new());
    let (mut place, mut attributes) = (null_mut(), VIP_MEM_ATTRIBUTES::default());
    let memory = output!(VipxAllocMem(c.nic, 4096, &mut attributes, &mut place));
    call!(VipxSuspend(VIP_INFINITE, 0), VIP_ERROR_RESOURCE);
    assert!(last_error().contains("VipxAllocMem"), "{}", last_error());
    call!(VipDeregisterMem(c.nic, place, memory), VIP_INVALID_PARAMETER);
    call!(VipxFreeMem(c.nic, place, memory));
    call!(VipxResume(), VIP_INVALID_STATE);
    call!(VipxSuspend(VIP_INFINITE, VIP_INFINITE));
    start.assert_restored();
    call!(VipxSuspend(0, 0), VIP_INVALID_STATE);
    call!(VipOpenNic(c"nic0".as_ptr(), &mut null_mut()), VIP_INVALID_STATE);
    call!(VipxResume());
    call!(VipCloseNic(c.nic));
    start.assert_restored();
}
