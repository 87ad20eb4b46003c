//! Where a connection attempt begins and ends, it takes and drops a reference on its VI.

use crate::connect::request::Outcome;
use crate::provider::nic::Nic;
use crate::provider::object::Object;
use crate::provider::vi::{Vi, with_vi};
use crate::via::error::Result;
use crate::via::handle::Handle;

/// Runs `work`, which may begin or end an attempt, under the NIC mutex and the VI's lock. Then it
/// wakes whom that has made ready.
pub(crate) fn with_attempt<T>(handle: Handle, work: impl FnOnce(&mut Vi) -> T) -> Result<T> {
    let (nic, key) = Nic::of::<Vi>(handle)?;
    let (result, _woken) = {
        let mut tables = nic.tables()?;
        let mut vi = Vi::lock(handle)?;
        let result = work(&mut vi);
        tables.vis[key].refs.attempts = vi.connection.attempt().iter().count();
        (result, std::mem::take(&mut vi.completions.woken))
    };
    Ok(result)
}

/// Gives a VI the outcome of its attempt. If it no longer waits for it, the peer sees a hang-up.
pub(super) fn deliver(Outcome { vi, attempt, result }: Outcome) {
    let _ = with_attempt(vi, |vi| vi.on_outcome(attempt, result));
    let _ = with_vi(vi, Vi::after_outcome);
}
