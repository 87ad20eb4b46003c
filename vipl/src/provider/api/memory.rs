//! Memory regions. Registering only takes note of a range, and never touches it.

use std::sync::Arc;

use crate::os::heap;
use crate::os::mapping::{Mapping, memory_file};
use crate::os::span::Span;
use crate::provider::nic::{Nic, RegionEntry, Tables, Uses, check_limit};
use crate::provider::object::Object;
use crate::provider::process::check_awake;
use crate::provider::srq::Srq;
use crate::provider::vi::Vi;
use crate::transport::{await_active_copies, await_peer};
use crate::via::attributes::MemAttributes;
use crate::via::error::{Error, Result};
use crate::via::handle::Handle;
use crate::via::limits::{MAX_REGION_BYTES, MAX_REGIONS, MAX_REGISTERED_BYTES};
use crate::via::region::{self, Backing, MemHandle, Region};

/// A region, as calls name it.
#[derive(Clone, Copy, Debug)]
pub struct Memory {
    /// The NIC handle that it was registered with.
    pub nic: Handle,
    /// Its first byte.
    pub address: usize,
    /// Its handle.
    pub handle: MemHandle,
}

/// `VipRegisterMem`.
///
/// # Safety
/// Whenever a descriptor or a peer's RDMA names bytes of the range, they may be read or written.
pub unsafe fn register(
    nic: Handle,
    address: usize,
    len: usize,
    attributes: MemAttributes,
) -> Result<Memory> {
    add(nic, Span::new(address, len), attributes, Backing::Unknown, None)
}

/// Registers memory whose pages stay until it is deregistered.
///
/// # Safety
/// As for `register`.
pub(crate) unsafe fn register_stable(
    nic: Handle,
    span: Span,
    attributes: MemAttributes,
) -> Result<Memory> {
    add(nic, span, attributes, Backing::Stable, None)
}

/// `VipxAllocMem`: zeroed, registered memory in a file of its own, which a peer on this host maps.
pub fn allocate(nic: Handle, len: usize, attributes: MemAttributes) -> Result<Memory> {
    Nic::find(nic)?;
    check_len(len)?;
    check_awake()?;
    let made =
        memory_file(c"vipl-memory", len).and_then(|file| Ok((Mapping::new(&file, len)?, file)));
    let (mapping, file) = made.map_err(|error| Error::system("allocate shared memory", &error))?;
    add(nic, mapping.span(), attributes, Backing::File(Arc::new(file)), Some(mapping))
}

fn check_len(len: usize) -> Result<()> {
    match len as u64 {
        0 => Err(Error::parameter("a region cannot be empty")),
        1..=MAX_REGION_BYTES => Ok(()),
        _ => {
            let why = format!("a region has at most {MAX_REGION_BYTES} bytes, not {len}");
            Err(Error::resource(why).logged())
        }
    }
}

fn add(
    nic: Handle,
    span: Span,
    attributes: MemAttributes,
    backing: Backing,
    allocation: Option<Mapping>,
) -> Result<Memory> {
    let nic = Nic::find(nic)?;
    if span.address == 0 || span.address.checked_add(span.len).is_none() {
        return Err(Error::parameter("the range starts at null, or wraps around"));
    }
    check_len(span.len)?;
    let mut tables = nic.tables()?;
    let uses = Uses::ptag(nic.ptag_key(attributes.ptag)?);
    check_limit(tables.regions.len() + 1, MAX_REGIONS, "memory regions")?;
    let bytes = tables.stats.registered_bytes + span.len as u64;
    check_limit(bytes as usize, MAX_REGISTERED_BYTES as usize, "registered bytes")?;
    heap::reserve_entry(&mut tables.regions).map_err(Error::memory)?;
    let key = tables.regions.vacant_key();
    let region = Region {
        nic: nic.context.nic,
        key,
        span,
        attributes,
        backing,
        nic_has_several_tags: nic.has_several_tags.clone(),
        retired: false,
        pinned_by: Default::default(),
    };
    let handle = region::insert(region)?;
    tables.regions.insert(RegionEntry { handle, uses, allocation });
    tables.stats.registered_bytes = bytes;
    tables.stats.registrations += 1;
    tables.stats.regions += 1;
    tables.acquire(uses);
    Ok(Memory { nic: nic.context.nic, address: span.address, handle })
}

impl Memory {
    /// Runs `work` under the NIC mutex and the region's lock. `address` may be any of its bytes.
    fn with<T>(self, work: impl FnOnce(&Nic, &mut Tables, &mut Region) -> Result<T>) -> Result<T> {
        let nic = Nic::find(self.nic)?;
        let mut tables = nic.tables()?;
        let found = region::with(self.handle, |region| {
            let holds_address = region.span.contains(Span::new(self.address, 1));
            if region.nic != self.nic || region.retired || !holds_address {
                return Err(no_such_region());
            }
            work(&nic, &mut tables, region)
        });
        found.ok_or_else(no_such_region)?
    }
}

fn no_such_region() -> Error {
    Error::parameter("no region of this NIC handle has that address and memory handle")
}

/// Takes every pin on a region away. When this returns, no copy that began earlier is still running.
fn unpin(handle: MemHandle) {
    let holders = region::with(handle, |region| {
        region.pinned_by.iter().map(|(_, &holder)| holder).collect::<Vec<_>>()
    });
    for holder in holders.unwrap_or_default() {
        // The VI's lock is free while its device finishes with the region.
        await_peer(|| {
            let Some(mut vi) = Vi::find(holder) else { return false };
            let is_quiet = vi.quiesce(Some(handle));
            if is_quiet {
                vi.unpin(Some(handle), |_| {});
            }
            !is_quiet
        });
        if let Ok(mut srq) = Srq::lock(holder) {
            srq.pins.release(handle);
        }
    }
    await_active_copies(|copy| copy.region == handle);
}

fn remove(memory: Memory, is_allocation: bool) -> Result<()> {
    let entry = memory.with(|_, tables, region| {
        if region.span.address != memory.address {
            return Err(no_such_region());
        }
        if tables.regions[region.key].allocation.is_some() != is_allocation {
            let why = "memory from VipxAllocMem goes to VipxFreeMem, and other memory to VipDeregisterMem";
            return Err(Error::parameter(why).logged());
        }
        region.retired = true;
        let entry = tables.regions.remove(region.key);
        tables.stats.registered_bytes -= region.span.len as u64;
        tables.stats.regions -= 1;
        tables.release(entry.uses);
        Ok(entry)
    })?;
    unpin(entry.handle);
    tracing::trace!(target: "vipl::teardown", region = entry.handle, "deregistered");
    entry.discard();
    Ok(())
}

/// `VipDeregisterMem`.
pub fn deregister(memory: Memory) -> Result<()> {
    remove(memory, false)
}

/// `VipxFreeMem`.
///
/// # Safety
/// Nothing uses the memory afterwards.
pub unsafe fn free(memory: Memory) -> Result<()> {
    remove(memory, true)
}

/// `VipQueryMem`.
pub fn query_memory(memory: Memory) -> Result<MemAttributes> {
    memory.with(|_, _, region| Ok(region.attributes))
}

/// `VipSetMemAttributes`.
///
/// # Safety
/// As for `register`, with the new rights.
pub unsafe fn set_memory_attributes(memory: Memory, attributes: MemAttributes) -> Result<()> {
    memory.with(|nic, tables, region| {
        let uses = Uses::ptag(nic.ptag_key(attributes.ptag)?);
        let old = std::mem::replace(&mut tables.regions[region.key].uses, uses);
        tables.acquire(uses);
        tables.release(old);
        region.attributes = attributes;
        Ok(())
    })?;
    unpin(memory.handle);
    Ok(())
}
