//! Runs teardown that could block, for programs whose threads belong to an async executor.

use std::collections::VecDeque;

use crate::os::fork::PerProcess;
use crate::os::sync::Lock;
use crate::os::thread::spawn;

type Job = Box<dyn FnOnce() + Send>;

#[derive(Default)]
struct Backlog {
    jobs: VecDeque<Job>,
    has_thread: bool,
}

static BACKLOG: PerProcess<Lock<Backlog>> = PerProcess::new();

/// Jobs run in order, on a thread that lasts only while there are any.
pub(crate) fn run(job: impl FnOnce() + Send + 'static) {
    let mut backlog = BACKLOG.get().lock();
    backlog.jobs.push_back(Box::new(job));
    if !std::mem::replace(&mut backlog.has_thread, true) {
        drop(backlog);
        // Blocking the caller is better than never letting go.
        if spawn("vipl-teardown", work).is_err() {
            work();
        }
    }
}

fn work() {
    let next = || {
        let mut backlog = BACKLOG.get().lock();
        backlog.has_thread = !backlog.jobs.is_empty();
        backlog.jobs.pop_front()
    };
    std::iter::from_fn(next).for_each(|job| job());
}
