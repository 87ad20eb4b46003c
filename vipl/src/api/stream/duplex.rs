//! A stream with both its directions.

use std::ops::Deref;
use std::time::Duration;
use std::{fmt, io};

use super::read::StreamReader;
use super::rules;
use super::write::StreamWriter;
use crate::via::error::Result;
use crate::{Address, Connection, Nic, Vi};

/// A reliable stream of bytes in both directions, like a TCP connection. It derefs to its
/// [`Connection`].
///
/// It has the traits `Read`, `BufRead` and `Write` of `std::io`. The features `tokio` and
/// `futures-io` add the async ones of those crates.
///
/// - **A read of 0 bytes** means that the peer has shut down or dropped its stream, and that all it
///   wrote has been read. Any other end of the connection is an error that holds its
///   [`CloseReason`](crate::CloseReason). So unlike a socket, a peer that dies never looks as if it had finished.
/// - **Each write is sent at once**, up to 64 KiB. Writes wait while the peer has about 2 MiB unread,
///   and while either process is [suspended](crate::suspend).
/// - **Dropping it** ends the stream in order. The peer can still read all that `write` has accepted,
///   however late. If the process exits first, it waits up to 2 minutes for bytes that have yet to leave.
///
/// ```
/// use std::io::Write;
/// use std::time::Duration;
/// use vipl::{Address, Nic, Stream};
///
/// fn ask(nic: &Nic, server: &Address) -> std::io::Result<String> {
///     let mut stream = Stream::connect(nic, server, Duration::from_secs(5))?;
///     stream.write_all(b"question")?;
///     stream.shutdown_write()?;
///     std::io::read_to_string(stream)
/// }
/// ```
pub struct Stream {
    pub(super) writer: StreamWriter,
    pub(super) reader: StreamReader,
}

impl Stream {
    /// Connects to a [`StreamListener`](crate::StreamListener). It fails as [`Vi::connect`] does.
    pub fn connect(
        nic: &Nic,
        remote: &Address,
        timeout: impl Into<Option<Duration>>,
    ) -> Result<Self> {
        let vi = nic.vi().create()?;
        vi.connect(remote, timeout)?;
        Self::new(vi)
    }

    /// Like [`connect`](Self::connect). Dropping the future ends the attempt.
    pub async fn connect_async(
        nic: &Nic,
        remote: &Address,
        timeout: impl Into<Option<Duration>>,
    ) -> Result<Self> {
        let vi = nic.vi().create()?;
        vi.connect_async(remote, timeout).await?;
        Self::new(vi)
    }

    /// Makes a stream of a VI that you have connected, as to a peer or with a tag of its own. The VI
    /// must have reliable delivery and flow control and allow no RDMA, which are the defaults. Its
    /// queues must be empty, and have no [`Cq`](crate::Cq) or [`Srq`](crate::Srq). If this fails, the
    /// VI is dropped.
    pub fn new(vi: Vi) -> Result<Self> {
        rules::check(&vi)?;
        let reader = StreamReader::new(vi.share())?;
        Ok(Self { writer: StreamWriter::new(vi.connection)?, reader })
    }

    /// Splits the stream into halves for two threads or tasks. The connection lasts until both are
    /// dropped.
    pub fn split(self) -> (StreamReader, StreamWriter) {
        (self.reader, self.writer)
    }

    /// Ends the stream towards the peer, and waits until all that was written has left. Reading goes
    /// on. Async code uses its own trait's `shutdown` or `close`.
    pub fn shutdown_write(&mut self) -> io::Result<()> {
        self.writer.shutdown_write()
    }

    /// Has blocking reads fail with [`TimedOut`](io::ErrorKind::TimedOut) after waiting this long.
    /// Nothing is lost then. At first there is no limit.
    pub fn set_read_timeout(&mut self, timeout: impl Into<Option<Duration>>) {
        self.reader.set_read_timeout(timeout);
    }

    /// Like [`set_read_timeout`](Self::set_read_timeout), for each wait of a write, flush or shutdown.
    pub fn set_write_timeout(&mut self, timeout: impl Into<Option<Duration>>) {
        self.writer.set_write_timeout(timeout);
    }
}

impl Deref for Stream {
    type Target = Connection;

    fn deref(&self) -> &Connection {
        &self.reader
    }
}

impl io::Read for Stream {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        self.reader.read(into)
    }
}

impl io::BufRead for Stream {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        self.reader.fill_buf()
    }

    fn consume(&mut self, count: usize) {
        self.reader.advance(count);
    }
}

impl io::Write for Stream {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.writer.write(bytes)
    }

    fn write_vectored(&mut self, parts: &[io::IoSlice<'_>]) -> io::Result<usize> {
        self.writer.write_vectored(parts)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.writer.flush()
    }
}

impl fmt::Debug for Stream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Stream").field(&**self).finish()
    }
}
