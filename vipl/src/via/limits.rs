//! The limits of a NIC, as `VipQueryNic` reports them. Counts are for each NIC handle.

/// The longest message or RDMA operation, in bytes, on every transport.
#[doc(alias = "MaxTransferSize")]
pub const MAX_TRANSFER_SIZE: usize = 16 << 20;

/// A good size for programs that cut their data into packets, in bytes.
#[doc(alias = "NativeMTU")]
pub const NATIVE_MTU: usize = 64 << 10;

/// The most buffers in one descriptor.
#[doc(alias = "MaxSegmentsPerDesc")]
pub const MAX_SEGMENTS: usize = 252;

/// The longest discriminator, in bytes.
#[doc(alias = "MaxDiscriminatorLen")]
pub const MAX_DISCRIMINATOR_LEN: usize = 64;

/// The most VIs.
#[doc(alias = "MaxVI")]
pub const MAX_VIS: usize = 1 << 16;

/// The most completion queues, and the most shared receive queues.
#[doc(alias = "MaxCQ")]
pub const MAX_CQS: usize = 1 << 16;

/// The largest size that a completion queue can be given. A full one grows all the same.
#[doc(alias = "MaxCQEntries")]
pub const MAX_CQ_ENTRIES: usize = 1 << 20;

/// The most protection tags.
#[doc(alias = "MaxPtags")]
pub const MAX_PTAGS: usize = 1 << 16;

/// The most memory regions.
#[doc(alias = "MaxRegisterRegions")]
pub const MAX_REGIONS: usize = 1 << 20;

/// The longest memory region, in bytes: nearly 1 TiB. Old programs keep limits in an `int`, where
/// this one reads as `INT_MAX`.
#[doc(alias = "MaxRegisterBlockBytes")]
pub const MAX_REGION_BYTES: u64 = 0xFF_7FFF_FFFF;

/// The most bytes in all regions together: nearly 16 TiB, and also `INT_MAX` in an `int`.
#[doc(alias = "MaxRegisterBytes")]
pub const MAX_REGISTERED_BYTES: u64 = 0xFFF_7FFF_FFFF;

/// The depth that is reported for a work queue. It is moderate because programs size their queues
/// by it: the real limit is [`MAX_QUEUE_DEPTH`].
#[doc(alias = "MaxDescriptorsPerQueue")]
pub const ADVISED_QUEUE_DEPTH: usize = 4096;

/// The most descriptors on one work queue or shared receive queue.
pub const MAX_QUEUE_DEPTH: usize = 1 << 20;
