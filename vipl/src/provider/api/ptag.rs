//! Creating and destroying protection tags.

use crate::provider::nic::{Counted, Nic, Uses, check_limit};
use crate::provider::ptag::Ptag;
use crate::via::error::{Error, Result};
use crate::via::handle::Handle;
use crate::via::limits::MAX_PTAGS;

/// `VipCreatePtag`.
pub fn create_ptag(nic: Handle) -> Result<Handle> {
    let nic = Nic::find(nic)?;
    let ptags = &mut nic.tables()?.ptags;
    check_limit(ptags.len() + 1, MAX_PTAGS, "protection tags")?;
    nic.insert(ptags, |_, owner| Ptag { owner }, |ptag| Counted::new(ptag, Uses::default()))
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
    Ok(())
}
