//! The descriptors of the send queue that have been started, and what each still waits for.

use std::collections::VecDeque;

use super::endpoint::Endpoint;
use crate::transport::Pipe;
use crate::via::attributes::{Reliability, WorkQueue};
use crate::via::queue::Posted;
use crate::via::status::{Fault, Operation};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Awaits {
    Nothing,
    /// The rest of its payload to be written.
    Payload,
    /// The pipe to have sent everything before this position.
    Departure(u64),
    Acknowledgement,
    Reply,
    /// The end of a direct transfer, which a frame may then have to announce.
    Direct {
        announce: bool,
    },
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Ticket {
    pub(super) awaits: Awaits,
    /// The number of its request, or `NO_REQUEST`.
    pub(super) request: u64,
    /// Its length, or why it failed.
    pub(super) outcome: Result<u32, Fault>,
}

pub(super) const NO_REQUEST: u64 = u64::MAX;

/// Ticket `i` belongs to unfinished descriptor `i`.
#[derive(Debug, Default)]
pub(super) struct Tickets {
    pub(super) started: VecDeque<Ticket>,
    /// The peer's word on how many of our requests have taken effect.
    pub(super) acknowledged: u64,
    /// The pipe's last known `departed`.
    pub(super) departed: u64,
    /// A descriptor of a reliable VI has failed, so no later one may succeed.
    pub(super) failed: bool,
}

impl Tickets {
    /// The next descriptor to start.
    #[inline]
    pub(super) fn next(&self, endpoint: &Endpoint) -> Option<Posted> {
        endpoint.send.waiting(self.started.len()).copied()
    }

    #[inline]
    pub(super) fn head_awaits(&self) -> Option<Awaits> {
        self.started.front().map(|ticket| ticket.awaits)
    }

    /// Finishes, in order, the descriptors that wait for nothing more. Says whether there were any.
    #[inline]
    pub(super) fn settle(&mut self, endpoint: &mut Endpoint, pipe: &mut dyn Pipe) -> bool {
        let (mut settled, mut asked_pipe) = (false, false);
        while !self.failed
            && let Some(&Ticket { awaits, request, outcome }) = self.started.front()
        {
            let ready = match awaits {
                Awaits::Nothing => true,
                Awaits::Acknowledgement => request <= self.acknowledged,
                Awaits::Departure(position) => {
                    if position > self.departed && !std::mem::replace(&mut asked_pipe, true) {
                        self.departed = pipe.departed();
                    }
                    position <= self.departed || request <= self.acknowledged
                }
                Awaits::Payload | Awaits::Reply | Awaits::Direct { .. } => false,
            };
            if !ready {
                break;
            }
            self.started.pop_front();
            self.failed = !endpoint.finish_send(outcome) && endpoint.is_reliable();
            settled = true;
        }
        settled
    }

    /// The peer refused a request. Only a descriptor that waits for the peer's word is told.
    pub(super) fn refuse(&mut self, request: u64, fault: Fault) {
        self.acknowledged = self.acknowledged.max(request);
        if let Some(ticket) = self.started.iter_mut().find(|ticket| ticket.request == request)
            && matches!(ticket.awaits, Awaits::Acknowledgement | Awaits::Reply)
        {
            (ticket.awaits, ticket.outcome) = (Awaits::Nothing, Err(fault));
        }
    }

    /// The oldest read without its reply, and its place among the unfinished descriptors.
    pub(super) fn oldest_read(&mut self) -> Option<(usize, &mut Ticket)> {
        self.started.iter_mut().enumerate().find(|(_, ticket)| ticket.awaits == Awaits::Reply)
    }

    /// The pipe is about to be replaced, and all that was written to it has arrived.
    pub(super) fn all_departed(&mut self) {
        self.departed = 0;
        for ticket in &mut self.started {
            if let Awaits::Departure(_) = ticket.awaits {
                ticket.awaits = Awaits::Nothing;
            }
        }
    }

    /// Nothing more will be sent or answered. `lost` means that nobody chose to end the connection.
    pub(super) fn abandon(&mut self, endpoint: &mut Endpoint, lost: bool) {
        let unanswered = endpoint.send.waiting(0).is_some_and(|head| {
            head.operation == Operation::RdmaRead
                || endpoint.attributes.reliability == Reliability::Reception
        });
        if lost && unanswered && !self.failed {
            endpoint.finish_send(Err(Fault::Transport));
        }
        self.started.clear();
        endpoint.flush(WorkQueue::Send);
    }
}
