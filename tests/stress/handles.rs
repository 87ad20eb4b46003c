//! Handles that threads share, and calls on them that allow for another thread's destroy.

use vipl_ffi::*;
use vipl_tests::ffi::{Queue, UNTOUCHED, Vi, get, succeeds};

pub const SEND: usize = 0;
pub const RECV: usize = 1;

/// A handle of any kind, in a form that threads can share.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Handle(usize);

impl Handle {
    pub fn new(raw: VIP_PVOID) -> Self {
        Self(raw.addr())
    }

    pub fn raw(self) -> VIP_PVOID {
        std::ptr::without_provenance_mut(self.0)
    }
}

pub fn open_nic() -> Handle {
    Handle::new(get!(VipOpenNic(c"nic0".as_ptr())))
}

pub fn vi_attributes(level: u16, ptag: Handle) -> VIP_VI_ATTRIBUTES {
    VIP_VI_ATTRIBUTES {
        ReliabilityLevel: level,
        MaxTransferSize: 1 << 20,
        Ptag: ptag.raw(),
        EnableRdmaWrite: VIP_TRUE,
        EnableRdmaRead: (level & VIP_SERVICE_UNRELIABLE == 0).into(),
        ..Default::default()
    }
}

pub fn create_vi(
    nic: Handle,
    mut attributes: VIP_VI_ATTRIBUTES,
    cqs: [Handle; 2],
    srq: Option<Handle>,
) -> Handle {
    let [send, recv] = cqs.map(Handle::raw);
    match srq {
        Some(srq) => Handle::new(get!(VipxCreateViWithSrq(
            nic.raw(),
            &mut attributes,
            send,
            recv,
            srq.raw()
        ))),
        None => Handle::new(get!(VipCreateVi(nic.raw(), &mut attributes, send, recv))),
    }
}

/// `None` if the handle is dead.
pub fn state_of(vi: Handle) -> Option<VIP_VI_STATE> {
    let (mut state, mut attributes, mut send, mut recv) = Default::default();
    succeeds!(
        VipQueryVi(vi.raw(), &mut state, &mut attributes, &mut send, &mut recv),
        VIP_INVALID_PARAMETER
    )
    .then_some(state)
}

/// Done, or with a time-out, Wait. Gives the code, which the caller checks, and any descriptor.
pub fn dequeue(vi: Handle, side: usize, timeout: Option<VIP_ULONG>) -> (VIP_RETURN, Option<usize>) {
    let (vi, queue) = (Vi(vi.raw()), [Queue::Send, Queue::Recv][side]);
    let (code, found) = timeout.map_or_else(|| vi.done(queue), |timeout| vi.wait(queue, timeout));
    (code, (!found.is_null() && found != UNTOUCHED).then(|| found.expose_provenance()))
}
