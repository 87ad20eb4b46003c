//! Protection tags.

use super::nic::{Counted, Nic, Object, Owner, object, too_many};
use crate::via::error::{Error, ErrorKind, Result};
use crate::via::handle::Handle;
use crate::via::limits::MAX_PTAGS;

pub(super) struct Ptag {
    owner: Owner,
}

object!(Ptag, "protection tag");

/// The key of the tag that a new object names. The NIC mutex is held.
pub(super) fn ptag_key(nic: &Nic, ptag: Handle) -> Result<Option<usize>> {
    match (ptag.is_null(), nic.strict) {
        (true, false) => Ok(None),
        (true, true) => Err(Error::new(
            ErrorKind::InvalidPtag,
            "a null protection tag is not allowed with VIPL_STRICT",
        )
        .logged()),
        _ => Ptag::key_in(nic, ptag)
            .map(Some)
            .map_err(|error| Error::new(ErrorKind::InvalidPtag, error.to_string())),
    }
}

/// `VipCreatePtag`.
pub fn create_ptag(nic: Handle) -> Result<Handle> {
    let nic = Nic::find(nic)?;
    let mut tables = nic.tables()?;
    if tables.ptags.len() == MAX_PTAGS {
        return Err(too_many("protection tags", MAX_PTAGS));
    }
    let handle = Ptag::register(&nic, tables.ptags.vacant_key(), |_, owner| Ptag { owner })?;
    tables.ptags.insert(Counted { handle, users: 0, ptag: None });
    Ok(handle)
}

/// `VipDestroyPtag`.
pub fn destroy_ptag(nic: Handle, ptag: Handle) -> Result<()> {
    let nic = Nic::find(nic)?;
    let mut tables = nic.tables()?;
    let key = Ptag::key_in(&nic, ptag)?;
    if let users @ 1.. = tables.ptags[key].users {
        return Err(Error::resource(format!(
            "the protection tag is still used by {users} VIs, regions or shared receive queues"
        )));
    }
    tables.ptags.remove(key);
    Ptag::slots().take(ptag);
    Ok(())
}
