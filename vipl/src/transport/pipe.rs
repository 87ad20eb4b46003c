//! The seam between a link and a transport. Every transport is a [`Pipe`], and each further trait is
//! a capability that only some have. No method blocks, and none has a default.

use std::io;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::Instant;

use super::record::Found;
use crate::os::futex::Parker;
use crate::os::mapping::Mapping;
use crate::os::park::Deadline;
use crate::os::socket::Socket;
use crate::os::span::{Cursor, Span};
use crate::via::path::Path;

/// Why a pipe will bring nothing more.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Failure {
    HungUp,
    Silent,
    /// Silent while large packets were on their way.
    Unacknowledged,
    /// The peer is heard, and our packets do not reach it.
    Undelivered,
    Malformed,
    /// Encrypted bytes were changed on their way.
    Tampered,
    Device,
    /// This side has no memory.
    OutOfMemory,
    /// The kernel could not read or write a buffer of this side's.
    BadBuffer,
    /// The program has closed the pipe's fd.
    FdClosed,
}

impl Failure {
    /// The failure that a socket's error stands for, if its cause is on this side.
    pub(crate) fn of_this_side(error: &io::Error) -> Option<Self> {
        match error.raw_os_error()? {
            libc::ENOMEM | libc::ENOBUFS => Some(Self::OutOfMemory),
            libc::EFAULT => Some(Self::BadBuffer),
            libc::EBADF | libc::ENOTSOCK => Some(Self::FdClosed),
            _ => None,
        }
    }
}

/// One of the paths under a connection, as `vipl stat` shows it.
#[derive(Clone, Debug, serde::Serialize, serde::Deserialize)]
pub struct RailReport {
    /// The local RDMA port, or the two addresses of a TCP subflow.
    pub path: String,
    /// `up`, `stalled` or `down`.
    pub state: String,
    /// What this end has moved each way.
    pub bytes_sent: u64,
    /// See `bytes_sent`.
    pub bytes_received: u64,
}

bitflags::bitflags! {
    /// What a pipe must know of a record, besides its bytes.
    #[derive(Clone, Copy, Default)]
    pub(crate) struct RecordFlags: u8 {
        /// Bulk bytes follow it.
        const BULK = 1;
        /// The peer's program may be waiting for it without calling the library.
        const ONE_SIDED = 2;
        /// It only reports on input, so the peer's program is not waiting for it.
        const REPORT = 4;
    }

    /// What an armed pipe reports, besides input.
    #[derive(Clone, Copy)]
    pub(crate) struct Interest: u8 {
        const ROOM = 1;
        /// [`Batched::departed`] has caught up.
        const DEPARTURE = 2;
    }
}

/// An ordered, lossless stream of short records, each of which bulk bytes may follow.
pub(crate) trait Pipe: Send {
    /// The longest record.
    fn record_limit(&self) -> usize;

    /// Whether a poll that finds nothing costs only a few loads, and so far less than arming.
    fn is_cheap_to_poll(&self) -> bool;

    /// Room for the next record, writable until the next call.
    fn reserve(&mut self, len: usize) -> Option<Span>;

    fn commit(&mut self, len: usize, flags: RecordFlags);

    /// Takes as many of the bulk bytes of the last record as there is room for.
    ///
    /// # Safety
    /// The rest of `from` is readable.
    unsafe fn write_bulk(&mut self, from: &mut Cursor);

    /// Sends what has been written on its way.
    fn flush(&mut self);

    /// The next record, readable until the next call. The peer may be able to change its bytes.
    fn peek(&mut self) -> Option<Span>;

    /// Drops the record that `peek` gave.
    fn consume(&mut self, bulk_follows: bool);

    /// Gives as many of the bulk bytes of the last record as have arrived.
    ///
    /// # Safety
    /// The rest of `into` is writable.
    unsafe fn read_bulk(&mut self, into: &mut Cursor);

    /// A failure is kept, and shows once the input before it has been read.
    fn failure(&self) -> Option<Failure>;

    /// Asks for one event at the poller. True if earlier input causes none, so that the caller must poll again.
    fn arm(&mut self, interest: Interest) -> bool;

    /// The poller has reported this pipe.
    fn on_event(&mut self);

    /// Does what depends on time, and says when that is next needed.
    fn handle_timeout(&mut self, now: Instant) -> Deadline;

    /// Discards input, and says how much output could still be lost by closing now.
    fn linger(&mut self) -> usize;
}

/// A pipe whose flush is costly enough to be worth saving up for, and whose output takes time to
/// leave.
pub(crate) trait Batched {
    /// A position after all that has been written.
    fn written(&self) -> u64;

    /// The position up to which output would arrive even if this process ended now.
    fn departed(&mut self) -> u64;

    /// Whether it holds a record that no event will announce.
    fn has_read_ahead(&mut self) -> bool;

    /// Whether it needs [`Pipe::handle_timeout`] even before it has had output.
    fn keeps_time(&self) -> bool;

    /// Whether it learns of departure so late that the peer's acknowledgements are worth asking for.
    fn is_slow_to_depart(&self) -> bool;
}

/// When a record that has been committed must wake its reader.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Flush {
    Now,
    /// The caller promises a later [`Pipe::flush`].
    Deferred,
}

/// A pipe whose records are written and read with plain stores and loads, so that a short message
/// can take the inline path.
pub(crate) trait InlinePipe: Pipe {
    /// Like `reserve`, but it may give room for a record beyond the limit, while there is plenty.
    fn reserve_inline(&mut self, len: usize, path: Path) -> Option<Span>;

    /// Commits a record that stands alone.
    fn commit_inline(&mut self, len: usize);

    /// Whether one `write_bulk` would take that many bytes behind the next record.
    fn has_bulk_room(&mut self, len: usize) -> bool;

    /// Whether it would take a frame of that length whole, as a record or with bulk bytes, and still
    /// have room for the few short records that end a connection.
    fn has_room_for(&mut self, len: usize) -> bool;

    /// Follows `commit_inline` or such a write, once the caller has done what the reader need not wait for.
    fn flush_inline(&mut self, len: usize, flush: Flush);

    /// Like `peek`, but gives up at anything unusual, failures included.
    fn peek_inline(&mut self, path: Path) -> Found;

    /// The `len` bulk bytes behind the record that `peek_inline` gave, if they can be had at once.
    fn peek_bulk(&mut self, len: usize) -> Option<Span>;

    /// Drops that record, and what `peek_bulk` gave.
    fn consume_inline(&mut self, record: Span, bulk: Option<Span>);
}

/// A pipe that can wake one sleeping caller directly, in place of the progress thread.
pub(crate) trait CallerWakeup {
    /// The pipe must be armed. `None` if another caller has it, or this one cannot sleep on it.
    fn lend(&mut self, sleeper: Sleeper<'_>) -> Option<WaitSource>;

    /// The wake-up may have been used, so the pipe no longer counts as armed.
    fn take_back(&mut self, source: &WaitSource);
}

/// A caller that is about to sleep.
#[derive(Clone, Copy)]
pub(crate) struct Sleeper<'a> {
    pub(crate) parker: &'a Parker,
    /// It sleeps on several pipes at once, which it can do only with sockets.
    pub(crate) has_several_pipes: bool,
}

/// What a caller sleeps on, without the VI's lock.
pub(crate) enum WaitSource {
    Word(WaitWord),
    /// With the `poll` events to wait for.
    Socket(Arc<Socket>, i16),
}

/// A futex word in shared memory.
pub(crate) struct WaitWord {
    pub(super) memory: Arc<Mapping>,
    pub(super) offset: usize,
    pub(super) value: u32,
}

impl WaitWord {
    /// The word, and its value until there is work.
    pub(crate) fn futex(&self) -> (&AtomicU64, u32) {
        (self.memory.word(self.offset), self.value)
    }
}
