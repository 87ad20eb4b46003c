//! What `stats()` and `vipl stat` ask of a link, beyond its VI's counters.

use super::counters::Counters;
use super::endpoint::Endpoint;
use super::frame::{Header, kind};
use super::state::{Link, LinkState};

/// Numbers that `vipl stat` reads several times, to see whether they change.
#[derive(Clone, Copy, Debug, serde::Serialize, serde::Deserialize)]
pub struct Activity {
    /// It changes whenever something comes from the peer after a ping.
    pub input: u64,
    /// It changes while the pipe takes data, or descriptors of the send queue finish.
    pub output: u64,
    /// It changes while bytes leave this host, pings included.
    pub departed: u64,
}

impl Link {
    /// Adds the peer's RDMA that has bypassed the present pipe. The VI's own counters get it once,
    /// when direct access over that pipe ends.
    pub(crate) fn count_direct(&mut self, counters: &mut Counters) {
        if let LinkState::Open { pipe, .. } | LinkState::Revoking { pipe, .. } = &mut self.state {
            counters.served_is_partial |= pipe.key_exchange().is_some();
            if let Some(pipe) = pipe.published_grants() {
                counters.served.add(pipe.served());
            }
        }
    }

    /// Asks the peer for a sign of life, unless it has been silent since we last asked. In the middle
    /// of a frame there is no need, as a peer that runs takes the rest. `None` during a pause or an end.
    pub(crate) fn ping(&mut self, endpoint: &Endpoint) -> Option<Activity> {
        let output = self.output_mark(endpoint);
        let LinkState::Open { pipe, pause: None } = &mut self.state else { return None };
        if self.pinged_at != Some(self.inputs)
            && !self.sender.is_writing()
            && self.sender.write_control(pipe, Header::new(kind::PING), &[])
        {
            pipe.flush();
            self.pinged_at = Some(self.inputs);
        }
        let departed = pipe.batched().map_or(0, |pipe| pipe.departed());
        Some(Activity { input: self.inputs, output, departed })
    }
}
