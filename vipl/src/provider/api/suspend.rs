//! Suspending the whole process for a checkpoint, and resuming it.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use super::teardown::{finish_close, leave_device};
use crate::connect::backlog::Backlog;
use crate::connect::names::device::DeviceConfig;
use crate::connect::request::Command;
use crate::link::linger::LONGEST_DRAIN;
use crate::os::park::{Deadline, deadline_after};
use crate::os::sync::Guard;
use crate::provider::device::Device;
use crate::provider::handlers::is_in_handler;

use crate::provider::mailbox::Task;
use crate::provider::nic::{Nic, REGISTRY, all_nics, vis_of};
use crate::provider::process::{PROCESS, check_awake, is_awake};
use crate::provider::progress;
use crate::provider::vi::{Vi, with_vi};
use crate::settings::Settings;
use crate::transport::await_active_copies;
use crate::via::error::{Error, ErrorKind, Result};

/// How long peers wait for a suspended process, unless it says otherwise.
pub const DEFAULT_ABSENCE: Duration = Duration::from_secs(600);

/// Why a NIC cannot let go of its threads and fds now.
fn obstacle(nic: &Nic) -> Option<&'static str> {
    let tables = nic.tables.lock();
    let (mut has_notify, mut has_event, mut is_connecting) = (false, false, false);
    for vi in tables.vis() {
        let vi = vi.lock();
        is_connecting |= vi.connection.attempt().is_some();
        for queue in &vi.completions.queues {
            has_notify |= queue.notify.is_pending();
            has_event |= queue.readiness.has_event();
        }
    }
    for (_, entry) in &tables.cqs {
        let cq = entry.object.lock();
        has_notify |= cq.notify.is_pending();
        has_event |= cq.readiness.has_event();
    }
    has_notify |= tables.srqs.iter().any(|(_, entry)| entry.object.lock().has_handlers());
    for (_, listener) in &tables.listeners {
        has_event |= listener.lock().backlog.with(|contents| contents.readiness.has_event());
    }
    let has_allocation = tables.regions.iter().any(|(_, entry)| entry.allocation.is_some());
    let obstacles = [
        (has_notify, "a Notify is pending"),
        (has_event, "an event descriptor has been handed out"),
        (is_connecting, "a connection attempt is under way"),
        (has_allocation, "memory from VipxAllocMem exists"),
        (!tables.requests.is_empty(), "a connection request has not been accepted or rejected"),
    ];
    obstacles.into_iter().find(|&(is_there, _)| is_there).map(|(_, why)| why)
}

fn check_suspendable(nics: &[Arc<Nic>]) -> Result<()> {
    let why = if is_in_handler() {
        "the caller is a handler"
    } else if PROCESS.get().has_blocked_calls() {
        "a call is blocked"
    } else if let Some(why) = nics.iter().find_map(|nic| obstacle(nic)) {
        why
    } else {
        return Ok(());
    };
    Err(Error::resource(format!("cannot suspend while {why}")).logged())
}

/// `VipxSuspend`. `absence` is how long each peer then waits for this process to come back.
pub fn suspend(timeout: Option<Duration>, absence: Duration) -> Result<()> {
    let (process, deadline) = (PROCESS.get(), deadline_after(timeout));
    if absence < Duration::from_millis(1) {
        let why = "peers must wait at least a millisecond for a suspended process";
        return Err(Error::parameter(why));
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
    for nic in &nics {
        // Each is started again when it is next needed.
        nic.context.threads.cancel_and_join_all();
    }
    for device in devices() {
        progress::stop(&device);
    }
    // The requesters have been hung up on, and will connect again.
    for backlog in nics.iter().flat_map(|nic| backlogs(nic)) {
        backlog.with(|contents| contents.requests.clear());
    }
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

fn devices() -> Vec<Arc<Device>> {
    let mut devices: Vec<_> = REGISTRY.get().lock().devices().cloned().collect();
    devices.sort_by_key(Arc::as_ptr);
    devices.dedup_by_key(|device| Arc::as_ptr(device));
    devices
}

fn backlogs(nic: &Nic) -> Vec<Arc<Backlog>> {
    nic.tables
        .lock()
        .listeners
        .iter()
        .map(|(_, listener)| listener.lock().backlog.clone())
        .collect()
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
            nic.context.threads.cancel_and_join_all();
        }
        return Err(error);
    }
    for nic in &nics {
        for backlog in backlogs(nic) {
            nic.context.device.mailbox.command(Command::Listen(backlog));
        }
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
    for nic in nics {
        for (_, cq) in &nic.tables.lock().cqs {
            cq.object.lock().arming = Default::default();
        }
    }
    for (device, config) in devices.iter().zip(configs) {
        // The old thread's lists and timers went with it, and mail for it is out of date.
        device.mailbox.receiver.try_iter().for_each(drop);
        device.farewells.on_new_thread();
        for vi in vis_of(device) {
            let _ = with_vi(vi, Vi::on_new_thread);
        }
        *device.config.lock() = config;
        // Under the registry's lock, so that a device whose last handle was just closed stays stopped.
        let registry = REGISTRY.get().lock();
        if registry.has(device) {
            progress::start(device)?;
        }
    }
    for nic in nics {
        // Under the NIC mutex, so that a handle that is being closed gets no thread.
        if let Ok(_tables) = nic.tables()
            && nic.context.errors.has_handler()
        {
            nic.context.errors.start(&nic.context.threads)?;
        }
    }
    Ok(())
}
