//! The counts of a VI and of a NIC handle.

use crate::provider::nic::Nic;
use crate::provider::vi::{Vi, with_vi};
use crate::via::error::Result;
use crate::via::handle::Handle;
use crate::via::stats::Stats;

pub(crate) fn vi_stats(vi: Handle) -> Result<Stats> {
    let (nic, _) = Nic::of::<Vi>(vi)?;
    let stats = with_vi(vi, Vi::stats)?;
    let Stats { registrations, regions, registered_bytes, .. } = nic.tables()?.stats;
    Ok(Stats { registrations, regions, registered_bytes, ..stats })
}

pub(crate) fn nic_stats(nic: Handle) -> Result<Stats> {
    let nic = Nic::find(nic)?;
    // Under the mutex, no VI can be destroyed half-way through the sum and so be missed.
    let tables = nic.tables()?;
    let mut stats = tables.stats_without_vis();
    for vi in tables.vis() {
        stats.add(&vi.lock().stats());
    }
    Ok(stats)
}
