//! libfabric's error codes. A code says little, so its cause goes to libfabric's log.

use std::ffi::c_int;
use std::fmt::Display;
use std::io;

use vipl::runtime::libfabric::{FI_EOPBADSTATE, FI_EOTHER, FI_ETRUNC, FI_LOG_WARN};
use vipl::{ErrorKind, Fault};

use crate::library::log;

/// A positive error code.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Errno(pub c_int);

pub type Result<T> = std::result::Result<T, Errno>;

pub const AGAIN: Errno = Errno(libc::EAGAIN);

#[cold]
pub fn refusal(code: c_int, why: impl Display) -> Errno {
    log(FI_LOG_WARN, why);
    Errno(code)
}

impl From<vipl::Error> for Errno {
    #[cold]
    fn from(error: vipl::Error) -> Self {
        let code = match error.kind() {
            ErrorKind::InvalidParameter => libc::EINVAL,
            ErrorKind::Resource => libc::ENOMEM,
            ErrorKind::Timeout => libc::ETIMEDOUT,
            ErrorKind::Rejected | ErrorKind::NoMatch => libc::ECONNREFUSED,
            ErrorKind::NotReachable => libc::EHOSTUNREACH,
            ErrorKind::InvalidState => FI_EOPBADSTATE,
            _ => FI_EOTHER,
        };
        refusal(code, error)
    }
}

impl From<io::Error> for Errno {
    fn from(error: io::Error) -> Self {
        refusal(error.raw_os_error().unwrap_or(FI_EOTHER), error)
    }
}

impl From<rustix::io::Errno> for Errno {
    fn from(error: rustix::io::Errno) -> Self {
        io::Error::from(error).into()
    }
}

/// The `err` of a completion that has failed.
pub fn code_of(fault: Fault) -> c_int {
    match fault {
        Fault::Flushed => libc::ECANCELED,
        Fault::Partial | Fault::Transport => libc::ECONNRESET,
        Fault::Length => FI_ETRUNC,
        Fault::Protection | Fault::RdmaProtection => libc::EACCES,
        _ => libc::EIO,
    }
}
