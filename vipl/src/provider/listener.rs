//! Listeners, and the connection requests that they give to the program.

use std::sync::Arc;

use super::object::{Owner, object};
use crate::connect::backlog::{Backlog, ConnectRequest};
use crate::connect::request::Command;

pub(super) struct Listener {
    pub(super) owner: Owner,
    pub(super) backlog: Arc<Backlog>,
}

object!(child Listener, "listener");

impl Listener {
    /// Wakes its waiters. The caller has killed its handle, so that they find it closed.
    pub(super) fn close(&self) {
        self.backlog.update(|contents| {
            contents.room = 0;
            contents.readiness.drop_event();
        });
        self.owner.context.device.mailbox.command(Command::Unlisten(self.backlog.clone()));
    }
}

pub(super) struct Request {
    pub(super) owner: Owner,
    /// `None` once it has been accepted, which may be under the mutex of another NIC handle.
    pub(super) pending: Option<ConnectRequest>,
}

object!(child Request, "connection request");
