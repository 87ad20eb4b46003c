//! Ranges of registered memory, ours or the peer's.

use std::sync::atomic::{AtomicU8, AtomicU64, Ordering::Acquire};

use super::*;

#[derive(Clone, Copy, Debug)]
pub struct Segment {
    pub address: usize,
    pub len: usize,
    pub handle: VIP_MEM_HANDLE,
}

impl Segment {
    /// Fresh, zeroed pages that are not registered.
    pub fn unregistered(len: usize) -> Self {
        Self::map(0, len, 0)
    }

    /// Puts fresh pages in place of the ones that are there.
    pub fn remap(self) {
        assert_eq!(call!(libc::munmap(self.pointer(), self.len)), 0);
        assert_eq!(
            Self::map(self.address, self.len, libc::MAP_FIXED_NOREPLACE).address,
            self.address
        );
    }

    fn map(at: usize, len: usize, flags: i32) -> Self {
        let flags = flags | libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
        let address =
            call!(libc::mmap(at as _, len, libc::PROT_READ | libc::PROT_WRITE, flags, -1, 0));
        assert_ne!(address, libc::MAP_FAILED);
        Self { address: address as usize, len, handle: 0 }
    }

    pub fn protect(self, protection: i32) {
        assert_eq!(call!(libc::mprotect(self.pointer(), self.len, protection)), 0);
    }

    pub fn pointer(self) -> VIP_PVOID {
        self.address as VIP_PVOID
    }

    /// It may reach past the end.
    pub fn part(self, offset: usize, len: usize) -> Self {
        Self { address: self.address + offset, len, ..self }
    }

    pub fn set(self, bytes: &[u8]) -> Self {
        assert_eq!(bytes.len(), self.len);
        call!(self.pointer().copy_from(bytes.as_ptr().cast(), self.len));
        self
    }

    pub fn fill(self, seed: usize) -> Self {
        self.set(&pattern(seed as u64, self.len))
    }

    pub fn bytes(self) -> &'static [u8] {
        call!(std::slice::from_raw_parts(self.address as *const u8, self.len))
    }

    #[track_caller]
    pub fn assert_holds(self, seed: usize) {
        self.assert_is(&pattern(seed as u64, self.len));
    }

    #[track_caller]
    pub fn assert_zero(self) {
        self.assert_is(&vec![0; self.len]);
    }

    #[track_caller]
    pub fn assert_is(self, expected: &[u8]) {
        if self.bytes() != expected {
            let at = self.bytes().iter().zip(expected).position(|(found, wanted)| found != wanted);
            panic!("{} bytes differ from those expected, first at {at:?}", self.len);
        }
    }

    /// The last 8 bytes, which must be aligned.
    pub fn last_word(self) -> u64 {
        call!(AtomicU64::from_ptr((self.address + self.len - 8) as _)).load(Acquire)
    }

    pub fn last_byte(self) -> u8 {
        call!(AtomicU8::from_ptr((self.address + self.len - 1) as _)).load(Acquire)
    }

    pub fn tell(self, peer: &Peer) -> Self {
        [self.address, self.len, self.handle as usize]
            .into_iter()
            .for_each(|word| peer.tell(word as u64));
        self
    }

    pub fn hear(peer: &Peer) -> Self {
        Self {
            address: peer.hear() as usize,
            len: peer.hear() as usize,
            handle: peer.hear() as u32,
        }
    }
}
