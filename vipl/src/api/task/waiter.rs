//! Futures that need no particular executor. A wait first spins by waking its own task. It then
//! sleeps until the progress thread, or whoever else moves the data, calls its waker.

use std::panic::{RefUnwindSafe, UnwindSafe};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll, Wake, Waker};
use std::time::Instant;

use atomic_waker::AtomicWaker;

use super::budget::{Budget, yield_now};
use super::spin::{Spin, SpinPolicy};
use crate::provider::Handle;

/// The provider knows a sleeper by its waker. A task's own will not do: all its futures share it,
/// and `will_wake` need not recognise its clones. So each wait has one of these in between.
#[derive(Default)]
struct Forwarder {
    task: AtomicWaker,
}

impl Wake for Forwarder {
    fn wake(self: Arc<Self>) {
        self.task.wake();
    }
}

/// What a wait on a VI, CQ or listener keeps between polls. Only the task that polled last is woken.
///
/// A future has a waiter of its own. A method that takes a `Context` uses one that its object keeps.
pub(crate) struct Waiter {
    object: Handle,
    /// Takes a waker back from the object.
    forget: fn(Handle, &Waker),
    budget: Budget,
    spin: Spin,
    forwarder: OnceLock<(Arc<Forwarder>, Waker)>,
    /// Whether the provider may hold the forwarder.
    has_slept: AtomicBool,
}

// Nothing that can panic runs while a waiter is half changed.
impl UnwindSafe for Waiter {}
impl RefUnwindSafe for Waiter {}

impl Waiter {
    #[inline]
    pub(crate) fn new(object: Handle, forget: fn(Handle, &Waker)) -> Self {
        Self {
            object,
            forget,
            budget: Budget::default(),
            spin: Spin::default(),
            forwarder: OnceLock::new(),
            has_slept: AtomicBool::new(false),
        }
    }

    /// `poll` gives its result, or has the waker called when there may be one.
    pub(crate) fn poll<T>(
        &self,
        context: &Context<'_>,
        poll: impl FnOnce(&Waker) -> Poll<T>,
    ) -> Poll<T> {
        self.budget.poll(context, || self.sleep(context, poll))
    }

    /// Like `poll`, but it may spin first. With no waker, `poll` only looks.
    #[inline]
    pub(crate) fn poll_spinning<T>(
        &self,
        policy: &SpinPolicy,
        context: &Context<'_>,
        mut poll: impl FnMut(Option<&Waker>) -> Poll<T>,
    ) -> Poll<T> {
        self.budget.poll(context, || {
            let mut polled = Poll::Pending;
            if self.spin.is_wanted(policy) {
                self.stop_sleeping();
                polled = poll(None);
                if polled.is_pending() && self.spin.goes_on(policy, Instant::now()) {
                    return yield_now(context);
                }
            }
            if polled.is_pending() {
                polled = self.sleep(context, |waker| poll(Some(waker)));
            }
            match polled {
                Poll::Ready(_) => self.spin.on_ready(policy),
                Poll::Pending => self.spin.on_sleep(policy),
            }
            polled
        })
    }

    fn sleep<T>(&self, context: &Context<'_>, poll: impl FnOnce(&Waker) -> Poll<T>) -> Poll<T> {
        let (forwarder, waker) = self.forwarder.get_or_init(|| {
            let forwarder = Arc::<Forwarder>::default();
            (forwarder.clone(), forwarder.into())
        });
        forwarder.task.register(context.waker());
        let polled = poll(waker);
        if polled.is_pending() {
            self.has_slept.store(true, Relaxed);
        } else {
            forwarder.task.take();
        }
        polled
    }

    #[inline]
    fn stop_sleeping(&self) {
        if self.has_slept.load(Relaxed)
            && let Some((forwarder, waker)) = self.forwarder.get()
        {
            self.has_slept.store(false, Relaxed);
            forwarder.task.take();
            (self.forget)(self.object, waker);
        }
    }
}

impl Drop for Waiter {
    #[inline]
    fn drop(&mut self) {
        self.stop_sleeping();
    }
}
