//! Transports. Each is an ordered pipe, and where it can, direct access to the peer's memory.
//! A transport enforces the grants that it is given, and knows no other rule of VIA.

mod direct;
mod pipe;
mod record;
pub(crate) mod shm;
pub(crate) mod tcp;
#[cfg_attr(not(feature = "verbs"), path = "verbs/absent.rs")]
pub(crate) mod verbs;

use std::ops::{Deref, DerefMut};

pub(crate) use self::direct::{
    Direct, DirectAccess, Grant, KeyExchange, Opcode, Probed, Protection, PublishedGrants,
    RdmaPipe, RemoteKey, Transfer, VerbsAddress, VerbsAttempt,
};
pub use self::pipe::RailReport;
pub(crate) use self::pipe::{
    Batched, CallerWakeup, Failure, Flush, InlinePipe, Interest, Pipe, RecordFlags,
    SelectiveWakeup, WaitSource,
};
pub(crate) use self::record::Found;
pub(crate) use self::shm::{await_active_copies, await_peer};
use crate::os::pipe_socket::PipeSocket;

/// A pipe of any transport, and the one place that says which has what capability.
pub(crate) enum AnyPipe {
    Shm(Box<shm::ShmPipe>),
    Tcp(Box<tcp::TcpPipe>),
    Verbs(Box<dyn RdmaPipe>),
}

impl AnyPipe {
    /// Its callers are polling. TCP stays armed until its next event.
    pub(crate) fn disarm(&mut self) {
        match self {
            Self::Shm(pipe) => pipe.disarm(),
            Self::Verbs(pipe) => pipe.disarm(),
            Self::Tcp(_) => {}
        }
    }

    /// None, unless it may have several.
    pub(crate) fn rails(&self) -> Vec<RailReport> {
        match self {
            Self::Shm(_) => Vec::new(),
            Self::Tcp(pipe) => pipe.rails(),
            Self::Verbs(pipe) => pipe.rails(),
        }
    }

    /// The type is static, as a dynamic call would cost a good part of a short message.
    #[inline(always)]
    pub(crate) fn inline(&mut self) -> Option<&mut (impl InlinePipe + PublishedGrants + use<>)> {
        match self {
            Self::Shm(pipe) => Some(&mut **pipe),
            Self::Tcp(_) | Self::Verbs(_) => None,
        }
    }

    #[inline]
    pub(crate) fn batched(&mut self) -> Option<&mut dyn Batched> {
        match self {
            Self::Tcp(pipe) => Some(&mut **pipe),
            Self::Verbs(pipe) => Some(&mut **pipe),
            Self::Shm(_) => None,
        }
    }

    #[inline]
    pub(crate) fn selective_wakeup(&mut self) -> Option<&mut dyn SelectiveWakeup> {
        match self {
            Self::Shm(pipe) => Some(&mut **pipe),
            Self::Tcp(_) | Self::Verbs(_) => None,
        }
    }

    /// The socket that is readable when the armed pipe has input.
    pub(crate) fn socket(&mut self) -> Option<&mut PipeSocket> {
        match self {
            Self::Shm(pipe) => Some(&mut pipe.watched),
            Self::Tcp(pipe) => Some(&mut pipe.socket),
            Self::Verbs(_) => None,
        }
    }

    pub(crate) fn caller_wakeup(&mut self) -> Option<&mut dyn CallerWakeup> {
        match self {
            Self::Shm(pipe) => Some(&mut **pipe),
            Self::Tcp(pipe) => Some(&mut **pipe),
            Self::Verbs(_) => None,
        }
    }

    #[inline]
    pub(crate) fn direct(&mut self) -> Option<&mut dyn DirectAccess> {
        match self {
            Self::Shm(pipe) => Some(&mut **pipe),
            Self::Verbs(pipe) => Some(&mut **pipe),
            Self::Tcp(_) => None,
        }
    }

    #[inline]
    pub(crate) fn published_grants(&mut self) -> Option<&mut dyn PublishedGrants> {
        match self {
            Self::Shm(pipe) => Some(&mut **pipe),
            Self::Tcp(_) | Self::Verbs(_) => None,
        }
    }

    #[inline]
    pub(crate) fn key_exchange(&mut self) -> Option<&mut dyn KeyExchange> {
        match self {
            Self::Verbs(pipe) => Some(&mut **pipe),
            Self::Shm(_) | Self::Tcp(_) => None,
        }
    }
}

impl Deref for AnyPipe {
    type Target = dyn Pipe;

    #[inline]
    fn deref(&self) -> &Self::Target {
        match self {
            Self::Shm(pipe) => &**pipe,
            Self::Tcp(pipe) => &**pipe,
            Self::Verbs(pipe) => &**pipe,
        }
    }
}

impl DerefMut for AnyPipe {
    #[inline]
    fn deref_mut(&mut self) -> &mut Self::Target {
        match self {
            Self::Shm(pipe) => &mut **pipe,
            Self::Tcp(pipe) => &mut **pipe,
            Self::Verbs(pipe) => &mut **pipe,
        }
    }
}
