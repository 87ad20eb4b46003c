//! The counts of a side's direct copies, which it keeps in the memory file for its peer to read.
//! The peer is not told of such a copy in any other way.

use std::sync::atomic::Ordering::Relaxed;

use super::channel::Channel;
use crate::os::mapping::Lines;
use crate::transport::direct::{Opcode, Transfer};
use crate::via::stats::RdmaStats;

// The words behind the mark, whose cache line each copy writes anyway.
const WRITES: usize = 1;
const BYTES_WRITTEN: usize = 2;
const READS: usize = 3;
const BYTES_READ: usize = 4;
const ATOMICS: usize = 5;

/// Counts a copy that we have made. `line` starts with our mark.
#[inline(always)]
pub(super) fn count(line: &Lines, transfer: &Transfer<'_>) {
    // Only we write these words, so no locked instruction is needed.
    let add = |index: usize, amount: usize| {
        let word = &line.words(0)[index];
        word.store(word.load(Relaxed).wrapping_add(amount as u64), Relaxed);
    };
    match transfer.opcode {
        // The peer counts a transfer when a frame announces it.
        _ if transfer.announced => {}
        Opcode::Write => {
            add(WRITES, 1);
            add(BYTES_WRITTEN, transfer.remote.len);
        }
        Opcode::Read => {
            add(READS, 1);
            add(BYTES_READ, transfer.remote.len);
        }
        Opcode::Atomic(_) => add(ATOMICS, 1),
        Opcode::Send { .. } => {}
    }
}

/// The copies that the peer says it has made.
pub(super) fn of_peer(channel: &Channel) -> RdmaStats {
    let mark = channel.side.peer().mark();
    let load = |index: usize| channel.memory.word(mark + 8 * index).load(Relaxed);
    RdmaStats {
        writes: load(WRITES),
        bytes_written: load(BYTES_WRITTEN),
        reads: load(READS),
        bytes_read: load(BYTES_READ),
        atomics: load(ATOMICS),
    }
}
