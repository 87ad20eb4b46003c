//! Registered memory that only its owner touches.

use std::alloc::{Layout, alloc_zeroed, dealloc};
use std::ops::{Deref, DerefMut};
use std::{fmt, io, slice};

use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::os::span::Span;
use crate::provider::{self, MemHandle, Memory};
use crate::via::descriptor::{ControlSegment, Segment};
use crate::via::error::{Error, Result};
use crate::{Access, Nic, Ptag};

/// Zeroed heap memory that is registered for as long as it exists.
pub(crate) struct Allocation {
    pub(crate) span: Span,
    /// `None` if it is empty.
    memory: Option<Memory>,
    _ptag: Ptag,
}

fn layout_for(len: usize) -> Option<Layout> {
    // From this size on, the system's allocator hands out fresh pages without touching them, but
    // only at its own alignment.
    let layout = Layout::from_size_align(len, if len < 128 << 10 { 64 } else { 16 }).ok()?;
    // A region is accessed in whole words.
    Some(layout.pad_to_align())
}

impl Allocation {
    pub(crate) fn empty(ptag: &Ptag) -> Self {
        Self { span: Span::of(&[]), memory: None, _ptag: ptag.clone() }
    }

    pub(crate) fn new(ptag: &Ptag, len: usize, access: Access) -> Result<Self> {
        let mut allocation = Self::empty(ptag);
        if len != 0 {
            // SAFETY: the size is not zero.
            let start = layout_for(len)
                .map(|layout| unsafe { alloc_zeroed(layout) })
                .filter(|start| !start.is_null());
            let start = start
                .ok_or_else(|| Error::resource(format!("there is no memory for {len} bytes")))?;
            allocation.span = Span::new(start.expose_provenance(), len);
            // SAFETY: it is deregistered before it is freed. With no access, only a descriptor that
            // owns it can name it. With access, it is never lent as a slice.
            allocation.memory = Some(unsafe {
                provider::register_stable(
                    ptag.nic().handle,
                    allocation.span,
                    ptag.attributes(access),
                )
            }?);
        }
        Ok(allocation)
    }

    pub(crate) fn memory(&self) -> Option<Memory> {
        self.memory
    }

    #[inline]
    pub(crate) fn handle(&self) -> MemHandle {
        self.memory.map_or(0, |memory| memory.handle)
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        // This fails only in a forked child, where nothing can reach the memory either.
        let _ = self.memory.map(provider::deregister);
        if let Some(layout) = layout_for(self.span.len).filter(|_| self.span.len != 0) {
            // SAFETY: it was allocated with this layout, and is no longer registered.
            unsafe { dealloc(self.span.pointer(), layout) };
        }
    }
}

/// Bytes to send or to receive into. It derefs to its first [`len`](slice::len) bytes.
///
/// Posting moves a buffer into the queue, and its [`Completion`](crate::Completion) gives it back.
/// No peer can reach it by RDMA: that is what a [`Region`](crate::Region) is for. Making one
/// allocates and registers, so reuse buffers where speed matters.
#[doc(alias = "VIP_DATA_SEGMENT", alias = "VipDeregisterMem")]
pub struct Buffer(pub(crate) Box<Block>);

pub(crate) struct Block {
    pub(crate) allocation: Allocation,
    pub(crate) len: usize,
    /// While this buffer heads a descriptor: the others, and the descriptor's own memory. If there
    /// are others, what is posted is `long_image`, a copy of `image` with their segments added.
    pub(crate) rest: Vec<Buffer>,
    pub(crate) image: Image,
    pub(crate) long_image: Vec<u64>,
}

/// A descriptor for one buffer, after the address of its block.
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
        Allocation::new(self, len, Access::NONE).map(Buffer::over)
    }

    /// Like [`Nic::buffer_from`], with this tag.
    pub fn buffer_from(&self, bytes: &[u8]) -> Result<Buffer> {
        let mut buffer = self.buffer(bytes.len())?;
        buffer.copy_from_slice(bytes);
        Ok(buffer)
    }
}

impl Buffer {
    pub(crate) fn over(allocation: Allocation) -> Self {
        Self(Box::new(Block {
            len: allocation.span.len,
            allocation,
            rest: Vec::new(),
            image: Image::default(),
            long_image: Vec::new(),
        }))
    }

    /// The length that it was made with. A receive can fill all of it.
    #[inline]
    pub fn capacity(&self) -> usize {
        self.0.allocation.span.len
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

impl Deref for Buffer {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        // SAFETY: the bytes are initialised, and while we own the buffer it is in no queue.
        unsafe { slice::from_raw_parts(self.0.allocation.span.pointer(), self.0.len) }
    }
}

impl DerefMut for Buffer {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as for `deref`, and the borrow is unique.
        unsafe { slice::from_raw_parts_mut(self.0.allocation.span.pointer(), self.0.len) }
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
