//! The target's half of direct access: it publishes which regions the peer may touch.
//!
//! The peer sets its mark and then reads the grant. We clear the grant and then read the mark. So
//! either it finds no grant, or we find it at work and wait, which we do under no lock.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Release, SeqCst};

use super::active_copy::ActiveCopy;
use super::channel::Channel;
use super::layout::GRANT_SLOTS;
use crate::transport::direct::Grant;
use crate::via::region::{self, Backing, MemHandle};

/// The size of the socket message about a memory file: a region's handle, then its length. With a
/// descriptor it means "map this", and without one "unmap it".
pub(super) const FILE_NOTICE: usize = 12;

#[inline]
pub(super) fn slot_of(region: MemHandle) -> usize {
    region as usize % GRANT_SLOTS
}

pub(super) struct Grants {
    /// The region in each slot, and whether its file was passed.
    published: [(MemHandle, bool); GRANT_SLOTS],
    collisions: u32,
    /// The peer makes one copy at a time, so only the last that was found can still be under way.
    active_copy: Option<Arc<ActiveCopy>>,
}

impl Grants {
    pub(super) fn new() -> Self {
        Self { published: [(0, false); GRANT_SLOTS], collisions: 0, active_copy: None }
    }

    pub(super) fn has(&self, region: MemHandle) -> bool {
        self.published[slot_of(region)].0 == region
    }

    pub(super) fn publish(&mut self, channel: &Arc<Channel>, grant: Grant) {
        let slot = slot_of(grant.region);
        match self.published[slot].0 {
            0 => {}
            same if same == grant.region => return,
            other => {
                // Two busy regions must not evict each other at every transfer.
                self.collisions = self.collisions.wrapping_add(1);
                if !self.collisions.is_multiple_of(16) {
                    return;
                }
                self.withdraw(channel, other);
            }
        }
        let passed = match region::with(grant.region, |region| region.backing.clone()) {
            Some(Backing::File(file)) => {
                channel.socket.send_with(&notice(grant.region, grant.span.len), &*file).is_ok()
            }
            _ => false,
        };
        let at = channel.side.grant(slot);
        channel.memory.word(at + 8).store(grant.span.address as u64, Release);
        channel.memory.word(at + 16).store(grant.span.len as u64, Release);
        channel
            .memory
            .word(at)
            .store(u64::from(grant.access.bits()) << 32 | u64::from(grant.region), Release);
        self.published[slot] = (grant.region, passed);
    }

    pub(super) fn withdraw(&mut self, channel: &Arc<Channel>, region: MemHandle) {
        if region == 0 || !self.has(region) {
            return;
        }
        let (_, passed) = std::mem::take(&mut self.published[slot_of(region)]);
        channel.memory.word(channel.side.grant(slot_of(region))).store(0, SeqCst);
        let mark = channel.memory.word(channel.side.peer().mark()).load(SeqCst);
        if mark as MemHandle == region {
            self.active_copy = Some(ActiveCopy::track(channel, mark));
        }
        if passed {
            let _ = channel.socket.send(&notice(region, 0));
        }
    }

    pub(super) fn has_active_copy(&mut self) -> bool {
        self.active_copy.take_if(|copy| !copy.holds_up());
        self.active_copy.is_some()
    }

    pub(super) fn withdraw_all(&mut self, channel: &Arc<Channel>) {
        for (region, _) in self.published {
            self.withdraw(channel, region);
        }
    }
}

fn notice(region: MemHandle, len: usize) -> [u8; FILE_NOTICE] {
    let mut bytes = [0; FILE_NOTICE];
    bytes[..4].copy_from_slice(&region.to_le_bytes());
    bytes[4..].copy_from_slice(&(len as u64).to_le_bytes());
    bytes
}
