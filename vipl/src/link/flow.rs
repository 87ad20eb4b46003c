//! Flow control and acknowledgements: the counts that sending and receiving keep, and what is owed to the
//! peer. They outlive a pipe.

use std::collections::VecDeque;

use super::direct::Offering;
use super::endpoint::Endpoint;
use super::frame::{Header, Malformed, flag, kind};
use crate::transport::RemoteKey;
use crate::via::status::{Fault, Operation, Status};

/// The cost of the requests that may be on their way, or waiting at the peer. The last may
/// overshoot. It is part of the protocol, and bounds what a receiver must hold.
pub(super) const WINDOW: u32 = 2 << 20;

/// How many RDMA reads and atomics may await their replies. It is part of the protocol.
pub(super) const MAX_READS: usize = 64;

/// The answer to the peer's question about direct access.
#[derive(Clone, Copy, Debug)]
pub(super) enum Answer {
    Key(RemoteKey),
    UsePipe,
}

#[derive(Debug, Default)]
pub(super) struct Flow {
    /// How many requests we have written, and how many the peer says have taken effect.
    requests: u64,
    acknowledged: u64,
    /// How many of them are messages, which consume a receive.
    messages_sent: u64,
    /// Their cost, and how much of it has been given back. Both wrap.
    spent: u32,
    returned: u32,

    /// How many of the peer's requests have taken effect.
    landed: u64,
    messages_landed: u64,
    /// So many more are sends that have completed their receives ahead of their frames.
    pub(super) landed_early: u32,
    /// Their cost, and how much of it we have reported. Both wrap.
    consumed: u32,
    reported: u32,
    is_ack_due: bool,
    /// The request that a reliable VI refused. None after it takes effect.
    refused: Option<(u64, Fault)>,
    /// The peer's reads and atomics that await their replies, with their numbers. An atomic has
    /// the word's old value in place of its address.
    pub(super) reads: VecDeque<(u64, Header)>,
    pub(super) answer: Option<Answer>,
    pub(super) offering: Offering,
}

/// Our requests.
impl Flow {
    #[inline]
    pub(super) fn requests(&self) -> u64 {
        self.requests
    }

    #[inline]
    pub(super) fn acknowledged(&self) -> u64 {
        self.acknowledged
    }

    #[inline]
    pub(super) fn messages_sent(&self) -> u64 {
        self.messages_sent
    }

    #[inline]
    pub(super) fn has_credit(&self) -> bool {
        self.spent.wrapping_sub(self.returned) < WINDOW
    }

    pub(super) fn has_credit_for(&self, cost: usize) -> bool {
        self.spent.wrapping_sub(self.returned) as usize + cost <= WINDOW as usize
    }

    #[inline(always)]
    pub(super) fn on_request_sent(&mut self, request: &Header) {
        self.requests += 1;
        self.messages_sent += u64::from(request.needs_receive());
        self.spent = self.spent.wrapping_add(request.cost());
    }

    /// The peer has shown that this request has taken effect, or has been refused.
    pub(super) fn acknowledge(&mut self, request: u64) -> Result<(), Malformed> {
        if request > self.requests {
            return Err(Malformed);
        }
        self.acknowledged = self.acknowledged.max(request);
        Ok(())
    }

    pub(super) fn on_report(&mut self, report: &Header) -> Result<(), Malformed> {
        self.acknowledge(report.number.get())?;
        self.returned = report.immediate.get();
        Ok(())
    }
}

/// The peer's requests.
impl Flow {
    #[inline]
    pub(super) fn landed(&self) -> u64 {
        self.landed
    }

    #[inline(always)]
    pub(super) fn on_request_landed(&mut self, request: &Header) {
        self.landed += 1;
        self.messages_landed += u64::from(request.needs_receive());
        self.consumed = self.consumed.wrapping_add(request.cost());
        self.is_ack_due |= request.has(flag::ACKNOWLEDGE);
    }

    /// The number of the message that will meet our oldest unfinished receive.
    #[inline]
    pub(super) fn next_arriving_message(&self) -> u64 {
        self.messages_landed + u64::from(self.landed_early) + 1
    }

    /// The message whose receive is to be offered now, if any.
    #[inline]
    pub(super) fn offer_due(&self, endpoint: &Endpoint) -> Option<u64> {
        self.offering.due(endpoint, self.next_arriving_message()).filter(|_| !self.has_refused())
    }

    /// The request that is about to land is a read or an atomic.
    pub(super) fn owe_reply(&mut self, read: &Header) {
        self.reads.push_back((self.landed + 1, *read));
    }

    pub(super) fn owe_report(&mut self) {
        self.is_ack_due = true;
    }

    pub(super) fn owe_answer(&mut self, answer: Answer) -> Result<(), Malformed> {
        // The peer also needs to know how many of its requests have landed.
        self.is_ack_due = true;
        if self.answer.replace(answer).is_some() { Err(Malformed) } else { Ok(()) }
    }

    /// Refuses the next request, which ends the connection.
    pub(super) fn refuse_next(&mut self, fault: Fault) {
        self.refused.get_or_insert((self.landed + 1, fault));
    }

    /// Refuses a read that had been accepted, and so all that came after it.
    pub(super) fn refuse_read(&mut self, request: u64, fault: Fault) {
        self.refused = Some((request, fault));
        self.reads.clear();
    }

    #[inline]
    pub(super) fn has_refused(&self) -> bool {
        self.refused.is_some()
    }

    /// What the peer is told of the request that was refused.
    pub(super) fn refusal(&self) -> Option<Fault> {
        self.refused.map(|(_, fault)| fault)
    }

    /// Whether enough of the window has been freed to tell the peer.
    #[inline]
    pub(super) fn owes_credit(&self) -> bool {
        self.consumed.wrapping_sub(self.reported) >= WINDOW / 4
    }

    #[inline]
    pub(super) fn owes_report(&self) -> bool {
        self.is_ack_due || self.owes_credit()
    }

    #[inline]
    pub(super) fn owes_peer(&self) -> bool {
        self.owes_report() || self.answer.is_some() || !self.reads.is_empty()
    }

    /// A frame that tells the peer how far we are.
    pub(super) fn report(&self, kind: u8) -> Header {
        Header { number: self.landed.into(), immediate: self.consumed.into(), ..Header::new(kind) }
    }

    pub(super) fn on_report_sent(&mut self) {
        (self.reported, self.is_ack_due) = (self.consumed, false);
    }

    /// The last frame of a connection: one of that kind, unless a request was refused.
    pub(super) fn last_frame(&self, kind: u8) -> Header {
        let Some((request, fault)) = self.refused else {
            return Header { length: self.landed_early.into(), ..self.report(kind) };
        };
        let region = Status::new(Operation::Send, Some(fault)).0.into();
        Header { number: request.into(), region, ..Header::new(kind::BREAK) }
    }
}
