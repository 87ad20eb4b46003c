//! Making connections: addresses, names, rendezvous and admission. See docs/protocol.md.
//!
//! Start at `manager`. It owns the attempts of a device, `outgoing` and `incoming`, and passes
//! requests between them and the sockets of `rendezvous`. Each runs a `handshake`.

mod accepting;
pub(crate) mod backlog;
mod context;
mod fd_budget;
pub(crate) mod handshake;
pub(crate) mod id;
mod incoming;
pub(crate) mod key;
mod key_loader;
pub(crate) mod manager;
pub(crate) mod names;
mod outgoing;
#[cfg(test)]
mod race_tests;
mod rendezvous;
pub(crate) mod request;
mod socket;
mod timers;
mod transports;
mod tuning;
