//! Puts the state machine of `transport::rails` on real queue pairs, and stripes direct transfers.

mod driver;
mod notice;
mod pipe;
mod stripe;

pub(super) use self::pipe::RailsPipe;
