//! Protection tags and memory.

use vipl::provider::{self, Handle, MemAttributes, Memory};

use crate::boundary::*;
use crate::call::export;
use crate::*;

/// Null attributes mean a null tag and no RDMA.
fn attributes_or_default(attributes: Pointer<VIP_MEM_ATTRIBUTES>) -> MemAttributes {
    attributes.optional().map(|attributes| attributes.get().decode()).unwrap_or_default()
}

export! {
    /// Makes a protection tag.
    fn VipCreatePtag(nic: VIP_NIC_HANDLE => Handle, ptag: *mut VIP_PROTECTION_HANDLE => Pointer<_>) {
        let ptag = ptag.needed()?;
        provider::create_ptag(nic).map(|handle| ptag.set(pointer_of(handle)))
    }

    /// Destroys a protection tag that nothing uses.
    fn VipDestroyPtag(nic: VIP_NIC_HANDLE => Handle, ptag: VIP_PROTECTION_HANDLE => Handle) {
        provider::destroy_ptag(nic, ptag)
    }

    /// Registers a range of memory, without touching it.
    fn VipRegisterMem(
        nic: VIP_NIC_HANDLE => Handle,
        address: VIP_PVOID => usize,
        len: VIP_ULONG => usize,
        attributes: *mut VIP_MEM_ATTRIBUTES => Pointer<_>,
        handle: *mut VIP_MEM_HANDLE => Pointer<_>,
    ) {
        let handle = handle.needed()?;
        // SAFETY: as the crate's contract says of registered memory.
        unsafe { provider::register(nic, address, len, attributes_or_default(attributes)) }.map(|memory| handle.set(memory.handle))
    }

    /// Ends a registration. Nobody touches the range once this returns.
    fn VipDeregisterMem(nic: VIP_NIC_HANDLE => Handle, address: VIP_PVOID => usize, handle: VIP_MEM_HANDLE => u32) {
        provider::deregister(Memory { nic, address, handle })
    }

    /// Reports a region's attributes.
    fn VipQueryMem(nic: VIP_NIC_HANDLE => Handle, address: VIP_PVOID => usize, handle: VIP_MEM_HANDLE => u32, attributes: *mut VIP_MEM_ATTRIBUTES => Pointer<_>) {
        let attributes = attributes.needed()?;
        provider::query_memory(Memory { nic, address, handle }).map(|found| attributes.set(VIP_MEM_ATTRIBUTES::encode(found)))
    }

    /// Changes a region's tag and RDMA enable bits.
    fn VipSetMemAttributes(nic: VIP_NIC_HANDLE => Handle, address: VIP_PVOID => usize, handle: VIP_MEM_HANDLE => u32, attributes: *mut VIP_MEM_ATTRIBUTES => Pointer<VIP_MEM_ATTRIBUTES>) {
        let attributes = attributes.needed()?.get().decode();
        // SAFETY: as the crate's contract says of registered memory.
        unsafe { provider::set_memory_attributes(Memory { nic, address, handle }, attributes) }
    }

    /// Allocates registered memory that a peer on the same host maps.
    fn VipxAllocMem(
        nic: VIP_NIC_HANDLE => Handle,
        len: VIP_ULONG => usize,
        attributes: *mut VIP_MEM_ATTRIBUTES => Pointer<_>,
        address: *mut VIP_PVOID => Pointer<_>,
        handle: *mut VIP_MEM_HANDLE => Pointer<_>,
    ) {
        let (address, handle) = (address.needed()?, handle.needed()?);
        let memory = provider::allocate(nic, len, attributes_or_default(attributes))?;
        address.set(std::ptr::with_exposed_provenance_mut(memory.address));
        handle.set(memory.handle);
        Ok(())
    }

    /// Frees memory from `VipxAllocMem`, and ends all access to it.
    fn VipxFreeMem(nic: VIP_NIC_HANDLE => Handle, address: VIP_PVOID => usize, handle: VIP_MEM_HANDLE => u32) {
        // SAFETY: the program is giving the memory up.
        unsafe { provider::free(Memory { nic, address, handle }) }
    }
}
