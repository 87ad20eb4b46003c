//! The threads that run handlers, and how they are joined without ever closing a cycle.

use std::cell::RefCell;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::task::{Poll, Waker};
use std::thread::{JoinHandle, Thread};

use rustc_hash::FxHashMap;

use crate::os::fork::PerProcess;
use crate::os::park::{Sleepers, Wakeups, block_on};
use crate::os::sync::Lock;
use crate::os::thread::spawn;
use crate::via::error::{Error, Result};

/// Something that a destroy may have to wait for: a whole thread, or one call of the error handler.
#[derive(Default)]
pub(super) struct Activity(Lock<Standing>);

#[derive(Default)]
struct Standing {
    is_over: bool,
    waits_for: Option<Arc<Activity>>,
    sleepers: Sleepers,
}

/// Held to add an edge to the graph of who waits for whom, which therefore never has a cycle.
static GRAPH: PerProcess<Lock<()>> = PerProcess::new();

thread_local! {
    static CURRENT: RefCell<Option<Arc<Activity>>> = const { RefCell::new(None) };
}

pub(super) fn is_in_handler() -> bool {
    CURRENT.try_with(|current| current.borrow().is_some()).unwrap_or(false)
}

impl Activity {
    /// Does `work` as this activity. An enclosing one waits for it.
    pub(super) fn run(self: &Arc<Self>, work: impl FnOnce()) {
        let outer = CURRENT.replace(Some(self.clone()));
        outer.iter().for_each(|outer| outer.0.lock().waits_for = Some(self.clone()));
        shield(work);
        outer.iter().for_each(|outer| outer.0.lock().waits_for = None);
        CURRENT.set(outer);
        let (mut woken, mut standing) = (Wakeups::default(), self.0.lock());
        standing.is_over = true;
        standing.sleepers.release(&mut woken);
        drop(standing);
    }

    /// Waits until it is over. False, at once, if it is itself waiting for the caller.
    pub(super) fn wait(self: &Arc<Self>) -> bool {
        let own = CURRENT.try_with(|current| current.borrow().clone()).ok().flatten();
        if let Some(own) = &own {
            let _graph = GRAPH.get().lock();
            if std::iter::successors(Some(self.clone()), |next| next.0.lock().waits_for.clone())
                .any(|next| Arc::ptr_eq(&next, own))
            {
                return false;
            }
            own.0.lock().waits_for = Some(self.clone());
        }
        block_on(|waker| {
            let mut standing = self.0.lock();
            if standing.is_over {
                return Poll::Ready(());
            }
            standing.sleepers.add(waker);
            Poll::Pending
        });
        own.iter().for_each(|own| own.0.lock().waits_for = None);
        true
    }
}

/// A handler that panics has been reported by the panic hook, and must not take the thread along.
fn shield(work: impl FnOnce()) {
    let _ = catch_unwind(AssertUnwindSafe(work));
}

pub(super) type Job = Box<dyn FnOnce() + Send>;

pub(super) struct Worker {
    life: Arc<Activity>,
    cancelled: Arc<AtomicBool>,
    busy: Arc<AtomicBool>,
    thread: Thread,
    joinable: Lock<Option<JoinHandle<()>>>,
    /// Its join was skipped, so it is reaped later.
    is_orphan: AtomicBool,
}

impl Worker {
    /// A job that it has already taken is still done.
    pub(super) fn cancel(&self) {
        self.cancelled.store(true, SeqCst);
        self.thread.unpark();
    }

    /// Whether it has a job, or is looking for one.
    pub(super) fn is_busy(&self) -> bool {
        self.busy.load(SeqCst)
    }

    fn join(&self) -> bool {
        self.cancel();
        let is_over = self.life.wait();
        // The lock is held throughout, so that a second joiner does not return early.
        if is_over && let Some(thread) = self.joinable.lock().take() {
            let _ = thread.join();
        }
        is_over
    }
}

/// Every worker of a NIC that has not been joined, so that a close can wait for them all.
#[derive(Default)]
pub(super) struct HandlerThreads {
    workers: Lock<FxHashMap<usize, Arc<Worker>>>,
    orphans: Lock<Vec<Arc<Worker>>>,
}

impl HandlerThreads {
    /// Starts a thread that does each job that `next` gives, until it gives `None`.
    pub(super) fn start(
        &self,
        name: &str,
        mut next: impl FnMut(&Waker) -> Poll<Option<Job>> + Send + 'static,
    ) -> Result<Arc<Worker>> {
        let (life, cancelled, busy): (Arc<Activity>, Arc<AtomicBool>, Arc<AtomicBool>) =
            Default::default();
        let (own_life, is_cancelled, is_busy) = (life.clone(), cancelled.clone(), busy.clone());
        let body = move || {
            own_life.run(|| {
                while let Some(job) = block_on(|waker| {
                    is_busy.store(true, SeqCst);
                    let job =
                        if is_cancelled.load(SeqCst) { Poll::Ready(None) } else { next(waker) };
                    is_busy.store(matches!(job, Poll::Ready(Some(_))), SeqCst);
                    job
                }) {
                    shield(job);
                }
            });
        };
        let thread = spawn(name, body)
            .map_err(|error| Error::system("start a thread for handlers", &error))?;
        let worker = Arc::new(Worker {
            life,
            cancelled,
            busy,
            thread: thread.thread().clone(),
            joinable: Lock::new(Some(thread)),
            is_orphan: AtomicBool::new(false),
        });
        self.workers.lock().insert(Arc::as_ptr(&worker).addr(), worker.clone());
        Ok(worker)
    }

    /// Cancels the workers, wakes them and joins them. No lock may be held.
    pub(super) fn cancel_and_join(&self, workers: impl IntoIterator<Item = Arc<Worker>>) {
        let mut workers: Vec<_> = workers.into_iter().collect();
        workers.iter().for_each(|worker| worker.cancel());
        workers.extend(self.orphans.lock().extract_if(.., |orphan| orphan.life.0.lock().is_over));
        for worker in workers {
            if worker.join() {
                self.workers.lock().remove(&Arc::as_ptr(&worker).addr());
            } else if !worker.is_orphan.swap(true, SeqCst) {
                self.orphans.lock().push(worker);
            }
        }
    }

    pub(super) fn all(&self) -> Vec<Arc<Worker>> {
        self.workers.lock().values().cloned().collect()
    }
}
