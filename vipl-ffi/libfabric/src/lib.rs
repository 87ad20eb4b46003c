//! The libfabric provider `vipl`: connected endpoints with messages and RMA, on which libfabric's
//! `ofi_rxm` builds what MPI needs. docs/mpi.md says how to use it.
//!
//! | libfabric | vipl |
//! |---|---|
//! | domain | a NIC handle with one protection tag |
//! | endpoint | a VI with reliable delivery, whose messages wait for receives |
//! | passive endpoint | a listener, whose discriminator is the port of its address |
//! | completion queue | a CQ |
//! | memory descriptor, key | the memory handle |
//!
//! `api` has the functions that libfabric calls, and handles the program's pointers.

mod api;
mod completions;
mod connect;
mod domain;
mod endpoint;
mod error;
mod events;
mod executor;
mod library;
mod nic;
mod signal;
mod slots;
mod transfer;

pub use api::fi_prov_ini;

/// As in libvipl, a lack of memory gives errors and does not abort the program.
#[global_allocator]
static ALLOCATOR: vipl::runtime::Allocator = vipl::runtime::Allocator;
