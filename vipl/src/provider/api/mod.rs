//! The calls, by handle: a file for each kind of object, and for what spans several.

pub(super) mod connect;
pub(super) mod cq;
pub(super) mod disconnect;
pub(super) mod host_info;
pub(super) mod listen;
pub(super) mod memory;
pub(super) mod name_service;
pub(super) mod nic;
pub(super) mod poll;
pub(super) mod ptag;
pub(super) mod srq;
pub(super) mod stats;
pub(super) mod suspend;
pub(super) mod teardown;
pub(super) mod vi;
pub(super) mod work;
