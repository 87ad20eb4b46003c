//! The pipe's part in direct access, as initiator and as target.

use std::sync::atomic::Ordering::Release;
use std::time::Instant;

use super::doorbell::INPUT;
use super::non_temporal::LAPS_PER_PULL;
use super::pull_slot::Extent;
use super::ring::SHORT;
use super::{ShmPipe, layout, tally};
use crate::heuristic::Heuristic;
use crate::os::span::Span;
use crate::transport::direct::{Direct, DirectAccess, Grant, PublishedGrants, Transfer};
use crate::transport::pipe::Pipe;
use crate::via::region::MemHandle;
use crate::via::stats::RdmaStats;

/// Two copies of a shorter payload stay in the cores' own caches, and overlap. A pull is then no quicker.
const SHORTEST_PULL: usize = 256 << 10;

impl DirectAccess for ShmPipe {
    #[inline(always)]
    unsafe fn start(&mut self, transfer: &Transfer<'_>) -> Direct {
        self.backoff.on_send();
        let possible = !self.hung_up;
        // SAFETY: as the caller promises.
        if possible && unsafe { self.remote.transfer(&self.channel, transfer) } {
            tally::count(&self.tally, transfer);
            Direct::Done
        } else {
            Direct::No
        }
    }

    fn relies_on(&self, region: MemHandle) -> bool {
        self.grants.has(region)
    }

    fn revoke(&mut self, region: Option<MemHandle>) {
        self.pull_source.close();
        match region {
            Some(region) => self.grants.revoke(&self.channel, region),
            None => self.grants.revoke_all(&self.channel),
        }
    }
}

impl PublishedGrants for ShmPipe {
    #[inline(always)]
    fn set_landed(&mut self, requests: u64) {
        // Pairs with the acquire in `RemoteAccess::transfer`.
        self.landed.word(0).store(requests, Release);
    }

    #[inline(always)]
    fn is_mapped(&self, region: MemHandle) -> bool {
        self.remote.file(region).is_some()
    }

    fn publish(&mut self, grant: Grant) {
        self.grants.publish(&self.channel, grant);
    }

    fn allow_pull(&mut self, region: MemHandle, file: Span, payload: Span) {
        // The ring lets a send complete while its reader is still asleep.
        if payload.len >= SHORTEST_PULL
            && Heuristic::Pulls.is_on()
            && !self.doorbell.is_armed(INPUT)
            && self.non_temporal.allows_pull(self.writer.bulk_lap(), Instant::now)
            && self.grants.share_file(&self.channel, region, file.len)
            && self.reserve(SHORT).is_some()
        {
            let offset = payload.address - file.address;
            let payload = Extent { region, offset, len: payload.len };
            self.pull_source.start(self.writer.position(), payload);
            self.writer.count_as_bulk(payload.len.min(LAPS_PER_PULL * layout::BULK_LEN));
        }
    }

    fn is_pulled(&self) -> bool {
        self.pull_source.is_complete()
    }

    fn served(&self) -> RdmaStats {
        tally::of_peer(&self.channel)
    }

    fn has_active_copy(&mut self) -> bool {
        self.grants.has_active_copy()
    }
}
