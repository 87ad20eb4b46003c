//! What is logged of rails, on any transport.

use crate::via::error::{forget_warning, is_new_warning};

/// However many VIs share a rail, each of its outages is logged once.
pub(crate) fn log_failover(rail: &str, why: &str) {
    if is_new_warning(rail) {
        tracing::warn!(target: "vipl::rails", "the rail {rail} is down, as {why}; the others carry on");
    }
}

pub(crate) fn log_up(rail: &str) {
    if forget_warning(rail) {
        tracing::info!(target: "vipl::rails", "the rail {rail} is used again");
    }
}

pub(crate) const UNANSWERED: &str = "its packets go unanswered";
