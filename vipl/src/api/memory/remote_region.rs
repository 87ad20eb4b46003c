//! Ranges of a peer's memory, with their length and rights.

use std::ops::RangeBounds;

use crate::api::memory::bounds;
use crate::via::error::{Error, Result};
use crate::{Access, RemoteAddress};

/// Describes a peer's [`Region`](crate::Region), or a part of one: where it is, how long it is, and
/// what it allows. A [`Batch`](crate::Batch) checks each range against that before it posts any.
///
/// A description keeps an honest program from mistakes, and grants nothing. It is the region's owner
/// that decides what a peer can reach.
///
/// ```
/// use vipl::{Access, RemoteRegion};
///
/// # let nic = vipl::Nic::builder().device("lo").transports([vipl::Transport::Shm]).open()?;
/// let region = nic.region(4096, Access::READ)?;
/// let message = region.describe().to_bytes();
///
/// // At the peer:
/// let remote = RemoteRegion::from_bytes(&message)?;
/// assert_eq!((remote.len(), remote.access()), (4096, Access::READ));
/// assert_eq!(remote.slice(1000..)?.len(), 3096);
/// assert!(remote.slice(4000..5000).is_err());
/// # Ok::<(), vipl::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RemoteRegion {
    address: RemoteAddress,
    len: usize,
    access: Access,
}

impl RemoteRegion {
    /// How many bytes [`to_bytes`](Self::to_bytes) gives.
    pub const BYTES: usize = 24;

    /// Describes memory that a C program has registered.
    pub fn new(address: RemoteAddress, len: usize, access: Access) -> Self {
        Self { address, len, access }
    }

    /// Its first byte, for a [`Descriptor`](crate::Descriptor). Only the peer checks what is done with that.
    pub fn address(self) -> RemoteAddress {
        self.address
    }

    /// Its length in bytes.
    pub fn len(self) -> usize {
        self.len
    }

    /// Whether it has no bytes.
    pub fn is_empty(self) -> bool {
        self.len == 0
    }

    /// What the region allowed when it was described.
    pub fn access(self) -> Access {
        self.access
    }

    /// Describes a part of it. This fails if the range is not within it.
    pub fn slice(self, range: impl RangeBounds<usize>) -> Result<Self> {
        let range = bounds(range, self.len);
        if range.start > range.end || range.end > self.len {
            return Err(Error::parameter(format!(
                "the range {range:?} is not within a remote region of {} bytes",
                self.len
            )));
        }
        Ok(Self { address: self.address.offset(range.start), len: range.len(), ..self })
    }

    /// What to send to a peer: the [address](RemoteAddress::to_bytes), the length in 8 bytes, and the
    /// rights in 4, with 1 for writes and 2 for reads. All are little-endian.
    pub fn to_bytes(self) -> [u8; Self::BYTES] {
        let (len, access) = (self.len as u64, u32::from(self.access.bits()));
        let mut bytes = [0; Self::BYTES];
        bytes[..12].copy_from_slice(&self.address.to_bytes());
        bytes[12..20].copy_from_slice(&len.to_le_bytes());
        bytes[20..].copy_from_slice(&access.to_le_bytes());
        bytes
    }

    /// The reverse of [`to_bytes`](Self::to_bytes). This fails if the bytes are not of that form.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        if let Some((address, rest)) = bytes.split_first_chunk()
            && let Some((len, &[access @ 0..=3, 0, 0, 0])) = rest.split_first_chunk()
        {
            let (address, len) = (RemoteAddress::from_bytes(*address), u64::from_le_bytes(*len));
            return Ok(Self::new(address, len as usize, Access::from_bits_truncate(access)));
        }
        Err(Error::parameter(format!(
            "these {} bytes are not the {} that `RemoteRegion::to_bytes` gives",
            bytes.len(),
            Self::BYTES
        )))
    }
}
