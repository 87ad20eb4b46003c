//! Waits for a name to be bound, by event, so that hundreds of early requests cost nothing.
//!
//! The first to wait listens on two names. Whoever makes the binding connects to the first. Others
//! who wait connect to the second, where they are never accepted, and so are hung up on when the
//! first one leaves. If that one is stopped, the others still try again on a slow timer.

use std::time::Duration;

use crate::connect::context::ConnectContext;
use crate::connect::id::Id;
use crate::connect::tuning::{POLL, RETRY};
use crate::os::poller::Watched;
use crate::os::socket::Socket;

#[derive(Default)]
pub(crate) struct BindingWatch(Option<Sockets>);

struct Sockets {
    events: Watched<Socket>,
    _followers: Option<Socket>,
}

impl BindingWatch {
    /// Has `id` advanced when `name` is bound, if that can be arranged, and says when to try the
    /// name anyway. It may have been bound just before, so it must be tried once more now.
    pub(crate) fn renew(&mut self, cx: &ConnectContext, name: &str, id: Id) -> Duration {
        if self.0.as_ref().is_none_or(|sockets| sockets.events.await_input(0)) {
            self.0 = None;
            if !cx.fds.has_spare() {
                return RETRY;
            }
            self.0 = Self::open(cx, name, id);
        }
        if self.0.is_some() { RETRY } else { POLL }
    }

    fn open(cx: &ConnectContext, name: &str, id: Id) -> Option<Sockets> {
        let queue = format!("{name}/queue");
        let (socket, followers) = match Socket::listen_local(&format!("{name}/bell")) {
            Ok(bell) => (bell, Socket::listen_local(&queue).ok()),
            Err(_) => (Socket::connect_local(&queue).ok()?, None),
        };
        Some(Sockets { events: Watched::new(socket, &cx.poller, id).ok()?, _followers: followers })
    }

    pub(crate) fn is_active(&self) -> bool {
        self.0.is_some()
    }

    /// Tells those who wait that the name has been bound.
    pub(crate) fn notify(name: &str) {
        let _ = Socket::connect_local(&format!("{name}/bell"));
    }
}
