//! The writing half of a stream.
//!
//! A write accepts only bytes that the peer's library has promised to hold, so their delivery never
//! depends on the peer's program. On shared memory it also waits until the ring takes them at once,
//! and there they outlive this process.

use std::fmt;
use std::io::{self, IoSlice};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use super::linger;
use super::rules::{BUFFERS, CHUNK, broken};
use crate::api::connection::deref_to_connection;
use crate::api::task::waiter::Waiter;
use crate::provider::{self, Demand};
use crate::via::error::Result;
use crate::{Buffer, Completion, Connection, Pool, WorkQueue};

/// The part of the peer's window that a write needs: enough for every buffer, and for the end of the
/// stream.
const CREDIT: usize = (BUFFERS + 1) * CHUNK;

/// The half of a [`Stream`](crate::Stream) that writes. Dropping it ends the stream in that
/// direction. See [`Stream::split`](crate::Stream::split).
pub struct StreamWriter {
    connection: Connection,
    state: WriteState,
    pool: Pool,
    /// Buffers whose sends have finished, the latest last. Taking one from the pool would allocate.
    spare: Vec<Buffer>,
    in_flight: usize,
    timeout: Option<Duration>,
    room_waiter: Waiter,
}

deref_to_connection!(StreamWriter);

#[derive(Clone, Copy, PartialEq, Eq)]
enum WriteState {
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
    pub(super) fn new(connection: Connection) -> Result<Self> {
        let chunk = CHUNK.min(connection.attributes().max_transfer_size);
        let pool = connection.live.bindings.ptag.pool(BUFFERS, chunk)?;
        linger::on_open(connection.live.handle);
        Ok(Self {
            pool,
            room_waiter: connection.live.new_waiter(),
            connection,
            state: WriteState::Open,
            spare: Vec::new(),
            in_flight: 0,
            timeout: None,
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
            Err(_) => self.state = WriteState::Broken,
        }
    }

    fn check(&self) -> io::Result<()> {
        match self.state {
            WriteState::Broken => Err(broken(self, WorkQueue::Send)),
            WriteState::Open | WriteState::Ended => Ok(()),
        }
    }

    fn post(&mut self, message: Buffer) -> io::Result<()> {
        self.live.post(WorkQueue::Send, message.into())?;
        self.in_flight += 1;
        // A send behind others may be held back for the next poll, so poll until nothing is left.
        while self.in_flight != 0
            && let Some(done) = self.live.poll(WorkQueue::Send)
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
                Wait::Block => self.live.wait(WorkQueue::Send, self.timeout),
                Wait::Wake(context) => ready!(self.live.poll_next(WorkQueue::Send, context)),
            };
            self.on_sent(done?);
        }
        Poll::Ready(self.check())
    }

    /// Waits until a message of `len` bytes can be accepted.
    fn poll_room(&self, len: usize, wait: &mut Wait<'_, '_>) -> Poll<Result<()>> {
        let (vi, demand) = (&self.live, Demand { len, credit: CREDIT });
        let Wait::Wake(context) = wait else {
            return Poll::Ready(provider::wait_for_room(vi.handle, demand, self.timeout));
        };
        vi.use_async();
        let poll = |waker: Option<&_>| provider::poll_room(vi.handle, demand, waker);
        self.room_waiter.poll_spinning(&vi.spin[WorkQueue::Send as usize], context, poll)
    }

    /// Sends the first bytes of `parts` as one message.
    pub(super) fn poll_send(
        &mut self,
        parts: &[IoSlice<'_>],
        wait: &mut Wait<'_, '_>,
    ) -> Poll<io::Result<usize>> {
        if self.state == WriteState::Ended {
            let problem = "the stream has been shut down for writing";
            return Poll::Ready(Err(io::Error::new(io::ErrorKind::BrokenPipe, problem)));
        }
        let offered: usize = parts.iter().map(|part| part.len()).sum();
        if offered == 0 {
            return Poll::Ready(Ok(0));
        }
        ready!(self.poll_sent(BUFFERS - 1, wait))?;
        ready!(self.poll_room(offered.min(CHUNK), wait))?;
        let mut message =
            self.spare.pop().or_else(|| self.pool.try_get()).expect("one is not in flight");
        message.clear();
        for part in parts {
            if io::Write::write(&mut message, part)? < part.len() {
                break;
            }
        }
        let count = message.len();
        self.post(message)?;
        Poll::Ready(Ok(count))
    }

    /// Ends the stream, and waits until all of it has left.
    pub(super) fn poll_end(&mut self, wait: &mut Wait<'_, '_>) -> Poll<io::Result<()>> {
        if self.state != WriteState::Ended {
            ready!(self.poll_sent(0, wait))?;
            self.state = WriteState::Ended;
            self.live.post(WorkQueue::Send, Buffer::empty().into())?;
            self.in_flight += 1;
        }
        match ready!(self.poll_sent(0, wait)) {
            // As with a socket, it is no failure that a peer which has closed misses only the end.
            Err(_) if self.close_reason().is_some_and(|reason| reason.is_orderly()) => {
                self.state = WriteState::Ended;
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
        if self.state == WriteState::Open {
            let _ = self.post(Buffer::empty());
        }
        if self.in_flight == 0 {
            linger::on_closed(self.live.handle);
        } else {
            linger::start(self.share());
        }
    }
}

impl fmt::Debug for StreamWriter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("StreamWriter").field(&self.connection).finish()
    }
}
