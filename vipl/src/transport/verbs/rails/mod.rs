//! Several rails under one connection. See docs/transports.md.
//!
//! The rails carry one stream of numbered bytes, so whatever a rail may have lost is simply sent
//! again. They also carry each end's status, by which the two add and give up rails.
//!
//! `connection` is that state machine. It reaches devices and the clock only through `seam`, so
//! its tests simulate both. `device_io` puts it on real QPs, `pipe` gives it to the link, and `stripe`
//! spreads direct transfers over the rails.

mod active;
mod connection;
mod device_io;
mod notice;
mod pipe;
mod rate;
mod seam;
#[cfg(test)]
mod simulator;
mod slot;
mod stream;
mod stripe;
#[cfg(test)]
mod tests;
mod wire;

use self::connection::Rails;
pub(super) use self::pipe::RailsPipe;
use self::seam::{Candidate, Rail, RailIo};
use self::stream::LONGEST;
use self::wire::{MAX_RAILS, RailId};
