//! Making connections: addresses, names, rendezvous and admission. See docs/protocol.md.

pub(crate) mod address;
mod call;
mod claim;
mod dial;
pub(crate) mod handshake;
#[cfg(test)]
mod handshake_tests;
pub(crate) mod hosts;
pub(crate) mod inbox;
pub(crate) mod key;
mod line;
pub(crate) mod message;
pub(crate) mod names;
pub(crate) mod order;
mod port;
#[cfg(test)]
mod race_tests;
pub(crate) mod station;
pub(crate) mod switchboard;
mod vigil;
