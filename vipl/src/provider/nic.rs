//! A NIC handle, and the tables of all that was made through it.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::thread::JoinHandle;

use slab::Slab;

use super::alarms::ErrorQueue;
use super::mailbox::Mailbox;
use super::worker::HandlerThreads;
use crate::connect::device::DeviceConfig;
use crate::connect::names::Names;
use crate::os::fork::PerProcess;
use crate::os::mapping::Mapping;
use crate::os::park::Sleepers;
use crate::os::sync::{Guard, Lock};
use crate::via::error::{Error, ErrorKind, Result};
use crate::via::handle::Handle;
use crate::via::region::MemHandle;
use crate::via::slots::{Locked, Slots};

/// What the handles of one device share. It goes with the last close.
pub(super) struct Device {
    /// As it was opened, so that it can be looked up again at a resume.
    pub(super) name: String,
    pub(super) config: Lock<DeviceConfig>,
    pub(super) mailbox: Mailbox,
    pub(super) progress_thread: Lock<Option<JoinHandle<()>>>,
}

pub(super) struct Nic {
    pub(super) handle: Handle,
    /// Its place in the registry.
    pub(super) key: usize,
    pub(super) device: Arc<Device>,
    pub(super) strict: bool,
    pub(super) tables: Lock<Tables>,
    pub(super) alarms: Lock<ErrorQueue>,
    pub(super) threads: HandlerThreads,
    pub(super) names: Lock<Option<Arc<Names>>>,
}

#[derive(Default)]
pub(super) struct Tables {
    pub(super) is_closed: bool,
    pub(super) vis: Slab<ViEntry>,
    pub(super) cqs: Slab<Counted>,
    pub(super) srqs: Slab<Counted>,
    pub(super) ptags: Slab<Counted>,
    pub(super) regions: Slab<RegionEntry>,
    pub(super) registered_bytes: u64,
    pub(super) listeners: Slab<Handle>,
    pub(super) requests: Slab<Handle>,
    /// Disconnects that wait for counts to be dropped.
    pub(super) releases: Sleepers,
}

pub(super) struct ViEntry {
    pub(super) handle: Handle,
    /// Keys in the other tables, on each of which this VI holds a count.
    pub(super) cqs: [Option<usize>; 2],
    pub(super) srq: Option<usize>,
    pub(super) ptag: Option<usize>,
    /// The reference count, in three parts: a connection attempt, the callers that are blocked, and
    /// those that a disconnect has woken and waits for.
    pub(super) attempts: usize,
    pub(super) blocked: usize,
    pub(super) woken: usize,
}

/// An object that cannot be destroyed while others use it.
pub(super) struct Counted {
    pub(super) handle: Handle,
    pub(super) users: usize,
    /// For a shared receive queue, the tag that it holds a count on.
    pub(super) ptag: Option<usize>,
}

pub(super) struct RegionEntry {
    pub(super) handle: MemHandle,
    pub(super) ptag: Option<usize>,
    /// The memory, if it is ours to free.
    pub(super) allocation: Option<Mapping>,
}

/// Where an object is in its NIC's tables.
#[derive(Clone)]
pub(super) struct Owner {
    pub(super) nic: Arc<Nic>,
    pub(super) key: usize,
}

#[derive(Default)]
pub(super) struct Process {
    pub(super) registry: Lock<Registry>,
    /// Held throughout an open, a suspend or a resume.
    pub(super) transition: Lock<()>,
    pub(super) is_suspended: AtomicBool,
    /// Calls that are asleep.
    pub(super) blocked: AtomicUsize,
}

#[derive(Default)]
pub(super) struct Registry {
    pub(super) nics: Slab<Arc<Nic>>,
    /// Each with the number of its handles.
    pub(super) devices: Vec<(Arc<Device>, usize)>,
}

pub(super) static PROCESS: PerProcess<Process> = PerProcess::new();
pub(super) static NICS: PerProcess<Slots<Arc<Nic>>> = PerProcess::new();

impl Process {
    pub(super) fn nics(&self) -> Vec<Arc<Nic>> {
        self.registry.lock().nics.iter().map(|(_, nic)| nic.clone()).collect()
    }

    /// Takes `transition`, unless the process is suspended or about to be. A suspend holds that
    /// lock while it waits for handlers, and the caller may be one.
    pub(super) fn while_awake(&self) -> Result<Guard<'_, ()>> {
        loop {
            let guard = self.transition.try_lock();
            self.check_awake()?;
            match guard {
                Some(guard) => return Ok(guard),
                None => std::thread::sleep(std::time::Duration::from_micros(50)),
            }
        }
    }

    /// For calls that need a thread, a socket or a mapping.
    pub(super) fn check_awake(&self) -> Result<()> {
        if self.is_suspended.load(SeqCst) {
            Err(Error::state("the process is suspended; resume it first"))
        } else {
            Ok(())
        }
    }
}

#[cold]
pub(super) fn stale(kind: &str) -> Error {
    Error::parameter(format!("the handle is not that of a live {kind} in this process"))
}

pub(super) fn too_many(what: &str, limit: usize) -> Error {
    Error::resource(format!("the NIC has reached its limit of {limit} {what}")).logged()
}

/// An object that is found by handle, and belongs to a NIC.
pub(super) trait Object: Sized + Send + 'static {
    const KIND: &'static str;

    fn table() -> &'static PerProcess<Slots<Self>>;

    fn owner(&self) -> &Owner;

    #[inline(always)]
    fn slots() -> &'static Slots<Self> {
        Self::table().get()
    }

    #[inline(always)]
    fn lock(handle: Handle) -> Result<Locked<'static, Self>> {
        Self::slots().lock(handle).ok_or_else(|| stale(Self::KIND))
    }

    /// Like `lock`, for a thread that has the lock's bias. It calls nothing.
    #[inline(always)]
    fn enter(handle: Handle) -> Option<Locked<'static, Self>> {
        Self::table().started()?.enter(handle)
    }

    fn owner_of(handle: Handle) -> Result<Owner> {
        Ok(Self::lock(handle)?.owner().clone())
    }

    /// The object's key in the tables of `nic`, whose mutex is held.
    fn key_in(nic: &Nic, handle: Handle) -> Result<usize> {
        let owner = Self::owner_of(handle)?;
        match owner.nic.handle == nic.handle {
            true => Ok(owner.key),
            false => {
                Err(Error::parameter(format!("the {} belongs to another NIC handle", Self::KIND)))
            }
        }
    }

    /// Gives a new object its handle. `key` is the vacant place that the caller then fills.
    fn register(
        nic: &Arc<Nic>,
        key: usize,
        make: impl FnOnce(Handle, Owner) -> Self,
    ) -> Result<Handle> {
        let owner = Owner { nic: nic.clone(), key };
        Self::slots().insert(|handle| make(handle, owner)).ok_or_else(|| {
            Error::resource(format!("the process has no room for another {}", Self::KIND))
        })
    }
}

/// Implements `Object` for a type with an `owner` field.
macro_rules! object {
    ($type:ty, $kind:literal) => {
        impl $crate::provider::nic::Object for $type {
            const KIND: &'static str = $kind;

            #[inline]
            fn table() -> &'static $crate::os::fork::PerProcess<$crate::via::slots::Slots<Self>> {
                static SLOTS: $crate::os::fork::PerProcess<$crate::via::slots::Slots<$type>> =
                    $crate::os::fork::PerProcess::new();
                &SLOTS
            }

            fn owner(&self) -> &$crate::provider::nic::Owner {
                &self.owner
            }
        }
    };
}
pub(super) use object;

impl Nic {
    pub(super) fn find(handle: Handle) -> Result<Arc<Self>> {
        NICS.get().lock(handle).map(|nic| Arc::clone(&nic)).ok_or_else(|| stale("NIC"))
    }

    /// Takes the NIC mutex.
    pub(super) fn tables(&self) -> Result<Guard<'_, Tables>> {
        Some(self.tables.lock())
            .filter(|tables| !tables.is_closed)
            .ok_or_else(|| Error::new(ErrorKind::InvalidParameter, "the NIC has been closed"))
    }

    pub(super) fn vis(&self) -> Vec<Handle> {
        self.tables.lock().vis.iter().map(|(_, entry)| entry.handle).collect()
    }
}

/// Takes or drops a count on the entry at `key`, if there is a key.
pub(super) fn count(table: &mut Slab<Counted>, key: Option<usize>, change: isize) {
    if let Some(key) = key {
        table[key].users = table[key]
            .users
            .checked_add_signed(change)
            .expect("a count is dropped only by its holder");
    }
}

/// What `VipQueryNic` reports besides the limits.
#[derive(Clone, Debug)]
pub struct NicInfo {
    /// The RDMA device, if one was named, or else the interface.
    pub name: String,
    /// The host address.
    pub host: SocketAddr,
}

/// `VipQueryNic`.
pub fn query_nic(nic: Handle) -> Result<NicInfo> {
    Ok(Nic::find(nic)?.device.config.lock().describe())
}

impl DeviceConfig {
    pub(super) fn describe(&self) -> NicInfo {
        let name = self
            .rdma_port
            .as_ref()
            .map_or_else(|| self.interface.clone(), |(device, port)| format!("{device}:{port}"));
        NicInfo { name, host: self.host }
    }
}
