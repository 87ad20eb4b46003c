//! A thread that connects and destroys QPs, for one device. On a cut path, RoCE waits a second for the
//! neighbour's address, and Soft-RoCE's destroy waits three for its packets. The progress thread and
//! the rails that work must not wait with them.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;

use super::sys::QueuePair;
use crate::os::futex::Parker;
use crate::os::sync::Lock;
use crate::os::thread::{Role, Thread, spawn};

type Job = Box<dyn FnOnce() + Send>;

/// The thread's work. Dropping a job may push another, so none is dropped under the lock.
pub(super) struct Jobs {
    /// `None` once the thread has been told to end.
    waiting: Lock<Option<VecDeque<Job>>>,
    parker: Parker,
}

impl Jobs {
    /// After `close`, the job is dropped and not run.
    pub(super) fn push(&self, job: impl FnOnce() + Send + 'static) {
        if let Some(waiting) = &mut *self.waiting.lock() {
            waiting.push_back(Box::new(job));
            self.parker.unpark();
        }
    }

    /// Drops the jobs that have not begun, and does not wait for one that has.
    pub(super) fn close(&self) {
        let waiting = self.waiting.lock().take();
        drop(waiting);
        self.parker.unpark();
    }

    fn serve(&self) {
        loop {
            let Some(next) = self.waiting.lock().as_mut().map(VecDeque::pop_front) else { return };
            if let Some(job) = next {
                job();
            } else {
                self.parker.sleep(None, None);
            }
        }
    }
}

pub(super) struct QpThread {
    pub(super) jobs: Arc<Jobs>,
    thread: Option<Thread>,
}

impl QpThread {
    pub(super) fn start() -> io::Result<Self> {
        let waiting = Lock::new(Some(VecDeque::new()));
        let jobs = Arc::new(Jobs { waiting, parker: Parker::default() });
        let served = jobs.clone();
        let thread = spawn("vipl-verbs", Role::Progress, move || served.serve())?;
        Ok(Self { jobs, thread: Some(thread) })
    }
}

impl Drop for QpThread {
    fn drop(&mut self) {
        self.jobs.close();
        if let Some(thread) = self.thread.take() {
            thread.join();
        }
    }
}

/// When it is dropped, the thread takes over its queue pairs.
pub(super) struct DeferredDestroy {
    jobs: Arc<Jobs>,
    queue_pairs: Vec<Arc<QueuePair>>,
}

impl DeferredDestroy {
    pub(super) fn new(jobs: &Arc<Jobs>) -> Self {
        Self { jobs: jobs.clone(), queue_pairs: Vec::new() }
    }

    /// Once this returns, the queue pair touches no memory.
    pub(super) fn add(&mut self, queue_pair: Arc<QueuePair>) {
        queue_pair.stop();
        self.queue_pairs.push(queue_pair);
    }
}

impl Drop for DeferredDestroy {
    fn drop(&mut self) {
        let queue_pairs = std::mem::take(&mut self.queue_pairs);
        self.jobs.push(move || drop(queue_pairs));
    }
}
