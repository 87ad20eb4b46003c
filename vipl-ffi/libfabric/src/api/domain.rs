//! Opening and closing a domain.

use std::ffi::c_int;
use std::sync::Arc;

use vipl::runtime::libfabric::*;

use super::fabric::Fabric;
use super::object::{self, Class, unsupported};
use super::{cq, endpoint, memory};
use crate::domain::Domain;
use crate::error::refusal;
use crate::executor::Executor;

/// The program's hold on a domain. The fabric's thread may use the domain for a little longer.
pub struct OpenDomain {
    pub domain: Arc<Domain>,
    pub executor: Arc<Executor>,
    /// Each memory region shares it.
    pub regions: Arc<()>,
}

impl Class for OpenDomain {
    type Head = fid_domain;
    const CLASS: usize = FI_CLASS_DOMAIN;

    fn ops() -> &'static fi_ops {
        static OPS: fi_ops = object::ops(close);
        &OPS
    }
}

static DOMAIN_OPS: fi_ops_domain = fi_ops_domain {
    size: size_of::<fi_ops_domain>(),
    av_open,
    cq_open: cq::open,
    endpoint: endpoint::open,
    scalable_ep: unsupported,
    cntr_open: unsupported,
    poll_open: unsupported,
    stx_ctx: unsupported,
    srx_ctx: unsupported,
    query_atomic: unsupported,
    query_collective: unsupported,
    endpoint2: unsupported,
};

extern "C" fn av_open(
    _: *mut fid_domain,
    _: *mut fi_av_attr,
    _: *mut *mut fid_av,
    _: Opaque,
) -> c_int {
    unsupported() as c_int
}

entry_points! {
    pub fn open(fabric: *mut fid_fabric, _info: *mut fi_info, result: *mut *mut fid_domain, context: Opaque) -> c_int {
        let executor = object::body::<Fabric>(fabric).executor.clone();
        let domain = OpenDomain { domain: Domain::open()?, executor, regions: Arc::default() };
        let head = fid_domain { ops: &DOMAIN_OPS, mr: &memory::MR_OPS, ..Default::default() };
        *result = object::open(head, context, |_| domain);
        Ok(())
    }

    fn close(fid: *mut fid) -> c_int {
        let OpenDomain { domain, regions, .. } = object::body(fid);
        let tables = domain.tables.lock();
        if !tables.endpoints.is_empty() || !tables.shared.cqs.is_empty() || Arc::strong_count(regions) > 1 {
            return Err(refusal(libc::EBUSY, "the domain still has an endpoint, a queue or a region"));
        }
        drop(tables);
        drop(object::take::<OpenDomain>(fid));
        Ok(())
    }
}
