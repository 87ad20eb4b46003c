//! The graph of which handler waits for which, so that no join ever closes a cycle.

use std::cell::Cell;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use rustc_hash::FxHashMap;

use crate::os::fork::PerProcess;
use crate::os::sync::Lock;
use crate::os::unwind::contain;

/// Something that a destroy may have to wait for: a whole thread, or one call of the error handler.
pub(super) struct Execution {
    id: u64,
    end: OnceLock<()>,
}

/// For each execution that is waiting, the id of the one that it waits for. It never has a cycle.
static WAITS_FOR: PerProcess<Lock<FxHashMap<u64, u64>>> = PerProcess::new();

thread_local! {
    /// The execution that this thread is in. It is a plain number, so that it can still be read
    /// while the thread runs the program's key destructors.
    static CURRENT: Cell<Option<u64>> = const { Cell::new(None) };
}

pub(crate) fn is_in_handler() -> bool {
    CURRENT.get().is_some()
}

impl Execution {
    pub(super) fn new() -> Self {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        Self { id: NEXT_ID.fetch_add(1, Relaxed), end: OnceLock::new() }
    }

    /// Makes this the calling thread's execution until the thread has gone. That includes the
    /// program's key destructors, which a join waits for and which may call the library.
    pub(super) fn adopt_thread(&self) {
        CURRENT.set(Some(self.id));
    }

    /// Does `work` as this execution, and ends it. The thread's own execution waits for it meanwhile.
    pub(super) fn run(&self, work: impl FnOnce()) {
        self.wait_with(|| {
            let outer = CURRENT.replace(Some(self.id));
            contain(work);
            CURRENT.set(outer);
        });
        self.finish();
    }

    pub(super) fn finish(&self) {
        let _ = self.end.set(());
    }

    pub(super) fn is_over(&self) -> bool {
        self.end.get().is_some()
    }

    /// Runs `wait`, which blocks until this execution has got somewhere. If the execution is itself
    /// waiting for the caller, that would be for ever, so this returns false at once.
    pub(super) fn wait_with(&self, wait: impl FnOnce()) -> bool {
        let Some(own) = CURRENT.get() else {
            wait();
            return true;
        };
        let mut graph = WAITS_FOR.get().lock();
        if std::iter::successors(Some(self.id), |id| graph.get(id).copied()).any(|id| id == own) {
            return false;
        }
        graph.insert(own, self.id);
        drop(graph);
        wait();
        WAITS_FOR.get().lock().remove(&own);
        true
    }

    /// Sleeps until `finish`. Call it only within `wait_with`.
    pub(super) fn sleep_until_over(&self) {
        self.end.wait();
    }
}
