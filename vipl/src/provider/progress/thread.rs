//! The progress thread of a device. It works for callers that are not polling, keeps time, and runs
//! the connection manager. It never spins, and with every VI armed it sleeps with no timer.
//!
//! A caller may hold its VI's lock for seconds, as over a call to an RDMA device. So the thread leaves
//! an event to that caller. For other work it waits briefly, and then postpones it.

use std::collections::BTreeSet;
use std::io;
use std::ops::ControlFlow::{self, Break, Continue};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::outcome::deliver;
use super::stat::StatPort;
use crate::connect::manager::ConnectionManager;
use crate::connect::request::Outcome;
use crate::heuristic::Heuristic;
use crate::os::park::{Deadline, earliest};
use crate::os::poller::{Poller, Token};
use crate::os::sync::Lock;
use crate::os::thread::{Role, Thread, cpu_time, request_short_slices, spawn};
use crate::os::unwind::contain;
use crate::provider::cq::Cq;
use crate::provider::device::Device;
use crate::provider::mailbox::{Reader, Task};
use crate::provider::nic::vis_of;
use crate::provider::object::Object;
use crate::provider::policy::tick::{TICK, TickPeriod};
use crate::provider::vi::{MoreWork, Vi, with_locked};
use crate::via::error::{Error, Result};
use crate::via::handle::Handle;

/// How long the thread waits for a lock that a caller holds.
pub(super) const PATIENCE: Duration = Duration::from_millis(1);

pub(crate) fn start(device: &Arc<Device>) -> Result<()> {
    let poller = Poller::new().map_err(|error| Error::system("make an epoll instance", &error))?;
    let stat = StatPort::open(&poller)
        .map_err(|error| Error::system("open the socket for `vipl stat`", &error))?;
    let progress = ProgressLoop::new(device, &poller, stat);
    let (shared, own_poller) = (Arc::new(Lock::new(Some(progress))), poller.clone());
    let start = move || start_thread(shared.clone(), own_poller.clone());
    // Under the lock, so that mail that the new thread misses finds the reader.
    let mut reader = device.mailbox.reader.lock();
    let thread = start().map_err(|error| Error::system("start the progress thread", &error))?;
    *reader = Some(Reader { thread, poller, successor: Some(Box::new(start)) });
    Ok(())
}

pub(crate) fn stop(device: &Device) {
    let _stopping = device.stopping.lock();
    if let Some(thread) = device.mailbox.stop() {
        thread.join();
    }
}

/// The state is `None` once it has stopped. It is locked except during the sleep, so that a
/// successor can take it over.
fn start_thread(
    state: Arc<Lock<Option<Box<ProgressLoop>>>>,
    poller: Arc<Poller>,
) -> io::Result<Thread> {
    spawn("vipl-progress", Role::Progress, move || {
        if Heuristic::ShortSlices.is_on() {
            request_short_slices();
        }
        let own = state.lock().as_mut().map(|progress| {
            progress.threads += 1;
            progress.threads
        });
        let mut tokens = Vec::new();
        loop {
            let mut state = state.lock();
            let Some(progress) = state.as_mut().filter(|it| Some(it.threads) == own) else { break };
            // A subscriber of the program's may panic. The thread then goes on after a tick.
            let mut next = Break(());
            if !contain(|| next = progress.turn(&mut tokens)) {
                next = Continue(Some(Instant::now() + TICK));
            }
            let Continue(wake) = next else {
                *state = None;
                break;
            };
            drop(state);
            poller.wait(wake, &mut tokens);
        }
        // This thread may have taken a wake-up that was meant for the other.
        poller.interrupt();
    })
}

struct ProgressLoop {
    device: Arc<Device>,
    poller: Arc<Poller>,
    manager: ConnectionManager,
    stat: StatPort,
    watched: Vec<Handle>,
    watched_cqs: Vec<Handle>,
    /// Since the last tick.
    visits: usize,
    unfinished: Vec<Handle>,
    /// VIs whose events were left to the callers that held their locks. The next tick checks on them.
    left_to_callers: BTreeSet<Handle>,
    /// VIs that were locked when they had other work, and outcomes whose VIs were. Each tick tries again.
    postponed: BTreeSet<Handle>,
    postponed_outcomes: Vec<Outcome>,
    timers: BTreeSet<(Instant, Handle)>,
    next_tick: Deadline,
    period: TickPeriod,
    /// How many threads have run it. Only the last goes on.
    threads: u32,
    /// False once the connections have been told that the program has closed them.
    has_fds: bool,
}

impl ProgressLoop {
    /// It is large, so it is boxed in a frame of its own: the caller may have a very small stack.
    #[inline(never)]
    fn new(device: &Arc<Device>, poller: &Arc<Poller>, stat: StatPort) -> Box<Self> {
        Box::new(Self {
            device: device.clone(),
            manager: ConnectionManager::new(device.config.lock().clone(), poller.clone()),
            stat,
            poller: poller.clone(),
            watched: Vec::new(),
            watched_cqs: Vec::new(),
            visits: 0,
            unfinished: Vec::new(),
            left_to_callers: BTreeSet::new(),
            postponed: BTreeSet::new(),
            postponed_outcomes: Vec::new(),
            timers: BTreeSet::new(),
            next_tick: None,
            period: TickPeriod::default(),
            threads: 0,
            has_fds: true,
        })
    }

    /// Handles the events of the last sleep and all else that is due. Says until when to sleep,
    /// unless it is time to stop.
    fn turn(&mut self, tokens: &mut Vec<Token>) -> ControlFlow<(), Deadline> {
        if self.poller.is_closed() && std::mem::take(&mut self.has_fds) {
            tokens.extend(vis_of(&self.device).into_iter().map(|vi| vi.0));
        }
        // One by one, so that a panic loses none of the others.
        tokens.reverse();
        while let Some(token) = tokens.pop() {
            if Handle::is_one(token) {
                self.on_event(Handle(token), Instant::now());
            } else if token == self.stat.token {
                self.stat.answer(&self.device, &self.manager);
            } else {
                self.manager.advance(token);
                // The VI must have its pipe before the pipe's first event is read.
                self.deliver_outcomes();
                self.unfinished.extend(self.manager.vis_with_work.drain(..).map(Handle));
            }
        }
        self.read_mail()?;
        let now = Instant::now();
        if self.next_tick.take_if(|at| now >= *at).is_some() {
            self.period.on_tick(std::mem::take(&mut self.visits), cpu_time);
            self.tick(now);
        }
        for vi in std::mem::take(&mut self.unfinished) {
            self.visit(vi, now, Vi::on_work);
        }
        while let Some(&(at, vi)) = self.timers.first().filter(|(at, _)| *at <= now) {
            self.timers.remove(&(at, vi));
            self.visit(vi, now, |vi| {
                *vi.timer() = None;
                MoreWork::No
            });
        }
        let mut wake = earliest(self.manager.run_timers(now), self.stat.handle_timeout(now));
        self.deliver_outcomes();

        if self.device.farewells.advance() || self.needs_ticks() {
            self.next_tick.get_or_insert(now + self.period.get());
        }
        wake = earliest(earliest(wake, self.next_tick), self.timers.first().map(|&(at, _)| at));
        if !self.device.mailbox.may_sleep(self.next_tick.is_some()) || !self.unfinished.is_empty() {
            wake = Some(now);
        }
        Continue(wake)
    }

    fn needs_ticks(&self) -> bool {
        let is_watching = !self.watched.is_empty() || !self.watched_cqs.is_empty();
        let is_behind = !self.left_to_callers.is_empty()
            || !self.postponed.is_empty()
            || !self.postponed_outcomes.is_empty();
        is_watching || is_behind
    }

    /// On shared memory, a socket is reported again and again until it has been read. So if the last
    /// event is still left to a caller, the thread waits for the lock, or it would spin.
    fn on_event(&mut self, handle: Handle, now: Instant) {
        if Vi::has_note(handle) || !Heuristic::LeavingEvents.is_on() {
            self.visit(handle, now, Vi::on_event);
        } else {
            self.take_or_leave_event(handle, now);
        }
    }

    /// If a caller holds the VI's lock, that caller handles the event. It may share our core, as when
    /// its send has woken a peer who answered at once. Yielding to it would then give it a whole time
    /// slice in which to spin for that answer.
    fn take_or_leave_event(&mut self, handle: Handle, now: Instant) {
        if let Some(locked) = Vi::lock_or_leave_note(handle) {
            with_locked(locked, |vi| self.visit_locked(vi, now, Vi::on_event));
        } else if Vi::is_live(handle) {
            self.left_to_callers.insert(handle);
        }
    }

    fn deliver_outcomes(&mut self) {
        for outcome in self.manager.outcomes.drain(..) {
            self.postponed_outcomes.extend(deliver(outcome, &self.device, PATIENCE));
        }
    }

    /// Does the postponed work of each VI whose lock is free now.
    fn catch_up(&mut self, now: Instant) {
        for handle in std::mem::take(&mut self.left_to_callers) {
            if Vi::has_note(handle) {
                self.take_or_leave_event(handle, now);
            }
        }
        for outcome in std::mem::take(&mut self.postponed_outcomes) {
            // The new pipe's first event may have come before the VI had the pipe.
            self.postponed.insert(outcome.vi);
            self.postponed_outcomes.extend(deliver(outcome, &self.device, Duration::ZERO));
        }
        for handle in std::mem::take(&mut self.postponed) {
            self.visit_within(handle, Duration::ZERO, now, Vi::catch_up);
        }
    }

    fn read_mail(&mut self) -> ControlFlow<()> {
        // Only what is there now, so that a flood of mail cannot starve the rest.
        for _ in 0..self.device.mailbox.receiver.len() {
            match self.device.mailbox.receiver.try_recv() {
                Ok(Task::Watch(vi)) => self.watched.push(vi),
                Ok(Task::WatchCq(cq)) => self.watched_cqs.push(cq),
                Ok(Task::Serve(vi)) => self.unfinished.push(vi),
                Ok(Task::Connect(command)) => self.manager.obey(command),
                Ok(Task::Stop) => return Break(()),
                Err(_) => break,
            }
        }
        Continue(())
    }

    fn tick(&mut self, now: Instant) {
        self.catch_up(now);
        for cq in std::mem::take(&mut self.watched_cqs) {
            if self.tick_cq(cq, now) {
                self.watched_cqs.push(cq);
            }
        }

        for handle in std::mem::take(&mut self.watched) {
            // A VI that is locked has a caller in it, who must not be made to wait for us.
            let stays = match Vi::try_lock(handle) {
                None => Vi::is_live(handle),
                Some(locked) => with_locked(locked, |vi| {
                    self.visit_locked(vi, now, Vi::on_tick);
                    vi.is_watched()
                }),
            };
            if stays {
                self.watched.push(handle);
            }
        }
    }

    /// If its polls have stopped, arms the VIs that it had disarmed. Says whether it stays watched.
    fn tick_cq(&mut self, handle: Handle, now: Instant) -> bool {
        let Some(mut cq) = Cq::try_lock(handle) else { return Cq::is_live(handle) };
        if !cq.arming.on_tick() {
            return true;
        }
        cq.arming.on_armed();
        cq.arming.end_tick();
        let (stays, active): (_, Vec<_>) = (cq.arming.is_watched(), cq.active().collect());
        drop(cq);
        for vi in active {
            self.visit(vi, now, Vi::on_cq_unpolled);
        }
        stays
    }

    fn visit(&mut self, handle: Handle, now: Instant, work: impl FnOnce(&mut Vi) -> MoreWork) {
        // A postponed VI's socket may stay readable, so without a short wait the thread would spin.
        let patience = if self.postponed.contains(&handle) { PATIENCE / 10 } else { PATIENCE };
        self.visit_within(handle, patience, now, work);
    }

    fn visit_within(
        &mut self,
        handle: Handle,
        patience: Duration,
        now: Instant,
        work: impl FnOnce(&mut Vi) -> MoreWork,
    ) {
        if let Some(locked) = Vi::lock_within(handle, patience) {
            with_locked(locked, |vi| self.visit_locked(vi, now, work));
        } else if Vi::is_live(handle) {
            self.postponed.insert(handle);
        }
    }

    fn visit_locked(&mut self, vi: &mut Vi, now: Instant, work: impl FnOnce(&mut Vi) -> MoreWork) {
        self.visits += 1;
        if work(vi) == MoreWork::Yes {
            self.unfinished.push(vi.handle);
        }
        let Some(at) = vi.handle_timeout(now).map(|at| at.max(now + TICK)) else { return };
        if vi.timer().is_none_or(|timer| at < timer) {
            if let Some(old) = vi.timer().replace(at) {
                self.timers.remove(&(old, vi.handle));
            }
            self.timers.insert((at, vi.handle));
        }
    }
}
