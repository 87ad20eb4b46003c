//! Messages whose length the receiver does not know.

use std::task::{Context, Poll};
use std::time::Duration;

use crate::api::task::future;
use crate::provider::{self, Probed};
use crate::via::error::{Error, ErrorKind, Result};
use crate::{Completion, Fault, Vi, WorkQueue};

/// Messages of unknown size. A message waits for these calls only on a VI with
/// [flow control](crate::ViAttributes::flow_control), which is the default.
impl Vi {
    /// Waits for the next message, without limit, and receives it into a new buffer that just fits.
    /// If a receive is still posted, it gives the message in that one.
    ///
    /// A message of more than `limit` bytes is an error with the [fault](Error::fault)
    /// [`Length`](Fault::Length). It stays where it is: receive it after all, or disconnect. Other
    /// failures are those of [`recv`](Self::recv).
    pub fn recv_up_to(&mut self, limit: usize) -> Result<Completion> {
        self.post_to_fit(provider::probe(self.0.handle, None)?, limit)?;
        Ok(self.wait_recv(None)?.check()?)
    }

    /// Like [`recv_up_to`](Self::recv_up_to). Dropping the future loses nothing: the next call
    /// gives the message.
    pub async fn recv_up_to_async(&mut self, limit: usize) -> Result<Completion> {
        self.post_to_fit(self.probe_async().await?, limit)?;
        Ok(self.wait_recv_async().await?.check()?)
    }

    /// Waits for a message, and gives its length without receiving it. For an RDMA write with
    /// immediate data that is 0. A time-out of zero only looks.
    ///
    /// It fails while the receive queue holds a descriptor, which would take the message. If the VI
    /// is not connected, the [fault](Error::fault) is [`Flushed`](Fault::Flushed).
    #[doc(alias = "peek")]
    pub fn probe_recv(&self, timeout: impl Into<Option<Duration>>) -> Result<usize> {
        length(provider::probe(self.0.handle, timeout.into()))
    }

    /// Like [`probe_recv`](Self::probe_recv). Dropping the future changes nothing.
    pub async fn probe_recv_async(&self) -> Result<usize> {
        length(self.probe_async().await)
    }

    /// Like [`probe_recv_async`](Self::probe_recv_async), for a future that you write yourself.
    /// Only the task that called it last is woken.
    pub fn poll_probe_recv(&self, context: &mut Context<'_>) -> Poll<Result<usize>> {
        self.0.use_async();
        let poll = |waker: Option<&_>| provider::poll_probe(self.0.handle, waker);
        let spin = &self.0.spin[WorkQueue::Recv as usize];
        self.0
            .waiters
            .probe
            .poll_spinning(spin, context, poll, |waker| self.0.forget(waker))
            .map(length)
    }

    async fn probe_async(&self) -> Result<Probed> {
        self.0.use_async();
        let poll = |waker: Option<&_>| provider::poll_probe(self.0.handle, waker);
        let spin = &self.0.spin[WorkQueue::Recv as usize];
        future::watch_spinning(spin, poll, |waker| self.0.forget(waker)).await
    }

    fn post_to_fit(&self, probed: Probed, limit: usize) -> Result<()> {
        let Probed::Held(len) = probed else { return Ok(()) };
        if len > limit {
            let problem = format!("the next message has {len} bytes, and the limit is {limit}");
            return Err(Error::new(ErrorKind::Descriptor, problem).with_fault(Fault::Length));
        }
        // A `Vec`, so that `Buffer::into_vec` makes no copy.
        self.0.post_to_wait(WorkQueue::Recv, vec![0; len].into())?;
        Ok(())
    }
}

fn length(probed: Result<Probed>) -> Result<usize> {
    match probed? {
        Probed::Held(len) => Ok(len),
        Probed::ReceivePosted => Err(Error::state(
            "the receive queue holds a descriptor, which gets the next message; take its completion first",
        )),
    }
}
