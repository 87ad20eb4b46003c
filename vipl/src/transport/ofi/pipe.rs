//! The pipe. A message holds whole records, each behind its length, and bulk bytes as they are. The
//! TCP socket of the handshake stays open, and its hang-up is the news of death.

use std::io;
use std::sync::Arc;
use std::time::Instant;

use super::channel::Channel;
use super::stall::{StallWatch, Verdict};
use super::window::WINDOW;
use super::worker::PAYLOAD;
use crate::os::park::Deadline;
use crate::os::poller::{QUIET, Watched};
use crate::os::socket::{Socket, would_block};
use crate::os::span::{Cursor, Span};
use crate::transport::NetworkPipe;
use crate::transport::pipe::{Batched, Failure, Interest, Pipe, RecordFlags};

const PREFIX: usize = 4;

/// How many messages one call copies, so that it returns to other work.
const MESSAGES_PER_CALL: u64 = 2 * WINDOW;

/// The only bytes on the socket. See `stall`.
const QUESTION: u8 = b'?';
const ANSWER: u8 = b'!';

pub(super) struct OfiPipe {
    channel: Channel,
    socket: Watched<Arc<Socket>>,
    /// The room that `reserve` gave, and the length of what `peek` did, each with its prefix.
    reserved: Span,
    peeked: usize,
    stall: StallWatch,
    /// Set once all the input from before a failure has been read.
    failure: Option<Failure>,
}

impl OfiPipe {
    pub(super) fn new(channel: Channel, socket: Watched<Arc<Socket>>) -> Self {
        let stall = StallWatch::default();
        Self { channel, socket, reserved: Span::EMPTY, peeked: 0, stall, failure: None }
    }

    #[inline]
    fn input(&mut self, is_waiting: bool) -> Option<Span> {
        if self.failure.is_some() {
            return None;
        }
        self.channel.input(is_waiting).inspect_err(|&failure| self.failure = Some(failure)).ok()?
    }

    fn read_socket(&mut self) -> Result<(), Failure> {
        let mut byte = [0];
        match (self.socket.receive(&mut byte), byte) {
            (Ok(1), [QUESTION]) => _ = self.socket.send(&[ANSWER]),
            (Ok(1), [ANSWER]) => self.stall.on_answer(),
            (Ok(1..), _) => return Err(Failure::Malformed),
            (Err(error), _) if would_block(&error) => {}
            (Err(error), _) if error.kind() != io::ErrorKind::ConnectionReset => {
                return Err(Failure::of_this_side(&error).unwrap_or(Failure::Silent));
            }
            (Ok(0) | Err(_), _) => return Err(Failure::HungUp),
        }
        Ok(())
    }
}

impl Pipe for OfiPipe {
    fn record_limit(&self) -> usize {
        PAYLOAD - PREFIX
    }

    fn reserve(&mut self, len: usize) -> Option<Span> {
        self.reserved = self.channel.room(PREFIX + len)?;
        Some(self.reserved.skip(PREFIX).take(len))
    }

    fn commit(&mut self, len: usize, _: RecordFlags) {
        // SAFETY: `reserve` found the room.
        unsafe { self.reserved.copy_from(Span::of(&(len as u32).to_le_bytes())) };
        self.channel.fill(PREFIX + len);
    }

    unsafe fn write_bulk(&mut self, from: &mut Cursor) {
        while from.remaining() != 0
            && let Some(room) = self.channel.room(1)
        {
            // SAFETY: the room is ours, and the caller vouches for `from`.
            self.channel.fill(unsafe { from.gather(room) });
        }
    }

    fn flush(&mut self) {
        self.channel.flush();
    }

    fn peek(&mut self) -> Option<Span> {
        let (rest, mut prefix) = (self.input(true)?, [0; PREFIX]);
        // SAFETY: the provider is done with the buffer.
        unsafe { Span::of_mut(&mut prefix).copy_from(rest) };
        self.peeked = PREFIX + u32::from_le_bytes(prefix) as usize;
        if self.peeked > rest.len {
            self.failure = Some(Failure::Malformed);
            return None;
        }
        Some(rest.take(self.peeked).skip(PREFIX))
    }

    fn consume(&mut self, _: bool) {
        self.channel.advance(self.peeked);
    }

    unsafe fn read_bulk(&mut self, into: &mut Cursor) {
        for _ in 0..MESSAGES_PER_CALL {
            if into.remaining() == 0 {
                return;
            }
            let Some(rest) = self.input(false) else { return };
            // SAFETY: the provider is done with the buffer, and the caller vouches for `into`.
            self.channel.advance(unsafe { into.scatter(rest) });
        }
    }

    fn is_cheap_to_poll(&self) -> bool {
        false
    }

    fn failure(&self) -> Option<Failure> {
        self.failure
    }

    /// Room and departure both come with a message of the peer's.
    fn arm(&mut self, _: Interest) -> bool {
        self.channel.arm();
        true
    }

    fn on_event(&mut self) {
        if let Err(failure) = self.read_socket() {
            self.channel.fail(failure);
            self.socket.watch(QUIET);
        }
    }

    fn handle_timeout(&mut self, now: Instant) -> Deadline {
        let acknowledged = Some(self.departed()).filter(|&count| count < self.written());
        match self.stall.check(now, acknowledged, || self.socket.unacknowledged() == 0) {
            Verdict::Idle => None,
            Verdict::Wait(until) => Some(until),
            Verdict::Ask(until) => {
                let _ = self.socket.send(&[QUESTION]);
                Some(until)
            }
            Verdict::Lost(failure) => {
                self.channel.fail(failure);
                Some(now)
            }
        }
    }

    fn linger(&mut self) -> usize {
        self.on_event();
        for _ in 0..MESSAGES_PER_CALL {
            let Some(rest) = self.input(true) else { break };
            self.channel.advance(rest.len);
        }
        (self.written() - self.departed()) as usize
    }
}

/// Positions count messages.
impl Batched for OfiPipe {
    fn has_read_ahead(&mut self) -> bool {
        self.channel.has_input()
    }

    fn keeps_time(&self) -> bool {
        false
    }

    fn is_slow_to_depart(&self) -> bool {
        false
    }

    fn written(&self) -> u64 {
        self.channel.written()
    }

    fn departed(&mut self) -> u64 {
        self.channel.departed()
    }
}

impl NetworkPipe for OfiPipe {
    fn disarm(&mut self) {
        self.channel.disarm();
    }
}

impl Drop for OfiPipe {
    fn drop(&mut self) {
        self.socket.end_output();
    }
}
