//! Batches: lists of RDMA reads and writes of any count and size, each list with one future.

mod range;
mod run;
mod transfer;

use std::fmt;
use std::ops::RangeBounds;

use self::range::{Direction, Local, Range};
pub use self::transfer::BatchTransfer;
use crate::api::memory::bounds;
use crate::{Buffer, Descriptor, Region, RemoteRegion};

/// RDMA reads and writes of any count and size, and perhaps a notification at their end. Give it to
/// [`SharedVi::send_batch`](crate::SharedVi::send_batch).
///
/// Each range moves all of its source, to the start of its destination. The local end is a [`Buffer`],
/// which the batch holds, or a part of a [`Region`], which any number of batches may use at once.
/// Ranges are done in no fixed order, so none should depend on another.
///
/// A batch comes back when it has finished, well or not. Take its buffers, or send it again.
///
/// ```
/// use vipl::{Batch, Region, RemoteRegion, SharedVi};
///
/// /// Fills our cache with some of the peer's blocks, and tells the peer that it may reuse them.
/// async fn fetch(vi: &SharedVi, theirs: RemoteRegion, blocks: &[usize], ours: &Region) -> vipl::Result<()> {
///     const BLOCK: usize = 1 << 20;
///     let mut batch = Batch::new();
///     for (slot, block) in blocks.iter().enumerate() {
///         batch.read_to_region(theirs.slice(block * BLOCK..(block + 1) * BLOCK)?, ours, slot * BLOCK);
///     }
///     batch.notify(b"done".to_vec());
///     vi.send_batch(batch).await?;
///     Ok(())
/// }
/// ```
#[derive(Default)]
pub struct Batch {
    ranges: Vec<Range>,
    notification: Option<Descriptor>,
}

impl Batch {
    /// Makes an empty batch.
    pub fn new() -> Self {
        Self::default()
    }

    /// Reads `from` into a buffer, whose capacity must be enough. If the batch succeeds, the buffer
    /// has the length of `from`.
    pub fn read(&mut self, from: RemoteRegion, to: impl Into<Buffer>) {
        self.add(Direction::Read, Local::Buffer(to.into()), from);
    }

    /// Reads `from` into a region of ours, starting at `offset`.
    pub fn read_to_region(&mut self, from: RemoteRegion, to: &Region, offset: usize) {
        let part = offset..offset.saturating_add(from.len());
        self.add(Direction::Read, Local::Region(to.live.clone(), part), from);
    }

    /// Writes a buffer's bytes to `to`, which must be long enough.
    pub fn write(&mut self, from: impl Into<Buffer>, to: RemoteRegion) {
        self.add(Direction::Write, Local::Buffer(from.into()), to);
    }

    /// Writes a range of a region of ours to `to`, which must be long enough.
    pub fn write_from_region(
        &mut self,
        from: &Region,
        range: impl RangeBounds<usize>,
        to: RemoteRegion,
    ) {
        self.add(Direction::Write, Local::Region(from.live.clone(), bounds(range, from.len())), to);
    }

    fn add(&mut self, direction: Direction, local: Local, remote: RemoteRegion) {
        self.ranges.push(Range { direction, local, remote });
    }

    /// Ends the batch with a message, or with any other work for the send queue. It reaches the peer
    /// only once every range has been read or has landed, and never if one has failed. It replaces any
    /// earlier notification.
    pub fn notify(&mut self, work: impl Into<Descriptor>) {
        self.notification = Some(work.into());
    }

    /// The buffers of [`read`](Self::read) and [`write`](Self::write), in the order of those calls.
    pub fn into_buffers(self) -> Vec<Buffer> {
        let mut buffers = Vec::new();
        for range in self.ranges {
            if let Local::Buffer(buffer) = range.local {
                buffers.push(buffer);
            }
        }
        buffers
    }
}

impl fmt::Debug for Batch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Batch")
            .field("ranges", &self.ranges.len())
            .field("notification", &self.notification)
            .finish()
    }
}
