//! Places in a peer's memory.

use crate::provider::MemHandle;

/// A place in a peer's memory. The peer checks each use, and ends a reliable connection if one is
/// wrong. A [`RemoteRegion`](crate::RemoteRegion) also has the length and rights, so that this side can check first.
#[doc(alias = "VIP_ADDRESS_SEGMENT")]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RemoteAddress {
    pub(crate) address: u64,
    pub(crate) region: MemHandle,
}

impl RemoteAddress {
    /// From the address and memory handle that a C program has registered.
    pub fn new(address: u64, handle: u32) -> Self {
        Self { address, region: handle }
    }

    /// The place that many bytes further on.
    #[must_use]
    #[inline]
    pub fn offset(self, bytes: usize) -> Self {
        Self { address: self.address.wrapping_add(bytes as u64), ..self }
    }

    /// The address and then the handle, both little-endian.
    pub fn to_bytes(self) -> [u8; 12] {
        zerocopy::transmute!(
            [self.address as u32, (self.address >> 32) as u32, self.region].map(u32::to_le_bytes)
        )
    }

    /// The reverse of [`to_bytes`](Self::to_bytes).
    pub fn from_bytes(bytes: [u8; 12]) -> Self {
        let [address @ .., a, b, c, d] = bytes;
        Self::new(u64::from_le_bytes(address), u32::from_le_bytes([a, b, c, d]))
    }
}
