//! The program's memory, as the device knows it: each region is registered once, at its first
//! direct transfer, for all the VIs with the same protection.
//!
//! A registration pins pages, and not addresses, and programs unmap and replace memory under a live
//! region. So one is made only where the pages are known to stay. Only a VI with a pin on the
//! region holds the registration, so it is gone by the time that the pins are.

use std::hash::Hash;
use std::io;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};

use rustc_hash::FxHashMap;

use super::buffers::Budget;
use super::sys::{Context, ForkSafety, Mr, Pd, Rights, Segment, explain};
use crate::os::span::Span;
use crate::os::sync::Lock;
use crate::transport::direct::Protection;
use crate::via::attributes::Access;
use crate::via::error::warn_once;
use crate::via::region::{self, Backing, MemHandle};

/// Which of the program's memory may be pinned.
#[derive(Clone, Copy, Debug)]
pub(super) struct Policy {
    pub(super) zero_copy: bool,
    pub(super) fork: ForkSafety,
    /// Each registration gets addresses of its own: see `new_base`.
    pub(super) uses_bases: bool,
}

impl Policy {
    fn reason_to_stage(self, backing: &Backing) -> Option<&'static str> {
        match (backing, self.fork) {
            // A fork leaves a shared mapping as it is.
            (Backing::File(_), _) => None,
            (Backing::Unknown, _) if !self.zero_copy => Some("VIPL_ZERO_COPY is not set"),
            (_, ForkSafety::CopiedByKernel | ForkSafety::HiddenForProgram) => None,
            (_, ForkSafety::HiddenForUs | ForkSafety::Unsafe) => {
                Some("this kernel does not keep pinned pages through a fork")
            }
        }
    }
}

pub(super) struct Registration {
    pub(super) mr: Mr,
    pub(super) rights: Rights,
    /// What is added to an address of the program's to make it the device's.
    shift: usize,
}

impl Registration {
    #[inline]
    pub(super) fn device_address(&self, address: usize) -> u64 {
        address.wrapping_add(self.shift) as u64
    }

    #[inline]
    pub(super) fn segment(&self, span: Span) -> Segment {
        Segment::new(span.address.wrapping_add(self.shift), span.len, self.mr.local_key)
    }
}

/// An address for a registration that no earlier one has had. mlx5 gives the key of an ended
/// registration to the next, and a peer that still holds it must find its addresses out of bounds.
fn new_base(span: Span) -> usize {
    /// The device can use a huge page only if the base has the same place in it.
    const ALIGNMENT: usize = 1 << 30;
    static NEXT: AtomicUsize = AtomicUsize::new(ALIGNMENT);
    NEXT.fetch_add((span.len / ALIGNMENT + 2) * ALIGNMENT, Relaxed) + span.address % ALIGNMENT
}

/// Values that live as long as somebody uses them.
struct WeakMap<K, V>(Lock<FxHashMap<K, Weak<V>>>);

impl<K: Hash + Eq, V> WeakMap<K, V> {
    fn new() -> Self {
        Self(Lock::new(FxHashMap::default()))
    }

    /// The lock is held while a value is made, so that no two threads make the same.
    fn get_or_make(&self, key: K, make: impl FnOnce() -> io::Result<V>) -> io::Result<Arc<V>> {
        let mut map = self.0.lock();
        if let Some(value) = map.get(&key).and_then(Weak::upgrade) {
            return Ok(value);
        }
        if map.len() == map.capacity() {
            map.retain(|_, value| value.strong_count() != 0);
        }
        let value = Arc::new(make()?);
        map.insert(key, Arc::downgrade(&value));
        Ok(value)
    }
}

/// An rkey works on every QP of its protection domain, and some devices ignore a QP's own rights.
/// So VIs share a domain only if both their tags and their enable bits are the same.
struct Domain {
    pd: Arc<Pd>,
    registrations: WeakMap<(MemHandle, u8), Registration>,
}

/// The protection domains of one device.
pub(super) struct Domains {
    context: Arc<Context>,
    pub(super) budget: Arc<Budget>,
    policy: Policy,
    domains: WeakMap<Protection, Domain>,
}

impl Domains {
    pub(super) fn new(context: &Arc<Context>, budget: &Arc<Budget>, policy: Policy) -> Arc<Self> {
        let (context, budget) = (context.clone(), budget.clone());
        Arc::new(Self { context, budget, policy, domains: WeakMap::new() })
    }
}

fn register(pd: &Arc<Pd>, span: Span, access: Access, policy: Policy) -> io::Result<Registration> {
    let mut rights = Rights::LOCAL_WRITE;
    rights.set(Rights::REMOTE_WRITE, access.allows(Access::WRITE));
    rights.set(Rights::REMOTE_READ, access.allows(Access::READ));
    let base = if policy.uses_bases { Some(new_base(span)) } else { None };
    let shift = base.map_or(0, |base| base.wrapping_sub(span.address));
    let pin = |rights| {
        // SAFETY: the registration is dropped before the last pin on the region is.
        let mr = unsafe { Mr::new(pd, span, base, rights) }?;
        io::Result::Ok(Registration { mr, rights, shift })
    };
    match pin(rights) {
        // The memory may be constant.
        Err(error) if error.raw_os_error() == Some(libc::EFAULT) => {
            pin(rights & Rights::REMOTE_READ)
        }
        Err(error) => {
            warn_once!("{}", explain("data is copied, as the RDMA device cannot pin it", &error));
            Err(error)
        }
        pinned => pinned,
    }
}

/// One connection's view of the registrations. Only a miss takes a lock.
pub(super) struct Cache {
    /// `None` marks a region that is staged, so that it is not tried again.
    held: FxHashMap<MemHandle, Option<Arc<Registration>>>,
    domain: Option<Arc<Domain>>,
    /// `None` while nothing may be touched directly.
    protection: Option<Protection>,
    pub(super) domains: Arc<Domains>,
}

impl Cache {
    pub(super) fn new(domains: Arc<Domains>, protection: Option<Protection>) -> Self {
        Self { held: FxHashMap::default(), domain: None, protection, domains }
    }

    #[inline]
    pub(super) fn protection(&self) -> Option<Protection> {
        self.protection
    }

    fn domain(&mut self) -> io::Result<Arc<Domain>> {
        if let Some(domain) = &self.domain {
            return Ok(domain.clone());
        }
        let protection = self.protection.ok_or(io::ErrorKind::NotConnected)?;
        let Domains { domains, context, .. } = &*self.domains;
        let make = || Ok(Domain { pd: Pd::new(context)?, registrations: WeakMap::new() });
        Ok(self.domain.insert(domains.get_or_make(protection, make)?).clone())
    }

    pub(super) fn pd(&mut self) -> io::Result<Arc<Pd>> {
        Ok(self.domain()?.pd.clone())
    }

    /// The registration of a region, if it allows `needed`. The VI has a pin on the region.
    pub(super) fn get(&mut self, handle: MemHandle, needed: Rights) -> Option<Arc<Registration>> {
        if !self.held.contains_key(&handle) {
            let found = self.find(handle);
            self.held.insert(handle, found);
        }
        self.held[&handle].clone().filter(|registration| registration.rights.contains(needed))
    }

    #[cold]
    fn find(&mut self, handle: MemHandle) -> Option<Arc<Registration>> {
        let protection = self.protection?;
        let (span, backing, access) = region::with(handle, |region| {
            let access = region.access_for(protection.nic, protection.ptag)?;
            Some((region.span, region.backing.clone(), access.intersection(protection.access)))
        })??;
        let found = match self.domains.policy.reason_to_stage(&backing) {
            Some(why) => Err(io::Error::other(why)),
            None => self.domain().and_then(|domain| {
                let make = || register(&domain.pd, span, access, self.domains.policy);
                domain.registrations.get_or_make((handle, access.bits()), make)
            }),
        };
        let log =
            |why: &io::Error| tracing::debug!("the region at {:#x} is staged: {why}", span.address);
        found.inspect_err(log).ok()
    }

    pub(super) fn has(&self, handle: MemHandle) -> bool {
        self.held.contains_key(&handle)
    }

    pub(super) fn forget(&mut self, handle: Option<MemHandle>) {
        match handle {
            Some(handle) => drop(self.held.remove(&handle)),
            None => self.held.clear(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::ForkSafety::{CopiedByKernel, HiddenForProgram, HiddenForUs};
    use super::*;

    fn is_pinned(backing: Backing, zero_copy: bool, fork: ForkSafety) -> bool {
        Policy { zero_copy, fork, uses_bases: true }.reason_to_stage(&backing).is_none()
    }

    #[test]
    fn ordinary_memory_is_staged_unless_the_program_vouches_for_it() {
        assert!(!is_pinned(Backing::Unknown, false, CopiedByKernel));
        assert!(is_pinned(Backing::Unknown, true, CopiedByKernel));
        assert!(is_pinned(Backing::Stable, false, CopiedByKernel));
    }

    #[test]
    fn a_child_lacks_none_of_the_programs_pages_unless_the_program_has_asked_for_that() {
        assert!(!is_pinned(Backing::Stable, true, HiddenForUs));
        assert!(is_pinned(Backing::Stable, false, HiddenForProgram));
    }
}
