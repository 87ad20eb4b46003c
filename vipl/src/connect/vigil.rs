//! Waits for a claim to appear, by event, so that hundreds of early requests cost nothing.
//!
//! The first to wait listens on two names. Whoever makes the claim connects to the first. Others
//! who wait connect to the second, where they are never accepted, and so are hung up on when the
//! first one leaves. If that one is stopped, the others still try again on a slow timer.

use std::sync::Arc;
use std::time::Duration;

use crate::os::poller::{Poller, Token, Watched};
use crate::os::socket::Socket;

pub(super) struct Vigil {
    socket: Watched<Socket>,
    _followers: Option<Socket>,
}

impl Vigil {
    /// Makes sure of a vigil on `claim`, if one can be had, and says when to try the claim anyway.
    /// The caller must try it once more after this.
    pub(super) fn keep(
        vigil: &mut Option<Self>,
        claim: &str,
        poller: &Arc<Poller>,
        token: Token,
    ) -> Duration {
        if vigil.as_ref().is_none_or(|vigil| vigil.socket.await_input(0)) {
            *vigil = None;
            *vigil = Self::new(claim, poller, token);
        }
        Duration::from_millis(if vigil.is_some() { 50 } else { 1 })
    }

    fn new(claim: &str, poller: &Arc<Poller>, token: Token) -> Option<Self> {
        let queue = format!("{claim}/queue");
        let (socket, followers) = match Socket::listen_local(&format!("{claim}/bell")) {
            Ok(bell) => (bell, Socket::listen_local(&queue).ok()),
            Err(_) => (Socket::connect_local(&queue).ok()?, None),
        };
        Some(Self { socket: Watched::new(socket, poller, token).ok()?, _followers: followers })
    }

    /// Tells those who wait that the claim has been made.
    pub(super) fn end(claim: &str) {
        let _ = Socket::connect_local(&format!("{claim}/bell"));
    }
}
