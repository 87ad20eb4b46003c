//! What can be asked of a connection, through whichever handle a program has.

use std::fmt;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use crate::api::live::vi::LiveVi;
use crate::provider::{self, Handle};
use crate::via::error::{Error, ErrorKind, Result};
use crate::{Address, CloseReason, Stats, Transport, ViAttributes, ViState};

/// Names a VI in completion queue entries and error events. No two VIs ever have the same.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct ViId(pub(crate) Handle);

/// A VI's connection: its state, its peer and its end.
///
/// You never make one. A [`Vi`](crate::Vi), a [`Stream`](crate::Stream), their halves and their
/// shared forms all deref to it, so each of them has these methods.
///
/// ```
/// fn report_end(connection: &vipl::Connection) -> vipl::Result<()> {
///     let peer = connection.peer();
///     println!("{peer:?} has gone: {}", connection.wait_closed(None)?);
///     Ok(())
/// }
///
/// fn watch(vi: &vipl::Vi, stream: &vipl::Stream) -> vipl::Result<()> {
///     report_end(vi)?;
///     report_end(stream)
/// }
/// ```
pub struct Connection {
    pub(crate) live: Arc<LiveVi>,
}

/// Makes each of these types deref to its field `connection`.
macro_rules! deref_to_connection {
    ($($handle:ty),+) => {$(
        impl std::ops::Deref for $handle {
            type Target = $crate::Connection;

            #[inline]
            fn deref(&self) -> &Self::Target {
                &self.connection
            }
        }
    )+};
}
pub(crate) use deref_to_connection;

impl Connection {
    /// Another owner of the same VI. With `Clone`, `vi.clone()` would deref and give a `Connection`.
    pub(crate) fn share(&self) -> Self {
        Self { live: self.live.clone() }
    }

    /// The VI's name in [`CqEntry`](crate::CqEntry) and [`ErrorEvent`](crate::ErrorEvent).
    pub fn id(&self) -> ViId {
        ViId(self.live.handle)
    }

    /// The VI's state, which changes by itself when the connection ends.
    #[doc(alias = "VipQueryVi")]
    pub fn state(&self) -> ViState {
        provider::vi_state(self.live.handle).unwrap_or(ViState::Error)
    }

    /// The VI's attributes.
    pub fn attributes(&self) -> ViAttributes {
        provider::query_vi(self.live.handle).map(|info| info.attributes).unwrap_or_default()
    }

    /// What carries the connection, from when it is made until the VI is idle again.
    pub fn transport(&self) -> Option<Transport> {
        let (transport, _) = provider::query_vi(self.live.handle).ok()?.connection?;
        Some(transport)
    }

    /// Whether the connection's data is encrypted and authenticated, as it is by default over TCP
    /// between hosts. It is false while there is no connection. See [`Encrypt`](crate::Encrypt).
    #[doc(alias = "VipxQueryEncryption")]
    pub fn is_encrypted(&self) -> bool {
        provider::query_vi(self.live.handle).is_ok_and(|info| info.is_encrypted)
    }

    /// The other end, from when the connection is made until the VI is idle again.
    pub fn peer(&self) -> Option<Address> {
        let (_, peer) = provider::query_vi(self.live.handle).ok()?.connection?;
        Some(peer)
    }

    /// The process id of the other end, which tells the clients of one host apart. It is the id that
    /// the peer says it has, so in another container it may mean nothing here.
    pub fn peer_pid(&self) -> Option<u32> {
        provider::query_vi(self.live.handle).ok()?.peer_pid
    }

    /// What the VI has done since it was made, over all of its connections.
    pub fn stats(&self) -> Stats {
        provider::vi_stats(self.live.handle).unwrap_or_default()
    }

    /// Why the last connection ended, from when it has until the VI next tries to connect. Messages
    /// that arrived before the end can still be received.
    pub fn close_reason(&self) -> Option<CloseReason> {
        provider::close_reason(self.live.handle)
    }

    /// Waits for the connection to end, and gives the [reason](Self::close_reason). It needs no
    /// descriptor to be posted. It fails if the VI has neither a connection nor a reason to give.
    pub fn wait_closed(&self, timeout: impl Into<Option<Duration>>) -> Result<CloseReason> {
        provider::wait_closed(self.live.handle, timeout.into())
    }

    /// Like [`wait_closed`](Self::wait_closed). Dropping the future changes nothing.
    pub async fn wait_closed_async(&self) -> Result<CloseReason> {
        self.live.watch(|waker| provider::poll_closed(self.live.handle, waker)).await
    }

    /// Like [`wait_closed_async`](Self::wait_closed_async), for a future that you write yourself.
    /// Only the task that called it last is woken.
    pub fn poll_wait_closed(&self, context: &mut Context<'_>) -> Poll<Result<CloseReason>> {
        let vi = &self.live;
        vi.use_async();
        vi.close_waiter.poll(context, |waker| provider::poll_closed(vi.handle, waker))
    }

    /// Pushes out the posted sends, for at most 3 s, and ends the connection for every handle of the
    /// VI. Each descriptor that is left is [`Flushed`](crate::Fault::Flushed), or fails with
    /// [`Transport`](crate::Fault::Transport) if it may take effect. That ends any wait for it. The VI
    /// is then idle, and can connect again.
    #[doc(alias = "VipDisconnect")]
    pub fn disconnect(&self) -> Result<()> {
        provider::disconnect(self.live.handle)
    }

    /// Like [`disconnect`](Self::disconnect). It goes on if the future is dropped.
    pub async fn disconnect_async(&self) -> Result<()> {
        let handle = self.live.handle;
        provider::begin_disconnect(handle)?;
        self.live.watch(|waker| provider::poll_disconnected(handle, waker)).await
    }

    /// Ends the connection at once, for every handle of the VI. Unlike [`disconnect`](Self::disconnect)
    /// it pushes nothing out and never waits. Every unfinished descriptor and batch fails, and so gives
    /// its buffers back. Sends that had succeeded may be lost, and the peer may see
    /// [`PeerDied`](CloseReason::PeerDied).
    ///
    /// The VI is then idle. The one exception is a peer on this host that is in the middle of a copy
    /// to or from a region of ours. The descriptors fail once that copy has ended or the peer has died.
    pub fn abort(&self) {
        // This fails only in a forked child, which has no connection to end.
        let _ = provider::abort(self.live.handle);
    }

    pub(crate) fn timed_out(&self, what: &str, timeout: Duration) -> Error {
        let Some(peer) = self.peer() else {
            return Error::new(ErrorKind::Timeout, format!("{what} took more than {timeout:?}"));
        };
        let text = format!("{what} took more than {timeout:?}, on the connection to {peer}");
        Error::new(ErrorKind::Timeout, text).with_peer(peer.host(), peer.discriminator())
    }
}

impl Error {
    /// The other end of the connection, if this is about a transfer that failed or timed out.
    pub fn peer(&self) -> Option<Address> {
        let (host, discriminator) = self.peer_parts()?;
        Address::new(host, discriminator).ok()
    }
}

impl fmt::Debug for Connection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Connection")
            .field("id", &self.live.handle)
            .field("state", &self.state())
            .field("peer", &self.peer())
            .finish()
    }
}
