//! A thread that connects and destroys QPs, for one device. On a cut path, RoCE waits a second for the
//! neighbour's address, and Soft-RoCE's destroy waits three for its packets. The progress thread and
//! the rails that work must not wait with them.

use std::io;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};

use super::sys::QueuePair;
use crate::os::futex::Parker;
use crate::os::sync::Lock;
use crate::os::thread::{Role, Thread, spawn};

type Job = Box<dyn FnOnce() + Send>;

#[derive(Default)]
struct Queue {
    jobs: Lock<Vec<Job>>,
    is_closed: AtomicBool,
    parker: Parker,
}

/// The thread starts on first use.
#[derive(Default)]
pub(super) struct QpThread {
    queue: Arc<Queue>,
    thread: Option<Thread>,
}

impl QpThread {
    fn start(&mut self) -> io::Result<&Arc<Queue>> {
        if self.thread.is_none() {
            let queue = self.queue.clone();
            self.thread = Some(spawn("vipl-verbs", Role::Progress, move || queue.serve())?);
        }
        Ok(&self.queue)
    }

    pub(super) fn run(&mut self, job: impl FnOnce() + Send + 'static) -> io::Result<()> {
        self.start()?.push(Box::new(job));
        Ok(())
    }

    pub(super) fn deferred_destroy(&mut self) -> Option<DeferredDestroy> {
        Some(DeferredDestroy { queue: Arc::downgrade(self.start().ok()?), queue_pairs: Vec::new() })
    }

    /// Drops the jobs that have not begun, and does not wait for one that has.
    pub(super) fn close(&self) {
        self.queue.is_closed.store(true, Relaxed);
        // Dropping a job may add another.
        let jobs = std::mem::take(&mut *self.queue.jobs.lock());
        drop(jobs);
        self.queue.parker.unpark();
    }
}

/// When it is dropped, the thread takes over its queue pairs.
pub(super) struct DeferredDestroy {
    queue: Weak<Queue>,
    queue_pairs: Vec<Arc<QueuePair>>,
}

impl DeferredDestroy {
    /// Once this returns, the queue pair touches no memory.
    pub(super) fn add(&mut self, queue_pair: Arc<QueuePair>) {
        queue_pair.stop();
        self.queue_pairs.push(queue_pair);
    }
}

impl Drop for DeferredDestroy {
    fn drop(&mut self) {
        let queue_pairs = std::mem::take(&mut self.queue_pairs);
        if let Some(queue) = self.queue.upgrade() {
            queue.push(Box::new(move || drop(queue_pairs)));
        }
    }
}

impl Queue {
    /// A closed queue drops the job, but only once the lock is free, as dropping a job may push another.
    fn push(&self, job: Job) {
        let mut jobs = self.jobs.lock();
        if !self.is_closed.load(Relaxed) {
            jobs.push(job);
            self.parker.unpark();
        }
    }

    fn serve(&self) {
        while !self.is_closed.load(Relaxed) {
            let jobs = std::mem::take(&mut *self.jobs.lock());
            if jobs.is_empty() {
                self.parker.sleep(None, None);
            }
            for job in jobs {
                if !self.is_closed.load(Relaxed) {
                    job();
                }
            }
        }
    }
}

impl Drop for QpThread {
    fn drop(&mut self) {
        self.close();
        if let Some(thread) = self.thread.take() {
            thread.join();
        }
    }
}
