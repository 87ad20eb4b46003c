//! Where the connection manager leaves connection requests for a waiter.

use std::collections::VecDeque;
use std::sync::Arc;

use super::address::{Address, Discriminator};
use super::request::Id;
use crate::os::park::Wakeups;
use crate::os::readiness::Readiness;
use crate::os::sync::Lock;
use crate::via::attributes::ViAttributes;
use crate::via::error::Error;

/// A request that awaits a verdict.
#[derive(Clone, Debug)]
pub(crate) struct ConnectRequest {
    pub(crate) call: Id,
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
    /// Nobody was waiting when it came, so its cause may have passed. One that lasts comes again.
    pub(crate) failure_may_be_over: bool,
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

    /// Like `with`, and then wakes whoever waits if there is something to see.
    pub(crate) fn update<T>(&self, work: impl FnOnce(&mut Contents) -> T) -> T {
        let mut woken = Wakeups::default();
        self.with(|contents| {
            let result = work(contents);
            match contents.requests.is_empty() && contents.failure.is_none() {
                true => contents.readiness.nudge(&mut woken),
                false => contents.readiness.raise(&mut woken),
            }
            result
        })
    }
}
