//! How a request finds the process that waits for it: by a bound socket name on one host, and
//! through the user's shared TCP port from another.

pub(super) mod acceptor;
mod admission;
pub(super) mod binding;
pub(super) mod gateway;
mod handoff;
pub(super) mod name;
mod port;
pub(super) mod watch;
