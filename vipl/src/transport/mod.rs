//! Transports. Each is an ordered pipe, and where it can, direct access to the peer's memory.
//! A transport enforces the grants that it is given, and knows no other rule of VIA.
//!
//! To add one, give it a directory and a name in `Transport`, implement the traits of `setup` and
//! [`NetworkPipe`], and list it in `setup::TRANSPORTS`.

pub(crate) mod cipher;
mod direct;
mod ofi;
mod pipe;
mod rail_log;
mod record;
pub(crate) mod setup;
pub(crate) mod shm;
pub(crate) mod tcp;
#[cfg(feature = "verbs")]
mod verbs;

use std::ops::{Deref, DerefMut};

pub(crate) use self::direct::{
    ARRIVAL_BITS, Backlog, Direct, DirectAccess, Grant, KeyExchange, LARGE_TRANSFER, MAX_OFFERS,
    Opcode, Outcome, Protection, PublishedGrants, Question, ReceiveKey, RemoteKey, Transfer,
};
pub use self::pipe::RailReport;
pub(crate) use self::pipe::{
    Batched, CallerWakeup, Failure, Flush, InlinePipe, Interest, Pipe, RecordFlags, Sleeper,
    WaitSource,
};
pub(crate) use self::record::Found;
pub(crate) use self::shm::{await_active_copies, await_peer};
use crate::os::pipe_socket::PipeSocket;

/// A pipe to a peer that may be on another host. Its further capabilities default to absent.
pub(crate) trait NetworkPipe: Pipe + Batched {
    /// Its callers are polling, so it needs no event until it is armed again.
    fn disarm(&mut self) {}

    /// See [`AnyPipe::always_reports_one_sided`].
    fn always_reports_one_sided(&self) -> bool {
        false
    }

    /// Its paths, if it may have several.
    fn rails(&self) -> Vec<RailReport> {
        Vec::new()
    }

    /// The socket that is readable when the armed pipe has input.
    fn socket(&mut self) -> Option<&mut PipeSocket> {
        None
    }

    fn caller_wakeup(&mut self) -> Option<&mut dyn CallerWakeup> {
        None
    }

    fn key_exchange(&mut self) -> Option<&mut dyn KeyExchange> {
        None
    }
}

/// A pipe of any transport, and its capabilities. Shared memory has a static type, as a dynamic call
/// would cost a good part of a short message's time.
pub(crate) enum AnyPipe {
    Shm(Box<shm::ShmPipe>),
    Network(Box<dyn NetworkPipe>),
}

impl AnyPipe {
    /// Its callers are polling, so it needs no event until it is armed again.
    pub(crate) fn disarm(&mut self) {
        match self {
            Self::Shm(pipe) => pipe.disarm(),
            Self::Network(pipe) => pipe.disarm(),
        }
    }

    /// Its paths, if it may have several.
    pub(crate) fn rails(&self) -> Vec<RailReport> {
        match self {
            Self::Shm(_) => Vec::new(),
            Self::Network(pipe) => pipe.rails(),
        }
    }

    #[inline(always)]
    pub(crate) fn inline(&mut self) -> Option<&mut (impl InlinePipe + PublishedGrants + use<>)> {
        match self {
            Self::Shm(pipe) => Some(&mut **pipe),
            Self::Network(_) => None,
        }
    }

    #[inline(always)]
    pub(crate) fn network(&mut self) -> Option<&mut dyn NetworkPipe> {
        match self {
            Self::Shm(_) => None,
            Self::Network(pipe) => Some(&mut **pipe),
        }
    }

    #[inline]
    pub(crate) fn batched(&mut self) -> Option<&mut dyn Batched> {
        match self {
            Self::Shm(_) => None,
            Self::Network(pipe) => Some(&mut **pipe),
        }
    }

    /// Whether the peer's RDMA through the pipe causes an event even while the pipe is disarmed.
    #[inline]
    pub(crate) fn always_reports_one_sided(&self) -> bool {
        match self {
            Self::Shm(_) => true,
            Self::Network(pipe) => pipe.always_reports_one_sided(),
        }
    }

    /// The socket that is readable when the armed pipe has input.
    pub(crate) fn socket(&mut self) -> Option<&mut PipeSocket> {
        match self {
            Self::Shm(pipe) => Some(&mut pipe.watched),
            Self::Network(pipe) => pipe.socket(),
        }
    }

    pub(crate) fn caller_wakeup(&mut self) -> Option<&mut dyn CallerWakeup> {
        match self {
            Self::Shm(pipe) => Some(&mut **pipe),
            Self::Network(pipe) => pipe.caller_wakeup(),
        }
    }

    #[inline]
    pub(crate) fn direct(&mut self) -> Option<&mut dyn DirectAccess> {
        match self {
            Self::Shm(pipe) => Some(&mut **pipe),
            Self::Network(pipe) => Some(pipe.key_exchange()?),
        }
    }

    #[inline]
    pub(crate) fn published_grants(&mut self) -> Option<&mut dyn PublishedGrants> {
        match self {
            Self::Shm(pipe) => Some(&mut **pipe),
            Self::Network(_) => None,
        }
    }

    #[inline]
    pub(crate) fn key_exchange(&mut self) -> Option<&mut dyn KeyExchange> {
        match self {
            Self::Shm(_) => None,
            Self::Network(pipe) => pipe.key_exchange(),
        }
    }
}

impl Deref for AnyPipe {
    type Target = dyn Pipe;

    #[inline]
    fn deref(&self) -> &Self::Target {
        match self {
            Self::Shm(pipe) => &**pipe,
            Self::Network(pipe) => &**pipe,
        }
    }
}

impl DerefMut for AnyPipe {
    #[inline]
    fn deref_mut(&mut self) -> &mut Self::Target {
        match self {
            Self::Shm(pipe) => &mut **pipe,
            Self::Network(pipe) => &mut **pipe,
        }
    }
}
