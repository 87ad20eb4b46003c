//! The progress thread of a device.

mod outcome;
mod stat;
mod thread;

pub(super) use self::outcome::with_attempt;
pub use self::stat::{ProcessReport, ViReport, process_reports};
pub(super) use self::thread::{start, stop};
