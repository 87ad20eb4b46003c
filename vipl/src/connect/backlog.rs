//! Where the connection manager leaves connection requests for a waiter.

use std::collections::VecDeque;
use std::sync::Arc;

use super::id::Id;
use super::names::address::{Address, Discriminator};
use crate::os::park::PendingWakers;
use crate::os::readiness::Readiness;
use crate::os::sync::Lock;
use crate::via::attributes::ViAttributes;
use crate::via::error::Error;

/// A request that has not been accepted or rejected.
#[derive(Clone, Debug)]
pub(crate) struct ConnectRequest {
    pub(crate) id: Id,
    pub(crate) from: Address,
    pub(crate) attributes: ViAttributes,
}

#[derive(Debug, Default)]
pub(crate) struct Contents {
    pub(crate) requests: VecDeque<ConnectRequest>,
    /// How many more it takes: 1 for a single wait, and 0 once it is closed.
    pub(crate) room: usize,
    /// The connection manager has taken it on, and has handed over any request that was waiting.
    pub(crate) is_attached: bool,
    /// Reported once, to whoever waits next.
    pub(crate) failure: Option<Error>,
    /// Nobody was waiting when `failure` came, so its cause may have passed. If not, it comes again.
    pub(crate) failure_may_be_over: bool,
    /// Why other hosts cannot reach it.
    pub(crate) port_failure: Option<Error>,
    pub(crate) readiness: Readiness,
}

#[derive(Debug)]
pub(crate) struct Backlog {
    pub(crate) discriminator: Discriminator,
    contents: Lock<Contents>,
}

impl Backlog {
    pub(crate) fn new(discriminator: Discriminator, room: usize) -> Arc<Self> {
        Arc::new(Self {
            discriminator,
            contents: Lock::new(Contents { room, ..Contents::default() }),
        })
    }

    pub(crate) fn with<T>(&self, work: impl FnOnce(&mut Contents) -> T) -> T {
        work(&mut self.contents.lock())
    }

    pub(super) fn has_room(&self) -> bool {
        self.with(|contents| contents.room != 0)
    }

    /// Says whether there was room.
    pub(super) fn push(&self, request: ConnectRequest) -> bool {
        self.update(|contents| {
            let Some(room) = contents.room.checked_sub(1) else { return false };
            contents.room = room;
            contents.requests.push_back(request);
            true
        })
    }

    /// The client has given up. A single wait keeps the request, since it has no room for another.
    pub(super) fn withdraw(&self, id: Id) {
        self.with(|contents| contents.requests.retain(|it| it.id != id || contents.room == 0));
    }

    /// Fails the current or next wait.
    pub(super) fn report(&self, error: &Error) {
        self.update(|contents| {
            contents.failure = Some(error.clone());
            contents.failure_may_be_over = !contents.readiness.has_waiters();
        });
    }

    /// The manager has taken it on. A `failure` fails the next wait.
    pub(super) fn on_attached(&self, port_failure: Option<Error>, failure: Option<Error>) {
        self.update(|contents| {
            contents.port_failure = port_failure;
            contents.is_attached = true;
            contents.failure_may_be_over = false;
            contents.failure = contents.failure.take().or(failure);
        });
    }

    /// Like `with`, and then wakes whoever waits if there is something to see.
    pub(crate) fn update<T>(&self, work: impl FnOnce(&mut Contents) -> T) -> T {
        let mut woken = PendingWakers::default();
        self.with(|contents| {
            let result = work(contents);
            if contents.requests.is_empty() && contents.failure.is_none() {
                contents.readiness.nudge(&mut woken);
            } else {
                contents.readiness.raise(&mut woken);
            }
            result
        })
    }
}
