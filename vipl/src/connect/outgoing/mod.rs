//! Outgoing attempts: a client's request, a peer request, or a resumption.

pub(super) mod attempt;
pub(super) mod dialler;
mod exchange;
mod identity;
mod obstacle;
mod own_binding;
mod redial;
mod search;
