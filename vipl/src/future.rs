//! Futures that need no particular executor: the progress thread calls their wakers.

use std::cell::Cell;
use std::future::poll_fn;
use std::sync::Arc;
use std::task::{Poll, Wake, Waker};

use crate::os::park::{Sleepers, Wakeups};
use crate::os::sync::Lock;
use crate::os::thread::spawn;
use crate::via::error::{Error, Result};

/// After this many waits on a thread that found their result ready, the next one yields first.
const BUDGET: u32 = 128;

thread_local! {
    static READY_WAITS: Cell<u32> = const { Cell::new(0) };
}

/// Keeps a task whose peer always has more for it from starving the executor's other tasks.
pub(crate) async fn yield_if_due() {
    poll_fn(|context| {
        if READY_WAITS.replace(READY_WAITS.get() + 1) < BUDGET {
            return Poll::Ready(());
        }
        READY_WAITS.set(0);
        context.waker().wake_by_ref();
        Poll::Pending
    })
    .await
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

struct Registration<F: Fn(&Waker)> {
    forwarder: Arc<ForwardingWaker>,
    waker: Waker,
    /// Whether the provider may still hold `waker`.
    has_slept: bool,
    forget: F,
}

impl<F: Fn(&Waker)> Drop for Registration<F> {
    fn drop(&mut self) {
        self.forwarder.replace(None);
        if self.has_slept {
            (self.forget)(&self.waker);
        }
    }
}

/// Awaits `poll`. Once the future has ended or is dropped, `forget` takes back the waker.
pub(crate) async fn watch<T>(
    mut poll: impl FnMut(&Waker) -> Poll<T>,
    forget: impl Fn(&Waker),
) -> T {
    yield_if_due().await;
    let forwarder = Arc::<ForwardingWaker>::default();
    let mut own =
        Registration { waker: forwarder.clone().into(), forwarder, has_slept: false, forget };
    poll_fn(|context| {
        own.forwarder.replace(Some(context.waker().clone()));
        let polled = poll(&own.waker);
        if polled.is_pending() {
            own.has_slept = true;
            READY_WAITS.set(0);
        }
        polled
    })
    .await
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
    spawn("vipl-lookup", body).map_err(|error| Error::system("start a thread", &error))?;
    poll_fn(|context| {
        let mut shared = shared.lock();
        shared.0.take().map(Poll::Ready).unwrap_or_else(|| {
            shared.1.add(context.waker());
            Poll::Pending
        })
    })
    .await
}
