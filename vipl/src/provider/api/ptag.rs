//! Creating and destroying protection tags.

use std::sync::atomic::Ordering::SeqCst;

use crate::os::sync::Guard;
use crate::provider::nic::{Counted, Nic, Tables, Uses, check_limit};
use crate::provider::object::Object;
use crate::provider::ptag::Ptag;
use crate::provider::vi::{Vi, with_vi};
use crate::transport::await_peer;
use crate::via::error::{Error, Result};
use crate::via::handle::Handle;
use crate::via::limits::MAX_PTAGS;

/// `VipCreatePtag`.
pub fn create_ptag(nic: Handle) -> Result<Handle> {
    let nic = Nic::find(nic)?;
    let mut tables = nic.tables()?;
    check_limit(tables.ptags.len() + 1, MAX_PTAGS, "protection tags")?;
    let entry = |ptag| Counted::new(ptag, Uses::default());
    let ptag = nic.insert(&mut tables.ptags, |_, owner| Ptag { owner }, entry)?;
    update_untagged_vis(&nic, tables);
    Ok(ptag)
}

/// `VipDestroyPtag`.
pub fn destroy_ptag(nic: Handle, ptag: Handle) -> Result<()> {
    let nic = Nic::find(nic)?;
    let mut tables = nic.tables()?;
    let key = nic.key_of::<Ptag>(ptag)?;
    if let users @ 1.. = tables.ptags[key].users {
        return Err(Error::resource(format!(
            "the protection tag is still used by {users} VIs, regions or shared receive queues"
        )));
    }
    tables.ptags.remove(key).object.into_inner();
    update_untagged_vis(&nic, tables);
    Ok(())
}

/// The peer of a VI with a null tag reaches tagged regions only while the NIC handle has one tag.
/// When that changes, such VIs give up their pins, which hold the old rights.
fn update_untagged_vis(nic: &Nic, tables: Guard<'_, Tables>) {
    let has_several = tables.ptags.len() > 1;
    if nic.has_several_tags.swap(has_several, SeqCst) == has_several {
        return;
    }
    let untagged = tables.vis.iter().filter(|(_, entry)| entry.uses.ptag.is_none());
    let vis: Vec<_> = untagged.filter_map(|(_, entry)| Some(entry.vi.as_ref()?.handle())).collect();
    drop(tables);
    for vi in vis {
        let _ = with_vi(vi, |vi| vi.unpin(None, |_| {}));
        await_peer(|| Vi::find(vi).is_some_and(|mut vi| vi.has_active_copy()));
    }
}
