//! Suspending the whole process for a checkpoint, and resuming it.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use super::cq::Cq;
use super::mailbox::Task;
use super::nic::{Device, Nic, Object, PROCESS};
use super::pace::Pace;
use super::srq::Srq;
use super::vi::{Vi, with_vi};
use super::waiting::Listener;
use super::worker::is_in_handler;
use crate::connect::device::DeviceConfig;
use crate::connect::request::Command;
use crate::os::park::{Deadline, deadline_after};
use crate::transport::shm;
use crate::via::error::{Error, ErrorKind, Result};

/// How long peers wait for a suspended process, unless it says otherwise.
pub const DEFAULT_ABSENCE: Duration = Duration::from_secs(600);

/// Why a NIC cannot let go of its threads and descriptors now.
fn obstacle(nic: &Nic) -> Option<&'static str> {
    const NOTIFY: &str = "a Notify is pending";
    const EVENT: &str = "an event descriptor has been handed out";
    let tables = nic.tables.lock();
    let either = |notify: bool, event: bool| notify.then_some(NOTIFY).or(event.then_some(EVENT));
    let vis = tables.vis.iter().filter_map(|(_, entry)| {
        let vi = Vi::slots().lock(entry.handle)?;
        let sides = vi
            .sides
            .iter()
            .find_map(|side| either(!side.handlers.is_empty(), side.readiness.has_event()));
        sides.or(vi.attempt.as_ref().map(|_| "a connection attempt is under way"))
    });
    let cqs = tables.cqs.iter().filter_map(|(_, entry)| {
        Cq::slots()
            .lock(entry.handle)
            .and_then(|cq| either(!cq.handlers.is_empty(), cq.readiness.has_event()))
    });
    let srqs = tables.srqs.iter().filter_map(|(_, entry)| {
        Srq::slots()
            .lock(entry.handle)
            .and_then(|srq| either(!srq.handlers.is_empty() || !srq.due.is_empty(), false))
    });
    let listeners = tables.listeners.iter().filter_map(|(_, &handle)| {
        either(
            false,
            Listener::slots().lock(handle)?.backlog.with(|contents| contents.readiness.has_event()),
        )
    });
    let memory = tables.regions.iter().filter_map(|(_, entry)| {
        entry.allocation.as_ref().map(|_| "memory from VipxAllocMem exists")
    });
    let requests =
        tables.requests.iter().map(|_| "a connection request has not been accepted or rejected");
    vis.chain(cqs).chain(srqs).chain(listeners).chain(memory).chain(requests).next()
}

fn check_suspendable(nics: &[Arc<Nic>]) -> Result<()> {
    let blocked = (PROCESS.get().blocked.load(SeqCst) != 0).then_some("a call is blocked");
    let handler = is_in_handler().then_some("the caller is a handler");
    match handler.or(blocked).or_else(|| nics.iter().find_map(|nic| obstacle(nic))) {
        Some(why) => Err(Error::resource(format!("cannot suspend while {why}")).logged()),
        None => Ok(()),
    }
}

impl Vi {
    /// Takes a step towards having no pipe, and says whether it has none.
    fn settle(&mut self, absence: Duration) -> bool {
        if let Some(rejoin) = self.rejoin.as_mut().filter(|rejoin| !rejoin.is_withdrawn) {
            rejoin.is_withdrawn = true;
            self.owner.nic.device.mailbox.command(Command::Withdraw(rejoin.id));
        }
        self.link.iter_mut().for_each(|link| link.pause(absence));
        self.arm();
        self.rejoin.is_none()
            && self.linger.is_none()
            && self.closing.is_none()
            && self.link.as_ref().is_none_or(|link| !link.has_pipe())
    }
}

/// `VipxSuspend`. `absence` is how long each peer then waits for this process to come back.
pub fn suspend(timeout: Option<Duration>, absence: Duration) -> Result<()> {
    let (process, deadline) = (PROCESS.get(), deadline_after(timeout));
    if absence < Duration::from_millis(1) {
        return Err(Error::parameter(
            "peers must wait at least a millisecond for a suspended process",
        ));
    }
    // Checked before the flag is set too, so that a refusal disturbs no other thread.
    process.check_awake()?;
    check_suspendable(&process.nics())?;
    let _transition = process.while_awake()?;
    process.is_suspended.store(true, SeqCst);
    let nics = process.nics();
    if let Err(error) = check_suspendable(&nics).and_then(|()| part(&nics, absence, deadline)) {
        process.is_suspended.store(false, SeqCst);
        nics.iter().for_each(|nic| {
            nic.vis().into_iter().for_each(|vi| nic.device.mailbox.send(Task::Serve(vi)))
        });
        return Err(error);
    }
    shm::await_active_copies(|_| true);
    for nic in &nics {
        nic.threads.cancel_and_join(nic.threads.all());
        nic.alarms.lock().worker = None;
        let tables = nic.tables.lock();
        for mut vi in tables.vis.iter().filter_map(|(_, entry)| Vi::slots().lock(entry.handle)) {
            vi.sides.iter_mut().for_each(|side| side.worker = None);
        }
        tables
            .cqs
            .iter()
            .filter_map(|(_, entry)| Cq::slots().lock(entry.handle))
            .for_each(|mut cq| cq.worker = None);
        tables
            .srqs
            .iter()
            .filter_map(|(_, entry)| Srq::slots().lock(entry.handle))
            .for_each(|mut srq| srq.worker = None);
    }
    devices().iter().for_each(|device| device.stop());
    // Those callers have been hung up on, and will dial again.
    nics.iter().for_each(|nic| {
        for_each_listener(nic, |listener| {
            listener.backlog.with(|contents| contents.requests.clear())
        })
    });
    Ok(())
}

fn part(nics: &[Arc<Nic>], absence: Duration, deadline: Deadline) -> Result<()> {
    // A handler may be waiting for traffic, so it must end before the traffic does.
    await_handlers(nics, deadline)?;
    let mut unsettled: Vec<_> = nics.iter().flat_map(|nic| nic.vis()).collect();
    await_none(deadline, "peers did not settle", || {
        unsettled.retain(|&vi| with_vi(vi, |vi| !vi.settle(absence)).unwrap_or(false));
        Ok(unsettled.len())
    })?;
    await_handlers(nics, deadline)
}

fn await_handlers(nics: &[Arc<Nic>], deadline: Deadline) -> Result<()> {
    await_none(deadline, "handlers did not return", || {
        let running =
            nics.iter().flat_map(|nic| nic.threads.all()).filter(|worker| worker.is_busy());
        match running.count() {
            0 => Ok(0),
            count => check_suspendable(nics).map(|()| count),
        }
    })
}

fn await_none(
    deadline: Deadline,
    what: &str,
    mut count: impl FnMut() -> Result<usize>,
) -> Result<()> {
    while let left @ 1.. = count()? {
        if deadline.is_some_and(|deadline| Instant::now() >= deadline) {
            let message = format!("cannot suspend: {left} {what} in time; traffic carries on");
            return Err(Error::new(ErrorKind::Timeout, message).logged());
        }
        std::thread::sleep(Duration::from_micros(200));
    }
    Ok(())
}

fn devices() -> Vec<Arc<Device>> {
    PROCESS.get().registry.lock().devices.iter().map(|(device, _)| device.clone()).collect()
}

fn for_each_listener(nic: &Nic, work: impl Fn(&Listener)) {
    nic.tables
        .lock()
        .listeners
        .iter()
        .filter_map(|(_, &handle)| Listener::slots().lock(handle))
        .for_each(|listener| work(&listener));
}

/// `VipxResume`. It reads the settings again, and returns while the VIs reconnect. If it fails, the
/// process stays suspended.
pub fn resume() -> Result<()> {
    let process = PROCESS.get();
    // No handler runs in a suspended process, and a suspend that holds the lock may be waiting for it.
    let transition = (!is_in_handler()).then(|| process.transition.lock());
    if transition.is_none() || process.check_awake().is_ok() {
        return Err(Error::state("the process is not suspended"));
    }
    let (nics, devices) = (process.nics(), devices());
    if let Err(error) = restart(&nics, &devices) {
        devices.iter().for_each(|device| device.stop());
        for nic in &nics {
            let worker = nic.alarms.lock().worker.take();
            nic.threads.cancel_and_join(worker);
        }
        return Err(error);
    }
    process.is_suspended.store(false, SeqCst);
    for nic in &nics {
        for_each_listener(nic, |listener| {
            nic.device.mailbox.command(Command::Listen(listener.backlog.clone()))
        });
        nic.vis().into_iter().for_each(|vi| nic.device.mailbox.send(Task::Serve(vi)));
    }
    Ok(())
}

fn restart(nics: &[Arc<Nic>], devices: &[Arc<Device>]) -> Result<()> {
    let configs = devices
        .iter()
        .map(|device| DeviceConfig::open(&device.name))
        .collect::<Result<Vec<_>>>()?;
    for (device, config) in devices.iter().zip(configs) {
        // The old thread's lists and timers went with it, and mail for it is out of date.
        device.mailbox.receiver.try_iter().for_each(drop);
        for vi in
            nics.iter().filter(|nic| Arc::ptr_eq(&nic.device, device)).flat_map(|nic| nic.vis())
        {
            let _ = with_vi(vi, |vi| vi.pace = Pace::default());
        }
        *device.config.lock() = config;
        // Under the registry's lock, so that a device whose last handle was just closed stays stopped.
        let registry = PROCESS.get().registry.lock();
        if registry.devices.iter().any(|(known, _)| Arc::ptr_eq(known, device)) {
            device.start()?;
        }
    }
    nics.iter().try_for_each(|nic| {
        let Ok(_tables) = nic.tables() else { return Ok(()) };
        let mut alarms = nic.alarms.lock();
        if alarms.handler.is_some() { nic.start_alarm_thread(&mut alarms) } else { Ok(()) }
    })
}
