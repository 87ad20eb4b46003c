//! When to spin, yield, arm, tick and sleep. Nothing here has a clock, a lock or a pipe: each part
//! is told what happened, and says what to do.

pub(super) mod arming;
pub(super) mod batching;
pub(super) mod cq_activity;
pub(super) mod loss_report;
pub(super) mod pacing;
pub(super) mod spin;
pub(super) mod tick;
