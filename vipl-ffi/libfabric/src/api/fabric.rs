//! The fabric, from which all other objects are opened.

use std::ffi::c_int;
use std::sync::Arc;

use vipl::runtime::libfabric::*;

use super::cq::CompletionQueue;
use super::eq::EventQueue;
use super::object::{self, Class, unsupported};
use super::{domain, eq, passive};
use crate::error::refusal;
use crate::executor::Executor;

pub struct Fabric {
    /// Each domain and passive endpoint shares it.
    pub executor: Arc<Executor>,
}

impl Class for Fabric {
    type Head = fid_fabric;
    const CLASS: usize = FI_CLASS_FABRIC;

    fn ops() -> &'static fi_ops {
        static OPS: fi_ops = object::ops(close);
        &OPS
    }
}

static FABRIC_OPS: fi_ops_fabric = fi_ops_fabric {
    size: size_of::<fi_ops_fabric>(),
    domain: domain::open,
    passive_ep: passive::open,
    eq_open: eq::open,
    wait_open: unsupported,
    trywait,
    domain2: unsupported,
};

entry_points! {
    pub fn open(_attr: *mut fi_fabric_attr, result: *mut *mut fid_fabric, context: Opaque) -> c_int {
        let fabric = Fabric { executor: Arc::new(Executor::start()?) };
        let head = fid_fabric { ops: &FABRIC_OPS, ..Default::default() };
        *result = object::open(head, context, |_| fabric);
        Ok(())
    }

    fn close(fid: *mut fid) -> c_int {
        if Arc::strong_count(&object::body::<Fabric>(fid).executor) > 1 {
            return Err(refusal(libc::EBUSY, "the fabric still has a domain or an endpoint"));
        }
        drop(object::take::<Fabric>(fid));
        Ok(())
    }

    fn trywait(_fabric: *mut fid_fabric, fids: *mut *mut fid, count: c_int) -> c_int {
        for &fid in object::slice(fids, count.max(0) as usize) {
            if let Some(queue) = object::find::<CompletionQueue>(fid) {
                queue.arm()?;
            } else if let Some(queue) = object::find::<EventQueue>(fid) {
                queue.arm()?;
            } else {
                return Err(refusal(libc::EINVAL, "only a queue of this provider can be waited for"));
            }
        }
        Ok(())
    }
}
