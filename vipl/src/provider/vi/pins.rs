//! Taking memory away from a VI.

use super::state::Vi;
use super::wakeup::MAX_PINS;
use crate::link::endpoint::Endpoint;
use crate::via::region::MemHandle;

impl Vi {
    /// See `Link::quiesce`.
    pub(crate) fn quiesce(&mut self, region: Option<MemHandle>) -> bool {
        let Some(link) = self.connection.link() else { return true };
        let is_quiet = link.quiesce(region);
        // The transfers that were held back must be started again.
        if link.has_output(&self.endpoint) {
            self.watch();
        }
        is_quiet
    }

    pub(crate) fn has_active_copy(&mut self) -> bool {
        self.connection.link().is_some_and(|link| link.has_active_copy())
    }

    /// Gives up the pin on one region or on all, and applies `change` before anything is pinned again.
    pub(crate) fn unpin(&mut self, region: Option<MemHandle>, change: impl FnOnce(&mut Endpoint)) {
        let release = |endpoint: &mut Endpoint| {
            match region {
                Some(region) => endpoint.pins.release(region),
                None => endpoint.pins.release_all(),
            }
            change(endpoint);
        };
        let Some(link) = self.connection.link() else { return release(&mut self.endpoint) };
        link.unpin(&mut self.endpoint, region, release);
        // The pipe may have collected events while it waited for the device.
        if link.has_output(&self.endpoint) {
            self.watch();
        }
    }

    pub(super) fn prune_pins(&mut self) {
        if self.endpoint.pins.len() > MAX_PINS {
            for region in self.endpoint.pins.handles() {
                if !self.connection.link().is_some_and(|link| link.relies_on(region)) {
                    self.endpoint.pins.release(region);
                }
            }
        }
    }
}
