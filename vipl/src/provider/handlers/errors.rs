//! The error handler of a NIC, which runs on a thread of its own.

use std::collections::VecDeque;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use super::join::Execution;
use super::threads::{HandlerThread, HandlerThreads, Job};
use crate::os::heap;
use crate::os::sync::Lock;
use crate::via::descriptor::DescriptorAddress;
use crate::via::error::{ErrorCode, Result, warn_once};
use crate::via::handle::Handle;
use crate::via::status::Operation;

/// The most reports that wait for the handler. Lost connections are queued beyond it.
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
pub(crate) struct ErrorQueue(Lock<Reports>);

#[derive(Default)]
struct Reports {
    handler: Option<ErrorHandler>,
    thread: Option<Arc<HandlerThread>>,
    waiting: VecDeque<ErrorReport>,
    /// The last call of the handler, and the VI that it named.
    latest: Option<(Handle, Arc<Execution>)>,
}

impl ErrorQueue {
    /// Called under the VI's lock, or by the VI's destroy, so that none is queued after that.
    #[cold]
    pub(crate) fn push(&self, report: ErrorReport) {
        let is_loss = report.code == ErrorCode::ConnectionLost;
        // These two have been logged with their causes.
        if !is_loss && report.code != ErrorCode::PostDescriptor {
            warn_once!(target: "vipl::error", "{}", report.code);
        }
        let mut reports = self.0.lock();
        if reports.handler.is_none() {
            return;
        }
        let waiting = &mut reports.waiting;
        let has_room = if is_loss {
            waiting.try_reserve(1).is_ok()
        } else {
            waiting.len() < MAX_QUEUED && heap::reserve(waiting).is_ok()
        };
        if has_room {
            waiting.push_back(report);
        }
        if let Some(thread) = &reports.thread {
            thread.wake();
        }
    }

    /// Throws away the reports about a VI that the handler has not had.
    pub(crate) fn discard(&self, vi: Handle) {
        self.0.lock().waiting.retain(|report| report.vi != vi);
    }

    /// Waits for a call of the handler that names the VI, if one is running.
    pub(crate) fn await_call(&self, vi: Handle) {
        let latest = self.0.lock().latest.clone();
        if let Some((named, call)) = latest
            && named == vi
        {
            call.wait_with(|| call.sleep_until_over());
        }
    }

    /// Waits until the handler has been given every report about a VI that has gone.
    pub(crate) fn await_last_reports(&self, is_live: impl Fn(Handle) -> bool) {
        let Some(thread) = self.0.lock().thread.clone() else { return };
        let has_some = || self.0.lock().waiting.iter().any(|report| !is_live(report.vi));
        thread.life.wait_with(|| {
            while has_some() && !thread.is_cancelled() {
                std::thread::sleep(Duration::from_micros(200));
            }
        });
    }

    /// Gives the old handler. It may own objects of this NIC, so it must be dropped under no lock.
    pub(crate) fn replace_handler(&self, handler: Option<ErrorHandler>) -> Option<ErrorHandler> {
        let mut reports = self.0.lock();
        if handler.is_none() {
            reports.waiting.clear();
        }
        std::mem::replace(&mut reports.handler, handler)
    }

    pub(crate) fn has_handler(&self) -> bool {
        self.0.lock().handler.is_some()
    }

    /// Starts the thread, unless it runs already.
    pub(crate) fn start(self: &Arc<Self>, threads: &HandlerThreads) -> Result<()> {
        let queue = self.clone();
        threads.ensure(&mut self.0.lock().thread, "vipl-errors", move |_| queue.next_call())
    }

    fn next_call(&self) -> Poll<Option<Job>> {
        let mut reports = self.0.lock();
        let (Some(report), Some(handler)) = (reports.waiting.pop_front(), &reports.handler) else {
            return Poll::Pending;
        };
        let (handler, call) = (handler.clone(), Arc::new(Execution::new()));
        reports.latest = Some((report.vi, call.clone()));
        Poll::Ready(Some(Box::new(move || call.run(move || handler(report)))))
    }
}
