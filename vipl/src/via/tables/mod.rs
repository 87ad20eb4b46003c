//! The tables by which the data path finds an object or a region without taking the NIC mutex.

pub(crate) mod pins;
pub(crate) mod slots;
