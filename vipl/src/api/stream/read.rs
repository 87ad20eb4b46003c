//! The reading half of a stream.

#[cfg(any(feature = "tokio", feature = "futures-io"))]
use std::task::{Context, Poll};
use std::time::Duration;
use std::{fmt, io};

use super::connection::{BUFFERS, CHUNK, broken};
use crate::via::error::Result;
use crate::{Buffer, Completion, Vi, WorkQueue};

/// The half of a [`Stream`](crate::Stream) that reads. See [`Stream::split`](crate::Stream::split).
pub struct StreamReader {
    pub(super) vi: Vi,
    state: State,
    timeout: Option<Duration>,
}

enum State {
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
    pub(super) fn new(vi: Vi) -> Result<Self> {
        // One allocation and one registration, whose pages are touched only as far as they are used.
        let pool = vi.0.bindings.ptag.pool(BUFFERS, CHUNK)?;
        std::iter::from_fn(|| pool.try_get()).try_for_each(|buffer| vi.post_recv(buffer))?;
        Ok(Self { vi, state: State::Waiting, timeout: None })
    }

    /// See [`Stream::set_read_timeout`](crate::Stream::set_read_timeout).
    pub fn set_read_timeout(&mut self, timeout: impl Into<Option<Duration>>) {
        self.timeout = timeout.into();
    }

    fn accept(&mut self, done: Completion) {
        self.state = match (done.status(), done.transferred()) {
            (Err(_), _) => State::Broken,
            (Ok(()), 0) => State::Ended,
            (Ok(()), _) => State::Reading { message: done.into_buffer(), consumed: 0 },
        };
    }

    /// The bytes that have arrived and are unread. There are none only at the end of the stream.
    fn unread(&self) -> io::Result<&[u8]> {
        match &self.state {
            State::Reading { message, consumed } => Ok(&message[*consumed..]),
            State::Broken => Err(broken(&self.vi, WorkQueue::Recv)),
            State::Ended | State::Waiting => Ok(&[]),
        }
    }

    /// Like `fill_buf`.
    #[cfg(any(feature = "tokio", feature = "futures-io"))]
    pub(super) fn poll_fill(&mut self, context: &mut Context<'_>) -> Poll<io::Result<&[u8]>> {
        if matches!(self.state, State::Waiting) {
            let done = std::task::ready!(self.vi.poll_wait_recv(context))?;
            self.accept(done);
        }
        Poll::Ready(self.unread())
    }

    pub(super) fn advance(&mut self, count: usize) {
        let State::Reading { message, consumed } = &mut self.state else { return };
        *consumed = message.len().min(consumed.saturating_add(count));
        if *consumed == message.len()
            && let State::Reading { message, .. } =
                std::mem::replace(&mut self.state, State::Waiting)
            && self.vi.post_recv(message).is_err()
        {
            self.state = State::Broken;
        }
    }

    /// Hands `put` up to `room` bytes that have arrived, in pieces, and says how many. A failure is
    /// left for the next read to report.
    pub(super) fn copy_out(&mut self, room: usize, mut put: impl FnMut(&[u8])) -> usize {
        let mut copied = 0;
        while let State::Reading { message, consumed } = &self.state {
            let count = (room - copied).min(message.len() - consumed);
            put(&message[*consumed..][..count]);
            copied += count;
            self.advance(count);
            if copied == room {
                break;
            }
            if let Some(done) = self.vi.0.take_finished(WorkQueue::Recv) {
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
        if matches!(self.state, State::Waiting) {
            let done = self.vi.wait_recv(self.timeout)?;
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
        f.debug_tuple("StreamReader").field(&self.vi).finish()
    }
}
