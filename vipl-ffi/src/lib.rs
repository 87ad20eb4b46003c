//! libvipl: the C interface of the Virtual Interface Architecture, VIPL 1.0.
//!
//! From Rust, these are the same calls and types as in `vipl.h` and `vipl_ext.h`, and the manual
//! pages describe them. Prefer the safe API of the `vipl` crate, unless you are porting C.
//!
//! # Safety
//!
//! Every function has the same contract. A handle may be any value, but not one that names an
//! object of the safe API. A pointer is null, or points to
//! what its manual page says, with room for what is written there. Registered memory stays mapped
//! while a posted descriptor or a peer's RDMA names it. A handler may be called on another thread.

#![allow(non_snake_case, non_camel_case_types, reason = "the names are the standard's")]

mod boundary;
mod call;
mod connection;
mod constants;
mod cq;
mod last_error;
mod memory;
mod name_service;
mod nic;
mod srq;
#[cfg(feature = "standalone")]
mod standalone;
mod text;
mod tsan;
mod types;
mod vi;
mod work_queue;

pub use self::{
    connection::*, constants::*, cq::*, memory::*, name_service::*, nic::*, srq::*, text::*,
    types::*, vi::*, work_queue::*,
};
