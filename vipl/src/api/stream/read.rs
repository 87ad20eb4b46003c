//! The reading half of a stream.

#[cfg(any(feature = "tokio", feature = "futures-io"))]
use std::task::{Context, Poll, ready};
use std::time::Duration;
use std::{fmt, io};

use super::rules::{BUFFERS, CHUNK, broken};
use crate::api::connection::deref_to_connection;
use crate::api::task::budget::Budget;
use crate::via::error::Result;
use crate::{Buffer, Completion, Connection, WorkQueue};

/// The half of a [`Stream`](crate::Stream) that reads. See [`Stream::split`](crate::Stream::split).
pub struct StreamReader {
    connection: Connection,
    state: ReadState,
    timeout: Option<Duration>,
    #[cfg_attr(not(any(feature = "tokio", feature = "futures-io")), expect(dead_code))]
    budget: Budget,
}

deref_to_connection!(StreamReader);

enum ReadState {
    /// Every buffer is posted.
    Waiting,
    /// The bytes from `consumed` on are still to be read, and there are some.
    Reading {
        message: Buffer,
        consumed: usize,
    },
    Ended,
    Broken,
}

impl StreamReader {
    pub(super) fn new(connection: Connection) -> Result<Self> {
        // One allocation and one registration, whose pages are touched only as far as they are used.
        let pool = connection.live.bindings.ptag.pool(BUFFERS, CHUNK)?;
        while let Some(buffer) = pool.try_get() {
            connection.live.post(WorkQueue::Recv, buffer.into())?;
        }
        Ok(Self { connection, state: ReadState::Waiting, timeout: None, budget: Budget::default() })
    }

    /// See [`Stream::set_read_timeout`](crate::Stream::set_read_timeout).
    pub fn set_read_timeout(&mut self, timeout: impl Into<Option<Duration>>) {
        self.timeout = timeout.into();
    }

    fn accept(&mut self, done: Completion) {
        self.state = match (done.status(), done.transferred()) {
            (Err(_), _) => ReadState::Broken,
            (Ok(()), 0) => ReadState::Ended,
            (Ok(()), _) => ReadState::Reading { message: done.into_buffer(), consumed: 0 },
        };
    }

    /// The bytes that have arrived and are unread. There are none only at the end of the stream.
    fn unread(&self) -> io::Result<&[u8]> {
        match &self.state {
            ReadState::Reading { message, consumed } => Ok(&message[*consumed..]),
            ReadState::Broken => Err(broken(self, WorkQueue::Recv)),
            ReadState::Ended | ReadState::Waiting => Ok(&[]),
        }
    }

    /// Like `fill_buf`.
    #[cfg(any(feature = "tokio", feature = "futures-io"))]
    pub(super) fn poll_fill(&mut self, context: &mut Context<'_>) -> Poll<io::Result<&[u8]>> {
        if matches!(self.state, ReadState::Waiting) {
            let done = ready!(self.live.poll_next(WorkQueue::Recv, context))?;
            self.accept(done);
        } else {
            // A parser may take thousands of small reads from one message.
            ready!(self.budget.poll(context, || Poll::Ready(())));
        }
        Poll::Ready(self.unread())
    }

    pub(super) fn advance(&mut self, count: usize) {
        let ReadState::Reading { message, consumed } = &mut self.state else { return };
        *consumed = message.len().min(consumed.saturating_add(count));
        if *consumed == message.len()
            && let ReadState::Reading { message, .. } =
                std::mem::replace(&mut self.state, ReadState::Waiting)
            && self.live.post(WorkQueue::Recv, message.into()).is_err()
        {
            self.state = ReadState::Broken;
        }
    }

    /// Hands `put` up to `room` bytes that have arrived, in pieces, and says how many. A failure is
    /// left for the next read to report.
    pub(super) fn copy_out(&mut self, room: usize, mut put: impl FnMut(&[u8])) -> usize {
        let mut copied = 0;
        while let ReadState::Reading { message, consumed } = &self.state {
            let count = (room - copied).min(message.len() - consumed);
            put(&message[*consumed..][..count]);
            copied += count;
            self.advance(count);
            if copied == room {
                break;
            }
            if let Some(done) = self.live.take_finished(WorkQueue::Recv) {
                self.accept(done);
            }
        }
        copied
    }

    pub(super) fn copy_to(&mut self, mut into: &mut [u8]) -> usize {
        self.copy_out(into.len(), |bytes| {
            into.split_off_mut(..bytes.len()).expect("they fit").copy_from_slice(bytes)
        })
    }
}

impl io::Read for StreamReader {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        if !into.is_empty() {
            io::BufRead::fill_buf(self)?;
        }
        Ok(self.copy_to(into))
    }
}

impl io::BufRead for StreamReader {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        if matches!(self.state, ReadState::Waiting) {
            let done = self.live.wait(WorkQueue::Recv, self.timeout)?;
            self.accept(done);
        }
        self.unread()
    }

    fn consume(&mut self, count: usize) {
        self.advance(count);
    }
}

impl fmt::Debug for StreamReader {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("StreamReader").field(&self.connection).finish()
    }
}
