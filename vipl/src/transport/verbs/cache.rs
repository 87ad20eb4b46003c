//! The program's memory, as the device knows it: each region is registered once, at its first
//! direct transfer, for all the VIs with the same protection.
//!
//! A registration pins pages, and not addresses, and programs unmap and replace memory under a live
//! region. So one is made only where the pages are known to stay, or the kernel says when they go.
//! Only a VI with a pin on the region holds it, so it is gone by the time that the pins are.

use std::hash::Hash;
use std::io;
use std::sync::{Arc, OnceLock, Weak};

use rustc_hash::FxHashMap;

use super::buffers::Budget;
use super::sys::{Context, ForkSafety, Mr, Pd, Rights, explain};
use crate::os::memory_monitor::{MemoryMonitor, Watch};
use crate::os::span::Span;
use crate::os::sync::Lock;
use crate::transport::direct::Protection;
use crate::via::attributes::Access;
use crate::via::error::warn_once;
use crate::via::region::{self, Backing, MemHandle};

/// What it takes for the device to be given a region.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Treatment {
    Pin,
    PinAndWatch,
    Stage(&'static str),
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Policy {
    pub(super) zero_copy: bool,
    pub(super) fork: ForkSafety,
    /// Registering has never touched a range, so programs register more than they could back.
    pub(super) longest_region: usize,
}

impl Policy {
    fn treatment(self, backing: &Backing, len: usize) -> Treatment {
        let stays = self.zero_copy || !matches!(backing, Backing::Unknown);
        match (backing, self.fork) {
            // A fork leaves a shared mapping as it is.
            (Backing::File(_), _) => Treatment::Pin,
            (_, ForkSafety::Unsafe) => {
                Treatment::Stage("a fork would take its pages on this kernel")
            }
            _ if stays => Treatment::Pin,
            // Deregistering would then change whatever had come to be at that address.
            (_, ForkSafety::NotInherited) => Treatment::Stage("ibv_fork_init is in force"),
            _ if len > self.longest_region => {
                Treatment::Stage("it is over a quarter of all memory")
            }
            _ => Treatment::PinAndWatch,
        }
    }
}

pub(super) struct Registration {
    pub(super) mr: Mr,
    pub(super) rights: Rights,
    pub(super) watch: Option<Watch>,
}

impl Registration {
    pub(super) fn is_intact(&self) -> bool {
        self.watch.as_ref().is_none_or(Watch::is_intact)
    }
}

/// Values that live as long as somebody uses them.
struct WeakMap<K, V>(Lock<FxHashMap<K, Weak<V>>>);

impl<K: Hash + Eq, V> WeakMap<K, V> {
    fn new() -> Self {
        Self(Lock::new(FxHashMap::default()))
    }

    /// The lock is held while a value is made, so that no two threads make the same.
    fn get_or_make<E>(
        &self,
        key: K,
        is_good: impl FnOnce(&V) -> bool,
        make: impl FnOnce() -> Result<V, E>,
    ) -> Result<Arc<V>, E> {
        let mut map = self.0.lock();
        if let Some(value) = map.get(&key).and_then(Weak::upgrade).filter(|value| is_good(value)) {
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

/// A key works on every queue pair of its protection domain, and some devices ignore a queue pair's
/// own rights. So VIs share a domain only if both their tags and their enable bits are the same.
struct Domain {
    pd: Arc<Pd>,
    registrations: WeakMap<(MemHandle, u8), Registration>,
}

/// The protection domains of one device.
pub(super) struct Domains {
    context: Arc<Context>,
    pub(super) budget: Arc<Budget>,
    policy: Policy,
    /// Kept, so that its thread does not come and go with each region.
    monitor: OnceLock<Option<Arc<MemoryMonitor>>>,
    domains: WeakMap<Protection, Domain>,
}

/// Why a region has no registration.
enum Refusal {
    ForNow,
    ForGood,
}

impl Domains {
    pub(super) fn new(context: &Arc<Context>, budget: &Arc<Budget>, policy: Policy) -> Arc<Self> {
        let (context, budget) = (context.clone(), budget.clone());
        Arc::new(Self {
            context,
            budget,
            policy,
            monitor: OnceLock::new(),
            domains: WeakMap::new(),
        })
    }

    fn watch(&self, span: Span) -> Result<Watch, Refusal> {
        let monitor = self.monitor.get_or_init(|| {
            let report = |error: &io::Error| {
                tracing::info!("ordinary memory is staged, as userfaultfd cannot be used: {error}");
            };
            MemoryMonitor::get().inspect_err(report).ok()
        });
        monitor.as_ref().ok_or(Refusal::ForGood)?.watch(span).map_err(|error| match error.kind() {
            io::ErrorKind::WouldBlock => Refusal::ForNow,
            _ => staged(span, &format!("it cannot be watched: {error}")),
        })
    }

    fn register(
        &self,
        pd: &Arc<Pd>,
        span: Span,
        backing: &Backing,
        access: Access,
    ) -> Result<Registration, Refusal> {
        // The watch comes first, so that no change can slip in between.
        let watch = match self.policy.treatment(backing, span.len) {
            Treatment::Pin => None,
            Treatment::PinAndWatch => Some(self.watch(span)?),
            Treatment::Stage(why) => return Err(staged(span, why)),
        };
        let mut rights = Rights::LOCAL_WRITE;
        rights.set(Rights::REMOTE_WRITE, access.allows(Access::WRITE));
        rights.set(Rights::REMOTE_READ, access.allows(Access::READ));
        // SAFETY: the registration is dropped before the last pin on the region is.
        let pin = |rights| unsafe { Mr::new(pd, span, rights) }.map(|mr| (mr, rights));
        let is_fault = |error: &io::Error| error.raw_os_error() == Some(libc::EFAULT);
        let pinned = pin(rights).or_else(|error| match watch {
            // It may be constant. Watched memory could be made writable and get new pages unheard.
            None if is_fault(&error) => pin(rights & Rights::REMOTE_READ),
            _ => Err(error),
        });
        let (mr, rights) = pinned.map_err(|error| {
            if !is_fault(&error) {
                warn_once!(
                    "{}",
                    explain("data is copied, as the RDMA device cannot pin it", &error)
                );
            }
            staged(span, &format!("it cannot be pinned: {error}"))
        })?;
        Ok(Registration { mr, rights, watch })
    }
}

fn staged(span: Span, why: &str) -> Refusal {
    tracing::debug!("the region at {:#x} is staged, as {why}", span.address);
    Refusal::ForGood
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

    pub(super) fn protection(&self) -> Option<Protection> {
        self.protection
    }

    fn domain(&mut self) -> io::Result<Arc<Domain>> {
        let protection = self.protection.ok_or(io::ErrorKind::NotConnected)?;
        let Domains { domains, context, .. } = &*self.domains;
        let make = || Pd::new(context).map(|pd| Domain { pd, registrations: WeakMap::new() });
        let domain = self
            .domain
            .take()
            .map_or_else(|| domains.get_or_make(protection, |_| true, make), Ok)?;
        Ok(self.domain.insert(domain).clone())
    }

    pub(super) fn pd(&mut self) -> io::Result<Arc<Pd>> {
        Ok(self.domain()?.pd.clone())
    }

    /// The registration of the pages that a region has now, if it allows `needed`. The VI has a pin
    /// on the region.
    pub(super) fn get(&mut self, handle: MemHandle, needed: Rights) -> Option<Arc<Registration>> {
        let registration = match self.held.get(&handle) {
            Some(None) => return None,
            Some(Some(registration)) if registration.is_intact() => registration.clone(),
            Some(Some(_)) => {
                self.drop_lost();
                self.find(handle)?
            }
            None => self.find(handle)?,
        };
        registration.rights.contains(needed).then_some(registration)
    }

    #[cold]
    fn find(&mut self, handle: MemHandle) -> Option<Arc<Registration>> {
        let (domain, protection) = (self.domain().ok()?, self.protection?);
        let (span, backing, access) = region::with(handle, |region| {
            let access = region.access_for(protection.nic, protection.ptag)?;
            Some((region.span, region.backing.clone(), access.shared_with(protection.access)))
        })??;
        let register = || self.domains.register(&domain.pd, span, &backing, access);
        let key = (handle, access.bits());
        let found = match domain.registrations.get_or_make(key, Registration::is_intact, register) {
            Ok(registration) => Some(registration),
            Err(Refusal::ForNow) => return None,
            Err(Refusal::ForGood) => None,
        };
        self.held.insert(handle, found.clone());
        found
    }

    /// Unpins the pages that the program has let go of.
    pub(super) fn drop_lost(&mut self) {
        let is_lost = |held: &Arc<Registration>| held.watch.as_ref().is_some_and(Watch::is_lost);
        self.held.retain(|_, held| !held.as_ref().is_some_and(is_lost));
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
    use super::ForkSafety::{CopiedByKernel, NotInherited, Unsafe};
    use super::*;

    fn treatment(backing: Backing, zero_copy: bool, fork: ForkSafety, len: usize) -> Treatment {
        Policy { zero_copy, fork, longest_region: 1 << 30 }.treatment(&backing, len)
    }

    #[test]
    fn ordinary_memory_is_watched_unless_the_program_vouches_for_it() {
        assert_eq!(treatment(Backing::Unknown, false, CopiedByKernel, 1), Treatment::PinAndWatch);
        assert_eq!(treatment(Backing::Unknown, true, CopiedByKernel, 1 << 40), Treatment::Pin);
        assert_eq!(treatment(Backing::Stable, false, NotInherited, 1 << 40), Treatment::Pin);
    }

    #[test]
    fn what_a_fork_or_its_size_would_break_is_staged() {
        let cases = [
            treatment(Backing::Stable, true, Unsafe, 1),
            treatment(Backing::Unknown, false, NotInherited, 1),
            treatment(Backing::Unknown, false, CopiedByKernel, 1 << 40),
        ];
        assert!(cases.iter().all(|case| matches!(case, Treatment::Stage(_))), "{cases:?}");
    }
}
