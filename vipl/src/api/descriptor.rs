//! Work to post, and work that has finished.
//!
//! A posted descriptor is a leaked box, whose address is kept in the word before the descriptor. So
//! the queue alone owns it, and forgetting a VI leaks its buffers rather than freeing them.

use std::fmt;
use std::mem::offset_of;

use zerocopy::{FromBytes, IntoBytes};

use crate::api::memory::buffer::{Block, Buffer, Image};
use crate::provider::{self, Dequeued, DescriptorAddress, Handle, Status};
use crate::via::atomic::Operands;
use crate::via::descriptor::{Segment, control};
use crate::via::error::{Error, ErrorKind, Result};
use crate::via::limits::MAX_SEGMENTS;
use crate::{Fault, Operation, Ptag, Refused, RemoteAddress, WorkQueue};

/// Work for a queue: one or more buffers, and what to do with them. A plain [`Buffer`] converts to
/// a send or a receive, and so do `Vec<u8>`, `String`, `Box<[u8]>`, `Bytes` and `BytesMut`.
///
/// ```
/// use vipl::{Descriptor, Vi};
///
/// /// Sends a header and a body as one message, with a number beside it.
/// fn answer(vi: &Vi, header: Vec<u8>, body: Vec<u8>, number: u32) -> vipl::Result<()> {
///     Ok(vi.post_send(Descriptor::from(header).and(body.into()).immediate(number))?)
/// }
/// ```
#[doc(alias = "VIP_DESCRIPTOR")]
pub struct Descriptor(Buffer);

impl<T: Into<Buffer>> From<T> for Descriptor {
    #[inline]
    fn from(memory: T) -> Self {
        Self::new(memory.into())
    }
}

impl Descriptor {
    /// Sends the buffer's bytes, or receives into its whole capacity.
    #[doc(alias = "VIP_CONTROL_OP_SENDRECV")]
    #[inline]
    pub fn new(buffer: Buffer) -> Self {
        Self::of(control::OP_SENDRECV, buffer)
    }

    /// Writes the buffer's bytes to the peer's memory. The peer's program takes no part. Unless the
    /// VI has [reliable reception](crate::Reliability::Reception), success means only that the bytes have left.
    #[doc(alias = "VIP_CONTROL_OP_RDMAWRITE")]
    #[inline]
    pub fn rdma_write(buffer: Buffer, to: RemoteAddress) -> Self {
        Self::of(control::OP_RDMA_WRITE, buffer).at(to)
    }

    /// Fills the buffer, up to its length, from the peer's memory.
    #[doc(alias = "VIP_CONTROL_OP_RDMAREAD")]
    #[inline]
    pub fn rdma_read(buffer: Buffer, from: RemoteAddress) -> Self {
        Self::of(control::OP_RDMA_READ, buffer).at(from)
    }

    /// Adds `value` to a word of the peer's memory, wrapping, in one atomic step.
    /// [`Completion::fetched`] gives what the word held before.
    ///
    /// The word has 8 bytes. The peer's VI and region must both allow
    /// [reads and writes](crate::Access::READ_WRITE), and the VIs must be reliable. Posting is refused
    /// if the address is not a multiple of 8.
    #[doc(alias = "VipxPostAtomic", alias = "VIPX_CONTROL_OP_FETCH_ADD")]
    #[inline]
    pub fn fetch_add(at: RemoteAddress, value: u64) -> Self {
        Self::atomic(control::OP_FETCH_ADD, at, Operands { operand: value, value: 0 })
    }

    /// Stores `new` in a word of the peer's memory if that holds `expected`, in one atomic step. It
    /// has done so if [`Completion::fetched`] gives `expected`. The rest is as for
    /// [`fetch_add`](Self::fetch_add).
    #[doc(alias = "compare_exchange", alias = "VIPX_CONTROL_OP_COMPARE_SWAP")]
    #[inline]
    pub fn compare_swap(at: RemoteAddress, expected: u64, new: u64) -> Self {
        Self::atomic(control::OP_COMPARE_SWAP, at, Operands { operand: new, value: expected })
    }

    #[inline]
    fn atomic(operation: u16, at: RemoteAddress, operands: Operands) -> Self {
        let mut descriptor = Self::of(operation, Buffer::empty()).at(at);
        descriptor.block().image.segments[1] = zerocopy::transmute!(operands);
        descriptor
    }

    #[inline]
    pub(crate) fn is_atomic(&self) -> bool {
        self.0.0.is_atomic()
    }

    /// Where an atomic has its operands. The fetched word replaces one of them.
    pub(crate) fn operands_mut(&mut self) -> &mut Segment {
        &mut self.block().image.segments[1]
    }

    pub(crate) fn set_ticket(&mut self, ticket: u64) {
        self.block().ticket = ticket;
    }

    #[inline]
    fn of(operation: u16, mut buffer: Buffer) -> Self {
        let head = &mut buffer.0.image.head;
        (head.control, head.immediate) = (operation, 0);
        buffer.0.user_data = 0;
        Self(buffer)
    }

    #[inline]
    fn at(mut self, RemoteAddress { address, region }: RemoteAddress) -> Self {
        self.block().image.segments[0] = Segment { address, region, length: 0 };
        self
    }

    #[inline]
    fn block(&mut self) -> &mut Block {
        &mut self.0.0
    }

    /// Adds a buffer to gather from or scatter to, after the others. A descriptor with more than
    /// [`MAX_SEGMENTS`] buffers is refused when it is posted.
    #[must_use]
    pub fn and(mut self, buffer: Buffer) -> Self {
        self.block().rest.push(buffer);
        self
    }

    /// Adds a word for the peer's receive. An RDMA write then consumes a receive, once it has landed.
    #[doc(alias = "VIP_CONTROL_IMMEDIATE")]
    #[must_use]
    #[inline]
    pub fn immediate(mut self, value: u32) -> Self {
        let head = &mut self.block().image.head;
        (head.control, head.immediate) = (head.control | control::IMMEDIATE, value);
        self
    }

    /// Adds a value of yours, which [`Completion::user_data`] gives back. It stays on this side.
    #[doc(alias = "wr_id")]
    #[must_use]
    #[inline]
    pub fn user_data(mut self, value: u64) -> Self {
        self.block().user_data = value;
        self
    }

    /// Holds this back until every earlier RDMA read and atomic on the queue has finished. Without a
    /// fence, a send or a write can overtake an earlier read.
    #[doc(alias = "VIP_CONTROL_QFENCE")]
    #[must_use]
    pub fn fence(mut self) -> Self {
        self.block().image.head.control |= control::FENCE;
        self
    }

    /// The first buffer. Any others are dropped.
    #[inline]
    pub fn into_buffer(mut self) -> Buffer {
        if !self.block().rest.is_empty() {
            self.block().rest.clear();
        }
        self.0
    }

    /// All the buffers, in order.
    pub fn into_buffers(mut self) -> Vec<Buffer> {
        let mut buffers = std::mem::take(&mut self.block().rest);
        buffers.insert(0, self.0);
        buffers
    }

    /// Refuses what is over a limit, and gets the buffers ready for a queue that has this tag.
    #[inline]
    pub(crate) fn prepare(&mut self, queue: WorkQueue, ptag: &Ptag, max_len: usize) -> Result<()> {
        let block = self.block();
        if block.allocation.takes_any_tag || !block.rest.is_empty() || block.len > max_len {
            return block.prepare(queue, ptag, max_len);
        }
        Ok(())
    }

    /// Prepares the descriptor and gives it up to `post`, which either queues it or fails.
    #[inline]
    pub(crate) fn post(
        mut self,
        queue: WorkQueue,
        ptag: &Ptag,
        max_len: usize,
        post: impl FnOnce(DescriptorAddress) -> Result<()>,
    ) -> Result<DescriptorAddress, Refused<Self>> {
        if let Err(error) = self.prepare(queue, ptag, max_len) {
            return Err(Refused::new(self, error));
        }
        let block = Box::into_raw(self.0.0);
        // SAFETY: the box was ours a moment ago, and nobody else has its address yet.
        let address = unsafe { &mut *block }.lay_out(block.expose_provenance(), queue);
        match post(address) {
            Ok(()) => Ok(address),
            // SAFETY: it was not queued, so it is still ours.
            Err(error) => Err(Refused::new(Self(Buffer(unsafe { Box::from_raw(block) })), error)),
        }
    }
}

impl Block {
    #[inline]
    fn is_rdma(&self) -> bool {
        self.image.head.control & control::OP_MASK != control::OP_SENDRECV
    }

    #[inline]
    fn is_atomic(&self) -> bool {
        self.image.head.control & control::OP_MASK == control::OP_ATOMIC
    }

    /// Refuses what the provider would end the connection for.
    fn check_limits(&self, queue: WorkQueue, max_len: usize) -> Result<()> {
        let refuse = |fault, text| Err(Error::new(ErrorKind::Descriptor, text).with_fault(fault));
        let count = 1 + self.rest.len();
        if count > MAX_SEGMENTS {
            let text =
                format!("the descriptor has {count} buffers, and the limit is {MAX_SEGMENTS}");
            return refuse(Fault::Format, text);
        }
        let len = self.rest.iter().fold(self.len, |sum, next| sum.saturating_add(next.len()));
        if queue == WorkQueue::Send && len > max_len {
            let text = format!(
                "the descriptor has {len} bytes, and the VI's limit is {max_len}; a batch can read or write more"
            );
            return refuse(Fault::Length, text);
        }
        Ok(())
    }

    /// Registers the program's own memory, and keeps writes out of what is read-only.
    #[inline(never)]
    fn prepare(&mut self, queue: WorkQueue, ptag: &Ptag, max_len: usize) -> Result<()> {
        self.check_limits(queue, max_len)?;
        let is_written = queue == WorkQueue::Recv
            || self.image.head.control & control::OP_MASK == control::OP_RDMA_READ;
        let rest = self.rest.iter_mut().map(|buffer| &mut buffer.0.allocation);
        for allocation in std::iter::once(&mut self.allocation).chain(rest) {
            if is_written && allocation.is_read_only {
                return Err(Error::parameter(
                    "a receive or an RDMA read cannot fill a read-only buffer",
                ));
            }
            allocation.prepare_for(ptag)?;
        }
        Ok(())
    }

    #[inline]
    fn segment(&self, queue: WorkQueue) -> Segment {
        let len = if queue == WorkQueue::Recv { self.part.len } else { self.len };
        Segment {
            address: self.part.address as u64,
            region: self.allocation.handle,
            length: len.try_into().unwrap_or(u32::MAX),
        }
    }

    #[inline]
    fn lay_out(&mut self, owner: usize, queue: WorkQueue) -> DescriptorAddress {
        let place = usize::from(self.is_rdma());
        // An atomic has its operands in place of a buffer.
        let segment = if self.is_atomic() { self.image.segments[1] } else { self.segment(queue) };
        let image = &mut self.image;
        (image.owner, image.segments[place]) = (owner as u64, segment);
        (image.head.segment_count, image.head.length) = (place as u16 + 1, segment.length);
        let start = if self.rest.is_empty() {
            (&raw mut self.image).expose_provenance()
        } else {
            self.lay_out_rest(queue)
        };
        DescriptorAddress(start + offset_of!(Image, head))
    }

    fn lay_out_rest(&mut self, queue: WorkQueue) -> usize {
        let (head, long) = (&mut self.image.head, &mut self.long_image);
        let first = usize::from(head.segment_count);
        let rest = self.rest.iter().map(|buffer| buffer.0.segment(queue));
        head.segment_count = (first + rest.len()).try_into().unwrap_or(u16::MAX);
        head.length = rest.clone().fold(head.length, |sum, next| sum.saturating_add(next.length));
        let words: &[u64; size_of::<Image>() / 8] = zerocopy::transmute_ref!(&self.image);
        long.clear();
        long.extend(&words[..offset_of!(Image, segments) / 8 + 2 * first]);
        long.extend(rest.flat_map(|segment| -> [u64; 2] { zerocopy::transmute!(segment) }));
        long.as_mut_ptr().expose_provenance()
    }

    /// Brings `image` up to date with what the provider wrote.
    fn copy_back(&mut self) {
        self.image = Image::read_from_prefix(self.long_image.as_bytes()).expect("it is longer").0;
    }
}

/// Takes back a descriptor that has left its queue.
///
/// # Safety
/// `Descriptor::post` gave the address to a queue, which has just given it up.
#[inline]
pub(crate) unsafe fn reclaim(address: DescriptorAddress) -> Descriptor {
    // SAFETY: the word before the descriptor is the address of the leaked box.
    let mut block: Box<Block> = unsafe {
        Box::from_raw(std::ptr::with_exposed_provenance_mut(
            std::ptr::with_exposed_provenance::<usize>(address.0 - 8).read(),
        ))
    };
    if !block.rest.is_empty() {
        block.copy_back();
    }
    Descriptor(Buffer(block))
}

/// The completion that a look at a work queue has found, if any.
#[inline]
pub(crate) fn dequeued(vi: Handle, found: Dequeued) -> Option<Completion> {
    match found {
        // SAFETY: only `Descriptor::post` posts to a VI of the safe API, or to its shared queue.
        Dequeued::Done(address, status) => Some(unsafe { Completion::new(vi, address, status) }),
        Dequeued::NotDone | Dequeued::Empty => None,
    }
}

/// The completion that a wait has ended with.
#[inline]
pub(crate) fn waited(vi: Handle, found: Result<Dequeued>) -> Result<Completion> {
    dequeued(vi, found?).ok_or_else(|| {
        Error::new(ErrorKind::Descriptor, "nothing is posted on this queue, so nothing can finish")
    })
}

/// A failure of a call that has no buffers to give back.
pub(crate) fn without_buffers(error: Error) -> Refused<Descriptor> {
    Refused::new(Buffer::empty().into(), error)
}

/// A descriptor that has finished, well or not, with its buffers.
///
/// ```
/// fn print_next(vi: &vipl::Vi) -> vipl::Result<()> {
///     let message = vi.wait_recv(None)?.check()?;
///     println!("{:?}, with the word {:?}", message.data(), message.immediate());
///     Ok(vi.post_recv(message.into_buffer())?)
/// }
/// ```
#[doc(alias = "VIP_STATUS_DONE")]
pub struct Completion {
    descriptor: Descriptor,
    status: Status,
    vi: Handle,
}

impl Completion {
    /// # Safety
    /// As for `reclaim`.
    #[inline]
    unsafe fn new(vi: Handle, address: DescriptorAddress, status: Status) -> Self {
        // SAFETY: as the caller promises.
        let mut done = Self { descriptor: unsafe { reclaim(address) }, status, vi };
        let (len, head) = (done.transferred(), done.descriptor.block());
        if matches!(status.operation(), Operation::Receive | Operation::RemoteRdmaWrite) {
            let mut left = if status.operation() == Operation::Receive { len } else { 0 };
            let mut fill = |capacity: usize| {
                let filled = left.min(capacity);
                left -= filled;
                filled
            };
            head.len = fill(head.part.len);
            for buffer in &mut head.rest {
                buffer.0.len = fill(buffer.capacity());
            }
        }
        done
    }

    /// Whether it succeeded. A receive is [`Flushed`](Fault::Flushed) when the connection has ended.
    #[inline]
    pub fn status(&self) -> Result<(), Fault> {
        self.status.fault().map_or(Ok(()), Err)
    }

    /// Turns a failure into an error, which still holds the buffers. The error has the
    /// [peer](Error::peer), and the [reason](Error::close_reason) if the connection has ended.
    #[inline]
    pub fn check(self) -> Result<Self, Refused<Descriptor>> {
        match self.status() {
            Ok(()) => Ok(self),
            Err(fault) => Err(Refused::new(self.descriptor, provider::explain(self.vi, fault))),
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
        if self.status.is_ok() { self.descriptor.0.0.image.head.length as usize } else { 0 }
    }

    /// The word that the peer added to its send or write, if it did.
    #[doc(alias = "ImmediateData")]
    #[inline]
    pub fn immediate(&self) -> Option<u32> {
        if self.status.has_immediate() {
            Some(self.descriptor.0.0.image.head.immediate)
        } else {
            None
        }
    }

    /// What the peer's word held before, if this is an atomic that has succeeded.
    #[inline]
    pub fn fetched(&self) -> Option<u64> {
        let operands: Operands = zerocopy::transmute!(self.descriptor.0.0.image.segments[1]);
        if self.status.is_ok() && self.descriptor.is_atomic() { Some(operands.value) } else { None }
    }

    pub(crate) fn into_descriptor(self) -> Descriptor {
        self.descriptor
    }

    pub(crate) fn ticket(&self) -> u64 {
        self.descriptor.0.0.ticket
    }

    /// The value that [`Descriptor::user_data`] added, or 0.
    #[inline]
    pub fn user_data(&self) -> u64 {
        self.descriptor.0.0.user_data
    }

    /// The bytes of the first buffer. After a receive, each buffer's length is what arrived in it.
    #[inline]
    pub fn data(&self) -> &[u8] {
        &self.descriptor.0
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

impl fmt::Debug for Descriptor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let block = &self.0.0;
        let Segment { address, region, .. } = block.image.segments[0];
        let mut fields = f.debug_struct("Descriptor");
        fields.field("first", &self.0).field("rest", &block.rest);
        if block.is_rdma() {
            fields.field("remote", &RemoteAddress { address, region });
        }
        fields.finish()
    }
}

impl fmt::Debug for Completion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("Completion");
        fields
            .field("operation", &self.operation())
            .field("status", &self.status())
            .field("transferred", &self.transferred());
        fields.field("immediate", &self.immediate()).finish()
    }
}
