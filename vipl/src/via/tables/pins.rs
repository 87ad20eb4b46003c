//! The regions that one VI may touch.
//!
//! A VI copies only under its own lock, and only what it has pinned. A pin is a copy of the
//! region's bounds, entered in the region's list. So a copy costs no atomic operation, and whoever
//! deregisters a region waits for the copies by locking each VI on that list to take its pin away.

use rustc_hash::FxHashMap;

use crate::os::span::Span;
use crate::via::attributes::Access;
use crate::via::descriptor::{ALIGNMENT, CheckedDescriptor, DescriptorAddress};
use crate::via::error::is_new_warning;
use crate::via::handle::Handle;
use crate::via::path::Path;
use crate::via::region::{self, Backing, MemHandle, Region};

/// Stands for the region of a descriptor that the safe API made, and vouches for.
pub(crate) const TRUSTED: u64 = u64::MAX;

const RECENT: usize = 16;

#[derive(Clone, Copy, Debug)]
#[repr(align(32))]
pub(crate) struct Pin {
    pub(crate) span: Span,
    pub(crate) access: Access,
    /// The region is a whole memory file, which a peer on this host can map.
    pub(crate) is_file: bool,
    handle: MemHandle,
}

#[derive(Debug)]
pub(crate) struct Pins {
    vi: Handle,
    nic: Handle,
    ptag: Handle,
    /// A cache of `held`. An unused place has an empty span and no access.
    recent: [Pin; RECENT],
    /// Each pin, with its place in the region's list.
    held: FxHashMap<MemHandle, (Pin, usize)>,
}

/// A pinned region, or `None` for descriptors that the safe API vouches for.
#[derive(Clone, Copy)]
pub(crate) struct Bounds(Option<Span>);

impl Bounds {
    /// The descriptor, if it may be touched. The result is good until a pin is released.
    #[inline(always)]
    pub(crate) fn descriptor(
        self,
        address: DescriptorAddress,
        segments: u16,
    ) -> Option<CheckedDescriptor> {
        let is_inside = |region: Span| {
            region.contains(address.extent(segments)) && address.0.is_multiple_of(ALIGNMENT)
        };
        if !self.0.is_none_or(is_inside) {
            return None;
        }
        // SAFETY: the descriptor is aligned and lies in a pinned region, or the safe API keeps it
        // alive. Callers use the result under the VI's lock, which a release needs too.
        Some(unsafe { CheckedDescriptor::new(address, segments) })
    }
}

const UNUSED: Pin = Pin { span: Span::EMPTY, access: Access::NONE, is_file: false, handle: 0 };

impl Pins {
    pub(crate) fn new(vi: Handle, nic: Handle, ptag: Handle) -> Self {
        Self { vi, nic, ptag, recent: [UNUSED; RECENT], held: FxHashMap::default() }
    }

    pub(crate) fn vi(&self) -> Handle {
        self.vi
    }

    pub(crate) fn nic(&self) -> Handle {
        self.nic
    }

    pub(crate) fn ptag(&self) -> Handle {
        self.ptag
    }

    /// Every pin must have been released first.
    pub(crate) fn set_ptag(&mut self, ptag: Handle) {
        debug_assert!(self.held.is_empty());
        self.ptag = ptag;
    }

    /// The region, if it is live, of this NIC handle, and its tag lets this VI use it.
    #[inline(always)]
    pub(crate) fn get(&mut self, handle: MemHandle, path: Path) -> Option<&Pin> {
        let place = handle as usize % RECENT;
        let is_known =
            self.recent[place].handle == handle || (path == Path::General && self.recall(handle));
        if is_known { Some(&self.recent[place]) } else { None }
    }

    #[cold]
    fn recall(&mut self, handle: MemHandle) -> bool {
        let Some(pin) = self.find(handle) else { return false };
        self.recent[handle as usize % RECENT] = pin;
        true
    }

    /// Whether this VI may touch `span` through that region. An empty span needs no region.
    #[inline(always)]
    pub(crate) fn covers(&mut self, handle: MemHandle, span: Span, path: Path) -> bool {
        span.len == 0 || self.get(handle, path).is_some_and(|pin| pin.span.contains(span))
    }

    /// Where descriptors that are posted with this region may lie.
    #[inline(always)]
    pub(crate) fn descriptor_bounds(&mut self, region: u64, path: Path) -> Option<Bounds> {
        match region {
            TRUSTED => Some(Bounds(None)),
            _ => Some(Bounds(Some(self.get(region as MemHandle, path)?.span))),
        }
    }

    /// See `Bounds::descriptor`.
    #[inline(always)]
    pub(crate) fn descriptor(
        &mut self,
        address: DescriptorAddress,
        region: u64,
        segments: u16,
        path: Path,
    ) -> Option<CheckedDescriptor> {
        self.descriptor_bounds(region, path)?.descriptor(address, segments)
    }

    /// Says why a descriptor that is being posted may not be touched, and logs that. Only the first
    /// descriptor with each cause is a warning, since a program may post thousands.
    #[cold]
    pub(crate) fn report_misplaced(&self, address: DescriptorAddress, handle: MemHandle) -> String {
        const NO_REGION: &str = "its memory handle names no registered region";
        let cause_in = |region: &mut Region| {
            if region.retired {
                NO_REGION
            } else if region.nic != self.nic {
                "its region belongs to another NIC handle"
            } else if region.access_for(self.nic, self.ptag).is_none() {
                "its region has another protection tag"
            } else if region.span.contains(address.extent(0)) {
                "its segments run past the end of its region"
            } else {
                "it lies outside the region that its memory handle names"
            }
        };
        let cause = if address.0.is_multiple_of(ALIGNMENT) {
            region::with(handle, cause_in).unwrap_or(NO_REGION)
        } else {
            "it is not aligned to 64 bytes"
        };
        let text = format!("the descriptor at {:#x} cannot be posted: {cause}", address.0);
        if is_new_warning(cause) {
            tracing::warn!(target: "vipl::error", "{text}");
        } else {
            tracing::info!(target: "vipl::error", "{text}");
        }
        text
    }

    fn find(&mut self, handle: MemHandle) -> Option<Pin> {
        if let Some((pin, _)) = self.held.get(&handle) {
            return Some(*pin);
        }
        let (pin, place) = region::with(handle, |region| {
            let access = region.access_for(self.nic, self.ptag)?;
            let is_file = matches!(region.backing, Backing::File(_));
            Some((
                Pin { span: region.span, access, is_file, handle },
                region.pinned_by.insert(self.vi),
            ))
        })??;
        self.held.insert(handle, (pin, place));
        Some(pin)
    }

    pub(crate) fn len(&self) -> usize {
        self.held.len()
    }

    pub(crate) fn handles(&self) -> Vec<MemHandle> {
        self.held.keys().copied().collect()
    }

    pub(crate) fn release(&mut self, handle: MemHandle) {
        if let Some((_, place)) = self.held.remove(&handle) {
            self.recent[handle as usize % RECENT] = UNUSED;
            region::with(handle, |region| region.pinned_by.remove(place));
        }
    }

    pub(crate) fn release_all(&mut self) {
        for handle in self.handles() {
            self.release(handle);
        }
    }
}
