//! Descriptors. Each lies in a slot, beside what its completion will need and room for a short message.

use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;
use std::sync::Arc;

use vipl::provider::{self, Dequeued, DescriptorAddress, Handle, MemHandle, Memory, Status};
use vipl::{Access, WorkQueue};

use crate::error::Result;
use crate::nic::Nic;

/// The most buffers of one operation.
pub const IOV_LIMIT: usize = 4;

/// The longest message that is copied: 256 bytes behind the header of `ofi_rxm`.
pub const INJECT_SIZE: usize = 320;

const SLOTS_PER_CHUNK: usize = 256;

/// The values of a descriptor's `Control` field.
pub mod control {
    pub const SEND_OR_RECEIVE: u16 = 0;
    pub const RDMA_WRITE: u16 = 1;
    pub const RDMA_READ: u16 = 2;
    pub const IMMEDIATE: u16 = 4;
}

#[derive(Clone, Copy, Default)]
pub struct Buffer {
    pub address: usize,
    pub len: usize,
    pub region: MemHandle,
}

/// When an operation gets an entry in its completion queue.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Report {
    Always,
    OnError,
    /// It has no context, without which `ofi_rxm` would crash on the entry.
    Never,
}

/// What the completion of a descriptor means.
#[derive(Clone, Copy)]
pub enum Role {
    /// Nothing, unless it fails: the operation has a later descriptor.
    Part,
    /// An operation has finished.
    Last { context: usize, flags: u64, report: Report },
    /// A piece of a long receive has come.
    Piece,
    /// The listener's answer has come.
    Answer,
}

/// `VIP_DATA_SEGMENT`, or `VIP_ADDRESS_SEGMENT`.
#[derive(Clone, Copy, Default)]
#[repr(C)]
struct Segment {
    address: u64,
    region: MemHandle,
    len: u32,
}

/// It starts with a `VIP_DESCRIPTOR`.
#[repr(C, align(64))]
pub struct Slot {
    links: [u32; 3],
    segment_count: u16,
    pub control: u16,
    reserved: u32,
    pub immediate: u32,
    pub len: u32,
    status: u32,
    segments: [Segment; 1 + IOV_LIMIT],

    pub role: Role,
    /// Whether the last slot of a transmit only asks the peer for `FI_TRANSMIT_COMPLETE`.
    pub confirms_transmit: bool,
    /// That of the slot itself.
    region: MemHandle,
    pub bytes: [u8; INJECT_SIZE],
}

impl Slot {
    /// Makes it an empty descriptor.
    #[inline]
    pub fn begin(&mut self, control: u16) {
        (self.segment_count, self.control, self.len) = (0, control, 0);
    }

    #[inline]
    fn push(&mut self, segment: Segment) {
        self.segments[usize::from(self.segment_count)] = segment;
        self.segment_count += 1;
    }

    #[inline]
    pub fn add_remote(&mut self, address: u64, region: MemHandle) {
        self.push(Segment { address, region, len: 0 });
    }

    /// Adds up to `len` bytes of the buffers, starting `skip` bytes into them.
    #[inline(always)]
    pub fn add_local(&mut self, buffers: &[Buffer], mut skip: usize, len: usize) {
        for buffer in buffers {
            let skipped = skip.min(buffer.len);
            let taken = (buffer.len - skipped).min(len - self.len as usize) as u32;
            skip -= skipped;
            if taken != 0 {
                let address = (buffer.address + skipped) as u64;
                self.push(Segment { address, region: buffer.region, len: taken });
                self.len += taken;
            }
        }
    }

    /// The first bytes of its own room.
    #[inline]
    pub fn own_buffer(&self, len: usize) -> Buffer {
        let address = (&raw const *self).addr() + std::mem::offset_of!(Self, bytes);
        Buffer { address, len, region: self.region }
    }
}

/// The only reference to a slot that is not posted. It is valid for as long as its `Slots`.
pub struct SlotRef(NonNull<Slot>);

// SAFETY: it is the only reference.
unsafe impl Send for SlotRef {}

impl Deref for SlotRef {
    type Target = Slot;

    fn deref(&self) -> &Slot {
        // SAFETY: it is the only reference, and vipl does not hold the slot.
        unsafe { self.0.as_ref() }
    }
}

impl DerefMut for SlotRef {
    fn deref_mut(&mut self) -> &mut Slot {
        // SAFETY: as for `deref`.
        unsafe { self.0.as_mut() }
    }
}

/// A pool that grows with the number of operations under way.
pub struct Slots {
    nic: Arc<Nic>,
    /// The last to be freed is taken first, as it is still in the cache.
    free: Vec<SlotRef>,
    chunks: Vec<(Vec<Slot>, Memory)>,
}

impl Slots {
    pub fn new(nic: Arc<Nic>) -> Self {
        Self { nic, free: Vec::new(), chunks: Vec::new() }
    }

    #[inline]
    pub fn take(&mut self) -> Result<SlotRef> {
        match self.free.pop() {
            Some(slot) => Ok(slot),
            None => self.grow(),
        }
    }

    #[cold]
    fn grow(&mut self) -> Result<SlotRef> {
        let mut chunk = Vec::<Slot>::with_capacity(SLOTS_PER_CHUNK);
        let (first, len) = (chunk.as_mut_ptr(), size_of::<[Slot; SLOTS_PER_CHUNK]>());
        // SAFETY: the chunk outlives its region.
        let memory = unsafe { self.nic.register(first.expose_provenance(), len, Access::NONE) }?;
        for index in (0..SLOTS_PER_CHUNK).rev() {
            let slot = Slot {
                links: [0; 3],
                segment_count: 0,
                control: 0,
                reserved: 0,
                immediate: 0,
                len: 0,
                status: 0,
                segments: Default::default(),
                role: Role::Part,
                confirms_transmit: false,
                region: memory.handle,
                bytes: [0; INJECT_SIZE],
            };
            // SAFETY: the place is within the chunk's capacity.
            unsafe {
                first.add(index).write(slot);
                self.free.push(SlotRef(NonNull::new_unchecked(first.add(index))));
            }
        }
        self.chunks.push((chunk, memory));
        self.take()
    }

    #[inline]
    pub fn release(&mut self, slot: SlotRef) {
        self.free.push(slot);
    }

    /// Gives the slot to vipl, until `dequeue` returns it.
    #[inline(always)]
    pub fn post(&mut self, vi: Handle, queue: WorkQueue, slot: SlotRef) -> Result<()> {
        let (address, region) = (DescriptorAddress(slot.0.addr().get()), slot.region.into());
        // SAFETY: nothing of ours touches the slot until it is dequeued.
        unsafe {
            // A send whose completion goes to a CQ never takes the inline path.
            if !(queue == WorkQueue::Recv && provider::post_inline(vi, queue, address, region))
                && let Err(error) = provider::post(vi, queue, address, region)
            {
                self.release(slot);
                return Err(error.into());
            }
        }
        Ok(())
    }

    /// The oldest slot of a work queue, if it has finished.
    #[inline]
    pub fn dequeue(&mut self, vi: Handle, queue: WorkQueue) -> Option<(SlotRef, Status)> {
        let found = provider::done_inline(vi, queue).or_else(|| provider::done(vi, queue).ok());
        let Some(Dequeued::Done(address, status)) = found else { return None };
        Some((SlotRef(NonNull::new(std::ptr::with_exposed_provenance_mut(address.0))?), status))
    }
}

impl Drop for Slots {
    fn drop(&mut self) {
        for &(_, memory) in &self.chunks {
            let _ = provider::deregister(memory);
        }
    }
}
