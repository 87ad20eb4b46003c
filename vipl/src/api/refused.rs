//! A failure that gives back what the call took.

use std::fmt;
use std::sync::Arc;

use crate::api::task::background;
use crate::via::error::Error;

/// A call took something by value and failed. This holds the reason, and the thing itself.
///
/// `?` turns it into an [`Error`] or an [`io::Error`](std::io::Error), and drops the thing.
///
/// ```
/// /// Gives the message back if it could not be sent.
/// fn try_send(vi: &mut vipl::Vi, message: Vec<u8>) -> Result<(), Vec<u8>> {
///     match vi.send(message) {
///         Ok(_) => Ok(()),
///         Err(refused) => Err(refused.into_inner().into_buffer().into_vec()),
///     }
/// }
/// ```
pub struct Refused<T> {
    value: T,
    error: Error,
}

impl<T> Refused<T> {
    pub(crate) fn new(value: T, error: Error) -> Self {
        Self { value, error }
    }

    /// Drops `value` if `result` is a success.
    pub(crate) fn unless(result: Result<(), Error>, value: T) -> Result<(), Self> {
        result.map_err(|error| Self::new(value, error))
    }

    /// Why the call failed.
    pub fn error(&self) -> &Error {
        &self.error
    }

    /// What the call took.
    pub fn into_inner(self) -> T {
        self.value
    }

    /// What the call took, and why it failed.
    pub fn into_parts(self) -> (T, Error) {
        (self.value, self.error)
    }
}

impl<T> fmt::Debug for Refused<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(&self.error, f)
    }
}

impl<T> fmt::Display for Refused<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&self.error, f)
    }
}

impl<T> std::error::Error for Refused<T> {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        self.error.source()
    }
}

impl<T> From<Refused<T>> for Error {
    fn from(refused: Refused<T>) -> Self {
        refused.error
    }
}

impl<T> From<Refused<T>> for std::io::Error {
    fn from(refused: Refused<T>) -> Self {
        refused.error.into()
    }
}

/// An object may be destroyed only through its last owner, since the others may have lent parts of it.
pub(crate) fn check_unshared<T>(owner: &Arc<T>, what: &str) -> Result<(), Error> {
    if Arc::strong_count(owner) > 1 {
        background::finish_teardown();
    }
    match Arc::strong_count(owner) - 1 {
        0 => Ok(()),
        others => Err(Error::resource(format!(
            "the {what} still has {others} other owners: clones, builders, or objects made with it"
        ))),
    }
}
