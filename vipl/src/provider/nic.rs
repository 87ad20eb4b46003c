//! A NIC handle, and the slab tables that own all that was made through it.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use slab::Slab;

use super::context::NicContext;
use super::cq::Cq;
use super::device::Device;
use super::listener::{Listener, Request};
use super::object::{Child, Object, Owned, Owner, object};
use super::ptag::Ptag;
use super::srq::Srq;
use super::vi::Vi;
use crate::connect::names::resolver::Names;
use crate::link::endpoint::Leniency;
use crate::os::caller::Caller;
use crate::os::fork::PerProcess;
use crate::os::heap;
use crate::os::mapping::Mapping;
use crate::os::park::Sleepers;
use crate::os::sync::{Guard, Lock};
use crate::via::error::{Error, ErrorKind, Result};
use crate::via::handle::Handle;
use crate::via::region::{self, MemHandle};
use crate::via::stats::Stats;

pub(super) struct Nic {
    pub(super) context: Arc<NicContext>,
    /// Its place in the registry.
    pub(super) key: usize,
    /// The NIC mutex.
    pub(super) tables: Lock<Tables>,
    /// Its regions share this. It changes only under the NIC mutex.
    pub(super) has_several_tags: Arc<AtomicBool>,
    pub(super) names: Lock<Option<Arc<Names>>>,
}

object!(Arc<Nic>, "NIC");

#[derive(Default)]
pub(super) struct Tables {
    pub(super) is_closed: bool,
    pub(super) vis: Slab<ViEntry>,
    pub(super) cqs: Slab<Counted<Cq>>,
    pub(super) srqs: Slab<Counted<Srq>>,
    pub(super) ptags: Slab<Counted<Ptag>>,
    pub(super) regions: Slab<RegionEntry>,
    /// The counts of its regions, and the sum over the VIs that have been destroyed.
    pub(super) stats: Stats,
    pub(super) listeners: Slab<Owned<Listener>>,
    pub(super) requests: Slab<Owned<Request>>,
    /// Disconnects that wait for references to be dropped.
    pub(super) releases: Sleepers,
}

/// The keys of the objects on which another holds a count.
#[derive(Clone, Copy, Default)]
pub(super) struct Uses {
    pub(super) cqs: [Option<usize>; 2],
    pub(super) srq: Option<usize>,
    pub(super) ptag: Option<usize>,
}

impl Uses {
    pub(super) fn ptag(ptag: Option<usize>) -> Self {
        Self { ptag, ..Self::default() }
    }
}

/// An object that cannot be destroyed while others use it.
pub(super) struct Counted<T> {
    pub(super) object: Owned<T>,
    pub(super) users: usize,
    pub(super) uses: Uses,
}

impl<T> Counted<T> {
    pub(super) fn new(object: Owned<T>, uses: Uses) -> Self {
        Self { object, users: 0, uses }
    }
}

pub(super) struct ViEntry {
    /// `None` while a destroy joins its threads, before it gives back `uses`.
    pub(super) vi: Option<Owned<Vi>>,
    pub(super) uses: Uses,
    pub(super) refs: RefCount,
}

/// A VI's reference count, by its holders.
#[derive(Default)]
pub(super) struct RefCount {
    pub(super) attempts: usize,
    pub(super) blocked: Vec<&'static Caller>,
    /// Blocked callers that a disconnect has woken, and waits for.
    pub(super) woken: Vec<&'static Caller>,
}

/// It owns a region of `via::region`'s table.
pub(super) struct RegionEntry {
    pub(super) handle: MemHandle,
    pub(super) uses: Uses,
    /// The memory, if it is ours to free.
    pub(super) allocation: Option<Mapping>,
}

impl RegionEntry {
    /// Nobody holds a pin any more.
    pub(super) fn discard(self) {
        region::remove(self.handle);
        // Unmapping alone would not free the pages while a peer still has them mapped.
        if let Some(mapping) = self.allocation {
            mapping.release(0, mapping.span().len);
        }
    }
}

impl Tables {
    pub(super) fn acquire(&mut self, uses: Uses) {
        self.for_each_count(uses, |users| *users += 1);
    }

    pub(super) fn release(&mut self, uses: Uses) {
        self.for_each_count(uses, |users| *users -= 1);
    }

    fn for_each_count(&mut self, uses: Uses, change: impl Fn(&mut usize)) {
        for key in uses.cqs.into_iter().flatten() {
            change(&mut self.cqs[key].users);
        }
        if let Some(key) = uses.srq {
            change(&mut self.srqs[key].users);
        }
        if let Some(key) = uses.ptag {
            change(&mut self.ptags[key].users);
        }
    }

    /// All of the handle's counts but those of its live VIs.
    pub(super) fn stats_without_vis(&self) -> Stats {
        let shared = self.srqs.iter().map(|(_, srq)| srq.object.lock().descriptors.len() as u64);
        Stats { receives_posted: shared.sum(), ..self.stats.clone() }
    }

    pub(super) fn vis(&self) -> impl Iterator<Item = &Owned<Vi>> {
        self.vis.iter().filter_map(|(_, entry)| entry.vi.as_ref())
    }
}

pub(super) fn check_limit(count: usize, limit: usize, what: &str) -> Result<()> {
    if count <= limit {
        return Ok(());
    }
    Err(Error::resource(format!("the NIC has reached its limit of {limit} {what}")).logged())
}

fn closed() -> Error {
    Error::new(ErrorKind::InvalidParameter, "the NIC has been closed")
}

impl Nic {
    pub(super) fn find(handle: Handle) -> Result<Arc<Self>> {
        Ok(<Arc<Self>>::lock(handle)?.clone())
    }

    /// The NIC handle that an object was made through, and the object's key there. The key holds
    /// only while the object's handle is live, which the caller checks under the NIC mutex.
    pub(super) fn of<T: Child>(handle: Handle) -> Result<(Arc<Self>, usize)> {
        let (nic, key) = T::lock(handle).map(|it| (it.owner().context.nic, it.owner().key))?;
        Ok((Self::find(nic).map_err(|_| closed())?, key))
    }

    /// Takes the NIC mutex.
    pub(super) fn tables(&self) -> Result<Guard<'_, Tables>> {
        let tables = self.tables.lock();
        if tables.is_closed { Err(closed()) } else { Ok(tables) }
    }

    /// Makes an object, and gives it to a new entry of one of this NIC's tables.
    pub(super) fn insert<T: Object, E>(
        &self,
        table: &mut Slab<E>,
        make: impl FnOnce(Handle, Owner) -> T,
        entry: impl FnOnce(Owned<T>) -> E,
    ) -> Result<Handle> {
        heap::reserve_entry(table).map_err(Error::memory)?;
        let owner = Owner { context: self.context.clone(), key: table.vacant_key() };
        let object = Owned::new(|handle| make(handle, owner))?;
        let handle = object.handle();
        table.insert(entry(object));
        Ok(handle)
    }

    /// An object's key in this NIC's tables, whose mutex is held.
    pub(super) fn key_of<T: Child>(&self, handle: Handle) -> Result<usize> {
        let object = T::lock(handle)?;
        if object.owner().context.nic != self.context.nic {
            return Err(Error::parameter(format!("the {} belongs to another NIC handle", T::KIND)));
        }
        Ok(object.owner().key)
    }

    /// Likewise for a handle that may be null.
    pub(super) fn optional_key<T: Child>(&self, handle: Handle) -> Result<Option<usize>> {
        if handle.is_null() { Ok(None) } else { self.key_of::<T>(handle).map(Some) }
    }

    /// Likewise for the tag that a new object names.
    pub(super) fn ptag_key(&self, ptag: Handle) -> Result<Option<usize>> {
        if ptag.is_null() && matches!(self.context.leniency, Leniency::Strict) {
            let why = "a null protection tag is not allowed with VIPL_STRICT";
            return Err(Error::new(ErrorKind::InvalidPtag, why).logged());
        }
        self.optional_key::<Ptag>(ptag)
            .map_err(|why| Error::new(ErrorKind::InvalidPtag, why.to_string()))
    }

    pub(super) fn vis(&self) -> Vec<Handle> {
        self.tables.lock().vis().map(Owned::handle).collect()
    }
}

/// The process's table of NIC handles, and the devices that they share.
#[derive(Default)]
pub(super) struct Registry {
    pub(super) nics: Slab<RegistryEntry>,
    /// Handles that were closed during a suspension, and whose peers are to be told at the resume.
    pub(super) closing: Vec<Arc<Nic>>,
}

/// A close takes the `Owned` first, and the entry last.
type RegistryEntry = (Option<Owned<Arc<Nic>>>, Arc<Nic>);

pub(super) static REGISTRY: PerProcess<Lock<Registry>> = PerProcess::new();

impl Registry {
    /// A device comes once for each of its handles.
    pub(super) fn devices(&self) -> impl Iterator<Item = &Arc<Device>> {
        self.nics.iter().map(|(_, (_, nic))| &nic.context.device)
    }

    pub(super) fn has(&self, device: &Arc<Device>) -> bool {
        self.devices().any(|known| Arc::ptr_eq(known, device))
    }
}

pub(super) fn all_nics() -> Vec<Arc<Nic>> {
    REGISTRY.get().lock().nics.iter().map(|(_, (_, nic))| nic.clone()).collect()
}

pub(super) fn nics_of(device: &Arc<Device>) -> impl Iterator<Item = Arc<Nic>> {
    all_nics().into_iter().filter(|nic| Arc::ptr_eq(&nic.context.device, device))
}

/// The VIs of every handle of a device.
pub(super) fn vis_of(device: &Arc<Device>) -> Vec<Handle> {
    nics_of(device).flat_map(|nic| nic.vis()).collect()
}
