//! Descriptors.

use std::sync::atomic::{AtomicU32, Ordering::Acquire};

use super::*;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Desc {
    pub pointer: *mut VIP_DESCRIPTOR,
    pub handle: VIP_MEM_HANDLE,
}

impl Desc {
    /// Builds a descriptor in `room`. For RDMA, the first segment is the peer's.
    pub fn new(room: Segment, control: u16, segments: &[Segment]) -> Self {
        let descriptor = Self { pointer: room.pointer().cast(), handle: room.handle };
        let is_rdma = control & VIP_CONTROL_OP_MASK != VIP_CONTROL_OP_SENDRECV;
        let data = segments.iter().skip(is_rdma.into());
        *descriptor.control() = VIP_CONTROL_SEGMENT {
            SegCount: segments.len() as u16,
            Control: control,
            Length: data.map(|segment| segment.len as u32).sum(),
            ..Default::default()
        };
        for (index, segment) in segments.iter().enumerate() {
            let place = room.part(32 + 16 * index, 16).pointer().cast::<VIP_DATA_SEGMENT>();
            call!(place.write(VIP_DATA_SEGMENT {
                Data: VIP_PVOID64 { AddressBits: segment.address as u64 },
                Handle: segment.handle,
                Length: if is_rdma && index == 0 { 0 } else { segment.len as u32 },
            }));
        }
        descriptor
    }

    pub fn control(self) -> &'static mut VIP_CONTROL_SEGMENT {
        call!(&mut (*self.pointer).CS)
    }

    pub fn with_immediate(self, value: u32) -> Self {
        self.control().Control |= VIP_CONTROL_IMMEDIATE;
        self.control().ImmediateData = value;
        self
    }

    pub fn len(self) -> usize {
        self.control().Length as usize
    }

    pub fn status(self) -> u32 {
        call!(AtomicU32::from_ptr(&raw mut (*self.pointer).CS.Status)).load(Acquire)
    }

    /// Watches `Status`, with no call to the library.
    #[track_caller]
    pub fn await_status(self) -> u32 {
        until("a descriptor's status", || Some(self.status()).filter(|status| *status != 0))
    }
}
