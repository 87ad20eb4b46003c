//! Memory that only its owner touches.

use std::ops::{Deref, DerefMut, Range, RangeBounds};
use std::{fmt, io, slice};

use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::api::memory::allocation::Allocation;
use crate::api::memory::bounds;
use crate::os::span::Span;
use crate::via::descriptor::{ControlSegment, Segment};
use crate::via::error::{Error, Result};
use crate::{Nic, Ptag, Refused};

/// Bytes to send or to receive into. It derefs to its first [`len`](slice::len) bytes.
///
/// Posting moves a buffer into the queue, and its [`Completion`](crate::Completion) gives it back.
/// No peer can reach it by RDMA: that is what a [`Region`](crate::Region) is for. To have several
/// transfers in flight on one buffer, [split](Self::split_off) it.
///
/// | For | Use |
/// |---|---|
/// | new memory | [`Nic::buffer`], or a [`Pool`](crate::Pool) if you need many |
/// | a `Vec<u8>`, `String`, `Box<[u8]>`, `Bytes` or `BytesMut` | `Buffer::from`, or post it as it is |
/// | other memory of yours, such as a mapped file | [`from_owner`](Self::from_owner), [`from_read_only`](Self::from_read_only) |
///
/// Your own memory is not copied. It is registered when it is first posted, with the tag of that
/// queue, and stays so until it is dropped or posted under another tag. Registering takes the NIC's
/// mutex, so reuse the buffers of small messages where speed matters.
///
/// ```
/// use std::io::Write;
///
/// let mut buffer = vipl::Buffer::from(vec![0; 64]);
/// buffer.clear();
/// write!(buffer, "{} apples", 3)?;
/// assert_eq!((&buffer[..], buffer.capacity()), (&b"3 apples"[..], 64));
/// # Ok::<(), std::io::Error>(())
/// ```
#[doc(alias = "VIP_DATA_SEGMENT", alias = "VipDeregisterMem")]
pub struct Buffer(pub(crate) Box<Block>);

pub(crate) struct Block {
    pub(crate) allocation: Allocation,
    /// All of the allocation, or a slice of it.
    pub(crate) part: Span,
    pub(crate) len: usize,
    /// The length that `unslice` restores, counted from the start of the allocation.
    len_before_slicing: usize,
    pub(crate) user_data: u64,
    /// On a shared VI, names the transfer that waits for it.
    pub(crate) ticket: u64,
    /// While this buffer heads a descriptor: the others, and the descriptor's own memory. If there
    /// are others, what is posted is `long_image`, a copy of `image` with their segments added.
    pub(crate) rest: Vec<Buffer>,
    pub(crate) image: Image,
    pub(crate) long_image: Vec<u64>,
}

/// What is posted for one buffer: a descriptor, and before it the address of the block that owns it.
#[derive(Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct Image {
    pub(crate) owner: u64,
    pub(crate) head: ControlSegment,
    pub(crate) segments: [Segment; 2],
}

impl Nic {
    /// Makes a buffer of `len` zeros.
    #[doc(alias = "VipRegisterMem")]
    pub fn buffer(&self, len: usize) -> Result<Buffer> {
        self.ptag.buffer(len)
    }

    /// Makes a buffer with a copy of `bytes`.
    pub fn buffer_from(&self, bytes: &[u8]) -> Result<Buffer> {
        self.ptag.buffer_from(bytes)
    }
}

impl Ptag {
    /// Like [`Nic::buffer`], with this tag.
    pub fn buffer(&self, len: usize) -> Result<Buffer> {
        Allocation::zeroed(len)?.with_tag(self).map(Buffer::over)
    }

    /// Like [`Nic::buffer_from`], with this tag.
    pub fn buffer_from(&self, bytes: &[u8]) -> Result<Buffer> {
        let mut buffer = self.buffer(bytes.len())?;
        buffer.copy_from_slice(bytes);
        Ok(buffer)
    }
}

impl Buffer {
    #[inline]
    pub(crate) fn over(allocation: Allocation) -> Self {
        Self(Box::new(Block {
            len: allocation.span.len,
            part: allocation.span,
            len_before_slicing: 0,
            user_data: 0,
            ticket: 0,
            allocation,
            rest: Vec::new(),
            image: Image::default(),
            long_image: Vec::new(),
        }))
    }

    #[inline]
    pub(crate) fn empty() -> Self {
        Self::over(Allocation::empty())
    }

    /// Takes over memory of yours. Its length and capacity are those of `owner.as_mut()`, so the
    /// spare capacity of a `Vec` does not count. [`into_owner`](Self::into_owner) gives it back.
    pub fn from_owner<T: AsMut<[u8]> + Send + 'static>(owner: T) -> Self {
        Self::over(Allocation::of(owner))
    }

    /// Like [`from_owner`](Self::from_owner), for memory that cannot be written, such as an
    /// `Arc<[u8]>`. It can be sent, or be the source of an RDMA write. A receive or an RDMA read
    /// into it is refused, and borrowing its bytes mutably panics.
    pub fn from_read_only<T: AsRef<[u8]> + Send + 'static>(owner: T) -> Self {
        Self::over(Allocation::of_read_only(owner))
    }

    /// Whether it was made from memory that cannot be written.
    #[inline]
    pub fn is_read_only(&self) -> bool {
        self.0.allocation.is_read_only
    }

    /// Gives back the whole of what the buffer was made from, whatever its length is now. This
    /// fails if that was not a `T`, or while another [part](Self::split_off) of it exists.
    pub fn into_owner<T: 'static>(self) -> Result<T, Refused<Self>> {
        if self.0.allocation.has_other_parts() {
            let problem = "another part of the buffer still exists; join or drop that first";
            return Err(Refused::new(self, Error::state(problem)));
        }
        if !self.0.allocation.is::<T>() {
            let problem = format!("the buffer was not made from a {}", std::any::type_name::<T>());
            return Err(Refused::new(self, Error::parameter(problem)));
        }
        Ok(self.0.allocation.into_owner().expect("its type is checked"))
    }

    /// The bytes that it derefs to. They are copied unless they are the start of a `Vec<u8>` that
    /// the buffer was made from.
    pub fn into_vec(self) -> Vec<u8> {
        let len = self.len();
        if self.0.part.address != self.0.allocation.owner_span().address
            || self.0.allocation.has_other_parts()
            || !self.0.allocation.is::<Vec<u8>>()
        {
            return self.to_vec();
        }
        let mut bytes: Vec<u8> = self.0.allocation.into_owner().expect("its type is checked");
        bytes.truncate(len);
        bytes
    }

    /// The bytes that it derefs to, without a copy. The buffer is dropped with their last clone.
    #[cfg(feature = "bytes")]
    pub fn into_bytes(self) -> bytes::Bytes {
        bytes::Bytes::from_owner(self)
    }

    /// Narrows the buffer to a range of its capacity, which becomes its length and its capacity. So
    /// a send moves just that range, and a receive fills no more.
    ///
    /// # Panics
    /// If the range is not within the capacity.
    #[must_use]
    pub fn slice(mut self, range: impl RangeBounds<usize>) -> Self {
        let capacity = self.capacity();
        let Range { start, end } = bounds(range, capacity);
        assert!(
            start <= end && end <= capacity,
            "the range {start}..{end} in a buffer of {capacity} bytes"
        );
        let block = &mut *self.0;
        block.len_before_slicing = block.whole_len();
        block.part = block.part.take(end).skip(start);
        block.len = end - start;
        self
    }

    /// Undoes every [`slice`](Self::slice). The length is what it was before, or reaches to the end
    /// of the slice's bytes if that is further. So a receive into `slice(len..)` appends.
    #[must_use]
    pub fn unslice(mut self) -> Self {
        let block = &mut *self.0;
        block.len = block.whole_len();
        block.part = block.allocation.span;
        block.len_before_slicing = 0;
        self
    }

    /// Splits the buffer in two, without a copy or a new registration. It keeps the first `at` bytes
    /// of its capacity, and gives the rest. Each part can be posted or dropped by itself, and the memory
    /// goes with the last of them.
    ///
    /// ```
    /// let mut head = vipl::Buffer::from(b"headtail".to_vec());
    /// let tail = head.split_off(4);
    /// assert_eq!((&head[..], &tail[..]), (&b"head"[..], &b"tail"[..]));
    /// head.join(tail)?;
    /// assert_eq!(head.into_vec(), b"headtail");
    /// # Ok::<(), vipl::Error>(())
    /// ```
    ///
    /// # Panics
    /// If `at` is more than the capacity.
    #[must_use = "use `slice` to narrow a buffer"]
    pub fn split_off(&mut self, at: usize) -> Self {
        let capacity = self.capacity();
        assert!(at <= capacity, "a split at {at} in a buffer of {capacity} bytes");
        let head = &mut *self.0;
        let cut = head.part.address - head.allocation.span.address + at;
        let mut tail = Self::over(head.allocation.split_off(cut));
        tail.0.part = head.part.skip(at);
        tail.0.len = head.len.saturating_sub(at);
        tail.0.len_before_slicing = head.len_before_slicing.saturating_sub(cut);
        head.part = head.part.take(at);
        head.len = head.len.min(at);
        head.len_before_slicing = head.len_before_slicing.min(cut);
        tail
    }

    /// Undoes a [`split_off`](Self::split_off). Unless `tail` is empty, the length then reaches to the
    /// end of its bytes. This fails if `tail` is not the part that starts where this one's capacity ends.
    pub fn join(&mut self, tail: Self) -> Result<(), Refused<Self>> {
        let head = &mut *self.0;
        let cut = head.allocation.span.len;
        let is_next = head.part.address + head.part.len == tail.0.part.address;
        if !(is_next && head.allocation.try_join(&tail.0.allocation)) {
            let problem = "the buffers are not neighbouring parts of one buffer";
            return Err(Refused::new(tail, Error::parameter(problem)));
        }
        if tail.0.len != 0 {
            head.len = head.part.len + tail.0.len;
        }
        if tail.0.len_before_slicing != 0 {
            head.len_before_slicing = cut + tail.0.len_before_slicing;
        }
        head.part.len += tail.0.part.len;
        Ok(())
    }

    /// The length that it was made with, or that of its slice. A receive can fill all of it.
    #[inline]
    pub fn capacity(&self) -> usize {
        self.0.part.len
    }

    /// Sets how many bytes a send or an RDMA operation moves. The bytes themselves stay as they are.
    ///
    /// # Panics
    /// If `len` is more than the capacity.
    #[inline]
    pub fn set_len(&mut self, len: usize) {
        assert!(
            len <= self.capacity(),
            "a length of {len} in a buffer of {} bytes",
            self.capacity()
        );
        self.0.len = len;
    }

    /// Sets the length to 0, so that [`write`](io::Write::write) starts at the beginning.
    #[inline]
    pub fn clear(&mut self) {
        self.0.len = 0;
    }
}

impl Block {
    fn whole_len(&self) -> usize {
        self.len_before_slicing.max(self.part.address - self.allocation.span.address + self.len)
    }
}

impl From<Vec<u8>> for Buffer {
    fn from(bytes: Vec<u8>) -> Self {
        Self::from_owner(bytes)
    }
}

/// The buffer is made from the string's `Vec<u8>`.
impl From<String> for Buffer {
    fn from(text: String) -> Self {
        text.into_bytes().into()
    }
}

impl From<Box<[u8]>> for Buffer {
    fn from(bytes: Box<[u8]>) -> Self {
        Self::from_owner(bytes)
    }
}

#[cfg(feature = "bytes")]
impl From<bytes::BytesMut> for Buffer {
    fn from(bytes: bytes::BytesMut) -> Self {
        Self::from_owner(bytes)
    }
}

/// The buffer is [read-only](Buffer::from_read_only).
#[cfg(feature = "bytes")]
impl From<bytes::Bytes> for Buffer {
    fn from(bytes: bytes::Bytes) -> Self {
        Self::from_read_only(bytes)
    }
}

#[cfg(feature = "bytes")]
impl From<Buffer> for bytes::Bytes {
    fn from(buffer: Buffer) -> Self {
        buffer.into_bytes()
    }
}

impl Deref for Buffer {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        // SAFETY: the bytes are initialised, and while we own the buffer it is in no queue.
        unsafe { slice::from_raw_parts(self.0.part.pointer(), self.0.len) }
    }
}

/// This panics if the buffer is [read-only](Buffer::from_read_only).
impl DerefMut for Buffer {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        assert!(!self.is_read_only(), "the buffer is read-only");
        // SAFETY: as for `deref`, and the bytes are writable, and the borrow is unique.
        unsafe { slice::from_raw_parts_mut(self.0.part.pointer(), self.0.len) }
    }
}

impl AsRef<[u8]> for Buffer {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl AsMut<[u8]> for Buffer {
    fn as_mut(&mut self) -> &mut [u8] {
        self
    }
}

/// Appends, up to the capacity.
impl io::Write for Buffer {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.is_read_only() {
            return Err(io::Error::new(io::ErrorKind::PermissionDenied, "the buffer is read-only"));
        }
        let (start, count) = (self.len(), bytes.len().min(self.capacity() - self.len()));
        self.set_len(start + count);
        self[start..].copy_from_slice(&bytes[..count]);
        Ok(count)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Buffer")
            .field("len", &self.len())
            .field("capacity", &self.capacity())
            .finish()
    }
}
