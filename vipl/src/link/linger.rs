//! A closed link's last output, and the wait for it to arrive. This touches none of the program's
//! memory.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use super::frame::{HEADER, Header};
use crate::os::span::{Cursor, Span};
use crate::transport::AnyPipe;

/// A disconnect waits for its peer this long without progress, and this long in all.
const WITHOUT_PROGRESS: Duration = Duration::from_secs(1);
pub(crate) const LONGEST_DRAIN: Duration = Duration::from_secs(3);

#[derive(Clone, Copy, Debug)]
pub(crate) struct DrainTimeout {
    began: Instant,
    progress: (u64, Instant),
    /// The program has aborted the connection, so nothing more is sent or waited for.
    pub(crate) is_aborted: bool,
}

impl DrainTimeout {
    pub(crate) fn new() -> Self {
        let now = Instant::now();
        Self { began: now, progress: (0, now), is_aborted: false }
    }

    /// Any change in `mark` is progress.
    pub(crate) fn has_expired(&mut self, mark: u64) -> bool {
        let now = Instant::now();
        if mark != self.progress.0 {
            self.progress = (mark, now);
        }
        self.is_aborted
            || now - self.progress.1 >= WITHOUT_PROGRESS
            || now - self.began >= LONGEST_DRAIN
    }
}

/// What a closed link has still to write, in memory of the library's own.
#[derive(Default)]
pub(crate) struct LastFrames {
    /// The rest of the frame that is being written, and the memory that holds it.
    pub(super) rest: (Cursor, Vec<u8>),
    /// The frames after that, each with its payload.
    pub(super) frames: VecDeque<(Header, Vec<u8>)>,
}

impl LastFrames {
    /// Writes as much as the pipe takes.
    fn write(&mut self, pipe: &mut AnyPipe) {
        loop {
            let (cursor, memory) = &mut self.rest;
            if cursor.remaining() != 0 {
                // SAFETY: the bytes are our own.
                unsafe { pipe.write_bulk(cursor) };
            }
            let Some((header, payload)) = self.frames.front_mut() else { return };
            let fits = HEADER + payload.len() <= pipe.record_limit();
            let inline = if fits { &payload[..] } else { &[] };
            if cursor.remaining() != 0 || !header.put_with(&mut **pipe, inline) {
                return;
            }
            if !fits {
                *memory = std::mem::take(payload);
                cursor.clear();
                cursor.push(Span::of(memory));
            }
            self.frames.pop_front();
        }
    }
}

pub(crate) struct Linger {
    pipe: AnyPipe,
    output: LastFrames,
    timeout: DrainTimeout,
}

impl Linger {
    pub(crate) fn new(pipe: AnyPipe, output: LastFrames, timeout: DrainTimeout) -> Self {
        Self { pipe, output, timeout }
    }

    /// Says whether the pipe can now be dropped. Call it every millisecond or so until then.
    pub(crate) fn advance(&mut self) -> bool {
        self.output.write(&mut self.pipe);
        self.pipe.flush();
        let pending =
            self.pipe.linger() + self.output.rest.0.remaining() + self.output.frames.len();
        pending == 0 || self.pipe.failure().is_some() || self.timeout.has_expired(pending as u64)
    }

    pub(crate) fn abort(&mut self) {
        self.timeout.is_aborted = true;
    }

    pub(crate) fn on_event(&mut self) {
        self.pipe.on_event();
    }
}
