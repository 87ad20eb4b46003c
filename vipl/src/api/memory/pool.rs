//! Pools of buffers.

use std::collections::BTreeMap;
use std::fmt;
use std::future::poll_fn;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::task::{Poll, Waker};
use std::time::Duration;

use rustc_hash::FxHashMap;

use crate::api::memory::allocation::{Allocation, Lender};
use crate::api::task::budget;
use crate::os::park::{block_until, deadline_after};
use crate::os::span::Span;
use crate::os::sync::Lock;
use crate::os::unwind::contain;
use crate::via::error::{Error, ErrorKind, Result};
use crate::{Buffer, Nic, Ptag};

/// Buffers start a cache line apart at least, so that threads which fill neighbours share none.
const SPACING: usize = 64;

/// A fixed number of equal buffers, which are allocated and registered once. Dropping one of them,
/// on any thread, puts it back. Clones share the pool, and it lasts until its last buffer is back.
///
/// Those who wait for a buffer are served in the order in which they began to wait. A buffer comes
/// out at its full length, with the bytes that its last user left in it.
///
/// ```
/// # let nic = vipl::Nic::builder().device("lo").transports([vipl::Transport::Shm]).open()?;
/// let pool = nic.pool(2, 4096)?;
/// let buffer = pool.get(None)?;
/// assert_eq!((buffer.len(), pool.available()), (4096, 1));
/// drop(buffer);
/// assert_eq!(pool.available(), 2);
/// # Ok::<(), vipl::Error>(())
/// ```
#[derive(Clone)]
pub struct Pool(Arc<LivePool>);

struct LivePool {
    stock: AssertUnwindSafe<Lock<Stock>>,
    next_ticket: AtomicU64,
    buffer_len: usize,
    allocation: Allocation,
    ptag: Ptag,
}

/// The addresses of the buffers that are not lent. While anybody waits, none is free.
#[derive(Default)]
struct Stock {
    /// The last to come back is the first to go out, as it may still be in the cache.
    free: Vec<usize>,
    /// By ticket, which is the order of service.
    waiting: BTreeMap<u64, Waker>,
    /// For each waiter that has been woken, the buffer that is kept for it.
    reserved: FxHashMap<u64, usize>,
}

impl Lender for LivePool {
    fn take_back(&self, address: usize) {
        let mut stock = self.stock.lock();
        let Some((ticket, waker)) = stock.waiting.pop_first() else {
            return stock.free.push(address);
        };
        stock.reserved.insert(ticket, address);
        drop(stock);
        contain(|| waker.wake());
    }
}

impl Nic {
    /// Makes a pool of `count` buffers, of `len` bytes each.
    pub fn pool(&self, count: usize, len: usize) -> Result<Pool> {
        self.ptag.pool(count, len)
    }
}

impl Ptag {
    /// Like [`Nic::pool`], with this tag.
    pub fn pool(&self, count: usize, len: usize) -> Result<Pool> {
        if count == 0 || len == 0 {
            return Err(Error::parameter(format!(
                "a pool cannot be empty: {count} buffers of {len} bytes"
            )));
        }
        let stride = len.checked_next_multiple_of(SPACING).unwrap_or(usize::MAX);
        let allocation = Allocation::untouched(count.saturating_mul(stride))?.with_tag(self)?;
        let free = (0..count).rev().map(|index| allocation.span.address + index * stride).collect();
        let stock = AssertUnwindSafe(Lock::new(Stock { free, ..Stock::default() }));
        let (next_ticket, ptag) = (AtomicU64::new(0), self.clone());
        Ok(Pool(Arc::new(LivePool { stock, next_ticket, buffer_len: len, allocation, ptag })))
    }
}

impl Pool {
    /// Takes a buffer, if one is free.
    pub fn try_get(&self) -> Option<Buffer> {
        let address = self.0.stock.lock().free.pop()?;
        Some(self.lend(address))
    }

    /// Takes a buffer, and waits for one to be dropped if none is free.
    pub fn get(&self, timeout: impl Into<Option<Duration>>) -> Result<Buffer> {
        if let Some(buffer) = self.try_get() {
            return Ok(buffer);
        }
        let place = PlaceInLine::new(self);
        block_until(deadline_after(timeout.into()), |waker| place.poll(waker))
            .ok_or_else(|| Error::new(ErrorKind::Timeout, "timed out waiting for a free buffer"))
    }

    /// Like [`get`](Self::get). Dropping the future only gives up its place in the line.
    pub async fn get_async(&self) -> Buffer {
        self.0.ptag.nic().use_async();
        budget::spend().await;
        if let Some(buffer) = self.try_get() {
            return buffer;
        }
        let place = PlaceInLine::new(self);
        poll_fn(|context| place.poll(context.waker())).await
    }

    /// How many buffers are free.
    pub fn available(&self) -> usize {
        self.0.stock.lock().free.len()
    }

    /// `address` has just left the stock.
    fn lend(&self, address: usize) -> Buffer {
        let span = Span::new(address, self.0.buffer_len);
        let Allocation { handle, tag, .. } = self.0.allocation;
        // SAFETY: the span is within our allocation, and is in stock again only once it is back.
        Buffer::over(unsafe { Allocation::lent(self.0.clone(), span, handle, tag) })
    }
}

/// One wait for a buffer. A waker is the program's code, so none is cloned or dropped under the lock.
struct PlaceInLine<'a> {
    pool: &'a Pool,
    ticket: u64,
}

impl<'a> PlaceInLine<'a> {
    fn new(pool: &'a Pool) -> Self {
        Self { pool, ticket: pool.0.next_ticket.fetch_add(1, Relaxed) }
    }

    fn poll(&self, waker: &Waker) -> Poll<Buffer> {
        let waker = waker.clone();
        let mut stock = self.pool.0.stock.lock();
        if let Some(address) = stock.reserved.remove(&self.ticket).or_else(|| stock.free.pop()) {
            return Poll::Ready(self.pool.lend(address));
        }
        let _old = stock.waiting.insert(self.ticket, waker);
        drop(stock);
        Poll::Pending
    }
}

impl Drop for PlaceInLine<'_> {
    fn drop(&mut self) {
        let mut stock = self.pool.0.stock.lock();
        let _waker = stock.waiting.remove(&self.ticket);
        let reserved = stock.reserved.remove(&self.ticket);
        drop(stock);
        if let Some(address) = reserved {
            self.pool.0.take_back(address);
        }
    }
}

impl fmt::Debug for Pool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pool")
            .field("buffer_len", &self.0.buffer_len)
            .field("available", &self.available())
            .finish()
    }
}
