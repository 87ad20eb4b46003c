//! libfabric's binary interface, for the `ofi` transport below vipl and the provider above it.
//!
//! It is declared here, so that building needs neither libfabric nor its headers. The declarations
//! are those of version 1.17: later versions only add fields at the ends of structures. A test in
//! tests/fabric holds every size, offset and constant against the headers.

#![allow(
    missing_docs,
    non_camel_case_types,
    reason = "the names are libfabric's, as is the manual"
)]

mod constants;
mod functions;
mod types;

pub use self::{constants::*, functions::*, types::*};
