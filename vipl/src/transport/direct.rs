//! The seam for direct access: transfers between the two programs' memory that bypass the pipe.

use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, Unaligned};

use crate::os::span::Span;
use crate::via::atomic::Atomic;
use crate::via::attributes::Access;
use crate::via::handle::Handle;
use crate::via::region::MemHandle;
use crate::via::stats::RdmaStats;

/// What all direct access has in common.
pub(crate) trait DirectAccess {
    /// Tries a transfer without the pipe.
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

/// Direct access by a device, which needs keys that the initiator asks the target for.
pub(crate) trait KeyExchange: DirectAccess {
    /// Says what the VI's peer may reach, before any transfer and after any change. With `None`,
    /// all direct access in both directions has ended when this returns, and nothing is waited for.
    fn set_protection(&mut self, protection: Option<Protection>);

    /// Whether the oldest started transfer succeeded, once it has ended. A failure ends them all.
    fn outcome(&mut self) -> Option<bool>;

    /// The peer has asked for direct access, which `grant` allows or denies.
    fn answer(&mut self, question: u32, grant: Option<Grant>) -> RemoteKey;

    /// The answer to `Direct::Ask` has come.
    fn learn(&mut self, key: RemoteKey);

    /// The receive that the peer was granted has finished.
    fn revoke_receive(&mut self);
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
    /// The span is the buffer of the next receive, and is granted for one message.
    #[cfg_attr(not(feature = "verbs"), expect(dead_code))]
    pub(crate) for_receive: bool,
}

/// A grant as it travels. All zeros is a denial.
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable, Unaligned)]
#[repr(C)]
pub(crate) struct RemoteKey {
    pub(crate) address: U64,
    pub(crate) len: U64,
    pub(crate) access: U32,
    pub(crate) remote_key: U32,
    pub(crate) queue_pair: U32,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Opcode {
    Write,
    Read,
    /// A message, straight into the peer's next receive.
    Send,
    /// The local span holds its operands. Only a pipe with published grants is asked for one.
    Atomic(Atomic),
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
    /// How many requests have gone through the pipe. A transfer must not pass any of them.
    pub(crate) requests: u64,
    /// The peer has acknowledged them all.
    pub(crate) acknowledged: bool,
    /// The peer has already answered a question about this transfer.
    pub(crate) asked: bool,
}

#[cfg_attr(not(feature = "verbs"), expect(dead_code))]
pub(crate) enum Direct {
    /// Use the pipe.
    No,
    /// Use the pipe, and ask for an acknowledgement so that the next transfer need not.
    NotYet,
    /// Put this question to the peer, and try again after its answer.
    Ask(u32),
    /// Try again after `KeyExchange::outcome`.
    Busy,
    Started,
    /// All of a write but its last word, which a frame must then bring.
    BodyStarted,
    Done,
}
