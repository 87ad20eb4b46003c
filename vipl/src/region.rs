//! Registered memory that peers may touch.

use std::fmt;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Release};

use crate::buffer::Allocation;
use crate::os::span::Span;
use crate::provider::{self, MemHandle, Memory};
use crate::via::error::{Error, Result};
use crate::{Access, Nic, Ptag};

/// Memory that a peer may read or write by RDMA at any moment. So it is never lent as a slice: you
/// copy in and out, or use a word of it as a flag.
///
/// The last word of an RDMA write lands after the rest. Once [`load`](Self::load) shows it, a
/// [`read`](Self::read) sees the whole write.
///
/// Dropping the region ends all access to it. On a NIC in [async use](crate::Nic) that happens in the
/// background: to know when it has, use [`set_access`](Self::set_access) first.
#[doc(alias = "VIP_MEM_HANDLE")]
pub struct Region {
    memory: Memory,
    len: usize,
    ptag: Ptag,
    /// `None` for shared memory, which the provider owns.
    allocation: Option<Allocation>,
}

impl Nic {
    /// Makes `len` zeros that peers may read or write, as `access` allows.
    pub fn region(&self, len: usize, access: Access) -> Result<Region> {
        self.ptag.region(len, access)
    }

    /// Like [`region`](Self::region), but a peer on this host maps it, so that its RDMA is a plain
    /// copy. It takes a file descriptor, and stands in the way of [`suspend`](crate::suspend).
    #[doc(alias = "VipxAllocMem")]
    pub fn shared_region(&self, len: usize, access: Access) -> Result<Region> {
        self.ptag.shared_region(len, access)
    }
}

impl Ptag {
    /// Like [`Nic::region`], with this tag.
    pub fn region(&self, len: usize, access: Access) -> Result<Region> {
        let allocation = Allocation::new(self, len, access)?;
        let memory =
            allocation.memory().ok_or_else(|| Error::parameter("a region cannot be empty"))?;
        Ok(Region { memory, len, ptag: self.clone(), allocation: Some(allocation) })
    }

    /// Like [`Nic::shared_region`], with this tag.
    pub fn shared_region(&self, len: usize, access: Access) -> Result<Region> {
        let memory = provider::allocate(self.nic().handle, len, self.attributes(access))?;
        Ok(Region { memory, len, ptag: self.clone(), allocation: None })
    }
}

impl Region {
    /// Its length in bytes.
    #[expect(clippy::len_without_is_empty, reason = "a region is never empty")]
    pub fn len(&self) -> usize {
        self.len
    }

    /// What a peer needs in order to reach it. Send this to the peer.
    pub fn remote(&self) -> RemoteAddress {
        RemoteAddress { address: self.memory.address as u64, region: self.memory.handle }
    }

    /// Changes what peers may do. A right that is taken away is gone when this returns.
    #[doc(alias = "VipSetMemAttributes")]
    pub fn set_access(&self, access: Access) -> Result<()> {
        // SAFETY: the memory is never lent as a slice, so any access is harmless.
        unsafe { provider::set_memory_attributes(self.memory, self.ptag.attributes(access)) }
    }

    /// What peers may do.
    #[doc(alias = "VipQueryMem")]
    pub fn access(&self) -> Access {
        provider::query_memory(self.memory).map_or(Access::NONE, |attributes| attributes.access)
    }

    /// The word that holds the byte at `offset`.
    #[inline]
    fn word(&self, offset: usize) -> &AtomicU64 {
        assert!(offset < self.len);
        // SAFETY: the memory is aligned, has whole words, and lives as long as `self`.
        unsafe {
            AtomicU64::from_ptr(Span::new(self.memory.address + offset / 8 * 8, 8).pointer().cast())
        }
    }

    #[inline]
    fn check(&self, offset: usize, len: usize) {
        assert!(
            Span::new(0, self.len).contains(Span::new(offset, len)),
            "{len} bytes at {offset} are outside a region of {} bytes",
            self.len
        );
    }

    /// Copies bytes out. Those that a peer is writing meanwhile may be old or new.
    ///
    /// # Panics
    /// If the range is not within the region.
    pub fn read(&self, mut offset: usize, mut into: &mut [u8]) {
        self.check(offset, into.len());
        while !into.is_empty() {
            let (word, skip) = (self.word(offset).load(Acquire).to_ne_bytes(), offset % 8);
            let count = into.len().min(8 - skip);
            match into.first_chunk_mut::<8>().filter(|_| skip == 0) {
                Some(whole) => *whole = word,
                None => into[..count].copy_from_slice(&word[skip..skip + count]),
            }
            (offset, into) = (offset + count, &mut into[count..]);
        }
    }

    /// Copies bytes in.
    ///
    /// # Panics
    /// If the range is not within the region.
    pub fn write(&self, mut offset: usize, mut from: &[u8]) {
        self.check(offset, from.len());
        while !from.is_empty() {
            let (word, skip) = (self.word(offset), offset % 8);
            let count = from.len().min(8 - skip);
            match from.first_chunk::<8>().filter(|_| skip == 0) {
                Some(whole) => word.store(u64::from_ne_bytes(*whole), Release),
                None => drop(word.fetch_update(Release, Acquire, |old| {
                    let mut bytes = old.to_ne_bytes();
                    bytes[skip..skip + count].copy_from_slice(&from[..count]);
                    Some(u64::from_ne_bytes(bytes))
                })),
            }
            (offset, from) = (offset + count, &from[count..]);
        }
    }

    /// Reads the little-endian word at `offset`, all at once.
    ///
    /// # Panics
    /// If `offset` is not a multiple of 8, or the word is not within the region.
    #[inline]
    pub fn load(&self, offset: usize) -> u64 {
        self.check(offset, 8);
        assert!(offset.is_multiple_of(8), "the offset {offset} is not a multiple of 8");
        u64::from_le(self.word(offset).load(Acquire))
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        let (memory, allocation, ptag) = (self.memory, self.allocation.take(), self.ptag.clone());
        // A peer that is stopped in the middle of a write delays this.
        self.ptag.nic().tear_down(move || {
            if allocation.is_none() {
                // SAFETY: the region is gone, and with it every borrow of the memory.
                let _ = unsafe { provider::free(memory) };
            }
            drop((allocation, ptag));
        });
    }
}

impl fmt::Debug for Region {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Region").field("len", &self.len).field("remote", &self.remote()).finish()
    }
}

/// A place in a peer's memory. The peer checks each use, so a wrong one does no harm.
#[doc(alias = "VIP_ADDRESS_SEGMENT")]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RemoteAddress {
    pub(crate) address: u64,
    pub(crate) region: MemHandle,
}

impl RemoteAddress {
    /// From the address and memory handle that a C program has registered.
    pub fn new(address: u64, handle: u32) -> Self {
        Self { address, region: handle }
    }

    /// The place that many bytes further on.
    #[must_use]
    #[inline]
    pub fn offset(self, bytes: usize) -> Self {
        Self { address: self.address.wrapping_add(bytes as u64), ..self }
    }

    /// The address and then the handle, both little-endian.
    pub fn to_bytes(self) -> [u8; 12] {
        zerocopy::transmute!(
            [self.address as u32, (self.address >> 32) as u32, self.region].map(u32::to_le_bytes)
        )
    }

    /// The reverse of [`to_bytes`](Self::to_bytes).
    pub fn from_bytes(bytes: [u8; 12]) -> Self {
        let [address @ .., a, b, c, d] = bytes;
        Self::new(u64::from_le_bytes(address), u32::from_le_bytes([a, b, c, d]))
    }
}
