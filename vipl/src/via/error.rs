//! Errors of calls, and errors that no call is there to return.

use std::hash::BuildHasher;
use std::net::SocketAddr;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::{fmt, io};

use rustc_hash::{FxBuildHasher, FxHashSet};

use super::close_reason::CloseReason;
use super::status::Fault;
use crate::os::fork::PerProcess;
use crate::os::limits;
use crate::os::sync::Lock;

/// The result of a call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// The kind of an [`Error`]. Each is one of VIPL's return codes.
#[doc(alias = "VIP_RETURN")]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// An argument, a setting or a handle is not valid.
    #[doc(alias = "VIP_INVALID_PARAMETER")]
    InvalidParameter = 2,
    /// A limit was reached, or the object is in use.
    #[doc(alias = "VIP_ERROR_RESOURCE")]
    Resource = 3,
    /// The time ran out.
    #[doc(alias = "VIP_TIMEOUT")]
    Timeout = 4,
    /// The other side refused the connection.
    #[doc(alias = "VIP_REJECT")]
    Rejected = 5,
    /// The reliability level is unknown, or is not the peer's.
    #[doc(alias = "VIP_INVALID_RELIABILITY_LEVEL")]
    InvalidReliability = 6,
    /// The maximum transfer size is out of range, or is not the peer's.
    #[doc(alias = "VIP_INVALID_MTU")]
    InvalidTransferSize = 7,
    /// A quality of service was asked for. None is defined.
    #[doc(alias = "VIP_INVALID_QOS")]
    InvalidQos = 8,
    /// The protection tag is not one of this NIC's.
    #[doc(alias = "VIP_INVALID_PTAG")]
    InvalidPtag = 9,
    /// RDMA read was enabled on an unreliable VI.
    #[doc(alias = "VIP_INVALID_RDMAREAD")]
    InvalidRdmaRead = 10,
    /// A descriptor failed, or there was none to wait for.
    #[doc(alias = "VIP_DESCRIPTOR_ERROR")]
    Descriptor = 11,
    /// The object is not in a state that allows the call.
    #[doc(alias = "VIP_INVALID_STATE")]
    InvalidState = 12,
    /// A name could not be resolved, or the hosts file could not be read.
    #[doc(alias = "VIP_ERROR_NAMESERVICE")]
    NameService = 13,
    /// Nobody waits on the discriminator.
    #[doc(alias = "VIP_NO_MATCH")]
    NoMatch = 14,
    /// The host cannot be reached by any transport that is allowed.
    #[doc(alias = "VIP_NOT_REACHABLE")]
    NotReachable = 15,
}

/// Why a call failed. Its text names the cause and, where there is one, the cure.
#[derive(Clone)]
pub struct Error(Box<Inner>);

#[derive(Clone)]
struct Inner {
    kind: ErrorKind,
    text: String,
    fault: Option<Fault>,
    close_reason: Option<CloseReason>,
    /// The parts of an `Address`, which is a type of a higher layer.
    peer: Option<(SocketAddr, Box<[u8]>)>,
    /// `io::Error` is neither `Clone` nor unwind-safe, and `Error` is both.
    source: Option<Arc<AssertUnwindSafe<io::Error>>>,
}

impl Error {
    #[cold]
    pub(crate) fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self(Box::new(Inner {
            kind,
            text: message.into(),
            fault: None,
            close_reason: None,
            peer: None,
            source: None,
        }))
    }

    #[cold]
    pub(crate) fn parameter(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::InvalidParameter, message)
    }

    #[cold]
    pub(crate) fn state(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::InvalidState, message)
    }

    #[cold]
    pub(crate) fn resource(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Resource, message)
    }

    /// The system refused something that was needed to do `what`.
    #[cold]
    pub(crate) fn system(what: &str, cause: &io::Error) -> Self {
        let cure = limits::cure(cause).map(|cure| format!("; {cure}")).unwrap_or_default();
        Self::resource(format!("cannot {what}: {cause}{cure}")).with_source(cause).logged()
    }

    /// For a failure of `os::heap`.
    #[cold]
    pub(crate) fn memory(cause: io::Error) -> Self {
        Self::system("get memory", &cause)
    }

    /// Logs a failure that the user can mend. A C program sees only the code.
    pub(crate) fn logged(self) -> Self {
        warn_once!(target: "vipl::error", "{self}");
        self
    }

    /// The text must name the cause too, as a C program sees only that.
    pub(crate) fn with_source(mut self, cause: &io::Error) -> Self {
        let copy = cause.raw_os_error().map_or_else(
            || io::Error::new(cause.kind(), cause.to_string()),
            io::Error::from_raw_os_error,
        );
        self.0.source = Some(Arc::new(AssertUnwindSafe(copy)));
        self
    }

    pub(crate) fn with_fault(mut self, fault: Fault) -> Self {
        self.0.fault = Some(fault);
        self
    }

    /// The text must name the reason too.
    pub(crate) fn with_close_reason(mut self, reason: Option<CloseReason>) -> Self {
        self.0.close_reason = reason;
        self
    }

    /// The text must name the peer too.
    pub(crate) fn with_peer(mut self, host: SocketAddr, discriminator: &[u8]) -> Self {
        self.0.peer = Some((host, discriminator.into()));
        self
    }

    pub(crate) fn peer_parts(&self) -> Option<(SocketAddr, &[u8])> {
        let (host, discriminator) = self.0.peer.as_ref()?;
        Some((*host, discriminator))
    }

    /// Says which part of a larger thing it is about.
    pub(crate) fn within(mut self, part: impl fmt::Display) -> Self {
        self.0.text = format!("{part}: {self}");
        self
    }

    /// Why the connection ended, if this is about a transfer on one that has. It is also the error's
    /// `source`.
    pub fn close_reason(&self) -> Option<CloseReason> {
        self.0.close_reason
    }

    /// Why the descriptor failed, if that is what this is about.
    pub fn fault(&self) -> Option<Fault> {
        self.0.fault
    }

    /// What kind of failure this is.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.text)
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {self}", self.kind())
    }
}

impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        match (&self.0.source, &self.0.close_reason) {
            (Some(source), _) => Some(&source.0),
            (None, Some(reason)) => Some(reason),
            (None, None) => None,
        }
    }
}

impl From<Fault> for Error {
    #[cold]
    fn from(fault: Fault) -> Self {
        Self::new(ErrorKind::Descriptor, fault.to_string()).with_fault(fault)
    }
}

impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        let kind = match error.kind() {
            ErrorKind::InvalidParameter => io::ErrorKind::InvalidInput,
            ErrorKind::Timeout => io::ErrorKind::TimedOut,
            ErrorKind::Rejected | ErrorKind::NoMatch => io::ErrorKind::ConnectionRefused,
            ErrorKind::NotReachable => io::ErrorKind::HostUnreachable,
            _ => match error.fault() {
                Some(Fault::Flushed | Fault::Partial | Fault::Transport) => {
                    io::ErrorKind::ConnectionAborted
                }
                Some(Fault::RdmaProtection) => io::ErrorKind::PermissionDenied,
                _ => io::ErrorKind::Other,
            },
        };
        Self::new(kind, error)
    }
}

/// Makes an error, for libvipl's checks of its arguments.
#[cold]
pub fn error(kind: ErrorKind, message: &str) -> Error {
    Error::new(kind, message)
}

/// The hashes of the warnings given so far.
static WARNINGS: PerProcess<Lock<FxHashSet<u64>>> = PerProcess::new();

/// Whether `warn_once` has been given this text.
#[cfg(feature = "stderr-log")]
pub(crate) fn has_warned(message: &str) -> bool {
    WARNINGS.get().lock().contains(&FxBuildHasher.hash_one(message))
}

/// Whether this text has not been a warning yet. From now on it has. Forgetting one would let a loop
/// repeat it without end, so once there is no room to remember, none is new.
pub(crate) fn is_new_warning(message: &str) -> bool {
    const REMEMBERED: usize = 10_000;
    let mut seen = WARNINGS.get().lock();
    let is_new = seen.len() < REMEMBERED && seen.insert(FxBuildHasher.hash_one(message));
    let is_last = is_new && seen.len() == REMEMBERED;
    drop(seen);
    if is_last {
        tracing::warn!(target: "vipl::error", "further warnings are logged only with VIPL_LOG=debug");
    }
    is_new
}

/// The cause of a warning has passed, so its return is news. Says whether there had been one.
pub(crate) fn forget_warning(message: &str) -> bool {
    WARNINGS.get().lock().remove(&FxBuildHasher.hash_one(message))
}

/// Warns of each cause once, however often a program retries. Repeats are at the debug level.
macro_rules! warn_once {
    (target: $target:expr, $($format:tt)+) => {{
        let text = format!($($format)+);
        if $crate::via::error::is_new_warning(&text) {
            tracing::warn!(target: $target, "{text}")
        } else {
            tracing::debug!(target: $target, "{text}")
        }
    }};
    ($($format:tt)+) => {
        $crate::via::error::warn_once!(target: module_path!(), $($format)+)
    };
}
pub(crate) use warn_once;

/// An error that is reported to the NIC's error handler, since no descriptor can carry it.
#[doc(alias = "VIP_ERROR_CODE")]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorCode {
    /// A descriptor was misaligned, or outside the region named for it.
    #[doc(alias = "VIP_ERROR_POST_DESC")]
    PostDescriptor = 0,
    /// The connection is gone, and the VI is in the Error state.
    #[doc(alias = "VIP_ERROR_CONN_LOST")]
    ConnectionLost = 1,
    /// A message was dropped because no receive was posted.
    #[doc(alias = "VIP_ERROR_RECVQ_EMPTY")]
    RecvQueueEmpty = 2,
    /// A work queue was full.
    #[doc(alias = "VIP_ERROR_VI_OVERRUN")]
    ViOverrun = 3,
    /// The peer's RDMA write was refused.
    #[doc(alias = "VIP_ERROR_RDMAW_PROT")]
    RdmaWriteProtection = 4,
    /// The peer's RDMA write was cut short.
    #[doc(alias = "VIP_ERROR_RDMAW_ABORT")]
    RdmaWriteAborted = 6,
    /// The peer's RDMA read was refused.
    #[doc(alias = "VIP_ERROR_RDMAR_PROT")]
    RdmaReadProtection = 7,
    /// A descriptor's own memory was deregistered before its status could be written.
    #[doc(alias = "VIP_ERROR_COMP_PROT")]
    CompletionProtection = 8,
    /// The RDMA device failed or was removed.
    #[doc(alias = "VIP_ERROR_CATASTROPHIC")]
    Catastrophic = 10,
}

impl fmt::Display for ErrorCode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::PostDescriptor => "a descriptor could not be posted; the log says why",
            Self::ConnectionLost => "the connection is lost",
            Self::RecvQueueEmpty => "a message was dropped because no receive was posted",
            Self::ViOverrun => "a work queue is full",
            Self::RdmaWriteProtection => "an RDMA write was refused: check its handle and range, the tag, and the enable bits of the VI and the region",
            Self::RdmaWriteAborted => "an RDMA write was cut short",
            Self::RdmaReadProtection => "an RDMA read was refused: check its handle and range, the tag, and the enable bits of the VI and the region",
            Self::CompletionProtection => "a posted descriptor's own memory was deregistered or given another tag",
            Self::Catastrophic => "the RDMA device failed or was removed",
        })
    }
}
