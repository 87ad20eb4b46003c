//! The error handler of a NIC, which runs on a thread of its own.

use std::collections::VecDeque;
use std::sync::Arc;
use std::task::Poll;

use super::join::Activity;
use super::threads::{HandlerThread, HandlerThreads, Job};
use crate::os::heap;
use crate::os::sync::Lock;
use crate::via::descriptor::DescriptorAddress;
use crate::via::error::{ErrorCode, Result, warn_once};
use crate::via::handle::Handle;
use crate::via::status::Operation;

/// Beyond this many that the handler has not seen, or without memory, only lost connections are still queued.
const MAX_QUEUED: usize = 1 << 16;

/// `VIP_ERROR_DESCRIPTOR`.
#[derive(Clone, Copy, Debug)]
pub struct ErrorReport {
    /// The NIC handle.
    pub nic: Handle,
    /// The VI.
    pub vi: Handle,
    /// What happened.
    pub code: ErrorCode,
    /// The operation concerned.
    pub operation: Operation,
    /// The descriptor concerned, if there is one.
    pub descriptor: Option<DescriptorAddress>,
}

/// An error handler.
pub type ErrorHandler = Arc<dyn Fn(ErrorReport) + Send + Sync>;

#[derive(Default)]
pub(crate) struct ErrorQueue(Lock<State>);

#[derive(Default)]
struct State {
    handler: Option<ErrorHandler>,
    thread: Option<Arc<HandlerThread>>,
    reports: VecDeque<ErrorReport>,
    /// The last call of the handler, and the VI that it named.
    latest: Option<(Handle, Arc<Activity>)>,
}

impl ErrorQueue {
    /// Called under the VI's lock, so that none is queued once the VI's handle is dead.
    #[cold]
    pub(crate) fn push(&self, report: ErrorReport) {
        let (mut state, is_loss) = (self.0.lock(), report.code == ErrorCode::ConnectionLost);
        let has_room = |reports: &mut VecDeque<_>| match is_loss {
            true => reports.try_reserve(1).is_ok(),
            false => reports.len() < MAX_QUEUED && heap::reserve(reports).is_ok(),
        };
        if state.handler.is_some() && has_room(&mut state.reports) {
            state.reports.push_back(report);
            state.thread.iter().for_each(|thread| thread.wake());
        }
        drop(state);
        if !is_loss {
            warn_once!(target: "vipl::error", "{}", report.code);
        }
    }

    /// Once this returns, the handler is not running for the VI, and will not.
    pub(crate) fn cancel(&self, vi: Handle) {
        let mut state = self.0.lock();
        state.reports.retain(|report| report.vi != vi);
        let running = state.latest.clone().filter(|(named, _)| *named == vi);
        drop(state);
        running.map(|(_, call)| call.wait());
    }

    /// Gives the old handler. It may own objects of this NIC, so it must be dropped under no lock.
    pub(crate) fn replace_handler(&self, handler: Option<ErrorHandler>) -> Option<ErrorHandler> {
        let mut state = self.0.lock();
        if handler.is_none() {
            state.reports.clear();
        }
        std::mem::replace(&mut state.handler, handler)
    }

    pub(crate) fn has_handler(&self) -> bool {
        self.0.lock().handler.is_some()
    }

    /// Starts the thread, unless it runs already.
    pub(crate) fn start(self: &Arc<Self>, threads: &HandlerThreads) -> Result<()> {
        let (mut state, queue) = (self.0.lock(), Arc::downgrade(self));
        if state.thread.is_none() {
            let next = move |_: &_| queue.upgrade().map_or(Poll::Ready(None), |it| it.next_call());
            state.thread = Some(threads.start("vipl-errors", next)?);
        }
        Ok(())
    }

    pub(crate) fn take_thread(&self) -> Option<Arc<HandlerThread>> {
        self.0.lock().thread.take()
    }

    fn next_call(&self) -> Poll<Option<Job>> {
        let mut state = self.0.lock();
        let (Some(report), Some(handler)) = (state.reports.pop_front(), &state.handler) else {
            return Poll::Pending;
        };
        let (handler, call) = (handler.clone(), Arc::<Activity>::default());
        state.latest = Some((report.vi, call.clone()));
        Poll::Ready(Some(Box::new(move || call.run(move || handler(report)))))
    }
}
