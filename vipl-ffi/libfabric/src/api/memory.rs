//! Memory regions. A region's handle is both its descriptor and its key.

use std::ffi::c_int;
use std::sync::Arc;

use libc::iovec;
use vipl::Access;
use vipl::provider::{self, Memory};
use vipl::runtime::libfabric::*;

use super::domain::OpenDomain;
use super::object::{self, Class, check_flags};
use crate::error::{Result, refusal};

struct Region {
    memory: Memory,
    _counted: Arc<()>,
}

impl Class for Region {
    type Head = fid_mr;
    const CLASS: usize = FI_CLASS_MR;

    fn ops() -> &'static fi_ops {
        static OPS: fi_ops = object::ops(close);
        &OPS
    }
}

pub static MR_OPS: fi_ops_mr = fi_ops_mr { size: size_of::<fi_ops_mr>(), reg, regv, regattr };

/// VIA has no empty regions, but MPI has empty windows, and each needs a key of its own.
static STAND_IN_FOR_EMPTY: u8 = 0;

/// # Safety
/// The buffer may be read or written whenever a transfer names it.
unsafe fn register(
    domain: &OpenDomain,
    buffers: &[iovec],
    access: u64,
    flags: u64,
    context: Opaque,
) -> Result<*mut fid_mr> {
    // `ofi_rxm` passes on private flags of libfabric's, which are only advice.
    check_flags(flags, !(FI_RMA_EVENT | FI_RMA_PMEM | FI_MR_DMABUF))?;
    let [buffer] = buffers else {
        return Err(refusal(libc::EINVAL, "a memory region has exactly one buffer"));
    };
    let mut rights = Access::NONE;
    if access & FI_REMOTE_READ != 0 {
        rights |= Access::READ;
    }
    if access & FI_REMOTE_WRITE != 0 {
        rights |= Access::WRITE;
    }
    let (address, len, rights) = match buffer.iov_len {
        0 => ((&raw const STAND_IN_FOR_EMPTY).addr(), 1, Access::NONE),
        len => (buffer.iov_base.expose_provenance(), len, rights),
    };
    // SAFETY: as the caller promises. No transfer names the stand-in.
    let memory = unsafe { domain.domain.nic.register(address, len, rights) }?;
    let mem_desc = std::ptr::without_provenance_mut(memory.handle as usize);
    let head = fid_mr { mem_desc, key: memory.handle.into(), ..Default::default() };
    Ok(object::open(head, context, |_| Region { memory, _counted: domain.regions.clone() }))
}

entry_points! {
    fn reg(
        domain: *mut fid,
        buffer: Opaque,
        len: usize,
        access: u64,
        _offset: u64,
        _requested_key: u64,
        flags: u64,
        result: *mut *mut fid_mr,
        context: Opaque,
    ) -> c_int {
        let buffers = [iovec { iov_base: buffer, iov_len: len }];
        *result = register(object::body(domain), &buffers, access, flags, context)?;
        Ok(())
    }

    fn regv(
        domain: *mut fid,
        buffers: *const iovec,
        count: usize,
        access: u64,
        _offset: u64,
        _requested_key: u64,
        flags: u64,
        result: *mut *mut fid_mr,
        context: Opaque,
    ) -> c_int {
        *result = register(object::body(domain), object::slice(buffers, count), access, flags, context)?;
        Ok(())
    }

    fn regattr(domain: *mut fid, attr: *const fi_mr_attr, flags: u64, result: *mut *mut fid_mr) -> c_int {
        let buffers = object::slice((*attr).mr_iov, (*attr).iov_count);
        *result = register(object::body(domain), buffers, (*attr).access, flags, (*attr).context)?;
        Ok(())
    }

    fn close(fid: *mut fid) -> c_int {
        provider::deregister(object::body::<Region>(fid).memory)?;
        drop(object::take::<Region>(fid));
        Ok(())
    }
}
