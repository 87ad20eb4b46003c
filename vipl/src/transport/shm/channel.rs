//! The memory and the socket of one connection.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::grant_table::GrantTable;
use super::layout::Side;
use super::pull_slot::PullSlot;
use crate::os::mapping::Mapping;
use crate::os::socket::Socket;

pub(super) struct Channel {
    pub(super) memory: Arc<Mapping>,
    pub(super) socket: Arc<Socket>,
    pub(super) side: Side,
}

impl Channel {
    pub(super) fn new(memory: Arc<Mapping>, socket: Arc<Socket>, side: Side) -> Self {
        // The peer looks only once it has had a record of ours, which orders this.
        memory.word(side.mapped_at()).store(memory.span().address as u64, Relaxed);
        Self { memory, socket, side }
    }

    /// Where the peer has mapped the file.
    pub(super) fn peer_mapping(&self) -> usize {
        self.memory.word(self.side.peer().mapped_at()).load(Relaxed) as usize
    }

    pub(super) fn pull_slot_of(&self, writer: Side) -> PullSlot {
        PullSlot { memory: self.memory.clone(), offset: writer.pull_slot() }
    }

    pub(super) fn grants_of(&self, target: Side) -> GrantTable {
        GrantTable {
            memory: self.memory.clone(),
            grants: target.grants(),
            mark: target.peer().mark(),
        }
    }
}
