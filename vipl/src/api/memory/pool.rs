//! Pools of buffers.

use std::collections::BTreeMap;
use std::fmt;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::task::{Poll, Waker};
use std::time::Duration;

use rustc_hash::FxHashMap;

use crate::api::memory::allocation::{Allocation, Lender};
use crate::api::task::budget;
use crate::api::task::waiter::watch;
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
    buffer_len: usize,
    allocation: Allocation,
    ptag: Ptag,
}

/// The addresses of the buffers that are not lent. While anybody waits, none is free.
#[derive(Default)]
struct Stock {
    /// The last to come back is the first to go out, as it may still be in the cache.
    free: Vec<usize>,
    last_ticket: u64,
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
        Ok(Pool(Arc::new(LivePool { stock, buffer_len: len, allocation, ptag: self.clone() })))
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
        let mut place = PlaceInLine { pool: self, ticket: None };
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
        let mut place = PlaceInLine { pool: self, ticket: None };
        watch(|waker| place.poll(waker), |_| ()).await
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

/// One wait for a buffer. It must be polled with the same waker each time.
struct PlaceInLine<'a> {
    pool: &'a Pool,
    /// Set while it is waiting, or has a buffer reserved.
    ticket: Option<u64>,
}

impl PlaceInLine<'_> {
    fn poll(&mut self, waker: &Waker) -> Poll<Buffer> {
        let mut stock = self.pool.0.stock.lock();
        let address = match self.ticket {
            Some(ticket) => stock.reserved.remove(&ticket),
            None => stock.free.pop(),
        };
        if let Some(address) = address {
            self.ticket = None;
            return Poll::Ready(self.pool.lend(address));
        }
        if self.ticket.is_none() {
            let ticket = stock.last_ticket + 1;
            stock.last_ticket = ticket;
            stock.waiting.insert(ticket, waker.clone());
            self.ticket = Some(ticket);
        }
        Poll::Pending
    }
}

impl Drop for PlaceInLine<'_> {
    fn drop(&mut self) {
        let Some(ticket) = self.ticket else { return };
        let mut stock = self.pool.0.stock.lock();
        // The waker may be the last owner of a task, which must not be dropped under the lock.
        let _waker = stock.waiting.remove(&ticket);
        let reserved = stock.reserved.remove(&ticket);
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
