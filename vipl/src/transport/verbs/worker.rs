//! A completion queue that several connections share, as in a worker of UCX.
//!
//! Whoever polls it hands the other connections their completions, and has the progress thread serve
//! those that are armed. While a caller is polling, the queue itself is left unarmed, or each of its
//! messages would cost an interrupt. That caller's VI is visited at every tick, and once it is no
//! longer polled it is armed, and the queue with it.

use std::io;
use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use rustc_hash::FxHashMap;
use slab::Slab;

use super::buffers::SendBuffers;
use super::sys::{Batch, Capacity, Completion, CompletionChannel, Cq, POLL_BATCH, Pd, QueuePair};
use super::{messages, send_queue, target};
use crate::os::poller::{EventFd, Token};
use crate::os::sync::Lock;

const CQ_ENTRIES: usize = 4095;

/// The most requests that the QPs of one connection have outstanding. When a QP fails, each of them
/// becomes a completion.
const ENTRIES_EACH: usize = messages::CAPACITY.sends
    + messages::CAPACITY.receives
    + send_queue::CAPACITY.sends
    + target::CAPACITY.receives;

/// Tells apart queue pairs that have had the same number.
pub(super) type Serial = u64;

pub(super) type Completions = Vec<(Serial, Completion)>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Mode {
    /// It will be served, and has no need to hear of more.
    Due,
    Armed,
    Polled,
}

/// What reaches a connection without its lock.
pub(super) struct Inbox {
    completions: Lock<Completions>,
    has_completions: AtomicBool,
    has_alert: AtomicBool,
    wakeup: Arc<Wakeup>,
}

impl Inbox {
    #[inline(always)]
    fn push(&self, serial: Serial, completion: Completion) {
        let mut completions = self.completions.lock();
        completions.push((serial, completion));
        self.has_completions.store(true, Release);
    }

    #[inline(always)]
    fn take(&self, into: &mut Completions) {
        debug_assert!(into.is_empty());
        if self.has_completions.load(Acquire) {
            let mut completions = self.completions.lock();
            std::mem::swap(into, &mut completions);
            self.has_completions.store(false, Relaxed);
        }
    }

    /// Has the connection served, and look at its device and its target. It does not allocate.
    pub(super) fn alert(&self) {
        self.has_alert.store(true, Release);
        self.wakeup.has_alerts.store(true, Release);
        self.wakeup.flag.raise();
    }
}

/// Wakes the progress thread on behalf of a device.
pub(super) struct Wakeup {
    pub(super) flag: Arc<EventFd>,
    pub(super) has_alerts: AtomicBool,
}

struct Slot {
    inbox: Arc<Inbox>,
    token: Token,
    mode: Mode,
}

#[derive(Default)]
struct Members {
    members: Slab<Slot>,
    /// By queue pair number: its serial and its member.
    routes: FxHashMap<u32, (Serial, usize)>,
    serials: Serial,
    armed: usize,
    polled: usize,
    /// Every completion that is still in the queue has an event on its way.
    expects_event: bool,
    due: Vec<Token>,
    batch: Batch,
}

impl Members {
    fn set_mode(&mut self, member: usize, mode: Mode) {
        let old = std::mem::replace(&mut self.members[member].mode, mode);
        self.armed =
            self.armed + usize::from(mode == Mode::Armed) - usize::from(old == Mode::Armed);
        self.polled =
            self.polled + usize::from(mode == Mode::Polled) - usize::from(old == Mode::Polled);
    }
}

pub(super) struct Worker {
    cq: Arc<Cq>,
    state: Lock<Members>,
    capacity: usize,
    pub(super) buffers: Arc<SendBuffers>,
    wakeup: Arc<Wakeup>,
}

impl Worker {
    /// `number` names it in the channel's events.
    pub(super) fn new(
        channel: &Arc<CompletionChannel>,
        number: usize,
        buffers: Arc<SendBuffers>,
        wakeup: &Arc<Wakeup>,
    ) -> io::Result<Arc<Self>> {
        let entries = CQ_ENTRIES.min(buffers.pd.context.limits.cq_entries);
        let capacity = entries / ENTRIES_EACH;
        if capacity == 0 {
            return Err(io::Error::other("its completion queues are too short"));
        }
        let (cq, state) = (Cq::new(channel, entries, number)?, Lock::default());
        Ok(Arc::new(Self { cq, state, capacity, buffers, wakeup: wakeup.clone() }))
    }

    /// How many connections it has, unless it has room for no more.
    pub(super) fn load(&self) -> Option<usize> {
        let members = self.state.lock().members.len();
        if members < self.capacity { Some(members) } else { None }
    }

    /// Empties the queue, and says whether it held anything. Those of `own` bypass its inbox.
    #[inline(always)]
    fn drain(
        &self,
        state: &mut Members,
        mut own: Option<(usize, &mut Completions)>,
    ) -> io::Result<bool> {
        let Members { members, routes, armed, due, batch, .. } = state;
        let mut found = false;
        loop {
            let completions = self.cq.poll(batch)?;
            let is_last_batch = completions.len() < POLL_BATCH;
            for completion in completions {
                found = true;
                let Some(&(serial, member)) = routes.get(&completion.queue_pair) else { continue };
                let slot = &mut members[member];
                match &mut own {
                    Some((own, list)) if *own == member => list.push((serial, completion)),
                    _ => slot.inbox.push(serial, completion),
                }
                if slot.mode == Mode::Armed {
                    (slot.mode, *armed) = (Mode::Due, *armed - 1);
                    due.push(slot.token);
                }
            }
            if is_last_batch {
                return Ok(found);
            }
        }
    }

    /// Drains it for anybody but the progress thread, who must hear of those that became due.
    #[inline(always)]
    fn drain_and_wake(
        &self,
        state: &mut Members,
        own: Option<(usize, &mut Completions)>,
    ) -> io::Result<()> {
        let was_quiet = state.due.is_empty();
        let drained = self.drain(state, own);
        if was_quiet && !state.due.is_empty() && !state.expects_event {
            self.wakeup.flag.raise();
        }
        drained.map(drop)
    }

    /// What came before the request causes no event, so the queue is drained after it.
    fn request_event(&self, state: &mut Members) {
        if !state.expects_event {
            self.cq.request_event();
            let _ = self.drain_and_wake(state, None);
            state.expects_event = true;
        }
    }

    /// The queue has reported. Adds the connections that are to be served.
    pub(super) fn on_event(&self, due: &mut Vec<Token>) {
        let state = &mut *self.state.lock();
        state.expects_event = false;
        let was_missed = self.drain(state, None).unwrap_or(false);
        if state.armed != 0 && (was_missed || state.polled == 0) {
            self.cq.request_event();
            let _ = self.drain(state, None);
            state.expects_event = true;
        }
        due.append(&mut state.due);
    }

    /// The device's flag has been raised. Adds the connections that are to be served.
    pub(super) fn on_wakeup(&self, has_alerts: bool, due: &mut Vec<Token>) {
        let mut state = self.state.lock();
        due.append(&mut state.due);
        if has_alerts {
            let alerted =
                state.members.iter().filter(|(_, slot)| slot.inbox.has_alert.load(Acquire));
            due.extend(alerted.map(|(_, slot)| slot.token));
        }
    }

    /// Alerts every connection, and adds it to those that are to be served.
    pub(super) fn alert_all(&self, due: &mut Vec<Token>) {
        for (_, slot) in &self.state.lock().members {
            slot.inbox.has_alert.store(true, Release);
            due.push(slot.token);
        }
    }

    /// `token` is how the connection is named when it is to be served.
    pub(super) fn join(self: &Arc<Self>, token: Token) -> Member {
        let inbox = Arc::new(Inbox {
            completions: Lock::default(),
            has_completions: false.into(),
            has_alert: false.into(),
            wakeup: self.wakeup.clone(),
        });
        let key =
            self.state.lock().members.insert(Slot { inbox: inbox.clone(), token, mode: Mode::Due });
        Member { worker: self.clone(), key, inbox }
    }
}

/// A connection's place in a worker. It outlives the connection's queue pairs.
pub(super) struct Member {
    pub(super) worker: Arc<Worker>,
    key: usize,
    pub(super) inbox: Arc<Inbox>,
}

/// What a poll does if another thread is at the queue.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum IfBusy {
    /// That thread will hand over what it finds.
    Skip,
    Wait,
}

impl Member {
    /// Puts the connection's completions in an empty list, in order. An error means that the device has failed.
    #[inline(always)]
    pub(super) fn poll(&self, into: &mut Completions, if_busy: IfBusy) -> io::Result<()> {
        let state = match if_busy {
            IfBusy::Wait => Some(self.worker.state.lock()),
            // Another connection has just polled the queue, so it is unlikely to hold more.
            IfBusy::Skip if self.inbox.has_completions.load(Relaxed) => None,
            IfBusy::Skip => self.worker.state.try_lock(),
        };
        self.inbox.take(into);
        match state {
            Some(mut state) => self.worker.drain_and_wake(&mut state, Some((self.key, into))),
            None => Ok(()),
        }
    }

    #[inline]
    pub(super) fn take_alert(&self) -> bool {
        self.inbox.has_alert.load(Relaxed) && self.inbox.has_alert.swap(false, Acquire)
    }

    /// Has the connection served at its next completion. A poll must follow.
    pub(super) fn arm(&self) {
        let state = &mut *self.worker.state.lock();
        state.set_mode(self.key, Mode::Due);
        self.worker.request_event(state);
        state.set_mode(self.key, Mode::Armed);
    }

    /// Its callers are polling, and it will be armed within a tick of their stopping.
    pub(super) fn disarm(&self) {
        self.worker.state.lock().set_mode(self.key, Mode::Polled);
    }

    pub(super) fn rename(&self, token: Token) {
        let mut state = self.worker.state.lock();
        state.set_mode(self.key, Mode::Due);
        state.members[self.key].token = token;
    }

    pub(super) fn queue_pair(&self, pd: &Arc<Pd>, wanted: Capacity) -> io::Result<RoutedQueuePair> {
        let queue_pair = Arc::new(QueuePair::new(pd, &self.worker.cq, wanted)?);
        let state = &mut *self.worker.state.lock();
        // An earlier queue pair with this number may have left completions behind.
        self.worker.drain_and_wake(state, None)?;
        state.serials += 1;
        state.routes.insert(queue_pair.number, (state.serials, self.key));
        let (serial, worker) = (state.serials, self.worker.clone());
        Ok(RoutedQueuePair { queue_pair, serial, worker })
    }
}

impl Drop for Member {
    fn drop(&mut self) {
        let state = &mut *self.worker.state.lock();
        state.set_mode(self.key, Mode::Due);
        state.members.remove(self.key);
        // The others may have relied on its polls.
        if state.armed != 0 {
            self.worker.request_event(state);
        }
    }
}

/// A queue pair whose completions go to a member.
pub(super) struct RoutedQueuePair {
    pub(super) queue_pair: Arc<QueuePair>,
    pub(super) serial: Serial,
    worker: Arc<Worker>,
}

impl Deref for RoutedQueuePair {
    type Target = QueuePair;

    #[inline]
    fn deref(&self) -> &QueuePair {
        &self.queue_pair
    }
}

impl Drop for RoutedQueuePair {
    fn drop(&mut self) {
        let state = &mut *self.worker.state.lock();
        state.routes.remove(&self.queue_pair.number);
        let _ = self.worker.drain_and_wake(state, None);
    }
}
