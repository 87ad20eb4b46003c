//! Shared memory: rings in a sealed memory file, and a Unix socket that wakes the peer and whose
//! hang-up shows that the peer has died.

mod active_copy;
mod backoff;
mod channel;
mod direct;
mod doorbell;
mod grant_table;
mod grants;
mod inline;
mod kernel_copy;
mod layout;
mod non_temporal;
pub(crate) mod pull;
pub(crate) mod pull_slot;
mod remote;
mod residency;
pub(crate) mod ring;
pub(super) mod setup;
mod tally;

use std::io;
use std::sync::Arc;
use std::time::Instant;

pub(crate) use self::active_copy::{await_active_copies, await_peer};
use self::backoff::PollBackoff;
use self::channel::Channel;
use self::doorbell::{CALLER, Doorbell, INPUT, ONE_SIDED, ROOM};
use self::grants::{FILE_NOTICE, Grants};
pub(crate) use self::layout::Side;
use self::non_temporal::NonTemporalPolicy;
use self::pull::{PullSource, Puller};
use self::remote::RemoteAccess;
use self::residency::Residency;
use self::ring::{Corrupt, Reader, Writer};
use super::direct::DirectAccess;
use super::pipe::{
    CallerWakeup, Failure, Interest, Pipe, RecordFlags, Sleeper, WaitSource, WaitWord,
};
use crate::heuristic::Heuristic;
use crate::os::fork::Fd;
use crate::os::futex;
use crate::os::mapping::{Lines, Mapping, memory_file};
use crate::os::park::{Deadline, earliest};
use crate::os::pipe_socket::PipeSocket;
use crate::os::poller::{QUIET, READABLE, Watched};
use crate::os::socket::{Socket, would_block};
use crate::os::span::{Cursor, Span};
use crate::via::region::MemHandle;

/// Longer payloads go as bulk bytes, since the record ring would hold too few of them for a stream.
const RECORD_LIMIT: usize = 1080;

/// How much one side copies before the other can start on it.
const CHUNK: usize = 64 << 10;

/// A payload that answers the peer is written in about this many parts, so that the peer's copy overlaps
/// ours. In a stream, the copies of successive payloads overlap anyway.
const PARTS: usize = 4;
const SHORTEST_PART: usize = 8 << 10;

/// A call copies no more than this, so that it returns to other work.
const CHUNKS_PER_CALL: usize = 16;

/// The memory of a connection that is not yet agreed.
pub(crate) struct Rings(Arc<Mapping>);

impl Rings {
    /// Makes the memory, and the file to pass to the peer.
    pub(crate) fn create() -> io::Result<(Self, Fd)> {
        let file = memory_file(c"vipl-rings", layout::FILE_LEN)?;
        let rings = Self::open(&file)?;
        // Both sides start armed, so that nothing is missed before they first look.
        for side in [Side::Acceptor, Side::Requester] {
            rings.doorbell(side).arm(INPUT);
        }
        Ok((rings, file))
    }

    pub(crate) fn open(file: &Fd) -> io::Result<Self> {
        Mapping::not_inherited(file, layout::FILE_LEN).map(Arc::new).map(Self)
    }

    fn doorbell(&self, side: Side) -> Doorbell {
        Doorbell::new(&self.0, side.doorbell(), side.peer().doorbell())
    }
}

pub(crate) struct ShmPipe {
    channel: Channel,
    pub(super) watched: PipeSocket,
    writer: Writer,
    non_temporal: NonTemporalPolicy,
    reader: Reader,
    backoff: PollBackoff,
    /// The reader's position when long records last filled the ring, and at the last `is_answer`.
    filled_at: Option<u64>,
    wrote_long_at: u64,
    doorbell: Doorbell,
    landed: Lines,
    /// The line of our mark, which also holds our counts of direct copies.
    tally: Lines,
    /// The reasons to wake the peer that have come up since the last flush.
    pending: u8,
    /// `CALLER` while the wait word is lent.
    caller: u8,
    hung_up: bool,
    failure: Option<Failure>,
    grants: Grants,
    remote: RemoteAccess,
    pull_source: PullSource,
    puller: Puller,
    residency: Residency,
}

impl ShmPipe {
    pub(crate) fn new(rings: Rings, watched: Watched<Arc<Socket>>, side: Side) -> Self {
        let channel = Channel::new(rings.0.clone(), Arc::clone(&watched), side);
        Self {
            writer: Writer::new(&rings.0, side.rings()),
            non_temporal: NonTemporalPolicy::default(),
            reader: Reader::new(&rings.0, side.peer().rings()),
            backoff: PollBackoff::new(),
            filled_at: None,
            wrote_long_at: 0,
            doorbell: rings.doorbell(side),
            landed: Lines::new(&rings.0, side.landed(), 1),
            tally: Lines::new(&rings.0, side.mark(), 1),
            pending: 0,
            caller: 0,
            hung_up: false,
            failure: None,
            grants: Grants::new(&channel),
            remote: RemoteAccess::new(&channel),
            pull_source: PullSource::new(channel.pull_slot_of(side)),
            puller: Puller::new(channel.pull_slot_of(side.peer())),
            residency: Residency::new(),
            channel,
            watched: PipeSocket::new(watched, READABLE),
        }
    }

    /// For a long record or a bulk write: whether the peer has sent anything since the last one.
    #[inline]
    fn is_answer(&mut self) -> bool {
        let read = self.reader.position();
        std::mem::replace(&mut self.wrote_long_at, read) != read
    }

    #[inline(always)]
    fn report_room(&mut self) {
        if self.reader.report_if_due() {
            self.signal(ROOM);
        }
    }

    #[inline]
    fn report_bulk_room(&mut self) {
        if self.reader.has_freed(CHUNK) {
            self.signal(ROOM);
        }
    }

    /// # Safety
    /// The rest of `into` is writable, and not empty.
    unsafe fn pull(&mut self, region: MemHandle, into: &mut Cursor) {
        // SAFETY: the file stays mapped until the next event, and the caller vouches for `into`.
        unsafe { self.puller.pull(self.remote.file(region), into, CHUNK) };
        if self.puller.region().is_none() {
            // The record has moved the bulk ring's position, which the writer must hear of.
            self.reader.report_bulk_position();
            self.signal(ROOM);
        }
    }

    #[inline(always)]
    fn signal(&self, reasons: u8) {
        if let Some(bits) = self.doorbell.must_ring(reasons) {
            self.wake_peer(bits);
        }
    }

    #[cold]
    fn wake_peer(&self, bits: u8) {
        if bits & CALLER != 0 {
            futex::wake_shared(self.doorbell.theirs());
        } else {
            // If the socket is full, the peer has been woken already.
            let _ = self.channel.socket.send(&[0]);
        }
    }

    #[inline]
    fn checked<T: Default>(&mut self, result: Result<T, Corrupt>) -> T {
        result.unwrap_or_else(|Corrupt| {
            self.failure = Some(Failure::Malformed);
            T::default()
        })
    }

    /// There is no input. If the peer had hung up before we looked, there never will be.
    #[inline]
    fn found_nothing(&mut self) {
        if self.hung_up {
            self.failure.get_or_insert(Failure::HungUp);
        }
    }
}

impl Pipe for ShmPipe {
    fn record_limit(&self) -> usize {
        RECORD_LIMIT
    }

    fn is_cheap_to_poll(&self) -> bool {
        true
    }

    #[inline(always)]
    fn reserve(&mut self, len: usize) -> Option<Span> {
        if self.hung_up {
            return None;
        }
        let room = self.writer.reserve(len);
        self.checked(room)
    }

    #[inline(always)]
    fn commit(&mut self, len: usize, flags: RecordFlags) {
        if flags.contains(RecordFlags::BULK) {
            let committed = self.writer.commit_with_bulk(len);
            self.checked(committed);
        } else {
            self.writer.commit(len);
            if Heuristic::WriterPrefetch.is_on() {
                self.writer.prefetch_ahead(len);
            }
        }
        if !flags.contains(RecordFlags::REPORT) {
            self.backoff.on_send();
        }
        self.pending |=
            if flags.contains(RecordFlags::ONE_SIDED) { INPUT | ONE_SIDED } else { INPUT };
    }

    unsafe fn write_bulk(&mut self, from: &mut Cursor) {
        if self.pull_source.is_pending() {
            let polled = self.pull_source.poll(from);
            self.checked(polled);
            if self.pull_source.is_pending() || from.remaining() == 0 {
                return;
            }
        }
        let is_long = from.remaining() >= CHUNK / 4;
        let mut part = CHUNK;
        if self.is_answer() && Heuristic::AnswerParts.is_on() {
            part = (from.remaining() / PARTS).next_multiple_of(SHORTEST_PART);
        }
        for _ in 0..CHUNKS_PER_CALL {
            let bypasses_cache =
                self.non_temporal.is_non_temporal(self.writer.bulk_lap(), Instant::now);
            self.writer.bypasses_cache =
                bypasses_cache && is_long && Heuristic::NonTemporal.is_on();
            // SAFETY: as the caller promises.
            let wrote = unsafe { self.writer.write_bulk(from, part.clamp(SHORTEST_PART, CHUNK)) };
            if !self.checked(wrote) {
                return;
            }
            self.pending |= INPUT;
            if from.remaining() == 0 {
                return;
            }
            // Wake a sleeping peer now, so that it copies out while we copy in. If this look misses that
            // it sleeps, the caller's flush still wakes it.
            if self.doorbell.is_armed(self.pending) {
                self.flush();
            }
        }
    }

    #[inline(always)]
    fn flush(&mut self) {
        if self.pending != 0 {
            self.signal(self.pending);
            self.pending = 0;
        }
    }

    #[inline(always)]
    fn peek(&mut self) -> Option<Span> {
        self.report_room();
        let record = self.reader.peek();
        let record = self.checked(record);
        if record.is_none() {
            self.found_nothing();
        }
        record
    }

    #[inline(always)]
    fn consume(&mut self, bulk_follows: bool) {
        if bulk_follows {
            self.puller.start(self.reader.position());
            self.reader.start_bulk();
        }
        if self.reader.consume() {
            self.signal(ROOM);
        }
    }

    unsafe fn read_bulk(&mut self, into: &mut Cursor) {
        for _ in 0..CHUNKS_PER_CALL {
            if into.remaining() == 0 {
                return;
            }
            if let Some(region) = self.puller.region() {
                // SAFETY: as the caller promises.
                unsafe { self.pull(region, into) };
                continue;
            }
            // SAFETY: likewise.
            let read = unsafe { self.reader.read_bulk(into, CHUNK) };
            if !self.checked(read) {
                return self.found_nothing();
            }
            self.report_bulk_room();
        }
    }

    fn failure(&self) -> Option<Failure> {
        self.failure
    }

    fn arm(&mut self, wants: Interest) -> bool {
        let reasons = if wants.contains(Interest::ROOM) { INPUT | ROOM } else { INPUT };
        self.doorbell.arm(reasons | self.caller);
        true
    }

    fn on_event(&mut self) {
        let mut message = [0; FILE_NOTICE];
        match self.channel.socket.receive_with(&mut message) {
            Ok((FILE_NOTICE, file)) => self.remote.on_notice(message, file),
            Ok((1.., _)) => {}
            Err(error) if would_block(&error) => {}
            end => {
                if let Err(error) = end
                    && let Some(Failure::FdClosed) = Failure::of_this_side(&error)
                {
                    self.failure.get_or_insert(Failure::FdClosed);
                }
                self.hung_up = true;
                self.watched.watch(QUIET);
            }
        }
    }

    fn handle_timeout(&mut self, now: Instant) -> Deadline {
        if self.residency.deadline().is_none_or(|deadline| now >= deadline) {
            let (used, written) = (self.writer.take_bulk_used(), self.writer.bulk_position());
            let read = self.writer.bulk_read();
            let read = self.checked(read);
            if let Some(unused) = self.residency.advance(now, used, written, read) {
                let start = self.channel.side.rings().bulk + unused.start as usize;
                self.channel.memory.release(start, (unused.end - unused.start) as usize);
            }
        }
        earliest(self.residency.deadline(), self.pull_source.deadline(now))
    }

    fn linger(&mut self) -> usize {
        // The peer can read the ring after we have gone, so nothing in it can be lost. A hang-up only
        // ends the caller's wait for room.
        self.hung_up |= self.channel.socket.has_hung_up();
        self.found_nothing();
        0
    }
}

impl ShmPipe {
    /// Asks for events only for one-sided records.
    pub(super) fn disarm(&mut self) {
        self.doorbell.arm(ONE_SIDED);
    }
}

impl CallerWakeup for ShmPipe {
    fn lend(&mut self, sleeper: Sleeper<'_>) -> Option<WaitSource> {
        if self.caller != 0 || sleeper.has_several_pipes || !futex::can_sleep_on_shared_word() {
            return None;
        }
        let value = self.doorbell.add_caller()?;
        self.caller = CALLER;
        let Channel { memory, side, .. } = &self.channel;
        Some(WaitSource::Word(WaitWord { memory: memory.clone(), offset: side.doorbell(), value }))
    }

    fn take_back(&mut self, source: &WaitSource) {
        if matches!(source, WaitSource::Word(word) if Arc::ptr_eq(&word.memory, &self.channel.memory))
        {
            self.caller = 0;
        }
    }
}

impl Drop for ShmPipe {
    fn drop(&mut self) {
        self.revoke(None);
        self.channel.socket.end_output();
    }
}
