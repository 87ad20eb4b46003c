//! One range of a batch: what it must satisfy, and the descriptors that move it.

use std::ops;
use std::sync::Arc;

use crate::api::memory::allocation::{Allocation, Lender};
use crate::api::memory::region::LiveRegion;
use crate::os::span::Span;
use crate::provider::{Handle, MemHandle};
use crate::via::error::{Error, Result};
use crate::{Access, Buffer, Descriptor, Ptag, RemoteRegion};

pub(super) struct Range {
    pub(super) direction: Direction,
    pub(super) local: Local,
    pub(super) remote: RemoteRegion,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Direction {
    Read,
    Write,
}

pub(super) enum Local {
    Buffer(Buffer),
    Region(Arc<LiveRegion>, ops::Range<usize>),
}

impl Range {
    /// How many bytes it moves, which is the length of its source.
    pub(super) fn len(&self) -> usize {
        match (self.direction, &self.local) {
            (Direction::Read, _) => self.remote.len(),
            (Direction::Write, Local::Buffer(buffer)) => buffer.len(),
            (Direction::Write, Local::Region(_, part)) => part.len(),
        }
    }

    /// Refuses what would end the connection, and registers the program's own memory.
    pub(super) fn prepare(&mut self, ptag: &Ptag) -> Result<()> {
        let (len, is_read) = (self.len(), self.direction == Direction::Read);
        let (needed, name) =
            if is_read { (Access::READ, "reads") } else { (Access::WRITE, "writes") };
        if !self.remote.access().allows(needed) {
            return Err(Error::parameter(format!("the remote region allows no {name}")));
        }
        check_room(len, self.remote.len(), "remote region")?;
        let (is_read_only, tag) = match &mut self.local {
            Local::Buffer(buffer) => {
                check_room(len, buffer.capacity(), "buffer")?;
                buffer.0.allocation.prepare_for(ptag)?;
                (buffer.is_read_only(), buffer.0.allocation.tag)
            }
            Local::Region(region, part) => {
                if part.start > part.end || part.end > region.len {
                    return Err(Error::parameter(format!(
                        "the range {part:?} is not within the local region of {} bytes",
                        region.len
                    )));
                }
                (region.read_only().is_some(), region.ptag.handle())
            }
        };
        if is_read && is_read_only {
            return Err(Error::parameter("a read cannot fill read-only memory"));
        }
        if len != 0 && tag != ptag.handle() {
            return Err(Error::parameter(
                "the local memory has another protection tag than the VI",
            ));
        }
        Ok(())
    }

    pub(super) fn on_success(&mut self) {
        if let (Direction::Read, Local::Buffer(buffer)) = (self.direction, &mut self.local) {
            buffer.set_len(self.remote.len());
        }
    }

    /// The local bytes and their registration, once it has been prepared.
    fn memory(&self) -> (Span, MemHandle, Handle) {
        match &self.local {
            Local::Buffer(Buffer(block)) => {
                (block.part.take(self.len()), block.allocation.handle, block.allocation.tag)
            }
            Local::Region(region, part) => {
                let span = Span::new(region.memory.address + part.start, part.len());
                (span, region.memory.handle, region.ptag.handle())
            }
        }
    }
}

fn check_room(len: usize, room: usize, destination: &str) -> Result<()> {
    if len > room {
        return Err(Error::parameter(format!(
            "{len} bytes do not fit a {destination} of {room} bytes"
        )));
    }
    Ok(())
}

/// The ranges of a batch that is under way. Each descriptor is an owner of them, so the memory stays
/// for as long as any is posted, even if the batch is cancelled.
pub(super) struct LentRanges(pub(super) Vec<Range>);

impl Lender for LentRanges {
    fn take_back(&self, _: usize) {}
}

impl LentRanges {
    /// The descriptor for `len` bytes of one range, from `offset` on. The range has been prepared.
    pub(super) fn piece(self: &Arc<Self>, index: usize, offset: usize, len: usize) -> Descriptor {
        let range = &self.0[index];
        let (span, handle, tag) = range.memory();
        // SAFETY: the span is within memory that the range keeps allocated and registered. Nobody has
        // a slice of that while the ranges are lent, and `run` takes none from this buffer.
        let lent =
            unsafe { Allocation::lent(self.clone(), span.skip(offset).take(len), handle, tag) };
        let (buffer, remote) = (Buffer::over(lent), range.remote.address().offset(offset));
        match range.direction {
            Direction::Read => Descriptor::rdma_read(buffer, remote),
            Direction::Write => Descriptor::rdma_write(buffer, remote),
        }
    }
}
