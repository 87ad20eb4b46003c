//! The seam for direct access: transfers between the two programs' memory that bypass the pipe.

use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, Unaligned};

use crate::os::span::Span;
use crate::via::atomic::Atomic;
use crate::via::attributes::Access;
use crate::via::handle::Handle;
use crate::via::region::MemHandle;
use crate::via::stats::RdmaStats;

/// From this size on, a device moves a payload even if that needs the help of the peer's library.
/// A shorter one is copied in less time than that takes.
pub(crate) const LARGE_TRANSFER: usize = 64 << 10;

/// How many of its receives an end offers ahead of the messages that have arrived.
pub(crate) const MAX_OFFERS: usize = 16;

/// What all direct access has in common.
pub(crate) trait DirectAccess {
    /// Tries a transfer without the pipe. A short one may wait for the pipe's next flush.
    ///
    /// # Safety
    /// The local spans are valid until the transfer ends, or `revoke` names one of their regions.
    unsafe fn start(&mut self, transfer: &Transfer<'_>) -> Direct;

    /// Whether direct access, in either direction, relies on a pin on this region.
    fn relies_on(&self, region: MemHandle) -> bool;

    /// Ends direct access to one region or to all. Only a copy that the peer's processor has
    /// already begun can outlast this: see [`PublishedGrants::has_active_copy`].
    fn revoke(&mut self, region: Option<MemHandle>);
}

/// Direct access by the initiator's processor, which checks grants that the target publishes.
pub(crate) trait PublishedGrants: DirectAccess {
    /// The peer's requests up to this number have taken effect.
    fn set_landed(&mut self, requests: u64);

    /// Whether a transfer to that region of the peer's would need no system call.
    fn is_mapped(&self, region: MemHandle) -> bool;

    /// The peer has used a region through the pipe, and may do so directly from now on.
    fn publish(&mut self, grant: Grant);

    /// The next record's bulk bytes are `payload`, within a region that is a whole memory file. The peer
    /// may copy them from there, and `Pipe::write_bulk` then only follows its progress.
    fn allow_pull(&mut self, region: MemHandle, file: Span, payload: Span);

    /// Whether the peer has copied all of that payload, so that `Pipe::write_bulk` would only finish it.
    fn is_pulled(&self) -> bool;

    /// The peer's direct copies over this pipe, other than those that a frame has announced.
    fn served(&self) -> RdmaStats;

    /// Whether the peer is still copying under a grant that has been revoked.
    fn has_active_copy(&mut self) -> bool;
}

/// Direct access by a device. For RDMA, the initiator asks the target for a key. For sends, the
/// target posts its receives with the device and offers them. A *message* is a request that consumes
/// a receive, and messages count from 1.
pub(crate) trait KeyExchange: DirectAccess {
    /// Says what the VI's peer may reach, before any transfer and after any change. With `None`,
    /// all direct access in both directions has ended when this returns, and nothing is waited for.
    fn set_protection(&mut self, protection: Option<Protection>);

    /// Whether `revoke` would now cut off no transfer of ours. Until it says so, none is started.
    fn quiesce(&mut self, region: Option<MemHandle>) -> bool;

    /// Whether transfers land in the order in which they were started.
    fn keeps_order(&self) -> bool;

    /// How the oldest transfers have ended, if any have.
    fn outcome(&mut self) -> Option<Outcome>;

    /// The peer has asked for direct access. `grant` is the region that it may reach, if any.
    fn answer(&mut self, question: u32, grant: Option<Grant>) -> RemoteKey;

    /// The answer to `Direct::Ask` has come.
    fn learn(&mut self, key: RemoteKey);

    /// Gives the device the buffer for a message, unless it has it already. Messages come in rising
    /// order. The device can write there until `revoke` names the region.
    fn post_receive(&mut self, message: u64, region: MemHandle, buffer: Span) -> ReceiveKey;

    /// The peer has offered a receive. No message before `next_message` will be sent directly.
    fn learn_receive(&mut self, message: u64, key: ReceiveKey, next_message: u64);

    /// The payload of that message, if it has arrived and announces itself. Earlier ones are forgotten.
    fn arrival(&mut self, message: u64) -> Option<Arrival>;
}

/// VIs for which this is the same give their peers the same access to every region.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Protection {
    pub(crate) nic: Handle,
    pub(crate) ptag: Handle,
    pub(crate) access: Access,
}

/// Permission for the peer to touch memory directly.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Grant {
    pub(crate) region: MemHandle,
    pub(crate) span: Span,
    pub(crate) access: Access,
}

/// A grant as it travels. One without access is a denial.
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable, Unaligned)]
#[repr(C)]
pub(crate) struct RemoteKey {
    pub(crate) address: U64,
    pub(crate) len: U64,
    /// The address by which the device knows the region's first byte.
    pub(crate) base: U64,
    pub(crate) remote_key: U32,
    pub(crate) queue_pair: U32,
    pub(crate) access: u8,
    /// The target's device makes data visible in the order in which it was written.
    pub(crate) is_in_order: u8,
}

/// What the device has of an offered receive, as that travels.
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable, Unaligned)]
#[repr(C)]
pub(crate) struct ReceiveKey {
    /// The question that named the QP on which it is posted.
    pub(crate) question: U32,
    /// 0 if it is not posted.
    pub(crate) len: U32,
}

/// A payload that the device has put into a receive.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Arrival {
    /// The low bits of its request's number, as `ARRIVAL_BITS` selects them.
    pub(crate) request: u32,
    pub(crate) len: u32,
}

pub(crate) const ARRIVAL_BITS: u32 = u32::MAX >> 1;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Opcode {
    Write,
    Read,
    /// A message, straight into the peer's receive.
    Send {
        message: u64,
        /// The peer has offered that receive, though it may not have posted it.
        is_offered: bool,
        /// Its request's number, if the payload's arrival is enough to complete the receive.
        announces: Option<u64>,
    },
    /// The local span holds its operands. Only a pipe with published grants is asked for one.
    Atomic(Atomic),
}

/// The requests before a transfer that may not have taken effect yet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Backlog {
    None,
    /// They are writes, which will succeed and touch other bytes.
    Writes,
    /// Likewise, but some are messages.
    Messages,
    /// The transfer must not pass them.
    Blocking,
}

#[derive(Clone, Copy)]
#[cfg_attr(not(feature = "verbs"), expect(dead_code))]
pub(crate) struct Transfer<'a> {
    pub(crate) opcode: Opcode,
    pub(crate) region: MemHandle,
    pub(crate) remote: Span,
    pub(crate) local: &'a [Span],
    /// The region of each local span.
    pub(crate) local_regions: &'a [MemHandle],
    /// A record will follow to announce it, so the peer is not just watching memory.
    pub(crate) announced: bool,
    /// How many requests have gone through the pipe.
    pub(crate) requests: u64,
    pub(crate) backlog: Backlog,
    pub(crate) question: Question,
}

/// Whether the peer can be asked about a transfer.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Question {
    Allowed,
    NotNow,
    /// Asking again would bring nothing new.
    Answered,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(not(feature = "verbs"), expect(dead_code))]
pub(crate) enum Direct {
    /// Use the pipe.
    No,
    /// Use the pipe, though the peer's key allows the transfer.
    NotYet,
    /// Put this question to the peer, and try again after its answer.
    Ask(u32),
    /// Try again after the next outcome or frame.
    Busy,
    Started,
    /// All of a write but its last word, which a frame must then bring.
    BodyStarted,
    /// A send whose arrival completes its receive.
    Announced,
    Done,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(not(feature = "verbs"), expect(dead_code))]
pub(crate) enum Outcome {
    /// So many of the oldest transfers have landed.
    Landed(usize),
    /// All the others have failed, and no last word of a write has landed.
    Refused,
    /// All the others have been cut off, and may have landed.
    Unknown,
}
