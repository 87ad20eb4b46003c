//! Transports. Each is an ordered pipe, and where it can, direct access to the peer's memory.
//! None knows a rule of VIA.

pub(crate) mod shm;
pub(crate) mod tcp;
#[cfg_attr(not(feature = "verbs"), path = "verbs/absent.rs")]
pub(crate) mod verbs;

use std::ops::{Deref, DerefMut};
use std::time::Instant;

use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::os::park::Deadline;
use crate::os::span::{Cursor, Span};
use crate::via::attributes::Access;
use crate::via::region::MemHandle;

/// Why a pipe will bring nothing more.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Failure {
    HungUp,
    Silent,
    Malformed,
    Device,
}

/// What a pipe must know of a record, besides its bytes.
#[derive(Clone, Copy, Default)]
pub(crate) struct RecordFlags {
    /// Bulk bytes follow it.
    pub(crate) bulk: bool,
    /// The peer's program may be waiting for it without calling the library.
    pub(crate) one_sided: bool,
    /// It only reports on input, so the peer's program is not waiting for it.
    pub(crate) report: bool,
}

/// What an armed pipe reports, besides input.
#[derive(Clone, Copy)]
pub(crate) struct Interest {
    pub(crate) room: bool,
    pub(crate) departure: bool,
}

/// An ordered, lossless stream of short records, each of which bulk bytes may follow.
///
/// No method blocks. A failure is kept, and shows once the input before it has been read. The
/// defaults are those of a pipe that carries nothing.
pub(crate) trait Pipe: Send {
    /// The longest record.
    fn record_limit(&self) -> usize {
        0
    }

    /// Room for the next record, writable until the next call.
    fn reserve(&mut self, _len: usize) -> Option<Span> {
        None
    }

    fn commit(&mut self, _len: usize, _traits: RecordFlags) {}

    /// Takes as many of the bulk bytes of the last record as there is room for.
    ///
    /// # Safety
    /// The rest of `from` is readable.
    unsafe fn write_bulk(&mut self, _from: &mut Cursor) {}

    /// Sends what has been written on its way.
    fn flush(&mut self) {}

    /// Whether a flush is costly enough to be worth saving up for.
    fn batches(&self) -> bool {
        false
    }

    /// A position after all that has been written.
    fn written(&self) -> u64 {
        0
    }

    /// The position up to which output would arrive even if this process ended now.
    fn departed(&mut self) -> u64 {
        0
    }

    /// The next record, readable until the next call. The peer may be able to change its bytes.
    fn peek(&mut self) -> Option<Span> {
        None
    }

    /// Drops the record that `peek` gave.
    fn consume(&mut self, _bulk_follows: bool) {}

    /// Gives as many of the bulk bytes of the last record as have arrived.
    ///
    /// # Safety
    /// The rest of `into` is writable.
    unsafe fn read_bulk(&mut self, _into: &mut Cursor) {}

    fn failure(&self) -> Option<Failure> {
        None
    }

    /// Asks for one event at the poller. True if what came before the call will cause none.
    fn arm(&mut self, _wants: Interest) -> bool {
        false
    }

    /// Asks for events only for one-sided records, if the pipe can tell them apart.
    fn disarm(&mut self) {}

    /// The poller has reported this pipe.
    fn on_event(&mut self) {}

    /// Does what depends on time, and says when that is next needed.
    fn handle_timeout(&mut self, _now: Instant) -> Deadline {
        None
    }

    /// Discards input, and says how much output could still be lost by closing now.
    fn linger(&mut self) -> usize {
        0
    }

    /// Tries a transfer without the pipe.
    ///
    /// # Safety
    /// The local spans are valid until the transfer ends, or `revoke` names one of their regions.
    unsafe fn direct(&mut self, _transfer: &Transfer<'_>) -> Direct {
        Direct::No
    }

    /// Whether the oldest started transfer succeeded, once it has ended. A failure ends them all.
    fn direct_outcome(&mut self) -> Option<bool> {
        None
    }

    /// The peer's requests up to this number have taken effect.
    fn landed(&mut self, _requests: u64) {}

    /// The peer has used a region through the pipe, and may do so directly from now on.
    fn offer(&mut self, _grant: Grant) {}

    /// The peer has asked for direct access, which `grant` allows or denies.
    fn answer(&mut self, _question: u32, _grant: Option<Grant>) -> RemoteKey {
        RemoteKey::default()
    }

    /// The answer to `Direct::Ask` has come.
    fn learn(&mut self, _key: RemoteKey) {}

    /// Whether direct access, in either direction, relies on a pin on this region.
    fn relies_on(&self, _region: MemHandle) -> bool {
        false
    }

    /// Ends direct access to one region or to all. See also `shm::await_active_copies`.
    fn revoke(&mut self, _region: Option<MemHandle>) {}

    /// The receive that the peer was granted has finished.
    fn revoke_receive(&mut self) {}
}

/// Stands where a link has no pipe, for now or for good.
pub(crate) struct Gap;

impl Pipe for Gap {}

/// A pipe. Shared memory stands apart, as a dynamic call would cost a good part of its message.
pub(crate) enum AnyPipe {
    Shm(Box<shm::ShmPipe>),
    Tcp(Box<tcp::TcpPipe>),
    Verbs(Box<dyn Pipe>),
    Other(Box<dyn Pipe>),
}

impl Deref for AnyPipe {
    type Target = dyn Pipe;

    #[inline]
    fn deref(&self) -> &Self::Target {
        match self {
            Self::Shm(pipe) => &**pipe,
            Self::Tcp(pipe) => &**pipe,
            Self::Verbs(pipe) | Self::Other(pipe) => &**pipe,
        }
    }
}

impl DerefMut for AnyPipe {
    #[inline]
    fn deref_mut(&mut self) -> &mut Self::Target {
        match self {
            Self::Shm(pipe) => &mut **pipe,
            Self::Tcp(pipe) => &mut **pipe,
            Self::Verbs(pipe) | Self::Other(pipe) => &mut **pipe,
        }
    }
}

/// Leave for the peer to touch memory directly.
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
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable)]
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
    /// A write into the peer's next receive.
    Send,
}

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
    /// Try again after `direct_outcome`.
    Busy,
    Started,
    Done,
}

/// Where a queue pair is, and what it can do. Connection set-up carries it between the two ends.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct VerbsAddress {
    pub(crate) gid: [u8; 16],
    /// 0 stands for "no queue pair".
    pub(crate) queue_pair: U32,
    pub(crate) lid: U32,
    pub(crate) mtu: u8,
    pub(crate) reads: u8,
    pub(crate) is_ethernet: u8,
}
