//! A stream of bytes over rails that may lose, double and reorder its segments. The sender keeps
//! each byte until the peer has read it, as a device that is deleted loses what it has acknowledged.

use std::collections::VecDeque;
use std::io;
use std::ops::Range;

use crate::os::heap;

/// How many bytes may be unread. It is part of the protocol, and covers 5 µs at 400 Gb/s.
pub(super) const WINDOW: usize = 256 << 10;

/// The most bytes that are lent in one piece.
pub(crate) const LONGEST: usize = 1 << 10;

/// Each gap is a segment that some rail still holds, and they hold far fewer.
const MAX_GAPS: usize = 1024;

/// The peer has broken the protocol.
#[derive(Debug)]
pub(super) struct Malformed;

/// Behind its end is room for a piece that wraps. Its pages are touched as they are first used.
#[derive(Default)]
struct Ring(Vec<u8>);

impl Ring {
    fn new() -> io::Result<Self> {
        heap::with_capacity(WINDOW + LONGEST).map(Self)
    }

    fn piece(&mut self, position: u64, len: usize) -> &mut [u8] {
        let start = position as usize % WINDOW;
        if self.0.len() < start + len {
            self.0.resize(start + len, 0);
        }
        &mut self.0[start..start + len]
    }

    /// As much of that range as lies before the end.
    fn run(&mut self, position: u64, len: usize) -> &mut [u8] {
        self.piece(position, len.min(WINDOW - position as usize % WINDOW))
    }

    /// How many bytes of that range lie behind the end.
    fn overhang(position: u64, len: usize) -> usize {
        (position as usize % WINDOW + len).saturating_sub(WINDOW)
    }
}

#[derive(Default)]
pub(crate) struct Outbound {
    ring: Ring,
    /// In rising order: read by the peer, the next to send, the highest ever sent, and the end.
    released: u64,
    next: u64,
    highest: u64,
    written: u64,
    /// Positions at which a segment is to start on that rail, also when it is sent again.
    routes: VecDeque<(u64, usize)>,
}

impl Outbound {
    pub(super) fn new() -> io::Result<Self> {
        Ok(Self { ring: Ring::new()?, ..Self::default() })
    }

    pub(crate) fn written(&self) -> u64 {
        self.written
    }

    fn room(&self) -> usize {
        WINDOW - (self.written - self.released) as usize
    }

    /// Room for exactly `len` bytes, which is at most `LONGEST`.
    pub(crate) fn reserve(&mut self, len: usize) -> Option<&mut [u8]> {
        if len <= self.room() { Some(self.ring.piece(self.written, len)) } else { None }
    }

    /// Room for up to `wanted` bytes.
    pub(crate) fn reserve_some(&mut self, wanted: usize) -> &mut [u8] {
        self.ring.run(self.written, wanted.min(self.room()))
    }

    pub(crate) fn commit(&mut self, len: usize) {
        if let overhang @ 1.. = Ring::overhang(self.written, len) {
            self.ring.0.copy_within(WINDOW..WINDOW + overhang, 0);
        }
        self.written += len as u64;
    }

    /// The next byte to be written goes on that rail, if it works.
    pub(crate) fn route_next(&mut self, rail: usize) {
        self.routes.push_back((self.written, rail));
    }

    /// Where the next segment starts. What lies before has been sent since the last `rewind`.
    pub(super) fn next(&self) -> u64 {
        self.next
    }

    /// The most that the next segment can hold, and the rail that it is meant for.
    pub(super) fn unsent(&self) -> (usize, Option<usize>) {
        let ahead = self.routes.partition_point(|&(at, _)| at < self.next);
        let rail =
            self.routes.get(ahead).filter(|&&(at, _)| at == self.next).map(|&(_, rail)| rail);
        let end =
            self.routes.get(ahead + usize::from(rail.is_some())).map_or(self.written, |it| it.0);
        ((end - self.next) as usize, rail)
    }

    /// Fills `segment` with the next bytes.
    pub(super) fn take(&mut self, segment: &mut [u8]) {
        let first = self.ring.run(self.next, segment.len());
        let (head, tail) = segment.split_at_mut(first.len());
        head.copy_from_slice(first);
        tail.copy_from_slice(self.ring.piece(0, tail.len()));
        self.next += segment.len() as u64;
        self.highest = self.highest.max(self.next);
    }

    /// Has all that the peer may lack sent again.
    pub(super) fn rewind(&mut self) {
        self.next = self.released;
    }

    pub(super) fn on_read(&mut self, position: u64) -> Result<(), Malformed> {
        if position > self.highest {
            return Err(Malformed);
        }
        self.released = self.released.max(position);
        self.next = self.next.max(position);
        while self.routes.front().is_some_and(|&(at, _)| at < position) {
            self.routes.pop_front();
        }
        Ok(())
    }
}

#[derive(Default)]
pub(crate) struct Inbound {
    ring: Ring,
    /// In rising order: told to the peer, read, and arrived without a gap.
    reported: u64,
    read: u64,
    arrived: u64,
    /// What has arrived behind gaps, by its start.
    early: Vec<Range<u64>>,
    /// The last report may have been lost.
    must_report: bool,
}

impl Inbound {
    pub(super) fn new() -> io::Result<Self> {
        Ok(Self { ring: Ring::new()?, early: heap::with_capacity(MAX_GAPS)?, ..Self::default() })
    }

    pub(crate) fn available(&self) -> usize {
        (self.arrived - self.read) as usize
    }

    /// Exactly the next `len` bytes, which is at most `LONGEST`.
    pub(crate) fn peek(&mut self, len: usize) -> Option<&[u8]> {
        if len > self.available() {
            return None;
        }
        if let overhang @ 1.. = Ring::overhang(self.read, len) {
            self.ring.piece(self.read, len);
            self.ring.0.copy_within(..overhang, WINDOW);
        }
        Some(self.ring.piece(self.read, len))
    }

    /// Some of the next bytes, if any have arrived.
    pub(crate) fn peek_some(&mut self) -> &[u8] {
        self.ring.run(self.read, self.available())
    }

    pub(crate) fn consume(&mut self, len: usize) {
        self.read += len as u64;
    }

    pub(super) fn insert(&mut self, offset: u64, bytes: &[u8]) -> Result<(), Malformed> {
        let end = offset.checked_add(bytes.len() as u64).ok_or(Malformed)?;
        if end > self.read + WINDOW as u64 {
            return Err(Malformed);
        }
        let start = offset.max(self.arrived);
        if start >= end {
            return Ok(());
        }
        let bytes = &bytes[(start - offset) as usize..];
        let first = self.ring.run(start, bytes.len());
        let (head, tail) = bytes.split_at(first.len());
        first.copy_from_slice(head);
        self.ring.piece(0, tail.len()).copy_from_slice(tail);
        // It swallows the ranges that it touches.
        let from = self.early.partition_point(|range| range.end < start);
        let to = self.early.partition_point(|range| range.start <= end);
        let merge =
            |all: Range<u64>, one: Range<u64>| all.start.min(one.start)..all.end.max(one.end);
        let merged = self.early.drain(from..to).fold(start..end, merge);
        if merged.start == self.arrived {
            self.arrived = merged.end;
        } else if self.early.len() == MAX_GAPS {
            return Err(Malformed);
        } else {
            self.early.insert(from, merged);
        }
        Ok(())
    }

    pub(super) fn owes_report(&self) -> bool {
        self.must_report || (self.read - self.reported) as usize >= WINDOW / 4
    }

    pub(super) fn report_again(&mut self) {
        self.must_report = true;
    }

    /// For the header of a message that is being sent.
    pub(super) fn report(&mut self) -> u64 {
        (self.reported, self.must_report) = (self.read, false);
        self.read
    }
}
