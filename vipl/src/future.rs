//! Futures that need no particular executor: the progress thread calls their wakers.

use std::future::poll_fn;
use std::sync::Arc;
use std::task::{Poll, Waker};

use crate::os::park::{Sleepers, Wakeups};
use crate::os::sync::Lock;
use crate::os::thread::spawn;
use crate::via::error::{Error, Result};

/// Awaits `poll`. If the future is dropped or moves to another task, `forget` gets the old waker.
pub(crate) async fn watch<T>(
    mut poll: impl FnMut(&Waker) -> Poll<T>,
    forget: impl Fn(&Waker),
) -> T {
    let mut registered = Registered { waker: None, forget };
    poll_fn(move |context| {
        let polled = poll(context.waker());
        if !registered.waker.as_ref().is_some_and(|waker| waker.will_wake(context.waker())) {
            registered.release();
        }
        registered.waker = polled.is_pending().then(|| context.waker().clone());
        polled
    })
    .await
}

struct Registered<F: Fn(&Waker)> {
    waker: Option<Waker>,
    forget: F,
}

impl<F: Fn(&Waker)> Registered<F> {
    fn release(&mut self) {
        if let Some(waker) = self.waker.take() {
            (self.forget)(&waker);
            // Another future of the same task may have relied on the same registration.
            waker.wake();
        }
    }
}

impl<F: Fn(&Waker)> Drop for Registered<F> {
    fn drop(&mut self) {
        self.release();
    }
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
