//! Destroying objects, and closing a NIC. Each decides under the NIC mutex, and joins without it,
//! since a handler that is running may be about to take it.

use std::sync::Arc;
use std::time::Duration;

use super::cq::Cq;
use super::nic::{NICS, Nic, Object, PROCESS, Tables, ViEntry, count, stale};
use super::ptag::Ptag;
use super::srq::Srq;
use super::vi::Vi;
use super::waiting::{Listener, Request};
use crate::connect::request::Command;
use crate::link::linger::Linger;
use crate::os::park::Wakeups;
use crate::transport::shm;
use crate::via::attributes::ViState;
use crate::via::error::{Error, Result};
use crate::via::handle::Handle;

/// Steps 2 to 4 of `VipDestroyVi`.
fn check_destroyable(entry: &ViEntry, vi: &Vi) -> Result<()> {
    let (callers, send, recv) =
        (entry.blocked + entry.woken, vi.endpoint.send.len(), vi.endpoint.recv.len());
    Err(if entry.attempts != 0 {
        Error::resource(
            "the VI is referenced: a connection attempt is under way; disconnect it first",
        )
    } else if callers != 0 {
        Error::resource(format!(
            "the VI is referenced: {callers} callers are blocked on it; disconnect it first"
        ))
    } else if vi.state != ViState::Idle {
        Error::state(format!(
            "the VI is not idle: its state is {:?}; disconnect it first",
            vi.state
        ))
    } else if send != 0 {
        Error::state(format!(
            "the VI's send queue still holds {send} descriptors; dequeue them first"
        ))
    } else if recv != 0 {
        Error::state(format!(
            "the VI's receive queue still holds {recv} descriptors; disconnect, and dequeue them first"
        ))
    } else {
        return Ok(());
    })
}

/// `VipDestroyVi`.
pub fn destroy_vi(handle: Handle) -> Result<()> {
    let owner = Vi::owner_of(handle)?;
    let nic = &owner.nic;
    let mut vi = {
        let tables = nic.tables()?;
        let mut vi = Vi::lock(handle)?;
        check_destroyable(&tables.vis[owner.key], &vi)?;
        vi.endpoint.pins.release_all();
        Vi::slots().remove(vi)
    };
    vi.wake_all();
    drop(std::mem::take(&mut vi.woken));
    nic.threads.cancel_and_join(vi.sides.iter_mut().filter_map(|side| side.worker.take()));
    nic.silence(handle);
    // If a handler has closed the NIC meanwhile, the counts have gone with it.
    if let Ok(mut tables) = nic.tables() {
        let entry = tables.vis.remove(owner.key);
        entry.cqs.into_iter().for_each(|cq| count(&mut tables.cqs, cq, -1));
        count(&mut tables.srqs, entry.srq, -1);
        count(&mut tables.ptags, entry.ptag, -1);
    }
    Ok(())
}

/// `VipDestroyCQ`. Those who wait on it are woken, and find the handle dead.
pub fn destroy_cq(handle: Handle) -> Result<()> {
    let owner = Cq::owner_of(handle)?;
    let mut cq = {
        let mut tables = owner.nic.tables()?;
        let cq = Cq::lock(handle)?;
        if let users @ 1.. = tables.cqs[owner.key].users {
            return Err(Error::resource(format!(
                "the completion queue still serves {users} work queues; destroy their VIs first"
            )));
        }
        tables.cqs.remove(owner.key);
        Cq::slots().remove(cq)
    };
    cq.readiness.nudge(&mut Wakeups::default());
    owner.nic.threads.cancel_and_join(cq.worker.take());
    Ok(())
}

/// `VipxDestroySrq`.
pub fn destroy_srq(handle: Handle) -> Result<()> {
    let owner = Srq::owner_of(handle)?;
    let mut srq = {
        let mut tables = owner.nic.tables()?;
        let mut srq = Srq::lock(handle)?;
        if let users @ 1.. = tables.srqs[owner.key].users {
            return Err(Error::resource(format!(
                "the shared receive queue still serves {users} VIs; destroy them first"
            )));
        }
        if let left @ 1.. = srq.descriptors.len() {
            return Err(Error::state(format!(
                "the shared receive queue still holds {left} descriptors; reclaim them first"
            )));
        }
        let entry = tables.srqs.remove(owner.key);
        count(&mut tables.ptags, entry.ptag, -1);
        srq.pins.release_all();
        Srq::slots().remove(srq)
    };
    owner.nic.threads.cancel_and_join(srq.worker.take());
    Ok(())
}

/// `VipCloseNic`. It touches no descriptor or buffer, as they may have been freed.
pub fn close_nic(handle: Handle) -> Result<()> {
    let nic = *NICS.get().take(handle).ok_or_else(|| stale("NIC"))?;
    let mut tables = std::mem::replace(
        &mut *nic.tables.lock(),
        Tables { is_closed: true, ..Default::default() },
    );
    tables.releases.release(&mut Wakeups::default());
    nic.threads.all().iter().for_each(|worker| worker.cancel());

    for listener in tables.listeners.drain().filter_map(|handle| Listener::slots().take(handle)) {
        listener.close();
    }
    for request in tables.requests.drain().filter_map(|handle| Request::slots().take(handle)) {
        nic.device.mailbox.command(Command::Cancel(request.offer.call));
    }
    let mut lingering = Vec::new();
    let vis: Vec<_> =
        tables.vis.drain().filter_map(|entry| abandon_vi(entry.handle, &mut lingering)).collect();
    let srqs: Vec<_> =
        tables.srqs.drain().filter_map(|entry| Srq::slots().take(entry.handle)).collect();
    let mut cqs: Vec<_> =
        tables.cqs.drain().filter_map(|entry| Cq::slots().take(entry.handle)).collect();
    cqs.iter_mut().for_each(|cq| cq.readiness.nudge(&mut Wakeups::default()));

    nic.threads.cancel_and_join(nic.threads.all());
    let handler = nic.alarms.lock().handler.take();
    // Handlers that never ran may own objects of the program's, so they go under no lock.
    drop((vis, cqs, srqs, handler));
    for region in tables.regions.drain() {
        shm::await_active_copies(|touched| touched == region.handle);
        region.discard();
    }
    tables.ptags.drain().for_each(|entry| drop(Ptag::slots().take(entry.handle)));
    while !lingering.is_empty() {
        std::thread::sleep(Duration::from_micros(200));
        lingering.retain_mut(|linger| !linger.advance());
    }
    leave_device(&nic);
    Ok(())
}

fn abandon_vi(handle: Handle, lingering: &mut Vec<Linger>) -> Option<Box<Vi>> {
    let mut vi = Vi::slots().lock(handle)?;
    let state = &mut *vi;
    for id in [state.attempt.take().map(|(id, _)| id), state.rejoin.take().map(|rejoin| rejoin.id)]
        .into_iter()
        .flatten()
    {
        state.owner.nic.device.mailbox.command(Command::Cancel(id));
    }
    let mut linger =
        state.link.take().map(|link| link.abandon(&mut state.endpoint)).or(state.linger.take());
    linger.take_if(Linger::advance);
    lingering.extend(linger);
    state.endpoint.pins.release_all();
    let mut vi = Vi::slots().remove(vi);
    vi.wake_all();
    drop(std::mem::take(&mut vi.woken));
    Some(vi)
}

fn leave_device(nic: &Nic) {
    let mut registry = PROCESS.get().registry.lock();
    registry.nics.remove(nic.key);
    let is_ours = |device: &Arc<_>| Arc::ptr_eq(device, &nic.device);
    registry
        .devices
        .iter_mut()
        .filter(|(device, _)| is_ours(device))
        .for_each(|(_, handles)| *handles -= 1);
    let was_last = registry.devices.extract_if(.., |(_, handles)| *handles == 0).count() != 0;
    drop(registry);
    if was_last {
        nic.device.stop();
    }
}
