//! The pipe. A message holds whole records, each behind its length, and bulk bytes as they are. The
//! TCP socket of the handshake stays open, and its hang-up is the news of death.

use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::address::PairName;
use super::buffers::{SMALL, Window};
use super::rail::Rail;
use super::worker::IfBusy;
use crate::os::park::Deadline;
use crate::os::poller::{QUIET, Watched};
use crate::os::socket::{Socket, would_block};
use crate::os::span::{Cursor, Span};
use crate::os::sync::back_off;
use crate::transport::NetworkPipe;
use crate::transport::direct::{
    Direct, DirectAccess, Grant, KeyExchange, Protection, RemoteKey, Transfer,
};
use crate::transport::pipe::{Batched, Failure, Interest, Pipe, RecordFlags};
use crate::via::region::MemHandle;

const PREFIX: usize = 4;

/// How many messages one call copies, so that it returns to other work.
const MESSAGES_PER_CALL: usize = 2 * Window::FULL.credits;

/// The longest that a revocation waits for the device, which gives up by itself before then.
const LANDING: Duration = Duration::from_secs(5);

pub(super) struct VerbsPipe {
    rail: Rail,
    socket: Watched<Arc<Socket>>,
    /// The room that `reserve` gave, and the length of what `peek` did, each with its prefix.
    reserved: Span,
    peeked: usize,
    /// Set once all the input from before a failure has been read.
    failure: Option<Failure>,
}

impl VerbsPipe {
    pub(super) fn new(rail: Rail, socket: Watched<Arc<Socket>>) -> Self {
        Self { rail, socket, reserved: Span::EMPTY, peeked: 0, failure: None }
    }

    #[inline]
    fn room(&mut self, least: usize, wanted: usize) -> Option<Span> {
        self.rail.messages.room(least, wanted).or_else(|| {
            self.rail.collect(IfBusy::Skip);
            self.rail.messages.room(least, wanted)
        })
    }

    /// What is left of the oldest message.
    #[inline]
    fn input(&mut self) -> Option<Span> {
        self.rail.messages.input().or_else(|| {
            self.rail.collect(IfBusy::Skip);
            if self.rail.messages.failure.is_some() {
                self.check_exhausted();
            }
            self.rail.messages.input()
        })
    }

    #[cold]
    fn check_exhausted(&mut self) {
        self.rail.collect(IfBusy::Wait);
        if self.rail.messages.input().is_none() {
            self.failure = self.rail.messages.failure;
        }
    }

    fn fail(&mut self, failure: Failure) {
        self.rail.messages.failure.get_or_insert(failure);
    }
}

impl Pipe for VerbsPipe {
    /// Any record fits the one buffer that the connection is sure to get.
    fn record_limit(&self) -> usize {
        SMALL - PREFIX
    }

    fn is_cheap_to_poll(&self) -> bool {
        false
    }

    fn reserve(&mut self, len: usize) -> Option<Span> {
        self.reserved = self.room(PREFIX + len, PREFIX + len)?;
        Some(self.reserved.skip(PREFIX).take(len))
    }

    fn commit(&mut self, len: usize, _: RecordFlags) {
        // SAFETY: `reserve` found the room.
        unsafe { self.reserved.pointer().cast::<u32>().write_unaligned((len as u32).to_le()) };
        self.rail.messages.fill(PREFIX + len);
    }

    unsafe fn write_bulk(&mut self, from: &mut Cursor) {
        for _ in 0..MESSAGES_PER_CALL {
            let wanted @ 1.. = from.remaining() else { return };
            let Some(room) = self.room(1, wanted) else { return };
            // SAFETY: the room is ours, and the caller vouches for `from`.
            self.rail.messages.fill(unsafe { from.gather(room) });
        }
    }

    fn flush(&mut self) {
        self.rail.messages.flush();
    }

    fn peek(&mut self) -> Option<Span> {
        let rest = self.input()?;
        // SAFETY: the device is done with the buffer, and the prefix lies within the message.
        let read = || u32::from_le(unsafe { rest.pointer().cast::<u32>().read_unaligned() });
        self.peeked = PREFIX + if rest.len >= PREFIX { read() as usize } else { 0 };
        if self.peeked > rest.len {
            self.fail(Failure::Malformed);
            self.failure = Some(Failure::Malformed);
            return None;
        }
        Some(rest.take(self.peeked).skip(PREFIX))
    }

    fn consume(&mut self, _: bool) {
        self.rail.messages.advance(self.peeked);
    }

    unsafe fn read_bulk(&mut self, into: &mut Cursor) {
        for _ in 0..MESSAGES_PER_CALL {
            let Some(rest) = (into.remaining() != 0).then(|| self.input()).flatten() else {
                return;
            };
            // SAFETY: the device is done with the buffer, and the caller vouches for `into`.
            self.rail.messages.advance(unsafe { into.scatter(rest) });
        }
    }

    fn failure(&self) -> Option<Failure> {
        self.failure
    }

    /// Room and departure both come with a completion.
    fn arm(&mut self, _: Interest) -> bool {
        self.rail.member.arm();
        true
    }

    fn on_event(&mut self) {
        let failure = match self.socket.receive(&mut [0]) {
            Err(error) if would_block(&error) => return,
            Ok(1..) => Failure::Malformed,
            Err(error) if error.kind() != io::ErrorKind::ConnectionReset => Failure::Silent,
            Ok(0) | Err(_) => Failure::HungUp,
        };
        self.fail(failure);
        self.socket.watch(QUIET);
    }

    fn handle_timeout(&mut self, _: Instant) -> Deadline {
        None
    }

    fn linger(&mut self) -> usize {
        if self.socket.has_hung_up() {
            self.fail(Failure::HungUp);
        }
        for _ in 0..MESSAGES_PER_CALL {
            let Some(rest) = self.input() else { break };
            self.rail.messages.advance(rest.len);
        }
        (self.written() - self.rail.messages.completed()) as usize
    }
}

impl Batched for VerbsPipe {
    fn has_read_ahead(&mut self) -> bool {
        self.rail.messages.input().is_some()
    }

    fn keeps_time(&self) -> bool {
        false
    }

    fn is_slow_to_depart(&self) -> bool {
        false
    }

    fn written(&self) -> u64 {
        self.rail.messages.written()
    }

    fn departed(&mut self) -> u64 {
        self.rail.collect(IfBusy::Skip);
        self.rail.messages.completed()
    }
}

impl DirectAccess for VerbsPipe {
    unsafe fn start(&mut self, transfer: &Transfer<'_>) -> Direct {
        // SAFETY: as the caller promises.
        unsafe { self.rail.start(transfer) }
    }

    fn relies_on(&self, region: MemHandle) -> bool {
        self.rail.relies_on(region)
    }

    /// A transfer that is cut off might be repeated though it has landed, so it is waited for.
    fn revoke(&mut self, region: Option<MemHandle>) {
        let (began, mut tries) = (Instant::now(), 0);
        while self.rail.initiator.is_touching(region)
            && self.rail.messages.failure.is_none()
            && !self.socket.has_hung_up()
            && began.elapsed() < LANDING
        {
            self.rail.collect(IfBusy::Wait);
            back_off(&mut tries);
        }
        self.rail.revoke(region);
    }
}

impl KeyExchange for VerbsPipe {
    fn set_protection(&mut self, protection: Option<Protection>) {
        self.rail.set_protection(protection);
    }

    fn outcome(&mut self) -> Option<bool> {
        self.rail.initiator.outcome().or_else(|| {
            self.rail.collect(IfBusy::Skip);
            self.rail.initiator.outcome()
        })
    }

    fn answer(&mut self, question: u32, grant: Option<Grant>) -> RemoteKey {
        grant.and_then(|grant| self.rail.answer(PairName(question), grant)).unwrap_or_default()
    }

    fn learn(&mut self, key: RemoteKey) {
        self.rail.learn(key);
    }

    fn revoke_receive(&mut self) {
        self.rail.revoke_receive(None);
    }
}

impl NetworkPipe for VerbsPipe {
    fn key_exchange(&mut self) -> Option<&mut dyn KeyExchange> {
        Some(self)
    }

    fn disarm(&mut self) {
        self.rail.member.disarm();
    }
}

impl Drop for VerbsPipe {
    fn drop(&mut self) {
        self.socket.end_output();
    }
}
