//! The attributes of VIs and memory regions.

use std::fmt;

use super::error::{Error, ErrorKind, Result};
use super::handle::Handle;
use super::limits::MAX_TRANSFER_SIZE;

/// What a VI promises about its messages. Both ends must ask for the same.
#[doc(alias = "VIP_RELIABILITY_LEVEL")]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Reliability {
    /// A fault costs only the descriptor or message concerned. Nothing else is lost or reordered.
    #[doc(alias = "VIP_SERVICE_UNRELIABLE")]
    Unreliable = 1,
    /// A send completes once it has left. Any fault ends the connection.
    #[doc(alias = "VIP_SERVICE_RELIABLE_DELIVERY")]
    #[default]
    Delivery = 2,
    /// A send completes once it is in the peer's memory. Any fault ends the connection.
    #[doc(alias = "VIP_SERVICE_RELIABLE_RECEPTION")]
    Reception = 4,
}

impl Reliability {
    pub(crate) fn from_bit(bit: u16) -> Option<Self> {
        [Self::Unreliable, Self::Delivery, Self::Reception]
            .into_iter()
            .find(|&level| level as u16 == bit)
    }
}

/// The state of a VI.
#[doc(alias = "VIP_VI_STATE")]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ViState {
    /// Not connected. Receives may be posted for the coming connection.
    Idle = 0,
    /// Connected to a peer.
    Connected = 1,
    /// A connection attempt is under way.
    ConnectPending = 2,
    /// The connection has ended. Disconnecting makes the VI idle again.
    Error = 3,
}

/// One of a VI's two work queues.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum WorkQueue {
    /// Sends and RDMA operations.
    Send = 0,
    /// Receives.
    Recv = 1,
}

/// What carries a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Transport {
    /// Shared memory, on one host.
    Shm = 1,
    /// TCP, over any network.
    Tcp = 2,
    /// InfiniBand or RoCE.
    Verbs = 4,
    /// EFA, Slingshot or iWARP, through libfabric. It is used only if it is named.
    Ofi = 8,
}

impl Transport {
    pub(crate) const ALL: [Self; 4] = [Self::Shm, Self::Tcp, Self::Verbs, Self::Ofi];

    /// Its name in `VIPL_TRANSPORTS`, for C.
    #[doc(hidden)]
    pub fn c_name(self) -> &'static std::ffi::CStr {
        match self {
            Self::Shm => c"shm",
            Self::Tcp => c"tcp",
            Self::Verbs => c"verbs",
            Self::Ofi => c"ofi",
        }
    }
}

impl fmt::Display for Transport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.c_name().to_string_lossy())
    }
}

bitflags::bitflags! {
    /// A set of transports. Its bits are the values of [`Transport`].
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub(crate) struct Transports: u8 {
        const _ = !0;
    }

    /// Which RDMA operations a peer may perform. Both the VI and the region must allow them.
    #[doc(alias = "EnableRdmaWrite", alias = "EnableRdmaRead")]
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
    pub struct Access: u8 {
        /// RDMA write.
        const WRITE = 1;
        /// RDMA read.
        const READ = 2;
        /// Both.
        const READ_WRITE = 3;
    }
}

impl From<Transport> for Transports {
    fn from(transport: Transport) -> Self {
        Self::from_bits_retain(transport as u8)
    }
}

impl Transports {
    pub(crate) fn has(self, transport: Transport) -> bool {
        self.contains(transport.into())
    }

    pub(crate) fn has_network(self) -> bool {
        !(self - Transport::Shm.into()).is_empty()
    }
}

impl Access {
    /// None.
    pub const NONE: Self = Self::empty();

    /// Whether everything in `other` is allowed.
    #[inline]
    pub fn allows(self, other: Self) -> bool {
        self.contains(other)
    }
}

/// The attributes of a VI, as its peer sees them too.
#[doc(alias = "VIP_VI_ATTRIBUTES")]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ViAttributes {
    /// Must equal the peer's.
    pub reliability: Reliability,
    /// The longest message or RDMA operation, in bytes. Must equal the peer's.
    #[doc(alias = "MaxTransferSize")]
    pub max_transfer_size: usize,
    /// What the peer may do to this side's regions.
    pub access: Access,
    /// Whether a message waits without limit for a receive to be posted.
    #[doc(alias = "VIP_SERVICE_DFC")]
    pub flow_control: bool,
}

impl Default for ViAttributes {
    /// Reliable delivery with flow control, the largest transfer size, and no RDMA by the peer.
    fn default() -> Self {
        Self {
            reliability: Reliability::Delivery,
            max_transfer_size: MAX_TRANSFER_SIZE,
            access: Access::NONE,
            flow_control: true,
        }
    }
}

const SERVICE_ACK: u16 = 0x4000;
const SERVICE_DFC: u16 = 0x8000;

impl ViAttributes {
    /// Reads VIPL's encoding. `VIP_SERVICE_ACK` has no known meaning, and is ignored.
    #[doc(hidden)]
    pub fn from_vipl(
        level: u16,
        max_transfer_size: usize,
        qos: usize,
        access: Access,
    ) -> Result<Self> {
        let Some(reliability) = Reliability::from_bit(level & !(SERVICE_ACK | SERVICE_DFC)) else {
            let why = format!("the reliability level {level:#x} is not one of 1, 2 and 4");
            return Err(Error::new(ErrorKind::InvalidReliability, why));
        };
        if qos != 0 {
            let why = "no quality of service is defined: pass 0";
            return Err(Error::new(ErrorKind::InvalidQos, why));
        }
        Ok(Self { reliability, max_transfer_size, access, flow_control: level & SERVICE_DFC != 0 })
    }

    pub(crate) fn validate(&self) -> Result<()> {
        if !(1..=MAX_TRANSFER_SIZE).contains(&self.max_transfer_size) {
            let message = format!(
                "the maximum transfer size {} is not from 1 to {MAX_TRANSFER_SIZE}",
                self.max_transfer_size
            );
            return Err(Error::new(ErrorKind::InvalidTransferSize, message));
        }
        if self.reliability == Reliability::Unreliable && self.access.allows(Access::READ) {
            return Err(Error::new(ErrorKind::InvalidRdmaRead, "RDMA read needs a reliable VI"));
        }
        Ok(())
    }

    /// Checks what both ends of a connection must agree on.
    pub(crate) fn matches(&self, peer: &Self) -> Result<()> {
        if self.reliability != peer.reliability {
            let message = format!(
                "this VI's reliability is {:?}, and the peer's is {:?}",
                self.reliability, peer.reliability
            );
            return Err(Error::new(ErrorKind::InvalidReliability, message));
        }
        if self.max_transfer_size != peer.max_transfer_size {
            let (ours, theirs) = (self.max_transfer_size, peer.max_transfer_size);
            let message =
                format!("this VI's maximum transfer size is {ours}, and the peer's is {theirs}");
            return Err(Error::new(ErrorKind::InvalidTransferSize, message));
        }
        Ok(())
    }
}

/// The attributes of a memory region.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct MemAttributes {
    /// Its protection tag, which may be null.
    pub ptag: Handle,
    /// What peers may do to it.
    pub access: Access,
}
