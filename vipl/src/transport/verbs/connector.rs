//! A thread that connects the further rails of one device. On RoCE that waits for the neighbour's
//! address, for a second if the path is cut, and the rails that work must not wait with it.

use std::io;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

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

/// The thread starts with the first job.
#[derive(Default)]
pub(super) struct Connector {
    queue: Arc<Queue>,
    thread: Option<Thread>,
}

impl Connector {
    pub(super) fn run(&mut self, job: impl FnOnce() + Send + 'static) -> io::Result<()> {
        if self.thread.is_none() {
            let queue = self.queue.clone();
            self.thread = Some(spawn("vipl-rails", Role::Progress, move || queue.serve())?);
        }
        self.queue.jobs.lock().push(Box::new(job));
        self.queue.parker.unpark();
        Ok(())
    }

    /// Drops the jobs that have not begun, and does not wait for one that has.
    pub(super) fn close(&self) {
        self.queue.is_closed.store(true, Relaxed);
        self.queue.jobs.lock().clear();
        self.queue.parker.unpark();
    }
}

impl Queue {
    fn serve(&self) {
        while !self.is_closed.load(Relaxed) {
            let jobs = std::mem::take(&mut *self.jobs.lock());
            if jobs.is_empty() {
                self.parker.sleep(None, None);
            }
            jobs.into_iter().take_while(|_| !self.is_closed.load(Relaxed)).for_each(|job| job());
        }
    }
}

impl Drop for Connector {
    fn drop(&mut self) {
        self.close();
        self.thread.take().into_iter().for_each(Thread::join);
    }
}
