//! Threads for work that could block, in programs whose own threads belong to an async executor.

use std::collections::VecDeque;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use super::waiter::watch;
use crate::os::fork::PerProcess;
use crate::os::park::{Sleepers, Wakeups, block_until, deadline_after};
use crate::os::sync::Lock;
use crate::os::thread::{Role, spawn};
use crate::os::unwind::contain;
use crate::via::error::{Error, Result};

/// Longer than a disconnect takes. `finish` needs a limit, as a job may be waiting for the very
/// handler that has called it.
const FINISH_TIMEOUT: Duration = Duration::from_secs(5);

type Job = Box<dyn FnOnce() + Send>;

#[derive(Default)]
struct JobQueue {
    jobs: VecDeque<Job>,
    has_thread: bool,
    sleepers: Sleepers,
}

static TEARDOWN: PerProcess<Lock<JobQueue>> = PerProcess::new();

/// Runs teardown in order, on a thread that lasts only while there is any. The thread is detached,
/// since no later call is sure to come and join it.
pub(crate) fn run(job: impl FnOnce() + Send + 'static) {
    let mut queue = TEARDOWN.get().lock();
    queue.jobs.push_back(Box::new(job));
    if queue.has_thread {
        return;
    }
    queue.has_thread = true;
    drop(queue);
    // Blocking the caller is better than leaking the object.
    if spawn("vipl-teardown", Role::Handler, work).is_err() {
        work();
    }
}

fn next_job() -> Option<Job> {
    let mut woken = Wakeups::default();
    let mut queue = TEARDOWN.get().lock();
    let job = queue.jobs.pop_front();
    if job.is_none() {
        queue.has_thread = false;
        queue.sleepers.release(&mut woken);
    }
    job
}

fn work() {
    while let Some(job) = next_job() {
        // A job drops the program's handlers, and a panic there must not strand the jobs behind it.
        contain(job);
    }
}

/// Waits for the teardown so far, so that a dropped object causes no refusal.
pub(crate) fn finish() {
    block_until(deadline_after(Some(FINISH_TIMEOUT)), |waker| {
        let mut queue = TEARDOWN.get().lock();
        if !queue.has_thread {
            return Poll::Ready(());
        }
        queue.sleepers.add(waker);
        Poll::Pending
    });
}

struct Offloaded<T> {
    result: Option<Result<T>>,
    sleepers: Sleepers,
}

/// Runs `work` on a thread of its own, which goes on if the future is dropped.
pub(crate) async fn offload<T: Send + 'static>(
    thread_name: &'static str,
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    let ours = Arc::new(Lock::new(Offloaded { result: None, sleepers: Sleepers::default() }));
    let theirs = ours.clone();
    let body = move || {
        let result = work();
        let mut woken = Wakeups::default();
        let mut offloaded = theirs.lock();
        offloaded.result = Some(result);
        offloaded.sleepers.release(&mut woken);
    };
    spawn(thread_name, Role::Handler, body)
        .map_err(|error| Error::system("start a thread", &error))?;
    let poll = |waker: &_| {
        let mut offloaded = ours.lock();
        if let Some(result) = offloaded.result.take() {
            return Poll::Ready(result);
        }
        offloaded.sleepers.add(waker);
        Poll::Pending
    };
    watch(poll, |_| ()).await
}
