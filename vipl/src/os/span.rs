//! Ranges of memory that others may change at any time, and so are never seen as slices.

use std::ptr;
use std::sync::atomic::Ordering::Release;
use std::sync::atomic::{AtomicU8, AtomicU16, AtomicU32, AtomicU64};

/// An address and a length, laid out as an `iovec`. It promises nothing about the memory.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub(crate) struct Span {
    pub(crate) address: usize,
    pub(crate) len: usize,
}

impl Span {
    pub(crate) const EMPTY: Self = Self { address: 0, len: 0 };

    #[inline]
    pub(crate) fn new(address: usize, len: usize) -> Self {
        Self { address, len }
    }

    #[inline]
    pub(crate) fn of(bytes: &[u8]) -> Self {
        Self::new(bytes.as_ptr().expose_provenance(), bytes.len())
    }

    #[inline]
    pub(crate) fn of_mut(bytes: &mut [u8]) -> Self {
        Self::new(bytes.as_mut_ptr().expose_provenance(), bytes.len())
    }

    #[inline]
    pub(crate) fn pointer(self) -> *mut u8 {
        ptr::with_exposed_provenance_mut(self.address)
    }

    #[inline]
    pub(crate) fn skip(self, count: usize) -> Self {
        Self::new(self.address + count, self.len - count)
    }

    #[inline]
    pub(crate) fn take(self, count: usize) -> Self {
        Self::new(self.address, self.len.min(count))
    }

    #[inline]
    pub(crate) fn contains(self, inner: Self) -> bool {
        let offset = inner.address.wrapping_sub(self.address);
        offset <= self.len && inner.len <= self.len - offset
    }

    /// That many bytes from `offset` on, if they lie within it.
    pub(crate) fn part(self, offset: usize, len: usize) -> Option<Self> {
        let part = Self::new(self.address.wrapping_add(offset), len);
        if self.contains(part) { Some(part) } else { None }
    }

    /// Splits off the last word: the bytes from the last 8-byte boundary on.
    #[inline]
    pub(crate) fn split_last_word(self) -> (Self, Self) {
        let last_byte = (self.address + self.len).saturating_sub(1);
        let body = (last_byte & !7).saturating_sub(self.address).min(self.len);
        (self.take(body), self.skip(body))
    }

    /// Copies as much of `from` as fits, and says how much that was.
    ///
    /// # Safety
    /// `self` is writable and `from` is readable.
    #[inline(always)]
    pub(crate) unsafe fn copy_from(self, from: Self) -> usize {
        let count = self.len.min(from.len);
        // SAFETY: every access is within the first `count` bytes of the two ranges.
        unsafe {
            match count {
                ..=32 => self.copy_short(Self::new(from.address, count)),
                33..=PIECE => ptr::copy(from.pointer(), self.pointer(), count),
                _ => copy_long(from.pointer(), self.pointer(), count),
            }
        }
        count
    }

    /// Copies all of `from`, which has at most 128 bytes, without making a call.
    ///
    /// # Safety
    /// As for `copy_from`, and `self` is long enough. Beyond 32 bytes, the two do not overlap.
    #[inline(always)]
    pub(crate) unsafe fn copy_short(self, from: Self) {
        debug_assert!(from.len <= self.len.min(128));
        let (to, count, from) = (self.pointer(), from.len, from.pointer());
        // SAFETY: every access is within the first `count` bytes of the two ranges.
        unsafe {
            match count {
                8..=16 => copy_ends::<u64>(from, to, count),
                33..=64 => copy_ends_apart::<32>(from, to, count),
                17..=32 => copy_ends::<u128>(from, to, count),
                65.. => copy_ends_apart::<64>(from, to, count),
                4..8 => copy_ends::<u32>(from, to, count),
                2..4 => copy_ends::<u16>(from, to, count),
                1 => to.write(from.read()),
                0 => {}
            }
        }
    }

    /// Like `copy_from`, but stores straight to memory where the processor can.
    ///
    /// # Safety
    /// As for `copy_from`.
    unsafe fn copy_past_cache(self, from: Self) -> usize {
        #[cfg(target_arch = "x86_64")]
        // SAFETY: every access is within both ranges, and each streaming store is aligned. The fence
        // puts those stores in order with all that follows.
        unsafe {
            use std::arch::x86_64::{_mm_loadu_si128, _mm_sfence, _mm_stream_si128};
            let to = self.take(from.len);
            let mut done = to.take(to.address.wrapping_neg() % 64).copy_from(from);
            while done + 64 <= to.len {
                for at in [done, done + 16, done + 32, done + 48] {
                    _mm_stream_si128(
                        to.pointer().add(at).cast(),
                        _mm_loadu_si128(from.pointer().add(at).cast()),
                    );
                }
                done += 64;
            }
            _mm_sfence();
            done + to.skip(done).copy_from(from.skip(done))
        }
        #[cfg(not(target_arch = "x86_64"))]
        // SAFETY: as the caller promises.
        unsafe {
            self.copy_from(from)
        }
    }

    /// Stores the first `self.len` of `bytes` all at once, after every earlier write.
    ///
    /// # Safety
    /// `self` is writable, and crosses no 8-byte boundary.
    #[inline]
    pub(crate) unsafe fn publish(self, bytes: [u8; 8]) {
        let [a, b, c, d, ..] = bytes;
        let (at, offset) = (self.pointer(), self.address % 8);
        // SAFETY: each atomic is aligned, and no case changes a byte outside `self`.
        unsafe {
            match (self.len, offset) {
                (0, _) => {}
                (8, _) => AtomicU64::from_ptr(at.cast()).store(u64::from_ne_bytes(bytes), Release),
                (4, 0 | 4) => {
                    AtomicU32::from_ptr(at.cast()).store(u32::from_ne_bytes([a, b, c, d]), Release)
                }
                (2, 0 | 2 | 4 | 6) => {
                    AtomicU16::from_ptr(at.cast()).store(u16::from_ne_bytes([a, b]), Release)
                }
                (1, _) => AtomicU8::from_ptr(at).store(a, Release),
                (len, _) => {
                    let (mut mask, mut value) = ([0; 8], [0; 8]);
                    mask[offset..offset + len].fill(u8::MAX);
                    value[offset..offset + len].copy_from_slice(&bytes[..len]);
                    let (mask, value) = (u64::from_ne_bytes(mask), u64::from_ne_bytes(value));
                    store_masked(self.address - offset, mask, value);
                }
            }
        }
    }
}

/// Stores the bytes of `value` that `mask` selects in an aligned word, all at once and after every
/// earlier write.
///
/// The word's other bytes may lie past the end of a `Vec`. Rust forbids even a load of those, but the
/// processor allows it, as they are in the same page. So this is written in assembly.
///
/// # Safety
/// The selected bytes are writable, and there is at least one. `value` is 0 in the others.
#[inline]
unsafe fn store_masked(word: usize, mask: u64, value: u64) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: as the caller promises. The other bytes keep their values, whoever writes them meanwhile.
    unsafe {
        std::arch::asm!(
            "mov rax, [{word}]",
            "2:",
            "mov {new}, rax",
            "and {new}, {kept}",
            "or {new}, {value}",
            "lock cmpxchg [{word}], {new}",
            "jne 2b",
            word = in(reg) word,
            kept = in(reg) !mask,
            value = in(reg) value,
            new = out(reg) _,
            out("rax") _,
            options(nostack),
        );
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: likewise.
    unsafe {
        std::arch::asm!(
            "2:",
            "ldxr {new}, [{word}]",
            "bic {new}, {new}, {mask}",
            "orr {new}, {new}, {value}",
            "stlxr {failed:w}, {new}, [{word}]",
            "cbnz {failed:w}, 2b",
            word = in(reg) word,
            mask = in(reg) mask,
            value = in(reg) value,
            new = out(reg) _,
            failed = out(reg) _,
            options(nostack),
        );
    }
    // Other processors store the bytes in rising order, so that at least the last comes last.
    #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
    for index in 0..8 {
        if mask.to_ne_bytes()[index] != 0 {
            // SAFETY: as the caller promises.
            let byte = unsafe { AtomicU8::from_ptr(Span::new(word + index, 1).pointer()) };
            byte.store(value.to_ne_bytes()[index], Release);
        }
    }
}

/// A gather or scatter list, and how far it has been worked through.
#[derive(Debug, Default)]
pub(crate) struct Cursor {
    spans: Vec<Span>,
    next: usize,
    remaining: usize,
}

impl Cursor {
    #[inline]
    pub(crate) fn clear(&mut self) {
        self.spans.clear();
        (self.next, self.remaining) = (0, 0);
    }

    #[inline]
    pub(crate) fn push(&mut self, span: Span) {
        if span.len != 0 {
            self.spans.push(span);
            self.remaining += span.len;
        }
    }

    #[inline]
    pub(crate) fn remaining(&self) -> usize {
        self.remaining
    }

    #[inline]
    pub(crate) fn rest(&self) -> &[Span] {
        &self.spans[self.next..]
    }

    #[inline]
    pub(crate) fn advance(&mut self, mut count: usize) {
        self.remaining -= count;
        while count != 0 {
            let span = &mut self.spans[self.next];
            let step = count.min(span.len);
            *span = span.skip(step);
            self.next += usize::from(span.len == 0);
            count -= step;
        }
    }

    /// Copies from the list until it or `to` ends, and says how much that was.
    ///
    /// # Safety
    /// The rest of the list is readable and `to` is writable.
    #[inline(always)]
    pub(crate) unsafe fn gather(&mut self, to: Span) -> usize {
        // SAFETY: as the caller promises.
        self.walk(to, |span, to| unsafe { to.copy_from(span) })
    }

    /// Like `gather`, for bytes that a distant core will read.
    ///
    /// # Safety
    /// As for `gather`.
    pub(crate) unsafe fn gather_past_cache(&mut self, to: Span) -> usize {
        // SAFETY: as the caller promises.
        self.walk(to, |span, to| unsafe { to.copy_past_cache(span) })
    }

    /// Copies into the list until it or `from` ends, and says how much that was.
    ///
    /// # Safety
    /// The rest of the list is writable and `from` is readable.
    #[inline(always)]
    pub(crate) unsafe fn scatter(&mut self, from: Span) -> usize {
        // SAFETY: as the caller promises.
        self.walk(from, |span, from| unsafe { span.copy_from(from) })
    }

    #[inline(always)]
    fn walk(&mut self, other: Span, copy: impl Fn(Span, Span) -> usize) -> usize {
        let mut moved = 0;
        while moved < other.len
            && let Some(span) = self.spans.get_mut(self.next)
        {
            let count = copy(*span, other.skip(moved));
            *span = span.skip(count);
            self.next += usize::from(span.len == 0);
            moved += count;
        }
        self.remaining -= moved;
        moved
    }
}

/// Up to this length, the C library copies with vector instructions.
const PIECE: usize = 2048;

/// Beyond `PIECE` it may use `rep movsb`. On AMD that is half as fast between ranges that are aligned
/// differently, as a large buffer from `malloc` and a ring are, and twenty times slower if the
/// destination is also just past the source within a page. On Intel it is the quicker way even then.
///
/// # Safety
/// Both ranges are valid.
#[inline(never)]
unsafe fn copy_long(from: *const u8, to: *mut u8, count: usize) {
    let distance = to.addr().wrapping_sub(from.addr());
    let is_skewed = !distance.is_multiple_of(32) && distance >= count;
    let step = if is_skewed && is_amd() { PIECE } else { count };
    for done in (0..count).step_by(step) {
        // SAFETY: as the caller promises. Pieces in rising order overwrite nothing still to be read.
        unsafe { ptr::copy(from.add(done), to.add(done), step.min(count - done)) };
    }
}

/// Only AMD's processors have SSE4a.
fn is_amd() -> bool {
    #[cfg(target_arch = "x86_64")]
    return is_x86_feature_detected!("sse4a");
    #[cfg(not(target_arch = "x86_64"))]
    false
}

/// Copies `count` bytes, as a first and a last `T`.
///
/// # Safety
/// Both ranges are valid, and hold between one `T` and two.
#[inline(always)]
unsafe fn copy_ends<T>(from: *const u8, to: *mut u8, count: usize) {
    let last = count - size_of::<T>();
    // SAFETY: as the caller promises.
    unsafe {
        let ends = (from.cast::<T>().read_unaligned(), from.add(last).cast::<T>().read_unaligned());
        to.cast::<T>().write_unaligned(ends.0);
        to.add(last).cast::<T>().write_unaligned(ends.1);
    }
}

/// Like `copy_ends`, with ends of `N` bytes, for ranges that do not overlap. The first end is stored
/// last, since in a ring it shares its cache line with the word that the reader polls.
///
/// # Safety
/// Both ranges are valid, and hold between `N` bytes and twice that.
#[inline(always)]
unsafe fn copy_ends_apart<const N: usize>(from: *const u8, to: *mut u8, count: usize) {
    // SAFETY: as the caller promises.
    unsafe {
        ptr::copy_nonoverlapping(from.add(count - N), to.add(count - N), N);
        ptr::copy_nonoverlapping(from, to, N);
    }
}
