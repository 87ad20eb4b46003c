//! What the names and addresses of hosts, devices and jobs stand for.

pub(crate) mod address;
pub(crate) mod device;
pub(crate) mod hosts;
pub(super) mod launcher;
pub(crate) mod resolver;
