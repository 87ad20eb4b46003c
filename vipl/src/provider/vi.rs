//! A VI: its state, and what happens when descriptors finish or the connection ends.

use std::collections::VecDeque;
use std::sync::{Arc, OnceLock};
use std::task::Waker;
use std::time::{Duration, Instant};

use super::cq::Cq;
use super::nic::{Object, Owner, object};
use super::pace::Pace;
use super::worker::Worker;
use crate::connect::request::{Command, Id, Peer};
use crate::link::endpoint::Endpoint;
use crate::link::linger::{DrainTimeout, Linger};
use crate::link::{End, Link};
use crate::os::park::{Sleepers, Wakeups};
use crate::os::readiness::Readiness;
use crate::transport::Failure;
use crate::via::attributes::{Transport, ViAttributes, ViState, WorkQueue};
use crate::via::descriptor::DescriptorAddress;
use crate::via::error::{ErrorCode, Result, warn_once};
use crate::via::handle::Handle;
use crate::via::region::MemHandle;
use crate::via::slots::Locked;
use crate::via::status::{Operation, Status};

/// How long the receives of a VI whose peer has disconnected stay posted, on a CQ that is still busy.
const FLUSH_DELAY: Duration = Duration::from_secs(1);

/// A handler for `VipSendNotify` or `VipRecvNotify`. It gets the NIC and the descriptor.
pub type ViHandler = Box<dyn FnOnce(Handle, DescriptorAddress, Status) + Send>;

/// How a connection attempt ended: with the peer's attributes, or why not.
pub(super) type Verdict = Arc<OnceLock<Result<ViAttributes>>>;

/// What the provider keeps for each work queue.
#[derive(Default)]
pub(super) struct Side {
    pub(super) cq: Handle,
    /// The CQ's polls visit this VI. If both queues have one CQ, the send side speaks for both.
    pub(super) is_active: bool,
    pub(super) idleness: u32,
    pub(super) readiness: Readiness,
    pub(super) handlers: VecDeque<ViHandler>,
    pub(super) worker: Option<Arc<Worker>>,
}

impl Side {
    /// Whether nobody but a caller of Done is to hear of a completion.
    #[inline]
    pub(super) fn is_quiet(&self) -> bool {
        self.cq.is_null() && !self.readiness.has_audience()
    }
}

/// The search for a new pipe, after a pause.
#[derive(Clone, Copy)]
pub(super) struct Rejoin {
    pub(super) id: Id,
    pub(super) is_withdrawn: bool,
}

/// Aligned, so that two threads on two VIs share no cache line.
#[repr(align(128))]
pub(super) struct Vi {
    pub(super) handle: Handle,
    pub(super) owner: Owner,
    pub(super) state: ViState,
    pub(super) endpoint: Endpoint,
    pub(super) link: Option<Link>,
    pub(super) pace: Pace,
    pub(super) sides: [Side; 2],
    /// Called once the lock is released.
    pub(super) woken: Wakeups,
    pub(super) connection: Option<(Transport, Peer)>,
    pub(super) attempt: Option<(Id, Verdict)>,
    /// A peer request whose result has not been collected.
    pub(super) peer_request: Option<Verdict>,
    pub(super) rejoin: Option<Rejoin>,
    /// A disconnect is under way.
    pub(super) closing: Option<DrainTimeout>,
    pub(super) linger: Option<Linger>,
    pub(super) flush_at: Option<Instant>,
    /// Those who wait for an attempt or a disconnect to end.
    pub(super) changes: Sleepers,
    /// How many disconnects have called in the counts of blocked callers.
    pub(super) epoch: u64,
    pub(super) user_data: usize,
}

object!(Vi, "VI");

/// Runs `work` under a VI's lock, and then wakes whom it has made ready.
#[inline(always)]
pub(super) fn with_vi<T>(handle: Handle, work: impl FnOnce(&mut Vi) -> T) -> Result<T> {
    Ok(with_locked(Vi::lock(handle)?, work))
}

#[inline(always)]
pub(super) fn with_locked<T>(mut locked: Locked<'_, Vi>, work: impl FnOnce(&mut Vi) -> T) -> T {
    let vi = &mut *locked;
    let result = work(vi);
    if !vi.woken.is_empty() {
        let woken = std::mem::take(&mut vi.woken);
        drop(locked);
        drop(woken);
    }
    result
}

impl Vi {
    pub(super) fn new(handle: Handle, owner: Owner, endpoint: Endpoint, cqs: [Handle; 2]) -> Self {
        Self {
            handle,
            owner,
            state: ViState::Idle,
            endpoint,
            link: None,
            pace: Pace::default(),
            sides: cqs.map(|cq| Side { cq, ..Side::default() }),
            woken: Wakeups::default(),
            connection: None,
            attempt: None,
            peer_request: None,
            rejoin: None,
            closing: None,
            linger: None,
            flush_at: None,
            changes: Sleepers::default(),
            epoch: 0,
            user_data: 0,
        }
    }

    #[inline]
    pub(super) fn side_for(&self, cq: Handle) -> usize {
        usize::from(self.sides[0].cq != cq)
    }

    pub(super) fn has_sleeper(&self, waker: &Waker) -> bool {
        self.changes.has(waker) || self.sides.iter().any(|side| side.readiness.sleepers.has(waker))
    }

    pub(super) fn forget_sleeper(&mut self, waker: &Waker) {
        self.changes.remove(waker);
        self.sides.iter_mut().for_each(|side| side.readiness.sleepers.remove(waker));
    }

    pub(super) fn wake_all(&mut self) {
        self.changes.release(&mut self.woken);
        self.sides.iter_mut().for_each(|side| side.readiness.nudge(&mut self.woken));
    }

    /// Makes known what the link has finished or raised, and acts if it has ended.
    #[inline(always)]
    pub(super) fn digest(&mut self) {
        if let Some(end) = self.link.as_ref().and_then(Link::end) {
            self.end_connection(end);
        }
        self.announce(WorkQueue::Send);
        self.announce(WorkQueue::Recv);
        if !self.endpoint.alarms.is_empty() {
            self.report_alarms();
        }
    }

    #[cold]
    fn report_alarms(&mut self) {
        for alarm in self.endpoint.alarms.drain(..) {
            self.endpoint.counters.errors += u64::from(alarm.code != ErrorCode::ConnectionLost);
            self.owner.nic.report(self.handle, alarm, &mut self.woken);
        }
    }

    /// Makes known what has finished on one queue.
    #[inline(always)]
    pub(super) fn announce(&mut self, queue: WorkQueue) {
        let count @ 1.. = self.endpoint.queue(queue).take_news() else { return };
        let side = &mut self.sides[queue as usize];
        if side.cq.is_null() {
            side.readiness.raise(&mut self.woken)
        } else {
            self.tell_cq(queue, count)
        }
    }

    /// Adds entries to a queue's CQ, and has its polls visit this VI.
    pub(super) fn tell_cq(&mut self, queue: WorkQueue, count: usize) {
        let handle = self.sides[queue as usize].cq;
        let side = &mut self.sides[self.side_for(handle)];
        let Some(mut cq) = Cq::slots().lock(handle) else { return };
        let is_live = |vi| Self::slots().is_live(vi);
        if count != 0 {
            cq.push(self.handle, queue, count, is_live);
            cq.readiness.raise(&mut self.woken);
        }
        side.idleness = 0;
        if !side.is_active && self.link.is_some() {
            side.is_active = true;
            cq.activate(self.handle, is_live);
        }
    }

    /// Changes the state, and says whether one of this VI's CQs still serves a connected VI.
    pub(super) fn set_state(&mut self, state: ViState) -> bool {
        let change = isize::from(state == ViState::Connected)
            - isize::from(self.state == ViState::Connected);
        self.state = state;
        self.wake_all();
        if self.endpoint.pool.is_some() {
            // No flush tells an event loop that its queue will now stay empty.
            self.sides[WorkQueue::Recv as usize].readiness.raise(&mut self.woken);
        }
        let [send, recv] = [0, 1].map(|side| self.sides[side].cq);
        let cqs = [Some(send), (recv != send).then_some(recv)]
            .into_iter()
            .flatten()
            .filter_map(|cq| Cq::slots().lock(cq));
        cqs.fold(false, |is_busy, mut cq| {
            cq.connected = cq.connected.wrapping_add_signed(change);
            is_busy || cq.connected != 0
        })
    }

    /// Closes the link, if there is one, and leaves its last words to go out in the background.
    pub(super) fn close_link(&mut self, end: End, timeout: DrainTimeout) {
        if let Some(rejoin) = self.rejoin.take() {
            self.owner.nic.device.mailbox.command(Command::Cancel(rejoin.id));
        }
        if let Some(link) = self.link.take() {
            let mut linger = link.close(&mut self.endpoint, end, timeout);
            self.linger = (!linger.advance()).then_some(linger);
            self.watch();
        }
    }

    /// Enters the Error state, unless our own disconnect is about to make the VI idle.
    #[cold]
    pub(super) fn end_connection(&mut self, end: End) {
        let was_connected = self.link.is_some();
        self.close_link(end, self.closing.unwrap_or_else(DrainTimeout::new));
        if self.closing.is_some() {
            return self.changes.release(&mut self.woken);
        }
        let cq_is_busy = self.set_state(ViState::Error);
        self.endpoint.flush(WorkQueue::Send);
        // Programs in the style of MPI die on a flushed receive while they finish a last barrier.
        if end == End::Closed && cq_is_busy && !self.endpoint.strict {
            self.flush_at = Some(Instant::now() + FLUSH_DELAY);
        } else {
            self.endpoint.flush(WorkQueue::Recv);
        }
        if end == End::Lost(Failure::Device) {
            self.endpoint.raise(ErrorCode::Catastrophic, Operation::Send, None);
        }
        if was_connected && let Some((_, peer)) = &self.connection {
            match end {
                End::Closed | End::Lost(Failure::HungUp) => tracing::info!(
                    "VI {}: the connection to {} is over: {end}",
                    self.handle,
                    peer.address
                ),
                _ => warn_once!("the connection to {} is lost: {end}", peer.address),
            }
            self.endpoint.raise(ErrorCode::ConnectionLost, Operation::Send, None);
        }
    }

    /// Gives up the pin on one region or on all, and applies `change` before anything is pinned again.
    pub(super) fn unpin(&mut self, region: Option<MemHandle>, change: impl FnOnce(&mut Endpoint)) {
        let release = |endpoint: &mut Endpoint| {
            match region {
                Some(region) => endpoint.pins.release(region),
                None => endpoint.pins.release_all(),
            }
            change(endpoint);
        };
        match &mut self.link {
            Some(link) => link.unpin(&mut self.endpoint, region, release),
            None => release(&mut self.endpoint),
        }
        // The pipe may have collected events while it waited for the device.
        if self.link.as_ref().is_some_and(|link| link.has_output(&self.endpoint)) {
            self.watch();
        }
    }
}
