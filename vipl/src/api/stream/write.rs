//! The writing half of a stream.
//!
//! It accepts only bytes that the peer's library has promised to hold. So what was written gets
//! through a close, which waits only briefly, however slow the peer's program is to read it.

use std::fmt;
use std::io::{self, IoSlice};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use super::connection::{BUFFERS, CHUNK, broken};
use crate::api::task::future::Waiter;
use crate::via::error::Result;
use crate::{Buffer, Completion, Pool, Vi, WorkQueue, provider};

/// The credit that a write needs, in full messages: for every buffer, and for the end of the stream.
const CREDIT: usize = BUFFERS + 1;

/// A shorter write is copied, and may then take the inline path.
const WORTH_NOT_COPYING: usize = 16 << 10;

/// The half of a [`Stream`](crate::Stream) that writes. Dropping it ends the stream in that
/// direction. See [`Stream::split`](crate::Stream::split).
pub struct StreamWriter {
    vi: Vi,
    state: State,
    pool: Pool,
    /// Buffers whose sends have finished, the latest last.
    spare: Vec<Buffer>,
    in_flight: usize,
    timeout: Option<Duration>,
    credit_waiter: Waiter,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    Open,
    Ended,
    /// A send has failed, so bytes are missing.
    Broken,
}

/// How a write waits.
pub(super) enum Wait<'a, 'b> {
    Block,
    #[cfg_attr(not(any(feature = "tokio", feature = "futures-io")), expect(dead_code))]
    Wake(&'a mut Context<'b>),
}

impl StreamWriter {
    pub(super) fn new(vi: Vi) -> Result<Self> {
        let chunk = CHUNK.min(vi.attributes().max_transfer_size);
        Ok(Self {
            pool: vi.0.bindings.ptag.pool(BUFFERS, chunk)?,
            vi,
            state: State::Open,
            spare: Vec::new(),
            in_flight: 0,
            timeout: None,
            credit_waiter: Waiter::default(),
        })
    }

    /// See [`Stream::set_write_timeout`](crate::Stream::set_write_timeout).
    pub fn set_write_timeout(&mut self, timeout: impl Into<Option<Duration>>) {
        self.timeout = timeout.into();
    }

    /// See [`Stream::shutdown_write`](crate::Stream::shutdown_write).
    pub fn shutdown_write(&mut self) -> io::Result<()> {
        blocked(self.poll_end(&mut Wait::Block))
    }

    fn on_sent(&mut self, done: Completion) {
        self.in_flight -= 1;
        match done.status() {
            Ok(()) => self.spare.push(done.into_buffer()),
            Err(_) => self.state = State::Broken,
        }
    }

    fn check(&self) -> io::Result<()> {
        match self.state {
            State::Broken => Err(broken(&self.vi, WorkQueue::Send)),
            State::Open | State::Ended => Ok(()),
        }
    }

    fn post(&mut self, message: Buffer) -> io::Result<()> {
        self.vi.post_send(message)?;
        self.on_posted()
    }

    fn on_posted(&mut self) -> io::Result<()> {
        self.in_flight += 1;
        // A send behind others may be held back for the next poll, so poll until nothing is left.
        while self.in_flight != 0
            && let Some(done) = self.vi.poll_send()
        {
            self.on_sent(done);
        }
        self.check()
    }

    /// Waits until no more than `count` sends are unfinished.
    pub(super) fn poll_sent(
        &mut self,
        count: usize,
        wait: &mut Wait<'_, '_>,
    ) -> Poll<io::Result<()>> {
        while self.in_flight > count {
            let done = match wait {
                Wait::Block => self.vi.wait_send(self.timeout),
                Wait::Wake(context) => ready!(self.vi.poll_wait_send(context)),
            };
            self.on_sent(done?);
        }
        Poll::Ready(self.check())
    }

    fn poll_credit(&self, wait: &mut Wait<'_, '_>) -> Poll<Result<()>> {
        let vi = &self.vi.0;
        let Wait::Wake(context) = wait else {
            return Poll::Ready(provider::wait_for_credit(vi.handle, CREDIT, CHUNK, self.timeout));
        };
        vi.use_async();
        self.credit_waiter.poll_spinning(
            &vi.spin[WorkQueue::Send as usize],
            context,
            |waker| provider::poll_credit(vi.handle, CREDIT, CHUNK, waker),
            |waker| vi.forget(waker),
        )
    }

    /// Sends the first bytes of `parts` as one message.
    pub(super) fn poll_send(
        &mut self,
        parts: &[IoSlice<'_>],
        wait: &mut Wait<'_, '_>,
    ) -> Poll<io::Result<usize>> {
        if self.state == State::Ended {
            let problem = "the stream has been shut down for writing";
            return Poll::Ready(Err(io::Error::new(io::ErrorKind::BrokenPipe, problem)));
        }
        if parts.iter().all(|part| part.is_empty()) {
            return Poll::Ready(Ok(0));
        }
        ready!(self.poll_sent(BUFFERS - 1, wait))?;
        ready!(self.poll_credit(wait))?;
        let mut message =
            self.spare.pop().or_else(|| self.pool.try_get()).expect("one is not in flight");
        if parts.iter().map(|part| part.len()).sum::<usize>() >= WORTH_NOT_COPYING {
            let count = self.vi.0.post_from(message, parts)?;
            return Poll::Ready(self.on_posted().map(|()| count));
        }
        message.clear();
        for part in parts {
            if io::Write::write(&mut message, part)? < part.len() {
                break;
            }
        }
        let count = message.len();
        Poll::Ready(self.post(message).map(|()| count))
    }

    /// Ends the stream, and waits until all of it has left.
    pub(super) fn poll_end(&mut self, wait: &mut Wait<'_, '_>) -> Poll<io::Result<()>> {
        if self.state != State::Ended {
            ready!(self.poll_sent(0, wait))?;
            self.state = State::Ended;
            self.vi.post_send(Buffer::empty())?;
            self.in_flight += 1;
        }
        match ready!(self.poll_sent(0, wait)) {
            // As with a socket, it is no failure that a peer which has closed misses only the end.
            Err(_) if self.vi.close_reason().is_some_and(|reason| reason.is_orderly()) => {
                self.state = State::Ended;
                Poll::Ready(Ok(()))
            }
            ended => Poll::Ready(ended),
        }
    }
}

fn blocked<T>(polled: Poll<T>) -> T {
    match polled {
        Poll::Ready(result) => result,
        Poll::Pending => unreachable!("a blocking wait is never pending"),
    }
}

impl io::Write for StreamWriter {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.write_vectored(&[IoSlice::new(bytes)])
    }

    fn write_vectored(&mut self, parts: &[IoSlice<'_>]) -> io::Result<usize> {
        blocked(self.poll_send(parts, &mut Wait::Block))
    }

    fn flush(&mut self) -> io::Result<()> {
        blocked(self.poll_sent(0, &mut Wait::Block))
    }
}

impl Drop for StreamWriter {
    fn drop(&mut self) {
        if self.state == State::Open {
            let _ = self.post(Buffer::empty());
        }
    }
}

impl fmt::Debug for StreamWriter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("StreamWriter").field(&self.vi).finish()
    }
}
