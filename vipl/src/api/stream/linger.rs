//! What a write has accepted still leaves after its stream is dropped, or when the process exits.
//!
//! A kernel does this for a socket. On shared memory, a write accepts only what the ring takes at
//! once, so this file matters for a network that is slow and for a peer that is suspended.

use std::sync::{Arc, Once};
use std::task::{Poll, Wake, Waker};
use std::time::{Duration, Instant};

use rustc_hash::FxHashSet;

use crate::api::descriptor::waited;
use crate::api::task::background;
use crate::os::fork::PerProcess;
use crate::os::sync::Lock;
use crate::provider::{self, Handle};
use crate::{Connection, WorkQueue};

/// About as long as Linux keeps a closed socket's data for a stalled peer. We cannot leave ours to the
/// kernel, which would discard it at the first credit report from the peer.
const EXIT_TIMEOUT: Duration = Duration::from_secs(120);
const EXIT_WARNING: Duration = Duration::from_secs(3);
const EXIT_POLL_INTERVAL: Duration = Duration::from_micros(500);

/// The VIs of the streams that may have bytes to send.
static OUTPUTS: PerProcess<Lock<FxHashSet<Handle>>> = PerProcess::new();

/// From now on, the process's exit waits for the VI's sends.
pub(super) fn on_open(vi: Handle) {
    static AT_EXIT: Once = Once::new();
    // SAFETY: the handler is a plain function. The C library also calls it before it unloads ours.
    AT_EXIT.call_once(|| _ = unsafe { libc::atexit(await_outputs) });
    OUTPUTS.get().lock().insert(vi);
}

/// The stream's writer has gone, and none of its sends is left.
pub(super) fn on_closed(vi: Handle) {
    OUTPUTS.get().lock().remove(&vi);
}

/// Keeps the connection until its send queue is empty, for as long as that takes. The end of the
/// connection empties the queue too, so a peer that dies leaves nothing behind.
pub(super) fn start(connection: Connection) {
    let vi = connection.live.handle;
    Arc::new(Lingering { vi, connection: Lock::new(Some(connection)) }).wake();
}

/// It needs no thread: it is the send queue's waker, and the queue owns it.
struct Lingering {
    vi: Handle,
    connection: Lock<Option<Connection>>,
}

impl Wake for Lingering {
    fn wake(self: Arc<Self>) {
        let (vi, waker) = (self.vi, Waker::from(self.clone()));
        while let Poll::Ready(found) = provider::poll(vi, WorkQueue::Send, Some(&waker)) {
            if waited(vi, found).is_err() {
                on_closed(vi);
                // This may be the progress thread, which must not wait for a disconnect.
                let connection = self.connection.lock().take();
                return background::tear_down(move || drop(connection));
            }
        }
    }
}

extern "C" fn await_outputs() {
    let (start, mut has_warned) = (Instant::now(), false);
    let vis = OUTPUTS.get().lock().clone();
    for vi in vis {
        while provider::is_sending(vi) && start.elapsed() < EXIT_TIMEOUT {
            if !has_warned && start.elapsed() >= EXIT_WARNING {
                has_warned = true;
                tracing::warn!(
                    target: "vipl::teardown",
                    "the exit waits up to {EXIT_TIMEOUT:?} for a stream whose peer is slow or stopped"
                );
            }
            std::thread::sleep(EXIT_POLL_INTERVAL);
        }
    }
}
