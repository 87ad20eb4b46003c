//! A NIC handle, with a tag, room for descriptors, and a record of its errors.

use std::cell::Cell;
use std::collections::VecDeque;
use std::sync::Mutex;

use super::*;

/// A `VIP_NET_ADDRESS` with room for any host and discriminator.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Address {
    host_len: u16,
    discriminator_len: u16,
    bytes: [u8; 96],
}

impl Address {
    pub fn new(host: &[u8], discriminator: &[u8]) -> Self {
        let mut bytes = [0; 96];
        bytes[..host.len() + discriminator.len()].copy_from_slice(&[host, discriminator].concat());
        Self { host_len: host.len() as u16, discriminator_len: discriminator.len() as u16, bytes }
    }

    pub fn raw(&mut self) -> *mut VIP_NET_ADDRESS {
        (&raw mut *self).cast()
    }

    /// For a call that only reads it.
    pub fn input(&self) -> *mut VIP_NET_ADDRESS {
        (&raw const *self).cast_mut().cast()
    }

    pub fn host(&self) -> &[u8] {
        &self.bytes[..self.host_len.into()]
    }

    pub fn discriminator(&self) -> &[u8] {
        &self.bytes[self.host_len.into()..][..self.discriminator_len.into()]
    }
}

pub fn host_of(nic: VIP_NIC_HANDLE) -> Vec<u8> {
    let VIP_NIC_ATTRIBUTES { LocalNicAddress, NicAddressLen, .. } = get!(VipQueryNic(nic));
    call!(std::slice::from_raw_parts(LocalNicAddress, NicAddressLen.into())).to_vec()
}

pub struct Nic {
    pub handle: VIP_NIC_HANDLE,
    pub ptag: VIP_PROTECTION_HANDLE,
    /// The host that the peer is on. It starts as our own.
    pub peer_host: Vec<u8>,
    errors: &'static Mutex<VecDeque<VIP_ERROR_DESCRIPTOR>>,
    descriptors: Cell<Segment>,
}

unsafe extern "C" fn record(errors: VIP_PVOID, error: *mut VIP_ERROR_DESCRIPTOR) {
    let errors = call!(&*errors.cast::<Mutex<VecDeque<VIP_ERROR_DESCRIPTOR>>>());
    errors.lock().unwrap().push_back(call!(*error));
}

impl Nic {
    pub fn open() -> Self {
        let handle = get!(VipOpenNic(c"nic0".as_ptr()));
        let errors: &mut Mutex<_> = Box::leak(Box::default());
        ok!(VipErrorCallback(handle, (&raw mut *errors).cast(), Some(record)));
        let (ptag, descriptors) = (get!(VipCreatePtag(handle)), Segment::unregistered(4 * MIB));
        let mut nic =
            Self { handle, ptag, peer_host: vec![], errors, descriptors: descriptors.into() };
        nic.descriptors.set(nic.register(descriptors, ptag, false, false));
        nic.peer_host = nic.host();
        nic
    }

    /// Opens a NIC, and learns the peer's host.
    pub fn beside(peer: &Peer) -> Self {
        let mut nic = Self::open();
        peer.tell_bytes(&nic.host());
        nic.peer_host = peer.hear_bytes();
        nic
    }

    pub fn attributes(&self) -> VIP_NIC_ATTRIBUTES {
        get!(VipQueryNic(self.handle))
    }

    pub fn host(&self) -> Vec<u8> {
        host_of(self.handle)
    }

    pub fn here(&self, discriminator: impl AsRef<[u8]>) -> Address {
        Address::new(&self.host(), discriminator.as_ref())
    }

    pub fn there(&self, discriminator: impl AsRef<[u8]>) -> Address {
        Address::new(&self.peer_host, discriminator.as_ref())
    }

    pub fn register(&self, range: Segment, ptag: VIP_PVOID, write: bool, read: bool) -> Segment {
        let mut attributes = VIP_MEM_ATTRIBUTES {
            Ptag: ptag,
            EnableRdmaWrite: write.into(),
            EnableRdmaRead: read.into(),
        };
        let handle =
            get!(VipRegisterMem(self.handle, range.pointer(), range.len as _, &mut attributes));
        Segment { handle, ..range }
    }

    pub fn deregister(&self, memory: Segment) {
        ok!(VipDeregisterMem(self.handle, memory.pointer(), memory.handle));
    }

    /// Zeroed memory that no peer may touch.
    pub fn memory(&self, len: usize) -> Segment {
        self.register(Segment::unregistered(len), self.ptag, false, false)
    }

    /// Zeroed memory that the peer may read and write.
    pub fn target(&self, len: usize) -> Segment {
        self.register(Segment::unregistered(len), self.ptag, true, true)
    }

    /// Like `target`, from `VipxAllocMem`.
    pub fn allocated(&self, len: usize) -> Segment {
        let mut attributes =
            VIP_MEM_ATTRIBUTES { Ptag: self.ptag, EnableRdmaWrite: 1, EnableRdmaRead: 1 };
        let mut address = null_mut();
        let handle = get!(VipxAllocMem(self.handle, len as _, &mut attributes, &mut address));
        Segment { address: address as usize, len, handle }
    }

    pub fn descriptor(&self, control: u16, segments: &[Segment]) -> Desc {
        let (room, len) = (self.descriptors.get(), (32 + 16 * segments.len()).next_multiple_of(64));
        self.descriptors.set(room.part(len, room.len - len));
        Desc::new(room, control, segments)
    }

    pub fn cq(&self) -> VIP_CQ_HANDLE {
        get!(VipCreateCQ(self.handle, 16))
    }

    /// Attributes with the longest transfers, and all the RDMA that the level has.
    pub fn vi_attributes(&self, level: u16) -> VIP_VI_ATTRIBUTES {
        VIP_VI_ATTRIBUTES {
            ReliabilityLevel: level,
            MaxTransferSize: self.attributes().MaxTransferSize,
            QoS: null_mut(),
            Ptag: self.ptag,
            EnableRdmaWrite: VIP_TRUE,
            EnableRdmaRead: (level & RELIABLE != 0).into(),
        }
    }

    pub fn vi(&self, level: u16) -> Vi {
        self.vi_with(self.vi_attributes(level), [null_mut(); 2])
    }

    pub fn vi_with(
        &self,
        mut attributes: VIP_VI_ATTRIBUTES,
        [send, recv]: [VIP_CQ_HANDLE; 2],
    ) -> Vi {
        Vi(get!(VipCreateVi(self.handle, &mut attributes, send, recv)))
    }

    /// Waits for a request, and gives it with its sender's address and attributes.
    pub fn wait(
        &self,
        discriminator: impl AsRef<[u8]>,
    ) -> (VIP_CONN_HANDLE, Address, VIP_VI_ATTRIBUTES) {
        let (mut here, mut from) = (self.here(discriminator), Address::new(&[], &[]));
        let mut attributes = Default::default();
        let conn =
            get!(VipConnectWait(self.handle, here.raw(), PATIENCE, from.raw(), &mut attributes));
        (conn, from, attributes)
    }

    pub fn accept(&self, vi: Vi) {
        ok!(VipConnectAccept(self.wait("server").0, vi.0));
    }

    /// Asks until there is a waiter, as VI programs do, and gives its verdict and attributes.
    pub fn ask(&self, vi: Vi, from: &[u8], to: &[u8]) -> (VIP_RETURN, VIP_VI_ATTRIBUTES) {
        let (mut here, mut there, mut attributes) =
            (self.here(from), self.there(to), Default::default());
        until("a waiter", || {
            let code =
                call!(VipConnectRequest(vi.0, here.raw(), there.raw(), PATIENCE, &mut attributes));
            (code != VIP_NO_MATCH).then_some((code, attributes))
        })
    }

    pub fn connect(&self, vi: Vi) {
        assert_eq!(self.ask(vi, b"client", b"server").0, VIP_SUCCESS, "{}", last_error());
    }

    /// Waits for the next error that reaches the handler.
    #[track_caller]
    pub fn next_error(&self) -> VIP_ERROR_DESCRIPTOR {
        until("an error", || self.errors.lock().unwrap().pop_front())
    }

    #[track_caller]
    pub fn expect_error(&self, code: VIP_ERROR_CODE, vi: Vi) -> VIP_ERROR_DESCRIPTOR {
        let error = self.next_error();
        assert_eq!((error.ErrorCode, error.NicHandle, error.ViHandle), (code, self.handle, vi.0));
        error
    }

    /// Errors arrive in order, so one that we cause ourselves shows that none came before it.
    #[track_caller]
    pub fn assert_no_error(&self) {
        let (vi, unregistered) = (self.vi(DELIVERY), Segment::unregistered(64));
        vi.post(Send, Desc::new(unregistered, 0, &[]));
        self.expect_error(VIP_ERROR_POST_DESC, vi);
        vi.destroy();
    }
}
