//! Runs teardown that could block, for programs whose threads belong to an async executor.

use std::collections::VecDeque;
use std::task::Poll;
use std::time::Duration;

use crate::os::fork::PerProcess;
use crate::os::park::{Sleepers, Wakeups, block_until, deadline_after};
use crate::os::sync::Lock;
use crate::os::thread::{Role, spawn};
use crate::os::unwind::contain;

/// Longer than a disconnect takes. There is a limit because a job may be waiting for the very
/// handler that waits for it.
const FINISH_TIMEOUT: Duration = Duration::from_secs(5);

type Job = Box<dyn FnOnce() + Send>;

#[derive(Default)]
struct Jobs {
    jobs: VecDeque<Job>,
    is_busy: bool,
    sleepers: Sleepers,
}

static JOBS: PerProcess<Lock<Jobs>> = PerProcess::new();

/// Jobs run in order, on a thread that lasts only while there are any. It is detached, since no
/// later call is sure to come and join it.
pub(crate) fn run(job: impl FnOnce() + Send + 'static) {
    let mut queue = JOBS.get().lock();
    queue.jobs.push_back(Box::new(job));
    if std::mem::replace(&mut queue.is_busy, true) {
        return;
    }
    drop(queue);
    // Blocking the caller is better than never letting go.
    if spawn("vipl-teardown", Role::Handler, work).is_err() {
        work();
    }
}

fn next_job() -> Option<Job> {
    let (mut woken, mut queue) = (Wakeups::default(), JOBS.get().lock());
    queue.is_busy = !queue.jobs.is_empty();
    if !queue.is_busy {
        queue.sleepers.release(&mut woken);
    }
    queue.jobs.pop_front()
}

fn work() {
    // A job drops the program's handlers, and a panic there must not strand the jobs behind it.
    std::iter::from_fn(next_job).for_each(|job| _ = contain(job));
}

/// Waits for the jobs to end, so that what was dropped stands in nobody's way.
pub(crate) fn finish() {
    block_until(deadline_after(Some(FINISH_TIMEOUT)), |waker| {
        let mut queue = JOBS.get().lock();
        if !queue.is_busy {
            return Poll::Ready(());
        }
        queue.sleepers.add(waker);
        Poll::Pending
    });
}
