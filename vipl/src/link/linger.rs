//! A closed link's last output, and the wait for it to arrive. This touches none of the program's
//! memory.

use std::time::{Duration, Instant};

use super::frame::Header;
use crate::os::span::Cursor;
use crate::transport::AnyPipe;

/// A disconnect waits for its peer this long without progress, and this long in all.
const WITHOUT_PROGRESS: Duration = Duration::from_secs(1);
const IN_ALL: Duration = Duration::from_secs(3);

#[derive(Clone, Copy, Debug)]
pub(crate) struct DrainTimeout {
    began: Instant,
    progress: (u64, Instant),
}

impl DrainTimeout {
    pub(crate) fn new() -> Self {
        let now = Instant::now();
        Self { began: now, progress: (0, now) }
    }

    /// Any change in `mark` is progress.
    pub(crate) fn has_expired(&mut self, mark: u64) -> bool {
        let now = Instant::now();
        if mark != self.progress.0 {
            self.progress = (mark, now);
        }
        now - self.progress.1 >= WITHOUT_PROGRESS || now - self.began >= IN_ALL
    }
}

pub(crate) struct Linger {
    pub(super) pipe: AnyPipe,
    /// The rest of the frame that was being written, and the memory that holds it.
    pub(super) rest: (Cursor, Vec<u8>),
    pub(super) last: Option<Header>,
    pub(super) timeout: DrainTimeout,
}

impl Linger {
    /// Says whether the pipe can now be dropped. Call it every millisecond or so until then.
    pub(crate) fn advance(&mut self) -> bool {
        let rest = &mut self.rest.0;
        if rest.remaining() != 0 {
            // SAFETY: the bytes are our own.
            unsafe { self.pipe.write_bulk(rest) };
        }
        if rest.remaining() == 0 {
            self.last.take_if(|last| last.put_with(&mut *self.pipe, &[]));
        }
        self.pipe.flush();
        let pending = self.pipe.linger() + rest.remaining() + usize::from(self.last.is_some());
        pending == 0 || self.pipe.failure().is_some() || self.timeout.has_expired(pending as u64)
    }

    pub(crate) fn on_event(&mut self) {
        self.pipe.on_event();
    }
}
