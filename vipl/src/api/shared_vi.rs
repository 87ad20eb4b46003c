//! A VI for many tasks or threads.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use crate::api::transfer::Dispatcher;
use crate::via::error::Result;
use crate::{
    Address, CloseReason, Descriptor, Refused, SendQueue, Transfer, Transport, Vi, ViId, WorkQueue,
};

/// A connected VI that many tasks or threads use at once. Each operation is a [`Transfer`], which
/// gives the completion of just that operation. Clones share the VI. See [`Vi::into_shared`].
///
/// Each receive needs its buffer in advance. For messages of unknown size, [split](Vi::split) the VI
/// and share only [its send queue](SharedSendQueue).
#[derive(Clone)]
pub struct SharedVi(Arc<Shared>);

/// The sending half of a VI, for many tasks or threads at once, as in a server that reads requests in
/// one task and answers them from others. Clones share it. See [`SendQueue::into_shared`].
#[derive(Clone, Debug)]
pub struct SharedSendQueue(SharedVi);

struct Shared {
    vi: Vi,
    /// For each work queue.
    dispatchers: [Arc<Dispatcher>; 2],
}

impl Vi {
    /// Gives each operation from now on a future of its own. Connect the VI first. This is refused
    /// while either queue holds a descriptor.
    pub fn into_shared(self) -> Result<SharedVi, Refused<Self>> {
        match self.check_drained(&[WorkQueue::Send, WorkQueue::Recv]) {
            Ok(()) => Ok(SharedVi::new(self)),
            Err(error) => Err(Refused::new(self, error)),
        }
    }
}

impl SendQueue {
    /// Like [`Vi::into_shared`], for this half alone. The other keeps all its methods.
    pub fn into_shared(self) -> Result<SharedSendQueue, Refused<Self>> {
        match self.0.check_drained(&[WorkQueue::Send]) {
            Ok(()) => Ok(SharedSendQueue(SharedVi::new(self.0))),
            Err(error) => Err(Refused::new(self, error)),
        }
    }
}

impl SharedSendQueue {
    /// See [`SharedVi::send`].
    pub fn send(&self, work: impl Into<Descriptor>) -> Transfer {
        self.0.send(work)
    }

    /// See [`Vi::id`].
    pub fn id(&self) -> ViId {
        self.0.id()
    }

    /// See [`Vi::peer`].
    pub fn peer(&self) -> Option<Address> {
        self.0.peer()
    }

    /// See [`Vi::close_reason`].
    pub fn close_reason(&self) -> Option<CloseReason> {
        self.0.close_reason()
    }

    /// See [`Vi::wait_closed`].
    pub fn wait_closed(&self, timeout: impl Into<Option<Duration>>) -> Result<CloseReason> {
        self.0.wait_closed(timeout)
    }

    /// See [`Vi::wait_closed_async`].
    pub async fn wait_closed_async(&self) -> Result<CloseReason> {
        self.0.wait_closed_async().await
    }

    /// [Disconnects](Vi::disconnect) the whole VI, which also ends a wait on the other half.
    pub fn disconnect(&self) -> Result<()> {
        self.0.disconnect()
    }

    /// See [`Vi::disconnect_async`].
    pub async fn disconnect_async(&self) -> Result<()> {
        self.0.disconnect_async().await
    }
}

impl SharedVi {
    fn new(vi: Vi) -> Self {
        let dispatchers =
            [WorkQueue::Send, WorkQueue::Recv].map(|queue| Dispatcher::new(vi.0.handle, queue));
        Self(Arc::new(Shared { vi, dispatchers }))
    }

    /// Posts a send, an RDMA operation or an atomic. They take effect in the order of these calls.
    pub fn send(&self, work: impl Into<Descriptor>) -> Transfer {
        self.0.dispatchers[WorkQueue::Send as usize].post(&self.0.vi.0, work.into())
    }

    /// Posts a receive. Messages fill the receives in the order of these calls.
    pub fn recv(&self, work: impl Into<Descriptor>) -> Transfer {
        self.0.dispatchers[WorkQueue::Recv as usize].post(&self.0.vi.0, work.into())
    }

    /// See [`Vi::id`].
    pub fn id(&self) -> ViId {
        self.0.vi.id()
    }

    /// See [`Vi::peer`].
    pub fn peer(&self) -> Option<Address> {
        self.0.vi.peer()
    }

    /// See [`Vi::transport`].
    pub fn transport(&self) -> Option<Transport> {
        self.0.vi.transport()
    }

    /// See [`Vi::close_reason`].
    pub fn close_reason(&self) -> Option<CloseReason> {
        self.0.vi.close_reason()
    }

    /// See [`Vi::wait_closed`].
    pub fn wait_closed(&self, timeout: impl Into<Option<Duration>>) -> Result<CloseReason> {
        self.0.vi.wait_closed(timeout)
    }

    /// See [`Vi::wait_closed_async`].
    pub async fn wait_closed_async(&self) -> Result<CloseReason> {
        self.0.vi.wait_closed_async().await
    }

    /// [Disconnects](Vi::disconnect) the VI for all its clones, and flushes their transfers.
    pub fn disconnect(&self) -> Result<()> {
        self.0.vi.disconnect()
    }

    /// See [`Vi::disconnect_async`].
    pub async fn disconnect_async(&self) -> Result<()> {
        self.0.vi.disconnect_async().await
    }
}

impl fmt::Debug for SharedVi {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("SharedVi").field(&self.0.vi).finish()
    }
}
