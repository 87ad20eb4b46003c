//! Pools of buffers.

use std::fmt;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::task::{Poll, Waker};
use std::time::Duration;

use crate::api::memory::allocation::{Allocation, Lender};
use crate::api::task::future;
use crate::os::park::{Sleepers, Wakeups, block_until, deadline_after};
use crate::os::span::Span;
use crate::os::sync::Lock;
use crate::via::error::{Error, ErrorKind, Result};
use crate::{Buffer, Nic, Ptag};

/// So that threads which fill neighbouring buffers share no cache line.
const SPACING: usize = 64;

/// A fixed number of equal buffers, which are allocated and registered once. Dropping one of them,
/// on any thread, puts it back. Clones share the pool, and it lasts until its last buffer is back.
///
/// A buffer comes out at its full length, with the bytes that its last user left in it.
#[derive(Clone)]
pub struct Pool(Arc<Shared>);

struct Shared {
    state: AssertUnwindSafe<Lock<State>>,
    buffer_len: usize,
    allocation: Allocation,
    ptag: Ptag,
}

struct State {
    /// The last to come back is the first to go out, as it may still be in the cache.
    free: Vec<usize>,
    sleepers: Sleepers,
}

impl Lender for Shared {
    fn take_back(&self, span: Span) {
        let (mut woken, mut state) = (Wakeups::default(), self.state.lock());
        state.free.push(span.address);
        state.sleepers.release(&mut woken);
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
        let allocation = Allocation::zeroed(count.saturating_mul(stride))?.with_tag(self)?;
        let free = (0..count).rev().map(|index| allocation.span.address + index * stride).collect();
        let state = AssertUnwindSafe(Lock::new(State { free, sleepers: Sleepers::default() }));
        Ok(Pool(Arc::new(Shared { state, buffer_len: len, allocation, ptag: self.clone() })))
    }
}

impl Pool {
    /// Takes a buffer, if one is free.
    pub fn try_get(&self) -> Option<Buffer> {
        let address = self.0.state.lock().free.pop()?;
        Some(self.lend(address))
    }

    /// Takes a buffer, and waits for one to be dropped if none is free.
    pub fn get(&self, timeout: impl Into<Option<Duration>>) -> Result<Buffer> {
        if let Some(buffer) = self.try_get() {
            return Ok(buffer);
        }
        let mut used = None;
        let buffer = block_until(deadline_after(timeout.into()), |waker| {
            self.poll(used.insert(waker.clone()))
        });
        used.inspect(|waker| self.forget(waker));
        buffer.ok_or_else(|| Error::new(ErrorKind::Timeout, "timed out waiting for a free buffer"))
    }

    /// Like [`get`](Self::get). Dropping the future changes nothing.
    pub async fn get_async(&self) -> Buffer {
        self.0.ptag.nic().use_async();
        match self.try_get() {
            Some(buffer) => buffer,
            None => future::watch(|waker| self.poll(waker), |waker| self.forget(waker)).await,
        }
    }

    /// How many buffers are free.
    pub fn available(&self) -> usize {
        self.0.state.lock().free.len()
    }

    fn poll(&self, waker: &Waker) -> Poll<Buffer> {
        let mut state = self.0.state.lock();
        let Some(address) = state.free.pop() else {
            state.sleepers.add(waker);
            return Poll::Pending;
        };
        Poll::Ready(self.lend(address))
    }

    fn forget(&self, waker: &Waker) {
        self.0.state.lock().sleepers.remove(waker);
    }

    /// `address` has just left the free list.
    fn lend(&self, address: usize) -> Buffer {
        let span = Span::new(address, self.0.buffer_len);
        // SAFETY: the span is within our allocation, and is listed as free again only once it is back.
        Buffer::over(unsafe { Allocation::lent(self.0.clone(), span, self.0.allocation.handle) })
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
