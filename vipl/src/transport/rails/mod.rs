//! Several rails under one connection, as a state machine with no device and no clock of its own.
//! See docs/rails.md.
//!
//! The rails carry one stream of numbered bytes, so whatever a rail may have lost is simply sent
//! again. They also carry each end's status, by which the two add and give up rails.

mod active;
mod connection;
mod rate;
mod seam;
#[cfg(test)]
mod simulator;
mod slot;
mod stream;
#[cfg(test)]
mod tests;
mod wire;

#[cfg(feature = "verbs")]
pub(crate) use self::connection::RailId;
pub(crate) use self::connection::{Rails, Role};
pub(crate) use self::seam::{Candidate, Driver, Port, Rail};
pub(crate) use self::stream::LONGEST;
#[cfg(feature = "verbs")]
pub(crate) use self::wire::MAX_RAILS;
