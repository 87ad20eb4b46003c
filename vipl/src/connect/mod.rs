//! Making connections: addresses, names, rendezvous and admission. See docs/protocol.md.

pub(crate) mod address;
pub(crate) mod backlog;
mod call;
mod claim;
pub(crate) mod device;
mod dial;
pub(crate) mod handshake;
#[cfg(test)]
mod handshake_tests;
pub(crate) mod hosts;
pub(crate) mod key;
mod line;
pub(crate) mod manager;
pub(crate) mod message;
pub(crate) mod names;
mod port;
#[cfg(test)]
mod race_tests;
pub(crate) mod request;
mod vigil;
