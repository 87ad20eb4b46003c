//! What an object needs of its NIC handle. It leaves out the tables, whose mutex must never be taken
//! under an object's lock.

use std::sync::Arc;
use std::time::Instant;

use super::device::Device;
use super::handlers::{ErrorQueue, HandlerThreads};
use crate::link::endpoint::Leniency;
use crate::os::sync::Lock;
use crate::via::handle::Handle;

pub(crate) struct NicContext {
    pub(crate) nic: Handle,
    pub(crate) device: Arc<Device>,
    pub(crate) leniency: Leniency,
    pub(crate) errors: Arc<ErrorQueue>,
    pub(crate) threads: HandlerThreads,
    /// When a VI whose peer has left was last found to hold a message.
    pub(crate) last_unread: Lock<Option<Instant>>,
}
