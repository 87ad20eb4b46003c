//! Futures that need no particular executor. A wait first spins by waking its own task. It then
//! sleeps until the progress thread, or whoever else moves the data, calls its waker.

use std::cell::Cell;
use std::future::poll_fn;
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll, Wake, Waker, ready};
use std::time::Instant;

use crate::api::task::spin::{Spin, SpinPolicy};
use crate::os::park::{Sleepers, Wakeups};
use crate::os::sync::Lock;
use crate::os::thread::{Role, spawn};
use crate::via::error::{Error, Result};

/// After this many waits on a thread that found their result ready, the next one yields first.
const BUDGET: u32 = 128;

thread_local! {
    static READY_WAITS: Cell<u32> = const { Cell::new(0) };
}

/// Keeps a task whose peer always has more for it from starving the executor's other tasks.
#[inline]
pub(crate) fn poll_budget(context: &Context<'_>) -> Poll<()> {
    match READY_WAITS.replace(READY_WAITS.get() + 1) < BUDGET {
        true => Poll::Ready(()),
        false => yield_now(context),
    }
}

/// Has the task polled again once the others have had their turn.
pub(crate) fn yield_now<T>(context: &Context<'_>) -> Poll<T> {
    READY_WAITS.set(0);
    context.waker().wake_by_ref();
    Poll::Pending
}

/// The provider knows a sleeper by its waker. A task's own will not do: all its futures share it,
/// and `will_wake` need not recognise its clones. So each future has one of these in between.
#[derive(Default)]
struct ForwardingWaker(Lock<Option<Waker>>);

impl ForwardingWaker {
    fn replace(&self, task: Option<Waker>) -> Option<Waker> {
        std::mem::replace(&mut *self.0.lock(), task)
    }
}

impl Wake for ForwardingWaker {
    fn wake(self: Arc<Self>) {
        self.replace(None).into_iter().for_each(Waker::wake);
    }
}

/// What a wait keeps between polls. Only the task that polled last is woken.
#[derive(Default)]
pub(crate) struct Waiter {
    spin: Spin,
    forwarder: OnceLock<(Arc<ForwardingWaker>, Waker)>,
    /// Whether the provider may hold the forwarder.
    has_slept: AtomicBool,
}

// Nothing that can panic runs while its state is half changed.
impl UnwindSafe for Waiter {}
impl RefUnwindSafe for Waiter {}

impl Waiter {
    /// `poll` gives its result, or has the waker called when there may be one.
    pub(crate) fn poll<T>(
        &self,
        context: &Context<'_>,
        poll: impl FnOnce(&Waker) -> Poll<T>,
    ) -> Poll<T> {
        ready!(poll_budget(context));
        self.sleep(context, poll)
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
        ready!(poll_budget(context));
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
    }

    fn sleep<T>(&self, context: &Context<'_>, poll: impl FnOnce(&Waker) -> Poll<T>) -> Poll<T> {
        let (forwarder, waker) = self.forwarder.get_or_init(|| {
            let forwarder = Arc::<ForwardingWaker>::default();
            (forwarder.clone(), forwarder.into())
        });
        forwarder.replace(Some(context.waker().clone()));
        let polled = poll(waker);
        if polled.is_pending() {
            self.has_slept.store(true, Relaxed);
            READY_WAITS.set(0);
        } else {
            forwarder.replace(None);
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
            forwarder.replace(None);
            forget(waker);
        }
    }
}

/// The waiter of one future.
struct OwnWaiter<F: Fn(&Waker)> {
    waiter: Waiter,
    forget: F,
}

impl<F: Fn(&Waker)> Drop for OwnWaiter<F> {
    fn drop(&mut self) {
        self.waiter.cancel(&self.forget);
    }
}

/// Awaits `poll`. Once the future has ended or is dropped, `forget` takes back the waker.
pub(crate) async fn watch<T>(
    mut poll: impl FnMut(&Waker) -> Poll<T>,
    forget: impl Fn(&Waker),
) -> T {
    let own = OwnWaiter { waiter: Waiter::default(), forget };
    poll_fn(|context| own.waiter.poll(context, &mut poll)).await
}

/// Like `watch`, by [`Waiter::poll_spinning`].
pub(crate) async fn watch_spinning<T>(
    policy: &SpinPolicy,
    mut poll: impl FnMut(Option<&Waker>) -> Poll<T>,
    forget: impl Fn(&Waker),
) -> T {
    let own = OwnWaiter { waiter: Waiter::default(), forget };
    poll_fn(|context| own.waiter.poll_spinning(policy, context, &mut poll, &own.forget)).await
}

/// Runs work that blocks on a thread of its own.
pub(crate) async fn offload<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    let shared = Arc::new(Lock::new((None, Sleepers::default())));
    let theirs = shared.clone();
    let body = move || {
        let (result, mut woken) = (work(), Wakeups::default());
        let mut shared = theirs.lock();
        shared.0 = Some(result);
        shared.1.release(&mut woken);
    };
    spawn("vipl-lookup", Role::Handler, body)
        .map_err(|error| Error::system("start a thread", &error))?;
    poll_fn(|context| {
        let mut shared = shared.lock();
        shared.0.take().map(Poll::Ready).unwrap_or_else(|| {
            shared.1.add(context.waker());
            Poll::Pending
        })
    })
    .await
}
