//! Making connections: addresses, names, rendezvous and admission. See docs/protocol.md.
//!
//! Start at `manager`. It owns the attempts of a device, `outgoing` and `incoming`, and passes
//! requests between them and the sockets of `rendezvous`. Each runs a `handshake`.
//!
//! | Word | Meaning |
//! |---|---|
//! | binding | The abstract Unix socket at which a waiter listens. |
//! | the port | The TCP port that all of a user's processes on a host share. |
//! | dial | To open a TCP connection to the port. |
//! | greeting | A listener's first packet. It shows that a process runs there, and not only a kernel. |
//! | hold | The time for which a request is kept, in case a waiter comes. |
//! | fallback | A try at this host's own port, for a waiter whose binding belongs to another user. |
//! | rival | Another process that waits on the same discriminator. |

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
