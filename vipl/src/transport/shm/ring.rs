//! Single-producer rings in shared memory: one of records, and one of bulk bytes.
//!
//! A record starts a cache line, with a word that holds its length and a stamp made from its
//! position. The reader polls that word, so a short record costs one line. Each side keeps its own
//! position in private memory, and checks whatever it reads from the other's.

use std::sync::Arc;

use crate::os::mapping::{LINE, Lines, Mapping, prefetch, prefetch_for_write};
use crate::os::span::{Cursor, Span};
use crate::os::sync::Ordering::{Acquire, Relaxed, Release};
use crate::transport::record::Found;

const WORD: usize = 8;

/// The longest record of one line.
pub(crate) const SHORT: usize = LINE - WORD;

/// How many lines ahead the writer prefetches, and how many for one record.
const AHEAD: u64 = 12;
const MOST_PREFETCHED: u64 = 17;

/// Room for the records that may follow a stream's last write: credits, a pause, its end and the close.
const SPARE_LINES: u64 = 16;

/// In place of a length: the next record is at the start of the ring.
const SKIP: u32 = u32::MAX;

/// Added to the length of a one-line record: its bulk bytes are at the start of their ring.
const REWIND: u32 = 1 << 31;

/// The writer goes back to the start of the bulk ring once it has used one part in this many, if the
/// reader is far enough ahead. So only as many pages are touched as the bytes in flight need.
pub(super) const REWIND_AFTER: u64 = 16;

/// The peer wrote something that no correct peer writes.
#[derive(Debug)]
pub(crate) struct Corrupt;

/// Where one direction's rings lie in the mapping. Both sizes are powers of two.
#[derive(Clone, Copy)]
pub(crate) struct Layout {
    pub(crate) records: usize,
    pub(crate) lines: u64,
    /// The word in which the reader reports how many lines it has read.
    pub(crate) lines_read: usize,
    pub(crate) bulk: usize,
    pub(crate) bulk_len: u64,
    pub(crate) bulk_written: usize,
    pub(crate) bulk_read: usize,
}

/// One direction's rings, as either side sees them.
struct RingMemory {
    memory: Arc<Mapping>,
    layout: Layout,
    records: Lines,
}

impl RingMemory {
    fn new(memory: &Arc<Mapping>, layout: Layout) -> Self {
        let records = Lines::new(memory, layout.records, layout.lines);
        Self { memory: memory.clone(), layout, records }
    }

    #[inline]
    fn lines_to_end(&self, position: u64) -> u64 {
        self.layout.lines - (position & (self.layout.lines - 1))
    }

    /// The bytes of a record that ends within the ring.
    #[inline]
    fn body(&self, position: u64, len: usize) -> Span {
        Span::new(self.records.address(position) + WORD, len)
    }

    /// The bulk ring from `position` to its end, but no more than `limit` bytes.
    #[inline]
    fn bulk_at(&self, position: u64, limit: u64) -> Span {
        let Layout { bulk, bulk_len, .. } = self.layout;
        let offset = position & (bulk_len - 1);
        self.memory.span().skip(bulk + offset as usize).take(limit.min(bulk_len - offset) as usize)
    }
}

#[inline]
fn stamp(position: u64) -> u64 {
    position << 32 | 1 << 63
}

#[inline]
fn has_stamp(word: u64, position: u64) -> bool {
    word >> 32 == stamp(position) >> 32
}

#[inline]
fn lines_for(len: usize) -> u64 {
    if len <= SHORT { 1 } else { ((WORD + len - 1) / LINE + 1) as u64 }
}

pub(crate) struct Writer {
    rings: RingMemory,
    position: u64,
    /// The reader's last known position, plus the size of the ring.
    limit: u64,
    /// Some line may begin with old payload, which could pass for a stamp.
    has_old_payload: bool,
    bulk_position: u64,
    bulk_limit: u64,
    /// The reader's last known position in the bulk ring.
    bulk_read: u64,
    /// `bulk_position` when a rewind was last considered.
    asked_at: u64,
    /// The end of the furthest write since `take_bulk_used`.
    bulk_used: u64,
    bulk_bytes: u64,
    pub(crate) bypasses_cache: bool,
}

impl Writer {
    pub(crate) fn new(memory: &Arc<Mapping>, layout: Layout) -> Self {
        Self {
            rings: RingMemory::new(memory, layout),
            position: 0,
            limit: layout.lines,
            has_old_payload: false,
            bulk_position: 0,
            bulk_limit: layout.bulk_len,
            bulk_read: 0,
            asked_at: 0,
            bulk_used: 0,
            bulk_bytes: 0,
            bypasses_cache: false,
        }
    }

    /// Room for a record, which may take at most three eighths of the ring.
    #[inline(always)]
    pub(crate) fn reserve(&mut self, len: usize) -> Result<Option<Span>, Corrupt> {
        if self.reserve_here(len).is_none() && !self.make_room(lines_for(len))? {
            return Ok(None);
        }
        Ok(Some(self.rings.body(self.position, len)))
    }

    /// Like `reserve`, but neither wraps nor asks how far the reader is.
    #[inline(always)]
    pub(crate) fn reserve_here(&self, len: usize) -> Option<Span> {
        let lines = lines_for(len);
        let is_clear = self.position + lines <= self.limit
            && (lines == 1 || lines <= self.rings.lines_to_end(self.position));
        if is_clear { Some(self.rings.body(self.position, len)) } else { None }
    }

    #[cold]
    fn make_room(&mut self, lines: u64) -> Result<bool, Corrupt> {
        let to_end = self.rings.lines_to_end(self.position);
        let skipped = if lines > to_end { to_end } else { 0 };
        if !self.has_free_lines(skipped + lines)? {
            return Ok(false);
        }
        if skipped != 0 {
            self.publish(SKIP, skipped);
        }
        Ok(true)
    }

    fn has_free_lines(&mut self, lines: u64) -> Result<bool, Corrupt> {
        let end = self.position + lines;
        if end > self.limit {
            // Pairs with the release in `Reader::report`: the reader is done with those lines.
            let read = self.rings.memory.word(self.rings.layout.lines_read).load(Acquire);
            if read > self.position || read + self.rings.layout.lines < self.limit {
                return Err(Corrupt);
            }
            self.limit = read + self.rings.layout.lines;
        }
        Ok(end <= self.limit)
    }

    /// Whether `len` bytes would fit with `SPARE_LINES` to spare, as a record if they are no more than
    /// `longest_record`, and as bulk bytes if they are more than `record_limit`.
    pub(crate) fn has_room_for(
        &mut self,
        len: usize,
        record_limit: usize,
        longest_record: usize,
    ) -> Result<bool, Corrupt> {
        // A record that would wrap skips the lines up to the ring's end, which are fewer than its own.
        let lines = if len <= longest_record { 2 * lines_for(len) } else { 1 };
        Ok(self.has_free_lines(lines + SPARE_LINES)?
            && (len <= record_limit || self.has_bulk_room(len)?))
    }

    #[inline(always)]
    pub(crate) fn commit(&mut self, len: usize) {
        self.publish(len as u32, lines_for(len));
    }

    /// After a commit: hides the wait for lines that the reader last held, if more such records follow.
    #[inline(always)]
    pub(crate) fn prefetch_ahead(&self, len: usize) {
        let (ahead, lines) = (self.position + AHEAD, lines_for(len).min(MOST_PREFETCHED));
        if ahead + lines <= self.limit {
            for line in ahead..ahead + lines {
                prefetch_for_write(self.rings.records.address(line));
            }
        }
    }

    /// Moves the lines that another record of that length would need into our cache, except for the
    /// first, which the reader polls. That takes a store, since a prefetch leaves a shared line shared.
    pub(crate) fn prepare(&mut self, len: usize) -> Result<(), Corrupt> {
        if self.reserve(len)?.is_some() {
            for line in self.position + 1..self.position + lines_for(len) {
                self.rings.records.word(line).store(0, Relaxed);
            }
        }
        Ok(())
    }

    #[inline(always)]
    fn publish(&mut self, len: u32, lines: u64) {
        let next = self.position + lines;
        self.has_old_payload |= lines > 1;
        if self.has_old_payload {
            // The reader will look at that line next. If it holds an unread record, that has an older
            // stamp, and is left alone.
            let word = self.rings.records.word(next);
            if has_stamp(word.load(Relaxed), next) {
                word.store(0, Relaxed);
            }
        }
        // Pairs with the acquire in `Reader::look`.
        self.rings
            .records
            .word(self.position)
            .store(stamp(self.position) | u64::from(len), Release);
        self.position = next;
    }

    /// Commits a one-line record that bulk bytes follow. They start a cache line.
    pub(crate) fn commit_with_bulk(&mut self, len: usize) -> Result<(), Corrupt> {
        debug_assert!(len <= SHORT);
        let (ring, end) = (self.rings.layout.bulk_len, self.bulk_position);
        let (offset, floor) = (end & (ring - 1), ring / REWIND_AFTER);
        let (mut rewinds, mut is_empty) = (false, false);
        // Asking how far the reader is takes a cache line from it, so short payloads seldom ask.
        if offset >= floor && end - self.asked_at >= floor / 2 {
            self.asked_at = end;
            let unread = end - self.bulk_read()?;
            // The start of the ring must have room for well over what is in flight.
            rewinds = offset >= unread + floor.max(2 * unread);
            is_empty = unread == 0;
        }
        self.bulk_position = end.next_multiple_of(if rewinds { ring } else { LINE as u64 });
        if is_empty {
            self.bulk_limit = self.bulk_position + ring;
        }
        self.publish(len as u32 | if rewinds { REWIND } else { 0 }, 1);
        Ok(())
    }

    /// Whether that many bytes would fit behind the next `commit_with_bulk`, unless it rewinds.
    #[inline]
    pub(crate) fn has_bulk_room(&mut self, len: usize) -> Result<bool, Corrupt> {
        let end = self.bulk_position.next_multiple_of(LINE as u64) + len as u64;
        if end > self.bulk_limit {
            self.bulk_read()?;
        }
        Ok(end <= self.bulk_limit)
    }

    /// Asks how far the reader is in the bulk ring.
    pub(crate) fn bulk_read(&mut self) -> Result<u64, Corrupt> {
        // Pairs with the release in `Reader::free_bulk`.
        let read = self.rings.memory.word(self.rings.layout.bulk_read).load(Acquire);
        if !(self.bulk_read..=self.bulk_position).contains(&read) {
            return Err(Corrupt);
        }
        self.bulk_read = read;
        self.bulk_limit = self.bulk_limit.max(read + self.rings.layout.bulk_len);
        Ok(read)
    }

    /// Copies at most `chunk` bytes in, and says whether there was room for any.
    ///
    /// # Safety
    /// The rest of `from` is readable.
    #[inline]
    pub(crate) unsafe fn write_bulk(
        &mut self,
        from: &mut Cursor,
        chunk: usize,
    ) -> Result<bool, Corrupt> {
        let wanted = from.remaining().min(chunk) as u64;
        if self.bulk_position + wanted > self.bulk_limit {
            self.bulk_read()?;
        }
        let room = self.bulk_limit.saturating_sub(self.bulk_position).min(wanted);
        if room == 0 {
            return Ok(false);
        }
        let gather = if self.bypasses_cache { Cursor::gather_past_cache } else { Cursor::gather };
        let to = self.rings.bulk_at(self.bulk_position, room);
        // SAFETY: the ring is mapped, and the caller vouches for `from`.
        let count = unsafe { gather(from, to) } as u64;
        let offset = self.bulk_position & (self.rings.layout.bulk_len - 1);
        self.bulk_used = self.bulk_used.max(offset + count);
        self.bulk_position += count;
        self.bulk_bytes += count;
        // Pairs with the acquire in `Reader::ask_bulk_written`.
        self.rings.memory.word(self.rings.layout.bulk_written).store(self.bulk_position, Release);
        Ok(true)
    }

    /// Where the next record goes, in lines.
    pub(crate) fn position(&self) -> u64 {
        self.position
    }

    pub(crate) fn bulk_position(&self) -> u64 {
        self.bulk_position
    }

    /// Has bytes that went another way count towards `bulk_lap`.
    pub(crate) fn count_as_bulk(&mut self, len: usize) {
        self.bulk_bytes += len as u64;
    }

    /// How many times as many bulk bytes have been written as the ring holds.
    pub(crate) fn bulk_lap(&self) -> u64 {
        self.bulk_bytes >> self.rings.layout.bulk_len.trailing_zeros()
    }

    /// How far into the bulk ring it has written since the last call.
    pub(crate) fn take_bulk_used(&mut self) -> u64 {
        std::mem::take(&mut self.bulk_used)
    }
}

pub(crate) struct Reader {
    rings: RingMemory,
    position: u64,
    report_at: u64,
    /// About the record that `peek` gave.
    peeked_len: usize,
    peeked_rewinds: bool,
    bulk_position: u64,
    bulk_limit: u64,
    bulk_signalled: u64,
}

impl Reader {
    pub(crate) fn new(memory: &Arc<Mapping>, layout: Layout) -> Self {
        Self {
            rings: RingMemory::new(memory, layout),
            position: 0,
            report_at: layout.lines / 4,
            peeked_len: 0,
            peeked_rewinds: false,
            bulk_position: 0,
            bulk_limit: 0,
            bulk_signalled: 0,
        }
    }

    #[inline(always)]
    pub(crate) fn peek(&mut self) -> Result<Option<Span>, Corrupt> {
        loop {
            match self.look() {
                Found::Nothing => return Ok(None),
                Found::Record(record) => {
                    (self.peeked_len, self.peeked_rewinds) = (record.len, false);
                    return Ok(Some(record));
                }
                Found::Unknown => {}
            }
            let to_end = self.rings.lines_to_end(self.position);
            let len = self.rings.records.word(self.position).load(Relaxed) as u32;
            if let short @ ..=SHORT = (len ^ REWIND) as usize {
                (self.peeked_len, self.peeked_rewinds) = (short, true);
                return Ok(Some(self.rings.body(self.position, short)));
            }
            if len != SKIP || to_end == self.rings.layout.lines {
                return Err(Corrupt);
            }
            self.position += to_end;
        }
    }

    /// Like `peek`, but does not wrap.
    #[inline(always)]
    pub(crate) fn look(&self) -> Found {
        let word = self.rings.records.word(self.position).load(Acquire);
        let len = word as u32 as usize;
        if !has_stamp(word, self.position) {
            Found::Nothing
        } else if len <= SHORT || lines_for(len) <= self.rings.lines_to_end(self.position) {
            Found::Record(self.rings.body(self.position, len))
        } else {
            Found::Unknown
        }
    }

    /// Takes the lines of the record here from the writer's cache, so that the writer's prefetch of
    /// them works on the next lap. The record must then be dropped.
    #[inline(always)]
    pub(crate) fn erase(&mut self, len: usize) {
        for line in 0..lines_for(len) {
            self.rings.records.word(self.position + line).store(0, Relaxed);
        }
    }

    /// Starts to fetch the next record, if it has come. Lines that are still to be written are left
    /// with the writer.
    #[inline(always)]
    pub(crate) fn prefetch_next(&self) {
        if let Found::Record(next) = self.look() {
            for line in 1..lines_for(next.len) {
                prefetch(self.rings.records.address(self.position + line));
            }
        }
    }

    #[inline]
    pub(crate) fn position(&self) -> u64 {
        self.position
    }

    /// Drops the record that `peek` gave, and says whether room was reported.
    #[inline(always)]
    pub(crate) fn consume(&mut self) -> bool {
        self.pass(self.peeked_len);
        self.report_if_due()
    }

    /// Drops a record of that length. A `report_if_due` must follow before the reader sleeps.
    #[inline(always)]
    pub(crate) fn pass(&mut self, len: usize) {
        self.position += lines_for(len);
    }

    /// Room is reported every quarter of the ring, which is often enough: a writer waits only when
    /// more than a quarter is unread.
    #[inline(always)]
    pub(crate) fn report_if_due(&mut self) -> bool {
        let is_due = self.position >= self.report_at;
        if is_due {
            self.report();
        }
        is_due
    }

    #[cold]
    fn report(&mut self) {
        self.report_at = self.position + self.rings.layout.lines / 4;
        self.rings.memory.word(self.rings.layout.lines_read).store(self.position, Release);
    }

    /// Bulk bytes follow the record that `peek` gave.
    pub(crate) fn start_bulk(&mut self) {
        let boundary = if self.peeked_rewinds { self.rings.layout.bulk_len } else { LINE as u64 };
        self.bulk_position = self.bulk_position.next_multiple_of(boundary);
    }

    /// Whether `step` more bulk bytes have been read since this was last true. That is often enough
    /// to wake a writer, which waits only when a whole ring is unread.
    pub(crate) fn has_freed(&mut self, step: usize) -> bool {
        let has_freed = self.bulk_position - self.bulk_signalled >= step as u64;
        if has_freed {
            self.bulk_signalled = self.bulk_position;
        }
        has_freed
    }

    /// Copies at most `chunk` bytes out, and says whether there were any.
    ///
    /// # Safety
    /// The rest of `into` is writable.
    #[inline]
    pub(crate) unsafe fn read_bulk(
        &mut self,
        into: &mut Cursor,
        chunk: usize,
    ) -> Result<bool, Corrupt> {
        if self.bulk_position >= self.bulk_limit {
            self.ask_bulk_written()?;
        }
        let ready = self.bulk_limit.saturating_sub(self.bulk_position).min(chunk as u64);
        if ready == 0 {
            return Ok(false);
        }
        // SAFETY: the ring is mapped, and the caller vouches for `into`.
        let count = unsafe { into.scatter(self.rings.bulk_at(self.bulk_position, ready)) };
        self.free_bulk(self.bulk_position + count as u64);
        Ok(true)
    }

    /// The bulk bytes behind the record that `look` gave, if `len` have come and do not wrap.
    #[inline]
    pub(crate) fn peek_bulk(&mut self, len: usize) -> Result<Option<Span>, Corrupt> {
        let start = self.bulk_position.next_multiple_of(LINE as u64);
        if start + len as u64 > self.bulk_limit {
            self.ask_bulk_written()?;
        }
        let ready = self.rings.bulk_at(start, self.bulk_limit.saturating_sub(start));
        Ok(ready.part(0, len))
    }

    /// Drops the bytes that `peek_bulk` gave.
    #[inline]
    pub(crate) fn consume_bulk(&mut self, len: usize) {
        self.free_bulk(self.bulk_position.next_multiple_of(LINE as u64) + len as u64);
    }

    pub(crate) fn report_bulk_position(&mut self) {
        self.free_bulk(self.bulk_position);
    }

    #[inline]
    fn ask_bulk_written(&mut self) -> Result<(), Corrupt> {
        let written = self.rings.memory.word(self.rings.layout.bulk_written).load(Acquire);
        if written < self.bulk_limit || written > self.bulk_position + self.rings.layout.bulk_len {
            return Err(Corrupt);
        }
        self.bulk_limit = written;
        Ok(())
    }

    #[inline]
    fn free_bulk(&mut self, position: u64) {
        self.bulk_position = position;
        self.rings.memory.word(self.rings.layout.bulk_read).store(position, Release);
    }
}
