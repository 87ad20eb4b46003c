//! Sealed memory files and their mappings.

use std::ffi::{CStr, c_void};
use std::io;
use std::num::NonZeroUsize;
use std::ptr::NonNull;
use std::sync::Arc;

use nix::sys::mman::{self, MRemapFlags, MapFlags, MmapAdvise, ProtFlags};
use rustix::fs::{self, MemfdFlags, SealFlags};

use super::fork::{Fd, without_fork};
use super::limits;
use super::span::Span;
use super::sync::AtomicU64;

/// Makes a file of zeros whose size can never change, so that no access to it can raise SIGBUS.
pub(crate) fn memory_file(name: &CStr, len: usize) -> io::Result<Fd> {
    limits::check_file_size(len)?;
    let file =
        Fd::open(|| fs::memfd_create(name, MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING))?;
    fs::ftruncate(&file, len as u64)?;
    fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
    Ok(file)
}

fn checked_len(file: &Fd, len: usize) -> io::Result<NonZeroUsize> {
    let is_sealed = fs::fcntl_get_seals(file)?.contains(SealFlags::SHRINK);
    let fits = fs::fstat(file)?.st_size as usize == len;
    match NonZeroUsize::new(len) {
        Some(len) if is_sealed && fits => Ok(len),
        _ => Err(io::Error::other("the memory file is not sealed, or has the wrong size")),
    }
}

/// A shared, writable mapping of a whole memory file.
#[derive(Debug)]
pub(crate) struct Mapping(Span);

impl Mapping {
    /// Maps `file`, which may come from a peer: it must be sealed, and `len` bytes long.
    pub(crate) fn new(file: &Fd, len: usize) -> io::Result<Self> {
        Self::first_bytes(file, checked_len(file, len)?)
    }

    fn first_bytes(file: &Fd, len: NonZeroUsize) -> io::Result<Self> {
        let access = ProtFlags::PROT_READ | ProtFlags::PROT_WRITE;
        // SAFETY: a new mapping at an address of the kernel's choice disturbs nothing.
        let start = unsafe { mman::mmap(None, len, access, MapFlags::MAP_SHARED, file, 0) }
            .map_err(|error| limits::mapping_error(error.into()))?;
        Ok(Self(Span::new(start.as_ptr().expose_provenance(), len.get())))
    }

    /// Maps `file` for the library's own use, which a forked child has no share in.
    ///
    /// After `mlockall`, the kernel would fill and lock all of a new mapping. So one page is mapped
    /// and unlocked, and then grown.
    pub(crate) fn not_inherited(file: &Fd, len: usize) -> io::Result<Self> {
        checked_len(file, len)?;
        without_fork(|| {
            let mut mapping = Self::first_bytes(file, NonZeroUsize::MIN)?;
            mapping.unlock();
            let (page, anywhere) = (start_of(mapping.0), MRemapFlags::MREMAP_MAYMOVE);
            // SAFETY: nothing has the mapping's address yet.
            let start = unsafe { mman::mremap(page, 1, len, anywhere, None) }
                .map_err(|error| limits::mapping_error(error.into()))?;
            mapping.0 = Span::new(start.as_ptr().expose_provenance(), len);
            mapping.advise(mapping.0, MmapAdvise::MADV_DONTFORK)?;
            Ok(mapping)
        })
    }

    /// Zeroed memory that is no file's, and that a forked child has no share in.
    pub(crate) fn private(len: usize) -> io::Result<Self> {
        let size = NonZeroUsize::new(len).ok_or(io::ErrorKind::InvalidInput)?;
        let access = ProtFlags::PROT_READ | ProtFlags::PROT_WRITE;
        // SAFETY: a new mapping at an address of the kernel's choice disturbs nothing.
        let start = unsafe { mman::mmap_anonymous(None, size, access, MapFlags::MAP_PRIVATE) }
            .map_err(|error| limits::mapping_error(error.into()))?;
        let mapping = Self(Span::new(start.as_ptr().expose_provenance(), len));
        mapping.advise(mapping.0, MmapAdvise::MADV_DONTFORK)?;
        Ok(mapping)
    }

    /// One page at a random address, where no program has anything by itself. `None` if it cannot be
    /// put there. A forked child has no share in it.
    pub(super) fn page_at_random() -> Option<Self> {
        // Just below where x86-64 loads programs, which is a range that the sanitizers allow too.
        const FIRST: u64 = 0x5500_0000_0000;
        const PAGES: u64 = 0x55 << 20;
        let page = u64::from_ne_bytes(super::random().ok()?) % PAGES;
        let wanted = NonZeroUsize::new(usize::try_from(FIRST + (page << 12)).ok()?)?;
        let (len, access) =
            (NonZeroUsize::new(4096)?, ProtFlags::PROT_READ | ProtFlags::PROT_WRITE);
        without_fork(|| {
            // SAFETY: the address is only a hint, so the new mapping disturbs nothing.
            let start =
                unsafe { mman::mmap_anonymous(Some(wanted), len, access, MapFlags::MAP_PRIVATE) };
            let mapping = Self(Span::new(start.ok()?.as_ptr().expose_provenance(), len.get()));
            mapping.advise(mapping.0, MmapAdvise::MADV_DONTFORK).ok()?;
            if mapping.0.address == wanted.get() { Some(mapping) } else { None }
        })
    }

    fn unlock(&self) {
        // SAFETY: the range is the mapping, and its contents stay.
        let _ = unsafe { mman::munlock(start_of(self.0), self.0.len) };
    }

    #[inline]
    pub(crate) fn span(&self) -> Span {
        self.0
    }

    /// The word at `offset`, which is a multiple of 8.
    #[inline]
    pub(crate) fn word(&self, offset: usize) -> &AtomicU64 {
        assert!(offset.is_multiple_of(8) && offset + 8 <= self.0.len);
        // SAFETY: the word is aligned and stays mapped as long as `self`.
        unsafe { AtomicU64::from_ptr(self.0.pointer().add(offset).cast()) }
    }

    /// Frees the whole pages of a range, in every process. They read as zeros afterwards.
    pub(crate) fn release(&self, offset: usize, len: usize) {
        let range = self.0.skip(offset).take(len);
        if self.advise(range, MmapAdvise::MADV_REMOVE).is_err() {
            // The program has called `mlockall` since the file was mapped, which locked the pages.
            self.unlock();
            let _ = self.advise(range, MmapAdvise::MADV_REMOVE);
        }
    }

    fn advise(&self, range: Span, advice: MmapAdvise) -> nix::Result<()> {
        // SAFETY: the range is within the mapping, whose contents may change at any time anyway.
        unsafe { mman::madvise(start_of(range), range.len, advice) }
    }
}

pub(crate) const LINE: usize = 64;

/// A ring of cache lines in a mapping. Its bounds are checked once, and not at each use.
pub(crate) struct Lines {
    _memory: Arc<Mapping>,
    start: usize,
    mask: u64,
}

impl Lines {
    pub(crate) fn new(memory: &Arc<Mapping>, offset: usize, count: u64) -> Self {
        assert!(count.is_power_of_two() && offset.is_multiple_of(LINE));
        assert!(offset + count as usize * LINE <= memory.0.len);
        Self { _memory: memory.clone(), start: memory.0.address + offset, mask: count - 1 }
    }

    #[inline(always)]
    pub(crate) fn address(&self, position: u64) -> usize {
        self.start + (position & self.mask) as usize * LINE
    }

    /// The first word of a line.
    #[inline(always)]
    pub(crate) fn word(&self, position: u64) -> &AtomicU64 {
        &self.words(position)[0]
    }

    #[inline(always)]
    pub(crate) fn words(&self, position: u64) -> &[AtomicU64; LINE / 8] {
        // SAFETY: every position falls on a line within the mapping, which `self` keeps.
        unsafe { &*Span::new(self.address(position), LINE).pointer().cast() }
    }
}

fn start_of(range: Span) -> NonNull<c_void> {
    NonNull::new(range.pointer().cast()).expect("nothing is mapped at zero")
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: the mapping is ours, and whatever borrowed it is gone.
        let _ = unsafe { mman::munmap(start_of(self.0), self.0.len) };
    }
}

/// Starts to fetch a cache line that is about to be read.
#[inline]
pub(crate) fn prefetch(address: usize) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch never faults, and has no effect that a program can see.
    unsafe {
        use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
        _mm_prefetch::<_MM_HINT_T0>(std::ptr::without_provenance(address));
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = address;
}

/// Likewise, for one that is about to be written.
#[inline]
pub(crate) fn prefetch_for_write(address: usize) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch never faults, and has no effect that a program can see.
    unsafe {
        std::arch::asm!("prefetchw [{}]", in(reg) address, options(nostack, preserves_flags, readonly));
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = address;
}
