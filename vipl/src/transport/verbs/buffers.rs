//! The library's own registered memory. Connections share nearly all of it, as the kernel counts
//! every pinned page against a limit that is 8 MiB unless somebody has raised it.

use std::io;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::sync::{Arc, OnceLock};

use super::sys::{Mr, Pd, Rights, Segment, Srq};
use crate::os::mapping::Mapping;
use crate::os::span::Span;
use crate::os::sync::Lock;

/// The longest message of the pipe.
pub(super) const LARGE: usize = 8 << 10;

/// Each connection has one send buffer of this size to itself. A stopped peer keeps the shared
/// ones that are on their way to it, and must not be able to hold up the others.
pub(super) const SMALL: usize = 1 << 10;

/// How many buffers are registered at a time.
const PER_BLOCK: usize = 16;

const MAX_RECEIVES: usize = 512;
const MAX_SENDS: usize = 256;

/// Marks the id of a request on a shared receive queue. The rest is its buffer's index.
pub(super) const SHARED_RECEIVE: u64 = 1 << 63;

/// How much a device's buffers pin, against the limit on locked memory.
pub(super) struct Budget {
    limit: usize,
    used: AtomicUsize,
}

impl Budget {
    pub(super) fn new(limit: usize) -> Arc<Self> {
        Arc::new(Self { limit, used: 0.into() })
    }

    /// Whether `len` more bytes stay within that fraction of the limit.
    pub(super) fn has_room(&self, len: usize, fraction: usize) -> bool {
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
        let mr = unsafe { Mr::new(pd, mapping.span(), Rights::LOCAL_WRITE) }?;
        budget.used.fetch_add(count * size, Relaxed);
        Ok(Self { mr, mapping, size, budget: budget.clone() })
    }

    #[inline]
    pub(super) fn buffer(&self, index: usize) -> Segment {
        let span: Span = self.mapping.span().skip(index * self.size).take(self.size);
        Segment::new(span, self.mr.local_key)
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

/// A shared receive queue, with its buffers.
///
/// A queue pair that ends in the middle of a message can take a buffer with it: Soft-RoCE never
/// completes that receive, and qedr never says when it is safe to stop waiting for it. Such a
/// buffer shows by being overtaken. It may also just be slow, so it is made up for and not reused.
pub(super) struct SharedReceives {
    pub(super) srq: Arc<Srq>,
    blocks: [OnceLock<Block>; MAX_RECEIVES / PER_BLOCK],
    /// For each buffer that is posted, its place in the order of posting. Otherwise 0.
    places: Box<[AtomicU64]>,
    posted: AtomicU64,
    latest_completed: AtomicU64,
}

impl SharedReceives {
    fn new(pd: &Arc<Pd>, depth: usize) -> io::Result<Self> {
        Ok(Self {
            srq: Srq::new(pd, depth)?,
            blocks: Default::default(),
            places: (0..depth).map(|_| AtomicU64::new(0)).collect(),
            posted: 0.into(),
            latest_completed: 0.into(),
        })
    }

    fn len(&self) -> usize {
        self.blocks.iter().map_while(OnceLock::get).count() * PER_BLOCK
    }

    fn is_full(&self) -> bool {
        self.len() + PER_BLOCK > self.srq.depth
    }

    /// How many buffers have not been overtaken.
    fn working(&self) -> usize {
        let overtaken = 1..self.latest_completed.load(Relaxed);
        let places = self.places[..self.len()].iter();
        places.filter(|place| !overtaken.contains(&place.load(Relaxed))).count()
    }

    fn add(&self, block: Block) -> io::Result<()> {
        let first = self.len();
        self.blocks[first / PER_BLOCK].get_or_init(|| block);
        (first..first + PER_BLOCK).try_for_each(|index| self.post(index))
    }

    #[inline]
    pub(super) fn buffer(&self, index: usize) -> Segment {
        let block = self.blocks[index / PER_BLOCK].get().expect("it has been posted");
        block.buffer(index % PER_BLOCK)
    }

    #[inline]
    pub(super) fn post(&self, index: usize) -> io::Result<()> {
        self.places[index].store(self.posted.fetch_add(1, Relaxed) + 1, Relaxed);
        // SAFETY: the buffer is ours, and is not read until its receive has ended.
        unsafe { self.srq.post(SHARED_RECEIVE | index as u64, self.buffer(index)) }
    }

    #[inline]
    pub(super) fn on_completed(&self, index: usize) {
        self.latest_completed.store(self.places[index].load(Relaxed), Relaxed);
        self.places[index].store(0, Relaxed);
    }
}

/// What the connections of a worker share. It grows with their number, and never with their
/// traffic, so that no message causes a registration.
pub(super) struct SharedBuffers {
    /// `None` on a device without shared receive queues.
    pub(super) receives: Option<SharedReceives>,
    pub(super) large: Arc<Pool>,
    small: Arc<Pool>,
    pub(super) pd: Arc<Pd>,
    pub(super) budget: Arc<Budget>,
    /// Whoever grows the buffers holds this.
    connections: Lock<usize>,
}

impl SharedBuffers {
    pub(super) fn new(pd: &Arc<Pd>, budget: &Arc<Budget>) -> io::Result<Arc<Self>> {
        let limits = pd.context.limits;
        let depth = limits.srq_depth.min(limits.cq_entries / 2).min(MAX_RECEIVES);
        let receives =
            (depth >= 2 * PER_BLOCK).then(|| SharedReceives::new(pd, depth).ok()).flatten();
        let (large, small, connections) = Default::default();
        let buffers =
            Self { receives, large, small, pd: pd.clone(), budget: budget.clone(), connections };
        buffers.grow(0)?;
        Ok(Arc::new(buffers))
    }

    fn block(&self, size: usize) -> io::Result<Block> {
        Block::new(&self.pd, &self.budget, PER_BLOCK, size)
    }

    /// An error means that there are fewer than any connection needs.
    fn grow(&self, connections: usize) -> io::Result<()> {
        let spare =
            || self.budget.can_spare(PER_BLOCK * LARGE).then(|| self.block(LARGE).ok()).flatten();
        if let Some(receives) = &self.receives {
            while receives.len() < 2 * PER_BLOCK {
                receives.add(self.block(LARGE)?)?;
            }
            let block = match receives.working() {
                _ if receives.is_full() => None,
                ..PER_BLOCK => self.block(LARGE).ok(),
                working => (working < 8 * connections).then(spare).flatten(),
            };
            block.map_or(Ok(()), |block| receives.add(block))?;
        }
        match self.large.len() {
            0 => self.large.add(self.block(LARGE)?),
            len if len < MAX_SENDS.min(4 * connections) => {
                spare().into_iter().for_each(|block| self.large.add(block))
            }
            _ => {}
        }
        Ok(())
    }

    /// Counts a connection, and gives it its own send buffer.
    pub(super) fn join(&self) -> io::Result<Lease> {
        let mut connections = self.connections.lock();
        self.grow(*connections + 1)?;
        loop {
            if let Some(lease) = self.small.take() {
                *connections += 1;
                return Ok(lease);
            }
            self.small.add(self.block(SMALL)?);
        }
    }

    /// Its queue pair is gone, perhaps with a buffer.
    pub(super) fn leave(&self) {
        let mut connections = self.connections.lock();
        *connections -= 1;
        let _ = self.grow(0);
    }
}

/// What an end can receive.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Window {
    pub(super) credits: usize,
    pub(super) message_size: usize,
}

impl Window {
    /// The window of a connection that is not short of memory.
    pub(super) const FULL: Self = Self { credits: 16, message_size: LARGE };

    /// Two more than the credits, for messages that only return credits.
    pub(super) fn buffers(self) -> usize {
        self.credits + 2
    }

    /// For a connection with receive buffers of its own: the less memory is left, the fewer.
    pub(super) fn affordable(budget: &Budget, queue_depth: usize) -> Self {
        let choices = [(Self::FULL, 8), (Self { credits: 6, message_size: 2 * SMALL }, 4)];
        let fits = |&(window, fraction): &(Self, usize)| {
            budget.has_room(window.buffers() * window.message_size, fraction)
        };
        let least = Self { credits: 2, message_size: SMALL };
        let window = choices.into_iter().find(fits).map_or(least, |(window, _)| window);
        Self { credits: window.credits.min(queue_depth.saturating_sub(2).max(1)), ..window }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_thousand_connections_with_their_own_buffers_fit_the_default_limit() {
        let budget = Budget::new(8 << 20);
        let mut windows = (0..1000).map(|_| {
            let window = Window::affordable(&budget, 1024);
            budget.used.fetch_add(window.buffers() * window.message_size + SMALL, Relaxed);
            window
        });
        assert_eq!(windows.next(), Some(Window::FULL));
        assert!(windows.all(|window| window.message_size >= SMALL));
        assert!(budget.has_room(4 * PER_BLOCK * LARGE, 1));
    }

    #[test]
    fn credits_fit_a_shallow_queue() {
        assert_eq!(Window::affordable(&Budget::new(usize::MAX), 8).buffers(), 8);
    }
}
