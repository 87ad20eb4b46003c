//! Accepting streams.

use std::fmt;
use std::future::poll_fn;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use super::duplex::Stream;
use crate::os::park::{block_until, deadline_after};
use crate::provider::Attempt;
use crate::via::error::{Error, ErrorKind, Result};
use crate::{Address, Listener, Nic, Vi};

/// How many clients may be in the last step of their handshake. More wait their turn.
const MAX_ACCEPTING: usize = 128;

/// Accepts [`Stream`]s. Clients queue up at it for as long as it exists.
///
/// A client that gives up, stalls or wants no stream is passed over, and holds up no other. So an
/// error is always about this side, such as a lack of fds, and accepting can go on.
///
/// ```
/// fn echo(nic: &vipl::Nic) -> vipl::Result<()> {
///     let mut listener = vipl::StreamListener::bind(nic, "echo")?;
///     loop {
///         let (mut reader, mut writer) = listener.accept(None)?.split();
///         std::thread::spawn(move || std::io::copy(&mut reader, &mut writer));
///     }
/// }
/// ```
pub struct StreamListener {
    listener: Listener,
    accepting: Vec<(Vi, Attempt)>,
}

impl StreamListener {
    /// Listens on a discriminator: any 64 bytes or fewer, such as the name of a service.
    pub fn bind(nic: &Nic, discriminator: impl AsRef<[u8]>) -> Result<Self> {
        Ok(Self { listener: nic.listen(discriminator)?, accepting: Vec::new() })
    }

    /// Fails if only this host can connect. See [`Listener::check_reachable`].
    pub fn check_reachable(&self) -> Result<()> {
        self.listener.check_reachable()
    }

    /// The address at which clients reach it.
    pub fn local_addr(&self) -> Address {
        self.listener.local_addr()
    }

    /// The clients as they come, each by an [`accept`](Self::accept) without a timeout. It never ends.
    pub fn incoming(&mut self) -> impl Iterator<Item = Result<Stream>> {
        std::iter::repeat_with(|| self.accept(None))
    }

    /// Waits for a client.
    pub fn accept(&mut self, timeout: impl Into<Option<Duration>>) -> Result<Stream> {
        block_until(deadline_after(timeout.into()), |waker| self.poll(&Context::from_waker(waker)))
            .unwrap_or_else(|| {
                Err(Error::new(ErrorKind::Timeout, "timed out waiting for a client"))
            })
    }

    /// Like [`accept`](Self::accept). Dropping the future loses no client.
    pub async fn accept_async(&mut self) -> Result<Stream> {
        poll_fn(|context| self.poll_accept(context)).await
    }

    /// Like [`accept_async`](Self::accept_async), for a future that you write yourself.
    pub fn poll_accept(&mut self, context: &mut Context<'_>) -> Poll<Result<Stream>> {
        self.listener.nic.live().use_async();
        self.poll(context)
    }

    fn poll(&mut self, context: &Context<'_>) -> Poll<Result<Stream>> {
        let Self { listener, accepting } = self;
        listener.waiter.poll(context, |waker| {
            loop {
                if let Some(vi) = take_connected(accepting, waker) {
                    return Poll::Ready(Stream::new(vi));
                }
                if accepting.len() == MAX_ACCEPTING {
                    return Poll::Pending;
                }
                let request = std::task::ready!(listener.poll_with(waker))?;
                let vi = listener.nic.vi().create()?;
                if let Ok(attempt) = request.start_accept(&vi) {
                    accepting.push((vi, attempt));
                }
            }
        })
    }
}

/// Takes the oldest attempt that has succeeded, and drops those that have failed.
///
/// Attempts may end while we look, so we look at the oldest last. Otherwise a client could be accepted
/// before one whose `connect` had returned earlier.
fn take_connected(accepting: &mut Vec<(Vi, Attempt)>, waker: &Waker) -> Option<Vi> {
    let mut oldest = None;
    for index in (0..accepting.len()).rev() {
        match accepting[index].1.poll(waker) {
            Poll::Ready(Ok(_)) => oldest = Some(index),
            Poll::Ready(Err(_)) => {
                accepting.remove(index);
                oldest = oldest.map(|later| later - 1);
            }
            Poll::Pending => {}
        }
    }
    Some(accepting.remove(oldest?).0)
}

impl fmt::Debug for StreamListener {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("StreamListener").field(&self.listener).finish()
    }
}
