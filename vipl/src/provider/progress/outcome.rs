//! Where a connection attempt begins and ends, it takes and drops a reference on its VI.

use std::time::Duration;

use crate::connect::request::Outcome;
use crate::provider::device::Device;
use crate::provider::nic::Nic;
use crate::provider::object::Object;
use crate::provider::vi::{Vi, with_locked};
use crate::via::error::Result;
use crate::via::handle::Handle;

/// Runs `work`, which may begin or end an attempt, under the NIC mutex and the VI's lock. Then it
/// wakes whom that has made ready.
pub(crate) fn with_attempt<T>(handle: Handle, work: impl FnOnce(&mut Vi) -> T) -> Result<T> {
    let (nic, key) = Nic::of::<Vi>(handle)?;
    let mut tables = nic.tables()?;
    Ok(with_locked(Vi::lock(handle)?, move |vi| {
        let result = work(vi);
        tables.vis[key].refs.attempts = vi.connection.attempt().is_some().into();
        result
    }))
}

/// Gives an outcome to whoever waits for it. If nobody does, the peer sees a hang-up. It returns
/// the outcome if a lock stayed busy for longer than `patience`.
pub(super) fn deliver(outcome: Outcome, device: &Device, patience: Duration) -> Option<Outcome> {
    let Some(mut vi) = Vi::lock_within(outcome.vi, patience) else {
        if Vi::is_live(outcome.vi) {
            return Some(outcome);
        }
        device.farewells.on_outcome(outcome, &device.mailbox);
        return None;
    };
    if vi.is_reconnecting(outcome.attempt) {
        with_locked(vi, |vi| vi.on_reconnected(outcome.result));
    } else if vi.connection.attempt().is_some_and(|attempt| attempt.id == outcome.attempt) {
        let (nic, key) = (vi.owner.context.nic, vi.owner.key);
        drop(vi);
        return end_attempt(&*Nic::find(nic).ok()?, key, outcome, patience);
    } else {
        device.farewells.on_outcome(outcome, &device.mailbox);
    }
    None
}

fn end_attempt(nic: &Nic, key: usize, outcome: Outcome, patience: Duration) -> Option<Outcome> {
    let Some(mut tables) = nic.tables.lock_within(patience) else { return Some(outcome) };
    if tables.is_closed {
        return None;
    }
    let Some(mut vi) = Vi::lock_within(outcome.vi, patience) else { return Some(outcome) };
    vi.end_attempt(outcome.attempt, outcome.result);
    tables.vis[key].refs.attempts = vi.connection.attempt().is_some().into();
    drop(tables);
    with_locked(vi, Vi::after_outcome);
    None
}
