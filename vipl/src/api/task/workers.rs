//! Threads that carry out batches, so that their copies hold none of the program's threads.
//!
//! A batch is a future, and this is a small executor for those. A thread starts when a batch has work
//! and none is idle, and ends soon after the work does.

use std::cell::Cell;
use std::collections::VecDeque;
use std::sync::Arc;
use std::task::Poll;
use std::time::{Duration, Instant};

use async_task::{Runnable, ScheduleInfo, Task, WithInfo};

use crate::os::fork::PerProcess;
use crate::os::futex::Parker;
use crate::os::park::{Sleepers, Wakeups, block_until, deadline_after};
use crate::os::sync::Lock;
use crate::os::thread::{Role, spawn};
use crate::os::unwind::contain;

/// A worker only copies and posts, and a few of them use up a processor's memory bandwidth.
const MAX_WORKERS: usize = 4;

/// How long a worker waits for more work before it ends.
const IDLE_TIME: Duration = Duration::from_millis(200);

/// `finish` needs a limit, as a worker may be running the very waker that has called it.
const FINISH_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Default)]
struct Workers {
    ready: VecDeque<Runnable>,
    /// The last to fall idle is the first to be woken, so that the others can end.
    idle: Vec<Arc<Parker>>,
    count: usize,
    /// Those who wait for `count` to reach 0. While there are any, no worker stays idle.
    finishers: Sleepers,
}

static WORKERS: PerProcess<Lock<Workers>> = PerProcess::new();

thread_local! {
    static IS_WORKER: Cell<bool> = const { Cell::new(false) };
}

/// Makes a task, which starts when its runnable is run or scheduled. Dropping the task cancels it.
pub(crate) fn task<T: Send + 'static>(
    future: impl Future<Output = T> + Send + 'static,
) -> (Runnable, Task<T>) {
    async_task::spawn(future, WithInfo(schedule))
}

fn schedule(runnable: Runnable, info: ScheduleInfo) {
    let mut workers = WORKERS.get().lock();
    workers.ready.push_back(runnable);
    // The task has only yielded, and this worker is about to look at the queue again.
    if info.woken_while_running && IS_WORKER.get() {
        return;
    }
    if let Some(parker) = workers.idle.pop() {
        drop(workers);
        parker.unpark();
    } else if workers.count < MAX_WORKERS {
        workers.count += 1;
        drop(workers);
        // Holding the caller is better than a batch that never ends.
        if spawn("vipl-batch", Role::Handler, || work(IDLE_TIME)).is_err() {
            work(Duration::ZERO);
        }
    }
}

fn work(idle_time: Duration) {
    let (parker, was_worker) = (Arc::default(), IS_WORKER.replace(true));
    while let Some(runnable) = next(&parker, idle_time) {
        // A task drops the program's buffers, and a panic there must not strand the other tasks.
        contain(|| _ = runnable.run());
    }
    IS_WORKER.set(was_worker);
}

/// Waits for a task that is ready. `None` means that the worker is no longer counted, and must end.
fn next(parker: &Arc<Parker>, idle_time: Duration) -> Option<Runnable> {
    let mut deadline = None;
    loop {
        let mut woken = Wakeups::default();
        let mut workers = WORKERS.get().lock();
        workers.idle.retain(|other| !Arc::ptr_eq(other, parker));
        if let Some(runnable) = workers.ready.pop_front() {
            return Some(runnable);
        }
        let now = Instant::now();
        let left = deadline.get_or_insert(now + idle_time).saturating_duration_since(now);
        if left.is_zero() || !workers.finishers.is_empty() {
            workers.count -= 1;
            if workers.count == 0 {
                workers.finishers.release(&mut woken);
            }
            return None;
        }
        workers.idle.push(parker.clone());
        drop(workers);
        parker.sleep(None, Some(left));
    }
}

/// Has the workers end as soon as they have nothing to do, and waits for that.
pub(crate) fn finish() {
    block_until(deadline_after(Some(FINISH_TIMEOUT)), |waker| {
        let mut workers = WORKERS.get().lock();
        if workers.count == 0 {
            return Poll::Ready(());
        }
        workers.finishers.add(waker);
        for parker in workers.idle.drain(..) {
            parker.unpark();
        }
        Poll::Pending
    });
}
