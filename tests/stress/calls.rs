//! Calls of the C interface, each with the return codes that it may give.

use std::ffi::CStr;

use vipl_ffi::*;

/// Makes a call, and fails unless it gives `VIP_SUCCESS` or a listed code.
macro_rules! code {
    ($call:ident($($argument:expr),*) $(, $allowed:pat)?) => {{
        // SAFETY: pointers are to locals, or to blocks that stay until the library has let them go.
        let code = unsafe { $call($($argument),*) };
        if !matches!(code, VIP_SUCCESS $(| $allowed)?) {
            panic!("{} gave {code} ({})", stringify!($call), $crate::calls::last_error());
        }
        code
    }};
}

/// Like `code!`, and says whether the call succeeded.
macro_rules! call {
    ($($all:tt)*) => { matches!(code!($($all)*), VIP_SUCCESS) };
}

/// Makes a call that must succeed.
macro_rules! must {
    ($($all:tt)*) => {{ code!($($all)*); }};
}

/// Makes a call that must succeed, and gives the handle that it stores in its last argument.
macro_rules! make {
    ($call:ident($($argument:expr),*)) => {{
        let mut made = VIP_PVOID::default();
        must!($call($($argument,)* &mut made));
        $crate::calls::Handle::from(made)
    }};
}

pub const SEND: usize = 0;
pub const RECV: usize = 1;

/// A handle of any kind, in a form that threads can share.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Handle(usize);

impl Handle {
    pub fn raw(self) -> VIP_PVOID {
        std::ptr::without_provenance_mut(self.0)
    }
}

impl From<VIP_PVOID> for Handle {
    fn from(raw: VIP_PVOID) -> Self {
        Self(raw.addr())
    }
}

pub fn last_error() -> String {
    // SAFETY: the text lasts until this thread's next call.
    unsafe { CStr::from_ptr(VipxLastErrorText()) }.to_string_lossy().into()
}

pub fn open_nic() -> Handle {
    make!(VipOpenNic(c"nic0".as_ptr()))
}

/// A handler's context.
pub fn context<T>(of: &T) -> VIP_PVOID {
    std::ptr::from_ref(of).cast_mut().cast()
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
        Some(srq) => make!(VipxCreateViWithSrq(nic.raw(), &mut attributes, send, recv, srq.raw())),
        None => make!(VipCreateVi(nic.raw(), &mut attributes, send, recv)),
    }
}

/// `None` if the handle is dead.
pub fn state_of(vi: Handle) -> Option<VIP_VI_STATE> {
    let (mut state, mut attributes, mut send, mut recv) = Default::default();
    call!(
        VipQueryVi(vi.raw(), &mut state, &mut attributes, &mut send, &mut recv),
        VIP_INVALID_PARAMETER
    )
    .then_some(state)
}

/// Done, or with a time-out, Wait. Gives the code, which the caller checks, and any descriptor.
pub fn dequeue(vi: Handle, side: usize, timeout: Option<VIP_ULONG>) -> (VIP_RETURN, Option<usize>) {
    let (vi, mut found) = (vi.raw(), std::ptr::null_mut());
    // SAFETY: the pointer is to a local.
    let code = unsafe {
        match (side, timeout) {
            (SEND, None) => VipSendDone(vi, &mut found),
            (SEND, Some(timeout)) => VipSendWait(vi, timeout, &mut found),
            (_, None) => VipRecvDone(vi, &mut found),
            (_, Some(timeout)) => VipRecvWait(vi, timeout, &mut found),
        }
    };
    (code, (!found.is_null()).then(|| found.expose_provenance()))
}

/// A `VIP_NET_ADDRESS` with room for any host and discriminator.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Address {
    lengths: [u16; 2],
    bytes: [u8; 256],
}

impl Address {
    pub fn new(host: &[u8], discriminator: &str) -> Self {
        let (mut bytes, both) = ([0; 256], [host, discriminator.as_bytes()].concat());
        bytes[..both.len()].copy_from_slice(&both);
        Self { lengths: [host.len() as u16, discriminator.len() as u16], bytes }
    }

    /// Calls only read an address through this.
    pub fn input(&self) -> *mut VIP_NET_ADDRESS {
        context(self).cast()
    }

    pub fn output(&mut self) -> *mut VIP_NET_ADDRESS {
        std::ptr::from_mut(self).cast()
    }
}

pub fn host_of(nic: Handle) -> Vec<u8> {
    let mut about = VIP_NIC_ATTRIBUTES::default();
    must!(VipQueryNic(nic.raw(), &mut about));
    // SAFETY: the library keeps that many bytes there.
    unsafe { std::slice::from_raw_parts(about.LocalNicAddress, about.NicAddressLen.into()) }.into()
}
