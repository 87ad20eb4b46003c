//! The operations of one endpoint, as descriptors on its VI.
//!
//! A descriptor moves at most `PIECE` bytes, and an operation may be longer. A piece of exactly that
//! length means that the message goes on, so the last piece is shorter, and may be empty.

use std::collections::VecDeque;

use slab::Slab;
use vipl::provider::{self, Handle, MemHandle, Status};
use vipl::runtime::libfabric::*;
use vipl::{CloseReason, WorkQueue};

use crate::completions::{Completion, Completions};
use crate::error::{AGAIN, Result, refusal};
use crate::slots::{Buffer, INJECT_SIZE, IOV_LIMIT, Report, Role, SlotRef, Slots, control};

pub const PIECE: usize = vipl::limits::MAX_TRANSFER_SIZE;

/// The levels of completion that need word from the peer.
const CONFIRMED: u64 = FI_TRANSMIT_COMPLETE | FI_DELIVERY_COMPLETE;

/// The values of a descriptor's `Status`.
mod status {
    pub const DONE: u32 = 0x1;
    pub const FLUSHED: u32 = 0x21;
    pub const OPERATION: u32 = 0x7_0000;
    pub const REMOTE_RDMA_WRITE: u32 = 0x3_0000;
    pub const IMMEDIATE: u32 = 0x8_0000;
}

/// What the endpoints of a domain share.
pub struct Shared {
    pub slots: Slots,
    pub cqs: Slab<Completions>,
}

/// One direction of an endpoint.
pub struct Direction {
    /// The key of its completion queue.
    pub cq: Option<usize>,
    /// Only operations with `FI_COMPLETION` are reported when they succeed.
    pub is_selective: bool,
    /// For the calls that take no flags.
    pub default_flags: u64,
    /// How many more operations may be posted.
    room: usize,
}

impl Direction {
    pub fn new(size: usize, default_flags: u64) -> Self {
        Self { cq: None, is_selective: false, default_flags, room: size }
    }

    #[inline]
    pub fn is_full(&self) -> bool {
        self.room == 0
    }

    #[inline]
    pub fn report(&self, flags: u64) -> Report {
        if self.is_selective && flags & FI_COMPLETION == 0 {
            Report::OnError
        } else {
            Report::Always
        }
    }

    #[inline]
    fn check_room(&self) -> Result<()> {
        if self.cq.is_none() {
            return Err(refusal(FI_ENOCQ, "no completion queue is bound for this direction"));
        }
        if self.is_full() { Err(AGAIN) } else { Ok(()) }
    }

    #[inline]
    fn finish(&mut self, shared: &mut Shared, report: Report, completion: Completion) {
        self.room += 1;
        let is_wanted = match report {
            Report::Always => true,
            // CQ data has no other way to reach the program.
            Report::OnError => {
                !completion.status.is_ok() || completion.flags & FI_REMOTE_CQ_DATA != 0
            }
            Report::Never => false,
        };
        if is_wanted && let Some(cq) = self.cq {
            shared.cqs[cq].push(completion);
        }
    }
}

#[derive(Clone, Copy)]
pub enum Kind<'a> {
    Send,
    Write(&'a [fi_rma_iov]),
    Read(&'a [fi_rma_iov]),
}

pub struct Transmit<'a> {
    pub kind: Kind<'a>,
    /// One that is not registered has the region 0.
    pub buffers: &'a [Buffer],
    pub data: u64,
    pub context: usize,
}

/// A receive of `PIECE` bytes or more, or one that was posted behind such a receive.
struct HeldReceive {
    buffers: [Buffer; IOV_LIMIT],
    context: usize,
    report: Report,
    received: usize,
}

/// The first message of a connection, which the listener's end sends.
pub enum Answer {
    Accepted(Vec<u8>),
    Rejected(Vec<u8>),
    Lost,
}

pub struct Transfers {
    /// It is null until the endpoint is enabled.
    pub vi: Handle,
    pub send: Direction,
    pub recv: Direction,
    /// How a part of the oldest transmit has failed.
    failed_part: Option<Status>,
    /// Nobody knows how many pieces a long receive will take. So it is posted one piece at a time,
    /// as the first of these, and later receives wait behind it.
    held: VecDeque<HeldReceive>,
    is_cancelled: bool,
}

#[inline]
fn total_len(buffers: &[Buffer]) -> usize {
    buffers.iter().map(|buffer| buffer.len).sum()
}

#[inline]
fn are_registered(buffers: &[Buffer]) -> bool {
    buffers.iter().all(|buffer| buffer.region != 0 || buffer.len == 0)
}

#[cold]
fn not_registered() -> crate::error::Errno {
    refusal(libc::EINVAL, "a buffer has no memory descriptor, which FI_MR_LOCAL requires")
}

/// Sends the answer to a request. A rejection is marked by immediate data.
pub fn send_answer(slots: &mut Slots, vi: Handle, is_rejection: bool, data: &[u8]) -> Result<()> {
    let mut slot = slots.take()?;
    slot.begin(if is_rejection { control::IMMEDIATE } else { control::SEND_OR_RECEIVE });
    slot.role = Role::Part;
    slot.bytes[..data.len()].copy_from_slice(data);
    let buffer = slot.own_buffer(data.len());
    slot.add_local(&[buffer], 0, data.len());
    slots.post(vi, WorkQueue::Send, slot)
}

impl Transfers {
    pub fn new(send: Direction, recv: Direction) -> Self {
        let held = VecDeque::new();
        Self { vi: Handle::NULL, send, recv, failed_part: None, held, is_cancelled: false }
    }

    /// # Safety
    /// The buffers of a send or write may be read.
    #[inline(always)]
    pub unsafe fn transmit(
        &mut self,
        slots: &mut Slots,
        operation: &Transmit,
        flags: u64,
        report: Report,
    ) -> Result<()> {
        self.send.check_room()?;
        let len = total_len(operation.buffers);
        let whole = [fi_rma_iov { addr: 0, len, key: 0 }];
        let (code, targets, entry_flags) = match operation.kind {
            Kind::Send => (control::SEND_OR_RECEIVE, &whole[..], FI_MSG | FI_SEND),
            Kind::Write(targets) => (control::RDMA_WRITE, targets, FI_RMA | FI_WRITE),
            Kind::Read(targets) => (control::RDMA_READ, targets, FI_RMA | FI_READ),
        };
        if targets.is_empty() || targets.iter().map(|target| target.len).sum::<usize>() != len {
            return Err(refusal(libc::EINVAL, "the local and remote buffers differ in length"));
        }
        let is_read = code == control::RDMA_READ;
        let is_injected = flags & FI_INJECT != 0 && !is_read;
        let is_copied = is_injected || !are_registered(operation.buffers);
        if is_injected && len > INJECT_SIZE {
            return Err(refusal(libc::EMSGSIZE, "the message is longer than inject_size"));
        }
        if is_copied && (is_read || len > INJECT_SIZE) {
            return Err(not_registered());
        }

        // The copy lies in the last slot, as that is released after all others.
        let mut last = slots.take()?;
        last.role = Role::Last { context: operation.context, flags: entry_flags, report };
        last.confirms_transmit = flags & CONFIRMED == FI_TRANSMIT_COMPLETE && !is_read;
        let copy = [last.own_buffer(len)];
        if is_copied {
            let mut end = 0;
            for buffer in operation.buffers.iter().filter(|buffer| buffer.len != 0) {
                // SAFETY: as the caller promises.
                let bytes = unsafe { std::slice::from_raw_parts(buffer.address as _, buffer.len) };
                last.bytes[end..end + bytes.len()].copy_from_slice(bytes);
                end += bytes.len();
            }
        }
        let pieces = Pieces {
            code,
            buffers: if is_copied { &copy } else { operation.buffers },
            targets,
            data: if flags & FI_REMOTE_CQ_DATA != 0 { Some(operation.data as u32) } else { None },
            needs_confirmation: flags & CONFIRMED != 0 && !is_read,
        };
        if let Err(error) = pieces.post(slots, self.vi, last) {
            // Part of a message may have gone, and nothing can follow that.
            let _ = provider::disconnect(self.vi);
            return Err(error);
        }
        self.send.room -= 1;
        Ok(())
    }

    #[inline(always)]
    pub fn receive(
        &mut self,
        slots: &mut Slots,
        buffers: &[Buffer],
        context: usize,
        flags: u64,
    ) -> Result<()> {
        self.recv.check_room()?;
        if !are_registered(buffers) {
            return Err(not_registered());
        }
        let report = self.recv.report(flags);
        if self.held.is_empty() && total_len(buffers) < PIECE {
            post_receive(slots, self.vi, buffers, 0, Role::Last { context, flags: 0, report })?;
        } else {
            if self.held.is_empty() {
                post_receive(slots, self.vi, buffers, 0, Role::Piece)?;
            }
            let mut held =
                HeldReceive { buffers: Default::default(), context, report, received: 0 };
            held.buffers[..buffers.len()].copy_from_slice(buffers);
            self.held.push_back(held);
        }
        self.recv.room -= 1;
        Ok(())
    }

    /// Posts the receive for the listener's answer, ahead of all the program's.
    pub fn expect_answer(&mut self, slots: &mut Slots) -> Result<()> {
        let mut slot = slots.take()?;
        slot.begin(control::SEND_OR_RECEIVE);
        slot.role = Role::Answer;
        let buffer = slot.own_buffer(INJECT_SIZE);
        slot.add_local(&[buffer], 0, INJECT_SIZE);
        slots.post(self.vi, WorkQueue::Recv, slot)
    }

    #[cold]
    fn has_peer_left(&self) -> bool {
        provider::close_reason(self.vi) == Some(CloseReason::PeerDisconnected)
    }

    #[inline]
    pub fn on_sent(&mut self, shared: &mut Shared, slot: SlotRef, status: Status) {
        if let Role::Last { context, flags, report } = slot.role {
            let status = match self.failed_part.take() {
                Some(failure) => failure,
                // A peer may take its last message and shut down before it has confirmed that. The
                // message then depends on this side and the network no more, which is all that
                // `FI_TRANSMIT_COMPLETE` means.
                None if !status.is_ok() && slot.confirms_transmit && self.has_peer_left() => {
                    Status(status::DONE)
                }
                None => status,
            };
            self.send.finish(
                shared,
                report,
                Completion { context, flags, len: 0, data: 0, status },
            );
        } else if !status.is_ok() {
            self.failed_part.get_or_insert(status);
        }
        shared.slots.release(slot);
    }

    #[inline]
    pub fn on_received(
        &mut self,
        shared: &mut Shared,
        slot: SlotRef,
        status: Status,
    ) -> Option<Answer> {
        let (len, data) = (slot.len as usize, slot.immediate);
        let mut answer = None;
        match slot.role {
            Role::Last { context, report, .. } => {
                self.recv.finish(shared, report, received(context, len, data, status));
            }
            Role::Piece => self.on_piece(shared, len, data, status),
            // An RDMA write with immediate data reports its own length, whatever the receive's.
            _ if !status.is_ok() || len > INJECT_SIZE => answer = Some(Answer::Lost),
            _ if status.0 & status::IMMEDIATE == 0 => {
                answer = Some(Answer::Accepted(slot.bytes[..len].into()));
            }
            _ => answer = Some(Answer::Rejected(slot.bytes[..len].into())),
        }
        shared.slots.release(slot);
        answer
    }

    #[cold]
    fn on_piece(&mut self, shared: &mut Shared, len: usize, data: u32, status: Status) {
        let long = self.held.front_mut().expect("a piece has its receive");
        long.received += len;
        if len != PIECE || !status.is_ok() {
            let completion = received(long.context, long.received, data, status);
            self.recv.finish(shared, long.report, completion);
            self.held.pop_front();
        }
        if !self.is_cancelled && self.post_held(&mut shared.slots).is_err() {
            let _ = provider::disconnect(self.vi);
            self.cancel_held(shared);
        }
    }

    /// Posts the held receives, up to the next piece of a long one.
    fn post_held(&mut self, slots: &mut Slots) -> Result<()> {
        while let Some(&HeldReceive { buffers, context, report, received }) = self.held.front() {
            if total_len(&buffers) >= PIECE {
                return post_receive(slots, self.vi, &buffers, received, Role::Piece);
            }
            post_receive(slots, self.vi, &buffers, 0, Role::Last { context, flags: 0, report })?;
            self.held.pop_front();
        }
        Ok(())
    }

    fn cancel_held(&mut self, shared: &mut Shared) {
        for HeldReceive { context, report, .. } in self.held.drain(..) {
            self.recv.finish(shared, report, received(context, 0, 0, Status(status::FLUSHED)));
        }
    }

    /// Ends the connection and completes every operation. The answer may be among the last messages.
    pub fn cancel(&mut self, shared: &mut Shared) -> Option<Answer> {
        if self.vi == Handle::NULL || std::mem::replace(&mut self.is_cancelled, true) {
            return None;
        }
        let _ = provider::disconnect(self.vi);
        while let Some((slot, status)) = shared.slots.dequeue(self.vi, WorkQueue::Send) {
            self.on_sent(shared, slot, status);
        }
        let mut answer = None;
        while let Some((slot, status)) = shared.slots.dequeue(self.vi, WorkQueue::Recv) {
            answer = self.on_received(shared, slot, status).or(answer);
        }
        self.cancel_held(shared);
        answer
    }
}

#[inline(always)]
fn post_receive(
    slots: &mut Slots,
    vi: Handle,
    buffers: &[Buffer],
    skip: usize,
    role: Role,
) -> Result<()> {
    let mut slot = slots.take()?;
    slot.begin(control::SEND_OR_RECEIVE);
    slot.role = role;
    slot.add_local(buffers, skip, PIECE);
    slots.post(vi, WorkQueue::Recv, slot)
}

#[inline]
fn received(context: usize, len: usize, data: u32, status: Status) -> Completion {
    let is_write = status.0 & status::OPERATION == status::REMOTE_RDMA_WRITE;
    let flags = if is_write { FI_RMA | FI_REMOTE_WRITE } else { FI_MSG | FI_RECV };
    if status.0 & status::IMMEDIATE == 0 {
        Completion { context, flags, len, data: 0, status }
    } else {
        Completion { context, flags: flags | FI_REMOTE_CQ_DATA, len, data, status }
    }
}

/// A transmit that has been checked.
struct Pieces<'a> {
    code: u16,
    buffers: &'a [Buffer],
    /// A send has one, of which only the length counts.
    targets: &'a [fi_rma_iov],
    data: Option<u32>,
    needs_confirmation: bool,
}

impl Pieces<'_> {
    #[inline(always)]
    fn post(&self, slots: &mut Slots, vi: Handle, mut last: SlotRef) -> Result<()> {
        let (mut index, mut into_target, mut skip) = (0, 0, 0);
        loop {
            let target = self.targets[index];
            let len = PIECE.min(target.len - into_target);
            let is_end = len < PIECE && index + 1 == self.targets.len();
            let describe = |slot: &mut SlotRef| {
                slot.begin(self.code);
                if self.code != control::SEND_OR_RECEIVE {
                    // No region has the handle 0, so the peer refuses a key that is too long.
                    let key = MemHandle::try_from(target.key).unwrap_or(0);
                    slot.add_remote(target.addr.wrapping_add(into_target as u64), key);
                }
                slot.add_local(self.buffers, skip, len);
                if is_end && let Some(data) = self.data {
                    slot.control |= control::IMMEDIATE;
                    slot.immediate = data;
                }
            };
            if is_end && !self.needs_confirmation {
                describe(&mut last);
                return slots.post(vi, WorkQueue::Send, last);
            }
            let mut part = slots.take()?;
            part.role = Role::Part;
            describe(&mut part);
            slots.post(vi, WorkQueue::Send, part)?;
            if is_end {
                // The peer answers an empty read only once all that came before it is in place.
                last.begin(control::RDMA_READ);
                last.add_remote(0, 0);
                return slots.post(vi, WorkQueue::Send, last);
            }
            skip += len;
            into_target += len;
            if len < PIECE {
                (index, into_target) = (index + 1, 0);
            }
        }
    }
}
