//! The crossing between C and Rust: every cast, and every use of a C pointer.
//!
//! An export declares its pointers with the types of this module. That is where its caller's promise
//! is taken at its word, so the bodies themselves are safe code.

use std::ffi::{CStr, c_char, c_void};
use std::net::SocketAddr;
use std::ptr::{self, NonNull};
use std::time::Duration;

use vipl::provider::{self, DescriptorAddress, Discriminator, Handle, MemAttributes, error};
use vipl::{Access, Address, Error, ErrorKind, Result, ViAttributes};

use crate::constants::*;
use crate::types::*;

/// Makes a Rust value of a C argument.
pub(crate) trait FromC<C>: Sized {
    /// # Safety
    /// A pointer is null, or valid for the whole call.
    unsafe fn from_c(argument: C) -> Self;
}

#[cold]
pub(crate) fn null_pointer() -> Error {
    error(ErrorKind::InvalidParameter, "a pointer that is needed is null")
}

/// Implements `FromC` by an expression that needs no promise.
macro_rules! plain {
    ($($c:ty => $rust:ty: $convert:expr;)*) => {$(
        impl FromC<$c> for $rust {
            #[inline]
            unsafe fn from_c(argument: $c) -> Self {
                $convert(argument)
            }
        }
    )*};
}

/// A timeout. `None` never expires.
pub(crate) type Timeout = Option<Duration>;

/// The program's own pointer, on its way to one of its handlers.
#[derive(Clone, Copy)]
pub(crate) struct UserContext(usize);

impl UserContext {
    pub(crate) fn pointer(self) -> VIP_PVOID {
        ptr::with_exposed_provenance_mut(self.0)
    }
}

plain! {
    u32 => u32: std::convert::identity;
    VIP_ULONG => usize: |number| number as usize;
    // All ones in 32 bits may have been sign-extended on its way.
    VIP_ULONG => Timeout: |ms| if ms < VIP_INFINITE { Some(Duration::from_millis(ms)) } else { None };
    VIP_PVOID => Handle: handle_of;
    VIP_PVOID => usize: |pointer: VIP_PVOID| pointer.expose_provenance();
    VIP_PVOID => UserContext: |pointer: VIP_PVOID| UserContext(pointer.expose_provenance());
    *mut VIP_DESCRIPTOR => Option<DescriptorAddress>: descriptor_of;
    *mut VIPX_ATOMIC_DESCRIPTOR => Option<DescriptorAddress>: descriptor_of;
    VIP_ERROR_HANDLER => VIP_ERROR_HANDLER: std::convert::identity;
    VIP_VI_CALLBACK => VIP_VI_CALLBACK: std::convert::identity;
    VIP_CQ_CALLBACK => VIP_CQ_CALLBACK: std::convert::identity;
    VIPX_SRQ_CALLBACK => VIPX_SRQ_CALLBACK: std::convert::identity;
}

#[inline]
pub(crate) fn handle_of(pointer: *mut c_void) -> Handle {
    // SAFETY: as the crate's contract says of handles.
    unsafe { Handle::from_raw(pointer.addr() as u64) }
}

#[inline]
pub(crate) fn pointer_of(handle: Handle) -> *mut c_void {
    ptr::without_provenance_mut(handle.into_raw() as usize)
}

#[inline]
fn descriptor_of<T>(pointer: *mut T) -> Option<DescriptorAddress> {
    if pointer.is_null() { None } else { Some(DescriptorAddress(pointer.expose_provenance())) }
}

#[inline]
pub(crate) fn descriptor_pointer(descriptor: Option<DescriptorAddress>) -> *mut VIP_DESCRIPTOR {
    descriptor.map_or(ptr::null_mut(), |descriptor| ptr::with_exposed_provenance_mut(descriptor.0))
}

/// A pointer to something that the call reads or writes. It need not be aligned.
pub(crate) struct Pointer<T>(*mut T);

impl<T> FromC<*mut T> for Pointer<T> {
    #[inline]
    unsafe fn from_c(pointer: *mut T) -> Self {
        Self(pointer)
    }
}

impl FromC<VIP_PVOID> for Pointer<VIP_AUTODISCOVERY_LIST> {
    unsafe fn from_c(pointer: VIP_PVOID) -> Self {
        Self(pointer.cast())
    }
}

impl<T> Pointer<T> {
    /// Calls check their outputs before they do anything.
    #[inline]
    pub(crate) fn needed(self) -> Result<Place<T>> {
        self.optional().ok_or_else(null_pointer)
    }

    #[inline]
    pub(crate) fn optional(self) -> Option<Place<T>> {
        NonNull::new(self.0).map(Place)
    }
}

impl<T> Clone for Pointer<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Pointer<T> {}

/// A pointer that is not null, and so is valid.
pub(crate) struct Place<T>(NonNull<T>);

impl<T> Place<T> {
    #[inline]
    pub(crate) fn set(&self, value: T) {
        // SAFETY: the export's caller vouches for the pointer.
        unsafe { self.0.write_unaligned(value) }
    }

    pub(crate) fn get(&self) -> T {
        // SAFETY: likewise, and only plain C data is read.
        unsafe { self.0.read_unaligned() }
    }

    /// Copies bytes to that far past the pointer, where the manual says that there is room.
    pub(crate) fn put_bytes(&self, offset: usize, bytes: &[u8]) {
        // SAFETY: the export's caller vouches for the room.
        unsafe {
            self.0.cast::<u8>().add(offset).copy_from(NonNull::from(bytes).cast(), bytes.len())
        }
    }

    fn bytes(&self, offset: usize, len: usize) -> &[u8] {
        // SAFETY: the export's caller vouches for the lengths in an address.
        unsafe { std::slice::from_raw_parts(self.0.as_ptr().cast::<u8>().add(offset), len) }
    }
}

impl Place<VIP_AUTODISCOVERY_LIST> {
    /// An entry of the array, which has `NumAdAddrs` of them.
    pub(crate) fn entry(&self, index: usize) -> Result<Place<VIP_NET_ADDRESS>> {
        let list = self.get();
        assert!(index < list.NumAdAddrs as usize);
        Pointer(list.ADAddrArray).needed()?;
        Pointer(Pointer(list.ADAddrArray.wrapping_add(index)).needed()?.get()).needed()
    }
}

/// Exactly the bytes that an address has are touched: programs give it no more room than that.
impl Place<VIP_NET_ADDRESS> {
    fn length(&self, offset: usize) -> usize {
        u16::from_ne_bytes(self.bytes(offset, 2).try_into().expect("there are two")).into()
    }

    pub(crate) fn host(&self) -> Result<SocketAddr> {
        let len = self.length(0);
        provider::check_host_len(len)?;
        provider::host_from_bytes(self.bytes(4, len))
    }

    /// The host's own bytes are not looked at: programs leave them unset in a local address.
    pub(crate) fn discriminator(&self) -> Result<Discriminator> {
        let (host_len, len) = (self.length(0), self.length(2));
        if host_len > 64 {
            provider::check_host_len(host_len)?;
        }
        Discriminator::check_len(len)?;
        Discriminator::new(self.bytes(4 + host_len, len))
    }

    pub(crate) fn address(&self) -> Result<Address> {
        Address::new(self.host()?, self.discriminator()?.as_bytes())
    }

    /// Writes a host in the form of the NIC's own address, and says how long that is.
    pub(crate) fn set_host(&self, host: SocketAddr, nic: SocketAddr) -> usize {
        let bytes = provider::host_to_bytes(host, nic);
        self.put_bytes(0, &(bytes.len() as u16).to_ne_bytes());
        self.put_bytes(4, &bytes);
        bytes.len()
    }

    pub(crate) fn set_address(&self, host: SocketAddr, discriminator: &[u8], nic: SocketAddr) {
        self.put_bytes(4 + self.set_host(host, nic), discriminator);
        self.put_bytes(2, &(discriminator.len() as u16).to_ne_bytes());
    }
}

/// A C string, copied.
pub(crate) type Text = Option<Vec<u8>>;

impl FromC<*const c_char> for Text {
    unsafe fn from_c(text: *const c_char) -> Self {
        if text.is_null() {
            return None;
        }
        // SAFETY: as the caller promises.
        Some(unsafe { CStr::from_ptr(text) }.to_bytes().to_vec())
    }
}

impl<T> FromC<*mut T> for Text {
    unsafe fn from_c(text: *mut T) -> Self {
        // SAFETY: as the caller promises.
        unsafe { Self::from_c(text.cast::<c_char>().cast_const()) }
    }
}

fn access_of(write: VIP_BOOLEAN, read: VIP_BOOLEAN) -> Access {
    let pick = |flag, access| if flag != VIP_FALSE { access } else { Access::NONE };
    pick(write, Access::WRITE) | pick(read, Access::READ)
}

impl VIP_VI_ATTRIBUTES {
    pub(crate) fn decode(self) -> Result<(ViAttributes, Handle)> {
        let access = access_of(self.EnableRdmaWrite, self.EnableRdmaRead);
        let (level, size) = (self.ReliabilityLevel, self.MaxTransferSize as usize);
        let attributes = ViAttributes::from_vipl(level, size, self.QoS.addr(), access)?;
        Ok((attributes, handle_of(self.Ptag)))
    }

    pub(crate) fn encode(attributes: ViAttributes, ptag: Handle) -> Self {
        Self {
            ReliabilityLevel: attributes.reliability as u16
                | if attributes.flow_control { VIP_SERVICE_DFC } else { 0 },
            MaxTransferSize: attributes.max_transfer_size as VIP_ULONG,
            QoS: ptr::null_mut(),
            Ptag: pointer_of(ptag),
            EnableRdmaWrite: attributes.access.allows(Access::WRITE).into(),
            EnableRdmaRead: attributes.access.allows(Access::READ).into(),
        }
    }

    /// A peer's tag means nothing here, and its flow control is its own affair: programs compare
    /// this level with their own.
    pub(crate) fn of_peer(mut attributes: ViAttributes) -> Self {
        attributes.flow_control = false;
        Self::encode(attributes, Handle::NULL)
    }
}

impl VIP_MEM_ATTRIBUTES {
    pub(crate) fn decode(self) -> MemAttributes {
        MemAttributes {
            ptag: handle_of(self.Ptag),
            access: access_of(self.EnableRdmaWrite, self.EnableRdmaRead),
        }
    }

    pub(crate) fn encode(MemAttributes { ptag, access }: MemAttributes) -> Self {
        Self {
            Ptag: pointer_of(ptag),
            EnableRdmaWrite: access.allows(Access::WRITE).into(),
            EnableRdmaRead: access.allows(Access::READ).into(),
        }
    }
}
