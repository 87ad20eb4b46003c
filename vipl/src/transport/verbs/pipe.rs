//! The pipe. A message holds whole records, each behind its length, and bulk bytes as they are. The
//! TCP socket of the handshake stays open, and its hang-up is the news of death.

use std::io;
use std::sync::Arc;
use std::time::Instant;

use super::address::PairName;
use super::buffers::{SMALL, Window};
use super::initiator::{Permission, PostedReceive};
use super::messages;
use super::rail::Rail;
use super::worker::IfBusy;
use crate::os::park::Deadline;
use crate::os::poller::{QUIET, Watched};
use crate::os::socket::{Socket, would_block};
use crate::os::span::{Cursor, Span};
use crate::transport::NetworkPipe;
use crate::transport::direct::{
    Arrival, Backlog, Direct, DirectAccess, Grant, KeyExchange, LARGE_TRANSFER, Opcode, Outcome,
    Protection, Question, ReceiveKey, RemoteKey, Transfer,
};
use crate::transport::pipe::{Batched, Failure, Interest, Pipe, RecordFlags};
use crate::via::region::MemHandle;

const PREFIX: usize = 4;

/// How many messages one call copies, so that it returns to other work.
const MESSAGES_PER_CALL: usize = 2 * Window::FULL.credits;

pub(super) struct VerbsPipe {
    rail: Rail,
    socket: Watched<Arc<Socket>>,
    /// The room that `reserve` gave, and the length of what `peek` did, each with its prefix.
    reserved: Span,
    peeked: usize,
    /// Set once all the input from before a failure has been read.
    failure: Option<Failure>,
    /// A caller of `quiesce` is waiting for direct transfers to end.
    is_quiescing: bool,
}

impl VerbsPipe {
    pub(super) fn new(rail: Rail, socket: Watched<Arc<Socket>>) -> Self {
        Self { rail, socket, reserved: Span::EMPTY, peeked: 0, failure: None, is_quiescing: false }
    }

    #[inline(always)]
    fn room(&mut self, least: usize, wanted: usize) -> Option<Span> {
        match self.rail.messages.room(least, wanted) {
            None => self.room_after_poll(least, wanted),
            room => room,
        }
    }

    #[inline(never)]
    fn room_after_poll(&mut self, least: usize, wanted: usize) -> Option<Span> {
        self.rail.collect(IfBusy::Skip);
        self.rail.messages.room(least, wanted)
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
        SMALL - messages::HEADER - PREFIX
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
        self.rail.initiator.flush();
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
            if into.remaining() == 0 {
                return;
            }
            let Some(rest) = self.input() else { return };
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
            Err(error) if error.kind() != io::ErrorKind::ConnectionReset => {
                Failure::of_this_side(&error).unwrap_or(Failure::Silent)
            }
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
        self.rail.messages.input().is_some() || self.rail.target.has_arrivals()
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

/// Chooses the way of each direct transfer.
impl VerbsPipe {
    fn ask(&mut self, transfer: &Transfer<'_>) -> Direct {
        match transfer.question {
            Question::Allowed => {
                self.rail.question(transfer).map_or(Direct::No, |name| Direct::Ask(name.0))
            }
            Question::NotNow => Direct::Busy,
            Question::Answered => Direct::No,
        }
    }

    /// # Safety
    /// As for `DirectAccess::start`.
    #[inline]
    unsafe fn start_rdma(&mut self, transfer: &Transfer<'_>) -> Direct {
        let (destination, is_in_order) = match self.rail.initiator.permission(transfer) {
            Permission::Unasked => return self.ask(transfer),
            Permission::Denied => return Direct::No,
            Permission::Granted { destination, is_in_order } => (destination, is_in_order),
        };
        // A last word must land after all else. Without the device's promise, only a frame does that.
        let is_read = transfer.opcode == Opcode::Read;
        let body = transfer.remote.split_last_word().0;
        let needs_frame = !is_read && (transfer.announced || !is_in_order);
        match transfer.backlog {
            // SAFETY: as the caller promises.
            Backlog::None if !needs_frame => unsafe {
                self.rail.start_rdma(transfer, destination, true)
            },
            _ if transfer.remote.len < LARGE_TRANSFER => Direct::NotYet,
            // One round trip now frees a stream of such transfers from the target's processor.
            Backlog::Writes if !needs_frame => self.ask(transfer),
            Backlog::Blocking => self.ask(transfer),
            _ if is_read => self.ask(transfer),
            _ => {
                let transfer = Transfer { remote: body, ..*transfer };
                // SAFETY: as the caller promises.
                match unsafe { self.rail.start_rdma(&transfer, destination, false) } {
                    Direct::Started => Direct::BodyStarted,
                    other => other,
                }
            }
        }
    }
}

impl DirectAccess for VerbsPipe {
    unsafe fn start(&mut self, transfer: &Transfer<'_>) -> Direct {
        if !self.rail.can_make(transfer) {
            return Direct::No;
        }
        if let Opcode::Send { message, .. } = transfer.opcode {
            self.rail.initiator.skip_receives_before(message);
        }
        if self.is_quiescing || self.rail.initiator.is_busy() {
            self.rail.initiator.flush();
            return Direct::Busy;
        }
        let Opcode::Send { message, is_offered, announces } = transfer.opcode else {
            // SAFETY: as the caller promises.
            return unsafe { self.start_rdma(transfer) };
        };
        let initiator = &self.rail.initiator;
        match initiator.receive_for(message) {
            _ if !initiator.is_connected() || !is_offered => self.ask(transfer),
            Some(receive) if receive.len >= transfer.remote.len => match transfer.backlog {
                Backlog::Blocking => self.ask(transfer),
                // SAFETY: as the caller promises.
                _ => unsafe { self.rail.start_send(transfer, announces) },
            },
            _ => Direct::No,
        }
    }

    fn relies_on(&self, region: MemHandle) -> bool {
        self.rail.relies_on(region)
    }

    fn revoke(&mut self, region: Option<MemHandle>) {
        self.rail.revoke(region);
    }
}

impl KeyExchange for VerbsPipe {
    fn set_protection(&mut self, protection: Option<Protection>) {
        self.rail.set_protection(protection);
    }

    /// The device ends every request within its few seconds of retries.
    fn quiesce(&mut self, region: Option<MemHandle>) -> bool {
        if self.rail.initiator.is_touching(region) {
            self.rail.initiator.flush();
            self.rail.collect(IfBusy::Wait);
        }
        self.is_quiescing =
            self.rail.initiator.is_touching(region) && self.rail.messages.failure.is_none();
        !self.is_quiescing
    }

    fn keeps_order(&self) -> bool {
        true
    }

    fn outcome(&mut self) -> Option<Outcome> {
        if let Some(outcome) = self.rail.initiator.outcome() {
            return Some(outcome);
        }
        self.rail.collect(IfBusy::Skip);
        self.rail.initiator.outcome()
    }

    fn answer(&mut self, question: u32, grant: Option<Grant>) -> RemoteKey {
        self.rail.answer(PairName(question), grant)
    }

    fn learn(&mut self, key: RemoteKey) {
        self.rail.learn(key);
    }

    fn post_receive(&mut self, message: u64, region: MemHandle, buffer: Span) -> ReceiveKey {
        self.rail.post_receive(message, region, buffer)
    }

    fn learn_receive(&mut self, message: u64, key: ReceiveKey, next_message: u64) {
        if key.len != 0 {
            let receive = PostedReceive { message, offset: 0, len: key.len.get() as usize };
            self.rail.initiator.learn_receive(PairName(key.question.get()), receive);
        }
        self.rail.initiator.skip_receives_before(next_message);
        self.rail.initiator.flush();
    }

    fn arrival(&mut self, message: u64) -> Option<Arrival> {
        self.rail.target.arrival(message)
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
