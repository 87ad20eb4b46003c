//! A handle of the default NIC, with the one protection tag that all its VIs and regions have.

use std::net::SocketAddr;
use std::sync::Arc;

use vipl::provider::{self, Handle, MemAttributes, Memory, ViQueues};
use vipl::runtime::open_nic_in_job;
use vipl::{Access, ViAttributes};

use crate::error::Result;

/// The name of the only domain. `VIPL_DEVICE` says which device is behind it.
pub const NAME: &str = "nic0";

pub struct Nic {
    pub handle: Handle,
    ptag: Handle,
}

impl Nic {
    pub fn open() -> Result<Arc<Self>> {
        vipl::stderr_log::install()?;
        // A launcher's jobs must be able to meet, as after `MPI_Comm_spawn`. They cannot do so by
        // accident, since each listener has a port of its own.
        let job = std::env::var("VIPL_JOB").ok().filter(|job| !job.trim().is_empty());
        let handle = open_nic_in_job(NAME, job.as_deref().unwrap_or("libfabric"))?;
        let mut nic = Self { handle, ptag: Handle::NULL };
        nic.ptag = provider::create_ptag(nic.handle)?;
        Ok(Arc::new(nic))
    }

    /// Its IP address, and the port at which vipl listens on every host of the job.
    pub fn host(&self) -> Result<SocketAddr> {
        Ok(provider::query_nic(self.handle)?.host)
    }

    /// Each region's own rights say what the peer may do.
    pub fn create_vi(&self, queues: ViQueues) -> Result<Handle> {
        let mut attributes = ViAttributes::default();
        attributes.access = Access::READ_WRITE;
        Ok(provider::create_vi(self.handle, attributes, self.ptag, queues)?)
    }

    /// # Safety
    /// The range may be read or written whenever a transfer names it.
    pub unsafe fn register(&self, address: usize, len: usize, access: Access) -> Result<Memory> {
        let attributes = MemAttributes { ptag: self.ptag, access };
        // SAFETY: as the caller promises.
        Ok(unsafe { provider::register(self.handle, address, len, attributes) }?)
    }
}

impl Drop for Nic {
    fn drop(&mut self) {
        let _ = provider::close_nic(self.handle);
    }
}
