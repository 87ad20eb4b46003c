//! Suspending the whole process for a checkpoint, and resuming it.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use super::teardown::{finish_close, leave_device};
use crate::connect::device::DeviceConfig;
use crate::connect::request::Command;
use crate::link::linger::LONGEST_DRAIN;
use crate::os::park::{Deadline, deadline_after};
use crate::os::sync::Guard;
use crate::provider::device::Device;
use crate::provider::handlers::is_in_handler;
use crate::provider::listener::Listener;
use crate::provider::mailbox::Task;
use crate::provider::nic::{Nic, REGISTRY, all_nics, vis_of};
use crate::provider::process::{PROCESS, check_awake, is_awake};
use crate::provider::progress;
use crate::provider::vi::{Vi, with_vi};
use crate::transport::await_active_copies;
use crate::via::error::{Error, ErrorKind, Result};
use crate::via::settings::Settings;

/// How long peers wait for a suspended process, unless it says otherwise.
pub const DEFAULT_ABSENCE: Duration = Duration::from_secs(600);

/// Why a NIC cannot let go of its threads and descriptors now.
fn obstacle(nic: &Nic) -> Option<&'static str> {
    const NOTIFY: &str = "a Notify is pending";
    const EVENT: &str = "an event descriptor has been handed out";
    let tables = nic.tables.lock();
    let either = |notify: bool, event: bool| notify.then_some(NOTIFY).or(event.then_some(EVENT));
    let vis = tables.vis().filter_map(|vi| {
        let vi = vi.lock();
        let mut queues = vi.completions.queues.iter();
        let queue = queues.find_map(|it| either(it.notify.is_pending(), it.readiness.has_event()));
        queue.or(vi.connection.attempt().map(|_| "a connection attempt is under way"))
    });
    let cqs = tables.cqs.iter().filter_map(|(_, entry)| {
        let cq = entry.object.lock();
        either(cq.notify.is_pending(), cq.readiness.has_event())
    });
    let srqs = tables
        .srqs
        .iter()
        .filter_map(|(_, entry)| either(entry.object.lock().has_handlers(), false));
    let listeners = tables.listeners.iter().filter_map(|(_, listener)| {
        either(false, listener.lock().backlog.with(|contents| contents.readiness.has_event()))
    });
    let memory = tables.regions.iter().filter_map(|(_, entry)| {
        entry.allocation.as_ref().map(|_| "memory from VipxAllocMem exists")
    });
    let requests =
        tables.requests.iter().map(|_| "a connection request has not been accepted or rejected");
    vis.chain(cqs).chain(srqs).chain(listeners).chain(memory).chain(requests).next()
}

fn check_suspendable(nics: &[Arc<Nic>]) -> Result<()> {
    let blocked = PROCESS.get().has_blocked_calls().then_some("a call is blocked");
    let handler = is_in_handler().then_some("the caller is a handler");
    match handler.or(blocked).or_else(|| nics.iter().find_map(|nic| obstacle(nic))) {
        Some(why) => Err(Error::resource(format!("cannot suspend while {why}")).logged()),
        None => Ok(()),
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
    check_awake()?;
    check_suspendable(&all_nics())?;
    let transition = process.while_awake()?;
    process.is_suspended.store(true, SeqCst);
    let nics = all_nics();
    if let Err(error) = check_suspendable(&nics).and_then(|()| pause_all(&nics, absence, deadline))
    {
        carry_on(&nics, transition);
        return Err(error);
    }
    await_active_copies(|_| true);
    nics.iter().for_each(|nic| join_handler_threads(nic));
    devices().iter().for_each(|device| progress::stop(device));
    // Those callers have been hung up on, and will connect again.
    nics.iter().for_each(|nic| {
        for_each_listener(nic, |listener| {
            listener.backlog.with(|contents| contents.requests.clear())
        })
    });
    Ok(())
}

fn pause_all(nics: &[Arc<Nic>], absence: Duration, deadline: Deadline) -> Result<()> {
    // A handler may be waiting for traffic, so it must end before the traffic does.
    await_handlers(nics, deadline)?;
    let mut unsettled: Vec<_> = nics.iter().flat_map(|nic| nic.vis()).collect();
    let devices = devices();
    await_none(deadline, "peers did not settle", || {
        unsettled.retain(|&vi| with_vi(vi, |vi| !vi.pause(absence)).unwrap_or(false));
        let farewells: usize = devices.iter().map(|it| it.farewells.pause(&it.mailbox)).sum();
        Ok(unsettled.len() + farewells)
    })?;
    await_handlers(nics, deadline)
}

fn await_handlers(nics: &[Arc<Nic>], deadline: Deadline) -> Result<()> {
    await_none(deadline, "handlers did not return", || {
        let running =
            nics.iter().flat_map(|nic| nic.context.threads.all()).filter(|thread| thread.is_busy());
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

/// Ends a suspension, or an attempt at one. The progress threads are running.
fn carry_on(nics: &[Arc<Nic>], transition: Guard<'_, ()>) {
    PROCESS.get().is_suspended.store(false, SeqCst);
    for nic in nics {
        let device = &nic.context.device;
        device.farewells.resume(&device.mailbox);
        for vi in nic.vis() {
            device.mailbox.send(Task::Serve(vi));
        }
    }
    drop(transition);
    let closing = std::mem::take(&mut REGISTRY.get().lock().closing);
    let deadline = Instant::now() + LONGEST_DRAIN;
    for nic in closing {
        finish_close(&nic, deadline);
    }
}

/// Each is started again when it is next needed.
fn join_handler_threads(nic: &Nic) {
    nic.context.threads.cancel_and_join(nic.context.threads.all());
    nic.context.errors.take_thread();
    let tables = nic.tables.lock();
    for vi in tables.vis() {
        vi.lock().completions.queues.iter_mut().for_each(|queue| queue.notify.thread = None);
    }
    tables.cqs.iter().for_each(|(_, entry)| entry.object.lock().notify.thread = None);
    tables.srqs.iter().for_each(|(_, entry)| entry.object.lock().notify.thread = None);
}

fn devices() -> Vec<Arc<Device>> {
    let mut devices: Vec<_> = REGISTRY.get().lock().devices().cloned().collect();
    devices.sort_by_key(Arc::as_ptr);
    devices.dedup_by_key(|device| Arc::as_ptr(device));
    devices
}

fn for_each_listener(nic: &Nic, work: impl Fn(&Listener)) {
    nic.tables.lock().listeners.iter().for_each(|(_, listener)| work(&listener.lock()));
}

/// `VipxResume`. It reads the settings again, and returns while the VIs reconnect. If it fails, the
/// process stays suspended.
pub fn resume() -> Result<()> {
    let not_suspended = || Error::state("the process is not suspended");
    // No handler runs in a suspended process, and a suspend that holds the lock may be waiting for it.
    if is_in_handler() {
        return Err(not_suspended());
    }
    let transition = PROCESS.get().transition.lock();
    if is_awake() {
        return Err(not_suspended());
    }
    abandon_unusable_closed_nics();
    let (nics, devices) = (all_nics(), devices());
    if let Err(error) = restart(&nics, &devices) {
        for device in &devices {
            progress::stop(device);
        }
        for nic in &nics {
            nic.context.threads.cancel_and_join(nic.context.errors.take_thread());
        }
        return Err(error);
    }
    for nic in &nics {
        for_each_listener(nic, |listener| {
            nic.context.device.mailbox.command(Command::Listen(listener.backlog.clone()))
        });
    }
    carry_on(&nics, transition);
    Ok(())
}

/// A NIC handle that has been closed must not fail the resume, as when its device has gone.
fn abandon_unusable_closed_nics() {
    let closing = std::mem::take(&mut REGISTRY.get().lock().closing);
    for nic in closing {
        match read_config(&nic.context.device) {
            Ok(_) => REGISTRY.get().lock().closing.push(nic),
            Err(_) => leave_device(&nic),
        }
    }
}

fn read_config(device: &Device) -> Result<DeviceConfig> {
    let overrides = device.config.lock().settings.overrides.clone();
    DeviceConfig::with_settings(&device.name, Settings::read(&overrides)?)
}

fn restart(nics: &[Arc<Nic>], devices: &[Arc<Device>]) -> Result<()> {
    let configs = devices.iter().map(|device| read_config(device)).collect::<Result<Vec<_>>>()?;
    for (device, config) in devices.iter().zip(configs) {
        // The old thread's lists and timers went with it, and mail for it is out of date.
        device.mailbox.receiver.try_iter().for_each(drop);
        device.farewells.on_new_thread();
        vis_of(device).into_iter().for_each(|vi| _ = with_vi(vi, Vi::on_new_thread));
        for nic in nics.iter().filter(|nic| Arc::ptr_eq(&nic.context.device, device)) {
            nic.tables
                .lock()
                .cqs
                .iter()
                .for_each(|(_, cq)| cq.object.lock().arming = Default::default());
        }
        *device.config.lock() = config;
        // Under the registry's lock, so that a device whose last handle was just closed stays stopped.
        let registry = REGISTRY.get().lock();
        if registry.has(device) {
            progress::start(device)?;
        }
    }
    nics.iter().try_for_each(|nic| {
        let Ok(_tables) = nic.tables() else { return Ok(()) };
        let errors = &nic.context.errors;
        if errors.has_handler() { errors.start(&nic.context.threads) } else { Ok(()) }
    })
}
