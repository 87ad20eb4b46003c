//! The progress thread of a device.

mod outcome;
mod report;
mod stat;
mod thread;

pub(super) use self::outcome::with_attempt;
pub use self::report::{DeviceReport, ViReport};
pub use self::stat::{ProcessReport, process_reports};
pub(super) use self::thread::{start, stop};
