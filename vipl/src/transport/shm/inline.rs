//! The pipe's part in the inline path.

use std::time::Instant;

use super::ring::{REWIND_AFTER, SHORT};
use super::{RECORD_LIMIT, ShmPipe, layout};
use crate::heuristic::Heuristic;
use crate::os::mapping::LINE;
use crate::os::span::Span;
use crate::transport::pipe::{Flush, InlinePipe, Pipe, RecordFlags};
use crate::transport::record::Found;
use crate::via::path::Path;

/// The longest record of two lines.
const TWO_LINES: usize = SHORT + LINE;

/// Up to this length, a record is quicker than bulk bytes for as long as the record ring has room.
const LONGEST_RECORD: usize = 4216;

/// In a stream of shorter records, looking ahead costs more than it saves.
const WORTH_PREFETCHING: usize = 256;

/// The most bulk bytes on the inline path. Beyond that, the copy dwarfs the general path's cost.
const LONGEST_INLINE: usize = 32 << 10;

// A rewind of the bulk ring always leaves room for that many.
const _: () = assert!(LONGEST_INLINE <= layout::BULK_LEN / REWIND_AFTER as usize);

#[inline(always)]
fn is_inline_bulk(len: usize) -> bool {
    len <= LONGEST_INLINE && Heuristic::InlineBulk.is_on()
}

impl ShmPipe {
    /// Room for a record beyond `RECORD_LIMIT`. Once such records have filled the ring, our output is a
    /// stream, which takes the bulk ring until the peer answers.
    fn reserve_long(&mut self, len: usize) -> Option<Span> {
        let read = Some(self.reader.position());
        if self.filled_at == read || !Heuristic::LongRecords.is_on() {
            return None;
        }
        let room = self.reserve(len);
        if room.is_none() {
            self.filled_at = read;
        }
        room
    }

    #[inline(never)]
    fn prepare(&mut self, len: usize) {
        let prepared = self.writer.prepare(len);
        self.checked(prepared);
    }
}

impl InlinePipe for ShmPipe {
    #[inline(always)]
    fn reserve_inline(&mut self, len: usize, path: Path) -> Option<Span> {
        match path {
            _ if len > LONGEST_RECORD || self.hung_up => None,
            _ if len > RECORD_LIMIT => self.reserve_long(len),
            Path::Inline => self.writer.reserve_here(len),
            Path::General => self.reserve(len),
        }
    }

    #[inline(always)]
    fn commit_inline(&mut self, len: usize) {
        self.commit(len, RecordFlags::empty());
    }

    fn has_bulk_room(&mut self, len: usize) -> bool {
        // Only the general path starts the timer that gives the pages back.
        let is_timed = self.residency.deadline().is_some();
        if !is_timed || !is_inline_bulk(len) || self.failure.is_some() {
            return false;
        }
        let has_room = self.writer.has_bulk_room(len);
        self.checked(has_room)
    }

    fn has_room_for(&mut self, len: usize) -> bool {
        let has_room = self.writer.has_room_for(len, RECORD_LIMIT, LONGEST_RECORD);
        // The next write finds the failure.
        self.checked(has_room) || self.failure.is_some()
    }

    #[inline(always)]
    fn flush_inline(&mut self, len: usize, flush: Flush) {
        // `is_armed` costs no fence, and so can miss a peer that is just falling asleep. The flush that
        // the caller has promised covers that.
        if flush == Flush::Now || self.doorbell.is_armed(self.pending) {
            self.flush();
        }
        // The caller will probably wait for the peer now, which leaves time to prepare the next record.
        if len > TWO_LINES && self.is_answer() && Heuristic::Preparing.is_on() {
            self.prepare(len);
        }
    }

    #[inline(always)]
    fn peek_inline(&mut self, path: Path) -> Found {
        if self.backoff.has_begun() {
            if path == Path::Inline {
                return Found::Unknown;
            } else if !self.backoff.is_over(Instant::now()) {
                return Found::Nothing;
            }
        }
        self.report_room();
        match self.reader.look() {
            Found::Nothing if self.hung_up => Found::Unknown,
            Found::Nothing if self.backoff.is_stream() && Heuristic::LookingAway.is_on() => {
                if path == Path::Inline {
                    return Found::Unknown;
                }
                self.backoff.on_empty(Instant::now());
                Found::Nothing
            }
            found => found,
        }
    }

    #[inline]
    fn peek_bulk(&mut self, len: usize) -> Option<Span> {
        if !is_inline_bulk(len) {
            return None;
        }
        // A corrupt ring is left for `read_bulk` to find.
        self.reader.peek_bulk(len).ok()?
    }

    /// The record's room is reported at the next peek, since a store to a line that the peer holds
    /// would delay an answer.
    #[inline(always)]
    fn consume_inline(&mut self, record: Span, bulk: Option<Span>) {
        self.backoff.on_record(record.len + bulk.map_or(0, |bulk| bulk.len));
        let is_stream = self.backoff.is_stream();
        if is_stream && Heuristic::WriterPrefetch.is_on() {
            self.reader.erase(record.len);
        }
        self.reader.pass(record.len);
        if let Some(bulk) = bulk {
            self.reader.consume_bulk(bulk.len);
            self.report_bulk_room();
        } else if is_stream && record.len > WORTH_PREFETCHING && Heuristic::NextRecord.is_on() {
            self.reader.prefetch_next();
        }
    }
}
