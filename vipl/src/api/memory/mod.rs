//! Registered memory, and who owns it at each moment.

pub(crate) mod allocation;
pub(crate) mod buffer;
pub(crate) mod pool;
pub(crate) mod ptag;
pub(crate) mod region;
pub(crate) mod remote_address;
