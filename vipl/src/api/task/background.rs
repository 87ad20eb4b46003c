//! Threads for work that could block or copy for long, so that it holds none of an executor's threads.
//!
//! Each kind of work has a small executor of its own. A thread starts when there is work and none is
//! idle, and ends soon after the work does. It is detached, since no later call is sure to join it.

use std::cell::Cell;
use std::collections::VecDeque;
use std::sync::{Arc, Once};
use std::task::Poll;
use std::time::{Duration, Instant};

use async_task::{Runnable, ScheduleInfo, Task, WithInfo};

use crate::os::fork::PerProcess;
use crate::os::futex::Parker;
use crate::os::park::{PendingWakers, Sleepers, block_until, deadline_after};
use crate::os::sync::Lock;
use crate::os::thread::{Role, spawn};
use crate::os::unwind::contain;

/// A thread of a batch only copies and posts, and a few of them use up a processor's memory bandwidth.
pub(crate) static BATCHES: Executor = Executor::new("vipl-batch", 4, Duration::from_millis(200));

/// One slow lookup must not hold up another.
pub(crate) static LOOKUPS: Executor = Executor::new("vipl-lookup", usize::MAX, Duration::ZERO);

/// With one thread, objects are torn down in the order in which they were dropped.
static TEARDOWN: Executor = Executor::new("vipl-teardown", 1, Duration::ZERO);

/// Longer than a disconnect takes. `finish` needs a limit, as a task may be waiting for the very
/// handler that has called it.
const FINISH_TIMEOUT: Duration = Duration::from_secs(5);

/// Runs teardown in the background. The process's exit waits for it, so that a dropped VI still pushes
/// out its sends.
pub(crate) fn tear_down(job: impl FnOnce() + Send + 'static) {
    extern "C" fn at_exit() {
        finish_teardown();
    }
    static AT_EXIT: Once = Once::new();
    // SAFETY: the handler is a plain function. The C library also calls it before it unloads ours.
    AT_EXIT.call_once(|| _ = unsafe { libc::atexit(at_exit) });
    TEARDOWN.spawn(async move { job() }).detach();
}

/// Waits for the teardown so far, so that a dropped object causes no refusal.
pub(crate) fn finish_teardown() {
    TEARDOWN.finish();
}

pub(crate) struct Executor {
    thread_name: &'static str,
    max_threads: usize,
    /// How long a thread waits for more work before it ends.
    idle_time: Duration,
    threads: PerProcess<Lock<Threads>>,
}

#[derive(Default)]
struct Threads {
    ready: VecDeque<Runnable>,
    /// The last to fall idle is the first to be woken, so that the others can end.
    idle: Vec<Arc<Parker>>,
    count: usize,
    /// Those who wait for `count` to reach 0. While there are any, no thread stays idle.
    finishers: Sleepers,
}

thread_local! {
    /// The executor that this thread works for.
    static CURRENT: Cell<*const Executor> = const { Cell::new(std::ptr::null()) };
}

impl Executor {
    const fn new(thread_name: &'static str, max_threads: usize, idle_time: Duration) -> Self {
        Self { thread_name, max_threads, idle_time, threads: PerProcess::new() }
    }

    /// Starts a task. Dropping it cancels it, the next time that it waits.
    pub(crate) fn spawn<T: Send + 'static>(
        &'static self,
        future: impl Future<Output = T> + Send + 'static,
    ) -> Task<T> {
        let (runnable, task) = self.prepare(future);
        runnable.schedule();
        task
    }

    /// Like `spawn`, but the calling thread runs the task until it first waits.
    pub(crate) fn start_here<T: Send + 'static>(
        &'static self,
        future: impl Future<Output = T> + Send + 'static,
    ) -> Task<T> {
        let (runnable, task) = self.prepare(future);
        runnable.run();
        task
    }

    fn prepare<T: Send + 'static>(
        &'static self,
        future: impl Future<Output = T> + Send + 'static,
    ) -> (Runnable, Task<T>) {
        async_task::spawn(future, WithInfo(move |runnable, info| self.schedule(runnable, info)))
    }

    fn is_current(&self) -> bool {
        std::ptr::eq(CURRENT.get(), self)
    }

    fn schedule(&'static self, runnable: Runnable, info: ScheduleInfo) {
        let mut threads = self.threads.get().lock();
        threads.ready.push_back(runnable);
        // The task has only yielded, and this thread is about to look at the queue again.
        if info.woken_while_running && self.is_current() {
            return;
        }
        if let Some(parker) = threads.idle.pop() {
            drop(threads);
            parker.unpark();
        } else if threads.count < self.max_threads {
            threads.count += 1;
            drop(threads);
            // Without a thread the caller does the work, which is better than leaving it undone.
            if spawn(self.thread_name, Role::Handler, || self.work(self.idle_time)).is_err() {
                self.work(Duration::ZERO);
            }
        }
    }

    fn work(&'static self, idle_time: Duration) {
        let (parker, outer) = (Arc::default(), CURRENT.replace(self));
        while let Some(runnable) = self.next(&parker, idle_time) {
            // A task drops the program's buffers and handlers, and a panic there must strand no other.
            contain(|| _ = runnable.run());
        }
        CURRENT.set(outer);
    }

    /// Waits for a task that is ready. `None` means that the thread is no longer counted, and must end.
    fn next(&'static self, parker: &Arc<Parker>, idle_time: Duration) -> Option<Runnable> {
        let mut deadline = None;
        loop {
            let mut woken = PendingWakers::default();
            let mut threads = self.threads.get().lock();
            threads.idle.retain(|other| !Arc::ptr_eq(other, parker));
            if let Some(runnable) = threads.ready.pop_front() {
                return Some(runnable);
            }
            let now = Instant::now();
            let left = deadline.get_or_insert(now + idle_time).saturating_duration_since(now);
            if left.is_zero() || !threads.finishers.is_empty() {
                threads.count -= 1;
                if threads.count == 0 {
                    threads.finishers.release(&mut woken);
                }
                return None;
            }
            threads.idle.push(parker.clone());
            drop(threads);
            parker.sleep(None, Some(left));
        }
    }

    /// Has the threads end as soon as they have nothing to do, and waits for that.
    pub(crate) fn finish(&'static self) {
        if self.is_current() {
            return;
        }
        block_until(deadline_after(Some(FINISH_TIMEOUT)), |waker| {
            let mut threads = self.threads.get().lock();
            if threads.count == 0 {
                return Poll::Ready(());
            }
            threads.finishers.add(waker);
            for parker in threads.idle.drain(..) {
                parker.unpark();
            }
            Poll::Pending
        });
    }
}
