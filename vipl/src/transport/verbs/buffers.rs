//! The library's own registered memory. The kernel counts every pinned page against a limit that is
//! 8 MiB unless somebody has raised it. So connections share their send buffers, and get fewer
//! receive buffers as that limit comes near.

use std::io;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use super::sys::{Mr, Pd, Rights, Segment};
use crate::os::mapping::Mapping;
use crate::os::sync::Lock;

/// The longest message of the pipe.
pub(super) const LARGE: usize = 8 << 10;

/// Each connection has one send buffer of this size to itself. A stopped peer keeps the shared
/// ones that are on their way to it, and must not be able to hold up the others.
pub(super) const SMALL: usize = 1 << 10;

/// Behind a connection's own send buffer, this much holds the messages that have no data.
const SMALL_TAIL: usize = 64;

/// How many send buffers are registered at a time, and how many large ones a worker has at most.
const PER_BLOCK: usize = 16;
const MAX_LARGE: usize = 256;

/// Without a limit on locked memory, the buffers of thousands of connections still stay within this.
const MOST_PINNED: usize = 1 << 30;

/// How much a device's buffers pin, against the limit on locked memory.
pub(super) struct Budget {
    limit: usize,
    used: AtomicUsize,
}

impl Budget {
    pub(super) fn new(limit: usize) -> Arc<Self> {
        Arc::new(Self { limit: limit.min(MOST_PINNED), used: 0.into() })
    }

    /// Whether `len` more bytes stay within that fraction of the limit.
    fn has_room(&self, len: usize, fraction: usize) -> bool {
        self.used.load(Relaxed) + len <= self.limit / fraction
    }

    /// Buffers that only add speed leave most of the limit to connections and to the program.
    pub(super) fn can_spare(&self, len: usize) -> bool {
        self.has_room(len, 4)
    }
}

/// Buffers of one size, in one registration.
pub(super) struct Block {
    mr: Mr,
    mapping: Mapping,
    pub(super) size: usize,
    budget: Arc<Budget>,
}

impl Block {
    pub(super) fn new(
        pd: &Arc<Pd>,
        budget: &Arc<Budget>,
        count: usize,
        size: usize,
    ) -> io::Result<Self> {
        let mapping = Mapping::private(count * size)?;
        // SAFETY: the memory is ours, and outlives the registration.
        let mr = unsafe { Mr::new(pd, mapping.span(), None, Rights::LOCAL_WRITE) }?;
        budget.used.fetch_add(mapping.span().len, Relaxed);
        Ok(Self { mr, mapping, size, budget: budget.clone() })
    }

    #[inline]
    pub(super) fn buffer(&self, index: usize) -> Segment {
        let address = self.mapping.span().address + index * self.size;
        Segment::new(address, self.size, self.mr.local_key)
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        self.budget.used.fetch_sub(self.mapping.span().len, Relaxed);
    }
}

/// Send buffers of one size.
#[derive(Default)]
pub(super) struct Pool {
    free: Lock<Vec<Segment>>,
    blocks: Lock<Vec<Block>>,
}

impl Pool {
    fn add(&self, block: Block) {
        self.free.lock().extend((0..PER_BLOCK).map(|index| block.buffer(index)));
        self.blocks.lock().push(block);
    }

    fn len(&self) -> usize {
        self.blocks.lock().len() * PER_BLOCK
    }

    pub(super) fn is_exhausted(&self) -> bool {
        self.free.lock().is_empty()
    }

    pub(super) fn take(self: &Arc<Self>) -> Option<Lease> {
        Some(Lease { buffer: self.free.lock().pop()?, pool: self.clone() })
    }
}

/// A buffer, which goes back to its pool when this is dropped.
pub(super) struct Lease {
    pub(super) buffer: Segment,
    pool: Arc<Pool>,
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.pool.free.lock().push(self.buffer);
    }
}

/// The send buffers of a worker's connections. They grow with the number of connections, and never
/// with their traffic, so that no message causes a registration.
pub(super) struct SendBuffers {
    pub(super) large: Arc<Pool>,
    small: Arc<Pool>,
    pub(super) pd: Arc<Pd>,
    pub(super) budget: Arc<Budget>,
}

impl SendBuffers {
    pub(super) fn new(pd: &Arc<Pd>, budget: &Arc<Budget>) -> io::Result<Arc<Self>> {
        let (pd, budget) = (pd.clone(), budget.clone());
        let buffers = Self { large: Arc::default(), small: Arc::default(), pd, budget };
        buffers.large.add(buffers.block(LARGE)?);
        Ok(Arc::new(buffers))
    }

    fn block(&self, size: usize) -> io::Result<Block> {
        Block::new(&self.pd, &self.budget, PER_BLOCK, size)
    }

    /// Gives a new connection its own send buffer, and adds shared ones if it is one of many.
    pub(super) fn join(&self) -> io::Result<Lease> {
        let lease = loop {
            match self.small.take() {
                Some(lease) => break lease,
                None => self.small.add(self.block(SMALL + SMALL_TAIL)?),
            }
        };
        let connections = self.small.len() - self.small.free.lock().len();
        if self.large.len() < MAX_LARGE.min(4 * connections)
            && self.budget.can_spare(PER_BLOCK * LARGE)
            && let Ok(block) = self.block(LARGE)
        {
            self.large.add(block);
        }
        Ok(lease)
    }
}

/// What an end can receive. Each credit has a buffer of the connection's own behind it, so a message
/// never finds the receiver not ready.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Window {
    pub(super) credits: usize,
    pub(super) message_size: usize,
}

impl Window {
    /// The window of a connection that is not short of memory. It covers 5 µs at 200 Gb/s.
    pub(super) const FULL: Self = Self { credits: 16, message_size: LARGE };
    const MODEST: Self = Self { credits: 6, message_size: 2 * SMALL };
    pub(super) const LEAST: Self = Self { credits: 2, message_size: SMALL };

    /// Two more than the credits, for messages that only return credits.
    pub(super) const fn buffers(self) -> usize {
        self.credits + 2
    }

    fn bytes(self) -> usize {
        self.buffers() * self.message_size
    }

    /// The less of the budget is left, the smaller it is.
    pub(super) fn affordable(budget: &Budget) -> Self {
        if budget.can_spare(Self::FULL.bytes()) {
            Self::FULL
        } else if budget.has_room(Self::MODEST.bytes(), 3) {
            Self::MODEST
        } else {
            Self::LEAST
        }
    }

    /// As much of it as a receive queue of that depth holds.
    pub(super) fn within(self, queue_depth: usize) -> Self {
        Self { credits: self.credits.min(queue_depth.saturating_sub(2).max(1)), ..self }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_thousand_connections_fit_the_default_limit() {
        let budget = Budget::new(8 << 20);
        for connection in 0..1000 {
            let window = Window::affordable(&budget);
            assert!(window == Window::FULL || connection >= 10);
            budget.used.fetch_add(window.bytes() + SMALL + SMALL_TAIL, Relaxed);
        }
        assert!(budget.has_room(4 * PER_BLOCK * LARGE, 1));
    }

    #[test]
    fn credits_fit_a_shallow_queue() {
        assert_eq!(Window::FULL.within(8).buffers(), 8);
    }
}
