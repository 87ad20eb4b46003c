//! The result of a look for a record that makes no call.

use crate::os::span::Span;

/// What is at a reader's position.
pub(crate) enum Found {
    Nothing,
    Record(Span),
    /// It takes a full `peek` to tell.
    Unknown,
}
