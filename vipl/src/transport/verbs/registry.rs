//! The regions that one connection has registered with its device.
//!
//! A registration pins pages, and not addresses. Programs unmap and replace memory under a live
//! region, so a registration is kept only where the pages are known to stay, or the device follows
//! the page tables. Other memory is pinned for one transfer.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::explain;
use super::sys::{Domain, Registration, Rights};
use crate::os::span::Span;
use crate::via::attributes::Access;
use crate::via::error::warn_once;
use crate::via::region::{self, Backing, MemHandle};

/// Each use has a registration and a key of its own, with no more rights than it needs.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Use {
    Source,
    Sink,
    /// The peer's RDMA, or one large send of its.
    Target(Access),
}

impl Use {
    fn rights(self) -> Rights {
        let peer = match self {
            Self::Target(access) => access,
            Self::Source | Self::Sink => Access::NONE,
        };
        Rights {
            local_write: self == Self::Sink,
            remote_write: peer.allows(Access::WRITE),
            remote_read: peer.allows(Access::READ),
            on_demand: false,
        }
    }
}

pub(super) struct Registry {
    /// `None` records that a region cannot be kept, so that it is not tried again.
    kept: FxHashMap<MemHandle, Vec<(Use, Option<Registration>)>>,
    domain: Arc<Domain>,
    zero_copy: bool,
    /// Until the device has refused it once.
    may_page_on_demand: bool,
}

impl Registry {
    pub(super) fn new(domain: Arc<Domain>, zero_copy: bool) -> Self {
        Self { kept: FxHashMap::default(), domain, zero_copy, may_page_on_demand: true }
    }

    /// The lasting registration of a whole region, which the VI has pinned.
    pub(super) fn lasting(&mut self, handle: MemHandle, usage: Use) -> Option<&Registration> {
        let known = self
            .kept
            .get(&handle)
            .and_then(|uses| uses.iter().position(|(known, _)| *known == usage));
        let index = known.unwrap_or_else(|| {
            let registration = self.register_region(handle, usage);
            let uses = self.kept.entry(handle).or_default();
            uses.push((usage, registration));
            uses.len() - 1
        });
        self.kept[&handle][index].1.as_ref()
    }

    fn register_region(&mut self, handle: MemHandle, usage: Use) -> Option<Registration> {
        let (span, stays) = region::with(handle, |region| {
            (region.span, !matches!(region.backing, Backing::Unknown))
        })?;
        if stays || self.zero_copy {
            return self.pin(span, usage);
        }
        let rights = Rights { on_demand: true, ..usage.rights() };
        // SAFETY: the registration is dropped before the VI's pin on the region.
        let register = || unsafe { self.domain.register(span, rights) }.ok();
        let paged = self.may_page_on_demand.then(register).flatten();
        self.may_page_on_demand = paged.is_some();
        paged
    }

    /// Pins part of a region that the VI has pinned. If that fails, the data is staged.
    pub(super) fn pin(&self, span: Span, usage: Use) -> Option<Registration> {
        // SAFETY: callers drop the registration before the VI's pin on the region.
        let registration = unsafe { self.domain.register(span, usage.rights()) };
        registration
            .inspect_err(|error| {
                warn_once!("{}", explain("data is copied, as the RDMA device cannot pin it", error))
            })
            .ok()
    }

    pub(super) fn has(&self, handle: MemHandle) -> bool {
        self.kept.contains_key(&handle)
    }

    pub(super) fn forget(&mut self, handle: Option<MemHandle>) {
        match handle {
            Some(handle) => drop(self.kept.remove(&handle)),
            None => self.kept.clear(),
        }
    }
}
