//! What a caller can wait for besides a completion: a message's length, room to send, and the end.
//!
//! Without a waker, each does a turn of work for a caller who will be back soon. With one, it arms.

use std::task::{Poll, Waker};

use super::completions::Demand;
use super::connection::Connection;
use super::state::Vi;
use super::work::Dequeued;
use crate::link::End;
use crate::os::park::Wait;
use crate::transport::Failure;
use crate::via::attributes::WorkQueue;
use crate::via::close_reason::CloseReason;
use crate::via::error::{Error, ErrorKind, Result};
use crate::via::status::Fault;

/// What a probe found. As in MPI, a probe asks about the next message without receiving it.
#[derive(Clone, Copy, Debug)]
pub(crate) enum NextMessage {
    /// It waits, for a receive of this many bytes.
    Held(usize),
    ReceivePosted,
}

impl Vi {
    /// Gives what `check` finds, before or after a turn of work. The waker sleeps with `queue`.
    fn poll_until<T>(
        &mut self,
        queue: WorkQueue,
        waker: Option<&Waker>,
        check: impl Fn(&mut Self) -> Option<T>,
    ) -> Poll<T> {
        if let Some(found) = check(self) {
            return Poll::Ready(found);
        }
        if waker.is_some() {
            self.arm();
        } else {
            self.wakeup.on_wait();
            self.poll();
        }
        if let Some(found) = check(self) {
            return Poll::Ready(found);
        }
        if let Some(waker) = waker {
            self.completions.of(queue).readiness.sleepers.add(waker);
        }
        Poll::Pending
    }

    #[inline]
    pub(crate) fn poll_completion(
        &mut self,
        queue: WorkQueue,
        waker: Option<&Waker>,
        wait: Wait,
    ) -> Poll<Result<Dequeued>> {
        self.check_unbound(queue)?;
        let found = match waker {
            Some(_) => self.dequeue(queue, Self::arm),
            None => self.done_while_waiting(queue),
        };
        if !matches!(found, Dequeued::NotDone) {
            return Poll::Ready(Ok(found));
        }
        if let Some(waker) = waker {
            self.completions.of(queue).readiness.sleepers.add_as(waker, wait);
        }
        Poll::Pending
    }

    pub(crate) fn poll_probe(&mut self, waker: Option<&Waker>) -> Poll<Result<NextMessage>> {
        self.check_unbound(WorkQueue::Recv)?;
        if self.endpoint.srq.is_some() {
            let why =
                "this VI takes its receives from a shared receive queue, which gets each message";
            return Poll::Ready(Err(Error::state(why)));
        }
        let polled = self.poll_until(WorkQueue::Recv, waker, |vi| {
            let is_connecting = vi.connection.attempt().is_some();
            match vi.connection.link() {
                _ if !vi.endpoint.recv.is_empty() => Some(Ok(NextMessage::ReceivePosted)),
                Some(link) => link.waiting_len().map(NextMessage::Held).map(Ok),
                None if is_connecting => None,
                None => Some(Err(vi.explain(Fault::Flushed))),
            }
        });
        self.completions.awaited.message |= polled.is_pending() && waker.is_some();
        polled
    }

    /// Ready once there is room for a stream's next message, or no send can succeed.
    pub(crate) fn poll_room(&mut self, demand: Demand, waker: Option<&Waker>) -> Poll<Result<()>> {
        let has_room = |vi: &mut Self| if vi.has_room_for(demand) { Some(Ok(())) } else { None };
        let polled = self.poll_until(WorkQueue::Send, waker, has_room);
        if polled.is_pending() && waker.is_some() {
            self.completions.awaited.room = Some(demand);
        }
        polled
    }

    /// Why the last connection ended, until the next attempt.
    pub(crate) fn close_reason(&self) -> Option<CloseReason> {
        let faults = self.endpoint.faults;
        Some(match self.end? {
            End::Disconnected => CloseReason::Disconnected,
            End::Closed => CloseReason::PeerDisconnected,
            // Without a fault, something was posted that could not even be queued.
            End::BrokenHere => CloseReason::Fault(faults.ours.unwrap_or(Fault::Format)),
            End::BrokenThere => CloseReason::PeerFault(faults.theirs?),
            End::Lost(Failure::HungUp) => CloseReason::PeerDied,
            End::Lost(Failure::Silent | Failure::Unacknowledged | Failure::Undelivered) => {
                CloseReason::LinkLost
            }
            End::Lost(Failure::Malformed) => CloseReason::ProtocolError,
            End::Lost(Failure::Tampered) => CloseReason::Tampered,
            End::Lost(Failure::Device) => CloseReason::DeviceFailed,
            End::Lost(Failure::BadBuffer) => CloseReason::Fault(Fault::Protection),
            End::Lost(Failure::FdClosed) => CloseReason::FdClosed,
            End::Lost(Failure::OutOfMemory) => CloseReason::OutOfMemory,
        })
    }

    /// The error of a descriptor that has failed, with the peer and why the connection has ended.
    pub(crate) fn explain(&self, fault: Fault) -> Error {
        let connected = self.connection.remote().map(|remote| &remote.peer.address);
        let Some(peer) = connected.or(self.last_peer.as_ref()) else { return fault.into() };
        let reason = self.close_reason();
        let text = match reason {
            None => format!("{fault}, on the connection to {peer}"),
            Some(reason) if fault == Fault::Flushed => {
                format!("the descriptor was flushed, as the connection to {peer} is over: {reason}")
            }
            Some(CloseReason::Fault(cause) | CloseReason::PeerFault(cause)) if cause == fault => {
                format!("{fault}, which has ended the connection to {peer}")
            }
            Some(reason) => format!("{fault}; the connection to {peer} is over: {reason}"),
        };
        let error = Error::new(ErrorKind::Descriptor, text).with_fault(fault);
        error.with_close_reason(reason).with_peer(peer.host(), peer.discriminator())
    }

    pub(crate) fn poll_end(&mut self, waker: &Waker) -> Poll<Result<CloseReason>> {
        match (self.close_reason(), &self.connection) {
            (Some(reason), _) => Poll::Ready(Ok(reason)),
            (None, Connection::Idle | Connection::Error { .. }) => Poll::Ready(Err(Error::state(
                "the VI is not connected, and has no connection to tell of",
            ))),
            (None, _) => {
                self.completions.changes.add(waker);
                Poll::Pending
            }
        }
    }

    /// Like `done`, for a caller who has the VI to itself and is about to wait. Nobody can connect
    /// it meanwhile, so on an idle one a receive would wait for ever. It is flushed, as a send is.
    #[inline]
    pub(crate) fn done_or_flush(&mut self, queue: WorkQueue) -> Dequeued {
        match (self.done(queue).0, &self.connection) {
            (Dequeued::NotDone, Connection::Idle) => {
                self.endpoint.flush(queue);
                self.publish();
                self.done(queue).0
            }
            (found, _) => found,
        }
    }
}
