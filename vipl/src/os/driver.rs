//! An executor's own I/O driver, which can watch a socket in place of our poller.

use std::sync::Arc;
use std::task::Waker;

use super::socket::Socket;

/// A socket's registration with a driver.
pub(crate) trait Driver: Send + Sync {
    /// Whether it is the driver of the calling thread's executor.
    fn is_current(&self) -> bool;

    /// Has `waker`, and no earlier one, called at the socket's next input. It may run the waker,
    /// so no lock may be held.
    fn watch(&self, waker: &Waker) -> Watching;
}

#[derive(Clone, Copy, PartialEq, Eq)]
#[cfg_attr(not(feature = "tokio"), expect(dead_code))]
pub(crate) enum Watching {
    Quiet,
    /// Input has come since the last call.
    AfterInput,
    /// The driver has shut down, or would report a hang-up for ever.
    Unable,
}

/// Registers a socket with the driver of the calling thread's executor, if it has one.
pub(crate) type Register = fn(&Arc<Socket>) -> Option<Arc<dyn Driver>>;

#[cfg(feature = "tokio")]
pub(crate) mod tokio {
    use std::sync::Arc;
    use std::task::{Context, Poll, Waker};

    use tokio::io::Interest;
    use tokio::io::unix::AsyncFd;
    use tokio::runtime::{Handle, Id};

    use super::{Driver, Socket, Watching};

    struct TokioDriver {
        socket: AsyncFd<Arc<Socket>>,
        runtime: Id,
    }

    /// It panics in a runtime without I/O, as tokio's own sockets do.
    pub(crate) fn register(socket: &Arc<Socket>) -> Option<Arc<dyn Driver>> {
        let (runtime, socket) = (Handle::try_current().ok()?.id(), socket.clone());
        // SAFETY: the registration owns the socket, which so stays open under the same number.
        let socket = unsafe { AsyncFd::register_with_interest(socket, Interest::READABLE) }.ok()?;
        Some(Arc::new(TokioDriver { socket, runtime }))
    }

    impl Driver for TokioDriver {
        fn is_current(&self) -> bool {
            Handle::try_current().is_ok_and(|runtime| runtime.id() == self.runtime)
        }

        fn watch(&self, waker: &Waker) -> Watching {
            // Readiness is cleared until the driver takes the waker. A hang-up can never be cleared.
            for watching in [Watching::Quiet, Watching::AfterInput, Watching::AfterInput] {
                match self.socket.poll_read_ready(&mut Context::from_waker(waker)) {
                    Poll::Pending => return watching,
                    Poll::Ready(Ok(mut ready)) => ready.clear_ready(),
                    Poll::Ready(Err(_)) => break,
                }
            }
            Watching::Unable
        }
    }
}
