//! Futures that need no particular executor. A wait first spins by waking its own task. It then
//! sleeps until the progress thread, or whoever else moves the data, calls its waker.

use std::future::poll_fn;
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll, Wake, Waker};
use std::time::Instant;

use atomic_waker::AtomicWaker;

use super::budget::{Budget, yield_now};
use super::spin::{Spin, SpinPolicy};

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

/// What a wait keeps between polls. Only the task that polled last is woken.
#[derive(Default)]
pub(crate) struct Waiter {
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
        forget: impl FnOnce(&Waker),
    ) -> Poll<T> {
        self.budget.poll(context, || {
            let mut polled = Poll::Pending;
            if self.spin.is_wanted(policy) {
                self.cancel(forget);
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

    /// Ends the wait. `forget` takes the waker back from the provider.
    #[inline]
    pub(crate) fn cancel(&self, forget: impl FnOnce(&Waker)) {
        if self.has_slept.load(Relaxed)
            && let Some((forwarder, waker)) = self.forwarder.get()
        {
            self.has_slept.store(false, Relaxed);
            forwarder.task.take();
            forget(waker);
        }
    }
}

/// A waiter that is cancelled when its future goes.
struct CancelOnDrop<F: Fn(&Waker)> {
    waiter: Waiter,
    forget: F,
}

impl<F: Fn(&Waker)> Drop for CancelOnDrop<F> {
    fn drop(&mut self) {
        self.waiter.cancel(&self.forget);
    }
}

/// Awaits `poll`. Once the future has ended or is dropped, `forget` takes back the waker.
pub(crate) async fn watch<T>(
    mut poll: impl FnMut(&Waker) -> Poll<T>,
    forget: impl Fn(&Waker),
) -> T {
    let own = CancelOnDrop { waiter: Waiter::default(), forget };
    poll_fn(|context| own.waiter.poll(context, &mut poll)).await
}

/// Like `watch`, by [`Waiter::poll_spinning`].
pub(crate) async fn watch_spinning<T>(
    policy: &SpinPolicy,
    mut poll: impl FnMut(Option<&Waker>) -> Poll<T>,
    forget: impl Fn(&Waker),
) -> T {
    let own = CancelOnDrop { waiter: Waiter::default(), forget };
    poll_fn(|context| own.waiter.poll_spinning(policy, context, &mut poll, &own.forget)).await
}
