//! Registered memory that peers may touch.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::atomic::{AtomicU8, AtomicU64};

use crate::api::memory::allocation::Allocation;
use crate::os::span::Span;
use crate::provider::{self, Memory};
use crate::via::error::{Error, Result};
use crate::{Access, Buffer, Nic, Ptag, Refused, RemoteAddress, RemoteRegion};

/// Memory that a peer may read or write by RDMA at any moment. So it is never lent as a slice: you
/// copy in and out, or use a word of it as a flag. It can also be the local end of any number of
/// [batches](crate::Batch) at once, which read into it and write from it without a copy.
///
/// The last word of an RDMA write lands after the rest. Once [`load`](Self::load) shows it, a
/// [`read`](Self::read) sees the whole write.
///
/// Dropping the region ends all access by peers. On a NIC in [async use](crate::Nic) that happens in the
/// background: to know when it has, use [`set_access`](Self::set_access) first.
///
/// ```
/// # let nic = vipl::Nic::builder().device("lo").transports([vipl::Transport::Shm]).open()?;
/// let region = nic.region(4096, vipl::Access::READ)?;
/// region.write(8, &7_u64.to_le_bytes());
/// assert_eq!(region.load(8), 7);
/// let for_the_peer = region.describe().to_bytes();
/// # Ok::<(), vipl::Error>(())
/// ```
#[doc(alias = "VIP_MEM_HANDLE")]
pub struct Region {
    pub(crate) live: Arc<LiveRegion>,
}

/// A region's memory and registration, which last for as long as any batch has a range of them.
pub(crate) struct LiveRegion {
    pub(crate) memory: Memory,
    pub(crate) len: usize,
    /// Where whole words may be accessed: the region, and any padding after it that is ours.
    padded: Span,
    pub(crate) ptag: Ptag,
    backing: Backing,
}

enum Backing {
    Buffer(Buffer),
    /// The provider owns the memory.
    Shared,
    /// The buffer has been given back, and the region is about to be dropped.
    Gone,
}

impl Nic {
    /// Makes `len` zeros that peers may read or write, as `access` allows.
    pub fn region(&self, len: usize, access: Access) -> Result<Region> {
        self.ptag.region(len, access)
    }

    /// Like [`region`](Self::region), but a peer on this host maps it, so that its RDMA is a plain
    /// copy. It takes an fd, and stands in the way of [`suspend`](crate::suspend).
    #[doc(alias = "VipxAllocMem")]
    pub fn shared_region(&self, len: usize, access: Access) -> Result<Region> {
        self.ptag.shared_region(len, access)
    }

    /// Opens memory of yours to peers, as `access` allows, without a copy: a `Vec<u8>`, or the bytes
    /// that any [`Buffer`] derefs to. [`Region::into_buffer`] gives it back. A
    /// [read-only](Buffer::from_read_only) buffer can be opened only to reads.
    pub fn region_from(
        &self,
        memory: impl Into<Buffer>,
        access: Access,
    ) -> Result<Region, Refused<Buffer>> {
        self.ptag.region_from(memory, access)
    }
}

impl Ptag {
    /// Like [`Nic::region`], with this tag.
    pub fn region(&self, len: usize, access: Access) -> Result<Region> {
        let buffer = Buffer::over(Allocation::untouched(len)?);
        Ok(self.open(buffer, len.next_multiple_of(8), access)?)
    }

    /// Like [`Nic::region_from`], with this tag.
    pub fn region_from(
        &self,
        memory: impl Into<Buffer>,
        access: Access,
    ) -> Result<Region, Refused<Buffer>> {
        let buffer: Buffer = memory.into();
        let len = buffer.len();
        self.open(buffer, len, access)
    }

    /// The buffer owns `padded_len` bytes, of which only those that it derefs to are opened.
    fn open(
        &self,
        buffer: Buffer,
        padded_len: usize,
        access: Access,
    ) -> Result<Region, Refused<Buffer>> {
        let span = buffer.0.part.take(buffer.len());
        // SAFETY: the region owns the buffer until it is deregistered, and never lends it as a
        // slice. Peers get no right to write what is read-only.
        let registered = check_access(&buffer, access).and_then(|()| unsafe {
            provider::register_stable(self.nic().handle, span, self.attributes(access))
        });
        match registered {
            Ok(memory) => Ok(self.region_of(memory, span.len, padded_len, Backing::Buffer(buffer))),
            Err(error) => Err(Refused::new(buffer, error)),
        }
    }

    /// Like [`Nic::shared_region`], with this tag.
    pub fn shared_region(&self, len: usize, access: Access) -> Result<Region> {
        let memory = provider::allocate(self.nic().handle, len, self.attributes(access))?;
        Ok(self.region_of(memory, len, len.next_multiple_of(8), Backing::Shared))
    }

    fn region_of(&self, memory: Memory, len: usize, padded_len: usize, backing: Backing) -> Region {
        let padded = Span::new(memory.address, padded_len);
        Region { live: Arc::new(LiveRegion { memory, len, padded, ptag: self.clone(), backing }) }
    }
}

fn check_access(buffer: &Buffer, access: Access) -> Result<()> {
    if buffer.is_read_only() && access.allows(Access::WRITE) {
        return Err(Error::parameter("read-only memory cannot be opened to RDMA writes"));
    }
    Ok(())
}

impl Region {
    /// Its length in bytes.
    #[expect(clippy::len_without_is_empty, reason = "a region is never empty")]
    pub fn len(&self) -> usize {
        self.live.len
    }

    /// What a peer needs in order to reach it: its address, its length and its present rights. Send
    /// this to the peer.
    pub fn describe(&self) -> RemoteRegion {
        RemoteRegion::new(self.remote(), self.len(), self.access())
    }

    /// Just the address of [`describe`](Self::describe), as a C program would send it.
    pub fn remote(&self) -> RemoteAddress {
        RemoteAddress { address: self.live.memory.address as u64, region: self.live.memory.handle }
    }

    /// Changes what peers may do. A right that is taken away is gone when this returns.
    #[doc(alias = "VipSetMemAttributes")]
    pub fn set_access(&self, access: Access) -> Result<()> {
        if let Backing::Buffer(buffer) = &self.live.backing {
            check_access(buffer, access)?;
        }
        // SAFETY: the memory is never lent as a slice, and is writable if peers may write it.
        unsafe {
            provider::set_memory_attributes(self.live.memory, self.live.ptag.attributes(access))
        }
    }

    /// What peers may do.
    #[doc(alias = "VipQueryMem")]
    pub fn access(&self) -> Access {
        provider::query_memory(self.live.memory)
            .map_or(Access::NONE, |attributes| attributes.access)
    }

    /// Ends all access by peers, and gives the memory as a buffer. A peer that is stopped in the
    /// middle of a copy delays this. It fails for a [shared region](Nic::shared_region), and while a
    /// [`Batch`](crate::Batch) has a range of the region.
    pub fn into_buffer(mut self) -> Result<Buffer, Refused<Self>> {
        let Some(live) = Arc::get_mut(&mut self.live) else {
            let problem = "a batch still has a range of the region; finish and drop that first";
            return Err(Refused::new(self, Error::state(problem)));
        };
        match std::mem::replace(&mut live.backing, Backing::Gone) {
            Backing::Buffer(buffer) => {
                // This fails only in a forked child, where no peer can reach the memory either.
                let _ = provider::deregister(live.memory);
                Ok(buffer)
            }
            other => {
                live.backing = other;
                let problem = "peers may have mapped a shared region, so it cannot become a buffer";
                Err(Refused::new(self, Error::parameter(problem)))
            }
        }
    }

    /// The aligned word that holds the byte at `offset`, and that byte's place in it. `None` at the
    /// ragged ends of the program's own memory.
    #[inline]
    fn word_around(&self, offset: usize) -> Option<(&AtomicU64, usize)> {
        let address = self.live.memory.address + offset;
        let word = Span::new(address & !7, 8);
        if !self.live.padded.contains(word) {
            return None;
        }
        // SAFETY: the word is aligned, lives as long as `self`, and is only ever accessed whole.
        Some((unsafe { AtomicU64::from_ptr(word.pointer().cast()) }, address % 8))
    }

    /// A byte that `word_around` has no word for.
    fn byte(&self, offset: usize) -> &AtomicU8 {
        assert!(offset < self.live.len);
        // SAFETY: the byte lives as long as `self`, and is only ever accessed alone.
        unsafe { AtomicU8::from_ptr(self.live.padded.skip(offset).pointer()) }
    }

    #[inline]
    fn check(&self, offset: usize, len: usize) {
        assert!(
            Span::new(0, self.live.len).contains(Span::new(offset, len)),
            "{len} bytes at {offset} are outside a region of {} bytes",
            self.live.len
        );
    }

    /// Copies bytes out. Those that a peer is writing meanwhile may be old or new.
    ///
    /// # Panics
    /// If the range is not within the region.
    pub fn read(&self, mut offset: usize, mut into: &mut [u8]) {
        self.check(offset, into.len());
        if let Some(bytes) = self.live.read_only() {
            return into.copy_from_slice(&bytes[offset..offset + into.len()]);
        }
        while !into.is_empty() {
            let Some((word, skip)) = self.word_around(offset) else {
                into[0] = self.byte(offset).load(Acquire);
                (offset, into) = (offset + 1, &mut into[1..]);
                continue;
            };
            let word = word.load(Acquire).to_ne_bytes();
            let count = into.len().min(8 - skip);
            match into.first_chunk_mut::<8>() {
                Some(whole) if skip == 0 => *whole = word,
                _ => into[..count].copy_from_slice(&word[skip..skip + count]),
            }
            (offset, into) = (offset + count, &mut into[count..]);
        }
    }

    /// Copies bytes in.
    ///
    /// # Panics
    /// If the range is not within the region, or the region is read-only.
    pub fn write(&self, mut offset: usize, mut from: &[u8]) {
        self.check(offset, from.len());
        assert!(self.live.read_only().is_none(), "the region is read-only");
        while !from.is_empty() {
            let Some((word, skip)) = self.word_around(offset) else {
                self.byte(offset).store(from[0], Release);
                (offset, from) = (offset + 1, &from[1..]);
                continue;
            };
            let count = from.len().min(8 - skip);
            match from.first_chunk::<8>() {
                Some(whole) if skip == 0 => word.store(u64::from_ne_bytes(*whole), Release),
                _ => drop(word.fetch_update(Release, Acquire, |old| {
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
    /// If the word is not within the region, or not aligned to 8 bytes. It is aligned if `offset`
    /// is a multiple of 8, unless the region is memory of yours that starts elsewhere.
    #[inline]
    pub fn load(&self, offset: usize) -> u64 {
        let word = self.aligned_word(offset);
        match self.live.read_only() {
            Some(bytes) => {
                u64::from_le_bytes(*bytes[offset..].first_chunk().expect("it is checked"))
            }
            None => u64::from_le(word.load(Acquire)),
        }
    }

    /// The word at `offset`. What you do to it is atomic with every peer's
    /// [atomics](crate::Descriptor::fetch_add), on any transport.
    ///
    /// # Panics
    /// As [`load`](Self::load) does, or if the region is read-only.
    #[inline]
    pub fn atomic(&self, offset: usize) -> &AtomicU64 {
        assert!(self.live.read_only().is_none(), "the region is read-only");
        self.aligned_word(offset)
    }

    #[inline]
    fn aligned_word(&self, offset: usize) -> &AtomicU64 {
        self.check(offset, 8);
        match self.word_around(offset) {
            Some((word, 0)) => word,
            _ => panic!("the address of the word at {offset} is not a multiple of 8"),
        }
    }
}

impl LiveRegion {
    /// The buffer, if it is read-only. Nobody writes it then, so it can be read as a slice.
    #[inline]
    pub(crate) fn read_only(&self) -> Option<&Buffer> {
        match &self.backing {
            Backing::Buffer(buffer) if buffer.is_read_only() => Some(buffer),
            _ => None,
        }
    }
}

/// A batch may keep the memory for longer, but peers lose their access now.
impl Drop for Region {
    fn drop(&mut self) {
        if Arc::strong_count(&self.live) > 1 {
            let live = self.live.clone();
            self.live.ptag.nic().tear_down(move || {
                let closed = live.ptag.attributes(Access::NONE);
                // SAFETY: this only takes rights away.
                let _ = unsafe { provider::set_memory_attributes(live.memory, closed) };
            });
        }
    }
}

impl Drop for LiveRegion {
    fn drop(&mut self) {
        let (memory, ptag) = (self.memory, self.ptag.clone());
        let backing = std::mem::replace(&mut self.backing, Backing::Gone);
        if matches!(backing, Backing::Gone) {
            return;
        }
        // A peer that is stopped in the middle of a write delays this.
        self.ptag.nic().tear_down(move || {
            let _ = match backing {
                // SAFETY: the region is gone, and with it every borrow of the memory.
                Backing::Shared => unsafe { provider::free(memory) },
                _ => provider::deregister(memory),
            };
            drop((backing, ptag));
        });
    }
}

impl fmt::Debug for Region {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Region").field("len", &self.len()).field("remote", &self.remote()).finish()
    }
}
