//! What the library's `os` module offers, built on loom.

#[path = "../../../../vipl/src/os/biased.rs"]
pub(crate) mod biased;
pub(crate) mod caller;
pub(crate) mod fence;
pub(crate) mod mapping;
pub(crate) mod span;
pub(crate) mod sync;
