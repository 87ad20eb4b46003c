//! A VI, and what happens when its descriptors finish or its connection changes state.

use std::time::{Duration, Instant};

use super::completions::{Awaited, Completions, Demand};
use super::connection::{ConnectResult, Connection, PendingAttempt, Remains, TARGET};
use crate::connect::address::Address;
use crate::connect::id::Id;
use crate::connect::request::{self, Command};
use crate::link::End;
use crate::link::endpoint::{AsyncError, Endpoint};
use crate::link::linger::{DrainTimeout, Linger};
use crate::os::driver::Register;
use crate::os::park::Deadline;
use crate::provider::cq::Cq;
use crate::provider::handlers::ErrorReport;
use crate::provider::mailbox::Task;
use crate::provider::object::{Object, Owner, object};
use crate::provider::policy::arming::Arming;
use crate::provider::policy::batching::Batching;
use crate::provider::policy::cq_activity::CqActivity;
use crate::provider::policy::loss_report::LossReport;
use crate::provider::process::check_awake;
use crate::transport::Failure;
use crate::via::attributes::{Transport, ViAttributes, ViState, WorkQueue};
use crate::via::error::{Error, ErrorCode, Result, warn_once};
use crate::via::handle::Handle;
use crate::via::status::Operation;
use crate::via::tables::slots::Locked;

/// How long the receives of a VI whose peer has disconnected stay posted, on a CQ that is still busy.
/// Programs in the style of MPI die on a flushed receive while they finish a last barrier.
const FLUSH_DELAY: Duration = Duration::from_secs(1);

/// Aligned, so that two threads on two VIs share no cache line.
#[repr(align(128))]
pub(crate) struct Vi {
    pub(crate) handle: Handle,
    pub(crate) owner: Owner,
    pub(crate) endpoint: Endpoint,
    /// Only this folder changes its state.
    pub(crate) connection: Connection,
    pub(crate) completions: Completions,
    pub(super) arming: Arming,
    pub(super) batching: Batching,
    pub(super) empty_polls: u32,
    /// Set if its tasks' executor has an I/O driver to wake them.
    pub(crate) register_with_driver: Option<Register>,
    /// Set while such a task arms it. Whoever else arms it needs the progress thread.
    pub(super) keeps_driver: bool,
    /// When the progress thread's timer for this VI fires.
    pub(crate) timer: Deadline,
    /// When the state last changed, and why the last connection ended, until the next attempt.
    pub(crate) since: Instant,
    pub(crate) end: Option<End>,
    /// Once it is idle again, who was at the other end, until the next attempt.
    pub(super) last_peer: Option<Address>,
    pub(super) loss_report: Option<LossReport>,
    /// A peer request whose result has not been collected. It outlives its attempt.
    pub(crate) peer_request: Option<ConnectResult>,
    /// How many disconnects have woken its blocked callers.
    pub(crate) epoch: u64,
    pub(crate) user_data: usize,
}

object!(child Vi, "VI");

/// What `VipQueryVi` reports, and more.
#[derive(Clone, Debug)]
pub struct ViInfo {
    /// Its state.
    pub state: ViState,
    /// Its attributes.
    pub attributes: ViAttributes,
    /// Its protection tag.
    pub ptag: Handle,
    /// How many descriptors are on the send queue and on the receive queue, finished or not.
    pub depths: [usize; 2],
    /// What carries its connection, and whom to.
    pub connection: Option<(Transport, Address)>,
}

/// Runs `work` under a VI's lock, and then wakes whom it has made ready.
#[inline(always)]
pub(crate) fn with_vi<T>(handle: Handle, work: impl FnOnce(&mut Vi) -> T) -> Result<T> {
    Ok(with_locked(Vi::lock(handle)?, work))
}

#[inline(always)]
pub(crate) fn with_locked<T>(mut locked: Locked<'_, Vi>, work: impl FnOnce(&mut Vi) -> T) -> T {
    let vi = &mut *locked;
    let result = work(vi);
    if !vi.completions.woken.is_empty() {
        let woken = std::mem::take(&mut vi.completions.woken);
        drop(locked);
        drop(woken);
    }
    result
}

impl Vi {
    pub(crate) fn new(handle: Handle, owner: Owner, endpoint: Endpoint, cqs: [Handle; 2]) -> Self {
        Self {
            handle,
            owner,
            endpoint,
            connection: Connection::Idle,
            completions: Completions::new(cqs),
            arming: Arming::default(),
            batching: Batching::default(),
            empty_polls: 0,
            register_with_driver: None,
            keeps_driver: false,
            timer: None,
            since: Instant::now(),
            end: None,
            last_peer: None,
            loss_report: None,
            peer_request: None,
            epoch: 0,
            user_data: 0,
        }
    }

    pub(crate) fn info(&self) -> ViInfo {
        ViInfo {
            state: self.connection.state(),
            attributes: self.endpoint.attributes,
            ptag: self.endpoint.pins.ptag(),
            depths: [self.endpoint.send.len(), self.endpoint.recv.len()],
            connection: self.connection.remote().map(|it| (it.transport, it.peer.address.clone())),
        }
    }

    /// Has the progress thread visit it at each tick, for as long as things happen.
    #[inline]
    pub(super) fn watch(&mut self) {
        if self.arming.watch() {
            self.owner.context.device.mailbox.send(Task::Watch(self.handle));
        }
    }

    /// Makes known what the link has finished or raised, and acts if it is ending.
    #[inline(always)]
    pub(super) fn publish(&mut self) {
        if self.connection.link().is_some_and(|link| link.is_ending()) {
            self.on_link_ending();
        }
        self.publish_queue(WorkQueue::Send);
        self.publish_queue(WorkQueue::Recv);
        if !self.endpoint.errors.is_empty() {
            self.publish_errors();
        }
        if self.completions.awaited.message || self.completions.awaited.room.is_some() {
            self.publish_awaited();
        }
    }

    #[cold]
    fn publish_awaited(&mut self) {
        let Awaited { message, room } = self.completions.awaited;
        if message && self.connection.link().is_none_or(|link| link.awaits_receive()) {
            self.completions.awaited.message = false;
            self.completions.nudge(WorkQueue::Recv);
        }
        if room.is_some_and(|demand| self.has_room_for(demand)) {
            self.completions.awaited.room = None;
            self.completions.nudge(WorkQueue::Send);
        }
    }

    /// Whether a stream's next message would finish, one way or the other, without the peer's program.
    pub(super) fn has_room_for(&mut self, Demand { len, credit }: Demand) -> bool {
        self.connection.link().is_none_or(|link| link.is_ending() || link.has_room_for(len, credit))
    }

    #[inline(always)]
    pub(super) fn publish_queue(&mut self, queue: WorkQueue) {
        match self.endpoint.queue(queue).take_completions() {
            0 => {}
            count if self.completions.of(queue).cq.is_null() => {
                // With nothing more to come, those who get none must hear that the queue is empty.
                let is_last =
                    self.endpoint.queue(queue).unfinished() == 0 && self.endpoint.pool.is_none();
                self.completions.raise(queue, if is_last { usize::MAX } else { count })
            }
            count => self.publish_to_cq(queue, count),
        }
    }

    /// Adds entries to a queue's CQ, and has its polls visit this VI.
    pub(super) fn publish_to_cq(&mut self, queue: WorkQueue, count: usize) {
        let handle = self.completions.of(queue).cq;
        let Some(mut cq) = Cq::find(handle) else { return };
        if count != 0 {
            cq.push((self.handle, queue), count, Self::is_live);
            cq.readiness.raise_for(count, &mut self.completions.woken);
        }
        if self.connection.link().is_some()
            && std::mem::replace(self.completions.activity(handle), CqActivity::BUSY)
                == CqActivity::Quiet
        {
            cq.activate(self.handle, Self::is_live);
        }
    }

    #[cold]
    fn publish_errors(&mut self) {
        let (context, vi) = (&self.owner.context, self.handle);
        for AsyncError { code, operation, descriptor } in self.endpoint.errors.drain(..) {
            self.endpoint.counters.errors += u64::from(code != ErrorCode::ConnectionLost);
            context.errors.push(ErrorReport { nic: context.nic, vi, code, operation, descriptor });
        }
    }

    /// Takes a step of the connection, and tells all who depend on the state.
    fn transition(&mut self, step: impl FnOnce(&mut Connection)) {
        let from = self.connection.state();
        step(&mut self.connection);
        let to = self.connection.state();
        if from != to {
            tracing::debug!(target: TARGET, vi = %self.handle, ?from, ?to, "state");
            self.since = Instant::now();
        }
        self.completions.wake_all();
        if self.endpoint.pool.is_some() {
            // No flush tells an event loop that its queue will now stay empty.
            self.completions.raise(WorkQueue::Recv, usize::MAX);
        }
        let change =
            isize::from(to == ViState::Connected) - isize::from(from == ViState::Connected);
        for mut cq in self.completions.cqs().filter_map(Cq::find) {
            cq.connected = cq.connected.wrapping_add_signed(change);
        }
    }
}

/// Connecting.
impl Vi {
    pub(crate) fn check_idle(&self) -> Result<()> {
        check_awake()?;
        match (&self.connection, self.connection.state()) {
            (Connection::Idle, _) => Ok(()),
            (_, state) => {
                Err(Error::state(format!("the VI's state is {state:?}; disconnect it first")))
            }
        }
    }

    /// The VI is idle.
    pub(crate) fn begin_attempt(&mut self, id: Id, command: Command) -> ConnectResult {
        // Any later, it would seem to be about the new connection.
        self.report_delayed_loss();
        let result = ConnectResult::default();
        let attempt = PendingAttempt { id, result: result.clone() };
        self.transition(|connection| *connection = Connection::Connecting(attempt));
        (self.peer_request, self.end, self.endpoint.faults) = Default::default();
        self.last_peer = None;
        self.owner.context.device.mailbox.command(command);
        result
    }

    /// Does nothing unless the VI is still waiting for that attempt.
    pub(crate) fn end_attempt(&mut self, id: Id, result: Result<request::Connection>) {
        let vi = self.handle;
        if self.connection.attempt().is_some_and(|attempt| attempt.id == id) {
            self.transition(|connection| connection.end_attempt(vi, result));
        }
    }

    /// If its link has paused, starts to look for a new pipe.
    pub(super) fn reconnect(&mut self) {
        if let Some(open) = self.connection.established() {
            open.reconnect(&self.endpoint, &self.owner.context.device.mailbox);
        }
    }

    /// Whether that attempt is its search for a new pipe.
    pub(crate) fn is_reconnecting(&mut self, id: Id) -> bool {
        self.connection.established().is_some_and(|open| open.search.id() == Some(id))
    }

    pub(crate) fn cancel_attempt(&mut self, why: Error) {
        if let Some(id) = self.connection.attempt().map(|attempt| attempt.id) {
            self.owner.context.device.mailbox.command(Command::Cancel(id));
            self.end_attempt(id, Err(why));
        }
    }
}

/// Ending.
impl Vi {
    /// The program has posted something that could not even be queued.
    #[cold]
    pub(super) fn fail(&mut self) {
        match self.connection.link() {
            Some(link) => link.stop(&mut self.endpoint, End::BrokenHere),
            None => {
                self.transition(Connection::fail);
                self.flush_if_failed();
            }
        }
        self.publish();
    }

    #[cold]
    fn on_link_ending(&mut self) {
        let Some(link) = self.connection.link() else { return };
        // An orderly end comes after the messages that were pushed out before it. A loss does not
        // wait for them.
        let end = link.end().or(link.peer_end().filter(|&end| end != End::Closed));
        if self.end.is_none() && link.peer_end().is_some() {
            self.end = link.peer_end();
            self.completions.wake_all();
        }
        if link.is_revoking() {
            self.watch();
        }
        if let (Some(end), Connection::Connected(_)) = (end, &self.connection) {
            self.on_connection_lost(end);
        }
        let timeout = match self.connection {
            Connection::Disconnecting { timeout, .. } => timeout,
            _ => DrainTimeout::new(),
        };
        let (endpoint, device) = (&mut self.endpoint, &self.owner.context.device);
        if self.connection.remains().is_some_and(|it| it.close_link(endpoint, device, timeout)) {
            self.end = self.end.or(end);
            self.flush_if_failed();
            self.completions.wake_all();
            self.watch();
        }
    }

    fn on_connection_lost(&mut self, end: End) {
        self.transition(Connection::fail);
        self.end = self.end.or(Some(end));
        self.watch();
        let (now, is_lenient) = (Instant::now(), !self.endpoint.is_strict());
        let is_cq_busy = || self.completions.cqs().filter_map(Cq::find).any(|cq| cq.connected != 0);
        if let (End::Closed, Connection::Error { flush_at, .. }) = (end, &mut self.connection) {
            *flush_at = (is_lenient && is_cq_busy()).then(|| now + FLUSH_DELAY);
        }
        let has_left = matches!(end, End::Closed | End::Lost(Failure::HungUp));
        if let Some(remote) = self.connection.remote() {
            let (vi, peer, _span) = (self.handle, &remote.peer.address, remote.span.enter());
            match has_left {
                true => {
                    tracing::info!(target: TARGET, "VI {vi}: the connection to {peer} is over: {end}")
                }
                false => warn_once!(target: TARGET, "the connection to {peer} is lost: {end}"),
            }
        }
        if end == End::Lost(Failure::Device) {
            self.endpoint.raise(ErrorCode::Catastrophic, Operation::Send, None);
        }
        // Even with no message here: one may just have been dequeued, or be on another VI.
        if has_left && is_lenient {
            self.loss_report = Some(LossReport::new(now));
        } else {
            self.report_loss();
        }
    }

    /// Whether the program has still to take some message that has arrived.
    pub(super) fn has_messages(&mut self) -> bool {
        self.endpoint.recv.holds_success()
            || self.connection.link().is_some_and(|link| link.awaits_receive())
    }

    pub(super) fn report_loss(&mut self) {
        self.endpoint.raise(ErrorCode::ConnectionLost, Operation::Send, None);
    }

    /// Reports at once a loss whose report was being held back.
    pub(crate) fn report_delayed_loss(&mut self) {
        if self.loss_report.take().is_some() {
            self.report_loss();
            self.publish_errors();
        }
    }

    /// Flushes what the Error state does not keep posted.
    pub(super) fn flush_if_failed(&mut self) {
        let keeps_receives = match self.connection {
            Connection::Error { remains: Remains::Link(_), .. } => return,
            Connection::Error { flush_at, .. } => flush_at.is_some(),
            Connection::FailedWhileConnecting(_) => false,
            _ => return,
        };
        self.endpoint.flush(WorkQueue::Send);
        if !keeps_receives {
            self.endpoint.flush(WorkQueue::Recv);
        }
    }

    /// Takes the next steps of a disconnect: push out the sends, wait for the peer's direct copy,
    /// tell the peer, and flush the rest.
    pub(super) fn advance_disconnect(&mut self) {
        let Connection::Disconnecting { remains, timeout, .. } = &mut self.connection else {
            return;
        };
        if let Remains::Link(open) = remains {
            open.reconnect(&self.endpoint, &self.owner.context.device.mailbox);
            // While we are suspended there is no pipe to wait for, and the sends go in a farewell.
            if open.can_send()
                && open.link.has_output(&self.endpoint)
                && !timeout.has_expired(open.link.output_mark(&self.endpoint))
            {
                return;
            }
            open.link.stop(&mut self.endpoint, End::Disconnected);
            self.on_link_ending();
        }
        if let Some(Remains::Nothing | Remains::Closed(_)) = self.connection.remains() {
            if let Some(remote) = self.connection.remote() {
                self.last_peer = Some(remote.peer.address.clone());
            }
            self.transition(|connection| *connection = Connection::Idle);
            self.peer_request = None;
            self.endpoint.flush(WorkQueue::Send);
            self.endpoint.flush(WorkQueue::Recv);
        }
        self.publish();
    }

    /// A disconnect that pushes nothing out.
    pub(crate) fn abort(&mut self) {
        self.connection.abort();
        self.advance_disconnect();
        if self.connection.is_disconnecting() {
            self.watch();
        }
    }

    /// Ends everything without touching any descriptor, and gives what is left to tell the peer.
    pub(crate) fn abandon(&mut self) -> Option<Linger> {
        let mut linger = self.connection.abandon(&self.endpoint, &self.owner.context.device);
        linger.take_if(Linger::advance);
        self.endpoint.pins.release_all();
        linger
    }
}
