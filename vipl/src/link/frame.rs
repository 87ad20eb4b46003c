//! Frames: what the two ends of a link say to each other. See docs/protocol.md.

use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::os::span::Span;
use crate::transport::{Pipe, RecordFlags};
use crate::via::atomic::{Atomic, Operands};

pub(super) const HEADER: usize = size_of::<Header>();

/// A short send needs only its flags and its immediate data, and so fits in two cache lines of a ring.
/// A longer one keeps the whole header, behind which its payload is better aligned for copying.
pub(super) const SHORT_HEADER: usize = 8;
pub(super) const LONGEST_SHORT_SEND: usize = 112;

/// The peer has broken the protocol.
pub(super) struct Malformed;

/// Requests are numbered from 1, are paid for from the window, and take effect in order. The other
/// kinds pass a request that waits for a receive.
pub(super) mod kind {
    pub(crate) const SEND: u8 = 1;
    pub(crate) const WRITE: u8 = 2;
    pub(crate) const READ: u8 = 3;
    pub(crate) const ASK: u8 = 4;
    pub(crate) const REPLY: u8 = 5;
    pub(crate) const KEY: u8 = 6;
    pub(crate) const ACK: u8 = 7;
    pub(crate) const PAUSE: u8 = 8;
    pub(crate) const CLOSE: u8 = 9;
    pub(crate) const BREAK: u8 = 10;
    pub(crate) const FETCH_ADD: u8 = 11;
    pub(crate) const COMPARE_SWAP: u8 = 12;
    /// Starts a short header, which is read as that of a `SEND`.
    pub(super) const SHORT_SEND: u8 = 13;
    pub(crate) const PING: u8 = 14;
    pub(crate) const OFFER: u8 = 15;
}

pub(super) mod flag {
    pub(crate) const IMMEDIATE: u8 = 1;
    pub(crate) const ACKNOWLEDGE: u8 = 2;
    /// The payload has been put in place directly, and is not in the frame.
    pub(crate) const PLACED: u8 = 4;
    /// Likewise for all of a write but its last word.
    pub(crate) const BODY_PLACED: u8 = 8;
    /// A write that may have landed directly already. It is judged, and never carried out.
    pub(crate) const IN_DOUBT: u8 = 16;
}

#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Header {
    pub(super) kind: u8,
    pub(super) flags: u8,
    pub(super) unused: [u8; 2],
    pub(super) length: U32,
    pub(super) immediate: U32,
    pub(super) region: U32,
    /// A remote address, a request's number or a time, by the kind.
    pub(super) number: U64,
}

impl Header {
    #[inline]
    pub(super) fn new(kind: u8) -> Self {
        Self { kind, ..Self::default() }
    }

    /// Stores whole words. Copying fields that were just stored one by one would stall the processor.
    ///
    /// # Safety
    /// `room` is writable, and holds a header.
    #[inline(always)]
    pub(super) unsafe fn write(&self, room: Span) {
        let pair = |low: u32, high: U32| u64::from(low) | u64::from(high.get()) << 32;
        let words = [
            pair(u32::from(self.kind) | u32::from(self.flags) << 8, self.length),
            pair(self.immediate.get(), self.region),
            self.number.get(),
        ];
        // SAFETY: as the caller promises.
        unsafe { room.pointer().cast::<[u64; 3]>().write_unaligned(words.map(u64::to_le)) }
    }

    /// Writes the short header of a send.
    ///
    /// # Safety
    /// `room` is writable, and holds a short header.
    #[inline(always)]
    pub(super) unsafe fn write_short(&self, room: Span) {
        let word = u64::from(kind::SHORT_SEND)
            | u64::from(self.flags) << 8
            | u64::from(self.immediate.get()) << 32;
        // SAFETY: as the caller promises.
        unsafe { room.pointer().cast::<u64>().write_unaligned(word.to_le()) }
    }

    /// Copies the header out of a record, and gives what follows it.
    ///
    /// # Safety
    /// The record is readable.
    #[inline]
    pub(super) unsafe fn parse(record: Span) -> Option<(Self, Span)> {
        // SAFETY: as the caller promises.
        if let Some(short) = unsafe { Self::parse_short(record) } {
            return Some(short);
        }
        // SAFETY: likewise.
        let words = unsafe { read_once::<[u64; 3]>(record) }?;
        Some((zerocopy::transmute!(words), record.skip(HEADER)))
    }

    /// Like `parse`, but only for a short header.
    ///
    /// # Safety
    /// As for `parse`.
    #[inline(always)]
    pub(super) unsafe fn parse_short(record: Span) -> Option<(Self, Span)> {
        // SAFETY: as the caller promises.
        let word = u64::from_le(unsafe { read_once(record) }?);
        if word as u8 != kind::SHORT_SEND {
            return None;
        }
        let payload = record.skip(SHORT_HEADER);
        let header = Self {
            flags: (word >> 8) as u8,
            length: (payload.len as u32).into(),
            immediate: ((word >> 32) as u32).into(),
            ..Self::new(kind::SEND)
        };
        Some((header, payload))
    }

    #[inline]
    pub(super) fn has(&self, flag: u8) -> bool {
        self.flags & flag != 0
    }

    #[inline]
    pub(super) fn len(&self) -> usize {
        self.length.get() as usize
    }

    /// How many bytes come with the frame, in its record or as bulk.
    #[inline(always)]
    pub(super) fn payload_len(&self) -> usize {
        match self.kind {
            kind::WRITE if self.has(flag::BODY_PLACED) && !self.has(flag::PLACED) => {
                last_word_len(self.remote())
            }
            kind::SEND | kind::WRITE if !self.has(flag::PLACED) => self.len(),
            kind::REPLY | kind::KEY | kind::OFFER => self.len(),
            kind::FETCH_ADD | kind::COMPARE_SWAP => size_of::<Operands>(),
            _ => 0,
        }
    }

    /// What a request takes from the window: about what it costs to hold.
    #[inline(always)]
    pub(super) fn cost(&self) -> u32 {
        128 + self.payload_len() as u32
    }

    #[inline]
    pub(super) fn is_request(&self) -> bool {
        matches!(self.kind, kind::SEND..=kind::READ) || self.atomic().is_some()
    }

    #[inline]
    pub(super) fn atomic(&self) -> Option<Atomic> {
        match self.kind {
            kind::FETCH_ADD => Some(Atomic::FetchAdd),
            kind::COMPARE_SWAP => Some(Atomic::CompareSwap),
            _ => None,
        }
    }

    #[inline]
    pub(super) fn needs_reply(&self) -> bool {
        self.kind == kind::READ || self.atomic().is_some()
    }

    #[inline]
    pub(super) fn needs_receive(&self) -> bool {
        self.kind == kind::SEND || (self.kind == kind::WRITE && self.has(flag::IMMEDIATE))
    }

    #[inline]
    pub(super) fn remote(&self) -> Span {
        Span::new(self.number.get() as usize, self.len())
    }

    /// Writes a record: this header, then `inline` bytes that `fill` provides. False if the pipe
    /// has no room for it.
    #[inline(always)]
    pub(super) fn put(&self, pipe: &mut dyn Pipe, inline: usize, fill: impl FnOnce(Span)) -> bool {
        let is_short =
            self.kind == kind::SEND && inline == self.len() && inline <= LONGEST_SHORT_SEND;
        let header_len = if is_short { SHORT_HEADER } else { HEADER };
        let Some(room) = pipe.reserve(header_len + inline) else { return false };
        // SAFETY: the pipe has lent room for at least that header.
        unsafe { if is_short { self.write_short(room) } else { self.write(room) } };
        fill(room.skip(header_len));
        let one_sided =
            self.needs_reply() || (self.kind == kind::WRITE && !self.has(flag::IMMEDIATE));
        let mut flags = RecordFlags::empty();
        flags.set(RecordFlags::BULK, inline < self.payload_len());
        flags.set(RecordFlags::ONE_SIDED, one_sided || self.kind == kind::PING);
        flags.set(RecordFlags::REPORT, self.kind == kind::ACK);
        pipe.commit(header_len + inline, flags);
        true
    }

    /// Writes a record whose payload, if any, is `bytes`.
    pub(super) fn put_with(&self, pipe: &mut dyn Pipe, bytes: &[u8]) -> bool {
        self.put(pipe, bytes.len(), |room| {
            // SAFETY: the pipe has lent the room.
            unsafe { room.copy_from(Span::of(bytes)) };
        })
    }
}

/// The peer's address has not been checked yet and could overflow, so only its alignment is used.
#[inline(always)]
fn last_word_len(remote: Span) -> usize {
    Span::new(remote.address % 8, remote.len).split_last_word().1.len
}

/// The start of a record, if it is long enough. The peer may change it, so it is read only once.
///
/// # Safety
/// The record is readable.
#[inline(always)]
unsafe fn read_once<T: FromBytes + Copy>(record: Span) -> Option<T> {
    #[derive(Clone, Copy)]
    #[repr(C, packed)]
    struct Unaligned<T>(T);

    if record.len < size_of::<T>() {
        return None;
    }
    // SAFETY: the record holds a `T`, and any bytes are one.
    Some(unsafe { record.pointer().cast::<Unaligned<T>>().read_volatile() }.0)
}
