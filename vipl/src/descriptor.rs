//! Work to post, and work that has finished.
//!
//! A posted descriptor is a leaked box, whose address is kept in the word before the descriptor. So
//! the queue alone owns it, and forgetting a VI leaks its buffers rather than freeing them.

use std::fmt;

use crate::buffer::{Block, Buffer};
use crate::provider::{DescriptorAddress, Status};
use crate::via::descriptor::{ControlSegment, Segment, control};
use crate::via::error::{Error, ErrorKind, Result};
use crate::{Fault, Operation, Refused, RemoteAddress, WorkQueue};

/// Work for a queue: one or more buffers, and what to do with them. A plain [`Buffer`] converts to
/// a send or a receive.
#[doc(alias = "VIP_DESCRIPTOR")]
pub struct Descriptor {
    head: Buffer,
    control: u16,
    immediate: u32,
    remote: Option<RemoteAddress>,
}

impl From<Buffer> for Descriptor {
    #[inline]
    fn from(buffer: Buffer) -> Self {
        Self::new(buffer)
    }
}

impl Descriptor {
    /// Sends the buffer's bytes, or receives into its whole capacity.
    #[doc(alias = "VIP_CONTROL_OP_SENDRECV")]
    #[inline]
    pub fn new(buffer: Buffer) -> Self {
        Self { head: buffer, control: control::OP_SENDRECV, immediate: 0, remote: None }
    }

    /// Writes the buffer's bytes to the peer's memory. The peer's program takes no part.
    #[doc(alias = "VIP_CONTROL_OP_RDMAWRITE")]
    #[inline]
    pub fn rdma_write(buffer: Buffer, to: RemoteAddress) -> Self {
        Self { control: control::OP_RDMA_WRITE, remote: Some(to), ..Self::new(buffer) }
    }

    /// Fills the buffer, up to its length, from the peer's memory.
    #[doc(alias = "VIP_CONTROL_OP_RDMAREAD")]
    #[inline]
    pub fn rdma_read(buffer: Buffer, from: RemoteAddress) -> Self {
        Self { control: control::OP_RDMA_READ, remote: Some(from), ..Self::new(buffer) }
    }

    /// Adds a buffer to gather from or scatter to, after the others.
    #[must_use]
    pub fn and(mut self, buffer: Buffer) -> Self {
        self.head.0.rest.push(buffer);
        self
    }

    /// Adds a word for the peer's receive. An RDMA write then consumes a receive, once it has landed.
    #[doc(alias = "VIP_CONTROL_IMMEDIATE")]
    #[must_use]
    #[inline]
    pub fn immediate(self, value: u32) -> Self {
        Self { control: self.control | control::IMMEDIATE, immediate: value, ..self }
    }

    /// Holds this back until every earlier RDMA read on the queue has finished.
    #[doc(alias = "VIP_CONTROL_QFENCE")]
    #[must_use]
    pub fn fence(self) -> Self {
        Self { control: self.control | control::FENCE, ..self }
    }

    /// The first buffer. Any others are dropped.
    #[inline]
    pub fn into_buffer(mut self) -> Buffer {
        self.head.0.rest.clear();
        self.head
    }

    /// All the buffers, in order.
    pub fn into_buffers(mut self) -> Vec<Buffer> {
        let mut buffers = std::mem::take(&mut self.head.0.rest);
        buffers.insert(0, self.head);
        buffers
    }

    /// Gives the descriptor up to `post`, which either queues it or fails.
    #[inline]
    pub(crate) fn post(
        self,
        queue: WorkQueue,
        post: impl FnOnce(DescriptorAddress) -> Result<()>,
    ) -> Result<(), Refused<Self>> {
        let Self { head, control, immediate, remote } = self;
        let block = Box::into_raw(head.0);
        // SAFETY: the box was ours a moment ago, and nobody else has its address yet.
        let address = unsafe { &mut *block }.lay_out(
            block.expose_provenance(),
            queue,
            control,
            immediate,
            remote,
        );
        post(address).map_err(|error| {
            // SAFETY: it was not queued, so it is still ours.
            let head = Buffer(unsafe { Box::from_raw(block) });
            Refused::new(Self { head, control, immediate, remote }, error)
        })
    }
}

const CONTROL_WORDS: usize = size_of::<ControlSegment>() / 8;

impl Block {
    #[inline]
    fn lay_out(
        &mut self,
        owner: usize,
        queue: WorkQueue,
        control: u16,
        immediate: u32,
        remote: Option<RemoteAddress>,
    ) -> DescriptorAddress {
        let segment = |allocation: &crate::buffer::Allocation, len: usize| {
            let length = if queue == WorkQueue::Recv { allocation.span.len } else { len };
            Segment {
                address: allocation.span.address as u64,
                region: allocation.handle(),
                length: length.try_into().unwrap_or(u32::MAX),
            }
        };
        let count = usize::from(remote.is_some()) + 1 + self.rest.len();
        self.descriptor.resize(1 + CONTROL_WORDS + 2 * count, 0);
        let (head, segments) = self.descriptor.split_at_mut(1 + CONTROL_WORDS);
        let (mut places, mut length) = (segments.as_chunks_mut::<2>().0.iter_mut(), 0u32);
        let mut put = |segment: Segment| {
            length = length.saturating_add(segment.length);
            *places.next().expect("there is one for each") = zerocopy::transmute!(segment);
        };
        remote.into_iter().for_each(|RemoteAddress { address, region }| {
            put(Segment { address, region, length: 0 })
        });
        put(segment(&self.allocation, self.len));
        self.rest.iter().for_each(|buffer| put(segment(&buffer.0.allocation, buffer.len())));
        let segment_count = count.try_into().unwrap_or(u16::MAX);
        let words: [u64; CONTROL_WORDS] = zerocopy::transmute!(ControlSegment {
            segment_count,
            control,
            immediate,
            length,
            ..Default::default()
        });
        head[0] = owner as u64;
        head[1..].copy_from_slice(&words);
        DescriptorAddress(self.descriptor.as_mut_ptr().expose_provenance() + 8)
    }
}

/// Takes back a descriptor that has left its queue.
///
/// # Safety
/// `Descriptor::post` gave the address to a queue, which has just given it up.
#[inline]
pub(crate) unsafe fn reclaim(address: DescriptorAddress) -> Descriptor {
    // SAFETY: the word before the descriptor is the address of the leaked box.
    let block: Box<Block> = unsafe {
        Box::from_raw(std::ptr::with_exposed_provenance_mut(
            std::ptr::with_exposed_provenance::<usize>(address.0 - 8).read(),
        ))
    };
    let ControlSegment { control, immediate, .. } = block.control_segment();
    let remote = (control & control::OP_MASK != control::OP_SENDRECV).then(|| {
        let first: Segment = zerocopy::transmute!(
            *block.descriptor[1 + CONTROL_WORDS..].first_chunk::<2>().expect("it was laid out")
        );
        RemoteAddress::new(first.address, first.region)
    });
    Descriptor { head: Buffer(block), control, immediate, remote }
}

impl Block {
    #[inline]
    fn control_segment(&self) -> ControlSegment {
        zerocopy::transmute!(
            *self.descriptor[1..].first_chunk::<CONTROL_WORDS>().expect("it was laid out")
        )
    }
}

/// A descriptor that has finished, well or not, with its buffers.
#[doc(alias = "VIP_STATUS_DONE")]
pub struct Completion {
    descriptor: Descriptor,
    status: Status,
    len: u32,
}

impl Completion {
    /// # Safety
    /// As for `reclaim`.
    #[inline]
    pub(crate) unsafe fn new(address: DescriptorAddress, status: Status) -> Self {
        // SAFETY: as the caller promises.
        let mut descriptor = unsafe { reclaim(address) };
        let head = &mut *descriptor.head.0;
        let len = if status.is_ok() { head.control_segment().length } else { 0 };
        if matches!(status.operation(), Operation::Receive | Operation::RemoteRdmaWrite) {
            let mut left = if status.operation() == Operation::Receive { len as usize } else { 0 };
            let mut fill = |capacity: usize| {
                let filled = left.min(capacity);
                left -= filled;
                filled
            };
            head.len = fill(head.allocation.span.len);
            head.rest.iter_mut().for_each(|buffer| buffer.0.len = fill(buffer.capacity()));
        }
        Self { descriptor, status, len }
    }

    /// Whether it succeeded. A receive is [`Flushed`](Fault::Flushed) when the connection has ended.
    #[inline]
    pub fn status(&self) -> Result<(), Fault> {
        self.status.fault().map_or(Ok(()), Err)
    }

    /// Turns a failure into an error, which still holds the buffers.
    #[inline]
    pub fn check(self) -> Result<Self, Refused<Descriptor>> {
        match self.status() {
            Ok(()) => Ok(self),
            Err(fault) => Err(Refused::new(self.descriptor, fault.into())),
        }
    }

    /// What it did.
    pub fn operation(&self) -> Operation {
        self.status.operation()
    }

    /// How many bytes were moved, in all its buffers. For a receive that an RDMA write consumed,
    /// the length of that write.
    #[doc(alias = "Length")]
    #[inline]
    pub fn transferred(&self) -> usize {
        self.len as usize
    }

    /// The word that the peer added to its send or write, if it did.
    #[doc(alias = "ImmediateData")]
    #[inline]
    pub fn immediate(&self) -> Option<u32> {
        self.status.has_immediate().then_some(self.descriptor.immediate)
    }

    /// The bytes of the first buffer. After a receive, each buffer's length is what arrived in it.
    #[inline]
    pub fn data(&self) -> &[u8] {
        &self.descriptor.head
    }

    /// The first buffer. Any others are dropped.
    #[inline]
    pub fn into_buffer(self) -> Buffer {
        self.descriptor.into_buffer()
    }

    /// All the buffers, in order.
    pub fn into_buffers(self) -> Vec<Buffer> {
        self.descriptor.into_buffers()
    }
}

impl From<Fault> for Error {
    #[cold]
    fn from(fault: Fault) -> Self {
        Self::new(ErrorKind::Descriptor, fault.to_string()).with_fault(fault)
    }
}

impl fmt::Debug for Descriptor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Descriptor")
            .field("first", &self.head)
            .field("rest", &self.head.0.rest)
            .field("remote", &self.remote)
            .finish()
    }
}

impl fmt::Debug for Completion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("Completion");
        fields
            .field("operation", &self.operation())
            .field("status", &self.status())
            .field("transferred", &self.len);
        fields.field("immediate", &self.immediate()).finish()
    }
}
