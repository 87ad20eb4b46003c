//! The target's half of direct access: it publishes which regions the peer may touch.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::active_copy::ActiveCopy;
use super::channel::Channel;
use super::grant_table::{GRANT_SLOTS, GrantTable, slot_of};
use crate::os::cross_memory::{KEEPS_ORDER, landmark};
use crate::transport::direct::Grant;
use crate::via::region::{self, Backing, MemHandle};

/// The size of the socket message about a memory file: a region's handle, then its length. With a
/// descriptor it means "map this", and without one "unmap it".
pub(super) const FILE_NOTICE: usize = 12;

/// Two busy regions with one slot must not evict each other at every transfer, but once in so many.
const COLLISIONS_PER_EVICTION: u32 = 16;

/// What the peer has been given of one region.
#[derive(Clone, Copy, Default)]
struct Slot {
    /// 0 if the slot is free.
    region: MemHandle,
    has_file: bool,
    has_grant: bool,
}

pub(super) struct Grants {
    table: GrantTable,
    slots: [Slot; GRANT_SLOTS],
    collisions: u32,
    /// The peer makes one copy at a time, so only the last that was found can still be under way.
    active_copy: Option<Arc<ActiveCopy>>,
}

impl Grants {
    pub(super) fn new(channel: &Channel) -> Self {
        let table = channel.grants_of(channel.side);
        Self { table, slots: [Slot::default(); GRANT_SLOTS], collisions: 0, active_copy: None }
    }

    pub(super) fn has(&self, region: MemHandle) -> bool {
        self.slots[slot_of(region)].region == region
    }

    /// Gives a region its slot, which is free, and passes its file to the peer if it has one.
    fn occupy(&mut self, channel: &Channel, region: MemHandle, len: usize) {
        let has_file = match region::with(region, |region| region.backing.clone()) {
            Some(Backing::File(file)) => {
                channel.socket.send_with(&notice(region, len), &*file).is_ok()
            }
            _ => false,
        };
        self.slots[slot_of(region)] = Slot { region, has_file, has_grant: false };
    }

    /// Whether the peer was given the region's file before this call. If not, it may get it now.
    pub(super) fn share_file(&mut self, channel: &Channel, region: MemHandle, len: usize) -> bool {
        let slot = self.slots[slot_of(region)];
        if slot.region == 0 {
            self.occupy(channel, region, len);
        }
        slot.region == region && slot.has_file
    }

    pub(super) fn publish(&mut self, channel: &Channel, grant: Grant) {
        let index = slot_of(grant.region);
        let holder = self.slots[index].region;
        if holder != grant.region {
            if holder != 0 {
                self.collisions = self.collisions.wrapping_add(1);
                if !self.collisions.is_multiple_of(COLLISIONS_PER_EVICTION) {
                    return;
                }
                self.revoke(channel, holder);
            }
            self.occupy(channel, grant.region, grant.span.len);
        }
        if self.slots[index].has_grant {
            return;
        }
        if KEEPS_ORDER {
            // The release that publishes the grant orders this too.
            channel.memory.word(channel.side.landmark()).store(landmark() as u64, Relaxed);
        }
        self.table.publish(grant.region, grant.access.bits(), grant.span);
        self.slots[index].has_grant = true;
    }

    pub(super) fn revoke(&mut self, channel: &Channel, region: MemHandle) {
        if region == 0 || !self.has(region) {
            return;
        }
        let slot = std::mem::take(&mut self.slots[slot_of(region)]);
        if slot.has_grant
            && let Some(mark) = self.table.revoke(region)
        {
            self.active_copy = Some(ActiveCopy::track(self.table.clone(), mark, &channel.socket));
        }
        if slot.has_file {
            let _ = channel.socket.send(&notice(region, 0));
        }
    }

    pub(super) fn revoke_all(&mut self, channel: &Channel) {
        for slot in self.slots {
            self.revoke(channel, slot.region);
        }
    }

    pub(super) fn has_active_copy(&mut self) -> bool {
        if self.active_copy.as_ref().is_some_and(|copy| !copy.holds_up()) {
            self.active_copy = None;
        }
        self.active_copy.is_some()
    }
}

fn notice(region: MemHandle, len: usize) -> [u8; FILE_NOTICE] {
    let mut bytes = [0; FILE_NOTICE];
    bytes[..4].copy_from_slice(&region.to_le_bytes());
    bytes[4..].copy_from_slice(&(len as u64).to_le_bytes());
    bytes
}
