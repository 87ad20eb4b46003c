//! A VI, and what happens when its descriptors finish or its connection changes state.

use std::time::Instant;

use super::completions::{Awaited, Completions, Demand};
use super::connection::{ConnectResult, Connection, PendingAttempt, TARGET};
use super::wakeup::Wakeup;
use crate::connect::id::Id;
use crate::connect::names::address::Address;
use crate::connect::request::{self, Command};
use crate::link::End;
use crate::link::endpoint::{AsyncError, Endpoint, Faults};
use crate::provider::cq::Cq;
use crate::provider::handlers::ErrorReport;
use crate::provider::mailbox::Mailbox;
use crate::provider::object::{Object, Owner, object};
use crate::provider::policy::cq_activity::CqActivity;
use crate::provider::policy::loss_report::LossReport;
use crate::provider::process::check_awake;
use crate::via::attributes::{Transport, ViAttributes, ViState, WorkQueue};
use crate::via::close_reason::CloseReason;
use crate::via::error::{Error, ErrorCode, Result};
use crate::via::handle::Handle;
use crate::via::stats::count_ends;
use crate::via::tables::slots::Locked;

/// Aligned, so that two threads on two VIs share no cache line.
#[repr(align(128))]
pub(crate) struct Vi {
    pub(crate) handle: Handle,
    pub(crate) owner: Owner,
    pub(crate) endpoint: Endpoint,
    /// Only this directory changes its state.
    pub(crate) connection: Connection,
    pub(crate) completions: Completions,
    pub(super) wakeup: Wakeup,
    /// How many polls in a row have found nothing and moved no data.
    pub(crate) empty_polls: u32,
    /// When the state last changed.
    pub(crate) since: Instant,
    /// Why the last connection ended, until the next attempt.
    pub(crate) end: Option<End>,
    /// Once it is idle again, who was at the other end, until the next attempt.
    pub(super) last_peer: Option<Address>,
    /// How many connections before that one have ended for each reason.
    pub(super) earlier_ends: Vec<(CloseReason, u64)>,
    pub(super) loss_report: Option<LossReport>,
    /// A peer request whose result has not been collected. It outlives its attempt.
    pub(crate) peer_request: Option<ConnectResult>,
    /// How many disconnects have woken its blocked callers.
    pub(crate) disconnects: u64,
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
    /// Whether it has a connection whose data is encrypted.
    pub is_encrypted: bool,
    /// The process id of the other end.
    pub peer_pid: Option<u32>,
}

/// Runs `work` under a VI's lock, and then wakes whom it has made ready.
#[inline(always)]
pub(crate) fn with_vi<T>(handle: Handle, work: impl FnOnce(&mut Vi) -> T) -> Result<T> {
    Ok(with_locked(Vi::lock(handle)?, work))
}

#[inline(always)]
pub(crate) fn with_locked<T>(mut locked: Locked<'_, Vi>, work: impl FnOnce(&mut Vi) -> T) -> T {
    let result = work(&mut locked);
    if locked.take_note() {
        locked.on_event_left_to_caller();
    }
    if !locked.completions.woken.is_empty() {
        let woken = std::mem::take(&mut locked.completions.woken);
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
            wakeup: Wakeup::default(),
            empty_polls: 0,
            since: Instant::now(),
            end: None,
            last_peer: None,
            earlier_ends: Vec::new(),
            loss_report: None,
            peer_request: None,
            disconnects: 0,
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
            is_encrypted: self.connection.remote().is_some_and(|it| it.peer.is_encrypted),
            peer_pid: self.connection.remote().map(|it| it.peer.pid),
        }
    }

    pub(super) fn mailbox(&self) -> &Mailbox {
        &self.owner.context.device.mailbox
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
                // After the last completion every sleeper is woken, so that the rest find the queue empty.
                let is_last =
                    self.endpoint.queue(queue).unfinished() == 0 && self.endpoint.srq.is_none();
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
        if self.connection.link().is_some() {
            let activity = self.completions.activity(handle);
            if *activity == CqActivity::Quiet {
                cq.activate(self.handle, Self::is_live);
            }
            *activity = CqActivity::BUSY;
        }
    }

    #[cold]
    pub(super) fn publish_errors(&mut self) {
        let (context, vi) = (&self.owner.context, self.handle);
        for AsyncError { code, operation, descriptor } in self.endpoint.errors.drain(..) {
            self.endpoint.counters.errors += u64::from(code != ErrorCode::ConnectionLost);
            context.errors.push(ErrorReport { nic: context.nic, vi, code, operation, descriptor });
        }
    }

    /// Takes a step of the connection, and tells all who depend on the state.
    pub(super) fn transition(&mut self, step: impl FnOnce(&mut Connection)) {
        let from = self.connection.state();
        step(&mut self.connection);
        let to = self.connection.state();
        if from != to {
            tracing::debug!(target: TARGET, vi = %self.handle, ?from, ?to, "state");
            self.since = Instant::now();
        }
        self.completions.wake_all();
        if self.endpoint.srq.is_some() {
            // Such a VI may have no receive to flush, so nothing else would wake an event loop.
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
        if let Connection::Idle = self.connection {
            return Ok(());
        }
        let state = self.connection.state();
        Err(Error::state(format!("the VI's state is {state:?}; disconnect it first")))
    }

    /// The caller has checked that the VI is idle.
    pub(crate) fn begin_attempt(&mut self, id: Id, command: Command) -> ConnectResult {
        // If it were reported later, the loss would seem to be that of the new connection.
        self.report_delayed_loss();
        if let Some(reason) = self.close_reason() {
            count_ends(&mut self.earlier_ends, reason, 1);
        }
        let result = ConnectResult::default();
        let attempt = PendingAttempt { id, result: result.clone() };
        self.transition(|connection| *connection = Connection::Connecting(attempt));
        self.peer_request = None;
        self.end = None;
        self.last_peer = None;
        self.endpoint.faults = Faults::default();
        self.mailbox().command(command);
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

    /// Its search for a new pipe has ended.
    pub(crate) fn on_reconnected(&mut self, result: Result<request::Connection>) {
        if let Some(open) = self.connection.established() {
            open.on_reconnected(&mut self.endpoint, result);
        }
        self.after_outcome();
    }

    /// An attempt has ended, and the VI may have a new pipe.
    pub(crate) fn after_outcome(&mut self) {
        self.arm();
        self.publish();
        self.reconnect();
    }

    pub(crate) fn cancel_attempt(&mut self, why: Error) {
        if let Some(id) = self.connection.attempt().map(|attempt| attempt.id) {
            self.mailbox().command(Command::Cancel(id));
            self.end_attempt(id, Err(why));
        }
    }
}
