//! An open RDMA device: what its connections share, and the events that the progress thread reads.

use std::io;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Relaxed};

use super::buffers::{Budget, LARGE, SendBuffers};
use super::cache::{Domains, Policy};
use super::ports;
use super::qp_thread::QpThread;
use super::sys::{CompletionChannel, Context, DeviceEvent, Pd, fork_safety};
use super::worker::{Member, Wakeup, Worker};
use crate::os::deletion::DeletionWatch;
use crate::os::limits;
use crate::os::poller::{EventFd, Poller, Token, Watched};

/// Up to this many connections each get a worker to themselves, so that their threads share
/// nothing. More workers than cores would gain little, and each pins buffers of its own.
const MAX_PARALLEL: usize = 4;

/// What a connection keeps of its device.
pub(super) struct Device {
    pub(super) context: Arc<Context>,
    pub(super) domains: Arc<Domains>,
    has_failed: AtomicBool,
}

impl Device {
    pub(super) fn has_failed(&self) -> bool {
        self.has_failed.load(Relaxed)
    }
}

/// The tokens under which the poller reports the fds of all devices.
#[derive(Clone, Copy)]
pub(super) struct Tokens {
    pub(super) completions: Token,
    pub(super) wakeups: Token,
    pub(super) events: Token,
}

/// What the progress thread keeps of it.
pub(super) struct OpenDevice {
    pub(super) device: Arc<Device>,
    /// The domain of the pipes' queue pairs and buffers. None of the program's memory is in it.
    pd: Arc<Pd>,
    workers: Vec<Arc<Worker>>,
    parallel: usize,
    channel: Watched<Arc<CompletionChannel>>,
    wakeup: Arc<Wakeup>,
    flag: Watched<Arc<EventFd>>,
    events: Watched<Arc<Context>>,
    /// Some drivers send no event when their device is deleted, and make that wait until we let go.
    deletion: Option<Watched<DeletionWatch>>,
    pub(super) qp_thread: QpThread,
}

impl OpenDevice {
    pub(super) fn new(
        name: &str,
        poller: &Arc<Poller>,
        tokens: Tokens,
        zero_copy: bool,
    ) -> io::Result<Self> {
        let context = Arc::new(Context::open(name, ports::is_software(name))?);
        let policy = Policy { zero_copy, fork: fork_safety(), uses_bases: !ports::is_rdmavt(name) };
        let domains = Domains::new(&context, &Budget::new(limits::locked_memory()), policy);
        let flag = Arc::new(EventFd::new()?);
        let deletion = DeletionWatch::of(context.file())
            .and_then(|deletion| Watched::new(deletion, poller, tokens.events));
        Ok(Self {
            pd: Pd::new(&context)?,
            workers: Vec::new(),
            parallel: std::thread::available_parallelism()
                .map_or(1, usize::from)
                .clamp(2, MAX_PARALLEL),
            channel: Watched::new(CompletionChannel::new(&context)?, poller, tokens.completions)?,
            wakeup: Arc::new(Wakeup { flag: flag.clone(), has_alerts: false.into() }),
            flag: Watched::new(flag, poller, tokens.wakeups)?,
            events: Watched::new(context.clone(), poller, tokens.events)?,
            deletion: deletion.ok(),
            qp_thread: QpThread::start()?,
            device: Arc::new(Device { context, domains, has_failed: false.into() }),
        })
    }

    /// Gives a new connection its place in the worker with the fewest.
    pub(super) fn join(&mut self, token: Token) -> io::Result<Member> {
        let loads = self.workers.iter().filter_map(|worker| Some((worker.load()?, worker.clone())));
        let least = loads.min_by_key(|(load, _)| *load);
        let budget = &self.device.domains.budget;
        let may_add = self.workers.len() < self.parallel && budget.can_spare(64 * LARGE);
        let worker = match (least, self.workers.len()) {
            (Some((1.., shared)), _) if may_add => self.add_worker(None).unwrap_or(shared),
            (Some((_, worker)), _) => worker,
            (None, 0) => self.add_worker(None)?,
            // Every completion queue is full, but the buffers are not.
            (None, count) => self
                .add_worker(Some(self.workers[count % self.parallel.min(count)].buffers.clone()))?,
        };
        Ok(worker.join(token))
    }

    fn add_worker(&mut self, buffers: Option<Arc<SendBuffers>>) -> io::Result<Arc<Worker>> {
        let buffers =
            buffers.map_or_else(|| SendBuffers::new(&self.pd, &self.device.domains.budget), Ok)?;
        let worker = Worker::new(&self.channel, self.workers.len(), buffers, &self.wakeup)?;
        self.workers.push(worker.clone());
        Ok(worker)
    }

    /// Reads what the poller has reported, and adds the connections that are to be served.
    pub(super) fn on_event(
        &self,
        token: Token,
        tokens: Tokens,
        due: &mut Vec<Token>,
    ) -> DeviceEvent {
        let event = if token == tokens.completions {
            let reported = self.channel.take_event();
            if let Ok(Some(number)) = reported {
                self.workers[number].on_event(due);
            }
            if reported.is_ok() { DeviceEvent::None } else { DeviceEvent::Failed }
        } else if token == tokens.wakeups {
            self.flag.lower();
            let has_alerts = self.wakeup.has_alerts.swap(false, Acquire);
            for worker in &self.workers {
                worker.on_wakeup(has_alerts, due);
            }
            DeviceEvent::None
        } else if self
            .deletion
            .as_ref()
            .is_some_and(|deletion| deletion.has_happened(self.events.file()))
        {
            DeviceEvent::Failed
        } else {
            self.events.take_events()
        };
        if event == DeviceEvent::Failed {
            self.device.has_failed.store(true, Relaxed);
        }
        if event != DeviceEvent::None {
            for worker in &self.workers {
                worker.alert_all(due);
            }
        }
        event
    }
}
