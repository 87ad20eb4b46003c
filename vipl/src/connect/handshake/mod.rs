//! The handshake, as two state machines without I/O or clocks. See docs/protocol.md.
//!
//! On a Unix socket the kernel vouches for the peer. On TCP, the preamble and the challenge are a
//! Noise handshake that proves the key at both ends, and every later packet is a Noise message.
//!
//! The client is connected once it confirms an accept, and the server once it has the confirmation.
//! Either may give up before that just by hanging up, so neither is left connected alone.

mod client;
pub(crate) mod message;
mod noise;
mod server;
#[cfg(any(test, feature = "fuzzing"))]
pub(crate) mod simulation;
#[cfg(test)]
mod tests;

pub(crate) use self::client::{ClientEvent, ClientHandshake};
pub(crate) use self::server::{AuthenticatedRequest, ServerEvent, ServerHandshake, Unproven};
use crate::transport::setup::{Medium, TransportKind};
use crate::via::attributes::{Transport, ViAttributes};

/// What a server accepts a request with.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Terms {
    pub(crate) transport: Transport,
    /// The server's.
    pub(crate) attributes: ViAttributes,
    /// The server's process id.
    pub(crate) pid: u32,
    /// Whether what follows the handshake on its socket is encrypted.
    pub(crate) encrypts: bool,
}

impl Terms {
    /// Whether the connection's data is encrypted, which it can be only on the socket.
    pub(crate) fn encrypts_data(&self) -> bool {
        self.encrypts
            && TransportKind::of(self.transport).is_ok_and(|kind| kind.medium == Medium::Socket)
    }
}

/// How far a request has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Progress {
    /// No waiter has it yet.
    Held,
    /// A waiter has it, and it is the server's turn to offer or accept.
    Taken,
    /// The client owes an answer.
    Offered,
    Accepted,
}
