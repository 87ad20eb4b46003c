//! Models that loom runs in every interleaving, and with every stale value that a load may see.
//!
//! They run the library's own source files. Only `os`, beneath those, is replaced.

#![cfg(test)]
#![allow(dead_code, reason = "the models use only a part of each of the library's files")]

mod models;
mod os;
mod transport {
    pub(crate) use crate::record;
}
mod via {
    pub(crate) use crate::handle;
}

#[path = "../../../vipl/src/transport/shm/doorbell.rs"]
mod doorbell;
#[path = "../../../vipl/src/transport/shm/grant_table.rs"]
mod grant_table;
#[path = "../../../vipl/src/via/handle.rs"]
pub(crate) mod handle;
#[path = "../../../vipl/src/transport/shm/pull_slot.rs"]
mod pull_slot;
#[path = "../../../vipl/src/transport/record.rs"]
pub(crate) mod record;
#[path = "../../../vipl/src/transport/shm/ring.rs"]
mod ring;
#[path = "../../../vipl/src/via/tables/slots.rs"]
mod slots;
#[path = "../../../vipl/src/os/span.rs"]
mod span;
