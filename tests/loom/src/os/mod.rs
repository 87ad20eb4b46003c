//! What the library's `os` module offers, built on loom.

pub(crate) mod mapping;
pub(crate) mod span;
pub(crate) mod sync;
