//! Single-producer rings in shared memory: one of records, and one of bulk bytes.
//!
//! A record starts a cache line, with a word that holds its length and a stamp made from its
//! position. The reader polls that word, so a short record costs one line. Each side keeps its own
//! position in private memory, and checks whatever it reads from the other's.

use crate::os::mapping::{Mapping, prefetch_for_write};
use crate::os::span::{Cursor, Span};
use crate::os::sync::Ordering::{Acquire, Relaxed, Release};

const LINE: usize = 64;
const WORD: usize = 8;

/// In place of a length: the next record is at the start of the ring.
const SKIP: u32 = u32::MAX;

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

impl Layout {
    #[inline]
    fn line(&self, position: u64) -> usize {
        self.records + (position & (self.lines - 1)) as usize * LINE
    }

    #[inline]
    fn lines_to_end(&self, position: u64) -> u64 {
        self.lines - (position & (self.lines - 1))
    }

    /// The bytes of a record that ends within the ring.
    #[inline]
    fn body(&self, memory: &Mapping, position: u64, len: usize) -> Span {
        Span::new(memory.span().address + self.line(position) + WORD, len)
    }

    /// The bulk ring from `position` to its end, but no more than `limit` bytes.
    #[inline]
    fn bulk_at(&self, memory: &Mapping, position: u64, limit: u64) -> Span {
        let offset = position & (self.bulk_len - 1);
        memory
            .span()
            .skip(self.bulk + offset as usize)
            .take(limit.min(self.bulk_len - offset) as usize)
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
    ((WORD + len - 1) / LINE + 1) as u64
}

pub(crate) struct Writer {
    layout: Layout,
    position: u64,
    /// The reader's last known position, plus the size of the ring.
    limit: u64,
    /// Some line may begin with old payload, which could pass for a stamp.
    has_old_payload: bool,
    bulk_position: u64,
    bulk_limit: u64,
    pub(crate) bypasses_cache: bool,
}

impl Writer {
    pub(crate) fn new(layout: Layout) -> Self {
        Self {
            layout,
            position: 0,
            limit: layout.lines,
            has_old_payload: false,
            bulk_position: 0,
            bulk_limit: layout.bulk_len,
            bypasses_cache: false,
        }
    }

    /// `len` fits in three eighths of the ring.
    #[inline(always)]
    pub(crate) fn reserve(
        &mut self,
        memory: &Mapping,
        len: usize,
    ) -> Result<Option<Span>, Corrupt> {
        let lines = lines_for(len);
        let is_clear =
            self.position + lines <= self.limit && lines <= self.layout.lines_to_end(self.position);
        let has_room = is_clear || self.make_room(memory, lines)?;
        Ok(has_room.then(|| self.layout.body(memory, self.position, len)))
    }

    #[inline(never)]
    fn make_room(&mut self, memory: &Mapping, lines: u64) -> Result<bool, Corrupt> {
        let to_end = self.layout.lines_to_end(self.position);
        let skipped = if lines > to_end { to_end } else { 0 };
        let end = self.position + skipped + lines;
        if end > self.limit {
            // Pairs with the release in `Reader::consume`: the reader is done with those lines.
            let read = memory.word(self.layout.lines_read).load(Acquire);
            if read > self.position || read + self.layout.lines < self.limit {
                return Err(Corrupt);
            }
            self.limit = read + self.layout.lines;
            if end > self.limit {
                return Ok(false);
            }
        }
        if skipped != 0 {
            self.publish(memory, SKIP, skipped);
        }
        Ok(true)
    }

    #[inline(always)]
    pub(crate) fn commit(&mut self, memory: &Mapping, len: usize) {
        match lines_for(len) {
            1 => {
                self.publish(memory, len as u32, 1);
                self.prefetch(memory, 8);
            }
            lines => self.publish_long(memory, len as u32, lines),
        }
    }

    #[inline(never)]
    fn publish_long(&mut self, memory: &Mapping, len: u32, lines: u64) {
        self.publish(memory, len, lines);
        (1..lines).for_each(|ahead| self.prefetch(memory, ahead));
    }

    /// Hides the wait for a line that the reader last held, if more records like this one follow.
    #[inline(always)]
    fn prefetch(&self, memory: &Mapping, ahead: u64) {
        if self.position + ahead < self.limit {
            prefetch_for_write(memory.span().address + self.layout.line(self.position + ahead));
        }
    }

    #[inline(always)]
    fn publish(&mut self, memory: &Mapping, len: u32, lines: u64) {
        let next = self.position + lines;
        self.has_old_payload |= lines > 1;
        if self.has_old_payload {
            // The reader will look there next. An unread record there has an older stamp.
            let word = memory.word(self.layout.line(next));
            if has_stamp(word.load(Relaxed), next) {
                word.store(0, Relaxed);
            }
        }
        // Pairs with the acquire in `Reader::peek`.
        memory
            .word(self.layout.line(self.position))
            .store(stamp(self.position) | u64::from(len), Release);
        self.position = next;
    }

    /// Each message's bulk bytes start a cache line.
    pub(crate) fn start_bulk(&mut self) {
        self.bulk_position = self.bulk_position.next_multiple_of(LINE as u64);
    }

    /// Copies at most `chunk` bytes in, and says whether there was room for any.
    ///
    /// # Safety
    /// The rest of `from` is readable.
    #[inline]
    pub(crate) unsafe fn write_bulk(
        &mut self,
        memory: &Mapping,
        from: &mut Cursor,
        chunk: usize,
    ) -> Result<bool, Corrupt> {
        let wanted = from.remaining().min(chunk) as u64;
        if self.bulk_position + wanted > self.bulk_limit {
            // Pairs with the release in `Reader::read_bulk`.
            let read = memory.word(self.layout.bulk_read).load(Acquire);
            if read > self.bulk_position || read + self.layout.bulk_len < self.bulk_limit {
                return Err(Corrupt);
            }
            self.bulk_limit = read + self.layout.bulk_len;
        }
        let room = self.bulk_limit.saturating_sub(self.bulk_position).min(wanted);
        if room == 0 {
            return Ok(false);
        }
        let gather = if self.bypasses_cache { Cursor::gather_past_cache } else { Cursor::gather };
        let to = self.layout.bulk_at(memory, self.bulk_position, room);
        // SAFETY: the ring is mapped, and the caller vouches for `from`.
        self.bulk_position += unsafe { gather(from, to) } as u64;
        // Pairs with the acquire in `Reader::read_bulk`.
        memory.word(self.layout.bulk_written).store(self.bulk_position, Release);
        Ok(true)
    }

    pub(crate) fn bulk_position(&self) -> u64 {
        self.bulk_position
    }

    /// How many times the bulk ring has been filled.
    pub(crate) fn bulk_lap(&self) -> u64 {
        self.bulk_position >> self.layout.bulk_len.trailing_zeros()
    }

    /// Whether the reader has taken every bulk byte.
    pub(crate) fn is_bulk_empty(&self, memory: &Mapping) -> bool {
        memory.word(self.layout.bulk_read).load(Acquire) == self.bulk_position
    }
}

pub(crate) struct Reader {
    layout: Layout,
    position: u64,
    reported: u64,
    /// The size of the record that `peek` gave.
    peeked_lines: u64,
    bulk_position: u64,
    bulk_limit: u64,
}

impl Reader {
    pub(crate) fn new(layout: Layout) -> Self {
        Self { layout, position: 0, reported: 0, peeked_lines: 0, bulk_position: 0, bulk_limit: 0 }
    }

    #[inline(always)]
    pub(crate) fn peek(&mut self, memory: &Mapping) -> Result<Option<Span>, Corrupt> {
        loop {
            let at = self.layout.line(self.position);
            let word = memory.word(at).load(Acquire);
            if !has_stamp(word, self.position) {
                return Ok(None);
            }
            let (len, to_end) = (word as u32, self.layout.lines_to_end(self.position));
            if len == SKIP && to_end != self.layout.lines {
                self.position += to_end;
                continue;
            }
            self.peeked_lines = lines_for(len as usize);
            if self.peeked_lines > to_end {
                return Err(Corrupt);
            }
            return Ok(Some(self.layout.body(memory, self.position, len as usize)));
        }
    }

    /// Says whether room was reported. That happens every quarter of the ring, which is often
    /// enough: a writer waits only when more than a quarter is unread.
    #[inline(always)]
    pub(crate) fn consume(&mut self, memory: &Mapping) -> bool {
        self.position += self.peeked_lines;
        let due = self.position - self.reported >= self.layout.lines / 4;
        if due {
            self.reported = self.position;
            memory.word(self.layout.lines_read).store(self.position, Release);
        }
        due
    }

    pub(crate) fn start_bulk(&mut self) {
        self.bulk_position = self.bulk_position.next_multiple_of(LINE as u64);
    }

    /// Copies at most `chunk` bytes out, and says whether there were any.
    ///
    /// # Safety
    /// The rest of `into` is writable.
    #[inline]
    pub(crate) unsafe fn read_bulk(
        &mut self,
        memory: &Mapping,
        into: &mut Cursor,
        chunk: usize,
    ) -> Result<bool, Corrupt> {
        if self.bulk_position >= self.bulk_limit {
            let written = memory.word(self.layout.bulk_written).load(Acquire);
            if written < self.bulk_limit || written > self.bulk_position + self.layout.bulk_len {
                return Err(Corrupt);
            }
            self.bulk_limit = written;
        }
        let ready = self.bulk_limit.saturating_sub(self.bulk_position).min(chunk as u64);
        if ready == 0 {
            return Ok(false);
        }
        // SAFETY: the ring is mapped, and the caller vouches for `into`.
        self.bulk_position +=
            unsafe { into.scatter(self.layout.bulk_at(memory, self.bulk_position, ready)) } as u64;
        memory.word(self.layout.bulk_read).store(self.bulk_position, Release);
        Ok(true)
    }
}
