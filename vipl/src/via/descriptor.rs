//! Descriptors as they lie in the program's memory. The program may change them at any time, so
//! each field is copied once and then checked.

use std::mem::offset_of;
use std::sync::atomic::{AtomicU32, Ordering};

use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::region::MemHandle;
use super::status::Status;
use crate::os::span::Span;

pub(crate) const ALIGNMENT: usize = 64;

/// The `Control` field.
pub(crate) mod control {
    pub(crate) const OP_SENDRECV: u16 = 0;
    pub(crate) const OP_RDMA_WRITE: u16 = 1;
    pub(crate) const OP_RDMA_READ: u16 = 2;
    pub(crate) const OP_MASK: u16 = 3;
    /// VIPL reserves this operation, and the bits that say which atomic it is.
    pub(crate) const OP_ATOMIC: u16 = 3;
    pub(crate) const OP_FETCH_ADD: u16 = 0x10 | OP_ATOMIC;
    pub(crate) const OP_COMPARE_SWAP: u16 = 0x20 | OP_ATOMIC;
    pub(crate) const IMMEDIATE: u16 = 4;
    pub(crate) const FENCE: u16 = 8;
    pub(crate) const RESERVED: u16 = 0xFFF0;
}

/// `VIP_CONTROL_SEGMENT`. The library never reads or writes `links` and `reserved`.
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct ControlSegment {
    pub(crate) links: [u32; 3],
    pub(crate) segment_count: u16,
    pub(crate) control: u16,
    pub(crate) reserved: u32,
    pub(crate) immediate: u32,
    pub(crate) length: u32,
    pub(crate) status: u32,
}

/// `VIP_DATA_SEGMENT`, or `VIP_ADDRESS_SEGMENT`, which has no length.
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct Segment {
    pub(crate) address: u64,
    pub(crate) region: MemHandle,
    pub(crate) length: u32,
}

impl Segment {
    #[inline]
    pub(crate) fn span(self) -> Span {
        Span::new(self.address as usize, self.length as usize)
    }
}

/// The address of a descriptor.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DescriptorAddress(pub usize);

impl DescriptorAddress {
    /// The bytes of a descriptor with that many segments.
    #[inline]
    pub(crate) fn extent(self, segments: u16) -> Span {
        Span::new(
            self.0,
            size_of::<ControlSegment>() + usize::from(segments) * size_of::<Segment>(),
        )
    }
}

/// A descriptor that may be touched: its control segment and `segments` more are pinned.
#[derive(Clone, Copy)]
pub(crate) struct CheckedDescriptor {
    address: DescriptorAddress,
    segments: u16,
}

impl CheckedDescriptor {
    /// # Safety
    /// The descriptor is aligned, and its extent stays valid for as long as the result is used.
    #[inline]
    pub(crate) unsafe fn new(address: DescriptorAddress, segments: u16) -> Self {
        Self { address, segments }
    }

    #[inline]
    pub(crate) fn address(self) -> DescriptorAddress {
        self.address
    }

    #[inline]
    fn field<T>(self, offset: usize) -> *mut T {
        std::ptr::with_exposed_provenance_mut(self.address.0 + offset)
    }

    #[inline]
    fn read<T>(self, offset: usize) -> T {
        // SAFETY: callers name an aligned, plain field within the extent.
        unsafe { self.field::<T>(offset).read_volatile() }
    }

    #[inline]
    fn write(self, offset: usize, value: u32) {
        // SAFETY: callers name a field of the control segment.
        unsafe { self.field::<u32>(offset).write_volatile(value) }
    }

    #[inline]
    pub(crate) fn segment_count(self) -> u16 {
        self.read(offset_of!(ControlSegment, segment_count))
    }

    #[inline]
    pub(crate) fn control(self) -> u16 {
        self.read(offset_of!(ControlSegment, control))
    }

    #[inline]
    pub(crate) fn immediate(self) -> u32 {
        self.read(offset_of!(ControlSegment, immediate))
    }

    #[inline]
    pub(crate) fn length(self) -> u32 {
        self.read(offset_of!(ControlSegment, length))
    }

    #[inline]
    pub(crate) fn segment(self, index: u16) -> Segment {
        assert!(index < self.segments);
        let at = self.address.extent(index).len;
        Segment {
            address: self.read(at),
            region: self.read(at + offset_of!(Segment, region)),
            length: self.read(at + offset_of!(Segment, length)),
        }
    }

    #[inline]
    pub(crate) fn set_immediate(self, value: u32) {
        self.write(offset_of!(ControlSegment, immediate), value);
    }

    #[inline]
    pub(crate) fn set_length(self, value: u32) {
        self.write(offset_of!(ControlSegment, length), value);
    }

    /// Programs spin on this word, so it is written after all else.
    #[inline]
    pub(crate) fn set_status(self, status: Status) {
        // SAFETY: the word is aligned, and within the control segment.
        let word = unsafe { AtomicU32::from_ptr(self.field(offset_of!(ControlSegment, status))) };
        word.store(status.0, Ordering::Release);
    }
}
