//! An event queue: the news of connections, and what the program itself has written there.

use std::collections::VecDeque;
use std::sync::Arc;

use parking_lot::Mutex;
use vipl::runtime::libfabric::Info;

use crate::error::{AGAIN, Errno, Result};
use crate::signal::Signal;

/// The address of an endpoint's `fid`, and the program's context for that endpoint.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Source {
    pub fid: usize,
    pub context: usize,
}

pub enum Event {
    /// `FI_CONNREQ`, which alone has an `info`, `FI_CONNECTED` or `FI_SHUTDOWN`.
    Connection {
        kind: u32,
        source: Source,
        info: Option<Info>,
        data: Vec<u8>,
    },
    /// A connection could not be made. The data is that of a rejection.
    Failure {
        error: Errno,
        source: Source,
        data: Vec<u8>,
    },
    Written {
        kind: u32,
        bytes: Vec<u8>,
    },
}

impl Event {
    fn is_from(&self, fid: usize) -> bool {
        match self {
            Self::Connection { source, .. } | Self::Failure { source, .. } => source.fid == fid,
            Self::Written { .. } => false,
        }
    }
}

pub struct Events {
    queue: Mutex<VecDeque<Event>>,
    /// It is raised while the queue is not empty.
    pub signal: Option<Arc<Signal>>,
}

impl Events {
    pub fn new(signal: Option<Arc<Signal>>) -> Self {
        Self { queue: Mutex::default(), signal }
    }

    fn change<T>(&self, work: impl FnOnce(&mut VecDeque<Event>) -> T) -> T {
        let mut queue = self.queue.lock();
        let was_empty = queue.is_empty();
        let result = work(&mut queue);
        match (&self.signal, was_empty, queue.is_empty()) {
            (Some(signal), true, false) => signal.raise(),
            (Some(signal), false, true) => signal.lower(),
            _ => {}
        }
        result
    }

    pub fn push(&self, event: Event) {
        self.change(|queue| queue.push_back(event));
    }

    pub fn is_empty(&self) -> bool {
        self.queue.lock().is_empty()
    }

    /// Shows the oldest event to `read`, and removes it unless that fails or this is only a peek.
    pub fn read<T>(&self, is_peek: bool, read: impl FnOnce(&mut Event) -> Result<T>) -> Result<T> {
        self.change(|queue| {
            let result = read(queue.front_mut().ok_or(AGAIN)?)?;
            if !is_peek {
                queue.pop_front();
            }
            Ok(result)
        })
    }

    /// Takes out the events of an endpoint that is closing, as they point to it.
    pub fn withdraw(&self, fid: usize) -> VecDeque<Event> {
        self.change(|queue| {
            let withdrawn;
            (withdrawn, *queue) = queue.drain(..).partition(|event| event.is_from(fid));
            withdrawn
        })
    }
}
