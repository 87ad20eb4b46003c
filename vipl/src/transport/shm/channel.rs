//! What both halves of direct access work on. An active copy keeps it after its pipe has gone.

use std::sync::Arc;

use super::layout::Side;
use crate::os::mapping::Mapping;
use crate::os::socket::Socket;

pub(super) struct Channel {
    pub(super) memory: Arc<Mapping>,
    pub(super) socket: Arc<Socket>,
    pub(super) side: Side,
}
