//! VIA's vocabulary: what the provider, the links and the transports all speak of.

pub(crate) mod atomic;
pub(crate) mod attributes;
pub(crate) mod close_reason;
pub(crate) mod descriptor;
pub(crate) mod encrypt;
pub(crate) mod error;
pub(crate) mod handle;
pub mod limits;
pub(crate) mod path;
pub(crate) mod queue;
pub(crate) mod region;
pub(crate) mod stats;
pub(crate) mod status;
pub(crate) mod tables;
