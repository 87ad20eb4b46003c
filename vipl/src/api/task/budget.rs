//! Cooperative scheduling on any executor: a task whose results are always ready must still yield.
//!
//! Each thread has a budget of ready results. Once it is spent, every wait on the thread is put off,
//! so that a task in a `select!` finds all its branches pending and does return to its executor. We
//! cannot see that return. We infer it when a wait that was put off is polled again, and refill then.

use std::cell::Cell;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::{Context, Poll};

const BUDGET: u32 = 128;

thread_local! {
    static SPENT: Cell<u32> = const { Cell::new(0) };
}

/// One wait's part in its thread's budget.
#[derive(Default)]
pub(crate) struct Budget {
    is_put_off: AtomicBool,
}

impl Budget {
    /// Calls `poll`, unless the task must yield first.
    #[inline]
    pub(crate) fn poll<T>(&self, context: &Context<'_>, poll: impl FnOnce() -> Poll<T>) -> Poll<T> {
        if self.is_put_off.load(Relaxed) {
            self.is_put_off.store(false, Relaxed);
            SPENT.set(0);
        } else if SPENT.get() >= BUDGET {
            self.is_put_off.store(true, Relaxed);
            return yield_now(context);
        }
        let polled = poll();
        if polled.is_ready() {
            SPENT.set(SPENT.get() + 1);
        }
        polled
    }
}

/// Dropping a wait that was put off refills the budget too. Otherwise a program that polls each new
/// future only once would be put off for ever.
impl Drop for Budget {
    #[inline]
    fn drop(&mut self) {
        if *self.is_put_off.get_mut() {
            SPENT.set(0);
        }
    }
}

/// Counts a result that needs no wait.
pub(crate) async fn spend() {
    let budget = Budget::default();
    std::future::poll_fn(|context| budget.poll(context, || Poll::Ready(()))).await
}

/// Goes on once the other tasks have had their turn.
pub(crate) async fn take_turns() {
    let mut has_yielded = false;
    std::future::poll_fn(|context| {
        if std::mem::replace(&mut has_yielded, true) { Poll::Ready(()) } else { yield_now(context) }
    })
    .await
}

/// Has the task polled again once the others have had their turn.
pub(crate) fn yield_now<T>(context: &Context<'_>) -> Poll<T> {
    context.waker().wake_by_ref();
    Poll::Pending
}
