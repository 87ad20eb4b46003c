//! Threads that each run one queue's handlers, and how they are cancelled and joined.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::task::{Poll, Waker};

use rustc_hash::FxHashMap;

use super::join::Execution;
use crate::os::futex::Parker;
use crate::os::sync::Lock;
use crate::os::thread::{Role, Thread, spawn};
use crate::os::unwind::contain;
use crate::via::error::{Error, Result};

pub(crate) type Job = Box<dyn FnOnce() + Send>;

pub(crate) struct HandlerThread {
    /// It is over once the thread has been joined.
    pub(super) life: Execution,
    is_cancelled: AtomicBool,
    /// Whether it has a job. It is locked while the thread looks for one.
    is_busy: Lock<bool>,
    parker: Arc<Parker>,
    /// The first joiner takes this.
    joinable: Lock<Option<Thread>>,
    /// It has left its loop, and only the program's key destructors can still delay a join.
    has_returned: AtomicBool,
}

impl HandlerThread {
    /// A job that it has already taken is still done.
    pub(crate) fn cancel(&self) {
        self.is_cancelled.store(true, SeqCst);
        self.wake();
    }

    pub(super) fn is_cancelled(&self) -> bool {
        self.is_cancelled.load(SeqCst)
    }

    /// Has it look for a job.
    pub(crate) fn wake(&self) {
        self.parker.unpark();
    }

    /// Whether it is running the program's code. No lock may be held.
    pub(crate) fn is_busy(&self) -> bool {
        *self.is_busy.lock()
    }

    fn run(&self, mut next: impl FnMut(&Waker) -> Poll<Option<Job>>) {
        self.life.adopt_thread();
        let waker = Waker::from(self.parker.clone());
        loop {
            let mut is_busy = self.is_busy.lock();
            let found = if self.is_cancelled() { Poll::Ready(None) } else { next(&waker) };
            *is_busy = matches!(found, Poll::Ready(Some(_)));
            drop(is_busy);
            match found {
                Poll::Ready(Some(job)) => _ = contain(job),
                Poll::Ready(None) => break,
                Poll::Pending => self.parker.sleep(None, None),
            }
        }
        self.has_returned.store(true, SeqCst);
    }

    /// False, at once, if the thread is itself waiting for the caller.
    fn join(&self) -> bool {
        self.life.wait_with(|| {
            let joinable = self.joinable.lock().take();
            match joinable {
                Some(thread) => {
                    thread.join();
                    self.life.finish();
                }
                None => self.life.sleep_until_over(),
            }
        })
    }
}

/// Every handler thread of a NIC that has not been joined, so that a close can wait for them all.
#[derive(Default)]
pub(crate) struct HandlerThreads {
    threads: Lock<FxHashMap<usize, Arc<HandlerThread>>>,
    /// Those whose join was skipped. A later teardown joins them, and a second join does no harm.
    orphans: Lock<Vec<Arc<HandlerThread>>>,
}

impl HandlerThreads {
    /// Makes sure that `place` holds a thread. A new one does each job that `next` gives, until that
    /// gives `None`. It also replaces one that a suspension has joined.
    pub(super) fn ensure(
        &self,
        place: &mut Option<Arc<HandlerThread>>,
        name: &str,
        next: impl FnMut(&Waker) -> Poll<Option<Job>> + Send + 'static,
    ) -> Result<()> {
        if place.as_ref().is_some_and(|thread| !thread.life.is_over()) {
            return Ok(());
        }
        let thread = Arc::new(HandlerThread {
            life: Execution::new(),
            is_cancelled: AtomicBool::new(false),
            is_busy: Lock::new(false),
            parker: Arc::default(),
            joinable: Lock::new(None),
            has_returned: AtomicBool::new(false),
        });
        let own = thread.clone();
        let joinable = spawn(name, Role::Handler, move || own.run(next))
            .map_err(|error| Error::system("start a thread for handlers", &error))?;
        *thread.joinable.lock() = Some(joinable);
        self.threads.lock().insert(Arc::as_ptr(&thread).addr(), thread.clone());
        *place = Some(thread);
        Ok(())
    }

    /// Cancels the threads, wakes them and joins them. No lock may be held.
    pub(crate) fn cancel_and_join(&self, threads: impl IntoIterator<Item = Arc<HandlerThread>>) {
        let mut threads: Vec<_> = threads.into_iter().collect();
        for thread in &threads {
            thread.cancel();
        }
        threads.extend(self.orphans.lock().extract_if(.., |it| it.has_returned.load(SeqCst)));
        for thread in threads {
            if thread.join() {
                self.threads.lock().remove(&Arc::as_ptr(&thread).addr());
            } else {
                self.orphans.lock().push(thread);
            }
        }
    }

    pub(crate) fn cancel_and_join_all(&self) {
        self.cancel_and_join(self.all());
    }

    pub(crate) fn all(&self) -> Vec<Arc<HandlerThread>> {
        self.threads.lock().values().cloned().collect()
    }
}
