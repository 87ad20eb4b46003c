//! The error handler of a NIC, which runs on a thread of its own.

use std::collections::VecDeque;
use std::sync::{Arc, Weak};
use std::task::{Poll, Waker};

use super::nic::{Nic, PROCESS};
use super::worker::{Activity, Job, Worker};
use crate::link::endpoint::AsyncError;
use crate::os::park::{Sleepers, Wakeups};
use crate::via::descriptor::DescriptorAddress;
use crate::via::error::{ErrorCode, Result, warn_once};
use crate::via::handle::Handle;
use crate::via::status::Operation;

/// Beyond this many that the handler has not seen, only lost connections are still queued.
const BACKLOG: usize = 1 << 16;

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
pub(super) struct ErrorQueue {
    pub(super) handler: Option<ErrorHandler>,
    pub(super) worker: Option<Arc<Worker>>,
    queue: VecDeque<ErrorReport>,
    /// The last call of the handler, and the VI that it named.
    latest: Option<(Handle, Arc<Activity>)>,
    sleepers: Sleepers,
}

impl Nic {
    /// Called under the VI's lock, so that none is queued once the VI's handle is dead.
    #[cold]
    pub(super) fn report(&self, vi: Handle, alarm: AsyncError, woken: &mut Wakeups) {
        let AsyncError { code, operation, descriptor } = alarm;
        let mut alarms = self.alarms.lock();
        if alarms.handler.is_some()
            && (alarms.queue.len() < BACKLOG || code == ErrorCode::ConnectionLost)
        {
            alarms.queue.push_back(ErrorReport {
                nic: self.handle,
                vi,
                code,
                operation,
                descriptor,
            });
            alarms.sleepers.release(woken);
        }
        drop(alarms);
        if code != ErrorCode::ConnectionLost {
            warn_once!("{code}");
        }
    }

    /// Once this returns, the handler is not running for the VI, and will not.
    pub(super) fn silence(&self, vi: Handle) {
        let mut alarms = self.alarms.lock();
        alarms.queue.retain(|report| report.vi != vi);
        let running = alarms.latest.clone().filter(|(named, _)| *named == vi);
        drop(alarms);
        running.map(|(_, call)| call.wait());
    }

    pub(super) fn start_alarm_thread(self: &Arc<Self>, alarms: &mut ErrorQueue) -> Result<()> {
        if alarms.worker.is_none() {
            let nic = Arc::downgrade(self);
            alarms.worker =
                Some(self.threads.start("vipl-errors", move |waker| next_call(&nic, waker))?);
        }
        Ok(())
    }
}

fn next_call(nic: &Weak<Nic>, waker: &Waker) -> Poll<Option<Job>> {
    let Some(nic) = nic.upgrade() else { return Poll::Ready(None) };
    let mut alarms = nic.alarms.lock();
    let (Some(report), Some(handler)) = (alarms.queue.pop_front(), alarms.handler.as_ref()) else {
        alarms.sleepers.add(waker);
        return Poll::Pending;
    };
    let (handler, call) = (handler.clone(), Arc::<Activity>::default());
    alarms.latest = Some((report.vi, call.clone()));
    Poll::Ready(Some(Box::new(move || call.run(move || handler(report)))))
}

/// `VipErrorCallback`. Without a handler, errors are only logged.
pub fn set_error_handler(nic: Handle, handler: Option<ErrorHandler>) -> Result<()> {
    let nic = Nic::find(nic)?;
    let tables = nic.tables()?;
    let mut alarms = nic.alarms.lock();
    match handler {
        Some(_) => {
            PROCESS.get().check_awake().and_then(|()| nic.start_alarm_thread(&mut alarms))?
        }
        None => alarms.queue.clear(),
    }
    let old = std::mem::replace(&mut alarms.handler, handler);
    // The old one may own objects of this NIC.
    drop((alarms, tables));
    drop(old);
    Ok(())
}
