//! Protection tags.

use std::fmt;
use std::sync::Arc;

use crate::api::live::nic::LiveNic;
use crate::api::refused::check_unshared;
use crate::provider::{self, Handle, MemAttributes};
use crate::via::error::Result;
use crate::{Access, Refused};

/// A protection tag. A VI can use only memory with its own tag, and so can its peer. So a server
/// keeps its clients apart by giving each a tag. Clones share it.
///
/// ```
/// use vipl::{Access, Nic, Region, Vi};
///
/// /// The peer of this VI reaches this region, and no other client's.
/// fn for_one_client(nic: &Nic) -> vipl::Result<(Vi, Region)> {
///     let tag = nic.ptag()?;
///     Ok((nic.vi().ptag(&tag).access(Access::WRITE).create()?, tag.region(4096, Access::WRITE)?))
/// }
/// ```
#[doc(alias = "VIP_PROTECTION_HANDLE")]
#[derive(Clone)]
pub struct Ptag(Arc<LivePtag>);

struct LivePtag {
    handle: Handle,
    nic: Arc<LiveNic>,
}

impl Drop for LivePtag {
    fn drop(&mut self) {
        let _ = provider::destroy_ptag(self.nic.handle, self.handle);
    }
}

impl Ptag {
    pub(crate) fn new(nic: Arc<LiveNic>) -> Result<Self> {
        Ok(Self(Arc::new(LivePtag { handle: provider::create_ptag(nic.handle)?, nic })))
    }

    pub(crate) fn nic(&self) -> &Arc<LiveNic> {
        &self.0.nic
    }

    pub(crate) fn handle(&self) -> Handle {
        self.0.handle
    }

    pub(crate) fn attributes(&self, access: Access) -> MemAttributes {
        MemAttributes { ptag: self.0.handle, access }
    }

    /// Destroys the tag now, unless a VI, memory or a clone still has it. Dropping waits for that instead.
    #[doc(alias = "VipDestroyPtag")]
    pub fn destroy(self) -> Result<(), Refused<Self>> {
        Refused::unless(
            check_unshared(&self.0, "protection tag")
                .and_then(|()| provider::destroy_ptag(self.0.nic.handle, self.0.handle)),
            self,
        )
    }
}

impl fmt::Debug for Ptag {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Ptag({})", self.0.handle)
    }
}
