//! Protection domains, memory regions and shared receive queues.

use std::ffi::c_int;
use std::sync::Arc;
use std::{io, ptr};

use rdma_sys::*;

use super::context::Context;
use super::library::{Owned, api, checked};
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

    #[inline]
    pub(crate) fn new(span: Span, local_key: u32) -> Self {
        Self(ibv_sge { addr: span.address as u64, length: span.len as u32, lkey: local_key })
    }

    #[inline]
    pub(crate) fn span(self) -> Span {
        Span::new(self.0.addr as usize, self.0.length as usize)
    }

    #[inline]
    pub(crate) fn take(self, len: usize) -> Self {
        Self::new(self.span().take(len), self.0.lkey)
    }

    /// It points into `self`.
    #[inline]
    pub(super) fn as_receive(&mut self, id: u64) -> ibv_recv_wr {
        ibv_recv_wr { wr_id: id, next: ptr::null_mut(), sg_list: &mut self.0, num_sge: 1 }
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
    /// # Safety
    /// Until the result is dropped, the memory may be touched as `rights` allows.
    pub(crate) unsafe fn new(pd: &Arc<Pd>, span: Span, rights: Rights) -> io::Result<Self> {
        let (start, rights) = (span.pointer().cast(), rights.bits() as c_int);
        // SAFETY: as the caller promises.
        unsafe {
            let create = || (api().ibv_reg_mr)(pd.pd.raw(), start, span.len, rights);
            let mr = pd.pd.commands.create(create, api().ibv_dereg_mr)?;
            let ibv_mr { lkey, rkey, .. } = *mr.raw();
            Ok(Self { local_key: lkey, remote_key: rkey, _mr: mr, _pd: pd.clone() })
        }
    }
}

pub(crate) struct Srq {
    pub(crate) depth: usize,
    pub(super) srq: Owned<ibv_srq>,
    _pd: Arc<Pd>,
}

impl Srq {
    pub(crate) fn new(pd: &Arc<Pd>, depth: usize) -> io::Result<Arc<Self>> {
        let attr = ibv_srq_attr { max_wr: depth as u32, max_sge: 1, srq_limit: 0 };
        let mut wanted = ibv_srq_init_attr { srq_context: ptr::null_mut(), attr };
        // SAFETY: the domain is live, and the result keeps it.
        let create = || unsafe { (api().ibv_create_srq)(pd.pd.raw(), &mut wanted) };
        let srq = pd.pd.commands.create(create, api().ibv_destroy_srq)?;
        Ok(Arc::new(Self { depth: depth.min(wanted.attr.max_wr as usize), srq, _pd: pd.clone() }))
    }

    /// # Safety
    /// The segment may be written until the receive ends.
    #[inline]
    pub(crate) unsafe fn post(&self, id: u64, mut into: Segment) -> io::Result<()> {
        let mut request = into.as_receive(id);
        // SAFETY: as the caller promises.
        checked(unsafe { ibv_post_srq_recv(self.srq.raw(), &mut request, &mut ptr::null_mut()) })
    }
}
