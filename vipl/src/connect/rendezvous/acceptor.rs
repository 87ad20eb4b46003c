//! A listening socket, which leaves its connections queued while there is no room for them.

use std::io;

use crate::connect::context::ConnectContext;
use crate::connect::fd_budget::{Permit, Purpose};
use crate::connect::id::Id;
use crate::connect::tuning::{ACCEPTS_PER_TURN, RETRY};
use crate::os::poller::{QUIET, READABLE, Watched};
use crate::os::socket::{Socket, is_exhaustion};
use crate::via::error::{Error, Result};

pub(crate) struct Acceptor {
    socket: Watched<Socket>,
    owner: Id,
    is_paused: bool,
}

pub(crate) enum Accepted {
    Connection(Socket, Permit),
    Nothing,
    /// Other handshakes have the fds, and the owner is advanced when they are back.
    Later,
    Exhausted(Error),
}

impl Acceptor {
    pub(crate) fn new(cx: &ConnectContext, socket: Socket, owner: Id) -> io::Result<Self> {
        Ok(Self { socket: Watched::new(socket, &cx.poller, owner)?, owner, is_paused: false })
    }

    /// Also ends a pause.
    pub(crate) fn has_connection(&mut self) -> bool {
        if std::mem::take(&mut self.is_paused) {
            self.socket.watch(READABLE);
        }
        self.socket.await_input(0)
    }

    /// It gives no events until it is next asked for a connection.
    pub(crate) fn pause(&mut self) {
        self.socket.watch(QUIET);
        self.is_paused = true;
    }

    pub(crate) fn accept(&mut self, cx: &mut ConnectContext, purpose: Purpose) -> Accepted {
        // The kernel looks for a free fd before it looks for a connection.
        if !self.has_connection() {
            return Accepted::Nothing;
        }
        match cx.open(purpose, self.owner, || self.socket.accept()) {
            Ok(Some((socket, permit))) => Accepted::Connection(socket, permit),
            Ok(None) => {
                self.pause();
                Accepted::Later
            }
            Err(error) if is_exhaustion(&error) => {
                self.pause();
                cx.timers.set(self.owner, cx.now + RETRY);
                Accepted::Exhausted(Error::system("take a connection", &error))
            }
            Err(_) => Accepted::Nothing,
        }
    }

    /// For a binding: passes on the connections that come from our own user.
    pub(crate) fn accept_local(
        &mut self,
        cx: &mut ConnectContext,
        into: &mut Vec<(Socket, Permit)>,
    ) -> Result<()> {
        for _ in 0..ACCEPTS_PER_TURN {
            match self.accept(cx, Purpose::BindingAccept) {
                Accepted::Connection(socket, permit) if socket.is_own_user() => {
                    into.push((socket, permit))
                }
                Accepted::Connection(..) => {}
                Accepted::Nothing | Accepted::Later => break,
                Accepted::Exhausted(error) => return Err(error),
            }
        }
        Ok(())
    }
}
