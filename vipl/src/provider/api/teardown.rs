//! Destroying objects, and closing a NIC. Each decides under the NIC mutex, and joins without it,
//! since a handler that is running may be about to take it.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tracing::{debug, debug_span};

use crate::connect::request::Command;
use crate::link::linger::{LONGEST_DRAIN, Linger};
use crate::os::park::PendingWakers;
use crate::provider::cq::Cq;
use crate::provider::nic::{Nic, REGISTRY, RefCount, Tables};
use crate::provider::object::{Object, Owned, stale};
use crate::provider::process::is_awake;
use crate::provider::progress;
use crate::provider::srq::Srq;
use crate::provider::vi::Vi;
use crate::transport::await_active_copies;
use crate::via::attributes::ViState;
use crate::via::error::{Error, Result};
use crate::via::handle::Handle;
use crate::via::tables::slots::Locked;

const TARGET: &str = "vipl::teardown";

/// How often a close looks whether its last frames have arrived.
const LINGER_LOOK: Duration = Duration::from_micros(200);

/// Steps 2 to 4 of `VipDestroyVi`.
fn check_destroyable(refs: &RefCount, vi: &Vi) -> Result<()> {
    let (callers, state) = (refs.blocked.len() + refs.woken.len(), vi.connection.state());
    let referenced =
        |by: &str| Err(Error::resource(format!("the VI is referenced: {by}; disconnect it first")));
    if refs.attempts != 0 {
        return referenced("a connection attempt is under way");
    }
    if callers != 0 {
        return referenced(&format!("{callers} callers are blocked on it"));
    }
    let why = if state != ViState::Idle || vi.connection.is_disconnecting() {
        format!("the VI is not idle: its state is {state:?}; disconnect it first")
    } else if let left @ 1.. = vi.endpoint.send.len() {
        format!("the VI's send queue still holds {left} descriptors; dequeue them first")
    } else if let left @ 1.. = vi.endpoint.recv.len() {
        format!(
            "the VI's receive queue still holds {left} descriptors; disconnect, and dequeue them first"
        )
    } else {
        return Ok(());
    };
    Err(Error::state(why))
}

/// `VipDestroyVi`. The steps are those of docs/architecture.md.
pub fn destroy_vi(handle: Handle) -> Result<()> {
    destroy_vi_with(handle, PendingReports::Discard)
}

/// What a destroy does with the VI's error reports that the handler has not had yet.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum PendingReports {
    /// For C, whose handler may use state that the program frees once the destroy returns.
    Discard,
    /// For Rust, where a VI is often dropped the moment that its connection is lost.
    Deliver,
}

pub(crate) fn destroy_vi_with(handle: Handle, reports: PendingReports) -> Result<()> {
    let _span = debug_span!(target: TARGET, "destroy", vi = %handle).entered();
    let (nic, key) = Nic::of::<Vi>(handle)?;
    let mut vi = {
        let mut tables = nic.tables()?;
        let (mut vi, entry) = (Vi::lock(handle)?, &mut tables.vis[key]);
        check_destroyable(&entry.refs, &vi)
            .inspect_err(|why| debug!(target: TARGET, %why, "refused"))?;
        vi.endpoint.pins.release_all();
        let owned = entry.vi.take().expect("its handle is live");
        tables.stats.add(&vi.stats());
        owned.retire(vi)
    };
    wake_all(&mut vi);
    let threads = vi.completions.queues.iter_mut().filter_map(|queue| queue.notify.thread.take());
    debug!(target: TARGET, "the handle is dead; joining its handlers");
    nic.context.threads.cancel_and_join(threads);
    if reports == PendingReports::Discard {
        nic.context.errors.discard(handle);
    }
    nic.context.errors.await_call(handle);
    if reports == PendingReports::Deliver {
        // After the wait, as the caller may hold a lock that the handler needs.
        vi.report_delayed_loss();
    }
    // If a handler has closed the NIC meanwhile, the counts have gone with it.
    if let Ok(mut tables) = nic.tables() {
        let entry = tables.vis.remove(key);
        tables.release(entry.uses);
    }
    debug!(target: TARGET, "destroyed");
    Ok(())
}

/// Wakes the waiters of a VI whose handle is dead. No lock may be held.
fn wake_all(vi: &mut Vi) {
    vi.completions.wake_all();
    drop(std::mem::take(&mut vi.completions.woken));
}

/// `VipDestroyCQ`. Those who wait on it are woken, and find the handle dead.
pub fn destroy_cq(handle: Handle) -> Result<()> {
    let (nic, key) = Nic::of::<Cq>(handle)?;
    let mut cq = {
        let mut tables = nic.tables()?;
        let cq = Cq::lock(handle)?;
        if let users @ 1.. = tables.cqs[key].users {
            return Err(Error::resource(format!(
                "the completion queue still serves {users} work queues; destroy their VIs first"
            )));
        }
        tables.cqs.remove(key).object.retire(cq)
    };
    cq.readiness.nudge(&mut PendingWakers::default());
    nic.context.threads.cancel_and_join(cq.notify.thread.take());
    debug!(target: TARGET, cq = %handle, "destroyed");
    Ok(())
}

/// `VipxDestroySrq`.
pub fn destroy_srq(handle: Handle) -> Result<()> {
    let (nic, key) = Nic::of::<Srq>(handle)?;
    let mut srq = {
        let mut tables = nic.tables()?;
        let mut srq = Srq::lock(handle)?;
        if let users @ 1.. = tables.srqs[key].users {
            return Err(Error::resource(format!(
                "the shared receive queue still serves {users} VIs; destroy them first"
            )));
        }
        if let left @ 1.. = srq.descriptors.len() {
            return Err(Error::state(format!(
                "the shared receive queue still holds {left} descriptors; reclaim them first"
            )));
        }
        let entry = tables.srqs.remove(key);
        tables.release(entry.uses);
        srq.pins.release_all();
        entry.object.retire(srq)
    };
    nic.context.threads.cancel_and_join(srq.notify.thread.take());
    debug!(target: TARGET, srq = %handle, "destroyed");
    Ok(())
}

/// `VipCloseNic`. It touches no descriptor or buffer, as they may have been freed.
pub fn close_nic(handle: Handle) -> Result<()> {
    let _span = debug_span!(target: TARGET, "close", nic = %handle).entered();
    let nic = retire_nic(handle)?;
    let _ = nic.context.device.mailbox.check_fds();
    nic.context.errors.await_last_reports(Vi::is_live);
    let (context, closed) = (&nic.context, Tables { is_closed: true, ..Default::default() });
    let mut tables = std::mem::replace(&mut *nic.tables.lock(), closed);
    debug!(target: TARGET, vis = tables.vis.len(), regions = tables.regions.len(), "closing");
    tables.releases.release(&mut PendingWakers::default());
    for thread in context.threads.all() {
        thread.cancel();
    }

    for listener in tables.listeners.drain() {
        listener.into_inner().close();
    }
    for pending in tables.requests.drain().filter_map(|request| request.into_inner().pending) {
        context.device.mailbox.command(Command::Cancel(pending.id));
    }
    let mut lingering = Vec::new();
    let vis = tables.vis.drain().filter_map(|entry| entry.vi);
    let vis: Vec<_> = vis.map(|vi| abandon_vi(vi, &mut lingering)).collect();
    let srqs: Vec<_> = tables.srqs.drain().map(|entry| entry.object.into_inner()).collect();
    let mut cqs: Vec<_> = tables.cqs.drain().map(|entry| entry.object.into_inner()).collect();
    for cq in &mut cqs {
        cq.readiness.nudge(&mut PendingWakers::default());
    }

    context.threads.cancel_and_join_all();
    // Handlers that never ran may own objects of the program's, so they go under no lock.
    drop((vis, cqs, srqs, context.errors.replace_handler(None)));
    await_active_copies(|copy| copy.nic == handle);
    for region in tables.regions.drain() {
        region.discard();
    }
    for entry in tables.ptags.drain() {
        entry.object.into_inner();
    }
    while !lingering.is_empty() {
        std::thread::sleep(LINGER_LOOK);
        lingering.retain_mut(|linger| !linger.advance());
    }
    finish_close(&nic, Instant::now() + LONGEST_DRAIN);
    debug!(target: TARGET, "closed");
    Ok(())
}

/// Kills the handle. The NIC stays in the registry until its close has ended.
fn retire_nic(handle: Handle) -> Result<Arc<Nic>> {
    let mut registry = REGISTRY.get().lock();
    let nic: Locked<'_, Arc<Nic>> = Object::lock(handle)?;
    let owned = registry.nics[nic.key].0.take().ok_or_else(|| stale("NIC"))?;
    Ok(*owned.retire(nic))
}

fn abandon_vi(owned: Owned<Vi>, lingering: &mut Vec<Linger>) -> Box<Vi> {
    let mut locked = owned.lock();
    lingering.extend(locked.abandon());
    let mut vi = owned.retire(locked);
    wake_all(&mut vi);
    vi
}

/// Waits until the deadline for the handle's farewells to reach their peers, and leaves the device.
/// While the process is suspended they cannot, so the resume calls this again.
pub(super) fn finish_close(nic: &Arc<Nic>, deadline: Instant) {
    let farewells = &nic.context.device.farewells;
    while farewells.has_any_of(nic.context.nic) && Instant::now() < deadline {
        let mut registry = REGISTRY.get().lock();
        if !is_awake() {
            return registry.closing.push(nic.clone());
        }
        drop(registry);
        std::thread::sleep(LINGER_LOOK);
    }
    leave_device(nic);
}

pub(super) fn leave_device(nic: &Nic) {
    let mut registry = REGISTRY.get().lock();
    registry.nics.remove(nic.key);
    let was_last = !registry.has(&nic.context.device);
    drop(registry);
    if was_last {
        progress::stop(&nic.context.device);
    }
}
