//! The provider's objects that several public handles own together. Each is destroyed with its last
//! owner.

pub(crate) mod nic;
pub(crate) mod vi;
