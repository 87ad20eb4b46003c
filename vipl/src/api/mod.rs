//! The safe Rust API, on top of the provider. It has a file for each public noun. `live` and `task`
//! are its private machinery.

pub(crate) mod batch;
pub(crate) mod connection;
pub(crate) mod cq;
pub(crate) mod descriptor;
pub(crate) mod listener;
mod live;
pub(crate) mod memory;
pub(crate) mod nic;
pub(crate) mod nic_builder;
pub(crate) mod queues;
pub(crate) mod refused;
pub(crate) mod shared;
pub(crate) mod srq;
pub(crate) mod stream;
pub(crate) mod suspend;
mod task;
pub(crate) mod vi;
