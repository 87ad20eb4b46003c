//! Protection domains and memory regions.

use std::ffi::c_int;
use std::io;
use std::sync::Arc;

use rdma_sys::*;

use super::context::Context;
use super::library::{Owned, api};
use crate::os::span::Span;

bitflags::bitflags! {
    /// What may be done to registered memory, besides reading it locally.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub(crate) struct Rights: u32 {
        const LOCAL_WRITE = ibv_access_flags::IBV_ACCESS_LOCAL_WRITE.0;
        const REMOTE_WRITE = ibv_access_flags::IBV_ACCESS_REMOTE_WRITE.0;
        const REMOTE_READ = ibv_access_flags::IBV_ACCESS_REMOTE_READ.0;
    }
}

/// Registered bytes. Even inline data needs a key: hfi1 grants none, and mana ignores the flag.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub(crate) struct Segment(ibv_sge);

impl Segment {
    pub(crate) const NONE: Self = Self(ibv_sge { addr: 0, length: 0, lkey: 0 });

    /// The address is the one by which the device knows the memory.
    #[inline]
    pub(crate) fn new(address: usize, len: usize, local_key: u32) -> Self {
        Self(ibv_sge { addr: address as u64, length: len as u32, lkey: local_key })
    }

    /// Only for memory that has been registered without a base.
    #[inline]
    pub(crate) fn span(self) -> Span {
        Span::new(self.0.addr as usize, self.0.length as usize)
    }

    #[inline]
    pub(crate) fn take(self, len: usize) -> Self {
        Self(ibv_sge { length: (self.0.length as usize).min(len) as u32, ..self.0 })
    }

    #[inline]
    pub(crate) fn skip(self, count: usize) -> Self {
        Self::new(self.0.addr as usize + count, self.0.length as usize - count, self.0.lkey)
    }
}

pub(crate) struct Pd {
    pub(super) pd: Owned<ibv_pd>,
    pub(crate) context: Arc<Context>,
}

impl Pd {
    pub(crate) fn new(context: &Arc<Context>) -> io::Result<Arc<Self>> {
        // SAFETY: the context is live, and the result keeps it.
        let create = || unsafe { (api().ibv_alloc_pd)(context.context.raw()) };
        let pd = context.context.commands.create(create, api().ibv_dealloc_pd)?;
        Ok(Arc::new(Self { pd, context: context.clone() }))
    }
}

/// Once it is dropped, the device no longer touches the memory.
pub(crate) struct Mr {
    pub(crate) local_key: u32,
    pub(crate) remote_key: u32,
    _mr: Owned<ibv_mr>,
    _pd: Arc<Pd>,
}

impl Mr {
    /// With a `base`, the device knows the first byte by that address in place of its own.
    ///
    /// # Safety
    /// Until the result is dropped, the memory may be touched as `rights` allows.
    pub(crate) unsafe fn new(
        pd: &Arc<Pd>,
        span: Span,
        base: Option<usize>,
        rights: Rights,
    ) -> io::Result<Self> {
        let (start, rights) = (span.pointer().cast(), rights.bits() as c_int);
        if base.is_some() && api().ibv_reg_mr_iova.is_none() {
            return Err(io::Error::other("libibverbs lacks ibv_reg_mr_iova; install a newer one"));
        }
        // SAFETY: as the caller promises.
        unsafe {
            let create = || match base.zip(api().ibv_reg_mr_iova) {
                Some((base, register)) => {
                    register(pd.pd.raw(), start, span.len, base as u64, rights)
                }
                None => (api().ibv_reg_mr)(pd.pd.raw(), start, span.len, rights),
            };
            let mr = pd.pd.commands.create(create, api().ibv_dereg_mr)?;
            let ibv_mr { lkey, rkey, .. } = *mr.raw();
            Ok(Self { local_key: lkey, remote_key: rkey, _mr: mr, _pd: pd.clone() })
        }
    }
}
