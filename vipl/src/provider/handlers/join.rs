//! The graph of which handler waits for which, so that no join ever closes a cycle.

use std::cell::RefCell;
use std::mem::ManuallyDrop;
use std::sync::Arc;
use std::task::Poll;

use crate::os::fork::PerProcess;
use crate::os::park::{Sleepers, Wakeups, block_on};
use crate::os::sync::Lock;
use crate::os::unwind::contain;

/// Something that a destroy may have to wait for: a whole thread, or one call of the error handler.
#[derive(Default)]
pub(super) struct Activity(Lock<Node>);

#[derive(Default)]
struct Node {
    is_over: bool,
    waits_for: Option<Arc<Activity>>,
    sleepers: Sleepers,
}

/// Held to add an edge to the graph of who waits for whom, which therefore never has a cycle.
static GRAPH: PerProcess<Lock<()>> = PerProcess::new();

thread_local! {
    /// It is empty by the time that a thread ends. Registering a destructor could abort.
    static CURRENT: ManuallyDrop<RefCell<Option<Arc<Activity>>>> =
        const { ManuallyDrop::new(RefCell::new(None)) };
}

pub(crate) fn is_in_handler() -> bool {
    CURRENT.with(|current| current.borrow().is_some())
}

impl Activity {
    /// Does `work` as this activity. An enclosing one waits for it.
    pub(super) fn run(self: &Arc<Self>, work: impl FnOnce()) {
        let outer = CURRENT.with(|current| current.replace(Some(self.clone())));
        outer.iter().for_each(|outer| outer.0.lock().waits_for = Some(self.clone()));
        contain(work);
        outer.iter().for_each(|outer| outer.0.lock().waits_for = None);
        CURRENT.with(|current| current.replace(outer));
        let (mut woken, mut node) = (Wakeups::default(), self.0.lock());
        node.is_over = true;
        node.sleepers.release(&mut woken);
        drop(node);
    }

    pub(super) fn is_over(&self) -> bool {
        self.0.lock().is_over
    }

    /// Waits until it is over. False, at once, if it is itself waiting for the caller.
    pub(super) fn wait(self: &Arc<Self>) -> bool {
        let own = CURRENT.with(|current| current.borrow().clone());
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
            let mut node = self.0.lock();
            if node.is_over {
                return Poll::Ready(());
            }
            node.sleepers.add(waker);
            Poll::Pending
        });
        own.iter().for_each(|own| own.0.lock().waits_for = None);
        true
    }
}
