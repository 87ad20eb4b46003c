//! What a VI reports of its work.

use super::connection::Connection;
use super::state::Vi;
use crate::link::Activity;
use crate::via::attributes::ViState;
use crate::via::stats::{Stats, count_ends};

impl Vi {
    /// It leaves out the NIC's registrations.
    pub(crate) fn stats(&mut self) -> Stats {
        let mut counters = self.endpoint.counters;
        if let Some(link) = self.connection.link() {
            link.count_direct(&mut counters);
        }
        let mut ended = self.earlier_ends.clone();
        if let Some(reason) = self.close_reason() {
            count_ends(&mut ended, reason, 1);
        }
        Stats {
            sent: counters.sent - counters.issued.operations(),
            bytes_sent: counters.bytes_sent,
            received: counters.received,
            bytes_received: counters.bytes_received,
            issued: counters.issued,
            served: counters.served,
            served_is_partial: counters.served_is_partial,
            errors: counters.errors,
            ended,
            sends_in_flight: self.endpoint.send.unfinished() as u64,
            receives_posted: self.endpoint.recv.unfinished() as u64,
            connected: (self.connection.state() == ViState::Connected).into(),
            ..Stats::default()
        }
    }

    /// See `Link::ping`.
    pub(crate) fn ping(&mut self) -> Option<Activity> {
        let Connection::Connected(open) = &mut self.connection else { return None };
        let activity = open.link.ping(&self.endpoint);
        // The pipe may need a timer for its new output.
        self.watch();
        activity
    }
}
