//! The rig for the C calls: thin wrappers, for what most cases need. Nothing here is ever freed, so
//! every pointer stays valid until the process ends.

#![allow(
    clippy::not_unsafe_ptr_arg_deref,
    reason = "a handle looks like a pointer, and is a number"
)]
#![allow(clippy::len_without_is_empty, reason = "no case asks")]

mod descriptor;
mod macros;
mod memory;
mod nic;
mod pair;
mod vi;

pub use std::ptr::null_mut;

pub use descriptor::Desc;
pub use memory::Segment;
pub use nic::{Address, Nic, host_of};
pub use pair::{End, connected, connected_with};
pub use vi::{Queue, Queue::*, UNTOUCHED, Vi};
pub use vipl_ffi::*;

pub use crate::{Peer, call, code, get, gives, ok, pattern, succeeds, suite, two, until};

pub const PATIENCE: VIP_ULONG = crate::PATIENCE.as_millis() as VIP_ULONG;
pub const KIB: usize = 1 << 10;
pub const MIB: usize = 1 << 20;

pub const UNRELIABLE: u16 = VIP_SERVICE_UNRELIABLE;
pub const DELIVERY: u16 = VIP_SERVICE_RELIABLE_DELIVERY;
pub const RECEPTION: u16 = VIP_SERVICE_RELIABLE_RECEPTION;
pub const RELIABLE: u16 = DELIVERY | RECEPTION;
pub const ALL: u16 = UNRELIABLE | RELIABLE;

pub const SENT: u32 = VIP_STATUS_DONE | VIP_STATUS_OP_SEND;
pub const RECEIVED: u32 = VIP_STATUS_DONE | VIP_STATUS_OP_RECEIVE;
pub const WRITTEN: u32 = VIP_STATUS_DONE | VIP_STATUS_OP_RDMA_WRITE;
pub const READ: u32 = VIP_STATUS_DONE | VIP_STATUS_OP_RDMA_READ;
pub const ANNOUNCED: u32 = VIP_STATUS_DONE | VIP_STATUS_OP_REMOTE_RDMA_WRITE | VIP_STATUS_IMMEDIATE;
pub const FLUSHED: u32 = VIP_STATUS_DESC_FLUSHED_ERROR;
pub const IN_DOUBT: u32 = VIP_STATUS_TRANSPORT_ERROR;

/// Sizes on both sides of each transport's thresholds.
pub const SIZES: [usize; 19] = [
    1,
    7,
    8,
    32,
    33,
    220,
    1056,
    1057,
    4192,
    4193,
    8164,
    8165,
    8232,
    8233,
    40_000,
    65_535,
    65_536,
    65_537,
    MIB + 3,
];

pub fn last_error() -> String {
    call!(std::ffi::CStr::from_ptr(VipxLastErrorText())).to_string_lossy().into_owned()
}

/// Lets a handle or another pointer go to a second thread.
#[derive(Clone, Copy)]
pub struct Shared<T>(T);

// SAFETY: the library is thread-safe, and nothing that tests point to is freed.
unsafe impl<T> std::marker::Send for Shared<T> {}

impl<T> Shared<T> {
    pub fn new(value: T) -> Self {
        Self(value)
    }

    pub fn get(self) -> T {
        self.0
    }
}

/// Starts a thread with a call that blocks, and returns once that thread is asleep.
pub fn blocked<T: std::marker::Send + 'static>(
    call: impl FnOnce() -> T + 'static,
) -> std::thread::JoinHandle<T> {
    let (call, (sender, receiver)) = (Shared::new(call), std::sync::mpsc::channel());
    let thread = std::thread::spawn(move || {
        sender.send(std::fs::read_link("/proc/thread-self").unwrap()).unwrap();
        call.get()()
    });
    let wchan = std::path::Path::new("/proc").join(receiver.recv().unwrap()).join("syscall");
    // Locks sleep on a futex too, but only for as long as their holder runs.
    let is_asleep = || {
        let syscall = std::fs::read_to_string(&wchan).expect("the call has not returned");
        let number = syscall.split(' ').next().and_then(|number| number.parse().ok());
        matches!(number, Some(libc::SYS_futex | libc::SYS_futex_waitv | libc::SYS_ppoll))
    };
    until("the thread to sleep", || (0..200).all(|_| is_asleep()).then_some(()));
    thread
}
