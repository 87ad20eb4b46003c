//! The descriptors of the send queue that have been started, and what each still waits for.

use std::collections::VecDeque;

use super::endpoint::Endpoint;
use crate::transport::Batched;
use crate::via::attributes::WorkQueue;
use crate::via::queue::Posted;
use crate::via::status::{Fault, Operation};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum CompletesOn {
    Nothing,
    /// The rest of its payload being written.
    Payload,
    /// The pipe having sent everything before this position.
    Departure(u64),
    Ack,
    Reply,
    /// The end of a direct transfer, which a frame may then have to announce.
    Direct {
        announce: bool,
    },
}

#[derive(Clone, Copy, Debug)]
pub(super) struct InFlight {
    pub(super) completes_on: CompletesOn,
    /// The number of its request, if it has gone through the pipe.
    pub(super) request: Option<u64>,
    /// Its length, or why it failed.
    pub(super) outcome: Result<u32, Fault>,
}

/// Entry `i` belongs to unfinished descriptor `i`.
#[derive(Debug, Default)]
pub(super) struct InFlightQueue {
    pub(super) started: VecDeque<InFlight>,
    /// The pipe's last known `departed`.
    pub(super) departed: u64,
    /// A descriptor of a reliable VI has failed, so no later one may succeed.
    has_failed: bool,
}

impl InFlightQueue {
    /// The next descriptor to start.
    #[inline]
    pub(super) fn next(&self, endpoint: &Endpoint) -> Option<Posted> {
        endpoint.send.waiting(self.started.len()).copied()
    }

    #[inline]
    pub(super) fn has_failed(&self) -> bool {
        self.has_failed
    }

    #[inline]
    pub(super) fn oldest(&self) -> Option<CompletesOn> {
        self.started.front().map(|entry| entry.completes_on)
    }

    #[inline]
    pub(super) fn newest(&self) -> Option<CompletesOn> {
        self.started.back().map(|entry| entry.completes_on)
    }

    /// Finishes, in order, the descriptors that wait for nothing more. Says whether there were any.
    #[inline]
    pub(super) fn complete_ready(
        &mut self,
        endpoint: &mut Endpoint,
        acknowledged: u64,
        mut pipe: Option<&mut dyn Batched>,
    ) -> bool {
        let before = self.started.len();
        while !self.has_failed
            && let Some(&InFlight { completes_on, request, outcome }) = self.started.front()
        {
            let is_acknowledged = request.is_some_and(|request| request <= acknowledged);
            let is_ready = match completes_on {
                CompletesOn::Nothing => true,
                CompletesOn::Ack => is_acknowledged,
                CompletesOn::Departure(position) => {
                    // Asking may cost a system call, so it is done once.
                    if let Some(pipe) = pipe.take_if(|_| position > self.departed) {
                        self.departed = pipe.departed();
                    }
                    position <= self.departed || is_acknowledged
                }
                CompletesOn::Payload | CompletesOn::Reply | CompletesOn::Direct { .. } => false,
            };
            if !is_ready {
                break;
            }
            self.started.pop_front();
            self.has_failed = !endpoint.finish_send(outcome) && endpoint.is_reliable();
        }
        self.started.len() != before
    }

    /// The peer refused a request. Only a descriptor that waits for the peer's word is told.
    pub(super) fn on_refusal(&mut self, request: u64, fault: Fault) {
        if let Some(entry) = self.started.iter_mut().find(|entry| entry.request == Some(request))
            && matches!(entry.completes_on, CompletesOn::Ack | CompletesOn::Reply)
        {
            (entry.completes_on, entry.outcome) = (CompletesOn::Nothing, Err(fault));
        }
    }

    /// The oldest read without its reply, and its place among the unfinished descriptors.
    pub(super) fn oldest_read(&mut self) -> Option<(usize, &mut InFlight)> {
        let mut entries = self.started.iter_mut().enumerate();
        entries.find(|(_, entry)| entry.completes_on == CompletesOn::Reply)
    }

    /// The pipe is about to be replaced, and all that was written to it has arrived.
    pub(super) fn on_all_departed(&mut self) {
        self.departed = 0;
        for entry in &mut self.started {
            if let CompletesOn::Departure(_) = entry.completes_on {
                entry.completes_on = CompletesOn::Nothing;
            }
        }
    }

    /// Nobody chose to end the connection, so a descriptor that waits for the peer's word fails.
    pub(super) fn on_loss(&mut self, endpoint: &mut Endpoint) {
        let needs_answer = |head: &Posted| {
            head.operation == Operation::RdmaRead
                || head.operation.is_atomic()
                || endpoint.needs_ack()
        };
        if endpoint.send.waiting(0).is_some_and(needs_answer) && !self.has_failed {
            endpoint.finish_send(Err(Fault::Transport));
        }
    }

    /// Nothing more will be sent or answered.
    pub(super) fn flush(&mut self, endpoint: &mut Endpoint) {
        self.started.clear();
        endpoint.flush(WorkQueue::Send);
    }
}
