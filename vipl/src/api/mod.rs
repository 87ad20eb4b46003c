//! The safe Rust API, on top of the provider.

mod close;
pub(crate) mod cq;
pub(crate) mod descriptor;
pub(crate) mod listener;
pub(crate) mod memory;
pub(crate) mod nic;
pub(crate) mod nic_builder;
pub(crate) mod open_nic;
mod probe;
pub(crate) mod refused;
pub(crate) mod shared_vi;
pub(crate) mod split;
pub(crate) mod srq;
pub(crate) mod stream;
pub(crate) mod suspend;
pub(crate) mod task;
pub(crate) mod transfer;
pub(crate) mod vi;
pub(crate) mod vi_id;
mod work_queue;
