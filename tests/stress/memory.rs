//! Registered memory, the descriptors in it, and the data that the tests move.

use std::alloc::{Layout, alloc_zeroed, dealloc};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU32, Ordering::Acquire};

use fastrand::Rng;
use vipl_ffi::*;
use vipl_tests::ffi::succeeds;

use crate::handles::Handle;

/// The longest message. It takes several chunks of a ring.
pub const LONGEST: usize = 160 << 10;

/// Every payload is a stretch of this, so its offset is enough to check it.
pub static TEXT: LazyLock<Vec<u8>> = LazyLock::new(|| vipl_tests::pattern(1, 2 * LONGEST));

/// Mostly short, at times around the longest record of a ring, and now and then long.
pub fn any_length(rng: &mut Rng) -> usize {
    let limit = [64, 64, 64, 64, 1200, 1200, 9000, LONGEST][rng.usize(..8)];
    rng.usize(..=limit)
}

/// A registered allocation of its own, so that a sanitizer sees any touch after it has gone.
pub struct Block {
    pub address: usize,
    pub region: VIP_MEM_HANDLE,
    nic: Handle,
    layout: Layout,
}

pub fn open_to_peers(ptag: Handle) -> VIP_MEM_ATTRIBUTES {
    VIP_MEM_ATTRIBUTES { Ptag: ptag.raw(), EnableRdmaWrite: VIP_TRUE, EnableRdmaRead: VIP_TRUE }
}

impl Block {
    /// Zeroed. `None` if the NIC has been closed.
    pub fn new(nic: Handle, ptag: Handle, len: usize) -> Option<Self> {
        let layout = Layout::from_size_align(len, 64).expect("a small size");
        // SAFETY: no caller asks for 0 bytes.
        let start = unsafe { alloc_zeroed(layout) };
        let mut block = Self { address: start.expose_provenance(), region: 0, nic, layout };
        let (rights, region) = (&mut open_to_peers(ptag), &mut block.region);
        succeeds!(
            VipRegisterMem(nic.raw(), start.cast(), len as _, rights, region),
            VIP_INVALID_PARAMETER
        )
        .then_some(block)
    }

    pub fn deregister(&self) -> bool {
        succeeds!(
            VipDeregisterMem(self.nic.raw(), self.address as _, self.region),
            VIP_INVALID_PARAMETER
        )
    }

    /// The caller knows that the library is not using these bytes.
    pub fn write(&self, at: usize, bytes: &[u8]) {
        assert!(at + bytes.len() <= self.layout.size());
        // SAFETY: the range is within the block.
        unsafe { ((self.address + at) as *mut u8).copy_from(bytes.as_ptr(), bytes.len()) }
    }

    /// The caller knows that the library is not writing these bytes.
    pub fn holds(&self, at: usize, bytes: &[u8]) -> bool {
        assert!(at + bytes.len() <= self.layout.size());
        // SAFETY: the range is within the block.
        bytes == unsafe { std::slice::from_raw_parts((self.address + at) as *const _, bytes.len()) }
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        self.deregister();
        // SAFETY: it was allocated with this layout.
        unsafe { dealloc(self.address as *mut u8, self.layout) }
    }
}

/// Where an RDMA operation goes.
#[derive(Clone, Copy)]
pub struct Remote {
    pub address: usize,
    pub region: VIP_MEM_HANDLE,
}

/// A descriptor, followed by its buffer.
pub struct Parcel(pub Block);

impl Parcel {
    const BUFFER: usize = size_of::<VIP_DESCRIPTOR>();

    pub fn new(nic: Handle, ptag: Handle, room: usize) -> Option<Self> {
        Block::new(nic, ptag, Self::BUFFER + room).map(Self)
    }

    pub fn descriptor(&self) -> *mut VIP_DESCRIPTOR {
        self.0.address as _
    }

    pub fn describe(&self, control: u16, len: usize, immediate: usize, remote: Option<Remote>) {
        let mut made = VIP_DESCRIPTOR::default();
        (made.CS.Control, made.CS.SegCount) = (control, 1 + u16::from(remote.is_some()));
        (made.CS.Length, made.CS.ImmediateData) = (len as u32, immediate as u32);
        let at = |address: usize| VIP_PVOID64 { AddressBits: address as u64 };
        let (buffer, region) = (at(self.0.address + Self::BUFFER), self.0.region);
        let local = VIP_DATA_SEGMENT { Data: buffer, Handle: region, Length: len as u32 };
        made.DS = [VIP_DESCRIPTOR_SEGMENT { Local: local }; 2];
        if let Some(Remote { address, region }) = remote {
            made.DS[0].Remote =
                VIP_ADDRESS_SEGMENT { Data: at(address), Handle: region, Reserved: 0 };
        }
        // SAFETY: the block starts with room for it, and it is not posted.
        unsafe { self.descriptor().write(made) }
    }

    /// For a descriptor that is not posted.
    pub fn head(&self) -> VIP_CONTROL_SEGMENT {
        // SAFETY: the block starts with one.
        unsafe { self.descriptor().read().CS }
    }

    /// For a descriptor that may be posted.
    pub fn is_done(&self) -> bool {
        // SAFETY: the word is in the block, and the library stores it atomically.
        let status = unsafe { AtomicU32::from_ptr(&raw mut (*self.descriptor()).CS.Status) };
        status.load(Acquire) & VIP_STATUS_DONE != 0
    }

    pub fn fill(&self, bytes: &[u8]) {
        self.0.write(Self::BUFFER, bytes);
    }

    pub fn holds(&self, bytes: &[u8]) -> bool {
        self.0.holds(Self::BUFFER, bytes)
    }
}
