//! Threads that each run one queue's handlers, and how they are cancelled and joined.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::task::{Poll, Waker};

use rustc_hash::FxHashMap;

use super::join::Activity;
use crate::os::futex::Parker;
use crate::os::park::block_in;
use crate::os::sync::Lock;
use crate::os::thread::{Role, Thread, spawn};
use crate::os::unwind::contain;
use crate::via::error::{Error, Result};

pub(crate) type Job = Box<dyn FnOnce() + Send>;

pub(crate) struct HandlerThread {
    life: Arc<Activity>,
    cancelled: Arc<AtomicBool>,
    /// Whether it has a job. It is locked while the thread looks for one.
    busy: Arc<Lock<bool>>,
    parker: Arc<Parker>,
    joinable: Lock<Option<Thread>>,
    /// Its join was skipped, so it is reaped later.
    is_orphan: AtomicBool,
}

impl HandlerThread {
    /// A job that it has already taken is still done.
    pub(crate) fn cancel(&self) {
        self.cancelled.store(true, SeqCst);
        self.wake();
    }

    /// Has it look for a job.
    pub(crate) fn wake(&self) {
        self.parker.unpark();
    }

    /// Whether it is running the program's code. No lock may be held.
    pub(crate) fn is_busy(&self) -> bool {
        *self.busy.lock()
    }

    fn join(&self) -> bool {
        self.cancel();
        let is_over = self.life.wait();
        // The lock is held throughout, so that a second joiner does not return early.
        if is_over && let Some(thread) = self.joinable.lock().take() {
            thread.join();
        }
        is_over
    }
}

/// Every handler thread of a NIC that has not been joined, so that a close can wait for them all.
#[derive(Default)]
pub(crate) struct HandlerThreads {
    threads: Lock<FxHashMap<usize, Arc<HandlerThread>>>,
    orphans: Lock<Vec<Arc<HandlerThread>>>,
}

impl HandlerThreads {
    /// Starts a thread that does each job that `next` gives, until it gives `None`.
    pub(crate) fn start(
        &self,
        name: &str,
        mut next: impl FnMut(&Waker) -> Poll<Option<Job>> + Send + 'static,
    ) -> Result<Arc<HandlerThread>> {
        let (life, cancelled, busy): (Arc<Activity>, Arc<AtomicBool>, Arc<Lock<bool>>) =
            Default::default();
        let (own_life, is_cancelled, is_busy) = (life.clone(), cancelled.clone(), busy.clone());
        let parker = Arc::<Parker>::default();
        let own_parker = parker.clone();
        let body = move || {
            own_life.run(|| {
                while let Some(Some(job)) = block_in(&own_parker, None, |waker| {
                    let mut is_busy = is_busy.lock();
                    let job =
                        if is_cancelled.load(SeqCst) { Poll::Ready(None) } else { next(waker) };
                    *is_busy = matches!(job, Poll::Ready(Some(_)));
                    job
                }) {
                    contain(job);
                }
            });
        };
        let joinable = spawn(name, Role::Handler, body)
            .map_err(|error| Error::system("start a thread for handlers", &error))?;
        let thread = Arc::new(HandlerThread {
            life,
            cancelled,
            busy,
            parker,
            joinable: Lock::new(Some(joinable)),
            is_orphan: AtomicBool::new(false),
        });
        self.threads.lock().insert(Arc::as_ptr(&thread).addr(), thread.clone());
        Ok(thread)
    }

    /// Cancels the threads, wakes them and joins them. No lock may be held.
    pub(crate) fn cancel_and_join(&self, threads: impl IntoIterator<Item = Arc<HandlerThread>>) {
        let mut threads: Vec<_> = threads.into_iter().collect();
        threads.iter().for_each(|thread| thread.cancel());
        threads.extend(self.orphans.lock().extract_if(.., |orphan| orphan.life.is_over()));
        for thread in threads {
            if thread.join() {
                self.threads.lock().remove(&Arc::as_ptr(&thread).addr());
            } else if !thread.is_orphan.swap(true, SeqCst) {
                self.orphans.lock().push(thread);
            }
        }
    }

    pub(crate) fn all(&self) -> Vec<Arc<HandlerThread>> {
        self.threads.lock().values().cloned().collect()
    }
}
